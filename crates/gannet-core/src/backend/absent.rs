//! The back end of a build with no GPU feature, where no [`Device`] but the CPU can be named.

use crate::device::Family;
use crate::kernel::Kernel;
use crate::op::{Outputs, Spec};
use crate::{Device, DeviceInfo, Result, Tensor};

const UNREACHABLE: &str = "this build has no device but the CPU";

pub enum Memory {}

pub(crate) fn find(family: Family, index: u8) -> Result<Device> {
    Err(error!(Device, "device", "{} is not available: {}", family.device(index), family.missing_feature()))
}

pub(crate) fn listed() -> Vec<DeviceInfo> {
    Vec::new()
}

pub(crate) fn best() -> Option<Device> {
    None
}

pub(crate) fn release_memory() {}

pub(crate) fn synchronize(_: Device) -> Result<()> {
    unreachable!("{UNREACHABLE}")
}

pub(crate) fn allocate(_: &'static str, _: &Spec, _: Option<&[u8]>) -> Result<Memory> {
    unreachable!("{UNREACHABLE}")
}

pub(crate) fn download(_: &'static str, _: &Spec, memory: &Memory, _: &mut [u8]) -> Result<()> {
    match *memory {}
}

pub(crate) fn has_kernel(_: &dyn Kernel, _: &[Spec], _: &[Spec]) -> Result<bool> {
    unreachable!("{UNREACHABLE}")
}

pub(crate) fn run(_: &'static str, _: &dyn Kernel, _: &[&Tensor], _: &[Spec], _: usize) -> Result<Option<Outputs>> {
    unreachable!("{UNREACHABLE}")
}

pub(crate) fn run_into(_: &'static str, _: &dyn Kernel, _: &[&Tensor], _: &[Tensor]) -> Result<()> {
    unreachable!("{UNREACHABLE}")
}

pub(crate) fn may_have_failed(_: Device) -> bool {
    false
}

/// No kernel reports late.
pub fn await_checks(_: &'static str, _: Device) -> Result<()> {
    Ok(())
}

pub(crate) fn unless_failed(_: &'static str, _: &Tensor, _: &Tensor) -> Result<Tensor> {
    unreachable!("{UNREACHABLE}")
}
