//! An ONNX model, for `gannet.onnx`.

use std::path::PathBuf;

use gannet_core::autograd::refs;
use gannet_core::ir::kernels::settings::default_threads;
use gannet_core::{Dtype, Result, Tensor, ir};
use gannet_onnx::{Dimension, LoadOptions, Port, declaration};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyCapsule};

use super::dlpack;
use super::work::{Threads, detached};

/// The length of an axis, or its name.
#[derive(IntoPyObject)]
enum Length {
    Fixed(usize),
    Named(String),
}

/// A port's name, element type and shape.
type Described = (String, &'static str, Option<Vec<Option<Length>>>);

fn described(port: &Port) -> Described {
    let length = |dimension: &Dimension| match dimension {
        Dimension::Fixed(len) => Some(Length::Fixed(*len)),
        Dimension::Named(name) => Some(Length::Named(name.clone())),
        _ => None,
    };
    let (element_type, shape) = declaration(port);
    (port.name.clone(), element_type, shape.map(|shape| shape.iter().map(length).collect()))
}

/// `output` as ONNX Runtime gives it: row-major, in memory of its own. NumPy has no `bf16`.
fn for_numpy(output: Tensor) -> Result<Tensor> {
    if output.dtype() == Dtype::BF16 {
        return output.cast(Dtype::F32)?.to_contiguous();
    }
    if output.is_contiguous() && ir::is_unique(&output) { Ok(output) } else { output.copy() }
}

fn threads(own: usize, of_pytorch: usize) -> Threads {
    match (own, of_pytorch) {
        (0, 0) => Threads::Own(default_threads()),
        (0, count) => Threads::OfPyTorch(count),
        (count, _) => Threads::Own(count),
    }
}

/// A loaded model. A thread count of 0 means that none is set.
#[pyclass(frozen, module = "gannet._native")]
pub struct Model(gannet_onnx::Model);

#[pymethods]
impl Model {
    #[new]
    fn new(py: Python, path_or_bytes: &Bound<PyAny>, own_threads: usize, pytorch_threads: usize) -> PyResult<Self> {
        // ONNX Runtime lets axes of one name differ.
        let options = LoadOptions::default().check_names(false);
        let threads = threads(own_threads, pytorch_threads);
        let model = if let Ok(bytes) = path_or_bytes.cast::<PyBytes>() {
            let bytes = bytes.as_bytes();
            detached(py, threads, || gannet_onnx::Model::from_bytes(bytes, options))
        } else {
            let path: PathBuf = path_or_bytes.extract()?;
            detached(py, threads, || gannet_onnx::Model::load_with(path, options))
        };
        model.map(Self)
    }

    fn inputs(&self) -> Vec<Described> {
        self.0.inputs().iter().map(described).collect()
    }

    fn outputs(&self) -> Vec<Described> {
        self.0.outputs().iter().map(described).collect()
    }

    /// All outputs, given all inputs in their order.
    fn run<'py>(
        &self,
        py: Python<'py>,
        inputs: Vec<Bound<PyCapsule>>,
        own_threads: usize,
        pytorch_threads: usize,
    ) -> PyResult<Vec<Bound<'py, PyCapsule>>> {
        let inputs = inputs.iter().map(dlpack::import).collect::<PyResult<Vec<_>>>()?;
        let outputs = detached(py, threads(own_threads, pytorch_threads), || {
            self.0.call(&refs(&inputs))?.into_iter().map(for_numpy).collect::<Result<Vec<_>>>()
        })?;
        outputs.into_iter().map(|output| dlpack::export(py, output)).collect()
    }
}
