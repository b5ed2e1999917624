//! Long loops of small steps: those of `peers/science_peer.py`, and one that times a plan's overhead.

use gannet::{Dtype, Generator, Result, Tensor, grad, scan, vmap};

use crate::{Entry, Workload};

pub const WORKLOADS: &[Entry] =
    &[("leapfrog", leapfrog), ("heat_gradient", heat_gradient), ("tiny_kernels", tiny_kernels)];

/// The gradient of a logistic regression's energy for its weights.
fn force(weights: &Tensor, x: &Tensor, y: &Tensor) -> Result<Tensor> {
    let weights = weights.with_requires_grad();
    let misfit = y.neg()?.mul(&x.matmul(&weights)?)?.softplus()?.sum(None, false)?;
    let energy = misfit.add(&weights.square()?.sum(None, false)?.div_scalar(2.0)?)?;
    Ok(grad(&energy, &[&weights])?.remove(0))
}

fn leapfrog() -> Result<Workload> {
    let generator = Generator::new(0);
    let normal = |shape: &[usize]| generator.normal(shape, 0.0, 1.0, Dtype::F64);
    let inputs = vec![normal(&[4, 16])?, normal(&[4, 16])?, normal(&[256, 16])?, normal(&[256])?.sign()?];
    let chains = |inputs: &[&Tensor]| {
        let advance = |state: &[&Tensor], _: &[&Tensor]| {
            let momentum = state[1].sub(&force(state[0], inputs[2], inputs[3])?.mul_scalar(0.01)?)?;
            Ok((vec![state[0].add(&momentum.mul_scalar(0.01)?)?, momentum], Vec::new()))
        };
        vmap(|start| Ok(scan(advance, start, &[], 1000)?.0), &inputs[..2], &[Some(0); 2])
    };
    Ok(Workload::Function(Box::new(chains), inputs))
}

fn heat_gradient() -> Result<Workload> {
    let inputs = vec![Generator::new(0).normal(&[64, 64], 0.0, 1.0, Dtype::F64)?, Tensor::scalar(0.1)?];
    let gradient = |inputs: &[&Tensor]| {
        let (start, rate) = (inputs[0].with_requires_grad(), inputs[1].with_requires_grad());
        let advance = |state: &[&Tensor], _: &[&Tensor]| {
            let u = state[0];
            let around = u.roll(0, 1)?.add(&u.roll(0, -1)?)?.add(&u.roll(1, 1)?)?.add(&u.roll(1, -1)?)?;
            Ok((vec![u.add(&rate.mul(&around.sub(&u.mul_scalar(4.0)?)?)?)?], Vec::new()))
        };
        let last = scan(advance, &[&start], &[], 500)?.0;
        grad(&last[0].square()?.sum(None, false)?, &[&start, &rate])
    };
    Ok(Workload::Function(Box::new(gradient), inputs))
}

/// A million planned kernels on 16 elements, so its seconds are the microseconds of one.
fn tiny_kernels() -> Result<Workload> {
    let advance = |x: &[&Tensor], _: &[&Tensor]| {
        Ok((vec![x[0].mul_scalar(0.5)?.add(x[1])?.abs()?.add_scalar(-0.25)?, x[1].clone()], Vec::new()))
    };
    let inputs = vec![Tensor::ones(&[16], Dtype::F32)?; 2];
    Ok(Workload::Function(Box::new(move |x| Ok(scan(advance, x, &[], 1_000_000)?.0)), inputs))
}
