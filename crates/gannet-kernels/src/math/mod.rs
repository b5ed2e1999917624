//! The mathematical functions on the processor's vectors.

mod function;
#[cfg(all(feature = "cpu-accelerate", target_vendor = "apple"))]
mod vforce;

pub(crate) use function::{PREFETCH_DISTANCE, evaluate};
pub use function::{map_f32, map_f64};
pub(crate) use gannet_base::math::exponential::{exp, exp2_rough, sigmoid, tanh};
pub(crate) use gannet_base::math::logarithm::log;
pub use gannet_base::math::{Function, Mask, Real};
