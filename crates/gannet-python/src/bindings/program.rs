//! A graph of ATen operators, from the plain data that `_encoding.py` makes of it.

use gannet_core::Dtype;
use gannet_core::ir::kernels::settings::with_threads;
use gannet_core::profile::profile;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyCapsule, PyFloat, PyList, PyString, PyTuple};

use super::work::{Threads, detached};
use super::{dlpack, exception};
use crate::aten::{self, Arg, Declaration, Node, Number, Output};

type Object<'py> = Bound<'py, PyAny>;
type Capsules<'py> = Vec<Bound<'py, PyCapsule>>;

fn number(object: &Object) -> PyResult<Number> {
    if object.is_instance_of::<PyBool>() {
        object.extract().map(Number::Bool)
    } else if object.is_instance_of::<PyFloat>() {
        object.extract().map(Number::Float)
    } else {
        object.extract().map(Number::Int)
    }
}

fn each<T>(objects: &[Object], convert: fn(&Object) -> PyResult<T>) -> PyResult<Vec<T>> {
    objects.iter().map(convert).collect()
}

fn arg(object: &Object) -> PyResult<Arg> {
    if object.is_none() {
        Ok(Arg::None)
    } else if object.is_instance_of::<PyString>() {
        object.extract().map(Arg::Text)
    } else if object.is_instance_of::<PyList>() {
        each(&object.extract::<Vec<Object>>()?, arg).map(Arg::List)
    } else if object.is_instance_of::<PyTuple>() {
        let (kind, place): (String, usize) = object.extract()?;
        Ok(if kind == "value" { Arg::Value(place) } else { Arg::Symbolic(place) })
    } else {
        number(object).map(Arg::Number)
    }
}

fn declaration(object: &Object) -> PyResult<Declaration> {
    let (dtype, shape, strides, offset): (String, Vec<Object>, Vec<Object>, Object) = object.extract()?;
    let dtype = match dtype.as_str() {
        "torch.float32" => Dtype::F32,
        "torch.float64" => Dtype::F64,
        "torch.float16" => Dtype::F16,
        "torch.bfloat16" => Dtype::BF16,
        "torch.int64" => Dtype::I64,
        "torch.int32" => Dtype::I32,
        "torch.int8" => Dtype::I8,
        "torch.uint8" => Dtype::U8,
        "torch.bool" => Dtype::Bool,
        _ => return Err(PyValueError::new_err(format!("gannet does not take {dtype}"))),
    };
    Ok(Declaration { dtype, shape: each(&shape, arg)?, strides: each(&strides, arg)?, offset: arg(&offset)? })
}

fn node(object: &Object) -> PyResult<Node> {
    let (operator, args, results): (String, Vec<Object>, Vec<Object>) = object.extract()?;
    let result = |result: &Object| if result.is_none() { Ok(None) } else { declaration(result).map(Some) };
    Ok(Node { operator, args: each(&args, arg)?, results: each(&results, result)? })
}

/// Operators that run as one plan.
#[pyclass(frozen, module = "gannet._native")]
pub struct Program(aten::Program);

#[pymethods]
impl Program {
    #[new]
    fn new(inputs: Vec<Object>, nodes: Vec<Object>, outputs: Vec<(usize, bool)>) -> PyResult<Self> {
        let outputs = outputs.into_iter().map(|(value, is_visible)| Output { value, is_visible }).collect();
        aten::Program::new(each(&inputs, declaration)?, each(&nodes, node)?, outputs).map(Self).map_err(exception)
    }

    /// Why it cannot be lowered with these numbers, if it cannot.
    fn refusal(&self, numbers: Vec<Object>) -> PyResult<Option<String>> {
        let numbers = each(&numbers, number)?;
        // Constants are computed on the way, which must not start a second pool.
        Ok(with_threads(1, || self.0.check(&numbers)).err().map(|error| error.message().into()))
    }

    /// The outputs, and the table of its kernels' times if that is asked for.
    fn run<'py>(
        &self,
        py: Python<'py>,
        numbers: Vec<Object>,
        inputs: Capsules,
        threads: usize,
        is_profiled: bool,
    ) -> PyResult<(Capsules<'py>, Option<String>)> {
        let plan = self.0.specialised(&each(&numbers, number)?).map_err(exception)?;
        let threads = if plan.is_worth_threads() { threads } else { 1 };
        let inputs = inputs.iter().map(dlpack::import).collect::<PyResult<Vec<_>>>()?;
        let (outputs, table) = detached(py, Threads::OfPyTorch(threads), || {
            if !is_profiled {
                return Ok((plan.run(&inputs)?, None));
            }
            let (outputs, profile) = profile(|| plan.run(&inputs));
            Ok((outputs?, Some(format!("{profile:#}"))))
        })?;
        Ok((outputs.into_iter().map(|output| dlpack::export(py, output)).collect::<PyResult<_>>()?, table))
    }
}
