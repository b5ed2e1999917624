//! Kernels by family. Each function appends launches to a script, and takes arrays in any layout unless it says not.

pub mod attention;
pub mod class_loss;
pub mod conv;
pub mod copy;
mod elementwise;
#[cfg(test)]
mod fast_math_tests;
pub mod gemm;
pub mod index;
pub mod lane;
pub mod map;
pub mod norm;
pub mod quantized;
pub mod random;
pub mod reduce;
pub mod rotary;
pub mod rows;
pub mod scan;
pub mod softmax;
pub mod sort;
pub mod statistics;
#[cfg(test)]
pub(crate) mod testing;
pub mod update;
pub mod window;
