//! A model for inference.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use gannet_core::autograd::{no_grad, refs};
use gannet_core::{Device, Error, ErrorKind, Generator, Result, Tensor, Var, default_device, ensure, error, ir};
use gannet_graph::{Compiled, Graph, NodeId, Plan, compile};

use crate::export::imported;
use crate::interpreter::Interpreter;
use crate::load::{Loaded, Source};
use crate::program::{Program, Slot, Value};
use crate::{Dimension, Port, port, rewrite, within};

/// Constants of up to this many elements may be shapes, so they stay in main memory.
const LONGEST_ON_HOST: usize = 16;

/// How a model is loaded.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct LoadOptions {
    /// The most iterations that all the loops of one run may take together. It is 1,000,000 by default.
    pub max_iterations: u64,
    /// The seed of operators that draw random numbers. It is 0 by default.
    pub seed: u64,
    /// Whether the inputs' axes that have one name must have one length, as they must by default. Some exported
    /// models give one name to axes that differ.
    pub check_names: bool,
}

impl Default for LoadOptions {
    fn default() -> Self {
        Self { max_iterations: 1_000_000, seed: 0, check_names: true }
    }
}

impl LoadOptions {
    /// Sets [`max_iterations`](Self#structfield.max_iterations).
    #[must_use]
    pub fn max_iterations(self, max_iterations: u64) -> Self {
        Self { max_iterations, ..self }
    }

    /// Sets the [`seed`](Self#structfield.seed).
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Sets [`check_names`](Self#structfield.check_names).
    #[must_use]
    pub fn check_names(self, check_names: bool) -> Self {
        Self { check_names, ..self }
    }
}

/// A program with all that it needs to run.
#[derive(Clone)]
pub(crate) struct Function {
    pub(crate) program: Program,
    pub(crate) variables: Vec<(Slot, Var)>,
    generator: Generator,
    max_iterations: u64,
}

impl Function {
    pub(crate) fn new(mut program: Program, variables: Vec<(Slot, Var)>, options: LoadOptions) -> Self {
        for dimension in program.inputs.iter_mut().flat_map(|port| port.shape.iter_mut().flatten()) {
            if !options.check_names && matches!(dimension, Dimension::Named(_)) {
                *dimension = Dimension::Free;
            }
        }
        Self { program, variables, generator: Generator::new(options.seed), max_iterations: options.max_iterations }
    }

    /// The same function with its generator and its larger constants on `device`.
    pub(crate) fn to(mut self, device: Device) -> Result<Self> {
        let state = ir::stored_untracked(self.generator.state()).to(device)?;
        self.generator = Generator::new(0);
        self.generator.state().replace(&state)?;
        for constant in &mut self.program.constants {
            if let Some(Value::Tensor(tensor, _)) = constant
                && tensor.numel() > LONGEST_ON_HOST
            {
                *tensor = tensor.to(device)?;
            }
        }
        Ok(self)
    }

    /// Fails as `op` unless `inputs` are what the model declares, and on `device`.
    pub(crate) fn check(&self, op: &'static str, device: Device, inputs: &[&Tensor]) -> Result<()> {
        port::check(op, &self.program.inputs, inputs)?;
        for (Port { name, .. }, place) in self.program.inputs.iter().zip(inputs.iter().map(|input| input.device())) {
            ensure!(place == device, Device, op, "input {name:?} is on {place}, but the model is on {device}");
        }
        Ok(())
    }

    /// The outputs on checked `inputs`.
    pub(crate) fn evaluate(&self, op: &'static str, device: Device, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        // Operators compute with plain lengths, so they cannot follow an open one.
        if inputs.iter().any(|input| ir::spec(input).open.is_some()) {
            return imported::record(self, op, device, inputs);
        }
        let variables: Vec<_> = self.variables.iter().map(|(_, var)| var.get()).collect();
        self.interpret(op, device, inputs, &refs(&variables))
    }

    /// [`Self::evaluate`] node by node, with these values of its variables.
    pub(crate) fn interpret(
        &self,
        op: &'static str,
        device: Device,
        inputs: &[&Tensor],
        variables: &[&Tensor],
    ) -> Result<Vec<Tensor>> {
        let Program { graph, constants, inputs: ports, .. } = &self.program;
        let interpreter = Interpreter::new(constants, &self.generator, device, self.max_iterations);
        for ((slot, _), &value) in self.variables.iter().zip(variables) {
            interpreter.set(*slot, value.clone().into());
        }
        let argument = |(port, &input): (&Port, &&Tensor)| Ok(Value::Tensor(input.clone(), port.kind()?));
        let arguments = ports.iter().zip(inputs).map(argument).collect::<Result<_>>()?;
        let values =
            interpreter.graph(graph, arguments).map_err(|error| Error::new(error.kind(), op, error.message()))?;
        let output = |(port, value): (&Port, &Value)| {
            value.tensor().map_err(|error| within(op, format_args!("output {:?}", port.name), &error))?.to(device)
        };
        self.program.outputs.iter().zip(&values).map(output).collect()
    }

    /// A plan knows no nodes. So if it meets a bad value, the model runs again node by node, to fail at the same one.
    pub(crate) fn with_node(&self, op: &'static str, device: Device, inputs: &[&Tensor], error: Error) -> Error {
        if ir::is_tracing() || !matches!(error.kind(), ErrorKind::Index | ErrorKind::Domain) {
            return error;
        }
        // The second run always fails, so that it leaves nothing behind, such as a draw from the generator.
        let again = || no_grad(|| self.evaluate(op, device, inputs)).and(Err(error.clone()));
        ir::all_or_nothing(&again).err().unwrap_or_else(|| error.clone())
    }

    /// `call` on inputs by name, with its outputs by name.
    pub(crate) fn by_name(
        &self,
        op: &'static str,
        inputs: &[(&str, &Tensor)],
        call: impl FnOnce(&[&Tensor]) -> Result<Vec<Tensor>>,
    ) -> Result<BTreeMap<String, Tensor>> {
        let outputs = call(&port::in_order(op, &self.program.inputs, inputs)?)?;
        Ok(self.program.outputs.iter().map(|port| port.name.clone()).zip(outputs).collect())
    }
}

/// An ONNX model with fixed weights, ready to run. Threads can share it, and clones share its weights and plans.
///
/// Each new set of input shapes is planned once, as [`compile`] does. Gradients flow back to tracked inputs;
/// [`Trainable`](crate::Trainable) has them for the weights too.
#[derive(Clone)]
pub struct Model {
    function: Arc<Function>,
    compiled: Arc<Compiled<'static>>,
    device: Device,
}

impl Model {
    /// Loads the model at `path` onto the default device. External data must lie in its folder or below.
    ///
    /// A model that gannet cannot run is refused here, with one error that lists all its unsupported operators.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Self::load_with(path, LoadOptions::default())
    }

    /// [`Self::load`] with other options.
    pub fn load_with(path: impl AsRef<Path>, options: LoadOptions) -> Result<Self> {
        Self::from_source("Model::load", Source::File(path.as_ref()), options)
    }

    /// [`Self::load_with`] for the content of a file without external data.
    pub fn from_bytes(bytes: &[u8], options: LoadOptions) -> Result<Self> {
        Self::from_source("Model::from_bytes", Source::Memory(bytes), options)
    }

    fn from_source(op: &'static str, source: Source, options: LoadOptions) -> Result<Self> {
        let program = rewrite::run(Loaded::from_source(op, source)?);
        Self::on(default_device(), Function::new(program, Vec::new(), options))
    }

    fn on(device: Device, function: Function) -> Result<Self> {
        let function = Arc::new(function.to(device)?);
        let shared = function.clone();
        let compiled = Arc::new(compile(move |inputs| shared.evaluate("Model::run", device, inputs)));
        Ok(Self { function, compiled, device })
    }

    /// The same model with its weights on `device`, where its inputs must then be.
    pub fn to(&self, device: Device) -> Result<Self> {
        if device == self.device { Ok(self.clone()) } else { Self::on(device, Function::clone(&self.function)) }
    }

    /// Where its weights are.
    pub fn device(&self) -> Device {
        self.device
    }

    /// The inputs that a run needs.
    pub fn inputs(&self) -> &[Port] {
        &self.function.program.inputs
    }

    /// The outputs that a run gives.
    pub fn outputs(&self) -> &[Port] {
        &self.function.program.outputs
    }

    /// The outputs by name, given a tensor for each input.
    pub fn run(&self, inputs: &[(&str, &Tensor)]) -> Result<BTreeMap<String, Tensor>> {
        self.function.by_name("Model::run", inputs, |inputs| self.call(inputs))
    }

    /// [`Self::run`] with tensors in the order of [`Self::inputs`] and [`Self::outputs`].
    pub fn call(&self, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        self.function.check("Model::run", self.device, inputs)?;
        self.compiled.call(inputs).map_err(|error| self.function.with_node("Model::run", self.device, inputs, error))
    }

    /// [`Self::call`] as one node of an export.
    pub(crate) fn call_for_export(&self, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        self.function.check("Model::export", self.device, inputs)?;
        imported::record(&self.function, "Model::export", self.device, inputs)
    }

    /// The plan that [`Self::call`] would run for inputs like these. If the model would run node by node instead, the
    /// error says why.
    pub fn plan(&self, inputs: &[&Tensor]) -> Result<Plan> {
        self.function.check("Model::plan", self.device, inputs)?;
        self.compiled.plan(inputs)
    }

    /// Adds the model to `graph` as one node per output, with `inputs` in the order of [`Self::inputs`]. Its ops are
    /// optimised together with the rest of the graph. No shape in it may depend on values.
    pub fn add_to(&self, graph: &mut Graph, inputs: &[NodeId]) -> Result<Vec<NodeId>> {
        let op = "Model::add_to";
        let function = self.function.clone();
        let device = self.device;
        graph.call_multi("onnx", inputs, move |inputs| {
            port::check(op, &function.program.inputs, inputs)?;
            function.evaluate(op, inputs.first().map_or(device, |input| input.device()), inputs)
        })
    }

    /// The model as a graph with its inputs and outputs, in their order. Dimensions that are not fixed stay open, and
    /// are declared with the length that `lengths` gives for their name, or else 1. One that has no name is called
    /// after its input and axis, as in `image:2`.
    pub fn to_graph(&self, lengths: &[(&str, usize)]) -> Result<Graph> {
        let op = "Model::to_graph";
        let mut graph = Graph::new();
        let mut inputs = Vec::new();
        let mut unused = lengths.to_vec();
        for port in self.inputs() {
            let undeclared = || error!(Shape, op, "input {:?} declares no shape; use add_to", port.name);
            let (mut shape, mut names) = (Vec::new(), Vec::new());
            for (axis, dimension) in port.shape.as_ref().ok_or_else(undeclared)?.iter().enumerate() {
                let name = match dimension {
                    Dimension::Fixed(len) => {
                        shape.push(*len);
                        continue;
                    }
                    Dimension::Named(name) => name.clone(),
                    Dimension::Free => format!("{}:{axis}", port.name),
                };
                shape.push(lengths.iter().find(|entry| entry.0 == name).map_or(1, |entry| entry.1));
                unused.retain(|entry| entry.0 != name);
                names.push((axis, name));
            }
            let input = graph.typed_input(shape, port.kind()?.dtype());
            names.iter().try_for_each(|(axis, name)| graph.name_dimension(input, *axis, name))?;
            inputs.push(input);
        }
        ensure!(unused.is_empty(), Shape, op, "no input has a dimension named {:?}", unused[0].0);
        self.add_to(&mut graph, &inputs)?.into_iter().try_for_each(|output| graph.set_output_node(output))?;
        Ok(graph)
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model")
            .field("inputs", &self.inputs())
            .field("outputs", &self.outputs())
            .finish_non_exhaustive()
    }
}
