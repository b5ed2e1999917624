//! One row's part of a stretch, taken apart. Every conversion goes through it.

use half::f16;

use super::{Encoding, GROUP, PANEL, STRETCH, Scales, VECTOR_BYTES, Values};

/// The most fields of one kind in a head, and the most groups in a stretch.
pub(super) const MOST_GROUPS: usize = 16;
/// The quads of a group.
pub(super) const QUADS: usize = GROUP / 4;

pub(super) struct Stretch {
    /// Whole groups.
    pub terms: usize,
    pub codes: [u8; STRETCH],
    /// The bits of its head's floats.
    pub floats: [u32; MOST_GROUPS],
    pub bytes: [u8; MOST_GROUPS],
}

/// A byte with its low `bits` set, four times.
const fn byte_mask(bits: u32) -> u32 {
    ((1 << bits) - 1) * 0x0101_0101
}

/// Evaluates `$body` with the constants `$low` and `$high` as the bits in the planes of `$encoding`.
macro_rules! with_planes {
    ($encoding:expr, |$low:ident, $high:ident| $body:expr) => {
        with_planes!(@each $encoding.planes(), $low, $high, $body, [2, 0] [2, 1] [4, 0] [4, 1] [4, 2] [8, 0])
    };
    (@each $planes:expr, $low:ident, $high:ident, $body:expr, $([$in_low:literal, $in_high:literal])*) => {
        match $planes {
            $([$in_low, $in_high] => {
                const $low: usize = $in_low;
                const $high: usize = $in_high;
                $body
            })*
            planes => unreachable!("no code has planes of {planes:?} bits"),
        }
    };
}
pub(super) use with_planes;

/// The vector and the first bit of `quad` in a plane of so many `bits`.
#[inline(always)]
pub(super) const fn place_in_plane(quad: usize, bits: usize) -> (usize, u32) {
    if bits == 0 { (0, 0) } else { (quad % bits, (quad / bits * bits) as u32) }
}

impl Stretch {
    pub fn zeroed(terms: usize) -> Self {
        Self { terms, codes: [0; STRETCH], floats: [0; MOST_GROUPS], bytes: [0; MOST_GROUPS] }
    }

    /// Reads row `lane` of the stretch at the start of `memory`.
    pub fn read(encoding: Encoding, memory: &[u8], terms: usize, lane: usize) -> Self {
        let mut stretch = Self::zeroed(terms);
        let head = encoding.head(terms);
        for (field, float) in stretch.floats[..head.floats].iter_mut().enumerate() {
            let bytes = &memory[(field * PANEL + lane) * head.float_size..][..head.float_size];
            *float = bytes.iter().rfold(0, |float, &byte| float << 8 | u32::from(byte));
        }
        for (field, byte) in stretch.bytes[..head.bytes].iter_mut().enumerate() {
            *byte = memory[head.first_byte() + field * PANEL + lane];
        }
        let groups = memory[head.size()..].chunks_exact(encoding.group_bytes());
        let codes = stretch.codes[..terms].as_chunks_mut().0.iter_mut().zip(groups);
        with_planes!(encoding, |LOW, HIGH| codes
            .for_each(|(codes, group)| read_group::<LOW, HIGH>(group, lane, codes)));
        stretch
    }

    /// The reverse of [`Self::read`].
    pub fn write(&self, encoding: Encoding, memory: &mut [u8], lane: usize) {
        let head = encoding.head(self.terms);
        for (field, float) in self.floats[..head.floats].iter().enumerate() {
            let bytes = &mut memory[(field * PANEL + lane) * head.float_size..][..head.float_size];
            bytes.iter_mut().zip(float.to_le_bytes()).for_each(|(slot, byte)| *slot = byte);
        }
        for (field, &byte) in self.bytes[..head.bytes].iter().enumerate() {
            memory[head.first_byte() + field * PANEL + lane] = byte;
        }
        let groups = memory[head.size()..].chunks_exact_mut(encoding.group_bytes());
        let codes = self.codes[..self.terms].as_chunks().0.iter().zip(groups);
        with_planes!(encoding, |LOW, HIGH| codes
            .for_each(|(codes, group)| write_group::<LOW, HIGH>(codes, lane, group)));
    }

    /// The scale and the base of a `group`, of as many terms as [`Encoding::group`] says.
    #[inline]
    pub fn scale_and_base(&self, encoding: Encoding, group: usize) -> [f32; 2] {
        let half = |field: usize| f16::from_bits(self.floats[field] as u16).to_f32();
        let byte = |field: usize| f32::from(self.bytes[field]);
        match encoding.scales {
            Scales::Half => [half(group), 0.0],
            Scales::HalfAndBase => [half(2 * group), half(2 * group + 1)],
            Scales::Exponent => [power_of_two(self.bytes[group]), 0.0],
            Scales::Nested { zero, .. } => [half(0) * (byte(group) - f32::from(zero)), 0.0],
            Scales::NestedWithBase => [half(0) * byte(group), -(half(1) * byte(8 + group))],
            Scales::NestedNibbles => {
                [half(0) * f32::from(self.bytes[group] % 16), -(half(1) * f32::from(self.bytes[group] / 16))]
            }
            Scales::Single { block, .. } => {
                let block = group * encoding.group() / usize::from(block);
                let scale = f32::from_bits(self.floats[block]);
                [scale, -(scale * byte(block))]
            }
        }
    }

    /// Writes as many of its weights as `out` has room for.
    pub fn dequantize(&self, encoding: Encoding, out: &mut [f32]) {
        let len = encoding.group();
        for (group, (out, codes)) in out.chunks_mut(len).zip(self.codes.chunks(len)).enumerate() {
            let [scale, base] = self.scale_and_base(encoding, group);
            // Adding this changes no bit, where adding 0 would lose the sign of a zero.
            let base = if encoding.has_bases() { base } else { -0.0 };
            let weights = out.iter_mut().zip(codes);
            match encoding.values {
                values @ Values::Offset(_) => weights.for_each(|(x, &code)| *x = scale * values.of(code) as f32 + base),
                values @ Values::Table(_) => weights.for_each(|(x, &code)| *x = scale * values.of(code) as f32),
            }
        }
    }
}

#[inline(always)]
fn read_group<const LOW: usize, const HIGH: usize>(group: &[u8], lane: usize, codes: &mut [u8; GROUP]) {
    let words = group.as_chunks::<4>().0;
    for (quad, codes) in codes.as_chunks_mut::<4>().0.iter_mut().enumerate() {
        let field = |first: usize, bits: usize| {
            let (vector, shift) = place_in_plane(quad, bits);
            u32::from_le_bytes(words[(first + vector) * PANEL + lane]) >> shift & byte_mask(bits as u32)
        };
        *codes = (field(0, LOW) | if HIGH > 0 { field(LOW, HIGH) << LOW } else { 0 }).to_le_bytes();
    }
}

#[inline(always)]
fn write_group<const LOW: usize, const HIGH: usize>(codes: &[u8; GROUP], lane: usize, group: &mut [u8]) {
    let mut words = [0; QUADS];
    for (quad, &codes) in codes.as_chunks::<4>().0.iter().enumerate() {
        for (first, bits) in [(0, LOW), (LOW, HIGH)] {
            let (vector, shift) = place_in_plane(quad, bits);
            if bits > 0 {
                words[first + vector] |= (u32::from_le_bytes(codes) >> first & byte_mask(bits as u32)) << shift;
            }
        }
    }
    for (vector, word) in words[..LOW + HIGH].iter().enumerate() {
        group[vector * VECTOR_BYTES + 4 * lane..][..4].copy_from_slice(&word.to_le_bytes());
    }
}

/// The scale of [`Scales::Exponent`].
#[inline(always)]
fn power_of_two(byte: u8) -> f32 {
    let byte = u32::from(byte);
    f32::from_bits(if byte < 2 { (byte + 1) << 21 } else { (byte - 1) << 23 })
}
