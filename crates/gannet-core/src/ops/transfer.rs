//! Moving values between devices.

use gannet_kernels::Layout;

use crate::apply::apply;
use crate::autograd::{Backward, Grads, Masking};
use crate::op::{Op, Slot, Spec, Specs};
use crate::{Device, Result, Tensor};

/// The same values on another device, in the same memory order.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Transfer(pub Device);

impl Op for Transfer {
    fn name(&self) -> &'static str {
        "to"
    }

    fn destination(&self) -> Option<Device> {
        Some(self.0)
    }

    fn batched(&self) -> Option<Box<dyn Op>> {
        Some(Box::new(*self))
    }

    fn relayout(&self, _: usize, input: &Layout) -> Option<Layout> {
        (!input.is_dense()).then(|| input.packed_in_order())
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        Spec::new(inputs[0].dtype, inputs[0].layout.packed_in_order()).alone()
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
        if self.device().is_cpu() { Ok(self.detach()) } else { crate::storage::moved(op, self, Device::Cpu) }
    }
}
