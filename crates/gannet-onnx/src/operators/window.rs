//! How the windows of a convolution or a pooling lie along an axis.

use gannet_core::{Result, Tensor};

use crate::call::Call;
use crate::host;
use crate::program::{bounded, missing};

/// Tap `t` of window `w` is at `w * stride + t * dilation - before`. All but `count` are below 2³¹.
#[derive(Clone, Copy)]
pub(super) struct Slide {
    /// The length of the axis.
    pub(super) len: usize,
    /// The number of windows.
    pub(super) count: usize,
    pub(super) taps: usize,
    pub(super) stride: usize,
    pub(super) dilation: usize,
    pub(super) before: usize,
    pub(super) after: usize,
}

impl Slide {
    /// One window of one tap.
    pub(super) const UNIT: Self = Self { len: 1, count: 1, taps: 1, stride: 1, dilation: 1, before: 0, after: 0 };

    pub(super) fn span(&self) -> usize {
        (self.taps - 1) * self.dilation + 1
    }

    pub(super) fn position(&self, window: usize, tap: usize) -> i64 {
        (window * self.stride + tap * self.dilation) as i64 - self.before as i64
    }

    /// The taps of `window` that lie in `low..high`.
    pub(super) fn taps_within(&self, window: usize, low: i64, high: i64) -> std::ops::Range<usize> {
        let first_from = |bound: i64| ((bound - self.position(window, 0)).max(0) as usize).div_ceil(self.dilation);
        first_from(low).min(self.taps)..first_from(high).min(self.taps)
    }

    /// `[count, taps]` positions, with `len` for those outside the axis.
    pub(super) fn positions(&self) -> Result<Tensor> {
        let len = self.len as i64;
        let position =
            |place| Some(self.position(place / self.taps, place % self.taps)).filter(|at| (0..len).contains(at));
        host::table(&[self.count, self.taps], |place| position(place).unwrap_or(len))
    }
}

/// The node's strides, dilations and explicit pads for axes of these lengths, with no windows counted yet.
pub(super) fn declared(call: &Call, lens: &[usize], kernel: &[usize]) -> Result<Vec<Slide>> {
    let rank = lens.len();
    require!(rank > 0 && kernel.len() == rank, Shape, "a kernel of {kernel:?} does not fit lengths of {lens:?}");
    let (strides, dilations) = (call.sizes("strides", rank, 1)?, call.sizes("dilations", rank, 1)?);
    let pads = if auto_pad(call)? == "NOTSET" { call.sizes("pads", 2 * rank, 0)? } else { vec![0; 2 * rank] };
    let slide = |axis: usize| {
        Ok(Slide {
            len: bounded("a length", lens[axis] as i64, 0)?,
            count: 0,
            taps: bounded("the kernel's size", kernel[axis] as i64, 1)?,
            stride: strides[axis],
            dilation: dilations[axis],
            before: pads[axis],
            after: pads[rank + axis],
        })
    };
    (0..rank).map(slide).collect()
}

pub(super) fn auto_pad(call: &Call) -> Result<&'static str> {
    let given = call.choice("auto_pad", &["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID", ""])?;
    Ok(if given.is_empty() { "NOTSET" } else { given })
}

/// The windows that the node lays over axes of these lengths.
pub(super) fn slides(call: &Call, lens: &[usize], kernel: &[usize]) -> Result<Vec<Slide>> {
    let mut slides = declared(call, lens, kernel)?;
    let auto_pad = auto_pad(call)?;
    let rounds_up = auto_pad == "NOTSET" && call.flag("ceil_mode", false)?;
    for slide in &mut slides {
        let Slide { len, stride, .. } = *slide;
        let span = slide.span();
        if auto_pad.starts_with("SAME") {
            let total = (len.div_ceil(stride).saturating_sub(1) * stride + span).saturating_sub(len);
            let total = bounded("the padding", total as i64, 0)?;
            slide.before = if auto_pad == "SAME_UPPER" { total / 2 } else { total - total / 2 };
            slide.after = total - slide.before;
        }
        let room = (len + slide.before + slide.after + if rounds_up { stride - 1 } else { 0 }).checked_sub(span);
        slide.count = room
            .ok_or_else(|| fault!(Shape, "a kernel of {kernel:?} is larger than {lens:?} with its padding"))?
            / stride
            + 1;
        // Rounding up never adds a window that starts in the padding.
        if rounds_up && (slide.count - 1) * stride >= len + slide.before {
            slide.count -= 1;
        }
    }
    Ok(slides)
}

/// The attribute `kernel_shape`, for `rank` axes.
pub(super) fn kernel_shape(call: &Call, rank: usize) -> Result<Vec<usize>> {
    call.ints("kernel_shape")?.ok_or_else(|| missing("kernel_shape"))?;
    call.sizes("kernel_shape", rank, 1)
}
