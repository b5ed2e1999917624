//! Putting loaded tensors into a module.

use std::collections::BTreeMap;

use gannet_core::ir::{can_hold, transpose_hint};
use gannet_core::{Dtype, ErrorKind, Result, Var};
use gannet_nn::nn::Module;

use crate::file::Place;
use crate::weight::Weight;

/// Names shown of each kind of mismatch.
const SHOWN: usize = 8;

/// Pairs each `Var` with the tensor of its name, or reports all missing, unused and mis-shaped names together.
/// With `any_float`, a float fits a `Var` of another float dtype, and a complex tensor one of the other width.
///
/// A quantised matrix fits floats too, and is given as floats unless the `Var` can take it as it is.
pub(crate) fn pair(
    place: Place,
    module: &dyn Module,
    mut tensors: BTreeMap<String, Weight>,
    any_float: bool,
) -> Result<Vec<(String, Var, Weight)>> {
    let mut pairs = Vec::new();
    let mut missing = Vec::new();
    let mut unfit = Vec::new();
    for (name, default) in gannet_nn::defaults(module)? {
        tensors.entry(name).or_insert(Weight::Plain(default));
    }
    let resizable = gannet_nn::resizable(module);
    let quantizable = gannet_nn::quantizable(module);
    let mut any_transposed = false;
    for (name, var) in module.named_state() {
        let held = Weight::of(&var);
        let is_resizable = resizable.contains(&name);
        let fits = |x: &Weight| {
            (x.shape() == held.shape() || is_resizable) && dtype_fits(x, &held, &var, any_float || is_resizable)
        };
        match tensors.remove(&name) {
            Some(weight) if fits(&weight) => {
                let weight = match (weight, &held) {
                    (Weight::Quantized(matrix), Weight::Plain(_))
                        if quantizable.get(&name) != Some(&matrix.is_transposed()) || !can_hold(&var, &matrix) =>
                    {
                        Weight::Plain(matrix.dequantize()?.cast(held.dtype())?)
                    }
                    (weight, _) => weight,
                };
                pairs.push((name, var, weight));
            }
            Some(weight) => {
                any_transposed |=
                    weight.shape().len() == 2 && !transpose_hint(&weight.shape(), &held.shape()).is_empty();
                unfit.push(format!("{name} ({weight} in the file, {held} in the module)"));
            }
            None => missing.push(name),
        }
    }
    let unused = tensors.keys().map(|name| name.escape_debug().to_string()).collect();
    let list = |(kind, names): (&str, Vec<String>)| {
        let more = if names.len() > SHOWN { format!(" and {} more", names.len() - SHOWN) } else { String::new() };
        (!names.is_empty()).then(|| format!("{kind}: {}{more}", names[..names.len().min(SHOWN)].join(", ")))
    };
    let faults: Vec<_> =
        [("missing", missing), ("unused", unused), ("mis-shaped", unfit)].into_iter().filter_map(list).collect();
    if faults.is_empty() {
        Ok(pairs)
    } else {
        let hint = if any_transposed {
            "; PyTorch keeps a linear weight as [out, in], which Archive::transpose_for mends"
        } else {
            ""
        };
        Err(place.error(ErrorKind::Format, format_args!("it does not fit the module; {}{hint}", faults.join("; "))))
    }
}

/// Whether `var`, whose value is `held`, takes the elements of `new`.
fn dtype_fits(new: &Weight, held: &Weight, var: &Var, any_float: bool) -> bool {
    let both = |test: fn(Dtype) -> bool| test(new.dtype()) && test(held.dtype());
    match (new, held) {
        (Weight::Quantized(matrix), Weight::Quantized(_)) => can_hold(var, matrix),
        (Weight::Plain(_), Weight::Quantized(_)) => false,
        (Weight::Quantized(_), Weight::Plain(_)) => both(Dtype::is_float),
        (Weight::Plain(_), Weight::Plain(_)) => {
            new.dtype() == held.dtype() || (any_float && (both(Dtype::is_float) || both(Dtype::is_complex)))
        }
    }
}
