//! Mathematical functions, each written once over [`Real`] lanes.
//!
//! A lane's value never depends on its neighbours: a mask is tested only to skip work, and every loop is bounded.

#![allow(missing_docs, reason = "`Function` says what each is")]

/// Evaluates the expression in a function of its own, compiled once for each type `R` however many callers it has.
macro_rules! outlined {
    ($value:expr) => {
        R::outlined(
            #[inline(always)]
            move || $value,
        )
    };
}

pub mod bessel;
pub mod bessel_order;
pub mod circular;
mod dual;
pub mod exponential;
mod fitted;
mod function;
pub mod gamma;
mod incomplete;
pub mod incomplete_beta;
pub mod incomplete_gamma;
mod lanes;
pub mod logarithm;
pub mod normal;
mod pair;
pub mod power;
pub mod quantile;
mod real;
mod table;

pub use function::Function;
pub use real::{Mask, Real};
