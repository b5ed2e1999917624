//! Convolutions and their transposes.

use std::sync::Arc;

use gannet_base::length::any_open;
use gannet_base::{Length, Lengths};
#[cfg(feature = "any-gpu")]
use gannet_gpu as gpu;
use gannet_kernels::conv::{self, Geometry, Options, WEIGHT_ORDER};
use gannet_kernels::image::CHANNELS_LAST;
use gannet_kernels::{self as kernels, ArrayMut, ArrayRef, Layout};
use smallvec::{SmallVec, smallvec};

use super::image::{channels_last, check_option, on_all_images, ordered, size_of_image};
use super::precision::{Rounded, half_of_factor};
use crate::apply::{apply, apply_multi};
use crate::autograd::{Backward, Grad, Grads};
use crate::ir::{Batch, fixed_length};
use crate::kernel::{Epilogue, Kernel};
use crate::op::{Op, Outputs, Slot, Spec, Specs};
use crate::{Dtype, Result, Tensor};

/// How a filter moves along `N` axes: along a sequence, down and across an image, or through a volume.
///
/// Each value is at most 2³¹ - 1.
///
/// ```
/// use gannet::{ConvOptions, Dtype, Tensor};
///
/// let (images, filters) = (Tensor::ones(&[8, 3, 32, 32], Dtype::F32)?, Tensor::ones(&[16, 3, 3, 3], Dtype::F32)?);
/// let features = images.conv2d(&filters, None, ConvOptions::default().stride([2, 2]).padding([1, 1]))?;
/// assert_eq!(features.shape(), [8, 16, 16, 16]);
/// # Ok::<(), gannet::Error>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConvOptions<const N: usize = 2> {
    /// The distance between the places where the filter is applied. It is 1 by default.
    pub stride: [usize; N],
    /// The zeros on each side of the input, or what a transposed convolution cuts from each side of its output.
    /// It is 0 by default.
    pub padding: [usize; N],
    /// The distance between the filter's taps. It is 1 by default.
    pub dilation: [usize; N],
    /// The number of equal parts of the channels that are convolved apart. It is 1 by default.
    pub groups: usize,
    /// What a transposed convolution adds to the end of its output: less than the stride or the dilation.
    /// It is 0 by default.
    pub output_padding: [usize; N],
}

impl<const N: usize> Default for ConvOptions<N> {
    fn default() -> Self {
        Self { stride: [1; N], padding: [0; N], dilation: [1; N], groups: 1, output_padding: [0; N] }
    }
}

impl<const N: usize> ConvOptions<N> {
    /// Sets the [`stride`](Self#structfield.stride).
    #[must_use]
    pub fn stride(self, stride: [usize; N]) -> Self {
        Self { stride, ..self }
    }

    /// Sets the [`padding`](Self#structfield.padding).
    #[must_use]
    pub fn padding(self, padding: [usize; N]) -> Self {
        Self { padding, ..self }
    }

    /// Sets the [`dilation`](Self#structfield.dilation).
    #[must_use]
    pub fn dilation(self, dilation: [usize; N]) -> Self {
        Self { dilation, ..self }
    }

    /// Sets the number of [`groups`](Self#structfield.groups).
    #[must_use]
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// Sets the [`output_padding`](Self#structfield.output_padding).
    #[must_use]
    pub fn output_padding(self, output_padding: [usize; N]) -> Self {
        Self { output_padding, ..self }
    }
}

/// [`ConvOptions`] for any number of axes, so that what takes them is compiled once.
#[derive(Clone, Copy)]
pub(super) struct OptionSlices<'a> {
    stride: &'a [usize],
    padding: &'a [usize],
    dilation: &'a [usize],
    groups: usize,
    output_padding: &'a [usize],
}

impl<const N: usize> ConvOptions<N> {
    pub(super) fn as_slices(&self) -> OptionSlices<'_> {
        let Self { stride, padding, dilation, groups, output_padding } = self;
        OptionSlices { stride, padding, dilation, groups: *groups, output_padding }
    }
}

/// Which operand of `y = x * weights` a [`Convolution`] computes from the other two.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ConvRole {
    /// `y`, from `x`, the weights and an optional bias.
    Forward,
    /// The gradient of `x`, from that of `y`, the weights and an optional bias.
    Transposed,
    /// The gradient of the weights, from `x` and the gradient of `y`.
    Weights,
    /// The same, and the gradient of the bias as a second output.
    WeightsAndBias,
}

/// A convolution over two axes of `F32` or `F64` tensors of rank 4, or one of its derivatives.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Convolution {
    /// The method that the user called.
    pub name: &'static str,
    /// What is computed.
    pub role: ConvRole,
    /// How the filter moves over `x`.
    pub geometry: Geometry,
    /// The last two lengths of the first output. They set the padding at the far edges.
    pub size: [Length; 2],
    /// The half float that the user's operands were widened from. A GPU may round both factors to it.
    pub halves: Option<Dtype>,
}

impl Convolution {
    fn gives_images(&self) -> bool {
        matches!(self.role, ConvRole::Forward | ConvRole::Transposed)
    }

    /// The kernel of an op that gives images, with further work on each finished block.
    pub fn convolve(&self, inputs: &[ArrayRef], out: &mut ArrayMut, epilogue: conv::Epilogue) -> kernels::Result {
        let kernel = if self.role == ConvRole::Forward { conv::forward } else { conv::transposed };
        kernel(inputs[0], inputs[1], out.reborrow(), self.geometry, Options { bias: inputs.get(2).copied(), epilogue })
    }

    #[cfg(feature = "any-gpu")]
    fn convolve_on_gpu(
        &self,
        script: &mut gpu::Script,
        inputs: &[gpu::Array],
        outputs: &[gpu::Array],
        epilogue: Option<&gpu::ops::gemm::Epilogue>,
    ) -> gpu::Result {
        use gpu::ops::conv::{Options, forward, transposed, weight_gradient};
        let options = Options { geometry: self.geometry, halves: self.halves, epilogue };
        if !self.gives_images() {
            return weight_gradient(script, inputs[0], inputs[1], outputs[0], outputs.get(1).copied(), options);
        }
        let kernel = if self.role == ConvRole::Forward { forward } else { transposed };
        kernel(script, inputs[0], inputs[1], inputs.get(2).copied(), outputs[0], options)
    }

    /// The op in another role, which gives the gradient of `input`.
    fn toward(&self, role: ConvRole, cx: &Backward, input: usize) -> Self {
        Self { role, size: size_of_image(&cx.spec(input).lengths()), ..*self }
    }
}

impl Op for Convolution {
    fn name(&self) -> &'static str {
        self.name
    }

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }

    fn shape(&self, output: usize, inputs: &[Lengths]) -> Option<Lengths> {
        let first = &inputs[0];
        let second = &inputs[1];
        let groups = self.geometry.groups;
        let leading = match self.role {
            _ if output == 1 => return Some(smallvec![second[1]]),
            ConvRole::Forward => [first[0], second[0]],
            ConvRole::Transposed => [first[0], second[1] * groups],
            ConvRole::Weights | ConvRole::WeightsAndBias => [second[1], first[1] / groups],
        };
        Some(super::image::shape_of_images(&leading, self.size))
    }

    fn is_always_recorded(&self) -> bool {
        any_open(&self.size)
    }

    fn batch(&self, batch: &Batch) -> Option<Result<Outputs>> {
        (self.gives_images() && !batch.mapped[1..].contains(&true)).then(|| on_all_images(Arc::new(*self), batch, 1))
    }

    fn saves(&self, slot: Slot, tracked: &[bool]) -> bool {
        matches!(slot, Slot::Input(index @ (0 | 1)) if tracked[1 - index])
    }

    fn backward(&self, cx: &Backward) -> Result<Grads> {
        let grad = cx.grad()?;
        let wanted = cx.wanted();
        if !self.gives_images() {
            let bias = cx.grads().get(1).and_then(Option::as_ref);
            return cx.each(|index| {
                let other = cx.input(1 - index)?;
                match (index, bias) {
                    (0, _) => apply(self.toward(ConvRole::Transposed, cx, 0), &[&other, &grad]),
                    (_, None) => apply(self.toward(ConvRole::Forward, cx, 1), &[&other, &grad]),
                    (_, Some(bias)) => apply(self.toward(ConvRole::Forward, cx, 1), &[&other, &grad, bias]),
                }
            });
        }
        // Two kernels read the gradient, and would each copy it.
        let grad = grad.in_memory_order(CHANNELS_LAST)?;
        let is_forward = self.role == ConvRole::Forward;
        let wants_bias = wanted.get(2) == Some(&true);
        let mut grads: Grads = smallvec![None, None, None];
        grads.truncate(wanted.len());
        if wanted[1] {
            let input = cx.input(0)?;
            let role = if is_forward && wants_bias { ConvRole::WeightsAndBias } else { ConvRole::Weights };
            let operands = if is_forward { [&input, &grad] } else { [&grad, &input] };
            let outputs = apply_multi(self.toward(role, cx, 1), &operands)?;
            grads[1..].iter_mut().zip(outputs).for_each(|(place, output)| *place = Some(Grad::Dense(output)));
        }
        if wants_bias && grads[2].is_none() {
            grads[2] = Some(grad.sum(Some(&[0, 2, 3]), false)?.into());
        }
        if wanted[0] {
            let role = if is_forward { ConvRole::Transposed } else { ConvRole::Forward };
            grads[0] = Some(apply(self.toward(role, cx, 0), &[&grad, &cx.input(1)?])?.into());
        }
        Ok(grads)
    }
}

// SAFETY: it promises nothing but to write its own outputs alone.
unsafe impl Kernel for Convolution {
    fn relayout(&self, index: usize, input: &Layout) -> Option<Layout> {
        match index {
            1 if self.gives_images() => {
                // The kernels pack weights that are contiguous along either axis of channels.
                let has_run = input.axes().take(2).any(|(len, stride)| stride == 1 && len > 1);
                let is_fine = has_run || input.permute(&WEIGHT_ORDER).is_contiguous();
                if is_fine { None } else { Layout::ordered(input.shape(), &WEIGHT_ORDER) }
            }
            2 => (!input.is_contiguous()).then(|| input.packed()),
            _ => channels_last(input),
        }
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        let first = inputs[0].shape();
        let second = inputs[1].shape();
        let dtype = inputs[0].dtype;
        let [height, width] = self.size.map(Length::example);
        let groups = self.geometry.groups;
        let images = |channels| ordered(self.name, [first[0], channels, height, width], CHANNELS_LAST, dtype);
        let weights = || ordered(self.name, [second[1], first[1] / groups, height, width], WEIGHT_ORDER, dtype);
        match self.role {
            ConvRole::Forward => images(second[0])?.alone(),
            ConvRole::Transposed => images(second[1].saturating_mul(groups))?.alone(),
            ConvRole::Weights => weights()?.alone(),
            ConvRole::WeightsAndBias => Ok(smallvec![weights()?, Spec::packed(self.name, &second[1..2], dtype)?]),
        }
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        let (first, rest) = outputs.split_first_mut().expect("there is an output");
        if self.gives_images() {
            return self.convolve(inputs, first, None);
        }
        let bias = rest.first_mut().map(ArrayMut::reborrow);
        conv::weight_gradient(inputs[0], inputs[1], first.reborrow(), bias, self.geometry)
    }

    #[cfg(feature = "any-gpu")]
    fn run_on_gpu(&self, script: &mut gpu::Script, inputs: &[gpu::Array], outputs: &[gpu::Array]) -> gpu::Result {
        self.convolve_on_gpu(script, inputs, outputs, None)
    }

    #[cfg(feature = "any-gpu")]
    fn run_on_gpu_with_epilogue(
        &self,
        script: &mut gpu::Script,
        inputs: &[gpu::Array],
        output: gpu::Array,
        epilogue: &gpu::ops::gemm::Epilogue,
    ) -> gpu::Result {
        self.convolve_on_gpu(script, inputs, &[output], Some(epilogue))
    }

    fn half_factor(&self, index: usize) -> Option<Dtype> {
        self.halves.filter(|_| index < 2)
    }

    fn has_epilogue(&self) -> bool {
        self.gives_images()
    }

    fn run_with_epilogue(&self, inputs: &[ArrayRef], output: ArrayMut, epilogue: Epilogue) -> kernels::Result {
        let strides = [0, output.shape()[1]];
        // SAFETY: a convolution reports each block of pixels and channels once, when it has finished that.
        unsafe { epilogue.follow_blocks(output, strides, &|out, report| self.convolve(inputs, out, Some(report))) }
    }
}

impl Tensor {
    /// Convolves `[batch, channels, length]` with `weight` of `[outputs, channels / groups, taps]` and adds `bias` of
    /// `[outputs]`. Otherwise as [`Self::conv2d`].
    #[track_caller]
    pub fn conv1d(&self, weight: &Self, bias: Option<&Self>, options: ConvOptions<1>) -> Result<Self> {
        self.convolved("conv1d", ConvRole::Forward, weight, bias, options.as_slices())
    }

    /// Convolves `[batch, channels, height, width]` with `weight` of `[outputs, channels / groups, rows, columns]`
    /// and adds `bias` of `[outputs]`. As in PyTorch, the filter is not flipped and the batch axis may be left out.
    ///
    /// The result's channels lie next to each other in memory, as the next convolution or pooling reads them.
    /// Each output depends on its own window alone, and small whole numbers stay exact.
    #[track_caller]
    pub fn conv2d(&self, weight: &Self, bias: Option<&Self>, options: ConvOptions) -> Result<Self> {
        self.convolved("conv2d", ConvRole::Forward, weight, bias, options.as_slices())
    }

    /// The transpose of [`Self::conv1d`], with `weight` of `[channels, outputs / groups, taps]`, plus `bias`.
    #[track_caller]
    pub fn conv_transpose1d(&self, weight: &Self, bias: Option<&Self>, options: ConvOptions<1>) -> Result<Self> {
        self.convolved("conv_transpose1d", ConvRole::Transposed, weight, bias, options.as_slices())
    }

    /// The transpose of [`Self::conv2d`], with `weight` of `[channels, outputs / groups, rows, columns]`, plus `bias`.
    /// A length of `n` becomes `(n - 1) * stride + (taps - 1) * dilation + 1 - 2 * padding + output_padding`.
    #[track_caller]
    pub fn conv_transpose2d(&self, weight: &Self, bias: Option<&Self>, options: ConvOptions) -> Result<Self> {
        self.convolved("conv_transpose2d", ConvRole::Transposed, weight, bias, options.as_slices())
    }

    #[track_caller]
    fn convolved(
        &self,
        name: &'static str,
        role: ConvRole,
        weight: &Self,
        bias: Option<&Self>,
        options: OptionSlices,
    ) -> Result<Self> {
        if let Some(Rounded { x, weight, bias, .. }) = &Rounded::of(self, weight, bias)? {
            return x.convolved(name, role, weight, bias.as_ref(), options)?.cast(self.dtype());
        }
        let lengths = self.convolved_size(name, role, weight, bias, options)?;
        let OptionSlices { stride, padding, dilation, groups, .. } = options;
        let axes = stride.len();
        // A sequence is an image of one row.
        let first = 2 - axes;
        let mut size = [Length::ONE; 2];
        size[first..].copy_from_slice(&lengths);
        let mut geometry = Geometry { stride: [1; 2], padding: [0; 2], dilation: [1; 2], groups };
        geometry.stride[first..].copy_from_slice(stride);
        geometry.padding[first..].copy_from_slice(padding);
        geometry.dilation[first..].copy_from_slice(dilation);
        let op = Convolution { name, role, geometry, size, halves: half_of_factor(self.dtype()) };
        let (x, mut weight) = (blame!(name, self.as_images(axes)), blame!(name, weight.as_images(axes)));
        // Copied here, the weight serves the backward pass too, and a constant one is copied once for a whole graph.
        if op.relayout(1, weight.layout()).is_some() {
            weight = blame!(name, weight.in_memory_order(WEIGHT_ORDER));
        }
        let bias = match bias {
            Some(bias) => Some(blame!(name, bias.widened())),
            None => None,
        };
        let inputs: SmallVec<[_; 3]> = [&x, &weight].into_iter().chain(&bias).collect();
        Ok(blame!(name, apply(op, &inputs)?.like_images(self, axes)))
    }

    /// The lengths of the result along the axes that the filter moves on, or the error of `name` if the operands do not
    /// fit.
    #[track_caller]
    pub(super) fn convolved_size(
        &self,
        name: &'static str,
        role: ConvRole,
        weight: &Self,
        bias: Option<&Self>,
        options: OptionSlices,
    ) -> Result<Lengths> {
        let OptionSlices { stride, padding, dilation, groups, output_padding } = options;
        let axes = stride.len();
        self.expect_images(name, axes)?;
        [weight].into_iter().chain(bias).try_for_each(|other| self.expect_same_dtype(name, other))?;
        check_option(name, self, "stride", stride, 1)?;
        check_option(name, self, "padding", padding, 0)?;
        check_option(name, self, "dilation", dilation, 1)?;
        check_option(name, self, "groups", &[groups], 1)?;
        let (shape, filter) = (self.sizes(), weight.sizes());
        let wrong = |cause: String| error!(Shape, name, "{shape:?} with a weight of {filter:?}: {cause}");
        if filter.len() != axes + 2 {
            return Err(wrong(format!("the weight must have {} axes", axes + 2)));
        }
        let outputs = output_channels(role, shape[shape.len() - axes - 1], filter, groups).map_err(wrong)?;
        if let Some(bias) = bias.filter(|bias| bias.sizes() != [outputs]) {
            return Err(wrong(format!("the bias is {:?}, not [{outputs}]", bias.sizes())));
        }
        let mut size = Lengths::from_elem(Length::ONE, axes);
        for (axis, size) in size.iter_mut().enumerate() {
            let steps = [stride, padding, dilation, output_padding].map(|values| values[axis]);
            let len = self.lengths()[shape.len() - axes + axis];
            let taps = fixed_length(weight.lengths()[2 + axis]);
            *size = output_length(role, len, taps, steps).map_err(wrong)?;
        }
        Ok(size)
    }
}

/// The channels of the output, or why the weight does not fit those of the input.
fn output_channels(role: ConvRole, channels: usize, filter: &[usize], groups: usize) -> Result<usize, String> {
    let whole = filter[0];
    let grouped = filter[1].saturating_mul(groups);
    let (inputs, outputs) = if role == ConvRole::Forward { (grouped, whole) } else { (whole, grouped) };
    if !whole.is_multiple_of(groups) {
        Err(format!("its first axis does not divide into {groups} groups"))
    } else if inputs != channels {
        Err(format!("the input has {channels} channels, but the weight takes {inputs}"))
    } else {
        Ok(outputs)
    }
}

/// The length of the output along an axis, given the stride, padding, dilation and output padding; or why it has none.
fn output_length(role: ConvRole, length: Length, taps: usize, steps: [usize; 4]) -> Result<Length, String> {
    let len = length.example();
    let [stride, padding, dilation, extra] = steps.map(|step| step as i128);
    let (span, padded) = ((taps as i128 - 1) * dilation + 1, len as i128 + 2 * padding);
    let output = match role {
        _ if taps == 0 => return Err("the filter is empty".into()),
        ConvRole::Forward if extra > 0 => return Err("only a transposed convolution has output_padding".into()),
        ConvRole::Forward if span > padded => {
            return Err(format!("the filter spans {span}, more than the padded input's {padded}"));
        }
        ConvRole::Forward => (padded - span) / stride + 1,
        _ if extra >= stride.max(dilation) => {
            return Err(format!("output_padding {extra} is less than neither the stride nor the dilation"));
        }
        _ if len == 0 => return Err("the input has no positions".into()),
        _ => (len as i128 - 1) * stride + span - 2 * padding + extra,
    };
    let Some(output) = usize::try_from(output).ok().filter(|&output| output > 0) else {
        return Err(format!("the output would have length {output}"));
    };
    Ok(match role {
        _ if !length.is_open() => output.into(),
        ConvRole::Forward => (length + Length::number((2 * padding - span) as isize)) / steps[0] + 1,
        _ => (length - len) * steps[0] + output,
    })
}
