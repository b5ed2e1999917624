//! Elementary functions. Outside its domain each gives what IEEE 754 does; on complex numbers, the principal value.

use gannet_kernels::math::Function::*;

elementwise! {
    /// `e^self`.
    Analytic fn exp(x) = x.call(Exp);
    /// `2^self`.
    Analytic fn exp2(x) = x.call(Exp2);
    /// `e^self - 1`, accurate near 0.
    Analytic fn expm1(x) = x.call(Expm1);
    /// The natural logarithm.
    ///
    /// ```
    /// assert_eq!(gannet::from_slice_f32(&[1.0, 0.0, -1.0], &[3])?.log()?.to_string(), "[  0. -inf  nan]");
    /// # Ok::<(), gannet::Error>(())
    /// ```
    Analytic fn log(x) = x.call(Log);
    /// The logarithm to base 2.
    Analytic fn log2(x) = x.call(Log2);
    /// The logarithm to base 10.
    Analytic fn log10(x) = x.call(Log10);
    /// `log(1 + self)`, accurate near 0.
    Analytic fn log1p(x) = x.call(Log1p);
    /// The sine.
    Analytic fn sin(x) = x.call(Sin);
    /// The cosine.
    Analytic fn cos(x) = x.call(Cos);
    /// The tangent.
    Analytic fn tan(x) = x.call(Tan);
    /// The inverse sine.
    Analytic fn asin(x) = x.call(Asin);
    /// The inverse cosine.
    Analytic fn acos(x) = x.call(Acos);
    /// The inverse tangent.
    Analytic fn atan(x) = x.call(Atan);
    /// The hyperbolic sine.
    Analytic fn sinh(x) = x.call(Sinh);
    /// The hyperbolic cosine.
    Analytic fn cosh(x) = x.call(Cosh);
    /// The hyperbolic tangent.
    Analytic fn tanh(x) = x.call(Tanh);
    /// The inverse hyperbolic sine.
    Analytic fn asinh(x) = x.call(Asinh);
    /// The inverse hyperbolic cosine.
    Analytic fn acosh(x) = x.call(Acosh);
    /// The inverse hyperbolic tangent.
    Analytic fn atanh(x) = x.call(Atanh);
    /// The error function.
    Floats fn erf(x) = x.call(Erf);

    /// The angle of the point `(x, self)`, in `-π..=π`.
    Floats fn atan2(y, x) = y.call_with(Atan2, &[x]);
    /// `sqrt(self² + other²)` without overflow.
    Floats fn hypot(x, other) = x.call_with(Hypot, &[other]);
    /// `log(e^self + e^other)` without overflow.
    Floats fn logaddexp(x, other) = {
        // Each branch is smooth, so derivatives of every order are right where the two are equal.
        let (high, low) = (x.gt(other).select(x, other), x.gt(other).select(other, x));
        let same_infinity = high.eq(low) * high.abs().eq(f64::INFINITY);
        high + same_infinity.select(0.0, low - high).call(Softplus)
    };
}
