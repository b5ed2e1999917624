//! Telling the zeros of a gradient that are structural from those that only happen to be zero.
//!
//! Zero times an infinite slope is NaN, unless the element was never part of the loss: a branch not chosen, a position
//! not picked. So a selection hands on a mask with its gradient. A mask is an untracked tensor of the gradient's shape
//! and dtype, which is zero where nothing arrives and positive elsewhere. One is made only if an op beneath reads it.

use super::rule::Grad;
use super::sum::Sum;
use crate::op::Spec;
use crate::ops::View;
use crate::{Complex, Result, Tensor};

/// What an op's derivative does with masks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Masking {
    /// It mixes elements, so masks end here.
    Ends,
    /// It only moves, repeats or adds up gradients, so it does the same to their masks. Every element takes part.
    Passes,
    /// As [`Self::Passes`], but it may leave elements out, and so makes a mask of its own.
    Selects,
    /// Its rule reads and writes masks by itself.
    Handles {
        /// Whether it multiplies by slopes that may not be finite.
        needs_mask: bool,
    },
}

/// The mask in which every element of a tensor like `spec` takes part. Each part of a complex number has its own.
pub fn whole_mask(spec: &Spec) -> Result<Tensor> {
    if !spec.dtype.is_complex() {
        return Tensor::splat_as(spec, 1.0);
    }
    Tensor::converted("backward", Complex::new(1f32, 1.0), spec.dtype, spec.device)?.broadcasted(&spec.lengths())
}

/// A dense gradient, and its mask unless every element counts.
#[derive(Clone)]
pub(super) struct Masked {
    pub gradient: Tensor,
    pub mask: Option<Tensor>,
}

impl From<Masked> for Grad {
    fn from(Masked { gradient, mask }: Masked) -> Self {
        Self::masked(gradient, mask)
    }
}

enum MaskSum {
    /// A mask is wanted, and nothing has arrived.
    Empty,
    Partial(Box<Sum>),
    /// Every element counts, or nobody asks.
    Whole,
}

/// The gradients that have arrived at one tensor, and their masks.
pub(super) struct Arrivals {
    gradient: Sum,
    mask: MaskSum,
}

impl Arrivals {
    pub(super) fn new(wants_mask: bool) -> Self {
        Self { gradient: Sum::default(), mask: if wants_mask { MaskSum::Empty } else { MaskSum::Whole } }
    }

    pub(super) fn wants_mask(&self) -> bool {
        !matches!(self.mask, MaskSum::Whole)
    }

    pub(super) fn add(&mut self, gradient: Grad, mask: Option<Grad>, spec: &Spec) -> Result<()> {
        match (&mut self.mask, mask) {
            (MaskSum::Whole, _) => {}
            (_, None) => self.mask = MaskSum::Whole,
            (MaskSum::Partial(sum), Some(mask)) => sum.add(mask, spec)?,
            (MaskSum::Empty, Some(mask)) => {
                let mut sum = Box::<Sum>::default();
                sum.add(mask, spec)?;
                self.mask = MaskSum::Partial(sum);
            }
        }
        self.gradient.add(gradient, spec)
    }

    /// Everything that has arrived so far.
    pub(super) fn total(&mut self, spec: &Spec) -> Result<Option<Masked>> {
        let Some(gradient) = self.gradient.total(spec)?.cloned() else { return Ok(None) };
        let mask = match &mut self.mask {
            MaskSum::Partial(sum) => sum.total(spec)?.cloned(),
            MaskSum::Empty | MaskSum::Whole => None,
        };
        Ok(Some(Masked { gradient, mask }))
    }

    /// The total gradient and its mask.
    pub(super) fn into_total(self, spec: &Spec) -> Result<(Option<Tensor>, Option<Tensor>)> {
        let mask = match self.mask {
            MaskSum::Partial(sum) => sum.into_total(spec)?,
            MaskSum::Empty | MaskSum::Whole => None,
        };
        Ok((self.gradient.into_total(spec)?, mask))
    }

    /// If only sparse gradients have arrived at the output of `view`, the same as sparse ones of its `input`, each
    /// with its mask.
    pub(super) fn windows_through(&self, view: &View, input: &Spec) -> Option<Vec<(Grad, Option<Grad>)>> {
        let gradients = self.gradient.windows_through(view, input)?;
        let masks = match &self.mask {
            MaskSum::Partial(sum) => sum.windows_through(view, input)?,
            MaskSum::Empty | MaskSum::Whole => Vec::new(),
        };
        let mut masks = masks.into_iter();
        Some(gradients.into_iter().map(|gradient| (gradient, masks.next())).collect())
    }
}
