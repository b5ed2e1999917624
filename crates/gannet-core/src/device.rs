//! Where tensors live.

use std::fmt;
use std::str::FromStr;
use std::sync::{PoisonError, RwLock};

use gannet_kernels::host;

use crate::context::Context;
use crate::{Error, Result, backend};

/// A place for tensors. A value of this type always names a device that is present.
///
/// It parses from `cpu`, `auto`, `gpu`, `gpu:N`, `cuda` and `cuda:N`. Where there is no such device that is an
/// [`ErrorKind::Device`](crate::ErrorKind::Device) error that says what is missing: never the CPU in its place.
///
/// ```
/// use gannet::{Device, Dtype, Tensor};
///
/// let device: Device = "auto".parse()?;
/// assert_eq!(Tensor::zeros(&[2], Dtype::F32)?.to(device)?.device(), device);
/// # Ok::<(), gannet::Error>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    /// Main memory, computed on by the processor's cores.
    Cpu,
    /// A GPU driven through Metal, Vulkan or DirectX, with the `gpu` feature.
    #[non_exhaustive]
    Gpu {
        /// Its rank among them; 0 is the best.
        index: u8,
    },
    /// An NVIDIA card driven through CUDA, with the `cuda` feature.
    #[non_exhaustive]
    Cuda {
        /// CUDA's number for it.
        index: u8,
    },
}

/// What sort of hardware a [`Device`] is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceKind {
    /// The main processor.
    Cpu,
    /// A GPU with memory of its own.
    Discrete,
    /// A GPU that shares main memory.
    Integrated,
    /// A program that acts as a GPU, far slower than the CPU that it runs on.
    Software,
}

/// One entry of [`devices`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// What to pass to [`Tensor::to`](crate::Tensor::to).
    pub device: Device,
    /// The maker's name for the hardware.
    pub name: String,
    /// What sort of hardware it is.
    pub kind: DeviceKind,
    /// Its memory in bytes, where the system tells.
    pub memory: Option<u64>,
}

/// A way to reach GPUs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Family {
    Gpu,
    Cuda,
}

impl Family {
    pub(crate) fn device(self, index: u8) -> Device {
        match self {
            Self::Gpu => Device::Gpu { index },
            Self::Cuda => Device::Cuda { index },
        }
    }

    #[cfg(not(all(feature = "gpu", feature = "cuda")))]
    pub(crate) fn missing_feature(self) -> String {
        format!("gannet was built without its `{}` feature", if self == Self::Gpu { "gpu" } else { "cuda" })
    }
}

impl Device {
    /// The best device that is present: a CUDA card, else another real GPU, else the CPU.
    pub fn auto() -> Self {
        backend::best().unwrap_or(Self::Cpu)
    }

    /// Waits until the device has done all that was asked of it, and reports what its kernels found wrong.
    ///
    /// Reading a value does the same, so this is mainly for timing.
    pub fn synchronize(self) -> Result<()> {
        if self.is_cpu() { Ok(()) } else { backend::synchronize(self) }
    }

    /// Constant in a build with no GPU feature, which so loses no time to them.
    #[inline]
    pub(crate) fn is_cpu(self) -> bool {
        !cfg!(feature = "any-gpu") || self == Self::Cpu
    }
}

/// The devices in use: the CPU, and then GPUs from the best down.
pub fn devices() -> Vec<DeviceInfo> {
    let (name, memory) = (host::processor_name(), host::memory());
    [DeviceInfo { device: Device::Cpu, name, kind: DeviceKind::Cpu, memory }]
        .into_iter()
        .chain(backend::listed())
        .collect()
}

static DEFAULT: RwLock<Device> = RwLock::new(Device::Cpu);

/// Where new tensors are made. It starts as the CPU.
#[inline]
pub fn default_device() -> Device {
    if cfg!(feature = "any-gpu") {
        Context::current().device.unwrap_or_else(|| *DEFAULT.read().unwrap_or_else(PoisonError::into_inner))
    } else {
        Device::Cpu
    }
}

/// Chooses where new tensors are made, for the whole process. It fails if the device cannot be used.
pub fn set_default_device(device: Device) -> Result<()> {
    device.synchronize().map_err(|error| error.in_op("set_default_device"))?;
    *DEFAULT.write().unwrap_or_else(PoisonError::into_inner) = device;
    Ok(())
}

/// Runs `f` with `device` as this thread's [`default_device`].
pub fn with_default_device<R>(device: Device, f: impl FnOnce() -> R) -> R {
    Context { device: Some(device), ..Context::current() }.scope(f)
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.pad("cpu"),
            Self::Gpu { index } => f.pad(&format!("gpu:{index}")),
            Self::Cuda { index } => f.pad(&format!("cuda:{index}")),
        }
    }
}

impl fmt::Display for DeviceKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let lower = name.trim().to_ascii_lowercase();
        let (family, number) = lower.split_once(':').map_or((&*lower, None), |(a, b)| (a, Some(b.parse::<u8>())));
        match (family, number.transpose()) {
            ("cpu", Ok(None)) => Ok(Self::Cpu),
            ("auto", Ok(None)) => Ok(Self::auto()),
            ("gpu", Ok(index)) => backend::find(Family::Gpu, index.unwrap_or(0)),
            ("cuda", Ok(index)) => backend::find(Family::Cuda, index.unwrap_or(0)),
            _ => Err(error!(
                Device,
                "device", "{name:?} is not a device; the names are cpu, auto, gpu, gpu:N and cuda:N"
            )),
        }
    }
}
