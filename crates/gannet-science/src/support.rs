//! What the three modules share. None of it closes an open axis.

use std::sync::Arc;

use gannet_core::autograd::{record, will_record};
use gannet_core::ir::base::dtype::{is_differentiable, is_half};
use gannet_core::ir::base::{Length, Lengths, length};
use gannet_core::ir::{self, Op};
use gannet_core::ops::View;
use gannet_core::{Device, Dtype, Result, Tensor, broadcast_shapes, default_device, ensure, with_default_device};

/// The shape, for checks and messages.
pub(crate) fn sizes(x: &Tensor) -> &[usize] {
    ir::spec(x).shape()
}

pub(crate) fn lengths(x: &Tensor) -> Lengths {
    ir::spec(x).lengths()
}

pub(crate) fn reshaped(x: &Tensor, shape: &[Length]) -> Result<Tensor> {
    x.reshape_dims(&shape.iter().copied().map(ir::dim_of).collect::<Vec<_>>())
}

pub(crate) fn stretched(x: &Tensor, shape: &[Length]) -> Result<Tensor> {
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

/// `value` with no axes, in the dtype of `model` and on its device.
pub(crate) fn number(value: f64, model: &Tensor) -> Result<Tensor> {
    with_default_device(model.device(), || Tensor::full(&[], value, model.dtype()))
}

/// Half floats as `f32`, and anything else as it is.
pub(crate) fn widened(x: &Tensor) -> Result<Tensor> {
    x.cast(if is_half(x.dtype()) { Dtype::F32 } else { x.dtype() })
}

/// The distance from 1 to the next number that `x` is computed in.
pub(crate) fn epsilon(x: &Tensor) -> f64 {
    if matches!(x.dtype(), Dtype::F64 | Dtype::C128) { f64::EPSILON } else { f32::EPSILON.into() }
}

/// Fails as `op` unless the tensors share a device and a dtype, which is a float or, if that is `allowed`, complex.
pub(crate) fn expect_floats(op: &'static str, tensors: &[&Tensor], complex_allowed: bool) -> Result<()> {
    let (first, dtype, device) = (sizes(tensors[0]), tensors[0].dtype(), tensors[0].device());
    ensure!(is_differentiable(dtype), Dtype, op, "{first:?} is {dtype}, not a float; use cast");
    ensure!(complex_allowed || dtype.is_float(), Dtype, op, "{first:?} is {dtype}, and this needs real numbers");
    for other in tensors {
        let (shape, elsewhere) = (sizes(other), other.device());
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
