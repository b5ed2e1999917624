//! Running a function, or one op, for a whole batch of examples.

use std::sync::Arc;

use gannet_base::{Length, Lengths, MAX_RANK};
use smallvec::smallvec;

use super::func::{Action, Func, Node};
use super::{Argument, Function, RegionKind, fixed_length, region};
use crate::apply::{apply_multi, apply_shared};
use crate::autograd::{self, Masking, refs, stack_each};
use crate::op::{Op, Outputs, Spec};
use crate::{Result, Tensor};

/// Operands of which those marked in `mapped` have `size` examples on their first axis. The others are shared.
#[derive(Clone, Copy)]
pub struct Batch<'a> {
    /// The operands.
    pub inputs: &'a [&'a Tensor],
    /// Whether each has the examples' axis.
    pub mapped: &'a [bool],
    /// The number of examples.
    pub size: Length,
}

/// `tensor` with `axis` moved to the front.
pub fn with_axis_first(tensor: &Tensor, axis: isize) -> Result<Tensor> {
    let axis = crate::axis::axis("vmap", tensor.sizes(), axis)?;
    tensor.permuted(&[axis].into_iter().chain((0..tensor.rank()).filter(|&other| other != axis)).collect::<Vec<_>>())
}

impl Batch<'_> {
    /// The shape of an input in one example.
    pub fn example_shape(&self, input: usize) -> Lengths {
        Lengths::from_slice(&self.inputs[input].lengths()[usize::from(self.mapped[input])..])
    }

    /// `shape` with the examples' axis before it.
    pub fn with_examples(&self, shape: &[Length]) -> Result<Lengths> {
        ensure!(shape.len() < MAX_RANK, Shape, "vmap", "a batched tensor would have more than {MAX_RANK} axes");
        let mut whole = Lengths::from_slice(shape);
        whole.insert(0, self.size);
        Ok(whole)
    }

    /// What a trace knows of each input in one example.
    pub fn example_arguments(&self) -> Result<Vec<Argument>> {
        let argument = |(index, input): (usize, &&Tensor)| {
            let spec = Spec::packed_open("vmap", &self.example_shape(index), input.dtype())?.on(input.device());
            Ok(Argument { spec, tracked: input.requires_grad() })
        };
        self.inputs.iter().enumerate().map(argument).collect()
    }

    /// A tensor that all examples share, repeated for each.
    pub fn spread(&self, shared: &Tensor) -> Result<Tensor> {
        shared.broadcasted(&self.with_examples(&shared.lengths())?)
    }

    /// An input with the examples on its first axis, repeated if they share it.
    pub fn repeated(&self, input: usize) -> Result<Tensor> {
        if self.mapped[input] { Ok(self.inputs[input].clone()) } else { self.spread(self.inputs[input]) }
    }

    /// [`Self::repeated`] of each input.
    pub fn all_repeated(&self) -> Result<Vec<Tensor>> {
        (0..self.inputs.len()).map(|input| self.repeated(input)).collect()
    }

    /// An input with axes of length 1 after the examples, so that it broadcasts as one of `rank` axes would.
    pub fn aligned(&self, input: usize, rank: usize) -> Result<Tensor> {
        let missing = if self.mapped[input] { rank + 1 - self.inputs[input].rank() } else { 0 };
        (0..missing).try_fold(self.inputs[input].clone(), |tensor, _| tensor.unsqueeze(1))
    }

    /// Applies `op` to the inputs as they are.
    pub fn on_inputs(&self, op: impl Op) -> Result<Outputs> {
        apply_multi(op, self.inputs)
    }

    /// Applies `op` to the inputs, each with the examples on its first axis.
    pub fn on_repeated(&self, op: impl Op) -> Result<Outputs> {
        self.apply_to_repeated(Arc::new(op))
    }

    fn apply_to_repeated(&self, op: Arc<dyn Op>) -> Result<Outputs> {
        apply_shared(op, &refs(&self.all_repeated()?))
    }

    /// The results of `func`, and whether each has the examples' axis.
    pub fn interpret(&self, func: &Func) -> Result<(Vec<Tensor>, Vec<bool>)> {
        let mapped = func.dependents(self.mapped);
        let results = func.interpret(self.inputs, &mut |node, operands| {
            let marks: Vec<_> = node.operands.iter().map(|operand| mapped[operand.value]).collect();
            let batch = Batch { inputs: operands, mapped: &marks, size: self.size };
            match &node.action {
                Action::Op(op) if marks.contains(&true) => batch.apply(op),
                Action::Derivative(op) if marks.contains(&true) => batch.attach(op, node),
                _ => node.apply(operands),
            }
        })?;
        Ok((results, func.results.iter().map(|result| mapped[result.value]).collect()))
    }

    /// The results of `func`, each with the examples on its first axis.
    pub fn call(&self, func: &Func) -> Result<Vec<Tensor>> {
        let (results, mapped) = self.interpret(func)?;
        Batch { inputs: &refs(&results), mapped: &mapped, size: self.size }.all_repeated()
    }

    /// [`Self::call`] for a function that may use tensors from outside, which the examples share.
    pub fn call_with(&self, func: &Func, shared: &[Tensor]) -> Result<Vec<Tensor>> {
        let mut mapped = self.mapped.to_vec();
        mapped.resize(self.inputs.len() + shared.len(), false);
        Batch { inputs: &[self.inputs, &refs(shared)].concat(), mapped: &mapped, size: self.size }.call(func)
    }

    /// The outputs of `op` for every example. At least one input is mapped.
    pub fn apply(&self, op: &Arc<dyn Op>) -> Result<Outputs> {
        if let Some(outputs) = op.batch(self) {
            return outputs;
        }
        let direct = |inputs: &[&Tensor]| Ok(apply_shared(op.clone(), inputs)?.into_vec());
        let mut arguments = self.example_arguments()?;
        arguments.iter_mut().for_each(|argument| argument.tracked = false);
        let specs = Func::closed(&arguments, &direct)?.result_specs();
        if self.size == Length::ZERO {
            let empty = |spec: &Spec| {
                Tensor::splat(&self.with_examples(&spec.lengths())?, 0.0, spec.dtype, spec.device)?.copy()
            };
            return specs.iter().map(empty).collect();
        }
        // A decomposition serves if it gives every output, and not through the op itself.
        let parts = |inputs: &[&Tensor]| op.decompose(inputs).unwrap_or_else(|| Ok(Vec::new()));
        let serves = Func::closed(&arguments, &parts).is_ok_and(|func| {
            let alike = |(a, b): (&Spec, &Spec)| a.dtype == b.dtype && a.shape() == b.shape();
            let is_itself = |node: &Node| matches!(&node.action, Action::Op(part) if part.same_as(&**op));
            func.results.len() == specs.len()
                && func.result_specs().iter().zip(&specs).all(alike)
                && !func.nodes.iter().any(is_itself)
        });
        if serves { Ok(self.map(op.name(), &parts)?.into()) } else { self.one_by_one(&direct) }
    }

    /// The results of a `function` that uses no state.
    fn map(&self, op: &'static str, function: &Function) -> Result<Vec<Tensor>> {
        let traced = region(op, RegionKind::Map, &self.example_arguments()?, &[], function)?;
        self.call_with(&traced.func, &traced.captures)
    }

    /// The results of `function` for all examples, of which there are some, from one call each.
    pub fn one_by_one(&self, function: &Function) -> Result<Outputs> {
        let mut columns = Vec::<Vec<Tensor>>::new();
        for example in 0..fixed_length(self.size) {
            let pick = |(&input, &mapped): (&&Tensor, &bool)| {
                if mapped { input.select(0, example as isize) } else { Ok(input.clone()) }
            };
            let operands = self.inputs.iter().zip(self.mapped).map(pick).collect::<Result<Vec<_>>>()?;
            let results = function(&refs(&operands))?;
            columns.resize(results.len(), Vec::new());
            columns.iter_mut().zip(results).for_each(|(column, result)| column.push(result));
        }
        Ok(stack_each(&columns)?.into())
    }

    /// The results of a node that gives the derivative of `op` to its last operands.
    fn attach(&self, op: &Arc<dyn Op>, node: &Node) -> Result<Outputs> {
        let arity = self.inputs.len() - node.results.len();
        let mut outputs: Outputs = smallvec![];
        for value in arity..self.inputs.len() {
            outputs.push(self.repeated(value)?.detach());
        }
        let inputs = &self.inputs[..arity];
        if !autograd::will_record(inputs) || self.size == Length::ZERO {
            return Ok(outputs);
        }
        if op.takes_leading_axes() {
            let repeated = (0..arity).map(|input| self.repeated(input)).collect::<Result<Vec<_>>>()?;
            autograd::record(op.clone(), &refs(&repeated), &mut outputs)?;
            return Ok(outputs);
        }
        if op.is_opaque() {
            return self.one_by_one(&|operands| Ok(node.apply(operands)?.into_vec()));
        }
        let mapped = Mapped { op: op.clone(), mapped: self.mapped[..arity].to_vec(), size: self.size };
        autograd::record(Arc::new(mapped), inputs, &mut outputs)?;
        Ok(outputs)
    }
}

/// The derivative of an op that was traced in parts, for a whole batch.
#[derive(Debug)]
struct Mapped {
    op: Arc<dyn Op>,
    mapped: Vec<bool>,
    size: Length,
}

impl PartialEq for Mapped {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Op for Mapped {
    fn name(&self) -> &'static str {
        self.op.name()
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Option<Result<Vec<Tensor>>> {
        let missing = || Err(error!(Unsupported, self.name(), "it has no derivative"));
        let parts = |inputs: &[&Tensor]| self.op.decompose(inputs).unwrap_or_else(missing);
        Some(Batch { inputs, mapped: &self.mapped, size: self.size }.map(self.name(), &parts))
    }

    fn masking(&self) -> Masking {
        Masking::Handles { needs_mask: true }
    }
}
