//! Exact products of bytes less their zero points, for ONNX's quantised operators.

use gannet_base::Lengths;
#[cfg(feature = "any-gpu")]
use gannet_gpu as gpu;
use gannet_kernels::gemm::Block;
use gannet_kernels::quantized::{self, BYTE_DEPTH, PANEL};
use gannet_kernels::{self as kernels, ArrayMut, ArrayRef};

use super::product::ending_in;
use crate::apply::apply;
use crate::kernel::{Epilogue, Kernel};
use crate::op::{Op, Spec, Specs};
use crate::ops::PadMode;
use crate::{Dtype, Result, Tensor};

/// A matrix of `[terms, columns]` bytes, as [`ByteProduct`] takes it.
#[derive(Debug, Clone)]
pub struct ByteMatrix {
    /// `U8`, `[columns / 16, terms / 4, 16, 4]`. Signed bytes are 128 more here.
    pub panels: Tensor,
    /// `I32`: the byte of each column that stands for 0.
    pub zeros: Tensor,
    /// `I32`: the sum of what each column stands for.
    pub sums: Tensor,
}

impl ByteMatrix {
    /// From `I8` or `U8` bytes that are not empty, and one zero point for all columns or one for each.
    pub fn new(bytes: &Tensor, zeros: &Tensor) -> Result<Self> {
        let (terms, columns) = (bytes.shape()[0], bytes.shape()[1]);
        let shift = if bytes.dtype() == Dtype::I8 { 128.0 } else { 0.0 };
        let zeros = zeros.cast(Dtype::I32)?.flatten()?.add_scalar(shift)?.broadcast_to(&[columns])?.to_contiguous()?;
        let unsigned = bytes.cast(Dtype::U8)?.add_scalar(shift)?;
        let sums = unsigned.sum(Some(&[0]), false)?.cast(Dtype::I32)?.sub(&zeros.mul_scalar(terms as f64)?)?;
        let [depth, width] = [terms.next_multiple_of(BYTE_DEPTH), columns.next_multiple_of(PANEL)];
        let padded = unsigned.pad(&[[0, depth - terms], [0, width - columns]], PadMode::Constant(0.0))?;
        let panels =
            padded.reshape_to(&[depth / 4, 4, width / PANEL, PANEL])?.permute(&[2, 0, 3, 1])?.to_contiguous()?;
        Ok(Self { panels, zeros, sums })
    }

    /// Its unsigned bytes, `[terms, columns]`.
    pub fn unsigned(&self, terms: usize) -> Result<Tensor> {
        let (depth, width) = (4 * self.panels.shape()[1], PANEL * self.panels.shape()[0]);
        let padded = self.panels.permute(&[1, 3, 0, 2])?.reshape_to(&[depth, width])?;
        padded.narrow(0, 0, terms)?.narrow(1, 0, self.zeros.numel())
    }

    /// `(a - a_zeros) @ self` as `I32` or `F32`, for bytes of as many terms, and one zero point or one for each row.
    pub fn multiply(&self, a: &Tensor, a_zeros: &Tensor, dtype: Dtype) -> Result<Tensor> {
        let a_zeros = a_zeros.cast(Dtype::I32)?.flatten()?;
        apply(ByteProduct { dtype }, &[a, &self.panels, &self.zeros, &self.sums, &a_zeros])
    }
}

/// See [`ByteMatrix::multiply`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ByteProduct {
    dtype: Dtype,
}

impl ByteProduct {
    fn multiply(
        &self,
        inputs: &[ArrayRef],
        out: &mut ArrayMut,
        epilogue: Option<&(dyn Fn(Block) + Sync)>,
    ) -> kernels::Result {
        let a = inputs[0];
        let product = quantized::ByteProduct {
            a: a.as_bytes(),
            is_signed: a.dtype() == Dtype::I8,
            terms: a.shape()[a.shape().len() - 1],
            a_zeros: inputs[4].as_slice(),
            b: inputs[1].as_bytes(),
            b_zeros: inputs[2].as_slice(),
            b_sums: inputs[3].as_slice(),
            gives_floats: self.dtype == Dtype::F32,
            epilogue,
        };
        quantized::multiply_bytes(product, out.as_mut_slice())
    }

    fn in_integers(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let &[a, panels, zeros, sums, a_zeros] = inputs else { unreachable!() };
        let b = ByteMatrix { panels: panels.clone(), zeros: zeros.clone(), sums: sums.clone() };
        let rows = a.cast(Dtype::I32)?.as_rows()?.sub(&a_zeros.unsqueeze(1)?)?;
        let product = rows.matmul(&b.unsigned(rows.sizes()[1])?.cast(Dtype::I32)?.sub(zeros)?)?;
        product.reshaped(&ending_in::<_, Lengths>(&a.lengths(), zeros.numel().into()))?.cast(self.dtype)
    }
}

impl Op for ByteProduct {
    fn name(&self) -> &'static str {
        "integer_product"
    }

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }

    fn shape(&self, _: usize, inputs: &[Lengths]) -> Option<Lengths> {
        Some(ending_in(&inputs[0], inputs[2][0]))
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Option<Result<Vec<Tensor>>> {
        Some(self.in_integers(inputs).map(|product| vec![product]))
    }
}

// SAFETY: it promises nothing but to write its own outputs alone.
unsafe impl Kernel for ByteProduct {
    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        let shape: kernels::Dims = ending_in(inputs[0].shape(), inputs[2].shape()[0]);
        Spec::packed(self.name(), &shape, self.dtype)?.alone()
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        self.multiply(inputs, &mut outputs[0], None)
    }

    #[cfg(feature = "any-gpu")]
    fn run_on_gpu(&self, script: &mut gpu::Script, inputs: &[gpu::Array], outputs: &[gpu::Array]) -> gpu::Result {
        gpu::ops::quantized::multiply_bytes(script, [inputs[0], inputs[4]], [inputs[1], inputs[2]], outputs[0])
    }

    fn has_epilogue(&self) -> bool {
        true
    }

    fn run_with_epilogue(&self, inputs: &[ArrayRef], output: ArrayMut, epilogue: Epilogue) -> kernels::Result {
        let strides = [0, inputs[2].shape()[0]];
        // SAFETY: the kernel reports each block once, when it has finished that.
        unsafe { epilogue.follow_blocks(output, strides, &|out, report| self.multiply(inputs, out, Some(report))) }
    }
}
