//! Pairs of sums over the same axes, each pair in one pass.

use gannet_base::Lengths;
use gannet_kernels::buffer::Scratch;
use gannet_kernels::fused::moments;
use gannet_kernels::reduce::Fold;
use gannet_kernels::{self as kernels, ArrayMut, ArrayRef, Dims, Layout};
use smallvec::smallvec;

use crate::apply::apply_multi;
use crate::kernel::Kernel;
use crate::op::{Op, Spec, Specs};
use crate::ops::{Reduction, is_set};
use crate::{Result, Tensor};

/// From `x` alone, its mean and population variance. From `x`, weights of its shape and centres of the outputs', the
/// sums of the weights and of `weights * (x - centres)`. The axes stay.
#[derive(Debug, Clone, PartialEq)]
struct Moments {
    name: &'static str,
    /// The order in memory in which the kernel takes `x`. The summed axes are neighbours in it.
    order: Dims,
    axes: u8,
}

fn listed(axes: u8) -> Vec<isize> {
    (0..u8::BITS as isize).filter(|&axis| is_set(axes, axis as usize)).collect()
}

impl Moments {
    /// The op for the longest run of `axes` in the memory of `x`, and the axes that are left.
    fn over_part_of(name: &'static str, x: &Tensor, axes: u8) -> (Self, Vec<isize>) {
        let order = x.layout().memory_order();
        let is_summed = |axis: usize| is_set(axes, axis);
        let runs = order.chunk_by(|&a, &b| is_summed(a) == is_summed(b)).filter(|run| is_summed(run[0]));
        let longest = runs.max_by_key(|run| run.iter().map(|&axis| x.sizes()[axis]).product::<usize>());
        let own = longest.unwrap_or_default().iter().fold(0, |bits, axis| bits | 1 << axis);
        (Self { name, order, axes: own }, listed(axes & !own))
    }

    fn sum(&self) -> Reduction {
        Reduction { fold: Fold::Sum, axes: self.axes, keepdims: true }
    }

    /// How many elements of `shape` the axes before the summed ones span in memory, those axes, and the ones after.
    fn outer_summed_inner(&self, shape: &[usize]) -> [usize; 3] {
        let [mut outer, mut summed, mut inner] = [1; 3];
        let mut has_reached_summed = false;
        for &axis in &self.order {
            if is_set(self.axes, axis) {
                has_reached_summed = true;
                summed *= shape[axis];
            } else if has_reached_summed {
                inner *= shape[axis];
            } else {
                outer *= shape[axis];
            }
        }
        [outer, summed, inner]
    }

    fn definition(&self, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        let x = inputs[0];
        let summed = listed(self.axes);
        let axes = Some(&summed[..]);
        let &[_, weights, centres] = inputs else { return Ok(vec![x.mean(axes, true)?, x.plain_variance(&summed)?]) };
        let terms = formula!("weighted_sums", |x, centre, weight| weight * (x - centre));
        Ok(vec![weights.sum(axes, true)?, terms.apply(&[x, centres, weights], &[], x.dtype())?.sum(axes, true)?])
    }
}

/// The mean and the population variance over `axes`, one bit each, which stay. `x` is `F32` or `F64` and not empty.
pub(super) fn mean_and_variance(name: &'static str, x: &Tensor, axes: u8) -> Result<[Tensor; 2]> {
    if axes == 0 {
        return Ok([x.clone(), x.splat_like(0.0)?]);
    }
    let (op, rest) = Moments::over_part_of(name, x, axes);
    let parts = apply_multi(op, &[x])?;
    if rest.is_empty() { Ok([parts[0].clone(), parts[1].clone()]) } else { merged([&parts[0], &parts[1]], &rest) }
}

/// The mean and the variance of a whole, from those of its equal parts along `axes`.
pub(super) fn merged([means, variances]: [&Tensor; 2], axes: &[isize]) -> Result<[Tensor; 2]> {
    Ok([means.mean(Some(axes), true)?, variances.mean(Some(axes), true)?.add(&means.plain_variance(axes)?)?])
}

/// The sums over `axes` of `weights`, and of `weights * (x - centres)`. The centres have the shape of the results.
pub(super) fn weighted_sums(name: &'static str, [x, weights, centres]: [&Tensor; 3], axes: u8) -> Result<[Tensor; 2]> {
    if axes == 0 {
        return Ok([weights.clone(), weights.mul(&x.sub(centres)?)?]);
    }
    let (op, rest) = Moments::over_part_of(name, x, axes);
    let parts = apply_multi(op, &[x, weights, centres])?;
    let whole = |part: &Tensor| if rest.is_empty() { Ok(part.clone()) } else { part.sum(Some(&rest), true) };
    Ok([whole(&parts[0])?, whole(&parts[1])?])
}

impl Op for Moments {
    fn name(&self) -> &'static str {
        self.name
    }

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }

    fn shape(&self, _: usize, inputs: &[Lengths]) -> Option<Lengths> {
        self.sum().shape(0, inputs)
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Option<Result<Vec<Tensor>>> {
        Some(self.definition(inputs))
    }
}

// SAFETY: it promises nothing but to write its own outputs alone.
unsafe impl Kernel for Moments {
    fn relayout(&self, index: usize, input: &Layout) -> Option<Layout> {
        let is_ready = index == 2 || input.permute(&self.order).is_contiguous();
        if is_ready { None } else { Layout::ordered(input.shape(), &self.order) }
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        let kept = |(axis, &len): (usize, &usize)| if is_set(self.axes, axis) { 1 } else { len };
        let shape: Dims = inputs[0].shape().iter().enumerate().map(kept).collect();
        let layout = Layout::ordered(&shape, &self.order).expect("it is no larger than the input");
        Ok(smallvec![Spec::new(inputs[0].dtype, layout); 2])
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        let (x, [first, second]) = (inputs[0], outputs) else { unreachable!("there are two outputs") };
        let shape = self.outer_summed_inner(x.shape());
        let &[_, weights, centres] = inputs else {
            return moments::mean_and_variance(x, shape, [first.reborrow(), second.reborrow()]);
        };
        let layout = first.layout().packed_in_order();
        let mut scratch = Scratch::<u8>::new(layout.numel() * x.dtype().size_of())?;
        kernels::copy::copy(centres, ArrayMut::new(&mut scratch, x.dtype(), &layout))?;
        let centres = ArrayRef::new(&scratch, x.dtype(), &layout);
        moments::weighted_sums(x, [weights, centres], shape, [first.reborrow(), second.reborrow()])
    }
}

#[cfg(test)]
mod tests {
    use gannet_kernels::settings::{Isa, with_isa, with_threads};

    use super::*;
    use crate::{Dtype, Generator};

    #[test]
    fn both_pairs_match_their_definitions_far_from_zero() -> Result<()> {
        let generator = Generator::new(0);
        for shape in [[1, 1, 1], [3, 37, 1], [2, 9001, 1], [2, 700, 19], [1, 70, 530]] {
            let x = generator.normal(&shape, 1000.0, 1.0, Dtype::F32)?;
            let weights = generator.normal(&shape, 0.0, 1.0, Dtype::F32)?;
            let centres = x.mean(Some(&[1]), true)?;
            let op = Moments::over_part_of("test", &x, 0b10).0;
            for inputs in [&[&x][..], &[&x, &weights, &centres]] {
                let wide = inputs.iter().map(|x| x.cast(Dtype::F64)).collect::<Result<Vec<_>>>()?;
                let expected = op.definition(&crate::autograd::refs(&wide))?;
                for (isa, side) in Isa::available().into_iter().flat_map(|isa| [(isa, 0), (isa, 1)]) {
                    let on = |threads| {
                        with_threads(threads, || apply_multi(op.clone(), inputs)?[side].cast(Dtype::F64)?.to_vec_f64())
                    };
                    let got = with_isa(isa, || on(1))?;
                    assert_eq!(got, with_isa(isa, || on(5))?);
                    for (got, expected) in got.into_iter().zip(expected[side].to_vec_f64()?) {
                        let size = if inputs.len() == 1 { expected.abs() } else { (shape[1] as f64).sqrt() };
                        assert!((got - expected).abs() <= 2e-6 * size, "{got} is not {expected} for {shape:?}");
                    }
                }
            }
        }
        Ok(())
    }
}
