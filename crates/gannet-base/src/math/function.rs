//! The list of functions.

use super::*;

/// Hands the list of functions to the macro `$define`.
///
/// One marked `in f64` is computed so for `f32` too, as its own `f32` form is some ulps less accurate. One marked
/// `busy` or `common` is worth more code than the others.
#[macro_export]
macro_rules! with_functions {
    ($define:ident) => {
        $define! {
            Exp = exponential::exp(x), busy;
            Exp2 = exponential::exp2(x), common;
            Expm1 = exponential::expm1(x), common;
            Log = logarithm::log(x), busy;
            Log2 = logarithm::log2(x), common;
            Log10 = logarithm::log10(x), common;
            Log1p = logarithm::log1p(x), common;
            Sin = circular::sin(x), common;
            Cos = circular::cos(x), common;
            Tan = circular::tan(x);
            Asin = circular::asin(x);
            Acos = circular::acos(x);
            Atan = circular::atan(x);
            Sinh = exponential::sinh(x);
            Cosh = exponential::cosh(x);
            Tanh = exponential::tanh(x), busy;
            Asinh = logarithm::asinh(x);
            Acosh = logarithm::acosh(x);
            Atanh = logarithm::atanh(x);
            Erf = normal::erf(x), busy;
            Sigmoid = exponential::sigmoid(x), busy;
            Softplus = logarithm::softplus(x), common;
            /// The tanh form:
            Gelu = exponential::gelu(x), busy;
            /// The derivative of the tanh form:
            GeluSlope = exponential::gelu_slope(x), common;
            GeluErf = normal::gelu_erf(x), busy;
            /// The derivative of the erf form:
            GeluErfSlope = normal::gelu_erf_slope(x), busy;
            /// With C's special cases:
            Pow = power::pow(x, y), common;
            Atan2 = circular::atan2(y, x);
            Hypot = power::hypot(x, y);
            /// C's exact remainder, with the sign of `x`:
            Fmod = power::fmod(x, y);
            Sinpi = circular::sinpi(x);
            Cospi = circular::cospi(x);
            /// The reciprocal of the cube root:
            Rcbrt = power::rcbrt(x);
            /// `x` held within `0..=1`, and 0 for NaN:
            Saturate = power::saturate(x);
            /// `x` scaled by a power of two to a size in `0.5..1`; zeros, infinities and NaN stay:
            Significand = power::significand(x);
            /// `floor(log2(|x|))`, exactly:
            Exponent = power::exponent(x);
            /// `x 2^exponent` rounded once, for a whole exponent:
            Ldexp = power::ldexp(x, exponent);
            Erfc = normal::erfc(x), common;
            Erfcx = normal::erfcx(x);
            Erfinv = quantile::erfinv(x);
            Erfcinv = quantile::erfcinv(x);
            NormCdf = normal::norm_cdf(x), common;
            LogNormCdf = normal::log_norm_cdf(x);
            InvNormCdf = quantile::inv_norm_cdf(p), busy;
            /// `exp(-x^2)`:
            Gaussian = normal::gaussian(x), common;
            /// `exp(x^2)`, given `tail = erfc(|x|)`:
            InverseGaussian = normal::inverse_gaussian(x, tail);
            NormPdf = normal::norm_pdf(x);
            /// The derivative of `log_norm_cdf`:
            LogNormCdfSlope = normal::log_norm_cdf_slope(x);
            /// The ratio of the normal tail integrated `order` times to that integrated once less, for orders 1 to 32:
            TailRatio = normal::tail_ratio(order, x) in f64;
            Gamma = gamma::gamma(x);
            /// Of the absolute value:
            LogGamma = gamma::log_gamma(x), common;
            Digamma = gamma::digamma(x), common;
            /// For a whole order from 1 on:
            Polygamma = gamma::polygamma(order, x) in f64;
            J0 = bessel::j0(x), common;
            J1 = bessel::j1(x);
            Y0 = bessel::y0(x);
            Y1 = bessel::y1(x);
            /// For a whole order within `2^31` of zero:
            Jn = bessel_order::jn(order, x) in f64;
            /// For a whole order within `2^31` of zero:
            Yn = bessel_order::yn(order, x) in f64;
            I0e = bessel::i0e(x) in f64;
            I1e = bessel::i1e(x) in f64;
            /// The size of a derivative of `i0e`, for orders up to 32:
            I0eMoment = bessel::i0e_moment(order, x) in f64;
            Gammainc = incomplete_gamma::gammainc(a, x) in f64;
            Gammaincc = incomplete_gamma::gammaincc(a, x) in f64;
            /// The derivative of `gammainc` in `a`:
            GammaincSlope = incomplete_gamma::gammainc_slope(a, x) in f64;
            /// The derivative of `gammainc` in `x`:
            GammaDensity = incomplete_gamma::gamma_density(a, x) in f64;
            Betainc = incomplete_beta::betainc(a, b, x) in f64;
            /// The derivative of `betainc` in `a`:
            BetaincSlopeA = incomplete_beta::betainc_slope_a(a, b, x) in f64;
            /// The derivative of `betainc` in `b`:
            BetaincSlopeB = incomplete_beta::betainc_slope_b(a, b, x) in f64;
            /// The derivative of `betainc` in `x`:
            BetaDensity = incomplete_beta::beta_density(a, b, x) in f64;
        }
    };
}

macro_rules! functions {
    (@is_wide) => { false };
    (@is_wide $wide:ident) => { true };
    ($($(#[$doc:meta])* $variant:ident = $module:ident::$name:ident($($arg:ident),+) $(in $wide:ident)? $(, $usage:ident)?;)*) => {
        /// A function of one to three floats that gives a float.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        pub enum Function {
            $($(#[$doc])* #[doc = concat!("`", stringify!($name($($arg),+)), "`")] $variant,)*
        }

        impl Function {
            /// Every function.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The number of arguments.
            pub fn arity(self) -> usize {
                match self {
                    $(Self::$variant => [$(stringify!($arg)),+].len(),)*
                }
            }

            /// The name in snake case.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => stringify!($name),)*
                }
            }

            /// Whether its `f32` form is some ulps less accurate than the `f64` one rounded.
            pub fn prefers_f64(self) -> bool {
                match self {
                    $(Self::$variant => functions!(@is_wide $($wide)?),)*
                }
            }

            /// The function on another back end's lanes. Arguments past its arity are ignored.
            pub fn on_lanes<R: Real>(self) -> fn([R; 3]) -> R {
                match self {
                    $(Self::$variant => |[$($arg,)+ ..]| $module::$name($($arg),+),)*
                }
            }
        }
    };
}

with_functions!(functions);

impl Function {
    /// A rough time per element, where an addition takes 1.
    pub fn cost(self) -> usize {
        use Function::*;
        match self {
            Saturate | Significand | Exponent => 2,
            Exp | Exp2 | Expm1 | Log | Tanh | Sigmoid | Erf | Gelu | GeluSlope | GeluErf | GeluErfSlope | Hypot => 5,
            Polygamma | Jn | Yn | TailRatio | I0eMoment | GammaDensity | BetaDensity => 400,
            Gammainc | Gammaincc | GammaincSlope | Betainc | BetaincSlopeA | BetaincSlopeB => 1500,
            Pow | Gamma | Digamma | I0e | I1e | LogNormCdf | J0 | J1 | Y0 | Y1 => 50,
            _ => 16,
        }
    }
}
