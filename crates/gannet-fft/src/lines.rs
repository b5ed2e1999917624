//! Walking the lines of an array along one axis, on the pool.

use bytemuck::Pod;
use gannet_kernels::buffer::Scratch;
use gannet_kernels::{Result, pool};

/// The bytes of neighbouring lines that are gathered together, if the axis is not the last (`rfft2`).
const STRIP_BYTES: usize = 256;

/// An input of `[outer, lengths[0], inner]` and an output of `[outer, lengths[1], inner]`.
pub(crate) struct Lines {
    pub lengths: [usize; 2],
    pub inner: usize,
}

/// Transforms one line, which it may spoil, into another, with working space.
type Transform<'a, I, O, S> = dyn Fn(&mut [I], &mut [O], &mut [S]) + Sync + 'a;

/// An output of which each task writes its own lines.
struct Output<O>(*mut O);

// SAFETY: only the address is shared.
unsafe impl<O> Sync for Output<O> {}

impl<O> Output<O> {
    /// # Safety
    /// These elements are in the output, and no other task touches them.
    #[allow(clippy::mut_from_ref)]
    unsafe fn part(&self, start: usize, len: usize) -> &mut [O] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.0.add(start), len) }
    }
}

impl Lines {
    pub fn for_each<I: Pod + Sync, O: Pod, S: Pod>(
        &self,
        input: &[I],
        out: &mut [O],
        scratch_len: usize,
        transform: &Transform<I, O, S>,
    ) -> Result {
        let Self { lengths: [from, to], inner } = *self;
        let outer = input.len() / (from * inner);
        let width = inner.min(STRIP_BYTES / size_of::<I>());
        assert!(out.len() == outer * to * inner, "the output does not fit");
        let strips = inner.div_ceil(width);
        let out = Output(out.as_mut_ptr());
        let cost = width * (64 + 2 * from.max(to) * (2 + from.ilog2() as usize));
        pool::try_for_ranges(outer * strips, cost, |items| {
            let mut scratch = Scratch::<S>::new(scratch_len)?;
            if inner == 1 {
                let mut line = Scratch::<I>::new(from)?;
                for item in items {
                    line.copy_from_slice(&input[item * from..][..from]);
                    // SAFETY: the line is this task's.
                    transform(&mut line, unsafe { out.part(item * to, to) }, &mut scratch);
                }
                return Ok(());
            }
            let [from_stride, to_stride] = [from, to].map(spaced);
            let mut sources = Scratch::<I>::new(width * from_stride)?;
            let mut targets = Scratch::<O>::new(width * to_stride)?;
            for item in items {
                let (plane, first) = (item / strips, item % strips * width);
                let count = width.min(inner - first);
                for at in 0..from {
                    let row = &input[(plane * from + at) * inner + first..][..count];
                    sources[at..].iter_mut().step_by(from_stride).zip(row).for_each(|(slot, value)| *slot = *value);
                }
                for (source, target) in
                    sources.chunks_exact_mut(from_stride).zip(targets.chunks_exact_mut(to_stride)).take(count)
                {
                    transform(&mut source[..from], &mut target[..to], &mut scratch);
                }
                for at in 0..to {
                    // SAFETY: the strip is this task's.
                    let row = unsafe { out.part((plane * to + at) * inner + first, count) };
                    row.iter_mut()
                        .zip(targets[at..].iter().step_by(to_stride))
                        .for_each(|(slot, value)| *slot = *value);
                }
            }
            Ok(())
        })
    }
}

/// A distance between lines of `len` at which they fall in different sets of the cache.
fn spaced(len: usize) -> usize {
    len.next_multiple_of(8) | 8
}
