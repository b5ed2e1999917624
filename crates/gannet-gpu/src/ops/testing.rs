//! What the tests of kernels share.

use crate::Gpu;

/// A new device on the best adapter, if there is one.
pub(crate) fn logical_device() -> Option<&'static Gpu> {
    #[cfg(feature = "wgpu")]
    if !crate::runtime::wgpu::adapters().is_empty() {
        return Some(crate::runtime::wgpu::open(0, false).unwrap());
    }
    eprintln!("skipped: there is no GPU adapter");
    None
}

/// Small whole numbers in no order, whose sums of products are exact.
pub(crate) fn whole_numbers(len: usize) -> Vec<f32> {
    (0..len as u32).map(|at| (at.wrapping_mul(0x9e37_79b9).wrapping_mul(at | 1) >> 28) as f32 - 8.0).collect()
}
