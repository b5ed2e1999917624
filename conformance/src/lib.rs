//! Checks gannet from outside, through its public API.
//!
//! [`ops`] holds one [`Record`] per op. The [`runner`] uses the records to replay cases that were computed elsewhere,
//! and this crate's tests cross them with dtypes, layouts, instruction sets, thread counts and derivatives.

#![forbid(unsafe_code)]

pub mod array;
pub mod call;
mod case;
pub mod compare;
pub mod evaluate;
pub mod exports;
pub mod networks;
pub mod ops;
pub mod record;
mod reference;
pub mod runner;
pub mod sample;

pub use call::Call;
pub use record::Record;
