//! The operations of elementwise programs on floats.

use super::Opcode;
use super::places::Chains;
use crate::math;
use crate::simd::{Cache, Float, MAX_LANES, Vector, prefetch};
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

#[inline(always)]
fn rounded_to_bf16<V: Vector>(vector: V) -> V {
    #[cfg(target_arch = "x86_64")]
    if const { !V::DOUBLE && size_of::<V>() >= 32 } {
        use std::arch::x86_64::*;
        use std::mem::transmute_copy as cast;
        macro_rules! with {
            ($add:ident, $shift:ident) => {
                // SAFETY: the sizes match, and a vector exists only where its instructions do.
                unsafe {
                    let odd = cast::<_, V>(&$shift::<16>(cast(&vector))).and(V::from_bits(1));
                    cast(&$add($add(cast(&vector), cast(&odd)), cast(&V::from_bits(0x7fff))))
                }
            };
        }
        let raised: V = if size_of::<V>() == 64 {
            with!(_mm512_add_epi32, _mm512_srli_epi32)
        } else {
            with!(_mm256_add_epi32, _mm256_srli_epi32)
        };
        return V::select(vector.is_nan(), vector.or(V::from_bits(0x0040_0000)), raised).and(V::from_bits(0xffff_0000));
    }
    let mut lanes = [V::Elem::ZERO; MAX_LANES];
    vector.write(&mut lanes, 0);
    round_each_to_bf16(&mut lanes[..V::LANES]);
    V::read(&lanes, 0)
}

#[inline(never)]
fn round_each_to_bf16<T: Float>(values: &mut [T]) {
    for value in values {
        *value = T::from_f64(f32::from_bits(convert::bf16_bits(value.to_f64() as f32)).into());
    }
}

/// Vectors carried along a chain together, which share the cost of choosing each link's instructions.
const CARRIED: usize = 8;

simd! {
    avx512: Always,
    unsafe fn chain_floats<T, V>(chains: &Chains<T>, len: usize) {
        let (zero, one) = (V::constant(0.0), V::constant(1.0));
        // Each `$i` numbers a vector, which `$load` gives of a block and `$store` writes. Written as loops, they would
        // not all stay in registers.
        macro_rules! carry {
            ([$($i:literal)*], $load:expr, $store:expr) => {
                for (first, links, result) in chains.iter() {
                    let (load, store, first) = ($load, $store, chains.block_of(first));
                    let mut carried = [$(load(first, $i)),*];
                    for link in links {
                        let other = chains.block_of(link.others[0]);
                        macro_rules! with {
                            (unordered $f:expr) => {{
                                let f = $f;
                                $(carried[$i] = f(carried[$i], load(other, $i));)*
                            }};
                            (ordered $f:expr) => {{
                                let f = $f;
                                if link.side == 0 { with!(unordered f) } else { with!(unordered |a, b| f(b, a)) }
                            }};
                            (three $f:expr) => {{
                                let (f, third) = ($f, chains.block_of(link.others[1]));
                                $(carried[$i] = f(carried[$i], load(other, $i), load(third, $i));)*
                            }};
                        }
                        let select = |test: V, yes: V, no: V| V::select(test.eq(zero), no, yes);
                        match_commonest!(link.opcode, V, with,
                            Opcode::Neg => with!(unordered |a: V, _| -a),
                            Opcode::Abs => with!(unordered |a: V, _| a.abs()),
                            Opcode::Sign => with!(unordered |a: V, _| V::select(a.abs().gt(zero), one.copysign(a), a)),
                            Opcode::Sqrt => with!(unordered |a: V, _| a.sqrt()),
                            Opcode::Floor => with!(unordered |a: V, _| a.floor()),
                            Opcode::Ceil => with!(unordered |a: V, _| a.ceil()),
                            Opcode::Round => with!(unordered |a: V, _| a.round()),
                            Opcode::Trunc => with!(unordered |a: V, _| a.trunc()),
                            Opcode::RoundToBF16 => with!(unordered |a: V, _| rounded_to_bf16(a)),
                            Opcode::Chain => with!(unordered |a: V, b: V| V::select(a.eq(zero) | b.eq(zero), zero, a * b)),
                            Opcode::Maximum => with!(ordered |a: V, b: V| V::select(a.is_nan(), a, a.max(b))),
                            Opcode::Minimum => with!(ordered |a: V, b: V| V::select(a.is_nan(), a, a.min(b))),
                            Opcode::Eq => with!(unordered |a: V, b: V| V::select(a.eq(b), one, zero)),
                            Opcode::Ne => with!(unordered |a: V, b: V| V::select(a.eq(b), zero, one)),
                            Opcode::Lt => with!(ordered |a: V, b: V| V::select(a.lt(b), one, zero)),
                            Opcode::Le => with!(ordered |a: V, b: V| V::select(a.le(b), one, zero)),
                            Opcode::Select => match link.side {
                                0 => with!(three select),
                                1 => with!(three |yes, test, no| select(test, yes, no)),
                                _ => with!(three |no, test, yes| select(test, yes, no)),
                            },
                            Opcode::Math(_) | Opcode::RoundToF16 => unreachable!("it is no link"),
                        );
                    }
                    let result = chains.block_of(result);
                    $(store(result, $i, carried[$i]);)*
                }
            };
        }
        let mut at = 0;
        // SAFETY: every access is below `len`, and each vector is read before its place is written.
        unsafe {
            while at + CARRIED * V::LANES <= len {
                for &(next, size) in chains.upcoming {
                    for part in 0..size {
                        prefetch(Cache::First, next.wrapping_add(at * size + part * CARRIED * V::LANES), CARRIED * V::LANES);
                        // Unrolled, this short loop would take longer.
                        std::hint::black_box(());
                    }
                }
                carry!(
                    [0 1 2 3 4 5 6 7],
                    |from: *mut T, i: usize| V::load(from.add(at + i * V::LANES)),
                    |to: *mut T, i: usize, vector: V| vector.store(to.add(at + i * V::LANES))
                );
                at += CARRIED * V::LANES;
            }
            while at < len {
                let n = V::LANES.min(len - at);
                for &(next, size) in chains.upcoming {
                    prefetch(Cache::First, next.wrapping_add(at * size), 1);
                }
                carry!(
                    [0],
                    |from: *mut T, _: usize| V::load_partial(from.add(at), n),
                    |to: *mut T, _: usize, vector: V| vector.store_partial(to.add(at), n)
                );
                at += V::LANES;
            }
        }
    }
}
