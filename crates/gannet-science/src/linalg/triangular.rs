//! Triangular systems.

use gannet_core::autograd::{Backward, Grads};
use gannet_core::{Result, Tensor};
use gannet_linalg::Triangle as Part;

use super::matrices::{adjoint, expect_square, or_identity, or_nan, solve_on_host, with_status};
use super::primitive::Method;

pub(super) const LOWER: Part = Part { upper: false, unit: false };
pub(super) const UPPER: Part = Part { upper: true, unit: false };

/// The part of a matrix that [`solve_triangular`] reads, with the diagonal.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Triangle {
    /// That below the diagonal.
    Lower,
    /// That above it.
    Upper,
}

/// The `x` with `a @ x = b`, where only one `triangle` of `a` is read. A zero on the diagonal is an error that says which
/// matrix of the batch has it. `b` is as for [`solve`](super::solve).
#[track_caller]
pub fn solve_triangular(a: &Tensor, b: &Tensor, triangle: Triangle) -> Result<Tensor> {
    substitute_all("solve_triangular", a, b, |a| Ok(vec![(a.clone(), part(triangle))]))
}

/// [`solve_triangular`] with a status in place of the error, as [`solve_with_status`](super::solve_with_status) has.
#[track_caller]
pub fn solve_triangular_with_status(a: &Tensor, b: &Tensor, triangle: Triangle) -> Result<(Tensor, Tensor)> {
    substitute_all_with_status("solve_triangular_with_status", a, b, |a| Ok(vec![(a.clone(), part(triangle))]))
}

fn part(triangle: Triangle) -> Part {
    if triangle == Triangle::Upper { UPPER } else { LOWER }
}

/// Solves with each of the `triangles` that are made from `a`, which all have its diagonal. A singular one is an error.
#[track_caller]
pub(super) fn substitute_all(
    op: &'static str,
    a: &Tensor,
    b: &Tensor,
    triangles: impl FnOnce(&Tensor) -> Result<Vec<(Tensor, Part)>>,
) -> Result<Tensor> {
    expect_square(op, a)?;
    let (solution, _) = solve_on_host(op, a, b, |a, b| {
        let mut x = b.clone();
        for (matrix, triangle) in triangles(a)? {
            [x] = Method::SolveTriangular { triangle, refuses: true }.apply(op, &[&matrix, &x])?;
        }
        Ok((x, None))
    })?;
    Ok(solution)
}

/// [`substitute_all`] with a status in place of the error.
#[track_caller]
pub(super) fn substitute_all_with_status(
    op: &'static str,
    a: &Tensor,
    b: &Tensor,
    triangles: impl FnOnce(&Tensor) -> Result<Vec<(Tensor, Part)>>,
) -> Result<(Tensor, Tensor)> {
    expect_square(op, a)?;
    let solved = solve_on_host(op, a, b, |a, b| {
        let diagonal = a.diagonal(0)?;
        let ok = diagonal.ne_scalar(0.0)?.and(&diagonal.is_finite()?)?.all(Some(&[-1]), false)?;
        let mut x = b.clone();
        for (matrix, triangle) in triangles(&or_identity(a, &ok)?)? {
            [x] = Method::SolveTriangular { triangle, refuses: false }.apply(op, &[&matrix, &x])?;
        }
        Ok((or_nan(&x, &ok)?, Some(ok)))
    });
    solved.map(with_status)
}

/// The solve of matrices with the same leading axes. A zero on the diagonal gives what IEEE 754 does.
pub(super) fn substitute(a: &Tensor, triangle: Part, b: &Tensor) -> Result<Tensor> {
    Method::SolveTriangular { triangle, refuses: false }.apply("solve_triangular", &[a, b]).map(|[x]| x)
}

pub(super) fn gradients(cx: &Backward, triangle: Part) -> Result<Grads> {
    let grad_b = substitute(&adjoint(&cx.input(0)?)?, Part { upper: !triangle.upper, ..triangle }, &cx.grad()?)?;
    cx.each(|input| {
        if input == 1 {
            return Ok(grad_b.clone());
        }
        let whole = grad_b.neg()?.matmul(&adjoint(&cx.output(0)?)?)?;
        let skipped = isize::from(triangle.unit);
        if triangle.upper { whole.triu(skipped) } else { whole.tril(-skipped) }
    })
}
