//! Choosing the scales and the codes that come nearest to some weights.
//!
//! Each group gets the best of some trial scales, refined by least squares. The scales are then rounded as the format
//! stores them, and the codes are chosen for what is left of them.

use half::f16;

use super::stretch::{MOST_GROUPS, Stretch};
use super::{Encoding, GROUP, Scales, Values};
use crate::simd::Vector;
use crate::{Error, Result};

const UNFIT: Error = Error::Domain("a weight is not finite, or is too large for this format");

/// The trials stretch a group's range by up to this many steps each way.
const STEPS: i32 = 9;
/// A step, as a share of the distance between two codes.
const STEP: f32 = 0.1;

/// Fills `stretch` for these `weights`, which are whole blocks.
pub(super) fn fit(encoding: Encoding, weights: &[f32], stretch: &mut Stretch) -> Result {
    if !weights.iter().fold(true, |all, weight| all & weight.is_finite()) {
        return Err(UNFIT);
    }
    let mut ideal = [[0.0; 2]; MOST_GROUPS];
    let groups = || weights.chunks_exact(encoding.group());
    for (ideal, group) in ideal.iter_mut().zip(groups()) {
        *ideal = search::<f32>(encoding, group);
    }
    store_scales(encoding.scales, &ideal[..groups().len()], stretch);
    for (index, group) in groups().enumerate() {
        let [scale, base] = stretch.scale_and_base(encoding, index);
        if !(scale.is_finite() && base.is_finite()) {
            return Err(UNFIT);
        }
        let inverse = if scale == 0.0 { 0.0 } else { scale.recip() };
        for (code, weight) in stretch.codes[index * group.len()..].iter_mut().zip(group) {
            *code = nearest_code(encoding, (weight - base) * inverse);
        }
    }
    Ok(())
}

#[inline(always)]
fn nearest_code(encoding: Encoding, level: f32) -> u8 {
    match encoding.values {
        Values::Offset(offset) => ((level + f32::from(offset) + 0.5) as u8).min(u8::MAX >> (8 - encoding.bits)),
        Values::Table(table) => {
            let distance = |code: u8| (f32::from(table[usize::from(code)]) - level).abs();
            (1..16).fold(0, |best, code| if distance(code) < distance(best) { code } else { best })
        }
    }
}

/// The values nearest to `levels`. A table is in rising order.
#[inline(always)]
fn nearest_values<V: Vector>(encoding: Encoding, levels: V) -> V {
    let value = |code: u8| f64::from(encoding.values.of(code));
    let last = u8::MAX >> (8 - encoding.bits);
    if let Values::Offset(_) = encoding.values {
        return levels.max(V::constant(value(0))).min(V::constant(value(last))).round();
    }
    let mut values = V::constant(value(0));
    for code in 1..=last {
        let middle = V::constant((value(code - 1) + value(code)) / 2.0);
        values = V::select(middle.lt(levels), V::constant(value(code)), values);
    }
    values
}

simd! {
    /// The scale and the base that suit a `group` best.
    fn search<T, V>(encoding: Encoding, group: &[T]) -> [f32; 2] {
        let floats: &[f32] = bytemuck::cast_slice(group);
        let (least, most) = floats.iter().fold((floats[0], floats[0]), |(least, most), &x| (least.min(x), most.max(x)));
        let extreme = if -least > most { least } else { most };
        if encoding.scales == Scales::Exponent {
            return [extreme, 0.0];
        }
        // Nested bases are never above zero.
        let has_free_base = encoding.scales == Scales::HalfAndBase;
        let first_base = if has_free_base { least } else if encoding.has_bases() { least.min(0.0) } else { 0.0 };
        // The end of the group's range goes to the value that is furthest from zero.
        let (end, furthest) = if encoding.has_bases() {
            (most - first_base, ((1 << encoding.bits) - 1) as f32)
        } else {
            (extreme, encoding.values.of(0) as f32)
        };
        let mut best = (f64::INFINITY, [end / furthest, first_base]);
        if !(end * end).is_normal() {
            return best.1;
        }

        // Errors in large weights count more.
        let mut importance = [T::ZERO; GROUP];
        let typical = (floats.iter().map(|x| x * x).sum::<f32>() / floats.len() as f32).sqrt();
        importance.iter_mut().zip(floats).for_each(|(slot, x)| *slot = T::from_f64((1.0 + x.abs() / typical).into()));
        let step = if let Values::Table(_) = encoding.values { 16.0 * STEP } else { STEP };
        for trial in -STEPS..=STEPS {
            let inverse = f64::from((furthest + trial as f32 * step) / end);
            let mut sums = [V::constant(0.0); 5];
            for at in (0..group.len()).step_by(V::LANES) {
                let (x, weight) = (V::read(group, at), V::read(&importance, at));
                let value = nearest_values(encoding, (x - f64::from(first_base)) * inverse);
                let terms = [weight, weight * value, weight * value * value, weight * x, weight * value * x];
                for index in 0..terms.len() {
                    sums[index] = sums[index] + terms[index];
                }
            }
            let [count, v, vv, x, vx] = sums.map(|sum| sum.sum().to_f64());
            let determinant = count * vv - v * v;
            let base = if encoding.has_bases() && determinant > 0.0 { (vv * x - v * vx) / determinant } else { 0.0 };
            let base = if has_free_base { base } else { base.min(0.0) };
            let scale = (vx - base * v) / vv;
            // The squared error, less the sum of squares that all trials share.
            let error = -(scale * vx + base * x);
            if error < best.0 {
                best = (error, [scale as f32, base as f32]);
            }
        }
        best.1
    }
}

/// Rounds the `ideal` scale and base of each group into the fields of `stretch`.
fn store_scales(kind: Scales, ideal: &[[f32; 2]], stretch: &mut Stretch) {
    let Stretch { floats, bytes, .. } = stretch;
    let half = |x: f32| u32::from(f16::from_f32(x).to_bits());
    // Stores the unit of one kind of field, and gives each group's multiple of it.
    let mut nest = |kind: usize, sign: f32, furthest: f32| {
        let extreme =
            ideal.iter().map(|pair| sign * pair[kind]).fold(0f32, |a, b| if b.abs() > a.abs() { b } else { a });
        let unit = f16::from_f32(extreme / furthest);
        floats[kind] = unit.to_bits().into();
        let inverse = if unit == f16::ZERO { 0.0 } else { sign / unit.to_f32() };
        ideal.iter().map(move |pair| (pair[kind] * inverse).round())
    };
    match kind {
        Scales::Half => floats.iter_mut().zip(ideal).for_each(|(float, pair)| *float = half(pair[0])),
        Scales::HalfAndBase => floats.iter_mut().zip(ideal.as_flattened()).for_each(|(float, &x)| *float = half(x)),
        // The largest weight is from 8 to 16 times the scale.
        Scales::Exponent => {
            bytes
                .iter_mut()
                .zip(ideal)
                .for_each(|(byte, pair)| *byte = ((pair[0].to_bits() >> 23) as u8).saturating_sub(2));
        }
        Scales::Nested { zero, .. } => {
            let zero = f32::from(zero);
            bytes
                .iter_mut()
                .zip(nest(0, 1.0, -zero))
                .for_each(|(byte, x)| *byte = (x + zero).min(2.0 * zero - 1.0) as u8);
        }
        Scales::NestedWithBase => {
            let multiples = nest(0, 1.0, 63.0).chain(nest(1, -1.0, 63.0));
            bytes.iter_mut().zip(multiples).for_each(|(byte, x)| *byte = x.min(63.0) as u8);
        }
        Scales::NestedNibbles => {
            for (byte, (scale, base)) in bytes.iter_mut().zip(nest(0, 1.0, 15.0).zip(nest(1, -1.0, 15.0))) {
                *byte = scale.min(15.0) as u8 | (base.min(15.0) as u8) << 4;
            }
        }
        Scales::Single { .. } => unreachable!("no block format has such scales"),
    }
}
