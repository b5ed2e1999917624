//! Kernels that users can replace.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use gannet_core::autograd::{Backward, Grads, map_each};
use gannet_core::ir::{self, Effects, Op, Outputs, Routine, Slot, Spec, Specs};
use gannet_core::{Error, Result, Tensor, ensure, error};

use super::{NodeId, OpKind};

/// An implementation of one kind of node.
pub trait Kernel: Send + Sync {
    /// Fills `output`, which is zeroed, uniquely owned and of the node's shape.
    fn compute(&self, inputs: &[&Tensor], output: &mut Tensor) -> Result<()>;
}

/// What the built-in kernel of `kind` computes.
pub(crate) fn built_in(kind: OpKind, inputs: &[&Tensor]) -> Result<Tensor> {
    match (kind, inputs) {
        (OpKind::Add, [a, b]) => {
            let [first, second] = [a, b].map(|operand| ir::spec(operand).shape());
            ensure!(first == second, Shape, "add", "{first:?} and {second:?} differ");
            a.add(b)
        }
        (OpKind::MatMul, [a, b]) => a.matmul(b),
        (OpKind::ReLU, [x]) => x.relu(),
        _ => Err(error!(Graph, "compute", "the {kind:?} kernel does not take {} inputs", inputs.len())),
    }
}

struct BuiltIn(OpKind);

impl Kernel for BuiltIn {
    fn compute(&self, inputs: &[&Tensor], output: &mut Tensor) -> Result<()> {
        *output = built_in(self.0, inputs)?;
        Ok(())
    }
}

/// The kernel for each kind of node. `default()` has every built-in one, and those are fused freely; a kernel that
/// you register always runs, once per node.
pub struct KernelRegistry {
    /// `None` stands for the built-in kernel.
    kernels: HashMap<OpKind, Option<Box<dyn Kernel>>>,
}

impl KernelRegistry {
    /// A registry with no kernels.
    pub fn new() -> Self {
        Self { kernels: HashMap::new() }
    }

    /// Sets the kernel for `kind`, and returns the one that it replaces.
    pub fn register(&mut self, kind: OpKind, kernel: Box<dyn Kernel>) -> Option<Box<dyn Kernel>> {
        Some(self.kernels.insert(kind, Some(kernel))?.unwrap_or_else(|| Box::new(BuiltIn(kind))))
    }

    pub(crate) fn into_shared(self) -> Kernels {
        self.kernels.into_iter().map(|(kind, kernel)| (kind, kernel.map(Arc::from))).collect()
    }
}

pub(crate) type Kernels = HashMap<OpKind, Option<Arc<dyn Kernel>>>;

impl Default for KernelRegistry {
    fn default() -> Self {
        Self { kernels: [OpKind::Add, OpKind::MatMul, OpKind::ReLU].into_iter().map(|kind| (kind, None)).collect() }
    }
}

impl std::fmt::Debug for KernelRegistry {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_set().entries(self.kernels.keys()).finish()
    }
}

/// One node's use of a user's kernel.
#[derive(Clone)]
pub(crate) struct UserKernel {
    pub(crate) kernel: Arc<dyn Kernel>,
    pub(crate) node: NodeId,
    pub(crate) kind: OpKind,
    pub(crate) output: Spec,
}

impl UserKernel {
    fn compute(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let Self { node, kind, .. } = self;
        let (shape, dtype) = (self.output.shape(), self.output.dtype);
        let failed = |error_kind, cause: String| {
            Error::new(error_kind, "execute", format!("the {kind:?} kernel failed at node {node}: {cause}"))
        };
        let mut output = gannet_core::with_default_device(self.output.device, || Tensor::zeros(shape, dtype))?;
        catch_unwind(AssertUnwindSafe(|| self.kernel.compute(inputs, &mut output)))
            .unwrap_or_else(|_| Err(error!(Graph, "compute", "it panicked")))
            .map_err(|error| failed(error.kind(), error.to_string()))?;
        if (output.shape(), output.dtype()) != (shape, dtype) {
            let cause = format!("it left {}{:?} in place of {dtype}{shape:?}", output.dtype(), output.shape());
            return Err(failed(gannet_core::ErrorKind::Shape, cause));
        }
        output.detach().to(self.output.device)
    }
}

impl PartialEq for UserKernel {
    /// No two are alike, so none is ever merged away.
    fn eq(&self, _: &Self) -> bool {
        false
    }
}

impl std::fmt::Debug for UserKernel {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?} at {}", self.kind, self.node)
    }
}

impl Op for UserKernel {
    fn name(&self) -> &'static str {
        "user_kernel"
    }

    fn routine(&self) -> Option<&dyn Routine> {
        Some(self)
    }

    fn effects(&self) -> Effects {
        Effects::Observed
    }

    fn is_always_recorded(&self) -> bool {
        true
    }

    fn saves(&self, _: Slot, _: &[bool]) -> bool {
        false
    }

    fn backward(&self, _: &Backward) -> Result<Grads> {
        Err(error!(
            Unsupported,
            "gradients", "the kernel registered for {self:?} has no derivative; add a custom op with Graph::call"
        ))
    }
}

impl Routine for UserKernel {
    fn specs(&self, _: &[&Spec]) -> Result<Specs> {
        self.output.alone()
    }

    fn call(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        let inputs = map_each(inputs, &Tensor::to_contiguous)?;
        Ok(smallvec::smallvec![self.compute(&crate::refs(&inputs))?])
    }
}
