//! Eigenvalues of Hermitian matrices, and singular values.

use gannet_core::autograd::Backward;
use gannet_core::ir::base::Length;
use gannet_core::ir::fixed_length;
use gannet_core::{Dtype, Result, Tensor, formula};

use super::matrices::{
    adjoint, expect_matrices, expect_square, identity, on_host, on_host_single, scale_columns, sides,
};
use super::primitive::Method;
use crate::support::{epsilon, lengths, number, shape_of};

/// Values that differ by at most this many epsilons of the largest are not told apart.
const RESOLUTION: f64 = 4.0;
/// Entries of a vector within this many epsilons of its largest are tied, and the first decides the sign.
const TIED: f64 = 64.0;

/// The real eigenvalues of `(a + aᴴ) / 2` in ascending order, and the eigenvectors as the columns of a matrix. The largest
/// entry of each is real and positive.
///
/// A matrix that is far from symmetric is an error, and one that is not finite gives NaN. The eigenvectors of a repeated
/// eigenvalue have no derivative, so a gradient through them is NaN; one through the values or the other vectors is right.
///
/// ```
/// use gannet::{Tensor, linalg};
///
/// let (values, vectors) = linalg::eigh(&Tensor::from_vec([2, 2], vec![2.0, 1.0, 1.0, 2.0])?)?;
/// assert_eq!(format!("{values:.3} {:.3}", vectors.select(1, 1)?), "[1. 3.] [0.707 0.707]");
/// # Ok::<(), gannet::Error>(())
/// ```
#[track_caller]
pub fn eigh(a: &Tensor) -> Result<(Tensor, Tensor)> {
    let op = "eigh";
    expect_square(op, a)?;
    let results = on_host(op, a, |a| {
        let [values, vectors] = Method::Eigh { vectors: true }.apply(op, &[a])?;
        Ok([values, vectors.mul(&leading_signs(&vectors)?.conj()?)?])
    });
    results.map(Into::into)
}

/// The eigenvalues of [`eigh`] alone, which takes less time.
#[track_caller]
pub fn eigvalsh(a: &Tensor) -> Result<Tensor> {
    let op = "eigvalsh";
    expect_square(op, a)?;
    on_host(op, a, |a| Method::Eigh { vectors: false }.apply(op, &[a])).map(|[values]| values)
}

/// The thin singular value decomposition `(U, S, Vᴴ)` of `[.., m, n]` matrices. With `k` the smaller length they are
/// `[.., m, k]`, the real `[.., k]` in descending order, and `[.., k, n]`. The largest entry of each column of `U` is real and
/// positive.
///
/// A matrix that is not finite gives NaN. Derivatives at repeated values are as for [`eigh`].
#[track_caller]
pub fn svd(a: &Tensor) -> Result<(Tensor, Tensor, Tensor)> {
    let op = "svd";
    expect_matrices(op, a)?;
    let results = on_host(op, a, |a| {
        let [u, values, vh] = raw_svd(op, a)?;
        let leading_signs = leading_signs(&u)?;
        Ok([u.mul(&leading_signs.conj()?)?, values, vh.mul(&leading_signs.t()?)?])
    });
    results.map(Into::into)
}

/// The singular values of [`svd`] alone, which takes less time.
#[track_caller]
pub fn svdvals(a: &Tensor) -> Result<Tensor> {
    let op = "svdvals";
    expect_matrices(op, a)?;
    on_host_single(op, a, |a| singular_values(op, a))
}

pub(super) fn is_wide(a: &Tensor) -> bool {
    let [m, n] = sides(a);
    m != n && fixed_length(m) < fixed_length(n)
}

pub(super) fn singular_values(op: &'static str, a: &Tensor) -> Result<Tensor> {
    let tall = if is_wide(a) { a.t()? } else { a.clone() };
    let [values] = Method::Svd { vectors: false }.apply(op, &[&tall])?;
    Ok(values)
}

/// [`svd`] with whatever signs the kernel leaves.
pub(super) fn raw_svd(op: &'static str, a: &Tensor) -> Result<[Tensor; 3]> {
    if is_wide(a) {
        let [values, u, vh] = Method::Svd { vectors: true }.apply(op, &[&a.t()?])?;
        return Ok([vh.t()?, values, u.t()?]);
    }
    Method::Svd { vectors: true }.apply(op, &[a]).map(|[values, u, vh]| [u, values, vh])
}

/// As a row, the sign of the largest entry of each column. A complex one moves with the vectors, and so is tracked.
fn leading_signs(vectors: &Tensor) -> Result<Tensor> {
    if shape_of(vectors)[vectors.rank() - 2] == 0 {
        return number(1.0, vectors)?.reshape(&[1, 1]);
    }
    let magnitudes = vectors.detach().abs()?;
    let largest = magnitudes.amax(-2, true)?;
    let is_tied = formula!("sign", |magnitude, largest; share| magnitude.ge(largest * share));
    let tied = is_tied.apply(&[&magnitudes, &largest], &[1.0 - TIED * epsilon(vectors)], magnitudes.dtype())?;
    let source = if vectors.dtype().is_complex() { vectors.clone() } else { vectors.detach() };
    source.gather(-2, &tied.argmax(-2, true)?)?.sign()
}

/// Which vectors, and which pairs of them, the loss depends on. Only those can make a gradient NaN.
struct UsedVectors {
    /// `[.., 1, k]`.
    columns: Tensor,
    /// `[.., k, k]`, with the diagonal.
    pairs: Tensor,
    /// The same without it.
    off_diagonal: Tensor,
    /// The least that is not zero to working precision, as `[.., 1, 1]`.
    least: Tensor,
}

impl UsedVectors {
    /// `ports` are the outputs that hold vectors, each with the axis that runs through one.
    fn new(cx: &Backward, values: &Tensor, ports: &[(usize, isize)]) -> Result<Self> {
        let mut columns = values.detach().zeros_like()?.cast(Dtype::Bool)?;
        for &(port, axis) in ports.iter().filter(|(port, _)| cx.grads()[*port].is_some()) {
            columns = columns.or(&cx.mask_or_ones(port)?.any(Some(&[axis]), false)?)?;
        }
        let columns = columns.unsqueeze(-2)?;
        let k = lengths(values)[values.rank() - 1];
        let pairs = columns.or(&columns.t()?)?;
        let off_diagonal = pairs.and(&identity(k, values)?.eq_scalar(0.0)?)?;
        let largest = values.detach().norm(Some(&[-1]), true, f64::INFINITY)?.unsqueeze(-1)?;
        Ok(Self { columns, pairs, off_diagonal, least: largest.mul_scalar(RESOLUTION * epsilon(values))? })
    }

    /// `1 / x` where it is `wanted`, or NaN there if `x` cannot be told from zero, and 0 elsewhere.
    fn reciprocals(&self, x: &Tensor, wanted: &Tensor, dtype: Dtype) -> Result<Tensor> {
        let reciprocal = formula!("spectral_backward", |x, wanted, least| {
            wanted.select(x.abs().le(least).select(f64::NAN, 1.0 / x), 0.0)
        });
        reciprocal.apply(&[x, wanted, &self.least], &[], x.dtype())?.cast(dtype)
    }

    /// The reciprocal of how far the value of each column lies above that of each row.
    fn over_gaps(&self, values: &Tensor, dtype: Dtype) -> Result<Tensor> {
        self.reciprocals(&values.unsqueeze(-2)?.sub(&values.unsqueeze(-1)?)?, &self.off_diagonal, dtype)
    }
}

/// Half of `x - xᴴ`.
fn skew(x: &Tensor) -> Result<Tensor> {
    x.sub(&adjoint(x)?)?.mul_scalar(0.5)
}

pub(super) fn eigh_gradient(cx: &Backward, has_vectors: bool) -> Result<Tensor> {
    let [values, vectors] = if has_vectors {
        [cx.output(0)?, cx.output(1)?]
    } else {
        Method::Eigh { vectors: true }.apply("eigvalsh", &[&cx.input(0)?])?
    };
    let mut left = scale_columns(&vectors, &cx.grad()?)?;
    if let Some(Some(grad_vectors)) = cx.grads().get(1) {
        let over_gaps = UsedVectors::new(cx, &values, &[(1, -2)])?.over_gaps(&values, vectors.dtype())?;
        let rotation = skew(&adjoint(&vectors)?.matmul(grad_vectors)?)?;
        left = left.add(&vectors.matmul(&rotation.mul(&over_gaps)?)?)?;
    }
    left.matmul(&adjoint(&vectors)?)
}

/// After Townsend (2016), and Wan and Zhang (2019) for complex matrices.
pub(super) fn svd_gradient(cx: &Backward, has_vectors: bool) -> Result<Tensor> {
    let [values, u, vh] = if has_vectors {
        [cx.output(0)?, cx.output(1)?, cx.output(2)?]
    } else {
        Method::Svd { vectors: true }.apply("svdvals", &[&cx.input(0)?])?
    };
    let mut left = scale_columns(&u, &cx.grad()?)?;
    let dtype = u.dtype();
    if cx.grads()[1..].iter().all(Option::is_none) {
        return left.matmul(&vh);
    }
    let used = UsedVectors::new(cx, &values, &[(1, -2), (2, -1)])?;
    let grad_u = cx.grad_of(1)?;
    let sums = values.unsqueeze(-2)?.add(&values.unsqueeze(-1)?)?;
    let along_u = adjoint(&u)?.matmul(&grad_u)?;
    let rotation_u = skew(&along_u)?;
    let rotation_v = skew(&vh.matmul(&adjoint(&cx.grad_of(2)?)?)?)?;
    // The diagonal holds changes of phase, which only complex vectors have.
    let wanted = if dtype.is_complex() { &used.pairs } else { &used.off_diagonal };
    let over_sums = used.reciprocals(&sums, wanted, dtype)?;
    let together = rotation_u.add(&rotation_v)?.mul(&used.over_gaps(&values, dtype)?)?;
    let opposed = rotation_u.sub(&rotation_v)?.mul(&over_sums)?;
    left = left.add(&u.matmul(&together.add(&opposed)?)?)?;
    let [m, n] = sides(&u);
    if cx.grads()[1].is_some() && m - n != Length::ZERO {
        let over_values = used.reciprocals(&values.unsqueeze(-2)?, &used.columns, dtype)?;
        left = left.add(&grad_u.sub(&u.matmul(&along_u)?)?.mul(&over_values)?)?;
    }
    left.matmul(&vh)
}
