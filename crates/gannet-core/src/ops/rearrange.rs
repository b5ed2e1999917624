//! Copies that repeat, pad or blank out elements. All are built from views.

use std::ops::RangeInclusive;

use gannet_base::length::{examples, fixed, product};
use gannet_base::{Length, Lengths};
use gannet_kernels::{Dims, Layout, map};

use super::assemble::assemble_tiles;
use super::count::positions;
use super::{View, Window, assemble};
use crate::apply::composite;
use crate::op::Spec;
use crate::{Device, Dtype, Result, Tensor, axis, storage};

/// Up to this many repeats of single elements are quicker as that many strided copies.
const MOST_INTERLEAVED: usize = 4;

/// A tiling of more elements is allocated on trial first.
const LARGE_TILING: usize = 1 << 28;

/// Farther diagonals are beyond any matrix, and would not survive as a formula's parameters.
const FARTHEST_DIAGONAL: f64 = 1e15;

/// What [`Tensor::pad`] puts beyond the edges.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum PadMode {
    /// This value, converted to the dtype.
    Constant(f64),
    /// The elements mirrored about the edge, which is not repeated. The padding must be shorter than the axis.
    Reflect,
    /// The element at the edge.
    Replicate,
    /// The elements from the other end, as if the axis were a ring. The padding must be no longer than the axis.
    Circular,
}

/// Fails unless `mode` can put a margin of `width` beside `axis`.
fn check_margin(shape: &[usize], axis: usize, width: usize, mode: PadMode) -> Result<()> {
    let fault = match mode {
        PadMode::Replicate if shape[axis] == 0 => "empty, so it has no edge".into(),
        PadMode::Reflect if width >= shape[axis] => format!("too short to reflect {width} elements"),
        PadMode::Circular if width > shape[axis] => format!("too short to wrap {width} elements around"),
        _ => return Ok(()),
    };
    Err(error!(Shape, "pad", "axis {axis} of {shape:?} is {fault}"))
}

impl Tensor {
    /// The whole tensor repeated along each axis. `repeats` is matched with the axes from the right, and adds leading
    /// ones if it is longer.
    #[track_caller]
    pub fn tile(&self, repeats: &[usize]) -> Result<Self> {
        let rank = self.rank().max(repeats.len());
        let padded = |list: &[usize]| [&vec![1; rank - list.len()], list].concat();
        let shape = padded(self.sizes());
        let repeats = padded(repeats);
        let whole: Dims = shape.iter().zip(&repeats).map(|(&len, &count)| len.saturating_mul(count)).collect();
        let whole = Spec::packed("tile", &whole, self.dtype())?;
        // A result that cannot fit is refused before the steps toward it fill the memory.
        if whole.layout.numel() > LARGE_TILING {
            crate::storage::allocate("tile", &whole.on(self.device()))?;
        }
        // Inner axes go first, as their copies are the slowest; but an axis that ends up empty goes before all.
        let mut order: Dims = (0..rank).rev().collect();
        gannet_base::sort_by_number(&mut order, |&axis| (repeats[axis] > 0).into());
        let mut tiled = self.reshaped(&[&fixed(&shape[..rank - self.rank()])[..], &self.lengths()].concat())?;
        for axis in order {
            tiled = blame!("tile", tiled.repeated(axis, axis, repeats[axis]));
        }
        Ok(tiled)
    }

    /// Each slice of `axis` repeated `repeats` times in a row.
    #[track_caller]
    pub fn repeat_interleave(&self, axis: isize, repeats: usize) -> Result<Self> {
        let axis = axis::axis("repeat_interleave", self.sizes(), axis)?;
        Ok(blame!("repeat_interleave", self.repeated(axis, axis + 1, repeats)))
    }

    /// Sliding windows of `size` elements of `axis`, which start `step` apart. That axis counts the windows, and a new
    /// last one runs through each.
    ///
    /// ```
    /// let x = gannet::Tensor::from_vec([5], vec![1, 2, 3, 4, 5])?;
    /// assert_eq!(x.unfold(0, 3, 2)?.to_string(), "[[1 2 3]\n [3 4 5]]");
    /// # Ok::<(), gannet::Error>(())
    /// ```
    #[track_caller]
    pub fn unfold(&self, axis: isize, size: usize, step: usize) -> Result<Self> {
        let op = "unfold";
        let shape = self.sizes();
        let axis = axis::axis(op, shape, axis)?;
        ensure!(step > 0, Domain, op, "{shape:?}: the step is 0");
        ensure!(size <= shape[axis], Shape, op, "a window of {size} is longer than axis {axis} of {shape:?}");
        // A step that leaves the axis gives one window, however long it is.
        let step = if self.lengths()[axis].is_open() { step } else { step.min(shape[axis] + 1) };
        composite(op, || {
            let starts =
                positions(op, (self.lengths()[axis] - size) / step + 1, self.device())?.mul_scalar(step as f64)?;
            let cells = starts.unsqueeze(1)?.add(&positions(op, size.into(), self.device())?)?;
            let order: Dims = (0..=shape.len()).filter(|&other| other != axis + 1).chain([axis + 1]).collect();
            self.index_select(axis as isize, &cells)?.permuted(&order)
        })
    }

    /// Repeats each block of the axes from `inner` on, which makes `axis` that many times as long.
    #[track_caller]
    fn repeated(&self, axis: usize, inner: usize, count: usize) -> Result<Self> {
        if count == 1 {
            return Ok(self.clone());
        }
        let mut shape = self.lengths();
        let (blocks, block) = (product(&shape[..inner]), product(&shape[inner..]));
        shape[axis] = shape[axis] * count;
        Spec::packed("repeat", &examples(&shape), self.dtype())?;
        if block == Length::ONE && (2..=MOST_INTERLEAVED).contains(&count) {
            return Self::cat(&vec![&self.reshaped(&[blocks, block])?; count], 1)?.reshaped(&shape);
        }
        let count = if self.is_empty() { 1 } else { count };
        self.reshaped(&[blocks, Length::ONE, block])?.broadcasted(&[blocks, count.into(), block])?.reshaped(&shape)
    }

    /// A copy with `[before, after]` more elements on each axis.
    ///
    /// ```
    /// use gannet::{PadMode, Tensor};
    /// let x = Tensor::from_vec([3], vec![1i64, 2, 3])?;
    /// assert_eq!(x.pad(&[[2, 1]], PadMode::Reflect)?.to_vec::<i64>()?, [3, 2, 1, 2, 3, 2]);
    /// assert_eq!(x.pad(&[[1, 0]], PadMode::Constant(9.0))?.to_vec::<i64>()?, [9, 1, 2, 3]);
    /// # Ok::<(), gannet::Error>(())
    /// ```
    #[track_caller]
    pub fn pad(&self, widths: &[[usize; 2]], mode: PadMode) -> Result<Self> {
        let shape = self.sizes();
        ensure!(
            widths.len() == shape.len(),
            Shape,
            "pad",
            "{widths:?} is not one [before, after] per axis of {shape:?}"
        );
        let lengths = self.lengths();
        let whole: Lengths = lengths.iter().zip(widths).map(|(&len, &[before, after])| len + before + after).collect();
        Spec::packed("pad", &examples(&whole), self.dtype())?;
        // Axis by axis, every tile so far becomes a middle, and the margins on its two sides are added.
        let mut tiles = vec![(Window::default(), self.clone())];
        for (axis, &[before, after]) in widths.iter().enumerate().filter(|(_, widths)| **widths != [0, 0]) {
            check_margin(shape, axis, before.max(after), mode)?;
            let mut longer = Vec::new();
            let range = |start, len| View::Slice { axis, start, len, step: 1 };
            for (window, tile) in tiles {
                let within = |start, len| Window::of(window.views().iter().cloned().chain([range(start, len)]));
                for (start, count, low) in [(Length::ZERO, before, true), (lengths[axis] + before, after, false)] {
                    if count > 0 {
                        longer.push((within(start, count.into()), tile.margin(axis, count, low, mode)?));
                    }
                }
                longer.push((within(before.into(), lengths[axis]), tile));
            }
            tiles = longer;
        }
        assemble_tiles("pad", &whole, tiles)
    }

    /// A view of the `count` positions that `mode` puts before `axis` if `low`, and else after it.
    #[track_caller]
    fn margin(&self, axis: usize, count: usize, low: bool, mode: PadMode) -> Result<Self> {
        let mut shape = self.lengths();
        let count = Length::from(count);
        let len = std::mem::replace(&mut shape[axis], count);
        match mode {
            PadMode::Constant(value) => self.new_splat(&shape, value),
            PadMode::Reflect => self.stepped(axis, if low { count } else { len - 2 }, count, -1),
            PadMode::Circular => self.stepped(axis, if low { len - count } else { Length::ZERO }, count, 1),
            PadMode::Replicate => {
                self.stepped(axis, if low { Length::ZERO } else { len - 1 }, Length::ONE, 1)?.broadcasted(&shape)
            }
        }
    }

    /// A copy with zeros above a diagonal of the last two axes: the main one at 0, those above it if positive.
    #[track_caller]
    pub fn tril(&self, diagonal: isize) -> Result<Self> {
        self.triangle("tril", isize::MIN..=diagonal)
    }

    /// A copy with zeros below a diagonal of the last two axes: the main one at 0, those above it if positive.
    #[track_caller]
    pub fn triu(&self, diagonal: isize) -> Result<Self> {
        self.triangle("triu", diagonal..=isize::MAX)
    }

    #[track_caller]
    fn triangle(&self, op: &'static str, kept: RangeInclusive<isize>) -> Result<Self> {
        let Some(&matrix) = self.sizes().last_chunk() else {
            return Err(error!(Shape, op, "{:?} has fewer than two axes", self.sizes()));
        };
        if self.is_empty() {
            return Ok(self.clone());
        }
        let dtype = map::compute_type([self.dtype()]);
        let device = self.device();
        let kept = match self.lengths()[..] {
            [.., rows, columns] if rows.is_open() || columns.is_open() => {
                let diagonals = positions(op, columns, device)?.sub(&positions(op, rows, device)?.unsqueeze(1)?)?;

                let bounds = [*kept.start(), *kept.end()]
                    .map(|bound| (bound as f64).clamp(-FARTHEST_DIAGONAL, FARTHEST_DIAGONAL));
                let formula = formula!("triangle", |x; low, high| x.ge(low) * x.le(high));
                formula.apply(&[&diagonals], &bounds, Dtype::Bool)?
            }
            _ => Self::band(op, matrix, kept, dtype, device)?,
        };
        Ok(blame!(op, formula!("triangle", |x, kept| kept.select(x, 0.0)).apply(&[self, &kept], &[], self.dtype())))
    }

    /// A matrix, not empty, with ones on these `diagonals` and else zeros. It stores each diagonal once.
    pub(super) fn band(
        op: &'static str,
        [rows, columns]: [usize; 2],
        diagonals: RangeInclusive<isize>,
        dtype: Dtype,
        device: Device,
    ) -> Result<Self> {
        let too_large = || error!(Shape, op, "[{rows}, {columns}] has more elements than can be addressed");
        let layout = Layout::strided(&[rows, columns], &[-1, 1], rows - 1).ok_or_else(too_large)?;
        let len = rows + columns - 1;
        let place = |diagonal: isize| diagonal.saturating_add(rows as isize - 1).clamp(0, len as isize) as usize;
        let start = place(*diagonals.start());
        let end = place(diagonals.end().saturating_add(1));
        let filled = Self::splat(&[(end - start).into()], 1.0, dtype, device)?;
        let window = Window::range(0, start.into(), (end - start).into());
        Ok(storage::view(&assemble(op, &[len.into()], vec![window], &[&filled])?, layout))
    }
}
