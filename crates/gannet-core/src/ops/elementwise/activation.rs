//! Activation functions. All of them pass NaN on.

use gannet_kernels::map::Expr;
use gannet_kernels::math::Function::{Expm1, Gelu, GeluErf, Sigmoid, Softplus, Tanh};

fn hard_sigmoid(x: Expr) -> Expr {
    x.le(-3.0).select(0.0, x.ge(3.0).select(1.0, (x + 3.0) / 6.0))
}

elementwise! {
    /// `max(self, 0)`. Its gradient at 0 is 0.
    ///
    /// ```
    /// assert_eq!(gannet::from_slice_f32(&[-1.0, 2.0], &[2])?.relu()?.to_vec_f32()?, [0.0, 2.0]);
    /// # Ok::<(), gannet::Error>(())
    /// ```
    Reals fn relu(x) = x.relu();
    /// `self` where positive, else `slope * self`.
    Floats fn leaky_relu(x; slope) = x.gt(0.0).select(x, x * slope);
    /// `self` where positive, else `alpha * (e^self - 1)`.
    Floats fn elu(x; alpha) = x.gt(0.0).select(x, x.call(Expm1) * alpha);
    /// `1 / (1 + e^-self)`.
    Analytic fn sigmoid(x) = x.call(Sigmoid);
    /// `log(sigmoid(self))` without underflow.
    Floats fn log_sigmoid(x) = -(-x).call(Softplus);
    /// `self * sigmoid(self)`.
    Floats fn silu(x) = x * x.call(Sigmoid);
    /// GELU in its tanh approximation.
    Floats fn gelu(x) = x.call(Gelu);
    /// The exact GELU: `self * Φ(self)`.
    Floats fn gelu_erf(x) = x.call(GeluErf);
    /// `log(1 + e^self)`, with no threshold.
    Floats fn softplus(x) = x.call(Softplus);
    /// `self / (1 + |self|)`.
    Floats fn softsign(x) = x / (x.abs() + 1.0);
    /// `self * tanh(softplus(self))`.
    Floats fn mish(x) = x * x.call(Softplus).call(Tanh);
    /// `(self + 3) / 6`, limited to `0..=1`.
    Floats fn hard_sigmoid(x) = hard_sigmoid(x);
    /// `self * hard_sigmoid(self)`.
    Floats fn hard_swish(x) = x * hard_sigmoid(x);
}
