//! What depends on the rank: least squares, and the pseudo-inverse.

use gannet_core::ir::fixed_length;
use gannet_core::{Dtype, Result, Tensor, ensure, formula};

use super::matrices::{adjoint, expect_matrices, identity, leading, on_host_single, per_matrix, sides, solve_on_host};
use super::spectral::{is_wide, raw_svd, singular_values};
use crate::support::{broadcast, derivative_rule, epsilon, shape_of, with_derivative};

/// The `x` that brings `a @ x` nearest to `b`, and of several such the shortest. `b` is as for [`solve`](super::solve).
///
/// Singular values count as zero if they are at most `rtol` times the largest. By default that is the dtype's epsilon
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
pub fn lstsq(a: &Tensor, b: &Tensor, rtol: Option<f64>) -> Result<Tensor> {
    let op = "lstsq";
    let rtol = checked_rtol(op, a, rtol)?;
    let (solution, _) = solve_on_host(op, a, b, |a, b| Ok((PseudoInverse::of(op, a, rtol)?.times(b)?, None)))?;
    Ok(solution)
}

/// The pseudo-inverse of Moore and Penrose. The `rtol` and the derivatives are as for [`lstsq`].
#[track_caller]
pub fn pinv(a: &Tensor, rtol: Option<f64>) -> Result<Tensor> {
    let op = "pinv";
    let rtol = checked_rtol(op, a, rtol)?;
    on_host_single(op, a, |a| {
        let inverse = PseudoInverse::of(op, a, rtol)?;
        let [m, n] = sides(a);
        // The identity is of the shorter side.
        let identities = |len| broadcast(&identity(len, a)?, &[&leading(a)[..], &[len, len]].concat());
        if is_wide(a) { inverse.times(&identities(m)?) } else { adjoint(&inverse.adjoint()?.times(&identities(n)?)?) }
    })
}

/// How many singular values are not zero by the `rtol` of [`lstsq`], as `I64`. A matrix that is not finite gives -1.
#[track_caller]
pub fn matrix_rank(a: &Tensor, rtol: Option<f64>) -> Result<Tensor> {
    let op = "matrix_rank";
    let rtol = checked_rtol(op, a, rtol)?;
    on_host_single(op, a, |a| {
        let is_not_finite = a.is_finite()?.all(Some(&[-2, -1]), false)?.not()?;
        let values = singular_values(op, &a.detach().mask_fill(&per_matrix(&is_not_finite)?, 0.0)?)?;
        is_nonzero(&values, rtol)?.sum(Some(&[-1]), false)?.mask_fill(&is_not_finite, -1.0)
    })
}

#[track_caller]
fn checked_rtol(op: &'static str, a: &Tensor, given: Option<f64>) -> Result<f64> {
    expect_matrices(op, a)?;
    let [m, n] = sides(a);
    let rtol = given.unwrap_or_else(|| fixed_length(m.max(n)) as f64 * epsilon(a));
    ensure!(rtol >= 0.0, Domain, op, "{:?}: the tolerance {rtol} is not a share of the largest value", shape_of(a));
    Ok(rtol)
}

/// Whether each singular value is more than zero.
fn is_nonzero(values: &Tensor, rtol: f64) -> Result<Tensor> {
    let largest = values.norm(Some(&[-1]), true, f64::INFINITY)?;
    let is_above = formula!("rank", |value, largest; rtol| value.gt(largest * rtol));
    is_above.apply(&[values, &largest], &[rtol], Dtype::Bool)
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
    fn of(op: &'static str, a: &Tensor, rtol: f64) -> Result<Self> {
        let [u, values, vh] = raw_svd(op, &a.detach())?;
        let reciprocal = formula!("pinv", |value, is_nonzero| is_nonzero.select(1.0 / value, 0.0));
        let reciprocals = reciprocal.apply(&[&values, &is_nonzero(&values, rtol)?], &[], values.dtype())?;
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
    let inverse_adjoint = inverse.adjoint()?;
    let grad = cx.grad()?;
    let grad_b = inverse_adjoint.times(&grad)?;
    cx.each(|input| {
        if input == 0 {
            return Ok(grad_b.clone());
        }
        let x = cx.output(0)?;
        let residual = cx.input(0)?.sub(&inverse.a.matmul(&x)?)?;
        let grad_residual = grad.sub(&inverse_adjoint.a.matmul(&grad_b)?)?;
        let outer = |left: &Tensor, right: &Tensor| left.matmul(&adjoint(right)?);
        let outside_range = outer(&residual, &inverse.times(&grad_b)?)?;
        let in_null_space = outer(&inverse_adjoint.times(&x)?, &grad_residual)?;
        outside_range.add(&in_null_space)?.sub(&outer(&grad_b, &x)?)
    })
});
