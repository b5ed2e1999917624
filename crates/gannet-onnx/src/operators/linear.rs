//! Matrix products and determinants.

use gannet_core::{Dtype, Result, Tensor, ir};

use super::Operator::{Computes, Plain};
use super::index::take_slices;
use super::{Table, along, cat, dims, expect_rank, nearest, plus, product, repeated, reshaped, widened};
use crate::call::Call;
use crate::host::{self, number, positions};

pub(super) const OPERATORS: Table = &[
    ("MatMul", Computes(|call| call.tensor(0)?.matmul(&call.tensor(1)?))),
    ("Gemm", Computes(gemm)),
    ("Einsum", Computes(einsum)),
    ("GroupedMatMul", Plain(grouped_product)),
    ("Det", Plain(determinant)),
];

fn einsum(call: &Call) -> Result<Tensor> {
    let operands = call.tensors()?;
    Tensor::einsum(call.text("equation", "")?, &operands.iter().collect::<Vec<_>>())?.cast(operands[0].dtype())
}

fn gemm(call: &Call) -> Result<Tensor> {
    let operand = |index, name| {
        let x = call.tensor(index)?;
        if call.flag(name, false)? && x.rank() > 1 { x.t() } else { Ok(x) }
    };
    let (a, b, [alpha, beta]) =
        (operand(0, "transA")?, operand(1, "transB")?, [call.float("alpha", 1.0)?, call.float("beta", 1.0)?]);
    dims::<2>(&b)?;
    let scaled = |x: Tensor, factor: f64| match factor {
        1.0 => Ok(x),
        _ if x.dtype().is_float() => x.mul_scalar(factor),
        _ => x.cast(Dtype::F64)?.mul_scalar(factor)?.cast(x.dtype()),
    };
    let bias = call.optional(2)?.filter(|_| beta != 0.0).map(|bias| scaled(bias, beta)).transpose()?;
    if alpha == 1.0 {
        return a.linear(&b, bias.as_ref());
    }
    // A product of half floats may fit its type only once it is scaled.
    let product = scaled(widened(&a)?.matmul(&widened(&b)?)?, alpha)?;
    plus(product, bias.as_ref().map(widened).transpose()?.as_ref())?.cast(a.dtype())
}

/// One product for each group, with the rows that chose it. Their number depends on values.
fn grouped_product(call: &Call) -> Result<Tensor> {
    let (x, weights, choices) = (call.tensor(0)?, call.tensor(1)?, call.tensor(2)?);
    let weights = if call.flag("transB", false)? { weights.t()? } else { weights };
    let ([rows, width], [groups, inner, columns], [chooser_rows, picks]) =
        (dims(&x)?, dims(&weights)?, dims(&choices)?);
    let fits = rows == chooser_rows && width == inner;
    require!(
        fits,
        Shape,
        "{:?}, weights {:?} and indices {:?} do not fit",
        x.shape(),
        weights.shape(),
        choices.shape()
    );
    let choices = ir::observe(crate::INTERNAL, &choices)?;
    let (sorted, order) = choices.flatten()?.sort(0, false)?;
    let sources = order.floor_div(&number(picks.max(1) as f64, &order)?)?;
    let (mut parts, mut start) = (vec![repeated(0.0, &[0, columns], &x)?], 0);
    for run in host::read::<i64>(&sorted)?.chunk_by(i64::eq) {
        let group = nearest(run[0]);
        require!((0..groups as isize).contains(&group), Index, "group {group} is not one of {groups}");
        let bias = call.optional(3)?.map(|bias| bias.select(0, group)).transpose()?;
        let chosen = take_slices(&x, 0, &sources.narrow(0, start, run.len())?)?;
        parts.push(chosen.linear(&weights.select(0, group)?, bias.as_ref())?);
        start += run.len();
    }
    reshaped(&take_slices(&cat(&parts, 0)?, 0, &order.sort(0, false)?.1)?, &[rows, picks, columns])
}

/// Gaussian elimination with partial pivoting, on all the matrices at once.
fn determinant(call: &Call) -> Result<Tensor> {
    let x = call.tensor(0)?;
    expect_rank(&x, 2)?;
    let (leading, size) = (&x.shape()[..x.rank() - 2], x.shape()[x.rank() - 1]);
    require!(x.shape()[x.rank() - 2] == size, Shape, "the matrices of {:?} are not square", x.shape());
    call.interpreter.iterate(size as u64)?;
    let mut rest = reshaped(&widened(&x)?, &[product(leading), size, size])?;
    let mut determinant = repeated(1.0, &[product(leading), 1, 1], &rest)?;
    for len in (1..=size).rev() {
        let (best, rows) = (rest.detach().narrow(2, 0, 1)?.abs()?.argmax(1, true)?, along(&positions(len, &x)?, 1, 3)?);
        let first = number(0.0, &rows)?;
        let swapped = rows.eq(&first)?.where_cond(&best, &rows.mask_fill(&rows.eq(&best)?, 0.0)?)?;
        rest = rest.gather(1, &swapped.broadcast_to(rest.shape())?)?;
        let (top, below) = (rest.narrow(1, 0, 1)?, rest.narrow(1, 1, len - 1)?);
        let pivot = top.narrow(2, 0, 1)?;
        determinant = determinant.mul(&best.eq(&first)?.where_cond(&pivot, &pivot.neg()?)?)?;
        let factors = below.narrow(2, 0, 1)?.div(&pivot.mask_fill(&pivot.eq(&number(0.0, &pivot)?)?, 1.0)?)?;
        rest = below.sub(&factors.mul(&top)?)?.narrow(2, 1, len - 1)?;
    }
    reshaped(&determinant, leading)?.cast(x.dtype())
}
