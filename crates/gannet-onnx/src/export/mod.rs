//! Writing a graph or a function as an ONNX model.
//!
//! The function is traced with its named dimensions as open lengths, and each node of the trace is written into a draft.

mod control;
pub(crate) mod domain;
mod draft;
mod file;
pub(crate) mod imported;
mod lengths;
mod message;
mod ops;
mod recorder;
mod upgrade;

use std::cell::Cell;
use std::collections::{HashMap, HashSet};
use std::fmt;
use std::path::Path;
use std::rc::Rc;

use gannet_core::ir::base::{Length, length};
use gannet_core::ir::{self, Action, Argument, Context, Obstacles, Options, Spec};
use gannet_core::{Device, Dtype, Error, Result, Tensor, default_device};
use gannet_graph::{Executor, Graph};
use gannet_nn::nn::Module;

use crate::proto::ModelProto;
use crate::{Dimension, INTERNAL, Model, Port, Trainable};
use draft::Draft;
use recorder::{Recorder, declared};

/// A little under the 2 GiB that a protobuf message can hold.
const LARGEST_FILE: usize = 2_000_000_000;

/// An open axis is traced at this length or more, as one of length 1 would pass for an axis that is broadcast.
const LEAST_EXAMPLE: usize = 2;

#[derive(Debug, Clone)]
struct Input {
    shape: Vec<usize>,
    dtype: Dtype,
    device: Device,
}

/// A graph or a function on its way to an ONNX file, which [`Model`] and other runtimes load.
///
/// The function is traced as [`compile`](gannet_graph::compile) traces it. The `Var`s that it reads are stored with
/// the values that they have when it is saved, and it may not update any: call `eval` on a module first.
#[must_use = "call `save` to write the file"]
pub struct Export<'a> {
    function: Box<ir::Function<'a>>,
    inputs: Vec<Input>,
    input_names: Option<Vec<String>>,
    output_names: Option<Vec<String>>,
    /// An input, one of its axes, and the name of that. A later entry replaces an earlier one.
    dimensions: Vec<(usize, usize, String)>,
    /// By the id of each `Var`.
    weight_names: HashMap<u64, String>,
    largest_file: usize,
}

impl<'a> Export<'a> {
    /// An export of `function`, for inputs with the shapes and dtypes of `examples`. Their values are not used.
    pub fn function(function: impl Fn(&[&Tensor]) -> Result<Vec<Tensor>> + 'a, examples: &[&Tensor]) -> Self {
        let input = |x: &&Tensor| Input { shape: x.shape().into(), dtype: x.dtype(), device: x.device() };
        Self {
            function: Box::new(function),
            inputs: examples.iter().map(input).collect(),
            input_names: None,
            output_names: None,
            dimensions: Vec::new(),
            weight_names: HashMap::new(),
            largest_file: LARGEST_FILE,
        }
    }

    /// An export of `graph`, with its named dimensions and with its inputs and outputs in their order. An input of
    /// open width becomes `f32`.
    pub fn graph(graph: &'a Graph) -> Self {
        let function = |inputs: &[&Tensor]| {
            let bound = graph.inputs().iter().copied().zip(inputs.iter().copied().cloned()).collect();
            let outputs = Executor::default().execute(graph, bound)?;
            Ok(graph.ordered_outputs().iter().filter_map(|id| outputs.get(id).cloned()).collect())
        };
        let mut export = Self::function(function, &[]);
        for (index, node) in graph.inputs().iter().filter_map(|&id| graph.node(id).ok()).enumerate() {
            let dtype = node.dtype().unwrap_or(Dtype::F32);
            export.inputs.push(Input { shape: node.shape.clone(), dtype, device: default_device() });
            let named = |axis| Some((index, axis, node.dimension_name(axis)?.to_owned()));
            export.dimensions.extend((0..node.shape.len()).filter_map(named));
        }
        export
    }

    /// Names all the inputs, which are otherwise `input_0`, `input_1` and so on.
    pub fn input_names(self, names: &[&str]) -> Self {
        Self { input_names: Some(names.iter().map(|&name| name.into()).collect()), ..self }
    }

    /// Names all the outputs, which are otherwise `output_0`, `output_1` and so on.
    pub fn output_names(self, names: &[&str]) -> Self {
        Self { output_names: Some(names.iter().map(|&name| name.into()).collect()), ..self }
    }

    /// Stores the `Var`s of `module` under their names in it.
    pub fn weight_names(mut self, module: &impl Module) -> Self {
        self.weight_names.extend(module.named_state().into_iter().map(|(name, var)| (ir::var_id(&var), name)));
        self
    }

    /// Lets an axis of the input at this position take any length, which is the same for all axes of that name.
    /// The function must ask for it with [`Tensor::dim`], and not with [`Tensor::shape`].
    pub fn name_dimension(mut self, input: usize, axis: usize, name: &str) -> Self {
        self.dimensions.push((input, axis, name.into()));
        self
    }

    /// Keeps the dimension `name` at its declared length, where a graph or a model has left it open.
    pub fn fix_dimension(mut self, name: &str) -> Self {
        let axes: Vec<_> =
            self.dimensions.iter().filter(|entry| entry.2 == name).map(|entry| (entry.0, entry.1)).collect();
        self.dimensions.retain(|entry| !axes.contains(&(entry.0, entry.1)));
        self
    }

    /// Sets the size above which the weights go into a second file, beside the model. It is 2 GB by default, and at
    /// most.
    pub fn external_above(self, bytes: usize) -> Self {
        Self { largest_file: bytes.min(LARGEST_FILE), ..self }
    }

    /// Writes the model. Whenever this stops, the old model or the new one is at `path` whole, with its weights.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let op = "Export::save";
        file::save(op, path.as_ref(), self.model().map_err(|error| blame(op, error))?, self.largest_file)
    }

    /// The content of the file, for a model that needs no second one.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let op = "Export::to_bytes";
        file::encode(op, &self.model().map_err(|error| blame(op, error))?, self.largest_file)
    }

    fn like(mut self, inputs: &[Port], outputs: &[Port]) -> Self {
        let names = |ports: &[Port]| Some(ports.iter().map(|port| port.name.clone()).collect());
        (self.input_names, self.output_names) = (names(inputs), names(outputs));
        for (index, port) in inputs.iter().enumerate() {
            for (axis, dimension) in port.shape.iter().flatten().enumerate() {
                match dimension {
                    Dimension::Fixed(_) => {}
                    Dimension::Named(name) => self.dimensions.push((index, axis, name.clone())),
                    Dimension::Free => self.dimensions.push((index, axis, format!("{}:{axis}", port.name))),
                }
            }
        }
        self
    }

    /// The inputs, with their named axes open.
    fn arguments(&self) -> Result<Vec<Argument>> {
        let mut shapes: Vec<_> = self.inputs.iter().map(|input| length::fixed(&input.shape)).collect();
        let mut named = HashSet::new();
        let mut examples = HashMap::new();
        for (input, axis, name) in self.dimensions.iter().rev() {
            // The name that was given last holds.
            if !named.insert((input, axis)) {
                continue;
            }
            let absent = || fault!(Shape, "input {input} has no axis {axis} to name {name:?}");
            let len = *self.inputs.get(*input).and_then(|input| input.shape.get(*axis)).ok_or_else(absent)?;
            require!(!name.is_empty(), Graph, "the name of axis {axis} of input {input} is empty");
            let other = *examples.entry(name).or_insert(len);
            require!(other == len, Shape, "{name:?} names axes of the lengths {len} and {other}");
            shapes[*input][*axis] = Length::named(name, len.max(LEAST_EXAMPLE));
        }
        let argument = |(input, shape): (&Input, &length::Lengths)| {
            Ok(Argument { spec: Spec::packed_open(INTERNAL, shape, input.dtype)?.on(input.device), tracked: false })
        };
        self.inputs.iter().zip(&shapes).map(argument).collect()
    }

    /// The draft, and what is known of its outputs.
    fn draft(&self, arguments: &[Argument]) -> Result<(Draft, Vec<Spec>)> {
        require!(!ir::is_tracing(), Graph, "nothing can be exported from inside a traced function");
        let obstacles = Rc::new(Obstacles::default());
        let drafted = Cell::new(None);
        let write = |inputs: &[&Tensor]| {
            let outputs = (self.function)(inputs)?;
            let specs: Vec<_> = outputs.iter().map(|output| *ir::spec(output)).collect();
            let draft = expect_no_obstacles(&obstacles)
                .and_then(|()| Recorder::draft(inputs, &outputs, &obstacles, &self.weight_names));
            drafted.set(Some(draft.map(|draft| (draft, specs))));
            Ok(Vec::new())
        };
        let options = Options { obstacles: Some(obstacles.clone()), ..Options::default() };
        let context = Context { recording: true, checks_nan: false, ..Context::current() };
        let (trace, outcome) = context.scope(|| ir::trace(arguments, options, &write));
        outcome?;
        for node in &trace.func.nodes {
            if let Action::Write(var) = &node.action {
                let fix =
                    "call eval on a module with dropout or batch norm, and make other state an input and an output";
                return Err(fault!(Unsupported, "the function updates {var:?}, but a model has no state; {fix}"));
            }
        }
        drafted.take().expect("the function has returned")
    }

    fn model(&self) -> Result<ModelProto> {
        let arguments = self.arguments()?;
        let (draft, outputs) = self.draft(&arguments)?;
        require!(!outputs.is_empty(), Graph, "there are no outputs");
        let input_names = names("input", &self.input_names, self.inputs.len())?;
        let output_names = names("output", &self.output_names, outputs.len())?;
        let mut taken = HashSet::new();
        for name in input_names.iter().chain(&output_names) {
            require!(!name.is_empty() && taken.insert(name), Graph, "the name {name:?} is empty or is given twice");
        }
        let dimensions: Vec<_> = self.dimensions.iter().map(|(.., name)| name.as_str()).collect();
        let input_declarations = arguments.iter().map(|input| declared(&input.spec, &dimensions));
        let output_declarations = outputs.iter().map(|output| declared(output, &dimensions));
        let inputs: Vec<_> = input_names.into_iter().zip(input_declarations).collect();
        let outputs: Vec<_> = output_names.into_iter().zip(output_declarations).collect();
        message::model(&draft, &inputs, &outputs)
    }
}

/// Fails if the function has done what a file cannot follow.
fn expect_no_obstacles(obstacles: &Obstacles) -> Result<()> {
    if let Some(name) = obstacles.custom_op.get() {
        return Err(fault!(
            Unsupported,
            "{name} is a custom op, which a file cannot hold; call its tensor ops directly"
        ));
    }
    let Some((lengths, line)) = obstacles.pinned.get() else { return Ok(()) };
    let fix = "use `dim` and the ops that take a `Dim`, or close the dimension with fix_dimension";
    Err(fault!(Graph, "{lengths} cannot stay open, because the code at {line} turns it into plain numbers; {fix}"))
}

fn names(role: &str, given: &Option<Vec<String>>, count: usize) -> Result<Vec<String>> {
    let names = given.clone().unwrap_or_else(|| (0..count).map(|index| format!("{role}_{index}")).collect());
    require!(names.len() == count, Graph, "there are {count} {role}s, but {} names for them", names.len());
    Ok(names)
}

/// The exporter's own errors as those of `op`. Those of the function stay as they are.
fn blame(op: &'static str, error: Error) -> Error {
    if error.op() == INTERNAL { Error::new(error.kind(), op, error.message()) } else { error }
}

impl fmt::Debug for Export<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Export");
        fields.field("inputs", &self.inputs).field("dimensions", &self.dimensions).finish_non_exhaustive()
    }
}

impl Model {
    /// An export of the model with its names and open dimensions, for inputs like `examples`.
    pub fn export(&self, examples: &[&Tensor]) -> Export<'_> {
        let function = |inputs: &[&Tensor]| self.call_for_export(inputs);
        Export::function(function, examples).like(self.inputs(), self.outputs())
    }
}

impl Trainable {
    /// An export of the model with its present weights, its names and its open dimensions, for inputs like
    /// `examples`.
    pub fn export(&self, examples: &[&Tensor]) -> Export<'_> {
        let function = |inputs: &[&Tensor]| self.call_for_export(inputs);
        Export::function(function, examples).like(self.inputs(), self.outputs()).weight_names(self)
    }
}
