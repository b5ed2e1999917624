//! Outputs that are not finite, computed again from the definition.

use std::ops::Range;

use super::problem::Problem;
use crate::gemm::Block;
use crate::simd::Float;

/// What a tap outside the source contributes. The two differ only for a weight that is not finite.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Outside {
    /// Its weight times zero, as padding does.
    Zero,
    /// Nothing, as in a transposed convolution, which has no such product.
    Nothing,
}

impl<T: Float> Problem<T> {
    /// Computes again those of these outputs of `group` that are not finite.
    ///
    /// # Safety
    /// The operands are readable, and nothing else touches this block of the target.
    #[cold]
    pub(super) unsafe fn repair(&self, group: usize, pixels: Range<usize>, columns: Range<usize>, outside: Outside) {
        let Self { axes: [down, across], inputs, outputs, source, target, .. } = *self;
        for line in self.lines(pixels) {
            for (x, column) in line.xs.flat_map(|x| columns.clone().map(move |column| (x, column))) {
                let channel = group * outputs + column;
                // SAFETY: the caller's promise.
                unsafe {
                    let out = target.at(line.image, line.y, x).add(channel);
                    if (*out).to_f64().is_finite() {
                        continue;
                    }
                    let mut sum = self.bias_from(channel).as_ref().map_or(0.0, |bias| bias.to_f64());
                    for tap in self.taps() {
                        let pixel = down.inside(line.y, tap[0]).zip(across.inside(x, tap[1]));
                        let pixel = pixel.map(|(y, x)| source.at(line.image, y, x).add(group * inputs));
                        if pixel.is_none() && outside == Outside::Nothing {
                            continue;
                        }
                        // A NaN is final, so a network that has diverged is not slow as well.
                        for input in 0..inputs {
                            if sum.is_nan() {
                                break;
                            }
                            let value = pixel.map_or(0.0, |pixel| (*pixel.add(input)).to_f64());
                            sum += value * self.weight(group, tap, input, column);
                        }
                    }
                    *out = T::from_f64(sum);
                }
            }
        }
    }

    /// Takes out of a finished block the products of its padding with weights that are not finite. Such a weight
    /// spoils its whole channel, so one pixel tells where to look.
    ///
    /// # Safety
    /// As for [`Self::repair`].
    pub(super) unsafe fn unpad(&self, Block { rows, columns, .. }: &Block) {
        let Some(line) = self.lines(rows.clone()).next() else { return };
        let first = self.target.at(line.image, line.y, line.xs.start);
        // SAFETY: the caller's promise.
        unsafe {
            if super::merged::is_finite(std::slice::from_raw_parts(first.add(columns.start), columns.len())) {
                return;
            }
            for channel in columns.clone().filter(|&channel| !(*first.add(channel)).to_f64().is_finite()) {
                let (group, column) = (channel / self.outputs, channel % self.outputs);
                let is_finite = |tap| (0..self.inputs).all(|input| self.weight(group, tap, input, column).is_finite());
                if !self.taps().all(is_finite) {
                    self.repair(group, rows.clone(), column..column + 1, Outside::Nothing);
                }
            }
        }
    }

    fn taps(&self) -> impl Iterator<Item = [usize; 2]> {
        (0..self.axes[0].taps).flat_map(|row| (0..self.axes[1].taps).map(move |column| [row, column]))
    }

    /// # Safety
    /// The weights are readable, and this is one of them.
    unsafe fn weight(&self, group: usize, [row, column]: [usize; 2], input: usize, output: usize) -> f64 {
        // SAFETY: the caller's promise.
        unsafe { *self.filter(group, row, column).at(input, output).address.cast::<T>() }.to_f64()
    }
}
