//! The tracer that writes each op of a function into a draft.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use gannet_core::autograd::{no_grad, with_recording};
use gannet_core::ir::{self, Op, Outputs, Spec, Symbol, Tracer};
use gannet_core::{Device, Dtype, Error, Result, Tensor, Var, with_default_device};

use super::draft::{Body, Draft, Value};
use super::{Function, Input, ops};

pub(super) struct Recorder {
    draft: Draft,
    id: u64,
    first_own_var: u64,
    weight_names: HashMap<u64, String>,
    /// What each `Var` that has been used holds at this point, by its id.
    vars: RefCell<HashMap<u64, Tensor>>,
    /// Of a read, which cannot return one.
    failure: RefCell<Option<Error>>,
}

/// The draft of `function` on `inputs`, with nothing that its outputs do not need.
pub(super) fn trace(function: &Function, inputs: &[Input], weight_names: &HashMap<u64, String>) -> Result<Draft> {
    // The traces of `compile` count up from 0.
    static NEXT: AtomicU64 = AtomicU64::new(u64::MAX);
    require!(!ir::is_tracing(), Graph, "nothing can be exported from inside a traced function");
    let recorder = Rc::new(Recorder {
        draft: Draft::default(),
        id: NEXT.fetch_sub(1, Ordering::Relaxed),
        first_own_var: ir::next_var_id(),
        weight_names: weight_names.clone(),
        vars: RefCell::default(),
        failure: RefCell::default(),
    });
    let symbol = |Input { shape, dtype, device }: &Input| {
        let spec = Spec::packed(crate::INTERNAL, shape, *dtype)?.on(*device);
        Ok(recorder.symbol(recorder.push(Body::Input, *dtype), &spec))
    };
    let symbols = inputs.iter().map(symbol).collect::<Result<Vec<_>>>()?;
    let results = ir::with_tracer(recorder.clone(), || with_recording(true, || function(&symbols)));
    let results = recorder.failure.take().map_or(results, Err)?;
    let output = |result: &Tensor| recorder.value(result).inspect(|&value| recorder.set_shape(value, result.shape()));
    let outputs = results.iter().map(output).collect::<Result<Vec<_>>>()?;
    Ok(recorder.pruned(&outputs))
}

impl std::ops::Deref for Recorder {
    type Target = Draft;

    fn deref(&self) -> &Draft {
        &self.draft
    }
}

impl Recorder {
    fn symbol(&self, value: Value, spec: &Spec) -> Tensor {
        self.set_shape(value, spec.shape());
        ir::symbolic(Symbol { trace: self.id, value: value.id }, spec)
    }

    /// `value` as a tensor, so that an op can be written partly in other ops.
    pub(super) fn tensor(&self, value: Value, shape: &[usize]) -> Result<Tensor> {
        Ok(self.symbol(value, &Spec::packed(crate::INTERNAL, shape, value.dtype)?))
    }

    /// The item that `tensor` stands for, or a new one that holds it.
    pub(super) fn value(&self, tensor: &Tensor) -> Result<Value> {
        let Some(Symbol { trace, value: id }) = ir::symbol(tensor) else {
            return self.constant(&tensor.detach().to(Device::Cpu)?);
        };
        require!(trace == self.id, Graph, "a tensor from another trace was used; pass it as an input");
        Ok(Value { id, dtype: self.items()[id].dtype })
    }

    pub(super) fn values<'t>(&self, tensors: impl IntoIterator<Item = &'t Tensor>) -> Result<Vec<Value>> {
        tensors.into_iter().map(|tensor| self.value(tensor)).collect()
    }

    /// The value as `dtype`.
    pub(super) fn value_as(&self, tensor: &Tensor, dtype: Dtype) -> Result<Value> {
        Ok(self.cast(self.value(tensor)?, dtype))
    }

    fn weight(&self, var: &Var, stored: &Tensor) -> Result<Tensor> {
        let (name, trainable) = (self.weight_names.get(&ir::var_id(var)).cloned(), stored.requires_grad());
        let body = Body::Weight { tensor: stored.detach().to(Device::Cpu)?, name, trainable };
        let spec = Spec { layout: ir::spec(stored).layout.packed(), ..*ir::spec(stored) };
        Ok(self.symbol(self.push(body, stored.dtype()), &spec))
    }
}

/// A model has no devices, so ops are written as if everything were in main memory.
fn on_host(tensor: &Tensor) -> Result<Tensor> {
    match ir::symbol(tensor) {
        Some(symbol) => Ok(ir::symbolic(symbol, &ir::spec(tensor).on(Device::Cpu))),
        None => tensor.detach().to(Device::Cpu),
    }
}

fn as_held_by(var: &Var, value: Tensor) -> Tensor {
    if ir::is_trainable(var) { value.with_requires_grad() } else { value }
}

impl Tracer for Recorder {
    fn record(&self, op: &Arc<dyn Op>, inputs: &[&Tensor]) -> Result<Outputs> {
        let specs = ir::output_specs(&**op, inputs)?;
        let inputs = inputs.iter().map(|input| on_host(input)).collect::<Result<Vec<_>>>()?;
        let outer = self.origin.get();
        self.origin.set(if outer.is_empty() { op.name() } else { outer });
        let values = no_grad(|| with_default_device(Device::Cpu, || ops::write(self, &**op, &inputs, &specs[0])));
        self.origin.set(outer);
        Ok(values?.into_iter().zip(&specs).map(|(value, spec)| self.symbol(value, spec)).collect())
    }

    fn read(&self, var: &Var) -> Tensor {
        let known = self.vars.borrow().get(&ir::var_id(var)).cloned();
        known.unwrap_or_else(|| {
            let mut value = ir::stored_value(var);
            if ir::var_id(var) < self.first_own_var {
                match self.weight(var, &value) {
                    Ok(symbol) => value = as_held_by(var, symbol),
                    Err(error) => *self.failure.borrow_mut() = Some(error),
                }
            }
            self.vars.borrow_mut().insert(ir::var_id(var), value.clone());
            value
        })
    }

    fn write(&self, var: &Var, value: Tensor) -> Result<()> {
        require!(
            ir::var_id(var) >= self.first_own_var,
            Unsupported,
            "the function updates {var:?}, but a model has no state; call eval on a module with dropout or batch norm, \
             and make other state an input and an output"
        );
        self.vars.borrow_mut().insert(ir::var_id(var), as_held_by(var, value));
        Ok(())
    }

    fn guard(&self, _: Box<dyn Fn() -> bool + Send + Sync>) {}

    fn give_up(&self) {}

    fn custom_op(&self, name: &'static str) -> Result<()> {
        Err(fault!(Unsupported, "{name} is a custom op, which a file cannot hold; call its tensor ops directly"))
    }
}
