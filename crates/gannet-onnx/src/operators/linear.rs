//! Matrix products and determinants.

use gannet_core::{Dtype, Result, Tensor, ir};

use super::Operator::{Computes, Plain};
use super::index::take_slices;
use super::{Table, cat, dims, nearest, plus, repeated, reshaped, widened};
use crate::call::Call;
use crate::host::{self, number};

pub(super) const OPERATORS: Table = &[
    ("MatMul", Computes(|call| call.tensor(0)?.matmul(&call.tensor(1)?))),
    ("Gemm", Computes(gemm)),
    ("Einsum", Computes(einsum)),
    ("GroupedMatMul", Plain(grouped_product)),
    ("Det", Plain(|call| gannet_science::linalg::det(&call.tensor(0)?))),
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
    let a = operand(0, "transA")?;
    let b = operand(1, "transB")?;
    let [alpha, beta] = [call.float("alpha", 1.0)?, call.float("beta", 1.0)?];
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
    let [rows, width] = dims(&x)?;
    let [groups, inner, columns] = dims(&weights)?;
    let [chooser_rows, picks] = dims(&choices)?;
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
    let mut parts = vec![repeated(0.0, &[0, columns], &x)?];
    let mut start = 0;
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
