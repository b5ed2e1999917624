//! The masks that PyTorch's generator gives for dropout, drawn a block at a time. PyTorch draws them one element at a
//! time, which takes a fifth of a small transformer's step.
//!
//! The generator is Matsumoto and Nishimura's MT19937.

use gannet_core::{Dtype, Result, Tensor};

use super::OP;

const WORDS: usize = 624;
const MIDDLE: usize = 397;

/// The places in `Generator.get_state()`, in bytes: of one more than the words that are left, as an `i32`; of the next
/// word's number; and of the words. Those two are held in 64 bits.
const LEFT_AT: usize = 8;
const NEXT_AT: usize = 16;
const WORDS_AT: usize = 24;
const STATE_BYTES: usize = 5056;

/// A uniform number takes this many low bits of two words.
const FRACTION_BITS: u32 = f64::MANTISSA_DIGITS;

struct Twister {
    words: [u32; WORDS],
    next: usize,
}

fn twisted(own: u32, following: u32, distant: u32) -> u32 {
    let joined = (own & 0x8000_0000) | (following & 0x7fff_ffff);
    distant ^ (joined >> 1) ^ ((joined & 1).wrapping_neg() & 0x9908_b0df)
}

fn tempered(mut word: u32) -> u32 {
    word ^= word >> 11;
    word ^= (word << 7) & 0x9d2c_5680;
    word ^= (word << 15) & 0xefc6_0000;
    word ^ (word >> 18)
}

impl Twister {
    fn read(state: &[u8]) -> Result<Self> {
        ensure!(state.len() == STATE_BYTES, Format, OP, "a generator's state of {} bytes is unknown", state.len());
        let word_at = |at: usize| u32::from_le_bytes([0, 1, 2, 3].map(|byte| state[at + byte]));
        let left = word_at(LEFT_AT) as usize;
        ensure!((1..=WORDS).contains(&left), Format, OP, "a generator's state has {left} words left");
        Ok(Self { words: std::array::from_fn(|word| word_at(WORDS_AT + 8 * word)), next: WORDS + 1 - left })
    }

    fn write(&self, state: &mut [u8]) {
        let mut put = |at: usize, word: u32| state[at..at + 4].copy_from_slice(&word.to_le_bytes());
        put(LEFT_AT, (WORDS + 1 - self.next) as u32);
        put(NEXT_AT, self.next as u32);
        for (number, &word) in self.words.iter().enumerate() {
            put(WORDS_AT + 8 * number, word);
        }
    }

    /// In three stretches, so that no index wraps and the first two are vectorised.
    fn twist(&mut self) {
        let words = &mut self.words;
        for i in 0..WORDS - MIDDLE {
            words[i] = twisted(words[i], words[i + 1], words[i + MIDDLE]);
        }
        for i in WORDS - MIDDLE..WORDS - 1 {
            words[i] = twisted(words[i], words[i + 1], words[i + MIDDLE - WORDS]);
        }
        words[WORDS - 1] = twisted(words[WORDS - 1], words[0], words[MIDDLE - 1]);
        self.next = 0;
    }

    /// The next words, before tempering.
    fn fill(&mut self, mut out: &mut [u32]) {
        while !out.is_empty() {
            if self.next == WORDS {
                self.twist();
            }
            let (now, later) = out.split_at_mut(out.len().min(WORDS - self.next));
            now.copy_from_slice(&self.words[self.next..][..now.len()]);
            self.next += now.len();
            out = later;
        }
    }
}

/// What `bernoulli_(probability)` writes to booleans of `shape` from a generator in `state`, and its state afterwards.
pub fn bernoulli(state: &Tensor, shape: &[usize], probability: f64) -> Result<[Tensor; 2]> {
    ensure!((0.0..=1.0).contains(&probability), Domain, "bernoulli", "{probability} is not a probability");
    let mut state = state.copy()?;
    let mut twister = Twister::read(state.as_slice()?)?;
    let bound = (probability * (1u64 << FRACTION_BITS) as f64).ceil() as u64;
    let (high_bound, low_bound) = ((bound >> 32) as u32, bound as u32);
    let high = |pair: &[u32; 2]| tempered(pair[0]) & ((1 << (FRACTION_BITS - 32)) - 1);

    let mut mask = Tensor::empty(shape, Dtype::Bool)?;
    let mut pairs = [[0; 2]; WORDS];
    for kept in mask.as_mut_slice::<bool>()?.chunks_mut(WORDS) {
        twister.fill(pairs[..kept.len()].as_flattened_mut());
        // The second word matters once in two million draws.
        let mut has_tie = false;
        for (kept, pair) in kept.iter_mut().zip(&pairs) {
            *kept = high(pair) < high_bound;
            has_tie |= high(pair) == high_bound;
        }
        if has_tie {
            for (kept, pair) in kept.iter_mut().zip(&pairs) {
                *kept = (high(pair), tempered(pair[1])) < (high_bound, low_bound);
            }
        }
    }
    twister.write(state.as_mut_slice()?);
    Ok([mask, state])
}
