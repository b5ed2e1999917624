//! Damaged and hostile models get an error, and quickly.

use std::fs;
use std::path::Path;

use gannet_core::{Result, Tensor};
use gannet_onnx::proto::{EXTERNAL, Message, ModelProto, StringStringEntryProto, TensorProto};
use gannet_onnx::{LoadOptions, Model};

use crate::build::{floats, graph, model, with_subgraph};
use crate::control::{branching, doubling, with_function};
use crate::operators::{CASES, case, input};
use crate::{assert_close, assert_refused, fusion, try_load};

fn run(model: &ModelProto) -> Result<Vec<Tensor>> {
    try_load(model)?.call(&[&input()])
}

#[test]
fn all_unsupported_operators_are_listed_at_once() {
    let outer = graph("x:1", "a = Zeta x; b = acme.Alpha a; c = Zeta b; y = If c", "y");
    let proto = model(with_subgraph(outer, "then_branch", graph("", "z = Hidden x", "z")), 18);
    assert_refused(try_load(&proto), "these operators are not supported: Hidden, Zeta, acme.Alpha");
}

#[test]
fn malformed_graphs_are_refused() {
    let cases = [
        (13, "a = Add x b; b = Neg a; y = Neg b", "cycle"),
        (13, "y = Neg y", "cycle"),
        (13, "y = Neg ghost", r#""ghost" is used, but"#),
        (13, "y = Neg x; y = Abs x", r#""y" is defined twice"#),
        (99, "y = Neg x", "opset 99"),
        (6, "y = Add x x : broadcast=1 axis=0", "opsets before 7"),
        (13, "y = Add x", r#"Add node "y": input 1 is missing"#),
        (13, "a y = Neg x", "it has 1 outputs, not 2"),
        (13, "y = Softmax x : axis=last", "attribute axis is not an integer"),
        (13, "y = Cast x : to=8", "(string) is not supported"),
        (13, "y = Cast [-1] : to=13", "uint64 of 2^63 or more"),
        (13, "i = Reshape [0,3] [1,2]; y = GatherND x i", "index 3 is out of range"),
        (13, "y = ConstantOfShape [1000000,1000000]", "over 2^32 elements"),
        (13, "y = Range 0 9000000000000000000 1", "over 2^32 elements"),
    ];
    cases.into_iter().for_each(|(opset, nodes, cause)| assert_refused(run(&case(opset, nodes)), cause));
    assert_refused(Model::from_bytes(b"", LoadOptions::default()), "not an ONNX model");
    let whole = case(13, "y = Neg x").encode_to_vec();
    assert_refused(Model::from_bytes(&whole[..whole.len() / 2], LoadOptions::default()), "cut short");
    assert_refused(Model::from_bytes(b"<!DOCTYPE html><html>", LoadOptions::default()), "not an ONNX model");
}

fn with_weight(weight: TensorProto) -> ModelProto {
    let mut graph = graph("x:1", "y = Mul x w", "y");
    graph.initializer.push(weight);
    model(graph, 13)
}

#[test]
fn declared_sizes_are_checked_before_memory_is_taken() {
    for (dims, cause) in [
        (&[1 << 40][..], "but there are 4"),
        (&[1 << 62, 1 << 62], "but there are 4"),
        (&[-1], "[-1]"),
        (&[1; 9], "9 axes"),
    ] {
        assert_refused(try_load(&with_weight(floats("w", dims, &[1.0]))), cause);
    }
}

#[test]
fn endless_loops_are_stopped() {
    let looping =
        |head: &str, body: &str| model(with_subgraph(graph("x:1", head, "y"), "body", graph("i c v", body, "d v")), 16);
    assert_refused(run(&looping("y = Loop _ _ x", "d = Identity c")), "more than 1000000 iterations");
    let disguised = looping("c = Less 0 1; y = Loop _ c x", "d = Less -1 i").encode_to_vec();
    let model = Model::from_bytes(&disguised, LoadOptions::default().max_iterations(5000)).unwrap();
    assert_refused(model.call(&[&input()]), "more than 5000 iterations");
}

#[test]
fn nesting_and_expansion_are_limited() {
    let nested = |depth| {
        let wrap = |inner, level| {
            with_subgraph(graph("", &format!("y{level} = If c"), &format!("y{level}")), "then_branch", inner)
        };
        model(
            with_subgraph(
                graph("x:1", "c = Less 0 1; y = If c", "y"),
                "then_branch",
                (1..depth).fold(graph("", "", "x"), wrap),
            ),
            16,
        )
    };
    assert_eq!(run(&nested(24)).unwrap()[0].shape(), [2, 3]);
    assert_refused(run(&nested(25)), "nested more than 24 deep");
    assert_refused(run(&nested(40)), "nested more than 100 deep");
    let main = model(graph("x:1", "y = own.F0 x", "y"), 16);
    assert_refused(run(&with_function(main.clone(), "F0", "b = own.F0 a")), "recursive");
    let fan_out = |main, level| {
        with_function(
            main,
            &format!("F{level}"),
            &"c = own.F a; d = own.F c; e = own.F d; b = own.F e".replace('F', &format!("F{}", level + 1)),
        )
    };
    assert_refused(run(&with_function((0..20).fold(main, fan_out), "F20", "b = Neg a")), "expand to more than");
}

fn load_external(folder: &Path, entries: &[(&str, &str)]) -> Result<Model> {
    let external_data =
        entries.iter().map(|&(key, value)| StringStringEntryProto { key: key.into(), value: value.into() }).collect();
    let weight = TensorProto { raw_data: None, external_data, data_location: EXTERNAL, ..floats("w", &[1], &[]) };
    fs::write(folder.join("model.onnx"), with_weight(weight).encode_to_vec()).unwrap();
    Model::load(folder.join("model.onnx"))
}

#[test]
fn external_data_is_read_only_inside_the_folder() {
    let root = tempfile::tempdir().unwrap();
    let (folder, outside) = (root.path().join("model"), root.path().join("outside.bin"));
    fs::create_dir_all(folder.join("data")).unwrap();
    fs::write(&outside, [0; 4]).unwrap();
    fs::write(folder.join("data/w.bin"), [&[7][..], &2f32.to_le_bytes()].concat()).unwrap();
    for location in ["data/w.bin", "./data\\w.bin"] {
        let model = load_external(&folder, &[("location", location), ("offset", "1")]).unwrap();
        assert_close(&model.call(&[&input()]).unwrap()[0], &[2., -4., 6., 8., 10., -12.], location);
    }
    assert_refused(load_external(&folder, &[("location", "data/w.bin"), ("offset", "2")]), "has 5");
    assert_refused(load_external(&folder, &[("location", "data/w.bin"), ("length", "-4")]), r#"is "-4""#);
    assert_refused(load_external(&folder, &[("location", "absent.bin")]), "absent.bin");
    let mut escapes = vec!["../outside.bin", "data/../../outside.bin", "..\\outside.bin", outside.to_str().unwrap()];
    #[cfg(unix)]
    for (target, link, location) in [(&*outside, "link", "link"), (root.path(), "up", "up/outside.bin")] {
        std::os::unix::fs::symlink(target, folder.join(link)).unwrap();
        escapes.push(location);
    }
    escapes.iter().for_each(|location| {
        assert_refused(load_external(&folder, &[("location", location)]), "outside the model's folder")
    });
}

#[test]
fn mutated_files_give_a_result_or_an_error() {
    let mut samples: Vec<_> = CASES.iter().map(|&(opset, nodes, _)| case(opset, nodes)).collect();
    samples.extend([
        model(doubling(), 16),
        model(branching("n = Size x; c = Less n 2"), 16),
        fusion::block(fusion::LAYER_NORM, "y"),
    ]);
    samples.push(with_function(model(graph("x:1", "y = own.F x : k=0.5", "y"), 16), "F", "b = Elu a : alpha=@k"));
    let mut state = 0x9e37_79b9_7f4a_7c15_u64;
    let mut below = |limit: usize| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 33) as usize % limit
    };
    let (mut loaded, mut ran) = (0, 0);
    for sample in samples.iter().map(Message::encode_to_vec) {
        for _ in 0..600 {
            let mut bytes = sample.clone();
            let at = below(bytes.len());
            match below(8) {
                0 => bytes.truncate(at),
                1 => bytes.insert(at, below(256) as u8),
                2 => bytes[at] = sample[below(sample.len())],
                3..6 => bytes[at] = below(8) as u8,
                _ => bytes[at] ^= 1 << below(8),
            }
            if let Ok(model) = Model::from_bytes(&bytes, LoadOptions::default().max_iterations(1000)) {
                loaded += 1;
                ran += usize::from(model.call(&[&input()]).is_ok());
            }
        }
    }
    assert!(ran > 500 && loaded > ran + 500, "{loaded} loaded, {ran} ran");
}
