//! The library's integration tests, in one binary because linking is most of the wait.

mod adapting;
mod advice;
mod attention;
mod checkpoints;
mod compiled;
#[cfg(feature = "science")]
mod complex;
mod control;
#[cfg(feature = "science")]
mod distributions;
mod edges;
mod engine;
#[cfg(unix)]
mod exhaustion;
#[cfg(feature = "science")]
mod fourier;
mod fused_forms;
mod graph;
mod growth;
mod huge_norms;
mod images;
mod layouts;
mod limits;
#[cfg(feature = "science")]
mod linear_algebra;
mod long_sums;
mod modes;
mod modules;
mod narrow_types;
mod optimizers;
mod panics;
mod printing;
mod programs;
mod quantized;
mod random;
mod random_programs;
mod ranked;
mod recompute;
mod resuming;
mod rewrites;
mod safe_steps;
mod special;
mod stateful_programs;
mod structural_zeros;
mod surface;
mod traces;
mod tracking;
mod transforms;
