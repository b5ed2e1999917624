//! Models written in the tests themselves. One binary, because linking is most of the wait.

mod build;
mod control;
mod export;
mod exported_again;
mod faults;
mod files;
mod fusion;
mod halves;
mod limits;
mod manual;
mod masks;
mod microsoft;
mod operators;
mod positions;
mod quantized;
mod serving;

use gannet_core::{Dtype, Generator, Result, Tensor};
use gannet_onnx::proto::{GraphProto, Message, ModelProto, TensorProto};
use gannet_onnx::{LoadOptions, Model};

fn try_load(model: &ModelProto) -> Result<Model> {
    Model::from_bytes(&model.encode_to_vec(), LoadOptions::default())
}

#[track_caller]
fn load(graph: GraphProto) -> Model {
    try_load(&build::model(graph, 23)).unwrap()
}

fn tensor(shape: &[usize], values: &[f32]) -> Tensor {
    Tensor::from_slice(shape, values).unwrap()
}

fn normal(shape: &[usize], seed: u64) -> Tensor {
    Generator::new(seed).normal(shape, 0.0, 1.0, Dtype::F32).unwrap()
}

fn initializer(name: &str, x: &Tensor) -> TensorProto {
    build::floats(name, &x.shape().iter().map(|&len| len as i64).collect::<Vec<_>>(), &x.to_vec().unwrap())
}

fn values(x: &Tensor) -> Vec<f64> {
    x.detach().cast(Dtype::F64).unwrap().to_vec().unwrap()
}

#[track_caller]
fn assert_close(x: &Tensor, expected: &[f64], context: &str) {
    let given = values(x);
    let agree = |(a, b): (&f64, &f64)| a == b || (a - b).abs() <= 2e-5 * b.abs().clamp(1.0, 1e3);
    assert!(
        given.len() == expected.len() && given.iter().zip(expected).all(agree),
        "{context}: {given:?}, not {expected:?}"
    );
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, cause: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(cause), "{message:?} does not say {cause:?}");
}
