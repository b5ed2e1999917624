//! The loop that runs a function over a block.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::Function;
use crate::Dtype;
use crate::simd::{Float, Real, Twice, Vector, prefetch_vector};

/// How many bytes ahead memory is asked for, which `exp_1m` and `chain_1m` otherwise wait for.
pub(crate) const PREFETCH_DISTANCE: usize = 1024;

/// Computes as many whole vectors as `len` elements hold, and returns the lanes in one.
type Kernel<T> = unsafe fn(args: &[*const T; 3], out: *mut T, len: usize) -> usize;

/// The body of a [`Kernel`].
///
/// # Safety
/// As for [`evaluate`], with `N` arguments.
#[inline(always)]
unsafe fn whole_vectors<V: Vector, const N: usize>(
    args: [*const V::Elem; 3],
    out: *mut V::Elem,
    len: usize,
    f: impl Fn([V; N]) -> V,
) -> usize {
    let (mut at, whole) = (0, len - len % V::LANES);
    while at < whole {
        // SAFETY: only elements below `len` are touched, and they are read before they are written.
        unsafe {
            let mut lanes = [V::load(args[0].add(at)); N];
            if const { N > 1 } {
                for arg in 1..N {
                    lanes[arg] = V::load(args[arg].add(at));
                }
            }
            prefetch_arguments::<V>(args, at);
            f(lanes).store(out.add(at));
        }
        at += V::LANES;
    }
    V::LANES
}

#[inline(always)]
fn prefetch_arguments<V: Vector>([a, b, c]: [*const V::Elem; 3], at: usize) {
    let ahead = at + PREFETCH_DISTANCE / size_of::<V::Elem>();
    prefetch_vector::<V>(a.wrapping_add(ahead));
    prefetch_vector::<V>(b.wrapping_add(ahead));
    prefetch_vector::<V>(c.wrapping_add(ahead));
}

/// Runs a kernel of `arity` arguments over whole vectors, and then over a padded copy of the rest.
///
/// # Safety
/// As for [`evaluate`].
#[inline(never)]
unsafe fn run<T: Float>(kernel: Kernel<T>, arity: usize, args: &[*const T; 3], out: *mut T, len: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        let lanes = kernel(args, out, len);
        // Lanes are a power of two, which spares a division.
        let left = len & (lanes - 1);
        if left > 0 {
            run_padded(kernel, lanes, &args[..arity], out, len - left..len);
        }
    }
}

simd! {
    avx512: Always,
    /// Runs a kernel of `lanes`, which are at most two vectors, on the fewer elements in `rest`.
    unsafe fn run_padded<T, V>(kernel: Kernel<T>, lanes: usize, args: &[*const T], out: *mut T, rest: Range<usize>) {
        let mut padded = MaybeUninit::<[Twice<V>; 3]>::uninit();
        let padded = padded.as_mut_ptr().cast::<Twice<V>>();
        // SAFETY: `rest` lies in the caller's arrays, and the kernel reads only the vectors that are written here.
        unsafe {
            for (number, arg) in args.iter().enumerate() {
                let source = arg.add(rest.start);
                // Spare lanes repeat an element, so that they never ask for a slower path than the others.
                let present = Twice::load_partial(source, rest.len());
                let spare = Twice::splat(*source);
                padded.add(number).write(Twice::select(Twice::<V>::first_lanes(rest.len()), present, spare));
            }
            kernel(&[padded.cast(), padded.add(1).cast(), padded.add(2).cast()], padded.cast(), lanes);
            padded.read().store_partial(out.add(rest.start), rest.len());
        }
    }
}

/// Runs an `f64` kernel of `arity` arguments on elements of either type.
///
/// # Safety
/// As for [`evaluate`].
#[inline(never)]
unsafe fn in_double<T: Float>(kernel: Kernel<f64>, arity: usize, args: &[*const T; 3], out: *mut T, len: usize) {
    const BLOCK: usize = 128;
    if T::DTYPE == Dtype::F64 {
        // SAFETY: the caller's promise, and `T` is `f64`.
        return unsafe { run(kernel, arity, &args.map(|arg| arg.cast()), out.cast(), len) };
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
            run(kernel, arity, &[space, space.add(BLOCK), space.add(2 * BLOCK)], space, count);
            (0..count).for_each(|at| out.add(start + at).write(T::from_f64(*space.add(at))));
        }
    }
}

/// The busiest functions run on two vectors at a time, and rare ones do without AVX-512, for the sake of compile time.
macro_rules! kernels {
    (@run in $wide:ident $kernel:ident $($args:expr),*) => { in_double($kernel::<$wide>, $($args),*) };
    (@run $kernel:ident $($args:expr),*) => { run($kernel, $($args),*) };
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
            unsafe fn $name<T, V>(args: &[*const T; 3], out: *mut T, len: usize) -> usize {
                // SAFETY: the promise of `evaluate`'s caller.
                unsafe {
                    whole_vectors::<kernels!(@lanes V $($wrapper)?), _>(*args, out, len, #[inline(always)] |[$($arg),+]| {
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
                    $(Function::$variant => kernels!(@run $(in $wide)? $name [$(stringify!($arg)),+].len(), &args, out, len),)*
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

    fn check_lengths<T: Copy + PartialEq + From<f32> + std::fmt::Debug>(map: Map<T>, function: Function) {
        let x: Vec<T> = (1..=64).map(|step| (step as f32 / 65.0).into()).collect();
        let first = |len: usize| {
            let mut y = vec![T::from(-7.0); len + 1];
            map(function, &vec![&x[..len]; function.arity()], &mut y[..len]);
            assert_eq!(y.pop(), Some(T::from(-7.0)), "{function:?} wrote past {len} elements");
            y
        };
        let whole = first(x.len());
        for len in 0..x.len() {
            assert_eq!(first(len), whole[..len], "{function:?}");
        }
    }

    #[test]
    fn the_last_elements_get_what_whole_vectors_get() {
        for isa in Isa::available() {
            for function in [Function::Exp, Function::Sin, Function::Tan, Function::Pow, Function::Betainc] {
                with_isa(isa, || (check_lengths(map_f32, function), check_lengths(map_f64, function)));
            }
        }
    }

    #[test]
    fn exp_does_not_depend_on_its_neighbours() {
        for isa in Isa::available() {
            with_isa(isa, || (check(map_f32, 110.0), check(map_f64, 750.0)));
        }
    }
}
