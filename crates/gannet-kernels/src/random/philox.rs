//! The Philox4x32-10 generator of Salmon, Moraes, Dror and Shaw (2011).

use crate::ArrayRef;
use crate::simd::Float;

/// The counters that are enciphered together. Word `w` of the `b`-th is word `w * BLOCKS + b` of their group, so
/// that vectors are stored without shuffling. Changing this changes every seeded result.
const BLOCKS: usize = 64;

/// The 32-bit words in a group.
pub(super) const GROUP: usize = 4 * BLOCKS;

/// An endless row of random words, any group of which can be computed by itself.
#[derive(Debug, Clone, Copy)]
pub struct Stream {
    key: u64,
    counter: u64,
    /// Which try of a rejection sampler this is. It fills the top 16 bits of a block's index.
    attempt: u16,
}

impl Stream {
    /// The stream of a generator's state: two contiguous `I64` elements, the key and the counter.
    pub fn of(state: ArrayRef) -> Self {
        let state = state.as_slice::<u64>();
        Self { key: state[0], counter: state[1], attempt: 0 }
    }

    /// Independent streams for the tries of a rejection sampler, this one first.
    pub(super) fn attempts(self) -> impl Iterator<Item = Self> {
        (0..=u16::MAX).map(move |attempt| Self { attempt, ..self })
    }

    /// The words of a group.
    #[inline(never)]
    pub(super) fn words(self, group: usize) -> [u32; GROUP] {
        let mut words = [0; GROUP];
        encipher::<f32>(self, (u64::from(self.attempt) << 48) + (group * BLOCKS) as u64, &mut words);
        words
    }

    /// The words of a group in pairs.
    #[inline(always)]
    pub(super) fn wide_words(self, group: usize) -> [u64; GROUP / 2] {
        let words = self.words(group);
        let mut wide = [0; GROUP / 2];
        for (i, wide) in wide.iter_mut().enumerate() {
            *wide = u64::from(words[i]) << 32 | u64::from(words[i + GROUP / 2]);
        }
        wide
    }

    /// The `group`-th [`GROUP`] numbers in `[0, 1)`, each with as many random bits as `T` holds near 1.
    #[inline(always)]
    pub(super) fn units<T: Float>(self, group: usize, out: &mut [T; GROUP]) {
        if size_of::<T>() == 4 {
            for (out, word) in bytemuck::cast_slice_mut::<T, f32>(out).iter_mut().zip(self.words(group)) {
                *out = (word >> 8) as i32 as f32 / (1 << 24) as f32;
            }
            return;
        }
        for (half, out) in out.chunks_exact_mut(GROUP / 2).enumerate() {
            for (out, word) in out.iter_mut().zip(self.wide_words(2 * group + half)) {
                *out = T::from_f64((word >> 11) as i64 as f64 / (1u64 << 53) as f64);
            }
        }
    }
}

/// One block. Words are kept in 64 bits, with anything in the upper half, as vector multipliers take them.
#[inline(always)]
pub(super) fn block(key: u64, counter: u64, index: u64) -> [u32; 4] {
    let low = |word: u64| word & 0xffff_ffff;
    let mut words = [index, index >> 32, counter, counter >> 32];
    let mut keys = [low(key), key >> 32];
    for _ in 0..10 {
        let (first, second) = (low(words[0]) * 0xD251_1F53, low(words[2]) * 0xCD9E_8D57);
        words = [second >> 32 ^ words[1] ^ keys[0], second, first >> 32 ^ words[3] ^ keys[1], first];
        keys = [keys[0] + 0x9E37_79B9, keys[1] + 0xBB67_AE85];
    }
    [words[0] as u32, words[1] as u32, words[2] as u32, words[3] as u32]
}

simd! {
    /// The compiler vectorises this loop for each instruction set.
    fn encipher<T, V>(stream: Stream, first: u64, out: &mut [u32; GROUP]) {
        for b in 0..BLOCKS {
            let words = block(stream.key, stream.counter, first + b as u64);
            for (w, word) in words.into_iter().enumerate() {
                out[w * BLOCKS + b] = word;
            }
        }
    }
}
