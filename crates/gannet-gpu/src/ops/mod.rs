//! Kernels by family. Each function appends launches to a script, and takes arrays in any layout unless it says not.

pub mod copy;
pub mod map;
pub mod reduce;
pub mod update;
