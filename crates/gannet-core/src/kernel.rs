//! How ops are computed.

use std::sync::{Arc, OnceLock};

use gannet_base::program::Program;
#[cfg(feature = "any-gpu")]
use gannet_gpu as gpu;
use gannet_kernels::gemm::Block;
use gannet_kernels::map::Job;
use gannet_kernels::{self as kernels, ArrayMut, ArrayRef, Layout};
use smallvec::SmallVec;

use crate::op::{Op, Outputs, Spec, Specs};
use crate::{Dtype, Result, Tensor};

/// An op's kernels, which work on arrays that its caller has laid out.
///
/// # Safety
/// Callers hand a kernel arrays that share memory, and take its outputs for initialised, on the word of these methods:
///
/// - Where [`Self::can_overwrite`] is true, the kernels are sound and right if that output is that very input.
/// - Where [`Self::can_write`] is true, they touch only the elements of each output, though others lie between.
/// - No kernel writes to an input, or leaves anything but 0 or 1 in a boolean output.
pub unsafe trait Kernel: Sync {
    /// The layout to copy an input into before the kernel runs, unless it can be read as it is.
    fn relayout(&self, _index: usize, input: &Layout) -> Option<Layout> {
        packed_unless_contiguous(input)
    }

    /// A layout in which an input is read faster, but by too little to pay for a copy each time. A plan makes that copy
    /// once for a constant, for each value of a `Var`, or for all the steps of a loop.
    fn prepare(&self, _index: usize, _inputs: &[&Spec]) -> Option<Layout> {
        None
    }

    /// The outputs' dtypes and dense layouts, given inputs that [`Self::relayout`] accepts.
    fn infer(&self, inputs: &[&Spec]) -> Result<Specs>;

    /// The CPU kernel. It writes every element of `outputs`. It is not called if they are all empty.
    fn run(&self, _inputs: &[ArrayRef], _outputs: &mut [ArrayMut]) -> kernels::Result {
        Err(kernels::Error::Domain("this op has no kernel"))
    }

    /// Appends the GPU kernels to `script`. They get what [`Self::run`] would. An op that answers `NoKernel` is
    /// decomposed instead.
    #[cfg(feature = "any-gpu")]
    fn run_on_gpu(&self, _script: &mut gpu::Script, _inputs: &[gpu::Array], _outputs: &[gpu::Array]) -> gpu::Result {
        Err(gpu::Error::NoKernel)
    }

    /// [`Self::run_on_gpu`] for its one output, and then `epilogue`, which a kernel may run on each element as it has
    /// it.
    #[cfg(feature = "any-gpu")]
    fn run_on_gpu_with_epilogue(
        &self,
        script: &mut gpu::Script,
        inputs: &[gpu::Array],
        output: gpu::Array,
        epilogue: &gpu::ops::gemm::Epilogue,
    ) -> gpu::Result {
        self.run_on_gpu(script, inputs, &[output])?;
        epilogue.run(script)
    }

    /// A half float in which the GPU kernels take this `f32` input as well, in any layout.
    fn half_factor(&self, _index: usize) -> Option<Dtype> {
        None
    }

    /// For an op that can fail, whether its GPU kernels can even if no earlier op's have.
    fn fails_alone_on_gpu(&self) -> bool {
        true
    }

    /// Whether it has [`Self::run_with_epilogue`].
    fn has_epilogue(&self) -> bool {
        false
    }

    /// [`Self::run`] for its one output, with `epilogue` run on each part of that while it is still in cache.
    fn run_with_epilogue(&self, _inputs: &[ArrayRef], _output: ArrayMut, _epilogue: Epilogue) -> kernels::Result {
        Err(kernels::Error::Domain("this op takes no epilogue"))
    }

    /// Whether `output` may be the very same array as `input`.
    fn can_overwrite(&self, _output: usize, _input: usize) -> bool {
        false
    }

    /// Whether it can write its outputs in `layout`, interleaved in one buffer, in place of their own.
    fn can_write(&self, _layout: &Layout) -> bool {
        false
    }

    /// For a kernel that replaces only a part of its first input by its last: the op that reads that part, from all
    /// inputs but the last. Running the kernel again with what it read undoes the write.
    fn overwritten(&self) -> Option<Arc<dyn Op>> {
        None
    }
}

#[inline(never)]
fn packed_unless_contiguous(input: &Layout) -> Option<Layout> {
    (!input.is_contiguous()).then(|| input.packed())
}

/// An op's code on whole tensors: a loop, a transfer between devices, or a user's kernel. It runs on the host, between
/// the kernels of a plan.
pub trait Routine: Sync {
    /// What it gives, in dense layouts.
    fn specs(&self, inputs: &[&Spec]) -> Result<Specs>;

    /// Its outputs on untracked inputs, in any layouts. They may share memory with those.
    fn call(&self, inputs: &[&Tensor]) -> Result<Outputs>;
}

/// Evenly spaced runs of an output's elements, counted in memory order.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Runs {
    /// Where the first begins.
    pub start: usize,
    /// The length of each.
    pub len: usize,
    /// How many there are.
    pub count: usize,
    /// From the start of one to the start of the next.
    pub stride: usize,
}

/// An elementwise program that follows a kernel. Elements correspond in the memory order of the kernel's output.
pub struct Epilogue<'a, 'b> {
    /// Its last input is the kernel's output.
    pub program: &'a Program,
    /// The type in which it computes.
    pub compute: Dtype,
    /// Its other inputs.
    pub inputs: &'a [ArrayRef<'b>],
    /// Its outputs.
    pub outputs: &'a mut [ArrayMut<'b>],
}

/// Is told of each part of an output when that is finished.
pub type Finished<'a> = dyn Fn(Runs) + Sync + 'a;

/// Writes an output, and reports each block of it that is finished.
type BlockKernel<'a> = dyn Fn(&mut ArrayMut, &(dyn Fn(Block) + Sync)) -> kernels::Result + 'a;

impl Epilogue<'_, '_> {
    /// Lets `kernel` write the dense `output`, and runs on each part that it reports.
    ///
    /// # Safety
    /// `kernel` reports each element once, from any thread, and touches it no more afterwards.
    pub(crate) unsafe fn follow(
        self,
        mut output: ArrayMut,
        kernel: &dyn Fn(ArrayMut, &Finished) -> kernels::Result,
    ) -> kernels::Result {
        assert!(output.layout().is_dense(), "{:?} has gaps", output.layout());
        let frame = Layout::contiguous(&[output.layout().numel()]).expect("it is the length of a layout");
        // SAFETY: the output is dense, and the job reads a part of it only after the kernel has finished that.
        let written = unsafe { ArrayRef::from_raw(output.address(), output.dtype(), &frame) };
        let mut operands = SmallVec::<[ArrayRef; 8]>::from_slice(self.inputs);
        operands.push(written);
        let job = Job::new(self.compute, self.program, &[], &frame, &operands, self.outputs)?;
        let failure = OnceLock::new();
        kernel(output, &|Runs { start, len, count, stride }| {
            let (len, count) = if len == stride { (len * count, 1) } else { (len, count) };
            let ranges = (0..count).map(|run| start + run * stride).map(|start| start..start + len);
            // SAFETY: the caller's promise that each element is reported once.
            if let Err(error) = unsafe { job.run(ranges) } {
                let _ = failure.set(error);
            }
        })?;
        failure.into_inner().map_or(Ok(()), Err)
    }

    /// [`Self::follow`] for a `kernel` that reports blocks of matrices, whose starts and rows are so many elements
    /// apart.
    ///
    /// # Safety
    /// It reports each element once, when it has finished that.
    pub(crate) unsafe fn follow_blocks(
        self,
        output: ArrayMut,
        [matrix_stride, stride]: [usize; 2],
        kernel: &BlockKernel,
    ) -> kernels::Result {
        let in_runs = |mut output: ArrayMut, finished: &Finished| {
            kernel(&mut output, &|Block { batch, rows, columns }| {
                let start = batch * matrix_stride + rows.start * stride + columns.start;
                finished(Runs { start, len: columns.len(), count: rows.len(), stride });
            })
        };
        // SAFETY: the caller's promise.
        unsafe { self.follow(output, &in_runs) }
    }
}
