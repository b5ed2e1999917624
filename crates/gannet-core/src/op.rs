//! What an op is.

use std::any::Any;
use std::fmt::Debug;

use gannet_base::length::{self, OpenShape};
use gannet_base::{Layout, Length, Lengths, MAX_RANK};
use smallvec::{SmallVec, smallvec};

use crate::autograd::{Backward, Grads, Masking};
use crate::ir::{Batch, Func};
use crate::kernel::{Kernel, Routine};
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
    /// The shape for any lengths of the open axes, if it has some. Only a traced tensor can.
    pub open: Option<OpenShape>,
}

/// The specs of an op's outputs.
pub type Specs = SmallVec<[Spec; 1]>;

/// An op's outputs.
pub type Outputs = SmallVec<[Tensor; 2]>;

impl Spec {
    /// A spec on the CPU.
    #[inline]
    pub const fn new(dtype: Dtype, layout: Layout) -> Self {
        Self { dtype, device: Device::Cpu, layout, open: None }
    }

    /// The same on `device`.
    #[inline]
    pub fn on(self, device: Device) -> Self {
        Self { device, ..self }
    }

    /// A row-major spec on the CPU, or `op`'s error if `shape` has too many axes or elements.
    pub fn packed(op: &'static str, shape: &[usize], dtype: Dtype) -> Result<Self> {
        match Layout::contiguous(shape) {
            Some(layout) => Ok(Self::new(dtype, layout)),
            None if shape.len() > MAX_RANK => Err(error!(Shape, op, "{} axes are more than {MAX_RANK}", shape.len())),
            None => Err(error!(Shape, op, "{shape:?} has more elements than can be addressed")),
        }
    }

    /// [`Self::packed`] for a shape that may be open.
    pub fn packed_open(op: &'static str, lengths: &[Length], dtype: Dtype) -> Result<Self> {
        Ok(Self { open: OpenShape::of(lengths), ..Self::packed(op, &length::examples(lengths), dtype)? })
    }

    /// The length of each axis, with open ones kept open.
    pub fn lengths(&self) -> Lengths {
        self.open.map_or_else(|| length::fixed(self.shape()), OpenShape::lengths)
    }

    /// Whether the two have one shape, whatever the lengths of open axes.
    #[inline]
    pub fn has_shape_of(&self, other: &Self) -> bool {
        self.open == other.open && self.shape().iter().eq(other.shape())
    }

    /// The same strides at the lowest offset, so that views of different parts of a tensor share a plan.
    pub fn rebased(&self) -> Self {
        let layout = if self.layout.is_contiguous() { self.layout.packed() } else { self.layout_from(self.lowest()) };
        Self { layout, ..*self }
    }

    /// The lowest position that the layout addresses; 0 if there are no elements.
    pub fn lowest(&self) -> usize {
        let reach_down = |(len, stride): (usize, isize)| len.saturating_sub(1) * stride.min(0).unsigned_abs();
        self.layout.offset().saturating_sub(self.layout.axes().map(reach_down).sum())
    }

    /// The layout with positions counted from `start`, below which it addresses nothing.
    pub fn layout_from(&self, start: usize) -> Layout {
        let layout = &self.layout;
        Layout::strided(layout.shape(), layout.strides(), layout.offset().saturating_sub(start)).unwrap_or(*layout)
    }

    /// Whether the two are the same once [rebased](Self::rebased).
    #[inline]
    pub fn is_like(&self, model: &Self) -> bool {
        let (a, b) = (&self.layout, &model.layout);
        (self.dtype, self.device) == (model.dtype, model.device)
            && a.shape() == b.shape()
            && ((a.is_contiguous() && b.is_contiguous()) || a.strides() == b.strides())
    }

    /// The length of each axis, for the example if it is open.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// The result of [`Kernel::infer`] for an op with this one output.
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

/// What running an op can do besides giving its outputs, from the least to the most. State is not among these: it is
/// read and written by nodes of their own.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effects {
    /// Nothing.
    None,
    /// It needs working space, for which there may be no memory.
    Allocates,
    /// It refuses some values, such as an index out of range. So it runs even if its outputs are not used.
    CanFail,
    /// It must be seen to run, once for each time that it is applied.
    Observed,
}

/// What an operation with its attributes means: shape rule, effects, parts, derivative and batched form. How it is
/// computed is up to its [`Kernel`] or [`Routine`], or else its decomposition.
///
/// An op's meaning never depends on its inputs' layouts. The `Tensor` method that applies it has checked the
/// attributes against the inputs.
pub trait Op: SameOp + Any + Debug + Send + Sync {
    /// The name in errors, graphs and profiles: that of the `Tensor` method.
    fn name(&self) -> &'static str;

    /// What computes it on arrays.
    fn kernel(&self) -> Option<&dyn Kernel> {
        None
    }

    /// What computes it on whole tensors.
    fn routine(&self) -> Option<&dyn Routine> {
        None
    }

    /// The output's layout in the first input's memory, if the op only views it.
    fn view(&self, _input: &Layout) -> Option<Layout> {
        None
    }

    /// The shape of an output, for inputs whose axes may be open. An op with a kernel but no rule fixes their lengths.
    fn shape(&self, _output: usize, _inputs: &[Lengths]) -> Option<Lengths> {
        None
    }

    /// What else running it can do.
    fn effects(&self) -> Effects {
        Effects::Allocates
    }

    /// Whether a trace records it even if its inputs are constants, as it must if an attribute is open.
    fn is_always_recorded(&self) -> bool {
        false
    }

    /// The functions that it runs, such as the body of a loop.
    fn regions(&self) -> Vec<&Func> {
        Vec::new()
    }

    /// The outputs for a whole batch, with the examples on their first axis. An op without this rule is mapped through
    /// its decomposition, or example by example.
    fn batch(&self, _batch: &Batch) -> Option<Result<Outputs>> {
        None
    }

    /// The same outputs from simpler ops. A fused op's decomposition is its oracle in tests and its derivative
    /// unless it has one of its own.
    fn decompose(&self, _inputs: &[&Tensor]) -> Option<Result<Vec<Tensor>>> {
        None
    }

    /// Whether it is applied to complex inputs as they are. Most kernels take only real arrays.
    fn takes_complex(&self) -> bool {
        self.kernel().is_none()
    }

    /// Otherwise its one output on such inputs, from ops on their parts. Without this rule it refuses them.
    fn on_complex(&self, _inputs: &[&Tensor]) -> Option<Result<Tensor>> {
        None
    }

    /// Whether [`Self::backward`] holds with further axes before those of each input and output, so that a derivative
    /// which was [recorded](crate::autograd::record) for one example serves a whole batch.
    fn takes_leading_axes(&self) -> bool {
        false
    }

    /// Whether [`Self::backward`] is something else than the derivative of any decomposition, as a user's may be.
    fn is_opaque(&self) -> bool {
        false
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
