//! A GPU reports a failed op late, and until then no `Var` changes.

use gannet::Dtype::{F32, I64};
use gannet::nn::{BatchNorm, Embedding, KvCache, Module};
use gannet::*;

use crate::support::{assert_same, random};

type Step<'a> = &'a (dyn Fn(&[&Tensor]) -> Result<Vec<Tensor>> + Send + Sync);

fn snapshot(state: &impl Module) -> Result<Vec<(String, Tensor)>> {
    state.named_state().into_iter().map(|(name, var)| Ok((name, var.get().detach().to(Device::Cpu)?.copy()?))).collect()
}

fn assert_unchanged(state: &impl Module, before: &[(String, Tensor)]) -> Result<()> {
    for ((name, found), (_, expected)) in snapshot(state)?.iter().zip(before) {
        assert_same(name, Device::Cpu, found, expected, true);
    }
    Ok(())
}

/// Checks that `step` on an index that is out of range changes nothing of `state`, nor does a good step that follows before
/// the error is seen; and that the next one does.
fn assert_holds_back(device: Device, state: &impl Module, step: Step) -> Result<()> {
    let [good, bad] = [[1i64, 2, 3], [1, 9, 3]].map(|indices| Tensor::from_slice(&[3], &indices)?.to(device));
    let (good, bad) = (good?, bad?);
    step(&[&good])?;
    let before = snapshot(state)?;
    let error = step(&[&bad]).and_then(|_| step(&[&good])).and_then(|_| device.synchronize()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Index, "{error}");
    assert_unchanged(state, &before)?;
    step(&[&good])?;
    let changed = snapshot(state)?.iter().zip(&before).any(|(new, old)| new.1.to_string() != old.1.to_string());
    assert!(changed, "the next step did nothing");
    Ok(())
}

fn eager_and_compiled(device: Device, state: &impl Module, step: Step) -> Result<()> {
    assert_holds_back(device, state, step)?;
    let compiled = compile(step);
    assert_holds_back(device, state, &|x| compiled.call(x))
}

#[test]
fn a_training_step_with_a_bad_token_changes_nothing() -> Result<()> {
    let device = device!(Ok(()));
    let model = (Embedding::new(5, 4, &Generator::new(0))?, BatchNorm::new(4)?, Generator::new(1));
    model.to_device(device)?;
    let optimizer = AdamW::options(0.1).accumulating(true).build(&model)?;
    eager_and_compiled(device, &(&model, &optimizer), &|x| {
        let loss = || model.1.forward(&model.0.forward(x[0])?)?.dropout(0.2, &model.2)?.sin()?.mean(None, false);
        optimizer.accumulate(loss()?)?;
        Ok(vec![optimizer.step(loss()?)?])
    })?;
    assert_eq!(optimizer.skipped_steps()?.item::<i64>()?, 0);
    Ok(())
}

#[test]
fn an_update_by_hand_waits_for_a_good_step() -> Result<()> {
    let device = device!(Ok(()));
    let table = random(&[5, 24], F32, 0).to(device)?;
    let state = [Var::frozen(table.copy()?), Var::frozen(random(&[24, 24], F32, 1).to(device)?)];
    eager_and_compiled(device, &state, &|x| {
        let rows = table.index_select(0, x[0])?;
        state[0].set(&state[0].get().add(&rows.mean(Some(&[0]), false)?)?)?;
        state[1].set(&state[0].get().t()?.matmul(&table)?)?;
        Ok(vec![rows])
    })
}

#[test]
fn a_plan_takes_back_what_it_wrote_before_the_failure() -> Result<()> {
    let device = device!(Ok(()));
    let cache = with_default_device(device, || KvCache::new([1, 1, 64, 5], F32))?;
    let count = Var::frozen(Tensor::zeros(&[], I64)?.to(device)?);
    let token = random(&[1, 1, 1, 5], F32, 0).to(device)?;
    // The error is found on the device, or by a read in the middle of the plan.
    for home in [device, Device::Cpu] {
        let step = compile(|x| {
            count.set(&count.get().add_scalar(1.0)?)?;
            let attended = cache.attend(&token, &token, &token, AttentionOptions::default())?;
            Ok(vec![attended.index_select(3, x[0])?.to(home)?])
        });
        assert_holds_back(device, &(&cache, &count), &|x| step.call(x))?;
    }
    Ok(())
}

#[test]
fn a_plan_waits_before_it_changes_a_var_that_the_device_cannot_hold_back() -> Result<()> {
    let device = device!(Ok(()));
    let table = random(&[5], F32, 0).to(device)?;
    let (in_main_memory, lent) = (Var::frozen(Tensor::zeros(&[], F32)?), Var::frozen(table.copy()?));
    let on_host = compile(|x| {
        in_main_memory.set(&in_main_memory.get().add_scalar(1.0)?)?;
        Ok(vec![table.index_select(0, x[0])?])
    });
    assert_holds_back(device, &in_main_memory, &|x| on_host.call(x))?;
    let lending = compile(|x| {
        let moved = lent.get().to(Device::Cpu)?.add_scalar(1.0)?.to(device)?;
        lent.set(&moved)?;
        Ok(vec![moved.index_select(0, x[0])?])
    });
    assert_holds_back(device, &lent, &|x| lending.call(x))
}

#[test]
fn a_var_takes_another_shape_only_after_the_checks() -> Result<()> {
    let device = device!(Ok(()));
    let var = Var::frozen(random(&[5], F32, 0).to(device)?);
    let picked = var.get().index_select(0, &Tensor::from_slice(&[1], &[7i64])?.to(device)?)?;
    assert_eq!(var.replace(&picked).unwrap_err().kind(), ErrorKind::Index);
    assert_eq!(var.get().shape(), [5]);
    Ok(())
}

#[test]
fn a_later_cache_that_is_full_stops_an_earlier_one_in_a_plan() -> Result<()> {
    let device = device!(Ok(()));
    let cache = |capacity| with_default_device(device, || KvCache::new([1, 1, capacity, 4], F32));
    let (caches, token) = ([cache(8)?, cache(2)?], random(&[1, 1, 1, 4], F32, 0).to(device)?);
    let step = compile(|x| {
        let attend = |x: Tensor, cache: &KvCache| cache.attend(&x, &x, &x, AttentionOptions::default());
        Ok(vec![caches.iter().try_fold(x[0].clone(), attend)?])
    });
    (0..2).try_for_each(|_| step.call(&[&token]).map(drop))?;
    let before = snapshot(&caches)?;
    assert_eq!(step.call(&[&token])?[0].to(Device::Cpu).unwrap_err().kind(), ErrorKind::Domain);
    assert_unchanged(&caches, &before)
}
