//! The operations of elementwise programs on floats.

use super::Opcode;
use super::chains::chain_floats;
use super::places::Chains;
use crate::math;
use crate::simd::{Float, Vector};
use crate::{Dtype, Result, convert};

/// A type that programs compute in.
pub(super) trait Compute: bytemuck::Pod + Send + Sync {
    const TYPE: Dtype;

    fn number(value: f64) -> Self;

    /// # Safety
    /// Each pointer is good for `len` elements. `out` is apart from each argument or equal to it. For floats, the opcode
    /// [`runs_alone`].
    unsafe fn apply(opcode: Opcode, arguments: [*const Self; 3], out: *mut Self, len: usize) -> Result;

    /// Writes the value at the end of each chain.
    ///
    /// # Safety
    /// As for [`Self::apply`], and `spare` is good for `len` elements apart from all the others.
    unsafe fn chains(chains: &Chains<Self>, len: usize, spare: *mut Self) -> Result;
}

macro_rules! float_compute {
    ($($type:ty),*) => {$(
        impl Compute for $type {
            const TYPE: Dtype = <$type>::DTYPE;

            fn number(value: f64) -> Self {
                value as $type
            }

            #[inline(always)]
            unsafe fn apply(opcode: Opcode, arguments: [*const Self; 3], out: *mut Self, len: usize) -> Result {
                // SAFETY: the caller's promise is what each of these asks.
                unsafe {
                    match opcode {
                        Opcode::Math(function) => math::evaluate(function, arguments, out, len),
                        Opcode::RoundToF16 => round_to_f16(arguments[0], out, len),
                        _ => on_floats(opcode, arguments[0], arguments[1], out, len),
                    }
                }
                Ok(())
            }

            #[inline]
            unsafe fn chains(chains: &Chains<Self>, len: usize, _: *mut Self) -> Result {
                // SAFETY: the caller's promise.
                unsafe { chain_floats(chains, len) };
                Ok(())
            }
        }
    )*};
}

float_compute!(f32, f64);

unsafe fn round_to_f16<T: Float>(source: *const T, out: *mut T, len: usize) {
    let mut halves = [0u16; 256];
    for start in (0..len).step_by(halves.len()) {
        let len = halves.len().min(len - start);
        // SAFETY: the piece lies inside the caller's `len` elements, and fits `halves`.
        unsafe {
            convert::run(source.add(start).cast(), T::DTYPE, halves.as_mut_ptr().cast(), Dtype::F16, len);
            convert::run(halves.as_ptr().cast(), Dtype::F16, out.add(start).cast(), T::DTYPE, len);
        }
    }
}

/// Applies `f` to every vector. Loads that it does not use are optimised away.
#[inline(always)]
unsafe fn each<V: Vector>([a, b]: [*const V::Elem; 2], out: *mut V::Elem, len: usize, f: impl Fn(V, V) -> V) {
    let mut at = 0;
    // SAFETY: every access is below `len`, and each vector is read before its place is written.
    unsafe {
        while at + 4 * V::LANES <= len {
            for _ in 0..4 {
                f(V::load(a.add(at)), V::load(b.add(at))).store(out.add(at));
                at += V::LANES;
            }
        }
        while at < len {
            let n = V::LANES.min(len - at);
            f(V::load_partial(a.add(at), n), V::load_partial(b.add(at), n)).store_partial(out.add(at), n);
            at += V::LANES;
        }
    }
}

/// Whether an opcode on floats has a loop of its own. The others are only ever links.
pub(super) fn runs_alone(opcode: Opcode) -> bool {
    use Opcode::*;
    !opcode.links() || matches!(opcode, Relu | Add | Sub | Mul | Div | WherePositive)
}

/// Matches `$opcode` against the links that [`runs_alone`], handing `$with!` each one's function, and then the `$rest`.
macro_rules! match_commonest {
    ($opcode:expr, $v:ident, $with:ident, $($rest:tt)*) => {{
        let zero = $v::constant(0.0);
        match $opcode {
            Opcode::Relu => $with!(unordered |a: $v, _: $v| zero.max(a)),
            Opcode::Add => $with!(unordered |a: $v, b: $v| a + b),
            Opcode::Sub => $with!(ordered |a: $v, b: $v| a - b),
            Opcode::Mul => $with!(unordered |a: $v, b: $v| a * b),
            Opcode::Div => $with!(ordered |a: $v, b: $v| a / b),
            Opcode::WherePositive => $with!(ordered |a: $v, b: $v| $v::select(b.le(zero), zero, a)),
            $($rest)*
        }
    }};
}
pub(super) use match_commonest;

simd! {
    avx512: Always,
    #[inline(always)]
    unsafe fn on_floats<T, V>(opcode: Opcode, a: *const T, b: *const T, out: *mut T, len: usize) {
        macro_rules! with {
            ($order:ident $f:expr) => {
                // SAFETY: the caller's promise.
                unsafe { each::<V>([a, b], out, len, $f) }
            };
        }
        match_commonest!(opcode, V, with, _ => unreachable!("it does not run alone"))
    }
}
