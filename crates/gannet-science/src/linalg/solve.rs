//! General square systems, by elimination.

use gannet_core::autograd::{Backward, will_record};
use gannet_core::{Result, Tensor};
use gannet_linalg::Triangle;

use super::matrices::{
    Solved, adjoint, expect_square, identities, on_host, on_host_single, or_identity, or_nan, solve_on_host,
    with_status,
};
use super::primitive::Method;
use super::triangular::{LOWER, UPPER, substitute};
use crate::support::{broadcast, derivative_rule, lengths, shape_of, with_derivative};

/// The `x` with `a @ x = b`. The right sides `b` are the columns of matrices, or one vector.
///
/// A matrix that is singular to working precision, as a pivot is no more than the rounding in it, is an error that says which
/// of the batch it is.
#[track_caller]
pub fn solve(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let op = "solve";
    expect_square(op, a)?;
    let (solution, _) = solve_on_host(op, a, b, |a, b| Ok((solve_or_fail(op, a, b)?, None)))?;
    Ok(solution)
}

/// [`solve`] for samplers and line searches, which cannot stop at an error. It also gives a `Bool` for each matrix, which is
/// false if that is singular or not finite. Its solution is then NaN, and sends back a gradient of zero.
#[track_caller]
pub fn solve_with_status(a: &Tensor, b: &Tensor) -> Result<(Tensor, Tensor)> {
    let op = "solve_with_status";
    expect_square(op, a)?;
    solve_on_host(op, a, b, |a, b| solve_or_flag(op, a, b)).map(with_status)
}

/// The inverse, with the errors of [`solve`]. To multiply by it, `solve` is faster and more accurate.
#[track_caller]
pub fn inverse(a: &Tensor) -> Result<Tensor> {
    let op = "inverse";
    expect_square(op, a)?;
    on_host_single(op, a, |a| solve_or_fail(op, a, &identities(a)?))
}

/// [`inverse`] with a status in place of the error, as [`solve_with_status`] has.
#[track_caller]
pub fn inverse_with_status(a: &Tensor) -> Result<(Tensor, Tensor)> {
    let op = "inverse_with_status";
    expect_square(op, a)?;
    let results = on_host(op, a, |a| {
        let (inverse, ok) = with_status(solve_or_flag(op, a, &identities(a)?)?);
        Ok([inverse, ok])
    });
    results.map(Into::into)
}

fn solve_or_fail(op: &'static str, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    // A singular matrix is refused even if there is no right side.
    if will_record(&[a, b]) || shape_of(b).contains(&0) {
        return through_factors(op, a, b);
    }
    Method::Solve.apply(op, &[a, b]).map(|[x]| x)
}

pub(super) fn through_factors(op: &'static str, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let [factors, order] = Method::Lu { refuses: true }.apply(op, &[&a.detach()])?;
    Solve { adjoint: false }.apply([a, &factors, &order], b)
}

fn solve_or_flag(op: &'static str, a: &Tensor, b: &Tensor) -> Result<Solved> {
    let [factors, order, _, ok] = Method::Lu { refuses: false }.apply(op, &[&a.detach()])?;
    let solution = Solve { adjoint: false }.apply([a, &or_identity(&factors, &ok)?, &order], b)?;
    Ok((or_nan(&solution, &ok)?, Some(ok)))
}

/// A solve with a matrix, or with its adjoint, whose factors are known. Every derivative uses the same ones.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Solve {
    pub adjoint: bool,
}

impl Solve {
    /// `factors` and `order` are those of [`Method::Lu`] for `a`.
    pub(super) fn apply(self, [a, factors, order]: [&Tensor; 3], b: &Tensor) -> Result<Tensor> {
        let rows = broadcast(&order.unsqueeze(-1)?, &lengths(b))?;
        let right_sides = b.detach();
        let solution = if self.adjoint {
            let factors = adjoint(factors)?;
            let halfway = substitute(&factors, LOWER, &right_sides)?;
            let permuted = substitute(&factors, Triangle { unit: true, ..UPPER }, &halfway)?;
            permuted.scatter(-2, &rows, &permuted)?
        } else {
            let halfway = substitute(factors, Triangle { unit: true, ..LOWER }, &right_sides.gather(-2, &rows)?)?;
            substitute(factors, UPPER, &halfway)?
        };
        with_derivative(self, &[b, a, factors, order], [solution]).map(|[solution]| solution)
    }
}

derivative_rule!(Solve, "solve", |self, cx| {
    let grad_b = Self { adjoint: !self.adjoint }.apply([&cx.input(1)?, &cx.input(2)?, &cx.input(3)?], &cx.grad()?)?;
    cx.each(|input| match input {
        0 => Ok(grad_b.clone()),
        _ if self.adjoint => cx.output(0)?.matmul(&adjoint(&grad_b.neg()?)?),
        _ => grad_b.neg()?.matmul(&adjoint(&cx.output(0)?)?),
    })
});

/// Through the factors themselves. Only an imported model needs it, as a file does not hold the derivative of [`Solve`].
pub(super) fn factors_gradient(cx: &Backward) -> Result<Tensor> {
    let factors = cx.output(0)?;
    let grad = cx.grad()?;
    let lower = factors.tril(-1)?.add(&identities(&factors)?)?;
    let upper = factors.triu(0)?;
    let grad_lower = adjoint(&lower)?.matmul(&grad.tril(-1)?)?.tril(-1)?;
    let inner = grad_lower.add(&grad.triu(0)?.matmul(&adjoint(&upper)?)?.triu(0)?)?;
    let left = substitute(&adjoint(&lower)?, UPPER, &inner)?;
    let permuted = adjoint(&substitute(&upper, UPPER, &adjoint(&left)?)?)?;
    permuted.scatter(-2, &broadcast(&cx.output(1)?.unsqueeze(-1)?, &lengths(&permuted))?, &permuted)
}
