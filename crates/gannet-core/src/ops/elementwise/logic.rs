//! Comparisons, boolean algebra and selection.

use super::Typing::{Order, Test};
use crate::{Dtype, Result, Tensor, bf16, f16};

elementwise! {
    /// Whether `self == other`, broadcast.
    Test fn eq(x, other) = x.eq(other);
    /// Whether `self != other`, broadcast.
    Test fn ne(x, other) = x.ne(other);
    /// Whether `self < other`, broadcast.
    Order fn lt(x, other) = x.lt(other);
    /// Whether `self <= other`, broadcast.
    Order fn le(x, other) = x.le(other);
    /// Whether `self > other`, broadcast.
    Order fn gt(x, other) = x.gt(other);
    /// Whether `self >= other`, broadcast.
    Order fn ge(x, other) = x.ge(other);
    /// Whether each value is NaN.
    Test fn is_nan(x) = x.ne(x);
    /// Whether each value is infinite.
    Test fn is_inf(x) = (x - x).ne(0.0) * x.eq(x);
    /// Whether each value is neither infinite nor NaN.
    Test fn is_finite(x) = (x - x).eq(0.0);

    /// Whether both are true, broadcast.
    Booleans fn and(x, other) = x * other;
    /// Whether either is true, broadcast.
    Booleans fn or(x, other) = x.maximum(other);
    /// Whether exactly one is true, broadcast.
    Booleans fn xor(x, other) = x.ne(other);
    /// The opposite truth values.
    Booleans fn not(x) = x.eq(0.0);
}

impl Tensor {
    /// Whether `self == scalar`. A scalar is first rounded to a float dtype, and must be whole for integers.
    #[track_caller]
    pub fn eq_scalar(&self, scalar: f64) -> Result<Self> {
        formula!("eq_scalar", |x; scalar| x.eq(scalar)).checked(Test, &[self], &[self.as_stored(scalar)])
    }

    /// Whether `self != scalar`.
    #[track_caller]
    pub fn ne_scalar(&self, scalar: f64) -> Result<Self> {
        formula!("ne_scalar", |x; scalar| x.ne(scalar)).checked(Test, &[self], &[self.as_stored(scalar)])
    }

    /// Whether `self < scalar`.
    #[track_caller]
    pub fn lt_scalar(&self, scalar: f64) -> Result<Self> {
        formula!("lt_scalar", |x; scalar| x.lt(scalar)).checked(Order, &[self], &[self.as_stored(scalar)])
    }

    /// Whether `self <= scalar`.
    #[track_caller]
    pub fn le_scalar(&self, scalar: f64) -> Result<Self> {
        formula!("le_scalar", |x; scalar| x.le(scalar)).checked(Order, &[self], &[self.as_stored(scalar)])
    }

    /// Whether `self > scalar`.
    #[track_caller]
    pub fn gt_scalar(&self, scalar: f64) -> Result<Self> {
        formula!("gt_scalar", |x; scalar| x.gt(scalar)).checked(Order, &[self], &[self.as_stored(scalar)])
    }

    /// Whether `self >= scalar`.
    #[track_caller]
    pub fn ge_scalar(&self, scalar: f64) -> Result<Self> {
        formula!("ge_scalar", |x; scalar| x.ge(scalar)).checked(Order, &[self], &[self.as_stored(scalar)])
    }

    /// What an element would hold of `scalar`, where that is less than a formula computes with.
    fn as_stored(&self, scalar: f64) -> f64 {
        match self.dtype() {
            Dtype::F16 => f16::from_f64(scalar).to_f64(),
            Dtype::BF16 => bf16::from_f64(scalar).to_f64(),
            _ => scalar,
        }
    }

    /// `if_true` where this boolean tensor is true, else `if_false`, all three broadcast. The side that is not
    /// chosen gets a gradient of exactly zero, which stays zero through the infinite or undefined slopes of the
    /// elementwise ops and views that led to it.
    ///
    /// ```
    /// let x = gannet::from_slice_f32(&[-4.0, 4.0], &[2])?;
    /// assert_eq!(x.gt_scalar(0.0)?.where_cond(&x.sqrt()?, &x)?.to_vec_f32()?, [-4.0, 2.0]);
    /// # Ok::<(), gannet::Error>(())
    /// ```
    #[track_caller]
    pub fn where_cond(&self, if_true: &Self, if_false: &Self) -> Result<Self> {
        self.expect_bool("where_cond")?;
        if_true.expect_same_dtype("where_cond", if_false)?;
        formula!("where_cond", |test, a, b| test.select(a, b)).apply(&[self, if_true, if_false], &[], if_true.dtype())
    }

    /// A copy with `value`, converted to the dtype, wherever the boolean `mask` is true. The two broadcast.
    #[track_caller]
    pub fn mask_fill(&self, mask: &Self, value: f64) -> Result<Self> {
        mask.expect_bool("mask_fill")?;
        // Narrow integers saturate as in a cast, where the formula alone would wrap.
        let value = match self.dtype() {
            Dtype::I32 => f64::from(value as i32),
            Dtype::I8 => f64::from(value as i8),
            Dtype::U8 => f64::from(value as u8),
            _ => value,
        };
        formula!("mask_fill", |x, mask; value| mask.select(value, x)).apply(&[self, mask], &[value], self.dtype())
    }
}
