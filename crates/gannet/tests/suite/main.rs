//! The library's integration tests, in one binary because linking is most of the wait.

mod checkpoints;
mod compiled;
mod edges;
mod engine;
mod graph;
mod growth;
mod images;
mod layouts;
mod long_sums;
mod modules;
mod optimizers;
mod printing;
mod programs;
mod random;
mod random_programs;
mod ranked;
mod recompute;
mod special;
mod surface;
mod transforms;
