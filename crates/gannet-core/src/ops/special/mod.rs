//! Special functions, accurate in their tails. `docs/accuracy.md` has the measured errors.

mod derivative;

use std::sync::LazyLock;

use gannet_base::dtype::{Class, properties};
use gannet_kernels::map::{Builder, Opcode};
use gannet_kernels::math::Function::{self, *};

use super::elementwise::{Formula, Typing};
use crate::{Dtype, Result, Tensor};
pub(super) use derivative::slope;

elementwise! {
    /// `sin(π self)`, exact at multiples of a half.
    Floats fn sinpi(x) = x.call(Sinpi);
    /// `cos(π self)`, exact at multiples of a half.
    Floats fn cospi(x) = x.call(Cospi);
    /// The reciprocal of the cube root.
    Floats fn rcbrt(x) = x.call(Rcbrt);
    /// `self` limited to `0..=1`, and 0 for NaN.
    Floats fn saturate(x) = x.call(Saturate);

    /// The complementary error function, `1 - erf(self)`.
    Floats fn erfc(x) = x.call(Erfc);
    /// The scaled complementary error function, `exp(self²) erfc(self)`.
    Floats fn erfcx(x) = x.call(Erfcx);
    /// The inverse of [`Self::erf`].
    Floats fn erfinv(x) = x.call(Erfinv);
    /// The inverse of [`Self::erfc`].
    Floats fn erfcinv(x) = x.call(Erfcinv);
    /// The distribution function of the standard normal.
    Floats fn norm_cdf(x) = x.call(NormCdf);
    /// The logarithm of [`Self::norm_cdf`], finite far below where that underflows.
    Floats fn log_norm_cdf(x) = x.call(LogNormCdf);
    /// The inverse of [`Self::norm_cdf`].
    Floats fn inv_norm_cdf(x) = x.call(InvNormCdf);

    /// The gamma function: NaN at negative whole numbers.
    Floats fn gamma(x) = x.call(Gamma);
    /// The logarithm of the absolute value of [`Self::gamma`].
    Floats fn log_gamma(x) = x.call(LogGamma);
    /// The derivative of [`Self::log_gamma`].
    Floats fn digamma(x) = x.call(Digamma);

    /// The Bessel function of the first kind of order 0.
    Floats fn j0(x) = x.call(J0);
    /// The Bessel function of the first kind of order 1.
    Floats fn j1(x) = x.call(J1);
    /// The Bessel function of the second kind of order 0.
    Floats fn y0(x) = x.call(Y0);
    /// The Bessel function of the second kind of order 1.
    Floats fn y1(x) = x.call(Y1);
    /// The modified Bessel function of order 0, times `exp(-|self|)`.
    Floats fn i0e(x) = x.call(I0e);
    /// The modified Bessel function of order 1, times `exp(-|self|)`.
    Floats fn i1e(x) = x.call(I1e);

    /// The regularised lower incomplete gamma function of shape `self` at `x`, broadcast.
    ///
    /// It can be differentiated once in the shape, and any number of times in `x`.
    Floats fn gammainc(a, x) = a.call_with(Gammainc, &[x]);
    /// `1 - self.gammainc(x)`, accurate where that is small.
    Floats fn gammaincc(a, x) = a.call_with(Gammaincc, &[x]);
    /// The regularised incomplete beta function of shapes `self` and `b` at `x`, broadcast.
    ///
    /// It can be differentiated once in either shape, and any number of times in `x`.
    ///
    /// ```
    /// # use gannet_core::{Tensor, autograd::grad};
    /// let number = |value: f64| Tensor::from_slice(&[], &[value]);
    /// let a = number(2.0)?.with_requires_grad();
    /// // With b = 1 this is x^a.
    /// let probability = a.betainc(&number(1.0)?, &number(0.5)?)?;
    /// let slope = grad(&probability, &[&a])?[0].to_vec::<f64>()?[0];
    /// assert!((slope - 0.25 * 0.5f64.ln()).abs() < 1e-15);
    /// # Ok::<(), gannet_core::Error>(())
    /// ```
    Floats fn betainc(a, b, x) = a.call_with(Betainc, &[b, x]);
}

/// `function` of as many float tensors as it takes. It may be one that only derivatives use, and no method has.
#[track_caller]
pub fn call_function(function: Function, inputs: &[&Tensor]) -> Result<Tensor> {
    static FORMULAS: LazyLock<Vec<Formula>> = LazyLock::new(|| {
        let formula = |&function: &Function| {
            let builder = Builder::default();
            let arguments: Vec<_> = (0..function.arity()).map(|index| builder.input(index)).collect();
            Formula::new(function.name(), builder.finish(&[builder.apply(Opcode::Math(function), &arguments)]))
        };
        Function::ALL.iter().map(formula).collect()
    });
    let (arity, given) = (function.arity(), inputs.len());
    ensure!(given == arity, Shape, function.name(), "it takes {arity} tensors, not {given}");
    FORMULAS[function as usize].checked(Typing::Floats, inputs, &[])
}

/// What [`Tensor::ldexp`] takes: an `i32`, or a reference to a tensor of integers.
pub trait Exponents: sealed::Scale {}

impl Exponents for i32 {}
impl Exponents for &Tensor {}

mod sealed {
    use super::*;

    pub trait Scale {
        #[track_caller]
        fn scale(self, x: &Tensor) -> Result<Tensor>;
    }

    impl Scale for i32 {
        fn scale(self, x: &Tensor) -> Result<Tensor> {
            formula!("ldexp", |x; n| x.call_with(Ldexp, &[n])).checked(Typing::Floats, &[x], &[self.into()])
        }
    }

    impl Scale for &Tensor {
        fn scale(self, x: &Tensor) -> Result<Tensor> {
            x.expect_float("ldexp")?;
            let dtype = self.dtype();
            let whole = properties(dtype).class == Class::Integer;
            ensure!(whole, Dtype, "ldexp", "the exponents {:?} are {dtype}, not integers", self.sizes());
            formula!("ldexp", |x, n| x.call_with(Ldexp, &[n])).apply(&[x, &self.cast(Dtype::F32)?], &[], x.dtype())
        }
    }
}

/// A Bessel function's order as its kernel takes it: NaN where the result is.
pub(crate) fn bessel_order(order: i32) -> f64 {
    if order < 0 { f64::NAN } else { order.into() }
}

impl Tensor {
    /// [`Self::sinpi`] and [`Self::cospi`].
    #[track_caller]
    pub fn sincospi(&self) -> Result<(Self, Self)> {
        self.expect_float("sincospi")?;
        Ok((self.sinpi()?, self.cospi()?))
    }

    /// The derivative of [`Self::digamma`] of this order.
    #[track_caller]
    pub fn polygamma(&self, order: u32) -> Result<Self> {
        match order {
            0 => formula!("polygamma", |x| x.call(Digamma)).checked(Typing::Floats, &[self], &[]),
            _ => self.of_order(formula!("polygamma", |x; n| n.call_with(Polygamma, &[x])), order.into()),
        }
    }

    /// The Bessel function of the first kind. A negative order gives NaN.
    #[track_caller]
    pub fn jn(&self, order: i32) -> Result<Self> {
        self.of_order(formula!("jn", |x; n| n.call_with(Jn, &[x])), bessel_order(order))
    }

    /// The Bessel function of the second kind. A negative order gives NaN.
    #[track_caller]
    pub fn yn(&self, order: i32) -> Result<Self> {
        self.of_order(formula!("yn", |x; n| n.call_with(Yn, &[x])), bessel_order(order))
    }

    #[track_caller]
    fn of_order(&self, formula: &'static Formula, order: f64) -> Result<Self> {
        // Computing in `f32` would round such an order, or the neighbours that its derivatives use.
        if order > f64::from(1 << 23) && self.dtype().is_float() {
            return formula.apply(&[&self.cast(Dtype::F64)?], &[order], self.dtype());
        }
        formula.checked(Typing::Floats, &[self], &[order])
    }

    /// A significand of size `0.5..1` and an `I32` exponent, with `self = significand * 2^exponent`. Zeros,
    /// infinities and NaN are their own significand, with exponent 0.
    #[track_caller]
    pub fn frexp(&self) -> Result<(Self, Self)> {
        let significand = formula!("frexp", |x| x.call(Significand)).checked(Typing::Floats, &[self], &[])?;
        let exponent =
            formula!("frexp", |x| x.call(Exponent).abs().lt(f64::INFINITY).select(x.call(Exponent) + 1.0, 0.0));
        Ok((significand, exponent.apply(&[self], &[], Dtype::I32)?))
    }

    /// `floor(log2(|self|))` as `I32`. Zero and NaN give `i32::MIN`, and infinities `i32::MAX`.
    #[track_caller]
    pub fn unbiased_exp(&self) -> Result<Self> {
        self.expect_float("unbiased_exp")?;
        let formula = formula!("unbiased_exp", |x| x.eq(x).select(x.call(Exponent), f64::NEG_INFINITY));
        formula.apply(&[self], &[], Dtype::I32)
    }

    /// `self * 2^exponents`, rounded once. The exponents are one `i32`, or a tensor of integers that broadcasts.
    #[track_caller]
    pub fn ldexp(&self, exponents: impl Exponents) -> Result<Self> {
        exponents.scale(self)
    }

    /// The same as [`Self::ldexp`].
    #[track_caller]
    pub fn scale_by_n(&self, exponents: impl Exponents) -> Result<Self> {
        exponents.scale(self).map_err(|error| error.in_op("scale_by_n"))
    }
}
