//! Probability distributions: samples and log densities.
//!
//! Parameters are float tensors that broadcast to a batch of distributions. `sample(shape, generator)` gives `shape` followed by
//! the axes of that batch, and counts as one draw from the generator. Samples of the continuous distributions are
//! differentiable in their parameters. `log_prob` broadcasts its argument against the batch, and is -∞ outside the support.
//! Parameters outside their domain give NaN.
//!
//! ```
//! use gannet::distributions::Gamma;
//! use gannet::{Generator, Tensor, value_and_grad};
//!
//! // The mean is the concentration over the rate, so its slope in that is a half.
//! let (generator, rate) = (Generator::new(0), Tensor::scalar(2.0)?);
//! let mean = |concentration| Gamma::new(&concentration, &rate)?.sample(&[100_000], &generator)?.mean(None, false);
//! let (mean, slope) = value_and_grad(mean, Tensor::scalar(3.0)?)?;
//! assert!((mean.item::<f64>()? - 1.5).abs() < 0.01 && (slope.item::<f64>()? - 0.5).abs() < 0.01);
//! # Ok::<(), gannet::Error>(())
//! ```

mod counts;
mod density;
mod draws;
mod gamma;
mod implicit;
mod normal;
mod parameters;

pub use counts::{Binomial, Poisson};
pub use gamma::{Beta, Dirichlet, Gamma};
pub use normal::{MultivariateNormal, Normal, StudentT};
