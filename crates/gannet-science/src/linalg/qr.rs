//! The QR factorisation.

use gannet_core::autograd::Backward;
use gannet_core::ir::base::Length;
use gannet_core::ir::fixed_length;
use gannet_core::{Result, Tensor, formula};

use super::matrices::{adjoint, expect_matrices, mirrored, on_host, scale_columns, sides};
use super::primitive::Method;
use super::triangular::{UPPER, substitute};
use crate::support::narrowed;

/// The thin factors of `[.., m, n]` matrices: with `k` the smaller length, `Q` of `[.., m, k]` with orthonormal columns, and
/// the upper triangular `R` of `[.., k, n]`, whose diagonal is real and not negative.
///
/// It has derivatives where the first `k` columns are independent.
#[track_caller]
pub fn qr(a: &Tensor) -> Result<(Tensor, Tensor)> {
    let op = "qr";
    expect_matrices(op, a)?;
    let factors = on_host(op, a, |a| {
        let [q, r] = Method::Qr.apply(op, &[a])?;
        let diagonal = r.detach().diagonal(0)?.real()?;
        // Zero counts as positive, and NaN stays.
        let sign = formula!("qr", |x| x.lt(0.0).select(-1.0, x.eq(x).select(1.0, x)));
        let signs = sign.apply(&[&diagonal], &[], diagonal.dtype())?;
        Ok([scale_columns(&q, &signs)?, scale_columns(&r.t()?, &signs)?.t()?.triu(0)?])
    });
    factors.map(Into::into)
}

/// After Liao and others (2019).
pub(super) fn gradient(cx: &Backward) -> Result<Tensor> {
    let (q, r) = (cx.output(0)?, cx.output(1)?);
    let (grad_q, grad_r) = (cx.grad_of(0)?, cx.grad_of(1)?);
    let [k, n] = sides(&r);
    if k == n || fixed_length(k) == fixed_length(n) {
        return gradient_of_tall([&q, &r], [&grad_q, &grad_r]);
    }
    // The further columns of a wide matrix are `Q` times those of `R`.
    let split = |x: &Tensor| -> Result<_> {
        let last = x.rank() - 1;
        Ok((narrowed(x, last, Length::ZERO, k)?, narrowed(x, last, k, n - k)?))
    };
    let (square, rest) = split(&r)?;
    let (grad_square, grad_rest) = split(&grad_r)?;
    let grad_q = grad_q.add(&q.matmul(&rest.matmul(&adjoint(&grad_rest)?)?)?)?;
    let leading_columns = gradient_of_tall([&q, &square], [&grad_q, &grad_square])?;
    Tensor::cat(&[&leading_columns, &q.matmul(&grad_rest)?], -1)
}

fn gradient_of_tall([q, r]: [&Tensor; 2], [grad_q, grad_r]: [&Tensor; 2]) -> Result<Tensor> {
    let mixed = mirrored(&r.matmul(&adjoint(grad_r)?)?.sub(&adjoint(grad_q)?.matmul(q)?)?)?;
    let sum = grad_q.add(&q.matmul(&mixed)?)?;
    adjoint(&substitute(r, UPPER, &adjoint(&sum)?)?)
}
