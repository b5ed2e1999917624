//! `gannet::dist`. Each test starts this binary again under `mpirun`, and runs as its ranks.

use gannet::data::{Loader, LoaderOptions};
use gannet::dist::{Combine, DataParallel, World};
use gannet::nn::{Linear, Module};
use gannet::optim::Optimizer;
use gannet::{AdamW, Dtype, Generator, Reduce, Result, Sgd, Tensor, Var, compile, grad};

use super::{distance, mpirun, transcript};

/// Runs `test` on every rank, in one job of each size.
fn on_ranks(sizes: &[usize], test: impl FnOnce(World) -> Result<()>) {
    if std::env::var_os("OMPI_COMM_WORLD_SIZE").is_some() {
        return test(World::init().unwrap()).unwrap();
    }
    let name = std::thread::current().name().unwrap().to_owned();
    for size in sizes {
        let mut job = mpirun();
        job.args(["-n", &size.to_string()]).arg(std::env::current_exe().unwrap()).args(["--exact", &name]);
        let output = job.output().unwrap();
        let said = transcript(&output);
        assert!(output.status.success() && said.matches("1 passed").count() == *size, "{size} ranks: {said}");
    }
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(outcome: Result<T>, cause: &str) {
    let error = outcome.unwrap_err().to_string();
    assert!(error.contains(cause), "{error}");
}

/// Small whole numbers that differ by rank, in a layout that is not packed.
fn of_rank(rank: usize, shape: &[usize], dtype: Dtype) -> Result<Tensor> {
    let reversed: Vec<_> = shape.iter().rev().copied().collect();
    let mut x = Generator::new(rank as u64).integers(&reversed, 0, 20)?.cast(dtype)?;
    if dtype.is_complex() {
        x = Tensor::complex(&x.real()?, &x.real()?.square()?)?;
    }
    if shape.len() == 2 { x.t() } else { Ok(x) }
}

fn check_collectives(world: &World, shape: &[usize], dtype: Dtype) -> Result<()> {
    let all = (0..world.size()).map(|rank| of_rank(rank, shape, dtype)).collect::<Result<Vec<_>>>()?;
    let (own, stacked) = (&all[world.rank()], Tensor::stack(&all.iter().collect::<Vec<_>>(), 0)?);
    let same = |found: Tensor, wanted: &Tensor| {
        assert_eq!((found.dtype(), found.shape()), (dtype, wanted.shape()));
        found.eq(&wanted.cast(dtype)?)?.all(None, false)?.item().map(|same: bool| assert!(same, "{shape:?} {dtype}"))
    };
    same(world.all_gather(own)?, &stacked)?;
    same(world.broadcast(own, world.size() - 1)?, &all[world.size() - 1])?;
    if dtype != Dtype::Bool {
        same(world.all_reduce(own, Combine::Sum)?, &stacked.sum(Some(&[0]), false)?)?;
    }
    if dtype != Dtype::Bool && !dtype.is_complex() {
        same(world.all_reduce(own, Combine::Max)?, &stacked.amax(0, false)?)?;
        same(world.all_reduce(own, Combine::Min)?, &stacked.amin(0, false)?)?;
    }
    if dtype.is_float() || dtype.is_complex() {
        same(world.all_reduce(own, Combine::Mean)?, &stacked.mean(Some(&[0]), false)?)?;
    }
    Ok(())
}

#[test]
fn collectives_give_what_one_process_computes() {
    on_ranks(&[1, 3], |world| {
        use Dtype::*;
        for dtype in [F32, F64, F16, BF16, I64, I32, I8, U8, Bool, C64, C128] {
            [&[][..], &[0, 3], &[1], &[7, 5]].iter().try_for_each(|shape| check_collectives(&world, shape, dtype))?;
        }
        // More than goes into one call of MPI.
        check_collectives(&world, &[(4 << 20) + 1], F64)?;
        world.barrier()?;
        assert_eq!((World::init()?, world.local_rank()), (world.clone(), world.rank()));

        let x = Tensor::zeros(&[2], I64)?;
        assert_fails(world.all_reduce(&x, Combine::Mean), "use cast");
        assert_fails(world.broadcast(&x, world.size()), "there is no rank");
        assert_fails(world.shard(&Tensor::scalar(1f32)?), "cannot share");
        drop(world);
        assert_fails(World::init(), "only once");
        Ok(())
    });
}

#[test]
fn gradients_flow_through_collectives() {
    on_ranks(&[3], |world| {
        let draw =
            |seed: usize| Ok(Generator::new(seed as u64).normal(&[4], 0.0, 1.0, Dtype::F64)?.with_requires_grad());
        let all = (0..3).map(draw).collect::<Result<Vec<_>>>()?;
        let (own, stacked) = (&all[world.rank()], Tensor::stack(&all.iter().collect::<Vec<_>>(), 0)?);
        for (shared, alone) in [
            (world.all_reduce(own, Combine::Sum)?, stacked.sum(Some(&[0]), false)?),
            (world.all_reduce(own, Combine::Mean)?, stacked.mean(Some(&[0]), false)?),
            (world.all_reduce(own, Combine::Max)?, stacked.amax(0, false)?),
            (world.broadcast(own, 1)?, all[1].clone()),
            (world.all_gather(own)?, stacked.clone()),
        ] {
            let loss = |y: &Tensor, rank: usize| y.mul_scalar(rank as f64 + 1.0)?.sin()?.sum(None, false);
            let total = (loss(&alone, 0)? + loss(&alone, 1)? + loss(&alone, 2)?)?;
            assert!(distance(&grad(&loss(&shared, world.rank())?, &[own])?[0], &grad(&total, &[own])?[0]) < 1e-12);
        }
        Ok(())
    });
}

#[test]
fn a_plan_makes_every_call_that_eager_code_makes() {
    on_ranks(&[2], |world| {
        let constant = Tensor::scalar(1f32)?;
        // Unused, repeated, constant and empty: an ordinary op would be dropped, merged or folded.
        let function = |x: &[&Tensor]| {
            world.all_gather(x[0])?;
            world.barrier()?;
            world.broadcast(&x[0].narrow(0, 0, 0)?, 0)?;
            let twice = (world.all_reduce(x[0], Combine::Sum)? + world.all_reduce(x[0], Combine::Sum)?)?;
            Ok(vec![twice.add(&world.all_reduce(&constant, Combine::Sum)?)?])
        };
        let compiled = compile(function);
        for step in 0..3 {
            let x = Tensor::full(&[2], (step + world.rank()) as f64, Dtype::F32)?;
            compiled.plan(&[&x])?;
            let y = if world.rank() == 0 { compiled.call(&[&x]) } else { function(&[&x]) }?;
            assert_eq!(y[0].to_vec_f32()?, [4.0 * step as f32 + 4.0; 2]);
        }
        let x = Tensor::zeros(&[2 + world.rank()], Dtype::F32)?;
        assert_fails(
            compiled.call(&[&x]),
            "rank 0 has `all_gather of [2] f32`, but rank 1 has `all_gather of [3] f32`",
        );
        assert_fails(world.barrier(), "the ranks disagree");
        Ok(())
    });
}

#[derive(Module)]
struct Net {
    layers: Vec<Linear>,
    /// Of another dtype, so in a bucket of its own.
    scale: Var,
    frozen: Var,
}

impl Net {
    /// Its two middle layers fill a bucket each.
    fn new(seed: usize) -> Result<Self> {
        let generator = Generator::new(seed as u64);
        let layer = |sizes: &[usize]| Linear::new(sizes[0], sizes[1], &generator);
        let layers = [3, 520, 520, 520, 1].windows(2).map(layer).collect::<Result<_>>()?;
        let frozen = Var::frozen(generator.normal(&[3], 0.0, 1.0, Dtype::F32)?);
        Ok(Self { layers, scale: Var::new(Tensor::scalar(1f64)?), frozen })
    }

    fn loss(&self, x: &Tensor) -> Result<Tensor> {
        let y = self.layers.iter().try_fold(x.add(&self.frozen.get())?, |x, layer| layer.forward(&x)?.tanh())?;
        y.mul(&self.scale.get().cast(Dtype::F32)?)?.mse_loss(&x.sum(Some(&[1]), true)?.sin()?, Reduce::Mean)
    }
}

#[test]
fn ranks_follow_one_process_and_hold_the_same_bits() {
    on_ranks(&[2, 4], |world| {
        let data = Generator::new(7).normal(&[70, 3], 0.0, 1.0, Dtype::F32)?;
        for (compiles, accumulates) in [(false, false), (true, false), (false, true), (true, true)] {
            let optimizer = |net: &Net| {
                if accumulates {
                    Sgd::options(0.01).momentum(0.9).accumulating(true).build(net).map(Optimizer::from)
                } else {
                    AdamW::options(1e-3).clip(1.0).build(net).map(Optimizer::from)
                }
            };
            // The ranks start from different weights, and must all take those of rank 0.
            let (reference, net) = (Net::new(0)?, Net::new(world.rank())?);
            let (alone, together) = (optimizer(&reference)?, DataParallel::new(&world, optimizer(&net)?)?);
            let step = |x: &[&Tensor]| {
                if accumulates {
                    together.optimizer().accumulate(net.loss(&x[0].neg()?)?)?;
                }
                Ok(vec![together.step(net.loss(x[0])?)?])
            };
            let (compiled, options) = (compile(step), LoaderOptions::new(8).drop_last(true));
            let whole = Loader::from_tensors(&[&data], options)?;
            let shares = Loader::from_tensors(&[&data], options.shard(world.rank(), world.size()))?;
            for _ in 0..20 {
                let (batch, share) = (whole.next_batch()?.remove(0), shares.next_batch()?);
                assert_eq!(distance(&share[0], &world.shard(&batch)?), 0.0);
                if accumulates {
                    alone.accumulate(reference.loss(&batch.neg()?)?)?;
                }
                let loss = if compiles { compiled.call(&[&share[0]]) } else { step(&[&share[0]]) }?;
                assert!(distance(&loss[0], &alone.step(reference.loss(&batch)?)?) <= 1e-4);
            }
            for ((name, var), wanted) in net.named_parameters().into_iter().zip(reference.parameters()) {
                let (own, off) = (var.get().detach(), distance(&var.get(), &wanted.get()));
                assert!(off <= 1e-4, "{name} is off by {off}");
                assert_eq!(distance(&own, &world.broadcast(&own, 0)?), 0.0, "{name}");
            }
        }
        Ok(())
    });
}

#[test]
fn a_parameter_that_no_rank_uses_stays_still_and_one_bad_gradient_skips_the_step_on_all() {
    on_ranks(&[2], |world| {
        for compiles in [false, true] {
            let heads: Vec<_> = (0..3).map(|_| Tensor::scalar(1f64).map(Var::new)).collect::<Result<_>>()?;
            let optimizer = DataParallel::new(&world, AdamW::options(0.1).allow_unused(true).build(&heads)?)?;
            let step = |x: &[&Tensor]| Ok(vec![optimizer.step(heads[world.rank()].get().mul(x[0])?)?]);
            let compiled = compile(step);
            for slope in [1.0, if world.rank() == 0 { f64::NAN } else { 1.0 }] {
                let slope = Tensor::scalar(slope)?;
                if compiles { compiled.call(&[&slope]) } else { step(&[&slope]) }?;
                let found = heads.iter().map(|head| head.get().item()).collect::<Result<Vec<f64>>>()?;
                assert!((found[0] - 0.899).abs() < 1e-6 && found[1] == found[0] && found[2] == 1.0, "{found:?}");
            }
            assert_eq!(optimizer.optimizer().skipped_steps()?.item::<i64>()?, 1);
        }
        Ok(())
    });
}

#[test]
fn buckets_leave_before_the_backward_pass_ends() {
    on_ranks(&[2], |world| {
        let net = Net::new(0)?;
        let optimizer = DataParallel::new(&world, Sgd::new(&net, 0.1)?)?;
        // Weights that were all read before the forward pass are older than every op, and so are reached last.
        let step = compile(|x| {
            net.parameters().iter().for_each(|var| drop(var.get()));
            Ok(vec![optimizer.step(net.loss(x[0])?)?])
        });
        let plan = step.plan(&[&Tensor::zeros(&[4, 3], Dtype::F32)?])?.to_string();
        let (first, last) = (plan.find("start_collective").unwrap(), plan.rfind("start_collective").unwrap());
        assert!(plan[first..last].matches("matmul").count() >= 2 && !plan[..last].contains("finish"), "{plan}");
        Ok(())
    });
}

#[test]
fn models_that_differ_are_refused_on_every_rank() {
    on_ranks(&[3], |world| {
        let layer = Linear::new(3, 2 + world.rank() / 2, &Generator::new(0))?;
        let outcome = DataParallel::new(&world, Sgd::new(&layer, 0.1)?);
        assert_fails(outcome.clone(), "rank 0 has `weight [3, 2] f32");
        assert_fails(outcome, "rank 2 has `weight [3, 3] f32");
        Ok(())
    });
}

#[test]
fn a_step_that_another_rank_does_not_take_changes_nothing() {
    on_ranks(&[2], |world| {
        let net = Net::new(0)?;
        let optimizer = DataParallel::new(&world, AdamW::new(&net, 0.1)?)?;
        if world.rank() == 1 {
            return Ok(());
        }
        let step = compile(|x| Ok(vec![optimizer.step(net.loss(x[0])?)?]));
        assert_fails(step.call(&[&Tensor::ones(&[4, 3], Dtype::F32)?]), "rank 1 has left the job");
        let unchanged = |(a, b): (&Var, Var)| distance(&a.get(), &b.get()) == 0.0;
        assert!(net.parameters().iter().zip(Net::new(0)?.parameters()).all(unchanged));
        assert_eq!(optimizer.optimizer().steps()?.item::<i64>()?, 0);
        Ok(())
    });
}
