//! Each kernel against its op's decomposition in `f64`, on every instruction set and several thread counts.

use gannet_kernels::attention;
use gannet_kernels::fused::class_loss::{self, Total};
use gannet_kernels::fused::norm;
use gannet_kernels::settings::{Isa, with_isa, with_threads};

use super::*;
use crate::autograd::{grad, grad_tracked};
use crate::{ErrorKind, Result};

/// Rows and widths: short, around the vector lengths, beyond a block of the sums, and enough for several threads.
const SIZES: [[usize; 2]; 8] = [[1, 1], [19, 3], [5, 16], [33, 17], [7, 47], [401, 65], [37, 1031], [3, 9001]];

/// Values from -2 to 2 that `f32` holds exactly.
fn random(shape: &[usize], seed: u64) -> Tensor {
    let mut state = seed.wrapping_mul(0x9E37_79B9_7F4A_7C15) | 1;
    let mut next = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 48) as f64 / 16384.0 - 2.0
    };
    Tensor::from_vec(shape, (0..shape.iter().product()).map(|_| next()).collect()).unwrap()
}

fn values(x: &Tensor) -> Vec<f64> {
    x.cast(Dtype::F64).unwrap().to_vec().unwrap()
}

fn vector(values: &[f32]) -> Tensor {
    Tensor::from_slice(&[values.len()], values).unwrap()
}

#[track_caller]
fn assert_close(got: &[f64], expected: &[f64], tolerance: f64, what: &str) {
    assert_eq!(got.len(), expected.len(), "{what}");
    let scale = expected.iter().fold(1e-3, |scale: f64, value| scale.max(value.abs()));
    for (index, (got, expected)) in got.iter().zip(expected).enumerate() {
        assert!((got - expected).abs() <= tolerance * scale, "{what}: {got} at {index}, not {expected}");
    }
}

/// The output and the gradients of the first `tracked` inputs, then, at order 2, those of the gradients' squares.
fn results(
    inputs: &[Tensor],
    tracked: usize,
    (dtype, order): (Dtype, usize),
    f: impl Fn(&[&Tensor]) -> Result<Tensor>,
) -> Result<Vec<Vec<f64>>> {
    let prepare = |(index, x): (usize, &Tensor)| {
        let x = if x.dtype().is_float() { x.cast(dtype)? } else { x.clone() };
        Ok(if index < tracked { x.with_requires_grad() } else { x })
    };
    let inputs = inputs.iter().enumerate().map(prepare).collect::<Result<Vec<_>>>()?;
    let inputs: Vec<_> = inputs.iter().collect();
    let out = f(&inputs)?;
    let mut loss = out.mul(&random(out.shape(), 99).cast(dtype)?)?.sum(None, false)?;
    if order == 2 {
        loss = loss.square()?;
        for gradient in grad_tracked(&loss, &inputs[..tracked])? {
            loss = loss.add(&gradient.square()?.sum(None, false)?)?;
        }
    }
    Ok([out].iter().chain(&grad(&loss, &inputs[..tracked])?).map(values).collect())
}

fn check(op: impl Op + Clone, inputs: &[Tensor], tracked: usize) {
    let what = format!("{op:?} on {:?}", inputs[0].shape());
    let plain = |inputs: &[&Tensor]| Ok(op.decompose(inputs).unwrap()?.swap_remove(0));
    let fused = |inputs: &[&Tensor]| apply(op.clone(), inputs);
    let compare = |got: &[Vec<f64>], expected: &[Vec<f64>], tolerance, what: &str| {
        got.iter().zip(expected).for_each(|(got, expected)| assert_close(got, expected, tolerance, what));
    };
    let expected = results(inputs, tracked, (Dtype::F64, 1), plain).unwrap();
    for isa in Isa::available() {
        for (dtype, tolerance) in [(Dtype::F32, 2e-5), (Dtype::F64, 1e-11)] {
            let on = |threads| with_isa(isa, || with_threads(threads, || results(inputs, tracked, (dtype, 1), fused)));
            let (alone, what) = (on(1).unwrap(), format!("{what} in {dtype} with {isa:?}"));
            compare(&alone, &expected, tolerance, &what);
            assert!(alone == on(3).unwrap(), "{what}: the thread count changes the result");
        }
    }
    if inputs[0].numel() < 1000 {
        let [got, expected] =
            [results(inputs, tracked, (Dtype::F64, 2), fused), results(inputs, tracked, (Dtype::F64, 2), plain)];
        compare(&got.unwrap(), &expected.unwrap(), 1e-9, &format!("second derivatives of {what}"));
    }
}

#[test]
fn softmax_matches_its_definition() {
    for logarithm in [false, true] {
        for size in SIZES {
            let op = Softmax { axis: 1, logarithm };
            check(op, &[random(&size, 1).mul_scalar(4.0).unwrap()], 1);
            check(Softmax { axis: 0, logarithm }, &[random(&size, 1)], 1);
        }
        check(Softmax { axis: 1, logarithm }, &[random(&[5, 23, 301], 1)], 1);
    }
}

#[test]
fn norms_match_their_definitions() {
    for (centred, gain, bias) in [(true, true, true), (true, false, true), (true, false, false), (false, true, false)] {
        let op = Norm { params: norm::Params { centred, eps: 0.01 }, gain, bias };
        for size in SIZES {
            let mut inputs =
                vec![random(&size, 1).add_scalar(1.0).unwrap(), random(&size[1..], 2), random(&size[1..], 3)];
            inputs.truncate(1 + usize::from(gain) + usize::from(bias));
            check(op, &inputs, inputs.len());
        }
    }
}

#[test]
fn class_losses_match_their_definitions() {
    let plain = class_loss::Params { logits: true, ignored: None, smoothing: 0.0, total: Total::Mean };
    for size @ [rows, classes] in SIZES {
        let targets = Tensor::from_vec([rows], (0..rows).map(|row| (row * 7 % classes) as i64).collect()).unwrap();
        let inputs = [random(&size, 1), targets, random(&[rows], 2).round().unwrap()];
        for (params, operands) in [
            (plain, 2),
            (plain, 3),
            (class_loss::Params { ignored: Some(1), smoothing: 0.25, ..plain }, 2),
            (class_loss::Params { ignored: Some(0), total: Total::None, ..plain }, 2),
            (class_loss::Params { logits: false, total: Total::Sum, ..plain }, 2),
        ] {
            check(ClassLoss { name: "test", params }, &inputs[..operands], 1);
        }
    }
}

#[test]
fn squared_errors_match_their_definition() {
    for size in SIZES {
        check(SquaredError { mean: size[0] > 5 }, &[random(&size, 1), random(&size, 2)], 2);
    }
}

#[test]
fn scans_match_their_definition() {
    for size in [[1, 1, 1], [2, 5, 3], [3, 40, 17], [1, 150, 131], [5, 60, 67], [2, 9, 1100]] {
        let inputs = [random(&size, 1).mul_scalar(0.5).unwrap(), random(&size, 2)];
        check(GatedScan, &inputs, 2);
    }
}

#[test]
fn rotations_match_their_definition() {
    for (interleaved, size) in
        [[1, 1, 2], [2, 3, 6], [3, 5, 34], [7, 61, 70]].into_iter().flat_map(|s| [(false, s), (true, s)])
    {
        let (half, axis) = (random(&[size[1], size[2] / 2], 2), if interleaved { 2 } else { 1 });
        let angles = Tensor::stack(&[&half.neg().unwrap(), &half], axis)
            .unwrap()
            .reshaped(&gannet_base::length::fixed(&size[1..]))
            .unwrap();
        let x = random(&[size[1], size[0], size[2]], 1).swap_axes(0, 1).unwrap();
        check(Rotate { interleaved }, &[x, angles.cos().unwrap(), angles.sin().unwrap()], 1);
    }
}

#[test]
fn attention_matches_its_definition() {
    for (causal, queries, keys) in [(true, 5, 3), (false, 1, 9), (true, 37, 70)] {
        let op = Attention { params: attention::Params { causal, scale: 0.3 }, halves: None };
        let mut inputs = vec![random(&[2, 4, queries, 5], 1), random(&[2, 2, keys, 5], 2), random(&[2, 2, keys, 3], 3)];
        check(op, &inputs, 3);
        inputs.push(random(&[2, 4, queries, keys], 4));
        check(op, &inputs, 4);
        inputs[3] = inputs[3].gt(&Tensor::scalar(0.5).unwrap()).unwrap();
        check(op, &inputs, 3);
    }
}

#[test]
fn attention_joins_its_heads_without_a_copy() -> Result<()> {
    let x = random(&[2, 3, 5, 4], 1);
    assert!(x.attention(&x, &x, None, AttentionOptions::default())?.swap_axes(1, 2)?.is_contiguous());
    Ok(())
}

#[test]
fn the_block_backward_matches_that_of_its_parts() -> Result<()> {
    let shapes: [&[usize]; 10] = [&[2, 9, 5], &[6, 5], &[5, 5], &[5, 5], &[5, 7], &[7, 5], &[5], &[5], &[5], &[5]];
    let inputs: Vec<_> = (1..).zip(shapes).map(|(seed, shape)| random(shape, seed)).collect();
    let op = FusedBlock { eps: 0.01 };
    for (tracked, order) in [(10, 1), (1, 1), (10, 2)] {
        let fused = results(&inputs, tracked, (Dtype::F64, order), |x| Ok(apply_multi(op, x)?.remove(0)))?;
        let parts = results(&inputs, tracked, (Dtype::F64, order), |x| Ok(op.decompose(x).unwrap()?.remove(0)))?;
        fused.iter().zip(&parts).for_each(|(got, expected)| assert_close(got, expected, 1e-10, "fused_block"));
    }
    Ok(())
}

#[test]
fn a_nan_spoils_its_own_row_only() -> Result<()> {
    for position in [0, 15, 16, 36] {
        let mut data = vec![1.0f32; 2 * 37];
        data[position] = f32::NAN;
        let (x, targets) = (Tensor::from_vec([2, 37], data)?, Tensor::from_vec([2], vec![1i64, 1])?);
        let losses = x.cross_entropy(&targets, Reduce::None)?;
        for y in
            [x.softmax(1)?, x.log_softmax(1)?, x.layer_norm(1e-5)?, x.rms_norm(1e-5)?, x.categorical_entropy()?, losses]
        {
            assert!(values(&y.select(0, 0)?).iter().all(|y| y.is_nan()));
            assert!(values(&y.select(0, 1)?).iter().all(|y| y.is_finite()));
        }
        let x = x.with_requires_grad();
        let loss = x.masked_ce(&targets, &vector(&[0.0, 1.0]))?;
        assert_close(&values(&loss), &[37f64.ln()], 1e-6, "masked_ce");
        assert_eq!(values(&grad(&loss, &[&x])?[0].select(0, 0)?), [0.0; 37]);
    }
    Ok(())
}

#[test]
fn impossible_classes_leave_gradients_finite() -> Result<()> {
    let x = vector(&[f32::NEG_INFINITY, 1.0, 1.0]).with_requires_grad();
    let loss = x.categorical_entropy()?.add(&x.softmax(0)?.sqrt()?.sum(None, false)?)?;
    assert_close(&values(&grad(&loss, &[&x])?[0]), &[0.0; 3], 1e-3, "an even distribution is a stationary point");
    Ok(())
}

#[test]
fn a_target_outside_the_classes_is_an_index_error() -> Result<()> {
    for target in [-1, 3, i64::MIN, i64::MAX] {
        let (x, targets) = (random(&[2, 3], 1), Tensor::from_vec([2], vec![0, target])?);
        for result in [
            x.cross_entropy(&targets, Reduce::Mean),
            x.nll_loss(&targets, Reduce::None),
            x.categorical_log_prob(&targets),
        ] {
            assert_eq!(result.unwrap_err().kind(), ErrorKind::Index);
        }
    }
    Ok(())
}

#[test]
fn a_very_long_row_keeps_its_accuracy() -> Result<()> {
    let x = random(&[2], 1).add_scalar(100.1)?.broadcast_to(&[2_000_000, 2])?.flatten()?.cast(Dtype::F32)?;
    let y = values(&x.layer_norm(0.0)?.narrow(0, 0, 2)?.abs()?);
    assert_close(&y, &[1.0, 1.0], 1e-4, "layer_norm");
    Ok(())
}

#[test]
fn empty_inputs_have_values_and_gradients() -> Result<()> {
    for shape in [[0, 2, 4], [2, 0, 4], [2, 2, 0]] {
        let (x, gain) = (random(&shape, 1).with_requires_grad(), random(&shape[2..], 2).with_requires_grad());
        let (heads, queries) = (x.unsqueeze(1)?, random(&[shape[0], 1, 3, shape[2]], 3));
        let attended = queries.attention(&heads, &heads, None, AttentionOptions::default().causal(true))?;
        let normal = x.layer_norm_with(Some(&gain), Some(&gain), 1e-5)?;
        let others = [x.softmax(1)?, x.log_softmax(2)?, x.group_norm(1, 1e-5)?, x.gated_scan(&x)?, x.whiten()?];
        for y in
            others.into_iter().chain([attended, normal, x.mse_loss(&x, Reduce::Sum)?, x.rope(RopeOptions::default())?])
        {
            let loss = y.sum(None, false)?;
            assert_eq!(values(&loss), [0.0]);
            assert_eq!(values(&grad(&loss, &[&x, &gain])?[1]), vec![0.0; shape[2]]);
        }
        assert!(x.mse_loss(&x, Reduce::Mean)?.item::<f64>()?.is_nan());
    }
    let (x, targets) = (random(&[0, 3], 1), Tensor::zeros(&[0], Dtype::I64)?);
    assert!(x.cross_entropy(&targets, Reduce::Mean)?.item::<f64>()?.is_nan());
    assert_eq!(values(&x.masked_ce(&targets, &random(&[0], 1))?), [0.0]);
    Ok(())
}

#[test]
fn an_offset_in_a_tensor_equals_one_in_the_options() -> Result<()> {
    let (x, options) = (random(&[2, 3, 8], 1), RopeOptions::default());
    assert_eq!(values(&x.rope_at(&Tensor::scalar(5i64)?, options.offset(2))?), values(&x.rope(options.offset(7))?));
    Ok(())
}

#[test]
fn each_fused_op_is_one_node_in_every_dtype() -> Result<()> {
    for dtype in [Dtype::F64, Dtype::F32, Dtype::F16, Dtype::BF16] {
        let leaf = |shape: &[usize]| random(shape, 1).cast(dtype).unwrap().with_requires_grad();
        let (x, square, gain, targets) =
            (leaf(&[2, 9, 3]), leaf(&[3, 3]), leaf(&[3]), Tensor::zeros(&[3], Dtype::I32)?);
        let block =
            x.fused_block(&leaf(&[4, 3]), &square, &square, &square, &square, &gain, &gain, &gain, &gain, 0.1)?;
        for y in [x.gated_scan(&x)?, x.rms_norm(0.1)?, square.masked_ce(&targets, &gain)?, block] {
            assert!(y.dtype() == dtype && y.edge.unwrap().follows_leaves());
        }
    }
    Ok(())
}

#[test]
fn a_layer_norm_of_one_element_passes_exactly_no_gradient() -> Result<()> {
    let x = vector(&[-8.4784]).with_requires_grad();
    for isa in Isa::available() {
        let loss = x.layer_norm_with(Some(&vector(&[-8.4784])), None, 1e-5)?.mul_scalar(1.37)?;
        assert_eq!(values(&with_isa(isa, || grad(&loss, &[&x]))?[0]), [0.0]);
    }
    Ok(())
}
