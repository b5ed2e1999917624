//! Moving values between devices.

use smallvec::smallvec;

use crate::apply::apply;
use crate::autograd::{Backward, Grads, Masking};
use crate::ir::Batch;
use crate::kernel::Routine;
use crate::op::{Op, Outputs, Slot, Spec, Specs};
use crate::storage::{moved, spec};
use crate::{Device, Result, Tensor, profile};

/// The same values on another device, in the same memory order.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Transfer(pub Device);

impl Op for Transfer {
    fn name(&self) -> &'static str {
        "to"
    }

    fn routine(&self) -> Option<&dyn Routine> {
        Some(self)
    }

    fn batch(&self, batch: &Batch) -> Option<Result<Outputs>> {
        Some(batch.on_repeated(*self))
    }

    fn saves(&self, _: Slot, _: &[bool]) -> bool {
        false
    }

    fn masking(&self) -> Masking {
        Masking::Passes
    }

    fn backward(&self, cx: &Backward) -> Result<Grads> {
        cx.each(|_| cx.grad()?.to(cx.spec(0).device))
    }
}

impl Routine for Transfer {
    fn specs(&self, inputs: &[&Spec]) -> Result<Specs> {
        Spec { device: self.0, layout: inputs[0].layout.packed_in_order(), ..*inputs[0] }.alone()
    }

    fn call(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        let label = || profile::describe(&format!("to {}", self.0), &[spec(inputs[0])], &[]);
        Ok(smallvec![profile::timed(label, || moved("to", inputs[0], self.0))?])
    }
}

impl Tensor {
    /// The same values on `device`, sharing storage if they are already there. Gradients flow back through it.
    #[inline]
    #[track_caller]
    pub fn to(&self, device: Device) -> Result<Self> {
        if device == self.device() { Ok(self.clone()) } else { apply(Transfer(device), &[self]) }
    }

    /// The values in main memory, untracked, with any failure as that of `op`.
    #[inline]
    pub(crate) fn on_host(&self, op: &'static str) -> Result<Self> {
        if self.device().is_cpu() { Ok(self.detach()) } else { moved(op, self, Device::Cpu) }
    }
}
