//! Where a block's bits lie in a GGUF file. One description serves reading and writing.

use super::BlockFormat;
use super::stretch::Stretch;

/// No block is larger.
const MOST_BYTES: usize = 256;

/// Adds `block` of a file to `stretch`, as the one at `index` there.
pub(super) fn read(format: BlockFormat, block: &[u8], stretch: &mut Stretch, index: usize) {
    let mut copy = [0; MOST_BYTES];
    copy[..block.len()].copy_from_slice(block);
    transfer(format, Block::<true>(&mut copy), stretch, index);
}

/// The reverse of [`read`], which leaves `stretch` as it is.
pub(super) fn write(format: BlockFormat, block: &mut [u8], stretch: &mut Stretch, index: usize) {
    block.fill(0);
    transfer(format, Block::<false>(block), stretch, index);
}

/// Bytes whose bits are added to fields if it `READS`, and else are added from them.
struct Block<'a, const READS: bool>(&'a mut [u8]);

impl<const READS: bool> Block<'_, READS> {
    #[inline(always)]
    fn half(&mut self, at: usize, field: &mut u32) {
        if READS {
            *field = u16::from_le_bytes([self.0[at], self.0[at + 1]]).into();
        } else {
            self.0[at..at + 2].copy_from_slice(&(*field as u16).to_le_bytes());
        }
    }

    /// Pairs `bits` of each byte from `at` on, which begin at bit `shift`, with those of a field that begin at `place`.
    #[inline(always)]
    fn run(&mut self, at: usize, shift: u32, bits: u32, fields: &mut [u8], place: u32) {
        let mask = u8::MAX >> (8 - bits);
        for (byte, field) in self.0[at..][..fields.len()].iter_mut().zip(fields) {
            if READS {
                *field |= (*byte >> shift & mask) << place;
            } else {
                *byte |= (*field >> place & mask) << shift;
            }
        }
    }

    /// Runs of `len` fields, which fill `len` bytes from their low bits up before they go on to the next.
    #[inline(always)]
    fn plane(&mut self, at: usize, len: usize, bits: u32, fields: &mut [u8], place: u32) {
        for (index, fields) in fields.chunks_exact_mut(len * 8 / bits as usize).enumerate() {
            for (shift, fields) in (0..8).step_by(bits as usize).zip(fields.chunks_exact_mut(len)) {
                self.run(at + index * len, shift, bits, fields, place);
            }
        }
    }

    /// Signed bytes, whose fields are 128 more.
    #[inline(always)]
    fn signed(&mut self, at: usize, fields: &mut [u8]) {
        for (byte, field) in self.0[at..][..fields.len()].iter_mut().zip(fields) {
            if READS { *field = *byte ^ 0x80 } else { *byte = *field ^ 0x80 }
        }
    }

    /// Eight scales and eight bases of 6 bits, in 12 bytes.
    #[inline(always)]
    fn scales_and_bases(&mut self, at: usize, fields: &mut [u8; 16]) {
        for (kind, fields) in fields.chunks_exact_mut(8).enumerate() {
            self.run(at + 4 * kind, 0, 6, &mut fields[..4], 0);
            self.run(at + 8, 4 * kind as u32, 4, &mut fields[4..], 0);
            self.run(at + 4 * kind, 6, 2, &mut fields[4..], 4);
        }
    }
}

fn transfer<const READS: bool>(format: BlockFormat, mut block: Block<READS>, stretch: &mut Stretch, index: usize) {
    let Stretch { codes: all, floats, bytes, .. } = stretch;
    let codes = &mut all.as_chunks_mut::<32>().0[index];
    match format {
        BlockFormat::Q4_0 | BlockFormat::IQ4_NL => {
            block.half(0, &mut floats[index]);
            block.plane(2, 16, 4, codes, 0);
        }
        BlockFormat::Q4_1 => {
            block.half(0, &mut floats[2 * index]);
            block.half(2, &mut floats[2 * index + 1]);
            block.plane(4, 16, 4, codes, 0);
        }
        BlockFormat::Q5_0 => {
            block.half(0, &mut floats[index]);
            block.plane(2, 1, 1, codes, 4);
            block.plane(6, 16, 4, codes, 0);
        }
        BlockFormat::Q5_1 => {
            block.half(0, &mut floats[2 * index]);
            block.half(2, &mut floats[2 * index + 1]);
            block.plane(4, 1, 1, codes, 4);
            block.plane(8, 16, 4, codes, 0);
        }
        BlockFormat::Q8_0 => {
            block.half(0, &mut floats[index]);
            block.signed(2, codes);
        }
        BlockFormat::MXFP4 => {
            block.run(0, 0, 8, &mut bytes[index..=index], 0);
            block.plane(1, 16, 4, codes, 0);
        }
        BlockFormat::Q2_K => {
            block.run(0, 0, 8, bytes, 0);
            block.plane(16, 32, 2, all, 0);
            block.half(80, &mut floats[0]);
            block.half(82, &mut floats[1]);
        }
        BlockFormat::Q3_K => {
            block.plane(0, 32, 1, all, 2);
            block.plane(32, 32, 2, all, 0);
            block.plane(96, 8, 4, bytes, 0);
            block.plane(104, 4, 2, bytes, 4);
            block.half(108, &mut floats[0]);
        }
        BlockFormat::Q4_K => {
            block.half(0, &mut floats[0]);
            block.half(2, &mut floats[1]);
            block.scales_and_bases(4, bytes);
            block.plane(16, 32, 4, all, 0);
        }
        BlockFormat::Q5_K => {
            block.half(0, &mut floats[0]);
            block.half(2, &mut floats[1]);
            block.scales_and_bases(4, bytes);
            block.plane(16, 32, 1, all, 4);
            block.plane(48, 32, 4, all, 0);
        }
        BlockFormat::Q6_K => {
            block.plane(0, 64, 4, all, 0);
            block.plane(128, 32, 2, all, 4);
            block.signed(192, bytes);
            block.half(208, &mut floats[0]);
        }
        BlockFormat::IQ4_XS => {
            block.half(0, &mut floats[0]);
            block.plane(2, 1, 2, &mut bytes[..8], 4);
            block.plane(4, 1, 4, &mut bytes[..8], 0);
            block.plane(8, 16, 4, all, 0);
        }
    }
}
