//! What most programs need: `use gannet::prelude::*;`.

#[doc(no_inline)]
pub use crate::{Device, Dtype, Generator, Reduce, Result, Tensor, TensorExt, Var, s};
#[doc(no_inline)]
pub use crate::{add, cat, cross_entropy, gated_scan, gelu, linear, matmul, mse_loss, relu, rms_norm};
#[doc(no_inline)]
pub use crate::{arange_f32, from_slice_f32, randn_f32, zeros};
#[doc(no_inline)]
pub use crate::{backward, detach, grad, no_grad, stop_gradient};
#[doc(no_inline)]
pub use crate::{sigmoid, softmax, sum, tanh};
