//! Memory for intermediate values: reused in place where a kernel allows, and else packed into one arena.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use gannet_core::{Device, Result, error};

use super::{Schedule, Storage, Work};

const ALIGN: usize = 64;

/// Inputs of one step that are tried as the place of an output, which keeps the pass linear.
const CANDIDATES: usize = 16;

pub(super) fn run(schedule: &mut Schedule) -> Result<()> {
    let last_read: Vec<_> = schedule.readers().iter().map(|readers| readers.map_or(0, |(_, last)| last)).collect();
    let overwritten_by = reuse_in_place(schedule, &last_read);

    // A chain of buffers that overwrite each other lives where its last one does.
    let mut last_of: Vec<usize> = (0..overwritten_by.len()).collect();
    for output in schedule.steps.iter().rev().flat_map(|step| step.outputs.iter().rev()) {
        last_of[output.buffer] = overwritten_by[output.buffer].map_or(output.buffer, |next| last_of[next]);
    }
    let (mut arena, buffers) = (Arena::default(), &mut schedule.buffers);
    let mut released = vec![false; overwritten_by.len()];
    for (position, step) in schedule.steps.iter().enumerate() {
        for last in step.outputs.iter().map(|output| last_of[output.buffer]) {
            if matches!(buffers[last].storage, Storage::Temporary) && buffers[last].spec.device == Device::Cpu {
                buffers[last].storage = Storage::Arena(arena.take(buffers[last].bytes())?);
            }
        }
        for buffer in step.inputs.iter().chain(&step.outputs).map(|value| value.buffer) {
            if let Storage::Arena(start) = buffers[buffer].storage
                && last_read[buffer] <= position
                && !released[buffer]
            {
                arena.give_back(start, buffers[buffer].bytes());
                released[buffer] = true;
            }
        }
    }
    for (buffer, &last) in last_of.iter().enumerate().filter(|&(buffer, &last)| buffer != last) {
        buffers[buffer].storage =
            Storage::Alias(if let Storage::Alias(slot) = buffers[last].storage { slot } else { last });
    }
    schedule.arena_bytes = arena.end;
    Ok(())
}

/// For each buffer, the one that is written over it by the step that reads it last.
fn reuse_in_place(schedule: &Schedule, last_read: &[usize]) -> Vec<Option<usize>> {
    let buffers = &schedule.buffers;
    let mut overwritten_by = vec![None; schedule.buffers.len()];
    for (position, step) in schedule.steps.iter().enumerate() {
        let reads = step.reads();
        // An op's own output is as good as an input to its epilogue.
        let intermediate = matches!(step.work, Work::Epilogue { .. }).then_some(&step.outputs[0]);
        for (port, output) in step.outputs.iter().enumerate().skip(usize::from(intermediate.is_some())) {
            // A `Var`'s memory is not free before this step, so no chain may end in it.
            // A script packs its own memory.
            if !matches!(buffers[output.buffer].storage, Storage::Temporary | Storage::Fresh)
                || output.spec.device != Device::Cpu
            {
                continue;
            }
            let dead = intermediate.into_iter().chain(step.inputs.iter().take(CANDIDATES)).find(|value| {
                let (old, new) = (&buffers[value.buffer], &buffers[output.buffer]);
                matches!(old.storage, Storage::Temporary)
                    && last_read[value.buffer] <= position
                    && overwritten_by[value.buffer].is_none()
                    && (old.spec.dtype, old.bytes()) == (new.spec.dtype, new.bytes())
                    && step.can_overwrite(&reads, port, value.buffer)
            });
            if let Some(dead) = dead {
                overwritten_by[dead.buffer] = Some(output.buffer);
            }
        }
    }
    overwritten_by
}

/// Best fit, and among equal gaps the most recently freed, which is the likeliest to be in cache.
#[derive(Default)]
struct Arena {
    end: usize,
    clock: usize,
    /// Length and age of each gap, by its start.
    gaps: BTreeMap<usize, (usize, Reverse<usize>)>,
    by_fit: BTreeSet<(usize, Reverse<usize>, usize)>,
}

impl Arena {
    fn remove(&mut self, start: usize) -> usize {
        let Some((len, age)) = self.gaps.remove(&start) else { return 0 };
        self.by_fit.remove(&(len, age, start));
        len
    }

    fn insert(&mut self, start: usize, len: usize) {
        if len > 0 {
            self.clock += 1;
            self.gaps.insert(start, (len, Reverse(self.clock)));
            self.by_fit.insert((len, Reverse(self.clock), start));
        }
    }

    fn take(&mut self, bytes: usize) -> Result<usize> {
        let too_large = || error!(OutOfMemory, "compile", "the plan needs more memory than can be addressed");
        let wanted = bytes.max(1).checked_next_multiple_of(ALIGN).ok_or_else(too_large)?;
        if let Some(&(len, _, start)) = self.by_fit.range((wanted, Reverse(usize::MAX), 0)..).next() {
            self.remove(start);
            self.insert(start + wanted, len - wanted);
            return Ok(start);
        }
        let last_gap = self.gaps.last_key_value().filter(|&(start, gap)| start + gap.0 == self.end);
        let start = last_gap.map_or(self.end, |(&start, _)| start);
        self.remove(start);
        self.end = start.checked_add(wanted).ok_or_else(too_large)?;
        Ok(start)
    }

    fn give_back(&mut self, mut start: usize, bytes: usize) {
        let mut len = bytes.max(1).next_multiple_of(ALIGN);
        len += self.remove(start + len);
        if let Some((&before, _)) =
            self.gaps.range(..start).next_back().filter(|&(before, gap)| before + gap.0 == start)
        {
            (start, len) = (before, len + self.remove(before));
        }
        self.insert(start, len);
    }
}
