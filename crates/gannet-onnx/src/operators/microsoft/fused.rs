//! Operators that stand for a few of the standard's. A plan fuses those again.

use gannet_core::{Dtype, Result, Tensor};

use super::standard;
use crate::call::Call;
use crate::host::{number, positions};
use crate::operators::Operator::{Plain, Several};
use crate::operators::integer::centred;
use crate::operators::{Table, along, dims, expect_rank, moved, plus, repeated, widened};

pub(super) const OPERATORS: Table = &[
    ("Gelu", Plain(|call| call.tensor(0)?.gelu_erf())),
    ("BiasGelu", Plain(|call| with_bias(call, Tensor::gelu_erf))),
    ("FastGelu", Plain(|call| with_bias(call, Tensor::gelu))),
    ("QuickGelu", Plain(quick_gelu)),
    ("BiasSplitGelu", Plain(|call| with_bias(call, gated_gelu))),
    ("GemmFastGelu", Plain(|call| call.tensor(0)?.linear(&call.tensor(1)?, call.optional(2)?.as_ref())?.gelu())),
    ("BiasAdd", Plain(|call| call.tensor(0)?.add(&call.tensor(1)?)?.add(&call.tensor(2)?))),
    ("FusedMatMul", Plain(fused_product)),
    ("TransposeMatMul", Plain(fused_product)),
    ("FusedGemm", Plain(fused_gemm)),
    ("FusedConv", Plain(fused_convolution)),
    ("NhwcConv", Plain(channels_last_convolution)),
    ("GroupNorm", Plain(|call| group_norm(call, &call.tensor(0)?))),
    ("SkipGroupNorm", Several(skip_group_norm)),
    ("EmbedLayerNormalization", Several(|call| embed(call, &|index, rows| table_rows(call, index, rows)))),
    ("QEmbedLayerNormalization", Several(quantized_embed)),
];

fn with_bias(call: &Call, activation: fn(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
    let x = call.tensor(0)?;
    let bias = call.optional(1)?.as_ref().map(widened).transpose()?;
    activation(&plus(widened(&x)?, bias.as_ref())?)?.cast(x.dtype())
}

fn quick_gelu(call: &Call) -> Result<Tensor> {
    let x = widened(&call.tensor(0)?)?;
    x.mul(&x.mul_scalar(call.float("alpha", 1.702)?)?.sigmoid()?)?.cast(call.tensor(0)?.dtype())
}

fn gated_gelu(x: &Tensor) -> Result<Tensor> {
    let half = dims::<3>(x)?[2] / 2;
    x.narrow(2, 0, half)?.mul(&x.narrow(2, half, half)?.gelu_erf()?)
}

fn fused_product(call: &Call) -> Result<Tensor> {
    let operand = |index: usize, side: &str| {
        let mut x = call.tensor(index)?;
        if call.flag(&format!("transBatch{side}"), false)? {
            expect_rank(&x, 3)?;
            x = moved(&x, 0, x.rank() - 2)?;
        }
        if call.flag(&format!("trans{side}"), false)? && x.rank() > 1 { x.t() } else { Ok(x) }
    };
    let a = operand(0, "A")?;
    let b = operand(1, "B")?;
    let alpha = call.float("alpha", 1.0)?;
    // A product of half floats may fit its type only once it is scaled.
    if alpha == 1.0 { a.matmul(&b) } else { widened(&a)?.matmul(&widened(&b)?)?.mul_scalar(alpha)?.cast(a.dtype()) }
}

/// The node's activation of `x`, with its two `settings`.
fn activated(call: &Call, x: &Tensor, [first, second]: [Option<f64>; 2]) -> Result<Tensor> {
    let known =
        ["", "Relu", "Tanh", "Sigmoid", "Softsign", "Softplus", "LeakyRelu", "HardSigmoid", "HardSwish", "Clip"];
    let hard_sigmoid = |slope: f64, offset: f64| x.mul_scalar(slope)?.add_scalar(offset)?.clamp(0.0, 1.0);
    match call.choice("activation", &known)? {
        "" => Ok(x.clone()),
        "LeakyRelu" => x.lt(&number(0.0, x)?)?.where_cond(&x.mul_scalar(first.unwrap_or(0.01))?, x),
        "HardSigmoid" => hard_sigmoid(first.unwrap_or(0.2), second.unwrap_or(0.5)),
        "HardSwish" => x.mul(&hard_sigmoid(1.0 / 6.0, 0.5)?),
        "Clip" => x.clamp(first.unwrap_or(f64::NEG_INFINITY), second.unwrap_or(f64::INFINITY)),
        plain => Ok(standard(call, plain, [Some(x.clone())])?.remove(0)),
    }
}

fn first_three(call: &Call) -> Result<[Option<Tensor>; 3]> {
    Ok([call.optional(0)?, call.optional(1)?, call.optional(2)?])
}

fn fused_gemm(call: &Call) -> Result<Tensor> {
    let settings = [call.optional_float("activation_alpha")?, call.optional_float("activation_beta")?];
    activated(call, &standard(call, "Gemm", first_three(call)?)?[0], settings)
}

fn fused_convolution(call: &Call) -> Result<Tensor> {
    let settings = call.floats("activation_params")?.unwrap_or_default();
    let sum = plus(standard(call, "Conv", first_three(call)?)?.remove(0), call.optional(3)?.as_ref())?;
    activated(call, &sum, [0, 1].map(|index| settings.get(index).map(|&setting| setting.into())))
}

fn channels_last_convolution(call: &Call) -> Result<Tensor> {
    let planar = |index| {
        let x = call.tensor(index)?;
        expect_rank(&x, 3)?;
        moved(&x, x.rank() - 1, 1).map(Some)
    };
    let y = standard(call, "Conv", [planar(0)?, planar(1)?, call.optional(2)?])?.remove(0);
    moved(&y, 1, y.rank() - 1)
}

fn channel_axis(call: &Call) -> Result<usize> {
    Ok(if call.flag("channels_last", true)? { 3 } else { 1 })
}

/// The group norm of a batch of images, with SiLU if the node asks for it.
fn group_norm(call: &Call, x: &Tensor) -> Result<Tensor> {
    dims::<4>(x)?;
    let channels = channel_axis(call)?;
    let planar = widened(&moved(x, channels, 1)?)?;
    let gain = call.tensor(1)?.cast(planar.dtype())?;
    let bias = call.tensor(2)?.cast(planar.dtype())?;
    let epsilon = call.float("epsilon", 1e-5)?;
    let y = planar.group_norm_with(call.count("groups", None)?, Some(&gain), Some(&bias), epsilon)?;
    let y = if call.flag("activation", false)? { y.silu()? } else { y };
    moved(&y.cast(x.dtype())?, 1, channels)
}

fn skip_group_norm(call: &Call) -> Result<Vec<Tensor>> {
    let channels = channel_axis(call)?;
    let skip = call.tensor(3)?;
    // It may have one value for each image and channel.
    let skip = if skip.rank() == 2 { moved(&skip.unsqueeze(2)?.unsqueeze(2)?, 1, channels)? } else { skip };
    let bias = call.optional(4)?.map(|bias| along(&bias, channels, 4)).transpose()?;
    let sum = plus(call.tensor(0)?.add(&skip)?, bias.as_ref())?;
    Ok(vec![group_norm(call, &sum)?, sum])
}

/// The input at `index`, or some `rows` of it.
fn table_rows(call: &Call, index: usize, rows: Option<&Tensor>) -> Result<Tensor> {
    let table = call.tensor(index)?;
    match rows {
        Some(rows) => table.embedding(rows),
        None => Ok(table),
    }
}

/// The norm of the sum of each token's vectors, the length of each sequence, and that sum. `floats` is as
/// [`table_rows`].
fn embed(call: &Call, floats: &dyn Fn(usize, Option<&Tensor>) -> Result<Tensor>) -> Result<Vec<Tensor>> {
    let tokens = call.tensor(0)?;
    let [batch, length] = dims(&tokens)?;
    let has_position_ids = call.op.ends_with(".EmbedLayerNormalization") && call.has(8);
    let position_ids = if has_position_ids { call.tensor(8)? } else { positions(length, &tokens)? };
    let words = floats(2, Some(&tokens))?;
    let mut sum = widened(&words)?.add(&widened(&floats(3, Some(&position_ids))?)?)?;
    if let Some(segments) = call.optional(1)? {
        sum = sum.add(&widened(&floats(4, Some(&segments))?)?)?;
    }
    let [gain, bias] = [5, 6].map(|index| widened(&floats(index, None)?));
    let y = sum.layer_norm_with(Some(&gain?), Some(&bias?), call.float("epsilon", 1e-12)?)?;
    let present = call.optional(7)?.map_or_else(|| repeated(0.0, &[batch, 1], &tokens), Ok)?;
    let lengths = present.eq_scalar(1.0)?.sum(Some(&[1]), false)?.cast(Dtype::I32)?;
    Ok(vec![y.cast(words.dtype())?, lengths, sum.cast(words.dtype())?])
}

/// Its five tables, from input 2 on, have their scales from input 8 on and their zero points from 13 on.
fn quantized_embed(call: &Call) -> Result<Vec<Tensor>> {
    embed(call, &|index, rows| {
        let table = index - 2;
        let scale = call.tensor(8 + table)?;
        let zero = call.optional(13 + table)?;
        centred(&table_rows(call, index, rows)?, zero, Dtype::F32)?.mul(&scale)
    })
}
