//! Tensors on GPUs: finding devices, moving values, and running ops as scripts.

mod devices;
#[cfg(feature = "gpu")]
pub(crate) mod offload;
mod run;

pub use devices::gpu_of;
#[cfg(feature = "cuda")]
pub use devices::set_tf32;
pub(crate) use devices::{best, find, listed};
#[cfg(feature = "gpu")]
pub use devices::{
    gpu_all_device_names, gpu_available, gpu_device_count, gpu_device_name, gpu_device_names, set_include_integrated,
};
pub(crate) use gannet_gpu::Memory;
pub use run::run_script;
pub(crate) use run::{has_kernel, run, run_into, unless_failed};

use crate::apply::{kernel_error, shapes_of};
use crate::op::Spec;
use crate::{Device, Error, Result};

/// A device's failure as the error of `op` on these operands.
#[cold]
pub fn gpu_error(op: &'static str, operands: &[&Spec], error: gannet_gpu::Error) -> Error {
    use gannet_gpu::Error as Gpu;
    let place = operands.iter().map(|operand| operand.device).find(|device| !device.is_cpu());
    let what = format!("{} on {}", shapes_of(operands), place.map_or("the GPU".into(), |device| device.to_string()));
    let what = what.trim_start();
    match error {
        Gpu::NoKernel => error!(Unsupported, op, "{what}: this op runs only on the CPU; move its inputs with `to`"),
        Gpu::OutOfMemory(bytes) => error!(OutOfMemory, op, "{what}: {bytes} bytes could not be allocated"),
        Gpu::Unsupported(cause) => error!(Unsupported, op, "{what}: {cause}"),
        Gpu::Device(cause) => error!(Device, op, "{what}: {cause}"),
        Gpu::Fault { op: culprit, shapes, cause } => {
            let specs: Vec<_> = shapes.iter().flat_map(|shape| Spec::packed(op, shape, crate::Dtype::U8)).collect();
            kernel_error(culprit, &specs.iter().collect::<Vec<_>>(), cause).deferred()
        }
    }
}

/// Memory for a dense tensor, holding `bytes` if they are given.
pub(crate) fn allocate(op: &'static str, spec: &Spec, bytes: Option<&[u8]>) -> Result<Memory> {
    let gpu = gpu_of(spec.device)?;
    let len = spec.layout.numel() * spec.dtype.size_of();
    let memory = || bytes.map_or_else(|| gpu.allocate(len), |bytes| gpu.upload(bytes));
    let too_large = |error| {
        if spec.layout.numel() > gannet_gpu::MOST_ELEMENTS { gannet_gpu::Error::OutOfMemory(len) } else { error }
    };
    gpu.check_array(spec.dtype, &spec.layout)
        .map_err(too_large)
        .and_then(|()| memory())
        .map_err(|error| gpu_error(op, &[spec], error))
}

/// Waits for a dense tensor and copies it out.
pub(crate) fn download(op: &'static str, spec: &Spec, memory: &Memory, bytes: &mut [u8]) -> Result<()> {
    let start = memory.at(spec.layout.offset() * spec.dtype.size_of());
    memory.gpu().download(start, bytes).map_err(|error| gpu_error(op, &[spec], error))
}

pub(crate) fn synchronize(device: Device) -> Result<()> {
    gpu_of(device)?.synchronize().map_err(|error| gpu_error("synchronize", &[], error))
}

/// Whether this thread has started kernels on `device` that check their data, and has not seen the outcome.
pub(crate) fn may_have_failed(device: Device) -> bool {
    !device.is_cpu() && gpu_of(device).is_ok_and(gannet_gpu::Gpu::may_have_failed)
}

/// Waits for such kernels, if there are any, and returns their error.
pub fn await_checks(op: &'static str, device: Device) -> Result<()> {
    if may_have_failed(device) {
        gpu_of(device)?.await_checks().map_err(|error| gpu_error(op, &[], error))
    } else {
        Ok(())
    }
}

pub(crate) fn release_memory() {
    gannet_gpu::Gpu::opened().iter().for_each(|gpu| gpu.runtime().release_memory());
}
