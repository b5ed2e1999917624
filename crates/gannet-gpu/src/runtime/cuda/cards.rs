//! Finding the driver, the cards and a toolkit's libraries, or saying which is missing.

use std::ffi::{CStr, c_int};
use std::sync::{LazyLock, OnceLock};

use cudarc::driver::sys::{CUdevice, CUdevice_attribute as Attribute, CUresult};

use super::api::{Blas, Driver, Failure, Nvrtc, Outcome, made};
use super::compiler::Compiler;
use super::{Card, Context};
use crate::ir::WARP;
use crate::{Adapter, AdapterKind, Capabilities, Error, Gpu, Result};

/// The major versions of CUDA that are known to have our functions, newest first.
const MAJORS: [c_int; 2] = [13, 12];

/// The first compute capability with the tensor cores and the conversions that kernels use.
const AMPERE: c_int = 80;

/// What kernels may use if they are compiled for this compute capability.
fn capabilities(architecture: c_int) -> Capabilities {
    let is_ampere_or_later = architecture >= AMPERE;
    Capabilities {
        f64: true,
        subgroup: WARP,
        // The limit for arrays whose size is part of the kernel.
        shared_bytes: 48 << 10,
        // So many buffers, each with the lengths and strides of eight axes, fit in a launch's arguments.
        bindings: 48,
        binding_bytes: 1 << 40,
        wide_accesses: true,
        widens_halves: true,
        narrows_to_halves: is_ampere_or_later,
        tensor_cores: is_ampere_or_later,
        cooperative: [None; 2],
        library: true,
    }
}

struct Found {
    device: CUdevice,
    adapter: Adapter,
    /// Its compute capability, as 90 for 9.0.
    architecture: c_int,
    opened: OnceLock<Result<&'static Gpu>>,
}

struct System {
    driver: Driver,
    /// The newest major version of CUDA that the driver runs.
    major: c_int,
    cards: Vec<Found>,
}

fn system() -> std::result::Result<&'static System, String> {
    static SYSTEM: LazyLock<std::result::Result<System, String>> = LazyLock::new(find_system);
    SYSTEM.as_ref().map_err(String::clone)
}

fn find_system() -> std::result::Result<System, String> {
    let driver =
        Driver::load().map_err(|cause| format!("no NVIDIA driver for CUDA 12 or later was found ({cause})"))?;
    // SAFETY: these take only numbers, and places for numbers.
    let started = unsafe {
        driver.cuInit(0).and_then(|()| {
            Ok((made(|version| driver.cuDriverGetVersion(version))?, made(|count| driver.cuDeviceGetCount(count))?))
        })
    };
    let no_card = || "the NVIDIA driver finds no card; is there one, and does CUDA_VISIBLE_DEVICES hide it?".to_owned();
    let (version, count) = started.map_err(|failure| {
        if failure.code == CUresult::CUDA_ERROR_NO_DEVICE as c_int {
            no_card()
        } else {
            format!("the NVIDIA driver did not start: {}", failure.message)
        }
    })?;
    let major = version / 1000;
    let release = format!("CUDA {}.{}", version / 1000, version % 1000 / 10);
    if MAJORS.iter().all(|&known| known > major) {
        return Err(format!("the NVIDIA driver runs {release}, and CUDA 12 or later is needed; update it"));
    }
    let cards = (0..count).map(|ordinal| describe(&driver, ordinal, &release)).collect::<Outcome<Vec<_>>>();
    let cards = cards.map_err(|failure| failure.message)?;
    if cards.is_empty() { Err(no_card()) } else { Ok(System { driver, major, cards }) }
}

fn describe(driver: &Driver, ordinal: c_int, release: &str) -> Outcome<Found> {
    let mut name = [0u8; 256];
    // SAFETY: the driver is started, and the name's place is longer than it is told.
    unsafe {
        let device = made(|device| driver.cuDeviceGet(device, ordinal))?;
        let attribute = |attribute| made(|value| driver.cuDeviceGetAttribute(value, attribute, device));
        driver.cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int - 1, device)?;
        let integrated = attribute(Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0;
        let adapter = Adapter {
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(),
            driver: release.into(),
            kind: if integrated { AdapterKind::Integrated } else { AdapterKind::Discrete },
            memory: Some(made(|bytes| driver.cuDeviceTotalMem_v2(bytes, device))? as u64),
        };
        let architecture = 10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        Ok(Found { device, adapter, architecture, opened: OnceLock::new() })
    }
}

/// The cards in CUDA's order, of which there is at least one; or what is missing.
pub fn adapters() -> std::result::Result<Vec<&'static Adapter>, String> {
    Ok(system()?.cards.iter().map(|card| &card.adapter).collect())
}

/// The device on this one of the [`adapters`], opened on first use.
pub fn device(number: usize) -> Result<&'static Gpu> {
    let system = system().map_err(Error::Device)?;
    let card = system.cards.get(number).ok_or_else(|| Error::Device(format!("there is no CUDA card {number}")))?;
    let open = || {
        let (compiler, blas) = toolkit(system.major, card.architecture)?;
        let capabilities = capabilities(compiler.architecture);
        let runtime = Context::new(&system.driver, card.device)
            .and_then(|context| Card::new(context, compiler, blas, card.adapter.memory));
        Gpu::new(card.adapter.clone(), capabilities, Box::new(runtime.map_err(Failure::into_error)?))
    };
    card.opened.get_or_init(open).clone()
}

/// The libraries of the newest CUDA that is installed, that the driver runs and that has not dropped the card.
fn toolkit(driver_major: c_int, architecture: c_int) -> Result<(Compiler, Blas)> {
    let mut causes = Vec::new();
    for major in MAJORS.into_iter().filter(|&major| major <= driver_major) {
        let load = || {
            let nvrtc = Nvrtc::load(major).map_err(|cause| format!("NVRTC is missing ({cause})"))?;
            let compiler = Compiler::new(nvrtc, architecture)?;
            Ok::<_, String>((compiler, Blas::load(major).map_err(|cause| format!("cuBLASLt is missing ({cause})"))?))
        };
        match load() {
            Ok(libraries) => return Ok(libraries),
            Err(cause) => causes.push(format!("for CUDA {major}, {cause}")),
        }
    }
    Err(Error::Device(format!(
        "CUDA needs NVRTC and cuBLASLt of a version that the driver runs, on the library path or under CUDA_HOME: {}",
        causes.join("; ")
    )))
}
