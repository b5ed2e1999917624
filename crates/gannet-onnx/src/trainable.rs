//! A model whose weights are parameters.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use gannet_core::{Device, Result, Tensor, Var, default_device, ir};
use gannet_graph::{Compiled, compile};
use gannet_nn::nn::{Module, Visitor};

use crate::export::imported;
use crate::load::{Loaded, Source};
use crate::model::Function;
use crate::program::{Graph, Slot, Value};
use crate::{LoadOptions, Port, rewrite};

/// An ONNX model as a [`Module`], for fine-tuning.
///
/// Its parameters are the float initializers that have axes, under their names in the file. Batch norm's running
/// statistics are buffers; scalars, masks that hold infinities, and settings such as the scales of `Resize` stay
/// constant. It is planned for each set of input shapes, with its backward pass, as by [`compile`].
#[derive(Clone)]
pub struct Trainable {
    function: Arc<Function>,
    compiled: Arc<Compiled<'static>>,
    /// The name and role of each of the function's variables.
    names: Vec<(String, Role)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Parameter,
    Buffer,
    Setting,
}

/// The values that are not parameters, judged by how they are used.
fn special_roles(graph: &Graph) -> HashMap<Slot, Role> {
    let mut roles = HashMap::new();
    graph.each_node(&mut |node| {
        let (role, first) = match node.op.trim_start_matches("com.microsoft.") {
            "BatchNormalization" => (Role::Buffer, 3),
            "Range" | "OneHot" | "NonMaxSuppression" => (Role::Setting, 0),
            "Resize" | "Upsample" | "Clip" | "Pow" | "Pad" | "Dropout" | "RotaryEmbedding" => (Role::Setting, 1),
            "QuantizeLinear" | "DequantizeLinear" | "MatMulNBits" | "GatherBlockQuantized" | "QGemm" => {
                (Role::Setting, 1)
            }
            name if name.starts_with("QLinear") => (Role::Setting, 1),
            "GroupQueryAttention" => (Role::Setting, 7),
            _ => return,
        };
        roles.extend(node.inputs.iter().skip(first).flatten().map(|&slot| (slot, role)));
    });
    roles
}

/// Where the weights are, or else the inputs.
fn device_of(function: &Function, inputs: &[&Tensor]) -> Device {
    let of_weights = function.variables.first().map(|(_, var)| ir::inspect_var(var, Tensor::device));
    of_weights.or(inputs.first().map(|input| input.device())).unwrap_or_else(default_device)
}

impl Trainable {
    /// Loads the model at `path` onto the default device, as [`Model::load`](crate::Model::load) does.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Self::load_with(path, LoadOptions::default())
    }

    /// [`Self::load`] with other options.
    pub fn load_with(path: impl AsRef<Path>, options: LoadOptions) -> Result<Self> {
        let mut loaded = Loaded::from_source("Trainable::load", Source::File(path.as_ref()))?;
        let roles = special_roles(&loaded.graph);
        let device = default_device();
        let (mut variables, mut names) = (Vec::new(), Vec::new());
        for (name, slot) in std::mem::take(&mut loaded.initializers) {
            let role = roles.get(&slot).copied().unwrap_or(Role::Parameter);
            let Some(Value::Tensor(tensor, kind)) = &loaded.constants[slot] else { continue };
            let is_weight = role != Role::Setting && tensor.rank() > 0 && tensor.dtype().is_float() && kind.bits() > 8;
            if is_weight && tensor.is_finite()?.all(None, false)?.item()? {
                let tensor = tensor.to(device)?;
                variables.push((slot, if role == Role::Buffer { Var::frozen(tensor) } else { Var::new(tensor) }));
                names.push((name, role));
                loaded.constants[slot] = None;
            }
        }
        let function = Arc::new(Function::new(rewrite::run(loaded), variables, options).to(device)?);
        let shared = function.clone();
        let compiled = compile(move |inputs| shared.evaluate("Trainable::run", device_of(&shared, inputs), inputs));
        Ok(Self { function, compiled: Arc::new(compiled), names })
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
        self.function.by_name("Trainable::run", inputs, |inputs| self.call(inputs))
    }

    /// [`Self::run`] with tensors in the order of [`Self::inputs`] and [`Self::outputs`].
    pub fn call(&self, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        let op = "Trainable::run";
        let device = device_of(&self.function, inputs);
        self.function.check(op, device, inputs)?;
        self.compiled.call(inputs).map_err(|error| self.function.with_node(op, device, inputs, error))
    }

    /// [`Self::call`] as one node of an export.
    pub(crate) fn call_for_export(&self, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        let op = "Trainable::export";
        let device = device_of(&self.function, inputs);
        self.function.check(op, device, inputs)?;
        imported::record(&self.function, op, device, inputs)
    }
}

impl Module for Trainable {
    fn visit(&self, visitor: &mut Visitor) {
        for ((name, role), (_, var)) in self.names.iter().zip(&self.function.variables) {
            if *role == Role::Buffer { visitor.buffer(name, var) } else { visitor.field(name, var) }
        }
    }
}

impl fmt::Debug for Trainable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Trainable");
        fields.field("inputs", &self.inputs()).field("outputs", &self.outputs()).finish_non_exhaustive()
    }
}
