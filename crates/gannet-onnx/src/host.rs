//! Tensors in main memory, whatever the default device: shapes, tables of indices, and what is read from them.

use gannet_core::ir::{self, Spec};
use gannet_core::{Dtype, Element, Result, Tensor};

use crate::INTERNAL;

/// Fails if a value of a model is too large. Memory bounds most tensors, but not a view that repeats one element.
pub(crate) fn check_size(shape: &[usize]) -> Result<()> {
    let elements = shape.iter().fold(1u64, |count, &len| count.saturating_mul(len as u64));
    require!(elements <= 1 << 32, OutOfMemory, "a tensor of {shape:?} would have over 2^32 elements");
    Ok(())
}

/// A tensor of `shape` whose bytes `fill` writes.
pub(crate) fn filled(shape: &[usize], dtype: Dtype, fill: impl FnOnce(&mut [u8])) -> Result<Tensor> {
    check_size(shape)?;
    let mut tensor = ir::allocate(INTERNAL, &Spec::packed(INTERNAL, shape, dtype)?)?;
    fill(ir::array_mut(INTERNAL, &mut tensor)?.into_bytes());
    Ok(tensor)
}

/// A tensor of `shape` that holds `element(i)` at place `i` of the row-major order.
pub(crate) fn table<E: Element>(shape: &[usize], mut element: impl FnMut(usize) -> E) -> Result<Tensor> {
    filled(shape, E::DTYPE, |bytes| {
        for (place, slot) in bytes.chunks_exact_mut(size_of::<E>()).enumerate() {
            slot.copy_from_slice(ir::bytes_of(&[element(place)]));
        }
    })
}

pub(crate) fn list<E: Element>(elements: &[E]) -> Result<Tensor> {
    table(&[elements.len()], |place| elements[place])
}

pub(crate) fn scalar<E: Element>(element: E) -> Result<Tensor> {
    table(&[], |_| element)
}

/// `0..len` as `I64`, on the device of `near`.
pub(crate) fn positions(len: usize, near: &Tensor) -> Result<Tensor> {
    table(&[len], |place| place as i64)?.to(near.device())
}

/// `tensor` in the dtype and on the device of `model`.
pub(crate) fn like(tensor: &Tensor, model: &Tensor) -> Result<Tensor> {
    tensor.cast(model.dtype())?.to(model.device())
}

/// One number in the dtype and on the device of `model`.
pub(crate) fn number(value: f64, model: &Tensor) -> Result<Tensor> {
    like(&scalar(value)?, model)
}

/// The elements as `E`. A traced function that asks this of a tensor that depends on its arguments is split there.
pub(crate) fn read<E: Element>(tensor: &Tensor) -> Result<Vec<E>> {
    ir::observe(INTERNAL, tensor)?.cast(E::DTYPE)?.to_vec()
}

/// The one element of a tensor that is known while tracing and needs no gradient.
pub(crate) fn known_number(tensor: &Tensor) -> Option<f64> {
    let on_host = tensor.device() == gannet_core::Device::Cpu;
    let is_known = tensor.numel() == 1 && on_host && ir::symbol(tensor).is_none() && !tensor.requires_grad();
    is_known.then(|| tensor.item().ok())?
}
