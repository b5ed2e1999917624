//! Choices that the fuzzer's bytes make, and tensors made by them.

use conformance::array::{Array, FLOATS, Layout, Number, WHOLES};
use conformance::sample::Random;
use gannet::{Dtype, Result, Tensor};

/// One byte for each choice, so that a mutation changes one. Past their end every choice is the first.
pub struct Dice<'a>(pub &'a [u8]);

impl Dice<'_> {
    pub fn below(&mut self, end: usize) -> usize {
        let mut byte = || usize::from(self.0.split_off_first().copied().unwrap_or(0));
        (if end > 256 { byte() | byte() << 8 } else { byte() }) % end
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == count - 1
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    pub fn dtype(&mut self) -> Dtype {
        self.pick(&[&FLOATS[..], &WHOLES].concat())
    }

    /// `array` in any layout.
    pub fn lay_out(&mut self, array: &Array) -> Result<Tensor> {
        use Layout::*;
        array.tensor(self.pick(&[Packed, Packed, Permuted, Strided, Inset, ChannelsLast, Reversed]))
    }
}

/// Whole numbers from 0 to 3.
pub fn small_numbers(dtype: Dtype, shape: &[usize], random: &mut Random) -> Array {
    let values = (0..shape.iter().product()).map(|_| Number::Whole(random.below(4) as i64).stored(dtype));
    Array { dtype, shape: shape.into(), values: values.collect() }
}
