//! The transforms along whole axes.

use gannet_core::autograd::{Backward, Grads};
use gannet_core::ir::base::dtype::complex_type;
use gannet_core::ir::base::length::{examples, fixed};
use gannet_core::ir::base::{Length, Lengths};
use gannet_core::ir::kernels::{self, ArrayMut, ArrayRef};
use gannet_core::ir::{self, Batch, Kernel, Op, Outputs, Slot, Spec, Specs, composite, fixed_length};
use gannet_core::{Dtype, Result, Tensor, ensure, error, formula, with_default_device};
use gannet_fft::Kind;

use super::products::by_products;
use crate::support::{expect_floats, expect_floats_or_complex, lengths, reshaped, shape_of, widened};

/// The discrete Fourier transform along `axis`. A real input is taken as complex.
#[track_caller]
pub fn fft(x: &Tensor, axis: isize) -> Result<Tensor> {
    of_complex("fft", Kind::Forward, x, &[axis])
}

/// The inverse of [`fft`].
#[track_caller]
pub fn ifft(x: &Tensor, axis: isize) -> Result<Tensor> {
    of_complex("ifft", Kind::Inverse, x, &[axis])
}

/// [`fft`] along each of `axes`. With `&[-2, -1]` it is NumPy's `fft2`.
#[track_caller]
pub fn fftn(x: &Tensor, axes: &[isize]) -> Result<Tensor> {
    of_complex("fftn", Kind::Forward, x, axes)
}

/// The inverse of [`fftn`].
#[track_caller]
pub fn ifftn(x: &Tensor, axes: &[isize]) -> Result<Tensor> {
    of_complex("ifftn", Kind::Inverse, x, axes)
}

/// [`fft`] of a real signal of length `n`, at the `n / 2 + 1` frequencies that are not negative.
#[track_caller]
pub fn rfft(x: &Tensor, axis: isize) -> Result<Tensor> {
    from_real("rfft", x, &[axis])
}

/// The inverse of [`rfft`], for a signal of length `len`. The spectrum must have `len / 2 + 1` frequencies.
#[track_caller]
pub fn irfft(x: &Tensor, axis: isize, len: usize) -> Result<Tensor> {
    to_real("irfft", x, &[axis], len)
}

/// [`rfft`] along the last of `axes`, and [`fft`] along the others. With `&[-2, -1]` it is NumPy's `rfft2`.
#[track_caller]
pub fn rfftn(x: &Tensor, axes: &[isize]) -> Result<Tensor> {
    from_real("rfftn", x, axes)
}

/// The inverse of [`rfftn`], for a signal of length `len` along the last of `axes`.
#[track_caller]
pub fn irfftn(x: &Tensor, axes: &[isize], len: usize) -> Result<Tensor> {
    to_real("irfftn", x, axes, len)
}

/// `axes` of `x`, counted from the front. They must be distinct.
pub(super) fn checked_axes(op: &'static str, x: &Tensor, axes: &[isize]) -> Result<Vec<usize>> {
    let shape = shape_of(x);
    let mut found = Vec::new();
    for &given in axes {
        let axis = if given < 0 { shape.len().checked_add_signed(given) } else { Some(given as usize) };
        let axis = axis
            .filter(|&axis| axis < shape.len())
            .ok_or_else(|| error!(Shape, op, "{shape:?} has no axis {given}"))?;
        ensure!(!found.contains(&axis), Shape, op, "axes {axes:?} name an axis of {shape:?} twice");
        found.push(axis);
    }
    Ok(found)
}

/// The transforms of this `kind` along `axes` of `x`.
#[track_caller]
fn transforms(name: &'static str, kind: Kind, x: &Tensor, axes: &[isize]) -> Result<Vec<Fourier>> {
    let mut all = Vec::new();
    for axis in checked_axes(name, x, axes)? {
        let len = fixed_length(lengths(x)[axis]);
        ensure!(len > 0, Shape, name, "axis {axis} of {:?} is empty", shape_of(x));
        let scale = if kind == Kind::Inverse { 1.0 / len as f64 } else { 1.0 };
        all.push(Fourier { name, kind, axis, len, scale });
    }
    ensure!(!all.is_empty(), Shape, name, "no axis of {:?} was named", shape_of(x));
    Ok(all)
}

fn apply_all(transforms: impl IntoIterator<Item = Fourier>, x: Tensor) -> Result<Tensor> {
    transforms.into_iter().try_fold(x, |x, transform| ir::apply(transform, &[&x]))
}

fn pairs(x: &Tensor) -> Result<Tensor> {
    x.cast(complex_type(x.dtype()))?.view_as_real()
}

#[track_caller]
fn of_complex(op: &'static str, kind: Kind, x: &Tensor, axes: &[isize]) -> Result<Tensor> {
    expect_floats_or_complex(op, &[x])?;
    let transforms = transforms(op, kind, x, axes)?;
    composite(op, || apply_all(transforms, pairs(x)?)?.view_as_complex())
}

#[track_caller]
pub(super) fn from_real(op: &'static str, x: &Tensor, axes: &[isize]) -> Result<Tensor> {
    expect_floats(op, &[x])?;
    let mut transforms = transforms(op, Kind::Forward, x, axes)?;
    transforms.reverse();
    transforms[0].kind = Kind::FromReal;
    composite(op, || apply_all(transforms, widened(x)?)?.view_as_complex())
}

#[track_caller]
pub(super) fn to_real(op: &'static str, x: &Tensor, axes: &[isize], len: usize) -> Result<Tensor> {
    expect_floats_or_complex(op, &[x])?;
    let mut transforms = transforms(op, Kind::Inverse, x, axes)?;
    let last = transforms.last_mut().expect("there is an axis");
    let axis = last.axis;
    let bins = len / 2 + 1;
    let fits = len > 0 && last.len == bins;
    ensure!(fits, Shape, op, "a signal of {len} has {bins} frequencies, unlike axis {axis} of {:?}", shape_of(x));
    *last = Fourier { kind: Kind::ToReal, len, scale: 1.0 / len as f64, ..*last };
    composite(op, || apply_all(transforms, pairs(x)?))
}

/// One transform of `F32` or `F64` values. Complex ones are pairs along a last axis.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Fourier {
    name: &'static str,
    /// Which sum it is.
    pub kind: Kind,
    /// The axis.
    pub axis: usize,
    /// The length of the signal.
    pub len: usize,
    /// The factor on the sum.
    pub scale: f64,
}

impl Fourier {
    fn output_shape(&self, input: &[Length]) -> Lengths {
        let mut shape = Lengths::from_slice(input);
        match self.kind {
            Kind::Forward | Kind::Inverse => {}
            Kind::FromReal => {
                shape[self.axis] = (self.len / 2 + 1).into();
                shape.push(2.into());
            }
            Kind::ToReal => {
                shape[self.axis] = self.len.into();
                shape.pop();
            }
        }
        shape
    }

    /// A half `spectrum` with each frequency that also stands for its negative multiplied by `factor`.
    fn weighted(&self, spectrum: &Tensor, factor: f64) -> Result<Tensor> {
        let bins =
            with_default_device(spectrum.device(), || Tensor::arange(0.0, (self.len / 2 + 1) as f64, 1.0, Dtype::I64))?;
        let is_paired = bins.gt_scalar(0.0)?.and(&bins.mul_scalar(2.0)?.lt_scalar(self.len as f64)?)?;
        let mut shape = vec![Length::ONE; spectrum.rank() - self.axis];
        shape[0] = lengths(&bins)[0];
        let weighted = formula!("fft", |x, is_paired; factor| x * is_paired.select(factor, 1.0));
        weighted.apply(&[spectrum, &reshaped(&is_paired, &shape)?], &[factor], spectrum.dtype())
    }

    /// A real transform from a complex one, and that from matrix products.
    fn decomposed(&self, x: &Tensor) -> Result<Tensor> {
        let axis = self.axis as isize;
        let bins = self.len / 2 + 1;
        match self.kind {
            Kind::FromReal => ir::apply(Self { kind: Kind::Forward, ..*self }, &[&pairs(x)?])?.narrow(axis, 0, bins),
            Kind::ToReal => {
                let mut widths = vec![[0; 2]; x.rank()];
                widths[self.axis][1] = self.len - bins;
                let whole = self.weighted(x, 2.0)?.pad(&widths, gannet_core::ops::PadMode::Constant(0.0))?;
                ir::apply(Self { kind: Kind::Inverse, ..*self }, &[&whole])?.select(-1, 0)
            }
            Kind::Forward | Kind::Inverse => {
                let lines = x.view_as_complex()?.swap_axes(axis, -1)?;
                let sums = by_products(&lines, self.kind == Kind::Inverse)?;
                sums.swap_axes(axis, -1)?.view_as_real()?.mul_scalar(self.scale)
            }
        }
    }
}

impl Op for Fourier {
    fn name(&self) -> &'static str {
        self.name
    }

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }

    fn shape(&self, _: usize, inputs: &[Lengths]) -> Option<Lengths> {
        Some(self.output_shape(&inputs[0]))
    }

    fn batch(&self, batch: &Batch) -> Option<Result<Outputs>> {
        Some(batch.on_inputs(Self { axis: self.axis + 1, ..*self }))
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Option<Result<Vec<Tensor>>> {
        Some(self.decomposed(inputs[0]).map(|result| vec![result]))
    }

    fn saves(&self, _: Slot, _: &[bool]) -> bool {
        false
    }

    fn backward(&self, cx: &Backward) -> Result<Grads> {
        let grad = cx.grad()?;
        let as_kind = |kind| Self { kind, ..*self };
        cx.each(|_| match self.kind {
            Kind::Forward => ir::apply(as_kind(Kind::Inverse), &[&grad]),
            Kind::Inverse => ir::apply(as_kind(Kind::Forward), &[&grad]),
            Kind::FromReal => ir::apply(as_kind(Kind::ToReal), &[&self.weighted(&grad, 0.5)?]),
            Kind::ToReal => self.weighted(&ir::apply(as_kind(Kind::FromReal), &[&grad])?, 2.0),
        })
    }
}

// SAFETY: it promises nothing but to write its own outputs alone.
unsafe impl Kernel for Fourier {
    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        Spec::packed(self.name, &examples(&self.output_shape(&fixed(inputs[0].shape()))), inputs[0].dtype)?.alone()
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        gannet_fft::transform(self.kind, self.axis, self.scale, inputs[0], outputs[0].reborrow())
    }
}
