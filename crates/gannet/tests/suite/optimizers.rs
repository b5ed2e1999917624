//! Optimisers, schedules and the batch loader.

use gannet::data::{Loader, LoaderOptions};
use gannet::nn::{Linear, Module};
use gannet::optim::{Adam, Group, Lbfgs, Schedule};
use gannet::*;

use crate::modules::{assert_close, values};

fn model() -> Result<[Linear; 2]> {
    let generator = Generator::new(0);
    Ok([Linear::new(3, 4, &generator)?, Linear::new(4, 1, &generator)?])
}

fn loss(model: &[Linear; 2], x: &Tensor) -> Result<Tensor> {
    model[1].forward(&model[0].forward(x)?.tanh()?)?.square()?.sum(None, false)
}

fn flat(module: &impl Module) -> Result<Tensor> {
    let parts = module
        .named_state()
        .iter()
        .map(|(_, var)| var.get().cast(Dtype::F64)?.flatten())
        .collect::<Result<Vec<_>>>()?;
    cat(&parts.iter().collect::<Vec<_>>(), 0)
}

#[test]
fn a_compiled_step_follows_the_eager_one_and_neither_copies_a_weight() -> Result<()> {
    let (eager, traced) = (model()?, model()?);
    let options =
        AdamW::options(Schedule::cosine(0.1, 0.01, 8).warm_up(3)).clip(0.5).group(Group::vectors().decay(0.0));
    let (plain, inner) = (options.clone().build(&eager)?, options.build(&traced)?);
    let step = compile(|x| Ok(vec![inner.step(loss(&traced, x[0])?)?]));
    let addresses = || {
        (&eager, &traced)
            .parameters()
            .iter()
            .map(|var| Ok(var.get().as_slice::<f32>()?.as_ptr()))
            .collect::<Result<Vec<_>>>()
    };
    let before = addresses()?;
    for index in 0..10 {
        let (x, frozen) = (randn_f32(&[5, 3], index)?, (4..7).contains(&index));
        if frozen {
            (&eager[0], &traced[0]).freeze()
        } else {
            (&eager, &traced).unfreeze()
        }
        if index == 8 {
            plain.set_rate(0.3).and(inner.set_rate(0.3))?;
        }
        let first_layer = values(&flat(&traced[0])?);
        assert_close(&step.call(&[&x])?[0], &plain.step(loss(&eager, &x)?)?, 1e-5);
        assert_eq!(values(&flat(&traced[0])?) == first_layer, frozen);
        assert_eq!(addresses()?, before);
    }
    assert_close(&flat(&(&traced, &inner))?, &flat(&(&eager, &plain))?, 1e-5);
    Ok(())
}

#[test]
fn a_value_read_before_a_step_does_not_change() -> Result<()> {
    let weight = Var::new(from_slice_f32(&[1.0, 2.0, 3.0, 4.0], &[2, 2])?.t()?);
    let optimizer = Sgd::new(&weight, 0.25)?;
    for wanted in [[1.0, 3.0, 2.0, 4.0], [0.5, 1.5, 1.0, 2.0]] {
        let held = weight.get();
        optimizer.step(held.square()?.sum(None, false)?)?;
        assert_eq!(values(&held), wanted);
    }
    Ok(())
}

#[test]
fn schedules_give_their_rates() -> Result<()> {
    let cases = [
        (Schedule::cosine(1.0, 0.2, 5).warm_up(2), [0.5, 1.0, 1.0, 0.8, 0.4, 0.2, 0.2]),
        (Schedule::linear(1.0, 0.0, 5), [1.0, 0.8, 0.6, 0.4, 0.2, 0.0, 0.0]),
        (Schedule::stairs(1.0, 0.5, 3), [1.0, 1.0, 1.0, 0.5, 0.5, 0.5, 0.25]),
        (Schedule::custom(0.5, Tensor::square), [0.0, 0.5, 2.0, 4.5, 8.0, 12.5, 18.0]),
    ];
    for (schedule, rates) in cases {
        let weight = Var::new(Tensor::scalar(0f64)?);
        let optimizer = Sgd::new(&weight, schedule)?;
        for rate in rates {
            assert_close(&optimizer.rate()?, &Tensor::scalar(rate)?, 1e-12);
            optimizer.step(weight.get().neg()?)?;
        }
        assert_close(&weight.get(), &Tensor::scalar(rates.iter().sum::<f64>())?, 1e-12);
    }
    Ok(())
}

#[test]
fn accumulated_halves_make_the_step_of_the_whole_batch() -> Result<()> {
    let (whole, halves, x) = (model()?, model()?, randn_f32(&[6, 3], 0)?);
    let (plain, summing) = (Adam::new(&whole, 0.1)?, Adam::options(0.1).accumulating(true).build(&halves)?);
    let step = compile(|x| {
        summing.accumulate(loss(&halves, &x[0].narrow(0, 0, 3)?)?)?;
        Ok(vec![summing.step(loss(&halves, &x[0].narrow(0, 3, 3)?)?)?])
    });
    for _ in 0..3 {
        plain.step(loss(&whole, &x)?).and(step.call(&[&x]))?;
    }
    assert_close(&flat(&whole)?, &flat(&halves)?, 1e-5);
    Ok(())
}

#[test]
fn half_floats_are_stepped_in_f32() -> Result<()> {
    for dtype in [Dtype::BF16, Dtype::F16] {
        let start = randn_f32(&[700], 0)?.cast(dtype)?;
        let weights = [Var::new(start.clone()), Var::new(start.cast(Dtype::F32)?)];
        let optimizer = AdamW::options(0.1).clip(1.0).build(&weights)?;
        optimizer.apply(vec![Some(start.clone()), Some(start.cast(Dtype::F32)?)])?;
        assert_eq!(values(&weights[0].get()), values(&weights[1].get().cast(dtype)?));
        assert_ne!(values(&weights[0].get()), values(&start));
    }
    Ok(())
}

#[test]
fn a_failed_step_names_its_cause_and_changes_nothing() -> Result<()> {
    let (model, x) = (model()?, randn_f32(&[5, 3], 0)?);
    let (optimizer, partial) = (AdamW::new(&model, 0.1)?, || model[0].forward(&x)?.sum(None, false));
    let before = values(&flat(&(&model, &optimizer))?);
    let failures = [
        (optimizer.step(partial()?).err(), "1.weight, 1.bias"),
        (optimizer.step(partial()?.detach()).err(), "not tracked"),
        (optimizer.step(model[0].forward(&x)?).err(), "not one element"),
        (optimizer.accumulate(loss(&model, &x)?).err(), "accumulating"),
        (optimizer.apply(vec![Some(x.clone()); 4]).err(), "0.weight is [3, 4]"),
        (optimizer.apply(vec![]).err(), "4 parameters"),
        (AdamW::new(&model, f64::NAN).err(), "rate"),
        (AdamW::options(0.1).betas(0.9, 1.0).build(&model).err(), "betas"),
        (Sgd::options(0.1).nesterov(true).build(&model).err(), "momentum"),
        (Sgd::options(0.1).group(Group::named("0.w")).build(&model).err(), "0.w"),
        (Lbfgs::new(&model)?.step(partial).err(), "1.weight, 1.bias"),
    ];
    for (error, cause) in failures {
        assert!(error.as_ref().is_some_and(|error| error.message().contains(cause)), "{error:?} lacks {cause}");
    }
    assert_eq!(values(&flat(&(&model, &optimizer))?), before);

    let unused = values(&flat(&model[1])?);
    AdamW::options(0.1).allow_unused(true).build(&model)?.step(partial()?)?;
    assert_eq!(values(&flat(&model[1])?), unused);
    model.to_dtype(Dtype::F64)?;
    assert!(optimizer.step(loss(&model, &x.cast(Dtype::F64)?)?).unwrap_err().message().contains("make a new one"));
    Ok(())
}

#[test]
fn lbfgs_finds_the_floor_of_rosenbrocks_valley_and_backs_away_from_nan() -> Result<()> {
    let [x, y] = [Var::new(Tensor::scalar(-1.2)?), Var::new(Tensor::scalar(1.0)?)];
    let optimizer = Lbfgs::options().history(5).build(&(&x, &y))?;
    for _ in 0..5 {
        optimizer.step(|| (1.0 - x.get())?.square()? + (y.get() - x.get().square()?)?.square()? * 100.0)?;
    }
    assert_close(&flat(&(&x, &y))?, &ones(&[2], Dtype::F64)?, 1e-4);
    Lbfgs::options().rate(50.0).build(&x)?.step(|| (x.get() * 4.0)? - x.get().log()?)?;
    assert_close(&x.get(), &Tensor::scalar(0.25)?, 1e-4);
    Ok(())
}

#[test]
fn a_loader_visits_each_example_once_an_epoch_in_a_seeded_order() -> Result<()> {
    let examples = arange_f32(0.0, 10.0, 1.0)?;
    let epochs = |options| -> Result<Vec<Vec<f64>>> {
        let loader = Loader::from_tensors(&[&examples], options)?;
        Ok((0..2).map(|_| loader.epoch().flat_map(|batch| values(&batch.unwrap()[0])).collect()).collect())
    };
    let options = LoaderOptions::new(4);
    let mut shuffled = epochs(options)?;
    assert!(
        shuffled == epochs(options.prefetch(0))? && shuffled != epochs(options.seed(1))? && shuffled[0] != shuffled[1]
    );
    assert_eq!(epochs(options.drop_last(true))?[1], shuffled[1][..8]);
    shuffled.iter_mut().for_each(|epoch| epoch.sort_by(f64::total_cmp));
    assert_eq!(shuffled, [values(&examples), values(&examples)]);
    assert_eq!(shuffled, epochs(options.shuffle(false))?);

    let in_order = LoaderOptions::new(6).shuffle(false);
    assert_eq!(epochs(in_order.shard(1, 3))?[1], [2.0, 3.0, 7.0]);
    assert_eq!(epochs(in_order.shard(5, 6))?[1], [5.0]);
    assert!(epochs(in_order.shard(0, 4)).is_err() && epochs(in_order.shard(0, 0)).is_err());

    assert!(epochs(LoaderOptions::new(0)).is_err() && epochs(LoaderOptions::new(11).drop_last(true)).is_err());
    let failing = Loader::from_fn(10, options, |_, _| Err(Error::new(ErrorKind::Io, "fetch", "gone")))?;
    assert_eq!(failing.epoch().map(|batch| batch.unwrap_err().kind()).collect::<Vec<_>>(), [ErrorKind::Io]);
    Ok(())
}
