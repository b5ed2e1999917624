//! Kernels compiled for a device, and launches resolved to its bindings.

use std::collections::HashMap;
use std::num::NonZeroU64;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use smallvec::SmallVec;

use super::{Guarded, Pooled, lock};
use crate::ir::Kernel;
use crate::print::{self, wgsl};
use crate::{Capabilities, Error, Launch, Result};

/// Compiled kernels that are kept. Past this, all are dropped and those in use are compiled again.
const MOST_PIPELINES: usize = 4096;

/// The number of bindings that each of a kernel's buffers takes.
type Pieces = SmallVec<[usize; 8]>;

pub(super) struct Pipeline {
    pub(super) pipeline: wgpu::ComputePipeline,
    pub(super) layout: wgpu::BindGroupLayout,
}

/// Some bytes of a buffer.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Window {
    pub(super) buffer: wgpu::Buffer,
    pub(super) bytes: Range<usize>,
}

/// A launch with all that the device needs.
pub(super) struct Dispatch {
    pub(super) pipeline: Arc<Pipeline>,
    pub(super) windows: Vec<Window>,
    pub(super) words: Vec<u32>,
    pub(super) groups: u32,
}

type Variant = (Arc<Kernel>, Pieces);

pub(super) struct Pipelines {
    guarded: Guarded,
    capabilities: Capabilities,
    alignment: usize,
    compiled: Mutex<HashMap<Variant, Arc<Pipeline>>>,
}

impl Pipelines {
    pub(super) fn new(guarded: Guarded, capabilities: Capabilities) -> Self {
        let alignment = (guarded.device.limits().min_storage_buffer_offset_alignment as usize).max(16);
        Self { guarded, capabilities, alignment, compiled: Mutex::default() }
    }

    /// `launch` on these bytes of a buffer for each of its kernel's.
    pub(super) fn dispatch(&self, launch: &Launch, slots: &[(&Pooled, Range<usize>)]) -> Result<Dispatch> {
        let mut windows = Vec::new();
        let mut pieces = Pieces::new();
        let mut words = vec![0, 0, launch.groups];
        for ((pooled, bytes), buffer) in slots.iter().zip(&launch.kernel.buffers) {
            let end = bytes.end.max(1).next_multiple_of(16);
            let first = bytes.start.min(end - 1) / self.alignment * self.alignment;
            let step = self.capabilities.binding_bytes;
            words.push(((bytes.start - first) / buffer.dtype.size_of()) as u32);
            pieces.push((end - first).div_ceil(step));
            let window = |start: usize| Window { buffer: pooled.buffer.clone(), bytes: start..end.min(start + step) };
            windows.extend((first..end).step_by(step).map(window));
        }
        let Capabilities { bindings, binding_bytes, .. } = self.capabilities;
        if windows.len() > bindings {
            let wanted = windows.len();
            let size = binding_bytes >> 20;
            return Err(Error::Unsupported(format!(
                "the operands take {wanted} bindings of {size} MiB, and a kernel on this GPU has {bindings}; split them"
            )));
        }
        words.extend(&launch.parameters);
        words.resize(words.len().next_multiple_of(4), 0);

        let key = (launch.kernel.clone(), pieces);
        let known = lock(&self.compiled).get(&key).cloned();
        let pipeline = match known {
            Some(pipeline) => pipeline,
            None => {
                let pipeline = Arc::new(self.compile(launch, &key.1)?);
                let mut compiled = lock(&self.compiled);
                if compiled.len() >= MOST_PIPELINES {
                    compiled.clear();
                }
                compiled.entry(key).or_insert(pipeline).clone()
            }
        };
        Ok(Dispatch { pipeline, windows, words, groups: launch.groups })
    }

    fn compile(&self, Launch { name, kernel, .. }: &Launch, pieces: &[usize]) -> Result<Pipeline> {
        let source = wgsl::print(kernel, pieces, self.capabilities.binding_bytes);
        print::dump(name, "wgsl", &source)?;
        let bindings = kernel.buffers.iter().zip(pieces);
        let written: Vec<_> =
            bindings.flat_map(|(buffer, &pieces)| std::iter::repeat_n(buffer.written, pieces)).collect();
        Pipeline::compile(&self.guarded, name, source, &written)
    }
}

impl Pipeline {
    /// The shader `source`, whose binding 0 is its words. Each further one is storage, which is `written` or only read.
    pub(super) fn compile(guarded: &Guarded, name: &str, source: String, written: &[bool]) -> Result<Self> {
        let storage = written.iter().map(|written| wgpu::BufferBindingType::Storage { read_only: !written });
        let entry = |(binding, ty)| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer {
                ty,
                has_dynamic_offset: binding == 0,
                min_binding_size: None::<NonZeroU64>,
            },
            count: None,
        };
        let entries: Vec<_> =
            (0..).zip([wgpu::BufferBindingType::Uniform].into_iter().chain(storage)).map(entry).collect();
        // A software device runs in this process, so there a stray access must not get through.
        let mut checks = wgpu::ShaderRuntimeChecks::unchecked();
        checks.bounds_checks = guarded.device.adapter_info().device_type == wgpu::DeviceType::Cpu;

        let label = Some(name);
        let mut messages = Vec::new();
        let pipeline = guarded.attempt(|device| {
            let module = wgpu::ShaderModuleDescriptor { label, source: wgpu::ShaderSource::Wgsl(source.into()) };
            // SAFETY: our kernels check users' indices and divisors, stay inside their arrays, and bound their loops.
            let module = unsafe { device.create_shader_module_trusted(module, checks) };
            messages = pollster::block_on(module.get_compilation_info()).messages;
            let layout = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label, entries: &entries });
            let layouts =
                wgpu::PipelineLayoutDescriptor { label, bind_group_layouts: &[Some(&layout)], immediate_size: 0 };
            let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label,
                layout: Some(&device.create_pipeline_layout(&layouts)),
                module: &module,
                entry_point: Some("main"),
                compilation_options: wgpu::PipelineCompilationOptions {
                    zero_initialize_workgroup_memory: false,
                    ..Default::default()
                },
                cache: None,
            });
            Self { pipeline, layout }
        });
        guarded.healthy()?;
        pipeline.map_err(|cause| {
            let cause = messages.into_iter().next().map_or_else(|| cause.to_string(), |first| first.message);
            Error::Device(format!("the GPU's compiler refused the {name} kernel: {}", cause.trim()))
        })
    }
}

#[cfg(test)]
mod tests {
    use gannet_kernels::{Dtype, Layout};

    use crate::ir::Buffer;
    use crate::ops::testing::logical_device;
    use crate::{Error, Script};

    #[test]
    fn more_operands_than_bindings_are_refused() {
        let Some(gpu) = logical_device() else { return };
        let mut script = Script::new(gpu);
        let layout = Layout::contiguous(&[4]).unwrap();
        let arrays: Vec<_> =
            (0..=gpu.capabilities().bindings).map(|_| script.given(Dtype::I32, layout).unwrap()).collect();
        let written = script.for_each("fill", 4, |index| {
            arrays.iter().for_each(|&array| Buffer::new(array).store(index, index));
        });
        let memories: Vec<_> = arrays.iter().map(|_| gpu.allocate(16).unwrap()).collect();
        let regions: Vec<_> = memories.iter().map(|memory| memory.at(0)).collect();
        let outcome = written.and_then(|()| gpu.run(&script, &regions));
        assert!(matches!(&outcome, Err(Error::Unsupported(cause)) if cause.contains("bindings")), "{outcome:?}");
        gpu.synchronize().unwrap();
    }
}
