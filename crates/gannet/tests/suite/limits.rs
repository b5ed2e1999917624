//! The limits in `docs/limits.md` that are not about a file's content, each at its edge.

use std::sync::atomic::{AtomicUsize, Ordering};

use gannet::data::{Loader, LoaderOptions};
use gannet::io::{Archive, save_npz, save_safetensors};
use gannet::optim::Lbfgs;
use gannet::*;

#[track_caller]
fn assert_refused<T>(result: Result<T>, cause: &str) {
    let message = result.map(drop).unwrap_err().to_string();
    assert!(message.contains(cause), "{message:?} does not say {cause:?}");
}

#[test]
fn a_tensor_has_eight_axes_counting_that_of_a_batch() -> Result<()> {
    let x = zeros(&[1; 8], Dtype::F32)?;
    assert_refused(x.unsqueeze(0), "more than 8");
    assert_refused(Tensor::stack(&[&x], 0), "more than 8");
    assert_refused(vmap(|x| Ok(vec![x[0].unsqueeze(0)?]), &[&x], &[Some(0)]), "more than 8");
    Ok(())
}

#[test]
fn a_view_has_more_elements_than_an_op_will_read() -> Result<()> {
    let one = Tensor::scalar(1f32)?;
    one.broadcast_to(&[(1 << 60) - 1])?;
    assert_refused(one.broadcast_to(&[1 << 60]), "can be addressed");
    assert_refused(zeros(&[0, 1 << 60], Dtype::U8), "can be addressed");
    let complex = one.cast(Dtype::C128)?.broadcast_to(&[2, (1 << 59) - 1])?;
    assert_refused(complex.exp(), "can be addressed");
    assert!(
        complex.copy().is_err()
            && gannet::func::compile(|z: Tensor| z.copy()?.flip(&[0])?.copy()).call(&complex).is_err()
    );
    let row = one.broadcast_to(&[1, (1 << 42) + 1])?;
    assert_refused(row.matmul(&row.t()?), "too many elements");
    let (rows, weight) = (row.t()?.cast(Dtype::F32)?, ones(&[1, 5], Dtype::F32)?);
    let targets = zeros(&[1], Dtype::I64)?.broadcast_to(&[(1 << 42) + 1])?;
    let loss = rows.linear_cross_entropy(&weight, None, &targets, gannet::Reduce::Sum, Default::default());
    assert_refused(loss, "too many elements");
    Ok(())
}

#[test]
fn the_options_of_a_window_fit_31_bits() -> Result<()> {
    let (x, most) = (ones(&[1, 1, 1, 1], Dtype::F32)?, i32::MAX as usize);
    let (conv, cause) = (ConvOptions::default(), "to 2147483647");
    x.conv2d(&x, None, conv.stride([most; 2]).dilation([most; 2]))?;
    for options in [conv.stride([1, most + 1]), conv.padding([1, most + 1]), conv.dilation([1, most + 1])] {
        assert_refused(x.conv2d(&x, None, options), cause);
    }
    assert_refused(x.max_pool2d(PoolOptions::new([1, most + 1])), cause);
    Ok(())
}

#[test]
fn threads_batches_ahead_and_history_are_bounded() -> Result<()> {
    [0, 257].into_iter().for_each(|threads| assert_refused(set_threads(threads), "from 1 to 256"));

    let x = zeros(&[1], Dtype::F32)?;
    let loader = |ahead| Loader::from_tensors(&[&x], LoaderOptions::new(1).prefetch(ahead));
    loader(1024)?;
    assert_refused(loader(1025), "more than 1024");

    let lbfgs = |history| Lbfgs::options().history(history).build(&Var::new(x.clone()));
    lbfgs(10_000)?;
    assert_refused(lbfgs(10_001), "from 1 to 10000");
    Ok(())
}

#[test]
fn a_seventeenth_signature_runs_eagerly_until_it_recurs() -> Result<()> {
    let runs = AtomicUsize::new(0);
    let function = compile(|x| {
        runs.fetch_add(1, Ordering::Relaxed);
        Ok(vec![x[0].neg()?])
    });
    let runs_in = |len: usize| {
        function.call(&[&zeros(&[len], Dtype::F32)?])?;
        Ok(runs.swap(0, Ordering::Relaxed))
    };
    let runs_of = |lens: &[usize]| lens.iter().map(|&len| runs_in(len)).collect::<Result<Vec<_>>>();
    let sixteen: Vec<_> = (1..=16).collect();
    assert_eq!([runs_of(&sixteen)?, runs_of(&sixteen)?], [[1; 16], [0; 16]]);
    assert_eq!(runs_of(&[17, 17, 17, 17, 2, 1])?, [1, 1, 0, 0, 0, 0]);
    (18..=256).try_for_each(|len| runs_of(&[len, len]).map(drop))?;
    assert_eq!(runs_of(&[257, 257, 257, 257, 4, 3])?, [1, 1, 1, 0, 0, 1]);
    Ok(())
}

#[test]
fn a_function_with_over_64_splits_runs_eagerly() -> Result<()> {
    let with_splits = |splits: usize| {
        compile(move |x| {
            let mut kept = x[0].clone();
            for _ in 0..splits {
                kept = kept.masked_select(&kept.gt_scalar(0.0)?)?.add_scalar(1.0)?;
            }
            Ok(vec![kept])
        })
    };
    let x = from_slice_f32(&[1.0, -1.0], &[2])?;
    with_splits(64).plan(&[&x])?;
    assert_refused(with_splits(65).plan(&[&x]), "too many of its shapes");
    assert_eq!(with_splits(65).call(&[&x])?[0].to_vec_f32()?, [66.0]);
    Ok(())
}

#[test]
fn a_chain_of_over_32_tracked_results_runs_eagerly() -> Result<()> {
    let with_results = |count: usize| {
        compile(move |x| {
            let mut results = vec![x[0].neg()?];
            while results.len() < count {
                results.push(results[results.len() - 1].neg()?);
            }
            Ok(results)
        })
    };
    let x = Tensor::scalar(2f32)?.with_requires_grad();
    with_results(32).plan(&[&x])?;
    assert_refused(with_results(33).plan(&[&x]), "a long chain of tracked results");
    assert_eq!(grad(&with_results(33).call(&[&x])?[32], &[&x])?[0].item_f32()?, -1.0);
    Ok(())
}

#[test]
fn the_factors_of_a_kronecker_product_have_four_axes() -> Result<()> {
    let [four, five] = [zeros(&[2; 4], Dtype::F32)?, zeros(&[2; 5], Dtype::F32)?];
    assert_eq!(four.kron(&four)?.shape(), [4; 4]);
    assert_refused(five.kron(&four), "more than 8");
    Ok(())
}

#[test]
fn what_a_file_could_not_hold_is_not_written() -> Result<()> {
    let (folder, mut archive) = (tempfile::tempdir().unwrap(), Archive::default());
    archive.metadata.insert("note".into(), "x".repeat(100_000_000));
    assert_refused(save_safetensors(folder.path().join("file"), &archive), "longer than 100000000 bytes");
    let named = |len| Ok::<_, Error>(Archive::from_iter([("x".repeat(len), Tensor::scalar(1f32)?)]));
    assert_refused(save_npz(folder.path().join("file"), &named(65_532)?), "too long");
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 0);
    save_npz(folder.path().join("file"), &named(65_531)?)
}

#[test]
fn a_loop_takes_no_axis_from_its_state() -> Result<()> {
    let derivatives = |x: &[&Tensor]| {
        let x = x[0].with_requires_grad();
        let is_small = |state: &[&Tensor]| state[0].lt_scalar(50.0)?.all(None, false);
        let squared = while_loop(is_small, |state| Ok(vec![state[0].square()?]), &[&x])?.remove(0);
        let doubled = scan(|state, _| Ok((vec![state[0].add(state[0])?], Vec::new())), &[&squared], &[], 2)?.0;
        let first = grad_tracked(&doubled[0].sum(None, false)?, &[&x])?.remove(0);
        let second = grad(&first.sum(None, false)?, &[&x])?.remove(0);
        Ok(vec![first.detach(), second])
    };
    // The loops give 4x⁴ at 3, and 4x² at 8.
    for (x, expected) in [(3.0, [432.0, 432.0]), (8.0, [64.0, 8.0])] {
        let x = Tensor::from_vec([1; 8], vec![x])?;
        for found in [derivatives(&[&x])?, compile(derivatives).call(&[&x])?] {
            assert_eq!([found[0].item::<f64>()?, found[1].item()?], expected);
        }
    }
    Ok(())
}
