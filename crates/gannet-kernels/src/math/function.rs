//! The loop that runs a function over a block.

use std::mem::MaybeUninit;

use super::Function;
use crate::Dtype;
use crate::simd::{Float, Twice, Vector, prefetch_vector};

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

/// The busiest functions run on two vectors at a time, and rare ones do without AVX-512, for the sake of compile time.
macro_rules! kernels {
    (@run $kernel:ident $function:ident $($args:expr),*) => { $kernel($($args),*) };
    (@run in $wide:ident $kernel:ident $function:ident $($args:expr),*) => {
        in_double($kernel::<$wide>, $function.arity(), $($args),*)
    };
    (@usage busy $($rest:tt)*) => { kernels!(@define Always [Twice] $($rest)*); };
    (@usage common $($rest:tt)*) => { kernels!(@define Always [] $($rest)*); };
    (@usage rare $($rest:tt)*) => { kernels!(@define Never [] $($rest)*); };
    (@choose [$usage:ident] $($rest:tt)*) => { kernels!(@usage $usage $($rest)*); };
    (@choose [] $($rest:tt)*) => { kernels!(@usage rare $($rest)*); };
    (@lanes $vector:ident) => { $vector };
    (@lanes $vector:ident $wrapper:ident) => { $wrapper<$vector> };
    (@define $avx512:ident [$($wrapper:ident)?] $module:ident $name:ident $($arg:ident)+) => {
        simd! {
            avx512: $avx512,
            #[inline(never)]
            unsafe fn $name<T, V>(args: &[*const T; 3], out: *mut T, len: usize) {
                // SAFETY: the promise of `evaluate`'s caller.
                unsafe {
                    each_vector::<kernels!(@lanes V $($wrapper)?), _>(args, out, len, #[inline(always)] |[$($arg),+]| {
                        gannet_base::math::$module::$name($($arg),+)
                    })
                }
            }
        }
    };
    ($($(#[$doc:meta])* $variant:ident = $module:ident::$name:ident($($arg:ident),+) $(in $wide:ident)? $(, $usage:ident)?;)*) => {
        $(kernels!(@choose [$($usage)?] $module $name $($arg)+);)*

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
                    $(Function::$variant => kernels!(@run $(in $wide)? $name function &args, out, len),)*
                }
            }
        }
    };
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

gannet_base::with_functions!(kernels);

#[cfg(test)]
mod tests {
    use crate::math::{Function, map_f32, map_f64};
    use crate::settings::{Isa, with_isa};

    type Map<T> = fn(Function, &[&[T]], &mut [T]);

    fn check<T: Copy + PartialEq + From<f32>>(map: Map<T>, limit: f32) {
        let alone: Vec<T> = (-20_000..=20_000).map(|step| (step as f32 * limit / 20_000.0).into()).collect();
        let beside_huge: Vec<T> = alone.iter().flat_map(|&x| [x, 1e4.into()]).collect();
        let [alone, beside_huge] = [alone, beside_huge].map(|x| {
            let mut y = x.clone();
            map(Function::Exp, &[&x], &mut y);
            y
        });
        assert!(alone.iter().eq(beside_huge.iter().step_by(2)));
    }

    #[test]
    fn exp_does_not_depend_on_its_neighbours() {
        for isa in Isa::available() {
            with_isa(isa, || (check(map_f32, 110.0), check(map_f64, 750.0)));
        }
    }
}
