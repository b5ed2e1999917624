//! Finding the products whose cost is reading their weight, so that it can be fetched while earlier steps run.

use gannet_core::ops::MatMul;
use gannet_core::ops::quantized::{ByteProduct, QuantizedProduct};

use super::{Schedule, Step, Storage, Work};

/// A smaller weight is read on one thread.
const LEAST_BYTES: usize = 128 << 10;
/// With more rows, the arithmetic hides the reading.
const MOST_ROWS: usize = 32;

/// The memory of a weight.
#[derive(Clone, Copy)]
pub(super) struct Stream {
    pub buffer: usize,
    pub first_byte: usize,
    pub bytes: usize,
}

/// Gives each such product the weight of the next one.
pub(super) fn run(schedule: &mut Schedule) {
    let mut next = None;
    let mut streams = vec![None; schedule.steps.len()];
    for (step, after) in schedule.steps.iter().zip(&mut streams).rev() {
        if let Some(own) = stream_of(schedule, step) {
            *after = next.replace(own);
        }
    }
    if streams.iter().any(Option::is_some) {
        schedule.streams = streams;
    }
}

fn stream_of(schedule: &Schedule, step: &Step) -> Option<Stream> {
    let (Work::Op(op) | Work::Epilogue { op, .. }) = &step.work else { return None };
    let [rows, weight, ..] = &step.inputs[..] else { return None };
    let layout = &weight.spec.layout;
    let size = weight.spec.dtype.size_of();
    let terms = *rows.spec.layout.shape().last()?;
    let is_given = matches!(schedule.buffers[weight.buffer].storage, Storage::Argument(_) | Storage::Constant(_));
    let is_product = op.downcast::<MatMul>().is_some()
        || op.downcast::<QuantizedProduct>().is_some()
        || op.downcast::<ByteProduct>().is_some();
    let is_streamed = is_product
        && is_given
        && layout.is_dense()
        && layout.numel() * size >= LEAST_BYTES
        && rows.spec.layout.numel() <= MOST_ROWS * terms;
    is_streamed.then(|| Stream {
        buffer: weight.buffer,
        first_byte: layout.offset() * size,
        bytes: layout.numel() * size,
    })
}
