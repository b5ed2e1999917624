//! Matrix products.

use gannet_base::dtype::is_half;
use gannet_base::length::{broadcast, product};
use gannet_base::{Length, Lengths};
#[cfg(feature = "any-gpu")]
use gannet_gpu as gpu;
#[cfg(not(feature = "gpu"))]
use gannet_kernels::gemm::matmul;
use gannet_kernels::gemm::{Block, Options, reads_columns_in_place};
use gannet_kernels::{self as kernels, ArrayMut, ArrayRef, Dims, Layout};
use smallvec::smallvec;

use super::complex::complex_product;
use super::precision::Rounded;
use crate::apply::apply;
use crate::autograd::{Backward, Grads};
#[cfg(feature = "gpu")]
use crate::backend::offload::matmul;
use crate::context::product_dtype;
use crate::ir::Batch;
use crate::kernel::{Epilogue, Kernel};
use crate::op::{Op, Outputs, Slot, Spec, Specs};
use crate::{Dtype, Result, Tensor, axis};

/// `a @ b` over the last two axes, with the others broadcast, plus a third input along the last axis if given.
/// One of `a` and `b` may be of half floats when the rest are `f32`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct MatMul;

impl MatMul {
    /// The kernel, with further `options` for it. Leading axes join the rows where the layouts allow.
    pub fn multiply(inputs: &[ArrayRef], out: &mut ArrayMut, options: Options) -> kernels::Result {
        let (a, b, shape) = (inputs[0], inputs[1], out.shape());
        let options = Options { bias: inputs.get(2).copied(), ..options };
        if shape.len() == 2 {
            return matmul(a, b, out.reborrow(), options);
        }
        let batch = &shape[..shape.len() - 2];
        let [k, n] = last_two(b.shape());
        let rows = out.layout().numel() / n;
        let joined =
            || Some([a.layout().reshape(&[rows, k])?, b.layout().reshape(&[k, n])?, out.layout().reshape(&[rows, n])?]);
        let stretched = |x: &Layout| {
            let shape: Dims = batch.iter().copied().chain(last_two(x.shape())).collect();
            x.broadcast_to(&shape).ok_or(kernels::Error::OutOfMemory(usize::MAX))
        };
        let [a_layout, b_layout, out_layout] = match joined() {
            Some(layouts) => layouts,
            None => [stretched(a.layout())?, stretched(b.layout())?, *out.layout()],
        };
        matmul(a.with_layout(&a_layout), b.with_layout(&b_layout), out.with_layout(&out_layout), options)
    }
}

fn last_two<L: Copy>(shape: &[L]) -> [L; 2] {
    [shape[shape.len() - 2], shape[shape.len() - 1]]
}

fn for_each(batch: &Batch) -> Result<Tensor> {
    let rank = batch.example_shape(0).len().max(batch.example_shape(1).len());
    // One matrix times a column of each example is one product, which reads the matrix once.
    if rank == 2 && batch.mapped == [false, true] && batch.example_shape(1)[1] == Length::ONE {
        return apply(MatMul, &[&batch.inputs[1].squeeze(2)?, &batch.inputs[0].t()?])?.unsqueeze(2);
    }
    let (a, b) = (batch.aligned(0, rank)?, batch.aligned(1, rank)?);
    match batch.inputs.get(2) {
        None => apply(MatMul, &[&a, &b]),
        Some(bias) if !batch.mapped[2] => apply(MatMul, &[&a, &b, bias]),
        Some(_) => apply(MatMul, &[&a, &b])?.add(&batch.aligned(2, rank)?),
    }
}

impl Op for MatMul {
    fn name(&self) -> &'static str {
        "matmul"
    }

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }

    fn shape(&self, _: usize, inputs: &[Lengths]) -> Option<Lengths> {
        let (a, b) = (&inputs[0], &inputs[1]);
        let mut shape = broadcast(&a[..a.len() - 2], &b[..b.len() - 2]);
        shape.extend_from_slice(&[last_two(a)[0], last_two(b)[1]]);
        Some(shape)
    }

    fn on_complex(&self, inputs: &[&Tensor]) -> Option<Result<Tensor>> {
        Some(complex_product(inputs[0], inputs[1], inputs.get(2).copied()))
    }

    fn batch(&self, batch: &Batch) -> Option<Result<Outputs>> {
        Some(for_each(batch).map(|product| smallvec![product]))
    }

    fn saves(&self, slot: Slot, tracked: &[bool]) -> bool {
        matches!(slot, Slot::Input(index @ (0 | 1)) if tracked[1 - index])
    }

    fn backward(&self, cx: &Backward) -> Result<Grads> {
        let grad = cx.grad()?;
        // A broadcast gradient, as from a sum, would keep the kernels off their fast paths.
        let grad = if grad.layout().is_broadcast() { grad.to_contiguous()? } else { grad };
        cx.each(|index| {
            let spec = cx.spec(index);
            let (left, right) = match index {
                0 => (grad.clone(), cx.input(1)?.t()?),
                1 if spec.layout.rank() == 2 => (cx.input(0)?.as_rows()?.t()?, grad.as_rows()?),
                1 => (cx.input(0)?.t()?, grad.clone()),
                _ => return grad.sum_as(spec),
            };
            // A transposed operand gets a transposed gradient, which is packed again beneath that view.
            let strides = &spec.layout.strides()[spec.layout.rank() - 2..];
            let product = if strides[0] == 1 && strides[1] > 1 {
                apply(Self, &[&right.t()?, &left.t()?])?.t()?
            } else {
                apply(Self, &[&left, &right])?
            };
            product.sum_as(spec)?.cast(spec.dtype)
        })
    }
}

// SAFETY: it promises nothing but to write its own outputs alone.
unsafe impl Kernel for MatMul {
    fn relayout(&self, _: usize, _: &Layout) -> Option<Layout> {
        None
    }

    fn prepare(&self, index: usize, inputs: &[&Spec]) -> Option<Layout> {
        // A weight that lies transposed would be turned round on every call. Half floats are packed in either layout.
        let [rows, terms] = last_two(inputs[0].shape());
        let weight = &inputs[1].layout;
        let is_turned = rows > 1 && !reads_columns_in_place(rows, terms) && !is_half(inputs[1].dtype);
        (index == 1 && is_turned && matches!(weight.strides(), [1, (2..)])).then(|| weight.packed())
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        let (a, b) = (inputs[0].shape(), inputs[1].shape());
        let mut shape = axis::broadcast("matmul", &a[..a.len() - 2], &b[..b.len() - 2])
            .map_err(|_| error!(Shape, "matmul", "{a:?} @ {b:?}: the leading axes do not broadcast"))?;
        shape.extend_from_slice(&[last_two(a)[0], last_two(b)[1]]);
        let dtype = if inputs[0].dtype == inputs[1].dtype { inputs[0].dtype } else { Dtype::F32 };
        Spec::packed("matmul", &shape, dtype)?.alone()
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        Self::multiply(inputs, &mut outputs[0], Options::default())
    }

    #[cfg(feature = "any-gpu")]
    fn run_on_gpu(&self, script: &mut gpu::Script, inputs: &[gpu::Array], outputs: &[gpu::Array]) -> gpu::Result {
        gpu::ops::gemm::matmul(script, inputs[0], inputs[1], inputs.get(2).copied(), outputs[0])
    }

    #[cfg(feature = "any-gpu")]
    fn run_on_gpu_with_epilogue(
        &self,
        script: &mut gpu::Script,
        inputs: &[gpu::Array],
        output: gpu::Array,
        epilogue: &gpu::ops::gemm::Epilogue,
    ) -> gpu::Result {
        use gpu::ops::gemm::Multiplication;
        let product = Multiplication::of(inputs[0], inputs[1], inputs.get(2).copied(), output)?;
        Multiplication { epilogue: Some(epilogue), ..product }.run(script)
    }

    fn has_epilogue(&self) -> bool {
        true
    }

    fn run_with_epilogue(&self, inputs: &[ArrayRef], output: ArrayMut, epilogue: Epilogue) -> kernels::Result {
        let [m, n] = last_two(output.shape());
        let kernel = |output: &mut ArrayMut, report: &(dyn Fn(Block) + Sync)| {
            Self::multiply(inputs, output, Options { epilogue: Some(report), ..Options::default() })
        };
        // SAFETY: `matmul` reports each block once, when it has finished that.
        unsafe { epilogue.follow_blocks(output, [m * n, n], &kernel) }
    }
}

impl Tensor {
    /// The matrix product, by NumPy's rules: leading axes broadcast, and a 1-D operand is a row on the left or a
    /// column on the right, whose axis is then dropped.
    ///
    /// ```
    /// let a = gannet::from_slice_f32(&[1.0, 2.0, 3.0, 4.0], &[2, 2])?;
    /// assert_eq!(a.matmul(&a.t()?)?.to_vec_f32()?, [5.0, 11.0, 11.0, 25.0]);
    /// # Ok::<(), gannet::Error>(())
    /// ```
    #[track_caller]
    pub fn matmul(&self, other: &Self) -> Result<Self> {
        if let Some(Rounded { x, weight, .. }) = &Rounded::of(self, other, None)? {
            return x.matmul(weight)?.cast(self.dtype());
        }
        self.expect_same_dtype("matmul", other)?;
        self.product("matmul", other, None)
    }

    /// `self @ weight + bias`, with `weight` as `[in, out]`.
    #[track_caller]
    pub fn linear(&self, weight: &Self, bias: Option<&Self>) -> Result<Self> {
        if let Some(Rounded { x, weight, bias, .. }) = &Rounded::of(self, weight, bias)? {
            return x.linear(weight, bias.as_ref())?.cast(self.dtype());
        }
        self.expect_same_dtype("linear", weight)?;
        self.affine("linear", weight, bias)
    }

    /// [`Self::linear`] with float parameters of another precision, as if they were cast to this tensor's dtype.
    ///
    /// With `f32` inputs, an `f16` or `bf16` weight is widened as it is read, so it takes half the memory and half
    /// the bandwidth.
    #[track_caller]
    pub fn linear_mixed(&self, weight: &Self, bias: Option<&Self>) -> Result<Self> {
        let op = "linear_mixed";
        let dtype = self.dtype();
        [self, weight].into_iter().chain(bias).try_for_each(|x| x.expect_float(op))?;
        if product_dtype(dtype).is_some() {
            return self.linear(weight, bias).map_err(|error| error.in_op(op));
        }
        let bias = if let Some(bias) = bias { Some(bias.cast(dtype)?) } else { None };
        match (dtype, weight.dtype()) {
            (Dtype::F32, Dtype::F16 | Dtype::BF16) => self.affine(op, weight, bias.as_ref()),
            _ => self.affine(op, &weight.cast(dtype)?, bias.as_ref()),
        }
    }

    #[track_caller]
    fn affine(&self, op: &'static str, weight: &Self, bias: Option<&Self>) -> Result<Self> {
        let shape = weight.sizes();
        let Some(bias) = bias else { return self.product(op, weight, None) };
        self.expect_same_dtype(op, bias)?;
        if shape.len() >= 2 && bias.sizes() == &shape[shape.len() - 1..] {
            return self.product(op, weight, Some(bias));
        }
        let product = self.product(op, weight, None)?;
        let fits = bias.layout().broadcast_to(product.sizes()).is_some();
        ensure!(fits, Shape, op, "a bias of {:?} does not fit a weight of {shape:?}", bias.sizes());
        product.add(bias)
    }

    #[track_caller]
    fn product(&self, op: &'static str, other: &Self, bias: Option<&Self>) -> Result<Self> {
        let (a, b) = (self.sizes(), other.sizes());
        self.expect_number(op)?;
        ensure!(!a.is_empty() && !b.is_empty(), Shape, op, "{a:?} @ {b:?}: an operand has no axes; did you mean mul?");
        let inner = a[a.len() - 1];
        let other_inner = b[b.len().saturating_sub(2)];
        if inner != other_inner {
            let hint = if b[b.len() - 1] == inner {
                "; the transpose would fit, so did you mean b.t()?"
            } else if a[a.len().saturating_sub(2)] == other_inner {
                "; the transpose would fit, so did you mean a.t()?"
            } else {
                ""
            };
            return Err(error!(Shape, op, "{a:?} @ {b:?}: inner sizes {inner} and {other_inner} differ{hint}"));
        }
        match (a.len(), b.len(), bias) {
            (_, 1, _) => self.product(op, &other.unsqueeze(1)?, None)?.squeeze(-1),
            (1, ..) => self.unsqueeze(0)?.product(op, other, bias)?.squeeze(-2),
            (.., Some(bias)) => apply(MatMul, &[self, other, bias]).map_err(|error| error.in_op(op)),
            (.., None) => apply(MatMul, &[self, other]).map_err(|error| error.in_op(op)),
        }
    }

    /// A matrix with the last axis as its columns and all the others as its rows.
    #[track_caller]
    pub(crate) fn as_rows(&self) -> Result<Self> {
        if self.rank() == 2 {
            return Ok(self.clone());
        }
        let shape = self.lengths();
        let (&columns, leading) = shape.split_last().unwrap_or((&Length::ONE, &[]));
        self.reshaped(&[product(leading), columns])
    }
}
