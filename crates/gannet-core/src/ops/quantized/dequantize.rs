//! The floats of a quantised matrix's rows.

use gannet_base::Lengths;
#[cfg(feature = "any-gpu")]
use gannet_gpu as gpu;
use gannet_kernels::quantized::{self, Panels};
use gannet_kernels::{self as kernels, ArrayMut, ArrayRef};

use crate::apply::apply;
use crate::ir::Batch;
use crate::kernel::Kernel;
use crate::op::{Effects, Op, Outputs, Spec, Specs};
use crate::{Dtype, Result, Tensor, with_default_device};

/// From the words of these panels and the `I64` numbers of some rows, to those rows in `f32`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Dequantize(pub Panels);

impl Dequantize {
    /// The rows in a `range`.
    #[track_caller]
    pub fn range(self, words: &Tensor, range: std::ops::Range<usize>) -> Result<Tensor> {
        let numbers = || Tensor::arange(range.start as f64, range.end as f64, 1.0, Dtype::I64);
        apply(self, &[words, &with_default_device(words.device(), numbers)?])
    }
}

impl Op for Dequantize {
    fn name(&self) -> &'static str {
        "dequantize"
    }

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }

    fn shape(&self, _: usize, inputs: &[Lengths]) -> Option<Lengths> {
        Some(inputs[1].iter().copied().chain([self.0.columns.into()]).collect())
    }

    fn effects(&self) -> Effects {
        Effects::CanFail
    }

    /// Or else each plan would keep a constant matrix in floats.
    fn is_always_recorded(&self) -> bool {
        true
    }

    fn batch(&self, batch: &Batch) -> Option<Result<Outputs>> {
        (!batch.mapped[0]).then(|| batch.on_inputs(*self))
    }
}

// SAFETY: it promises nothing but to write its own outputs alone.
unsafe impl Kernel for Dequantize {
    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        Spec::packed(self.name(), &[inputs[1].shape(), &[self.0.columns]].concat(), Dtype::F32)?.alone()
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        quantized::dequantize(&self.0, inputs[0].as_bytes(), inputs[1].as_slice(), outputs[0].as_mut_slice())
    }

    #[cfg(feature = "any-gpu")]
    fn run_on_gpu(&self, script: &mut gpu::Script, inputs: &[gpu::Array], outputs: &[gpu::Array]) -> gpu::Result {
        gpu::ops::quantized::dequantize(script, self.0, inputs[0], inputs[1], outputs[0])
    }
}
