//! Matrix products.
//!
//! [`matmul`] cuts a batch of products into tasks. Inside a task, other kernels have three single-threaded levels:
//!
//! - `multiply` computes a whole `Product` of any size, strides and float types, and packs what it needs.
//! - `pack` copies, transposes or widens a block of a `Matrix` into rows padded to whole vectors.
//! - `Strip::run` multiplies any number of rows of `a`, read in place at any strides, by one panel of `b` of at
//!   most `panel_width` columns. A kernel that makes its own panels, or reuses them, calls this.
//!   `Strip::run_with` also prefetches the blocks pushed on an `Ahead`, which hides most of the cost of cold data.
//!
//! The order in which an element's terms are added depends on the shape and strides of the whole product, never on
//! how rows and columns are dealt to threads.
//!
//! Two paths have never run on their own hardware: NEON (tested under qemu) and Accelerate (tested against OpenBLAS).

mod ahead;
mod blocked;
#[cfg(all(feature = "cpu-accelerate", any(target_vendor = "apple", gannet_openblas)))]
mod cblas;
mod dots;
mod integer;
mod pack;
mod pairs;
mod product;
mod slabs;
mod small;
mod split;
mod thin;
mod tile;
mod words;

use std::ops::Range;

pub use dots::reads_columns_in_place;
pub(crate) use {
    ahead::Ahead,
    pack::pack,
    product::{Matrix, Product, multiply},
    tile::{Strip, lanes, panel_width},
    words::Words,
};

use crate::{ArrayMut, ArrayRef, Dtype, Result};

/// A finished part of the output.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Block {
    /// The position in the batch, counted in row-major order.
    pub batch: usize,
    /// The rows of that matrix.
    pub rows: Range<usize>,
    /// The columns of that matrix.
    pub columns: Range<usize>,
}

/// What [`matmul`] does besides multiplying.
#[derive(Clone, Copy, Default)]
pub struct Options<'a> {
    /// `[n]` values added to every row, of the dtype of `out` or of `b`.
    pub bias: Option<ArrayRef<'a>>,
    /// Whether to add to what `out` holds.
    pub accumulate: bool,
    /// Whether to negate a product of floats, so that accumulating subtracts it.
    pub negate: bool,
    /// Called once for each of some non-empty blocks that cover `out`, on the thread that has just finished the
    /// block. It may read and write that block.
    pub epilogue: Option<&'a (dyn Fn(Block) + Sync)>,
}

/// `out = a @ b`, for `a` of `[..batch, m, k]`, `b` of `[..batch, k, n]` and `out` of `[..batch, m, n]`.
///
/// `a` and `b` may have any strides; the last stride of `out` is 1. All three share a dtype other than `Bool`, except
/// that `a` and `b` may each be `F16` or `BF16` when `out` is `F32`. Halves are summed in `f32` and rounded once, and
/// integers wrap. Panics if the shapes or dtypes do not fit.
pub fn matmul(a: ArrayRef, b: ArrayRef, out: ArrayMut, options: Options) -> Result {
    let call = split::Call::new(a, b, out, options);
    if call.is_empty() {
        return Ok(());
    }
    match call.dtype() {
        Dtype::F32 | Dtype::F16 | Dtype::BF16 => call.run::<f32>(),
        Dtype::F64 => call.run::<f64>(),
        Dtype::I64 => integer::run::<i64>(&call),
        Dtype::I32 => integer::run::<i32>(&call),
        // Products that wrap have the same bits with either sign.
        Dtype::I8 | Dtype::U8 => integer::run::<u8>(&call),
        _ => Err(crate::Error::Domain("this dtype has no matrix product")),
    }
}

#[cfg(test)]
pub(crate) mod tests;
