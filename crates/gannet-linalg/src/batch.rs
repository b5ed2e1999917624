//! Dealing the matrices of a batch, or the parts of one, to threads.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use gannet_kernels::{ArrayMut, ArrayRef, Result, pool};

/// From this cost on, a matrix keeps several threads busy by itself.
const LARGE: usize = 1 << 22;

/// How many matrices `array` holds, and their shape.
pub(crate) fn matrices(array: ArrayRef) -> (usize, [usize; 2]) {
    let (leading, &shape) = array.shape().split_last_chunk().expect("a matrix has two axes");
    (leading.iter().product(), shape)
}

/// Runs `task` on each of `parts`, on the pool. It returns the first of their errors.
pub(crate) fn for_parts<P: Send>(parts: impl IntoIterator<Item = P>, task: impl Fn(P) -> Result + Sync) -> Result {
    let parts: Vec<_> = parts.into_iter().map(|part| Mutex::new(Some(part))).collect();
    pool::try_run(parts.len(), |index| {
        let part = parts[index].lock().unwrap_or_else(PoisonError::into_inner).take();
        task(part.expect("each part is run once"))
    })
}

/// The part of a batch's outputs that one task writes.
pub(crate) struct Share<'a> {
    /// The positions of its matrices in the batch.
    pub items: Range<usize>,
    outputs: std::vec::IntoIter<&'a mut [u8]>,
}

impl<'a> Share<'a> {
    /// The next output, if there is one.
    pub fn optional<T: bytemuck::Pod>(&mut self) -> Option<&'a mut [T]> {
        self.outputs.next().map(bytemuck::cast_slice_mut)
    }

    /// The next output.
    pub fn output<T: bytemuck::Pod>(&mut self) -> &'a mut [T] {
        self.optional().expect("the kernel has this output")
    }

    /// Its part of an input that has `len` elements for each matrix.
    pub fn input<'i, T: bytemuck::Pod>(&self, array: ArrayRef<'i>, len: usize) -> &'i [T] {
        &array.as_slice()[self.items.start * len..self.items.end * len]
    }
}

/// Hands `task` runs of a batch of `count` matrices, each of which takes `cost` in the pool's units.
pub(crate) fn for_shares(
    count: usize,
    cost: usize,
    outputs: &mut [ArrayMut],
    task: &(dyn Fn(Share) -> Result + Sync),
) -> Result {
    let tasks = if cost >= LARGE && count < pool::threads() { 1 } else { pool::task_count(count, cost) };
    let mut rest: Vec<_> = outputs.iter_mut().map(|output| output.reborrow().into_bytes()).collect();
    let shares = (0..tasks).map(|index| {
        let items = pool::share(count, tasks, index);
        let outputs: Vec<_> = (rest.iter_mut())
            .map(|bytes| {
                let len = bytes.len() / (count - items.start) * items.len();
                bytes.split_off_mut(..len).expect("an output has as much for each matrix")
            })
            .collect();
        Share { items, outputs: outputs.into_iter() }
    });
    for_parts(shares, task)
}

/// The rough time, in the pool's units, of `passes` over each element of a matrix for each step of its factorisation.
pub(crate) fn cost([rows, columns]: [usize; 2], steps: usize, passes: usize) -> usize {
    (rows * columns).saturating_mul(steps / 4 + 16).saturating_mul(passes)
}
