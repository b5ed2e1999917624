//! Complex numbers, Fourier transforms and factorisations.
//!
//! ONNX has no arithmetic on complex numbers, so a draft holds them as pairs: reals with a last axis of 2.

use gannet_core::ir::Spec;
use gannet_core::ir::base::dtype::part_type;
use gannet_core::ir::base::length::product;
use gannet_core::{Result, Tensor};
use gannet_science::ops::{Fourier, Kind, Method, Primitive};

use super::{lengths, reshaped};
use crate::export::draft::{Node, Value, int};
use crate::export::recorder::Recorder;

/// A transform of pairs to pairs. Runtimes agree best on `DFT` of `[rows, len, 2]`.
pub(super) fn fourier(to: &Recorder, op: &Fourier, x: &Tensor) -> Result<Value> {
    let axis = op.axis as isize;
    let is_inverse = op.kind == Kind::Inverse;
    let lines = x.swap_axes(axis, -2)?;
    let shape = lengths(&lines);
    let rows = reshaped(&lines, &[product(&shape[..shape.len() - 2]), op.len.into(), 2.into()])?;
    let sums = to.node_with("DFT", &[to.value(&rows)?], &[int("inverse", is_inverse.into())]);
    let sums = reshaped(&to.tensor(sums, &lengths(&rows))?, &shape)?.swap_axes(axis, -2)?;
    // ONNX's inverse divides by the length.
    let scale_of_dft = if is_inverse { 1.0 / op.len as f64 } else { 1.0 };
    if op.scale == scale_of_dft {
        return to.value(&sums);
    }
    let factor = if is_inverse { op.scale * op.len as f64 } else { op.scale };
    to.value(&sums.mul_scalar(factor)?)
}

pub(super) fn factorisation(to: &Recorder, op: &Primitive, x: &[Tensor], outputs: &[Spec]) -> Result<Vec<Value>> {
    let (name, mut flags) = match op.method {
        Method::Cholesky { refuses } => ("gannet.Cholesky", vec![("refuses", refuses)]),
        Method::Lu { refuses } => ("gannet.Lu", vec![("refuses", refuses)]),
        Method::SolveTriangular { triangle, refuses } => {
            ("gannet.SolveTriangular", vec![("upper", triangle.upper), ("unit", triangle.unit), ("refuses", refuses)])
        }
        Method::Solve => ("gannet.Solve", Vec::new()),
        Method::Qr => ("gannet.Qr", Vec::new()),
        Method::Eigh { vectors } => ("gannet.Eigh", vec![("vectors", vectors)]),
        Method::Svd { vectors } => ("gannet.Svd", vec![("vectors", vectors)]),
    };
    flags.push(("complex", x[0].dtype().is_complex()));
    let attributes = flags.into_iter().map(|(name, flag)| int(name, flag.into())).collect();
    let node = Node { op: name.into(), inputs: to.values(x)?, attributes, ..Node::default() };
    Ok(to.multi_output(node, &outputs.iter().map(|output| part_type(output.dtype)).collect::<Vec<_>>()))
}
