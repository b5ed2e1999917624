//! Where the largest or smallest element of an axis is.

use super::loops::{Foldable, Step};
use super::source::{Source, with_source};
use super::{COLUMNS, Fold, PIECE, Pieces};
use crate::buffer::Scratch;
use crate::map::compute_type;
use crate::pool::{self, Shared};
use crate::{ArrayMut, ArrayRef, Dtype, Result};

/// Elements compared at once while searching a row.
const GROUP: usize = 32;

/// The position along `axis`, which is not empty, of the first element that [`Fold::Max`] or [`Fold::Min`] would
/// give. `input` is dense; `out` is `I64` and laid out as for [`super::reduce`].
pub fn locate(fold: Fold, input: ArrayRef, axis: usize, mut out: ArrayMut) -> Result {
    let len = input.shape()[axis];
    if len == 1 {
        out.as_mut_slice::<i64>().fill(0);
        return Ok(());
    }
    let pieces = Pieces::new(len, input.layout().strides()[axis] as usize);
    let dtype = compute_type([input.dtype()]);
    let out = out.as_mut_slice();
    match dtype {
        Dtype::F32 => with_source::<f32>(input, dtype, |input| locate_in(fold, input, pieces, out, search_floats)),
        Dtype::F64 => with_source::<f64>(input, dtype, |input| locate_in(fold, input, pieces, out, search_floats)),
        _ => with_source(input, dtype, |input| locate_in(fold, input, pieces, out, search_integers::<f64>)),
    }
}

type Search<T> = fn(&[T], usize, usize, &[T], &mut [i64]);

/// Each block is folded, and then searched for its results while it is in cache.
fn locate_in<T: Foldable>(fold: Fold, input: Source<T>, pieces: Pieces, out: &mut [i64], search: Search<T>) -> Result {
    let Pieces { len, inner, piece, count } = pieces;
    let step = Step::Fold(fold);
    if inner == 1 && count == 1 {
        let batch = (COLUMNS / len).max(1);
        return pool::for_rows(out, 1, 2 * len + 32, |rows, out| {
            let mut extremes = Scratch::<T>::new(batch)?;
            let mut stage = input.stage(batch * len)?;
            for (first, out) in rows.step_by(batch).zip(out.chunks_mut(batch)) {
                let rows = input.run(first * len, out.len() * len, &mut stage);
                T::fold_rows(step, rows, len, &[], &mut extremes[..out.len()]);
                search(rows, len, 1, &extremes[..out.len()], out);
            }
            Ok(())
        });
    }
    let (mut extremes, mut places) = (Scratch::<T>::new(out.len() * count)?, Scratch::<i64>::new(out.len() * count)?);
    let shared = (Shared::new(extremes.as_mut_ptr()), Shared::new(places.as_mut_ptr()));
    pool::try_for_ranges(pieces.blocks(places.len()), 2 * pieces.block_cost(), |blocks| {
        let mut stage = input.stage(PIECE.max(len.min(piece) * inner.min(COLUMNS)))?;
        for block in blocks.map(|number| pieces.block(number)) {
            // SAFETY: each block has its own part of both.
            let (extremes, places) =
                unsafe { (shared.0.slice(block.result, block.width), shared.1.slice(block.result, block.width)) };
            let (rows, stride) = input.block(&block, inner, &mut stage);
            match inner {
                1 => T::fold_rows(step, rows, block.rows, &[], extremes),
                _ => T::fold_columns(step, rows, block.rows, stride, &[], extremes),
            }
            search(rows, block.rows, stride, extremes, places);
            places.iter_mut().for_each(|place| *place += block.first_row as i64);
        }
        Ok(())
    })?;
    let (extremes, places) = (&extremes[..], &places[..]);
    pool::for_rows(out, 1, 10 * count, |results, out| {
        for (result, place) in results.zip(out) {
            let candidates = (0..count).map(|piece| (result / inner * count + piece) * inner + result % inner);
            let best = candidates.reduce(|best, next| {
                let (old, new) = (extremes[best], extremes[next]);
                let holds = is_nan(old) || if fold == Fold::Max { old >= new } else { old <= new };
                if holds { best } else { next }
            });
            *place = best.map_or(0, |best| places[best]);
        }
        Ok(())
    })
}

#[inline(always)]
fn is_nan<T: PartialOrd>(x: T) -> bool {
    x.partial_cmp(&x).is_none()
}

/// Finds each of `extremes` among `len` elements `stride` apart: in rows that follow each other if `stride` is 1,
/// else in columns side by side. An extreme is NaN exactly if one of its elements is.
#[inline(always)]
fn search<T: Foldable>(input: &[T], len: usize, stride: usize, extremes: &[T], places: &mut [i64]) {
    if stride > 1 {
        for row in (0..len).rev() {
            for ((place, &extreme), &x) in places.iter_mut().zip(extremes).zip(&input[row * stride..]) {
                *place = if (x == extreme) | is_nan(x) { row as i64 } else { *place };
            }
        }
        return;
    }
    for (row, (place, &extreme)) in places.iter_mut().zip(extremes).enumerate() {
        // A group may reach into the next row, as the first hit comes before that.
        let (rest, mut at) = (&input[row * len..], 0);
        *place = loop {
            let mut hits = 0u32;
            if let Some(group) = rest[at..].first_chunk::<GROUP>() {
                for (lane, &x) in group.iter().enumerate() {
                    hits |= u32::from((x == extreme) | is_nan(x)) << lane;
                }
            } else {
                hits = 1 << rest[at..].iter().position(|&x| x == extreme || is_nan(x)).unwrap_or(0);
            }
            if hits != 0 {
                break at as i64 + i64::from(hits.trailing_zeros());
            }
            at += GROUP;
        };
    }
}

simd! {
    fn search_floats<T, V>(input: &[T], len: usize, stride: usize, extremes: &[T], places: &mut [i64]) {
        search(input, len, stride, extremes, places);
    }
}

simd! {
    fn search_integers<T, V>(input: &[i64], len: usize, stride: usize, extremes: &[i64], places: &mut [i64]) {
        search(input, len, stride, extremes, places);
    }
}
