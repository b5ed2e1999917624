//! What the three modules share. None of it closes an open axis.

use std::sync::Arc;

use gannet_core::autograd::{record, will_record};
use gannet_core::ir::base::dtype::{is_differentiable, is_half};
use gannet_core::ir::base::{Length, Lengths, length};
use gannet_core::ir::{self, Op};
use gannet_core::ops::View;
use gannet_core::{Device, Dtype, Result, Tensor, broadcast_shapes, default_device, ensure, with_default_device};

/// The shape, for checks and messages. Unlike [`Tensor::shape`], it leaves the named dimensions of an export open.
pub(crate) fn shape_of(x: &Tensor) -> &[usize] {
    ir::spec(x).shape()
}

/// The shape, with the lengths that an export leaves open as symbols.
pub(crate) fn lengths(x: &Tensor) -> Lengths {
    ir::spec(x).lengths()
}

pub(crate) fn reshaped(x: &Tensor, shape: &[Length]) -> Result<Tensor> {
    x.reshape_dims(&shape.iter().copied().map(ir::dim_of).collect::<Vec<_>>())
}

pub(crate) fn broadcast(x: &Tensor, shape: &[Length]) -> Result<Tensor> {
    x.broadcast_dims(&shape.iter().copied().map(ir::dim_of).collect::<Vec<_>>())
}

/// `len` positions of `axis`, from `start` on, which are known to be there.
pub(crate) fn narrowed(x: &Tensor, axis: usize, start: Length, len: Length) -> Result<Tensor> {
    ir::apply(View::Slice { axis, start, len, step: 1 }, &[x])
}

/// The shape to which `a` and `b` both broadcast.
pub(crate) fn common_shape(a: &[Length], b: &[Length]) -> Result<Lengths> {
    broadcast_shapes(&length::examples(a), &length::examples(b))?;
    Ok(length::broadcast(a, b))
}

/// `value` with no axes, in the dtype of `like` and on its device.
pub(crate) fn number(value: f64, like: &Tensor) -> Result<Tensor> {
    with_default_device(like.device(), || Tensor::full(&[], value, like.dtype()))
}

/// Half floats as `f32`, and anything else as it is.
pub(crate) fn widened(x: &Tensor) -> Result<Tensor> {
    x.cast(if is_half(x.dtype()) { Dtype::F32 } else { x.dtype() })
}

/// Whether `x` is computed in `f64`, rather than in `f32`.
pub(crate) fn is_double(x: &Tensor) -> bool {
    matches!(x.dtype(), Dtype::F64 | Dtype::C128)
}

/// The machine epsilon of the precision that `x` is computed in.
pub(crate) fn epsilon(x: &Tensor) -> f64 {
    if is_double(x) { f64::EPSILON } else { f32::EPSILON.into() }
}

/// Fails as `op` unless the tensors share a device and a real float dtype.
pub(crate) fn expect_floats(op: &'static str, tensors: &[&Tensor]) -> Result<()> {
    let dtype = tensors[0].dtype();
    ensure!(!dtype.is_complex(), Dtype, op, "{:?} is {dtype}, and this needs real numbers", shape_of(tensors[0]));
    expect_floats_or_complex(op, tensors)
}

/// Fails as `op` unless the tensors share a device and a float or complex dtype.
pub(crate) fn expect_floats_or_complex(op: &'static str, tensors: &[&Tensor]) -> Result<()> {
    let first = shape_of(tensors[0]);
    let (dtype, device) = (tensors[0].dtype(), tensors[0].device());
    ensure!(is_differentiable(dtype), Dtype, op, "{first:?} is {dtype}, not a float; use cast");
    for other in tensors {
        let shape = shape_of(other);
        let elsewhere = other.device();
        ensure!(
            other.dtype() == dtype,
            Dtype,
            op,
            "{first:?} is {dtype} but {shape:?} is {}; cast one of them",
            other.dtype()
        );
        ensure!(
            elsewhere == device,
            Device,
            op,
            "{first:?} is on {device} but {shape:?} is on {elsewhere}; move one with `to`"
        );
    }
    Ok(())
}

/// The table that `make` computes in `f64` in main memory, as a float `dtype` on the default device.
#[track_caller]
pub(crate) fn table(op: &'static str, dtype: Dtype, make: impl FnOnce() -> Result<Tensor>) -> Result<Tensor> {
    ensure!(is_differentiable(dtype), Dtype, op, "{dtype} is not a float");
    ir::composite(op, || with_default_device(Device::Cpu, make)?.cast(dtype)?.to(default_device()))
}

/// `values`, which were computed without tracking, as results of `rule` on `inputs`. The rule has a derivative and no kernel.
pub(crate) fn with_derivative<const N: usize>(
    rule: impl Op,
    inputs: &[&Tensor],
    mut values: [Tensor; N],
) -> Result<[Tensor; N]> {
    if will_record(inputs) {
        record(Arc::new(rule), inputs, &mut values)?;
    }
    Ok(values)
}

/// Makes a type an op for [`with_derivative`], given its name and its `backward`, which holds for any leading axes.
macro_rules! derivative_rule {
    ($type:ty, $name:literal, |$this:ident, $cx:ident| $backward:block) => {
        impl gannet_core::ir::Op for $type {
            fn name(&self) -> &'static str {
                $name
            }

            fn takes_leading_axes(&self) -> bool {
                true
            }

            fn saves(&self, _: gannet_core::ir::Slot, _: &[bool]) -> bool {
                true
            }

            fn backward(&$this, $cx: &gannet_core::autograd::Backward) -> gannet_core::Result<gannet_core::autograd::Grads> $backward
        }
    };
}
pub(crate) use derivative_rule;
