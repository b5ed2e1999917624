//! The factorisations of the `gannet` domain. With the attribute `complex`, matrices are pairs along a last axis.

use gannet_core::ops::to_parts;
use gannet_core::{Result, Tensor};
use gannet_science::ops::{Method, Triangle};

use super::Operator::Several;
use super::Table;
use crate::call::Call;

pub(super) const OPERATORS: Table = &[
    ("Cholesky", Several(|call| apply("cholesky", Method::Cholesky { refuses: call.flag("refuses", true)? }, call))),
    ("Lu", Several(|call| apply("solve", Method::Lu { refuses: call.flag("refuses", true)? }, call))),
    ("SolveTriangular", Several(solve_triangular)),
    ("Solve", Several(|call| apply("solve", Method::Solve, call))),
    ("Qr", Several(|call| apply("qr", Method::Qr, call))),
    ("Eigh", Several(|call| apply("eigh", Method::Eigh { vectors: call.flag("vectors", true)? }, call))),
    ("Svd", Several(|call| apply("svd", Method::Svd { vectors: call.flag("vectors", true)? }, call))),
];

fn solve_triangular(call: &Call) -> Result<Vec<Tensor>> {
    let triangle = Triangle { upper: call.flag("upper", false)?, unit: call.flag("unit", false)? };
    apply("solve_triangular", Method::SolveTriangular { triangle, refuses: call.flag("refuses", true)? }, call)
}

fn apply(name: &'static str, method: Method, call: &Call) -> Result<Vec<Tensor>> {
    let mut inputs = call.tensors()?;
    if call.flag("complex", false)? {
        inputs = inputs.iter().map(Tensor::view_as_complex).collect::<Result<_>>()?;
    }
    method.apply_checked(name, &inputs)?.iter().map(to_parts).collect()
}
