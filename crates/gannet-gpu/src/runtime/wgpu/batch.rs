//! Commands gathered for one submission, which costs far more than a dispatch.
//!
//! Drivers kill a submission that takes about two seconds. So one holds only so much work, and a dispatch of more is cut.

use std::collections::{HashMap, VecDeque};
use std::num::NonZeroU64;

use super::Guarded;
use super::pass_counter::PassCounter;
use super::pipelines::{Dispatch, Window};
use crate::print::wgsl::GROUP_WORDS;
use crate::{AdapterKind, Result};

/// Commands after which the device is set to work.
const LONGEST_BATCH: usize = 256;
/// The work in a submission, in multiplications. It is a third of a second at 100 billion a second, which is slow for an
/// integrated GPU, and less at the trillion of a slow card.
const MOST_WORK: u64 = 1 << 35;
const MOST_WORK_OF_A_CARD: u64 = 1 << 37;
/// Submissions that the host may run ahead by, which bounds the memory that they stage.
const IN_FLIGHT: usize = 4;
/// The room for the parameters and small uploads of one batch.
const STAGING_BYTES: usize = 1 << 20;
/// Further room for the parameters of the counter, which must not start another batch. It runs twice at most after a
/// step.
const COUNTER_BYTES: usize = 4096;
/// Bind groups that are kept for the next step, which mostly gets the same buffers from the pool.
const MOST_GROUPS: usize = 8192;
/// What every device allows on one axis of a dispatch.
const WIDEST_GRID: u32 = 65_535;

enum Step {
    Dispatch { pipeline: wgpu::ComputePipeline, group: wgpu::BindGroup, words_at: u32, groups: u32 },
    Copy { source: (wgpu::Buffer, u64), target: (wgpu::Buffer, u64), bytes: u64 },
}

pub(super) struct Batch {
    guarded: Guarded,
    steps: Vec<Step>,
    /// The work of the steps, and the most that they may have.
    work: u64,
    most_work: u64,
    counter: PassCounter,
    /// Whether something has been gathered that the counter does not cover yet.
    is_uncounted: bool,
    /// What is written to `staging_buffer` ahead of the steps.
    staging: Vec<u8>,
    staging_buffer: wgpu::Buffer,
    alignment: usize,
    groups: HashMap<(wgpu::BindGroupLayout, usize, Vec<Window>), wgpu::BindGroup>,
    in_flight: VecDeque<wgpu::SubmissionIndex>,
}

impl Batch {
    pub(super) fn new(guarded: Guarded, kind: AdapterKind) -> Result<Self> {
        let usage = wgpu::BufferUsages::UNIFORM | wgpu::BufferUsages::COPY_SRC | wgpu::BufferUsages::COPY_DST;
        Ok(Self {
            steps: Vec::new(),
            work: 0,
            most_work: if kind == AdapterKind::Discrete { MOST_WORK_OF_A_CARD } else { MOST_WORK },
            counter: PassCounter::new(&guarded)?,
            is_uncounted: false,
            staging: Vec::new(),
            staging_buffer: guarded.buffer(STAGING_BYTES + COUNTER_BYTES, usage)?,
            alignment: guarded.device.limits().min_uniform_buffer_offset_alignment as usize,
            groups: HashMap::new(),
            in_flight: VecDeque::new(),
            guarded,
        })
    }

    /// Submits what was gathered, unless a further step with so many `bytes` to stage and so much `work` fits.
    fn make_room(&mut self, bytes: usize, work: u64) -> Result {
        let is_full = self.steps.len() >= LONGEST_BATCH
            || self.staging.len() + bytes > STAGING_BYTES
            || self.work.saturating_add(work) > self.most_work;
        if is_full { self.submit().map(drop) } else { Ok(()) }
    }

    /// Adds `bytes` to the staged ones, and returns where they start.
    fn stage(&mut self, bytes: &[u8]) -> usize {
        let start = self.staging.len();
        self.staging.extend_from_slice(bytes);
        self.staging.resize(self.staging.len().next_multiple_of(self.alignment), 0);
        start
    }

    fn copy(&mut self, source: (&wgpu::Buffer, usize), target: (&wgpu::Buffer, usize), bytes: usize) {
        let [source, target] = [source, target].map(|(buffer, offset)| (buffer.clone(), offset as u64));
        self.steps.push(Step::Copy { source, target, bytes: bytes as u64 });
    }

    /// Ends a compute pass.
    fn end_pass(&mut self) {
        let increment = self.counter.increment();
        self.push(&increment);
        self.is_uncounted = false;
    }

    /// Copies each of `sources` to the next bytes of `readback`, and then the counter. Returns what that should be.
    pub(super) fn read(&mut self, sources: &[Window], readback: &wgpu::Buffer) -> u32 {
        // Also if nothing has run, so that the buffer cannot hold the right number from an earlier read.
        self.end_pass();
        let counter = Window { buffer: self.counter.buffer.clone(), bytes: 0..4 };
        let mut start = 0;
        for Window { buffer, bytes } in sources.iter().chain([&counter]) {
            self.copy((buffer, bytes.start), (readback, start), bytes.len());
            start += bytes.len();
        }
        self.counter.expected
    }

    pub(super) fn upload(&mut self, target: &wgpu::Buffer, offset: usize, bytes: &[u8]) -> Result {
        // The whole words of a large upload bypass the staging buffer.
        let direct = if bytes.len() > STAGING_BYTES / 4 { bytes.len() / 4 * 4 } else { 0 };
        if direct > 0 {
            // A write goes ahead of the next submission, in which earlier steps may still want the old content.
            self.submit()?;
            self.guarded.drive(|| {
                self.guarded.queue.write_buffer(target, offset as u64, &bytes[..direct]);
                Ok(())
            })?;
            self.end_pass();
            self.submit()?;
        }
        if direct < bytes.len() {
            self.make_room(bytes.len() - direct, 0)?;
            if matches!(self.steps.last(), Some(Step::Dispatch { .. })) {
                self.end_pass();
            }
            let start = self.stage(&bytes[direct..]);
            let staging = self.staging_buffer.clone();
            self.copy((&staging, start), (target, offset + direct), (bytes.len() - direct).next_multiple_of(4));
            self.is_uncounted = true;
        }
        Ok(())
    }

    /// Adds a kernel's `dispatch`, each group of which does so much work.
    pub(super) fn dispatch(&mut self, mut dispatch: Dispatch, work_of_group: u64) -> Result {
        let all = dispatch.groups;
        let most = (self.most_work / work_of_group).clamp(1, u32::MAX.into()) as u32;
        for first in (0..all).step_by(most as usize) {
            dispatch.groups = most.min(all - first);
            dispatch.words[GROUP_WORDS].copy_from_slice(&[first, first + dispatch.groups]);
            let work = work_of_group.saturating_mul(dispatch.groups.into());
            self.make_room(4 * dispatch.words.len(), work)?;
            self.push(&dispatch);
            self.work = self.work.saturating_add(work);
            self.is_uncounted = true;
        }
        Ok(())
    }

    fn push(&mut self, Dispatch { pipeline, windows, words, groups }: &Dispatch) {
        let words_at = self.stage(bytemuck::cast_slice(words)) as u32;
        if self.groups.len() >= MOST_GROUPS {
            self.forget_groups();
        }
        let key = (pipeline.layout.clone(), 4 * words.len(), windows.clone());
        let group = self.groups.entry(key).or_insert_with_key(|key| {
            let layout = &key.0;
            let words = Window { buffer: self.staging_buffer.clone(), bytes: 0..key.1 };
            let entries: Vec<_> = (0..).zip([&words].into_iter().chain(&key.2)).map(entry).collect();
            self.guarded.device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries: &entries })
        });
        let pipeline = pipeline.pipeline.clone();
        let group = group.clone();
        self.steps.push(Step::Dispatch { pipeline, group, words_at, groups: *groups });
    }

    /// Lets go of the buffers that kept bind groups hold.
    pub(super) fn forget_groups(&mut self) {
        self.groups.clear();
    }

    /// Sets the device to work on what was gathered, and returns the latest submission.
    pub(super) fn submit(&mut self) -> Result<Option<wgpu::SubmissionIndex>> {
        if self.is_uncounted {
            self.end_pass();
        }
        if !self.steps.is_empty() {
            self.send()?;
        }
        Ok(self.in_flight.back().cloned())
    }

    fn send(&mut self) -> Result {
        let steps = std::mem::take(&mut self.steps);
        let Guarded { device, queue, .. } = &self.guarded;
        let submission = self.guarded.drive(|| {
            queue.write_buffer(&self.staging_buffer, 0, &self.staging);
            queue.submit([encode(device, &steps)]).ok_or_else(|| "it takes no more work".to_owned())
        });
        self.staging.clear();
        self.work = 0;
        self.in_flight.push_back(submission?);
        if self.in_flight.len() > IN_FLIGHT { self.guarded.wait(self.in_flight.pop_front()) } else { Ok(()) }
    }
}

fn entry((binding, Window { buffer, bytes }): (u32, &Window)) -> wgpu::BindGroupEntry<'_> {
    let offset = bytes.start as u64;
    let size = NonZeroU64::new(bytes.len() as u64);
    wgpu::BindGroupEntry {
        binding,
        resource: wgpu::BindingResource::Buffer(wgpu::BufferBinding { buffer, offset, size }),
    }
}

fn encode(device: &wgpu::Device, steps: &[Step]) -> wgpu::CommandBuffer {
    let mut encoder = device.create_command_encoder(&Default::default());
    for run in steps.chunk_by(|a, b| matches!((a, b), (Step::Dispatch { .. }, Step::Dispatch { .. }))) {
        if let Step::Copy { source, target, bytes } = &run[0] {
            encoder.copy_buffer_to_buffer(&source.0, source.1, &target.0, target.1, *bytes);
            continue;
        }
        let mut pass = encoder.begin_compute_pass(&Default::default());
        for step in run {
            if let Step::Dispatch { pipeline, group, words_at, groups } = step {
                let rows = groups.div_ceil(WIDEST_GRID);
                pass.set_pipeline(pipeline);
                pass.set_bind_group(0, group, &[*words_at]);
                pass.dispatch_workgroups(groups.div_ceil(rows), rows, 1);
            }
        }
    }
    encoder.finish()
}

#[cfg(test)]
mod tests {
    use gannet_kernels::{Dtype, Layout};

    use super::super::adapters::test_driver;
    use super::super::{Driver, lock};
    use super::Step;
    use crate::ops::gemm::matmul;
    use crate::ops::testing::{logical_device, whole_numbers};
    use crate::{Binding, Block, Command, Error, Runtime, Script};

    const SIDE: usize = 150;

    /// A script that squares a matrix, and a driver with that matrix and room for the result.
    fn squaring() -> Option<(Script, Driver, [Box<Block>; 2])> {
        let mut script = Script::new(logical_device()?);
        let (driver, _) = test_driver()?;
        let [x, out] = [(); 2].map(|()| script.given(Dtype::F32, Layout::contiguous(&[SIDE, SIDE]).unwrap()).unwrap());
        matmul(&mut script, x, x, None, out).unwrap();
        let blocks = [(); 2].map(|()| driver.allocate(4 * SIDE * SIDE).unwrap());
        driver.upload(start(&*blocks[0]), bytemuck::cast_slice(&whole_numbers(SIDE * SIDE))).unwrap();
        Some((script, driver, blocks))
    }

    fn start(block: &Block) -> Binding<'_> {
        Binding { block, offset: 0 }
    }

    fn run(script: &Script, driver: &Driver, blocks: &[Box<Block>; 2]) {
        driver.run(script, &[None, Some(start(&*blocks[0])), Some(start(&*blocks[1]))]).unwrap();
    }

    fn read(driver: &Driver, block: &Block) -> crate::Result<Vec<f32>> {
        let mut values = vec![0f32; SIDE * SIDE];
        driver.download(&mut [(start(block), bytemuck::cast_slice_mut(&mut values))]).map(|()| values)
    }

    #[test]
    fn work_that_the_device_dropped_in_silence_is_an_error() {
        // A whole submission, only the first of its passes, and only the parameters that go ahead of it.
        let losses: [fn(&mut super::Batch); 3] = [
            |batch| batch.steps.clear(),
            |batch| {
                let end = batch.steps.iter().position(|step| matches!(step, Step::Copy { .. })).unwrap();
                batch.steps.drain(..end);
            },
            |batch| batch.staging.clear(),
        ];
        for lose in losses {
            let Some((script, driver, blocks)) = squaring() else { return };
            run(&script, &driver, &blocks);
            read(&driver, &*blocks[1]).unwrap();
            run(&script, &driver, &blocks);
            driver.upload(start(&*blocks[0]), &[0; 4]).unwrap();
            let mut batch = lock(&driver.batch);
            batch.end_pass();
            lose(&mut batch);
            batch.submit().unwrap();
            drop(batch);
            let error = read(&driver, &*blocks[1]).unwrap_err();
            assert!(matches!(&error, Error::Device(cause) if cause.contains("did not finish")), "{error:?}");
            assert_eq!(driver.synchronize(), Err(error));
        }
    }

    #[test]
    fn a_long_dispatch_is_cut_into_submissions() {
        let Some((script, driver, blocks)) = squaring() else { return };
        let [Command::Launch(launch)] = script.commands() else { panic!("it is one kernel") };
        let work = launch.work_of_group() * u64::from(launch.groups);
        let multiplications = SIDE.pow(3) as u64;
        assert!((multiplications..20 * multiplications).contains(&work), "{work}");

        lock(&driver.batch).most_work = 2 * launch.work_of_group();
        let before = lock(&driver.batch).counter.expected;
        run(&script, &driver, &blocks);
        let submitted = lock(&driver.batch).counter.expected - before;
        assert_eq!(submitted + 1, launch.groups.div_ceil(2));
        let x = whole_numbers(SIDE * SIDE);
        let found = read(&driver, &*blocks[1]).unwrap();
        let element = |at: usize| (0..SIDE).map(|term| x[at / SIDE * SIDE + term] * x[term * SIDE + at % SIDE]).sum();
        assert!(found == (0..SIDE * SIDE).map(element).collect::<Vec<f32>>());
    }
}
