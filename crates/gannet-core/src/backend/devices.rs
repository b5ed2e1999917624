//! Which GPUs there are, and the [`Device`] that names each.

#[cfg(feature = "cuda")]
use gannet_gpu::runtime::cuda;
#[cfg(feature = "gpu")]
use gannet_gpu::runtime::wgpu;
use gannet_gpu::{Adapter, AdapterKind, Gpu};

use super::gpu_error;
use crate::device::Family;
use crate::{Device, DeviceInfo, DeviceKind, Error, Result};

/// The adapters of a family that are in use, or why there can be none.
fn adapters(family: Family) -> std::result::Result<Vec<&'static Adapter>, String> {
    match family {
        #[cfg(feature = "gpu")]
        Family::Gpu => Ok(wgpu::in_use()),
        #[cfg(feature = "cuda")]
        Family::Cuda => cuda::adapters(),
        #[cfg(not(all(feature = "gpu", feature = "cuda")))]
        _ => Err(family.missing_feature()),
    }
}

fn unavailable(device: Device, cause: String) -> Error {
    error!(Device, "device", "{device} is not available: {cause}")
}

/// The open device behind `device`, which is not the CPU.
pub fn gpu_of(device: Device) -> Result<&'static Gpu> {
    let opened = match device {
        #[cfg(feature = "gpu")]
        Device::Gpu { index } => wgpu::device(index.into()),
        #[cfg(feature = "cuda")]
        Device::Cuda { index } => cuda::device(index.into()),
        _ => Err(gannet_gpu::Error::Device(format!("{device} is not a GPU"))),
    };
    opened.map_err(|error| match error {
        gannet_gpu::Error::Device(cause) => unavailable(device, cause),
        _ => gpu_error("device", &[], error),
    })
}

/// The device of this family and number, opened to see that it works.
pub(crate) fn find(family: Family, index: u8) -> Result<Device> {
    let device = family.device(index);
    let absent = |cause| unavailable(device, cause);
    match adapters(family).map_err(absent)?.len() {
        0 if family == Family::Gpu => {
            Err(absent("no Metal, Vulkan or DirectX adapter was found; is a driver installed?".into()))
        }
        count if count <= index.into() => Err(absent(format!("the number of such devices in use is {count}"))),
        _ => gpu_of(device).map(|_| device),
    }
}

/// The GPUs in use, best first.
pub(crate) fn listed() -> Vec<DeviceInfo> {
    let info = |family: Family, (index, adapter): (u8, &Adapter)| DeviceInfo {
        device: family.device(index),
        name: adapter.name.clone(),
        kind: match adapter.kind {
            AdapterKind::Discrete => DeviceKind::Discrete,
            AdapterKind::Integrated => DeviceKind::Integrated,
            AdapterKind::Software => DeviceKind::Software,
        },
        memory: adapter.memory,
    };
    let of = |family| (0..=u8::MAX).zip(adapters(family).unwrap_or_default()).map(move |entry| info(family, entry));
    [Family::Cuda, Family::Gpu].into_iter().flat_map(of).collect()
}

/// The best real GPU that opens.
pub(crate) fn best() -> Option<Device> {
    let mut real = listed().into_iter().filter(|info| info.kind != DeviceKind::Software).map(|info| info.device);
    real.find(|&device| gpu_of(device).is_ok())
}

/// Whether `f32` products and convolutions on CUDA cards may round their factors to TF32, which has 11 significant bits
/// and runs on tensor cores. It starts off, and holds for all threads and for functions that are already compiled.
#[cfg(feature = "cuda")]
pub fn set_tf32(allow: bool) {
    gannet_gpu::set_tf32(allow);
}

/// Whether there is a real Metal, Vulkan or DirectX GPU. A software device does not count.
#[cfg(feature = "gpu")]
pub fn gpu_available() -> bool {
    wgpu::in_use().iter().any(|adapter| adapter.kind != AdapterKind::Software)
}

/// How many such GPUs are in use, as `gpu:0`, `gpu:1` and so on. A software device is in use if there is no other.
#[cfg(feature = "gpu")]
pub fn gpu_device_count() -> usize {
    wgpu::in_use().len()
}

/// The name of the best one, which is the device `gpu`.
#[cfg(feature = "gpu")]
pub fn gpu_device_name() -> Option<String> {
    gpu_device_names().into_iter().next()
}

/// The names of those in use, best first.
#[cfg(feature = "gpu")]
pub fn gpu_device_names() -> Vec<String> {
    wgpu::in_use().iter().map(|adapter| adapter.name.clone()).collect()
}

/// The names of all, best first, with those that are left out beside better ones.
#[cfg(feature = "gpu")]
pub fn gpu_all_device_names() -> Vec<String> {
    wgpu::adapters().iter().map(|adapter| adapter.name.clone()).collect()
}

/// Whether integrated GPUs are in use when there is a discrete one. They start left out. No GPU's number changes.
#[cfg(feature = "gpu")]
pub fn set_include_integrated(include: bool) {
    wgpu::set_include_integrated(include);
}
