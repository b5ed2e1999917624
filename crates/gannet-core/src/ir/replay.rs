//! Turning a function back into applications of ops, on values or on the symbols of another trace.

use smallvec::{SmallVec, smallvec};

use super::func::{Action, Func, Node, Operand};
use crate::apply::apply_shared;
use crate::nan_check::Blame;
use crate::op::Outputs;
use crate::{Result, Tensor, autograd, context};

/// Gives the results of a node, from its operands.
pub type Interpreter<'a> = dyn FnMut(&Node, &[&Tensor]) -> Result<Outputs> + 'a;

impl Node {
    /// Its results on `operands`. An input, a write or a switch has none.
    pub fn apply(&self, operands: &[&Tensor]) -> Result<Outputs> {
        match &self.action {
            Action::Constant(value) => Ok(smallvec![value.clone()]),
            Action::Op(op) => {
                let _blame = Blame::call_at(op.name(), self.line);
                apply_shared(op.clone(), operands)
            }
            Action::Derivative(op) => {
                let (inputs, values) = operands.split_at(operands.len() - self.results.len());
                let mut outputs: Outputs = values.iter().map(|value| value.detach()).collect();
                if autograd::will_record(inputs) {
                    autograd::record(op.clone(), inputs, &mut outputs)?;
                }
                Ok(outputs)
            }
            Action::Reread(_) => Ok(smallvec![operands[0].detach()]),
            Action::Argument | Action::Read(_) | Action::Captured(_) | Action::Write(_) | Action::Switch(..) => {
                Ok(Outputs::new())
            }
        }
    }
}

impl Func {
    /// Its results, given a tensor for each input. Gradients flow as they did when it was traced. State is untouched.
    pub fn call(&self, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        self.interpret(inputs, &mut Node::apply)
    }

    /// [`Self::call`] with another meaning for each node. A value is let go after its last use.
    pub fn interpret(&self, inputs: &[&Tensor], interpreter: &mut Interpreter) -> Result<Vec<Tensor>> {
        // Rounding to a lower precision has been traced like any other op.
        let _exact = context::exact();
        let mut uses = vec![0usize; self.specs.len()];
        let operands = self.nodes.iter().flat_map(|node| &node.operands);
        operands.chain(&self.results).for_each(|operand| uses[operand.value] += 1);
        let mut values: Vec<Option<Tensor>> = vec![None; self.specs.len()];
        self.inputs.iter().zip(inputs).for_each(|(&value, &input)| values[value] = Some(input.clone()));
        let mut take = |values: &mut [Option<Tensor>], &Operand { value, flows }: &Operand| {
            uses[value] -= 1;
            let tensor = if uses[value] == 0 { values[value].take() } else { values[value].clone() };
            let tensor = tensor.expect("a function is given all its inputs, and a node gives all its results");
            if flows { tensor } else { tensor.into_untracked() }
        };
        for node in &self.nodes {
            let operands: SmallVec<[Tensor; 4]> =
                node.operands.iter().map(|operand| take(&mut values, operand)).collect();
            let results = interpreter(node, &autograd::refs(&operands))?;
            node.results.clone().zip(results).for_each(|(value, result)| values[value] = Some(result));
        }
        Ok(self.results.iter().map(|result| take(&mut values, result)).collect())
    }
}
