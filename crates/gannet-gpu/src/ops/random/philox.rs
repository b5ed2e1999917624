//! The Philox4x32-10 generator, with its words in the CPU's order.

use crate::ir::{self, Buffer, Type, Value};
use crate::{Array, Result, Script};

/// The blocks in a group. Word `w` of the `b`-th is word `w * BLOCKS + b` of the group.
const BLOCKS: u32 = 64;

/// An endless row of random words.
#[derive(Clone, Copy)]
pub(super) struct Stream {
    key: [Value; 2],
    counter: [Value; 2],
    /// Which try of a rejection sampler this is.
    attempt: Value,
}

impl Stream {
    /// The stream of a generator's state: two contiguous `I64` elements, the key and the counter.
    pub(super) fn of(state: Array) -> Self {
        let state = Buffer::new(state);
        let [key, counter] = [0, 1].map(|at| state.load(at)).map(|long| [long.to(Type::U32), long.high()]);
        Self { key, counter, attempt: 0.into() }
    }

    /// The independent stream for a try of a rejection sampler. That of try 0 is the first.
    pub(super) fn attempt(self, attempt: Value) -> Self {
        Self { attempt, ..self }
    }

    /// The words of a block, which belong at its [`positions`].
    pub(super) fn words(self, block: Value) -> [Value; 4] {
        const FACTORS: [u32; 2] = [0xD251_1F53, 0xCD9E_8D57];
        let (mut words, mut key) = ([block, self.attempt << 16, self.counter[0], self.counter[1]], self.key);
        for _ in 0..10 {
            words = [
                words[2].mul_high(FACTORS[1]) ^ words[1] ^ key[0],
                words[2] * FACTORS[1],
                words[0].mul_high(FACTORS[0]) ^ words[3] ^ key[1],
                words[0] * FACTORS[0],
            ];
            key = [key[0] + 0x9E37_79B9, key[1] + 0xBB67_AE85];
        }
        words
    }

    /// The low and high words of the 64-bit number at `position`.
    pub(super) fn wide(self, position: Value) -> [Value; 2] {
        let words = self.words(position / (2 * BLOCKS) * BLOCKS + position % BLOCKS);
        let is_first = (position & BLOCKS).eq(0);
        [is_first.select(words[2], words[3]), is_first.select(words[0], words[1])]
    }

    /// The number in `[0, 1)` of 53 bits at `position`. As an `F32` it may round up to 1.
    pub(super) fn fine_unit(self, position: Value, ty: Type) -> Value {
        let [low, high] = self.wide(position);
        (low >> 11).to(ty).mul_add(0.5f64.powi(53), high.to(ty) * 0.5f64.powi(32))
    }

    /// The numbers in `[0, 1)` at the [`positions`] of a block, with as many bits as `ty` holds near 1.
    pub(super) fn units(self, block: Value, ty: Type) -> [Value; 4] {
        match ty {
            Type::F32 => self.words(block).map(|word| (word >> 8).to(ty) * 0.5f64.powi(24)),
            _ => positions(block).map(|position| self.fine_unit(position, ty)),
        }
    }
}

/// The four elements that a block decides.
fn positions(block: Value) -> [Value; 4] {
    let first = block / BLOCKS * (4 * BLOCKS) + block % BLOCKS;
    [0, 1, 2, 3].map(|word| first + word * BLOCKS)
}

/// Fills the row-major `output`, a thread to a block: with `element(position, drawn)` for each of `draw(block)`.
pub(super) fn fill_by_blocks(
    script: &mut Script,
    name: &'static str,
    output: Array,
    draw: impl FnOnce(Value) -> [Value; 4],
    element: impl Fn(Value, Value) -> Value,
) -> Result {
    script.for_each(name, output.numel().div_ceil(4).next_multiple_of(BLOCKS as usize), |block| {
        let len = ir::size(output.numel());
        let output = Buffer::new(output);
        for (position, drawn) in positions(block).into_iter().zip(draw(block)) {
            ir::when(position.lt(len), || output.store(position, element(position, drawn)));
        }
    })
}
