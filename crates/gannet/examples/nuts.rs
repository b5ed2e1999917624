//! The No-U-Turn Sampler (Hoffman and Gelman, 2014), compiled whole: all draws of all chains are one call of one plan.
//!
//! A trajectory doubles until it turns back on itself. Loops take the place of the usual recursion, and the next draw is
//! chosen from the whole trajectory by weight (Betancourt, 2017).

use gannet::distributions::{Gamma, MultivariateNormal};
use gannet::func::{compile, grad, scan, vmap, while_loop};
use gannet::{Dtype, Generator, Result, Tensor};

const CHAINS: usize = 4;
const DRAWS: usize = 2000;
const WARM_UP: usize = 100;
const STEP: f64 = 0.25;
const MOST_DOUBLINGS: usize = 8;
/// A step that loses this much log probability has diverged.
const DIVERGED: f64 = -1000.0;

/// The target is two correlated normal variables, and the logarithm of a gamma one with this shape and rate.
const MEAN: [f64; 2] = [1.0, -2.0];
const FACTOR: [f64; 4] = [2.0, 0.0, 0.8, 0.6];
const GAMMA: [f64; 2] = [3.0, 2.0];

/// A position and a momentum, which at the end of a trajectory points away from it.
type Point = [Tensor; 2];
/// A position, and the log of the weight of all that it was chosen from.
type Choice = [Tensor; 2];

fn log_density(position: Tensor) -> Result<Tensor> {
    let normal =
        MultivariateNormal::from_cholesky(&Tensor::from_slice(&[2], &MEAN)?, &Tensor::from_slice(&[2, 2], &FACTOR)?)?;
    let (gamma, log) = (Gamma::new(&Tensor::scalar(GAMMA[0])?, &Tensor::scalar(GAMMA[1])?)?, position.select(0, 2)?);
    normal.log_prob(&position.narrow(0, 0, 2)?)?.add(&gamma.log_prob(&log.exp()?)?)?.add(&log)
}

fn dot(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    a.mul(b)?.sum(Some(&[-1]), false)
}

fn log_weight([position, momentum]: &Point) -> Result<Tensor> {
    log_density(position.clone())? - dot(momentum, momentum)?.mul_scalar(0.5)?
}

fn leapfrog([position, momentum]: Point) -> Result<Point> {
    let halfway = (position + momentum.mul_scalar(STEP / 2.0)?)?;
    let momentum = (momentum + grad(log_density, &halfway)?.mul_scalar(STEP)?)?;
    Ok([(halfway + momentum.mul_scalar(STEP / 2.0)?)?, momentum])
}

/// Whether either end of a stretch of trajectory moves towards the other.
fn has_turned(back: &Point, front: &Point) -> Result<Tensor> {
    let span = front[0].sub(&back[0])?;
    dot(&span, &front[1])?.lt_scalar(0.0)?.or(&dot(&span, &back[1])?.gt_scalar(0.0)?)
}

fn either(test: &Tensor, yes: &Point, no: &Point) -> Result<Point> {
    Ok([test.where_cond(&yes[0], &no[0])?, test.where_cond(&yes[1], &no[1])?])
}

struct Sampler {
    generator: Generator,
}

impl Sampler {
    /// True with the probability whose log is given.
    fn happens(&self, log_chance: &Tensor) -> Result<Tensor> {
        self.generator.uniform(&[], 0.0, 1.0, Dtype::F64)?.log()?.lt(log_chance)
    }

    /// Takes `len` steps on from `front`. Gives the new front, a choice among the steps, and whether they may be used.
    fn extend(&self, front: &Point, len: &Tensor, start_weight: &Tensor) -> Result<(Point, Choice, Tensor)> {
        // For each size of subtree, `backs` holds where the present one began.
        let sizes = Tensor::arange(1.0, MOST_DOUBLINGS as f64, 1.0, Dtype::F64)?.exp2()?;
        let blank = Tensor::zeros(&[MOST_DOUBLINGS - 1, 3], Dtype::F64)?;
        let nothing = [front[0].clone(), Tensor::scalar(f64::NEG_INFINITY)?];
        let start = (front, [&blank, &blank], nothing, Tensor::scalar(0.0)?, Tensor::scalar(true)?);
        let (front, _, choice, _, is_sound) = while_loop(
            |(.., taken, is_sound)| taken.lt(len)?.and(is_sound),
            |(front, backs, [chosen, total], taken, _)| {
                let front = leapfrog(front)?;
                let weight = log_weight(&front)?.sub(start_weight)?;
                let total = total.logaddexp(&weight)?;
                let chosen = self.happens(&weight.sub(&total)?)?.where_cond(&front[0], &chosen)?;

                let begins = taken.rem(&sizes)?.eq_scalar(0.0)?.unsqueeze(1)?;
                let backs = either(&begins, &[front[0].clone(), front[1].neg()?], &backs)?;
                let taken = taken.add_scalar(1.0)?;
                let turned = taken.rem(&sizes)?.eq_scalar(0.0)?.and(&has_turned(&backs, &front)?)?.any(None, false)?;
                Ok((front, backs, [chosen, total], taken, turned.not()?.and(&weight.gt_scalar(DIVERGED)?)?))
            },
            start,
        )?;
        Ok((front, choice, is_sound))
    }

    fn next(&self, position: Tensor) -> Result<Tensor> {
        let momentum = self.generator.normal_like(&position, 0.0, 1.0)?;
        let (back, front) = ([position.clone(), momentum.neg()?], [position.clone(), momentum]);
        let start_weight = log_weight(&front)?;
        let start = (back, front, [position, Tensor::scalar(0.0)?], Tensor::scalar(1.0)?, Tensor::scalar(true)?);
        let (_, _, [chosen, _], ..) = while_loop(
            |(.., len, goes_on)| len.lt_scalar(f64::from(1 << MOST_DOUBLINGS))?.and(goes_on),
            |(back, front, [chosen, total], len, _)| {
                let reverses = self.happens(&Tensor::scalar(0.5f64.ln())?)?;
                let (back, front) = (either(&reverses, &front, &back)?, either(&reverses, &back, &front)?);
                let (front, [candidate, weight], is_sound) = self.extend(&front, &len, &start_weight)?;
                // Favouring the new half moves the chain further.
                let moves = is_sound.and(&self.happens(&weight.sub(&total)?)?)?;
                let choice = [moves.where_cond(&candidate, &chosen)?, total.logaddexp(&weight)?];
                let goes_on = is_sound.and(&has_turned(&back, &front)?.not()?)?;
                Ok((back, front, choice, len.mul_scalar(2.0)?, goes_on))
            },
            start,
        )?;
        Ok(chosen)
    }
}

fn main() -> Result<()> {
    let sampler = Sampler { generator: Generator::new(0) };
    let chain = |start: Tensor| {
        let draw = |position, ()| sampler.next(position).map(|next| (next.clone(), next));
        scan(draw, start, (), WARM_UP + DRAWS)?.1.narrow(0, WARM_UP, DRAWS)
    };
    let chains = compile(|starts: Tensor| vmap(chain, starts));
    let draws = chains.call(sampler.generator.normal(&[CHAINS, 3], 0.0, 1.0, Dtype::F64)?)?.reshape(&[-1, 3])?;

    let (a, b, gamma) = (draws.select(1, 0)?, draws.select(1, 1)?, draws.select(1, 2)?.exp()?);
    let product = a.add_scalar(-MEAN[0])?.mul(&b.add_scalar(-MEAN[1])?)?;
    let moments = [
        ("mean of the first", a.mean(None, false)?, MEAN[0]),
        ("mean of the second", b.mean(None, false)?, MEAN[1]),
        ("deviation of the first", a.stddev(None, false)?, FACTOR[0]),
        ("covariance", product.mean(None, false)?, FACTOR[0] * FACTOR[2]),
        ("mean of the gamma", gamma.mean(None, false)?, GAMMA[0] / GAMMA[1]),
        ("deviation of the gamma", gamma.stddev(None, false)?, GAMMA[0].sqrt() / GAMMA[1]),
    ];
    for (name, found, truth) in moments {
        let found = found.item::<f64>()?;
        println!("{name}: {found:.3} (true: {truth:.3})");
        assert!((found / truth - 1.0).abs() < 0.1, "the {name} is wrong");
    }
    Ok(())
}

#[test]
fn the_draws_have_the_targets_moments() -> Result<()> {
    main()
}
