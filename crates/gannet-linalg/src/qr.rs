//! The QR factorisation, by reflectors.

use std::ops::Range;

use gannet_kernels::{ArrayMut, ArrayRef, Result};

use crate::batch::{Share, cost, for_shares, matrices};
use crate::matrix::{Mat, MatBuf, MatMut, middle, runs};
use crate::reflectors::{BLOCK, Reflectors};
use crate::scalar::{Scalar, copy_scaled, largest, normalising};
use crate::tiny;

/// Up to this many columns are reflected one by one.
const UNBLOCKED: usize = 24;

/// The thin factors `Q` and `R` of `a`. All three lie by columns. The diagonal of `R` is real, with either sign.
pub fn qr(a: ArrayRef, out: &mut [ArrayMut]) -> Result {
    let (count, shape @ [m, n]) = matrices(a);
    for_shares(count, cost(shape, m.min(n), 4), out, &|mut share| {
        if tiny::suits(a.dtype(), shape) {
            tiny::qr(a, &mut share);
            return Ok(());
        }
        by_scalar!(a.dtype(), factor_each(a, share))
    })
}

fn factor_each<T: Scalar>(a: ArrayRef, mut share: Share) -> Result {
    let [m, n] = matrices(a).1;
    let k = m.min(n);
    let q = share.output::<T>();
    let r = share.output::<T>();
    for (at, input) in share.input::<T>(a, m * n).chunks_exact(m * n).enumerate() {
        let reflectors = triangulate(Mat::new(input, [n, m]), MatMut::new(&mut r[at * n * k..], [n, k]))?;
        reflectors.expand(MatMut::new(&mut q[at * k * m..], [k, m]))?;
    }
    Ok(())
}

/// The reflectors that make `Q`. The rows of `columns` are those of the matrix, and it writes those of `R` to `triangle`.
pub(crate) fn triangulate<T: Scalar>(columns: Mat<T>, mut triangle: MatMut<T>) -> Result<Reflectors<T>> {
    let (n, m, k) = (columns.rows(), columns.columns(), triangle.columns());
    // Scaling a column changes no reflector, and keeps its squares in range.
    let mut work = MatBuf::new([n, m])?;
    let mut scales = Vec::with_capacity(n);
    for column in 0..n {
        let size = largest(columns.row(column));
        scales.push(if size.is_finite() { normalising(size) } else { f64::NAN });
        work.chunks_mut(column).as_flattened_mut()[m..].fill(T::ZERO);
        copy_scaled(work.row(column), columns.row(column), scales[column]);
    }
    let mut reflectors = Reflectors::new(k, m, 0)?;
    for block in runs(k, BLOCK) {
        reflect_block(&mut work, block.clone(), &mut reflectors)?;
        reflectors.apply_block(block.clone(), true, work.view_mut().split_rows(block.end).1)?;
    }
    for (column, scale) in scales.into_iter().enumerate() {
        let (above, below) = triangle.row(column).split_at_mut(k.min(column + 1));
        copy_scaled(above, work.row(column), 1.0 / scale);
        below.fill(T::ZERO);
    }
    Ok(reflectors)
}

/// Makes the reflectors of a `block` of columns, and applies them within it.
fn reflect_block<T: Scalar>(work: &mut MatBuf<T>, block: Range<usize>, reflectors: &mut Reflectors<T>) -> Result {
    if block.len() <= UNBLOCKED {
        for column in block.clone() {
            (block.start..column).for_each(|earlier| reflectors.reflect(earlier, work.chunks_mut(column)));
            work.row(column)[column] = T::real(reflectors.make(column, work.row(column)));
        }
        return Ok(());
    }
    let half = block.start + middle(block.len());
    let len = work.view().columns();
    reflect_block(work, block.start..half, reflectors)?;
    reflectors.apply_block(block.start..half, true, work.view_mut().part(half..block.end, 0..len))?;
    reflect_block(work, half..block.end, reflectors)
}
