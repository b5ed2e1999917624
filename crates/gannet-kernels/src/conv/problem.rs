//! One convolution, as addresses and sizes.

use std::ops::Range;

use super::{Geometry, MAX_STEP};
use crate::ArrayRef;
use crate::gemm::Matrix;
use crate::image::{Images, Line, lengths, lines};
use crate::pool::Shared;
use crate::simd::Float;

/// How the filter moves along one axis.
#[derive(Clone, Copy)]
pub(super) struct Axis {
    pub input: usize,
    pub output: usize,
    pub taps: usize,
    pub stride: usize,
    pub dilation: usize,
    pub padding: isize,
    /// From the weights of one tap to those of the next.
    pub tap_stride: isize,
}

impl Axis {
    /// What `tap` of `output` reads; it may lie outside the input.
    #[inline(always)]
    pub(super) fn position(&self, output: usize, tap: usize) -> isize {
        (output * self.stride + tap * self.dilation) as isize - self.padding
    }

    /// [`Self::position`], if that is inside the input.
    #[inline(always)]
    pub(super) fn inside(&self, output: usize, tap: usize) -> Option<usize> {
        Some(self.position(output, tap) as usize).filter(|&position| position < self.input)
    }

    /// The taps of `output` that lie inside the input.
    #[inline(always)]
    pub(super) fn taps_inside(&self, output: usize) -> Range<usize> {
        let taps_before = |limit: isize| match limit.max(0) as usize {
            limit if self.dilation == 1 => limit.min(self.taps),
            limit => limit.div_ceil(self.dilation).min(self.taps),
        };
        taps_before(-self.position(output, 0))..taps_before(self.input as isize - self.position(output, 0))
    }

    /// The outputs for which all of `taps`, which is not empty, lie inside the input.
    #[inline]
    pub(super) fn interior(&self, taps: Range<usize>) -> Range<usize> {
        let outputs_before = |limit: isize| (limit.max(0) as usize).div_ceil(self.stride).min(self.output);
        let start = outputs_before(-self.position(0, taps.start));
        start..outputs_before(self.input as isize - self.position(0, taps.end - 1)).max(start)
    }

    /// The axis of the transpose that gives inputs `remainder`, `remainder + stride` and so on; the tap here that
    /// is its first; and by how much the tap here falls from each of its taps to the next.
    pub(super) fn phase(&self, remainder: usize) -> (Self, usize, usize) {
        let (mut common, mut rest) = (self.stride, self.dilation);
        while rest > 0 {
            (common, rest) = (rest, common % rest);
        }
        let (step, stride) = (self.stride / common, self.stride as isize);
        let distance = |tap: usize| self.position(0, tap) - remainder as isize;
        let last = match self.dilation {
            1 => self.taps.checked_sub(1 + distance(self.taps.saturating_sub(1)).rem_euclid(stride) as usize),
            _ => (0..self.taps).rev().take(step).find(|&tap| distance(tap) % stride == 0),
        };
        let axis = Self {
            input: self.output,
            output: (self.input - remainder).div_ceil(self.stride),
            taps: last.map_or(0, |last| last / step + 1),
            stride: 1,
            dilation: self.dilation / common,
            padding: last.map_or(0, |last| distance(last) / stride),
            tap_stride: self.tap_stride.wrapping_mul(-(step as isize)),
        };
        (axis, last.unwrap_or(0), step)
    }
}

/// The part of `range` inside `bounds`; if there is none, an empty range within `range`.
#[inline(always)]
pub(super) fn clipped(range: &Range<usize>, bounds: &Range<usize>) -> Range<usize> {
    let clip = |position: usize| position.max(range.start).min(range.end);
    clip(bounds.start)..clip(bounds.end)
}

/// `target = bias + convolution of source with weights`.
#[derive(Clone, Copy)]
pub(super) struct Problem<T> {
    pub batch: usize,
    /// Down and across.
    pub axes: [Axis; 2],
    pub groups: usize,
    /// The source's channels in a group.
    pub inputs: usize,
    /// The target's channels in a group.
    pub outputs: usize,
    pub source: Images<T>,
    pub target: Images<T>,
    pub weights: Shared<T>,
    pub group_stride: isize,
    pub input_stride: isize,
    pub output_stride: isize,
    /// Null for none.
    pub bias: Shared<T>,
}

impl<T: Float> Problem<T> {
    /// Panics unless the arrays fit each other.
    pub(super) fn new(x: ArrayRef, weights: ArrayRef, y: ArrayRef, geometry: Geometry) -> Self {
        let Geometry { stride, padding, dilation, groups } = geometry;
        let from = lengths(x);
        let filter = lengths(weights);
        let to = lengths(y);
        let strides = weights.layout().strides();
        assert!([x, weights, y].iter().all(|array| array.dtype() == T::DTYPE), "the dtypes differ");
        let channels_fit = filter[1].checked_mul(groups) == Some(from[1]) && filter[0] == to[1];
        assert!(
            from[0] == to[0] && channels_fit && to[1].is_multiple_of(groups),
            "{from:?}, {filter:?} and {to:?} do not fit"
        );
        let in_range = stride.iter().chain(&dilation).all(|step| (1..=MAX_STEP).contains(step));
        assert!(in_range && padding.iter().all(|&zeros| zeros <= MAX_STEP), "{geometry:?} is out of range");
        let axes = [0, 1].map(|axis| Axis {
            input: from[2 + axis],
            output: to[2 + axis],
            taps: filter[2 + axis],
            stride: stride[axis],
            dilation: dilation[axis],
            padding: padding[axis] as isize,
            tap_stride: strides[2 + axis],
        });
        let outputs = to[1] / groups;
        Self {
            batch: from[0],
            axes,
            groups,
            inputs: filter[1],
            outputs,
            source: Images::of(x),
            target: Images::of(y),
            weights: Shared::new(weights.first()),
            group_stride: strides[0].wrapping_mul(outputs as isize),
            input_stride: strides[1],
            output_stride: strides[0],
            bias: Shared::new(std::ptr::null()),
        }
    }

    /// Panics unless the bias has `len` contiguous values.
    pub(super) fn with_bias(self, bias: Option<ArrayRef>, len: usize) -> Self {
        let Some(bias) = bias else { return self };
        assert!(bias.shape() == [len] && bias.dtype() == T::DTYPE && bias.layout().is_contiguous(), "a wrong bias");
        Self { bias: Shared::new(bias.first()), ..self }
    }

    /// The part of the transpose that gives the pixels of the source with these remainders by the stride.
    pub(super) fn phase(&self, [row, column]: [usize; 2]) -> Self {
        let [(down, first_row, _), (across, first_column, _)] = [self.axes[0].phase(row), self.axes[1].phase(column)];
        let target = Images {
            first: Shared::new(self.source.at(0, row, column)),
            row_stride: self.source.row_stride.wrapping_mul(self.axes[0].stride),
            pixel_stride: self.source.pixel_stride.wrapping_mul(self.axes[1].stride),
            ..self.source
        };
        Self {
            axes: [down, across],
            inputs: self.outputs,
            outputs: self.inputs,
            source: self.target,
            target,
            weights: Shared::new(self.filter(0, first_row, first_column).address.cast()),
            input_stride: self.output_stride,
            output_stride: self.input_stride,
            ..*self
        }
    }

    /// One tap's weights, with a row per input and a column per output.
    #[inline(always)]
    pub(super) fn filter(&self, group: usize, row: usize, column: usize) -> Matrix {
        let tap = row as isize * self.axes[0].tap_stride + column as isize * self.axes[1].tap_stride;
        let first = self.weights.get().wrapping_offset(group as isize * self.group_stride + tap);
        Matrix::new(first.cast_const(), self.input_stride, self.output_stride)
    }

    /// The bias from a channel of the target on, or null.
    #[inline(always)]
    pub(super) fn bias_from(&self, channel: usize) -> *const T {
        if self.bias.get().is_null() { std::ptr::null() } else { self.bias.get().wrapping_add(channel) }
    }

    /// The pixels of the target.
    pub(super) fn pixels(&self) -> usize {
        self.batch * self.axes[0].output * self.axes[1].output
    }

    /// The products in each output, counted by row of the filter, then column, then input.
    pub(super) fn terms(&self) -> usize {
        self.axes[0].taps * self.axes[1].taps * self.inputs
    }

    /// The lines of the target that hold `pixels`.
    #[inline(always)]
    pub(super) fn lines(&self, pixels: Range<usize>) -> impl Iterator<Item = Line> + Clone + use<T> {
        lines([self.axes[0].output, self.axes[1].output], pixels)
    }

    /// Whether all the target's pixels are evenly spaced.
    pub(super) fn has_even_target(&self) -> bool {
        let Images { image_stride, row_stride, pixel_stride, .. } = self.target;
        row_stride == self.axes[1].output * pixel_stride && image_stride == self.axes[0].output * row_stride
    }

    pub(super) fn is_matrix_product(&self) -> bool {
        let is_plain = |axis: &Axis| (axis.taps, axis.stride, axis.padding) == (1, 1, 0) && axis.input == axis.output;
        self.groups == 1 && self.axes.iter().all(is_plain)
    }

    pub(super) fn is_depthwise(&self) -> bool {
        self.inputs == 1 && self.outputs == 1
    }
}
