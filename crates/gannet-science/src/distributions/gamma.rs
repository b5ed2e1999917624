//! The gamma, beta and Dirichlet distributions, all drawn from gamma samples.

use gannet_core::ir::kernels::math::Function::{Exp, Log, Log1p};
use gannet_core::{Generator, Result, Tensor, ensure, formula};

use super::density::{guarded, is_positive, log_gamma_density};
use super::draws::{Draws, PENDING};
use super::implicit::Family;
use super::parameters::Parameters;
use crate::support::{is_double, shape_of};

/// How far from 1 the components of a Dirichlet sample may add up to.
const SIMPLEX_TOLERANCE: f64 = 0.01;

/// A sample of rate 1 as `size * e^exponent`. For a small shape it is often too small for a float, and the parts are not.
pub(super) struct GammaSample {
    pub size: Tensor,
    pub exponent: Tensor,
}

impl GammaSample {
    /// Untracked, by the method of Marsaglia and Tsang (2000).
    fn draw(shape: &Tensor, draws: &mut Draws) -> Result<Self> {
        let (shape, dtype) = (shape.detach(), shape.dtype());
        let first = formula!("gamma", |a| is_positive(a).select(PENDING, f64::NAN)).apply(&[&shape], &[], dtype)?;
        let proposal = formula!("gamma", |a, z, u| {
            let d = a + a.lt(1.0) - 1.0 / 3.0;
            let w = z / (d.sqrt() * 3.0);
            // The log of the chance to accept is `3d` times what `log1p` has after its third term.
            let series = (4..16).rfold(w.constant(0.0), |sum, power| 1.0 / f64::from(power) - sum * w);
            let direct = (w.call(Log1p) - w * (1.0 - w * (0.5 - w / 3.0))) * d * 3.0;
            let log_chance = w.abs().lt(0.1).select(series * z * z * w * w / -3.0, direct);
            let growth = w * (w * (w + 3.0) + 3.0);
            let value = w.gt(-0.5).select(d + d * growth, d * (w + 1.0) * (w + 1.0) * (w + 1.0));
            (w.gt(-1.0) * (-u).call(Log1p).le(log_chance)).select(value, PENDING)
        });
        let size = draws.until_accepted(&first, |draws| {
            proposal.apply(&[&shape, &draws.normal()?, &draws.uniform()?], &[], dtype)
        })?;
        // A shape below 1 was drawn as one more, and a power of a uniform number makes up for that.
        let exponent = formula!("gamma", |a, u; least| a.lt(1.0).select(((-u).call(Log1p) / a).maximum(least), 0.0));
        // The bound leaves room to subtract one exponent from another.
        let lowest = if is_double(&shape) { f64::MIN } else { f64::from(f32::MIN) };
        let least = lowest / 4.0;
        Ok(Self { size, exponent: exponent.apply(&[&shape, &draws.uniform()?], &[least], dtype)? })
    }

    /// The same, with the sample's derivative in the exponent.
    pub fn draw_tracked(shape: &Tensor, draws: &mut Draws) -> Result<Self> {
        let Self { size, exponent } = Self::draw(shape, draws)?;
        Ok(Self { exponent: Family::Gamma.tracked(&[shape], &size, exponent)?, size })
    }
}

/// The gamma distribution, whose density is proportional to `x^(concentration - 1) e^(-rate x)`.
#[derive(Debug, Clone)]
pub struct Gamma(Parameters<2>);

impl Gamma {
    /// Both are positive. The `concentration` is also known as the shape, and the mean is `concentration / rate`.
    #[track_caller]
    pub fn new(concentration: &Tensor, rate: &Tensor) -> Result<Self> {
        Parameters::new("Gamma", [concentration, rate]).map(Self)
    }

    /// Draws samples, none of which is smaller than the smallest normal number of the dtype.
    #[track_caller]
    pub fn sample(&self, shape: &[usize], generator: &Generator) -> Result<Tensor> {
        self.0.sample(shape, generator, |draws| {
            let [concentration, rate] = &self.0.values;
            let GammaSample { size, exponent } = GammaSample::draw_tracked(concentration, draws)?;
            let value = formula!("Gamma", |size, exponent, rate| {
                is_positive(rate).select(size / rate * exponent.call(Exp), f64::NAN)
            });
            self.0.clamp_inside(&value.apply(&[&size, &exponent, rate], &[], size.dtype())?, f64::INFINITY)
        })
    }

    /// The log density.
    #[track_caller]
    pub fn log_prob(&self, x: &Tensor) -> Result<Tensor> {
        let density = formula!("Gamma", |x, a, rate| {
            guarded(is_positive(a) * is_positive(rate), x.lt(0.0), log_gamma_density(a, rate * x) + rate.call(Log))
        });
        self.0.log_prob_by(x, density)
    }
}

/// The beta distribution on `0..=1`, whose density is proportional to `x^(alpha - 1) (1 - x)^(beta - 1)`.
#[derive(Debug, Clone)]
pub struct Beta(Parameters<2>);

impl Beta {
    /// Both are positive. The mean is `alpha / (alpha + beta)`.
    #[track_caller]
    pub fn new(alpha: &Tensor, beta: &Tensor) -> Result<Self> {
        Parameters::new("Beta", [alpha, beta]).map(Self)
    }

    /// Draws samples, none of which is 0 or 1.
    #[track_caller]
    pub fn sample(&self, shape: &[usize], generator: &Generator) -> Result<Tensor> {
        self.0.sample(shape, generator, |draws| {
            let [a, b] = &self.0.values;
            let (first, second) = (GammaSample::draw(a, draws)?, GammaSample::draw(b, draws)?);
            let ratio = first.size.div(&second.size)?;
            let exponent = Family::Beta.tracked(&[a, b], &ratio, first.exponent.sub(&second.exponent)?)?;
            let share = formula!("Beta", |ratio, exponent| {
                let smaller = exponent.gt(0.0).select(-exponent, exponent).call(Exp);
                exponent.gt(0.0).select(ratio / (ratio + smaller), ratio * smaller / (ratio * smaller + 1.0))
            });
            self.0.clamp_inside(&share.apply(&[&ratio, &exponent], &[], ratio.dtype())?, 1.0)
        })
    }

    /// The log density.
    #[track_caller]
    pub fn log_prob(&self, x: &Tensor) -> Result<Tensor> {
        let density = formula!("Beta", |x, a, b| {
            let n = a + b;
            let parts = log_gamma_density(a, n * x) + log_gamma_density(b, n * (1.0 - x));
            guarded(
                is_positive(a) * is_positive(b),
                x.lt(0.0).maximum(x.gt(1.0)),
                parts - log_gamma_density(n, n) + n.call(Log),
            )
        });
        self.0.log_prob_by(x, density)
    }
}

/// The Dirichlet distribution of vectors whose components add up to 1 along the last axis.
#[derive(Debug, Clone)]
pub struct Dirichlet(Parameters<1>);

impl Dirichlet {
    /// There is a positive `concentration` for each component, to which its mean is proportional.
    #[track_caller]
    pub fn new(concentration: &Tensor) -> Result<Self> {
        let shape = shape_of(concentration);
        ensure!(shape.last() > Some(&0), Shape, "Dirichlet", "{shape:?} has no shares on its last axis");
        Parameters::new("Dirichlet", [concentration]).map(Self)
    }

    /// Draws samples, in which no component is 0.
    #[track_caller]
    pub fn sample(&self, shape: &[usize], generator: &Generator) -> Result<Tensor> {
        self.0.sample(shape, generator, |draws| {
            let GammaSample { size, exponent } = GammaSample::draw_tracked(&self.0.values[0], draws)?;
            let parts = exponent.sub(&exponent.detach().amax(-1, true)?)?.exp()?.mul(&size)?;
            self.0.clamp_inside(&parts.div(&parts.sum(Some(&[-1]), true)?)?, f64::INFINITY)
        })
    }

    /// The log density, without the last axis. Components that do not add up to 1 within a hundredth are outside the
    /// support.
    #[track_caller]
    pub fn log_prob(&self, x: &Tensor) -> Result<Tensor> {
        let concentration = &self.0.values[0];
        let given = shape_of(x);
        let shape = shape_of(concentration);
        ensure!(
            given.last() == shape.last(),
            Shape,
            "Dirichlet",
            "{given:?} does not have as many shares as {shape:?}"
        );
        self.0.log_prob(x, |x| {
            let total = concentration.sum(Some(&[-1]), true)?;
            let dtype = x.dtype();
            let term = formula!("Dirichlet", |x, a, n| {
                guarded(is_positive(a), x.lt(0.0), log_gamma_density(a, n * x) + n.call(Log))
            });
            let terms = term.apply(&[x, concentration, &total], &[], dtype)?.sum(Some(&[-1]), true)?;
            let whole = formula!("Dirichlet", |terms, sum, n| {
                let density = terms - log_gamma_density(n, n) - n.call(Log) + n * (sum - 1.0);
                guarded(terms.eq(terms), (sum - 1.0).abs().gt(SIMPLEX_TOLERANCE), density)
            });
            whole.apply(&[&terms, &x.sum(Some(&[-1]), true)?, &total], &[], dtype)?.squeeze(-1)
        })
    }
}
