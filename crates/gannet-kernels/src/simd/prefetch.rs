//! Asking for memory before it is needed.

use super::Vector;

/// The bytes in a cache line.
pub(crate) const LINE: usize = 64;

/// How near to the core a line is brought.
#[derive(Clone, Copy)]
pub(crate) enum Cache {
    First,
    Second,
}

/// Starts to fetch `bytes` from `start` on, which need not exist.
#[inline(always)]
pub(crate) fn prefetch<T>(_cache: Cache, start: *const T, bytes: usize) {
    for line in 0..bytes.div_ceil(LINE) {
        let _address = start.cast::<i8>().wrapping_add(line * LINE);
        // SAFETY: a prefetch has no effect but on timing, whatever the address.
        #[cfg(all(target_arch = "x86_64", not(miri)))]
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
            match _cache {
                Cache::First => _mm_prefetch::<_MM_HINT_T0>(_address),
                Cache::Second => _mm_prefetch::<_MM_HINT_T1>(_address),
            }
        }
        // SAFETY: as above.
        #[cfg(all(target_arch = "aarch64", not(miri)))]
        unsafe {
            use std::arch::asm;
            match _cache {
                Cache::First => {
                    asm!("prfm pldl1keep, [{}]", in(reg) _address, options(readonly, nostack, preserves_flags))
                }
                Cache::Second => {
                    asm!("prfm pldl2keep, [{}]", in(reg) _address, options(readonly, nostack, preserves_flags))
                }
            }
        }
    }
}

/// [`prefetch`] of one vector into the first level, unless vectors are so narrow that a loop would ask for each line
/// four times.
#[inline(always)]
pub(crate) fn prefetch_vector<V: Vector>(start: *const V::Elem) {
    if const { size_of::<V>() >= LINE / 2 } {
        prefetch(Cache::First, start, size_of::<V>());
    }
}
