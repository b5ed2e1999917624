//! A head's scales and bases as floats, for all the rows of its panel at once.

use half::f16;

use super::stretch::MOST_GROUPS;
use super::{Encoding, PANEL, Scales};
use crate::simd::Stored;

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
    /// Its `head` is readable, `out` is writable, and `T` is `f32`.
    pub(super) unsafe fn widen<T, V>(encoding: Encoding, head: *const u8, terms: usize, out: *mut Widened) {
        let groups = terms >> encoding.group().ilog2();
        let first_byte = encoding.head(terms).first_byte();
        for lane in (0..PANEL).step_by(V::LANES) {
            // SAFETY: the caller's promise; each kind of head has the fields that are read of it.
            unsafe {
                let half = |field: usize| <f16 as Stored<T>>::load::<V>(head.cast::<f16>().add(field * PANEL + lane));
                let byte = |field: usize| <u8 as Stored<T>>::load::<V>(head.add(first_byte + field * PANEL + lane));
                let scale = |group: usize, value: V| value.store((&raw mut (*out).scales).cast::<T>().add(group * PANEL + lane));
                let base = |group: usize, value: V| value.store((&raw mut (*out).bases).cast::<T>().add(group * PANEL + lane));
                match encoding.scales {
                    Scales::Half => for group in 0..groups {
                        scale(group, half(group));
                    },
                    Scales::HalfAndBase => for group in 0..groups {
                        scale(group, half(2 * group));
                        base(group, half(2 * group + 1));
                    },
                    Scales::Exponent => for group in 0..groups {
                        scale(group, V::constant(1.0).scale(byte(group) - 128.0));
                    },
                    Scales::Nested { zero, .. } => {
                        let unit = half(0);
                        for group in 0..groups {
                            scale(group, unit * (byte(group) - f64::from(zero)));
                        }
                    }
                    Scales::NestedWithBase => {
                        let units = [half(0), -half(1)];
                        for group in 0..8 {
                            scale(group, units[0] * byte(group));
                            base(group, units[1] * byte(8 + group));
                        }
                    }
                    Scales::NestedNibbles => {
                        let units = [half(0), -half(1)];
                        for group in 0..groups {
                            let high = (byte(group) * (1.0 / 16.0)).floor();
                            scale(group, units[0] * (byte(group) - high * 16.0));
                            base(group, units[1] * high);
                        }
                    }
                    Scales::Single { block, has_zeros } => for group in 0..groups {
                        let field = group >> (block.ilog2() - encoding.group().ilog2());
                        let own = V::load(head.cast::<T>().add(field * PANEL + lane));
                        scale(group, own);
                        if has_zeros {
                            base(group, -own * byte(field));
                        }
                    },
                }
            }
        }
    }
}
