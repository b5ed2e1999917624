//! The transpose of a convolution whose source has too few channels to fill a vector.
//!
//! Each row of the target is multiplied by the weights of all taps at once, which does fill vectors; a pixel of the
//! source is then the sum of a few of those products. A task keeps only the rows of products that one filter spans.

use super::Epilogue;
use super::problem::{Axis, Problem};
use crate::buffer::Scratch;
use crate::gemm::{Block, Matrix, Strip, lanes, pack, panel_width};
use crate::ranges::steps;
use crate::simd::{Float, load_some, store_some};
use crate::{Result, pool};

/// The size up to which the rows of products stay in the L2 cache.
const RING_BYTES: usize = 1 << 20;
/// The elements from which a block is worth an epilogue's call.
const EPILOGUE_BLOCK: usize = 4096;

/// The rows of the target that reach one row of the source.
fn ring_rows(down: &Axis) -> usize {
    (down.taps.saturating_sub(1).saturating_mul(down.dilation) / down.stride + 1).min(down.output)
}

pub(super) fn suits<T: Float>(problem: &Problem<T>) -> bool {
    let Problem { axes: [down, across], inputs, outputs, groups, .. } = *problem;
    let ring = (ring_rows(&down) * across.output).saturating_mul(problem.terms() * size_of::<T>());
    groups == 1
        && 2 * inputs <= lanes::<T>()
        && outputs > 1
        && down.taps * across.taps > 1
        && (1..=RING_BYTES).contains(&ring)
}

/// The products that reach one position of the source along an axis: evenly spaced outputs, each through one tap.
#[derive(Clone, Copy)]
struct Reach {
    output: usize,
    output_step: usize,
    tap: usize,
    /// What the tap falls by.
    tap_step: usize,
    count: usize,
}

impl Reach {
    fn new(axis: &Axis, position: usize) -> Self {
        let (phase, last, tap_step) = axis.phase(position % axis.stride);
        let index = position / axis.stride;
        let taps = phase.taps_inside(index);
        let output = phase.position(index, taps.start) as usize;
        let tap = last.wrapping_sub(taps.start * tap_step);
        Self { output, output_step: phase.dilation, tap, tap_step, count: taps.len() }
    }

    /// The distance from the first product to the next where outputs and taps lie that far apart.
    fn step(&self, output_stride: usize, tap_stride: usize) -> isize {
        self.output_step.wrapping_mul(output_stride).wrapping_sub(self.tap_step.wrapping_mul(tap_stride)) as isize
    }
}

/// Writes the problem's source.
///
/// # Safety
/// The problem [`suits`] this method; its target, weights and bias are readable; and its source is writable and dense.
pub(super) unsafe fn transpose<T: Float>(problem: &Problem<T>, epilogue: Epilogue) -> Result {
    let Problem { axes: [down, across], inputs, outputs, source, target, .. } = *problem;
    let terms = problem.terms();
    let width = panel_width::<T>();
    let ring = ring_rows(&down);
    let (stride, padded_outputs) = (terms.next_multiple_of(lanes::<T>()), outputs.next_multiple_of(lanes::<T>()));
    let (mut by_term, mut panels) = (Scratch::<T>::new(width * padded_outputs)?, Scratch::<T>::new(outputs * stride)?);
    for columns in steps(0, terms, width) {
        let (panel, by_term) = (panels[columns.start * outputs..].as_mut_ptr(), by_term.as_mut_ptr());
        // SAFETY: the caller's promise, and each area has room for its rows in whole vectors.
        unsafe {
            problem.pack_weights(0, columns.clone(), 0..outputs, by_term, padded_outputs);
            let by_output = Matrix::new(by_term.cast_const(), 1, padded_outputs as isize);
            pack(by_output, outputs, columns.len(), panel, width.min(stride - columns.start));
        }
    }
    let mut columns = Scratch::<[usize; 2]>::new(across.input)?;
    for (x, entry) in columns.iter_mut().enumerate() {
        let Reach { output, tap, count, .. } = Reach::new(&across, x);
        *entry = [if count == 0 { 0 } else { output * stride + tap * inputs }, count];
    }
    let column_step = Reach::new(&across, 0).step(stride, inputs);
    let rows = problem.batch * down.input;
    // Each task computes some rows of products again.
    let tasks = pool::task_count(rows, across.output * terms * outputs / 8 + 16 * across.input);
    let tasks = tasks.min((rows / (16 * ring * down.stride)).max(1).next_multiple_of(pool::threads()));

    pool::try_run(tasks, |task| {
        let rows = pool::share(rows, tasks, task);
        let mut products = Scratch::<T>::new(ring * across.output * stride)?;
        let mut held = Scratch::<usize>::zeroed(ring)?;
        let mut starts = Scratch::<usize>::new(ring)?;
        let mut reported = rows.start;
        for row in rows.clone() {
            let (image, y) = (row / down.input, row % down.input);
            let reach = Reach::new(&down, y);
            for (index, start) in starts[..reach.count].iter_mut().enumerate() {
                let output = reach.output + index * reach.output_step;
                let (slot, label) = (output % ring, 1 + image * down.output + output);
                *start = slot * across.output * stride + (reach.tap - index * reach.tap_step) * across.taps * inputs;
                if std::mem::replace(&mut held[slot], label) == label {
                    continue;
                }
                for columns in steps(0, stride, width) {
                    let strip = Strip {
                        rows: across.output,
                        columns: columns.len(),
                        depth: outputs,
                        a: target.at(image, output, 0),
                        a_row_stride: outputs as isize,
                        a_column_stride: 1,
                        b: panels[columns.start * outputs..].as_ptr(),
                        b_stride: columns.len() as isize,
                        out: products[slot * across.output * stride + columns.start..].as_mut_ptr(),
                        out_stride: stride as isize,
                        alpha: T::ONE,
                        addend: std::ptr::null(),
                        addend_stride: 0,
                    };
                    // SAFETY: the caller's promise, and the slot has room for the row's products.
                    unsafe { strip.run() };
                }
            }
            // SAFETY: the caller's promise; the products that reach this row are in their slots; tasks' rows differ.
            unsafe {
                add_products(problem, &products, &starts[..reach.count], &columns, column_step, source.at(image, y, 0))
            };
            let is_due = (row + 1 - reported) * source.row_stride >= EPILOGUE_BLOCK || row + 1 == rows.end;
            if let Some(epilogue) = epilogue.filter(|_| is_due) {
                epilogue(Block {
                    batch: 0,
                    rows: reported * across.input..(row + 1) * across.input,
                    columns: 0..inputs,
                });
                reported = row + 1;
            }
        }
        Ok(())
    })
}

simd! {
    avx512: Always,
    /// Writes a row of the source. Each pixel adds, from each of `starts`, a number of products that lie `step` apart;
    /// `columns` holds where they begin and that number.
    unsafe fn add_products<T, V>(problem: &Problem<T>, products: &[T], starts: &[usize], columns: &[[usize; 2]], step: isize, out: *mut T) {
        let channels = problem.inputs;
        let bias = problem.bias_from(0);
        // SAFETY: the caller's promise, and the channels fit one vector.
        unsafe {
            let bias = if bias.is_null() { V::constant(0.0) } else { load_some(bias, channels) };
            let mut x = 0;
            macro_rules! add {
                ($pixels:literal) => {{
                    let mut totals = [bias; $pixels];
                    let firsts: [usize; $pixels] = std::array::from_fn(|pixel| columns[x + pixel][0]);
                    for tap in 0..columns[x][1] as isize {
                        for &start in starts {
                            let from = products.as_ptr().wrapping_offset(tap * step).wrapping_add(start);
                            for pixel in 0..$pixels {
                                totals[pixel] = totals[pixel] + load_some::<V>(from.wrapping_add(firsts[pixel]), channels);
                            }
                        }
                    }
                    for total in totals {
                        store_some(total, out.add(x * channels), channels);
                        x += 1;
                    }
                }};
            }
            while x < columns.len() {
                match columns[x..].first_chunk::<6>() {
                    Some(next) if next.iter().all(|column| column[1] == next[0][1]) => add!(6),
                    _ => add!(1),
                }
            }
        }
    }
}
