//! Comparisons, boolean algebra and selection.

use crate::{Dtype, Result, Tensor};

elementwise! {
    /// Whether `self == other`, broadcast.
    Test fn eq(x, other) = x.eq(other);
    /// Whether `self != other`, broadcast.
    Test fn ne(x, other) = x.ne(other);
    /// Whether `self < other`, broadcast.
    Test fn lt(x, other) = x.lt(other);
    /// Whether `self <= other`, broadcast.
    Test fn le(x, other) = x.le(other);
    /// Whether `self > other`, broadcast.
    Test fn gt(x, other) = x.gt(other);
    /// Whether `self >= other`, broadcast.
    Test fn ge(x, other) = x.ge(other);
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
    /// `if_true` where this boolean tensor is true, else `if_false`, all three broadcast. The side that is not
    /// chosen gets a gradient of exactly zero, which stays zero through the infinite or undefined slopes of the
    /// elementwise ops and views that led to it.
    ///
    /// ```
    /// let x = gannet::from_slice_f32(&[-4.0, 4.0], &[2])?;
    /// assert_eq!(x.gt(&x.zeros_like()?)?.where_cond(&x.sqrt()?, &x)?.to_vec_f32()?, [-4.0, 2.0]);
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
            Dtype::U8 => f64::from(value as u8),
            _ => value,
        };
        formula!("mask_fill", |x, mask; value| mask.select(value, x)).apply(&[self, mask], &[value], self.dtype())
    }
}
