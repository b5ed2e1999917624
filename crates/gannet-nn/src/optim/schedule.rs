//! Learning rates that change with the step.

use std::f64::consts::PI;
use std::fmt;
use std::sync::Arc;

use gannet_core::{Result, Tensor, ensure};

type Factor = dyn Fn(&Tensor) -> Result<Tensor> + Send + Sync;

/// A learning rate for each step, counted from 0. An `f64` converts into a constant one.
#[derive(Clone)]
pub struct Schedule {
    pub(super) peak: f64,
    warm_up: u64,
    shape: Shape,
}

#[derive(Clone)]
enum Shape {
    Constant,
    Decay { cosine: bool, end: f64, steps: u64 },
    Stairs { factor: f64, every: u64 },
    Custom(Arc<Factor>),
}

impl From<f64> for Schedule {
    fn from(rate: f64) -> Self {
        Self::new(rate, Shape::Constant)
    }
}

impl Schedule {
    fn new(peak: f64, shape: Shape) -> Self {
        Self { peak, warm_up: 0, shape }
    }

    /// The same rate at every step.
    pub fn constant(rate: f64) -> Self {
        rate.into()
    }

    /// Half a cosine from `peak`, after any warm-up, to `end` at step `steps`, where it stays.
    pub fn cosine(peak: f64, end: f64, steps: u64) -> Self {
        Self::new(peak, Shape::Decay { cosine: true, end, steps })
    }

    /// A straight line from `peak`, after any warm-up, to `end` at step `steps`, where it stays.
    pub fn linear(peak: f64, end: f64, steps: u64) -> Self {
        Self::new(peak, Shape::Decay { cosine: false, end, steps })
    }

    /// `peak`, multiplied by `factor` once in `every` steps. With `every` at 1 the decay is exponential.
    pub fn stairs(peak: f64, factor: f64, every: u64) -> Self {
        Self::new(peak, Shape::Stairs { factor, every })
    }

    /// `peak` times what `factor` computes, in tensor ops, from the step as a float of rank 0.
    pub fn custom(peak: f64, factor: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static) -> Self {
        Self::new(peak, Shape::Custom(Arc::new(factor)))
    }

    /// Multiplies the rate of each of the first `steps` steps by `(step + 1) / steps`.
    pub fn warm_up(self, steps: u64) -> Self {
        Self { warm_up: steps, ..self }
    }

    pub(super) fn check(&self, op: &'static str) -> Result<()> {
        let (name, value) = match self.shape {
            Shape::Decay { end, .. } => {
                ensure!(self.peak != 0.0 || end == 0.0, Domain, op, "a schedule that ends at {end} cannot peak at 0");
                ("final rate", end)
            }
            Shape::Stairs { factor, every } => {
                ensure!(every > 0, Domain, op, "a schedule cannot change once in 0 steps");
                ("schedule's factor", factor)
            }
            _ => ("rate", self.peak),
        };
        check_size(op, "rate", self.peak).and(check_size(op, name, value))
    }

    pub(super) fn is_constant(&self) -> bool {
        self.warm_up <= 1 && matches!(self.shape, Shape::Constant)
    }

    /// The rate at `step`, given the present `peak`. Both are floats of rank 0.
    pub(super) fn rate(&self, peak: &Tensor, step: &Tensor) -> Result<Tensor> {
        let warm_up = self.warm_up as f64;
        let peak = match self.warm_up {
            0 | 1 => peak.clone(),
            _ => peak.mul(&step.add_scalar(1.0)?.div_scalar(warm_up)?.clamp(0.0, 1.0)?)?,
        };
        let factor = match self.shape {
            Shape::Constant => return Ok(peak),
            Shape::Decay { cosine, end, steps } => {
                let fall = if self.peak == 0.0 { 0.0 } else { 1.0 - end / self.peak };
                let done = step.add_scalar(-warm_up)?.div_scalar((steps as f64 - warm_up).max(1.0))?.clamp(0.0, 1.0)?;
                let fallen = if cosine { done.mul_scalar(PI / 2.0)?.sin()?.square()? } else { done };
                fallen.mul_scalar(-fall)?.add_scalar(1.0)?
            }
            Shape::Stairs { factor, every } => step.full_like(factor)?.pow(&step.div_scalar(every as f64)?.floor()?)?,
            Shape::Custom(ref factor) => {
                let factor = factor(step)?;
                ensure!(factor.numel() == 1, Shape, "Schedule", "the factor is {:?}, not one element", factor.shape());
                factor.detach().reshape(&[])?.cast(step.dtype())?
            }
        };
        peak.mul(&factor)
    }
}

/// Fails unless a setting is finite and not negative.
pub(super) fn check_size(op: &'static str, name: &str, value: f64) -> Result<()> {
    ensure!(value >= 0.0 && value.is_finite(), Domain, op, "the {name} is {value}, not a finite number from 0 up");
    Ok(())
}

impl fmt::Debug for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Schedule").field("peak", &self.peak).field("warm_up", &self.warm_up).finish_non_exhaustive()
    }
}
