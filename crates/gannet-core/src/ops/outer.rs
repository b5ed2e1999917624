//! Grids, and products of each element with others.

use gannet_base::length::broadcast;
use gannet_base::{Length, Lengths};

use crate::apply::composite;
use crate::{Result, Tensor, axis};

impl Tensor {
    /// For vectors of coordinates, a view of each on the grid that has one axis for each, in their order. This is
    /// NumPy's `indexing="ij"`.
    ///
    /// ```
    /// use gannet::Tensor;
    ///
    /// let grid = Tensor::meshgrid(&[&Tensor::from_vec([2], vec![1, 2])?, &Tensor::from_vec([3], vec![7, 8, 9])?])?;
    /// assert_eq!((grid[0].to_vec::<i32>()?, grid[1].to_vec::<i32>()?), (vec![1, 1, 1, 2, 2, 2], vec![7, 8, 9, 7, 8, 9]));
    /// # Ok::<(), gannet::Error>(())
    /// ```
    #[track_caller]
    pub fn meshgrid(coordinates: &[&Self]) -> Result<Vec<Self>> {
        let op = "meshgrid";
        for vector in coordinates {
            ensure!(vector.rank() == 1, Shape, op, "{:?} is not a vector", vector.sizes());
        }
        let shape: Lengths = coordinates.iter().map(|vector| vector.lengths()[0]).collect();
        let on_grid = |(axis, vector): (usize, &&Self)| vector.along(axis, shape.len())?.broadcasted(&shape);
        composite(op, || coordinates.iter().enumerate().map(on_grid).collect())
    }

    /// The Kronecker product: a block for each element, which is that element times `other`. The one with fewer axes
    /// gets leading ones. Each has at most four.
    #[track_caller]
    pub fn kron(&self, other: &Self) -> Result<Self> {
        let rank = self.rank().max(other.rank());
        let [own, others] = [self, other].map(|x| [&vec![Length::ONE; rank - x.rank()], &x.lengths()[..]].concat());
        let outer: Lengths = own.iter().flat_map(|&len| [len, Length::ONE]).collect();
        let inner: Lengths = others.iter().flat_map(|&len| [Length::ONE, len]).collect();
        composite("kron", || {
            let blocks = self.reshaped(&outer)?.mul(&other.reshaped(&inner)?)?;
            blocks.reshaped(&own.iter().zip(&others).map(|(&a, &b)| a * b).collect::<Lengths>())
        })
    }

    /// The cross product of vectors of length 3 along `axis`. The other axes broadcast.
    #[track_caller]
    pub fn cross(&self, other: &Self, axis: isize) -> Result<Self> {
        let op = "cross";
        let a = self.sizes();
        let b = other.sizes();
        self.expect_number(op).and(self.expect_same_dtype(op, other))?;
        let whole = axis::broadcast(op, a, b)?;
        let from_end = whole.len() - axis::axis(op, &whole, axis)?;
        let has_vectors = |shape: &[usize]| shape.len() >= from_end && shape[shape.len() - from_end] == 3;
        ensure!(has_vectors(a) && has_vectors(b), Shape, op, "axis {axis} of {a:?} and {b:?} does not have length 3");
        let shape = broadcast(&self.lengths(), &other.lengths());
        let axis = -(from_end as isize);
        crate::ir::fixed_length(shape[shape.len() - from_end]);
        composite(op, || {
            let factors = [self.roll(axis, -1)?, other.roll(axis, 1)?, self.roll(axis, 1)?, other.roll(axis, -1)?];
            formula!("cross", |a, b, c, d| a * b - c * d).apply(&factors.each_ref(), &[], self.dtype())
        })
    }
}
