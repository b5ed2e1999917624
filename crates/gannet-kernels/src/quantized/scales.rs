//! A head's scales and bases as floats, for all the rows of its panel at once.

use half::f16;

use super::encoding::power_of_two;
use super::stretch::MOST_GROUPS;
use super::{Encoding, PANEL, Scales};
use crate::simd::{Stored, Vector};

type Lanes = [f32; PANEL];

/// For each group of a stretch.
#[repr(C, align(64))]
pub(super) struct Widened {
    pub scales: [Lanes; MOST_GROUPS],
    pub bases: [Lanes; MOST_GROUPS],
}

simd! {
    /// Writes the scales of the groups of a stretch of so many `terms`, and their bases if the encoding has any.
    ///
    /// # Safety
    /// Its `head` is readable, and `out` is writable.
    pub(super) unsafe fn widen<T, V>(encoding: Encoding, head: *const u8, terms: usize, out: *mut Widened) {
        let groups = terms >> encoding.group().ilog2();
        let bytes = head.wrapping_add(encoding.head(terms).first_byte()).cast::<[u8; PANEL]>();
        // SAFETY: the caller's promise; each kind of head has the fields that are read of it.
        unsafe {
            let [scales, bases] = [&raw mut (*out).scales, &raw mut (*out).bases].map(|place| place.cast::<Lanes>());
            let half = |field: usize| halves::<V>(head.cast::<f16>().add(field * PANEL));
            match encoding.scales {
                Scales::Half => (0..groups).for_each(|group| scales.add(group).write(half(group))),
                Scales::HalfAndBase => for group in 0..groups {
                    scales.add(group).write(half(2 * group));
                    bases.add(group).write(half(2 * group + 1));
                },
                Scales::Exponent => for group in 0..groups {
                    scales.add(group).write(times([1.0; PANEL], *bytes.add(group), power_of_two));
                },
                Scales::Nested { zero, .. } => {
                    let unit = half(0);
                    for group in 0..groups {
                        scales.add(group).write(times(unit, *bytes.add(group), |x| f32::from(x) - f32::from(zero)));
                    }
                }
                Scales::NestedWithBase => {
                    let units = [half(0), half(1)];
                    for group in 0..groups {
                        scales.add(group).write(times(units[0], *bytes.add(group), f32::from));
                        bases.add(group).write(times(units[1], *bytes.add(8 + group), |x| -f32::from(x)));
                    }
                }
                Scales::NestedNibbles => {
                    let units = [half(0), half(1)];
                    for group in 0..groups {
                        scales.add(group).write(times(units[0], *bytes.add(group), |x| f32::from(x % 16)));
                        bases.add(group).write(times(units[1], *bytes.add(group), |x| -f32::from(x / 16)));
                    }
                }
                Scales::Single { block, has_zeros } => for group in 0..groups {
                    let field = group >> (block.ilog2() - encoding.group().ilog2());
                    let scale = head.cast::<Lanes>().add(field).read_unaligned();
                    scales.add(group).write(scale);
                    if has_zeros {
                        bases.add(group).write(times(scale, *bytes.add(field), |x| -f32::from(x)));
                    }
                },
            }
        }
    }
}

/// # Safety
/// A half for each lane is readable at `source`, and `V` holds `f32`.
#[inline(always)]
unsafe fn halves<V: Vector>(source: *const f16) -> Lanes {
    let mut lanes = [0.0; PANEL];
    for first in (0..PANEL).step_by(V::LANES) {
        // SAFETY: the caller's promise.
        unsafe { <f16 as Stored<V::Elem>>::load::<V>(source.add(first)).store(lanes.as_mut_ptr().add(first).cast()) };
    }
    lanes
}

#[inline(always)]
fn times(mut lanes: Lanes, bytes: [u8; PANEL], value: impl Fn(u8) -> f32) -> Lanes {
    for lane in 0..PANEL {
        lanes[lane] *= value(bytes[lane]);
    }
    lanes
}
