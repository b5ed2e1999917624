//! Errors that kernels find in their data, carried back to the host.
//!
//! A failed check leaves its tag in a small record on the device. Each host thread has a record, and memory knows
//! the records of the kernels that it came from, so one thread's bad index is not another's error.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use gannet_kernels::{self as kernels, Dims};

use crate::Error;

/// The words of a record: whether it is in use, the check's tag, and the halves of the value that it found.
pub(crate) const TAKEN: u32 = 0;
pub(crate) const TAG: u32 = 1;
pub(crate) const LOW: u32 = 2;
pub(crate) const HIGH: u32 = 3;
pub(crate) const RECORD_WORDS: usize = 4;
pub(crate) const RECORD_BYTES: usize = 4 * RECORD_WORDS;

/// Records on a device. Threads beyond these share them.
pub(crate) const RECORDS: usize = u64::BITS as usize;

/// Scripts whose checks are remembered. A failure in an older one is reported without its op.
const REMEMBERED: usize = 4096;

#[derive(Debug, Clone, Copy)]
pub(crate) enum Complaint {
    /// An index is out of range for an axis of this length.
    Index(usize),
    Fixed(kernels::Error),
}

#[derive(Debug, Clone)]
pub(crate) struct Check {
    pub(crate) tag: u32,
    pub(crate) complaint: Complaint,
    pub(crate) op: &'static str,
    pub(crate) shapes: Vec<Dims>,
}

pub(crate) fn new_tag() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// The number of this thread's record.
pub(crate) fn own_record() -> usize {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    thread_local! {
        static OWN: usize = NEXT.fetch_add(1, Ordering::Relaxed) as usize % RECORDS;
    }
    OWN.with(|own| *own)
}

/// The checks of the scripts that ran last.
#[derive(Default)]
pub(crate) struct Checks(VecDeque<Arc<Vec<Check>>>);

impl Checks {
    pub(crate) fn remember(&mut self, checks: &Arc<Vec<Check>>) {
        if self.0.len() == REMEMBERED {
            self.0.pop_front();
        }
        self.0.push_back(checks.clone());
    }

    /// The error in `record`, if it is in use.
    pub(crate) fn explain(&self, record: [u32; RECORD_WORDS]) -> Option<Error> {
        let word = |at: u32| record[at as usize];
        (word(TAKEN) != 0).then(|| {
            let Some(check) = self.0.iter().rev().flat_map(|checks| checks.iter()).find(|check| check.tag == word(TAG))
            else {
                let cause =
                    kernels::Error::Domain("an index or divisor was out of range in an op long before this read");
                return Error::Fault { op: "gpu", shapes: Vec::new(), cause };
            };
            let index = (u64::from(word(HIGH)) << 32 | u64::from(word(LOW))).cast_signed();
            let cause = match check.complaint {
                Complaint::Index(len) => kernels::Error::Index { index, len },
                Complaint::Fixed(cause) => cause,
            };
            Error::Fault { op: check.op, shapes: check.shapes.clone(), cause }
        })
    }
}
