//! The rows that multiply a quantised matrix, rounded to 8 bits.

use super::stretch::MOST_GROUPS;
use super::{GROUP, STRETCH};

/// One stretch of one row.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Factors {
    pub codes: [i8; STRETCH],
    /// For each group of the matrix.
    pub scales: [f32; MOST_GROUPS],
    /// What each group's integer sum starts from, which takes the offset out of the matrix's codes.
    pub starts: [i32; MOST_GROUPS],
    /// The sum of each group's factors, which multiplies its base.
    pub totals: [f32; MOST_GROUPS],
}

// SAFETY: it is plain numbers without padding.
unsafe impl bytemuck::Zeroable for Factors {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for Factors {}

/// What the matrix needs of its factors.
#[derive(Clone, Copy)]
pub(super) struct Needs {
    /// Whether its groups have 16 terms.
    pub is_halved: bool,
    /// What its codes are above their values.
    pub offset: i32,
}

/// Adding this leaves the nearest integer in a float's low bits.
const ROUNDER: f32 = (3 << 22) as f32;
/// A group whose largest is smaller is taken as zeros, since the inverse of its scale might overflow.
const TINY: f32 = 128.0 * f32::MIN_POSITIVE;

simd! {
    /// Rounds up to a stretch of `values`. Each of `digits` takes what those before it have left. A group with a value
    /// that is not finite gets NaN as its scale.
    pub(super) fn round<T, V>(values: &[f32], needs: Needs, digits: &mut [Factors]) {
        let (whole, rest) = values.as_chunks::<GROUP>();
        let mut last = [[0.0; GROUP]];
        if !rest.is_empty() {
            last[0][..rest.len()].copy_from_slice(rest);
        }
        for (index, group) in whole.iter().chain(&last[..usize::from(!rest.is_empty())]).enumerate() {
            if let [only] = digits {
                round_group(group, needs, only, index);
                continue;
            }
            let mut left = *group;
            for digit in digits.iter_mut() {
                let scale = round_group(&left, needs, digit, index);
                left.iter_mut().zip(&digit.codes[index * GROUP..]).for_each(|(x, &code)| *x -= scale * f32::from(code));
            }
        }
    }
}

/// Returns the scale.
#[inline(always)]
fn round_group(values: &[f32; GROUP], needs: Needs, out: &mut Factors, index: usize) -> f32 {
    // NaN and the infinities have the largest bits.
    let largest = f32::from_bits(values.iter().fold(0, |largest, x| largest.max(x.abs().to_bits())));
    let scale = if largest.is_finite() { largest * (1.0 / 127.0) } else { f32::NAN };
    let inverse = if largest >= TINY { 127.0 / largest } else { 0.0 };
    let mut levels = [0; GROUP];
    for (level, x) in levels.iter_mut().zip(values) {
        *level = (x * inverse + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()).cast_signed();
    }
    out.codes[index * GROUP..][..GROUP].iter_mut().zip(&levels).for_each(|(code, &level)| *code = level as i8);
    let mut note = |group: usize, levels: &[i32]| {
        let sum = levels.iter().fold(0i32, |sum, &level| sum.wrapping_add(level));
        out.scales[group] = scale;
        out.starts[group] = sum.wrapping_mul(-needs.offset);
        out.totals[group] = scale * sum as f32;
    };
    if needs.is_halved {
        note(2 * index, &levels[..GROUP / 2]);
        note(2 * index + 1, &levels[GROUP / 2..]);
    } else {
        note(index, &levels);
    }
    scale
}
