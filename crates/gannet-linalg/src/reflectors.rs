//! Householder reflectors `H = I - τ v vᴴ`, and their products. Vectors are the rows of matrices here.

use std::ops::Range;

use gannet_kernels::Result;

use crate::matrix::{MatBuf, MatMut, runs};
use crate::product::{set_product, subtract_product};
use crate::scalar::{CHUNK, Chunk, Scalar, add_multiple, dot};

/// The reflectors that are applied together (`qr`, `eigh`).
pub(crate) const BLOCK: usize = 48;

/// The reflector whose adjoint maps a vector to `length` times the first axis.
pub(crate) struct Reflection<T> {
    pub length: f64,
    pub tau: T,
    /// `v` is 1, and then the rest of the vector times this.
    pub factor: T,
}

impl<T: Scalar> Reflection<T> {
    /// From the first element, and the sum of the squares of the others. The matrix has been scaled to about 1.
    pub fn new(head: T, squares: f64) -> Self {
        let is_axis = squares < T::SMALLEST_SQUARE;
        if is_axis && head.im() == 0.0 {
            return Self { length: head.re(), tau: T::ZERO, factor: T::ZERO };
        }
        let size = head.re().hypot(head.im());
        let length = if is_axis { size } else { (size * size + squares).sqrt() }.copysign(-head.re());
        let factor = if is_axis { T::ZERO } else { T::ONE.over(head - T::real(length)) };
        Self { length, tau: T::new((length - head.re()) / length, -head.im() / length), factor }
    }
}

/// The product `Q = H₀ H₁ …`. The vector of reflector `k` is zero before element `k + offset`, and 1 there.
pub(crate) struct Reflectors<T> {
    pub vectors: MatBuf<T>,
    pub taus: Vec<T>,
    offset: usize,
}

impl<T: Scalar> Reflectors<T> {
    /// `count` identities, for vectors of `len`.
    pub fn new(count: usize, len: usize, offset: usize) -> Result<Self> {
        Ok(Self { vectors: MatBuf::zeroed([count, len])?, taus: vec![T::ZERO; count], offset })
    }

    /// Makes reflector `k` from the part of `source` that it acts on, and returns the length that it leaves.
    pub fn make(&mut self, k: usize, source: &[T]) -> f64 {
        let first = k + self.offset;
        let len = self.vectors.view().columns();
        self.vectors.row(k)[first + 1..].copy_from_slice(&source[first + 1..len]);
        let tail = &self.vectors.chunks(k)[first / CHUNK..];
        let Reflection { length, tau, factor } = Reflection::new(source[first], dot(tail, tail).re());
        let vector = &mut self.vectors.row(k)[first..];
        vector.iter_mut().for_each(|value| *value = *value * factor);
        (vector[0], self.taus[k]) = (T::ONE, tau);
        length
    }

    /// Applies the adjoint of reflector `k` to one vector.
    pub fn reflect(&self, k: usize, target: &mut [Chunk<T>]) {
        let first = (k + self.offset) / CHUNK;
        let vector = &self.vectors.chunks(k)[first..];
        let target = &mut target[first..];
        let factor = -self.taus[k].conj() * dot(vector, target);
        add_multiple(target.as_flattened_mut(), vector.as_flattened(), factor);
    }

    /// Applies the product of a `block` of reflectors, or its adjoint, to each row of `targets`.
    pub fn apply_block(&self, block: Range<usize>, adjoint: bool, targets: MatMut<T>) -> Result {
        let (count, rows) = (block.len(), targets.rows());
        if rows == 0 {
            return Ok(());
        }
        let columns = (block.start + self.offset) / CHUNK * CHUNK..targets.columns();
        let vectors = self.vectors.view().part(block.clone(), columns.clone());
        let targets = targets.part(0..rows, columns);
        let mut turned = MatBuf::new([vectors.columns(), count])?;
        turned.view_mut().copy_from(vectors.adjoint());

        // The block is `I - V T Vᴴ`, and `mixing` is the transpose of that triangle.
        let mut overlaps = MatBuf::new([count, count])?;
        let mut mixing = MatBuf::zeroed([count, count])?;
        set_product(overlaps.view_mut(), vectors, turned.view())?;
        for (k, &tau) in self.taus[block].iter().enumerate() {
            for earlier in 0..k {
                let mut rows = mixing.view_mut();
                let [source, target] = rows.two_rows(earlier, k);
                add_multiple(target, source, -tau * overlaps.view().get(k, earlier));
            }
            mixing.row(k)[k] = tau;
        }
        let (mut along, mut amounts) = (MatBuf::new([rows, count])?, MatBuf::new([rows, count])?);
        set_product(along.view_mut(), targets.view(), turned.view())?;
        set_product(amounts.view_mut(), along.view(), if adjoint { mixing.view().adjoint() } else { mixing.view() })?;
        subtract_product(targets, amounts.view(), vectors)
    }

    /// Replaces each row of `targets` by `Q` times it.
    pub fn apply(&self, mut targets: MatMut<T>) -> Result {
        runs(self.taus.len(), BLOCK).rev().try_for_each(|block| self.apply_block(block, false, targets.reborrow()))
    }

    /// Writes the first columns of `Q` to the rows of `out`.
    pub fn expand(&self, mut out: MatMut<T>) -> Result {
        out.set_identity();
        // A block leaves the axes before it alone.
        let apply =
            |block: Range<usize>| self.apply_block(block.clone(), false, out.reborrow().split_rows(block.start).1);
        runs(self.taus.len(), BLOCK).rev().try_for_each(apply)
    }
}
