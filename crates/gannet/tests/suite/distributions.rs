//! Samplers against their exact laws, at ordinary and extreme parameters, and their reparameterised gradients.

use gannet::distributions::{Beta, Binomial, Dirichlet, Gamma, MultivariateNormal, Poisson, StudentT};
use gannet::{Dtype, Generator, Result, Tensor, checkpoint, func};
use gannet_kernels::settings::with_threads;

use crate::linear_algebra::assert_near;

const N: usize = 20_000;
const FLOATS: [Dtype; 2] = [Dtype::F32, Dtype::F64];

fn number(value: f64) -> Tensor {
    Tensor::scalar(value).unwrap()
}

fn numbers<const K: usize>(values: [f64; K], dtype: Dtype) -> [Tensor; K] {
    values.map(|value| number(value).cast(dtype).unwrap())
}

/// Kolmogorov's test, which fails by chance once in a million. A draw stands for all that rounds to it, or that lies beyond
/// it if it is the `least` or the `most` that its dtype holds.
#[track_caller]
fn assert_law(name: &str, draws: &Tensor, [least, most]: [f64; 2], cdf: impl Fn(&Tensor) -> Result<Tensor>) {
    let gap = if draws.dtype() == Dtype::F32 { f32::EPSILON.into() } else { f64::EPSILON };
    let distance = || {
        let sorted = draws.cast(Dtype::F64)?.sort(0, false)?.0;
        let margin = sorted.abs()?.mul_scalar(gap / 2.0)?;
        let below = cdf(&sorted.sub(&margin)?)?.mask_fill(&sorted.le_scalar(least)?, 0.0)?;
        let up_to = cdf(&sorted.add(&margin)?)?.mask_fill(&sorted.ge_scalar(most)?, 1.0)?;
        let shares = Tensor::arange(0.5, N as f64, 1.0, Dtype::F64)?.div_scalar(N as f64)?;
        below.sub(&shares)?.maximum(&shares.sub(&up_to)?)?.max_all()?.item::<f64>()
    };
    let statistic = distance().unwrap() * (N as f64).sqrt();
    assert!(statistic < 2.7, "{name} in {}: the statistic is {statistic}", draws.dtype());
}

/// The same for counts, given the probability of at most a count.
#[track_caller]
fn assert_count_law(name: &str, draws: &Tensor, cdf: impl Fn(&Tensor) -> Result<Tensor>) {
    // Spreading each count evenly over its probability makes it uniform.
    let spread = || {
        let counts = draws.cast(Dtype::F64)?;
        let below = cdf(&counts.add_scalar(-1.0)?)?.mask_fill(&counts.eq_scalar(0.0)?, 0.0)?;
        cdf(&counts)?.sub(&below)?.mul(&Generator::new(99).uniform_like(&counts, 0.0, 1.0)?)?.add(&below)
    };
    assert_law(name, &spread().unwrap(), [0.0, 1.0], |x| Ok(x.clone()));
}

fn smallest(dtype: Dtype) -> f64 {
    if dtype == Dtype::F32 { f32::MIN_POSITIVE.into() } else { f64::MIN_POSITIVE }
}

#[test]
fn gamma_draws_follow_their_law() -> Result<()> {
    for (dtype, shape) in FLOATS.into_iter().flat_map(|d| [1e-6, 1e-3, 0.1, 0.999, 1.0, 7.0, 1e4, 1e9].map(|a| (d, a)))
    {
        let [a, rate] = numbers([shape, 4.0], dtype);
        let draws = Gamma::new(&a, &rate)?.sample(&[N], &Generator::new(0))?;
        let cdf = |x: &Tensor| a.cast(Dtype::F64)?.gammainc(&x.mul_scalar(4.0)?);
        assert_law(&format!("Gamma({shape})"), &draws, [smallest(dtype), f64::INFINITY], cdf);
    }
    Ok(())
}

#[test]
fn beta_and_dirichlet_draws_follow_their_law() -> Result<()> {
    let all = [[1e-4, 1e-4], [1e-3, 5.0], [0.5, 0.5], [2.0, 3.0], [1e6, 0.2], [0.3, 1e8], [1e6, 3e6]];
    for (dtype, shapes) in FLOATS.into_iter().flat_map(|dtype| all.map(|shapes| (dtype, shapes))) {
        let ([a, b], generator) = (numbers(shapes, dtype), Generator::new(1));
        let cdf = |x: &Tensor| a.cast(Dtype::F64)?.betainc(&b.cast(Dtype::F64)?, &x.clamp(0.0, 1.0)?);
        let limits = [smallest(dtype), if dtype == Dtype::F32 { 1.0 - 2e-7 } else { 1.0 - 3e-16 }];
        assert_law(&format!("Beta{shapes:?}"), &Beta::new(&a, &b)?.sample(&[N], &generator)?, limits, cdf);

        let half = b.mul_scalar(0.5)?;
        let shares = Dirichlet::new(&Tensor::stack(&[&a, &half, &half], 0)?)?.sample(&[N], &generator)?;
        assert_law(&format!("Dirichlet{shapes:?}"), &shares.select(1, 0)?, limits, cdf);
        assert_near(&shares.sum(Some(&[1]), false)?, &numbers([1.0], dtype)[0], 3e-7);
    }
    Ok(())
}

#[test]
fn student_draws_follow_their_law() -> Result<()> {
    for (dtype, freedom) in FLOATS.into_iter().flat_map(|dtype| [0.05, 1.0, 4.0, 1e7].map(|freedom| (dtype, freedom))) {
        let [nu, location, scale] = numbers([freedom, 0.0, 2.0], dtype);
        let draws = StudentT::new(&nu, &location, &scale)?.sample(&[N], &Generator::new(2))?;
        let cdf = |x: &Tensor| {
            let share = x.mul_scalar(0.5)?.square()?.add_scalar(freedom)?.reciprocal()?.mul_scalar(freedom)?;
            let tail = number(freedom / 2.0).betainc(&number(0.5), &share.clamp(0.0, 1.0)?)?.mul_scalar(0.5)?;
            x.lt_scalar(0.0)?.where_cond(&tail, &(1.0 - &tail)?)
        };
        let finite = draws.clamp(-1e30, 1e30)?;
        assert_law(&format!("StudentT({freedom})"), &finite, [-0.99e30, 0.99e30], cdf);
    }
    Ok(())
}

#[test]
fn counts_follow_their_law() -> Result<()> {
    for dtype in FLOATS {
        // Counts must stay below the size from which the dtype skips whole numbers.
        let huge = if dtype == Dtype::F32 { 1e7 } else { 1e10 };
        for mean in [1e-9, 0.3, 9.99, 10.0, 37.5, 1e4, huge] {
            let [rate] = numbers([mean], dtype);
            let draws = Poisson::new(&rate)?.sample(&[N], &Generator::new(3))?;
            assert_count_law(&format!("Poisson({mean})"), &draws, |k| {
                k.add_scalar(1.0)?.gammaincc(&rate.cast(Dtype::F64)?)
            });
        }
        for [n, p] in [[1.0, 0.5], [19.0, 0.5], [20.0, 0.5], [100.0, 0.999], [1e3, 0.7], [huge, 3e-7], [1e7, 0.4]] {
            let [trials, chance] = numbers([n, p], dtype);
            let draws = Binomial::new(&trials, &chance)?.sample(&[N], &Generator::new(4))?;
            let cdf = |k: &Tensor| {
                let more = k.add_scalar(1.0)?.betainc(&(n - k)?, &chance.cast(Dtype::F64)?)?;
                (1.0 - more)?.mask_fill(&k.ge_scalar(n)?, 1.0)
            };
            assert_count_law(&format!("Binomial({n}, {p})"), &draws, cdf);
        }
    }
    let ends = Binomial::new(&number(5.0), &Tensor::from_vec([2], vec![0.0, 1.0])?)?;
    assert_eq!(ends.sample(&[], &Generator::new(0))?.to_vec_f64()?, [0.0, 5.0]);
    assert_near(&ends.log_prob(&Tensor::from_vec([2], vec![0.0, 5.0])?)?, &number(0.0), 0.0);
    Ok(())
}

#[test]
fn normal_vectors_follow_their_law_in_any_direction() -> Result<()> {
    let covariance = Tensor::from_vec([2, 2], vec![1.0, 1.0 - 1e-10, 1.0 - 1e-10, 1.0])?;
    let mean = Tensor::from_vec([2], vec![3.0, -1.0])?;
    let offsets = MultivariateNormal::new(&mean, &covariance)?.sample(&[N], &Generator::new(5))?.sub(&mean)?;
    for (direction, variance) in [([1.0, 0.0], 1.0), ([1.0, 1.0], 4.0), ([1.0, -1.0], 2e-10f64)] {
        let along = offsets.matmul(&Tensor::from_slice(&[2], &direction)?)?.div_scalar(variance.sqrt())?;
        assert_law("MultivariateNormal", &along, [f64::NEG_INFINITY, f64::INFINITY], Tensor::norm_cdf);
    }
    Ok(())
}

#[test]
fn parameters_outside_their_domain_give_nan() -> Result<()> {
    let (bad, one, generator) =
        (Tensor::from_vec([3], vec![-1.0, f64::NAN, f64::INFINITY])?, number(1.0), Generator::new(0));
    let results = [
        Gamma::new(&bad, &one)?.sample(&[], &generator)?,
        Gamma::new(&one, &bad)?.log_prob(&one)?,
        Beta::new(&one, &bad)?.sample(&[], &generator)?,
        StudentT::new(&bad, &one, &one)?.sample(&[], &generator)?,
        Poisson::new(&bad)?.sample(&[], &generator)?,
        Binomial::new(&one, &bad)?.sample(&[], &generator)?,
    ];
    results.iter().for_each(|result| assert_eq!(result.to_string(), "[nan nan nan]"));
    assert_eq!(Poisson::new(&one)?.log_prob(&Tensor::from_vec([2], vec![-1.0, 0.5])?)?.to_string(), "[-inf -inf]");
    Ok(())
}

#[test]
fn log_densities_keep_their_digits_at_large_parameters() -> Result<()> {
    let [big] = numbers([1e7], Dtype::F32);
    let peak = -0.5 * (std::f64::consts::TAU * 1e7).ln();
    assert_near(&Poisson::new(&big)?.log_prob(&big)?, &numbers([peak], Dtype::F32)[0], 1e-5);
    Ok(())
}

#[test]
fn integer_trials_are_not_rounded_to_a_half_float() -> Result<()> {
    for (dtype, trials) in [(Dtype::BF16, 257i64), (Dtype::F16, 2049)] {
        let (n, [half]) = (Tensor::scalar(trials)?, numbers([0.5], dtype));
        let found = Binomial::new(&n, &half)?.log_prob(&n)?;
        let [expected] = numbers([trials as f64 * 0.5f64.ln()], dtype);
        assert_near(&found, &expected, 0.0);
    }
    Ok(())
}

/// The probability below each draw does not move with the parameter.
fn assert_level(at: f64, level: impl Fn(&Tensor) -> Result<Tensor>) -> Result<()> {
    let slopes = func::grad(|a| level(&a.mul_scalar(at)?)?.sum(None, false), Tensor::ones(&[500], Dtype::F64)?)?;
    assert_near(&slopes, &number(0.0), 1e-9);
    Ok(())
}

#[test]
fn a_draw_moves_with_its_parameters_so_that_its_quantile_stays() -> Result<()> {
    let generator = Generator::new(6);
    for shape in [0.05, 0.9, 3.0, 1e4] {
        assert_level(shape, |a| a.gammainc(&Gamma::new(a, &number(1.0))?.sample(&[], &generator)?))?;
        assert_level(shape, |a| a.betainc(&number(2.5), &Beta::new(a, &number(2.5))?.sample(&[], &generator)?))?;
        assert_level(shape + 0.5, |b| number(0.4).betainc(b, &Beta::new(&number(0.4), b)?.sample(&[], &generator)?))?;
    }
    Ok(())
}

#[test]
fn the_derivatives_of_a_mean_are_those_of_its_formula() -> Result<()> {
    type Moment = fn(&Tensor, &Generator) -> Result<Tensor>;
    // Each with its first and second derivative at 6.
    let moments: [(Moment, [f64; 2]); 4] = [
        (|a, g| Gamma::new(a, &number(1.0))?.sample(&[N], g)?.square(), [13.0, 2.0]),
        (|a, g| Beta::new(a, &number(2.0))?.sample(&[N], g), [2.0 / 64.0, -4.0 / 512.0]),
        (
            |a, g| Dirichlet::new(&Tensor::stack(&[a, &number(2.0)], 0)?)?.sample(&[N], g)?.select(1, 1),
            [-2.0 / 64.0, 4.0 / 512.0],
        ),
        (
            |a, g| StudentT::new(&a.mul_scalar(2.0)?, &number(0.0), &number(1.0))?.sample(&[20 * N], g)?.square(),
            [-0.04, 0.016],
        ),
    ];
    for (moment, expected) in moments {
        let slope = |a| func::grad(|a| moment(&a, &Generator::new(7))?.mean(None, false), a);
        let found = <[Tensor; 2]>::from(gannet::value_and_grad(slope, number(6.0))?);
        found.iter().zip(expected).for_each(|(found, wanted)| assert_near(found, &number(wanted), wanted.abs() * 0.05));
    }
    Ok(())
}

#[test]
fn gradients_stay_finite_at_extreme_parameters() -> Result<()> {
    for dtype in FLOATS {
        let shapes = Tensor::from_vec([6], vec![1e-8, 1e-3, 1.0, 1e3, 1e6, 1e12])?.cast(dtype)?;
        let generator = Generator::new(8);
        let total = |[a, b]: [Tensor; 2]| {
            let gamma = Gamma::new(&a, &b.unsqueeze(1)?)?.sample(&[20], &generator)?;
            let shares = Dirichlet::new(&a)?.sample(&[20, 6], &generator)?.square()?;
            Beta::new(&a, &b.unsqueeze(1)?)?.sample(&[20], &generator)?.add(&gamma)?.add(&shares)?.sum(None, false)
        };
        for slopes in func::grad(total, [&shapes, &shapes])? {
            assert!(slopes.is_finite()?.all(None, false)?.item::<bool>()?, "{dtype}: {slopes}");
        }
    }
    Ok(())
}

#[test]
fn draws_are_the_same_compiled_recomputed_and_on_any_threads() -> Result<()> {
    let shapes = Generator::new(0).uniform(&[30_000], 0.1, 30.0, Dtype::F32)?;
    let draw = |a: &Tensor, generator: &Generator| {
        Gamma::new(a, a)?
            .sample(&[], generator)?
            .add(&Poisson::new(a)?.sample(&[], generator)?)?
            .square()?
            .sum(None, false)
    };
    let step = |a: &Tensor, generator: &Generator| func::grad(|a| draw(&a, generator), a);
    let expected = with_threads(1, || step(&shapes, &Generator::new(9)))?;
    assert_near(&with_threads(5, || step(&shapes, &Generator::new(9)))?, &expected, 0.0);

    let generator = Generator::new(9);
    let compiled = func::compile(|a: Tensor| step(&a, &generator));
    assert_near(&compiled.call(&shapes)?.div(&expected)?, &Tensor::scalar(1f32)?, 1e-2);
    assert!(compiled.call(&shapes)?.ne(&expected)?.any(None, false)?.item::<bool>()?);

    let generator = Generator::new(9);
    let recomputed = |a: Tensor| Ok(checkpoint(move |x| Ok(vec![draw(x[0], &generator)?]), &[&a])?.remove(0));
    assert_near(&func::grad(recomputed, &shapes)?, &expected, 0.0);
    Ok(())
}

#[test]
fn the_examples_of_a_vmap_draw_apart() -> Result<()> {
    let generator = Generator::new(10);
    let draws =
        func::vmap(|a| Gamma::new(&a, &number(1.0))?.sample(&[], &generator), Tensor::full(&[N], 0.7, Dtype::F64)?)?;
    assert_law("Gamma under vmap", &draws, [0.0, f64::INFINITY], |x| number(0.7).gammainc(x));
    Ok(())
}
