//! Finding out how a device deals a group's threads to subgroups.
//!
//! Kernels take a subgroup to be a run of neighbouring threads, in order. WGSL does not promise that, and on Metal `wgpu`
//! only says that a subgroup has 4 to 64 threads. So a kernel is asked.

use std::sync::Arc;

use super::pipelines::{Dispatch, Pipeline, Window};
use super::{Driver, Pooled, lock};
use crate::{Binding, Result, Runtime};

/// The sizes of group that are tried, and so all that a kernel may have if it exchanges values.
const GROUP_SIZES: [usize; 4] = [32, 64, 128, 256];

/// Each `thread` writes the size of its subgroup, its lane, and the thread in the first lane.
const SOURCE: &str = "@group(0) @binding(1) var<storage, read_write> seen: array<vec4u>;
@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) index: u32, @builtin(subgroup_size) size: u32,
        @builtin(subgroup_invocation_id) lane: u32) {
    let thread = index;
    seen[thread] = vec4u(size, lane, subgroupBroadcastFirst(thread), 0u);
}";

/// What kernels may assume of subgroups.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Subgroups {
    /// The fewest neighbours that share one, or 0 if they are not made of neighbours.
    pub(super) width: u32,
    /// Whether every kernel's are of that very width.
    pub(super) is_exact: bool,
}

impl Subgroups {
    /// From the width that the probe `found`, and the least and the most that the adapter names.
    pub(super) fn new(found: u32, [least, most]: [u32; 2], is_apple: bool) -> Self {
        // Intel's and AMD's compilers choose a width for each kernel, so there the probe's may be wider than another's.
        let is_exact = found > 0 && (least == most || is_apple);
        Self { width: if is_exact { found } else { found.min(least) }, is_exact }
    }
}

impl Driver {
    /// The width of the probe's subgroups, or 0 unless they are runs of neighbours.
    pub(super) fn probe_subgroups(&self) -> Result<u32> {
        self.probe(SOURCE)
    }

    fn probe(&self, source: &str) -> Result<u32> {
        let mut narrowest = u32::MAX;
        for threads in GROUP_SIZES {
            let source = source.replace("THREADS", &threads.to_string());
            let pipeline = Arc::new(Pipeline::compile(&self.guarded, "subgroups", source, &[true])?);
            let block = self.allocate(16 * threads)?;
            let mut seen = vec![[0u32; 4]; threads];
            let binding = Binding { block: &*block, offset: 0 };
            let windows = vec![Window { buffer: Pooled::of(binding).buffer.clone(), bytes: 0..16 * threads }];
            lock(&self.batch).dispatch(Dispatch { pipeline, windows, words: vec![0; 4], groups: 1 }, 1)?;
            self.download(&mut [(binding, bytemuck::cast_slice_mut(&mut seen))])?;

            let width = seen[0][0];
            let is_in_order =
                |(thread, &found): (u32, &[u32; 4])| found == [width, thread % width, thread / width * width, 0];
            let is_usable = width.is_power_of_two() && (0..).zip(&seen).all(is_in_order);
            narrowest = narrowest.min(if is_usable { width } else { 0 });
        }
        Ok(narrowest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::wgpu::adapters::test_driver;

    #[test]
    fn lanes_in_another_order_than_the_threads_are_found_out() {
        let Some((driver, capabilities)) = test_driver() else { return };
        if capabilities.subgroup == 0 {
            return eprintln!("skipped: the adapter has no subgroups");
        }
        assert!(driver.probe_subgroups().unwrap() >= capabilities.subgroup);
        // Lanes that are swapped in pairs, and subgroups that are in order but take threads from far apart.
        for dealt in ["index ^ 1u", "select(index, index ^ 128u, index % 2u == 1u && THREADS == 256)"] {
            let source = SOURCE.replace("thread = index", &format!("thread = {dealt}"));
            assert_eq!(driver.probe(&source), Ok(0), "{dealt}");
        }
    }

    #[test]
    fn a_width_is_believed_only_where_every_kernel_has_it() {
        let [apple, intel, nvidia] = [([4, 64], true), ([8, 32], false), ([32, 32], false)]
            .map(|(named, is_apple)| Subgroups::new(32, named, is_apple));
        assert_eq!([apple, nvidia], [Subgroups { width: 32, is_exact: true }; 2]);
        assert_eq!(intel, Subgroups { width: 8, is_exact: false });
        assert_eq!(Subgroups::new(0, [32, 32], false), Subgroups::default());
    }
}
