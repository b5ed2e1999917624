//! What loops and branches ask of their arguments, on values and in a trace.

use gannet_base::Length;
use gannet_core::ir::{self, Spec};
use gannet_core::{Dim, Dtype, Result, Tensor, ensure};

use crate::refs;
use crate::subroutine::specs_of;

/// The number of steps of a scan over `xs`, which is open if their first axes are.
pub(super) fn checked_length(xs: &[&Tensor], length: Dim) -> Result<Length> {
    let length = ir::length_of(length);
    ensure!(length.signed_example() >= 0, Shape, "scan", "the length {length:?} is negative");
    for (index, x) in xs.iter().enumerate() {
        let shape = ir::spec(x).shape();
        let steps = length.example();
        ensure!(shape.first() == Some(&steps), Shape, "scan", "input {index} is {shape:?}, not {steps} rows");
    }
    Ok(xs.first().map_or(length, |x| ir::spec(x).lengths()[0]))
}

/// `test` with no axes.
pub(super) fn checked_test(op: &'static str, test: &Tensor) -> Result<Tensor> {
    let spec = ir::spec(test);
    let fix = "compare, and reduce with any or all";
    ensure!(spec.dtype == Dtype::Bool, Dtype, op, "the test {:?} is {}, not bool; {fix}", spec.shape(), spec.dtype);
    ensure!(spec.layout.numel() == 1, Shape, op, "the test is {:?}, not one element; {fix}", spec.shape());
    test.reshape(&[])
}

pub(super) fn expect_alike(op: &'static str, role: &str, before: &[&Tensor], after: &[Tensor]) -> Result<()> {
    expect_specs_alike(op, role, &specs_of(before), &specs_of(&refs(after)))
}

pub(super) fn expect_specs_alike(op: &'static str, role: &str, before: &[Spec], after: &[Spec]) -> Result<()> {
    let (had, has) = (before.len(), after.len());
    ensure!(had == has, Shape, op, "the number of tensors in its {role} changes from {had} to {has}");
    for (index, (a, b)) in before.iter().zip(after).enumerate() {
        ensure!(a.shape() == b.shape(), Shape, op, "{role} {index} changes from {:?} to {:?}", a.shape(), b.shape());
        ensure!(a.dtype == b.dtype, Dtype, op, "{role} {index} changes from {} to {}; use cast", a.dtype, b.dtype);
        ensure!(a.device == b.device, Device, op, "{role} {index} moves from {} to {}; use `to`", a.device, b.device);
    }
    Ok(())
}
