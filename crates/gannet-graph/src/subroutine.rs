//! A function that an op runs: planned when it first meets each set of layouts.

use std::fmt;
use std::sync::Arc;

use gannet_core::ir::{self, Argument, Func, Function, Spec};
use gannet_core::{Result, Tensor};

use crate::memo::Memo;
use crate::plan::{Role, Schedule};

/// A function of its arguments alone.
pub(crate) struct Subroutine {
    pub(crate) func: Func,
    plans: Memo<Vec<Spec>, Arc<Schedule>>,
}

impl Subroutine {
    pub(crate) fn new(func: Func) -> Self {
        Self { func, plans: Memo::default() }
    }

    /// The plan of `function`, which calls this one, for arguments of `specs`. It must always be the same function.
    pub(crate) fn plan_as(&self, specs: &[Spec], roles: &[Role], function: &Function) -> Result<Arc<Schedule>> {
        let fits = |known: &Vec<Spec>| specs.iter().zip(known).all(|(spec, model)| spec.is_like(model));
        self.plans.get(fits, || {
            // Tracing it again finds the layouts that follow from those of the arguments.
            let arguments: Vec<_> =
                specs.iter().map(|spec| Argument { spec: spec.rebased(), tracked: false }).collect();
            let func = ir::untraced(&|| Func::closed(&arguments, function))?;
            Ok((specs.to_vec(), Arc::new(Schedule::new(&func, roles)?)))
        })
    }

    pub(crate) fn plan(&self, specs: &[Spec]) -> Result<Arc<Schedule>> {
        self.plan_as(specs, &vec![Role::Argument; specs.len()], &|inputs| self.func.call(inputs))
    }

    /// Its results, untracked, on tensors that have values.
    pub(crate) fn run(&self, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        self.plan(&specs_of(inputs))?.run_exactly(inputs, &mut [])
    }
}

pub(crate) fn specs_of(tensors: &[&Tensor]) -> Vec<Spec> {
    tensors.iter().map(|tensor| *ir::spec(tensor)).collect()
}

/// `spec` in row-major order.
pub(crate) fn packed(spec: &Spec) -> Spec {
    Spec { layout: spec.layout.packed(), ..*spec }
}

/// Arguments through which every gradient that a function allows can flow.
pub(crate) fn tracked_arguments(specs: &[Spec]) -> Vec<Argument> {
    specs.iter().map(|spec| Argument { spec: packed(spec), tracked: true }).collect()
}

/// A view that repeats `value`, with the shape, dtype and device of `spec`.
pub(crate) fn splat(spec: &Spec, value: f64) -> Result<Tensor> {
    let element = gannet_core::with_default_device(spec.device, || Tensor::full(&[], value, spec.dtype))?;
    element.broadcast_dims(&spec.lengths().into_iter().map(ir::dim_of).collect::<Vec<_>>())
}

impl fmt::Debug for Subroutine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} nodes", self.func.nodes.len())
    }
}
