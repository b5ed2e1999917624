//! Slots that hold a quantised matrix.

use gannet_kernels::Dims;

use super::Var;
use crate::{QuantizedMatrix, Result, Tensor, ir};

impl Var {
    /// The quantised matrix that it holds, if it holds one.
    #[inline]
    pub fn quantized(&self) -> Option<QuantizedMatrix> {
        let form = *self.form().get()?;
        let words = self.get();
        form.fits(&words).then_some(QuantizedMatrix { form, words })
    }

    /// Stores `matrix` in place of whatever it holds. Linear layers and embeddings take such a slot as their weight.
    ///
    /// A slot keeps to the format and the shape of its first such matrix. [`Self::replace`] gives it floats again.
    pub fn set_quantized(&self, matrix: &QuantizedMatrix) -> Result<()> {
        let op = "Var::set_quantized";
        ensure!(!ir::is_tracing(), Graph, op, "a weight cannot be quantised in a traced function; do it before");
        let first = self.form().get_or_init(|| matrix.form);
        ensure!(
            *first == matrix.form,
            Dtype,
            op,
            "it has held {first}, so it cannot hold {}; make a new one",
            matrix.form
        );
        self.replace(&matrix.words).map(drop)
    }
}

/// Whether [`Var::set_quantized`] takes `matrix`.
pub fn can_hold(var: &Var, matrix: &QuantizedMatrix) -> bool {
    var.form().get().is_none_or(|form| *form == matrix.form)
}

/// The shape of what `var` stands for, quantised or not.
pub fn dense_shape(var: &Var) -> Dims {
    var.quantized().map_or_else(|| Dims::from_slice(var.get().shape()), |matrix| Dims::from_slice(&matrix.shape()))
}

/// The value of `var`, in `f32` if it is quantised.
#[track_caller]
pub fn dense_value(var: &Var) -> Result<Tensor> {
    match var.quantized() {
        Some(matrix) => matrix.dequantize(),
        None => Ok(var.get()),
    }
}
