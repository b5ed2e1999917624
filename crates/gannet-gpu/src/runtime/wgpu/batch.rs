//! Commands gathered for one submission, which costs far more than a dispatch.

use std::collections::{HashMap, VecDeque};
use std::num::NonZeroU64;

use super::Guarded;
use super::pipelines::{Dispatch, Window};
use crate::Result;

/// Commands after which the device is set to work.
const LONGEST_BATCH: usize = 256;
/// Submissions that the host may run ahead by, which bounds the memory that they stage.
const IN_FLIGHT: usize = 4;
/// The room for the parameters and small uploads of one batch.
const LUGGAGE_BYTES: usize = 1 << 20;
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
    /// What is written to `luggage_buffer` ahead of the steps.
    luggage: Vec<u8>,
    luggage_buffer: wgpu::Buffer,
    alignment: usize,
    groups: HashMap<(wgpu::BindGroupLayout, usize, Vec<Window>), wgpu::BindGroup>,
    in_flight: VecDeque<wgpu::SubmissionIndex>,
}

impl Batch {
    pub(super) fn new(guarded: Guarded) -> Result<Self> {
        use wgpu::BufferUsages as Usage;
        Ok(Self {
            steps: Vec::new(),
            luggage: Vec::new(),
            luggage_buffer: guarded.buffer(LUGGAGE_BYTES, Usage::UNIFORM | Usage::COPY_SRC | Usage::COPY_DST)?,
            alignment: guarded.device.limits().min_uniform_buffer_offset_alignment as usize,
            groups: HashMap::new(),
            in_flight: VecDeque::new(),
            guarded,
        })
    }

    /// Adds `bytes` to the luggage of the next step, and returns where they start.
    fn pack(&mut self, bytes: &[u8]) -> Result<usize> {
        if self.steps.len() >= LONGEST_BATCH || self.luggage.len() + bytes.len() > LUGGAGE_BYTES {
            self.submit()?;
        }
        let start = self.luggage.len();
        self.luggage.extend_from_slice(bytes);
        self.luggage.resize(self.luggage.len().next_multiple_of(self.alignment), 0);
        Ok(start)
    }

    pub(super) fn copy(&mut self, source: (&wgpu::Buffer, usize), target: (&wgpu::Buffer, usize), bytes: usize) {
        let [source, target] = [source, target].map(|(buffer, offset)| (buffer.clone(), offset as u64));
        self.steps.push(Step::Copy { source, target, bytes: bytes as u64 });
    }

    pub(super) fn upload(&mut self, target: &wgpu::Buffer, offset: usize, bytes: &[u8]) -> Result {
        let direct = if bytes.len() > LUGGAGE_BYTES / 4 { bytes.len() / 4 * 4 } else { 0 };
        if direct > 0 {
            // A write goes ahead of the next submission, in which earlier steps may still want the old content.
            self.submit()?;
            self.guarded.drive(|| {
                self.guarded.queue.write_buffer(target, offset as u64, &bytes[..direct]);
                Ok(())
            })?;
            self.send()?;
        }
        if direct < bytes.len() {
            let (start, luggage) = (self.pack(&bytes[direct..])?, self.luggage_buffer.clone());
            self.copy((&luggage, start), (target, offset + direct), (bytes.len() - direct).next_multiple_of(4));
        }
        Ok(())
    }

    pub(super) fn dispatch(&mut self, Dispatch { pipeline, windows, words, groups }: Dispatch) -> Result {
        let words_at = self.pack(bytemuck::cast_slice(&words))? as u32;
        if self.groups.len() >= MOST_GROUPS {
            self.forget_groups();
        }
        let group = self.groups.entry((pipeline.layout.clone(), 4 * words.len(), windows)).or_insert_with_key(|key| {
            let (layout, words) = (&key.0, Window { buffer: self.luggage_buffer.clone(), bytes: 0..key.1 });
            let entries: Vec<_> = (0..).zip([&words].into_iter().chain(&key.2)).map(entry).collect();
            self.guarded.device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries: &entries })
        });
        self.steps.push(Step::Dispatch { pipeline: pipeline.pipeline.clone(), group: group.clone(), words_at, groups });
        Ok(())
    }

    /// Lets go of the buffers that kept bind groups hold.
    pub(super) fn forget_groups(&mut self) {
        self.groups.clear();
    }

    /// Sets the device to work on what was gathered, and returns the latest submission.
    pub(super) fn submit(&mut self) -> Result<Option<wgpu::SubmissionIndex>> {
        if !self.steps.is_empty() {
            self.send()?;
        }
        Ok(self.in_flight.back().cloned())
    }

    fn send(&mut self) -> Result {
        let (steps, Guarded { device, queue, .. }) = (std::mem::take(&mut self.steps), &self.guarded);
        let submission = self.guarded.drive(|| {
            queue.write_buffer(&self.luggage_buffer, 0, &self.luggage);
            queue.submit([encode(device, &steps)]).ok_or_else(|| "it takes no more work".to_owned())
        });
        self.luggage.clear();
        self.in_flight.push_back(submission?);
        if self.in_flight.len() > IN_FLIGHT { self.guarded.wait(self.in_flight.pop_front()) } else { Ok(()) }
    }
}

fn entry((binding, Window { buffer, bytes }): (u32, &Window)) -> wgpu::BindGroupEntry<'_> {
    let (offset, size) = (bytes.start as u64, NonZeroU64::new(bytes.len() as u64));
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
