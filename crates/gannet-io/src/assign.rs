//! Putting loaded tensors into a module.

use std::collections::BTreeMap;

use gannet_core::ir::transpose_hint;
use gannet_core::{Dtype, ErrorKind, Result, Tensor, Var};
use gannet_nn::nn::Module;

use crate::file::Place;

/// Names shown of each kind of mismatch.
const SHOWN: usize = 8;

/// Pairs each `Var` with the tensor of its name, or reports all missing, unused and mis-shaped names together.
/// With `any_float`, a float fits a `Var` of another float dtype, and a complex tensor one of the other width.
pub(crate) fn pair(
    place: Place,
    module: &dyn Module,
    mut tensors: BTreeMap<String, Tensor>,
    any_float: bool,
) -> Result<Vec<(String, Var, Tensor)>> {
    let (mut pairs, mut missing, mut unfit) = (Vec::new(), Vec::new(), Vec::new());
    let describe = |x: &Tensor| format!("{:?} {}", x.shape(), x.dtype());
    for (name, default) in gannet_nn::defaults(module)? {
        tensors.entry(name).or_insert(default);
    }
    let resizable = gannet_nn::resizable(module);
    let mut any_transposed = false;
    for (name, var) in module.named_state() {
        let value = var.get();
        let held = describe(&value);
        let fits = |x: &Tensor| {
            let both = |test: fn(Dtype) -> bool| test(x.dtype()) && test(value.dtype());
            let is_resizable = resizable.contains(&name);
            let converts = (any_float || is_resizable) && (both(Dtype::is_float) || both(Dtype::is_complex));
            (x.shape() == value.shape() || is_resizable) && (x.dtype() == value.dtype() || converts)
        };
        match tensors.remove(&name) {
            Some(tensor) if fits(&tensor) => pairs.push((name, var, tensor)),
            Some(tensor) => {
                any_transposed |= tensor.rank() == 2 && !transpose_hint(tensor.shape(), value.shape()).is_empty();
                unfit.push(format!("{name} ({} in the file, {held} in the module)", describe(&tensor)));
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
