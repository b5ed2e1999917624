//! What depends on the rank: least squares, and the pseudo-inverse.

use gannet_core::ir::fixed_length;
use gannet_core::{Dtype, Result, Tensor, ensure, formula};

use super::matrices::{adjoint, expect_matrices, for_each_matrix, identity, leading, on_host, sides, solve_on_host};
use super::spectral::{is_wide, singular_values, unsigned_svd};
use crate::support::{derivative_rule, epsilon, sizes, stretched, with_derivative};

/// The `x` that brings `a @ x` nearest to `b`, and of several such the shortest. `b` is as for [`solve`](super::solve).
///
/// Singular values count as zero if they are at most `tolerance` times the largest. By default that is the dtype's epsilon
/// times the longer side. Derivatives are those for matrices of the same rank.
///
/// ```
/// use gannet::{Tensor, linalg};
///
/// let (a, y) = (Tensor::from_vec([3, 2], vec![1., 0., 1., 1., 1., 2.])?, Tensor::from_vec([3], vec![1., 3., 5.])?);
/// assert_eq!(format!("{:.6}", linalg::lstsq(&a, &y, None)?), "[1. 2.]");
/// # Ok::<(), gannet::Error>(())
/// ```
#[track_caller]
pub fn lstsq(a: &Tensor, b: &Tensor, tolerance: Option<f64>) -> Result<Tensor> {
    let op = "lstsq";
    let tolerance = checked_tolerance(op, a, tolerance)?;
    Ok(solve_on_host(op, a, b, |a, b| Ok((PseudoInverse::of(op, a, tolerance)?.times(b)?, None)))?.0)
}

/// The pseudo-inverse of Moore and Penrose. The `tolerance` and the derivatives are as for [`lstsq`].
#[track_caller]
pub fn pinv(a: &Tensor, tolerance: Option<f64>) -> Result<Tensor> {
    let op = "pinv";
    let tolerance = checked_tolerance(op, a, tolerance)?;
    let result = on_host(op, a, |a| {
        // The identity is of the shorter side.
        let (inverse, [m, n]) = (PseudoInverse::of(op, a, tolerance)?, sides(a));
        let identities = |len| stretched(&identity(len, a)?, &[&leading(a)[..], &[len, len]].concat());
        Ok([if is_wide(a) {
            inverse.times(&identities(m)?)?
        } else {
            adjoint(&inverse.adjoint()?.times(&identities(n)?)?)?
        }])
    });
    result.map(|[inverse]| inverse)
}

/// How many singular values are not zero by the `tolerance` of [`lstsq`], as `I64`. A matrix that is not finite gives -1.
#[track_caller]
pub fn matrix_rank(a: &Tensor, tolerance: Option<f64>) -> Result<Tensor> {
    let op = "matrix_rank";
    let tolerance = checked_tolerance(op, a, tolerance)?;
    let rank = on_host(op, a, |a| {
        let is_spoilt = a.is_finite()?.all(Some(&[-2, -1]), false)?.not()?;
        let values = singular_values(op, &a.detach().mask_fill(&for_each_matrix(&is_spoilt)?, 0.0)?)?;
        Ok([counts(&values, tolerance)?.sum(Some(&[-1]), false)?.mask_fill(&is_spoilt, -1.0)?])
    });
    rank.map(|[rank]| rank)
}

#[track_caller]
fn checked_tolerance(op: &'static str, a: &Tensor, given: Option<f64>) -> Result<f64> {
    expect_matrices(op, a)?;
    let tolerance = given.unwrap_or_else(|| fixed_length(sides(a)[0].max(sides(a)[1])) as f64 * epsilon(a));
    ensure!(
        tolerance >= 0.0,
        Domain,
        op,
        "{:?}: the tolerance {tolerance} is not a share of the largest value",
        sizes(a)
    );
    Ok(tolerance)
}

/// Whether each singular value is more than zero.
fn counts(values: &Tensor, tolerance: f64) -> Result<Tensor> {
    let largest = values.norm(Some(&[-1]), true, f64::INFINITY)?;
    formula!("rank", |value, largest; tolerance| value.gt(largest * tolerance)).apply(
        &[values, &largest],
        &[tolerance],
        Dtype::Bool,
    )
}

/// `A⁺ = V S⁺ Uᴴ`, kept in its factors, as multiplying by them in turn leaves a far smaller residual.
struct PseudoInverse {
    a: Tensor,
    u: Tensor,
    /// A column.
    reciprocals: Tensor,
    vh: Tensor,
}

impl PseudoInverse {
    fn of(op: &'static str, a: &Tensor, tolerance: f64) -> Result<Self> {
        let [u, values, vh] = unsigned_svd(op, &a.detach())?;
        let reciprocal = formula!("pinv", |value, counts| counts.select(1.0 / value, 0.0));
        let reciprocals = reciprocal.apply(&[&values, &counts(&values, tolerance)?], &[], values.dtype())?;
        Ok(Self { a: a.clone(), u, reciprocals: reciprocals.cast(a.dtype())?.unsqueeze(-1)?, vh })
    }

    fn adjoint(&self) -> Result<Self> {
        Ok(Self {
            a: adjoint(&self.a)?,
            u: adjoint(&self.vh)?,
            reciprocals: self.reciprocals.clone(),
            vh: adjoint(&self.u)?,
        })
    }

    fn times(&self, b: &Tensor) -> Result<Tensor> {
        let Self { a, u, reciprocals, vh } = self;
        let solution = adjoint(vh)?.matmul(&adjoint(u)?.matmul(&b.detach())?.mul(reciprocals)?)?;
        with_derivative(LeastSquares, &[b, a, u, reciprocals, vh], [solution]).map(|[solution]| solution)
    }
}

/// [`PseudoInverse::times`]. Its derivative is that of Golub and Pereyra (1973), which needs no distinct singular values.
#[derive(Debug, PartialEq)]
struct LeastSquares;

derivative_rule!(LeastSquares, "lstsq", |self, cx| {
    let inverse = PseudoInverse { a: cx.input(1)?, u: cx.input(2)?, reciprocals: cx.input(3)?, vh: cx.input(4)? };
    let (turned, grad) = (inverse.adjoint()?, cx.grad()?);
    let of_b = turned.times(&grad)?;
    cx.each(|input| {
        if input == 0 {
            return Ok(of_b.clone());
        }
        let x = cx.output(0)?;
        let (residual, unseen) = (cx.input(0)?.sub(&inverse.a.matmul(&x)?)?, grad.sub(&turned.a.matmul(&of_b)?)?);
        let outer = |left: &Tensor, right: &Tensor| left.matmul(&adjoint(right)?);
        outer(&residual, &inverse.times(&of_b)?)?.add(&outer(&turned.times(&x)?, &unseen)?)?.sub(&outer(&of_b, &x)?)
    })
});
