//! Finding the adapters, ranking them, and opening devices on them.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{LazyLock, OnceLock};

use wgpu::{AdapterInfo, Backend, CooperativeScalarType, DeviceType, Features};

use super::subgroups::Subgroups;
use super::{Driver, Guarded};
use crate::ir::Cooperative;
use crate::{Adapter, AdapterKind, Capabilities, Error, Gpu, Result};

static INCLUDE_INTEGRATED: AtomicBool = AtomicBool::new(false);

struct Found {
    adapter: wgpu::Adapter,
    described: Adapter,
    opened: OnceLock<Result<&'static Gpu>>,
}

/// The adapters that can run our kernels, best first.
static FOUND: LazyLock<Vec<Found>> = LazyLock::new(|| {
    let find = || {
        let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
        descriptor.flags = wgpu::InstanceFlags::empty();
        let descriptor = descriptor.with_env();
        let backends = descriptor.backends;
        let mut all = pollster::block_on(wgpu::Instance::new(descriptor).enumerate_adapters(backends));
        all.retain(|adapter| {
            let computes = adapter.get_downlevel_capabilities().flags.contains(wgpu::DownlevelFlags::COMPUTE_SHADERS);
            computes && least_limits(adapter).check_limits(&adapter.limits())
        });
        let infos: Vec<_> = all.iter().map(wgpu::Adapter::get_info).collect();
        let found = |at: usize| {
            let AdapterInfo { name, backend, driver, .. } = &infos[at];
            let driver = format!("{backend:?} {driver}").trim().to_owned();
            let memory = memory(&all[at]);
            let described = Adapter { name: name.clone(), driver, kind: kind(infos[at].device_type), memory };
            Found { adapter: all[at].clone(), described, opened: OnceLock::new() }
        };
        let listings: Vec<_> = infos.iter().map(Listing::of).collect();
        ranked(&listings).into_iter().map(found).collect()
    };
    // `wgpu` panics on a system for which it has no back end.
    if wgpu::Instance::enabled_backend_features().is_empty() { Vec::new() } else { find() }
});

/// What ranking an adapter depends on.
#[derive(Clone, Copy)]
struct Listing {
    kind: AdapterKind,
    backend: Backend,
    /// Vendor and device numbers, which the same card has under every interface.
    model: (u32, u32),
}

impl Listing {
    fn of(info: &AdapterInfo) -> Self {
        Self { kind: kind(info.device_type), backend: info.backend, model: (info.vendor, info.device) }
    }
}

fn kind(device_type: DeviceType) -> AdapterKind {
    match device_type {
        DeviceType::DiscreteGpu => AdapterKind::Discrete,
        DeviceType::Cpu => AdapterKind::Software,
        DeviceType::IntegratedGpu | DeviceType::VirtualGpu | DeviceType::Other => AdapterKind::Integrated,
    }
}

/// The listings to keep, best first. A card that several interfaces list is kept under the one that we prefer.
fn ranked(listings: &[Listing]) -> Vec<usize> {
    let preference = |listing: &Listing| {
        [Backend::Metal, Backend::Vulkan, Backend::Dx12].iter().position(|&backend| backend == listing.backend)
    };
    let kept = |&at: &usize| {
        let own = preference(&listings[at]);
        let model = listings[at].model;
        let better = |other: &Listing| other.model == model && preference(other).is_some_and(|other| Some(other) < own);
        own.is_some() && !listings.iter().any(better)
    };
    let mut order: Vec<_> = (0..listings.len()).filter(kept).collect();
    order.sort_by_key(|&at| listings[at].kind);
    order
}

/// How many of `kinds`, which are best first, are in use: those of the best kind, and integrated ones on request.
fn count_in_use(kinds: &[AdapterKind], include_integrated: bool) -> usize {
    kinds
        .iter()
        .take_while(|&&kind| kind == kinds[0] || (include_integrated && kind == AdapterKind::Integrated))
        .count()
}

/// Every adapter that can run our kernels, best first.
pub fn adapters() -> Vec<&'static Adapter> {
    FOUND.iter().map(|found| &found.described).collect()
}

/// The adapters in use, which are the first of [`adapters`].
pub fn in_use() -> Vec<&'static Adapter> {
    let mut all = adapters();
    let kinds: Vec<_> = all.iter().map(|adapter| adapter.kind).collect();
    all.truncate(count_in_use(&kinds, INCLUDE_INTEGRATED.load(Ordering::Relaxed)));
    all
}

/// Whether integrated adapters are in use beside discrete ones.
pub fn set_include_integrated(include: bool) {
    INCLUDE_INTEGRATED.store(include, Ordering::Relaxed);
}

fn found(number: usize) -> Result<&'static Found> {
    FOUND.get(number).ok_or_else(|| Error::Device(format!("there is no GPU number {number}")))
}

/// The device on this one of the [`adapters`], opened on first use.
///
/// With `GANNET_GPU_MINIMAL=1` it has only what every adapter has: no `f64`, no subgroups, no matrix units, and the
/// lowest limits.
pub fn device(number: usize) -> Result<&'static Gpu> {
    let minimal = || std::env::var_os("GANNET_GPU_MINIMAL").is_some_and(|value| value == "1");
    found(number)?.opened.get_or_init(|| open(number, minimal())).clone()
}

/// A further device on this one of the [`adapters`], which has only what every adapter has if `minimal`.
pub fn open(number: usize, minimal: bool) -> Result<&'static Gpu> {
    let (driver, capabilities) = open_driver(number, minimal)?;
    Gpu::new(found(number)?.described.clone(), capabilities, Box::new(driver))
}

/// WebGPU's defaults for computing, and nothing that `adapter` lacks for drawing.
fn least_limits(adapter: &wgpu::Adapter) -> wgpu::Limits {
    let least = wgpu::Limits::default();
    wgpu::Limits {
        max_buffer_size: adapter.limits().max_buffer_size,
        max_storage_buffers_per_shader_stage: least.max_storage_buffers_per_shader_stage,
        max_storage_buffer_binding_size: least.max_storage_buffer_binding_size,
        max_compute_workgroup_storage_size: least.max_compute_workgroup_storage_size,
        max_compute_invocations_per_workgroup: least.max_compute_invocations_per_workgroup,
        max_compute_workgroup_size_x: least.max_compute_workgroup_size_x,
        ..adapter.limits()
    }
}

fn open_driver(number: usize, minimal: bool) -> Result<(Driver, Capabilities)> {
    let Found { adapter, described, .. } = found(number)?;
    // An `f64` is taken apart through 64-bit integers.
    let doubles = Features::SHADER_F64 | Features::SHADER_INT64;
    let matrices = Features::EXPERIMENTAL_COOPERATIVE_MATRIX | Features::SUBGROUP;
    let offered = |wanted: Features| !minimal && adapter.features().contains(wanted);
    let wanted = [doubles, Features::SUBGROUP, matrices, matrices | Features::SHADER_F16];
    let features = wanted.into_iter().filter(|&wanted| offered(wanted)).fold(Features::empty(), Features::union);
    let limits = if minimal { least_limits(adapter) } else { adapter.limits() };
    let bindings = limits.max_buffers_and_acceleration_structures_per_shader_stage - 1;
    let mut capabilities = Capabilities {
        f64: offered(doubles),
        shared_bytes: limits.max_compute_workgroup_storage_size,
        bindings: bindings.min(limits.max_storage_buffers_per_shader_stage).min(64) as usize,
        binding_bytes: 1 << limits.max_storage_buffer_binding_size.ilog2().min(31),
        widens_halves: !minimal,
        ..Capabilities::default()
    };
    let descriptor = wgpu::DeviceDescriptor {
        required_features: features,
        required_limits: limits,
        // SAFETY: the only such feature is cooperative matrices, which our kernels load and store within shared arrays.
        experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
        ..Default::default()
    };
    let (device, queue) = pollster::block_on(adapter.request_device(&descriptor))
        .map_err(|cause| Error::Device(format!("{} could not be opened: {cause}", described.name)))?;
    let driver = Driver::new(Guarded::new(device, queue), described, capabilities)?;
    if offered(Features::SUBGROUP) {
        let AdapterInfo { subgroup_min_size, subgroup_max_size, name, .. } = adapter.get_info();
        // A device that cannot compile the probe does without subgroups.
        let found = driver.probe_subgroups().unwrap_or(0);
        let subgroups = Subgroups::new(found, [subgroup_min_size, subgroup_max_size], name.starts_with("Apple"));
        capabilities.subgroup = subgroups.width;
        if subgroups.is_exact && offered(matrices) {
            let halves = cooperative(adapter, CooperativeScalarType::F16).filter(|_| offered(Features::SHADER_F16));
            capabilities.cooperative = [halves, cooperative(adapter, CooperativeScalarType::F32)];
        }
    }
    Ok((driver, capabilities))
}

/// The largest square matrices of these `factors` that `adapter` multiplies with sums in `f32`.
fn cooperative(adapter: &wgpu::Adapter, factors: CooperativeScalarType) -> Option<Cooperative> {
    let fitting = adapter.cooperative_matrix_properties().into_iter().filter(|offer| {
        (offer.ab_type, offer.cr_type) == (factors, CooperativeScalarType::F32)
            && [offer.n_size, offer.k_size] == [offer.m_size; 2]
            && [8, 16].contains(&offer.m_size)
    });
    let side = fitting.map(|offer| offer.m_size).max()?;
    Some(Cooperative { side, halves: factors == CooperativeScalarType::F16 })
}

/// A driver of its own on the best adapter, if there is one.
#[cfg(test)]
pub(super) fn test_driver() -> Option<(Driver, Capabilities)> {
    if adapters().is_empty() {
        eprintln!("skipped: there is no GPU adapter");
        return None;
    }
    Some(open_driver(0, false).unwrap())
}

/// The card's own memory, or main memory if it has none. `wgpu` does not tell, so Vulkan or DirectX is asked.
fn memory(adapter: &wgpu::Adapter) -> Option<u64> {
    #[cfg(any(windows, target_os = "linux"))]
    // SAFETY: the handles are only queried, while `adapter` keeps them alive.
    unsafe {
        if let Some(vulkan) = adapter.as_hal::<wgpu::hal::api::Vulkan>() {
            const DEVICE_LOCAL: u32 = 1;
            let instance = vulkan.shared_instance().raw_instance();
            let memory = instance.get_physical_device_memory_properties(vulkan.raw_physical_device());
            let own = memory.memory_heaps_as_slice().iter().filter(|heap| heap.flags.as_raw() & DEVICE_LOCAL != 0);
            return own.map(|heap| heap.size).max();
        }
    }
    let is_discrete = adapter.get_info().device_type == DeviceType::DiscreteGpu;
    #[cfg(windows)]
    // SAFETY: as above.
    unsafe {
        if let Some(direct) = adapter.as_hal::<wgpu::hal::api::Dx12>().filter(|_| is_discrete) {
            return direct.as_raw().GetDesc2().ok().map(|description| description.DedicatedVideoMemory as u64);
        }
    }
    gannet_kernels::host::memory().filter(|_| !is_discrete)
}

#[cfg(test)]
mod tests {
    use AdapterKind::{Discrete, Integrated, Software};

    use super::*;

    fn listing(kind: AdapterKind, backend: Backend, model: u32) -> Listing {
        Listing { kind, backend, model: (1, model) }
    }

    #[test]
    fn discrete_cards_come_first_and_each_card_once() {
        let windows_laptop = [
            listing(Integrated, Backend::Vulkan, 1),
            listing(Discrete, Backend::Vulkan, 2),
            listing(Integrated, Backend::Dx12, 1),
            listing(Discrete, Backend::Dx12, 2),
            listing(Software, Backend::Dx12, 3),
            listing(Discrete, Backend::Gl, 2),
        ];
        assert_eq!(ranked(&windows_laptop), [1, 0, 4]);
        let twins = [Backend::Dx12, Backend::Dx12, Backend::Vulkan, Backend::Vulkan]
            .map(|backend| listing(Discrete, backend, 1));
        assert_eq!(ranked(&twins), [2, 3]);
        assert_eq!(ranked(&[listing(Software, Backend::Vulkan, 1), listing(Discrete, Backend::Dx12, 2)]), [1, 0]);
        assert_eq!(ranked(&[listing(Discrete, Backend::Gl, 1)]), []);
    }

    #[test]
    fn lesser_adapters_are_left_out_beside_better_ones() {
        let in_use = |kinds: &[AdapterKind]| [false, true].map(|include| count_in_use(kinds, include));
        assert_eq!(in_use(&[Discrete, Discrete, Integrated, Software]), [2, 3]);
        assert_eq!(in_use(&[Integrated, Software]), [1, 1]);
        assert_eq!(in_use(&[Discrete, Software]), [1, 1]);
        assert_eq!(in_use(&[Software]), [1, 1]);
        assert_eq!(in_use(&[]), [0, 0]);
    }

    #[test]
    fn a_lost_device_gives_errors() {
        let Some((driver, capabilities)) = test_driver() else { return };
        let guarded = driver.guarded.clone();
        let gpu = Gpu::new(adapters()[0].clone(), capabilities, Box::new(driver)).unwrap();
        let memory = gpu.upload(&[1; 8]).unwrap();
        guarded.device.destroy();
        let error = gpu.download(memory.at(0), &mut [0; 8]).unwrap_err();
        assert!(matches!(error, Error::Device(_)), "{error:?}");
        assert_eq!(gpu.allocate(8).err(), Some(error));
    }
}
