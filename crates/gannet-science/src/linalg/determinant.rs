//! Determinants.
//!
//! The textbook derivatives multiply by the inverse, which a singular matrix lacks, and the second also cancels near one. In
//! the bases of the singular vectors both are products of singular values, so that is where they are taken.

use gannet_core::autograd::{Grad, pull_back};
use gannet_core::ir::base::Length;
use gannet_core::{Complex, Dtype, Result, Tensor, with_default_device};
use gannet_graph::func::cond;

use super::matrices::{
    adjoint, expect_square, identities, identity, on_host, on_host_single, or_identity, per_matrix, scale_columns,
    sides,
};
use super::primitive::Method;
use super::solve::{Solve, inverse};
use crate::support::{broadcast, derivative_rule, lengths, narrowed, number, with_derivative};

const OP: &str = "det";

/// The determinant. Its first two derivatives hold at singular matrices too. For a large matrix it soon overflows, and
/// [`slogdet`] does not.
#[track_caller]
pub fn det(a: &Tensor) -> Result<Tensor> {
    expect_square(OP, a)?;
    on_host_single(OP, a, determinant)
}

/// The sign of the determinant, and the logarithm of its absolute value. A singular matrix gives 0 and -∞. The sign of
/// a complex determinant is its direction.
#[track_caller]
pub fn slogdet(a: &Tensor) -> Result<(Tensor, Tensor)> {
    let op = "slogdet";
    expect_square(op, a)?;
    let results = on_host(op, a, |a| {
        let [factors, order, parity] = Method::Lu { refuses: false }.apply(op, &[&a.detach()])?;
        let pivots = factors.diagonal(0)?;
        let sign = pivots.sign()?.prod(Some(&[-1]), false)?.mul(&parity)?;
        let logarithm = pivots.abs()?.log()?.sum(Some(&[-1]), false)?;
        with_derivative(LogDeterminant, &[a, &factors, &order], [sign, logarithm])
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

/// [`slogdet`] as an op, on a matrix, its LU factors and their order of rows.
#[derive(Debug, PartialEq)]
struct LogDeterminant;

derivative_rule!(LogDeterminant, "slogdet", |self, cx| {
    let a = cx.input(0)?;
    let mut weight = cx.grad_of(1)?;
    if a.dtype().is_complex() {
        // Together they are the complex logarithm, whose imaginary part turns the sign.
        let grad_angle = cx.output(0)?.conj()?.mul(&cx.grad_of(0)?)?.imag()?;
        let i = with_default_device(a.device(), || Tensor::scalar(Complex::new(0f32, 1.0)))?.cast(a.dtype())?;
        weight = weight.cast(a.dtype())?.add(&grad_angle.cast(a.dtype())?.mul(&i)?)?;
    }
    let inverse = Solve { adjoint: true }.apply([&a, &cx.input(1)?, &cx.input(2)?], &identities(&a)?)?;
    cx.each(|_| inverse.mul(&per_matrix(&weight)?))
});

/// [`det`] as an op, on the same inputs and on whether each matrix is regular.
#[derive(Debug, PartialEq)]
struct Determinant;

derivative_rule!(Determinant, "det", |self, cx| {
    let (a, ok) = (cx.input(0)?, cx.input(3)?);
    let values = a.detach();
    let factors = or_identity(&cx.input(1)?, &ok)?;
    let inverse = Solve { adjoint: false }.apply([&values, &factors, &cx.input(2)?], &identities(&a)?)?;
    let regular = inverse.t()?.mul(&per_matrix(&cx.output(0)?.detach())?)?.to_contiguous()?;
    let mixed = || per_matrix(&ok)?.where_cond(&regular, &Diagonalised::new(&values)?.cofactors()?);
    let cofactors = cond(&ok.all(None, false)?, || Ok(regular.clone()), mixed)?;
    let [cofactors] = with_derivative(Cofactors, &[&a], [cofactors])?;
    cx.each(|_| cofactors.conj()?.mul(&per_matrix(&cx.grad()?)?))
});

/// The determinant's first derivative.
#[derive(Debug, PartialEq)]
struct Cofactors;

derivative_rule!(Cofactors, "det", |self, cx| {
    cx.each(|_| CofactorChange::apply(&cx.input(0)?, &cx.grad()?.conj()?)?.conj())
});

/// How the cofactors change along a direction. As a map of that direction, it is its own transpose.
#[derive(Debug, PartialEq)]
struct CofactorChange;

impl CofactorChange {
    fn apply(a: &Tensor, direction: &Tensor) -> Result<Tensor> {
        let value = Diagonalised::new(&a.detach())?.cofactor_change(&direction.detach())?;
        with_derivative(Self, &[a, direction], [value]).map(|[value]| value)
    }

    fn through_inverse(a: &Tensor, direction: &Tensor) -> Result<Tensor> {
        let inverse = inverse(a)?;
        let change = inverse.matmul(direction)?;
        let trace = per_matrix(&change.diagonal(0)?.sum(Some(&[-1]), false)?)?;
        inverse.mul(&trace)?.sub(&change.matmul(&inverse)?)?.t()?.mul(&per_matrix(&determinant(a)?)?)
    }
}

derivative_rule!(CofactorChange, "det", |self, cx| {
    let a = cx.input(0)?;
    let direction = cx.input(1)?;
    let grad = cx.grad()?;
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
        let phase = per_matrix(&determinant(&u.matmul(&vh)?)?.sign()?)?;
        Ok(Self { u, values, vh, phase })
    }

    fn cofactors(&self) -> Result<Tensor> {
        scale_columns(&self.u, &products_of_others(&self.values)?)?.matmul(&self.vh)?.conj()?.mul(&self.phase)
    }

    fn cofactor_change(&self, direction: &Tensor) -> Result<Tensor> {
        let rotated = adjoint(&self.u)?.matmul(direction)?.matmul(&adjoint(&self.vh)?)?;
        // For two different singular values, the product of all the rest.
        let is_diagonal = identity(sides(&rotated)[0], &self.values)?.cast(Dtype::Bool)?;
        let pair_products = products_of_others(&self.values.unsqueeze(-2)?.mask_fill(&is_diagonal, 1.0)?)?;
        let pair_products = pair_products.mask_fill(&is_diagonal, 0.0)?.cast(rotated.dtype())?;
        let diagonal = pair_products.mul(&rotated.diagonal(0)?.unsqueeze(-2)?)?.sum(Some(&[-1]), false)?;
        let inner = diagonal.diag_embed()?.sub(&pair_products.mul(&rotated.t()?)?)?;
        self.u.conj()?.matmul(&inner)?.matmul(&self.vh.conj()?)?.mul(&self.phase)
    }
}

/// For each element, the product of the others along the last axis. Nothing is divided.
fn products_of_others(x: &Tensor) -> Result<Tensor> {
    let last = x.rank() - 1;
    let mut shape = lengths(x);
    let len = std::mem::replace(&mut shape[last], Length::ONE);
    let ones = broadcast(&number(1.0, x)?, &shape)?;
    let exclusive_cumprod = |x: &Tensor| {
        let shifted = narrowed(&Tensor::cat(&[&ones, x], -1)?, last, Length::ZERO, len)?;
        shifted.cumprod(-1)
    };
    let before = exclusive_cumprod(x)?;
    let after = exclusive_cumprod(&x.flip(&[-1])?)?.flip(&[-1])?;
    before.mul(&after)
}
