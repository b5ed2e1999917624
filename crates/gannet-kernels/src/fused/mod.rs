//! Kernels of neural networks that make several passes over each row while it is in the first-level cache.
//!
//! Arrays are `F32` or `F64`, and rows lie along the last axis in memory. A kernel panics if its arrays do not fit
//! together. Where an output may be the very same array as an input, the kernel says so.

#[macro_use]
mod rows;

pub mod alignment;
pub mod class_loss;
pub mod moments;
pub mod norm;
pub mod recurrence;
pub mod rotary;
pub mod softmax;
pub mod squared_error;

#[cfg(test)]
mod tests;
