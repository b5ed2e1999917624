//! The vectors of two halves of a problem, while they become those of the whole.

use gannet_kernels::Result;

use super::rotate;
use crate::matrix::{Mat, MatBuf, MatMut};
use crate::product::set_product;

/// A square of vectors. Each starts within its own half's columns, which saves half the work of combining them.
pub(super) struct Basis<'a> {
    vectors: MatMut<'a, f64>,
    half: usize,
    /// Whether each vector reaches into the first half, and into the second.
    reaches: Vec<[bool; 2]>,
}

impl<'a> Basis<'a> {
    /// The first `half` rows are zero from that column on, and the others before it.
    pub fn new(vectors: MatMut<'a, f64>, half: usize) -> Self {
        let reaches = (0..vectors.rows()).map(|row| [row < half, row >= half]).collect();
        Self { vectors, half, reaches }
    }

    /// Turns two vectors, so that the first takes the whole of a vector's parts `cos` and `sin` along them.
    pub fn rotate(&mut self, [first, second]: [usize; 2], cos: f64, sin: f64) {
        rotate(self.vectors.two_rows(first, second), cos, sin);
        let both = [0, 1].map(|side| self.reaches[first][side] || self.reaches[second][side]);
        (self.reaches[first], self.reaches[second]) = (both, both);
    }

    /// Replaces the vectors that are `kept` by the combinations of them that the rows of `weights` give.
    pub fn combine(mut self, kept: &[usize], weights: Mat<f64>) -> Result {
        for (side, columns) in [0..self.half, self.half..self.vectors.columns()].into_iter().enumerate() {
            let present: Vec<_> = (0..kept.len()).filter(|&place| self.reaches[kept[place]][side]).collect();
            if present.is_empty() {
                continue;
            }
            let mut old = MatBuf::new([present.len(), columns.len()])?;
            let mut used = MatBuf::new([kept.len(), present.len()])?;
            for (row, &place) in present.iter().enumerate() {
                old.row(row).copy_from_slice(&self.vectors.row(kept[place])[columns.clone()]);
            }
            for row in 0..kept.len() {
                let all = weights.row(row);
                used.row(row).iter_mut().zip(&present).for_each(|(slot, &place)| *slot = all[place]);
            }
            let mut new = MatBuf::new([kept.len(), columns.len()])?;
            set_product(new.view_mut(), used.view(), old.view())?;
            for (row, &index) in kept.iter().enumerate() {
                self.vectors.row(index)[columns.clone()].copy_from_slice(new.row(row));
            }
        }
        Ok(())
    }
}
