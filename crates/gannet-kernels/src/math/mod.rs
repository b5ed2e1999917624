//! Mathematical functions, each written once over [`Real`] lanes.
//!
//! A lane's value never depends on its neighbours: a mask is tested only to skip work, and every loop is bounded.

/// Evaluates the expression in a function of its own, compiled once for each type `R` however many callers it has.
macro_rules! outlined {
    ($value:expr) => {
        R::outlined(
            #[inline(always)]
            move || $value,
        )
    };
}

mod bessel;
mod bessel_order;
mod circular;
mod dual;
mod exponential;
mod fitted;
mod function;
mod gamma;
mod incomplete;
mod incomplete_beta;
mod incomplete_gamma;
mod lanes;
mod logarithm;
mod normal;
mod pair;
mod power;
mod quantile;
mod table;
#[cfg(all(feature = "cpu-accelerate", target_vendor = "apple"))]
mod vforce;

pub use crate::simd::{Mask, Real};
pub(crate) use exponential::exp2_rough;
pub use function::{Function, map_f32, map_f64};
#[allow(unused_imports)]
pub(crate) use {exponential::exp, function::PREFETCH_DISTANCE, function::evaluate, logarithm::log};
