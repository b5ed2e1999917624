//! From a traced graph to steps: views become layouts, and inputs that a kernel cannot read get a copy.

use std::collections::HashMap;

use gannet_core::ir::{self, Spec};
use gannet_core::{Device, Tensor};
use gannet_kernels::Layout;

use super::{Home, Schedule, Step, Value, Work};
use crate::graph::Body;
use crate::registry::UserKernel;
use crate::tracer::Trace;

/// What makes two constants the same.
#[derive(PartialEq, Eq, Hash)]
enum Identity {
    /// Its one element.
    Bytes(Vec<u8>),
    Memory(usize),
}

/// The one element of a constant that has, or repeats, no other.
pub(super) fn sole_element(tensor: &Tensor) -> Option<Tensor> {
    let layout = &ir::spec(tensor).layout;
    layout
        .repeats_one_element()
        .then(|| ir::view(tensor, Layout::strided(&[], &[], layout.offset()).unwrap_or(*layout)))
}

fn identity(tensor: &Tensor) -> Identity {
    let bytes = |element: Tensor| {
        Some(ir::array("compile", &ir::moved("compile", &element, Device::Cpu).ok()?).ok()?.as_bytes().to_vec())
    };
    sole_element(tensor).and_then(bytes).map_or_else(|| Identity::Memory(ir::memory_id(tensor)), Identity::Bytes)
}

pub(super) fn lower(trace: &Trace, arguments: usize) -> Schedule {
    let mut schedule = Schedule::default();
    let (mut read, mut written) = (0.., 0..);
    let var_home = |slot: &crate::tracer::Slot| match slot.written {
        true => written.next().map(Home::Written),
        false => read.next().map(Home::Read),
    };
    let slots = trace.slots.iter().filter(|slot| slot.input.is_some());
    let mut homes = (0..arguments).map(Home::Argument).chain(slots.filter_map(var_home));
    let (mut values, mut constants) = (Vec::<Value>::with_capacity(trace.graph.num_nodes()), HashMap::new());

    for node in trace.graph.nodes() {
        let spec = trace.spec(node.id);
        let value = match &node.body {
            Body::Constant(tensor) => *constants
                .entry((identity(tensor), spec))
                .or_insert_with(|| schedule.add_buffer(Home::Constant(tensor.detach()), spec)),
            Body::Op { op, .. } => {
                let mut inputs: Vec<_> = node.inputs.iter().map(|id| values[id.index]).collect();
                if inputs.len() == 1 && op.view(&inputs[0].spec.layout).is_some() {
                    values.push(Value { spec, ..inputs[0] });
                    continue;
                }
                for (index, input) in inputs.iter_mut().enumerate() {
                    if let Some(layout) = op.relayout(index, &input.spec.layout) {
                        *input = schedule.add_copy(*input, Spec { layout, ..input.spec });
                    }
                }
                let work = op
                    .downcast::<UserKernel>()
                    .map_or_else(|| Work::Op(op.clone()), |kernel| Work::User(kernel.clone()));
                let output = schedule.add_buffer(Home::Temporary, spec);
                schedule.steps.push(Step { work, inputs, outputs: vec![output] });
                output
            }
            Body::Port(_) => {
                let output = schedule.add_buffer(Home::Temporary, spec);
                schedule.steps.last_mut().expect("a port follows its op").outputs.push(output);
                output
            }
            _ => schedule.add_buffer(homes.next().expect("a trace holds only inputs, constants and ops"), spec),
        };
        values.push(value);
    }
    schedule.results = trace.results.iter().map(|result| values[result.0.index]).collect();
    schedule.updates = trace.updates.iter().map(|update| values[update.1.index]).collect();
    schedule
}
