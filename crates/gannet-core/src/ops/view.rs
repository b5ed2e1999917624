//! Views: other shapes and orders of the same storage. Also copies, which are views that move the elements.

#[cfg(feature = "any-gpu")]
use gannet_gpu as gpu;
use gannet_kernels::{self as kernels, ArrayMut, ArrayRef, Dims, Layout};

use super::{Window, assemble};
use crate::apply::apply;
use crate::autograd::{Backward, Grad, Grads, Masking};
use crate::axis::{self, wrap};
use crate::op::{Op, Slot, Spec, Specs};
use crate::{Result, Tensor};

/// An op that only rearranges or repeats elements.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum View {
    /// The same row-major order under this shape. It copies if the layout cannot express that.
    Reshape(Dims),
    /// The axes in this order.
    Permute(Dims),
    /// Evenly spaced positions of one axis.
    Slice {
        /// The axis.
        axis: usize,
        /// The first position.
        start: usize,
        /// How many positions.
        len: usize,
        /// The distance from each to the next.
        step: isize,
    },
    /// Repeated to this shape.
    Broadcast(Dims),
    /// The main diagonal of the last two axes.
    Diagonal,
    /// The same values in row-major order, copied if they are not.
    Contiguous,
    /// The same values in new row-major storage.
    Copy,
}

impl Op for View {
    fn name(&self) -> &'static str {
        match self {
            Self::Reshape(_) => "reshape",
            Self::Permute(_) => "permute",
            Self::Slice { .. } => "slice",
            Self::Broadcast(_) => "broadcast_to",
            Self::Diagonal => "diagonal",
            Self::Contiguous => "to_contiguous",
            Self::Copy => "copy",
        }
    }

    fn view(&self, input: &Layout) -> Option<Layout> {
        match self {
            Self::Reshape(shape) if shape[..] == *input.shape() => Some(*input),
            Self::Reshape(shape) => input.reshape(shape),
            Self::Permute(order) => Some(input.permute(order)),
            &Self::Slice { axis, start, len, step } => Some(input.slice(axis, start, len, step)),
            Self::Broadcast(shape) => input.broadcast_to(shape),
            Self::Diagonal => Some(input.diagonal()),
            Self::Contiguous => input.is_contiguous().then_some(*input),
            Self::Copy => None,
        }
    }

    fn relayout(&self, _: usize, _: &Layout) -> Option<Layout> {
        None
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        let shape = if let Self::Reshape(shape) = self { shape } else { inputs[0].shape() };
        Spec::packed(self.name(), shape, inputs[0].dtype)?.alone()
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        kernels::copy::copy(inputs[0], outputs[0].with_layout(&inputs[0].layout().packed()))
    }

    #[cfg(feature = "any-gpu")]
    fn run_on_gpu(&self, script: &mut gpu::Script, inputs: &[gpu::Array], outputs: &[gpu::Array]) -> gpu::Result {
        let reshaped = outputs[0].with_layout(inputs[0].layout.packed());
        gpu::ops::copy::copy(script, inputs[0], if matches!(self, Self::Reshape(_)) { reshaped } else { outputs[0] })
    }

    fn saves(&self, _: Slot, _: &[bool]) -> bool {
        false
    }

    fn masking(&self) -> Masking {
        match self {
            Self::Slice { .. } | Self::Diagonal => Masking::Selects,
            _ => Masking::Passes,
        }
    }

    fn backward(&self, cx: &Backward) -> Result<Grads> {
        let (grad, shape) = (cx.grad()?, cx.spec(0).shape());
        cx.each(|_| {
            Ok(match self {
                Self::Reshape(_) => grad.reshaped(shape)?.into(),
                Self::Permute(order) => grad.permuted(&Layout::inverse_order(order))?.into(),
                &Self::Slice { axis, len, step: -1, .. } if len == shape[axis] => apply(self.clone(), &[&grad])?.into(),
                Self::Slice { .. } | Self::Diagonal => Grad::Window(Window::of([self.clone()]), grad.clone()),
                Self::Broadcast(_) => grad.sum_to(shape)?.into(),
                Self::Contiguous | Self::Copy => grad.clone().into(),
            })
        })
    }
}

impl Tensor {
    /// The same elements in row-major order under `shape`, where one length may be -1 for "whatever is left".
    /// It is a view whenever the layout allows, and a copy otherwise.
    ///
    /// ```
    /// let x = gannet::arange_f32(0.0, 6.0, 1.0)?.reshape(&[2, -1])?;
    /// assert_eq!((x.shape(), x.strides()), (&[2, 3][..], &[3, 1][..]));
    /// assert_eq!(x.t()?.flip(&[0])?.to_vec_f32()?, [2.0, 5.0, 1.0, 4.0, 0.0, 3.0]);
    /// # Ok::<(), gannet::Error>(())
    /// ```
    #[track_caller]
    pub fn reshape(&self, shape: &[isize]) -> Result<Self> {
        let wrong = |cause: &str| error!(Shape, "reshape", "{:?} cannot become {shape:?}: {cause}", self.shape());
        let mut dims: Dims = shape.iter().map(|&len| len.unsigned_abs()).collect();
        let mut negative = (0..shape.len()).filter(|&axis| shape[axis] < 0);
        if let Some(free) = negative.next() {
            if shape[free] != -1 || negative.next().is_some() {
                return Err(wrong("only one length may be negative, and it must be -1"));
            }
            let known = dims.iter().try_fold(1usize, |product, &len| product.checked_mul(len));
            let known = known.filter(|&known| known > 0 && self.numel().is_multiple_of(known));
            dims[free] = self.numel() / known.ok_or_else(|| wrong("no single length in place of -1 fits"))?;
        }
        self.reshaped(&dims)
    }

    /// [`Self::reshape`] with every length given.
    #[track_caller]
    pub(crate) fn reshaped(&self, shape: &[usize]) -> Result<Self> {
        if shape == self.shape() {
            return Ok(self.clone());
        }
        let (old, new) = (self.numel(), Spec::packed("reshape", shape, self.dtype())?.layout.numel());
        ensure!(old == new, Shape, "reshape", "{:?} has {old} elements, but {shape:?} has {new}", self.shape());
        apply(View::Reshape(shape.into()), &[self])
    }

    /// All the elements along one axis, in row-major order.
    #[track_caller]
    pub fn flatten(&self) -> Result<Self> {
        self.reshaped(&[self.numel()])
    }

    /// A view with a new axis of length 1 at `axis`; -1 puts it last.
    #[track_caller]
    pub fn unsqueeze(&self, axis: isize) -> Result<Self> {
        let mut shape = Dims::from_slice(self.shape());
        shape.insert(axis::new_axis("unsqueeze", self.shape(), axis)?, 1);
        self.reshaped(&shape).map_err(|error| error.in_op("unsqueeze"))
    }

    /// A view without `axis`, which must have length 1, or without all such axes if `None`.
    #[track_caller]
    pub fn squeeze(&self, axis: impl Into<Option<isize>>) -> Result<Self> {
        let mut shape = Dims::from_slice(self.shape());
        let Some(axis) = axis.into() else {
            shape.retain(|len| *len != 1);
            return self.reshaped(&shape);
        };
        let len = shape.remove(axis::axis("squeeze", self.shape(), axis)?);
        ensure!(len == 1, Shape, "squeeze", "axis {axis} of {:?} has length {len}, not 1", self.shape());
        self.reshaped(&shape)
    }

    /// A view whose axis `i` is this tensor's axis `axes[i]`.
    #[track_caller]
    pub fn permute(&self, axes: &[isize]) -> Result<Self> {
        let shape = self.shape();
        ensure!(axes.len() == shape.len(), Shape, "permute", "{axes:?} does not name each axis of {shape:?} once");
        axis::axis_set("permute", shape, Some(axes))?;
        self.permuted(&axes.iter().filter_map(|&axis| wrap(axis, shape.len())).collect::<Dims>())
    }

    /// [`Self::permute`] by a checked order.
    #[track_caller]
    pub(crate) fn permuted(&self, order: &[usize]) -> Result<Self> {
        if order.is_sorted() { Ok(self.clone()) } else { apply(View::Permute(order.into()), &[self]) }
    }

    /// A view with two axes exchanged.
    #[track_caller]
    pub fn swap_axes(&self, a: isize, b: isize) -> Result<Self> {
        let mut order: Dims = (0..self.rank()).collect();
        order.swap(axis::axis("swap_axes", self.shape(), a)?, axis::axis("swap_axes", self.shape(), b)?);
        self.permuted(&order)
    }

    /// A view with the last two axes exchanged.
    #[track_caller]
    pub fn transpose(&self) -> Result<Self> {
        ensure!(self.rank() >= 2, Shape, "transpose", "{:?} has fewer than two axes", self.shape());
        self.swap_axes(-2, -1)
    }

    /// Short for [`Self::transpose`].
    #[track_caller]
    pub fn t(&self) -> Result<Self> {
        self.transpose()
    }

    /// A view repeated to `shape`: axes are matched from the right, and those of length 1 stretch.
    #[track_caller]
    pub fn broadcast_to(&self, shape: &[usize]) -> Result<Self> {
        if shape == self.shape() {
            return Ok(self.clone());
        }
        if self.layout().broadcast_to(shape).is_none() {
            Spec::packed("broadcast_to", shape, self.dtype())?;
            return Err(error!(Shape, "broadcast_to", "{:?} cannot stretch to {shape:?}", self.shape()));
        }
        apply(View::Broadcast(shape.into()), &[self])
    }

    /// A view of one `(start, end, step)` range per leading axis, by Python's rules: negative positions count from
    /// the end, and bounds outside the axis are clipped. The `s!` macro writes such lists.
    #[track_caller]
    pub fn slice(&self, ranges: &[(Option<isize>, Option<isize>, Option<isize>)]) -> Result<Self> {
        let shape = self.shape();
        ensure!(ranges.len() <= shape.len(), Shape, "slice", "{} ranges were given for {shape:?}", ranges.len());
        let mut view = self.clone();
        for (axis, &(start, end, step)) in ranges.iter().enumerate() {
            let (len, step) = (shape[axis] as isize, step.unwrap_or(1));
            ensure!(step != 0, Domain, "slice", "the step on axis {axis} of {shape:?} is 0");
            let (low, high) = if step > 0 { (0, len) } else { (-1, len - 1) };
            let clip = |position: isize| (if position < 0 { position + len } else { position }).clamp(low, high);
            let (first, last) = if step > 0 { (low, high) } else { (high, low) };
            let (start, end) = (start.map_or(first, clip), end.map_or(last, clip));
            let count = (((end - start) * step.signum()).max(0) as usize).div_ceil(step.unsigned_abs());
            view = view.stepped(axis, start.max(0) as usize, count, step)?;
        }
        Ok(view)
    }

    /// A view of `len` checked positions of `axis`, from `start` by `step`.
    #[track_caller]
    pub(crate) fn stepped(&self, axis: usize, start: usize, len: usize, step: isize) -> Result<Self> {
        let step = if len > 1 { step } else { 1 };
        if len == self.shape()[axis] && step == 1 {
            return Ok(self.clone());
        }
        apply(View::Slice { axis, start, len, step }, &[self])
    }

    /// A view of `len` positions of `axis`, from `start` on.
    #[track_caller]
    pub fn narrow(&self, axis: isize, start: usize, len: usize) -> Result<Self> {
        let (shape, axis) = (self.shape(), axis::axis("narrow", self.shape(), axis)?);
        let inside = start.checked_add(len).is_some_and(|end| end <= shape[axis]);
        ensure!(inside, Index, "narrow", "{len} positions from {start} on do not fit axis {axis} of {shape:?}");
        self.stepped(axis, start, len, 1)
    }

    /// A view at one `index` of `axis`, without that axis.
    #[track_caller]
    pub fn select(&self, axis: isize, index: isize) -> Result<Self> {
        let (shape, axis) = (self.shape(), axis::axis("select", self.shape(), axis)?);
        let outside = || error!(Index, "select", "index {index} is out of range for axis {axis} of {shape:?}");
        self.stepped(axis, wrap(index, shape[axis]).ok_or_else(outside)?, 1, 1)?.squeeze(axis as isize)
    }

    /// Views of consecutive parts of `axis`, with lengths `sizes` that add up to its own.
    #[track_caller]
    pub fn split(&self, axis: isize, sizes: &[usize]) -> Result<Vec<Self>> {
        let (shape, axis) = (self.shape(), axis::axis("split", self.shape(), axis)?);
        let total = sizes.iter().try_fold(0usize, |total, &size| total.checked_add(size));
        ensure!(total == Some(shape[axis]), Shape, "split", "{sizes:?} does not add up to axis {axis} of {shape:?}");
        let (mut parts, mut start) = (Vec::with_capacity(sizes.len()), 0);
        for &size in sizes {
            parts.push(self.stepped(axis, start, size, 1)?);
            start += size;
        }
        Ok(parts)
    }

    /// A view with `axes` reversed.
    #[track_caller]
    pub fn flip(&self, axes: &[isize]) -> Result<Self> {
        let (flipped, mut view) = (axis::axis_set("flip", self.shape(), Some(axes))?, self.clone());
        for (axis, &len) in self.shape().iter().enumerate().filter(|(axis, _)| flipped >> axis & 1 == 1) {
            view = view.stepped(axis, len.saturating_sub(1), len, -1)?;
        }
        Ok(view)
    }

    /// A view of a diagonal of the last two axes: the main one at `offset` 0, those above it at positive offsets.
    #[track_caller]
    pub fn diagonal(&self, offset: isize) -> Result<Self> {
        ensure!(self.rank() >= 2, Shape, "diagonal", "{:?} has fewer than two axes", self.shape());
        let axis = self.rank() - if offset < 0 { 2 } else { 1 };
        let skipped = offset.unsigned_abs().min(self.shape()[axis]);
        apply(View::Diagonal, &[&self.stepped(axis, skipped, self.shape()[axis] - skipped, 1)?])
    }

    /// Matrices that are zero but for the last axis of this tensor on their main diagonals.
    #[track_caller]
    pub fn diag_embed(&self) -> Result<Self> {
        let len = self.shape()[axis::axis("diag_embed", self.shape(), -1)?];
        assemble("diag_embed", &[self.shape(), &[len]].concat(), vec![Window::of([View::Diagonal])], &[self])
    }

    /// The same values in row-major order, sharing storage if they already are.
    #[track_caller]
    pub fn to_contiguous(&self) -> Result<Self> {
        // A graph may meet other layouts than those it was traced with.
        let settled = self.is_contiguous() && crate::storage::symbol(self).is_none();
        if settled { Ok(self.clone()) } else { apply(View::Contiguous, &[self]) }
    }

    /// The same values in new row-major storage that nothing else shares. Gradients flow through it.
    #[track_caller]
    pub fn copy(&self) -> Result<Self> {
        apply(View::Copy, &[self])
    }
}
