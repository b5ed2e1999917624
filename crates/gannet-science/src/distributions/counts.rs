//! Distributions of counts. Samples are whole numbers in the parameters' dtype, and have no gradient.
//!
//! A small mean is drawn by inversion, and a large one by Hörmann's transformed rejection (1993). The numbers in the
//! proposals are those of his algorithms PTRS and BTRS.

use gannet_core::ir::base::dtype::{Class, properties};
use gannet_core::ir::kernels::map::Expr;
use gannet_core::ir::kernels::math::Function::{Exp, Log, Log1p};
use gannet_core::{Generator, Result, Tensor, formula};

use super::density::{guarded, is_outside_counts, log_binomial, log_gamma_density};
use super::draws::PENDING;
use super::parameters::Parameters;
use crate::support::{expect_floats, widened};

/// From this mean on, proposals are rejected. Below it, no count is more than [`MAX_SMALL_COUNT`] to within 10⁻¹⁷.
const LARGE_MEAN: f64 = 10.0;
const MAX_SMALL_COUNT: usize = 48;

/// The count at which the probabilities add up to more than `u`. The first is `term`, and that of `k + 1` is that of `k` times
/// `(rise - fall k) / (k + 1)`.
fn sample_by_inversion<'b>(u: Expr<'b>, mut term: Expr<'b>, [rise, fall]: [Expr<'b>; 2]) -> Expr<'b> {
    let mut count = u.constant(0.0);
    let mut k = u.constant(0.0);
    let mut total = term;
    for _ in 0..MAX_SMALL_COUNT {
        term = term * (rise - fall * k) / (k + 1.0);
        // Once rounding has stopped the total short of 1, the count must stop too.
        count = count + total.le(u) * (total + term).gt(total);
        k = k + 1.0;
        total = total + term;
    }
    count
}

/// A count near `centre` for the uniform `u`, and the log of the density with which it was proposed, given the hat's `a` and `b`.
fn propose_count<'b>(u: Expr<'b>, centre: Expr<'b>, [a, b]: [Expr<'b>; 2]) -> (Expr<'b>, Expr<'b>) {
    let offset = u - 0.5;
    let whole = centre.floor();
    let margin = 0.5 - offset.abs();
    // The whole part is added last, so that a large centre does not round the rest.
    let count = ((a * 2.0 / margin + b) * offset + (centre - whole)).floor() + whole;
    let log_density = -(a / (margin * margin) + b).call(Log);
    (count, log_density)
}

fn is_rate(rate: Expr) -> Expr {
    rate.ge(0.0) * rate.lt(f64::INFINITY)
}

fn are_binomial_parameters<'b>(n: Expr<'b>, p: Expr<'b>) -> Expr<'b> {
    n.eq(n) * is_outside_counts(n).eq(0.0) * p.ge(0.0) * p.le(1.0)
}

/// The Poisson distribution.
#[derive(Debug, Clone)]
pub struct Poisson(Parameters<1>);

impl Poisson {
    /// The `rate` is the mean, and is not negative.
    #[track_caller]
    pub fn new(rate: &Tensor) -> Result<Self> {
        Parameters::new("Poisson", [rate]).map(Self)
    }

    /// Draws counts.
    #[track_caller]
    pub fn sample(&self, shape: &[usize], generator: &Generator) -> Result<Tensor> {
        let first = formula!("Poisson", |rate, u| {
            let small = sample_by_inversion(u, (-rate).call(Exp), [rate, u.constant(0.0)]);
            is_rate(rate).select(rate.lt(LARGE_MEAN).select(small, PENDING), f64::NAN)
        });
        let proposal = formula!("Poisson", |rate, u, v| {
            let b = rate.sqrt() * 2.53 + 0.931;
            let (k, log_proposal) = propose_count(u, rate + 0.43, [b * 0.02483 - 0.059, b]);
            let log_height = ((1.0 - v) * (1.1328 / (b - 3.4) + 1.1239)).call(Log) + log_proposal;
            (k.ge(0.0) * log_height.le(log_gamma_density(k + 1.0, rate))).select(k, PENDING)
        });
        self.0.sample(shape, generator, |draws| {
            let rate = self.0.values[0].detach();
            let dtype = rate.dtype();
            let first = first.apply(&[&rate, &draws.uniform()?], &[], dtype)?;
            draws.until_accepted(&first, |draws| {
                proposal.apply(&[&rate, &draws.uniform()?, &draws.uniform()?], &[], dtype)
            })
        })
    }

    /// The log probability of `counts`, which may also be integers.
    #[track_caller]
    pub fn log_prob(&self, counts: &Tensor) -> Result<Tensor> {
        let density = formula!("Poisson", |k, rate| guarded(
            is_rate(rate),
            is_outside_counts(k),
            log_gamma_density(k + 1.0, rate)
        ));
        self.0.log_prob_by(counts, density)
    }
}

/// The binomial distribution: the number of successes in independent trials.
#[derive(Debug, Clone)]
pub struct Binomial(Parameters<2>);

impl Binomial {
    /// The number of `trials` is whole, and may also be integers. Each succeeds with this `probability`.
    #[track_caller]
    pub fn new(trials: &Tensor, probability: &Tensor) -> Result<Self> {
        let op = "Binomial";
        if properties(trials.dtype()).class != Class::Integer {
            return Parameters::new(op, [&trials.detach(), probability]).map(Self);
        }
        expect_floats(op, &[probability])?;
        // A half float holds few whole numbers, so the trials go straight to the dtype that is computed in.
        let wide = widened(probability)?;
        let mut parameters = Parameters::new(op, [&trials.cast(wide.dtype())?, &wide])?;
        parameters.dtype = probability.dtype();
        Ok(Self(parameters))
    }

    /// Draws counts.
    #[track_caller]
    pub fn sample(&self, shape: &[usize], generator: &Generator) -> Result<Tensor> {
        // The rarer outcome is counted.
        let first = formula!("Binomial", |n, chance, u| {
            let p = chance.minimum(1.0 - chance);
            let small =
                sample_by_inversion(u, (n * (-p).call(Log1p)).call(Exp), [n * p / (1.0 - p), p / (1.0 - p)]).minimum(n);
            are_binomial_parameters(n, chance).select((n * p).lt(LARGE_MEAN).select(small, PENDING), f64::NAN)
        });
        let proposal = formula!("Binomial", |n, chance, u, v| {
            let p = chance.minimum(1.0 - chance);
            let stddev = (n * p * (1.0 - p)).sqrt();
            let b = stddev * 2.53 + 1.15;
            let (k, log_proposal) = propose_count(u, n * p + 0.5, [b * 0.0248 + p * 0.01 - 0.0873, b]);
            let log_height = ((1.0 - v) * (5.1 / b + 2.83) * stddev).call(Log) + log_proposal;
            let relative = log_binomial(k, n, p) - log_binomial(((n + 1.0) * p).floor(), n, p);
            (k.ge(0.0) * k.le(n) * log_height.le(relative)).select(k, PENDING)
        });
        self.0.sample(shape, generator, |draws| {
            let [n, p] = self.0.values.each_ref().map(Tensor::detach);
            let dtype = n.dtype();
            let first = first.apply(&[&n, &p, &draws.uniform()?], &[], dtype)?;
            let rarer = draws.until_accepted(&first, |draws| {
                proposal.apply(&[&n, &p, &draws.uniform()?, &draws.uniform()?], &[], dtype)
            })?;
            formula!("Binomial", |k, n, p| p.gt(0.5).select(n - k, k)).apply(&[&rarer, &n, &p], &[], dtype)
        })
    }

    /// The log probability of `counts`, which may also be integers.
    #[track_caller]
    pub fn log_prob(&self, counts: &Tensor) -> Result<Tensor> {
        let density = formula!("Binomial", |k, n, p| {
            let is_outside = is_outside_counts(k).maximum(k.gt(n));
            guarded(are_binomial_parameters(n, p), is_outside, log_binomial(k, n, p))
        });
        self.0.log_prob_by(counts, density)
    }
}
