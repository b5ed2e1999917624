//! Symmetric tridiagonal matrices.

use gannet_kernels::{Error, Result};

use super::basis::Basis;
use super::secular::{self, Poles};
use super::{Band, NEGLIGIBLE, ascending, rotate, solve_halves};
use crate::matrix::{MatBuf, MatMut};
use crate::scalar::{largest, normalising};

/// Up to this size, rotations beat dividing further.
const UNDIVIDED: usize = 16;
/// The implicit QL method takes about two steps for an eigenvalue, and never nearly this many.
const MOST_STEPS: usize = 100;

/// Replaces the diagonal by the eigenvalues.
pub(crate) fn values(band: &mut Band) -> Result {
    diagonalise(&mut band.diagonal, &mut band.beside, None)
}

/// [`values`], which also returns the eigenvector of each.
pub(crate) fn decompose(band: &mut Band) -> Result<MatBuf<f64>> {
    let mut vectors = MatBuf::identity(band.diagonal.len())?;
    divide((&mut band.diagonal, &mut band.beside, vectors.view_mut()))?;
    Ok(vectors)
}

/// A diagonal, what is beside it, and the vectors, which start as the identity.
type Problem<'a> = (&'a mut [f64], &'a mut [f64], MatMut<'a, f64>);

fn divide((diagonal, beside, mut vectors): Problem) -> Result {
    let (n, half) = (diagonal.len(), diagonal.len() / 2);
    if n <= UNDIVIDED {
        return diagonalise(diagonal, beside, Some(vectors));
    }
    // What joins the halves is `z zᵀ`, for a `z` with only two elements.
    let link = std::mem::take(&mut beside[half - 1]);
    diagonal[half - 1..=half].iter_mut().for_each(|value| *value -= link.abs());
    let (first, second) = diagonal.split_at_mut(half);
    let (first_beside, second_beside) = beside.split_at_mut(half);
    let [first_vectors, _, _, second_vectors] = vectors.reborrow().quarters(half);
    solve_halves(n, [(first, first_beside, first_vectors), (second, second_beside, second_vectors)], divide)?;

    let scale = normalising(largest(diagonal).max(link.abs()));
    let root = (link.abs() * scale).sqrt();
    let along =
        |row| if row < half { root * vectors.row(row)[half - 1] } else { root.copysign(link) * vectors.row(row)[half] };
    let mut z: Vec<_> = (0..n).map(along).collect();
    diagonal.iter_mut().for_each(|value| *value *= scale);
    let mut basis = Basis::new(vectors, half);
    let kept = deflate(diagonal, &mut z, root, &mut basis);
    if !kept.is_empty() {
        let [poles, z] = [&*diagonal, &z].map(|all| kept.iter().map(|&index| all[index]).collect::<Vec<_>>());
        let (roots, mut weights) = secular::solve(Poles { values: &poles, squared: false }, &z)?;
        secular::normalise(&mut weights);
        basis.combine(&kept, weights.view())?;
        kept.iter().zip(roots).for_each(|(&index, root)| diagonal[index] = root);
    }
    diagonal.iter_mut().for_each(|value| *value /= scale);
    Ok(())
}

/// The positions that adding `z zᵀ` changes, in ascending order. Of poles that nearly coincide, one is left to take the
/// whole of their part of `z`, which is about `length` long.
fn deflate(poles: &mut [f64], z: &mut [f64], length: f64, basis: &mut Basis) -> Vec<usize> {
    let mut kept = Vec::<usize>::with_capacity(poles.len());
    for index in ascending(poles) {
        if z[index].abs() * length <= NEGLIGIBLE {
            continue;
        }
        if let Some(&before) = kept.last() {
            let both = (z[index] * z[index] + z[before] * z[before]).sqrt();
            let cos = z[index] / both;
            let sin = z[before] / both;
            let gap = poles[index] - poles[before];
            if (gap * cos * sin).abs() <= NEGLIGIBLE {
                basis.rotate([index, before], cos, sin);
                (z[index], poles[index], poles[before]) =
                    (both, poles[index] - gap * sin * sin, poles[before] + gap * sin * sin);
                kept.pop();
            }
        }
        kept.push(index);
    }
    kept
}

/// The implicit QL method with Wilkinson's shift. It applies its rotations to `vectors`.
pub(super) fn diagonalise(diagonal: &mut [f64], beside: &mut [f64], mut vectors: Option<MatMut<f64>>) -> Result {
    let n = diagonal.len();
    let scale = normalising(largest(diagonal).max(largest(beside)));
    diagonal.iter_mut().chain(&mut *beside).for_each(|value| *value *= scale);
    for first in 0..n {
        for step in 0.. {
            // A shift cannot tell apart what differs by less than the rounding of the diagonal.
            let rounding = |at: usize| (diagonal[at].abs() + diagonal[at + 1].abs()).max(0.5) * f64::EPSILON / 2.0;
            let last = (first..n - 1).find(|&at| beside[at].abs() <= rounding(at)).unwrap_or(n - 1);
            if last == first {
                break;
            }
            if step == MOST_STEPS {
                return Err(Error::Domain("the eigenvalues did not converge"));
            }
            chase(&mut diagonal[first..=last], &mut beside[first..=last], |at, cos, sin| {
                if let Some(vectors) = &mut vectors {
                    rotate(vectors.two_rows(first + at + 1, first + at), cos, sin);
                }
            });
        }
    }
    diagonal.iter_mut().for_each(|value| *value /= scale);
    Ok(())
}

/// One step on a block that does not split: rotations of neighbours, from the last up, each of which `rotated` is told.
fn chase(diagonal: &mut [f64], beside: &mut [f64], mut rotated: impl FnMut(usize, f64, f64)) {
    let last = diagonal.len() - 1;
    let ratio = (diagonal[1] - diagonal[0]) / (2.0 * beside[0]);
    let shift = diagonal[0] - beside[0] / (ratio + (ratio * ratio + 1.0).sqrt().copysign(ratio));
    let mut pivot = diagonal[last] - shift;
    let mut cos = 1.0;
    let mut sin = 1.0;
    let mut moved = 0.0;
    for at in (0..last).rev() {
        let (bulge, coupling) = (sin * beside[at], cos * beside[at]);
        let squares = bulge * bulge + pivot * pivot;
        let length = if squares > f64::MIN_POSITIVE / f64::EPSILON { squares.sqrt() } else { bulge.hypot(pivot) };
        beside[at + 1] = length;
        if length == 0.0 {
            diagonal[at + 1] -= moved;
            beside[last] = 0.0;
            return;
        }
        (cos, sin) = (pivot / length, bulge / length);
        let lower = diagonal[at + 1] - moved;
        let mixed = (diagonal[at] - lower) * sin + 2.0 * cos * coupling;
        moved = sin * mixed;
        diagonal[at + 1] = lower + moved;
        pivot = cos * mixed - coupling;
        rotated(at, cos, sin);
    }
    diagonal[0] -= moved;
    (beside[0], beside[last]) = (pivot, 0.0);
}
