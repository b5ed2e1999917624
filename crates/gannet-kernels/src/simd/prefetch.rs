//! Asking for memory before it is needed, and writing it past the caches.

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

/// An output of this many bytes would not stay in the caches anyway (`transpose_copy`, `fft_batch`).
pub(crate) const STREAMED_FROM: usize = 12 << 20;

/// Whether [`stream`] can write rows from `first` on that are `step` elements apart.
#[inline(always)]
pub(crate) fn can_stream<V: Vector>(first: *const V::Elem, step: usize) -> bool {
    cfg!(target_arch = "x86_64")
        && size_of::<V>() == LINE
        && (first.addr() | (step * size_of::<V::Elem>())).is_multiple_of(LINE)
}

/// Writes a whole line past the caches, so that it need not be read first. [`finish_streams`] must follow.
///
/// # Safety
/// The vector is writable at `place`, where [`can_stream`] holds.
#[inline(always)]
pub(crate) unsafe fn stream<V: Vector>(vector: V, place: *mut V::Elem) {
    // SAFETY: the caller's promise, and a vector exists only where its instructions do.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if const { size_of::<V>() == LINE } {
            return std::arch::x86_64::_mm512_stream_ps(place.cast(), std::mem::transmute_copy(&vector));
        }
        vector.store(place);
    }
}

/// Orders the streamed stores before whatever follows.
#[inline(always)]
pub(crate) fn finish_streams() {
    // SAFETY: every x86-64 processor has it.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}
