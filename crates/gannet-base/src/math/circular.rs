//! The trigonometric functions and their inverses.

use std::f64::consts::{FRAC_2_PI, PI};

use super::fitted::{ASIN, ATAN, COS, HALF_PI, SIN, TWO_OVER_PI};
use super::lanes::Lanes;
use super::pair::{Pair, residual};
use super::table::pick;
use super::{Mask, Real};

/// A whole number of quarter turns and at most about an eighth of a turn more, in radians.
#[derive(Clone, Copy)]
pub(super) struct Angle<R> {
    pub quarters: R,
    pub rest: Pair<R>,
}

impl<R: Real> Angle<R> {
    /// For `x >= 0`.
    #[inline(always)]
    pub fn from_radians(x: R) -> Self {
        let quarters = x.rounded_product(FRAC_2_PI);
        let second = Pair::product(quarters, -HALF_PI.get::<R>(1));
        let rest = (second + residual(quarters, -HALF_PI.get::<R>(0), x)).nudged(quarters * -HALF_PI.get::<R>(2));
        let huge = x.gt(pick(1e5, 1e13));
        let [quarters, hi, lo] = R::where_set(
            huge,
            #[inline(always)]
            || {
                let far = outlined!(Self::from_huge(x));
                [far.quarters, far.rest.hi, far.rest.lo]
            },
            [quarters, rest.hi, rest.lo],
        );
        Self { quarters, rest: Pair { hi, lo } }
    }

    #[inline(always)]
    pub fn from_half_turns(x: R) -> Self {
        let x = x.wrapped(2.0);
        let quarters = x.rounded_product(2.0);
        Self { quarters, rest: pi() * quarters.mul_add(R::constant(-0.5), x) }
    }

    /// Less an eighth of a turn and `quarters` quarters, plus `extra` radians, at most an eighth of a turn.
    #[inline(always)]
    pub fn less_an_eighth(self, quarters: f64, extra: R) -> Self {
        let ahead = (self.rest.hi + extra).above(0.0);
        let eighth = HALF_PI.pair(0).scaled(R::constant(0.5).except(ahead, -0.5));
        let rest = self.rest + Pair::ordered_sum(eighth.hi, extra).nudged(eighth.lo);
        Self { quarters: self.quarters - R::constant(quarters + 1.0).except(ahead, quarters), rest }
    }

    /// Multiplies by every digit of `2 / pi` exactly, drops whole turns, and sums the rest in three fixed-point bins.
    #[inline(always)]
    fn from_huge(mut x: R) -> Self {
        let (coarse, fine) = (pick::<R>(1.5 * 64.0, 1.5 * 128.0), pick::<R>(1.5 / 8192.0, 1.5 / (1u64 << 40) as f64));
        let mut bins = [R::constant(0.0); 3];
        for &digit in TWO_OVER_PI.of::<R>() {
            let product = Pair::product(x, R::constant(digit));
            for term in [product.hi, product.lo] {
                let term = term.wrapped(4.0);
                let top = term + coarse - coarse;
                let middle = (term - top) + fine - fine;
                bins = [bins[0] + top, bins[1] + middle, bins[2] + (term - top - middle)];
            }
            x = x.except(x.abs().lt(pick(1e-12, 1e-24)), 0.0) * (1.0 / R::WHOLE);
            if !x.is_positive_finite().any() {
                break;
            }
        }
        let quarters = bins[0].round();
        Self { quarters, rest: (Pair::sum(bins[0] - quarters, bins[1]) + bins[2]) * HALF_PI.pair(0) }
    }

    /// The sine and the cosine of the rest alone.
    #[inline(always)]
    fn sin_cos_of_rest(self) -> (Pair<R>, Pair<R>) {
        let Pair { hi, lo } = self.rest;
        let square = Pair::product(hi, hi);
        let z = square.hi;
        let cos = Pair::ordered_sum(R::constant(1.0), square.hi * -0.5);
        let cos_rest = (z * z).mul_add(COS.at(z), (-hi).mul_add(lo, square.lo * -0.5));
        (Pair { hi, lo: (z * hi).mul_add(SIN.at(z), lo * cos.hi) }, cos.nudged(cos_rest))
    }

    /// The sine and the cosine, in which `lo` may reach a tenth of `hi`.
    #[inline(always)]
    pub fn sin_cos(self) -> (Pair<R>, Pair<R>) {
        let (sin, cos) = self.sin_cos_of_rest();
        let quadrant = self.quarters.wrapped(4.0);
        let (odd, opposite) = (quadrant.abs().is(1.0), quadrant.abs().is(2.0));
        let sign = R::constant(0.0).except(opposite | quadrant.is(-1.0), -0.0);
        (Pair::select(odd, cos, sin).flipped(sign), Pair::select(odd, -sin, cos).flipped(sign))
    }
}

#[inline(always)]
pub(super) fn pi<R: Real>() -> Pair<R> {
    Pair::constant(PI, 1.224_646_799_147_353_2e-16)
}

#[inline(always)]
pub fn sinpi<R: Real>(x: R) -> R {
    // Adding zero makes an exact zero positive, so that it takes the sign of `x` alone.
    let value = (Angle::from_half_turns(x.abs()).sin_cos().0.value() + 0.0).xor(x.sign_bit());
    // The low half of a pair underflows here.
    R::select(x.abs().lt(pick(1e-30, 1e-290)), x * PI, value)
}

#[inline(always)]
pub fn cospi<R: Real>(x: R) -> R {
    Angle::from_half_turns(x).sin_cos().1.value() + 0.0
}

#[inline(always)]
pub fn sin<R: Real>(x: R) -> R {
    Angle::from_radians(x.abs()).sin_cos().0.value().xor(x.sign_bit())
}

#[inline(always)]
pub fn cos<R: Real>(x: R) -> R {
    Angle::from_radians(x.abs()).sin_cos().1.value()
}

#[inline(always)]
pub fn tan<R: Real>(x: R) -> R {
    let (sin, cos) = Angle::from_radians(x.abs()).sin_cos();
    (sin.normalised() / cos.normalised()).value().xor(x.sign_bit())
}

/// The arcsine of `|x|`, except in the lanes of the mask, where it is the arccosine of `|x|`.
#[inline(always)]
fn smaller_arc<R: Real>(x: R) -> (R, R::Mask) {
    let steep = x.abs().above(0.5);
    let square = R::select(steep, x.abs().affine(-0.5, 0.5), x * x);
    let sine = R::select(steep, square.sqrt() * 2.0, x.abs());
    ((sine * square).mul_add(ASIN.at(square), sine), steep)
}

/// `quarters * pi / 2 - angle`, for one or two quarters.
#[inline(always)]
fn short_of<R: Real>(quarters: f64, angle: R) -> R {
    HALF_PI.get::<R>(0) * quarters - (angle - HALF_PI.get::<R>(1) * quarters)
}

#[inline(always)]
pub fn asin<R: Real>(x: R) -> R {
    let (arc, steep) = smaller_arc(x);
    R::select(steep, short_of(1.0, arc), arc).or(x.sign_bit())
}

#[inline(always)]
pub fn acos<R: Real>(x: R) -> R {
    let (arc, steep) = smaller_arc(x);
    R::select(steep, R::select(x.below(0.0), short_of(2.0, arc), arc), short_of(1.0, arc.or(x.sign_bit())))
}

/// The arctangent of a `ratio` in `0..=1`, or of its reciprocal in the `steep` lanes.
#[inline(always)]
fn first_quadrant<R: Real>(ratio: R, steep: R::Mask) -> R {
    let square = ratio * ratio;
    let angle = (ratio * square).mul_add(ATAN.at(square), ratio);
    R::select(steep, short_of(1.0, angle), angle)
}

#[inline(always)]
pub fn atan<R: Real>(x: R) -> R {
    let steep = x.abs().above(1.0);
    first_quadrant(R::select(steep, x.abs().recip(), x.abs()), steep).or(x.sign_bit())
}

#[inline(always)]
pub fn atan2<R: Real>(y: R, x: R) -> R {
    let (rise, run) = (y.abs(), x.abs());
    let steep = rise.gt(run);
    let ratio = R::select(steep, run, rise) / R::select(steep, rise, run);
    let angle = first_quadrant(ratio.except(rise.eq(run), 1.0).except((rise + run).is(0.0), 0.0), steep);
    R::select(x.has_minus(), short_of(2.0, angle), angle).or(y.sign_bit())
}
