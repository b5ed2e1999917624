//! Every op under `compile`, `vmap` and the NaN check.

use conformance::array::{Array, Layout, Number};
use conformance::compare::{Tolerance, precision};
use conformance::evaluate::{at, chosen, owned, refs, replaced};
use conformance::sample::Random;
use gannet::{Dtype, ErrorKind, Result, Tensor, compile, vjp, vmap, with_nan_check};

use crate::derivatives::second_order;
use crate::point::{Check, Point, for_large, for_small, has_nan};

fn check_compiled(point: &Point, variants: &[(Dtype, Layout)]) -> Check {
    let point = point.coarse();
    let oracle = point.outcome(Layout::Packed)?;
    for &(dtype, layout) in variants {
        let point = Point { compiled: true, ..point.stored(dtype) };
        at(format_args!("{dtype}, {layout:?}"), point.matches(point.outcome(layout), &oracle))?;
    }
    Ok(())
}

#[test]
fn compiled_code_matches_eager_code() {
    let variants = [(Dtype::F64, Layout::Packed), (Dtype::F32, Layout::ChannelsLast), (Dtype::BF16, Layout::Strided)];
    for_small(|point| check_compiled(point, &variants));
    for_large(|point| if point.record.is_elementwise { Ok(()) } else { check_compiled(point, &variants[1..2]) });
    for_small(|point| {
        let found = second_order(&Point { compiled: true, ..point.clone() }, Layout::Permuted)?.1;
        let tolerance = Tolerance::Scaled(precision(point.dtype));
        Ok(point.agree("Hessian product", &found, &second_order(point, Layout::Packed)?.1, tolerance)?)
    });
}

fn present(point: &Point) -> Vec<usize> {
    (0..point.args.len()).filter(|&index| point.args[index].is_some()).collect()
}

/// The outputs for `inputs`, which are the point's arguments, followed by the gradients under `cotangent`.
fn step(point: &Point, inputs: &[Tensor], cotangent: Option<&Tensor>) -> Result<Vec<Tensor>> {
    let (args, varied) = (replaced(&vec![None; point.args.len()], &present(point), inputs), point.varied());
    let mut results = point.trial(&args).call(&args)?;
    if let Some(cotangent) = cotangent {
        let first = |x: &[&Tensor]| Ok(point.trial(&args).call(&replaced(&args, &varied, &owned(x)))?[..1].to_vec());
        results.extend(vjp(first, &refs(&chosen(&args, &varied)), &[cotangent])?.1);
    }
    Ok(results)
}

fn cotangent(point: &Point) -> Result<Option<Tensor>> {
    point.cotangent(&point.outputs()?).map(|cotangent| cotangent.tensor(Layout::Packed)).transpose()
}

/// The point's arguments with other values.
fn redrawn(point: &Point, seed: u64) -> Result<Vec<Tensor>> {
    let args = point.sample.draw(point.dtype, point.record.domain, &mut Random(seed));
    args.iter().flatten().map(|arg| arg.tensor(Layout::Packed)).collect()
}

fn same_results(point: &Point, found: &[Tensor], expected: &[Tensor]) -> Check {
    let read = |tensors: &[Tensor]| tensors.iter().map(Array::of).collect::<Result<Vec<_>>>();
    let share = found.iter().map(|result| precision(result.dtype())).fold(0.0, f64::max);
    Ok(point.agree("result", &read(found)?, &read(expected)?, Tolerance::Scaled(share))?)
}

#[test]
fn one_plan_serves_any_values() {
    for_small(|point| {
        if point.record.data_dependent || point.record.is_random {
            return Ok(());
        }
        let cotangent = cotangent(point)?;
        let compiled = compile(|inputs| step(point, &owned(inputs), cotangent.as_ref()));
        compiled.plan(&refs(&redrawn(point, 0)?))?;
        (0..3).try_for_each(|seed| {
            let inputs = redrawn(point, seed)?;
            same_results(point, &compiled.call(&refs(&inputs))?, &step(point, &inputs, cotangent.as_ref())?)
        })
    });
}

#[test]
fn vmap_matches_a_loop() {
    for_small(|point| {
        if point.record.data_dependent || point.record.is_random {
            return Ok(());
        }
        let (cotangent, count) = (cotangent(point)?, present(point).len());
        let examples = (0..3).map(|seed| redrawn(point, seed)).collect::<Result<Vec<_>>>()?;
        let column = |rows: &[Vec<Tensor>], index: usize, axis| {
            Tensor::stack(&rows.iter().map(|row| &row[index]).collect::<Vec<_>>(), axis)
        };
        // All inputs are mapped, and then each alone.
        for only in [None].into_iter().chain((0..count).map(Some).filter(|_| count > 1)) {
            let axes: Vec<_> = (0..count).map(|index| only.is_none_or(|only| only == index).then_some(-1)).collect();
            let batch = |index: usize| match axes[index] {
                Some(axis) => column(&examples, index, axis),
                None => Ok(examples[0][index].clone()),
            };
            let alone = |example: usize| {
                let input = |index: usize| examples[if axes[index].is_some() { example } else { 0 }][index].clone();
                step(point, &(0..count).map(input).collect::<Vec<_>>(), cotangent.as_ref())
            };
            let rows = (0..examples.len()).map(alone).collect::<Result<Vec<_>>>()?;
            let expected = (0..rows[0].len()).map(|index| column(&rows, index, 0)).collect::<Result<Vec<_>>>()?;
            let batch = (0..count).map(batch).collect::<Result<Vec<_>>>()?;
            let found = vmap(|inputs| step(point, &owned(inputs), cotangent.as_ref()), &refs(&batch), &axes);
            at(format_args!("{axes:?}"), same_results(point, &at("vmap", found)?, &expected))?;
        }
        Ok(())
    });
}

#[test]
fn the_nan_check_names_the_callers_line() {
    const INF: f64 = f64::INFINITY;
    for_small(|point| {
        let patterns: [&[f64]; 6] = [&[INF], &[-INF], &[INF, -INF], &[0.0], &[-7.0], &[0.0, INF, 1.0, -INF]];
        for (pattern, dtype) in patterns.into_iter().flat_map(|pattern| [(pattern, Dtype::F64), (pattern, Dtype::F16)])
        {
            let fill = |point: Point, index: usize| {
                let value = |position: usize| Number::Float(pattern[(position + index) % pattern.len()]);
                point.with_arg(index, |arg| arg.values = (0..arg.values.len()).map(value).collect())
            };
            let point = point.generic().into_iter().fold(point.stored(dtype), fill);
            let Ok(unchecked) = point.outcome(Layout::Packed) else { continue };
            let line = format!("conformance{0}src{0}ops{0}", std::path::MAIN_SEPARATOR);
            let checked = with_nan_check(|| {
                if has_nan(&unchecked.gradients) {
                    point.outcome(Layout::Packed).map(drop)
                } else {
                    point.outputs().map(drop)
                }
            });
            match (checked, has_nan(&unchecked.outputs) || has_nan(&unchecked.gradients)) {
                (Ok(()), false) => {}
                (Ok(()), true) => return Err(format!("{dtype}{pattern:?}: a NaN went unnoticed").into()),
                (Err(error), _) if error.kind() != ErrorKind::Domain => return Err(error.into()),
                // Weighting an infinite output makes a NaN of its own.
                (Err(error), true) if error.message().contains(&line) || error.message().contains("evaluate.rs") => {}
                (Err(error), made) => {
                    return Err(format!("{dtype}{pattern:?}, NaN in the results: {made}: {error}").into());
                }
            }
        }
        Ok(())
    });
}
