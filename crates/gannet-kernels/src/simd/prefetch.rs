//! Asking for memory before it is needed.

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
        // Callers ask for the first level once per vector, which here would be four times per line.
        #[cfg(all(target_arch = "aarch64", not(miri)))]
        if let Cache::Second = _cache {
            // SAFETY: as above.
            unsafe {
                std::arch::asm!("prfm pldl2keep, [{}]", in(reg) _address, options(readonly, nostack, preserves_flags));
            }
        }
    }
}
