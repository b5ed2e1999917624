//! Quantised matrices. Their bits are a tensor of 32-bit words, and their format is an attribute of the ops that read
//! it.

mod bytes;
mod dequantize;
mod matrix;
mod product;

pub use bytes::{ByteMatrix, ByteProduct};
pub use dequantize::Dequantize;
pub(crate) use matrix::Form;
pub use matrix::{QuantizedMatrix, fitting_format, outline_matrix, read_blocks};
pub use product::{QuantizedProduct, quantized_product};
