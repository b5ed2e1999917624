//! Groups narrower than a vector, joined with their neighbours under block-diagonal weights.

use std::sync::atomic::{AtomicBool, Ordering};

use super::problem::{Axis, Problem};
use crate::Result;
use crate::buffer::Scratch;
use crate::gemm::lanes;
use crate::pool::{self, Shared};
use crate::simd::{Float, Mask};

/// A problem with fewer and wider groups, and the weights that it points at, in [`super::WEIGHT_ORDER`].
pub(super) struct Merged<T> {
    pub problem: Problem<T>,
    pub weights: Scratch<T>,
}

impl<T: Float> Merged<T> {
    /// The wider problem with weights of zero, unless the groups are best left as they are.
    pub(super) fn blank(narrow: &Problem<T>) -> Result<Option<Self>> {
        let Problem { groups, inputs, outputs, axes: [down, across], .. } = *narrow;
        let most = lanes::<T>().max(8) / inputs.max(outputs).max(1);
        let factor = (2..=most).rfind(|factor| groups % factor == 0);
        let Some(factor) = factor.filter(|_| !narrow.is_depthwise() && inputs * outputs > 0) else { return Ok(None) };
        let (channels, tap_stride) = (groups * outputs, factor * inputs * groups * outputs);
        let weights = Scratch::zeroed(down.taps * across.taps * tap_stride)?;
        let strided = |axis: Axis, taps: usize| Axis { tap_stride: (taps * tap_stride) as isize, ..axis };
        let problem = Problem {
            axes: [strided(down, across.taps), strided(across, 1)],
            groups: groups / factor,
            inputs: factor * inputs,
            outputs: factor * outputs,
            weights: Shared::new(weights.as_ptr()),
            group_stride: (factor * outputs) as isize,
            input_stride: channels as isize,
            output_stride: 1,
            ..*narrow
        };
        Ok(Some(Self { problem, weights }))
    }

    /// [`Self::blank`] with the weights filled in; but `None` unless the `values` that they multiply are all finite,
    /// as a zero would carry any other into the neighbouring groups.
    ///
    /// # Safety
    /// The weights are readable.
    pub(super) unsafe fn filled(narrow: &Problem<T>, values: &[T]) -> Result<Option<Self>> {
        let Some(mut merged) = Self::blank(narrow)?.filter(|_| are_finite(values)) else { return Ok(None) };
        // SAFETY: the caller's promise.
        merged.for_weights(narrow, |own, original| *own = unsafe { *original });
        merged.problem.weights = Shared::new(merged.weights.as_ptr());
        Ok(Some(merged))
    }

    /// Calls `f` with each weight on the diagonal, and the address of its original.
    pub(super) fn for_weights(&mut self, narrow: &Problem<T>, f: impl Fn(&mut T, *mut T)) {
        let Problem { groups, inputs, outputs, axes: [down, across], .. } = *narrow;
        let factor = groups / self.problem.groups;
        for (tap, group) in (0..down.taps * across.taps).flat_map(|tap| (0..groups).map(move |group| (tap, group))) {
            let filter = narrow.filter(group, tap / across.taps, tap % across.taps);
            let corner = ((tap * factor + group % factor) * inputs * groups + group) * outputs;
            for input in 0..inputs {
                for (output, own) in self.weights[corner + input * groups * outputs..][..outputs].iter_mut().enumerate()
                {
                    f(own, filter.at(input, output).address.cast_mut().cast());
                }
            }
        }
    }
}

fn are_finite<T: Float>(values: &[T]) -> bool {
    let all = AtomicBool::new(true);
    pool::for_ranges(values.len(), 1, |part| _ = all.fetch_and(is_finite(&values[part]), Ordering::Relaxed));
    all.into_inner()
}

simd! {
    pub(super) fn is_finite<T, V>(values: &[T]) -> bool {
        let zero = V::constant(0.0);
        let poison = (0..values.len()).step_by(V::LANES).fold(zero, |poison, at| poison.or(V::read(values, at) * zero));
        !poison.is_nan().any()
    }
}
