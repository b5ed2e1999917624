//! What follows from putting elements in order: quantiles, searches and distinct values.

use gannet_base::Length;
use gannet_base::length::product;

use crate::apply::composite;
use crate::ir::fixed_length;
use crate::{Dtype, Result, Tensor, axis};

impl Tensor {
    /// The value below which the share `q` of the elements along `axis` lies, on the line between the two nearest. It
    /// is NaN if one of the elements is. An empty axis is an error.
    ///
    /// ```
    /// let x = gannet::from_slice_f32(&[4.0, 1.0, 3.0, 2.0], &[4])?;
    /// assert_eq!((x.quantile(0, 0.25, false)?.item_f32()?, x.median(0, false)?.item_f32()?), (1.75, 2.5));
    /// # Ok::<(), gannet::Error>(())
    /// ```
    #[track_caller]
    pub fn quantile(&self, axis: isize, q: f64, keepdims: bool) -> Result<Self> {
        self.quantile_as("quantile", axis, q, keepdims)
    }

    /// The [`Self::quantile`] of a half. For an even length it is the mean of the middle two, as in NumPy.
    #[track_caller]
    pub fn median(&self, axis: isize, keepdims: bool) -> Result<Self> {
        self.quantile_as("median", axis, 0.5, keepdims)
    }

    #[track_caller]
    fn quantile_as(&self, op: &'static str, axis: isize, q: f64, keepdims: bool) -> Result<Self> {
        let shape = self.sizes();
        self.expect_float(op)?;
        ensure!((0.0..=1.0).contains(&q), Domain, op, "{shape:?}: q is {q}, not from 0 to 1");
        let len = fixed_length(self.lengths()[axis::axis(op, shape, axis)?]);
        ensure!(len > 0, Shape, op, "axis {axis} of {shape:?} is empty");
        composite(op, || {
            let sorted = self.sort(axis, false)?.0;
            let place = q * (len - 1) as f64;
            let [low, high, last] =
                [place as usize, place.ceil() as usize, len - 1].map(|at| sorted.narrow(axis, at, 1));
            // NaN sorts last, so the last element tells whether there is one.
            let between = formula!("quantile", |low, high, last; share| {
                let is_finite = (high - low).abs().lt(f64::INFINITY);
                let value = is_finite.select(low + (high - low) * share, low * (1.0 - share) + high.chain(share));
                last.eq(last).select(value, last)
            });
            let result = between.apply(&[&low?, &high?, &last?], &[place.fract()], self.dtype())?;
            if keepdims { Ok(result) } else { result.squeeze(axis) }
        })
    }

    /// The `I64` position at which each of `values` would be inserted into the last axis of this tensor, which ascends,
    /// to keep it so. Among equal elements it is the first such position, or the last if `right`. NaN is largest.
    ///
    /// If this tensor has further axes, they are the first axes of `values` too.
    #[track_caller]
    pub fn searchsorted(&self, values: &Self, right: bool) -> Result<Self> {
        let op = "searchsorted";
        let shape = self.sizes();
        let given = values.sizes();
        self.expect_real(op).and(self.expect_same_dtype(op, values))?;
        let last = axis::axis(op, shape, -1)?;
        ensure!(
            given.starts_with(&shape[..last]),
            Shape,
            op,
            "{given:?} does not begin like the sequences of {shape:?}"
        );
        let comes_before = if right {
            formula!("searchsorted", |element, value| element.le(value).maximum(value.ne(value)))
        } else {
            formula!("searchsorted", |element, value| {
                let only_value_is_nan = value.ne(value) * element.eq(element);
                element.lt(value).maximum(only_value_is_nan)
            })
        };
        let lengths = values.lengths();
        let mut len = fixed_length(self.lengths()[last]);
        composite(op, || {
            let rows = values.detach().reshaped(&[&lengths[..last], &[product(&lengths[last..])]].concat())?;
            let mut places = Self::filled(op, &rows.lengths(), 0.0, Dtype::I64, rows.device())?;
            // Each answer is among the `len` positions from its place on, or just after them.
            while len > 0 {
                let half = len.div_ceil(2);
                let elements =
                    self.detach().narrow(-1, half - 1, shape[last] - (half - 1))?.gathered(op, last, &places)?;
                let moves = comes_before.apply(&[&elements, &rows], &[], Dtype::Bool)?;
                let advance = formula!("searchsorted", |place, moves; half| place + moves * half);
                places = advance.apply(&[&places, &moves], &[half as f64], Dtype::I64)?;
                len -= half;
            }
            places.reshaped(&lengths)
        })
    }

    /// The distinct elements in ascending order; for each element, the `I64` position of its own among them; and how
    /// often each occurs. Every NaN is distinct. The shapes depend on values, so it splits the plan of a compiled
    /// function.
    #[track_caller]
    pub fn unique(&self) -> Result<(Self, Self, Self)> {
        composite("unique", || {
            let (sorted, order) = self.flatten()?.sort(0, false)?;
            let rest = (sorted.lengths()[0] - 1).max(Length::ZERO);
            let first = Self::splat(&[sorted.lengths()[0].min(Length::ONE)], 1.0, Dtype::Bool, self.device())?;
            let differs =
                sorted.stepped(0, first.lengths()[0], rest, 1)?.ne(&sorted.stepped(0, Length::ZERO, rest, 1)?)?;
            let starts = Self::cat(&[&first, &differs], 0)?;
            let values = sorted.masked_select(&starts)?;
            let groups = starts.cumsum(0)?.add_scalar(-1.0)?;
            let inverse = groups.scatter(0, &order, &groups)?.reshaped(&self.lengths())?;
            let counts = groups.bincount(values.numel())?;
            Ok((values, inverse, counts))
        })
    }
}
