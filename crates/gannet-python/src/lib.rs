//! `gannet._native`: graphs of PyTorch's ATen operators and ONNX models, run for the Python package in `python/gannet`.

#![cfg(feature = "extension")]
#![deny(unsafe_code)]

#[macro_use]
extern crate gannet_core;

mod aten;
mod bindings;
