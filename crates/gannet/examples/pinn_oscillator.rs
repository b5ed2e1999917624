//! A physics-informed network solves the damped oscillator `u'' + 2 d u' + w² u = 0`, `u(0) = 1`, `u'(0) = 0`.
//!
//! It sees no solution, only the equation: the loss holds second derivatives of the network with respect to time,
//! and is differentiated once more for the weights. The result is compared with the exact solution.

use gannet::nn::{Linear, Module};
use gannet::optim::Schedule;
use gannet::prelude::*;
use gannet::{AdamW, compile, grad_tracked, linspace_f32};

const DAMPING: f64 = 1.0;
const FREQUENCY: f64 = 8.0;
const STEPS: usize = 8000;

#[derive(Module)]
struct Solution {
    first: Linear,
    second: Linear,
    last: Linear,
}

impl Solution {
    /// `u` at times `[n, 1]` in `0..=1`. The form `1 + t² · network(t)` meets both initial conditions by itself.
    fn at(&self, t: &Tensor) -> Result<Tensor> {
        let hidden = self.first.forward(&((t * 6.0)? - 3.0)?)?.tanh()?;
        let free = self.last.forward(&self.second.forward(&hidden)?.tanh()?)?;
        1.0 + (10.0 * t.square()? * free)?
    }

    /// How far the equation is from holding at these times.
    fn loss(&self, t: &Tensor) -> Result<Tensor> {
        let t = t.with_requires_grad();
        // Each row depends on its own time alone, so the gradient of the sum holds every row's derivative.
        let rate = |y: &Tensor| -> Result<Tensor> { Ok(grad_tracked(&y.sum(None, false)?, &[&t])?.remove(0)) };
        let u = self.at(&t)?;
        let velocity = rate(&u)?;
        let residual = (rate(&velocity)? + (2.0 * DAMPING * velocity)? + (FREQUENCY * FREQUENCY * u)?)?;
        residual.square()?.mean(None, false)
    }
}

fn exact(t: f64) -> f64 {
    let frequency = (FREQUENCY * FREQUENCY - DAMPING * DAMPING).sqrt();
    (-DAMPING * t).exp() * ((frequency * t).cos() + DAMPING / frequency * (frequency * t).sin())
}

fn main() -> Result<()> {
    let generator = Generator::new(0);
    let layer = |inputs, outputs| Linear::new(inputs, outputs, &generator);
    let solution = Solution { first: layer(1, 24)?, second: layer(24, 24)?, last: layer(24, 1)? };
    let optimizer = AdamW::options(Schedule::cosine(1e-2, 1e-5, STEPS as _)).decay(0.0).build(&solution)?;
    let train = compile(|_| {
        let times = generator.uniform(&[128, 1], 0.0, 1.0, Dtype::F32)?;
        Ok(vec![optimizer.step(solution.loss(&times)?)?])
    });
    for step in 1..=STEPS {
        let loss = train.call(&[])?;
        if step % 500 == 0 {
            println!("step {step:>4}: mean squared residual {:.2e}", loss[0].item_f32()?);
        }
    }

    let times = linspace_f32(0.0, 1.0, 201)?.unsqueeze(-1)?;
    let found = no_grad(|| solution.at(&times))?.to_vec_f32()?;
    let errors = found.iter().zip(times.to_vec_f32()?).map(|(&u, t)| (f64::from(u) - exact(t.into())).abs());
    let worst = errors.max_by(f64::total_cmp).unwrap_or(f64::NAN);
    println!("largest distance from the exact solution: {worst:.1e}");
    assert!(worst < 0.01, "the network did not solve the equation");
    Ok(())
}

#[test]
fn the_equation_is_solved() -> Result<()> {
    main()
}
