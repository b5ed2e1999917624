//! Determinants.
//!
//! The textbook derivatives multiply by the inverse, which a singular matrix lacks, and the second also cancels near one. In
//! the bases of the singular vectors both are products of singular values, so that is where they are taken.

use gannet_core::autograd::{Grad, pull_back};
use gannet_core::ir::base::Length;
use gannet_core::{Complex, Dtype, Result, Tensor, with_default_device};
use gannet_graph::func::cond;

use super::matrices::{
    adjoint, expect_square, for_each_matrix, identities, identity, on_host, or_identity, scale_columns, sides,
};
use super::primitive::Method;
use super::solve::{Solve, inverse};
use crate::support::{derivative_rule, lengths, narrowed, number, stretched, with_derivative};

const OP: &str = "det";

/// The determinant. Its first two derivatives hold at singular matrices too. For a large matrix it soon overflows, and
/// [`slogdet`] does not.
#[track_caller]
pub fn det(a: &Tensor) -> Result<Tensor> {
    expect_square(OP, a)?;
    on_host(OP, a, |a| determinant(a).map(|value| [value])).map(|[value]| value)
}

/// The sign of the determinant, and the logarithm of its size. A singular matrix gives 0 and -∞. The sign of a complex
/// determinant is its direction.
#[track_caller]
pub fn slogdet(a: &Tensor) -> Result<(Tensor, Tensor)> {
    let op = "slogdet";
    expect_square(op, a)?;
    let results = on_host(op, a, |a| {
        let [factors, order, parity] = Method::Lu { refuses: false }.apply(op, &[&a.detach()])?;
        let pivots = factors.diagonal(0)?;
        let sign = pivots.sign()?.prod(Some(&[-1]), false)?.mul(&parity)?;
        with_derivative(LogDeterminant, &[a, &factors, &order], [sign, pivots.abs()?.log()?.sum(Some(&[-1]), false)?])
    });
    results.map(Into::into)
}

fn determinant(a: &Tensor) -> Result<Tensor> {
    let [factors, order, parity, ok] = Method::Lu { refuses: false }.apply(OP, &[&a.detach()])?;
    // In `f32`, the product of the first pivots may overflow though that of all does not.
    let wide = if a.dtype().is_complex() { Dtype::C128 } else { Dtype::F64 };
    let value = factors.diagonal(0)?.cast(wide)?.prod(Some(&[-1]), false)?.cast(a.dtype())?.mul(&parity)?;
    // Adding zero takes the sign from a zero.
    with_derivative(Determinant, &[a, &factors, &order, &ok], [value.add_scalar(0.0)?]).map(|[value]| value)
}

#[derive(Debug, PartialEq)]
struct LogDeterminant;

derivative_rule!(LogDeterminant, "slogdet", |self, cx| {
    let (a, mut weight) = (cx.input(0)?, cx.grad_of(1)?);
    if a.dtype().is_complex() {
        // Together they are the complex logarithm, whose imaginary part turns the sign.
        let turning = cx.output(0)?.conj()?.mul(&cx.grad_of(0)?)?.imag()?;
        let i = with_default_device(a.device(), || Tensor::scalar(Complex::new(0f32, 1.0)))?.cast(a.dtype())?;
        weight = weight.cast(a.dtype())?.add(&turning.cast(a.dtype())?.mul(&i)?)?;
    }
    let inverse = Solve { adjoint: true }.apply([&a, &cx.input(1)?, &cx.input(2)?], &identities(&a)?)?;
    cx.each(|_| inverse.mul(&for_each_matrix(&weight)?))
});

#[derive(Debug, PartialEq)]
struct Determinant;

derivative_rule!(Determinant, "det", |self, cx| {
    let (a, ok) = (cx.input(0)?, cx.input(3)?);
    let (values, factors) = (a.detach(), or_identity(&cx.input(1)?, &ok)?);
    let inverse = Solve { adjoint: false }.apply([&values, &factors, &cx.input(2)?], &identities(&a)?)?;
    let regular = inverse.t()?.mul(&for_each_matrix(&cx.output(0)?.detach())?)?.to_contiguous()?;
    let mixed = || for_each_matrix(&ok)?.where_cond(&regular, &Diagonalised::new(&values)?.cofactors()?);
    let cofactors = cond(&ok.all(None, false)?, || Ok(regular.clone()), mixed)?;
    let [cofactors] = with_derivative(Cofactors, &[&a], [cofactors])?;
    cx.each(|_| cofactors.conj()?.mul(&for_each_matrix(&cx.grad()?)?))
});

/// The determinant's first derivative.
#[derive(Debug, PartialEq)]
struct Cofactors;

derivative_rule!(Cofactors, "det", |self, cx| {
    cx.each(|_| Curvature::apply(&cx.input(0)?, &cx.grad()?.conj()?)?.conj())
});

/// How the cofactors change along a direction. As a map of that direction, it is its own transpose.
#[derive(Debug, PartialEq)]
struct Curvature;

impl Curvature {
    fn apply(a: &Tensor, direction: &Tensor) -> Result<Tensor> {
        let value = Diagonalised::new(&a.detach())?.curvature(&direction.detach())?;
        with_derivative(Self, &[a, direction], [value]).map(|[value]| value)
    }

    fn through_inverse(a: &Tensor, direction: &Tensor) -> Result<Tensor> {
        let inverse = inverse(a)?;
        let change = inverse.matmul(direction)?;
        let trace = for_each_matrix(&change.diagonal(0)?.sum(Some(&[-1]), false)?)?;
        inverse.mul(&trace)?.sub(&change.matmul(&inverse)?)?.t()?.mul(&for_each_matrix(&determinant(a)?)?)
    }
}

derivative_rule!(Curvature, "det", |self, cx| {
    let (a, direction, grad) = (cx.input(0)?, cx.input(1)?, cx.grad()?);
    cx.each(|input| {
        if input == 1 {
            return Self::apply(&a, &grad.conj()?)?.conj().map(Grad::Dense);
        }
        let spelled_out = |x: &[&Tensor]| Ok(vec![Self::through_inverse(x[0], x[1])?]);
        let found = pull_back(&[&a, &direction], &[true, false], &[Some(grad.clone())], &spelled_out)?.swap_remove(0);
        found.map_or_else(|| a.zeros_like(), Ok).map(Grad::Dense)
    })
});

/// A matrix as `U S Vᴴ`. Near it, the determinant at `X` is `phase` times that of `Uᴴ X V`.
struct Diagonalised {
    u: Tensor,
    values: Tensor,
    vh: Tensor,
    phase: Tensor,
}

impl Diagonalised {
    fn new(a: &Tensor) -> Result<Self> {
        let [values, u, vh] = Method::Svd { vectors: true }.apply(OP, &[a])?;
        let phase = for_each_matrix(&determinant(&u.matmul(&vh)?)?.sign()?)?;
        Ok(Self { u, values, vh, phase })
    }

    fn cofactors(&self) -> Result<Tensor> {
        scale_columns(&self.u, &products_of_others(&self.values)?)?.matmul(&self.vh)?.conj()?.mul(&self.phase)
    }

    fn curvature(&self, direction: &Tensor) -> Result<Tensor> {
        let turned = adjoint(&self.u)?.matmul(direction)?.matmul(&adjoint(&self.vh)?)?;
        // For two different singular values, the product of all the rest.
        let is_diagonal = identity(sides(&turned)[0], &self.values)?.cast(Dtype::Bool)?;
        let rests = products_of_others(&self.values.unsqueeze(-2)?.mask_fill(&is_diagonal, 1.0)?)?;
        let rests = rests.mask_fill(&is_diagonal, 0.0)?.cast(turned.dtype())?;
        let diagonal = rests.mul(&turned.diagonal(0)?.unsqueeze(-2)?)?.sum(Some(&[-1]), false)?;
        let inner = diagonal.diag_embed()?.sub(&rests.mul(&turned.t()?)?)?;
        self.u.conj()?.matmul(&inner)?.matmul(&self.vh.conj()?)?.mul(&self.phase)
    }
}

/// For each element, the product of the others along the last axis. Nothing is divided.
fn products_of_others(x: &Tensor) -> Result<Tensor> {
    let (last, mut shape) = (x.rank() - 1, lengths(x));
    let len = std::mem::replace(&mut shape[last], Length::ONE);
    let ones = stretched(&number(1.0, x)?, &shape)?;
    let of_earlier = |x: &Tensor| narrowed(&Tensor::cat(&[&ones, x], -1)?, last, Length::ZERO, len)?.cumprod(-1);
    of_earlier(x)?.mul(&of_earlier(&x.flip(&[-1])?)?.flip(&[-1])?)
}
