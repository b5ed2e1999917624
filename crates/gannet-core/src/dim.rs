//! Lengths that stay open in an export, and the ops that take them.

use std::fmt;
use std::ops::{Add, Div, Mul, Sub};

use gannet_base::{Length, Lengths};

use crate::ops::Count;
use crate::{Dtype, Result, Tensor, axis, default_device};

/// The length of an axis, or a number computed from lengths.
///
/// Mostly it is just that number. While a function is exported with a named dimension it is a formula, so the file
/// holds for any length. It takes `+`, `-`, `*` and `/`, which rounds down, with other `Dim`s and with `usize`. It
/// cannot be compared, as a file could not follow the branch: compare tensors instead.
///
/// ```
/// use gannet::{Dtype, Tensor};
///
/// let x = Tensor::ones(&[2, 5, 8], Dtype::F32)?;
/// let (batch, length) = (x.dim(0)?, x.dim(1)?);
/// let heads = x.reshape_dims(&[batch, length, 4.into(), 2.into()])?;
/// assert_eq!(heads.narrow_dims(1, 1, length - 1)?.shape(), [2, 4, 4, 2]);
/// assert_eq!(length.arange(Dtype::I64)?.to_vec_i64()?, [0, 1, 2, 3, 4]);
/// # Ok::<(), gannet::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct Dim(Length);

/// The length that `dim` stands for.
pub fn length_of(dim: Dim) -> Length {
    dim.0
}

/// The `Dim` that stands for `length`.
pub fn dim_of(length: Length) -> Dim {
    Dim(length)
}

impl From<usize> for Dim {
    fn from(len: usize) -> Self {
        Self(len.into())
    }
}

macro_rules! arithmetic {
    ($($operator:ident $method:ident),*) => {$(
        impl<D: Into<Dim>> $operator<D> for Dim {
            type Output = Self;

            fn $method(self, other: D) -> Self {
                Self(self.0.$method(other.into().0))
            }
        }
    )*};
}

arithmetic!(Add add, Sub sub, Mul mul, Div div);

impl Dim {
    /// The number, unless it is open or negative.
    pub fn known(self) -> Option<usize> {
        usize::try_from(self.0.signed_example()).ok().filter(|_| !self.0.is_open())
    }

    /// The smaller of the two.
    pub fn min(self, other: impl Into<Self>) -> Self {
        Self(self.0.min(other.into().0))
    }

    /// The larger of the two.
    pub fn max(self, other: impl Into<Self>) -> Self {
        Self(self.0.max(other.into().0))
    }

    /// The number as a tensor of rank 0, on the default device.
    #[track_caller]
    pub fn to_tensor(self, dtype: Dtype) -> Result<Tensor> {
        Count::Scalar(self.0).tensor("Dim::to_tensor", dtype, default_device())
    }

    /// The numbers from 0 up to, but without, this one, on the default device.
    #[track_caller]
    pub fn arange(self, dtype: Dtype) -> Result<Tensor> {
        let op = "Dim::arange";
        let len = self.0.max(Length::ZERO);
        if !len.is_open() {
            return Tensor::arange(0.0, len.example() as f64, 1.0, dtype).map_err(|error| error.in_op(op));
        }
        Count::Range(len).tensor(op, dtype, default_device())
    }
}

impl fmt::Debug for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

fn checked(op: &'static str, dims: &[Dim]) -> Result<Lengths> {
    ensure!(dims.iter().all(|dim| dim.0.signed_example() >= 0), Shape, op, "{dims:?} has a negative length");
    Ok(dims.iter().map(|dim| dim.0).collect())
}

impl Tensor {
    /// The length of `axis`. Unlike [`Self::shape`], it keeps an open axis open in an export.
    pub fn dim(&self, axis: isize) -> Result<Dim> {
        Ok(Dim(self.lengths()[axis::axis("dim", self.sizes(), axis)?]))
    }

    /// [`Self::dim`] of each axis.
    pub fn shape_dims(&self) -> Vec<Dim> {
        self.lengths().into_iter().map(Dim).collect()
    }

    /// [`Self::full`] for lengths that may be open.
    #[track_caller]
    pub fn full_dims(shape: &[Dim], value: f64, dtype: Dtype) -> Result<Self> {
        Self::filled("full_dims", &checked("full_dims", shape)?, value, dtype, default_device())
    }

    /// [`Self::reshape`] for lengths that may be open.
    #[track_caller]
    pub fn reshape_dims(&self, shape: &[Dim]) -> Result<Self> {
        self.reshaped(&checked("reshape_dims", shape)?).map_err(|error| error.in_op("reshape_dims"))
    }

    /// [`Self::broadcast_to`] for lengths that may be open.
    #[track_caller]
    pub fn broadcast_dims(&self, shape: &[Dim]) -> Result<Self> {
        self.broadcasted(&checked("broadcast_dims", shape)?).map_err(|error| error.in_op("broadcast_dims"))
    }

    /// [`Self::narrow`] for a start and a length that may be open.
    #[track_caller]
    pub fn narrow_dims(&self, axis: isize, start: impl Into<Dim>, len: impl Into<Dim>) -> Result<Self> {
        let range = checked("narrow_dims", &[start.into(), len.into()])?;
        self.narrowed("narrow_dims", axis, range[0], range[1])
    }
}
