//! A graph of ATen operators, planned for each set of shapes that it meets.

use std::collections::{HashSet, VecDeque};
use std::sync::{Arc, Mutex, PoisonError};

use gannet_core::autograd::{no_grad, refs};
use gannet_core::ir::base::Layout;
use gannet_core::ir::{self, Argument, Spec};
use gannet_core::ops::View;
use gannet_core::{Dtype, Result, Tensor};
use gannet_graph::{Compiled, compile};

use super::call::{Call, Value, converted};
use super::{Arg, Number, OP, table};

/// How many sets of shapes keep their plans.
const MOST_PLANS: usize = 64;
/// A plan on fewer elements takes less time than waking PyTorch's threads does. PyTorch's own ops have this grain.
const FEWEST_FOR_THREADS: usize = 1 << 15;

/// What PyTorch knows of a tensor before it runs.
pub struct Declaration {
    pub dtype: Dtype,
    pub shape: Vec<Arg>,
    pub strides: Vec<Arg>,
    pub offset: Arg,
}

/// One use of an operator.
pub struct Node {
    pub operator: String,
    pub args: Vec<Arg>,
    /// `None` for a result that is not used. The others are numbered in order, after the program's inputs.
    pub results: Vec<Option<Declaration>>,
}

#[derive(Clone, Copy)]
pub struct Output {
    pub value: usize,
    /// Whether PyTorch will see it, so that it needs its declared strides and memory of its own.
    pub is_visible: bool,
}

struct Graph {
    inputs: Vec<Declaration>,
    nodes: Vec<Node>,
    outputs: Vec<Output>,
}

/// A program with numbers for its symbolic sizes.
pub struct Specialised {
    /// The bits of those numbers.
    key: Vec<u64>,
    compiled: Compiled<'static>,
    /// The declared layout of each output that is visible.
    visible: Vec<Option<Layout>>,
    /// The elements of all its values together.
    elements: usize,
}

/// Operators that run as one plan.
pub struct Program {
    graph: Arc<Graph>,
    /// The most recently used first.
    plans: Mutex<VecDeque<Arc<Specialised>>>,
}

impl Declaration {
    fn spec(&self, numbers: &[Number]) -> Result<Spec> {
        let shape = self.shape.iter().map(|len| len.integer(numbers)).collect::<Result<Vec<usize>>>()?;
        let strides = self.strides.iter().map(|stride| stride.integer(numbers)).collect::<Result<Vec<isize>>>()?;
        let layout = Layout::strided(&shape, &strides, self.offset.integer(numbers)?);
        let layout = layout.ok_or_else(|| error!(Unsupported, OP, "{shape:?} has too many axes or elements"))?;
        Ok(Spec::new(self.dtype, layout))
    }
}

impl Node {
    /// Applies it, and appends its results to `values`.
    fn lower(&self, numbers: &[Number], values: &mut Vec<Value>) -> Result<()> {
        let spec = |result: &Option<Declaration>| result.as_ref().map(|result| result.spec(numbers)).transpose();
        let results = self.results.iter().map(spec).collect::<Result<Vec<_>>>()?;
        ensure!(results.iter().any(Option::is_some), Unsupported, OP, "none of its results is used");
        let mut lowered = table::lower(&self.operator, &Call { args: &self.args, numbers, values, results: &results })?;
        for (place, declared) in results.iter().enumerate() {
            let Some(declared) = *declared else { continue };
            let tensor = lowered.get_mut(place).and_then(Option::take);
            let tensor = tensor.ok_or_else(|| error!(Unsupported, OP, "gannet lacks its result {place}"))?;
            let (ours, theirs) = (tensor.shape(), declared.shape());
            ensure!(ours == theirs, Shape, OP, "{} gives {ours:?} in gannet, and {theirs:?} in PyTorch", self.operator);
            values.push(Value { tensor: converted(&tensor, declared.dtype)?, declared });
        }
        Ok(())
    }
}

impl Graph {
    fn lower(&self, numbers: &[Number], inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        ensure!(inputs.len() == self.inputs.len(), Graph, OP, "{} inputs, not {}", inputs.len(), self.inputs.len());
        let mut values = Vec::new();
        for (&tensor, declaration) in inputs.iter().zip(&self.inputs) {
            let declared = declaration.spec(numbers)?;
            let (given, traced) = (tensor.shape(), declared.shape());
            ensure!(given == traced, Shape, OP, "an input is {given:?}, but PyTorch traced it as {traced:?}");
            // A few of PyTorch's ops give statistics in another dtype than they declare.
            values.push(Value { tensor: tensor.cast(declared.dtype)?, declared });
        }
        for node in &self.nodes {
            // PyTorch differentiates, so the gradients that a lowering takes need no record of their own.
            no_grad(|| node.lower(numbers, &mut values))?;
        }
        self.outputs.iter().map(|output| output.laid_out(&values[output.value])).collect()
    }

    /// The declaration of each value.
    fn declarations(&self) -> Vec<&Declaration> {
        self.inputs.iter().chain(self.nodes.iter().flat_map(|node| node.results.iter().flatten())).collect()
    }
}

impl Output {
    fn laid_out(self, Value { tensor, declared }: &Value) -> Result<Tensor> {
        // PyTorch has no negative strides.
        if !self.is_visible && tensor.strides().iter().all(|&stride| stride >= 0) {
            return Ok(tensor.clone());
        }
        let order = declared.layout.memory_order();
        let axes = |order: &[usize]| order.iter().map(|&axis| axis as isize).collect::<Vec<_>>();
        let ordered = tensor.permute(&axes(&order))?;
        let packed = if is_slice(tensor) { ordered.copy()? } else { ordered.to_contiguous()? };
        packed.permute(&axes(&Layout::inverse_order(&order)))
    }
}

/// Whether a traced tensor is a part of another, all of which it would keep alive.
fn is_slice(tensor: &Tensor) -> bool {
    let mut producer = ir::producer(tensor);
    while let Some(ir::Producer { op, inputs }) = producer {
        match op.downcast::<View>() {
            Some(View::Slice { .. } | View::Diagonal) => return true,
            Some(_) => producer = ir::producer(&inputs[0]),
            None => break,
        }
    }
    false
}

impl Program {
    pub fn new(inputs: Vec<Declaration>, nodes: Vec<Node>, outputs: Vec<Output>) -> Result<Self> {
        let graph = Graph { inputs, nodes, outputs };
        let values = graph.declarations().len();
        ensure!(graph.outputs.iter().all(|output| output.value < values), Graph, OP, "an output does not exist");
        Ok(Self { graph: Arc::new(graph), plans: Mutex::default() })
    }

    /// Fails with the reason if it cannot be lowered for the declared inputs. It needs no values.
    pub fn check(&self, numbers: &[Number]) -> Result<()> {
        let argument = |input: &Declaration| Ok(Argument { spec: input.spec(numbers)?.rebased(), tracked: false });
        let arguments = self.graph.inputs.iter().map(argument).collect::<Result<Vec<_>>>()?;
        ir::trace(&arguments, ir::Options::default(), &|inputs| self.graph.lower(numbers, inputs)).1
    }

    pub fn specialised(&self, numbers: &[Number]) -> Result<Arc<Specialised>> {
        let key: Vec<_> = numbers.iter().map(|number| number.bits()).collect();
        let mut plans = self.plans.lock().unwrap_or_else(PoisonError::into_inner);
        let plan = match plans.iter().position(|plan| plan.key == key).and_then(|place| plans.remove(place)) {
            Some(plan) => plan,
            None => Arc::new(Specialised::new(self.graph.clone(), numbers.to_vec(), key)?),
        };
        plans.truncate(MOST_PLANS - 1);
        plans.push_front(plan.clone());
        Ok(plan)
    }
}

impl Specialised {
    fn new(graph: Arc<Graph>, numbers: Vec<Number>, key: Vec<u64>) -> Result<Self> {
        let specs = graph.declarations().into_iter().map(|value| value.spec(&numbers)).collect::<Result<Vec<_>>>()?;
        let layout_if_visible = |output: &Output| output.is_visible.then(|| specs[output.value].layout);
        Ok(Self {
            key,
            visible: graph.outputs.iter().map(layout_if_visible).collect(),
            elements: specs.iter().map(|spec| spec.layout.numel()).fold(0, usize::saturating_add),
            compiled: compile(move |inputs| graph.lower(&numbers, inputs)),
        })
    }

    pub fn is_worth_threads(&self) -> bool {
        self.elements >= FEWEST_FOR_THREADS
    }

    /// The outputs. None shares memory with an input, and a visible one shares it with nothing.
    pub fn run(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let borrowed: HashSet<_> = inputs.iter().map(ir::memory_id).collect();
        let mut outputs = Vec::with_capacity(self.visible.len());
        for (mut result, visible) in self.compiled.call(&refs(inputs))?.into_iter().zip(&self.visible) {
            if borrowed.contains(&ir::memory_id(&result)) || (visible.is_some() && !ir::is_unique(&result)) {
                result = ir::relaid(OP, &result, ir::spec(&result).layout.packed_in_order())?;
            }
            outputs.push(match visible {
                Some(declared) => with_strides_of(&result, declared),
                None => result,
            });
        }
        Ok(outputs)
    }
}

/// `tensor` with the `declared` strides on its axes of length 1. They reach no other element, but PyTorch reads a
/// memory format from them.
fn with_strides_of(tensor: &Tensor, declared: &Layout) -> Tensor {
    let own = &ir::spec(tensor).layout;
    let stride = |((len, own), &declared): ((usize, isize), &isize)| if len > 1 { own } else { declared };
    let strides: Vec<_> = own.axes().zip(declared.strides()).map(stride).collect();
    Layout::strided(own.shape(), &strides, own.offset())
        .map_or_else(|| tensor.clone(), |layout| ir::view(tensor, layout))
}
