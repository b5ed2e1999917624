//! `compile`: what plans look like, and that state and errors behave as in eager code.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use gannet::{Dtype, ErrorKind, Generator, Result, Tensor, Var, compile, grad, no_grad, profile};
use gannet_kernels::buffer::usage;
use gannet_kernels::settings::with_threads;

fn random(shape: &[usize], seed: u64) -> Tensor {
    gannet::randn_f32(shape, seed).unwrap()
}

fn values(x: &Tensor) -> Vec<f32> {
    x.to_vec().unwrap()
}

/// The plan's steps, without its inputs and its return.
fn steps(function: impl Fn(&[&Tensor]) -> Result<Vec<Tensor>> + Send + Sync, inputs: &[&Tensor]) -> Vec<String> {
    let text = compile(function).plan(inputs).unwrap().to_string();
    let names = text.lines().filter_map(|line| line.split_once(" = ")?.1.split('(').next());
    names.filter(|name| !["input", "var", "constant"].contains(name)).map(String::from).collect()
}

#[test]
fn each_pass_does_its_work() {
    let (x, w) = (random(&[64, 32], 0), random(&[32, 32], 1));
    let folded = |v: &[&Tensor]| Ok(vec![v[0].matmul(&w.exp()?.matmul(&w)?)?]);
    assert_eq!(steps(folded, &[&x]), ["matmul"]);
    let repeated_and_dead = |v: &[&Tensor]| v[0].exp().and(Ok(vec![v[0].softmax(-1)?, v[0].softmax(-1)?.t()?]));
    assert_eq!(steps(repeated_and_dead, &[&x]), ["softmax"]);
    let chain = |v: &[&Tensor]| Ok(vec![v[0].mul(v[0])?.flatten()?.gelu()?.mul(&v[0].sigmoid()?.flatten()?)?]);
    assert_eq!(steps(chain, &[&x]), ["mul+gelu+sigmoid+mul"]);
    let reduced = |v: &[&Tensor]| Ok(vec![v[0].square()?.sum(Some(&[0]), false)?]);
    assert_eq!(steps(reduced, &[&x]), ["square+sum"]);
    let layer = |v: &[&Tensor]| Ok(vec![v[0].matmul(v[1])?.relu()?.add(v[0])?]);
    assert_eq!(steps(layer, &[&x, &w]), ["matmul+relu+add"]);
    assert_eq!(compile(layer).plan(&[&x, &w]).unwrap().peak_memory(), 64 * 32 * 4);
}

#[test]
fn attention_writes_its_gradients_straight_into_the_packed_tensor() -> Result<()> {
    let gradient = |v: &[&Tensor]| {
        let packed = v[0].with_requires_grad();
        let heads = packed.permute(&[2, 0, 3, 1, 4])?;
        let mixed =
            heads.select(0, 0)?.attention(&heads.select(0, 1)?, &heads.select(0, 2)?, None, Default::default())?;
        grad(&mixed.sin()?.sum(None, false)?, &[&packed])
    };
    let x = random(&[2, 9, 3, 4, 8], 0);
    assert_eq!(steps(gradient, &[&x]), ["attention", "sin_backward", "attention_backward"]);
    assert_eq!(values(&compile(gradient).call(&[&x])?[0]), values(&gradient(&[&x])?[0]));
    Ok(())
}

#[test]
fn memory_is_reused_and_known_beforehand() -> Result<()> {
    let x = Tensor::zeros(&[], Dtype::F32)?.broadcast_to(&[1 << 20, 1 << 10])?;
    let deep = compile(|v| Ok(vec![(0..50).try_fold(v[0].clone(), |x, _| x.cumsum(0))?.sum(None, false)?]));
    let tensors = deep.plan(&[&x])?.peak_memory() as f64 / (4 * x.numel()) as f64;
    assert!((1.0..2.01).contains(&tensors), "{tensors}");
    Ok(())
}

#[test]
fn a_steady_step_updates_in_place_and_takes_only_its_arena() -> Result<()> {
    let (weight, x, traces) = (Var::new(random(&[128, 128], 0)), random(&[64, 128], 1), AtomicUsize::new(0));
    let step = compile(|v| {
        traces.fetch_add(1, Relaxed);
        let w = weight.get();
        let loss = v[0].matmul(&w)?.tanh()?.square()?.mean(None, false)?;
        weight.set(&w.sub(&grad(&loss, &[&w])?[0])?).map(|()| Vec::new())
    });
    let address = || weight.get().as_slice::<f32>().map(<[f32]>::as_ptr);
    with_threads(1, || {
        (0..3).try_for_each(|_| step.call(&[&x]).map(drop))?;
        let (before, place, snapshot) = (usage().requests, address()?, weight.get().to_vec::<f32>()?);
        (0..10).try_for_each(|_| step.call(&[&x]).map(drop))?;
        assert_eq!((usage().requests - before, address()?, traces.load(Relaxed)), (10, place, 1));
        assert_ne!(values(&weight.get()), snapshot);
        Result::<()>::Ok(())
    })?;
    let held = weight.get();
    let snapshot = values(&held);
    step.call(&[&x])?;
    assert!(values(&held) == snapshot && values(&weight.get()) != snapshot);
    Ok(())
}

#[test]
fn dropout_and_changing_batches_follow_eager_code() -> Result<()> {
    let [eager, traced] = [Generator::new(7), Generator::new(7)];
    let step =
        compile(|v| Ok(vec![v[0].dropout(0.5, &traced)?, Generator::new(3).normal(&[2], 0.0, 1.0, Dtype::F32)?]));
    for batch in (0..120).map(|call| 1 + call * 7 % 40) {
        let x = random(&[batch, 3], 0);
        let results = step.call(&[&x])?;
        assert_eq!(values(&results[0]), values(&x.dropout(0.5, &eager)?));
        assert_eq!(values(&results[1]), values(&random(&[2], 3)));
    }
    Ok(())
}

#[test]
fn changes_to_vars_between_calls_are_seen() -> Result<()> {
    let (scale, lazy, x) = (Var::new(Tensor::scalar(2f32)?), OnceLock::new(), Tensor::scalar(3f32)?);
    let step = compile(|v| {
        let calls = lazy.get_or_init(|| Var::frozen(Tensor::scalar(0f32).unwrap()));
        calls.set(&calls.get().add_scalar(1.0)?)?;
        Ok(vec![v[0].mul(&scale.get())?, calls.get()])
    });
    assert!(step.call(&[&x])?[0].requires_grad() && !no_grad(|| step.call(&[&x]))?[0].requires_grad());
    scale.set_trainable(false);
    assert!(!step.call(&[&x])?[0].requires_grad());
    scale.replace(&Tensor::from_vec([2], vec![1f32, 10.])?)?;
    assert_eq!(step.call(&[&x])?.iter().map(values).collect::<Vec<_>>(), [vec![3., 30.], vec![4.]]);
    Ok(())
}

#[test]
fn what_cannot_be_traced_is_an_error_that_names_the_fix() -> Result<()> {
    let (x, leaked) = (random(&[3], 0), OnceLock::new());
    let error = compile(|v| v[0].sum(None, false)?.item::<f32>().map(|_| Vec::new())).call(&[&x]).unwrap_err();
    assert!(error.kind() == ErrorKind::Graph && error.message().contains("return it"), "{error}");
    compile(|v| Ok(vec![leaked.get_or_init(|| v[0].clone()).clone()])).call(&[&x])?;
    let leaked = leaked.get().unwrap();
    assert_eq!(leaked.exp().unwrap_err().kind(), ErrorKind::Graph);
    assert_eq!(compile(|v| Ok(vec![v[0].add(leaked)?])).call(&[&x]).unwrap_err().kind(), ErrorKind::Graph);
    assert_eq!(compile(|v| Ok(vec![v[0].exp()?])).call(&[leaked]).unwrap_err().kind(), ErrorKind::Graph);
    Ok(())
}

#[test]
fn a_shape_that_depends_on_values_splits_the_plan() -> Result<()> {
    let positive = compile(|v| Ok(vec![v[0].masked_select(&v[0].gt(&Tensor::scalar(0f32)?)?)?]));
    for (data, expected) in [([1f32, -2., 3.], vec![1., 3.]), ([-1., -2., 5.], vec![5.])] {
        assert_eq!(values(&positive.call(&[&Tensor::from_slice(&[3], &data)?])?[0]), expected);
    }
    assert!(positive.plan(&[&random(&[3], 0)])?.num_steps() > 1);
    Ok(())
}

#[test]
fn a_refused_index_changes_no_var() -> Result<()> {
    let (calls, table) = (Var::frozen(Tensor::scalar(0f32)?), random(&[4, 2], 0));
    let step = compile(|v| {
        calls.set(&calls.get().add_scalar(1.0)?)?;
        Ok(vec![table.embedding(v[0])?])
    });
    step.call(&[&Tensor::from_vec([1], vec![3i64])?])?;
    assert_eq!(step.call(&[&Tensor::from_vec([1], vec![4i64])?]).unwrap_err().kind(), ErrorKind::Index);
    assert_eq!(values(&calls.get()), [1.0]);
    Ok(())
}

#[test]
fn gradients_inside_reach_through_tracked_arguments() -> Result<()> {
    let weight = Var::new(Tensor::scalar(3f32)?);
    let step = compile(|v| grad(&v[0].mul(&weight.get())?, &[&weight.get()]));
    assert_eq!(values(&step.call(&[&Tensor::scalar(5f32)?.with_requires_grad()])?[0]), [5.0]);
    assert_eq!(values(&step.call(&[&weight.get()])?[0]), [6.0]);
    assert_eq!(values(&step.call(&[&weight.get().square()?])?[0]), [27.0]);
    Ok(())
}

#[test]
fn threads_share_a_compiled_function() {
    let (weight, calls) = (Var::frozen(random(&[32, 32], 0)), Var::frozen(Tensor::scalar(0f32).unwrap()));
    let function =
        compile(|v| calls.set(&calls.get().add_scalar(1.0)?).and(Ok(vec![v[0].matmul(&weight.get())?.tanh()?])));
    std::thread::scope(|scope| {
        for thread in 0..8 {
            let (x, function, weight) = (random(&[1 + thread % 3, 32], thread as u64), &function, &weight);
            let expected = values(&x.matmul(&weight.get()).unwrap().tanh().unwrap());
            scope.spawn(move || (0..200).for_each(|_| assert_eq!(values(&function.call(&[&x]).unwrap()[0]), expected)));
        }
    });
    assert_eq!(values(&calls.get()), [1600.0]);
}

#[test]
fn fused_steps_give_the_same_bits_on_any_thread_count() -> Result<()> {
    let (x, w) = (random(&[700, 130], 0), random(&[130, 210], 1));
    let function = compile(|v| {
        let y = v[0].matmul(v[1])?.gelu()?.softmax(0)?;
        [None, Some(&[0][..]), Some(&[1])]
            .into_iter()
            .zip(1..)
            .map(|(axes, k)| y.mul_scalar(k.into())?.sin()?.sum(axes, false))
            .collect()
    });
    let on = |threads| {
        with_threads(threads, || function.call(&[&x, &w])).map(|results| results.iter().map(values).collect::<Vec<_>>())
    };
    assert!(on(1)? == on(2)? && on(1)? == on(5)?);
    Ok(())
}

#[test]
fn half_floats_round_between_fused_ops_as_in_eager_code() -> Result<()> {
    for dtype in [Dtype::F16, Dtype::BF16] {
        let chain = |v: &[&Tensor]| {
            Ok(vec![
                v[0].cast(dtype)?
                    .exp()?
                    .add_scalar(0.3)?
                    .cast(Dtype::Bool)?
                    .cast(dtype)?
                    .mul(&v[0].cast(dtype)?.square()?)?
                    .cast(Dtype::F32)?,
            ])
        };
        let x = random(&[100], 0);
        assert_eq!(values(&compile(chain).call(&[&x])?[0]), values(&chain(&[&x])?[0]));
    }
    Ok(())
}

#[test]
fn the_profile_lists_eager_ops_and_planned_steps() -> Result<()> {
    let (x, fused) = (random(&[100], 0), compile(|v| Ok(vec![v[0].exp()?.sin()?])));
    let (result, report) = profile(|| x.cos()?.cos().and_then(|x| fused.call(&[&x])));
    result?;
    let mut runs: Vec<_> = report.totals().into_iter().map(|(name, runs, _)| (name, runs)).collect();
    runs.sort();
    assert_eq!(runs, [("cos".into(), 2), ("exp+sin".into(), 1)]);
    let trace: serde_json::Value = serde_json::from_str(&report.to_trace_json()).unwrap();
    assert_eq!((&trace["traceEvents"][2]["name"], &trace["traceEvents"][2]["ph"]), (&"exp+sin".into(), &"X".into()));
    assert!(report.to_string().contains("exp+sin"));
    Ok(())
}
