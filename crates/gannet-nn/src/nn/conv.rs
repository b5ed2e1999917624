//! Convolution and pooling layers.

use gannet_core::ops::{ConvOptions, Interpolation, PoolOptions};
use gannet_core::{Dim, Generator, Result, Tensor, Var, ensure};

use super::{Init, Module};

/// A weight of `[first, second / groups, ..kernel]` and a bias for `outputs`, as PyTorch draws them.
fn parameters(
    op: &'static str,
    [first, second]: [usize; 2],
    outputs: usize,
    kernel: &[usize],
    groups: usize,
    generator: &Generator,
) -> Result<(Var, Var)> {
    let divides = groups > 0 && first.is_multiple_of(groups) && second.is_multiple_of(groups);
    ensure!(divides, Shape, op, "{first} and {second} channels do not make {groups} equal groups");
    let shape = [&[first, second / groups], kernel].concat();
    let init = Init::for_inputs(shape[1..].iter().fold(1, |fan, &len| len.saturating_mul(fan)));
    Ok((init.var(&shape, generator)?, init.var(&[outputs], generator)?))
}

macro_rules! convolutions {
    ($($name:ident: $method:ident, $axes:literal, $transposed:literal;)*) => {$(
        #[doc = concat!("[`Tensor::", stringify!($method), "`] with a learned weight and bias.")]
        #[derive(Debug, Clone, Module)]
        #[non_exhaustive]
        pub struct $name {
            /// In the op's layout, which is PyTorch's.
            pub weight: Var,
            /// `[outputs]`.
            pub bias: Option<Var>,
            /// Stride, padding, dilation and groups.
            #[module(skip)]
            pub options: ConvOptions<$axes>,
        }

        impl $name {
            /// A layer from `inputs` to `outputs` channels, with weight and bias uniform within `±1 / sqrt(fan in)`.
            pub fn new(
                inputs: usize,
                outputs: usize,
                kernel: [usize; $axes],
                options: ConvOptions<$axes>,
                generator: &Generator,
            ) -> Result<Self> {
                let channels = if $transposed { [inputs, outputs] } else { [outputs, inputs] };
                let (weight, bias) = parameters(stringify!($name), channels, outputs, &kernel, options.groups, generator)?;
                Ok(Self::from_parts(weight, Some(bias), options))
            }

            /// A layer around parameters that you made or loaded.
            pub fn from_parts(weight: Var, bias: Option<Var>, options: ConvOptions<$axes>) -> Self {
                Self { weight, bias, options }
            }

            /// The same layer with no bias.
            pub fn without_bias(self) -> Self {
                Self { bias: None, ..self }
            }

            /// Maps `[batch, inputs, ..]` to `[batch, outputs, ..]`.
            #[track_caller]
            pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
                let bias = self.bias.as_ref().map(Var::get);
                x.$method(&self.weight.get(), bias.as_ref(), self.options)
            }
        }

        layers!($name);
    )*};
}

convolutions! {
    Conv1d: conv1d, 1, false;
    Conv2d: conv2d, 2, false;
    Conv3d: conv3d, 3, false;
    ConvTranspose1d: conv_transpose1d, 1, true;
    ConvTranspose2d: conv_transpose2d, 2, true;
    ConvTranspose3d: conv_transpose3d, 3, true;
}

/// Pooling of `[batch, channels, height, width]`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Module)]
#[non_exhaustive]
pub enum Pool2d {
    /// [`Tensor::max_pool2d`].
    Max(#[module(skip)] PoolOptions),
    /// [`Tensor::avg_pool2d`].
    Average(#[module(skip)] PoolOptions),
    /// [`Tensor::adaptive_avg_pool2d`] to this size.
    Adaptive([usize; 2]),
}

impl Pool2d {
    /// Keeps the batch and the channels.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match *self {
            Self::Max(options) => x.max_pool2d(options),
            Self::Average(options) => x.avg_pool2d(options),
            Self::Adaptive(size) => x.adaptive_avg_pool2d(size),
        }
    }
}

/// Pooling of `[batch, channels, depth, height, width]`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Module)]
#[non_exhaustive]
pub enum Pool3d {
    /// [`Tensor::max_pool3d`].
    Max(#[module(skip)] PoolOptions<3>),
    /// [`Tensor::avg_pool3d`].
    Average(#[module(skip)] PoolOptions<3>),
}

impl Pool3d {
    /// Keeps the batch and the channels.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match *self {
            Self::Max(options) => x.max_pool3d(options),
            Self::Average(options) => x.avg_pool3d(options),
        }
    }
}

/// [`Tensor::interpolate`] to a multiple of the height and the width.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Module)]
pub struct Upsample {
    factors: [usize; 2],
    #[module(skip)]
    mode: Interpolation,
}

impl Upsample {
    /// A layer that makes images this many times as high and as wide.
    pub fn new(factors: [usize; 2], mode: Interpolation) -> Self {
        Self { factors, mode }
    }

    /// Keeps the batch and the channels.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        x.interpolate_dims([x.dim(-2)? * self.factors[0], x.dim(-1)? * self.factors[1]], self.mode, false)
    }
}

/// Joins all axes after the first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Module)]
pub struct Flatten;

impl Flatten {
    /// Maps `[batch, ..]` to `[batch, features]`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let shape = x.shape_dims();
        ensure!(!shape.is_empty(), Shape, "Flatten", "a tensor of rank 0 has no batch axis");
        x.reshape_dims(&[shape[0], shape[1..].iter().fold(Dim::from(1), |features, &len| features * len)])
    }
}

layers!(Pool2d, Pool3d, Upsample, Flatten);
