//! Convolution and pooling over three axes, by the kernels for images on each layer of depth.

use gannet_base::{Length, Lengths};

use super::{ConvOptions, ConvRole, PadMode, PoolOptions, View, Window, assemble};
use crate::apply::composite;
use crate::autograd::refs;
use crate::{Result, Tensor};

/// The values of an option down and across.
fn in_plane([_, down, across]: [usize; 3]) -> [usize; 2] {
    [down, across]
}

impl ConvOptions<3> {
    fn in_plane(&self) -> ConvOptions {
        let [stride, padding, dilation, output_padding] =
            [self.stride, self.padding, self.dilation, self.output_padding].map(in_plane);
        ConvOptions { stride, padding, dilation, groups: self.groups, output_padding }
    }
}

/// `map` of each image of `[batch, depth, height, width, channels]`, in the same order of axes.
fn on_layers(layers: &Tensor, map: &dyn Fn(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
    let shape = layers.lengths();
    let images = layers.reshaped(&[shape[0] * shape[1], shape[2], shape[3], shape[4]])?.permuted(&[0, 3, 1, 2])?;
    let mapped = map(&images)?.permuted(&[0, 2, 3, 1])?;
    mapped.reshaped(&[&shape[..2], &mapped.lengths()[1..]].concat())
}

/// The `[.., rows, columns]` filters at each depth of `weight`.
fn filters(weight: &Tensor) -> Result<Vec<Tensor>> {
    // Those of an empty weight are all alike, and may be more than could be walked.
    let taps = if weight.size() == 0 { 1 } else { weight.sizes()[2] };
    let weight = weight.widened()?.to_contiguous()?;
    (0..taps).map(|tap| weight.select(2, tap as isize)).collect()
}

impl Tensor {
    /// Convolves `[batch, channels, depth, height, width]` with `weight` of `[outputs, channels / groups, layers, rows,
    /// columns]` and adds `bias` of `[outputs]`. Otherwise as [`Self::conv2d`].
    #[track_caller]
    pub fn conv3d(&self, weight: &Self, bias: Option<&Self>, options: ConvOptions<3>) -> Result<Self> {
        let op = "conv3d";
        let depth = self.convolved_size(op, ConvRole::Forward, weight, bias, options.as_slices())?[0];
        composite(op, || {
            let mut layers = self.as_layers()?;
            let mut total = None::<Self>;
            if options.padding[0] > 0 {
                layers =
                    layers.pad(&[[0; 2], [options.padding[0]; 2], [0; 2], [0; 2], [0; 2]], PadMode::Constant(0.0))?;
            }
            let bias = bias.map(Self::widened).transpose()?;
            for (tap, filter) in filters(weight)?.iter().enumerate() {
                let reached =
                    layers.stepped(1, (tap * options.dilation[0]).into(), depth, options.stride[0] as isize)?;
                let bias = if tap == 0 { bias.as_ref() } else { None };
                let term = on_layers(&reached, &|images| images.conv2d(filter, bias, options.in_plane()))?;
                total = Some(if let Some(total) = total { total.add(&term)? } else { term });
            }
            total.expect("a filter is not empty").like_volumes(self)
        })
    }

    /// The transpose of [`Self::conv3d`], with `weight` of `[channels, outputs / groups, layers, rows, columns]`, plus
    /// `bias`.
    #[track_caller]
    pub fn conv_transpose3d(&self, weight: &Self, bias: Option<&Self>, options: ConvOptions<3>) -> Result<Self> {
        let op = "conv_transpose3d";
        let depth = self.convolved_size(op, ConvRole::Transposed, weight, bias, options.as_slices())?[0];
        composite(op, || {
            let layers = self.as_layers()?;
            let mut windows = Vec::new();
            let mut terms = Vec::new();
            let len = layers.lengths()[1];
            let step = options.stride[0] as isize;
            for (tap, filter) in filters(weight)?.iter().enumerate() {
                terms.push(on_layers(&layers, &|images| images.conv_transpose2d(filter, None, options.in_plane()))?);
                let start = (tap * options.dilation[0]).into();
                windows.push(Window::of([View::Slice { axis: 1, start, len, step }]));
            }
            let mut shape = terms[0].lengths();
            shape[1] = depth + 2 * options.padding[0];
            let kept = assemble(op, &shape, windows, &refs(&terms))?.stepped(1, options.padding[0].into(), depth, 1)?;
            let shifted = if let Some(bias) = bias { kept.add(&bias.widened()?)? } else { kept };
            shifted.like_volumes(self)
        })
    }

    /// [`Self::max_pool2d`] for `[batch, channels, depth, height, width]`.
    #[track_caller]
    pub fn max_pool3d(&self, options: PoolOptions<3>) -> Result<Self> {
        self.pooled_volumes("max_pool3d", options, Self::max_pool2d)
    }

    /// [`Self::avg_pool2d`] for `[batch, channels, depth, height, width]`.
    #[track_caller]
    pub fn avg_pool3d(&self, options: PoolOptions<3>) -> Result<Self> {
        self.pooled_volumes("avg_pool3d", options, Self::avg_pool2d)
    }

    /// Pools each layer, and then through the layers.
    #[track_caller]
    fn pooled_volumes(
        &self,
        op: &'static str,
        options: PoolOptions<3>,
        pool: fn(&Self, PoolOptions) -> Result<Self>,
    ) -> Result<Self> {
        self.expect_images(op, 3)?;
        let PoolOptions { kernel, stride, padding, ceil_mode, count_include_pad } = options;
        let of = |[kernel, stride, padding]: [[usize; 2]; 3]| PoolOptions {
            kernel,
            stride,
            padding,
            ceil_mode,
            count_include_pad,
        };
        composite(op, || {
            let layers =
                on_layers(&self.as_layers()?, &|images| pool(images, of([kernel, stride, padding].map(in_plane))))?;
            let mut shape = layers.lengths();
            let columns =
                layers.reshaped(&[shape[0], shape[1], shape[2] * shape[3], shape[4]])?.permuted(&[0, 3, 1, 2])?;
            let pooled =
                pool(&columns, of([[kernel[0], 1], [stride[0], 1], [padding[0], 0]]))?.permuted(&[0, 2, 3, 1])?;
            shape[1] = pooled.lengths()[1];
            pooled.reshaped(&shape)?.like_volumes(self)
        })
    }

    /// Volumes as row-major `[batch, depth, height, width, channels]`, with halves widened.
    fn as_layers(&self) -> Result<Self> {
        let shape = [&[Length::ONE][..5 - self.rank()], &self.lengths()].concat();
        self.widened()?.reshaped(&shape)?.permuted(&[0, 2, 3, 4, 1])?.to_contiguous()
    }

    /// Gives such layers the axes and dtype of the `original` of [`Self::as_layers`].
    fn like_volumes(&self, original: &Self) -> Result<Self> {
        let volumes = self.permuted(&[0, 4, 1, 2, 3])?;
        volumes.reshaped(&Lengths::from_slice(&volumes.lengths()[5 - original.rank()..]))?.cast(original.dtype())
    }
}
