//! Uploads through page-locked memory, from which alone the driver promises to copy without waiting for the stream.

use std::ffi::c_void;

use cudarc::driver::sys::{CUdeviceptr, CUevent, CUevent_flags, CUstream};

use super::api::{Driver, Outcome, Shared, made};

const HALF_BYTES: usize = 8 << 20;

struct Half {
    start: Shared<*mut c_void>,
    /// Passed when the card has read all that was put here.
    read: Shared<CUevent>,
}

/// One half is filled while the card reads the other.
pub(super) struct Staging {
    halves: [Half; 2],
    /// The bytes in use of the first half.
    used: usize,
}

impl Staging {
    /// The card's context is current.
    pub(super) fn new(driver: &Driver) -> Outcome<Self> {
        // SAFETY: these take only numbers, and places for their results.
        let half = || unsafe {
            let start = made(|start| driver.cuMemHostAlloc(start, HALF_BYTES, 0))?;
            let read = made(|event| driver.cuEventCreate(event, CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))?;
            Outcome::Ok(Half { start: Shared(start), read: Shared(read) })
        };
        Ok(Self { halves: [half()?, half()?], used: 0 })
    }

    /// Starts copying `bytes` to `target`.
    ///
    /// # Safety
    /// The card's context is current, `stream` is always the same, and `target` has room.
    pub(super) unsafe fn upload(
        &mut self,
        driver: &Driver,
        stream: CUstream,
        target: CUdeviceptr,
        bytes: &[u8],
    ) -> Outcome {
        for (part, target) in bytes.chunks(HALF_BYTES).zip((target..).step_by(HALF_BYTES)) {
            // SAFETY: the part fits after the bytes in use, and a half is filled anew only once it has been read.
            // An event that was never recorded counts as passed.
            unsafe {
                if self.used + part.len() > HALF_BYTES {
                    driver.cuEventRecord(self.halves[0].read.0, stream)?;
                    driver.cuEventSynchronize(self.halves[1].read.0)?;
                    self.halves.swap(0, 1);
                    self.used = 0;
                }
                let staged = self.halves[0].start.0.byte_add(self.used);
                staged.copy_from_nonoverlapping(part.as_ptr().cast(), part.len());
                self.used += part.len().next_multiple_of(64);
                driver.cuMemcpyHtoDAsync_v2(target, staged, part.len(), stream)?;
            }
        }
        Ok(())
    }
}
