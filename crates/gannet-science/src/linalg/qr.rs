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
        let signs = formula!("qr", |x| x.lt(0.0).select(-1.0, x.eq(x).select(1.0, x))).apply(
            &[&diagonal],
            &[],
            diagonal.dtype(),
        )?;
        Ok([scale_columns(&q, &signs)?, scale_columns(&r.t()?, &signs)?.t()?.triu(0)?])
    });
    factors.map(Into::into)
}

/// After Liao and others (2019).
pub(super) fn gradient(cx: &Backward) -> Result<Tensor> {
    let (q, r, of_q, of_r) = (cx.output(0)?, cx.output(1)?, cx.grad_of(0)?, cx.grad_of(1)?);
    let [k, n] = sides(&r);
    if k == n || fixed_length(k) == fixed_length(n) {
        return gradient_of_tall([&q, &r], [&of_q, &of_r]);
    }
    // The further columns of a wide matrix are `Q` times those of `R`.
    let halves = |x: &Tensor| [(Length::ZERO, k), (k, n - k)].map(|(start, len)| narrowed(x, x.rank() - 1, start, len));
    let ([square, rest], [of_square, of_rest]) = (halves(&r), halves(&of_r));
    let of_rest = of_rest?;
    let of_q = of_q.add(&q.matmul(&rest?.matmul(&adjoint(&of_rest)?)?)?)?;
    Tensor::cat(&[&gradient_of_tall([&q, &square?], [&of_q, &of_square?])?, &q.matmul(&of_rest)?], -1)
}

fn gradient_of_tall([q, r]: [&Tensor; 2], [of_q, of_r]: [&Tensor; 2]) -> Result<Tensor> {
    let mixed = mirrored(&r.matmul(&adjoint(of_r)?)?.sub(&adjoint(of_q)?.matmul(q)?)?)?;
    adjoint(&substitute(r, UPPER, &adjoint(&of_q.add(&q.matmul(&mixed)?)?)?)?)
}
