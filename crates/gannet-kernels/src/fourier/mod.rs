//! Fourier transforms of many lines at once, one in each lane of a vector.
//!
//! No lane meets another, so the arithmetic needs no shuffles, and neighbouring columns need no transposing. A group of
//! lines is read into a buffer of *points*, each a vector of real parts and one of imaginary parts, transformed there in
//! place, and written out in order.

mod butterflies;
#[cfg(test)]
mod tests;
mod transfer;

use std::f64::consts::TAU;

use crate::buffer::Scratch;
use crate::gemm::lanes;
use crate::pool::Shared;
use crate::simd::{Float, STREAMED_FROM};
use crate::{ArrayMut, ArrayRef, Dtype, Result, pool};
use butterflies::{decimate, untangle};
use transfer::{read_columns, read_rows, write_columns, write_rows};

/// The most points of a buffer, which then fills a second-level cache of 1 MiB (`fft_batch`).
const MOST_POINTS: usize = 8192;
/// Fewer lines leave too many lanes idle.
const FEWEST_LINES: usize = 8;

/// A sum over a signal or a spectrum, with no factor before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// From a complex signal to its spectrum.
    Forward,
    /// From a spectrum to a complex signal.
    Inverse,
    /// From a real signal to the frequencies that are not negative.
    FromReal,
    /// From those to a real signal. What such a spectrum cannot have of imaginary parts is ignored.
    ToReal,
}

impl Kind {
    fn is_real(self) -> bool {
        matches!(self, Self::FromReal | Self::ToReal)
    }

    /// The length of the complex transform. A real signal is read as half as many complex numbers.
    fn points(self, len: usize) -> usize {
        if self.is_real() { len / 2 } else { len }
    }
}

/// The radices of a length whose only factors are 2, 3 and 5.
fn radices(mut points: usize) -> Option<Vec<usize>> {
    let mut found = Vec::new();
    for radix in [4, 5, 3, 2] {
        while points > 1 && points.is_multiple_of(radix) {
            found.push(radix);
            points /= radix;
        }
    }
    (points == 1).then_some(found)
}

/// Whether a [`Plan`] serves `[outer, len, inner]` signals.
pub fn suits(kind: Kind, [outer, len, inner]: [usize; 3]) -> bool {
    let has_lines = if inner == 1 { outer >= FEWEST_LINES } else { inner >= FEWEST_LINES && !kind.is_real() };
    let points = kind.points(len);
    has_lines && (!kind.is_real() || len.is_multiple_of(2)) && points <= MOST_POINTS && radices(points).is_some()
}

/// `e^(-2πi turn / len)`, from an angle of at most an eighth of a turn.
fn root(turn: usize, len: usize) -> [f64; 2] {
    let quarters = (4 * turn + len / 2) / len;
    let (sin, cos) = (((4 * turn) as f64 - (quarters * len) as f64) / (4 * len) as f64 * TAU).sin_cos();
    [[cos, -sin], [-sin, -cos], [-cos, sin], [sin, cos]][quarters % 4]
}

/// The tables for one kind and length.
pub struct Plan {
    kind: Kind,
    radices: Vec<usize>,
    roots: Vec<[f64; 2]>,
    /// For each number of the result, the point at which it ends up.
    places: Vec<u32>,
}

impl Plan {
    /// For a length that [`suits`].
    pub fn new(kind: Kind, len: usize) -> Self {
        let points = kind.points(len);
        let radices = radices(points).expect("the length suits");
        let place = |frequency: usize| {
            let (mut digits, mut span, mut place) = (frequency, points, 0);
            for radix in &radices {
                span /= radix;
                place += digits % radix * span;
                digits /= radix;
            }
            place as u32
        };
        let mut places: Vec<_> = (0..points).map(place).collect();
        match kind {
            Kind::Forward => {}
            Kind::FromReal => places.push(points as u32),
            // The inverse is the forward transform at the negated frequencies.
            Kind::Inverse | Kind::ToReal => places[1..].reverse(),
        }
        Self { kind, roots: (0..len).map(|turn| root(turn, len)).collect(), radices, places }
    }

    /// Transforms row-major `F32` or `F64` arrays whose lines have `inner` others between their elements, and multiplies by
    /// `scale`. Complex numbers are pairs.
    pub fn run(&self, inner: usize, scale: f64, input: ArrayRef, out: ArrayMut) -> Result {
        match input.dtype() {
            Dtype::F32 => self.run_typed::<f32>(inner, scale, input.as_slice(), out.into_slice()),
            _ => self.run_typed::<f64>(inner, scale, input.as_slice(), out.into_slice()),
        }
    }

    fn run_typed<T: Float>(&self, inner: usize, scale: f64, input: &[T], out: &mut [T]) -> Result {
        let points = self.kind.points(self.roots.len());
        let lanes = lanes::<T>();
        let [from, to] =
            [points + usize::from(self.kind == Kind::ToReal), self.places.len()].map(|len| 2 * len * inner);
        let outer = input.len() / from;
        assert!(out.len() == outer * to, "the output does not fit");
        let roots: Vec<[T; 2]> = self.roots.iter().map(|root| root.map(T::from_f64)).collect();
        let scale = T::from_f64(if self.kind == Kind::FromReal { scale / 2.0 } else { scale });
        let is_large = size_of_val(out) >= STREAMED_FROM;
        let out = Shared::new(out.as_mut_ptr());
        let strips = inner.div_ceil(lanes);
        let groups = if inner == 1 { outer.div_ceil(lanes) } else { outer * strips };
        pool::try_for_ranges(groups, lanes * points * (8 + points.ilog2() as usize), |groups| {
            let mut buffer = Scratch::<T>::new((points + 1) * 2 * lanes)?;
            for group in groups {
                if inner == 1 {
                    let first = group * lanes;
                    let count = lanes.min(outer - group * lanes);
                    read_rows(&input[first * from..][..count * from], from, &mut buffer);
                    self.transform(&mut buffer, &roots);
                    // SAFETY: these rows are in the output, and are this group's.
                    let rows = unsafe { std::slice::from_raw_parts_mut(out.get().add(first * to), count * to) };
                    write_rows(&buffer, &self.places, scale, rows, is_large);
                } else {
                    let (plane, first) = (group / strips, group % strips * lanes);
                    let strip = [2 * lanes.min(inner - first), 2 * inner];
                    read_columns(&input[plane * from..][2 * first..from], strip, &mut buffer);
                    self.transform(&mut buffer, &roots);
                    // SAFETY: these columns are in the output, and are this group's.
                    unsafe {
                        write_columns(&buffer, &self.places, scale, out.get().add(plane * to + 2 * first), strip)
                    };
                }
            }
            Ok(())
        })
    }

    fn transform<T: Float>(&self, buffer: &mut [T], roots: &[[T; 2]]) {
        let point = 2 * lanes::<T>();
        let end = buffer.len() - 2 * lanes::<T>();
        // The lowest and the highest frequency of a real signal are real. A zero of the wrong sign would turn their phase.
        let make_ends_real = |buffer: &mut [T]| {
            buffer[point / 2..point].fill(T::ZERO);
            buffer[end + point / 2..].fill(T::ZERO);
        };
        if self.kind == Kind::ToReal {
            make_ends_real(buffer);
            untangle(buffer, None, roots);
        }
        decimate(&mut buffer[..end], &self.radices, roots);
        if self.kind == Kind::FromReal {
            buffer.copy_within(..point, end);
            untangle(buffer, Some(&self.places), roots);
            make_ends_real(buffer);
        }
    }
}
