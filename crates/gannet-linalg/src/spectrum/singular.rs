//! Upper bidiagonal matrices. Each is taken to have one more column than rows, so that its halves have that shape too.

use gannet_kernels::Result;

use super::basis::Basis;
use super::secular::{self, Poles};
use super::symmetric::diagonalise;
use super::{Band, NEGLIGIBLE, ascending, solve_halves};
use crate::matrix::{MatBuf, MatMut};
use crate::scalar::{largest, normalising};

/// Replaces the diagonal by the singular values.
pub(crate) fn values(band: &mut Band) -> Result {
    // They and their negatives are the eigenvalues of a matrix of zeros with the whole band beside its diagonal.
    let mut beside: Vec<_> = band.diagonal.iter().zip(&band.beside).flat_map(|(&a, &b)| [a, b]).collect();
    let mut both = vec![0.0; beside.len()];
    diagonalise(&mut both, &mut beside, None)?;
    band.diagonal = ascending(&both)[both.len() / 2..].iter().map(|&index| both[index].abs()).collect();
    Ok(())
}

/// [`values`], which also returns the left and the right vector of each. The right ones end in a further zero.
pub(crate) fn decompose(band: &mut Band) -> Result<[MatBuf<f64>; 2]> {
    let n = band.diagonal.len();
    let (mut left, mut right) = (MatBuf::identity(n)?, MatBuf::identity(n + 1)?);
    divide(Problem {
        diagonal: &mut band.diagonal,
        beside: &band.beside,
        left: left.view_mut(),
        right: right.view_mut(),
    })?;
    Ok([left, right])
}

/// The vectors start as identities. The last of the right ones ends as that which the matrix maps to zero.
struct Problem<'a> {
    diagonal: &'a mut [f64],
    beside: &'a [f64],
    left: MatMut<'a, f64>,
    right: MatMut<'a, f64>,
}

impl Problem<'_> {
    /// The rows before `middle`, and those after it.
    fn halves(&mut self, middle: usize) -> [Problem<'_>; 2] {
        let (first, second) = self.diagonal.split_at_mut(middle);
        let [first_left, _, _, second_left] = self.left.reborrow().quarters(middle + 1);
        let [first_right, _, _, second_right] = self.right.reborrow().quarters(middle + 1);
        [
            Problem {
                diagonal: first,
                beside: &self.beside[..middle],
                left: first_left.part(0..middle, 0..middle),
                right: first_right,
            },
            Problem {
                diagonal: &mut second[1..],
                beside: &self.beside[middle + 1..],
                left: second_left,
                right: second_right,
            },
        ]
    }
}

fn divide(mut problem: Problem) -> Result {
    let (n, middle) = (problem.diagonal.len(), problem.diagonal.len() / 2);
    if n == 0 {
        return Ok(());
    }
    solve_halves(n, problem.halves(middle), divide)?;

    // In the vectors of the halves, the matrix is diagonal but for its middle row, which is `z`.
    let Problem { diagonal, beside, left, mut right } = problem;
    let size = largest(diagonal).max(beside[middle].abs());
    if size == 0.0 {
        return Ok(());
    }
    let scale = normalising(size);
    diagonal.iter_mut().for_each(|value| *value *= scale);
    let ends = [std::mem::take(&mut diagonal[middle]), beside[middle] * scale];
    let along =
        |row| if row <= middle { ends[0] * right.row(row)[middle] } else { ends[1] * right.row(row)[middle + 1] };
    let mut z: Vec<_> = (0..=n).map(along).collect();
    let mut bases = [left, right].map(|vectors| Basis::new(vectors, middle + 1));

    // Of the two vectors that the halves map to zero, one combination still is.
    let both = z[middle].hypot(z[n]);
    if both > f64::MIN_POSITIVE / f64::EPSILON {
        bases[1].rotate([middle, n], z[middle] / both, z[n] / both);
    }
    z[middle] = both;
    let kept = deflate(diagonal, &mut z, middle, &mut bases);
    merge(diagonal, &z, &kept, bases)?;
    diagonal.iter_mut().for_each(|value| *value /= scale);
    Ok(())
}

/// The positions that the `middle` row couples, in ascending order, with its own first.
fn deflate(poles: &[f64], z: &mut [f64], middle: usize, bases: &mut [Basis; 2]) -> Vec<usize> {
    let mut kept = vec![middle];
    for index in ascending(poles) {
        if index == middle || z[index].abs() <= NEGLIGIBLE {
            continue;
        }
        let before = kept[kept.len() - 1];
        if before != middle && poles[index] - poles[before] <= NEGLIGIBLE {
            let both = z[index].hypot(z[before]);
            bases.iter_mut().for_each(|basis| basis.rotate([index, before], z[index] / both, z[before] / both));
            z[index] = both;
            kept.pop();
        }
        kept.push(index);
    }
    kept
}

fn merge(diagonal: &mut [f64], z: &[f64], kept: &[usize], [left, right]: [Basis; 2]) -> Result {
    if let &[middle] = kept {
        diagonal[middle] = z[middle];
        return Ok(());
    }
    let [mut poles, mut z] = [&*diagonal, z].map(|all| kept.iter().map(|&index| all[index]).collect::<Vec<_>>());
    // The middle row cannot be dropped, so what is negligible about it is raised instead.
    (z[0], poles[1]) = (z[0].max(NEGLIGIBLE / 2.0), poles[1].max(NEGLIGIBLE / 2.0));
    let (roots, mut of_right) = secular::solve(Poles { values: &poles, squared: true }, &z)?;
    let mut of_left = MatBuf::zeroed([kept.len(); 2])?;
    for (row, (&index, root)) in kept.iter().zip(roots).enumerate() {
        diagonal[index] = root;
        let weights = of_left.row(row);
        weights.iter_mut().zip(of_right.row(row)).zip(&poles).for_each(|((slot, weight), pole)| *slot = *weight * pole);
        weights[0] = -1.0;
    }
    for (basis, mut weights) in [(left, of_left), (right, of_right)] {
        secular::normalise(&mut weights);
        basis.combine(kept, weights.view())?;
    }
    Ok(())
}
