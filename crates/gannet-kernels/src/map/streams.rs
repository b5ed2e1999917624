//! A program that is only chains, on arrays that lie in long runs, needs no blocks: it takes a whole run at a time, and a
//! value has room for one piece of it.

use std::ops::Range;

use smallvec::SmallVec;

use super::blocks::{Values, element, fill};
use super::job::{Access, Job, Operand};
use super::opcodes::Compute;
use super::places::{Chains, Conversion, PIECE_BYTES, Place};
use crate::buffer::Scratch;
use crate::{Result, strided};

/// How far ahead arrays are fetched.
const AHEAD_BYTES: usize = 2 << 10;
/// Shorter rows are gathered into blocks.
const SHORTEST_STREAMED_ROW: usize = 256;
/// The elements laid out of an input that repeats a short row many times before it moves on, as a group norm's does.
const WINDOW: usize = 2048;

/// The row that an input is repeating, laid out again and again.
struct Window {
    /// The element of the job at which that row gives way to the next.
    end: usize,
    room: Scratch<u64>,
}

/// Some elements of an input.
struct Run {
    first: *mut u8,
    len: usize,
    /// Whether the first stands for them all.
    repeats: bool,
}

impl Job<'_> {
    /// Whether a range of `len` elements can be streamed.
    pub(super) fn can_stream(&self, len: usize) -> bool {
        let lies_in_runs = |input: &Operand| match input.access {
            Access::Flat | Access::Scalar | Access::Periodic(_) => true,
            Access::Strided(layout) => match self.layouts[layout].axes().next_back() {
                Some((SHORTEST_STREAMED_ROW.., 0 | 1)) => true,
                _ => len >= 2 * WINDOW && self.repeated_row(layout).is_some(),
            },
            Access::Rotated(_) => false,
        };
        self.program.passes.list.iter().all(|pass| pass.0.is_chain())
            && self.outputs.iter().all(|output| output.access == Access::Flat)
            && self.inputs.iter().all(lies_in_runs)
    }

    /// The length of a short row that a layout repeats for more than a window, and the elements that it does so for.
    fn repeated_row(&self, layout: usize) -> Option<[usize; 2]> {
        let mut axes = self.layouts[layout].axes();
        let (width, _) = axes.next_back()?;
        let (rows, stride) = axes.next_back()?;
        (stride == 0 && width < SHORTEST_STREAMED_ROW && rows * width >= 2 * WINDOW).then_some([width, rows * width])
    }

    /// The run of `input` that begins with element `start` of the job.
    #[inline(always)]
    fn run_of(&self, input: &Operand, start: usize, window: &mut Option<Window>) -> Result<Run> {
        let (first, size) = (input.first.get(), input.dtype.size_of());
        let from = |first: *mut u8, at: usize, len| Run { first: first.wrapping_add(at * size), len, repeats: false };
        let number = match input.access {
            Access::Strided(number) => number,
            Access::Periodic(period) => return Ok(from(first, start % period, self.periodic_run())),
            _ => return Ok(from(first, start, usize::MAX)),
        };
        let layout = &self.layouts[number];
        let Some([width, span]) = self.repeated_row(number) else {
            let (width, step) = layout.axes().next_back().expect("it has a long row");
            let first = first.wrapping_offset(layout.distance(start) * size as isize);
            return Ok(Run { first, len: width - start % width, repeats: step == 0 });
        };
        let window = match window {
            Some(window) => window,
            None => window.insert(Window { end: 0, room: Scratch::new(WINDOW)? }),
        };
        let end = start - start % span + span;
        let room = window.room.as_mut_ptr().cast::<u8>();
        if std::mem::replace(&mut window.end, end) != end {
            // SAFETY: the span is longer than a window, which has room for elements of any size.
            unsafe { strided::gather(first, input.dtype, layout, end - span, WINDOW, room) };
        }
        Ok(from(room, start % width, (end - start).min(WINDOW - SHORTEST_STREAMED_ROW)))
    }

    /// # Safety
    /// The job [can stream](Self::can_stream), and `values` are placed for that. The ranges lie inside it and are this
    /// thread's. Each is paired with the start of the next, which is fetched ahead.
    pub(super) unsafe fn stream<T: Compute>(
        &self,
        values: &mut Values<T>,
        ranges: &mut dyn Iterator<Item = (usize, Range<usize>)>,
    ) -> Result {
        let list = &self.program.passes.list[..];
        let ahead = AHEAD_BYTES / size_of::<T>();
        let longest = if values.block * size_of::<T>() < PIECE_BYTES { values.block } else { usize::MAX };
        let mut windows: SmallVec<[Option<Window>; 8]> = values.loads.iter().map(|_| None).collect();
        let (mut loads, mut stores) = (SmallVec::<[Conversion; 8]>::new(), SmallVec::<[Conversion; 8]>::new());
        for (following, Range { mut start, end }) in ranges {
            while start < end {
                values.advance(start, if end - start > ahead || following == end { start + ahead } else { following });
                let mut len = longest.min(end - start);
                loads.clear();
                for (&(value, input), window) in values.loads.iter().zip(&mut windows) {
                    let run = self.run_of(input, start, window)?;
                    let place = &mut values.places[value];
                    len = len.min(run.len);
                    if run.repeats {
                        *place = Place::uniform(place.at(0));
                        // SAFETY: the input has this element, and the value's place is its register.
                        unsafe { fill(place.at(0), values.block, element(run.first, input.dtype)) };
                    } else if input.direct {
                        *place = Place::block(run.first.cast());
                    } else {
                        loads.push((value, run.first, input.dtype));
                    }
                }
                stores.clear();
                for &(value, &Operand { first, dtype, .. }) in &values.stores {
                    stores.push((value, first.get().wrapping_add(start * dtype.size_of()), dtype));
                }
                let chains =
                    Chains { list, places: &values.places, upcoming: &values.upcoming, loads: &loads, stores: &stores };
                // SAFETY: each input has `len` elements in a row, or fills its piece. An array that is both read and
                // written is read in place only for a sole output, which the last chain computes.
                unsafe { T::chains(&chains, len, std::ptr::null_mut())? };
                start += len;
            }
        }
        Ok(())
    }
}
