//! Quantising a module's weights, and the reverse. Either changes all of them or none.

use gannet_core::ir::{can_hold, is_tracing};
use gannet_core::ops::quantized::fitting_format;
use gannet_core::{BlockFormat, Error, QuantizedMatrix, Result, Var, ensure};

/// The weight of a linear layer or an embedding.
pub(super) struct Matrix {
    pub name: String,
    pub var: Var,
    /// Whether it is `[in, out]`.
    pub is_transposed: bool,
}

pub(super) fn quantize(matrices: Vec<Matrix>, format: BlockFormat) -> Result<()> {
    let op = "quantize";
    ensure!(!is_tracing(), Graph, op, "a module cannot be quantised in a traced function; do it before");
    let mut changes = Vec::new();
    for Matrix { name, var, is_transposed } in &matrices {
        let value = var.get().detach();
        if value.rank() != 2 || !value.dtype().is_float() || value.numel() == 0 {
            continue;
        }
        let rows = if *is_transposed { value.t()? } else { value };
        let Some(format) = fitting_format(format, rows.shape()[1]) else { continue };
        let named = |error: Error| Error::new(error.kind(), op, format!("{name}: {}", error.message()));
        let matrix = QuantizedMatrix::new(&rows, format).map_err(named)?;
        let matrix = if *is_transposed { matrix.t() } else { matrix };
        ensure!(can_hold(var, &matrix), Dtype, op, "{name} has been quantised in another format; make the layer anew");
        changes.push((var, matrix));
    }
    let cause = "no linear layer or embedding has float weights with a multiple of 32 inputs";
    ensure!(!changes.is_empty(), Domain, op, "{cause}");
    changes.iter().try_for_each(|(var, matrix)| var.set_quantized(matrix))
}

pub(super) fn dequantize(state: Vec<(String, Var)>) -> Result<()> {
    ensure!(!is_tracing(), Graph, "dequantize", "a module cannot be converted in a traced function; do it before");
    let mut changes = Vec::new();
    for (_, var) in &state {
        if let Some(matrix) = var.quantized() {
            changes.push((var, matrix.dequantize()?));
        }
    }
    changes.iter().try_for_each(|(var, floats)| var.replace(floats).map(drop))
}
