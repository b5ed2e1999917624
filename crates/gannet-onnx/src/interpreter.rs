//! One run of a program.

use std::cell::RefCell;

use gannet_core::{Device, Generator, Result, Tensor, ir, with_default_device};

use crate::budget::Budget;
use crate::call::Call;
use crate::program::{Graph, Node, Slot, Value};
use crate::{INTERNAL, host, precision, within};

pub(crate) struct Interpreter<'a> {
    constants: &'a [Option<Value>],
    values: RefCell<Vec<Option<Value>>>,
    generator: &'a Generator,
    /// Where the model's inputs are.
    device: Device,
    pub(crate) budget: Budget,
}

impl<'a> Interpreter<'a> {
    pub(crate) fn new(
        constants: &'a [Option<Value>],
        generator: &'a Generator,
        device: Device,
        most_iterations: u64,
    ) -> Self {
        Self { constants, values: RefCell::default(), generator, device, budget: Budget::new(most_iterations) }
    }

    pub(crate) fn set(&self, slot: Slot, value: Value) {
        let mut values = self.values.borrow_mut();
        values.resize(self.constants.len(), None);
        values[slot] = Some(value);
    }

    fn get(&self, slot: Slot) -> Value {
        let computed = self.values.borrow().get(slot).cloned().flatten();
        computed.or_else(|| self.constants[slot].clone()).unwrap_or(Value::Nothing)
    }

    /// The outputs of `graph` on `arguments`.
    pub(crate) fn graph(&self, graph: &Graph, arguments: Vec<Value>) -> Result<Vec<Value>> {
        let (wanted, given) = (graph.inputs.len(), arguments.len());
        require!(wanted == given, Format, "its subgraph takes {wanted} inputs, but there are {given}");
        graph.inputs.iter().zip(arguments).for_each(|(&slot, value)| self.set(slot, value));
        for node in &graph.nodes {
            ir::check_interrupt(INTERNAL)?;
            for (slot, value) in node.outputs.iter().zip(self.node(node)?) {
                slot.inspect(|&slot| self.set(slot, value));
            }
            let mut values = self.values.borrow_mut();
            node.last_uses.iter().for_each(|&slot| values[slot] = None);
        }
        graph.outputs.iter().map(|&slot| precision::rounded(self.get(slot))).collect()
    }

    /// The outputs of `node`, up to the last that is used or further.
    pub(crate) fn node(&self, node: &Node) -> Result<Vec<Value>> {
        let outputs = self.run(node).map_err(|error| within(INTERNAL, node, &error))?;
        let complete = node.outputs.iter().skip(outputs.len()).all(Option::is_none);
        require!(complete, Format, "{node}: it has {} outputs, not {}", outputs.len(), node.outputs.len());
        Ok(outputs)
    }

    fn run(&self, node: &Node) -> Result<Vec<Value>> {
        let values = node.inputs.iter().map(|slot| slot.map_or(Value::Nothing, |slot| self.get(slot))).collect();
        let mut call = Call { node, values, interpreter: self };
        let half = precision::prepare(node, &mut call.values)?;
        let mut outputs = node.operator.run(&call)?;
        for output in &outputs {
            if let Value::Tensor(tensor, _) = output {
                host::check_size(tensor.shape())?;
            }
        }
        if let Some(half) = half {
            precision::defer_rounding(&mut outputs, half);
        }
        Ok(outputs)
    }

    /// What `draw` gets from the model's generator, on the device of its inputs.
    pub(crate) fn draw(&self, draw: impl FnOnce(&Generator) -> Result<Tensor>) -> Result<Tensor> {
        with_default_device(ir::inspect_var(self.generator.state(), Tensor::device), || draw(self.generator))?
            .to(self.device)
    }

    /// Counts iterations that are about to run, or to be traced, one by one.
    pub(crate) fn iterate(&self, count: u64) -> Result<()> {
        self.budget.spend(count)?;
        self.budget.unroll(count)
    }
}
