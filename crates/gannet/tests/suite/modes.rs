//! Modes and state mean the same inside a plan, a checkpoint and another thread as in plain code.

use std::sync::atomic::{AtomicUsize, Ordering};

use gannet::io::Archive;
use gannet::nn::{KvCache, Linear, Module, mixed_precision};
use gannet::*;

use crate::programs::assert_close;

/// It lies halfway between two values of `bf16`, and rounds to 1.
const NEARLY_ONE: f64 = 1.0 + 1.0 / 256.0;

#[test]
fn mixed_precision_rounds_the_factors_of_every_product_and_keeps_the_dtype() -> Result<()> {
    let products: [fn(&Tensor) -> Result<Tensor>; 7] = [
        |x| x.matmul(x),
        |x| x.reshape(&[1, 1])?.linear(&x.reshape(&[1, 1])?, None),
        |x| Tensor::einsum("i,i", &[&x.flatten()?.tile(&[2])?; 2])?.div_scalar(2.0),
        |x| x.conv2d(x, None, Default::default()),
        |x| x.squeeze(0)?.conv_transpose1d(&x.squeeze(0)?, None, Default::default()),
        |x| x.attention(x, x, None, Default::default()),
        |x| KvCache::new([1, 1, 4, 1], Dtype::F32)?.attend(x, x, x, Default::default()),
    ];
    let x = Tensor::full(&[1, 1, 1, 1], NEARLY_ONE, Dtype::F32)?;
    for (index, product) in products.into_iter().enumerate() {
        let compiled = compile(|x| Ok(vec![product(x[0])?]));
        assert!(compiled.call(&[&x])?[0].item::<f32>()? > 1.0, "{index}");
        for y in mixed_precision(Dtype::BF16, || Ok([product(&x)?, compiled.call(&[&x])?.remove(0)]))? {
            assert_eq!((y.dtype(), y.item::<f32>()?), (Dtype::F32, 1.0), "{index}");
        }
    }
    Ok(())
}

#[test]
fn a_checkpoint_recomputes_in_the_precision_that_it_ran_in() -> Result<()> {
    let x = Tensor::full(&[1, 1], NEARLY_ONE, Dtype::F32)?.with_requires_grad();
    let cube = |x: &[&Tensor]| Ok(vec![x[0].matmul(x[0])?.matmul(x[0])?]);
    let slope = |x: &[&Tensor]| grad(&mixed_precision(Dtype::BF16, || checkpoint(cube, x))?[0], x);
    for slope in [slope(&[&x])?, compile(slope).call(&[&x])?] {
        assert_eq!(slope[0].item::<f32>()?, 3.0);
    }
    Ok(())
}

#[test]
fn a_checkpoint_saves_its_memory_in_a_plan() -> Result<()> {
    let (x, weight) = (randn_f32(&[512, 16], 0)?, randn_f32(&[16, 16], 1)?.with_requires_grad());
    let block =
        |x: &[&Tensor]| Ok(vec![(0..8).try_fold(x[0].clone(), |y, _| y.matmul(x[1])?.mul_scalar(0.25)?.sin())?]);
    let run = |is_checkpointed: bool| {
        let compiled = compile(|x| {
            let apply = |y: Tensor, _| {
                if is_checkpointed { checkpoint(block, &[&y, x[1]]) } else { block(&[&y, x[1]]) }
                    .map(|mut y| y.remove(0))
            };
            grad(&(0..8).try_fold(x[0].clone(), apply)?.mean(None, false)?, &[x[1]])
        });
        Result::<_>::Ok((compiled.plan(&[&x, &weight])?.peak_memory(), compiled.call(&[&x, &weight])?))
    };
    let (kept, recomputed) = (run(false)?, run(true)?);
    assert!(recomputed.0 * 3 < kept.0, "{} bytes, and {} without checkpoints", recomputed.0, kept.0);
    assert_close(&recomputed.1, &kept.1, 0)
}

#[test]
fn an_archive_made_in_a_plan_holds_the_weights_of_that_moment() -> Result<()> {
    let weight = Var::new(Tensor::scalar(1.0)?);
    let double = compile(|_| {
        weight.set(&weight.get().mul_scalar(2.0)?)?;
        Ok(Archive::of(&weight)?.tensors.into_values().collect())
    });
    assert_eq!([double.call(&[])?[0].item::<f64>()?, double.call(&[])?[0].item()?], [2.0, 4.0]);
    Ok(())
}

#[test]
fn the_nan_check_holds_inside_a_plan() -> Result<()> {
    let root = compile(|x| with_nan_check(|| Ok(vec![x[0].sqrt()?.exp()?])));
    root.call(&[&Tensor::scalar(1.0)?])?;
    assert_eq!(root.call(&[&Tensor::scalar(-1.0)?]).unwrap_err().op(), "sqrt");
    Ok(())
}

#[test]
fn a_var_that_a_helper_thread_reads_is_not_taken_for_a_constant() -> Result<()> {
    let (factor, x) = (Var::frozen(Tensor::scalar(2.0)?), Tensor::scalar(1.0)?);
    let scale = compile(|x| {
        let square = std::thread::scope(|scope| scope.spawn(|| factor.get().square()).join().unwrap())?;
        Ok(vec![x[0].mul(&square)?])
    });
    assert_eq!(scale.call(&[&x])?[0].item::<f64>()?, 4.0);
    factor.set(&Tensor::scalar(3.0)?)?;
    assert_eq!(scale.call(&[&x])?[0].item::<f64>()?, 9.0);
    Ok(())
}

#[test]
fn a_failed_call_takes_back_an_update_of_any_size() -> Result<()> {
    let (layer, x) = (Linear::new(300, 300, &Generator::new(0))?, randn_f32(&[2, 300], 0)?);
    let (optimizer, cache) = (AdamW::new(&layer, 0.1)?, KvCache::new([1, 1, 64, 300], Dtype::F32)?);
    let step = compile(|x| {
        let tokens = x[0].reshape(&[1, 1, 2, 300])?;
        optimizer.step(layer.forward(x[0])?.square()?.mean(None, false)?)?;
        Ok(vec![
            cache.attend(&tokens, &tokens, &tokens, Default::default())?,
            layer.weight.get().detach().index_select(0, x[1])?,
        ])
    });
    let state = || {
        (&layer, &*optimizer, &cache)
            .named_state()
            .iter()
            .map(|(_, var)| var.get().detach().copy())
            .collect::<Result<Vec<_>>>()
    };
    step.call(&[&x, &Tensor::from_vec([1], vec![0i64])?])?;
    let before = state()?;
    assert_eq!(step.call(&[&x, &Tensor::from_vec([1], vec![300i64])?]).unwrap_err().kind(), ErrorKind::Index);
    assert_close(&state()?, &before, 0)
}

#[test]
fn a_backward_pass_from_outside_runs_without_the_function() -> Result<()> {
    let (layer, x, traces) = (Linear::new(4, 3, &Generator::new(0))?, randn_f32(&[2, 4], 0)?, AtomicUsize::new(0));
    let forward = compile(|x| {
        traces.fetch_add(1, Ordering::Relaxed);
        Ok(vec![layer.forward(x[0])?.tanh()?.exp()?])
    });
    let optimizer = Sgd::new(&layer, 0.1)?;
    for _ in 0..3 {
        let expected = optimizer.gradients(layer.forward(&x)?.tanh()?.exp()?.sum(None, false)?)?;
        let found = optimizer.gradients(forward.call(&[&x])?[0].sum(None, false)?)?;
        let present = |all: &[Option<Tensor>]| all.iter().flatten().cloned().collect::<Vec<_>>();
        assert_close(&present(&found), &present(&expected), 0)?;
        optimizer.apply(found)?;
    }
    assert_eq!(traces.load(Ordering::Relaxed), 1);
    Ok(())
}

#[test]
fn a_transposed_weight_is_prepared_anew_when_it_changes() -> Result<()> {
    let (weight, x) = (Var::frozen(randn_f32(&[40, 30], 0)?), randn_f32(&[8, 30], 1)?);
    let forward = |x: &[&Tensor]| Ok(vec![x[0].matmul(&weight.get().t()?)?]);
    let (compiled, double) =
        (compile(forward), compile(|_| weight.set(&weight.get().mul_scalar(2.0)?).map(|()| vec![])));
    for round in 0..4 {
        assert_close(&compiled.call(&[&x])?, &forward(&[&x])?, round)?;
        if round % 2 == 0 { double.call(&[]).map(drop)? } else { weight.set(&weight.get().sin()?)? }
    }
    Ok(())
}
