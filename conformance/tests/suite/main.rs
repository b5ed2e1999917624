//! Every record crossed with every kind of test, in one binary because linking is most of the wait.
//!
//! `OP=text` keeps the records whose names contain the text.

mod abuse;
mod coverage;
mod derivatives;
mod edges;
mod export;
mod point;
mod runner;
mod saving;
mod transforms;
mod values;
