//! Seeded chains of views, against index arithmetic on a plain list of positions.

use gannet::{Dtype, Generator, Result, Tensor, grad};
use gannet_core::ir::spec;
use gannet_kernels::Layout;

/// Seeded numbers.
struct Draws(std::vec::IntoIter<i64>);

impl Draws {
    fn below(&mut self, end: usize) -> usize {
        self.0.next().unwrap() as usize % end
    }
}

fn coordinates(mut flat: usize, shape: &[usize]) -> Vec<usize> {
    let mut index = vec![0; shape.len()];
    for axis in (0..shape.len()).rev() {
        (index[axis], flat) = (flat % shape[axis], flat / shape[axis]);
    }
    index
}

fn positions(layout: &Layout) -> Vec<usize> {
    let distance =
        |flat| coordinates(flat, layout.shape()).iter().zip(layout.strides()).map(|(&i, s)| i as isize * s).sum();
    (0..layout.numel()).map(|flat| layout.offset().wrapping_add_signed(distance(flat))).collect()
}

/// For each element of a view, in row-major order, its position in the tensor that the chain began with.
struct Model {
    shape: Vec<usize>,
    origins: Vec<usize>,
}

impl Model {
    /// The view of `shape` whose elements lie at `source(index)` in this one.
    fn viewed(&self, shape: Vec<usize>, source: impl Fn(Vec<usize>) -> Vec<usize>) -> Self {
        let flat = |index: Vec<usize>| index.iter().zip(&self.shape).fold(0, |flat, (i, len)| flat * len + i);
        let origins = (0..shape.iter().product()).map(|at| self.origins[flat(source(coordinates(at, &shape)))]);
        Self { origins: origins.collect(), shape }
    }
}

fn signed(values: &[usize]) -> Vec<isize> {
    values.iter().map(|&value| value as isize).collect()
}

/// Whether some strides under `shape` give these positions.
fn has_strides(shape: &[usize], wanted: &[usize]) -> bool {
    let stride = |axis: usize| match shape[axis] {
        1 => 0,
        _ => wanted[shape[axis + 1..].iter().product::<usize>()] as isize - wanted[0] as isize,
    };
    let strides: Vec<_> = (0..shape.len()).map(stride).collect();
    Layout::strided(shape, &strides, wanted[0]).is_some_and(|layout| positions(&layout) == wanted)
}

fn random_view(x: &Tensor, model: &Model, draws: &mut Draws) -> Result<(Tensor, Model)> {
    let (rank, mut shape) = (x.rank(), model.shape.clone());
    let axis = draws.below(rank);
    Ok(match draws.below(8) {
        0 | 1 => {
            let mut order: Vec<_> = (0..rank).collect();
            (1..rank).for_each(|last| order.swap(last, draws.below(last + 1)));
            let source =
                |index: Vec<usize>| (0..rank).map(|old| index[order.iter().position(|&a| a == old).unwrap()]).collect();
            (x.permute(&signed(&order))?, model.viewed(order.iter().map(|&axis| shape[axis]).collect(), source))
        }
        2 | 3 => {
            let (skipped, step) = (draws.below(shape[axis].div_ceil(3)), [1isize, 1, 2, 3, -1, -2][draws.below(6)]);
            let start = (if step > 0 { skipped } else { shape[axis] - 1 - skipped }) as isize;
            let mut ranges = vec![(None, None, None); axis];
            ranges.push((Some(start), None, Some(step)));
            shape[axis] = (shape[axis] - skipped).div_ceil(step.unsigned_abs());
            let source = |mut index: Vec<usize>| {
                index[axis] = (start + index[axis] as isize * step) as usize;
                index
            };
            (x.slice(&ranges)?, model.viewed(shape, source))
        }
        4 if rank < 6 && x.numel() < 300 => {
            shape.insert(axis, 2);
            let source = |index: Vec<usize>| [&index[..axis], &index[axis + 1..]].concat();
            (x.unsqueeze(axis as isize)?.broadcast_to(&shape)?, model.viewed(shape, source))
        }
        5 if rank > 2 => {
            let columns = shape.pop().unwrap();
            shape[rank - 2] = shape[rank - 2].min(columns);
            (x.diagonal(0)?, model.viewed(shape, |index| [&index[..], &index[rank - 2..]].concat()))
        }
        _ => {
            let (mut left, mut shape) = (x.numel(), Vec::new());
            for _ in 0..draws.below(5) {
                let divisors: Vec<_> = (1..=left.min(12)).filter(|&divisor| left.is_multiple_of(divisor)).collect();
                shape.push(divisors[draws.below(divisors.len())]);
                left /= shape[shape.len() - 1];
            }
            shape.push(left);
            let layout = spec(x).layout;
            let is_view = layout.reshape(&shape).is_some();
            assert_eq!(is_view, has_strides(&shape, &positions(&layout)), "{layout:?} as {shape:?}");
            (x.reshape(&signed(&shape))?, Model { shape, origins: model.origins.clone() })
        }
    })
}

fn check_layout(layout: &Layout) {
    let (addressed, packed) = (positions(layout), layout.packed());
    let is_run = |positions: &[usize]| positions.windows(2).all(|pair| pair[1] == pair[0] + 1);
    assert_eq!(layout.is_contiguous(), is_run(&addressed), "{layout:?}");
    assert_eq!(layout.extent(), addressed.iter().max().unwrap() + 1, "{layout:?}");
    assert!((0..layout.numel()).all(|at| layout.offset().wrapping_add_signed(layout.distance(at)) == addressed[at]));
    let mut sorted = addressed.clone();
    sorted.sort_unstable();
    assert_eq!(layout.is_broadcast(), sorted.windows(2).any(|pair| pair[0] == pair[1]), "{layout:?}");
    assert_eq!(layout.is_dense(), is_run(&sorted) && sorted[0] == layout.offset(), "{layout:?}");

    let [alone] = Layout::merge_axes([layout]);
    assert!(positions(&alone) == addressed && (alone.rank() == 1 || !layout.is_contiguous()), "{layout:?}");
    for other in [packed, layout.packed_in_order()] {
        let merged = Layout::merge_axes([layout, &other]);
        assert_eq!(merged[0].shape(), merged[1].shape());
        assert_eq!(merged.each_ref().map(positions), [addressed.clone(), positions(&other)], "{layout:?}");
    }
}

#[test]
fn chains_of_views_follow_index_arithmetic() -> Result<()> {
    for seed in 0..600 {
        let mut draws = Draws(Generator::new(seed).integers(&[200], 0, 1 << 30)?.to_vec()?.into_iter());
        let shape: Vec<usize> = (0..=draws.below(4)).map(|_| 1 + draws.below(6)).collect();
        let numel: usize = shape.iter().product();
        let base = Tensor::arange(0.0, numel as f64, 1.0, Dtype::F64)?.reshape(&signed(&shape))?.with_requires_grad();
        let (mut x, mut model) = (base.clone(), Model { shape, origins: (0..numel).collect() });
        let (mut loss, mut slopes) = (Tensor::scalar(0.0)?.with_requires_grad(), vec![0.0; numel]);
        for _ in 0..7 {
            (x, model) = random_view(&x, &model, &mut draws)?;
            let origins: Vec<_> = x.to_vec::<f64>()?.into_iter().map(|value| value as usize).collect();
            assert_eq!((x.shape(), &origins), (&model.shape[..], &model.origins), "seed {seed}");
            check_layout(&spec(&x).layout);
            if draws.below(3) == 0 {
                let weights = Tensor::arange(1.0, 1.0 + x.numel() as f64, 1.0, Dtype::F64)?;
                loss = loss.add(&x.mul(&weights.reshape(&signed(x.shape()))?)?.sum(None, false)?)?;
                (1..).zip(origins).for_each(|(weight, origin)| slopes[origin] += f64::from(weight));
            }
        }
        assert_eq!(grad(&loss, &[&base])?[0].to_vec::<f64>()?, slopes, "seed {seed}");
    }
    Ok(())
}
