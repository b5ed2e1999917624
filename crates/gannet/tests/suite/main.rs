//! The library's integration tests, in one binary because linking is most of the wait.

mod advice;
mod checkpoints;
mod compiled;
mod control;
mod edges;
mod engine;
#[cfg(unix)]
mod exhaustion;
mod fused_forms;
mod graph;
mod growth;
mod images;
mod layouts;
mod limits;
mod long_sums;
mod modes;
mod modules;
mod narrow_types;
mod optimizers;
mod panics;
mod printing;
mod programs;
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
