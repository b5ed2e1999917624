//! What Python calls.

#[allow(unsafe_code)]
mod dlpack;
#[allow(unsafe_code)]
mod fork;
mod onnx;
#[allow(unsafe_code)]
mod openmp;
mod program;
mod work;

use gannet_core::{Error, ErrorKind};
use pyo3::exceptions::{PyMemoryError, PyOSError};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use work::{Threads, detached};

pyo3::import_exception!(gannet._errors, GannetError);
pyo3::import_exception!(gannet._errors, OutOfRangeError);

fn exception(error: Error) -> PyErr {
    let message = error.to_string();
    match error.kind() {
        ErrorKind::Index => OutOfRangeError::new_err(message),
        ErrorKind::OutOfMemory => PyMemoryError::new_err(message),
        ErrorKind::Io => PyOSError::new_err(message),
        _ => GannetError::new_err(message),
    }
}

/// The ATen operators that have a lowering.
#[pyfunction]
fn operators() -> Vec<&'static str> {
    crate::aten::operators()
}

/// A mask for dropout and the next state, from the state of PyTorch's generator.
#[pyfunction]
fn bernoulli<'py>(
    state: Bound<'py, PyCapsule>,
    shape: Vec<usize>,
    probability: f64,
) -> PyResult<Vec<Bound<'py, PyCapsule>>> {
    let py = state.py();
    let state = dlpack::import(&state)?;
    let drawn = detached(py, Threads::Own(1), || crate::aten::bernoulli(&state, &shape, probability))?;
    drawn.into_iter().map(|tensor| dlpack::export(py, tensor)).collect()
}

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    fork::register_handlers();
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<onnx::Model>()?;
    module.add_class::<program::Program>()?;
    module.add_function(wrap_pyfunction!(bernoulli, module)?)?;
    module.add_function(wrap_pyfunction!(operators, module)?)?;
    module.add_function(wrap_pyfunction!(openmp::share_threads_with, module)?)
}
