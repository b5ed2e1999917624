//! Whole matrices into panels and out of them, row by row.

use std::ops::Range;

use super::stretch::Stretch;
use super::{BlockFormat, PANEL, Panels, STRETCH, Scales, blocks, fit};
use crate::pool::for_rows;
use crate::{Error, Result};

/// The work of moving one weight, and of searching for its scale, in the pool's units.
const MOVING_COST: usize = 4;
const FITTING_COST: usize = 100;

impl Panels {
    /// The columns of a `stretch`.
    fn span(&self, stretch: usize) -> Range<usize> {
        stretch * STRETCH..self.columns.min((stretch + 1) * STRETCH)
    }

    /// Writes all of `memory`. `fill` gets a row, the number of one of its stretches, and that stretch as zeros.
    fn build(
        &self,
        memory: &mut [u8],
        cost: usize,
        fill: &(dyn Fn(usize, usize, &mut Stretch) -> Result + Sync),
    ) -> Result {
        let size = self.panel_bytes();
        let pitch = self.encoding.stretch_bytes(STRETCH);
        assert!(memory.len() == self.count() * size, "{} bytes do not hold {self:?}", memory.len());
        for_rows(memory, size, PANEL * self.columns * cost, |panels, memory| {
            for (panel, memory) in panels.zip(memory.chunks_exact_mut(size)) {
                memory.fill(0);
                for row in panel * PANEL..self.rows.min((panel + 1) * PANEL) {
                    for (index, memory) in memory.chunks_mut(pitch).enumerate() {
                        let mut stretch = Stretch::zeroed(self.terms(index));
                        fill(row, index, &mut stretch)?;
                        stretch.write(self.encoding, memory, row % PANEL);
                    }
                }
            }
            Ok(())
        })
    }

    /// The stretches of a `row`.
    fn row<'a>(&'a self, memory: &'a [u8], row: usize) -> impl Iterator<Item = Stretch> + 'a {
        let size = self.panel_bytes();
        let stretches = memory[row / PANEL * size..][..size].chunks(self.encoding.stretch_bytes(STRETCH));
        stretches
            .enumerate()
            .map(move |(index, memory)| Stretch::read(self.encoding, memory, self.terms(index), row % PANEL))
    }
}

/// Writes the `memory` of `panels` from row-major `weights`.
pub fn quantize(panels: &Panels, weights: &[f32], memory: &mut [u8]) -> Result {
    panels.build(memory, FITTING_COST, &|row, index, stretch| {
        fit::fit(panels.encoding, &weights[row * panels.columns..][panels.span(index)], stretch)
    })
}

/// Writes to `out` the rows that are `chosen`.
pub fn dequantize(panels: &Panels, memory: &[u8], chosen: &[i64], out: &mut [f32]) -> Result {
    if let Some(&index) = chosen.iter().find(|&&row| !(0..panels.rows as i64).contains(&row)) {
        return Err(Error::Index { index, len: panels.rows });
    }
    for_rows(out, panels.columns, panels.columns * MOVING_COST, |places, out| {
        for (place, out) in places.zip(out.chunks_exact_mut(panels.columns)) {
            let stretches = panels.row(memory, chosen[place] as usize);
            stretches.zip(out.chunks_mut(STRETCH)).for_each(|(stretch, out)| stretch.dequantize(panels.encoding, out));
        }
        Ok(())
    })
}

/// The bytes of a row and of a whole stretch in a file.
fn sizes_in_file(format: BlockFormat, panels: &Panels) -> [usize; 2] {
    [panels.columns, STRETCH].map(|terms| terms / format.block_len() * format.block_bytes())
}

/// Writes the `memory` of `panels` from the blocks of a GGUF file.
pub fn from_blocks(format: BlockFormat, panels: &Panels, file: &[u8], memory: &mut [u8]) -> Result {
    let [row_bytes, stretch_bytes] = sizes_in_file(format, panels);
    panels.build(memory, MOVING_COST, &|row, index, stretch| {
        let own = &file[row * row_bytes..][index * stretch_bytes..row_bytes.min((index + 1) * stretch_bytes)];
        for (place, block) in own.chunks_exact(format.block_bytes()).enumerate() {
            blocks::read(format, block, stretch, place);
        }
        Ok(())
    })
}

/// The reverse of [`from_blocks`].
pub fn to_blocks(format: BlockFormat, panels: &Panels, memory: &[u8], file: &mut [u8]) -> Result {
    let [row_bytes, stretch_bytes] = sizes_in_file(format, panels);
    for_rows(file, row_bytes, panels.columns * MOVING_COST, |rows, file| {
        for (row, file) in rows.zip(file.chunks_exact_mut(row_bytes)) {
            for (mut stretch, own) in panels.row(memory, row).zip(file.chunks_mut(stretch_bytes)) {
                for (place, block) in own.chunks_exact_mut(format.block_bytes()).enumerate() {
                    blocks::write(format, block, &mut stretch, place);
                }
            }
        }
        Ok(())
    })
}

/// A matrix with [`Scales::Single`] as ONNX Runtime keeps it. Each part is row-major, and padded to whole blocks.
pub struct Packed<Bytes, Floats> {
    /// The terms that share a scale: a power of two from 16 up. The panels repeat the scale of a block of over 256.
    pub block: usize,
    /// From the low bits of each byte up.
    pub codes: Bytes,
    /// One for each block.
    pub scales: Floats,
    /// A byte for each block, or none at all.
    pub zeros: Bytes,
}

impl<Bytes, Floats> Packed<Bytes, Floats> {
    /// The bytes of `codes` that a stretch of a row has.
    fn codes_of(&self, panels: &Panels, row: usize, stretch: usize) -> Range<usize> {
        let padded = panels.columns.next_multiple_of(self.block);
        let bits = panels.encoding.bits as usize;
        let start = row * padded + stretch * STRETCH;
        start * bits / 8..(start + panels.terms(stretch)).min((row + 1) * padded) * bits / 8
    }

    /// For each field of a stretch's head, its place in `scales` and `zeros`.
    fn blocks_of(
        &self,
        panels: &Panels,
        row: usize,
        stretch: usize,
    ) -> impl Iterator<Item = usize> + use<Bytes, Floats> {
        let block = self.block;
        let first = row * panels.columns.div_ceil(self.block);
        assert!(
            matches!(panels.encoding.scales, Scales::Single { block: own, .. } if usize::from(own) == block.min(STRETCH))
        );
        panels.span(stretch).step_by(block).map(move |column| first + column / block)
    }
}

/// Writes the `memory` of `panels`.
pub fn from_packed(panels: &Panels, packed: &Packed<&[u8], &[f32]>, memory: &mut [u8]) -> Result {
    let bits = panels.encoding.bits as usize;
    panels.build(memory, MOVING_COST, &|row, index, stretch| {
        for (field, block) in packed.blocks_of(panels, row, index).enumerate() {
            stretch.floats[field] = packed.scales[block].to_bits();
            stretch.bytes[field] = packed.zeros.get(block).copied().unwrap_or(0);
        }
        let bytes = &packed.codes[packed.codes_of(panels, row, index)];
        for (codes, &byte) in stretch.codes.chunks_exact_mut(8 / bits).zip(bytes) {
            codes
                .iter_mut()
                .enumerate()
                .for_each(|(place, code)| *code = byte >> (place * bits) & u8::MAX >> (8 - bits));
        }
        Ok(())
    })
}

/// The reverse of [`from_packed`], which leaves some of the padding as it is.
pub fn to_packed(panels: &Panels, memory: &[u8], packed: &mut Packed<&mut [u8], &mut [f32]>) {
    let bits = panels.encoding.bits as usize;
    for row in 0..panels.rows {
        for (index, stretch) in panels.row(memory, row).enumerate() {
            for (field, block) in packed.blocks_of(panels, row, index).enumerate() {
                packed.scales[block] = f32::from_bits(stretch.floats[field]);
                if let Some(zero) = packed.zeros.get_mut(block) {
                    *zero = stretch.bytes[field];
                }
            }
            let bytes = packed.codes_of(panels, row, index);
            for (codes, byte) in stretch.codes.chunks_exact(8 / bits).zip(&mut packed.codes[bytes]) {
                *byte = codes.iter().enumerate().fold(0, |byte, (place, code)| byte | code << (place * bits));
            }
        }
    }
}
