//! NaN, zeros, and axes of length 0 and 1.

use conformance::array::{Layout, Number};
use conformance::evaluate::{at, caught};
use conformance::sample::Random;
use gannet::{Dtype, ErrorKind, Tensor};
use gannet_kernels::settings::{Isa, with_isa};

use crate::derivatives::second_order;
use crate::point::{Check, LAYOUTS, Point, for_large, for_small, has_nan};

/// An element whose value matters to a float output must show in one when it is NaN.
fn check_nan(point: &Point, dtypes: &[Dtype], positions: usize) -> Check {
    let floats = |point: &Point| {
        point.outputs().map(|outputs| outputs.into_iter().filter(|output| output.dtype.is_float()).collect::<Vec<_>>())
    };
    let (mut random, (low, high)) = (Random::of(&point.sample.text), point.record.domain);
    let filled = |index: &usize| !point.arg(*index).values.is_empty() && !point.record.absorbs_nan;
    for index in point.generic().into_iter().filter(filled) {
        for position in (0..positions).map(|_| random.below(point.arg(index).values.len())) {
            let with = |value| point.with_arg(index, |arg| arg.values[position] = Number::Float(value));
            let (at_low, at_high) = (floats(&with(low))?, floats(&with(high))?);
            if at_low == at_high || point.record.data_dependent && at_low[0].shape != at_high[0].shape {
                continue;
            }
            for poisoned in dtypes.iter().map(|&dtype| with(f64::NAN).stored(dtype)) {
                for isa in Isa::available() {
                    if !has_nan(&with_isa(isa, || floats(&poisoned))?) {
                        let dtype = poisoned.dtype;
                        return Err(format!("{dtype}, {isa:?}: NaN at {position} of tensor {index} is lost").into());
                    }
                }
            }
        }
    }
    Ok(())
}

#[test]
fn nan_is_never_swallowed() {
    for_small(|point| check_nan(point, &[Dtype::F64, Dtype::F32, Dtype::BF16], 6));
    for_large(|point| check_nan(point, &[Dtype::F32], usize::from(!point.record.is_elementwise)));
}

#[test]
fn an_elementwise_output_that_is_not_chosen_makes_no_nan() {
    for_small(|point| {
        for value in [0.0, 1.0, -7.0, f64::INFINITY, f64::NAN].into_iter().filter(|_| point.record.is_elementwise) {
            let fill = |point: Point, index| point.with_arg(index, |arg| arg.values.fill(Number::Float(value)));
            let point = point.generic().into_iter().fold(point.clone(), fill);
            let args: Vec<_> = point.packed()?.iter().map(|arg| arg.as_ref().map(Tensor::with_requires_grad)).collect();
            let output = point.trial(&args).call(&args)?.remove(0);
            if !output.requires_grad() {
                continue;
            }
            let hidden = output.mask_fill(&Tensor::scalar(true)?, 1.0)?.sum(None, false)?;
            let tracked: Vec<_> = args.iter().flatten().filter(|arg| arg.requires_grad()).collect();
            for gradient in gannet::grad(&hidden, &tracked)? {
                if gradient.any(None, false)?.item::<bool>()? {
                    return Err(format!("a gradient is not zero where all inputs are {value}").into());
                }
            }
        }
        Ok(())
    });
}

/// The point with `new` in place of each of its lengths in turn, wherever that length occurs.
fn resized(point: &Point, new: usize) -> impl Iterator<Item = (String, Point)> {
    let mut lengths: Vec<usize> = point.args.iter().flatten().flat_map(|arg| arg.shape.clone()).collect();
    lengths.sort_unstable();
    lengths.dedup();
    lengths.retain(|&len| len != 1);
    lengths.into_iter().map(move |old| {
        let mut sample = point.sample.clone();
        let lengths = sample.args.iter_mut().flatten().flat_map(|arg| &mut arg.shape);
        lengths.filter(|len| **len == old).for_each(|len| *len = new);
        (format!("{new} in place of {old}"), Point::new(point.record, &sample, Dtype::F64).coarse())
    })
}

/// Shapes may no longer suit the attributes, so a refusal is fine; but what is accepted must be right.
fn check_resized(point: &Point) -> Check {
    let outputs = match point.outputs() {
        Err(error) if matches!(error.kind(), ErrorKind::Shape | ErrorKind::Index | ErrorKind::Domain) => {
            return if point.record.is_elementwise { Err(error.into()) } else { Ok(()) };
        }
        outputs => outputs?,
    };
    // A reference may rely on its samples' shapes.
    if let Ok(Some(Ok(reference))) = caught(|| point.reference()) {
        at("reference", point.matches_reference(&outputs, &reference))?;
    }
    let oracle = point.outcome(Layout::Packed)?;
    at("second derivative", second_order(point, Layout::Packed))?;
    for point in [Dtype::F32, Dtype::F16].map(|dtype| point.stored(dtype)) {
        for layout in LAYOUTS {
            at(format_args!("{}, {layout:?}", point.dtype), point.matches(point.outcome(layout), &oracle))?;
        }
    }
    Ok(())
}

#[test]
fn axes_may_have_length_one() {
    for_small(|point| Ok(resized(point, 1).try_for_each(|(stage, point)| at(stage, check_resized(&point)))?));
}

#[test]
fn tensors_may_be_empty() {
    for_small(|point| Ok(resized(point, 0).try_for_each(|(stage, point)| at(stage, check_resized(&point)))?));
}
