//! Powers, roots, remainders and the parts of a float.

use super::Real;
use super::exponential::exp_parts;
use super::fitted::RCBRT;
use super::lanes::Lanes;
use super::logarithm::{log_fine, with_log_limits};
use super::pair::{Pair, residual};
use super::table::pick;

#[inline(always)]
pub fn pow<R: Real>(x: R, y: R) -> R {
    let size = x.abs();
    let log = log_fine(x.abs());
    let (factor, n) = exp_parts(Pair { hi: with_log_limits(size, log.hi), lo: log.lo } * y);
    let value = factor.hi.scale_down(n).except(size.is(1.0), 1.0);
    let no_real_root = x.below(0.0) & x.above(f64::NEG_INFINITY) & !y.round().eq(y);
    value.negated_if(x.has_minus() & y.is_odd()).except(no_real_root, f64::NAN).except(y.is(0.0), 1.0)
}

#[inline(always)]
pub fn hypot<R: Real>(x: R, y: R) -> R {
    let (x, y) = (x.abs(), y.abs());
    let (shrink, grow) = if R::DOUBLE { (2f64.powi(-600), 2f64.powi(600)) } else { (2f64.powi(-90), 2f64.powi(90)) };
    let huge = x.max(y).gt(pick(1e15, 1e140));
    let tiny = x.max(y).lt(pick(1e-14, 1e-140));
    let into = R::constant(1.0).except(huge, shrink).except(tiny, grow);
    let back = R::constant(1.0).except(huge, grow).except(tiny, shrink);
    let (a, b) = (x * into, y * into);
    (a.mul_add(a, b * b).sqrt() * back).except(x.is(f64::INFINITY) | y.is(f64::INFINITY), f64::INFINITY)
}

/// Long division of the significands, in digits so short that every step is exact.
#[inline(always)]
pub fn fmod<R: Real>(x: R, y: R) -> R {
    let digit_bits = if R::DOUBLE { 24 } else { 20 };
    let defined = x.abs().below(f64::INFINITY) & y.abs().above(0.0);
    let divides = defined & x.abs().ge(y.abs());
    let (rest, high) = x.abs().split();
    let (divisor, low) = y.abs().split();
    let [rest, _] = R::repeat(
        (2 * R::BIAS as u32 + R::FRACTION_BITS) / digit_bits + 1,
        divides,
        [rest, (high - low).except(!divides, 0.0)],
        #[inline(always)]
        |_, [rest, gap]| {
            let step = gap.at_most(f64::from(digit_bits));
            let shifted = rest * step.power_of_two();
            let rest = residual(-(shifted / divisor).floor(), divisor, shifted);
            (gap.gt(step), [R::select(rest.below(0.0), rest + divisor, rest), gap - step])
        },
    );
    R::select(divides, rest.scale(low).copysign(x), x).except(!defined, f64::NAN)
}

#[inline(always)]
pub fn rcbrt<R: Real>(x: R) -> R {
    let (significand, exponent) = x.abs().split();
    let third = (exponent - 1.0).rounded_product(1.0 / 3.0);
    let left = third.mul_add(R::constant(-3.0), exponent);
    let guess = RCBRT.at(significand - 1.0)
        * R::constant(1.0).except(left.is(1.0), 0.793_700_526).except(left.is(2.0), 0.629_960_525);
    let cube = Pair::product(guess, guess) * Pair::product(guess, significand * left.power_of_two());
    let miss = cube.hi.taken_from(1.0) - cube.lo;
    let value = (guess * miss).mul_add(miss.affine(2.0 / 9.0, 1.0 / 3.0), guess).scale_normal(-third);
    R::select(x.abs().is_positive_finite(), value.or(x.sign_bit()), x.recip())
}

#[inline(always)]
pub fn saturate<R: Real>(x: R) -> R {
    x.max(R::constant(0.0)).min(R::constant(1.0))
}

#[inline(always)]
pub fn significand<R: Real>(x: R) -> R {
    R::select(x.abs().is_positive_finite(), (x.abs().split().0 * 0.5).or(x.sign_bit()), x)
}

#[inline(always)]
pub fn exponent<R: Real>(x: R) -> R {
    with_log_limits(x.abs(), x.abs().split().1)
}

#[inline(always)]
pub fn ldexp<R: Real>(x: R, exponent: R) -> R {
    outlined!({
        let (significand, own) = x.abs().split();
        let total = (own + exponent).at_most(R::BIAS + 2.0).at_least(-R::BIAS - 60.0);
        R::select(x.abs().is_positive_finite(), significand.scale(total).or(x.sign_bit()), x)
    })
}
