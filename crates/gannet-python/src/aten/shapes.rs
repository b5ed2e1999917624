//! Views, their gradients, and operators that join or repeat tensors.

use gannet_core::autograd::refs;
use gannet_core::ir::base::Layout;
use gannet_core::ir::base::length::fixed;
use gannet_core::ir::{self, Op};
use gannet_core::ops::{Assemble, PadMode, View, Window, assemble};
use gannet_core::{Dtype, Result, Tensor};

use super::call::{Call, converted, unsupported};

const SLICE_BACKWARD: &str = "slice_backward";
/// The most slices that [`joined_slices`] joins. Each sum on the way is traced with all its parts, in quadratic time.
const MOST_JOINED: usize = 256;

/// `x` broadcast to `shape`, which may lack leading axes of length 1 that `x` has.
pub fn broadcast_to(x: &Tensor, shape: &[usize]) -> Result<Tensor> {
    x.reshape_to(&x.shape()[x.rank().saturating_sub(shape.len())..])?.broadcast_to(shape)
}

/// PyTorch takes a tensor without axes for one with a single element.
pub fn at_least_1d(x: Tensor) -> Result<Tensor> {
    if x.rank() == 0 { x.unsqueeze(0) } else { Ok(x) }
}

pub fn transpose(x: &Tensor, a: isize, b: isize) -> Result<Tensor> {
    if x.rank() < 2 { Ok(x.clone()) } else { x.swap_axes(a, b) }
}

/// Evenly spaced positions of one axis.
struct Slice {
    axis: usize,
    start: usize,
    len: usize,
    step: usize,
}

impl Slice {
    /// From the axis, start, end and step at `first` and after, which give `part` of `whole`.
    fn of(call: &Call, first: usize, whole: &[usize], part: &[usize]) -> Result<Self> {
        let axis = call.axis(first, whole.len())?;
        let start = call.optional_integer::<isize>(first + 1)?.unwrap_or(0);
        let start = if start < 0 { whole[axis].saturating_add_signed(start) } else { whole[axis].min(start as usize) };
        let step = if part[axis] > 1 { call.integer(first + 3)? } else { 1 };
        Ok(Self { axis, start, len: part[axis], step })
    }

    /// From the axis and the index at `first` and after.
    fn of_one(call: &Call, first: usize, whole: &[usize]) -> Result<Self> {
        let axis = call.axis(first, whole.len())?;
        let start = call.integer::<isize>(first + 1)?.rem_euclid(whole[axis].max(1) as isize) as usize;
        Ok(Self { axis, start, len: 1, step: 1 })
    }

    fn view(&self) -> View {
        View::Slice { axis: self.axis, start: self.start.into(), len: self.len.into(), step: self.step as isize }
    }

    /// Zeros of `shape`, with `part` here.
    fn among_zeros(&self, part: &Tensor, shape: &[usize]) -> Result<Tensor> {
        if part.shape() == shape {
            return Ok(part.clone());
        }
        assemble(SLICE_BACKWARD, &fixed(shape), vec![Window::of([self.view()])], &[part])
    }

    /// `whole` with `part` here.
    fn replaced(&self, whole: &Tensor, part: &Tensor) -> Result<Tensor> {
        let axis = self.axis as isize;
        let part = converted(part, whole.dtype())?;
        if self.step > 1 {
            let end = self.start + self.len * self.step;
            let positions = Tensor::arange(self.start as f64, end as f64, self.step as f64, Dtype::I64)?;
            return whole.index_copy(axis, &positions, &part);
        }
        let end = self.start + self.len;
        let after = whole.narrow(axis, end, whole.shape()[self.axis] - end)?;
        Tensor::cat(&[&whole.narrow(axis, 0, self.start)?, &part, &after], axis)
    }
}

/// The windows of `x` and what is in them, if it is the gradient of slices.
fn slices_in(x: &Tensor) -> Option<(Vec<Window>, Vec<Tensor>)> {
    let producer = ir::producer(x)?;
    let padded = producer.op.downcast::<Assemble>().filter(|padded| padded.name() == SLICE_BACKWARD)?;
    Some((padded.windows.clone(), producer.inputs))
}

/// `a + b` as one op, if both are the gradients of slices. PyTorch pads each with zeros and adds them up, so a loop
/// over the parts of a tensor would pass over all of it for each.
pub fn joined_slices(a: &Tensor, b: &Tensor) -> Option<Result<Tensor>> {
    let (mut windows, mut parts) = slices_in(a)?;
    let (more_windows, more_parts) = slices_in(b)?;
    windows.extend(more_windows);
    parts.extend(more_parts);
    if a.shape() != b.shape() || parts.len() > MOST_JOINED {
        return None;
    }
    Some(assemble(SLICE_BACKWARD, &fixed(a.shape()), windows, &refs(&parts)))
}

/// The gradient of slices is put together in the new order, as that is the order of the tensor that was cut.
pub fn permute(call: &Call) -> Result<Tensor> {
    let x = call.tensor(0)?;
    let axes = call.integers::<isize>(1)?;
    let permuted = x.permute(&axes)?;
    let Some((windows, parts)) = slices_in(x) else { return Ok(permuted) };
    let order: Vec<_> = axes.iter().map(|axis| axis.rem_euclid(x.rank() as isize) as usize).collect();
    let back = View::Permute(Layout::inverse_order(&order));
    let through = |window: &Window| Window::of([&back].into_iter().chain(window.views()).cloned());
    assemble(SLICE_BACKWARD, &fixed(permuted.shape()), windows.iter().map(through).collect(), &refs(&parts))
}

pub fn slice(call: &Call) -> Result<Tensor> {
    let x = call.tensor(0)?;
    if x.shape() == call.shape() {
        return Ok(x.clone());
    }
    let Slice { axis, start, len, step } = Slice::of(call, 1, x.shape(), call.shape())?;
    let mut ranges = vec![(None, None, None); axis];
    ranges.push((Some(start as isize), Some((start + len * step) as isize), Some(step as isize)));
    x.slice(&ranges)
}

pub fn slice_backward(call: &Call) -> Result<Tensor> {
    let grad = call.tensor(0)?;
    Slice::of(call, 2, call.shape(), grad.shape())?.among_zeros(grad, call.shape())
}

pub fn select_backward(call: &Call) -> Result<Tensor> {
    let slice = Slice::of_one(call, 2, call.shape())?;
    slice.among_zeros(&call.tensor(0)?.unsqueeze(slice.axis as isize)?, call.shape())
}

pub fn slice_scatter(call: &Call) -> Result<Tensor> {
    let (whole, part) = (call.tensor(0)?, call.tensor(1)?);
    Slice::of(call, 2, whole.shape(), part.shape())?.replaced(whole, part)
}

pub fn select_scatter(call: &Call) -> Result<Tensor> {
    let slice = Slice::of_one(call, 2, call.shape())?;
    slice.replaced(call.tensor(0)?, &call.tensor(1)?.unsqueeze(slice.axis as isize)?)
}

/// The second argument is the parts' lengths, or one length for all but the last.
pub fn split(call: &Call) -> Result<Vec<Option<Tensor>>> {
    let x = call.tensor(0)?;
    let lengths = call.integers::<usize>(1)?;
    let axis = call.axis(2, x.rank())?;
    let mut parts = Vec::new();
    let mut start = 0;
    for &len in lengths.iter().cycle().take(call.results.len()) {
        let len = len.min(x.shape()[axis] - start);
        parts.push(Some(x.narrow(axis as isize, start, len)?));
        start += len;
    }
    Ok(parts)
}

pub fn unbind(call: &Call) -> Result<Vec<Option<Tensor>>> {
    let (x, axis) = (call.tensor(0)?, call.integer(1)?);
    (0..call.results.len()).map(|index| x.select(axis, index as isize).map(Some)).collect()
}

pub fn diagonal(call: &Call) -> Result<Tensor> {
    let x = call.tensor(0)?;
    let pair = [call.axis(2, x.rank())?, call.axis(3, x.rank())?];
    let order: Vec<_> =
        (0..x.rank()).filter(|axis| !pair.contains(axis)).chain(pair).map(|axis| axis as isize).collect();
    x.permute(&order)?.diagonal(call.integer(1)?)
}

/// Fails unless the shape, strides and offset at `first` and after only reshape the first argument.
fn expect_reshape(call: &Call, first: usize) -> Result<()> {
    let own = &call.value(0)?.declared.layout;
    let offset = call.optional_integer(first + 2)?.unwrap_or(own.offset());
    let window = Layout::strided(&call.integers(first)?, &call.integers(first + 1)?, offset);
    let is_all = |window: Layout| window.is_contiguous() && (window.numel(), offset) == (own.numel(), own.offset());
    if own.is_contiguous() && window.is_some_and(is_all) {
        Ok(())
    } else {
        Err(unsupported("views by arbitrary strides"))
    }
}

pub fn as_strided(call: &Call) -> Result<Tensor> {
    expect_reshape(call, 1)?;
    call.tensor(0)?.reshape_to(call.shape())
}

pub fn as_strided_scatter(call: &Call) -> Result<Tensor> {
    expect_reshape(call, 2)?;
    call.tensor(1)?.reshape_to(call.shape())
}

pub fn cat(call: &Call) -> Result<Tensor> {
    // PyTorch skips an empty vector, whatever the rank of the others.
    let parts = call.tensors(0).into_iter().flatten().filter(|part| part.rank() == call.shape().len());
    let parts = parts.map(|part| part.cast(call.dtype())).collect::<Result<Vec<_>>>()?;
    Tensor::cat(&refs(&parts), call.axis(1, call.shape().len())? as isize)
}

/// The widths are pairs from the last axis back, and a negative one cuts.
pub fn pad(call: &Call) -> Result<Tensor> {
    let mut x = call.tensor(0)?.clone();
    let mut widths = vec![[0; 2]; x.rank()];
    for (axis, pair) in (0..x.rank()).rev().zip(call.integers::<isize>(1)?.chunks_exact(2)) {
        let [before, after] = [pair[0], pair[1]].map(|width| width.min(0).unsigned_abs());
        let kept = x.shape()[axis].checked_sub(before + after).ok_or_else(|| unsupported("cutting into padding"))?;
        x = x.narrow(axis as isize, before, kept)?;
        widths[axis] = [pair[0], pair[1]].map(|width| width.max(0).unsigned_abs());
    }
    let value = call.float(2)?;
    if !x.dtype().is_float() && call.operand(2, x.dtype())?.cast(Dtype::I64)?.item::<i64>()? != value as i64 {
        return Err(unsupported("padding integers with this value"));
    }
    x.pad(&widths, PadMode::Constant(value))
}

pub fn flip(call: &Call) -> Result<Tensor> {
    let x = call.tensor(0)?;
    if x.rank() == 0 { Ok(x.clone()) } else { x.flip(&call.integers(1)?) }
}

pub fn roll(call: &Call) -> Result<Tensor> {
    let x = call.tensor(0)?;
    let shifts = call.integers::<isize>(1)?;
    let axes = call.integers::<isize>(2)?;
    if let ([shift], []) = (&shifts[..], &axes[..]) {
        return x.flatten()?.roll(0, *shift)?.reshape_to(x.shape());
    }
    axes.into_iter().zip(shifts).try_fold(x.clone(), |x, (axis, shift)| x.roll(axis, shift))
}

pub fn zeros(call: &Call) -> Result<Tensor> {
    Tensor::zeros(&[], call.dtype())?.broadcast_to(call.shape())
}

pub fn arange(call: &Call) -> Result<Tensor> {
    let dtype = if call.dtype().is_float() { Dtype::F64 } else { Dtype::I64 };
    let steps = Tensor::arange(0.0, call.shape()[0] as f64, 1.0, dtype)?;
    steps.mul(&call.operand(2, dtype)?)?.add(&call.operand(0, dtype)?)
}
