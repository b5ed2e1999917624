//! Regression with a Gaussian process, whose hyperparameters are learned by maximising the marginal likelihood.
//!
//! The data are drawn from a process with known hyperparameters, so both those and the error bars can be checked.

use gannet::distributions::MultivariateNormal;
use gannet::linalg::{Triangle, cholesky, solve_triangular};
use gannet::optim::Lbfgs;
use gannet::{Dtype, Generator, Result, Tensor, Var};

/// The length scale, and the standard deviations of the signal and of the noise.
const TRUTH: [f64; 3] = [0.5, 1.5, 0.2];
const SEEN: usize = 400;
const HELD_OUT: usize = 200;

/// The covariance of the readings at the points `x`, given the logarithms of the hyperparameters.
fn covariance(x: &Tensor, logs: &Tensor) -> Result<Tensor> {
    let squares = logs.mul_scalar(2.0)?.exp()?;
    let (length, signal, noise) = (squares.select(0, 0)?, squares.select(0, 1)?, squares.select(0, 2)?);
    let correlation = x.cdist_squared(x)?.div(&length)?.mul_scalar(-0.5)?.exp()?;
    correlation.mul(&signal)? + Tensor::eye(x.shape()[0], Dtype::F64)?.mul(&noise)?
}

fn prior(x: &Tensor, logs: &Tensor) -> Result<MultivariateNormal> {
    MultivariateNormal::new(&Tensor::zeros(&x.shape()[..1], Dtype::F64)?, &covariance(x, logs)?)
}

fn fit(x: &Tensor, y: &Tensor) -> Result<Tensor> {
    let logs = Var::new(Tensor::zeros(&[3], Dtype::F64)?);
    let optimizer = Lbfgs::options().iterations(50).build(&logs)?;
    optimizer.step(|| prior(x, &logs.get())?.log_prob(y)?.div_scalar(-(SEEN as f64)))?;
    Ok(logs.get().detach())
}

/// The mean and the variance of the readings at the later points of `x`, given those at the first.
fn predict(x: &Tensor, seen: &Tensor, logs: &Tensor) -> Result<(Tensor, Tensor)> {
    let joint = covariance(x, logs)?;
    let rows = joint.narrow(0, 0, SEEN)?;
    let factor = cholesky(&rows.narrow(1, 0, SEEN)?)?;
    let links = solve_triangular(&factor, &rows.narrow(1, SEEN, HELD_OUT)?, Triangle::Lower)?;
    let mean = solve_triangular(&factor, seen, Triangle::Lower)?.matmul(&links)?;
    let explained = links.square()?.sum(Some(&[0]), false)?;
    Ok((mean, joint.diagonal(0)?.narrow(0, SEEN, HELD_OUT)?.sub(&explained)?))
}

fn main() -> Result<()> {
    let generator = Generator::new(0);
    let x = generator.uniform(&[SEEN + HELD_OUT, 1], 0.0, 40.0, Dtype::F64)?;
    let y = prior(&x, &Tensor::from_slice(&[3], &TRUTH)?.log()?)?.sample(&[], &generator)?;
    let seen = y.narrow(0, 0, SEEN)?;

    let logs = fit(&x.narrow(0, 0, SEEN)?, &seen)?;
    for ((name, fitted), truth) in ["length scale", "signal", "noise"].iter().zip(logs.exp()?.to_vec_f64()?).zip(TRUTH)
    {
        println!("{name}: {fitted:.3} (true: {truth})");
        assert!((fitted / truth - 1.0).abs() < 0.25, "the {name} was not recovered");
    }

    let (mean, variance) = predict(&x, &seen, &logs)?;
    let errors = y.narrow(0, SEEN, HELD_OUT)?.sub(&mean)?.div(&variance.sqrt()?)?;
    let covered = errors.abs()?.lt_scalar(1.96)?.cast(Dtype::F64)?.mean(None, false)?.item::<f64>()?;
    println!("the 95% intervals hold {:.1}% of the held-out readings", covered * 100.0);
    assert!((0.9..0.99).contains(&covered), "the intervals have the wrong width");
    Ok(())
}

#[test]
fn the_hyperparameters_are_recovered() -> Result<()> {
    main()
}
