//! The loss of connectionist temporal classification.

use gannet_base::{Length, Lengths};
use gannet_kernels::fused::alignment::{Alignments, ctc_loss, ctc_loss_backward};
use gannet_kernels::math::Function::{Exp, Log};
use gannet_kernels::{self as kernels, ArrayMut, ArrayRef};

use super::{Fused, Gradient, decomposed, positions, wanted_bits};
use crate::apply::{apply, composite};
use crate::autograd::{Backward, Grads};
use crate::ir::fixed_length;
use crate::kernel::Kernel;
use crate::op::{Op, Spec, Specs};
use crate::{Result, Tensor};

const OP: &str = "ctc_loss";
/// The logarithm of a probability of 0.
const LOG_ZERO: f64 = f64::NEG_INFINITY;

/// The loss of each row, from the four arrays of [`Alignments`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Ctc;

fn alignments<'a>(inputs: &[ArrayRef<'a>]) -> Alignments<'a> {
    Alignments { emissions: inputs[0], skips: inputs[1], frames: inputs[2], labels: inputs[3] }
}

/// `log(e^a + e^b + e^(c + allowed))`, with slopes of 0 where that is -∞.
fn log_sum_exp([a, b, c, allowed]: [&Tensor; 4]) -> Result<Tensor> {
    let c = c.add(allowed)?;
    let shift = a.detach().maximum(&b.detach())?.maximum(&c.detach())?;
    let sum = formula!(OP, |a, b, c, shift| {
        let total = (a - shift).call(Exp) + (b - shift).call(Exp) + (c - shift).call(Exp);
        shift.eq(LOG_ZERO).select(LOG_ZERO, total.call(Log) + shift)
    });
    sum.apply(&[a, b, &c, &shift], &[], a.dtype())
}

impl Ctc {
    fn frame_by_frame(&[emissions, skips, frames, labels]: &[&Tensor; 4]) -> Result<Tensor> {
        let states = positions(OP, skips.lengths()[1], skips.device())?;
        let mut reached = skips.splat_like(0.0)?.mask_fill(&states.gt_scalar(0.0)?, LOG_ZERO)?;
        for frame in 0..fixed_length(emissions.lengths()[1]) {
            let moved = reached.delayed(1, false, LOG_ZERO)?;
            let next = log_sum_exp([&reached, &moved, &moved.delayed(1, false, LOG_ZERO)?, skips])?;
            let counts = frames.gt_scalar(frame as f64)?.unsqueeze(1)?;
            reached = counts.where_cond(&next.add(&emissions.select(1, frame as isize)?)?, &reached)?;
        }
        let last = labels.mul_scalar(2.0)?;
        let log_zero = skips.new_splat(&[], LOG_ZERO)?;
        let ends_in_blank = reached.take(1, &last)?;
        let ends_in_label = reached.delayed(1, false, LOG_ZERO)?.take(1, &last)?;
        log_sum_exp([&ends_in_blank, &ends_in_label, &log_zero, &log_zero])?.neg()
    }
}

impl Op for Ctc {
    fn name(&self) -> &'static str {
        OP
    }

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }

    fn shape(&self, _: usize, inputs: &[Lengths]) -> Option<Lengths> {
        Some(inputs[2].clone())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Option<Result<Vec<Tensor>>> {
        decomposed(|| Self::frame_by_frame(&[inputs[0], inputs[1], inputs[2], inputs[3]]))
    }

    fn backward(&self, cx: &Backward) -> Result<Grads> {
        Gradient { of: *self, wanted: wanted_bits(cx) & 1 }.apply(cx)
    }
}

// SAFETY: it promises nothing but to write its own outputs alone.
unsafe impl Kernel for Ctc {
    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        Spec::packed(OP, inputs[2].shape(), inputs[0].dtype)?.alone()
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        ctc_loss(alignments(inputs), outputs[0].reborrow())
    }
}

// SAFETY: it promises nothing but to write its own outputs alone.
unsafe impl Fused for Ctc {
    const BACKWARD: &'static str = "ctc_loss_backward";

    fn run_backward(&self, grad: ArrayRef, saved: &[ArrayRef], _: u8, out: &mut [ArrayMut]) -> kernels::Result {
        ctc_loss_backward(alignments(saved), grad, out[0].reborrow())
    }
}

impl Tensor {
    /// The CTC loss of each row of these `[batch, time, classes]` logits: the negative log probability that its frames
    /// spell its `targets`, which are `[batch, length]`, once repeats and then blanks are dropped.
    ///
    /// `input_lengths` and `target_lengths`, both `[batch]`, say how many of each count. The blank is class 0, and a
    /// target of 0 gives NaN. A row with too few frames has a loss of +∞ and a gradient of 0.
    #[track_caller]
    pub fn ctc_loss(&self, targets: &Self, input_lengths: &Self, target_lengths: &Self) -> Result<Self> {
        let shape = self.sizes();
        let given = [targets, input_lengths, target_lengths].map(Self::sizes);
        self.expect_float(OP)?;
        let fits = matches!((shape, given), (&[batch, _, (1..)], [&[a, _], &[b], &[c]]) if [a, b, c] == [batch; 3]);
        ensure!(
            fits,
            Shape,
            OP,
            "{shape:?} and {given:?} are not [batch, time, classes], [batch, length] and two of [batch]"
        );
        let (&[batch, time, classes], length) = (&self.lengths()[..], targets.lengths()[1]) else {
            unreachable!("it has been checked")
        };
        composite(OP, || {
            let frames = input_lengths.checked_positions(OP, time + 1, false)?;
            let labels = target_lengths.checked_positions(OP, length + 1, false)?;
            let is_padding = positions(OP, length, self.device())?.ge(&labels.unsqueeze(1)?)?;
            let targets = targets.as_index(OP)?.mask_fill(&is_padding, 0.0)?.checked_positions(OP, classes, false)?;

            // The states of an alignment are the labels, with a blank before each and one after the last.
            let blanks = targets.splat_like(0.0)?;
            let spaced = Self::stack(&[&blanks, &targets], 2)?.reshaped(&[batch, length * 2])?;
            let states = Self::cat(&[&spaced, &targets.new_splat(&[batch, Length::ONE], 0.0)?], 1)?;
            // The state between two equal ones cannot be skipped.
            let cannot_skip = states.eq(&states.delayed(1, false, 0.0)?.delayed(1, false, 0.0)?)?;
            let scores = self.widened()?.log_softmax(2)?;
            let skips = scores.new_splat(&[], 0.0)?.mask_fill(&cannot_skip, LOG_ZERO)?;
            let emissions =
                scores.gathered(OP, 2, &states.unsqueeze(1)?.broadcasted(&[batch, time, length * 2 + 1])?)?;
            let losses = apply(Ctc, &[&emissions, &skips, &frames, &labels])?;

            let has_blank = targets.eq_scalar(0.0)?.and(&is_padding.not()?)?.any(Some(&[1]), false)?;
            losses.mask_fill(&has_blank, f64::NAN)?.cast(self.dtype())
        })
    }
}
