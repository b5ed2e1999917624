//! Loops, branches and split plans, and the default device as a part of a plan's key.

use gannet::*;

use crate::support::{assert_same, random};

/// A scan with a branch, a `while_loop`, random numbers and a `Var` inside, and its gradients.
fn program(x: &[&Tensor], generator: &Generator, visits: &Var) -> Result<Vec<Tensor>> {
    let (rows, weight) = (x[0].with_requires_grad(), x[1].with_requires_grad());
    let is_above = |x: &Tensor, limit: f32| x.sum(None, false)?.gt(&Tensor::scalar(limit)?);
    let shrink = |state: &[&Tensor]| {
        while_loop(|state| is_above(&state[0].square()?, 0.5), |state| Ok(vec![state[0].mul_scalar(0.6)?]), state)
    };
    let step = |carry: &[&Tensor], row: &[&Tensor]| {
        visits.set(&visits.get().add_scalar(1.0)?)?;
        let sum = carry[0].matmul(&weight)?.add(row[0])?.add(&generator.uniform(&[3], 0.0, 0.1, Dtype::F32)?)?;
        let next = cond(&is_above(row[0], 0.0)?, shrink, |sum| Ok(vec![sum[0].sin()?]), &[&sum])?;
        Ok((next.clone(), next))
    };
    let (last, all) = scan(step, &[&Tensor::ones(&[3], Dtype::F32)?], &[&rows], 5)?;
    let each = vmap(shrink, &[&all[0]], &[Some(0)])?;
    let slopes = grad(&each[0].mul(&last[0])?.sum(None, false)?, &[&rows, &weight])?;
    let positive = all[0].detach().masked_select(&all[0].gt(&Tensor::scalar(0f32)?)?)?.exp()?;
    Ok([vec![last[0].detach(), each[0].detach(), positive, visits.get()], slopes].concat())
}

#[test]
fn loops_and_branches_follow_the_cpu() -> Result<()> {
    let device = device!(Ok(()));
    let run = |device: Device, is_compiled: bool| {
        with_default_device(device, || {
            let (generator, visits) = (Generator::new(0), Var::frozen(Tensor::scalar(0f32)?));
            let (function, mut results) = (|x: &[&Tensor]| program(x, &generator, &visits), Vec::new());
            let compiled = compile(function);
            for seed in 0..2 {
                let [rows, weight] = [[5, 3], [3, 3]].map(|shape| random(&shape, Dtype::F32, seed).to(device));
                let inputs = [&rows?, &weight?];
                results.extend(if is_compiled {
                    compiled.plan(&inputs).and(compiled.call(&inputs))?
                } else {
                    function(&inputs)?
                });
            }
            Result::<_>::Ok(results)
        })
    };
    let expected = run(Device::Cpu, false)?;
    for is_compiled in [false, true] {
        for (index, (found, expected)) in run(device, is_compiled)?.iter().zip(&expected).enumerate() {
            assert_same(&format!("result {index}"), device, found, expected, false);
        }
    }
    Ok(())
}

/// What one plan hands to the next may be a copy, which begins earlier in its memory than the traced view did.
#[test]
fn plans_hand_on_views_that_begin_inside_their_memory() -> Result<()> {
    let device = device!(Ok(()));
    let function = |x: &[&Tensor]| {
        let parts = [x[0].narrow(0, 3, 4)?, x[0].narrow(0, 2, 4)?.flip(&[0])?];
        gannet_core::ir::observe("test", &parts[0])?;
        Ok(vec![parts[0].flip(&[0])?.mul(&parts[1])?.sin()?])
    };
    let with_slope = |function: &dyn Fn(&[&Tensor]) -> Result<Vec<Tensor>>, device: Device| {
        let x = random(&[9], Dtype::F32, 0).to(device)?.with_requires_grad();
        let y = function(&[&x])?.remove(0);
        Result::<_>::Ok([y.detach(), grad(&y.sum(None, false)?, &[&x])?.remove(0)])
    };
    let (expected, compiled) = (with_slope(&function, Device::Cpu)?, compile(function));
    for _ in 0..2 {
        for (found, expected) in with_slope(&|x| compiled.call(x), device)?.iter().zip(&expected) {
            assert_same("a view", device, found, expected, false);
        }
    }
    Ok(())
}

#[test]
fn a_plan_and_a_checkpoint_keep_to_the_default_device_of_their_call() -> Result<()> {
    let device = device!(Ok(()));
    let ones = compile(|_| Ok(vec![Tensor::ones(&[2], Dtype::F32)?]));
    for place in [Device::Cpu, device, Device::Cpu] {
        assert_eq!(with_default_device(place, || ones.call(&[]))?[0].device(), place);
    }
    let x = random(&[2], Dtype::F32, 0).to(device)?.with_requires_grad();
    let triple = |x: &[&Tensor]| Ok(vec![x[0].mul(&Tensor::full(&[2], 3.0, Dtype::F32)?)?]);
    let slope = |x: &[&Tensor]| grad(&with_default_device(device, || checkpoint(triple, x))?[0].sum(None, false)?, x);
    for slope in [slope(&[&x])?, compile(slope).call(&[&x])?] {
        assert_eq!(slope[0].to_vec::<f32>()?, [3.0; 2]);
    }
    Ok(())
}
