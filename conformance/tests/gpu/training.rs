//! Optimisers, layers with state, and files.

use gannet::data::{Loader, LoaderOptions};
use gannet::io::Checkpoint;
use gannet::nn::{Gru, KvCache, Linear, Lstm, Module};
use gannet::optim::{Adam, Group, Lbfgs, Optimizer, Schedule};
use gannet::*;

use crate::support::{agree, assert_same, random};

type Model = [Linear; 2];

fn model(device: Device) -> Result<Model> {
    let generator = Generator::new(0);
    let model = [Linear::new(3, 3000, &generator)?, Linear::new(3000, 1, &generator)?];
    model.to_device(device).map(|()| model)
}

fn loss(model: &Model, x: &Tensor) -> Result<Tensor> {
    model[1].forward(&model[0].forward(x)?.tanh()?)?.square()?.mean(None, false)
}

fn assert_same_state(device: Device, found: &impl Module, expected: &impl Module) {
    for ((name, found), (_, expected)) in found.named_state().iter().zip(expected.named_state()) {
        assert_same(name, device, &found.get(), &expected.get(), false);
    }
}

#[test]
fn every_optimiser_follows_the_cpu() -> Result<()> {
    let device = device!(Ok(()));
    let makers: [fn(&Model) -> Result<Optimizer>; 4] = [
        |model| {
            let options = AdamW::options(Schedule::cosine(1e-3, 1e-4, 8).warm_up(3)).eps(1e-4).clip(0.5);
            Ok(options.group(Group::vectors().decay(0.0).rate_scale(2.0)).build(model)?.into())
        },
        |model| Ok(Adam::options(1e-3).eps(1e-4).decay(0.1).build(model)?.into()),
        |model| Ok(Sgd::options(1e-4).momentum(0.9).nesterov(true).decay(0.1).build(model)?.into()),
        |model| Ok(Sgd::options(1e-4).accumulating(true).build(model)?.into()),
    ];
    for make in makers {
        let models = [model(Device::Cpu)?, model(device)?, model(device)?];
        let optimizers = [make(&models[0])?, make(&models[1])?, make(&models[2])?];
        let compiled = compile(|x| Ok(vec![optimizers[2].step(loss(&models[2], &x[0].to(device)?)?)?]));
        for index in 0..6 {
            let x = random(&[5, 3], Dtype::F32, index);
            models.iter().for_each(|model| if index == 3 { model[0].freeze() } else { model.unfreeze() });
            optimizers[0].step(loss(&models[0], &x)?)?;
            optimizers[1].step(loss(&models[1], &x.to(device)?)?)?;
            compiled.call(&[&x])?;
        }
        for mode in [1, 2] {
            assert_same_state(device, &(&models[mode], &optimizers[mode]), &(&models[0], &optimizers[0]));
        }
    }
    Ok(())
}

#[test]
fn huge_tiny_broken_and_missing_gradients_are_treated_as_on_the_cpu() -> Result<()> {
    let device = device!(Ok(()));
    for (dtype, clip) in [(Dtype::F32, f64::MAX), (Dtype::BF16, f64::MAX), (Dtype::F32, 1.0)] {
        let run = |device| {
            let start = |seed| random(&[9001], dtype, seed).to(device).map(Var::new);
            let model = [start(0)?, start(1)?];
            let options = AdamW::options(1e-3).accumulating(true).allow_unused(true);
            let optimizer = if clip < f64::MAX { options.clip(clip) } else { options }.build(&model)?;
            let loss = |var: &Var, slopes: &Tensor| var.get().mul(slopes)?.sum(None, false);
            let step = compile(|x| Ok(vec![optimizer.step(loss(&model[0], x[0])?)?]));
            for (index, size) in [1.0, 1e30, 1e22, f64::NAN, 1.0, f64::INFINITY, 1.0, 1.0].into_iter().enumerate() {
                let slopes = random(&[9001], dtype, index as u64).mul_scalar(size)?.to(device)?;
                if index % 3 == 0 {
                    optimizer.accumulate(loss(&model[1], &slopes)?)?;
                }
                step.call(&[&slopes])?;
            }
            assert_eq!([optimizer.steps()?.item::<i64>()?, optimizer.skipped_steps()?.item()?], [6, 2]);
            drop(step);
            Ok::<_, Error>((model, optimizer))
        };
        assert_same_state(device, &run(device)?, &run(Device::Cpu)?);
    }
    Ok(())
}

#[test]
fn lbfgs_lowers_the_loss() -> Result<()> {
    let device = device!(Ok(()));
    let (model, x) = (model(device)?, random(&[5, 3], Dtype::F32, 0).to(device)?);
    let before = loss(&model, &x)?.item_f32()?;
    Lbfgs::new(&model)?.step(|| loss(&model, &x))?;
    assert!(loss(&model, &x)?.item_f32()? < before / 2.0);
    Ok(())
}

#[test]
fn a_checkpoint_moves_between_devices() -> Result<()> {
    let device = device!(Ok(()));
    let folder = tempfile::tempdir().unwrap();
    let trained = |device, steps| {
        let model = model(device)?;
        let optimizer = AdamW::new(&model, 1e-3)?;
        for step in 0..steps {
            optimizer.step(loss(&model, &random(&[5, 3], Dtype::F32, step).to(device)?)?)?;
        }
        Ok::<_, Error>((model, optimizer))
    };
    for (from, to) in [(device, Device::Cpu), (Device::Cpu, device)] {
        let (path, saved, restored) = (folder.path().join("moved.safetensors"), trained(from, 2)?, trained(to, 0)?);
        Checkpoint::save(&path, &saved, &[])?;
        Checkpoint::open(&path)?.restore(&restored)?;
        assert_same_state(to, &restored, &saved);
    }
    Ok(())
}

#[test]
fn recurrent_layers_start_their_state_on_the_device() {
    agree("lstm and gru", &[random(&[2, 3, 4], Dtype::F32, 0).with_requires_grad()], |x| {
        let generator = Generator::new(1);
        let layers = with_default_device(x[0].device(), || {
            Ok::<_, Error>((Lstm::new(4, 5, &generator)?, Gru::new(5, 3, &generator)?))
        })?;
        layers.1.forward(&layers.0.forward(&x[0])?)
    });
}

#[test]
fn a_full_cache_refuses_and_keeps_what_it_holds() -> Result<()> {
    let device = device!(Ok(()));
    let filled = |device| {
        let cache = with_default_device(device, || KvCache::new([1, 2, 5, 4], Dtype::F32))?;
        let attend = |count| {
            let x = random(&[1, 2, count, 4], Dtype::F32, count as u64).to(device)?;
            cache.attend(&x, &x, &x, AttentionOptions::default().causal(true))?.to(Device::Cpu)
        };
        attend(3)?;
        assert_eq!(attend(4).unwrap_err().kind(), ErrorKind::Domain);
        Ok::<_, Error>((attend(2)?, cache))
    };
    let (found, expected) = (filled(device)?, filled(Device::Cpu)?);
    assert_same("attention", Device::Cpu, &found.0, &expected.0, false);
    assert_same_state(device, &found.1, &expected.1);
    Ok(())
}

#[test]
fn a_loader_gives_the_same_batches_on_any_device() -> Result<()> {
    let device = device!(Ok(()));
    let first = |device| {
        with_default_device(device, || {
            let rows = Tensor::arange(0.0, 20.0, 1.0, Dtype::F32)?;
            Loader::from_tensors(&[&rows], LoaderOptions::new(4).shuffle(true))?.next_batch()
        })
    };
    assert_same("batch", device, &first(device)?[0], &first(Device::Cpu)?[0], true);
    Ok(())
}
