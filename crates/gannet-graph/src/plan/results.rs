//! Results get tensors of their own, since they outlive a run.

use gannet_core::ir::Spec;

use super::{Schedule, Storage, Value};

pub(super) fn run(schedule: &mut Schedule) {
    for result in 0..schedule.results.len() {
        schedule.results[result] = own_tensor(schedule, schedule.results[result]);
    }
}

/// `value` in a buffer that is made anew for each run.
pub(super) fn own_tensor(schedule: &mut Schedule, value: Value) -> Value {
    let value = match schedule.buffers[value.buffer].storage {
        Storage::Passed => return value,
        Storage::Temporary | Storage::Fresh => value,
        _ => schedule.add_copy(value, Spec { layout: value.spec.layout.packed_in_order(), ..value.spec }),
    };
    schedule.buffers[value.buffer].storage = Storage::Fresh;
    value
}
