//! QR by reflectors, and eigenvalues and singular values by Jacobi's rotations. Vectors are the rows of groups.

use gannet_kernels::{ArrayRef, Result};

use super::lanes::{
    Group, LANES, Lanes, Real, SIDE, dot, largest, load, scale, set_identity, store, symmetrise, zeros,
};
use crate::batch::{Share, matrices};
use crate::hermitian;

/// Rotations converge quadratically, in well under this many sweeps.
const MOST_SWEEPS: usize = 30;
/// A matrix that has been scaled to about 1 counts as zero where it is less than this many epsilons.
const NEGLIGIBLE: f64 = 1.0 / 256.0;

type Vector<T> = [Lanes<T>; SIDE];

vectorised! {
    pub(super) fn qr<T: Real>(a: ArrayRef, share: &mut Share) {
        let [m, n] = matrices(a).1;
        let inputs = share.input::<T>(a, m * n);
        let q = share.output::<T>();
        let r = share.output::<T>();
        let mut columns = zeros();
        let mut basis = zeros();
        let mut scales = [Lanes::ZERO; SIDE];
        for first in (0..share.items.len()).step_by(LANES) {
            load(inputs, first, [n, m], &mut columns);
            for column in 0..n {
                let size = largest(&columns[column..=column], m);
                scales[column] = size.normalising() + size * Lanes::ZERO;
                scale(&mut columns[column..=column], m, scales[column]);
            }
            triangulate(&mut columns, [n, m], &mut basis);
            for column in 0..n {
                scale(&mut columns[column..=column], m, Lanes::ONE / scales[column]);
            }
            store(&mut basis, [m.min(n), m], q, first);
            store(&mut columns, [n, m.min(n)], r, first);
        }
    }
}

vectorised! {
    /// Replaces the `n` `columns`, each of length `m` and of size about 1, by those of `R`, and writes those of `Q`.
    fn triangulate<T: Real>(columns: &mut Group<T>, shape: [usize; 2], basis: &mut Group<T>) {
        let [n, m] = shape;
        let mut vectors = zeros();
        let mut taus = [Lanes::ZERO; SIDE];
        for k in 0..m.min(n) {
            let head = columns[k][k];
            let squares = dot(&columns[k][k + 1..m], &columns[k][k + 1..m]);
            let length = -(head * head + squares).sqrt().signed_as(head);
            let least = Lanes::of(T::SMALLEST_SQUARE);
            taus[k] = least.if_above(squares, Lanes::ZERO, (length - head) / length);
            let factor = least.if_above(squares, Lanes::ZERO, Lanes::ONE / (head - length));
            (vectors[k][k], columns[k][k]) = (Lanes::ONE, least.if_above(squares, head, length));
            for at in k + 1..m {
                (vectors[k][at], columns[k][at]) = (columns[k][at] * factor, Lanes::ZERO);
            }
            for later in k + 1..n {
                reflect(&vectors[k][k..m], taus[k], &mut columns[later][k..m]);
            }
        }
        set_identity(basis, [m.min(n), m]);
        for k in (0..m.min(n)).rev() {
            for later in k..m.min(n) {
                reflect(&vectors[k][k..m], taus[k], &mut basis[later][k..m]);
            }
        }
    }
}

#[inline(always)]
fn reflect<T: Real>(vector: &[Lanes<T>], tau: Lanes<T>, target: &mut [Lanes<T>]) {
    let amount = tau * dot(vector, target);
    for (target, &vector) in target.iter_mut().zip(vector) {
        *target = *target - amount * vector;
    }
}

/// The rotation that makes a symmetric matrix of two rows diagonal.
#[derive(Clone, Copy)]
struct Rotation<T> {
    tan: Lanes<T>,
    sin: Lanes<T>,
    /// The tangent of half the angle.
    half_tan: Lanes<T>,
}

impl<T: Real> Rotation<T> {
    /// It is none at all unless `coupling` is larger than `least`.
    #[inline(always)]
    fn new([first, second]: [Lanes<T>; 2], coupling: Lanes<T>, least: Lanes<T>) -> Self {
        let ratio = (second - first) / (coupling + coupling);
        let tan = (Lanes::ONE / (ratio.abs() + (ratio * ratio + Lanes::ONE).sqrt())).signed_as(ratio);
        let tan = coupling.abs().if_above(least, tan, Lanes::ZERO);
        let secant = (tan * tan + Lanes::ONE).sqrt();
        Self { tan, sin: tan / secant, half_tan: tan / (Lanes::ONE + secant) }
    }

    /// As corrections, which keep small rotations orthogonal (Rutishauser, 1966).
    #[inline(always)]
    fn turned(self, a: Lanes<T>, b: Lanes<T>) -> (Lanes<T>, Lanes<T>) {
        (a - self.sin * (b + self.half_tan * a), b + self.sin * (a - self.half_tan * b))
    }

    #[inline(always)]
    fn turn_rows(self, group: &mut Group<T>, [p, q]: [usize; 2], len: usize) {
        for at in 0..len {
            (group[p][at], group[q][at]) = self.turned(group[p][at], group[q][at]);
        }
    }
}

/// Puts the first `n` keys in ascending order, and the rows of `groups`, of these lengths, with them.
#[inline(always)]
fn sort<T: Real, const N: usize>(keys: &mut Vector<T>, n: usize, mut groups: [(&mut Group<T>, usize); N]) {
    for next in 1..n {
        for at in (1..=next).rev() {
            let (before, after) = (keys[at - 1], keys[at]);
            (keys[at - 1], keys[at]) = (before.if_above(after, after, before), before.if_above(after, before, after));
            for (group, len) in &mut groups {
                let (earlier, later) = group.split_at_mut(at);
                for place in 0..*len {
                    before.swap_if_above(after, &mut earlier[at - 1][place], &mut later[0][place]);
                }
            }
        }
    }
}

/// Makes matrices NaN where their `size` is. Also gives zeros one sign, which otherwise depends on how many sweeps the
/// other lanes took.
#[inline(always)]
fn finish<T: Real>(rows: &mut [Vector<T>], columns: usize, size: Lanes<T>) {
    for row in rows {
        for value in &mut row[..columns] {
            *value = *value + size * Lanes::ZERO;
        }
    }
}

vectorised! {
    pub(super) fn eigh<T: Real>(a: ArrayRef, share: Share) -> Result {
        let shape @ [n, _] = matrices(a).1;
        let mut share = share;
        let inputs = share.input::<T>(a, n * n);
        let all_values = share.output::<T>();
        let mut all_vectors = share.optional::<T>();
        let mut group = zeros();
        let mut vectors = zeros();
        let mut values = [[Lanes::ZERO; SIDE]];
        for first in (0..share.items.len()).step_by(LANES) {
            load(inputs, first, shape, &mut group);
            let [size, asymmetry] = symmetrise(&mut group, n);
            for (lane, index) in share.items.clone().skip(first).take(LANES).enumerate() {
                hermitian::status_of(size.0[lane].re(), asymmetry.0[lane].re()).check(index, true)?;
            }
            scale(&mut group[..n], n, size.normalising());
            set_identity(&mut vectors, shape);
            diagonalise(&mut group, n, &mut vectors);
            for k in 0..n {
                values[0][k] = group[k][k] / size.normalising();
            }
            sort(&mut values[0], n, [(&mut vectors, n)]);
            finish(&mut values, n, size);
            store(&mut values, [1, n], all_values, first);
            if let Some(all_vectors) = &mut all_vectors {
                finish(&mut vectors[..n], n, size);
                store(&mut vectors, shape, all_vectors, first);
            }
        }
        Ok(())
    }
}

/// Rotates a symmetric group until it is diagonal. A lane that is done stays as it is.
#[inline(always)]
fn diagonalise<T: Real>(group: &mut Group<T>, n: usize, vectors: &mut Group<T>) {
    for _ in 0..MOST_SWEEPS {
        let mut turned = Lanes::ZERO;
        for p in 0..n {
            for q in p + 1..n {
                let (ends, coupling) = ([group[p][p], group[q][q]], group[p][q]);
                let least =
                    (ends[0].abs() + ends[1].abs() + Lanes::of(T::EPSILON)) * Lanes::of(NEGLIGIBLE * T::EPSILON);
                let rotation = Rotation::new(ends, coupling, least);
                turned = rotation.tan.abs().max(turned);
                rotation.turn_rows(group, [p, q], n);
                rotation.turn_rows(vectors, [p, q], n);
                for at in 0..n {
                    (group[at][p], group[at][q]) = (group[p][at], group[q][at]);
                }
                (group[p][p], group[q][q]) = (ends[0] - rotation.tan * coupling, ends[1] + rotation.tan * coupling);
                (group[p][q], group[q][p]) = (Lanes::ZERO, Lanes::ZERO);
            }
        }
        if !turned.any() {
            return;
        }
    }
}

vectorised! {
    pub(super) fn svd<T: Real>(a: ArrayRef, share: &mut Share) {
        let shape @ [m, n] = matrices(a).1;
        let inputs = share.input::<T>(a, m * n);
        let all_values = share.output::<T>();
        let mut all_vectors = share.optional::<T>().zip(share.optional::<T>());
        let mut columns = zeros();
        let mut left = zeros();
        let mut right = zeros();
        let mut values = [[Lanes::ZERO; SIDE]];
        for first in (0..share.items.len()).step_by(LANES) {
            load(inputs, first, shape, &mut left);
            let size = largest(&left[..m], n);
            let factor = size.normalising();
            for column in 0..n {
                for row in 0..m {
                    columns[column][row] = left[row][column] * factor;
                }
            }
            set_identity(&mut right, [n, n]);
            orthogonalise(&mut columns, [n, m], &mut right);
            for k in 0..n {
                values[0][k] = -dot(&columns[k][..m], &columns[k][..m]).sqrt();
            }
            sort(&mut values[0], n, [(&mut columns, m), (&mut right, n)]);
            scale(&mut values, n, -Lanes::ONE / factor);
            finish(&mut values, n, size);
            store(&mut values, [1, n], all_values, first);
            let Some((all_left, all_right)) = &mut all_vectors else { continue };
            // Unlike dividing by their lengths, this also gives directions to columns that have vanished.
            triangulate(&mut columns, [n, m], &mut left);
            for k in 0..n {
                scale(&mut left[k..=k], m, Lanes::ONE.signed_as(columns[k][k]));
            }
            finish(&mut left[..n], m, size);
            finish(&mut right[..n], n, size);
            store(&mut left, [n, m], all_left, first);
            store(&mut right, [n, n], all_right, first);
        }
    }
}

/// Rotates pairs of the `n` `columns`, each of length `m`, until all are orthogonal. A lane that is done stays as it is.
#[inline(always)]
fn orthogonalise<T: Real>(columns: &mut Group<T>, [n, m]: [usize; 2], vectors: &mut Group<T>) {
    let vanished = Lanes::of((NEGLIGIBLE * T::EPSILON).powi(2));
    for _ in 0..MOST_SWEEPS {
        let mut turned = Lanes::ZERO;
        for p in 0..n {
            for q in p + 1..n {
                let (a, b) = (&columns[p][..m], &columns[q][..m]);
                let squares = [dot(a, a), dot(b, b)];
                let least = (squares[0] + vanished).sqrt() * (squares[1] + vanished).sqrt() * Lanes::of(T::EPSILON);
                let rotation = Rotation::new(squares, dot(a, b), least);
                turned = rotation.tan.abs().max(turned);
                rotation.turn_rows(columns, [p, q], m);
                rotation.turn_rows(vectors, [p, q], n);
            }
        }
        if !turned.any() {
            return;
        }
    }
}
