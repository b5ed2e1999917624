//! Checking matrices, bringing them to the kernels, and small ops on them.

use gannet_core::ir::base::dtype::is_half;
use gannet_core::ir::base::length::product;
use gannet_core::ir::base::{Length, Lengths};
use gannet_core::ir::{self, composite};
use gannet_core::{Device, Result, Tensor, ensure, error};

use crate::support::{broadcast, common_shape, expect_floats_or_complex, lengths, number, reshaped, shape_of, widened};

/// Fails as `op` unless `a` is matrices of floats or complex numbers.
pub(super) fn expect_matrices(op: &'static str, a: &Tensor) -> Result<()> {
    ensure!(a.rank() >= 2, Shape, op, "{:?} has fewer than two axes", shape_of(a));
    expect_floats_or_complex(op, &[a])
}

/// The same for square ones.
pub(super) fn expect_square(op: &'static str, a: &Tensor) -> Result<()> {
    expect_matrices(op, a)?;
    let [rows, columns] = sides(a).map(Length::example);
    ensure!(rows == columns, Shape, op, "the matrices of {:?} are not square", shape_of(a));
    Ok(())
}

/// Runs `f` on `a` in main memory and in full precision, as the op `op`. Its results go where `a` is.
#[track_caller]
pub(super) fn on_host<const N: usize>(
    op: &'static str,
    a: &Tensor,
    f: impl FnOnce(&Tensor) -> Result<[Tensor; N]>,
) -> Result<[Tensor; N]> {
    let _exact = ir::exact();
    composite(op, || {
        let mut results = f(&widened(a)?.to(Device::Cpu)?)?;
        for result in &mut results {
            let dtype = if is_half(a.dtype()) && result.dtype().is_float() { a.dtype() } else { result.dtype() };
            *result = result.cast(dtype)?.to(a.device())?;
        }
        Ok(results)
    })
}

/// [`on_host`] for one result.
#[track_caller]
pub(super) fn on_host_single(
    op: &'static str,
    a: &Tensor,
    f: impl FnOnce(&Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    let [result] = on_host(op, a, |a| Ok([f(a)?]))?;
    Ok(result)
}

/// A solution, and whether each matrix has one, if that was asked.
pub(super) type Solved = (Tensor, Option<Tensor>);

/// [`on_host`] for a system with the right sides `b`, which may be one vector. `solve` gets matrices with the same leading
/// axes.
#[track_caller]
pub(super) fn solve_on_host(
    op: &'static str,
    a: &Tensor,
    b: &Tensor,
    solve: impl FnOnce(&Tensor, &Tensor) -> Result<Solved>,
) -> Result<Solved> {
    let (left, right) = (shape_of(a), shape_of(b));
    expect_floats_or_complex(op, &[a, b])?;
    let fits = right.get(right.len().saturating_sub(2)) == Some(&left[left.len() - 2]);
    ensure!(fits, Shape, op, "the right sides {right:?} do not have as many rows as {left:?}");
    let mut status = None;
    let is_vector = b.rank() == 1;
    let solution = on_host_single(op, a, |host| {
        let columns = if is_vector { b.unsqueeze(1)? } else { b.clone() };
        let columns = widened(&columns)?.to(Device::Cpu)?;
        let unfit = |_| error!(Shape, op, "the leading axes of {left:?} and {right:?} do not broadcast");
        let batch = common_shape(&leading(a), &leading(&columns)).map_err(unfit)?;
        let (solution, ok) = if product(&leading(a)) == Length::ONE {
            let (solution, ok) = solve(&reshaped(host, &sides(a))?, &batch_to_columns(&columns)?)?;
            (columns_to_batch(&solution, &batch, sides(&columns)[1])?, ok)
        } else {
            let whole = |x: &Tensor| broadcast(x, &[&batch[..], &sides(x)].concat());
            solve(&whole(host)?, &whole(&columns)?)?
        };
        status = ok.map(|ok| broadcast(&ok, &batch)?.to(a.device())).transpose()?;
        if is_vector { solution.squeeze(-1) } else { Ok(solution) }
    })?;
    Ok((solution, status))
}

/// The result of a solve that was asked for its status.
pub(super) fn with_status((solution, ok): Solved) -> (Tensor, Tensor) {
    (solution, ok.expect("a solve that refuses nothing has a status"))
}

/// A batch of right sides as the columns of one matrix.
pub(super) fn batch_to_columns(b: &Tensor) -> Result<Tensor> {
    let [rows, columns] = sides(b);
    reshaped(&ir::with_axis_first(b, -2)?, &[rows, product(&leading(b)) * columns])
}

/// The reverse of [`batch_to_columns`], for matrices of so many `columns`.
pub(super) fn columns_to_batch(x: &Tensor, batch: &[Length], columns: Length) -> Result<Tensor> {
    let rows = sides(x)[0];
    let order: Vec<_> = (1..=batch.len() as isize).chain([0, -1]).collect();
    reshaped(x, &[&[rows], batch, &[columns]].concat())?.permute(&order)
}

/// The rows and the columns.
pub(super) fn sides(a: &Tensor) -> [Length; 2] {
    let shape = lengths(a);
    [shape[a.rank() - 2], shape[a.rank() - 1]]
}

pub(super) fn leading(a: &Tensor) -> Lengths {
    Lengths::from_slice(&lengths(a)[..a.rank() - 2])
}

/// The conjugate transpose.
pub(super) fn adjoint(a: &Tensor) -> Result<Tensor> {
    a.conj()?.t()
}

/// One identity of `n` rows, in the dtype of `like` and on its device.
pub(super) fn identity(n: Length, like: &Tensor) -> Result<Tensor> {
    broadcast(&number(1.0, like)?, &[n])?.diag_embed()
}

/// An identity for each of the square matrices `a`.
pub(super) fn identities(a: &Tensor) -> Result<Tensor> {
    broadcast(&identity(sides(a)[0], a)?, &lengths(a))
}

/// One number for each matrix, made to broadcast against them.
pub(super) fn per_matrix(numbers: &Tensor) -> Result<Tensor> {
    numbers.unsqueeze(-1)?.unsqueeze(-1)
}

/// `a` with each column multiplied by its own of `factors`, which may be real.
pub(super) fn scale_columns(a: &Tensor, factors: &Tensor) -> Result<Tensor> {
    a.mul(&factors.cast(a.dtype())?.unsqueeze(-2)?)
}

/// The matrices that are `ok`, and NaN in place of the others, which then get no gradient.
pub(super) fn or_nan(a: &Tensor, ok: &Tensor) -> Result<Tensor> {
    per_matrix(ok)?.where_cond(a, &number(f64::NAN, a)?)
}

/// The square matrices that are `ok`, and the identity in place of the others.
pub(super) fn or_identity(a: &Tensor, ok: &Tensor) -> Result<Tensor> {
    per_matrix(ok)?.where_cond(a, &identities(a)?)
}

/// The Hermitian matrices with the lower triangles of `a`.
pub(super) fn mirrored(a: &Tensor) -> Result<Tensor> {
    let lower = a.tril(-1)?;
    lower.add(&adjoint(&lower)?)?.add(&a.diagonal(0)?.real()?.cast(a.dtype())?.diag_embed()?)
}
