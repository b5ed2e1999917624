//! From a function to steps: views become layouts, and inputs that a kernel cannot read get a copy.

use std::collections::HashMap;
use std::sync::Arc;

use gannet_core::autograd::Barrier;
use gannet_core::ir::{self, Action, Func, Node, Op, Spec};
use gannet_core::ops::{Reinterpret, View};
use gannet_core::{Device, Result, Tensor};
use gannet_kernels::Layout;

use super::prepare::Preparer;
use super::{Role, Schedule, Step, Storage, Value, Work, kernel_of};
use crate::control::{Loop, inner_plans};

/// Constants up to this size are compared by value, so that layers share what they compute from equal positions.
const SMALL_BYTES: usize = 4096;

/// What makes two constants the same.
#[derive(PartialEq, Eq, Hash)]
enum Identity {
    /// Its one element, or all of a few.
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
    let Spec { dtype, device, layout, .. } = *ir::spec(tensor);
    let is_small = device == Device::Cpu && layout.is_contiguous() && layout.numel() <= SMALL_BYTES / dtype.size_of();
    let compared = sole_element(tensor).or_else(|| is_small.then(|| tensor.clone()));
    compared.and_then(bytes).map_or_else(|| Identity::Memory(ir::memory_id(tensor)), Identity::Bytes)
}

struct Lowering<'f> {
    func: &'f Func,
    schedule: Schedule,
    /// Where each value of the function is. An output that nothing uses may be nowhere.
    values: Vec<Option<Value>>,
    is_used: Vec<bool>,
    preparer: Preparer,
    /// For a buffer of complex numbers, the reals in whose memory a run finds them.
    pairs: HashMap<usize, Value>,
    epoch: usize,
}

pub(super) fn lower(func: &Func, roles: &[Role]) -> Result<Schedule> {
    let mut is_used = vec![false; func.specs.len()];
    let operands = func.nodes.iter().flat_map(|node| &node.operands);
    operands.chain(&func.results).for_each(|operand| is_used[operand.value] = true);
    let values = vec![None; func.specs.len()];
    let preparer = Preparer::new(func, roles);
    let mut lowering =
        Lowering { func, schedule: Schedule::default(), values, is_used, preparer, pairs: HashMap::new(), epoch: 0 };

    let (mut read, mut written) = (0, 0);
    for (&input, &role) in func.inputs.iter().zip(roles) {
        let storage = if role.is_replaced() {
            written += 1;
            Storage::Written(written - 1)
        } else {
            read += 1;
            Storage::Argument(read - 1)
        };
        lowering.values[input] = Some(lowering.schedule.add_buffer(storage, func.specs[input]));
    }
    let mut constants = HashMap::new();
    for node in &func.nodes {
        match &node.action {
            Action::Constant(tensor) => {
                let spec = func.specs[node.results.start];
                let add = || lowering.schedule.add_buffer(Storage::Constant(tensor.detach()), spec);
                lowering.values[node.results.start] =
                    Some(*constants.entry((identity(tensor), spec)).or_insert_with(add));
            }
            Action::Op(op) => lowering.op(op, node)?,
            _ => {
                for value in node.results.clone() {
                    lowering.values[value] = lowering.values[node.alias_of(value).unwrap_or(value)];
                }
            }
        }
    }
    lowering.schedule.results = func.results.iter().map(|result| lowering.value(result.value)).collect();
    lowering.schedule.updates = lowering.schedule.results.split_off(func.results.len() - written);
    Ok(lowering.schedule)
}

/// Whether the memory of `pairs` already holds complex numbers in the layout of `complex`.
fn joins_in_place(pairs: &Spec, complex: &Spec) -> bool {
    pairs.layout.joined_pairs().is_some_and(|layout| Spec { layout, ..*complex }.is_like(complex))
}

impl Lowering<'_> {
    fn value(&self, value: usize) -> Value {
        self.values[value].expect("what is used has been given a place")
    }

    fn op(&mut self, op: &Arc<dyn Op>, node: &Node) -> Result<()> {
        let mut inputs: Vec<_> = node.operands.iter().map(|operand| self.value(operand.value)).collect();
        let first = node.results.start;
        let mut results = node.results.clone().collect::<Vec<_>>();
        if let [input] = inputs[..] {
            let spec = self.func.specs[first];
            if op.downcast::<Barrier>().is_some() {
                self.epoch += 1;
            }
            if op.view(&input.spec.layout).is_some() {
                self.values[first] = Some(Value { spec, ..input });
            } else if op.downcast() == Some(&View::Contiguous) {
                self.values[first] = self.preparer.copy(&mut self.schedule, input, spec.layout)?;
            } else if op.downcast() == Some(&Reinterpret::AsPairs) {
                self.values[first] = self.pairs_of(input, spec);
            }
            if self.values[first].is_some() {
                return Ok(());
            }
        }
        let work = if op.routine().is_some() {
            let mut op = op.clone();
            if let Some((pruned, kept)) =
                op.downcast::<Loop>().and_then(|op| op.pruned(&self.is_used[node.results.clone()]))
            {
                op = Arc::new(pruned);
                results = kept.into_iter().map(|port| first + port).collect();
            }
            let plans = inner_plans(&*op, &inputs.iter().map(|input| input.spec).collect::<Vec<_>>())?;
            Work::Routine(op, plans)
        } else {
            self.lay_out(op, &mut inputs)?;
            Work::Op(op.clone())
        };
        let mut outputs = Vec::with_capacity(results.len());
        for value in results {
            outputs.push(self.schedule.add_buffer(Storage::Temporary, self.func.specs[value]));
            self.values[value] = outputs.last().copied();
        }
        if op.downcast() == Some(&Reinterpret::AsComplex) && joins_in_place(&inputs[0].spec, &outputs[0].spec) {
            self.pairs.insert(outputs[0].buffer, inputs[0]);
        }
        self.schedule.steps.push(Step { work, inputs, outputs, epoch: self.epoch });
        Ok(())
    }

    /// The parts of `complex`, laid out as `spec`, if the plan made it from reals. So a chain of complex ops needs no
    /// routine between its kernels.
    fn pairs_of(&mut self, complex: Value, spec: Spec) -> Option<Value> {
        let source = *self.pairs.get(&complex.buffer)?;
        let own = complex.spec.layout.split_in_pairs()?;
        let layout = Layout::strided(own.shape(), own.strides(), source.spec.layout.offset() + own.offset())?;
        let parts = Value { spec: Spec { layout, ..spec }, ..source };
        if parts.spec.is_like(&spec) && layout.offset() == spec.layout.offset() {
            return Some(Value { spec, ..source });
        }
        let copy = self.schedule.add_buffer(Storage::Temporary, spec);
        self.schedule.steps.push(Step::copy(parts, copy, self.epoch));
        Some(copy)
    }

    /// Replaces each input by a copy where the kernel needs one, or gains from one that can be kept.
    fn lay_out(&mut self, op: &Arc<dyn Op>, inputs: &mut [Value]) -> Result<()> {
        let kernel = kernel_of(op);
        let given = inputs.to_vec();
        let specs: Vec<_> = given.iter().map(|input| &input.spec).collect();
        for (index, input) in inputs.iter_mut().enumerate() {
            let needed = kernel.relayout(index, &input.spec.layout);
            let Some(layout) = needed.or_else(|| kernel.prepare(index, &specs)) else { continue };
            if let Some(prepared) = self.preparer.copy(&mut self.schedule, *input, layout)? {
                *input = prepared;
            } else if needed.is_some() {
                let copy = self.schedule.add_buffer(Storage::Temporary, Spec { layout, ..input.spec });
                self.schedule.steps.push(Step::copy(*input, copy, self.epoch));
                *input = copy;
            }
        }
        Ok(())
    }
}
