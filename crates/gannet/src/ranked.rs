//! Tensors whose rank is known at compile time, for long chains of reshapes such as a custom backward pass.
//!
//! ```
//! use gannet::ranked::{Ranked, upper_triangle};
//! use gannet::{Device, Dtype};
//!
//! let x = Ranked::full([2, 3], 1.0, &Device::Cpu, Dtype::F32)?.cumsum(1)?;
//! let differences = (x.clone().unsqueeze_dim::<3>(2)? - x.unsqueeze_dim::<3>(1))?;
//! let decay = differences.mask_fill(&upper_triangle(3, 3, 1, &Device::Cpu)?, f32::NEG_INFINITY)?.exp()?;
//! let [batch, rows, columns] = decay.dims();
//! assert_eq!((batch, rows, columns), (2, 3, 3));
//! # Ok::<(), gannet::Error>(())
//! ```
//!
//! A rank that cannot be right stops the build (`cargo check` does not get that far):
//!
//! ```compile_fail,E0080
//! # let x = gannet::ranked::Ranked::zeros([1, 3], &gannet::Device::Cpu, gannet::Dtype::F32).unwrap();
//! x.squeeze_dim::<2>(0);
//! ```
//! ```compile_fail,E0080
//! # let x = gannet::ranked::Ranked::zeros([1, 3], &gannet::Device::Cpu, gannet::Dtype::F32).unwrap();
//! x.unsqueeze_dim::<4>(0);
//! ```
//! ```compile_fail,E0080
//! # let x = gannet::ranked::Ranked::zeros([1, 3], &gannet::Device::Cpu, gannet::Dtype::F32).unwrap();
//! x.unsqueeze_dims::<1>(&[0]);
//! ```
//! ```compile_fail,E0080
//! # let x = gannet::ranked::Ranked::zeros([1, 3], &gannet::Device::Cpu, gannet::Dtype::F32).unwrap();
//! x.expand([3]);
//! ```
//! ```compile_fail,E0080
//! # let x = gannet::ranked::Ranked::zeros([1, 3], &gannet::Device::Cpu, gannet::Dtype::F32).unwrap();
//! gannet::ranked::Ranked::stack::<2>(vec![x], 0);
//! ```
//! ```compile_fail,E0080
//! # let x = gannet::ranked::Ranked::zeros([1, 3], &gannet::Device::Cpu, gannet::Dtype::F32).unwrap();
//! x.reshape([1, 1, 1, 1, 1, 1, 1, 1, 3]);
//! ```

use std::ops::{Add, Mul, Neg, Sub};

use gannet_core::ensure;

use crate::__slice::{AxisRange, Position};
use crate::{Device, Dtype, Result, Tensor};

/// A [`Tensor`] of exactly `D` axes. The wrapper costs nothing at run time, and carries gradients.
///
/// `+`, `-` and `*` broadcast, give a `Result<Self>`, and accept one on either side.
#[derive(Debug, Clone)]
#[repr(transparent)]
pub struct Ranked<const D: usize>(Tensor);

/// A boolean matrix that is true on and above a `diagonal`: the main one at 0, higher ones at positive numbers.
#[track_caller]
pub fn upper_triangle(rows: usize, columns: usize, diagonal: i64, device: &Device) -> Result<Tensor> {
    Tensor::scalar(true)?.to(*device)?.broadcast_to(&[rows, columns])?.triu(diagonal.position())
}

/// A boolean matrix that is true on and below a `diagonal`, numbered as for [`upper_triangle`].
#[track_caller]
pub fn lower_triangle(rows: usize, columns: usize, diagonal: i64, device: &Device) -> Result<Tensor> {
    Tensor::scalar(true)?.to(*device)?.broadcast_to(&[rows, columns])?.tril(diagonal.position())
}

impl<const D: usize> Ranked<D> {
    /// Wraps `tensor`, which must have `D` axes.
    pub fn new(tensor: Tensor) -> Result<Self> {
        ensure!(tensor.rank() == D, Shape, "Ranked::new", "{:?} does not have {D} axes", tensor.shape());
        Self::of(Ok(tensor))
    }

    /// Wraps a result whose rank is right by construction.
    fn of(result: Result<Tensor>) -> Result<Self> {
        const { assert!(D <= 8, "a tensor has at most 8 axes") };
        result.map(Self)
    }

    /// A tensor of zeros.
    #[track_caller]
    pub fn zeros(shape: [usize; D], device: &Device, dtype: Dtype) -> Result<Self> {
        Self::of(Tensor::zeros(&shape, dtype)?.to(*device))
    }

    /// A tensor with `value`, converted to `dtype`, in every element.
    #[track_caller]
    pub fn full(shape: [usize; D], value: f32, device: &Device, dtype: Dtype) -> Result<Self> {
        Self::of(Tensor::full(&shape, value.into(), dtype)?.to(*device))
    }

    /// The tensor, sharing storage.
    pub fn inner(&self) -> Tensor {
        self.0.clone()
    }

    /// The length of each axis.
    #[track_caller]
    pub fn dims(&self) -> [usize; D] {
        let shape = self.0.shape();
        std::array::from_fn(|axis| shape[axis])
    }

    /// Where the elements live.
    pub fn device(&self) -> Device {
        self.0.device()
    }

    /// The element type.
    pub fn dtype(&self) -> Dtype {
        self.0.dtype()
    }

    /// The matrix product over the last two axes; the others broadcast.
    #[track_caller]
    pub fn matmul(self, other: Self) -> Result<Self> {
        const { assert!(D >= 2, "matmul needs two axes") };
        Self::of(self.0.matmul(&other.0))
    }

    /// A view whose axis `i` is this tensor's axis `axes[i]`.
    #[track_caller]
    pub fn permute(self, axes: [usize; D]) -> Result<Self> {
        Self::of(self.0.permute(&axes.map(Position::position)))
    }

    /// A view with two axes exchanged.
    #[track_caller]
    pub fn swap_dims(self, a: usize, b: usize) -> Result<Self> {
        Self::of(self.0.swap_axes(a.position(), b.position()))
    }

    /// `e^self`.
    #[track_caller]
    pub fn exp(self) -> Result<Self> {
        Self::of(self.0.exp())
    }

    /// The sum over an axis, which stays with length 1.
    #[track_caller]
    pub fn sum_dim(self, dim: usize) -> Result<Self> {
        Self::of(self.0.sum(Some(&[dim.position()]), true))
    }

    /// The running sum along an axis.
    #[track_caller]
    pub fn cumsum(self, dim: usize) -> Result<Self> {
        Self::of(self.0.cumsum(dim.position()))
    }

    /// A view with these axes reversed.
    #[track_caller]
    pub fn flip(self, dims: &[usize]) -> Result<Self> {
        Self::of(self.0.flip(&dims.iter().map(|dim| dim.position()).collect::<Vec<_>>()))
    }

    /// A view of the ranges written with [`s!`](crate::s). A bare index keeps its axis.
    #[track_caller]
    pub fn slice(self, ranges: &[AxisRange]) -> Result<Self> {
        Self::of(self.0.slice(ranges))
    }

    /// A view of `len` positions of an axis, from `start` on.
    #[track_caller]
    pub fn narrow(self, dim: usize, start: usize, len: usize) -> Result<Self> {
        Self::of(self.0.narrow(dim.position(), start, len))
    }

    /// The same elements in row-major order under `shape`.
    #[track_caller]
    pub fn reshape<const D2: usize>(self, shape: [usize; D2]) -> Result<Ranked<D2>> {
        Ranked::of(self.0.reshape(&shape.map(Position::position)))
    }

    /// A view repeated to `shape`, as [`Tensor::broadcast_to`].
    #[track_caller]
    pub fn expand<const D2: usize>(self, shape: [usize; D2]) -> Result<Ranked<D2>> {
        const { assert!(D2 >= D, "expand cannot remove axes") };
        Ranked::of(self.0.broadcast_to(&shape))
    }

    /// A view without an axis of length 1.
    #[track_caller]
    pub fn squeeze_dim<const D2: usize>(self, dim: usize) -> Result<Ranked<D2>> {
        const { assert!(D2 + 1 == D, "squeeze_dim removes one axis") };
        Ranked::of(self.0.squeeze(dim.position()))
    }

    /// A view with a new axis of length 1.
    #[track_caller]
    pub fn unsqueeze_dim<const D2: usize>(self, dim: usize) -> Result<Ranked<D2>> {
        const { assert!(D2 == D + 1, "unsqueeze_dim adds one axis") };
        Ranked::of(self.0.unsqueeze(dim.position()))
    }

    /// A view with new axes of length 1 at these positions of the result; negative ones count from its end.
    /// A position that is already taken moves inward, so `[3, 4, 5]` with `[0, -1, -1]` gives `[1, 3, 4, 5, 1, 1]`.
    #[track_caller]
    pub fn unsqueeze_dims<const D2: usize>(self, dims: &[isize]) -> Result<Ranked<D2>> {
        const { assert!(D2 >= D, "unsqueeze_dims cannot remove axes") };
        let old = self.dims();
        let mut is_new = [false; D2];
        for &dim in dims {
            let free = match usize::try_from(dim) {
                Ok(first) => (first..D2).find(|&axis| !is_new[axis]),
                Err(_) => (0..(D2 + 1).saturating_sub(dim.unsigned_abs())).rfind(|&axis| !is_new[axis]),
            };
            let fits = free.map(|axis| is_new[axis] = true).is_some();
            ensure!(fits, Shape, "unsqueeze_dims", "{dims:?} does not fit {old:?} grown to {D2} axes");
        }
        ensure!(dims.len() == D2 - D, Shape, "unsqueeze_dims", "{dims:?} does not grow {old:?} to {D2} axes");
        let mut old = old.into_iter();
        self.reshape(is_new.map(|is_new| if is_new { 1 } else { old.next().unwrap_or(1) }))
    }

    /// Zeroes what lies below a `diagonal` of the last two axes.
    #[track_caller]
    pub fn triu(self, diagonal: i64) -> Result<Self> {
        const { assert!(D >= 2, "triu needs two axes") };
        Self::of(self.0.triu(diagonal.position()))
    }

    /// A copy with `value` wherever the boolean `mask` is true. The mask broadcasts, and has at most `D` axes.
    #[track_caller]
    pub fn mask_fill(self, mask: &Tensor, value: f32) -> Result<Self> {
        ensure!(
            mask.rank() <= D,
            Shape,
            "mask_fill",
            "the mask {:?} has more axes than {:?}",
            mask.shape(),
            self.dims()
        );
        Self::of(self.0.mask_fill(mask, value.into()))
    }

    /// Joins `tensors` along an existing axis.
    #[track_caller]
    pub fn cat(tensors: Vec<Self>, dim: usize) -> Result<Self> {
        Self::of(Tensor::cat(&tensors.iter().map(|x| &x.0).collect::<Vec<_>>(), dim.position()))
    }

    /// Joins `tensors` along a new axis.
    #[track_caller]
    pub fn stack<const D2: usize>(tensors: Vec<Self>, dim: usize) -> Result<Ranked<D2>> {
        const { assert!(D2 == D + 1, "stack adds one axis") };
        Ranked::of(Tensor::stack(&tensors.iter().map(|x| &x.0).collect::<Vec<_>>(), dim.position()))
    }
}

impl<const D: usize> From<Ranked<D>> for Tensor {
    fn from(ranked: Ranked<D>) -> Self {
        ranked.0
    }
}

macro_rules! operators {
    ($($operator:ident $method:ident),*) => {$(
        operators!(@one $operator $method, |a: Ranked<D>, b: Ranked<D>| (a, b));
        operators!(@one $operator $method, |a: Ranked<D>, b: Result<Ranked<D>>| (a, b?));
        operators!(@one $operator $method, |a: Result<Ranked<D>>, b: Ranked<D>| (a?, b));
    )*};
    (@one $operator:ident $method:ident, |$a:ident: $left:ty, $b:ident: $right:ty| $operands:expr) => {
        impl<const D: usize> $operator<$right> for $left {
            type Output = Result<Ranked<D>>;

            #[track_caller]
            fn $method(self, $b: $right) -> Self::Output {
                let $a = self;
                let (a, b) = $operands;
                Ranked::of(Tensor::$method(&a.0, &b.0))
            }
        }
    };
}

operators!(Add add, Sub sub, Mul mul);

impl<const D: usize> Neg for Ranked<D> {
    type Output = Result<Self>;

    #[track_caller]
    fn neg(self) -> Result<Self> {
        Self::of(-self.0)
    }
}
