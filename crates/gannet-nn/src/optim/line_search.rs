//! A line search for the strong Wolfe conditions: bracketing, then zooming by cubic interpolation (Nocedal and Wright,
//! Numerical Optimization, section 3.5).

use gannet_core::{Result, Tensor};

const SUFFICIENT_DECREASE: f64 = 1e-4;
const CURVATURE: f64 = 0.9;
const MOST_TRIALS: usize = 25;
/// A bracket that moves no parameter further than this is not narrowed.
const RESOLUTION: f64 = 1e-9;

/// What was found at a distance along the line.
#[derive(Clone)]
pub(super) struct Trial {
    pub at: f64,
    pub loss: f64,
    pub slope: f64,
    pub gradient: Tensor,
}

/// The minimum within `low..=high` of the cubic through two trials, or the middle if it has none.
fn interpolate(a: &Trial, b: &Trial, low: f64, high: f64) -> f64 {
    let (a, b) = if a.at <= b.at { (a, b) } else { (b, a) };
    let bend = a.slope + b.slope - 3.0 * (a.loss - b.loss) / (a.at - b.at);
    let root = (bend * bend - a.slope * b.slope).sqrt();
    let minimum = b.at - (b.at - a.at) * (b.slope + root - bend) / (b.slope - a.slope + 2.0 * root);
    if minimum.is_nan() { (low + high) / 2.0 } else { minimum.max(low).min(high) }
}

/// Searches from `start` along a direction whose largest element is `reach`, beginning at the distance `first`.
pub(super) fn search(
    start: Trial,
    first: f64,
    reach: f64,
    mut trial: impl FnMut(f64) -> Result<Trial>,
) -> Result<Trial> {
    // A NaN loss fails this, so the search backs away from it.
    let decreases = |new: &Trial| new.loss <= start.loss + SUFFICIENT_DECREASE * new.at * start.slope;
    let is_flat = |new: &Trial| new.slope.abs() <= -CURVATURE * start.slope;
    let mut previous = start.clone();
    let mut new = trial(first)?;
    let mut trials = 0;
    let (mut best, mut other) = loop {
        if trials == MOST_TRIALS {
            return Ok(if new.loss < start.loss { new } else { start });
        }
        let overshot = !decreases(&new) || (trials > 1 && new.loss >= previous.loss);
        if !overshot && is_flat(&new) {
            return Ok(new);
        }
        if overshot || new.slope >= 0.0 {
            break if new.loss < previous.loss { (new, previous) } else { (previous, new) };
        }
        let further = interpolate(&previous, &new, new.at + 0.01 * (new.at - previous.at), 10.0 * new.at);
        (previous, new, trials) = (new, trial(further)?, trials + 1);
    };
    let mut was_near_an_end = false;
    for _ in trials..MOST_TRIALS {
        let (low, high) = (best.at.min(other.at), best.at.max(other.at));
        if (high - low) * reach < RESOLUTION {
            break;
        }
        // Two trials in a row close to an end would shrink the bracket too slowly.
        let mut at = interpolate(&best, &other, low, high);
        let margin = 0.1 * (high - low);
        let near_an_end = (high - at).min(at - low) < margin;
        let moved = near_an_end && (was_near_an_end || at >= high || at <= low);
        if moved {
            at = if high - at < at - low { high - margin } else { low + margin };
        }
        was_near_an_end = near_an_end && !moved;
        let new = trial(at)?;
        if !decreases(&new) || new.loss >= best.loss {
            other = if new.loss < best.loss { std::mem::replace(&mut best, new) } else { new };
        } else if is_flat(&new) {
            return Ok(new);
        } else if new.slope * (other.at - best.at) >= 0.0 {
            other = std::mem::replace(&mut best, new);
        } else {
            best = new;
        }
    }
    Ok(best)
}
