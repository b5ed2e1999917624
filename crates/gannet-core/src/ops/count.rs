//! Tensors made from lengths. They are ops only while a length is open; otherwise they are constants.

use gannet_base::Length;
use smallvec::smallvec;

use crate::apply::apply;
use crate::kernel::Routine;
use crate::op::{Op, Outputs, Spec, Specs};
use crate::storage::{allocate, array_mut};
use crate::{Device, Dtype, Result, Tensor};

/// An `I64` tensor on the CPU, from no inputs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Count {
    /// The length itself, with no axes.
    Scalar(Length),
    /// 0, 1, 2 and so on, up to but without the length.
    Range(Length),
}

impl Count {
    /// Its values as `dtype` on `device`, or `op`'s error.
    #[track_caller]
    pub fn tensor(self, op: &'static str, dtype: Dtype, device: Device) -> Result<Tensor> {
        Ok(blame!(op, apply(self, &[])?.cast(dtype)?.to(device)))
    }
}

impl Op for Count {
    fn name(&self) -> &'static str {
        "dim"
    }

    fn routine(&self) -> Option<&dyn Routine> {
        Some(self)
    }

    fn is_always_recorded(&self) -> bool {
        let (Self::Scalar(length) | Self::Range(length)) = self;
        length.is_open()
    }
}

impl Routine for Count {
    fn specs(&self, _: &[&Spec]) -> Result<Specs> {
        let shape = if let Self::Range(len) = self { std::slice::from_ref(len) } else { &[] };
        Spec::packed_open(self.name(), shape, Dtype::I64)?.alone()
    }

    fn call(&self, _: &[&Tensor]) -> Result<Outputs> {
        let mut values = allocate(self.name(), &Spec { open: None, ..self.specs(&[])?[0] })?;
        let first = if let Self::Scalar(length) = self { length.signed_example() as i64 } else { 0 };
        let slots = array_mut(self.name(), &mut values)?.into_slice::<i64>();
        slots.iter_mut().enumerate().for_each(|(place, slot)| *slot = first + place as i64);
        Ok(smallvec![values])
    }
}

/// The `I64` vector 0, 1, 2 and so on.
#[track_caller]
pub(super) fn positions(op: &'static str, len: Length, device: Device) -> Result<Tensor> {
    Count::Range(len).tensor(op, Dtype::I64, device)
}

impl Tensor {
    /// `self / count`.
    #[track_caller]
    pub(super) fn div_count(&self, count: Length) -> Result<Self> {
        if count.is_open() {
            self.div(&Count::Scalar(count).tensor("div", self.dtype(), self.device())?)
        } else {
            self.div_scalar(count.example() as f64)
        }
    }
}
