//! The operations of elementwise programs, each as a loop over a block.

use super::Opcode;
use super::places::Chain;
use crate::math;
use crate::simd::{Float, Vector};
use crate::{Dtype, Error, Result, convert};

/// A type that programs compute in.
pub(super) trait Compute: bytemuck::Pod + Send + Sync {
    const TYPE: Dtype;

    fn number(value: f64) -> Self;

    /// # Safety
    /// Each pointer is good for `len` elements. `out` is apart from each argument or equal to it.
    unsafe fn apply(opcode: Opcode, arguments: [*const Self; 3], out: *mut Self, len: usize) -> Result;

    /// Writes the value at the end of `chain`.
    ///
    /// # Safety
    /// As for [`Self::apply`], and `spare` is good for `len` elements apart from all the others.
    unsafe fn chain(chain: &Chain<Self>, out: *mut Self, len: usize, spare: *mut Self) -> Result;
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
                        Opcode::RoundToF16 => round_through(Dtype::F16, arguments[0], out, len),
                        Opcode::RoundToBF16 => round_through(Dtype::BF16, arguments[0], out, len),
                        _ => on_floats(opcode, arguments[0], arguments[1], arguments[2], out, len),
                    }
                }
                Ok(())
            }

            #[inline]
            unsafe fn chain(chain: &Chain<Self>, out: *mut Self, len: usize, _: *mut Self) -> Result {
                // SAFETY: the caller's promise.
                unsafe { chain_floats(chain, out, len) };
                Ok(())
            }
        }
    )*};
}

float_compute!(f32, f64);

unsafe fn round_through<T: Float>(half: Dtype, source: *const T, out: *mut T, len: usize) {
    let mut halves = [0u16; 256];
    for start in (0..len).step_by(halves.len()) {
        let len = halves.len().min(len - start);
        // SAFETY: the piece lies inside the caller's `len` elements, and fits `halves`.
        unsafe {
            convert::run(source.add(start).cast(), T::DTYPE, halves.as_mut_ptr().cast(), half, len);
            convert::run(halves.as_ptr().cast(), half, out.add(start).cast(), T::DTYPE, len);
        }
    }
}

/// Applies `f` to every vector. Loads that it does not use are optimised away.
#[inline(always)]
unsafe fn each<V: Vector>([a, b, c]: [*const V::Elem; 3], out: *mut V::Elem, len: usize, f: impl Fn(V, V, V) -> V) {
    let mut at = 0;
    // SAFETY: every access is below `len`, and each vector is read before its place is written.
    unsafe {
        while at + 4 * V::LANES <= len {
            for _ in 0..4 {
                f(V::load(a.add(at)), V::load(b.add(at)), V::load(c.add(at))).store(out.add(at));
                at += V::LANES;
            }
        }
        while at < len {
            let n = V::LANES.min(len - at);
            f(V::load_partial(a.add(at), n), V::load_partial(b.add(at), n), V::load_partial(c.add(at), n))
                .store_partial(out.add(at), n);
            at += V::LANES;
        }
    }
}

/// Matches `$opcode` against those that [`Opcode::links`], handing `$with!` each one's function, and then the `$rest`.
macro_rules! match_links {
    ($opcode:expr, $v:ident, $with:ident, $($rest:tt)*) => {{
        let zero = $v::constant(0.0);
        match $opcode {
            Opcode::Neg => $with!(unordered |a: $v, _: $v| -a),
            Opcode::Relu => $with!(unordered |a: $v, _: $v| zero.max(a)),
            Opcode::Add => $with!(unordered |a: $v, b: $v| a + b),
            Opcode::Sub => $with!(ordered |a: $v, b: $v| a - b),
            Opcode::Mul => $with!(unordered |a: $v, b: $v| a * b),
            Opcode::Div => $with!(ordered |a: $v, b: $v| a / b),
            Opcode::Chain => $with!(unordered |a: $v, b: $v| $v::select(a.eq(zero) | b.eq(zero), zero, a * b)),
            Opcode::WherePositive => $with!(ordered |a: $v, b: $v| $v::select(b.le(zero), zero, a)),
            $($rest)*
        }
    }};
}

simd! {
    avx512: Always,
    #[inline(always)]
    unsafe fn on_floats<T, V>(opcode: Opcode, a: *const T, b: *const T, c: *const T, out: *mut T, len: usize) {
        let (zero, one) = (V::constant(0.0), V::constant(1.0));
        macro_rules! with {
            ($f:expr) => {
                // SAFETY: the caller's promise.
                unsafe { each::<V>([a, b, c], out, len, $f) }
            };
        }
        macro_rules! with_two {
            ($order:ident $f:expr) => {{
                let f = $f;
                with!(|a, b, _| f(a, b))
            }};
        }
        match_links!(opcode, V, with_two,
            Opcode::Abs => with!(|a, _, _| a.abs()),
            Opcode::Sign => with!(|a, _, _| V::select(a.abs().gt(zero), one.copysign(a), a)),
            Opcode::Sqrt => with!(|a, _, _| a.sqrt()),
            Opcode::Floor => with!(|a, _, _| a.floor()),
            Opcode::Ceil => with!(|a, _, _| a.ceil()),
            Opcode::Round => with!(|a, _, _| a.round()),
            Opcode::Trunc => with!(|a, _, _| a.trunc()),
            Opcode::Maximum => with!(|a, b, _| V::select(a.is_nan(), a, a.max(b))),
            Opcode::Minimum => with!(|a, b, _| V::select(a.is_nan(), a, a.min(b))),
            Opcode::Eq => with!(|a, b, _| V::select(a.eq(b), one, zero)),
            Opcode::Ne => with!(|a, b, _| V::select(a.eq(b), zero, one)),
            Opcode::Lt => with!(|a, b, _| V::select(a.lt(b), one, zero)),
            Opcode::Le => with!(|a, b, _| V::select(a.le(b), one, zero)),
            Opcode::Select => with!(|a, b, c| V::select(a.eq(zero), c, b)),
            Opcode::Math(_) | Opcode::RoundToF16 | Opcode::RoundToBF16 => unreachable!("handled by the caller"),
        )
    }
}

/// Vectors carried along a chain together, which share the cost of choosing each link's instructions.
const CARRIED: usize = 8;

simd! {
    avx512: Always,
    unsafe fn chain_floats<T, V>(chain: &Chain<T>, out: *mut T, len: usize) {
        let (first, links) = (chain.block_of(chain.first), chain.links);
        // `$load` gives vector `i` of an operand.
        macro_rules! carry {
            ($count:expr, $load:expr) => {{
                let (load, mut carried) = ($load, [V::constant(0.0); $count]);
                for (i, vector) in carried.iter_mut().enumerate() {
                    *vector = load(first, i);
                }
                for link in links {
                    let other = chain.block_of(link.other);
                    macro_rules! with {
                        (unordered $f:expr) => {{
                            let f = $f;
                            for (i, vector) in carried.iter_mut().enumerate() {
                                *vector = f(*vector, load(other, i));
                            }
                        }};
                        (ordered $f:expr) => {{
                            let f = $f;
                            match link.swapped {
                                true => with!(unordered |a, b| f(b, a)),
                                false => with!(unordered f),
                            }
                        }};
                    }
                    match_links!(link.opcode, V, with, _ => unreachable!("it is no link"));
                }
                carried
            }};
        }
        let mut at = 0;
        // SAFETY: every access is below `len`, and each vector is read before its place is written.
        unsafe {
            while at + CARRIED * V::LANES <= len {
                let carried = carry!(CARRIED, |from: *const T, i: usize| V::load(from.add(at + i * V::LANES)));
                for vector in carried {
                    vector.store(out.add(at));
                    at += V::LANES;
                }
            }
            while at < len {
                let n = V::LANES.min(len - at);
                carry!(1, |from: *const T, _: usize| V::load_partial(from.add(at), n))[0].store_partial(out.add(at), n);
                at += V::LANES;
            }
        }
    }
}

impl Compute for i64 {
    const TYPE: Dtype = Dtype::I64;

    fn number(value: f64) -> Self {
        value as i64
    }

    unsafe fn apply(opcode: Opcode, [a, b, c]: [*const Self; 3], out: *mut Self, len: usize) -> Result {
        // SAFETY: the caller's promise.
        unsafe { on_integers::<f32>(opcode, a, b, c, out, len) }
    }

    unsafe fn chain(chain: &Chain<Self>, out: *mut Self, len: usize, spare: *mut Self) -> Result {
        let (mut carried, links) = (chain.block_of(chain.first), chain.links);
        for (number, link) in links.iter().enumerate() {
            let (other, result) = (chain.block_of(link.other), if number + 1 < links.len() { spare } else { out });
            let [a, b] = if link.swapped { [other, carried] } else { [carried, other] };
            // SAFETY: the caller's promise.
            unsafe { Self::apply(link.opcode, [a, b, a], result, len)? };
            carried = result;
        }
        Ok(())
    }
}

simd! {
    /// The compiler vectorises these loops for each instruction set.
    unsafe fn on_integers<T, V>(opcode: Opcode, a: *const i64, b: *const i64, c: *const i64, out: *mut i64, len: usize) -> Result {
        macro_rules! with {
            ($f:expr) => {{
                let f: fn(i64, i64, i64) -> i64 = $f;
                // SAFETY: the caller's promise; each element is read before its place is written.
                (0..len).for_each(|i| unsafe { *out.add(i) = f(*a.add(i), *b.add(i), *c.add(i)) })
            }};
        }
        match opcode {
            Opcode::Neg => with!(|a, _, _| a.wrapping_neg()),
            Opcode::Abs => with!(|a, _, _| a.wrapping_abs()),
            Opcode::Sign => with!(|a, _, _| a.signum()),
            Opcode::Floor | Opcode::Ceil | Opcode::Round | Opcode::Trunc => with!(|a, _, _| a),
            Opcode::Relu => with!(|a, _, _| a.max(0)),
            Opcode::Add => with!(|a, b, _| a.wrapping_add(b)),
            Opcode::Sub => with!(|a, b, _| a.wrapping_sub(b)),
            Opcode::Mul | Opcode::Chain => with!(|a, b, _| a.wrapping_mul(b)),
            // SAFETY: `b` is good for `len` elements.
            Opcode::Div if (0..len).any(|i| unsafe { *b.add(i) } == 0) => return Err(Error::Domain("integer division by zero")),
            Opcode::Div => with!(|a, b, _| a.wrapping_div(b) - i64::from(a.wrapping_rem(b) != 0 && (a < 0) != (b < 0))),
            Opcode::Maximum => with!(|a, b, _| a.max(b)),
            Opcode::Minimum => with!(|a, b, _| a.min(b)),
            Opcode::WherePositive => with!(|a, b, _| if b > 0 { a } else { 0 }),
            Opcode::Eq => with!(|a, b, _| (a == b).into()),
            Opcode::Ne => with!(|a, b, _| (a != b).into()),
            Opcode::Lt => with!(|a, b, _| (a < b).into()),
            Opcode::Le => with!(|a, b, _| (a <= b).into()),
            Opcode::Select => with!(|a, b, c| if a != 0 { b } else { c }),
            Opcode::Sqrt | Opcode::Math(_) | Opcode::RoundToF16 | Opcode::RoundToBF16 => {
                return Err(Error::Domain("this function needs floats"));
            }
        }
        Ok(())
    }
}
