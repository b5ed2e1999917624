//! The `s!` macro, and what it expands to.

use std::ops::{Range, RangeFrom, RangeFull, RangeInclusive, RangeTo, RangeToInclusive};

/// Start, end and step on one axis, by Python's rules.
pub type AxisRange = (Option<isize>, Option<isize>, Option<isize>);

/// Ranges for [`Tensor::slice`](crate::Tensor::slice), one per leading axis, each with an optional `;step`.
///
/// Negative positions count from the end, and bounds outside the axis are clipped. A negative step walks the range
/// backwards. A bare index `i` is the range that holds only `i`, so it keeps its axis; to drop the axis, and to
/// have the index checked, use [`Tensor::select`](crate::Tensor::select).
///
/// ```
/// use gannet::{arange_f32, s};
///
/// let x = arange_f32(0.0, 12.0, 1.0)?.reshape(&[2, 6])?;
/// assert_eq!(x.slice(s![.., 1..-1;2])?.to_vec_f32()?, [1.0, 3.0, 7.0, 9.0]);
/// assert_eq!(x.slice(s![-1, 1..4;-1])?.to_string(), "[[9. 8. 7.]]");
/// # Ok::<(), gannet::Error>(())
/// ```
#[macro_export]
macro_rules! s {
    (@step) => { 1isize };
    (@step $step:expr) => { $step };
    ($($range:expr $(; $step:expr)?),* $(,)?) => {
        &[$({
            #[allow(clippy::reversed_empty_ranges)]
            let range = $range;
            $crate::__slice::axis_range(range, $crate::s!(@step $($step)?))
        }),*] as &[$crate::__slice::AxisRange]
    };
}

/// An integer in `s!`.
pub trait Position: Copy {
    /// The nearest `isize`.
    fn position(self) -> isize;
}

/// A range or an index in `s!`.
pub trait Bounds {
    /// The first position, and the one after the last.
    fn bounds(self) -> (Option<isize>, Option<isize>);
}

/// The end of a range that includes `last`.
fn after(last: impl Position) -> Option<isize> {
    Some(last.position().saturating_add(1)).filter(|&end| end != 0)
}

macro_rules! positions {
    ($($type:ty),*) => {$(
        impl Position for $type {
            fn position(self) -> isize {
                (self as i128).clamp(isize::MIN as i128, isize::MAX as i128) as isize
            }
        }

        impl Bounds for $type {
            fn bounds(self) -> (Option<isize>, Option<isize>) {
                (self..=self).bounds()
            }
        }
    )*};
}

positions!(i32, i64, isize, u32, u64, usize);

macro_rules! ranges {
    ($($type:ident: |$range:ident| $bounds:expr;)*) => {$(
        impl<P: Position> Bounds for $type<P> {
            fn bounds(self) -> (Option<isize>, Option<isize>) {
                let $range = self;
                $bounds
            }
        }
    )*};
}

ranges! {
    Range: |range| (Some(range.start.position()), Some(range.end.position()));
    RangeFrom: |range| (Some(range.start.position()), None);
    RangeTo: |range| (None, Some(range.end.position()));
    RangeInclusive: |range| (Some(range.start().position()), after(*range.end()));
    RangeToInclusive: |range| (None, after(range.end));
}

impl Bounds for RangeFull {
    fn bounds(self) -> (Option<isize>, Option<isize>) {
        (None, None)
    }
}

/// One entry of `s!`, in Python's terms: there a backward range starts at its high end.
pub fn axis_range(range: impl Bounds, step: impl Position) -> AxisRange {
    let (start, end) = range.bounds();
    let step = step.position();
    let before = |bound: Option<isize>| bound.filter(|&bound| bound != 0).map(|bound| bound.saturating_sub(1));
    match step {
        0.. => (start, end, Some(step)),
        _ if end == Some(0) => (end, end, Some(step)),
        _ => (before(end), before(start), Some(step)),
    }
}
