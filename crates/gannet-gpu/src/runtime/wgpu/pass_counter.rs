//! A count of compute passes that the device keeps itself.
//!
//! On Metal, `wgpu` reports a command buffer that failed as finished, and memory keeps its old content. So each pass
//! ends by incrementing a number on the device, if all before it have, and each read brings that number back.

use std::sync::Arc;

use super::Guarded;
use super::pipelines::{Dispatch, Pipeline, Window};
use crate::Result;

/// The number comes with the pass's parameters, so that their loss is noticed too.
const SOURCE: &str = "@group(0) @binding(0) var<uniform> words: vec4u;
@group(0) @binding(1) var<storage, read_write> count: u32;
@compute @workgroup_size(1) fn main() { if count + 1u == words.x { count = words.x; } }";

pub(super) struct PassCounter {
    pipeline: Arc<Pipeline>,
    /// The device's number, which starts as zero.
    pub(super) buffer: wgpu::Buffer,
    /// What that should be once all that was gathered has run.
    pub(super) expected: u32,
}

impl PassCounter {
    pub(super) fn new(guarded: &Guarded) -> Result<Self> {
        let pipeline = Arc::new(Pipeline::compile(guarded, "pass_counter", SOURCE.into(), &[true])?);
        let buffer = guarded.buffer(16, wgpu::BufferUsages::STORAGE | wgpu::BufferUsages::COPY_SRC)?;
        Ok(Self { pipeline, buffer, expected: 0 })
    }

    /// What ends the next pass.
    pub(super) fn increment(&mut self) -> Dispatch {
        self.expected = self.expected.wrapping_add(1);
        let windows = vec![Window { buffer: self.buffer.clone(), bytes: 0..16 }];
        Dispatch { pipeline: self.pipeline.clone(), windows, words: vec![self.expected, 0, 0, 0], groups: 1 }
    }
}
