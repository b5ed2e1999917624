//! What an op is.

use std::any::Any;
use std::fmt::Debug;

#[cfg(feature = "any-gpu")]
use gannet_gpu as gpu;
use gannet_kernels::{self as kernels, ArrayMut, ArrayRef, Layout, MAX_RANK};
use smallvec::{SmallVec, smallvec};

use crate::autograd::{Backward, Grads, Masking};
use crate::{Device, Dtype, Result, Tensor};

/// All that is known of a tensor without its values.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Spec {
    /// The element type.
    pub dtype: Dtype,
    /// Where the elements are. An op's shape rule leaves this to `apply`.
    pub device: Device,
    /// Shape, strides and offset.
    pub layout: Layout,
}

/// The specs of an op's outputs.
pub type Specs = SmallVec<[Spec; 1]>;

/// An op's outputs.
pub type Outputs = SmallVec<[Tensor; 2]>;

impl Spec {
    /// A spec on the CPU.
    #[inline]
    pub const fn new(dtype: Dtype, layout: Layout) -> Self {
        Self { dtype, device: Device::Cpu, layout }
    }

    /// The same on `device`.
    #[inline]
    pub fn on(self, device: Device) -> Self {
        Self { device, ..self }
    }

    /// A row-major spec on the CPU, or `op`'s error if `shape` has too many axes or elements.
    #[inline]
    pub fn packed(op: &'static str, shape: &[usize], dtype: Dtype) -> Result<Self> {
        match Layout::contiguous(shape) {
            Some(layout) => Ok(Self::new(dtype, layout)),
            None if shape.len() > MAX_RANK => Err(error!(Shape, op, "{} axes are more than {MAX_RANK}", shape.len())),
            None => Err(error!(Shape, op, "{shape:?} has more elements than can be addressed")),
        }
    }

    /// The length of each axis.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// The result of [`Op::infer`] for an op with this one output.
    #[inline]
    pub fn alone(self) -> Result<Specs> {
        Ok(smallvec![self])
    }
}

/// An input or output of an op.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Slot {
    /// The input at this position.
    Input(usize),
    /// The output at this position.
    Output(usize),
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

/// An operation with its attributes: shape rule, kernels and derivative.
///
/// An op's meaning never depends on its inputs' layouts. The `Tensor` method that applies it has checked the
/// attributes against the inputs.
pub trait Op: SameOp + Any + Debug + Send + Sync {
    /// The name in errors, graphs and profiles: that of the `Tensor` method.
    fn name(&self) -> &'static str;

    /// The output's layout in the first input's memory, if the op only views it.
    fn view(&self, _input: &Layout) -> Option<Layout> {
        None
    }

    /// The layout to copy an input into before the kernel runs, unless it can be read as it is.
    fn relayout(&self, _index: usize, input: &Layout) -> Option<Layout> {
        (!input.is_contiguous()).then(|| input.packed())
    }

    /// The outputs' dtypes and dense layouts, given inputs that [`Self::relayout`] accepts.
    fn infer(&self, _inputs: &[&Spec]) -> Result<Specs> {
        Err(error!(Unsupported, self.name(), "this op has no kernel"))
    }

    /// The CPU kernel. It writes every element of `outputs`. It is not called if they are all empty.
    fn run(&self, _inputs: &[ArrayRef], _outputs: &mut [ArrayMut]) -> kernels::Result {
        Err(kernels::Error::Domain("this op has no kernel"))
    }

    /// Appends the GPU kernels to `script`. They get what [`Self::run`] would, and keep the promises of
    /// [`Self::can_overwrite`] and [`Self::can_write`] too. An op that answers `NoKernel` is decomposed instead.
    #[cfg(feature = "any-gpu")]
    fn run_on_gpu(&self, _script: &mut gpu::Script, _inputs: &[gpu::Array], _outputs: &[gpu::Array]) -> gpu::Result {
        Err(gpu::Error::NoKernel)
    }

    /// The device of the output, if all that the op does is to move its input there.
    fn destination(&self) -> Option<Device> {
        None
    }

    /// Whether [`Self::run_then`] reports parts of the one output while they are still in cache.
    fn has_epilogue(&self) -> bool {
        false
    }

    /// [`Self::run`], reporting each element of the output to `finished` exactly once, from any thread.
    fn run_then(
        &self,
        inputs: &[ArrayRef],
        outputs: &mut [ArrayMut],
        finished: &(dyn Fn(Runs) + Sync),
    ) -> kernels::Result {
        self.run(inputs, outputs)?;
        finished(Runs { start: 0, len: outputs[0].layout().numel(), count: 1, stride: 0 });
        Ok(())
    }

    /// Whether the kernel is right when `output` is the very same array as `input`.
    fn can_overwrite(&self, _output: usize, _input: usize) -> bool {
        false
    }

    /// Whether the kernel can write its outputs in `layout`, interleaved in one buffer, in place of their own.
    fn can_write(&self, _layout: &Layout) -> bool {
        false
    }

    /// The op that does this to each example, when all its inputs and outputs have the examples on a new first axis.
    fn batched(&self) -> Option<Box<dyn Op>> {
        None
    }

    /// The same outputs from simpler ops. A fused op's decomposition is its oracle in tests and its derivative
    /// unless it has one of its own.
    fn decompose(&self, _inputs: &[&Tensor]) -> Option<Result<Vec<Tensor>>> {
        None
    }

    /// Whether [`Self::backward`] reads the value in `slot`, when the inputs marked in `tracked` need gradients.
    fn saves(&self, slot: Slot, _tracked: &[bool]) -> bool {
        matches!(slot, Slot::Input(_))
    }

    /// What [`Self::backward`] does with the masks that keep structural zeros apart from infinite slopes.
    fn masking(&self) -> Masking {
        Masking::Ends
    }

    /// The inputs' gradients, written in tensor ops so that they can be differentiated and traced in turn.
    fn backward(&self, cx: &Backward) -> Result<Grads> {
        cx.through_decomposition()
    }
}

/// Equality of ops behind a pointer; any op that is `PartialEq` has it.
pub trait SameOp {
    /// Whether `other` is of this type and equal.
    fn same_as(&self, other: &dyn Any) -> bool;
}

impl<T: PartialEq + Any> SameOp for T {
    fn same_as(&self, other: &dyn Any) -> bool {
        other.downcast_ref() == Some(self)
    }
}

impl dyn Op {
    /// This op as a `T`, if it is one.
    #[inline]
    pub fn downcast<T: Op>(&self) -> Option<&T> {
        (self as &dyn Any).downcast_ref()
    }
}
