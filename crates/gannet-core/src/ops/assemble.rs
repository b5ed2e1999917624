//! Building a tensor from parts: joining, and the gradient of every kind of slice.

use gannet_base::length::{any_open, examples};
use gannet_base::{Length, Lengths};
#[cfg(feature = "any-gpu")]
use gannet_gpu as gpu;
use gannet_kernels::image::{CHANNELS_LAST, is_channels_last};
use gannet_kernels::{self as kernels, ArrayMut, ArrayRef, Layout};

use super::View;
use super::complex::on_each_part;
use crate::apply::apply;
use crate::autograd::{Backward, Grads, Masking};
use crate::ir::Batch;
use crate::kernel::Kernel;
use crate::op::{Op, Outputs, Slot, Spec, Specs};
use crate::{Result, Tensor, axis};

/// Longer chains of views are not followed, so that passing a gradient along them stays linear.
const LONGEST_WINDOW: usize = 12;

/// A part of a tensor, as the views that lead to it. The default is the whole.
///
/// On a row-major tensor none of the views copies or repeats elements.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Window(Vec<View>);

impl Window {
    /// The window that `views` lead to, in order.
    pub fn of(views: impl IntoIterator<Item = View>) -> Self {
        Self(views.into_iter().collect())
    }

    /// `len` positions of `axis`, from `start` on.
    pub fn range(axis: usize, start: Length, len: Length) -> Self {
        Self::of([View::Slice { axis, start, len, step: 1 }])
    }

    /// The views that lead to the window.
    pub fn views(&self) -> &[View] {
        &self.0
    }

    /// Where the window lies in `whole`.
    pub fn layout(&self, whole: &Layout) -> Option<Layout> {
        self.0.iter().try_fold(*whole, |layout, view| view.view(&layout))
    }

    /// This window of `view`'s output as a window of its input, which has `shape`.
    pub(crate) fn through(&self, view: &View, shape: &[usize]) -> Option<Self> {
        let longer = match view {
            View::Broadcast(_) => return None,
            View::Contiguous | View::Copy => self.clone(),
            _ => Self::of([view].into_iter().chain(&self.0).cloned()),
        };
        let is_usable = longer.0.len() <= LONGEST_WINDOW && longer.layout(&Layout::contiguous(shape)?).is_some();
        is_usable.then_some(longer)
    }
}

/// The sum of its inputs, each placed in its window of a tensor of zeros.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Assemble {
    name: &'static str,
    /// The shape of the whole.
    pub shape: Lengths,
    /// One per input.
    pub windows: Vec<Window>,
    /// Whether each element lies in exactly one window, so that copying the inputs is enough.
    pub tiled: bool,
}

/// Places each of `parts`, which are at least one and share a dtype, in its window of zeros of `shape`.
#[track_caller]
pub fn assemble(name: &'static str, shape: &[Length], windows: Vec<Window>, parts: &[&Tensor]) -> Result<Tensor> {
    let whole = Spec::packed(name, &examples(shape), parts[0].dtype())?.layout;
    let tiled = are_tiles(&whole, &windows);
    apply(Assemble { name, shape: shape.into(), windows, tiled }, parts)
}

/// [`assemble`] for windows that are known to hold each element exactly once.
#[track_caller]
pub(super) fn assemble_tiles(name: &'static str, shape: &[Length], tiles: Vec<(Window, Tensor)>) -> Result<Tensor> {
    let (windows, parts): (Vec<_>, Vec<_>) = tiles.into_iter().unzip();
    apply(Assemble { name, shape: shape.into(), windows, tiled: true }, &parts.iter().collect::<Vec<_>>())
}

/// Recognises windows that rearrange the whole alike and then divide one axis among them.
fn are_tiles(whole: &Layout, windows: &[Window]) -> bool {
    let Some((&View::Slice { axis: divided, .. }, shared)) = windows[0].0.split_last() else { return false };
    let Some(rearranged) = Window::of(shared.iter().cloned()).layout(whole) else { return false };
    let mut ranges = Vec::with_capacity(windows.len());
    for window in windows {
        match window.0.split_last() {
            Some((&View::Slice { axis, start, len, step: 1 }, before)) if axis == divided && before == shared => {
                ranges.push((start.example(), len.example()));
            }
            _ => return false,
        }
    }
    gannet_base::sort_by_number(&mut ranges, |&(start, _)| start as u64);
    let mut end = 0;
    for (start, len) in ranges {
        if start != end && len > 0 {
            return false;
        }
        end += len;
    }
    rearranged.numel() == whole.numel() && end == rearranged.shape()[divided]
}

impl Assemble {
    fn for_each(&self, batch: &Batch) -> Result<Outputs> {
        let window =
            |window: &Window| window.0.iter().map(|view| view.of_each(batch)).collect::<Result<_>>().map(Window);
        let windows = self.windows.iter().map(window).collect::<Result<_>>()?;
        batch.on_repeated(Self { shape: batch.with_examples(&self.shape)?, windows, ..*self })
    }
}

impl Op for Assemble {
    fn name(&self) -> &'static str {
        self.name
    }

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }

    fn shape(&self, _: usize, _: &[Lengths]) -> Option<Lengths> {
        Some(self.shape.clone())
    }

    fn is_always_recorded(&self) -> bool {
        any_open(&self.shape) || self.windows.iter().flat_map(Window::views).any(View::is_open)
    }

    fn takes_complex(&self) -> bool {
        self.tiled
    }

    fn on_complex(&self, inputs: &[&Tensor]) -> Option<Result<Tensor>> {
        Some(on_each_part(self, inputs))
    }

    fn batch(&self, batch: &Batch) -> Option<Result<Outputs>> {
        Some(self.for_each(batch))
    }

    fn saves(&self, _: Slot, _: &[bool]) -> bool {
        false
    }

    fn masking(&self) -> Masking {
        Masking::Passes
    }

    fn backward(&self, cx: &Backward) -> Result<Grads> {
        let grad = cx.grad()?;
        // Packing once keeps each window's reshapes from copying the whole again.
        let reshapes = self.windows.iter().flat_map(Window::views).any(|view| matches!(view, View::Reshape(_)));
        let grad = if reshapes { grad.to_contiguous()? } else { grad };
        cx.each(|index| self.windows[index].0.iter().try_fold(grad.clone(), |part, view| apply(view.clone(), &[&part])))
    }
}

// SAFETY: it promises nothing but to write its own outputs alone.
unsafe impl Kernel for Assemble {
    fn relayout(&self, _: usize, _: &Layout) -> Option<Layout> {
        None
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        let whole = Spec::packed(self.name, &examples(&self.shape), inputs[0].dtype)?;
        // Images that are joined or padded stay as the convolutions around them have them.
        let is_slice = |view: &View| matches!(view, View::Slice { .. });
        let is_image = |part: &Layout| part.rank() == 4 && is_channels_last(part) && !part.is_contiguous();
        let largest = inputs.iter().map(|part| &part.layout).max_by_key(|part| part.numel());
        if self.tiled && largest.is_some_and(is_image) && self.windows.iter().flat_map(Window::views).all(is_slice) {
            return Spec::new(whole.dtype, Layout::ordered(whole.shape(), &CHANNELS_LAST).unwrap_or(whole.layout))
                .alone();
        }
        whole.alone()
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        let out = &mut outputs[0];
        let whole = out.layout();
        let mut layouts = self.windows.iter().map(|window| window.layout(whole).expect("a window never copies"));
        if self.tiled {
            return kernels::copy::copy_parts(inputs, &mut layouts, out.reborrow());
        }
        kernels::copy::clear(out.reborrow())?;
        for (index, (&input, layout)) in inputs.iter().zip(layouts).enumerate() {
            let part = out.with_layout(&layout);
            if index == 0 { kernels::copy::copy(input, part)? } else { kernels::map::add_into(input, part)? }
        }
        Ok(())
    }

    #[cfg(feature = "any-gpu")]
    fn run_on_gpu(&self, script: &mut gpu::Script, inputs: &[gpu::Array], outputs: &[gpu::Array]) -> gpu::Result {
        if !self.tiled {
            gpu::ops::copy::fill(script, 0.0, outputs[0])?;
        }
        inputs.iter().zip(&self.windows).enumerate().try_for_each(|(index, (&input, window))| {
            let part = outputs[0].with_layout(window.layout(&outputs[0].layout).expect("a window never copies"));
            if self.tiled || index == 0 {
                gpu::ops::copy::copy(script, input, part)
            } else {
                gpu::ops::map::add_into(script, input, part)
            }
        })
    }
}

impl Tensor {
    /// Joins `tensors` along an existing `axis`. Their other lengths must agree.
    ///
    /// ```
    /// use gannet::Tensor;
    ///
    /// let (a, b) = (Tensor::from_vec([2, 1], vec![1, 2])?, Tensor::from_vec([2, 2], vec![3, 4, 5, 6])?);
    /// assert_eq!(Tensor::cat(&[&a, &b], -1)?.to_vec::<i32>()?, [1, 3, 4, 2, 5, 6]);
    /// # Ok::<(), gannet::Error>(())
    /// ```
    #[track_caller]
    pub fn cat(tensors: &[&Self], axis: isize) -> Result<Self> {
        let Some(first) = tensors.first() else { return Err(error!(Shape, "cat", "there are no tensors to join")) };
        let axis = axis::axis("cat", first.sizes(), axis)?;
        let mut shape = first.lengths();
        let mut windows = Vec::with_capacity(tensors.len());
        shape[axis] = Length::ZERO;
        for tensor in tensors {
            first.expect_same_dtype("cat", tensor)?;
            let (a, b) = (first.sizes(), tensor.sizes());
            let agree = a.len() == b.len() && (0..a.len()).all(|other| other == axis || a[other] == b[other]);
            ensure!(agree, Shape, "cat", "{a:?} and {b:?} differ outside axis {axis}");
            let len = tensor.lengths()[axis];
            windows.push(Window::range(axis, shape[axis], len));
            shape[axis] = shape[axis] + len;
        }
        assemble("cat", &shape, windows, tensors)
    }

    /// Joins `tensors`, which share a shape, along a new `axis`.
    #[track_caller]
    pub fn stack(tensors: &[&Self], axis: isize) -> Result<Self> {
        let mut parts = Vec::with_capacity(tensors.len());
        for tensor in tensors {
            let (a, b) = (tensors[0].sizes(), tensor.sizes());
            ensure!(a == b, Shape, "stack", "{a:?} and {b:?} differ");
            parts.push(tensor.unsqueeze(axis).map_err(|error| error.in_op("stack"))?);
        }
        Self::cat(&parts.iter().collect::<Vec<_>>(), axis).map_err(|error| error.in_op("stack"))
    }
}
