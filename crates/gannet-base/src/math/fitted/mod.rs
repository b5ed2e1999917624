//! The constants and polynomials that `tools/fit/fit.py` works out.

#![allow(clippy::approx_constant, clippy::excessive_precision)]

mod bessel;
mod elementary;
mod gamma;
mod normal;

pub(super) use bessel::*;
pub(super) use elementary::*;
pub(super) use gamma::*;
pub(super) use normal::*;
