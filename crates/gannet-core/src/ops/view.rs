//! Views: other shapes and orders of the same storage. Also copies, which are views that move the elements.

use gannet_base::length::{any_open, examples, fixed, product};
use gannet_base::{Length, Lengths};
#[cfg(feature = "any-gpu")]
use gannet_gpu as gpu;
use gannet_kernels::{self as kernels, ArrayMut, ArrayRef, Dims, Layout};
use smallvec::smallvec;

use super::{Window, assemble, is_set};
use crate::apply::apply;
use crate::autograd::{Backward, Grad, Grads, Masking};
use crate::axis::{self, wrap};
use crate::ir::{Batch, fixed_length};
use crate::kernel::Kernel;
use crate::op::{Effects, Op, Outputs, Slot, Spec, Specs};
use crate::{Result, Tensor};

/// An op that only rearranges or repeats elements.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum View {
    /// The same row-major order under this shape. It copies if the layout cannot express that.
    Reshape(Lengths),
    /// The axes in this order.
    Permute(Dims),
    /// Evenly spaced positions of one axis.
    Slice {
        /// The axis.
        axis: usize,
        /// The first position.
        start: Length,
        /// How many positions.
        len: Length,
        /// The distance from each to the next.
        step: isize,
    },
    /// Repeated to this shape.
    Broadcast(Lengths),
    /// The main diagonal of the last two axes.
    Diagonal,
    /// The same values in row-major order, copied if they are not.
    Contiguous,
    /// The same values in new row-major storage.
    Copy,
}

impl View {
    /// The same view of each example of a batch. It is not a broadcast.
    pub(super) fn of_each(&self, batch: &Batch) -> Result<Self> {
        Ok(match self {
            Self::Reshape(shape) => Self::Reshape(batch.with_examples(shape)?),
            Self::Permute(order) => Self::Permute([0].into_iter().chain(order.iter().map(|axis| axis + 1)).collect()),
            &Self::Slice { axis, start, len, step } => Self::Slice { axis: axis + 1, start, len, step },
            other => other.clone(),
        })
    }

    /// The shape of this view of a tensor of `shape`.
    pub fn applied_to(&self, shape: &[Length]) -> Lengths {
        let mut output = Lengths::from_slice(shape);
        match self {
            Self::Reshape(shape) | Self::Broadcast(shape) => output.clone_from(shape),
            Self::Permute(order) => output.iter_mut().zip(order).for_each(|(len, &axis)| *len = shape[axis]),
            &Self::Slice { axis, len, .. } => output[axis] = len,
            Self::Diagonal => {
                output.pop();
                output[shape.len() - 2] = shape[shape.len() - 2].min(shape[shape.len() - 1]);
            }
            Self::Contiguous | Self::Copy => {}
        }
        output
    }

    pub(super) fn is_open(&self) -> bool {
        match self {
            Self::Reshape(shape) | Self::Broadcast(shape) => any_open(shape),
            Self::Slice { start, len, .. } => start.is_open() || len.is_open(),
            Self::Permute(_) | Self::Diagonal | Self::Contiguous | Self::Copy => false,
        }
    }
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

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }

    fn shape(&self, _: usize, inputs: &[Lengths]) -> Option<Lengths> {
        Some(self.applied_to(&inputs[0]))
    }

    fn effects(&self) -> Effects {
        Effects::None
    }

    fn is_always_recorded(&self) -> bool {
        self.is_open()
    }

    fn takes_complex(&self) -> bool {
        true
    }

    fn batch(&self, batch: &Batch) -> Option<Result<Outputs>> {
        Some(match self {
            Self::Broadcast(shape) => batch
                .aligned(0, shape.len())
                .and_then(|aligned| Ok(smallvec![aligned.broadcasted(&batch.with_examples(shape)?)?])),
            _ => self.of_each(batch).and_then(|view| batch.on_inputs(view)),
        })
    }

    fn view(&self, input: &Layout) -> Option<Layout> {
        match self {
            Self::Reshape(shape) => {
                let shape = examples(shape);
                if shape[..] == *input.shape() { Some(*input) } else { input.reshape(&shape) }
            }
            Self::Permute(order) => Some(input.permute(order)),
            &Self::Slice { axis, start, len, step } => Some(input.slice(axis, start.example(), len.example(), step)),
            Self::Broadcast(shape) => input.broadcast_to(&examples(shape)),
            Self::Diagonal => Some(input.diagonal()),
            Self::Contiguous => input.is_contiguous().then_some(*input),
            Self::Copy => None,
        }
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
        let grad = cx.grad()?;
        let input = cx.spec(0);
        cx.each(|_| {
            Ok(match self {
                Self::Reshape(_) => grad.reshaped(&input.lengths())?.into(),
                Self::Permute(order) => grad.permuted(&Layout::inverse_order(order))?.into(),
                &Self::Slice { axis, len, step: -1, .. } if len == input.lengths()[axis] => {
                    apply(self.clone(), &[&grad])?.into()
                }
                Self::Slice { .. } | Self::Diagonal => Grad::Window(Window::of([self.clone()]), grad.clone()),
                Self::Broadcast(_) => grad.sum_as(input)?.into(),
                Self::Contiguous | Self::Copy => grad.clone().into(),
            })
        })
    }
}

// SAFETY: it promises nothing but to write its own outputs alone.
unsafe impl Kernel for View {
    fn relayout(&self, _: usize, _: &Layout) -> Option<Layout> {
        None
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        let shape = if let Self::Reshape(shape) = self { &examples(shape) } else { inputs[0].shape() };
        Spec::packed(self.name(), shape, inputs[0].dtype)?.alone()
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        kernels::copy::copy(inputs[0], outputs[0].with_layout(&inputs[0].layout().packed()))
    }

    #[cfg(feature = "any-gpu")]
    fn run_on_gpu(&self, script: &mut gpu::Script, inputs: &[gpu::Array], outputs: &[gpu::Array]) -> gpu::Result {
        let reshapes = matches!(self, Self::Reshape(_));
        let target = if reshapes { outputs[0].with_layout(inputs[0].layout.packed()) } else { outputs[0] };
        gpu::ops::copy::copy(script, inputs[0], target)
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
        let wrong = |cause: &str| error!(Shape, "reshape", "{:?} cannot become {shape:?}: {cause}", self.sizes());
        let mut sizes: Dims = shape.iter().map(|&len| len.unsigned_abs()).collect();
        let mut negative = (0..shape.len()).filter(|&axis| shape[axis] < 0);
        let Some(free) = negative.next() else { return self.reshaped(&fixed(&sizes)) };
        if shape[free] != -1 || negative.next().is_some() {
            return Err(wrong("only one length may be negative, and it must be -1"));
        }
        let known = sizes.iter().try_fold(1usize, |product, &len| product.checked_mul(len));
        let known = known.filter(|&known| known > 0 && self.size().is_multiple_of(known));
        sizes[free] = known.ok_or_else(|| wrong("no single length in place of -1 fits"))?;
        let mut lengths = fixed(&sizes);
        lengths[free] = product(&self.lengths()) / sizes[free];
        self.reshaped(&lengths)
    }

    /// [`Self::reshape`] to lengths as [`Self::shape`] and [`Self::dims`] give them.
    #[track_caller]
    pub fn reshape_to(&self, shape: &[usize]) -> Result<Self> {
        self.reshaped(&fixed(shape)).map_err(|error| error.in_op("reshape_to"))
    }

    /// The same elements with `axis` divided into axes of these `sizes`, whose product is its length.
    #[track_caller]
    pub fn unflatten(&self, axis: isize, sizes: &[usize]) -> Result<Self> {
        let op = "unflatten";
        let mut shape = self.lengths();
        let axis = axis::axis(op, self.sizes(), axis)?;
        let fits =
            sizes.iter().try_fold(1usize, |len, &size| len.checked_mul(size)) == Some(fixed_length(shape.remove(axis)));
        ensure!(fits, Shape, op, "axis {axis} of {:?} is not the product of {sizes:?}", self.sizes());
        shape.insert_from_slice(axis, &fixed(sizes));
        self.reshaped(&shape).map_err(|error| error.in_op(op))
    }

    /// [`Self::reshape`] with every length given.
    #[track_caller]
    pub(crate) fn reshaped(&self, shape: &[Length]) -> Result<Self> {
        if self.has_lengths(shape) {
            return Ok(self.clone());
        }
        let sizes = examples(shape);
        let old = self.size();
        let new = Spec::packed("reshape", &sizes, self.dtype())?.layout.numel();
        ensure!(old == new, Shape, "reshape", "{:?} has {old} elements, but {sizes:?} has {new}", self.sizes());
        if crate::storage::spec(self).open.is_some() && !any_open(shape) {
            // Only the example has just so many elements.
            fixed_length(product(&self.lengths()));
        }
        apply(View::Reshape(Lengths::from_slice(shape)), &[self])
    }

    /// Whether this is its shape, whatever the lengths of open axes.
    fn has_lengths(&self, shape: &[Length]) -> bool {
        match crate::storage::spec(self).open {
            None => self.sizes().iter().map(|&len| Length::from(len)).eq(shape.iter().copied()),
            Some(open) => open.lengths()[..] == *shape,
        }
    }

    /// All the elements along one axis, in row-major order.
    #[track_caller]
    pub fn flatten(&self) -> Result<Self> {
        self.reshaped(&[product(&self.lengths())])
    }

    /// A view with a new axis of length 1 at `axis`; -1 puts it last.
    #[track_caller]
    pub fn unsqueeze(&self, axis: isize) -> Result<Self> {
        let mut shape = self.lengths();
        shape.insert(axis::new_axis("unsqueeze", self.sizes(), axis)?, Length::ONE);
        self.reshaped(&shape).map_err(|error| error.in_op("unsqueeze"))
    }

    /// A view without `axis`, which must have length 1, or without all such axes if `None`.
    #[track_caller]
    pub fn squeeze(&self, axis: impl Into<Option<isize>>) -> Result<Self> {
        let Some(axis) = axis.into() else { return self.without_ones() };
        self.without_axis(axis)
    }

    #[track_caller]
    fn without_ones(&self) -> Result<Self> {
        let mut shape = fixed(self.shape());
        shape.retain(|len| *len != Length::ONE);
        self.reshaped(&shape)
    }

    #[track_caller]
    fn without_axis(&self, axis: isize) -> Result<Self> {
        let mut shape = self.lengths();
        let len = shape.remove(axis::axis("squeeze", self.sizes(), axis)?).example();
        ensure!(len == 1, Shape, "squeeze", "axis {axis} of {:?} has length {len}, not 1", self.sizes());
        self.reshaped(&shape)
    }

    /// A view whose axis `i` is this tensor's axis `axes[i]`.
    #[track_caller]
    pub fn permute(&self, axes: &[isize]) -> Result<Self> {
        let shape = self.sizes();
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
        order.swap(axis::axis("swap_axes", self.sizes(), a)?, axis::axis("swap_axes", self.sizes(), b)?);
        self.permuted(&order)
    }

    /// A view with the last two axes exchanged.
    #[track_caller]
    pub fn transpose(&self) -> Result<Self> {
        ensure!(self.rank() >= 2, Shape, "transpose", "{:?} has fewer than two axes", self.sizes());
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
        self.broadcasted(&fixed(shape))
    }

    /// [`Self::broadcast_to`] for lengths that may be open.
    #[track_caller]
    pub(crate) fn broadcasted(&self, shape: &[Length]) -> Result<Self> {
        if self.has_lengths(shape) {
            return Ok(self.clone());
        }
        let sizes = examples(shape);
        if self.layout().broadcast_to(&sizes).is_none() {
            Spec::packed("broadcast_to", &sizes, self.dtype())?;
            return Err(error!(Shape, "broadcast_to", "{:?} cannot stretch to {sizes:?}", self.sizes()));
        }
        apply(View::Broadcast(Lengths::from_slice(shape)), &[self])
    }

    /// A view of one `(start, end, step)` range per leading axis, by Python's rules: negative positions count from
    /// the end, and bounds outside the axis are clipped. The `s!` macro writes such lists.
    #[track_caller]
    pub fn slice(&self, ranges: &[(Option<isize>, Option<isize>, Option<isize>)]) -> Result<Self> {
        let shape = self.sizes();
        ensure!(ranges.len() <= shape.len(), Shape, "slice", "{} ranges were given for {shape:?}", ranges.len());
        let mut view = self.clone();
        for (axis, &(start, end, step)) in ranges.iter().enumerate() {
            let len = view.lengths()[axis];
            let step = step.unwrap_or(1);
            ensure!(step != 0, Domain, "slice", "the step on axis {axis} of {shape:?} is 0");
            let (low, high) = if step > 0 { (Length::ZERO, len) } else { (Length::number(-1), len - 1) };
            let clip = |position: isize| {
                let given = Length::number(position);
                if position < 0 { (len + given).max(low) } else { given.min(high) }
            };
            let (first, last) = if step > 0 { (low, high) } else { (high, low) };
            let (start, end) = (start.map_or(first, clip), end.map_or(last, clip));
            let count = ((end - start) * Length::number(step.signum())).max(Length::ZERO).div_ceil(step.unsigned_abs());
            view = view.stepped(axis, start.max(Length::ZERO), count, step)?;
        }
        Ok(view)
    }

    /// A view of `len` checked positions of `axis`, from `start` by `step`.
    #[track_caller]
    pub(crate) fn stepped(&self, axis: usize, start: Length, len: Length, step: isize) -> Result<Self> {
        let step = if len.is_open() || len.example() > 1 { step } else { 1 };
        if len == self.lengths()[axis] && step == 1 {
            return Ok(self.clone());
        }
        apply(View::Slice { axis, start, len, step }, &[self])
    }

    /// A view of `len` positions of `axis`, from `start` on.
    #[track_caller]
    pub fn narrow(&self, axis: isize, start: usize, len: usize) -> Result<Self> {
        self.narrowed("narrow", axis, start.into(), len.into())
    }

    #[track_caller]
    pub(crate) fn narrowed(&self, op: &'static str, axis: isize, start: Length, len: Length) -> Result<Self> {
        let shape = self.sizes();
        let axis = axis::axis(op, self.sizes(), axis)?;
        let (first, count) = (start.example(), len.example());
        let inside = first.checked_add(count).is_some_and(|end| end <= shape[axis]);
        ensure!(inside, Index, op, "{count} positions from {first} on do not fit axis {axis} of {shape:?}");
        self.stepped(axis, start, len, 1)
    }

    /// A view at one `index` of `axis`, without that axis.
    #[track_caller]
    pub fn select(&self, axis: isize, index: isize) -> Result<Self> {
        let shape = self.sizes();
        let axis = axis::axis("select", self.sizes(), axis)?;
        let outside = || error!(Index, "select", "index {index} is out of range for axis {axis} of {shape:?}");
        wrap(index, shape[axis]).ok_or_else(outside)?;
        let origin = if index < 0 { self.lengths()[axis] } else { Length::ZERO };
        let start = Length::number(index) + origin;
        self.stepped(axis, start, Length::ONE, 1)?.without_axis(axis as isize)
    }

    /// Views of consecutive parts of `axis`, with lengths `sizes` that add up to its own.
    #[track_caller]
    pub fn split(&self, axis: isize, sizes: &[usize]) -> Result<Vec<Self>> {
        let shape = self.sizes();
        let axis = axis::axis("split", self.sizes(), axis)?;
        let total = sizes.iter().try_fold(0usize, |total, &size| total.checked_add(size));
        ensure!(
            total == Some(fixed_length(self.lengths()[axis])),
            Shape,
            "split",
            "{sizes:?} does not add up to axis {axis} of {shape:?}"
        );
        let mut parts = Vec::with_capacity(sizes.len());
        let mut start = 0usize;
        for &size in sizes {
            parts.push(self.stepped(axis, Length::from(start), size.into(), 1)?);
            start += size;
        }
        Ok(parts)
    }

    /// A view with `axes` reversed.
    #[track_caller]
    pub fn flip(&self, axes: &[isize]) -> Result<Self> {
        let flipped = axis::axis_set("flip", self.sizes(), Some(axes))?;
        let mut view = self.clone();
        for (axis, &len) in self.lengths().iter().enumerate().filter(|&(axis, _)| is_set(flipped, axis)) {
            view = view.stepped(axis, (len - 1).max(Length::ZERO), len, -1)?;
        }
        Ok(view)
    }

    /// A view of a diagonal of the last two axes: the main one at `offset` 0, those above it at positive offsets.
    #[track_caller]
    pub fn diagonal(&self, offset: isize) -> Result<Self> {
        ensure!(self.rank() >= 2, Shape, "diagonal", "{:?} has fewer than two axes", self.sizes());
        let axis = self.rank() - if offset < 0 { 2 } else { 1 };
        let len = self.lengths()[axis];
        let skipped = len.min(offset.unsigned_abs().into());
        apply(View::Diagonal, &[&self.stepped(axis, skipped, len - skipped, 1)?])
    }

    /// Matrices that are zero but for the last axis of this tensor on their main diagonals.
    #[track_caller]
    pub fn diag_embed(&self) -> Result<Self> {
        let mut shape = self.lengths();
        shape.push(shape[axis::axis("diag_embed", self.sizes(), -1)?]);
        assemble("diag_embed", &shape, vec![Window::of([View::Diagonal])], &[self])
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
