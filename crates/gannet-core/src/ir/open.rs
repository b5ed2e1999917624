//! Noticing what keeps a trace from holding for other lengths, or from being stored.

use std::cell::{Cell, OnceCell};
use std::panic::Location;

use gannet_base::Length;

use super::tracer::current;
use crate::nan_check::Line;

/// What stands in the way of an export. Only the first of each kind is kept.
#[derive(Default)]
pub struct Obstacles {
    /// Open lengths that were turned into plain numbers, as text, and the line that did so.
    pub pinned: OnceCell<(String, Line)>,
    /// The name of a user's op that was applied to traced tensors.
    pub custom_op: Cell<Option<&'static str>>,
}

/// Notes that the caller is about to use `lengths` as plain numbers.
#[cold]
#[track_caller]
pub(crate) fn pin(lengths: &dyn std::fmt::Debug) {
    let line = Location::caller();
    if let Some(obstacles) = current().and_then(|tracer| tracer.shared.options.obstacles.clone()) {
        obstacles.pinned.get_or_init(|| (format!("{lengths:?}"), line));
    }
}

/// `length` as a plain number. If it is open, the trace then holds for the example alone.
#[inline]
#[track_caller]
pub fn fixed_length(length: Length) -> usize {
    if length.is_open() {
        pin(&length);
    }
    length.example()
}

pub(crate) fn note_custom_op(name: &'static str) {
    if let Some(obstacles) = current().and_then(|tracer| tracer.shared.options.obstacles.clone()) {
        obstacles.custom_op.set(obstacles.custom_op.get().or(Some(name)));
    }
}
