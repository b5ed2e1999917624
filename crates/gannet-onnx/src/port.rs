//! A model's inputs and outputs, and the check of what is given for them.

use std::collections::HashMap;
use std::fmt;

use gannet_core::{Dtype, Result, Tensor, ensure, error};

use crate::kind::{Kind, type_name};
use crate::program::Value;
use crate::proto::{DimensionProto, ValueInfoProto};

/// The length of an axis, as a model declares it.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dimension {
    /// Exactly this.
    Fixed(usize),
    /// Any, but the same for all the inputs' axes of this name.
    Named(String),
    /// Any.
    Free,
}

/// An input or output of a model. It prints like `input_ids: int64 [batch, length]`.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// Its name.
    pub name: String,
    /// The dtype of its tensors, unless the model gives none that gannet has. ONNX's narrow types ride in wider ones.
    pub dtype: Option<Dtype>,
    /// Its axes, if the model declares them.
    pub shape: Option<Vec<Dimension>>,
    /// ONNX's code for the element type.
    code: i32,
    /// The shape with the file's names, which `check_names(false)` takes out of the other.
    declared: Option<Vec<Dimension>>,
}

impl Port {
    pub(crate) fn of(info: &ValueInfoProto) -> Self {
        let declared = info.kind.as_ref().and_then(|kind| kind.tensor_type.as_ref());
        let code = declared.map_or(0, |declared| declared.elem_type);
        let dimension =
            |given: &DimensionProto| match (given.dim_value.map(usize::try_from), given.dim_param.as_deref()) {
                (Some(Ok(len)), _) => Dimension::Fixed(len),
                // Converters write these for lengths that are unknown, and not thereby equal.
                (_, None | Some("" | "?" | "None" | "-1")) => Dimension::Free,
                (_, Some(name)) => Dimension::Named(name.into()),
            };
        let shape = declared.and_then(|declared| Some(declared.shape.as_ref()?.dim.iter().map(dimension).collect()));
        let dtype = Kind::from_code(code.into()).ok().map(Kind::dtype);
        Self { name: info.name.clone(), dtype, declared: Option::clone(&shape), shape, code }
    }

    pub(crate) fn kind(&self) -> Result<Kind> {
        Kind::from_code(self.code.into())
    }

    /// No such tensors, stacked along a new first axis.
    pub(crate) fn empty_stack(&self) -> Option<Value> {
        let length = |dimension: &Dimension| if let Dimension::Fixed(len) = *dimension { len } else { 0 };
        let shape: Vec<_> = [0].into_iter().chain(self.shape.iter().flatten().map(length)).collect();
        let kind = self.kind().ok()?;
        Some(Value::Tensor(kind.decode(&shape, &[]).ok()?, kind))
    }

    fn shape_text(&self) -> String {
        let Some(shape) = &self.shape else { return "of any shape".into() };
        format!("[{}]", shape.iter().map(Dimension::to_string).collect::<Vec<_>>().join(", "))
    }
}

/// A port as its file declares it: the standard's name for its element type, such as `int64`, and its shape.
pub fn declaration(port: &Port) -> (&'static str, Option<&[Dimension]>) {
    (type_name(port.code.into()), port.declared.as_deref())
}

impl fmt::Display for Dimension {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(len) => write!(f, "{len}"),
            Self::Named(name) => f.write_str(name),
            Self::Free => f.write_str("?"),
        }
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {} {}", self.name, type_name(self.code.into()), self.shape_text())
    }
}

fn listing(ports: &[Port]) -> String {
    if ports.is_empty() { "none".into() } else { ports.iter().map(Port::to_string).collect::<Vec<_>>().join("; ") }
}

/// The named tensors in the order of `ports`.
pub(crate) fn in_order<'a>(op: &'static str, ports: &[Port], given: &[(&str, &'a Tensor)]) -> Result<Vec<&'a Tensor>> {
    let mut unused = HashMap::with_capacity(given.len());
    for &(name, tensor) in given {
        ensure!(unused.insert(name, tensor).is_none(), Graph, op, "input {name:?} is given twice");
    }
    let found: Vec<_> = ports.iter().map(|port| unused.remove(&*port.name)).collect();
    if let Some((name, _)) = given.iter().find(|(name, _)| unused.contains_key(name)) {
        return Err(error!(Graph, op, "the model has no input {name:?}; its inputs are {}", listing(ports)));
    }
    let absent: Vec<_> = ports.iter().zip(&found).filter(|pair| pair.1.is_none()).map(|pair| pair.0.clone()).collect();
    ensure!(absent.is_empty(), Graph, op, "these inputs are missing: {}", listing(&absent));
    Ok(found.into_iter().flatten().collect())
}

/// Fails as `op` unless each tensor is what its port declares.
pub(crate) fn check(op: &'static str, ports: &[Port], given: &[&Tensor]) -> Result<()> {
    ensure!(ports.len() == given.len(), Graph, op, "{} inputs were given, for {}", given.len(), listing(ports));
    let mut lengths = HashMap::new();
    for (port, tensor) in ports.iter().zip(given) {
        let name = &port.name;
        let shape = gannet_core::ir::spec(tensor).shape();
        let dtype = tensor.dtype();
        let wanted = port.dtype.unwrap_or(dtype);
        ensure!(dtype == wanted, Dtype, op, "input {name:?} is {dtype}, but the model takes {wanted}");
        let Some(declared) = &port.shape else { continue };
        let fits = |(dimension, &len): (&Dimension, _)| !matches!(*dimension, Dimension::Fixed(fixed) if fixed != len);
        let is_right = declared.len() == shape.len() && declared.iter().zip(shape).all(fits);
        ensure!(is_right, Shape, op, "input {name:?} is {shape:?}, but the model takes {}", port.shape_text());
        for (dimension, &len) in declared.iter().zip(shape) {
            let Dimension::Named(axis) = dimension else { continue };
            let (earlier, source) = *lengths.entry(axis).or_insert((len, name));
            let fix = "if the model gives one name to axes that differ, use check_names(false) or --ignore-names";
            ensure!(
                earlier == len,
                Shape,
                op,
                "input {name:?} is {shape:?}, but {source:?} makes {axis:?} {earlier}; {fix}"
            );
        }
    }
    Ok(())
}
