//! Initial values of parameters.

use std::cell::Cell;

use gannet_core::{Dtype, Generator, Result, Tensor, Var, ensure};

thread_local!(static WITHOUT_MEMORY: Cell<bool> = const { Cell::new(false) });

/// Runs `make`, in which new layers have their shapes but take no memory and draw nothing, as on PyTorch's meta device.
/// It is for a model that a file is about to fill. What would have been random is NaN until then.
///
/// ```
/// use gannet::Generator;
/// use gannet::nn::{Linear, Module, without_memory};
///
/// let layer = without_memory(|| Linear::new(1 << 15, 1 << 15, &Generator::new(0)))?;
/// assert!(layer.parameter_count() > 1 << 30);
/// # gannet::Result::<()>::Ok(())
/// ```
pub fn without_memory<R>(make: impl FnOnce() -> R) -> R {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            WITHOUT_MEMORY.set(self.0);
        }
    }
    let _earlier = Restore(WITHOUT_MEMORY.replace(true));
    make()
}

pub(super) fn is_without_memory() -> bool {
    WITHOUT_MEMORY.get()
}

/// A new layer's tensor with `value` everywhere.
pub(super) fn constant(shape: &[usize], value: f64, dtype: Dtype) -> Result<Tensor> {
    if is_without_memory() {
        Tensor::full(&[], value, dtype)?.broadcast_to(shape)
    } else {
        Tensor::full(shape, value, dtype)
    }
}

/// A distribution of initial values.
///
/// The fans of a matrix are those of `[in, out]`, and of a higher rank those of a convolution's `[out, in, ..]`.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum Init {
    /// This value everywhere.
    Constant(f64),
    /// Uniform between minus and plus this bound.
    Uniform(f64),
    /// Normal around zero, with this standard deviation.
    Normal(f64),
    /// Uniform with variance `2 / (fan in + fan out)`, after Glorot and Bengio.
    XavierUniform,
    /// Normal with variance `2 / (fan in + fan out)`.
    XavierNormal,
    /// Uniform with variance `2 / fan in`, after He and others: for layers before a ReLU.
    KaimingUniform,
    /// Normal with variance `2 / fan in`.
    KaimingNormal,
}

impl Init {
    /// A trainable `f32` parameter of `shape`.
    pub fn var(self, shape: &[usize], generator: &Generator) -> Result<Var> {
        self.draw(shape, Dtype::F32, generator).map(Var::new)
    }

    /// Gives `var` new values of its shape and dtype.
    pub fn fill(self, var: &Var, generator: &Generator) -> Result<()> {
        let old = var.get();
        var.set(&self.draw(old.shape(), old.dtype(), generator)?)
    }

    /// PyTorch's default for weights and biases that `inputs` values feed.
    pub(super) fn for_inputs(inputs: usize) -> Self {
        Self::Uniform(1.0 / (inputs.max(1) as f64).sqrt())
    }

    fn draw(self, shape: &[usize], dtype: Dtype, generator: &Generator) -> Result<Tensor> {
        let deviation = |with_outputs: bool| {
            ensure!(shape.len() >= 2, Shape, "Init", "{self:?} needs at least a matrix, not {shape:?}");
            let (inputs, outputs) = if shape.len() == 2 { (shape[0], shape[1]) } else { (shape[1], shape[0]) };
            let fan = inputs as f64 + if with_outputs { outputs as f64 } else { 0.0 };
            Ok((2.0 / shape[2..].iter().fold(fan, |fan, &len| fan * len as f64).max(1.0)).sqrt())
        };
        let uniform = |bound: f64| generator.uniform(shape, -bound, bound, dtype);
        let normal = |deviation: f64| generator.normal(shape, 0.0, deviation, dtype);
        match self {
            Self::Constant(value) => constant(shape, value, dtype),
            _ if is_without_memory() => constant(shape, f64::NAN, dtype),
            Self::Uniform(bound) => uniform(bound),
            Self::Normal(deviation) => normal(deviation),
            Self::XavierUniform | Self::KaimingUniform => {
                uniform(3f64.sqrt() * deviation(self == Self::XavierUniform)?)
            }
            Self::XavierNormal | Self::KaimingNormal => normal(deviation(self == Self::XavierNormal)?),
        }
    }
}
