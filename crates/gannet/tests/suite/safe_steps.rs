//! What an optimiser does with gradients that are missing, huge, tiny or not finite.

use gannet::nn::Module;
use gannet::optim::{Adam, Lbfgs, Optimizer};
use gannet::*;
use gannet_kernels::settings::{Isa, with_isa};

use crate::modules::values;
use crate::tracking::assert_says;

fn state(module: &impl Module) -> Vec<Vec<f64>> {
    module.named_state().iter().map(|(_, var)| values(&var.get())).collect()
}

/// The loss whose gradient is `slopes`.
fn sloped(var: &Var, slopes: &Tensor) -> Result<Tensor> {
    var.get().mul(slopes)?.sum(None, false)
}

#[test]
fn accumulating_moves_only_the_parameters_that_were_used() -> Result<()> {
    let run = |accumulating: bool, compiled: bool| {
        let heads = [Var::new(Tensor::scalar(1f32)?), Var::new(Tensor::scalar(1f32)?)];
        let optimizer = AdamW::options(0.1).allow_unused(true).accumulating(accumulating).build(&heads)?;
        let accumulate = |x: &[&Tensor]| Ok(vec![optimizer.accumulate(sloped(&heads[1], x[0])?)?]);
        let step = |x: &[&Tensor]| Ok(vec![optimizer.step(sloped(&heads[0], x[0])?)?]);
        let plans = [compile(accumulate), compile(step)];
        let one = Tensor::scalar(1f32)?;
        // A gradient of zero is still a gradient: momentum and decay act on it.
        for second_slope in [Some(2f32), None, None, Some(0.0), None] {
            match second_slope.map(Tensor::scalar).transpose()? {
                Some(slope) if !accumulating => {
                    optimizer.step(sloped(&heads[0], &one)?.add(&sloped(&heads[1], &slope)?)?)?;
                    continue;
                }
                Some(slope) if compiled => plans[0].call(&[&slope])?,
                Some(slope) => accumulate(&[&slope])?,
                None => Vec::new(),
            };
            if compiled { plans[1].call(&[&one]) } else { step(&[&one]) }?;
        }
        Ok::<_, Error>((state(&heads), state(&optimizer).remove(0)))
    };
    let plain = run(false, false)?;
    assert_eq!(plain.1, [5.0, 5.0, 2.0]);
    assert_eq!([run(true, false)?, run(true, true)?], [plain.clone(), plain]);
    Ok(())
}

#[test]
fn a_sum_waits_while_its_parameter_is_frozen() -> Result<()> {
    let heads = [Var::new(Tensor::scalar(0f32)?), Var::new(Tensor::scalar(0f32)?)];
    let optimizer = Sgd::options(1.0).allow_unused(true).accumulating(true).build(&heads)?;
    optimizer.accumulate(heads[1].get().mul_scalar(5.0)?)?;
    for (trainable, wanted) in [(false, 0.0), (true, -5.0), (true, -5.0)] {
        heads[1].set_trainable(trainable);
        optimizer.step(heads[0].get().neg()?)?;
        assert_eq!(values(&heads[1].get()), [wanted]);
    }
    Ok(())
}

/// Adam's weight after each gradient, with the root of the second moment in place of what would overflow.
fn exact_adam(gradients: &[f64], [beta1, beta2]: [f64; 2]) -> Vec<f64> {
    let (mut weight, mut first, mut root) = (0.0, 0.0, 0f64);
    let step = |(&gradient, count): (&f64, i32)| {
        first = beta1 * first + (1.0 - beta1) * gradient;
        root = (beta2.sqrt() * root).hypot((1.0 - beta2).sqrt() * gradient);
        weight -= 0.01 * (first / (1.0 - beta1.powi(count))) / (root / (1.0 - beta2.powi(count)).sqrt() + 1e-8);
        weight
    };
    gradients.iter().zip(1..).map(step).collect()
}

#[test]
fn adam_follows_its_formula_through_huge_gradients() -> Result<()> {
    for (dtype, largest) in [(Dtype::F32, 1e38f64), (Dtype::F64, 1e307)] {
        // Neighbours that are ordinary, briefly huge, and huge in different degrees.
        let mut columns = [vec![0.5; 400], vec![-1.0; 400], vec![largest.powf(0.55); 400], vec![0.0; 400]];
        (columns[1][3], columns[2][0], columns[3][1]) = (largest, -largest.powf(0.8), largest.powf(0.5));
        for (isa, betas) in Isa::available().into_iter().flat_map(|isa| [(isa, [0.9, 0.999]), (isa, [0.3, 0.5])]) {
            let weight = Var::new(Tensor::zeros(&[4], dtype)?);
            let optimizer = Adam::options(0.01).betas(betas[0], betas[1]).build(&weight)?;
            let exact = columns.each_ref().map(|column| exact_adam(column, betas));
            for step in 0..400 {
                let gradient = Tensor::from_slice(&[4], &columns.each_ref().map(|column| column[step]))?.cast(dtype)?;
                with_isa(isa, || optimizer.apply(vec![Some(gradient)]))?;
                for (found, exact) in values(&weight.get()).iter().zip(&exact) {
                    let wanted = exact[step];
                    assert!((found - wanted).abs() < 1e-4 * wanted.abs().max(0.01), "{dtype} {step}: {found} {wanted}");
                }
            }
        }
    }
    Ok(())
}

#[test]
fn clipping_scales_a_gradient_whose_square_overflows() -> Result<()> {
    for (dtype, size) in [(Dtype::F32, 2f64.powi(100)), (Dtype::BF16, 2f64.powi(100)), (Dtype::F64, 2f64.powi(1000))] {
        let weight = Var::new(Tensor::zeros(&[4], dtype)?);
        Sgd::options(1.0).clip(1.0).build(&weight)?.apply(vec![Some(Tensor::full(&[4], size, dtype)?)])?;
        assert_eq!(values(&weight.get()), [-0.5; 4], "{dtype}");
    }
    Ok(())
}

#[test]
fn half_floats_keep_updates_too_small_to_show() -> Result<()> {
    for (dtype, compiled) in [(Dtype::BF16, false), (Dtype::BF16, true), (Dtype::F16, false)] {
        let start = randn_f32(&[700], 0)?.cast(dtype)?;
        let weights = [Var::new(start.copy()?), Var::new(start.cast(Dtype::F32)?)];
        let optimizer = AdamW::new(&weights, 1e-4)?;
        let step = |x: &[&Tensor]| {
            optimizer.apply(vec![Some(x[0].clone()), Some(x[0].cast(Dtype::F32)?)]).map(|()| Vec::new())
        };
        let plan = compile(step);
        for index in 0..300 {
            if index == 200 {
                // What is set takes the place of the unrounded copy.
                weights[0].set(&start.neg()?).and(weights[1].set(&start.neg()?.cast(Dtype::F32)?))?;
            }
            if compiled { plan.call(&[&start]) } else { step(&[&start]) }?;
            assert_eq!(values(&weights[0].get()), values(&weights[1].get().cast(dtype)?), "{dtype} at {index}");
        }
    }
    Ok(())
}

#[test]
fn a_step_with_a_gradient_that_is_not_finite_is_skipped_and_counted() -> Result<()> {
    type Maker = fn(&[Var; 2]) -> Result<Optimizer>;
    let makers: [Maker; 4] = [
        |model| Ok(AdamW::new(model, 0.1)?.into()),
        |model| Ok(AdamW::options(0.1).clip(1.0).accumulating(true).build(model)?.into()),
        |model| Ok(Sgd::new(model, 0.1)?.into()),
        |model| Ok(Sgd::options(0.1).momentum(0.9).decay(0.1).build(model)?.into()),
    ];
    for (make, dtype) in makers.into_iter().flat_map(|make| [Dtype::F32, Dtype::F64, Dtype::F16].map(|x| (make, x))) {
        let model = [Var::new(Tensor::ones(&[3], dtype)?), Var::new(Tensor::ones(&[9000], dtype)?)];
        let optimizer = make(&model)?;
        let step =
            |x: &[&Tensor]| Ok(vec![optimizer.step(model[0].get().sum(None, false)?.add(&sloped(&model[1], x[0])?)?)?]);
        let (plan, mut slopes) = (compile(step), Tensor::full(&[9000], 1e-3, dtype)?);
        step(&[&slopes])?;
        let before = state(&(&model, &optimizer));
        for bad in [f64::NAN, f64::INFINITY, f64::NEG_INFINITY] {
            slopes.set(&[-1], bad)?;
            step(&[&slopes]).and(plan.call(&[&slopes]))?;
            // While a value is held, the step cannot work in place.
            let _held = model[1].get().detach();
            step(&[&slopes])?;
            assert_eq!(state(&(&model, &optimizer)), before, "{bad} in {dtype}");
        }
        plan.call(&[&slopes.ones_like()?])?;
        assert_eq!([optimizer.steps()?.item::<i64>()?, optimizer.skipped_steps()?.item()?], [2, 9]);
        assert_ne!(state(&model), before[..2]);
    }
    Ok(())
}

#[test]
fn a_bad_accumulated_gradient_spoils_only_its_own_step() -> Result<()> {
    let weight = Var::new(Tensor::scalar(0f32)?);
    let optimizer = Sgd::options(1.0).accumulating(true).build(&weight)?;
    for (slope, wanted) in [(f64::NAN, 0.0), (2.0, -3.0)] {
        optimizer.accumulate(weight.get().mul_scalar(slope)?).and(optimizer.step(weight.get()))?;
        assert_eq!(values(&weight.get()), [wanted]);
    }
    Ok(())
}

#[test]
fn lbfgs_refuses_to_move_a_parameter_that_has_been_frozen() -> Result<()> {
    let model = [Var::new(Tensor::scalar(1.0)?), Var::new(Tensor::scalar(2.0)?)];
    let optimizer = Lbfgs::new(&model)?;
    model[1].freeze();
    assert_says(optimizer.step(|| model[0].get().mul(&model[1].get())?.cosh()), "frozen");
    Ok(())
}

#[test]
fn lbfgs_keeps_the_small_updates_of_half_floats() -> Result<()> {
    for dtype in [Dtype::BF16, Dtype::F16] {
        let start = || {
            let weight = Var::new(Tensor::ones(&[1], dtype)?);
            let optimizer = Lbfgs::options().rate(1.0 / 8192.0).iterations(1).line_search(false).build(&weight)?;
            Ok::<_, Error>((weight, optimizer))
        };
        let train = |(weight, optimizer): &(Var, Lbfgs), steps: usize| {
            (0..steps).try_for_each(|_| optimizer.step(|| weight.get().sum(None, false)).map(drop))
        };
        let (first, resumed) = (start()?, start()?);
        train(&first, 17)?;
        io::Archive::of(&first)?.load_into(&resumed)?;
        train(&resumed, 15)?;
        assert_eq!(values(&resumed.0.get()), [1.0 - 32.0 / 8192.0], "{dtype}");

        resumed.0.set(&Tensor::full(&[1], 4.0, dtype)?)?;
        train(&resumed, 1)?;
        assert_eq!(values(&resumed.0.get()), [4.0], "{dtype}");
    }
    Ok(())
}
