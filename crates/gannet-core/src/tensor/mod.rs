//! The tensor handle: queries, creation and access to elements.

mod create;
#[cfg(feature = "ndarray")]
mod interop;
mod print;
mod ranges;
mod read;
mod write;

use std::sync::Arc;

use gannet_base::dtype::is_differentiable;
use gannet_base::{Layout, Length, Lengths};

use crate::autograd::Edge;
use crate::storage::Value;
use crate::{Device, Dtype, Result};

/// An array of up to 8 axes, with its dtype and device chosen at run time.
///
/// A tensor is a value: nothing changes it behind its holder's back. Clones and views share storage and take
/// constant time, and all of them carry gradients.
///
/// `+`, `-`, `*` and `/` take tensors, references, results and `f64` scalars, and give a [`Result`]:
///
/// ```
/// use gannet::Tensor;
///
/// let x = Tensor::from_vec([2, 2], vec![1f32, 2.0, 3.0, 4.0])?;
/// let y = (2.0 * &x + x.t()? - &x)?;
/// assert_eq!(y.to_string(), "[[2. 5.]\n [5. 8.]]");
/// # Ok::<(), gannet::Error>(())
/// ```
#[derive(Clone)]
pub struct Tensor {
    pub(crate) value: Arc<Value>,
    /// Where the tensor stands in the autodiff graph, if it is tracked.
    pub(crate) edge: Option<Edge>,
}

impl Tensor {
    #[inline]
    pub(crate) fn untracked(value: Value) -> Self {
        Self { value: Arc::new(value), edge: None }
    }

    /// A tensor with no values, for a place where none are read.
    pub(crate) fn placeholder() -> Self {
        let spec = crate::op::Spec::new(Dtype::F32, Layout::SCALAR);
        crate::storage::symbolic(crate::storage::Symbol { trace: 0, value: 0 }, &spec)
    }

    #[inline]
    pub(crate) fn into_untracked(self) -> Self {
        Self { edge: None, ..self }
    }

    #[inline]
    pub(crate) fn layout(&self) -> &Layout {
        &self.value.spec.layout
    }

    /// The length of each axis. Code that is exported with open axes needs [`Self::dim`] instead.
    #[inline]
    #[track_caller]
    pub fn shape(&self) -> &[usize] {
        self.fixed_layout().shape()
    }

    /// [`Self::shape`] as an array, for `let [batch, length, width] = x.dims()?`. Another rank is an error.
    #[inline]
    #[track_caller]
    pub fn dims<const N: usize>(&self) -> Result<[usize; N]> {
        let shape = self.shape();
        shape.try_into().map_err(|_| error!(Shape, "dims", "{shape:?} has {} axes, not {N}", shape.len()))
    }

    /// The layout, for a caller that may let its numbers into a trace.
    #[inline]
    #[track_caller]
    fn fixed_layout(&self) -> &Layout {
        if self.value.spec.open.is_some() {
            self.pin();
        }
        self.layout()
    }

    #[cold]
    #[track_caller]
    fn pin(&self) {
        crate::ir::pin(&self.lengths());
    }

    /// The length of each axis, with open ones kept open. Whatever enters an op's attributes comes from here.
    pub(crate) fn lengths(&self) -> Lengths {
        self.value.spec.lengths()
    }

    /// [`Self::shape`] for checks and messages, which leaves open axes open.
    #[inline]
    pub(crate) fn sizes(&self) -> &[usize] {
        self.layout().shape()
    }

    /// [`Self::numel`] in the same way.
    #[inline]
    pub(crate) fn size(&self) -> usize {
        self.layout().numel()
    }

    /// Whether it has no elements, whatever the lengths of open axes.
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.size() == 0 && (self.value.spec.open.is_none() || self.lengths().contains(&Length::ZERO))
    }

    /// The distance in elements between neighbours along each axis.
    #[inline]
    #[track_caller]
    pub fn strides(&self) -> &[isize] {
        self.fixed_layout().strides()
    }

    /// The position of the first element in the storage, in elements.
    #[inline]
    #[track_caller]
    pub fn storage_offset(&self) -> usize {
        self.fixed_layout().offset()
    }

    /// The number of axes.
    #[inline]
    pub fn rank(&self) -> usize {
        self.layout().rank()
    }

    /// The number of elements.
    #[inline]
    #[track_caller]
    pub fn numel(&self) -> usize {
        self.fixed_layout().numel()
    }

    /// The element type.
    #[inline]
    pub fn dtype(&self) -> Dtype {
        self.value.spec.dtype
    }

    /// Where the elements live.
    #[inline]
    pub fn device(&self) -> Device {
        self.value.spec.device
    }

    /// Whether the elements lie in row-major order without gaps.
    #[inline]
    pub fn is_contiguous(&self) -> bool {
        self.layout().is_contiguous()
    }

    /// Whether gradients are tracked through this tensor.
    #[inline]
    pub fn requires_grad(&self) -> bool {
        self.edge.is_some()
    }

    /// The same values, cut off from the gradient graph.
    #[inline]
    pub fn detach(&self) -> Self {
        Self { value: Arc::clone(&self.value), edge: None }
    }

    /// [`Self::detach`] in the form of an op, for chains of `?`.
    pub fn stop_gradient(&self) -> Result<Self> {
        Ok(self.detach())
    }

    /// The error of `op`, which takes no complex numbers, for this tensor of them.
    #[cold]
    pub(crate) fn not_real(&self, op: &'static str) -> crate::Error {
        let (shape, dtype) = (self.sizes(), self.dtype());
        error!(Dtype, op, "{shape:?} is {dtype}, and this needs real numbers; take its real, imag or abs")
    }

    /// Fails as `op` if the elements are complex.
    #[inline]
    pub(crate) fn expect_real(&self, op: &'static str) -> Result<()> {
        if self.dtype().is_complex() { Err(self.not_real(op)) } else { Ok(()) }
    }

    /// Fails as `op` unless the elements are real floats.
    #[inline]
    pub(crate) fn expect_float(&self, op: &'static str) -> Result<()> {
        if self.dtype().is_float() { Ok(()) } else { self.expect_real(op).and(self.expect_differentiable(op)) }
    }

    /// Fails as `op` unless the elements are floats or complex.
    #[inline]
    pub(crate) fn expect_differentiable(&self, op: &'static str) -> Result<()> {
        let dtype = self.dtype();
        ensure!(is_differentiable(dtype), Dtype, op, "{:?} is {dtype}, not a float; use cast", self.sizes());
        Ok(())
    }

    /// Fails as `op` unless the elements are real or complex numbers, not booleans.
    #[inline]
    pub(crate) fn expect_number(&self, op: &'static str) -> Result<()> {
        ensure!(self.dtype() != Dtype::Bool, Dtype, op, "{:?} is bool, not a number; use cast", self.sizes());
        Ok(())
    }

    /// Fails as `op` unless the elements are booleans.
    #[inline]
    pub(crate) fn expect_bool(&self, op: &'static str) -> Result<()> {
        let dtype = self.dtype();
        ensure!(dtype == Dtype::Bool, Dtype, op, "{:?} is {dtype}, not bool; compare it or use cast", self.sizes());
        Ok(())
    }

    /// Fails as `op` if the elements are integers and one of `scalars` is not.
    #[inline]
    pub(crate) fn expect_scalars(&self, op: &'static str, scalars: &[f64]) -> Result<()> {
        let (shape, dtype) = (self.sizes(), self.dtype());
        for scalar in scalars.iter().filter(|_| !is_differentiable(dtype)) {
            ensure!(scalar.fract() == 0.0, Dtype, op, "{shape:?} is {dtype}, but {scalar} is not whole; use cast");
            let fits = scalar.abs() <= i64::MAX as f64;
            ensure!(fits, Dtype, op, "{shape:?} is {dtype}, but no integer type holds {scalar:e}; use cast");
        }
        Ok(())
    }

    /// Fails as `op` unless `other` has the same dtype.
    #[inline]
    pub(crate) fn expect_same_dtype(&self, op: &'static str, other: &Self) -> Result<()> {
        let (a, b) = (self.dtype(), other.dtype());
        ensure!(a == b, Dtype, op, "{:?} is {a} but {:?} is {b}; cast one of them", self.sizes(), other.sizes());
        Ok(())
    }
}
