//! Solves Burgers' equation, `u_t + u u_x = ν u_xx`, by a Fourier spectral method, and differentiates through its 1,000 steps.
//!
//! The transformation of Cole and Hopf gives an exact solution, against which both the result and its gradient are checked.

use std::f64::consts::TAU;

use gannet::fft::{irfft, rfft, rfftfreq};
use gannet::func::{compile, scan};
use gannet::{Dtype, Result, Tensor, value_and_grad};

const POINTS: usize = 128;
const STEPS: usize = 1000;
const DURATION: f64 = 1.0;
/// The nearer this is to 1, the steeper is the wave.
const OFFSET: f64 = 1.5;

fn exact(viscosity: &Tensor, time: f64) -> Result<Tensor> {
    let x = Tensor::arange(0.0, POINTS as f64, 1.0, Dtype::F64)?.mul_scalar(TAU / POINTS as f64)?;
    let decay = viscosity.mul_scalar(-time)?.exp()?;
    viscosity.mul(&decay)?.mul_scalar(2.0)?.mul(&x.sin()?)?.div(&decay.mul(&x.cos()?)?.add_scalar(OFFSET)?)
}

/// Diffusion is taken exactly, and the rest by Heun's method.
fn solve(start: &Tensor, viscosity: &Tensor) -> Result<Tensor> {
    let (step, waves) = (DURATION / STEPS as f64, rfftfreq(POINTS, 1.0 / POINTS as f64, Dtype::F64)?);
    let damping = waves.square()?.mul(viscosity)?.mul_scalar(-step)?.exp()?.cast(Dtype::C128)?;
    let derivative = Tensor::complex(&waves.zeros_like()?, &waves)?;
    // What advection changes in one step.
    let change =
        |spectrum: &Tensor| rfft(&irfft(spectrum, 0, POINTS)?.square()?.mul_scalar(-step / 2.0)?, 0)?.mul(&derivative);
    let advance = |spectrum: Tensor, ()| {
        let first = change(&spectrum)?;
        let second = change(&spectrum.add(&first)?.mul(&damping)?)?;
        let next = spectrum.add(&first.mul_scalar(0.5)?)?.mul(&damping)?.add(&second.mul_scalar(0.5)?)?;
        Ok((next, ()))
    };
    irfft(&scan(advance, rfft(start, 0)?, (), STEPS)?.0, 0, POINTS)
}

fn energy(u: &Tensor) -> Result<Tensor> {
    u.square()?.mean(None, false)
}

fn main() -> Result<()> {
    let viscosity = Tensor::scalar(0.3)?;
    let solver =
        compile(|at: Tensor| value_and_grad(|viscosity| energy(&solve(&exact(&viscosity, 0.0)?, &viscosity)?), at));
    let found = solver.call(&viscosity)?;
    let truth = value_and_grad(|viscosity| energy(&exact(&viscosity, DURATION)?), &viscosity)?;
    for (name, found, truth) in [("final energy", found.0, truth.0), ("its slope in the viscosity", found.1, truth.1)] {
        let (found, truth) = (found.item::<f64>()?, truth.item::<f64>()?);
        println!("{name}: {found:.9} (exact: {truth:.9})");
        assert!((found / truth - 1.0).abs() < 1e-6, "the {name} is wrong");
    }
    Ok(())
}

#[test]
fn the_solution_and_its_gradient_are_the_exact_ones() -> Result<()> {
    main()
}
