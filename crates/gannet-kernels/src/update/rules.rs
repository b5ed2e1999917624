//! The arithmetic of each rule.
//!
//! The moments of a parameter whose gradient is zero decay into the subnormal range, where processors are up to a
//! hundred times slower. So gradients and first moments below a threshold count as zero, and a gradient's square has
//! a floor. In `f32` those are 1e-25 and (1e-16)², far below any epsilon.

use super::{Rule, Step};
use crate::pool::Shared;
use crate::simd::{Real, Vector};

/// Where a parameter's gradient is, and its values and moments before and after. Unused moments point anywhere.
pub(super) struct Streams<T> {
    pub gradient: Shared<T>,
    pub old: [Shared<T>; 3],
    pub new: [Shared<T>; 3],
}

impl Streams<u8> {
    pub fn all_at(gradient: Shared<u8>) -> Self {
        Self { gradient, old: [gradient; 3], new: [gradient; 3] }
    }

    /// The same streams as elements of `T`, from the one numbered `start` on.
    pub fn skip<T>(&self, start: usize) -> Streams<T> {
        let skip = |stream: Shared<u8>| Shared::new(stream.get().cast::<T>().wrapping_add(start));
        Streams { gradient: skip(self.gradient), old: self.old.map(skip), new: self.new.map(skip) }
    }
}

/// A step's settings with clipping and bias corrections folded in.
#[derive(Clone, Copy)]
pub(super) struct Factors {
    /// Of the gradient.
    scale: f64,
    /// Of the parameter, where it is added to the gradient.
    coupled_decay: f64,
    /// Of the parameter, where it is added to the parameter.
    shrink: f64,
    /// Of the direction, where it is added to the parameter.
    stride: f64,
    epsilon: f64,
}

impl Factors {
    pub fn new(rule: &Rule, scale: f64, Step { rate, decay, count }: Step) -> Self {
        let plain = Self { scale, coupled_decay: decay, shrink: 0.0, stride: -rate, epsilon: 0.0 };
        let Rule::Adam { betas, epsilon, decoupled } = *rule else { return plain };
        let [first, second] = betas.map(|beta| 1.0 - power(beta, count.max(1) as u64));
        let corrected = Self { stride: -rate * second.sqrt() / first, epsilon: epsilon * second.sqrt(), ..plain };
        if decoupled { Self { coupled_decay: 0.0, shrink: -rate * decay, ..corrected } } else { corrected }
    }
}

/// By squaring, since the last bits of `powf` differ between systems.
fn power(mut base: f64, mut exponent: u64) -> f64 {
    let mut result = 1.0;
    while exponent > 0 {
        result *= if exponent & 1 == 1 { base } else { 1.0 };
        (base, exponent) = (if base < 1e-40 { 0.0 } else { base * base }, exponent >> 1);
    }
    result
}

#[inline(always)]
fn flush<V: Real>(x: V) -> V {
    V::select(x.abs().lt(V::constant(if V::DOUBLE { 1e-280 } else { 1e-25 })), V::constant(0.0), x)
}

/// Adam's next second moment and its root, given the shares of the `old` one and of the gradient's square.
///
/// A moment that could overflow is stored negated, in units of 2¹³² for `f32` and of 2¹⁰²⁸ for `f64`. So the formula
/// holds for every finite gradient.
#[inline(always)]
pub fn second_moment<V: Real>(old: V, gradient: V, [keep, share]: [V; 2]) -> [V; 2] {
    let (floor, limit, root_unit) =
        if V::DOUBLE { (1e-140, 1e300, 2f64.powi(514)) } else { (1e-16, 1e36, 2f64.powi(66)) };
    let limit = V::constant(limit);
    let is_scaled = old.lt(V::constant(0.0));
    let size = V::constant(floor).max(gradient.abs());
    let fresh = size * share * size;
    let plain = old.mul_add(keep, fresh);
    V::where_set(
        plain.gt(limit) | is_scaled,
        #[inline(always)]
        || {
            let shrink = 1.0 / root_unit;
            let kept = V::select(is_scaled, -old, old * shrink * shrink) * keep;
            let scaled = kept + size * shrink * share * (size * shrink);
            let plain = kept * root_unit * root_unit + fresh;
            let is_huge = plain.gt(limit);
            [V::select(is_huge, -scaled, plain), V::select(is_huge, scaled.sqrt() * root_unit, plain.sqrt())]
        },
        [plain, plain.quick_sqrt()],
    )
}

/// Maps the gradient and the first `N` old streams to the new ones.
///
/// # Safety
/// Those streams hold `len` elements, and each new one is its old one or overlaps nothing.
#[inline(always)]
unsafe fn sweep<V: Vector, const N: usize>(
    factors: &Factors,
    streams: Streams<V::Elem>,
    len: usize,
    rule: impl Fn(V, [V; N]) -> [V; N],
) {
    let (scale, decay) = (V::constant(factors.scale), V::constant(factors.coupled_decay));
    let (whole, decays) = (len - len % V::LANES, factors.coupled_decay != 0.0);
    macro_rules! piece {
        ($at:expr, $load:ident, $store:ident $(, $lanes:expr)?) => {
            // SAFETY: the lanes lie inside the streams, and all are read before any is written.
            unsafe {
                let gradient = flush(V::$load(streams.gradient.get().add($at) $(, $lanes)?)) * scale;
                let mut state = [gradient; N];
                for role in 0..N {
                    state[role] = V::$load(streams.old[role].get().add($at) $(, $lanes)?);
                }
                state = rule(if decays { flush(state[0]).mul_add(decay, gradient) } else { gradient }, state);
                for role in 0..N {
                    state[role].$store(streams.new[role].get().add($at) $(, $lanes)?);
                }
            }
        };
    }
    for at in (0..whole).step_by(V::LANES) {
        piece!(at, load, store);
    }
    if whole < len {
        piece!(whole, load_partial, store_partial, len - whole);
    }
}

simd! {
    /// # Safety
    /// As for [`sweep`], with the streams that `rule` uses.
    pub(super) unsafe fn run<T, V>(rule: &Rule, factors: &Factors, streams: Streams<T>, len: usize) {
        let stride = V::constant(factors.stride);
        // SAFETY: the caller's promise.
        unsafe {
            match *rule {
                Rule::Sgd { momentum: 0.0, .. } => {
                    sweep::<V, 1>(factors, streams, len, #[inline(always)] |gradient, [value]| {
                        [gradient.mul_add(stride, value)]
                    })
                }
                Rule::Sgd { momentum, nesterov } => {
                    let momentum = V::constant(momentum);
                    sweep::<V, 2>(factors, streams, len, #[inline(always)] |gradient, [value, velocity]| {
                        let velocity = flush(velocity.mul_add(momentum, gradient));
                        let direction = if nesterov { velocity.mul_add(momentum, gradient) } else { velocity };
                        [direction.mul_add(stride, value), velocity]
                    })
                }
                Rule::Adam { betas: [beta1, beta2], .. } => {
                    let (keep_first, keep_second) = (V::constant(beta1), V::constant(beta2));
                    let (shrink, epsilon) = (V::constant(factors.shrink), V::constant(factors.epsilon));
                    let shares = [keep_second, V::constant(1.0 - beta2)];
                    sweep::<V, 3>(factors, streams, len, #[inline(always)] |gradient, [value, first, second]| {
                        let first = flush(first.mul_add(keep_first, gradient * (1.0 - beta1)));
                        let [second, root] = second_moment(second, gradient, shares);
                        let direction = first / (root + epsilon);
                        [direction.mul_add(stride, value.mul_add(shrink, value)), first, second]
                    })
                }
            }
        }
    }
}
