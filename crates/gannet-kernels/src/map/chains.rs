//! Chains on floats: a few vectors are carried through each chain in the processor's registers.

use super::Opcode;
use super::opcodes::match_commonest;
use super::places::{Chains, PIECE_BYTES};
use crate::convert;
use crate::simd::{Cache, Float, LINE, MAX_LANES, Vector, prefetch};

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

/// No load is moved above this.
#[inline(always)]
fn barrier() {
    std::hint::black_box(());
}

simd! {
    avx512: Always,
    /// # Safety
    /// As for [`super::opcodes::Compute::chains`].
    pub(super) unsafe fn chain_floats<T, V>(chains: &Chains<T>, len: usize) {
        let (zero, one) = (V::constant(0.0), V::constant(1.0));
        let mut at = 0;
        // Computes a piece of `$count` elements. Each `$i` numbers a vector, which `$load` gives and `$store` writes.
        // Written as loops, they would not all stay in registers.
        macro_rules! carry {
            ([$($i:literal)*], $count:expr, $load:expr, $store:expr) => {{
                let (count, load, store) = ($count, $load, $store);
                for &(next, size) in chains.upcoming {
                    let next = next.wrapping_add(at * size);
                    match size {
                        2 => prefetch(Cache::First, next, 2 * count),
                        _ if size == size_of::<T>() => prefetch(Cache::First, next, size_of::<T>() * count),
                        _ => (0..count * size).step_by(LINE).for_each(|line| {
                            prefetch(Cache::First, next.wrapping_add(line), 1);
                            // Unrolled, this short loop would take longer.
                            std::hint::black_box(());
                        }),
                    }
                }
                for &(value, from, dtype) in chains.loads {
                    let from = from.add(at * dtype.size_of());
                    let to = chains.place(value).at(at).cast();
                    convert::run_piece::<V>(from, dtype, to, T::DTYPE, count);
                }
                for (first, links, result) in chains.iter() {
                    let first = chains.place(first).at(at);
                    let mut links = links.iter();
                    let mut carried = [$(load(first, $i)),*];
                    while let Some(link) = links.next() {
                        let other = chains.place(link.others[0]).at(at);
                        // Many vectors are worth a form of each link that reads a number only once.
                        let is_uniform = |value: usize| carried.len() > 8 && chains.place(value).is_uniform();
                        let has_number = is_uniform(link.others[0]);
                        let next_has_number = link.decides && is_uniform(links.as_slice().get_unchecked(0).others[0]);
                        // Without barriers, the compiler loads for all branches at once and runs out of registers.
                        macro_rules! with {
                            (unordered $f:expr) => {{
                                let f = $f;
                                if has_number {
                                    let number = load(other, 0);
                                    $(carried[$i] = f(carried[$i], number);)*
                                } else {
                                    barrier();
                                    $(carried[$i] = f(carried[$i], load(other, $i));)*
                                }
                            }};
                            (ordered $f:expr) => {{
                                let f = $f;
                                if link.side == 0 { with!(unordered f) } else { barrier(); with!(unordered |a, b| f(b, a)) }
                            }};
                            (three $f:expr) => {{
                                let f = $f;
                                let third = chains.place(link.others[1]).at(at);
                                $(barrier(); carried[$i] = f(carried[$i], load(other, $i), load(third, $i));)*
                            }};
                            (deciding $f:expr) => {{
                                let f = $f;
                                if link.side == 0 { with!(choosing f) } else { barrier(); with!(choosing |a, b| f(b, a)) }
                            }};
                            (choosing $f:expr) => {{
                                let f = $f;
                                let choices = links.next().unwrap_unchecked().others;
                                let (yes, no) = (chains.place(choices[0]).at(at), chains.place(choices[1]).at(at));
                                if has_number && next_has_number {
                                    let (number, yes) = (load(other, 0), load(yes, 0));
                                    $(carried[$i] = V::select(f(carried[$i], number), yes, load(no, $i));)*
                                } else {
                                    $(barrier(); carried[$i] = V::select(f(carried[$i], load(other, $i)), load(yes, $i), load(no, $i));)*
                                }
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
                            Opcode::Lt if link.decides => with!(deciding |a: V, b: V| a.lt(b)),
                            Opcode::Le if link.decides => with!(deciding |a: V, b: V| a.le(b)),
                            Opcode::Lt => with!(ordered |a: V, b: V| V::select(a.lt(b), one, zero)),
                            Opcode::Le => with!(ordered |a: V, b: V| V::select(a.le(b), one, zero)),
                            Opcode::Select => match link.side {
                                0 => with!(three select),
                                1 => with!(three |yes, test, no| select(test, yes, no)),
                                _ => with!(three |no, test, yes| select(test, yes, no)),
                            },
                            Opcode::Math(_) | Opcode::RoundToF16 => unreachable!("it is no link"),
                            Opcode::BitAnd | Opcode::BitOr | Opcode::BitXor | Opcode::ShiftLeft | Opcode::ShiftRight => {
                                unreachable!("floats have no bit operations")
                            }
                        );
                    }
                    let result = chains.place(result).at(at);
                    $(store(result, $i, carried[$i]);)*
                }
                for &(value, to, dtype) in chains.stores {
                    let from = chains.place(value).at(at).cast::<u8>();
                    let to = to.add(at * dtype.size_of());
                    if from != to {
                        convert::run_piece::<V>(from, T::DTYPE, to, dtype, count);
                    }
                }
                at += count;
            }};
        }
        // SAFETY: every access is below `len`, or inside a piece; each vector is read before its place is written; and
        // a link that decides is followed by another.
        unsafe {
            let load = |from: *mut T, i: usize| V::load(from.add(i * V::LANES));
            let store = |to: *mut T, i: usize, vector: V| vector.store(to.add(i * V::LANES));
            // The more vectors there are, the more share the cost of choosing each link's instructions.
            if const { 16 * size_of::<V>() == PIECE_BYTES } {
                while at + 16 * V::LANES <= len {
                    carry!([0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15], 16 * V::LANES, load, store);
                }
                while at + 4 * V::LANES <= len {
                    carry!([0 1 2 3], 4 * V::LANES, load, store);
                }
            } else {
                while at + 8 * V::LANES <= len {
                    carry!([0 1 2 3 4 5 6 7], 8 * V::LANES, load, store);
                }
            }
            while at < len {
                let n = V::LANES.min(len - at);
                carry!([0], n, |from: *mut T, _: usize| V::load_partial(from, n), |to: *mut T, _: usize, vector: V| vector.store_partial(to, n));
            }
        }
    }
}
