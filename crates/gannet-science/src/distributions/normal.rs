//! The normal distributions, and Student's.

use std::f64::consts::TAU;

use gannet_core::ir::base::Length;
use gannet_core::ir::kernels::math::Function::{Exp, Log, Log1p};
use gannet_core::ir::{self, composite};
use gannet_core::{Generator, Result, Tensor, ensure, formula};

use super::density::{is_positive, log_gamma_density};
use super::gamma::GammaSample;
use super::parameters::Parameters;
use crate::linalg::{Triangle, cholesky, solve_triangular};
use crate::support::{broadcast, common_shape, expect_floats, lengths, shape_of, widened};

/// The normal distribution.
#[derive(Debug, Clone)]
pub struct Normal(Parameters<2>);

impl Normal {
    /// The standard deviation, `std`, is positive.
    #[track_caller]
    pub fn new(mean: &Tensor, std: &Tensor) -> Result<Self> {
        Parameters::new("Normal", [mean, std]).map(Self)
    }

    /// Draws samples.
    #[track_caller]
    pub fn sample(&self, shape: &[usize], generator: &Generator) -> Result<Tensor> {
        let [mean, std] = &self.0.values;
        let value = formula!("Normal", |z, mean, std| std.gt(0.0).select(mean + std * z, f64::NAN));
        self.0.sample(shape, generator, |draws| value.apply(&[&draws.normal()?, mean, std], &[], mean.dtype()))
    }

    /// The log density.
    #[track_caller]
    pub fn log_prob(&self, x: &Tensor) -> Result<Tensor> {
        let density = formula!("Normal", |x, mean, scale| {
            let z = (x - mean) / scale;
            z * z * -0.5 - scale.call(Log) - 0.5 * TAU.ln()
        });
        self.0.log_prob_by(x, density)
    }
}

/// Above this, `log(1 + z²)` is taken as `2 log |z|`, since the square could overflow an `f32`.
const MAX_SQUARED: f64 = 1e15;

/// Student's t distribution.
#[derive(Debug, Clone)]
pub struct StudentT(Parameters<3>);

impl StudentT {
    /// The degrees of freedom, `df`, are positive and finite, and so is the `scale`.
    #[track_caller]
    pub fn new(df: &Tensor, location: &Tensor, scale: &Tensor) -> Result<Self> {
        Parameters::new("StudentT", [df, location, scale]).map(Self)
    }

    /// Draws samples.
    #[track_caller]
    pub fn sample(&self, shape: &[usize], generator: &Generator) -> Result<Tensor> {
        self.0.sample(shape, generator, |draws| {
            let [df, location, scale] = &self.0.values;
            let half = df.mul_scalar(0.5)?;
            let GammaSample { size, exponent } = GammaSample::draw_tracked(&half, draws)?;
            let value = formula!("StudentT", |z, half, size, exponent, location, scale| {
                let standard = (z * (half / size).sqrt()).chain((exponent * -0.5).call(Exp));
                is_positive(scale).select(location + scale * standard, f64::NAN)
            });
            value.apply(&[&draws.normal()?, &half, &size, &exponent, location, scale], &[], half.dtype())
        })
    }

    /// The log density.
    #[track_caller]
    pub fn log_prob(&self, x: &Tensor) -> Result<Tensor> {
        let density = formula!("StudentT", |x, df, location, scale| {
            let half = df * 0.5;
            let z = (x - location) / (scale * df.sqrt());

            let spread = z.abs().gt(MAX_SQUARED).select(z.abs().call(Log) * 2.0, (z * z).call(Log1p));
            let peak =
                log_gamma_density(half, half) - log_gamma_density(half + 0.5, half) - 0.5 * TAU.ln() - scale.call(Log);
            (is_positive(df) * is_positive(scale)).select(peak - (half + 0.5) * spread, f64::NAN)
        });
        self.0.log_prob_by(x, density)
    }
}

/// The normal distribution of vectors, which lie along the last axis.
#[derive(Debug, Clone)]
pub struct MultivariateNormal {
    /// It has been broadcast to the whole batch.
    mean: Parameters<1>,
    factor: Tensor,
}

const MULTIVARIATE: &str = "MultivariateNormal";

impl MultivariateNormal {
    /// `mean` is `[.., n]` and `covariance` is `[.., n, n]`, with the errors of [`cholesky`].
    #[track_caller]
    pub fn new(mean: &Tensor, covariance: &Tensor) -> Result<Self> {
        expect_floats(MULTIVARIATE, &[mean, covariance])?;
        composite(MULTIVARIATE, || Self::with_factor(mean, cholesky(&widened(covariance)?)?))
    }

    /// The same from the [`cholesky`] `factor` of the covariance, which PyTorch calls `scale_tril`. Only its lower
    /// triangle is read.
    #[track_caller]
    pub fn from_cholesky(mean: &Tensor, factor: &Tensor) -> Result<Self> {
        expect_floats(MULTIVARIATE, &[mean, factor])?;
        composite(MULTIVARIATE, || Self::with_factor(mean, widened(factor)?.tril(0)?))
    }

    fn with_factor(mean: &Tensor, factor: Tensor) -> Result<Self> {
        let (vectors, matrices) = (shape_of(mean), shape_of(&factor));
        let fits = matches!((vectors, matrices), ([.., n], [.., rows, columns]) if [rows, columns] == [n; 2]);
        ensure!(
            fits,
            Shape,
            MULTIVARIATE,
            "{vectors:?} and {matrices:?} are not vectors, and square matrices of their length"
        );
        let whole = common_shape(&lengths(mean), &lengths(&factor)[..factor.rank() - 1])?;
        Ok(Self { mean: Parameters::new(MULTIVARIATE, [&broadcast(mean, &whole)?])?, factor })
    }

    /// Draws samples.
    #[track_caller]
    pub fn sample(&self, shape: &[usize], generator: &Generator) -> Result<Tensor> {
        let _exact = ir::exact();
        self.mean.sample(shape, generator, |draws| {
            draws.normal()?.unsqueeze(-2)?.matmul(&self.factor.t()?)?.squeeze(-2)?.add(&self.mean.values[0])
        })
    }

    /// The log density, without the last axis.
    #[track_caller]
    pub fn log_prob(&self, x: &Tensor) -> Result<Tensor> {
        let given = shape_of(x);
        let len = self.mean.shape.last().copied().map(Length::example);
        ensure!(
            given.last().copied() == len,
            Shape,
            MULTIVARIATE,
            "{given:?} does not end like the mean {:?}",
            self.mean.shape
        );
        self.mean.log_prob(x, |x| {
            let whitened =
                solve_triangular(&self.factor, &x.sub(&self.mean.values[0])?.unsqueeze(-1)?, Triangle::Lower)?;
            let term = formula!(MULTIVARIATE, |z, scale| z * z * -0.5 - scale.abs().call(Log) - 0.5 * TAU.ln());
            term.apply(&[&whitened.squeeze(-1)?, &self.factor.diagonal(0)?], &[], x.dtype())?.sum(Some(&[-1]), false)
        })
    }
}
