//! Normalisation layers.

use gannet_core::ir::kernels::update::working_dtype;
use gannet_core::ir::{modify_vars, spec};
use gannet_core::ops::fused::{Normalised, channel_norm, channel_scale};
use gannet_core::{Dtype, Result, Tensor, Var, ensure};

use super::init::constant;
use super::{Mode, Module};

fn filled(len: usize, value: f64) -> Result<Var> {
    constant(&[len], value, Dtype::F32).map(Var::new)
}

/// Gives each vector along the last axis mean 0 and variance 1, then a learned gain and bias.
#[derive(Debug, Clone, Module)]
#[non_exhaustive]
pub struct LayerNorm {
    /// The gain, `[width]`.
    pub weight: Var,
    /// `[width]`.
    pub bias: Option<Var>,
    /// Added to the variance; 1e-5 at first.
    pub eps: f64,
}

impl LayerNorm {
    /// A layer with gain 1 and bias 0.
    pub fn new(width: usize) -> Result<Self> {
        Ok(Self { weight: filled(width, 1.0)?, bias: Some(filled(width, 0.0)?), eps: 1e-5 })
    }

    /// Keeps the shape `[.., width]`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        x.layer_norm_with(Some(&self.weight.get()), self.bias.as_ref().map(Var::get).as_ref(), self.eps)
    }
}

/// Gives each vector along the last axis a root mean square of 1, then a learned gain.
#[derive(Debug, Clone, Module)]
#[non_exhaustive]
pub struct RmsNorm {
    /// The gain, `[width]`.
    pub weight: Var,
    /// Added to the mean square; 1e-5 at first.
    pub eps: f64,
    /// Added to the gain; 0 at first. Gemma's files hold each gain less 1.
    pub gain_offset: f64,
}

impl RmsNorm {
    /// A layer with gain 1.
    pub fn new(width: usize) -> Result<Self> {
        Ok(Self { weight: filled(width, 1.0)?, eps: 1e-5, gain_offset: 0.0 })
    }

    /// Keeps the shape `[.., width]`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let gain =
            if self.gain_offset == 0.0 { self.weight.get() } else { self.weight.get().add_scalar(self.gain_offset)? };
        x.rms_norm_with(Some(&gain), self.eps)
    }
}

/// Gives each group of channels of each item mean 0 and variance 1, then a learned gain and bias per channel.
#[derive(Debug, Clone, Module)]
#[non_exhaustive]
pub struct GroupNorm {
    /// The gain, `[channels]`.
    pub weight: Var,
    /// `[channels]`.
    pub bias: Var,
    /// Added to the variance; 1e-5 at first.
    pub eps: f64,
    groups: usize,
}

impl GroupNorm {
    /// A layer with gain 1 and bias 0, whose `groups` divide `channels`.
    pub fn new(groups: usize, channels: usize) -> Result<Self> {
        let divides = groups > 0 && channels.is_multiple_of(groups);
        ensure!(divides, Shape, "GroupNorm", "{channels} channels do not make {groups} equal groups");
        Ok(Self { weight: filled(channels, 1.0)?, bias: filled(channels, 0.0)?, eps: 1e-5, groups })
    }

    /// Keeps the shape `[batch, channels, ..]`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        x.group_norm_with(self.groups, Some(&self.weight.get()), Some(&self.bias.get()), self.eps)
    }
}

/// Gives each channel mean 0 and variance 1 over all other axes, then a learned gain and bias.
///
/// While training it uses the batch's statistics and updates the running ones, which it uses otherwise. The fields
/// have PyTorch's names and meanings.
#[derive(Debug, Clone, Module)]
#[non_exhaustive]
pub struct BatchNorm {
    /// The gain, `[channels]`.
    pub weight: Var,
    /// `[channels]`.
    pub bias: Var,
    /// `[channels]`.
    #[module(buffer)]
    pub running_mean: Var,
    /// Of the batches' unbiased variances, `[channels]`.
    #[module(buffer)]
    pub running_var: Var,
    /// An `i64` of rank 0.
    #[module(buffer)]
    pub num_batches_tracked: Var,
    /// A batch's share in the running statistics; 0.1 at first.
    pub momentum: f64,
    /// Added to the variance; 1e-5 at first.
    pub eps: f64,
    mode: Mode,
}

impl BatchNorm {
    /// A layer with gain 1, bias 0, running mean 0 and running variance 1.
    pub fn new(channels: usize) -> Result<Self> {
        let statistic = |value| constant(&[channels], value, Dtype::F32).map(Var::frozen);
        Ok(Self {
            weight: filled(channels, 1.0)?,
            bias: filled(channels, 0.0)?,
            running_mean: statistic(0.0)?,
            running_var: statistic(1.0)?,
            num_batches_tracked: Var::frozen(Tensor::scalar(0i64)?),
            momentum: 0.1,
            eps: 1e-5,
            mode: Mode::default(),
        })
    }

    /// Keeps the shape `[batch, channels, ..]`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let op = "BatchNorm";
        let shape = spec(x).shape();
        let dtype = x.dtype();
        let weight = self.weight.get();
        let channels = weight.numel();
        ensure!(shape.get(1) == Some(&channels), Shape, op, "{shape:?} is not [batch, {channels}, ..]");
        ensure!(
            dtype == weight.dtype(),
            Dtype,
            op,
            "{shape:?} is {dtype} but the layer is {}; use cast",
            weight.dtype()
        );
        ensure!(self.eps >= 0.0, Domain, op, "eps is {}", self.eps);
        let wide = working_dtype(dtype);
        let along: Vec<isize> = (0..shape.len()).map(|axis| if axis == 1 { channels as isize } else { 1 }).collect();
        let per_channel = |x: &Tensor| x.cast(wide)?.reshape(&along);
        let x = x.cast(wide)?;
        let bias = per_channel(&self.bias.get())?;
        if !self.mode.is_training() {
            let scale = channel_scale(&per_channel(&self.running_var.get())?, self.eps)?.mul(&per_channel(&weight)?)?;
            return x.mul(&scale)?.add(&bias.sub(&per_channel(&self.running_mean.get())?.mul(&scale)?)?)?.cast(dtype);
        }
        let count = x.numel().checked_div(channels).unwrap_or(0) as f64;
        ensure!(
            count > 1.0,
            Shape,
            op,
            "training needs more than one value per channel, but {shape:?} was given; use eval"
        );
        let Normalised { y, mean, variance, .. } = channel_norm([&x, &per_channel(&weight)?, &bias], None, self.eps)?;
        self.track(&mean.detach().flatten()?, &variance.flatten()?.mul_scalar(count / (count - 1.0))?)?;
        y.cast(dtype)
    }

    fn track(&self, mean: &Tensor, variance: &Tensor) -> Result<()> {
        ensure!(
            (0.0..=1.0).contains(&self.momentum),
            Domain,
            "BatchNorm",
            "the momentum {} is not from 0 to 1",
            self.momentum
        );
        let blend = |old: &Tensor, new: &Tensor| {
            old.cast(new.dtype())?
                .mul_scalar(1.0 - self.momentum)?
                .add(&new.mul_scalar(self.momentum)?)?
                .cast(old.dtype())
        };
        modify_vars("BatchNorm", &[&self.running_mean, &self.running_var, &self.num_batches_tracked], |state| {
            let new = [blend(&state[0], mean)?, blend(&state[1], variance)?, state[2].add_scalar(1.0)?];
            state.clone_from_slice(&new);
            Ok(())
        })
    }
}

layers!(LayerNorm, RmsNorm, GroupNorm, BatchNorm);
