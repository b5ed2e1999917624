//! What only CUDA has: accesses of several words, copies that run in the background, and tensor cores.
//!
//! A *warp* is 32 neighbouring threads, and all of them must reach what it does together. Its thread `4 * g + t` holds
//! word `t` of row `g` of a *block*, which is 8 rows of 16 bytes.

use gannet_kernels::Dtype;

use super::builder::{new_name, push};
use super::{Buffer, Operand, Quads, Statement, Type, Value};

/// The threads of a warp.
pub const WARP: u32 = 32;

/// A statement that has no form in WGSL.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
#[expect(clippy::large_enum_variant, reason = "a `Statement` holds it in a box")]
pub enum CudaStatement {
    /// Names the words of this buffer from the element at the index on: 1, 2 or 4, and aligned to their size.
    LoadWords(Vec<Value>, u32, Value),
    /// Writes such words.
    StoreWords(u32, Value, Vec<Value>),
    /// See [`Quads::copy_from`].
    Copy {
        /// The shared array, and the quad in it.
        target: (u32, Value),
        /// The buffer, and the element in it.
        source: (u32, Value),
        /// 16, or 0 for zeros.
        bytes: Value,
    },
    /// See [`commit_copies`].
    CommitCopies,
    /// See [`wait_for_copies`].
    WaitForCopies(u32),
    /// Names one word of a quad, given the shared array, the quad and the word.
    LoadWordOfQuad(Value, u32, [Value; 2]),
    /// See [`Quads::load_blocks`].
    LoadBlocks {
        /// What it names.
        words: [Value; 4],
        /// The shared array, and the quad in it.
        source: (u32, Value),
        /// Whether the blocks are transposed.
        transposed: bool,
    },
    /// Names the result of [`round_to_tf32`].
    RoundToTf32(Value, Value),
    /// See [`multiply_add`].
    MultiplyAdd {
        /// The factors' type.
        dtype: Dtype,
        /// What it names.
        results: [Value; 4],
        /// The left factor.
        left: [Value; 4],
        /// The right factor.
        right: [Value; 2],
        /// What their product is added to.
        sums: [Value; 4],
    },
}

fn record(statement: CudaStatement) {
    push(Statement::Cuda(Box::new(statement)));
}

impl Buffer {
    /// The `count` words from `position` on: 1, 2 or 4, in memory that is aligned to their size.
    pub fn load_words(&self, position: Value, count: usize) -> Vec<Value> {
        let words: Vec<_> = (0..count).map(|_| new_name(Type::U32)).collect();
        record(CudaStatement::LoadWords(words.clone(), self.number, self.offset + position));
        words
    }

    /// The bits of the `count` elements from `position` on, which fill such words.
    pub fn load_run(&self, position: Value, count: usize) -> Vec<Value> {
        let bits = 8 * self.dtype().size_of() as u32;
        let words = self.load_words(position, count * self.dtype().size_of() / 4).into_iter();
        if bits == 32 {
            return words.map(|word| word.bitcast(Type::stored(self.dtype()))).collect();
        }
        words.flat_map(|word| (0..32 / bits).map(move |at| (word >> (at * bits)) & ((1 << bits) - 1))).collect()
    }

    /// Writes the bits of elements that fill such words.
    pub fn store_run(&self, position: Value, bits: &[Value]) {
        let words = bits.chunks(4 / self.dtype().size_of()).map(|parts| self.word_of(parts)).collect();
        self.write(false, || record(CudaStatement::StoreWords(self.number, self.offset + position, words)));
    }
}

impl Quads {
    /// Starts to fill the quad at `index` with the 16 aligned bytes at `position` in `source` if they `count`, and else
    /// with zeros. The position is valid either way.
    pub fn copy_from(self, index: Value, source: &Buffer, position: Value, counts: Value) {
        let (target, source) = ((self.0.number, index), (source.number, source.offset + position));
        record(CudaStatement::Copy { target, source, bytes: counts.select(16.into(), 0) });
    }

    /// One `word` of the quad at `index`.
    pub fn load_word(self, index: Value, word: Value) -> Value {
        let result = new_name(Type::U32);
        record(CudaStatement::LoadWordOfQuad(result, self.0.number, [index, word]));
        result
    }

    /// The thread's word of each of four blocks, for a whole warp. Thread `8 * b + r` gives the `index` of row `r` of
    /// block `b`. A block that is `transposed` is of 16-bit elements.
    pub fn load_blocks(self, index: Value, transposed: bool) -> [Value; 4] {
        let words = [Type::U32; 4].map(new_name);
        record(CudaStatement::LoadBlocks { words, source: (self.0.number, index), transposed });
        words
    }
}

/// Closes the set of copies that this thread has started since it last did so.
pub fn commit_copies() {
    record(CudaStatement::CommitCopies);
}

/// Waits for all of this thread's sets of copies but the `latest`. Other threads see them after a barrier.
pub fn wait_for_copies(latest: u32) {
    record(CudaStatement::WaitForCopies(latest));
}

/// The bits of the nearest TF32 to the `f32` with these. Tensor cores would cut it short instead.
pub fn round_to_tf32(word: Value) -> Value {
    let result = new_name(Type::U32);
    record(CudaStatement::RoundToTf32(result, word.bitcast(Type::F32)));
    result
}

/// `sums + left @ rightᵀ` on tensor cores, for a whole warp, with factors of `F16`, `BF16` or, as TF32, `F32`.
///
/// `left` is 16 rows of 32 bytes, as its upper and lower blocks on the left and then those on the right. `right` is 8
/// such rows. Thread `4 * g + t` has the `F32` sums in columns `2 * t` and `2 * t + 1` of row `g`, and then of `g + 8`.
pub fn multiply_add(dtype: Dtype, left: [Value; 4], right: [Value; 2], sums: [Value; 4]) -> [Value; 4] {
    let results = [Type::F32; 4].map(new_name);
    let sums = sums.map(|sum| sum.of_type(Type::F32));
    record(CudaStatement::MultiplyAdd { dtype, results, left, right, sums });
    results
}
