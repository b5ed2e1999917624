//! Triangular systems.

use gannet_core::autograd::{Backward, Grads};
use gannet_core::{Result, Tensor};
use gannet_linalg::Triangle as Part;

use super::matrices::{Solved, adjoint, expect_square, or_identity, or_nan, solve_on_host, with_status};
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
    Ok(substitute_in_turn("solve_triangular", a, b, true, |a| Ok(vec![(a.clone(), part(triangle))]))?.0)
}

/// [`solve_triangular`] with a status in place of the error, as [`solve_with_status`](super::solve_with_status) has.
#[track_caller]
pub fn solve_triangular_with_status(a: &Tensor, b: &Tensor, triangle: Triangle) -> Result<(Tensor, Tensor)> {
    substitute_in_turn("solve_triangular_with_status", a, b, false, |a| Ok(vec![(a.clone(), part(triangle))]))
        .map(with_status)
}

fn part(triangle: Triangle) -> Part {
    if triangle == Triangle::Upper { UPPER } else { LOWER }
}

/// Solves with each of the `triangles` that are made from `a`, which all have its diagonal. A singular one is an error if it
/// `refuses`, and else there is a status.
#[track_caller]
pub(super) fn substitute_in_turn(
    op: &'static str,
    a: &Tensor,
    b: &Tensor,
    refuses: bool,
    triangles: impl FnOnce(&Tensor) -> Result<Vec<(Tensor, Part)>>,
) -> Result<Solved> {
    expect_square(op, a)?;
    solve_on_host(op, a, b, |a, b| {
        let solve = |a: &Tensor| {
            triangles(a)?.into_iter().try_fold(b.clone(), |x, (a, triangle)| {
                Method::SolveTriangular { triangle, refuses }.apply(op, &[&a, &x]).map(|[x]| x)
            })
        };
        if refuses {
            return Ok((solve(a)?, None));
        }
        let diagonal = a.diagonal(0)?;
        let ok = diagonal.ne_scalar(0.0)?.and(&diagonal.is_finite()?)?.all(Some(&[-1]), false)?;
        Ok((or_nan(&solve(&or_identity(a, &ok)?)?, &ok)?, Some(ok)))
    })
}

/// The solve of matrices with the same leading axes. A zero on the diagonal gives what IEEE 754 does.
pub(super) fn substitute(a: &Tensor, triangle: Part, b: &Tensor) -> Result<Tensor> {
    Method::SolveTriangular { triangle, refuses: false }.apply("solve_triangular", &[a, b]).map(|[x]| x)
}

pub(super) fn gradients(cx: &Backward, triangle: Part) -> Result<Grads> {
    let of_b = substitute(&adjoint(&cx.input(0)?)?, Part { upper: !triangle.upper, ..triangle }, &cx.grad()?)?;
    cx.each(|input| {
        if input == 1 {
            return Ok(of_b.clone());
        }
        let (whole, skipped) = (of_b.neg()?.matmul(&adjoint(&cx.output(0)?)?)?, isize::from(triangle.unit));
        if triangle.upper { whole.triu(skipped) } else { whole.tril(-skipped) }
    })
}
