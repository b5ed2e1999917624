//! Every op survives being saved as ONNX and loaded again.

use std::sync::atomic::{AtomicUsize, Ordering};

use conformance::array::{Array, FLOATS, WHOLES};
use conformance::compare::{self, Tolerance, precision};
use conformance::evaluate::{at, refs};
use conformance::exports::Subject;
use conformance::networks;
use gannet::onnx::{Export, LoadOptions, Model};
use gannet::{Dtype, ErrorKind, Result, Tensor, Var, func, linalg};

use crate::point::{Check, for_small};

pub fn same(found: &[Tensor], expected: &[Tensor], share: f64) -> Check {
    if found.len() != expected.len() {
        return Err(format!("there are {} outputs, not {}", found.len(), expected.len()).into());
    }
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        let (found, expected) = (Array::of(found)?, Array::of(expected)?);
        let tolerance = if found.dtype.is_float() {
            Tolerance::Scaled(share.max(precision(found.dtype)))
        } else {
            Tolerance::Exact
        };
        let outcome = compare::same_kind(&found, expected.dtype, &expected.shape)
            .and_then(|()| compare::values(&found, expected.values.iter().copied().enumerate(), tolerance));
        at(format_args!("output {index}"), outcome)?;
    }
    Ok(())
}

fn reloaded(subject: &Subject) -> Result<Model> {
    Model::from_bytes(&subject.export().to_bytes()?, LoadOptions::default())
}

fn check(subject: &Subject, model: &Model, inputs: &[Tensor], share: f64) -> Check {
    let shapes: Vec<_> = inputs.iter().map(Tensor::shape).collect();
    let outcome = model
        .call(&refs(inputs))
        .map_err(Into::into)
        .and_then(|found| same(&found, &(subject.function)(&refs(inputs))?, share));
    Ok(at(format_args!("{} at {shapes:?}", subject.name), outcome)?)
}

#[test]
fn every_op_and_its_gradient_round_trips_in_every_dtype() {
    for_small(|point| {
        let variants =
            FLOATS.map(|dtype| (dtype, !point.record.loops)).into_iter().chain(WHOLES.map(|dtype| (dtype, false)));
        for (dtype, differentiates) in variants {
            let subject = Subject::of_op(point.record, &point.sample, dtype, differentiates)?;
            let (inputs, model) = (&subject.inputs[0], reloaded(&subject));
            match (subject.function)(&refs(inputs)) {
                Err(_) if !dtype.is_float() => {}
                // A shape that depends on values cannot be in a graph at all.
                _ if point.record.data_dependent
                    && model.as_ref().is_err_and(|error| error.kind() == ErrorKind::Graph) => {}
                Ok(outputs) if outputs.is_empty() => {}
                _ => check(&subject, &at(dtype, model)?, inputs, precision(dtype))?,
            }
        }
        Ok(())
    });
}

#[test]
fn a_named_dimension_is_right_at_other_lengths_or_is_refused() {
    let (tried, refused) = (AtomicUsize::new(0), AtomicUsize::new(0));
    for_small(|point| {
        // Elementwise ops share their rules for shapes, so a few stand for all.
        if point.record.is_elementwise && !["add", "where_cond", "betainc", "exp"].contains(&point.record.name) {
            return Ok(());
        }
        for differentiates in [false, true] {
            let subjects = Subject::of_op_at_any_length(point.record, &point.sample, differentiates)?;
            for subject in subjects.iter().filter(|subject| subject.inputs.len() > 2 && !point.record.data_dependent) {
                let counts = usize::from(!point.record.needs_lengths);
                tried.fetch_add(counts, Ordering::Relaxed);
                let bytes = match subject.export().to_bytes() {
                    Ok(bytes) => bytes,
                    Err(error) => {
                        eprintln!("{}: {error}", subject.name);
                        refused.fetch_add(counts, Ordering::Relaxed);
                        continue;
                    }
                };
                let model = Model::from_bytes(&bytes, LoadOptions::default())?;
                subject.inputs.iter().try_for_each(|inputs| check(subject, &model, inputs, precision(Dtype::F32)))?;
            }
        }
        Ok(())
    });
    let (tried, refused) = (tried.into_inner(), refused.into_inner());
    assert!(std::env::var_os("OP").is_some() || refused * 10 < tried, "{refused} of {tried} were refused");
}

#[test]
fn whole_models_run_at_other_sizes() -> Check {
    networks::all()?.iter().try_for_each(|subject| {
        let model = at(&subject.name, reloaded(subject))?;
        subject.inputs.iter().try_for_each(|inputs| check(subject, &model, inputs, 1e-5))
    })
}

#[test]
fn complex_inputs_weights_and_loops_are_exported_as_pairs() -> Check {
    let numbers = |shape: &[usize], seed| gannet::randn_f32(&[shape, &[2]].concat(), seed)?.view_as_complex();
    let (weight, x) = (Var::new(numbers(&[3, 3], 0)?), numbers(&[4, 3], 1)?);
    let function = |x: &[&Tensor]| {
        let step = |state: Tensor, row: Tensor| Ok((linalg::solve(&weight.get(), &state.add(&row)?)?, state.conj()?));
        let (last, all) = func::scan(step, numbers(&[3], 2)?, x[0], x[0].dim(0)?)?;
        Ok(vec![last, all.t()?])
    };
    let export = Export::function(function, &[&x]).name_dimension(0, 0, "steps");
    let (model, longer) = (Model::from_bytes(&export.to_bytes()?, LoadOptions::default())?, numbers(&[6, 3], 3)?);
    let expected = function(&[&longer])?.iter().map(Tensor::view_as_real).collect::<Result<Vec<_>>>()?;
    same(&model.call(&[&longer.view_as_real()?])?, &expected, 1e-5)
}

/// A file holds the factors of an elimination, but not the derivatives that gannet's own functions bring.
#[test]
fn an_imported_determinant_has_its_gradient() -> Check {
    let a = gannet::randn_f32(&[2, 4, 4], 0)?;
    let loss = |a: &Tensor| linalg::slogdet(a)?.1.sum(None, false)?.add(&linalg::inverse(a)?.sum(None, false)?);
    let model =
        Model::from_bytes(&Export::function(|x| Ok(vec![loss(x[0])?]), &[&a]).to_bytes()?, LoadOptions::default())?;
    let found = func::grad(|a| Ok(model.call(&[&a])?.remove(0)), &a)?;
    same(&[found], &[func::grad(|a| loss(&a), &a)?], 1e-4)
}
