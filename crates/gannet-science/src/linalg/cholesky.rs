//! Positive definite matrices.

use gannet_core::autograd::Backward;
use gannet_core::{Result, Tensor};

use super::matrices::{adjoint, expect_square, mirrored, on_host, or_nan};
use super::primitive::Method;
use super::triangular::{LOWER, UPPER, substitute, substitute_all, substitute_all_with_status};

/// The lower triangular `L` with `L Lᴴ = (a + aᴴ) / 2`.
///
/// A matrix that is far from symmetric, or not positive definite to working precision, is an error that says which of the
/// batch it is. One that is not finite gives NaN.
#[track_caller]
pub fn cholesky(a: &Tensor) -> Result<Tensor> {
    let op = "cholesky";
    expect_square(op, a)?;
    on_host(op, a, |a| Method::Cholesky { refuses: true }.apply(op, &[a])).map(|[factor]| factor)
}

/// [`cholesky`] with a status in place of the error, as [`solve_with_status`](super::solve_with_status) has.
///
/// ```
/// use gannet::{Tensor, linalg};
///
/// let (factors, ok) = linalg::cholesky_with_status(&Tensor::from_vec([2, 1, 1], vec![9.0, -1.0])?)?;
/// assert_eq!((factors.flatten()?.to_string(), ok.to_vec::<bool>()?), ("[ 3. nan]".into(), vec![true, false]));
/// # Ok::<(), gannet::Error>(())
/// ```
#[track_caller]
pub fn cholesky_with_status(a: &Tensor) -> Result<(Tensor, Tensor)> {
    let op = "cholesky_with_status";
    expect_square(op, a)?;
    let results = on_host(op, a, |a| {
        let [factor, ok] = Method::Cholesky { refuses: false }.apply(op, &[a])?;
        Ok([or_nan(&factor, &ok)?, ok])
    });
    results.map(Into::into)
}

/// The `x` with `L Lᴴ x = b`, for the lower `factor` that [`cholesky`] gave. Otherwise as
/// [`solve_triangular`](super::solve_triangular).
#[track_caller]
pub fn cholesky_solve(factor: &Tensor, b: &Tensor) -> Result<Tensor> {
    substitute_all("cholesky_solve", factor, b, both_triangles)
}

/// [`cholesky_solve`] with a status in place of the error, as [`solve_with_status`](super::solve_with_status) has.
#[track_caller]
pub fn cholesky_solve_with_status(factor: &Tensor, b: &Tensor) -> Result<(Tensor, Tensor)> {
    substitute_all_with_status("cholesky_solve_with_status", factor, b, both_triangles)
}

fn both_triangles(factor: &Tensor) -> Result<Vec<(Tensor, gannet_linalg::Triangle)>> {
    Ok(vec![(factor.clone(), LOWER), (adjoint(factor)?, UPPER)])
}

/// `L⁻ᴴ S L⁻¹`, where `S` is half of `Lᴴ` times the gradient, mirrored (Murray, 2016).
pub(super) fn gradient(cx: &Backward) -> Result<Tensor> {
    let upper = adjoint(&cx.output(0)?)?;
    let inner = mirrored(&upper.matmul(&cx.grad()?)?)?.mul_scalar(0.5)?;
    substitute(&upper, UPPER, &adjoint(&substitute(&upper, UPPER, &inner)?)?)
}
