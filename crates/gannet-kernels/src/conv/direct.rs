//! Convolution of any shape as a matrix product, whose left operand is gathered in cache a band of pixels at a time.

use std::ops::Range;

use super::Epilogue;
use super::partials::{self, add_rows};
use super::patches::{gather, patch_stride};
use super::problem::Problem;
use crate::buffer::Scratch;
use crate::gemm::{Ahead, Block, Matrix, Strip, lanes, pack, panel_width};
use crate::ranges::{even_step, share_units, steps};
use crate::simd::Float;
use crate::{Result, pool};

/// The most terms summed in registers: a panel of 512-bit vectors then fits the L1 cache.
const DEPTH: usize = 160;
/// The size of the packed weights that a task keeps in the L2 cache.
const SLAB_BYTES: usize = 512 << 10;
/// The most columns in a slab.
const SLAB_COLUMNS: usize = 256;
/// The pixels beside whose products it costs little to pack the weights once more.
const PIXELS_PER_PACKING: usize = 384;
/// The pixels summed in registers by the weight gradient.
const GRADIENT_BAND: usize = 96;

/// # Safety
/// As for [`super::convolve`], and there are terms.
pub(super) unsafe fn convolve<T: Float>(problem: &Problem<T>, epilogue: Epilogue) -> Result {
    let pixels = problem.pixels();
    let groups = problem.groups;
    let width = panel_width::<T>();
    let panels = problem.outputs.div_ceil(width);
    let wanted = pool::task_count(pixels * groups * panels, 8 * problem.terms()).div_ceil(groups);
    // Cutting the pixels repeats the packing of weights, and cutting the columns repeats the gathering.
    let needed = wanted.min(pool::threads().div_ceil(groups));
    let free = wanted.min(pixels / PIXELS_PER_PACKING);
    let (row_parts, column_parts) = if free >= needed {
        (free - free % needed, 1)
    } else {
        let column_parts = (1..=needed.min(panels)).rfind(|parts| panels.is_multiple_of(*parts)).unwrap_or(1);
        (needed.div_ceil(column_parts).min(pixels.div_ceil(6)), column_parts)
    };
    pool::try_run(row_parts * column_parts * groups, |task| {
        let (rest, group) = (task / groups, task % groups);
        let rows = share_units(pixels, 6, row_parts, rest / column_parts);
        let columns = share_units(problem.outputs, width, column_parts, rest % column_parts);
        // SAFETY: the caller's promise, and the tasks' blocks are disjoint.
        steps(columns.start, columns.end, even_step(columns.len(), SLAB_COLUMNS, 64))
            .try_for_each(|columns| unsafe { convolve_block(problem, group, rows.clone(), columns, epilogue) })
    })
}

/// # Safety
/// As for [`convolve`], and nothing else touches this block of the target.
unsafe fn convolve_block<T: Float>(
    problem: &Problem<T>,
    group: usize,
    pixels: Range<usize>,
    block: Range<usize>,
    epilogue: Epilogue,
) -> Result {
    let all_terms = problem.terms();
    let lanes = lanes::<T>();
    let width = panel_width::<T>();
    let target = problem.target;
    let depth = even_step(all_terms, DEPTH, 16);
    let stride = patch_stride(depth);
    let padded = block.len().next_multiple_of(lanes);
    let band = even_step(pixels.len(), if stride <= 64 { 192 } else { 72 }, 24);
    // With a single band each panel is used once, so all can share one place that stays in the L1 cache.
    let one_band = band == pixels.len();
    let slab =
        if one_band { all_terms } else { all_terms.min((SLAB_BYTES / size_of::<T>() / padded / depth).max(1) * depth) };
    let mut scratch = Scratch::<T>::new(band * stride + if one_band { depth * width } else { slab * padded })?;
    let patches = scratch.as_mut_ptr();
    let panels = scratch.as_mut_ptr().wrapping_add(band * stride);
    let channel = group * problem.outputs;
    let is_even = problem.has_even_target();

    for slab in steps(0, all_terms, slab) {
        for band in steps(pixels.start, pixels.end, band) {
            for terms in steps(slab.start, slab.end, depth) {
                // SAFETY: the caller's promise; the scratch area holds a band of patches.
                unsafe { gather(problem, group, band.clone(), terms.clone(), patches, stride) };
                for columns in steps(block.start, block.end, width) {
                    let panel_stride = columns.len().next_multiple_of(lanes);
                    let mut ahead = Ahead::new();
                    let at = (terms.start - slab.start) * padded + (columns.start - block.start) * terms.len();
                    let panel = panels.wrapping_add(if one_band { 0 } else { at });
                    if band.start == pixels.start {
                        // SAFETY: the caller's promise; the scratch area holds the slab's panels.
                        unsafe { problem.pack_weights(group, terms.clone(), columns.clone(), panel, panel_stride) };
                        let (next_terms, next) = if columns.end < block.end {
                            (terms.clone(), columns.end)
                        } else {
                            (terms.end..all_terms.min(terms.end + depth), block.start)
                        };
                        for (weights, rows) in
                            problem.weight_blocks(group, next_terms, next).filter(|block| block.1 > 0)
                        {
                            ahead.push(weights, rows, width.min(block.end - next));
                        }
                    }
                    for line in problem.lines(band.clone()).take(if is_even { 1 } else { usize::MAX }) {
                        let out = target.at(line.image, line.y, line.xs.start).wrapping_add(channel + columns.start);
                        let (out_stride, is_first) = (target.pixel_stride as isize, terms.start == 0);
                        let strip = Strip {
                            rows: if is_even { band.len() } else { line.xs.len() },
                            columns: columns.len(),
                            depth: terms.len(),
                            a: patches.wrapping_add(line.before * stride),
                            a_row_stride: stride as isize,
                            a_column_stride: 1,
                            b: panel,
                            b_stride: panel_stride as isize,
                            out,
                            out_stride,
                            alpha: T::ONE,
                            addend: if is_first { problem.bias_from(channel + columns.start) } else { out },
                            addend_stride: if is_first { 0 } else { out_stride },
                        };
                        // SAFETY: the caller's promise; the patches and the panel have been written.
                        unsafe { strip.run_with(&mut ahead, None) };
                    }
                }
            }
            if let Some(epilogue) = epilogue.filter(|_| slab.end == all_terms) {
                epilogue(Block { batch: 0, rows: band, columns: channel + block.start..channel + block.end });
            }
        }
    }
    Ok(())
}

/// # Safety
/// As for [`super::correlate`].
pub(super) unsafe fn correlate<T: Float>(problem: &Problem<T>, weights: &mut [T], bias: Option<&mut [T]>) -> Result {
    let all_terms = problem.terms();
    let pixels = problem.pixels();
    let outputs = problem.outputs;
    let channels = problem.target.pixel_stride;
    let (height, breadth) = (even_step(all_terms, 192, 48), even_step(outputs, SLAB_COLUMNS, 64));
    let (down, across) = (all_terms.div_ceil(height), outputs.div_ceil(breadth));
    let lanes = lanes::<T>();
    let width = panel_width::<T>();
    let stride = patch_stride(height);
    let blocks = problem.groups * down * across;
    partials::sum(pixels, 4 * GRADIENT_BAND, blocks, weights, bias, |pixels, block, weights, bias| {
        let group = block / across / down;
        let term = block / across % down * height;
        let column = block % across * breadth;
        let terms = term..all_terms.min(term + height);
        let band = even_step(pixels.len(), GRADIENT_BAND, 4);
        let mut scratch = Scratch::<T>::new(band * (stride + width))?;
        let patches = scratch.as_mut_ptr();
        let panel = scratch.as_mut_ptr().wrapping_add(band * stride);
        for band in steps(pixels.start, pixels.end, band) {
            // SAFETY: the caller's promise; the scratch area holds a band of patches and a panel; and this task has
            // its block of the sums to itself.
            unsafe {
                gather(problem, group, band.clone(), terms.clone(), patches, stride);
                for columns in steps(column, outputs.min(column + breadth), width) {
                    let (channel, is_first) = (group * outputs + columns.start, band.start == pixels.start);
                    let mut b = Matrix::new(problem.target.at(0, 0, band.start).add(channel), channels as isize, 1);
                    let mut ahead = Ahead::new();
                    if band.end < pixels.end {
                        ahead.push(b.at(band.len(), 0), band.len(), columns.len());
                    }
                    if channels > width || !columns.len().is_multiple_of(lanes) {
                        let panel_stride = columns.len().next_multiple_of(lanes);
                        pack(b, band.len(), columns.len(), panel, panel_stride);
                        b = Matrix::new(panel, panel_stride as isize, 1);
                    }
                    let out = weights.add(terms.start * channels + channel);
                    let strip = Strip {
                        rows: terms.len(),
                        columns: columns.len(),
                        depth: band.len(),
                        a: patches,
                        a_row_stride: 1,
                        a_column_stride: stride as isize,
                        b: b.address.cast(),
                        b_stride: b.row_stride,
                        out,
                        out_stride: channels as isize,
                        alpha: T::ONE,
                        addend: if is_first { std::ptr::null() } else { out },
                        addend_stride: channels as isize,
                    };
                    strip.run_with(&mut ahead, None);
                    if let Some(bias) = bias.filter(|_| term == 0) {
                        add_rows(
                            strip.b,
                            strip.b_stride as usize,
                            band.len(),
                            columns.len(),
                            bias.add(channel),
                            !is_first,
                        );
                    }
                }
            }
        }
        Ok(())
    })
}
