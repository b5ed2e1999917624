//! Ops and plans that fuse or rearrange work give what their plain forms give, wherever features meet.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use gannet::nn::{Gru, Linear, Lstm, MultiHeadAttention, TransformerBlock, mixed_precision};
use gannet::*;
use gannet_kernels::settings::{Isa, with_isa, with_threads};

use crate::programs::assert_close;

type Function = Arc<dyn Fn(&[&Tensor]) -> Result<Vec<Tensor>> + Send + Sync>;

fn normal(shapes: &[&[usize]], dtype: Dtype) -> Result<Vec<Tensor>> {
    let generator = Generator::new(0);
    shapes.iter().map(|shape| generator.normal(shape, 0.0, 0.5, dtype)).collect()
}

fn refs(tensors: &[Tensor]) -> Vec<&Tensor> {
    tensors.iter().collect()
}

fn size(x: &Tensor) -> Result<f32> {
    x.square()?.sum(None, false)?.sqrt()?.item()
}

/// The outputs of `function`, and then the gradients of a number that depends on them all.
fn with_slopes(function: Function) -> Function {
    Arc::new(move |x| {
        let mut outputs = function(x)?;
        let total = |x: &[&Tensor]| {
            let parts = function(x)?.iter().map(|y| y.sin()?.sum(None, false)).collect::<Result<Vec<_>>>()?;
            Ok(vec![Tensor::stack(&refs(&parts), 0)?.sum(None, false)?])
        };
        outputs.extend(vjp(total, x, &[&Tensor::ones(&[], outputs[0].dtype())?])?.1);
        Ok(outputs)
    })
}

fn check(fused: Function, plain: Function, inputs: &[Tensor]) -> Result<()> {
    let inputs = &refs(inputs)[..];
    let expected = with_slopes(plain.clone())(inputs)?;
    let once = with_slopes(fused.clone());
    for isa in Isa::available() {
        assert_close(&with_isa(isa, || once(inputs))?, &expected, 0)?;
    }
    assert_close(&compile(|x| once(x)).call(inputs)?, &expected, 1)?;

    let block = fused.clone();
    let recomputed: Function = Arc::new(move |x| {
        let block = block.clone();
        checkpoint(move |x| block(x), x)
    });
    assert_close(&with_slopes(recomputed)(inputs)?, &expected, 2)?;

    let twice = |function: &Function| with_slopes(with_slopes(function.clone()))(inputs);
    assert_close(&twice(&fused)?, &twice(&plain)?, 3)?;
    let along = |function: &Function| jvp(|x| function(x), inputs, inputs).map(|found| found.1);
    assert_close(&along(&fused)?, &along(&plain)?, 4)?;

    let pair = Tensor::stack(&[inputs[0], &inputs[0].cos()?], 0)?;
    let axes: Vec<_> = (0..inputs.len()).map(|input| (input == 0).then_some(0)).collect();
    let mapped = |function: Function| vmap(|x| function(x), &[&[&pair], &inputs[1..]].concat(), &axes);
    assert_close(&mapped(once)?, &mapped(with_slopes(plain))?, 5)
}

/// A layer run on `steps` steps at a time. Single steps never reach the fused kernel.
fn recurrent(is_lstm: bool, steps: usize, dtype: Dtype) -> Result<(Function, Vec<Var>)> {
    let generator = &Generator::new(1);
    let (mut lstm, mut gru) = (Lstm::new(3, 19, generator)?, Gru::new(3, 19, generator)?);
    let mut parameters = Vec::new();
    for layer in if is_lstm { [&mut lstm.input, &mut lstm.hidden] } else { [&mut gru.input, &mut gru.hidden] } {
        let own = [&layer.weight, layer.bias.as_ref().unwrap()].map(|var| Var::new(var.get().cast(dtype).unwrap()));
        *layer = Linear::from_parts(own[0].clone(), Some(own[1].clone()));
        parameters.extend(own);
    }
    let function = move |x: &[&Tensor]| {
        let (mut state, mut parts) = ([x[1].clone(), x[2].clone()], Vec::new());
        for start in (0..x[0].shape()[1]).step_by(steps) {
            let (part, outputs) = (x[0].narrow(1, start, steps)?, &mut parts);
            if is_lstm {
                let (all, last) = lstm.forward_from(&part, Some(state))?;
                state = last;
                outputs.push(all);
            } else {
                let (all, last) = gru.forward_from(&part, Some(state[0].clone()))?;
                state[0] = last;
                outputs.push(all);
            }
        }
        Ok([&[Tensor::cat(&refs(&parts), 1)?], &state[..]].concat())
    };
    Ok((Arc::new(function), parameters))
}

#[test]
fn recurrent_cells_match_their_single_steps() -> Result<()> {
    for (is_lstm, name) in [(true, "lstm_backward"), (false, "gru_backward")] {
        for (batch, dtype) in [(1, Dtype::F64), (35, Dtype::F64), (6, Dtype::F32)] {
            let inputs = normal(&[&[batch, 5, 3], &[batch, 19], &[batch, 19]], dtype)?;
            let (fused, plain) = (recurrent(is_lstm, 5, dtype)?, recurrent(is_lstm, 1, dtype)?);
            check(fused.0.clone(), plain.0.clone(), &inputs)?;
            let of_parameters = |(function, parameters): &(Function, Vec<Var>)| {
                let loss = function(&refs(&inputs))?[0].sin()?.sum(None, false)?;
                grad(&loss, &refs(&parameters.iter().map(Var::get).collect::<Vec<_>>()))
            };
            assert_close(&of_parameters(&fused)?, &of_parameters(&plain)?, 6)?;
            let function = with_slopes(fused.0);
            assert!(compile(|x| function(x)).plan(&refs(&inputs))?.to_string().contains(name));
        }
    }
    Ok(())
}

#[test]
fn group_norm_with_its_gain_matches_its_definition() -> Result<()> {
    let fused = |x: &[&Tensor]| Ok(vec![x[0].group_norm_with(3, Some(x[1]), Some(x[2]), 1e-3)?]);
    let plain = |x: &[&Tensor]| {
        let groups = x[0].reshape(&[2, 3, -1])?;
        let centred = groups.sub(&groups.mean(Some(&[2]), true)?)?;
        let scale = centred.square()?.sum(Some(&[2]), true)?.div_scalar(groups.shape()[2] as f64)?;
        let normal = centred.div(&scale.add_scalar(1e-3)?.sqrt()?)?.reshape(&[2, 6, -1, 7])?;
        Ok(vec![normal.mul(&x[1].reshape(&[6, 1, 1])?)?.add(&x[2].reshape(&[6, 1, 1])?)?])
    };
    for height in [1, 90] {
        let mut inputs = normal(&[&[2, 6, height, 7], &[6], &[6]], Dtype::F64)?;
        check(Arc::new(fused), Arc::new(plain), &inputs)?;
        inputs[0] = inputs[0].permute(&[0, 2, 3, 1])?.to_contiguous()?.permute(&[0, 3, 1, 2])?;
        check(Arc::new(fused), Arc::new(plain), &inputs)?;
    }
    Ok(())
}

#[test]
fn a_stencil_of_rolls_is_one_kernel() -> Result<()> {
    let stencil = |roll: fn(&Tensor, isize, isize) -> Result<Tensor>| -> Function {
        Arc::new(move |x| Ok(vec![roll(x[0], 0, 1)?.mul(&roll(x[0], 1, -2)?)?.add(&roll(x[0], 1, 77)?)?]))
    };
    let by_parts = |x: &Tensor, axis: isize, shift: isize| {
        let len = x.shape()[axis as usize];
        let moved = shift.rem_euclid(len as isize) as usize;
        Tensor::cat(&[&x.narrow(axis, len - moved, moved)?, &x.narrow(axis, 0, len - moved)?], axis)
    };
    for shape in [[1, 1], [3, 5], [64, 64], [130, 301]] {
        check(stencil(Tensor::roll), stencil(by_parts), &normal(&[&shape], Dtype::F64)?)?;
    }
    let (function, inputs) = (stencil(Tensor::roll), normal(&[&[64, 64]], Dtype::F32)?);
    assert_eq!(compile(|x| function(x)).plan(&refs(&inputs))?.num_steps(), 1);
    Ok(())
}

#[test]
fn the_logits_of_a_large_vocabulary_are_never_all_stored() -> Result<()> {
    let (rows, classes) = (1030, 40_000);
    let mut inputs = normal(&[&[rows, 3], &[3, classes]], Dtype::F32)?;
    inputs.push(Tensor::from_vec([rows], (0..rows as i64).map(|row| row * 37).collect())?);
    let step = |is_spelled_out: bool, x: &[&Tensor]| {
        let (hidden, weight) = (x[0].with_requires_grad(), x[1].with_requires_grad());
        let loss = if is_spelled_out {
            hidden.matmul(&weight)?.cross_entropy_with(x[2], Reduce::Mean, Default::default())?
        } else {
            hidden.linear_cross_entropy(&weight, None, x[2], Reduce::Mean, Default::default())?
        };
        let slopes = grad(&loss, &[&hidden, &weight])?;
        Ok(vec![loss.detach(), slopes[0].mul_scalar(100.0)?, slopes[1].mul_scalar(100.0)?])
    };
    let inputs = refs(&inputs);
    let expected = step(true, &inputs)?;
    assert_close(&step(false, &inputs)?, &expected, 0)?;
    for is_spelled_out in [false, true] {
        let compiled = compile(|x| step(is_spelled_out, x));
        assert_close(&compiled.call(&inputs)?, &expected, 1)?;
        assert!(compiled.plan(&inputs)?.peak_memory() < rows * classes * 4);
    }
    let rounded = mixed_precision(Dtype::BF16, || step(false, &inputs))?;
    for (got, expected) in rounded.iter().zip(&expected) {
        assert!(got.dtype() == Dtype::F32 && size(&got.sub(expected)?)? < 0.02 * size(expected)?);
    }
    Ok(())
}

#[test]
fn values_that_a_plan_computes_again_or_keeps_narrow_are_the_same() -> Result<()> {
    let inputs = normal(&[&[600, 64], &[64, 256], &[64, 256], &[256, 64]], Dtype::F32)?;
    let gated = |x: &[&Tensor]| {
        let hidden = x[0].linear(x[1], None)?.silu()?.mul(&x[0].linear(x[2], None)?)?;
        Ok(vec![hidden.linear(x[3], None)?.mul_scalar(1e-3)?])
    };
    let function = with_slopes(Arc::new(gated));
    assert_close(&compile(|x| function(x)).call(&refs(&inputs))?, &function(&refs(&inputs))?, 0)?;

    let mixed = |x: &[&Tensor]| mixed_precision(Dtype::BF16, || function(x));
    for (got, expected) in compile(mixed).call(&refs(&inputs))?.iter().zip(mixed(&refs(&inputs))?) {
        assert!(size(&got.sub(&expected)?)? < 1e-3 * size(&expected)?);
    }
    Ok(())
}

#[test]
fn mixed_precision_keeps_activations_in_halves() -> Result<()> {
    let generator = &Generator::new(0);
    let block = TransformerBlock::new(MultiHeadAttention::new(64, 2, generator)?, generator)?;
    let attention = |x: &[&Tensor]| {
        let embedded = x[0].reshape(&[64, 64, 64])?.linear(x[1], None)?;
        Ok(vec![(0..12).try_fold(embedded, |hidden, _| block.forward(&hidden))?])
    };
    let convolution = |x: &[&Tensor]| {
        let (image, weight) = (x[0].reshape(&[4, 32, 32, 64])?.permute(&[0, 3, 1, 2])?, x[1].reshape(&[64, 64, 1, 1])?);
        let layer = |h: Tensor, _| h.conv2d(&weight, None, Default::default())?.group_norm(8, 1e-5)?.relu();
        Ok(vec![(0..24).try_fold(image, layer)?])
    };
    let mut inputs = normal(&[&[4096, 64], &[64, 64]], Dtype::F32)?;
    inputs[1] = inputs[1].mul_scalar(0.2)?;
    let inputs = refs(&inputs);
    for (network, share) in [(&attention as &(dyn Fn(&[&Tensor]) -> _ + Sync), 0.75), (&convolution, 0.6)] {
        let slopes = |dtype: Dtype, x: &[&Tensor]| {
            let leaves = [x[0].with_requires_grad(), x[1].with_requires_grad()];
            let output = mixed_precision(dtype, || network(&refs(&leaves)))?.remove(0);
            grad(&output.square()?.sum(None, false)?, &refs(&leaves))
        };
        let [wide, narrow] = [Dtype::F32, Dtype::BF16].map(|dtype| compile(move |x| slopes(dtype, x)));
        let [wide_bytes, narrow_bytes] = [wide.plan(&inputs)?.peak_memory(), narrow.plan(&inputs)?.peak_memory()];
        assert!((narrow_bytes as f64) < share * wide_bytes as f64, "{narrow_bytes} of {wide_bytes}");
        for (got, expected) in narrow.call(&inputs)?.iter().zip(slopes(Dtype::BF16, &inputs)?) {
            assert!(size(&got.sub(&expected)?)? <= 1e-3 * size(&expected)?);
        }
    }
    Ok(())
}

#[test]
fn lengths_that_recur_keep_their_plans_unless_those_are_large() -> Result<()> {
    for (table_len, is_kept) in [(1, true), (1 << 20, false)] {
        let traces = AtomicUsize::new(0);
        let function = compile(|x| {
            traces.fetch_add(1, Ordering::Relaxed);
            let table = Tensor::from_vec([table_len, 1], vec![2f32; table_len])?;
            Ok(vec![table.mul(&x[0].sum(None, false)?)?.sum(None, false)?])
        });
        for round in 0..3 {
            traces.store(0, Ordering::Relaxed);
            for len in 1..=40 {
                let total = function.call(&[&Tensor::ones(&[len], Dtype::F32)?])?[0].item::<f32>()?;
                assert_eq!(total, (2 * len * table_len) as f32);
            }
            assert_eq!(traces.load(Ordering::Relaxed) == 0, is_kept && round == 2);
        }
    }
    Ok(())
}

#[test]
fn a_scatter_by_a_stretched_index_adds_as_by_a_whole_one() -> Result<()> {
    for (rows, dtype) in [(7, Dtype::F64), (5000, Dtype::F32)] {
        let inputs = normal(&[&[2, 3, 9], &[2, rows, 9]], dtype)?;
        let index = Generator::new(0).integers(&[rows, 1], -3, 3)?.broadcast_to(&[2, rows, 9])?;
        let by = |index: Tensor| -> Function { Arc::new(move |x| Ok(vec![x[0].scatter_add(1, &index, x[1])?])) };
        check(by(index.clone()), by(index.to_contiguous()?), &inputs)?;
    }
    Ok(())
}

#[test]
fn a_matrix_times_each_examples_vector_is_one_product() -> Result<()> {
    let inputs = normal(&[&[17, 33], &[5, 33]], Dtype::F64)?;
    let mapped = |x: &[&Tensor]| vmap(|x| Ok(vec![x[0].matmul(x[1])?]), x, &[None, Some(0)]);
    check(Arc::new(mapped), Arc::new(|x| Ok(vec![x[0].mul(&x[1].unsqueeze(1)?)?.sum(Some(&[2]), false)?])), &inputs)
}

#[test]
fn results_are_the_same_bits_on_1_to_256_threads() -> Result<()> {
    let shapes: [&[usize]; 6] =
        [&[4, 3, 40, 40], &[32, 3, 3, 3], &[32, 1, 3, 3], &[32, 32, 3, 3], &[400, 400], &[400, 3000]];
    let inputs = normal(&shapes, Dtype::F32)?;
    let lstm = Lstm::new(32, 40, &Generator::new(0))?;
    let network = move |x: &[&Tensor]| {
        let same = ConvOptions::default().padding([1, 1]);
        let image = x[0].conv2d(x[1], None, same)?.group_norm(4, 1e-5)?.relu()?.conv2d(x[2], None, same.groups(32))?;
        let image = image.conv2d(x[3], None, same)?.max_pool2d(PoolOptions::new([2, 2]))?;
        let rows = image.reshape(&[128, 400])?.layer_norm(1e-5)?;
        let rows = Tensor::cat(&[&rows; 4], 0)?.linear(x[4], None)?;
        let heads = rows.reshape(&[1, 512, 5, 80])?.swap_axes(1, 2)?.mul_scalar(0.1)?;
        let attend = |queries: &Tensor| queries.attention(&heads, &heads, None, AttentionOptions::default());
        let logits = rows.narrow(0, 0, 7)?.linear(x[5], None)?.log_softmax(-1)?;
        let steps = image.reshape(&[4, 32, 400])?.swap_axes(1, 2)?.reshape(&[160, 10, 32])?;
        Ok(vec![attend(&heads)?, attend(&heads.narrow(2, 0, 1)?)?, logits, lstm.forward(&steps)?])
    };
    let function = with_slopes(Arc::new(network));
    for precision in [Dtype::F32, Dtype::BF16] {
        let step = compile(|x| mixed_precision(precision, || function(x)));
        let bits = |threads| -> Result<Vec<_>> {
            let outputs = with_threads(threads, || step.call(&refs(&inputs)))?;
            Ok(outputs.iter().flat_map(|x| x.to_vec::<f32>().unwrap()).map(f32::to_bits).collect())
        };
        let alone = bits(1)?;
        for threads in [2, 3, 16, 64, 256] {
            assert!(bits(threads)? == alone, "{threads} threads in {precision}");
        }
    }
    Ok(())
}
