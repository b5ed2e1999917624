//! Products of floats with a quantised matrix.

use std::ops::Range;

use gannet_base::Lengths;
#[cfg(feature = "any-gpu")]
use gannet_gpu as gpu;
use gannet_kernels::gemm::Block;
use gannet_kernels::quantized::{self, Panels, Product};
use gannet_kernels::{self as kernels, ArrayMut, ArrayRef};

use super::Dequantize;
use crate::apply::apply;
use crate::autograd::{Backward, Grads, refs};
use crate::ir::Batch;
use crate::kernel::{Epilogue, Kernel};
use crate::op::{Op, Outputs, Slot, Spec, Specs};
use crate::{Dtype, Result, Tensor};

/// The most weights that are floats at one time.
const SLAB_WEIGHTS: usize = 4 << 20;

/// `x @ matrix.t()` for `x` in `f32` and the words of these panels, plus a third input along the last axis if given.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct QuantizedProduct {
    /// The matrix's sizes and format.
    pub panels: Panels,
    /// Whether the CPU keeps all the bits of `x`, and not eight.
    pub is_exact: bool,
}

/// The rows of each slab.
fn slabs(panels: Panels) -> impl Iterator<Item = Range<usize>> {
    let len = (SLAB_WEIGHTS / panels.columns).max(1);
    (0..panels.rows).step_by(len).map(move |start| start..panels.rows.min(start + len))
}

/// `x @ matrix.t()` in the floats of `x`.
#[track_caller]
fn along_rows(panels: Panels, words: &Tensor, x: &Tensor) -> Result<Tensor> {
    let mut parts = Vec::new();
    for rows in slabs(panels) {
        parts.push(x.matmul(&Dequantize(panels).range(words, rows)?.cast(x.dtype())?.t()?)?);
    }
    if parts.len() == 1 { Ok(parts.remove(0)) } else { Tensor::cat(&refs(&parts), -1) }
}

/// `x @ matrix` in the floats of `x`.
#[track_caller]
pub(super) fn across_rows(panels: Panels, words: &Tensor, x: &Tensor) -> Result<Tensor> {
    let mut total: Option<Tensor> = None;
    for rows in slabs(panels) {
        let own = x.narrow(-1, rows.start, rows.len())?;
        let part = own.matmul(&Dequantize(panels).range(words, rows)?.cast(x.dtype())?)?;
        total = Some(if let Some(total) = total { total.add(&part)? } else { part });
    }
    Ok(total.expect("a quantised matrix has rows"))
}

/// What `op` gives for any floats, whose shapes are known to fit. The result has the dtype of `x`.
#[track_caller]
pub fn quantized_product(op: QuantizedProduct, x: &Tensor, words: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    let wide = x.widened()?;
    let bias = if let Some(bias) = bias { Some(bias.cast(wide.dtype())?) } else { None };
    match (wide.dtype(), &bias) {
        (Dtype::F32, Some(bias)) => apply(op, &[&wide, words, bias])?.cast(x.dtype()),
        (Dtype::F32, None) => apply(op, &[&wide, words])?.cast(x.dtype()),
        (_, Some(bias)) => along_rows(op.panels, words, x)?.add(bias),
        (_, None) => along_rows(op.panels, words, x),
    }
}

impl QuantizedProduct {
    fn multiply(
        &self,
        inputs: &[ArrayRef],
        out: &mut ArrayMut,
        epilogue: Option<&(dyn Fn(Block) + Sync)>,
    ) -> kernels::Result {
        let x = inputs[0].as_slice();
        let memory = inputs[1].as_bytes();
        let bias = inputs.get(2).map(ArrayRef::as_slice);
        let product = Product { panels: self.panels, memory, x, bias, is_exact: self.is_exact, epilogue };
        quantized::multiply(product, out.as_mut_slice())
    }
}

/// `shape` with `len` as its last length.
pub(super) fn ending_in<L: Copy, Shape: FromIterator<L>>(shape: &[L], len: L) -> Shape {
    shape[..shape.len() - 1].iter().copied().chain([len]).collect()
}

impl Op for QuantizedProduct {
    fn name(&self) -> &'static str {
        "quantized_linear"
    }

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }

    fn shape(&self, _: usize, inputs: &[Lengths]) -> Option<Lengths> {
        Some(ending_in(&inputs[0], self.panels.rows.into()))
    }

    fn batch(&self, batch: &Batch) -> Option<Result<Outputs>> {
        let (inputs, mapped) = (batch.inputs, batch.mapped);
        // A bias for each example is added afterwards, as the kernel would.
        let with_own_bias = || {
            let bias = batch.aligned(2, batch.example_shape(0).len())?;
            Ok(smallvec::smallvec![apply(*self, &inputs[..2])?.add(&bias)?])
        };
        (!mapped[1]).then(|| if mapped.get(2) == Some(&true) { with_own_bias() } else { batch.on_inputs(*self) })
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Option<Result<Vec<Tensor>>> {
        let product = along_rows(self.panels, inputs[1], inputs[0]);
        let with_bias = |y: Tensor| if let Some(bias) = inputs.get(2) { y.add(bias) } else { Ok(y) };
        Some(product.and_then(with_bias).map(|y| vec![y]))
    }

    fn saves(&self, slot: Slot, tracked: &[bool]) -> bool {
        slot == Slot::Input(1) && tracked[0]
    }

    fn backward(&self, cx: &Backward) -> Result<Grads> {
        let grad = cx.grad()?;
        cx.each(|index| match index {
            0 => across_rows(self.panels, &cx.input(1)?, &grad),
            _ => grad.sum_as(cx.spec(index)),
        })
    }
}

// SAFETY: it promises nothing but to write its own outputs alone.
unsafe impl Kernel for QuantizedProduct {
    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        let shape: kernels::Dims = ending_in(inputs[0].shape(), self.panels.rows);
        Spec::packed(self.name(), &shape, Dtype::F32)?.alone()
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        self.multiply(inputs, &mut outputs[0], None)
    }

    #[cfg(feature = "any-gpu")]
    fn run_on_gpu(&self, script: &mut gpu::Script, inputs: &[gpu::Array], outputs: &[gpu::Array]) -> gpu::Result {
        gpu::ops::quantized::multiply(script, self.panels, [inputs[0], inputs[1]], inputs.get(2).copied(), outputs[0])
    }

    fn has_epilogue(&self) -> bool {
        true
    }

    fn run_with_epilogue(&self, inputs: &[ArrayRef], output: ArrayMut, epilogue: Epilogue) -> kernels::Result {
        let strides = [0, self.panels.rows];
        // SAFETY: the kernel reports each block once, when it has finished that.
        unsafe { epilogue.follow_blocks(output, strides, &|out, report| self.multiply(inputs, out, Some(report))) }
    }
}
