//! The weight gradient: the planes of the source, transposed, times those of the target, summed over the tiles.

use std::sync::atomic::{AtomicBool, Ordering};

use super::transform::{collect_filters, spread_inputs, spread_outputs};
use super::{PLANES, Planes, tile_count};
use crate::Result;
use crate::buffer::Scratch;
use crate::conv::partials;
use crate::conv::problem::Problem;
use crate::gemm::{lanes, panel_width};
use crate::ranges::{even_step, steps};
use crate::simd::Float;

/// The most inputs of a task, whose sums stay in the L2 cache.
const INPUTS: usize = 64;
/// The most outputs of a task.
const OUTPUTS: usize = 64;
/// The tiles summed in registers.
const BLOCK: usize = 64;
/// The tiles beside whose products it costs little to change one more set of sums back to filters.
const SHORTEST_SLICE: usize = 768;

/// Returns whether the results can be trusted; if not, they are to be computed in another way.
///
/// # Safety
/// As for [`crate::conv::correlate`], and the problem [suits](super::suits) this method.
pub(in crate::conv) unsafe fn correlate<T: Float>(
    problem: &Problem<T>,
    weights: &mut [T],
    bias: Option<&mut [T]>,
) -> Result<bool> {
    let Problem { inputs, outputs, groups, .. } = *problem;
    let (height, breadth) = (even_step(inputs, INPUTS, 16), even_step(outputs, OUTPUTS, 16));
    let down = inputs.div_ceil(height);
    let across = outputs.div_ceil(breadth);
    let channels = groups * outputs;
    let tiles = tile_count(problem);
    let blocks = groups * down * across;
    let is_trusted = AtomicBool::new(true);
    let shortest = if blocks == 1 { SHORTEST_SLICE.min(tiles / 2).max(BLOCK) } else { SHORTEST_SLICE };
    partials::sum(tiles, shortest, blocks, weights, bias, |tiles, block, weights, bias| {
        let group = block / across / down;
        let input = block / across % down * height;
        let column = block % across * breadth;
        let rows = height.min(inputs - input);
        let columns = breadth.min(outputs - column);
        let step = even_step(tiles.len(), BLOCK, 1);
        let (first_input, channel) = (group * inputs + input, group * outputs + column);
        let shapes = [(step, rows), (step, columns), (rows, columns)];
        let planes_len: usize = shapes.iter().map(|&(rows, columns)| Planes::<T>::len(rows, columns)).sum();
        let mut scratch = Scratch::<T>::new(planes_len + rows.max(columns))?;
        scratch[planes_len..].fill(T::ZERO);
        let mut room = scratch.as_mut_ptr();
        let [from, to, sums] = shapes.map(|(rows, columns)| Planes::carve(&mut room, rows, columns));
        let totals = bias.filter(|_| input == 0).map_or(std::ptr::null_mut(), |bias| bias.wrapping_add(channel));
        // SAFETY: the caller's promise; each step reads the planes that the one before has written; and this task has
        // its block of the results to itself.
        unsafe {
            if !totals.is_null() {
                totals.write_bytes(0, columns);
            }
            for block in steps(tiles.start, tiles.end, step) {
                spread_inputs(problem, block.clone(), first_input..first_input + rows, from, room);
                spread_outputs(problem, block.clone(), channel..channel + columns, to, room, totals);
                for plane in 0..PLANES {
                    for panel in steps(0, columns.next_multiple_of(lanes::<T>()), panel_width::<T>()) {
                        let [to, sums] =
                            [to, sums].map(|planes| Planes { first: planes.first.add(panel.start), ..planes });
                        let a = (from.at(plane, 0).cast_const(), 1, from.row_stride);
                        sums.product(plane, [rows, panel.len(), block.len()], a, &to, block.start > tiles.start).run();
                    }
                }
            }
            let taps = Planes {
                first: weights.add(input * channels + channel),
                plane_stride: inputs * channels,
                row_stride: channels,
            };
            is_trusted.fetch_and(collect_filters(sums, rows, columns, taps), Ordering::Relaxed);
        }
        Ok(())
    })?;
    Ok(is_trusted.into_inner())
}
