//! The checked arguments of one call.

use super::Params;
use crate::gemm::Matrix;
use crate::simd::Float;
use crate::{ArrayRef, Dtype};

/// A matrix for each head of each item of a batch.
#[derive(Clone, Copy)]
pub(super) struct Heads {
    first: Matrix,
    batch_stride: isize,
    head_stride: isize,
}

// SAFETY: only addresses cross threads; whoever writes through them states why the accesses do not race.
unsafe impl Sync for Heads {}

impl Heads {
    pub(super) fn new(array: ArrayRef) -> Self {
        let &[batch_stride, head_stride, row_stride, column_stride] = array.layout().strides() else {
            panic!("attention takes arrays of four axes")
        };
        let column_stride = if array.shape()[3] == 1 || array.layout().numel() == 0 { 1 } else { column_stride };
        let first = Matrix { address: array.address(), dtype: array.dtype(), row_stride, column_stride };
        Self { first, batch_stride, head_stride }
    }

    pub(super) fn dtype(&self) -> Dtype {
        self.first.dtype
    }

    pub(super) fn has_whole_rows(&self) -> bool {
        self.first.column_stride == 1
    }

    #[inline]
    pub(super) fn head(&self, item: usize, head: usize) -> Matrix {
        self.first.shifted(item as isize * self.batch_stride + head as isize * self.head_stride)
    }

    /// Makes each `group` neighbouring heads of one row into the rows of one head.
    fn stack(&mut self, group: usize) {
        self.first.row_stride = self.head_stride;
        self.head_stride *= group as isize;
    }
}

#[derive(Clone, Copy)]
pub(super) struct Problem {
    pub batch: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub queries: usize,
    pub keys: usize,
    pub width: usize,
    pub value_width: usize,
    pub q: Heads,
    pub k: Heads,
    pub v: Heads,
    pub mask: Option<Heads>,
    pub out: Heads,
    log_sum_exp: *const u8,
    pub params: Params,
}

// SAFETY: as for `Heads`.
unsafe impl Sync for Problem {}

impl Problem {
    pub(super) fn new(
        q: ArrayRef,
        k: ArrayRef,
        v: ArrayRef,
        mask: Option<ArrayRef>,
        params: Params,
        out: ArrayRef,
        log_sum_exp: ArrayRef,
    ) -> Self {
        let (&[batch, heads, queries, width], &[_, key_heads, keys, value_width]) = (q.shape(), v.shape()) else {
            panic!("attention takes arrays of four axes")
        };
        let fits = |array: ArrayRef, shape: &[usize]| array.shape() == shape && array.dtype() == q.dtype();
        let stored_fits = |array: ArrayRef, shape: &[usize]| {
            let widens = q.dtype() == Dtype::F32 && matches!(array.dtype(), Dtype::F16 | Dtype::BF16);
            array.shape() == shape && (array.dtype() == q.dtype() || widens)
        };
        let mask_fits = |mask: ArrayRef| {
            mask.shape() == [batch, heads, queries, keys] && [Dtype::Bool, q.dtype()].contains(&mask.dtype())
        };
        assert!(
            matches!(q.dtype(), Dtype::F32 | Dtype::F64)
                && heads.is_multiple_of(key_heads)
                && stored_fits(k, &[batch, key_heads, keys, width])
                && stored_fits(v, &[batch, key_heads, keys, value_width])
                && fits(out, &[batch, heads, queries, value_width])
                && fits(log_sum_exp, &[batch, heads, queries])
                && log_sum_exp.layout().is_contiguous()
                && mask.is_none_or(mask_fits),
            "the arrays of an attention do not fit together"
        );
        let [q, k, v, out] = [q, k, v, out].map(Heads::new);
        let mask = mask.map(Heads::new);
        let log_sum_exp = log_sum_exp.address();
        Self { batch, heads, key_heads, queries, keys, width, value_width, q, k, v, mask, out, log_sum_exp, params }
    }

    /// The query heads that share a head of keys.
    #[inline]
    pub(super) fn group(&self) -> usize {
        self.heads / self.key_heads
    }

    /// With one query, the heads that share keys become the queries of one head, so that the keys are read once.
    pub(super) fn stack_shared_heads(&mut self) {
        let group = self.group();
        if self.queries == 1 && group > 1 {
            [&mut self.q, &mut self.out].into_iter().chain(&mut self.mask).for_each(|heads| heads.stack(group));
            (self.heads, self.queries, self.params.causal) = (self.key_heads, group, false);
        }
    }

    /// How many of the first keys causality lets the queries before `end` see.
    #[inline]
    pub(super) fn keys_seen_before(&self, end: usize) -> usize {
        if self.params.causal { (end + self.keys).saturating_sub(self.queries).min(self.keys) } else { self.keys }
    }

    #[inline]
    pub(super) fn log_sum_exp<T: Float>(&self, item: usize, head: usize, query: usize) -> *mut T {
        self.log_sum_exp.cast::<T>().cast_mut().wrapping_add((item * self.heads + head) * self.queries + query)
    }

    /// The item and head that follow these.
    #[inline]
    pub(super) fn next_head(&self, item: usize, head: usize) -> Option<(usize, usize)> {
        if head + 1 < self.heads { Some((item, head + 1)) } else { (item + 1 < self.batch).then_some((item + 1, 0)) }
    }

    /// The cost of `queries` queries of one head in the pool's units.
    pub(super) fn cost(&self, queries: usize) -> usize {
        (queries.max(8) * (self.width + self.value_width + 16) / 8).saturating_mul(self.keys.max(1))
    }
}
