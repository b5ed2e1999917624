//! Common subexpressions: a step that repeats an earlier one is dropped.

use std::any::Any;
use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use super::{Schedule, Step, Value, Work};

/// Earlier steps on the same inputs that are compared with, which keeps the pass linear.
const CANDIDATES: usize = 16;

pub(super) fn run(schedule: &mut Schedule) {
    let mut replacement: Vec<usize> = (0..schedule.buffers.len()).collect();
    let (hasher, mut seen) = (RandomState::new(), HashMap::<u64, Vec<usize>>::new());
    let mut kept = Vec::<Step>::with_capacity(schedule.steps.len());
    for mut step in std::mem::take(&mut schedule.steps) {
        step.inputs.iter_mut().for_each(|input| input.buffer = replacement[input.buffer]);
        let key: Vec<_> = step.inputs.iter().map(|input| (input.buffer, input.spec.layout.offset())).collect();
        let alike = seen.entry(hasher.hash_one((step.epoch, key))).or_default();
        match alike.iter().rev().take(CANDIDATES).map(|&earlier| &kept[earlier]).find(|earlier| repeats(&step, earlier))
        {
            Some(earlier) => {
                step.outputs.iter().zip(&earlier.outputs).for_each(|(new, old)| replacement[new.buffer] = old.buffer)
            }
            None => {
                alike.push(kept.len());
                kept.push(step);
            }
        }
    }
    schedule.steps = kept;
    schedule.results.iter_mut().chain(&mut schedule.updates).for_each(|value| value.buffer = replacement[value.buffer]);
}

fn repeats(step: &Step, earlier: &Step) -> bool {
    let specs = |values: &[Value]| values.iter().map(|value| value.spec).collect::<Vec<_>>();
    let same_work = match (&step.work, &earlier.work) {
        (Work::Op(op), Work::Op(other)) | (Work::Routine(op, _), Work::Routine(other, _)) => {
            (**op).same_as(&**other as &dyn Any)
        }
        (Work::Copy, Work::Copy) => true,
        _ => false,
    };
    same_work
        && step.epoch == earlier.epoch
        && step.inputs == earlier.inputs
        && specs(&step.outputs) == specs(&earlier.outputs)
}
