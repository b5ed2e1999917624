//! Reading a matrix that should equal its conjugate transpose.

use std::sync::atomic::{AtomicU64, Ordering};

use gannet_kernels::Result;

use crate::Status;
use crate::batch::for_parts;
use crate::matrix::{Mat, MatMut};
use crate::scalar::{CHUNK, Scalar, largest};

/// A matrix is far from symmetric if mirrored elements differ by more than this share of the largest. Products that were
/// rounded to half floats stay within it.
const TOLERANCE: f64 = 0.02;
/// Smaller matrices are read by one thread.
const SHARED_FROM: usize = 128;

/// The status of a matrix, given its largest element and the largest difference of mirrored ones.
#[inline(always)]
pub(crate) fn status_of(largest: f64, asymmetry: f64) -> Status {
    if !largest.is_finite() {
        Status::NotFinite
    } else if asymmetry > TOLERANCE * largest {
        Status::Asymmetric
    } else {
        Status::Fine
    }
}

/// Writes the columns of `(a + aᴴ) / 2` to the rows of `out`, each from the chunk of its diagonal element on. Returns the
/// status of `a`, and the size of its largest element.
pub(crate) fn hermitian_part<T: Scalar>(a: Mat<T>, mut out: MatMut<T>) -> Result<(Status, f64)> {
    let mut bands = Vec::new();
    for first in (0..a.rows()).step_by(CHUNK) {
        let (band, rest) = out.split_rows(CHUNK.min(a.rows() - first));
        bands.push((first, band));
        out = rest;
    }
    // The bits of sizes are in their order.
    let (size, asymmetry) = (AtomicU64::new(0), AtomicU64::new(0));
    let read = |(first, mut band): (usize, MatMut<T>)| {
        let rows = first..first + band.rows();
        asymmetry.fetch_max(mirror(a, first, &mut band).to_bits(), Ordering::Relaxed);
        for row in rows {
            size.fetch_max(largest(a.row(row)).to_bits(), Ordering::Relaxed);
        }
        Ok(())
    };
    if a.rows() < SHARED_FROM {
        bands.into_iter().try_for_each(read)?;
    } else {
        for_parts(bands, read)?;
    }
    let [size, asymmetry] = [size, asymmetry].map(|bits| f64::from_bits(bits.into_inner()));
    Ok((status_of(size, asymmetry), size))
}

vectorised! {
    /// Fills the rows from `first` on that `band` has, and returns the largest difference of mirrored elements in them.
    fn mirror<T: Scalar>(a: Mat<T>, first: usize, band: &mut MatMut<T>) -> f64 {
        let n = a.rows();
        let half = T::real(0.5);
        let (mut tile, mut differences) = ([[T::ZERO; CHUNK]; CHUNK], [0.0; CHUNK]);
        for start in (first..n).step_by(CHUNK) {
            let width = CHUNK.min(n - start);
            for lane in 0..width {
                for (row, &value) in tile.iter_mut().zip(&a.row(start + lane)[first..][..band.rows()]) {
                    row[lane] = value;
                }
            }
            for (row, below) in tile.iter().enumerate().take(band.rows()) {
                let (above, out) = (&a.row(first + row)[start..][..width], &mut band.row(row)[start..][..width]);
                for lane in 0..width {
                    out[lane] = below[lane] * half + above[lane].conj() * half;
                    let difference = (below[lane] - above[lane].conj()).size();
                    differences[lane] = if difference > differences[lane] { difference } else { differences[lane] };
                }
            }
        }
        differences.into_iter().fold(0.0, f64::max)
    }
}
