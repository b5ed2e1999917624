//! Dense layers, and their low-rank adapters.

use std::ops::Range;

use gannet_core::ir::{dense_shape, dense_value};
use gannet_core::{Generator, Result, Tensor, Var, ensure, error};

use super::{Dropout, Init, Module, Visitor};

/// `x @ weight + bias` over the last axis.
///
/// The result has the dtype of `x`, and the parameters may be of any float type. Beside `f32` values, half floats are
/// widened as they are read. The weight may be [quantised](Module::quantize).
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Linear {
    /// `[in, out]`: the transpose of PyTorch's.
    pub weight: Var,
    /// `[out]`.
    pub bias: Option<Var>,
    /// What is trained in the weight's place, if anything.
    pub adapter: Option<Lora>,
}

impl Module for Linear {
    fn visit(&self, visitor: &mut Visitor) {
        visitor.matrix("weight", &self.weight, true);
        visitor.field("bias", &self.bias);
        visitor.field("adapter", &self.adapter);
    }
}

impl Linear {
    /// A layer with weight and bias uniform within `±1 / sqrt(inputs)`.
    pub fn new(inputs: usize, outputs: usize, generator: &Generator) -> Result<Self> {
        let init = Init::for_inputs(inputs);
        Ok(Self::from_parts(init.var(&[inputs, outputs], generator)?, Some(init.var(&[outputs], generator)?)))
    }

    /// A layer around parameters that you made or loaded.
    pub fn from_parts(weight: Var, bias: Option<Var>) -> Self {
        Self { weight, bias, adapter: None }
    }

    /// The same layer with no bias.
    pub fn without_bias(self) -> Self {
        Self { bias: None, ..self }
    }

    /// A layer without an adapter, whose weight has the adapter's product added, in the adapter's dtype.
    pub fn merged(&self) -> Result<Self> {
        if self.adapter.is_none() {
            return Ok(self.clone());
        }
        let weight = Var::new(self.adapted_weight()?);
        weight.set_trainable(self.weight.is_trainable());
        Ok(Self::from_parts(weight, self.bias.clone()))
    }

    /// Maps `[.., in]` to `[.., out]`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.forward_part(x, None)
    }

    /// [`Self::forward`] for some of the `outputs`, or for all.
    #[track_caller]
    pub(super) fn forward_part(&self, x: &Tensor, outputs: Option<Range<usize>>) -> Result<Tensor> {
        let part = |whole: Tensor| match &outputs {
            Some(outputs) => whole.narrow(-1, outputs.start, outputs.len()),
            None => Ok(whole),
        };
        let bias = self.bias.as_ref().map(Var::get);
        let y = match self.weight.quantized() {
            Some(weight) => part(weight.linear(x, bias.as_ref())?)?,
            None => product(x, &part(self.weight.get())?, bias.map(part).transpose()?.as_ref())?,
        };
        let Some(Lora { down, up, scale, dropout }) = &self.adapter else { return Ok(y) };
        let kept = if let Some(dropout) = dropout { dropout.forward(x)? } else { x.clone() };
        let low_rank = product(&kept, &down.get(), None)?.mul_scalar(*scale)?;
        y.add(&product(&low_rank, &part(up.get())?, None)?)
    }

    /// The weight with the adapter's product added.
    #[track_caller]
    pub(super) fn adapted_weight(&self) -> Result<Tensor> {
        let Some(Lora { down, up, scale, .. }) = &self.adapter else { return dense_value(&self.weight) };
        let change = down.get().matmul(&up.get())?.mul_scalar(*scale)?;
        dense_value(&self.weight)?.cast(change.dtype())?.add(&change)
    }

    /// Its inputs and outputs.
    pub(super) fn sizes(&self, op: &'static str) -> Result<[usize; 2]> {
        let shape = dense_shape(&self.weight);
        shape[..].try_into().map_err(|_| error!(Shape, op, "a weight of {shape:?} is not [in, out]"))
    }
}

/// `x @ weight + bias`, where floats take the dtype of `x`.
#[track_caller]
pub(super) fn product(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    let is_mixed = x.dtype().is_float() && bias.into_iter().chain([weight]).any(|other| other.dtype() != x.dtype());
    if is_mixed { x.linear_mixed(weight, bias) } else { x.linear(weight, bias) }
}

/// A low-rank adapter (LoRA; Hu and others, 2021), which adds `scale * x @ down @ up` to a [`Linear`]'s result.
///
/// ```
/// use gannet::Generator;
/// use gannet::nn::{Linear, Lora, Module};
///
/// let generator = Generator::new(0);
/// let mut layer = Linear::new(64, 64, &generator)?;
/// layer.freeze();
/// layer.adapter = Some(Lora::new(&layer, 4, 8.0, &generator)?);
/// assert_eq!(layer.adapter.parameter_count(), 2 * 4 * 64);
/// # gannet::Result::<()>::Ok(())
/// ```
#[derive(Debug, Clone, Module)]
#[non_exhaustive]
pub struct Lora {
    /// `[in, rank]`: PEFT's `lora_A`, transposed.
    #[module(transposed)]
    pub down: Var,
    /// `[rank, out]`: PEFT's `lora_B`, transposed.
    #[module(transposed)]
    pub up: Var,
    /// At first `alpha / rank`.
    pub scale: f64,
    /// On the adapter's input; none at first.
    pub dropout: Option<Dropout>,
}

impl Lora {
    /// An adapter in `f32` for `layer`, on its device. `up` starts at zero, so it changes nothing until it is trained.
    pub fn new(layer: &Linear, rank: usize, alpha: f64, generator: &Generator) -> Result<Self> {
        let op = "Lora::new";
        ensure!(rank > 0 && alpha.is_finite(), Domain, op, "the rank is {rank} and alpha is {alpha}");
        let [inputs, outputs] = layer.sizes(op)?;
        let adapter = Self {
            down: Init::for_inputs(inputs).var(&[inputs, rank], generator)?,
            up: Init::Constant(0.0).var(&[rank, outputs], generator)?,
            scale: alpha / rank as f64,
            dropout: None,
        };
        adapter.to_device(layer.weight.get().device())?;
        Ok(adapter)
    }
}

layers!(Linear);
