//! Cholesky's and Gauss's eliminations, and substitution.

use gannet_kernels::{ArrayRef, Result};

use super::lanes::{Group, LANES, Lanes, Real, load, store, symmetrise, zeros};
use crate::batch::{Share, matrices};
use crate::cholesky::{finish_factor, is_positive};
use crate::{NOISE, Status, Triangle, hermitian};

vectorised! {
    pub(super) fn cholesky<T: Real>(a: ArrayRef, must_succeed: bool, share: Share) -> Result {
        let shape @ [n, _] = matrices(a).1;
        let mut share = share;
        let mut group = zeros();
        let inputs = share.input::<T>(a, n * n);
        let factors = share.output::<T>();
        let flags = share.output::<u8>();
        for first in (0..flags.len()).step_by(LANES) {
            load(inputs, first, shape, &mut group);
            let [size, asymmetry] = symmetrise(&mut group, n);
            for pivot in 0..n {
                let root = group[pivot][pivot].sqrt();
                for column in 0..n {
                    let value = group[pivot][column];
                    group[pivot][column] = if column > pivot { value / root } else { Lanes::ZERO };
                }
                group[pivot][pivot] = root;
                for row in pivot + 1..n {
                    for column in row..n {
                        group[row][column] = group[row][column] - group[pivot][row] * group[pivot][column];
                    }
                }
            }
            store(&mut group, shape, factors, first);
            for (lane, at) in (first..flags.len()).take(LANES).enumerate() {
                let (input, factor) = (&inputs[at * n * n..], &mut factors[at * n * n..][..n * n]);
                let is_definite = (0..n).all(|k| is_positive::<T>(factor[k * (n + 1)].re(), input[k * (n + 1)].re()));
                let status = match hermitian::status_of(size.0[lane].re(), asymmetry.0[lane].re()) {
                    Status::Fine if !is_definite => Status::Indefinite,
                    status => status,
                };
                flags[at] = finish_factor(status, share.items.start + at, must_succeed, factor, n)?;
            }
        }
        Ok(())
    }
}

/// What an elimination found in each lane.
struct Pivots<T> {
    /// That of the permutation.
    sign: Lanes<T>,
    /// These two are zero unless a pivot was rounding noise, or was not finite.
    singular: Lanes<T>,
    not_finite: Lanes<T>,
}

impl<T: Real> Pivots<T> {
    #[inline(always)]
    fn status(&self, lane: usize) -> Status {
        match (self.not_finite.0[lane] == T::ZERO, self.singular.0[lane] == T::ZERO) {
            (false, _) => Status::NotFinite,
            (_, false) => Status::Singular,
            _ => Status::Fine,
        }
    }
}

/// Replaces the matrices by their factors, and exchanges the rows of `sides`, which have `k` columns, with theirs.
#[inline(always)]
fn eliminate<T: Real>(group: &mut Group<T>, sides: &mut Group<T>, [n, k]: [usize; 2]) -> Pivots<T> {
    let (mut sign, mut singular, mut not_finite) = (Lanes::ONE, Lanes::ZERO, Lanes::ZERO);
    for step in 0..n {
        // Each row that is better than the best so far takes its place.
        for row in step + 1..n {
            let (candidate, best) = (group[row][step].abs(), group[step][step].abs());
            for (rows, columns) in [(&mut *group, n), (&mut *sides, k)] {
                let (above, below) = rows.split_at_mut(row);
                for column in 0..columns {
                    candidate.swap_if_above(best, &mut above[step][column], &mut below[0][column]);
                }
            }
            sign = candidate.if_above(best, -sign, sign);
        }
        let (pivot, mut terms) = (group[step][step], Lanes::ZERO);
        for earlier in 0..step {
            terms = terms + (group[step][earlier] * group[earlier][step]).abs();
        }
        singular = pivot.abs().if_above(terms * Lanes::of(NOISE * T::EPSILON), singular, Lanes::ONE);
        not_finite = not_finite + pivot * Lanes::ZERO;
        let divisor = pivot.abs().if_above(Lanes::ZERO, pivot, Lanes::ONE + pivot);
        for row in step + 1..n {
            group[row][step] = group[row][step] / divisor;
            for column in step + 1..n {
                group[row][column] = group[row][column] - group[row][step] * group[step][column];
            }
        }
    }
    Pivots { sign, singular, not_finite }
}

/// Replaces the right sides `x` by the solutions. The `factors` lie by rows or by columns.
#[inline(always)]
fn substitute<T: Real>(factors: &Group<T>, by_rows: bool, triangle: Triangle, x: &mut Group<T>, [n, k]: [usize; 2]) {
    for step in 0..n {
        let row = if triangle.upper { n - 1 - step } else { step };
        for column in 0..k {
            let mut value = x[row][column];
            for known in if triangle.upper { row + 1..n } else { 0..row } {
                value = value - x[known][column] * if by_rows { factors[row][known] } else { factors[known][row] };
            }
            x[row][column] = if triangle.unit { value } else { value / factors[row][row] };
        }
    }
}

vectorised! {
    pub(super) fn lu<T: Real>(a: ArrayRef, must_succeed: bool, share: Share) -> Result {
        let shape @ [n, _] = matrices(a).1;
        let mut share = share;
        let inputs = share.input::<T>(a, n * n);
        let factors = share.output::<T>();
        let orders = share.output::<i64>();
        let (signs, flags) = (share.output::<T>(), share.output::<u8>());
        let (mut group, mut order) = (zeros(), zeros());
        for first in (0..flags.len()).step_by(LANES) {
            load(inputs, first, shape, &mut group);
            for row in 0..n {
                order[row][0] = Lanes::of(row as f64);
            }
            let pivots = eliminate(&mut group, &mut order, [n, 1]);
            store(&mut group, shape, factors, first);
            for (lane, at) in (first..flags.len()).take(LANES).enumerate() {
                for (slot, row) in orders[at * n..][..n].iter_mut().zip(&order) {
                    *slot = row[0].0[lane].re() as i64;
                }
                signs[at] = pivots.sign.0[lane];
                flags[at] = pivots.status(lane).check(share.items.start + at, must_succeed)?.into();
            }
        }
        Ok(())
    }
}

vectorised! {
    pub(super) fn solve<T: Real>(a: ArrayRef, b: ArrayRef, share: Share) -> Result {
        let shape @ [n, k] = matrices(b).1;
        let mut share = share;
        let lefts = share.input::<T>(a, n * n);
        let rights = share.input::<T>(b, n * k);
        let out = share.output::<T>();
        let (mut factors, mut x) = (zeros(), zeros());
        for first in (0..share.items.len()).step_by(LANES) {
            load(lefts, first, [n, n], &mut factors);
            load(rights, first, shape, &mut x);
            let pivots = eliminate(&mut factors, &mut x, shape);
            for (lane, index) in share.items.clone().skip(first).take(LANES).enumerate() {
                pivots.status(lane).check(index, true)?;
            }
            for triangle in Triangle::OF_FACTORS {
                substitute(&factors, true, triangle, &mut x, shape);
            }
            store(&mut x, shape, out, first);
        }
        Ok(())
    }
}

vectorised! {
    pub(super) fn solve_triangular<T: Real>(a: ArrayRef, triangle: Triangle, b: ArrayRef, share: &mut Share) {
        let shape @ [n, k] = matrices(b).1;
        let by_rows = a.layout().is_contiguous();
        let lefts = share.input::<T>(a, n * n);
        let rights = share.input::<T>(b, n * k);
        let out = share.output::<T>();
        let (mut factors, mut x) = (zeros(), zeros());
        for first in (0..share.items.len()).step_by(LANES) {
            load(lefts, first, [n, n], &mut factors);
            load(rights, first, shape, &mut x);
            substitute(&factors, by_rows, triangle, &mut x, shape);
            store(&mut x, shape, out, first);
        }
    }
}
