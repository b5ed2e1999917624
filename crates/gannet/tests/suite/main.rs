//! The library's integration tests, in one binary because linking is most of the wait.

mod checkpoints;
mod compiled;
mod edges;
mod engine;
#[cfg(unix)]
mod exhaustion;
mod graph;
mod growth;
mod images;
mod layouts;
mod limits;
mod long_sums;
mod modules;
mod optimizers;
mod panics;
mod printing;
mod programs;
mod random;
mod random_programs;
mod ranked;
mod recompute;
mod special;
mod surface;
mod transforms;
