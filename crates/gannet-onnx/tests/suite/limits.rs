//! The limits on what a model computes and stores. Those that stop hostile files are in `faults`.

use std::fs;

use gannet_core::{Result, Tensor};
use gannet_onnx::proto::{EXTERNAL, Message, StringStringEntryProto, TensorProto};
use gannet_onnx::{Export, Model};

use crate::build::{floats, graph, model, with_subgraph};
use crate::operators::{case, input};
use crate::{assert_close, assert_refused, load, try_load};

fn run(opset: i64, nodes: &str) -> Result<Vec<Tensor>> {
    try_load(&case(opset, nodes))?.call(&[&input()])
}

#[test]
fn the_newest_opset_is_29() {
    run(29, "y = Neg x").unwrap();
    assert_refused(run(30, "y = Neg x"), "the newest supported is 29");
}

#[test]
fn a_sequence_holds_65536_tensors() {
    let split = |len: usize, then: &str| {
        run(13, &format!("a = Expand 1.0 [{len}]; s = SplitToSequence a; {then}; y = SequenceLength t"))
    };
    assert_close(&split(65_536, "t = Identity s").unwrap()[0], &[65_536.0], "its length");
    assert_refused(split(65_537, "t = Identity s"), "more than 65536 tensors");
    assert_refused(split(65_536, "t = SequenceInsert s x"), "more than 65536 tensors");
}

#[test]
fn settings_are_bounded() {
    assert_refused(run(13, "axes = Expand 0 [16777217]; y = ReduceSum x axes"), "too long for a setting");
    let pool = |stride: u64| run(13, &format!("y = MaxPool row : kernel_shape=[1] strides=[{stride}]"));
    assert_close(&pool((1 << 31) - 1).unwrap()[0], &[1.0], "one window");
    assert_refused(pool(1 << 31), "to 2^31 - 1");
}

#[test]
fn a_loop_of_any_length_is_a_graph_unless_its_shapes_change() {
    let looping = |count: u32, nodes: &str| {
        let outer = graph("x:1:2,3", &format!("y = Loop {count} _ x"), "y");
        load(with_subgraph(outer, "body", graph("i c v", nodes, "c w")))
    };
    looping(1_000_000, "w = Neg v").to_graph(&[]).unwrap();
    let turning = "w = Transpose v";
    looping(4096, turning).to_graph(&[]).unwrap();
    assert_refused(looping(4098, turning).to_graph(&[]), "must be traced step by step");
    assert_close(&looping(4098, turning).call(&[&input()]).unwrap()[0], &crate::values(&input()), "unplanned");
}

#[test]
fn external_data_may_be_read_four_times_over() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("w.bin"), [0; 4]).unwrap();
    let reading = |times: usize| {
        let weight = |number| TensorProto {
            raw_data: None,
            external_data: vec![StringStringEntryProto { key: "location".into(), value: "w.bin".into() }],
            data_location: EXTERNAL,
            ..floats(&format!("w{number}"), &[1], &[])
        };
        let mut graph = graph("x:1", "y = Mul x w0", "y");
        graph.initializer.extend((0..times).map(weight));
        fs::write(folder.path().join("model.onnx"), model(graph, 13).encode_to_vec()).unwrap();
        Model::load(folder.path().join("model.onnx"))
    };
    reading(4).unwrap();
    assert_refused(reading(5), "over 4 times");
}

#[test]
fn one_exported_file_holds_2_gb() -> Result<()> {
    // Its pages are never touched, so it takes no memory.
    let weight = Tensor::empty(&[500_000_000], gannet_core::Dtype::F32)?;
    let x = Tensor::scalar(1f32)?;
    let export = Export::function(|x| Ok(vec![x[0].add(&weight)?]), &[&x]).external_above(usize::MAX);
    assert_refused(export.to_bytes().map(drop), "one file holds 2000000000");
    Ok(())
}
