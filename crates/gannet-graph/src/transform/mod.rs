//! Functions made from functions.

pub(crate) mod grad;
mod vmap;

pub use vmap::vmap;
