//! Metal, Vulkan and DirectX, through `wgpu`.

#[allow(unsafe_code)]
mod adapters;
mod batch;
mod pass_counter;
#[allow(unsafe_code)]
mod pipelines;
mod subgroups;

use std::sync::{Arc, Mutex, OnceLock};

pub use adapters::{adapters, device, in_use, open, set_include_integrated};
use batch::Batch;
use pipelines::{Pipelines, Window};

use super::lock;
use super::pool::Pool;
use crate::{Adapter, AdapterKind, Binding, Block, Capabilities, Command, Error, Result, Runtime, Script};

/// The most bytes that are staged at once on their way to or from the device.
const STAGED_BYTES: usize = 32 << 20;

type Pooled = super::pool::Pooled<wgpu::Buffer>;

/// A device whose errors are values: left to itself, `wgpu` panics on them.
#[derive(Clone)]
struct Guarded {
    device: wgpu::Device,
    queue: wgpu::Queue,
    /// Why the device can no longer be trusted.
    failure: Arc<OnceLock<String>>,
}

impl Guarded {
    fn new(device: wgpu::Device, queue: wgpu::Queue) -> Self {
        let failure = Arc::new(OnceLock::new());
        let (on_error, on_loss) = (failure.clone(), failure.clone());
        device.on_uncaptured_error(Arc::new(move |error| drop(on_error.set(format!("the GPU failed: {error}")))));
        device.set_device_lost_callback(move |reason, detail| {
            drop(on_loss.set(format!("the GPU was lost ({reason:?}) {detail}").trim().to_owned()));
        });
        Self { device, queue, failure }
    }

    fn healthy(&self) -> Result {
        self.failure.get().map_or(Ok(()), |failure| Err(Error::Device(failure.clone())))
    }

    /// Calls `create`, and returns the error that it meets without giving the device up.
    fn attempt<T>(&self, create: impl FnOnce(&wgpu::Device) -> T) -> std::result::Result<T, wgpu::Error> {
        use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};
        let scopes = [Validation, Internal, OutOfMemory].map(|filter| self.device.push_error_scope(filter));
        let created = create(&self.device);
        let errors: Vec<_> = scopes.into_iter().rev().filter_map(|scope| pollster::block_on(scope.pop())).collect();
        errors.into_iter().next().map_or(Ok(created), Err)
    }

    fn buffer(&self, bytes: usize, usage: wgpu::BufferUsages) -> Result<wgpu::Buffer> {
        let descriptor = wgpu::BufferDescriptor { label: None, size: bytes as u64, usage, mapped_at_creation: false };
        let buffer = self.attempt(|device| device.create_buffer(&descriptor));
        self.healthy()?;
        buffer.map_err(|_| Error::OutOfMemory(bytes))
    }

    /// Calls into `wgpu` where it panics if the driver reports a lost device.
    fn drive<T>(&self, call: impl FnOnce() -> std::result::Result<T, String>) -> Result<T> {
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(call));
        let outcome = outcome.unwrap_or_else(|_| Err("its driver failed".to_owned()));
        let outcome = outcome.map_err(|cause| self.failure.get_or_init(|| format!("the GPU was lost: {cause}")));
        self.healthy()?;
        outcome.map_err(|failure| Error::Device(failure.clone()))
    }

    /// Waits for a submission, or for all.
    fn wait(&self, submission_index: Option<wgpu::SubmissionIndex>) -> Result {
        let until = wgpu::PollType::Wait { submission_index, timeout: None };
        self.drive(|| self.device.poll(until).map(drop).map_err(|cause| cause.to_string()))
    }
}

struct Driver {
    guarded: Guarded,
    pool: Arc<Pool<wgpu::Buffer>>,
    pipelines: Pipelines,
    batch: Mutex<Batch>,
    /// Buffers through which small reads come back.
    readback_buffers: Mutex<Vec<wgpu::Buffer>>,
}

impl Driver {
    /// The size of a readback buffer that is kept.
    const SMALL_READ: usize = 64 << 10;

    fn new(guarded: Guarded, adapter: &Adapter, capabilities: Capabilities) -> Result<Self> {
        // An integrated GPU goes on into main memory when its own share is full.
        let memory =
            if adapter.kind == AdapterKind::Discrete { adapter.memory } else { gannet_kernels::host::memory() };
        let largest = usize::try_from(guarded.device.limits().max_buffer_size).unwrap_or(usize::MAX / 2) / 16 * 16;
        Ok(Self {
            pool: Pool::new(256, largest, memory),
            pipelines: Pipelines::new(guarded.clone(), capabilities),
            batch: Mutex::new(Batch::new(guarded.clone(), adapter.kind)?),
            readback_buffers: Mutex::default(),
            guarded,
        })
    }

    /// Reads up to [`STAGED_BYTES`] and a little, in one round trip.
    fn read(&self, reads: &mut [(Binding, &mut [u8])]) -> Result {
        // Copies move whole words.
        let window = |(source, bytes): &(Binding, &mut [u8])| {
            let bytes = source.offset / 4 * 4..(source.offset + bytes.len()).next_multiple_of(4);
            Window { buffer: Pooled::of(*source).buffer.clone(), bytes }
        };
        let sources: Vec<_> = reads.iter().map(window).collect();
        let total = sources.iter().map(|source| source.bytes.len()).sum::<usize>() + size_of::<u32>();
        let kept = if total <= Self::SMALL_READ { lock(&self.readback_buffers).pop() } else { None };
        let usage = wgpu::BufferUsages::MAP_READ | wgpu::BufferUsages::COPY_DST;
        let readback = kept.map_or_else(|| self.guarded.buffer(total.max(Self::SMALL_READ), usage), Ok)?;
        let mut batch = lock(&self.batch);
        let counter = batch.read(&sources, &readback);
        let submission = batch.submit()?;
        drop(batch);

        let (sender, mapped) = std::sync::mpsc::channel();
        readback.map_async(wgpu::MapMode::Read, ..total as u64, move |outcome| drop(sender.send(outcome)));
        self.guarded.wait(submission)?;
        self.guarded.drive(|| {
            mapped.recv().map_err(|cause| cause.to_string())?.map_err(|cause| cause.to_string())?;
            let view = readback.get_mapped_range(..total as u64).map_err(|cause| cause.to_string())?;
            let mut start = 0;
            if !view.ends_with(&counter.to_ne_bytes()) {
                return Err("it did not finish some of its work; it may have run out of memory or of time".into());
            }
            for (read, source) in reads.iter_mut().zip(&sources) {
                read.1.copy_from_slice(&view[start + read.0.offset % 4..][..read.1.len()]);
                start += source.bytes.len();
            }
            drop(view);
            readback.unmap();
            Ok(())
        })?;
        if total <= Self::SMALL_READ {
            lock(&self.readback_buffers).push(readback);
        }
        Ok(())
    }
}

impl Runtime for Driver {
    fn allocate(&self, bytes: usize) -> Result<Box<Block>> {
        self.guarded.healthy()?;
        // The device lets go of a buffer only when the commands that use it have ended.
        let make_room = || {
            self.release_memory();
            self.synchronize()
        };
        if self.pool.should_clear_for(bytes) {
            make_room()?;
        }
        let usage = wgpu::BufferUsages::STORAGE | wgpu::BufferUsages::COPY_SRC | wgpu::BufferUsages::COPY_DST;
        let take = || self.pool.take(bytes, |size| self.guarded.buffer(size, usage));
        Ok(Box::new(take().or_else(|_| make_room().and_then(|()| take()))?))
    }

    fn upload(&self, target: Binding, bytes: &[u8]) -> Result {
        for (number, part) in bytes.chunks(STAGED_BYTES).enumerate() {
            lock(&self.batch).upload(&Pooled::of(target).buffer, target.offset + number * STAGED_BYTES, part)?;
        }
        self.guarded.healthy()
    }

    fn download(&self, reads: &mut [(Binding, &mut [u8])]) -> Result {
        if reads.iter().all(|read| read.1.len() <= STAGED_BYTES) {
            return self.read(reads);
        }
        for (source, bytes) in reads {
            for (number, part) in bytes.chunks_mut(STAGED_BYTES).enumerate() {
                self.read(&mut [(Binding { offset: source.offset + number * STAGED_BYTES, ..*source }, part)])?;
            }
        }
        Ok(())
    }

    fn run(&self, script: &Script, bindings: &[Option<Binding>]) -> Result {
        self.guarded.healthy()?;
        // Every kernel is compiled before any runs, so that a failure changes nothing.
        let mut dispatches = Vec::with_capacity(script.commands().len());
        for command in script.commands() {
            let Command::Launch(launch) = command else { unreachable!("this runtime accepts no product") };
            let window = |&slot: &usize| {
                let binding = bindings[slot].expect("each slot that is used is bound");
                (Pooled::of(binding), binding.offset..binding.offset + script.slots()[slot].bytes)
            };
            let dispatch = self.pipelines.dispatch(launch, &launch.slots.iter().map(window).collect::<Vec<_>>())?;
            dispatches.push((dispatch, launch.work_of_group()));
        }
        let mut batch = lock(&self.batch);
        dispatches.into_iter().try_for_each(|(dispatch, work)| batch.dispatch(dispatch, work))?;
        if script.replayed {
            batch.submit()?;
        }
        Ok(())
    }

    fn synchronize(&self) -> Result {
        self.read(&mut [])
    }

    fn release_memory(&self) {
        lock(&self.batch).forget_groups();
        self.pool.clear();
    }
}
