//! Writing a graph or a function as an ONNX model.
//!
//! The function is traced into a [`Draft`] of ONNX nodes. If dimensions are named it is traced at several lengths, and
//! the drafts are merged into one that holds for any.

mod dimensions;
pub(crate) mod domain;
mod draft;
mod file;
mod message;
mod ops;
mod recorder;

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::path::Path;

use gannet_core::autograd::refs;
use gannet_core::{Device, Dtype, Error, Result, Tensor, default_device, ir};
use gannet_graph::{Executor, Graph};
use gannet_nn::nn::Module;

use crate::proto::ModelProto;
use crate::{Dimension, INTERNAL, Model, Port, Trainable};
use dimensions::Traced;

/// A little under the 2 GiB that a protobuf message can hold.
const LARGEST_FILE: usize = 2_000_000_000;

type Function<'a> = dyn Fn(&[Tensor]) -> Result<Vec<Tensor>> + 'a;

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
    function: Box<Function<'a>>,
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
            function: Box::new(move |inputs| function(&refs(inputs))),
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

    fn model(&self) -> Result<ModelProto> {
        let trace = |inputs: &[Input]| recorder::trace(&*self.function, inputs, &self.weight_names);
        let Traced { draft, inputs, outputs } =
            dimensions::trace_for_any_length(&self.inputs, &self.dimensions, &trace)?;
        require!(!outputs.is_empty(), Graph, "there are no outputs");
        let input_names = names("input", &self.input_names, self.inputs.len())?;
        let output_names = names("output", &self.output_names, outputs.len())?;
        let mut taken = HashSet::new();
        for name in input_names.iter().chain(&output_names) {
            require!(!name.is_empty() && taken.insert(name), Graph, "the name {name:?} is empty or is given twice");
        }
        let ports = |names: Vec<String>, shapes: Vec<_>| names.into_iter().zip(shapes).collect::<Vec<_>>();
        message::model(&draft, &ports(input_names, inputs), &ports(output_names, outputs))
    }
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
    /// An export of the model with its names and open dimensions, traced on inputs like `examples`.
    pub fn export(&self, examples: &[&Tensor]) -> Export<'_> {
        let function = |inputs: &[&Tensor]| self.call(inputs);
        Export::function(function, examples).like(self.inputs(), self.outputs())
    }
}

impl Trainable {
    /// An export of the model with its present weights, its names and its open dimensions, traced on inputs like
    /// `examples`.
    pub fn export(&self, examples: &[&Tensor]) -> Export<'_> {
        let function = |inputs: &[&Tensor]| self.call(inputs);
        Export::function(function, examples).like(self.inputs(), self.outputs()).weight_names(self)
    }
}
