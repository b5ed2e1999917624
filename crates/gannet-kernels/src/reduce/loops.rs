//! The innermost loops of reductions, for each element type.

use half::slice::HalfBitsSliceExt;

use super::{Fold, Term};
use crate::Dtype;
use crate::math::exp;
use crate::simd::{Float, Mask, Stored, Vector};

/// What a pass does with each element.
#[derive(Clone, Copy)]
pub(super) enum Step {
    Fold(Fold),
    /// For floats only.
    Term(Term),
}

impl Step {
    /// How the results of this step are combined in turn.
    #[inline(always)]
    pub(super) fn fold(self) -> Fold {
        if let Self::Fold(fold) = self { fold } else { Fold::Sum }
    }

    pub(super) fn cost(self) -> usize {
        if matches!(self, Self::Term(Term::Exp)) { 4 } else { 1 }
    }
}

/// An element type. `centres` is read only by a [`Step::Term`], and has one for each element of `out`.
pub(super) trait Foldable: bytemuck::Pod + Send + Sync + PartialOrd {
    fn identity(fold: Fold) -> Self;
    /// Folds each row of `width` elements into one element of `out`.
    fn fold_rows(step: Step, input: &[Self], width: usize, centres: &[Self], out: &mut [Self]);
    /// Folds `rows` rows, `stride` apart, into the row `out`.
    fn fold_columns(step: Step, input: &[Self], rows: usize, stride: usize, centres: &[Self], out: &mut [Self]);
}

/// Runs `$body` with `$combine` as the step's operation on vectors, after `$term` of an element and its centre.
/// `$centred` says whether that reads the centre.
macro_rules! with_step {
    ($step:expr, $v:ident, $combine:ident, $term:ident, $centred:ident => $body:expr) => {{
        macro_rules! with {
            ($reads_centre:expr, $each:expr, $both:expr) => {{
                let $centred = $reads_centre;
                let $term = $each;
                let $combine = $both;
                $body
            }};
        }
        let (itself, add) = (|x: $v, _: $v| x, |a: $v, b: $v| a + b);
        match $step {
            Step::Fold(Fold::Sum) => with!(false, itself, add),
            Step::Fold(Fold::Product) => with!(false, itself, |a: $v, b: $v| a * b),
            Step::Fold(Fold::Max) => with!(false, itself, |a: $v, b: $v| $v::select(a.is_nan(), a, a.max(b))),
            Step::Fold(Fold::Min) => with!(false, itself, |a: $v, b: $v| $v::select(a.is_nan(), a, a.min(b))),
            Step::Term(Term::Abs) => with!(true, |x: $v, centre: $v| (x - centre).abs(), add),
            Step::Term(Term::Square) => with!(true, |x: $v, centre: $v| (x - centre) * (x - centre), add),
            Step::Term(Term::Exp) => with!(true, |x: $v, centre: $v| exp(x - centre), add),
        }
    }};
}

/// The most terms that a lane adds in a row, so that narrow vectors round no worse than wide ones.
const CHAIN: usize = 64;

/// The whole groups of four vectors, and the rest.
#[inline(always)]
fn split_groups<V: Vector, S>(values: &[S]) -> (&[S], &[S]) {
    values.split_at(values.len() - values.len() % (4 * V::LANES))
}

#[inline(always)]
fn fold_lanes<V: Vector>(fold: Fold, lanes: V) -> V::Elem {
    match fold {
        Fold::Sum => lanes.sum(),
        Fold::Product => {
            let mut each = [V::Elem::ONE; 16];
            lanes.write(&mut each, 0);
            each[..V::LANES].iter().fold(V::Elem::ONE, |product, &lane| product * lane)
        }
        _ if lanes.is_nan().any() => V::Elem::from_f64(f64::NAN),
        Fold::Max => lanes.largest(),
        Fold::Min => -(-lanes).largest(),
    }
}

simd! {
    fn fold_float_rows<T, V>(step: Step, input: &[T], width: usize, centres: &[T], out: &mut [T]) {
        let identity = V::constant(step.fold().identity());
        with_step!(step, V, combine, term, centred => for (number, result) in out.iter_mut().enumerate() {
            let centre = if centred { V::splat(centres[number]) } else { identity };
            let (grouped, rest) = split_groups::<V, T>(&input[number * width..][..width]);
            let mut lanes = identity;
            for run in grouped.chunks(CHAIN * 4 * V::LANES) {
                let mut partial = [identity; 4];
                for group in run.chunks_exact(4 * V::LANES) {
                    for (i, partial) in partial.iter_mut().enumerate() {
                        *partial = combine(*partial, term(V::read(group, i * V::LANES), centre));
                    }
                }
                lanes = combine(lanes, combine(combine(partial[0], partial[1]), combine(partial[2], partial[3])));
            }
            for rest in rest.chunks(V::LANES) {
                lanes = combine(lanes, V::select(V::first_lanes(rest.len()), term(V::read(rest, 0), centre), identity));
            }
            *result = fold_lanes(step.fold(), lanes);
        });
    }
}

simd! {
    /// The sum of `F16` or `BF16` values, widened as they are read, in the order of [`fold_float_rows`].
    pub(super) fn sum_halves<T, V>(bits: &[u16], dtype: Dtype) -> T {
        match dtype {
            Dtype::F16 => sum_stored::<V, half::f16>(bits.reinterpret_cast()),
            _ => sum_stored::<V, half::bf16>(bits.reinterpret_cast()),
        }
    }
}

#[inline(always)]
fn sum_stored<V: Vector, S: Stored<V::Elem>>(values: &[S]) -> V::Elem {
    let (grouped, rest) = split_groups::<V, S>(values);
    let mut lanes = V::constant(0.0);
    for run in grouped.chunks(CHAIN * 4 * V::LANES) {
        let mut partial = [V::constant(0.0); 4];
        for group in run.chunks_exact(4 * V::LANES) {
            for (i, partial) in partial.iter_mut().enumerate() {
                // SAFETY: the group is four vectors long.
                *partial = *partial + unsafe { S::load::<V>(group.as_ptr().add(i * V::LANES)) };
            }
        }
        lanes = lanes + ((partial[0] + partial[1]) + (partial[2] + partial[3]));
    }
    for rest in rest.chunks(V::LANES) {
        // SAFETY: only the elements of `rest` are read.
        lanes = lanes + unsafe { S::load_partial::<V>(rest.as_ptr(), rest.len()) };
    }
    lanes.sum()
}

simd! {
    fn fold_float_columns<T, V>(step: Step, input: &[T], rows: usize, stride: usize, centres: &[T], out: &mut [T]) {
        let (width, whole) = (out.len(), out.len() / V::LANES * V::LANES);
        let row = |index: usize| &input[index * stride..][..width];
        out.fill(T::from_f64(step.fold().identity()));
        with_step!(step, V, combine, term, centred => {
            let centres = if centred { &centres[..width] } else { row(0) };
            let fours = if whole > 0 { rows / 4 * 4 } else { 0 };
            for first in (0..fours).step_by(4) {
                let four = [row(first), row(first + 1), row(first + 2), row(first + 3)];
                for at in (0..whole).step_by(V::LANES) {
                    // SAFETY: a whole vector from `at` on lies inside each of these rows.
                    unsafe {
                        let load = |row: &[T]| V::load(row.as_ptr().add(at));
                        let each = |index: usize| term(load(four[index]), load(centres));
                        let all = combine(combine(each(0), each(1)), combine(each(2), each(3)));
                        combine(load(out), all).store(out.as_mut_ptr().add(at));
                    }
                }
            }
            // The last rows, and all the rows of the last columns.
            for at in (if fours < rows { 0 } else { whole }..width).step_by(V::LANES) {
                let (centre, mut total) = (V::read(centres, at), V::read(out, at));
                for index in if at < whole { fours } else { 0 }..rows {
                    total = combine(total, term(V::read(row(index), at), centre));
                }
                total.write(out, at);
            }
        });
    }
}

impl<T: Float> Foldable for T {
    fn identity(fold: Fold) -> Self {
        T::from_f64(fold.identity())
    }

    fn fold_rows(step: Step, input: &[T], width: usize, centres: &[T], out: &mut [T]) {
        fold_float_rows(step, input, width, centres, out);
    }

    fn fold_columns(step: Step, input: &[T], rows: usize, stride: usize, centres: &[T], out: &mut [T]) {
        fold_float_columns(step, input, rows, stride, centres, out);
    }
}

/// Runs `$body` with `$combine` as the fold's operation on integers.
macro_rules! with_integer_fold {
    ($fold:expr, $type:ty, $combine:ident => $body:expr) => {{
        macro_rules! with {
            ($both:expr) => {{
                let $combine = $both;
                $body
            }};
        }
        match $fold {
            Fold::Sum => with!(<$type>::wrapping_add),
            Fold::Product => with!(<$type>::wrapping_mul),
            Fold::Max => with!(<$type>::max),
            Fold::Min => with!(<$type>::min),
        }
    }};
}

/// The compiler vectorises these loops for each instruction set.
macro_rules! foldable_integers {
    ($($type:ty),*) => {$(
        impl Foldable for $type {
            fn identity(fold: Fold) -> Self {
                fold.identity() as Self
            }

            fn fold_rows(step: Step, input: &[Self], width: usize, _: &[Self], out: &mut [Self]) {
                simd! {
                    fn rows<T, V>(fold: Fold, input: &[$type], width: usize, out: &mut [$type]) {
                        with_integer_fold!(fold, $type, combine => for (row, result) in input.chunks(width).zip(out) {
                            *result = row.iter().copied().fold(<$type>::identity(fold), combine);
                        });
                    }
                }
                rows::<f32>(step.fold(), input, width, out);
            }

            fn fold_columns(step: Step, input: &[Self], rows: usize, stride: usize, _: &[Self], out: &mut [Self]) {
                simd! {
                    fn columns<T, V>(fold: Fold, input: &[$type], rows: usize, stride: usize, out: &mut [$type]) {
                        out.fill(<$type>::identity(fold));
                        with_integer_fold!(fold, $type, combine => for row in 0..rows {
                            for (result, &x) in out.iter_mut().zip(&input[row * stride..]) {
                                *result = combine(*result, x);
                            }
                        });
                    }
                }
                columns::<f32>(step.fold(), input, rows, stride, out);
            }
        }
    )*};
}

foldable_integers!(i64, i32, i8, u8);
