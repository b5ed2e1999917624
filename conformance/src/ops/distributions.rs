//! Log densities, against their textbook forms. Samplers are tested in `gannet` itself.

use std::f64::consts::{PI, TAU};

use gannet::distributions::{Beta, Binomial, Dirichlet, Gamma, MultivariateNormal, Normal, Poisson, StudentT};
use gannet::{Result, Tensor, linalg};

use crate::{Call, Record};

fn log_gamma(x: f64) -> f64 {
    Tensor::scalar(x).and_then(|x| x.log_gamma()?.item()).unwrap_or(f64::NAN)
}

fn dirichlet(call: &Call) -> Result<Tensor> {
    let x = call.x(0)?.softmax(-1)?;
    let concentration = call.x(1)?;
    let terms = concentration.add_scalar(-1.0)?.mul(&x.log()?)?.sub(&concentration.log_gamma()?)?;
    terms.sum(Some(&[-1]), false)?.add(&concentration.sum(Some(&[-1]), false)?.log_gamma()?)
}

fn multivariate(call: &Call) -> Result<Tensor> {
    let (offset, factor) = (call.x(0)?.sub(call.x(1)?)?, call.x(2)?.tril(0)?);
    let covariance = factor.matmul(&factor.t()?)?;
    let distance = offset.matmul(&linalg::inverse(&covariance)?)?.mul(&offset)?.sum(Some(&[-1]), false)?;
    distance.add(&linalg::slogdet(&covariance.mul_scalar(TAU)?)?.1)?.mul_scalar(-0.5)
}

pub(super) fn records() -> Vec<Record> {
    vec![
        Record::new("Normal", |c| Normal::new(c.x(1)?, c.x(2)?)?.log_prob(c.x(0)?))
            .small("[3,5] [5] [3,1]@0.5..2")
            .large("[131,257] [257] [131,1]@0.5..2")
            .each(|x| -0.5 * ((x[0] - x[1]) / x[2]).powi(2) - x[2].ln() - 0.5 * TAU.ln()),
        Record::new("Gamma", |c| Gamma::new(c.x(1)?, c.x(2)?)?.log_prob(c.x(0)?))
            .small("[3,5] [5] [3,1] | [4]@8..12 [4]@16..30 [4]")
            .large("[67,131] [131] [67,1]")
            .domain(0.5, 3.0)
            .each(|x| x[1] * x[2].ln() + (x[1] - 1.0) * x[0].ln() - x[2] * x[0] - log_gamma(x[1])),
        Record::new("Beta", |c| Beta::new(c.x(1)?, c.x(2)?)?.log_prob(c.x(0)?))
            .small("[3,5] [5]@0.5..3 [3,1]@0.5..3 | [4] [4]@16..30 [4]@16..30")
            .large("[67,131] [131]@0.5..3 [67,1]@0.5..3")
            .domain(0.1, 0.9)
            .each(|x| {
                let scale = log_gamma(x[1] + x[2]) - log_gamma(x[1]) - log_gamma(x[2]);
                (x[1] - 1.0) * x[0].ln() + (x[2] - 1.0) * (1.0 - x[0]).ln() + scale
            }),
        Record::new("StudentT", |c| StudentT::new(c.x(1)?, c.x(2)?, c.x(3)?)?.log_prob(c.x(0)?))
            .small("[3,5] [5]@0.5..9 [3,1] []@0.5..2 | [4] [4]@30..60 [] [4]@0.5..2")
            .large("[67,131] [131]@0.5..9 [67,1] []@0.5..2")
            .each(|x| {
                let scale = log_gamma(x[1] / 2.0 + 0.5) - log_gamma(x[1] / 2.0) - 0.5 * (x[1] * PI).ln() - x[3].ln();
                scale - (x[1] + 1.0) / 2.0 * (((x[0] - x[2]) / x[3]).powi(2) / x[1]).ln_1p()
            }),
        Record::new("Poisson", |c| Poisson::new(c.x(1)?)?.log_prob(c.x(0)?))
            .small("i64[3,5]@0..30 [5]")
            .large("i64[67,131]@0..30 [131]")
            .domain(0.5, 20.0)
            .each(|x| x[0] * x[1].ln() - x[1] - log_gamma(x[0] + 1.0)),
        Record::new("Binomial", |c| Binomial::new(c.x(1)?, c.x(2)?)?.log_prob(c.x(0)?))
            .small("i64[3,5]@0..20 i64[5]@20..40 [3,1]")
            .large("i64[67,131]@0..20 i64[131]@20..40 [67,1]")
            .domain(0.1, 0.9)
            .each(|x| {
                let ways = log_gamma(x[1] + 1.0) - log_gamma(x[0] + 1.0) - log_gamma(x[1] - x[0] + 1.0);
                ways + x[0] * x[2].ln() + (x[1] - x[0]) * (1.0 - x[2]).ln()
            }),
        Record::new("Dirichlet", |c| Dirichlet::new(c.x(1)?)?.log_prob(&c.x(0)?.softmax(-1)?))
            .covers(&["softmax"])
            .small("[3,4] [4]")
            .large("[3301,5] [5]")
            .domain(0.5, 3.0)
            .same_as(dirichlet),
        Record::new("MultivariateNormal", |c| MultivariateNormal::from_cholesky(c.x(1)?, c.x(2)?)?.log_prob(c.x(0)?))
            .small("[4,3] [3] [3,3]")
            .large("[3301,5] [5] [5,5]")
            .domain(1.0, 2.0)
            .same_as(multivariate),
    ]
}
