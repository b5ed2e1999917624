//! The ways to drive a device.

#[cfg(feature = "wgpu")]
pub mod wgpu;
