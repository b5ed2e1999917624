//! The list of functions, and the loop that runs one over a block.

use std::mem::MaybeUninit;

use super::{bessel, bessel_order, circular, exponential, gamma, incomplete_beta, incomplete_gamma, logarithm};
use super::{normal, power, quantile};
use crate::Dtype;
use crate::simd::{Float, Real, Twice, Vector, prefetch_vector};

/// How many bytes ahead memory is asked for, which `exp_1m` and `chain_1m` otherwise wait for.
pub(crate) const PREFETCH_DISTANCE: usize = 1024;

/// Runs `f` over `len` elements, a multiple of `V::LANES`.
///
/// # Safety
/// As for [`evaluate`], with `N` arguments.
#[inline(always)]
unsafe fn whole_vectors<V: Vector, const N: usize>(
    args: [*const V::Elem; 3],
    out: *mut V::Elem,
    len: usize,
    f: impl Fn([V; N]) -> V,
) {
    V::outlined(
        #[inline(always)]
        move || {
            let mut at = 0;
            while at < len {
                let mut lanes = [V::constant(0.0); N];
                // SAFETY: only elements below `len` are touched, and they are read before they are written.
                unsafe {
                    for arg in 0..N {
                        lanes[arg] = V::load(args[arg].add(at));
                    }
                    for arg in args {
                        prefetch_vector::<V>(arg.wrapping_add(at).wrapping_byte_add(PREFETCH_DISTANCE));
                    }
                    f(lanes).store(out.add(at));
                }
                at += V::LANES;
            }
        },
    );
}

/// Runs `f` over whole vectors and then a padded copy of the tail, with one copy of its code.
///
/// # Safety
/// As for [`evaluate`], with `N` arguments.
#[inline(always)]
unsafe fn each_vector<V: Vector, const N: usize>(
    args: &[*const V::Elem; 3],
    out: *mut V::Elem,
    len: usize,
    f: impl Fn([V; N]) -> V + Copy,
) {
    let (whole, left) = (len - len % V::LANES, len % V::LANES);
    // SAFETY: `whole + left` is `len`, and each vector of `padded` is `LANES` elements in a row.
    unsafe {
        if whole > 0 {
            whole_vectors(*args, out, whole, f);
        }
        if left > 0 {
            let mut padded = [V::constant(0.0); N];
            for arg in 0..N {
                // Spare lanes repeat an element, so that they never ask for a slower path than the others.
                let source = args[arg].add(whole);
                padded[arg] = V::select(V::first_lanes(left), V::load_partial(source, left), V::splat(*source));
            }
            let first = padded.as_mut_ptr();
            whole_vectors(
                std::array::from_fn(|arg| first.wrapping_add(arg).cast_const().cast()),
                first.cast(),
                V::LANES,
                f,
            );
            padded[0].store_partial(out.add(whole), left);
        }
    }
}

type Kernel<T> = unsafe fn(&[*const T; 3], *mut T, usize);

/// Runs an `f64` kernel of `arity` arguments on elements of either type.
///
/// # Safety
/// As for [`evaluate`].
#[inline(never)]
unsafe fn in_double<T: Float>(kernel: Kernel<f64>, arity: usize, args: &[*const T; 3], out: *mut T, len: usize) {
    const BLOCK: usize = 128;
    if T::DTYPE == Dtype::F64 {
        // SAFETY: the caller's promise, and `T` is `f64`.
        return unsafe { kernel(&args.map(|arg| arg.cast()), out.cast(), len) };
    }
    let mut space = MaybeUninit::<[[f64; BLOCK]; 3]>::uninit();
    let space = space.as_mut_ptr().cast::<f64>();
    for start in (0..len).step_by(BLOCK) {
        let count = BLOCK.min(len - start);
        // SAFETY: `start + count <= len`, and each block of `space` is written before it is read.
        unsafe {
            for (block, arg) in args[..arity].iter().enumerate() {
                (0..count).for_each(|at| space.add(block * BLOCK + at).write((*arg.add(start + at)).to_f64()));
            }
            kernel(&[0, 1, 2].map(|block| space.add(block * BLOCK).cast_const()), space, count);
            (0..count).for_each(|at| out.add(start + at).write(T::from_f64(*space.add(at))));
        }
    }
}

/// A function marked `in f64` is computed so for `f32` too: its own `f32` form is some ulps less accurate.
/// The busiest functions run on two vectors at a time, which costs compile time.
macro_rules! functions {
    (@lanes $vector:ident) => { $vector };
    (@lanes $vector:ident $wrapper:ident) => { $wrapper<$vector> };
    (@is_wide) => { false };
    (@is_wide $wide:ident) => { true };
    (@run $kernel:ident $function:ident $($args:expr),*) => { $kernel($($args),*) };
    (@run in $wide:ident $kernel:ident $function:ident $($args:expr),*) => {
        in_double($kernel::<$wide>, $function.arity(), $($args),*)
    };
    ($($(#[$doc:meta])* $variant:ident = $module:ident::$name:ident($($arg:ident),+) $(in $wide:ident)? $(, $lanes:ident)?;)*) => {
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

        $(simd! {
            #[inline(never)]
            unsafe fn $name<T, V>(args: &[*const T; 3], out: *mut T, len: usize) {
                // SAFETY: the promise of `evaluate`'s caller.
                unsafe { each_vector::<functions!(@lanes V $($lanes)?), _>(args, out, len, #[inline(always)] |[$($arg),+]| $module::$name($($arg),+)) }
            }
        })*

        /// Computes `len` values of `function` on this thread. Arguments past its arity are only prefetched, as the
        /// others are, so a caller can have memory fetched while the arithmetic runs.
        ///
        /// # Safety
        /// `len` elements are readable at each of the first `function.arity()` arguments and writable at `out`, which
        /// either equals an argument or does not overlap it.
        pub(crate) unsafe fn evaluate<T: Float>(function: Function, args: [*const T; 3], out: *mut T, len: usize) {
            // SAFETY: the caller's promise.
            unsafe {
                #[cfg(all(feature = "cpu-accelerate", target_vendor = "apple"))]
                if super::vforce::run(function, args, out, len).is_some() {
                    return;
                }
                match function {
                    $(Function::$variant => functions!(@run $(in $wide)? $name function &args, out, len),)*
                }
            }
        }
    };
}

impl Function {
    /// A rough time per element, where an addition takes 1.
    pub(crate) fn cost(self) -> usize {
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

fn map<T: Float>(function: Function, args: &[&[T]], out: &mut [T]) {
    assert!(args.len() == function.arity() && args.iter().all(|arg| arg.len() == out.len()));
    let args = [0, 1, 2].map(|at| args.get(at).map_or(std::ptr::null(), |arg| arg.as_ptr()));
    // SAFETY: the lengths were just checked, and `out` is borrowed exclusively.
    unsafe { evaluate(function, args, out.as_mut_ptr(), out.len()) }
}

/// Fills `out` with values of `function`, on this thread. Panics unless each argument has a slice as long as `out`.
pub fn map_f32(function: Function, args: &[&[f32]], out: &mut [f32]) {
    map(function, args, out);
}

/// [`map_f32`] in double precision.
pub fn map_f64(function: Function, args: &[&[f64]], out: &mut [f64]) {
    map(function, args, out);
}

functions! {
    Exp = exponential::exp(x), Twice;
    Exp2 = exponential::exp2(x);
    Expm1 = exponential::expm1(x);
    Log = logarithm::log(x), Twice;
    Log2 = logarithm::log2(x);
    Log10 = logarithm::log10(x);
    Log1p = logarithm::log1p(x);
    Sin = circular::sin(x);
    Cos = circular::cos(x);
    Tan = circular::tan(x);
    Asin = circular::asin(x);
    Acos = circular::acos(x);
    Atan = circular::atan(x);
    Sinh = exponential::sinh(x);
    Cosh = exponential::cosh(x);
    Tanh = exponential::tanh(x), Twice;
    Asinh = logarithm::asinh(x);
    Acosh = logarithm::acosh(x);
    Atanh = logarithm::atanh(x);
    Erf = normal::erf(x), Twice;
    Sigmoid = exponential::sigmoid(x), Twice;
    Softplus = logarithm::softplus(x);
    /// The tanh form:
    Gelu = exponential::gelu(x), Twice;
    /// The derivative of the tanh form:
    GeluSlope = exponential::gelu_slope(x);
    GeluErf = normal::gelu_erf(x), Twice;
    /// The derivative of the erf form:
    GeluErfSlope = normal::gelu_erf_slope(x), Twice;
    /// With C's special cases:
    Pow = power::pow(x, y);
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
    Erfc = normal::erfc(x);
    Erfcx = normal::erfcx(x);
    Erfinv = quantile::erfinv(x);
    Erfcinv = quantile::erfcinv(x);
    NormCdf = normal::norm_cdf(x);
    LogNormCdf = normal::log_norm_cdf(x);
    InvNormCdf = quantile::inv_norm_cdf(p), Twice;
    /// `exp(-x^2)`:
    Gaussian = normal::gaussian(x);
    /// `exp(x^2)`, given `tail = erfc(|x|)`:
    InverseGaussian = normal::inverse_gaussian(x, tail);
    NormPdf = normal::norm_pdf(x);
    /// The derivative of `log_norm_cdf`:
    LogNormCdfSlope = normal::log_norm_cdf_slope(x);
    /// The ratio of the normal tail integrated `order` times to that integrated once less, for orders 1 to 32:
    TailRatio = normal::tail_ratio(order, x) in f64;
    Gamma = gamma::gamma(x);
    /// Of the absolute value:
    LogGamma = gamma::log_gamma(x);
    Digamma = gamma::digamma(x);
    /// For a whole order from 1 on:
    Polygamma = gamma::polygamma(order, x) in f64;
    J0 = bessel::j0(x);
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
