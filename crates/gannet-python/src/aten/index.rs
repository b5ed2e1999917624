//! Reading and writing at positions that a tensor holds. Only `index` and `index_put` count negative ones from the end.

use gannet_core::ops::checked_positions;
use gannet_core::{Dtype, Result, Tensor};

use super::call::{Call, unsupported, working_dtype};
use super::shapes::{at_least_1d, broadcast_to};

pub fn embedding(call: &Call) -> Result<Tensor> {
    call.tensor(0)?.embedding(call.tensor(1)?)
}

pub fn embedding_backward(call: &Call) -> Result<Tensor> {
    if call.flag(4) {
        return Err(unsupported("scale_grad_by_freq"));
    }
    let index = call.operand(1, Dtype::I64)?.flatten()?;
    let mut rows = call.widened(0)?.reshape_to(&[index.numel(), call.shape()[1]])?;
    let padding = call.integer::<i64>(3)?;
    if padding >= 0 {
        rows = rows.mask_fill(&index.eq(&Tensor::scalar(padding)?)?.unsqueeze(1)?, 0.0)?;
    }
    Tensor::full(&[], 0.0, rows.dtype())?.broadcast_to(call.shape())?.index_add(0, &index, &rows)
}

/// The tensor, the axis and the positions along it, which are the first three arguments. Each tensor has an axis.
fn indexed(call: &Call, op: &'static str) -> Result<(Tensor, isize, Tensor)> {
    let x = at_least_1d(call.tensor(0)?.clone())?;
    let axis = call.axis(1, x.rank())?;
    let positions = checked_positions(op, &at_least_1d(call.tensor(2)?.clone())?, x.shape()[axis], false)?;
    Ok((x, axis as isize, positions))
}

pub fn index_select(call: &Call) -> Result<Tensor> {
    let (x, axis, positions) = indexed(call, "index_select")?;
    x.index_select(axis, &positions)?.reshape_to(call.shape())
}

pub fn gather(call: &Call) -> Result<Tensor> {
    let (x, axis, positions) = indexed(call, "gather")?;
    x.gather(axis, &positions)?.reshape_to(call.shape())
}

/// The source is a number, or a tensor that may be larger than the index.
pub fn scatter(call: &Call, write: fn(&Tensor, isize, &Tensor, &Tensor) -> Result<Tensor>) -> Result<Tensor> {
    let (x, axis, positions) = indexed(call, "scatter")?;
    let mut source = call.operand(3, x.dtype())?;
    for (axis, &len) in positions.shape().iter().enumerate().take(source.rank()) {
        source = source.narrow(axis as isize, 0, len)?;
    }
    write(&x, axis, &positions, &source.broadcast_to(positions.shape())?)?.reshape_to(call.shape())
}

/// Indexing by several tensors, as indexing one axis of a rearranged tensor.
struct Flattened {
    /// The order of the axes in which the indexed ones are neighbours: as they are, or else in front.
    order: Vec<isize>,
    /// The shape in that order.
    ordered_shape: Vec<usize>,
    /// The tensor in that order, with those axes as one.
    merged: Tensor,
    axis: usize,
    positions: Tensor,
}

impl Flattened {
    fn new(op: &'static str, x: &Tensor, indices: &[Option<&Tensor>]) -> Result<Self> {
        let given: Vec<_> = indices.iter().enumerate().filter_map(|(axis, index)| Some((axis, (*index)?))).collect();
        if given.is_empty() || given.iter().any(|(_, index)| !matches!(index.dtype(), Dtype::I64 | Dtype::I32)) {
            return Err(unsupported("indexing by masks"));
        }
        let first = given[0].0;
        let count = given.len();
        let are_neighbours = given[count - 1].0 == first + count - 1;
        let mut order: Vec<_> = (0..x.rank() as isize).collect();
        if !are_neighbours {
            let is_indexed = |axis: isize| given.iter().any(|&(indexed, _)| indexed == axis as usize);
            order.sort_by_key(|&axis| !is_indexed(axis));
        }
        let axis = if are_neighbours { first } else { 0 };

        let mut positions = checked_positions(op, given[0].1, x.shape()[first], true)?;
        for &(axis, index) in &given[1..] {
            let len = x.shape()[axis];
            positions = positions.mul(&Tensor::scalar(len as i64)?)?.add(&checked_positions(op, index, len, true)?)?;
        }
        let ordered = x.permute(&order)?;
        let ordered_shape = ordered.shape().to_vec();
        let mut shape = ordered_shape.clone();
        shape.splice(axis..axis + count, [ordered_shape[axis..axis + count].iter().product()]);
        Ok(Self { order, ordered_shape, merged: ordered.reshape_to(&shape)?, axis, positions })
    }

    /// The shape of the merged tensor with `middle` in place of its indexed axis.
    fn shape_with(&self, middle: &[usize]) -> Vec<usize> {
        let shape = self.merged.shape();
        [&shape[..self.axis], middle, &shape[self.axis + 1..]].concat()
    }

    /// A tensor like the merged one, in the shape of the original.
    fn restored(&self, merged: &Tensor) -> Result<Tensor> {
        let mut inverse: Vec<_> = (0..self.order.len() as isize).collect();
        inverse.sort_by_key(|&place| self.order[place as usize]);
        merged.reshape_to(&self.ordered_shape)?.permute(&inverse)
    }
}

pub fn index(call: &Call) -> Result<Tensor> {
    let flat = Flattened::new("index", call.tensor(0)?, &call.tensors(1))?;
    flat.merged.index_select(flat.axis as isize, &flat.positions)
}

pub fn index_put(call: &Call) -> Result<Tensor> {
    let (indices, accumulates) = (call.tensors(1), call.flag(3));
    let dtype = if accumulates { working_dtype(call.dtype()) } else { call.dtype() };
    let (x, values) = (call.operand(0, dtype)?, call.operand(2, dtype)?);
    if let [Some(mask)] = indices[..]
        && mask.dtype() == Dtype::Bool
        && values.numel() == 1
    {
        let mut shape = mask.shape().to_vec();
        shape.resize(x.rank(), 1);
        let value = values.reshape_to(&[])?;
        let written = if accumulates { x.add(&value)? } else { value };
        return mask.reshape_to(&shape)?.where_cond(&written, &x);
    }
    let flat = Flattened::new("index_put", &x, &indices)?;
    let source = broadcast_to(&values, &flat.shape_with(flat.positions.shape()))?;
    let source = source.reshape_to(&flat.shape_with(&[flat.positions.numel()]))?;
    let write = if accumulates { Tensor::index_add } else { Tensor::index_copy };
    flat.restored(&write(&flat.merged, flat.axis as isize, &flat.positions.flatten()?, &source)?)
}
