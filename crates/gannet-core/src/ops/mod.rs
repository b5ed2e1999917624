//! The ops, by family. Each file holds its ops' methods, shape rules and derivatives.
//!
//! Every public op method is `#[track_caller]`, so that a fault can be traced to the user's line.

/// The value of a chain of ops such as `x.abs()?.sqrt()`, or a return with the error of any link as that of `$op`.
/// Unlike a closure, it keeps the caller's location.
macro_rules! blame {
    (@$op:expr, [$($done:tt)*]) => { $($done)*.map_err(|error| error.in_op($op))? };
    (@$op:expr, [$($done:tt)*] ? $($rest:tt)*) => { blame!(@$op, [blame!(@$op, [$($done)*])] $($rest)*) };
    (@$op:expr, [$($done:tt)*] $next:tt $($rest:tt)*) => { blame!(@$op, [$($done)* $next] $($rest)*) };
    ($op:expr, $($chain:tt)+) => { blame!(@$op, [] $($chain)+) };
}

#[macro_use]
pub mod elementwise;
pub mod fused;
pub mod quantized;
pub mod update;

mod assemble;
mod complex;
mod conv;
mod count;
mod distance;
mod einsum;
mod grid_sample;
mod image;
mod in_place;
mod index;
mod matmul;
mod operators;
mod order;
mod outer;
mod pooling;
mod precision;
mod random;
mod rearrange;
mod reduce;
mod resample;
mod roll;
mod running;
mod scan;
mod sort;
mod special;
mod statistics;
mod sum_of_terms;
mod transfer;
mod view;
mod volume;

pub use assemble::{Assemble, Window, assemble};
pub use complex::{Reinterpret, from_parts, on_each_part, to_parts};
pub use conv::{ConvOptions, ConvRole, Convolution};
pub use count::Count;
pub use grid_sample::GridPadding;
pub use index::{Aggregate, Gather, IndexAdd, IndexCopy, IndexSelect, Scatter, checked_positions};
pub use matmul::MatMul;
pub use pooling::{MaxPool, PoolOptions, PoolRole};
pub use precision::{half_of_factor, rounded_factor};
pub use random::{Distribution, Draw, Dropout, Generator, seeded_normal, split_generator};
pub use rearrange::PadMode;
pub use reduce::{Extreme, Reduction};
pub use resample::{Interpolation, Resample};
pub use roll::Roll;
pub use scan::Scan;
pub use sort::ArgSort;
pub(crate) use special::bessel_order;
pub use special::{Exponents, call_function};
pub use sum_of_terms::SumOfTerms;
pub use transfer::Transfer;
pub use view::View;

/// A set of axes or inputs, with one bit for each, from whether each is in it.
fn bit_set(members: impl DoubleEndedIterator<Item = bool>) -> u8 {
    members.rev().fold(0, |bits, is_member| bits << 1 | u8::from(is_member))
}

/// Whether such a set holds `index`.
#[inline]
fn is_set(bits: u8, index: usize) -> bool {
    bits >> index & 1 == 1
}
