//! Matrices of small integers with scales, and products with them.
//!
//! Every format is held in one way, as [`Panels`] of 16 interleaved rows, which is as large as its file. A product rounds
//! its other factor to 8 bits in groups of 32, sums each group in integers, and scales and adds the groups in their order.
//! So a result has the same bits whichever rows and threads are beside it.
//!
//! The kernels for NEON have run only under qemu.

mod blocks;
mod bytes;
mod dots;
mod encoding;
mod factors;
mod fit;
mod format;
mod panels;
mod product;
mod rows;
mod scales;
mod stretch;
mod tiles;

pub use bytes::{BYTE_DEPTH, ByteProduct, multiply_bytes};
pub use encoding::{Encoding, GROUP, Scales, Values};
pub use format::BlockFormat;
pub use panels::{Head, PANEL, Panels, STRETCH, VECTOR_BYTES};
pub use product::{Product, multiply};
pub use rows::{Packed, dequantize, from_blocks, from_packed, quantize, to_blocks, to_packed};

#[cfg(test)]
mod tests;
