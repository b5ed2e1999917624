//! The eigenvalues and eigenvectors of a diagonal matrix plus `z zᵀ`: the roots of `1 + Σ zᵢ² / (poleᵢ - λ)`.
//!
//! A root is found as its distance from the nearer pole, so all its distances from poles keep their digits. The vectors
//! are then those of the `z` for which the roots are exact, which makes them orthogonal (Gu and Eisenstat, 1994).

use gannet_kernels::Result;

use crate::batch::for_parts;
use crate::matrix::{MatBuf, MatMut};
use crate::scalar::{Scalar, dot};

/// The roots that one task finds.
const ROOTS_PER_TASK: usize = 32;
/// Bisection alone would be done by then.
const MOST_STEPS: usize = 300;

/// The diagonal, which rises strictly.
#[derive(Clone, Copy)]
pub(super) struct Poles<'a> {
    pub values: &'a [f64],
    /// Whether the poles and roots are the squares of the values.
    pub squared: bool,
}

impl Poles<'_> {
    /// Writes how far each pole lies above that at `origin`.
    fn measure_from(self, origin: usize, gaps: &mut [f64]) {
        let base = self.values[origin];
        for (gap, &value) in gaps.iter_mut().zip(self.values) {
            *gap = if self.squared { (value - base) * (value + base) } else { value - base };
        }
    }
}

/// The roots in ascending order, and for each the eigenvector at some length. No element of `z` is negligible.
pub(super) fn solve(poles: Poles, z: &[f64]) -> Result<(Vec<f64>, MatBuf<f64>)> {
    let n = z.len();
    let weights = &z.iter().map(|z| z * z).collect::<Vec<_>>();
    let mut roots = vec![0.0; n];
    let mut vectors = MatBuf::zeroed([n, n])?;
    let (mut rest, mut tasks) = (vectors.view_mut(), Vec::new());
    for (task, roots) in roots.chunks_mut(ROOTS_PER_TASK).enumerate() {
        let (own, later) = rest.split_rows(roots.len());
        tasks.push((task * ROOTS_PER_TASK, roots, own));
        rest = later;
    }
    for_parts(tasks, |(first, roots, mut gaps): (usize, &mut [f64], MatMut<f64>)| {
        roots.iter_mut().enumerate().for_each(|(at, root)| *root = find(first + at, poles, weights, gaps.row(at)));
        Ok(())
    })?;

    let (mut exact, mut between) = (vec![1.0; n], vec![0.0; n]);
    for root in 0..n {
        poles.measure_from(root, &mut between);
        between[root] = -1.0;
        multiply_by_ratios(&mut exact, vectors.row(root), &between);
    }
    exact.iter_mut().zip(z).for_each(|(exact, &z)| *exact = exact.sqrt().copysign(z));
    for root in 0..n {
        divide_into(&exact, vectors.row(root));
    }
    Ok((roots, vectors))
}

/// Scales each row to length 1. The padding is zeros.
pub(super) fn normalise(vectors: &mut MatBuf<f64>) {
    for row in 0..vectors.view().rows() {
        let scale = 1.0 / dot(vectors.chunks(row), vectors.chunks(row)).sqrt();
        vectors.row(row).iter_mut().for_each(|value| *value *= scale);
    }
}

/// The root above pole `index`. It leaves in `gaps` how far each pole lies above that root.
fn find(index: usize, poles: Poles, weights: &[f64], gaps: &mut [f64]) -> f64 {
    let is_last = index + 1 == weights.len();
    // The function is modelled by two poles: the last before this place, and the first after it.
    let split = (index + 1).min(weights.len() - 1);
    let evaluate = |gaps: &[f64], at: f64| {
        [0..split, split..gaps.len()].map(|side| terms(&weights[side.clone()], &gaps[side], at))
    };

    poles.measure_from(index, gaps);
    let mut at = if is_last { weights.iter().sum() } else { gaps[index + 1] / 2.0 };
    let mut origin = index;
    let mut bracket = [0.0, at];
    let mut sums = evaluate(gaps, at);
    if !is_last && 1.0 + sums[0][0] + sums[1][0] < 0.0 {
        (origin, bracket, at) = (index + 1, [-at, 0.0], -at);
        poles.measure_from(origin, gaps);
    }
    // With a single pole, the start is the root.
    let steps = if split > 0 { MOST_STEPS } else { 0 };
    for _ in 0..steps {
        let [[below, slope_below], [above, slope_above]] = sums;
        let value = 1.0 + below + above;
        if value.abs() <= f64::EPSILON * (1.0 + below.abs() + above.abs() + at.abs() * (slope_below + slope_above)) {
            break;
        }
        bracket[usize::from(value > 0.0)] = at;
        let guess = model_root([gaps[split - 1], gaps[split]], [slope_below, slope_above], at, value, is_last);
        let next = if bracket[0] < guess && guess < bracket[1] { guess } else { bracket[0].midpoint(bracket[1]) };
        if (guess - at).abs() <= f64::EPSILON * at.abs() || bracket.contains(&next) {
            break;
        }
        at = next;
        sums = evaluate(gaps, at);
    }
    gaps.iter_mut().for_each(|gap| *gap -= at);
    let base = poles.values[origin];
    if poles.squared { (base * base + at).sqrt() } else { base + at }
}

/// The root of `c + s / (low - x) + t / (high - x)`, which has this `value` and these two `slopes` where `x` is `at`. One
/// of the two poles is 0. The root lies between them, or after both if it `is_last`.
fn model_root([low, high]: [f64; 2], slopes: [f64; 2], at: f64, value: f64, is_last: bool) -> f64 {
    let (to_low, to_high) = (low - at, high - at);
    let (s, t) = (slopes[0] * to_low * to_low, slopes[1] * to_high * to_high);
    let c = value - slopes[0] * to_low - slopes[1] * to_high;
    // It solves `c x² - a x + b = 0`, in whichever form does not cancel.
    let (a, b) = (c * (low + high) + s + t, s * high + t * low);
    let root = (a * a - 4.0 * b * c).abs().sqrt() * if is_last { 1.0 } else { -1.0 };
    if a * root >= 0.0 { (a + root) / (2.0 * c) } else { 2.0 * b / (a - root) }
}

vectorised! {
    /// `Σ weight / (gap - at)`, and its slope.
    fn terms<T: Scalar>(weights: &[T], gaps: &[T], at: T) -> [T; 2] {
        const LANES: usize = 8;
        let (mut values, mut slopes) = ([T::ZERO; LANES], [T::ZERO; LANES]);
        let (weights, last_weights) = weights.as_chunks::<LANES>();
        let (gaps, last_gaps) = gaps.as_chunks::<LANES>();
        for (weights, gaps) in weights.iter().zip(gaps) {
            for lane in 0..LANES {
                let inverse = T::ONE.over(gaps[lane] - at);
                values[lane] += weights[lane] * inverse;
                slopes[lane] += weights[lane] * inverse * inverse;
            }
        }
        let mut sums = [T::ZERO; 2];
        for (&weight, &gap) in last_weights.iter().zip(last_gaps) {
            let inverse = T::ONE.over(gap - at);
            sums = [sums[0] + weight * inverse, sums[1] + weight * inverse * inverse];
        }
        for lane in 0..LANES {
            sums = [sums[0] + values[lane], sums[1] + slopes[lane]];
        }
        sums
    }
}

vectorised! {
    fn multiply_by_ratios<T: Scalar>(products: &mut [T], above: &[T], below: &[T]) {
        for ((product, &above), &below) in products.iter_mut().zip(above).zip(below) {
            *product = *product * above.over(below);
        }
    }
}

vectorised! {
    /// `divisors = above / divisors`.
    fn divide_into<T: Scalar>(above: &[T], divisors: &mut [T]) {
        for (divisor, above) in divisors.iter_mut().zip(above) {
            *divisor = above.over(*divisor);
        }
    }
}
