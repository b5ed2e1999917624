//! `run`, `check` and `inspect` on ONNX models.

#[expect(dead_code)]
#[path = "../../../gannet-onnx/tests/suite/build.rs"]
mod build;

use std::fs;

use build::{floats, graph, model};
use gannet::{Tensor, io};
use gannet_onnx::proto::Message;

use crate::Folder;

/// A test for `check` in which 1 is negated.
pub fn write_test(folder: &Folder, name: &str, expected: f32) {
    fs::create_dir_all(folder.0.path().join(name).join("test_data_set_0")).unwrap();
    folder.write(&format!("{name}/model.onnx"), model(graph("x:1:n", "y = Neg x", "y"), 13).encode_to_vec());
    folder.write(&format!("{name}/test_data_set_0/input_0.pb"), floats("x", &[1], &[1.0]).encode_to_vec());
    folder.write(&format!("{name}/test_data_set_0/output_0.pb"), floats("y", &[1], &[expected]).encode_to_vec());
}

/// `two.onnx`, with the outputs `first` and `second`, and `x.npy` for its input.
pub fn write_model_of_two_outputs(folder: &Folder) {
    folder
        .write("two.onnx", model(graph("x:1:n", "first = Neg x; second = Abs x", "first second"), 13).encode_to_vec());
    io::save_npy(folder.0.path().join("x.npy"), &Tensor::from_vec([1000], vec![1f32; 1000]).unwrap()).unwrap();
}

#[test]
fn run_converts_inputs_and_keeps_outputs_in_their_folder() {
    let folder = Folder::new();
    folder.write("m.onnx", model(graph("x:1:n k:6", "../y = Neg x; ..?Y = Abs k", "../y ..?Y"), 13).encode_to_vec());
    let path = |name: &str| folder.0.path().join(name);
    io::save_npy(path("x.npy"), &Tensor::from_vec([2], vec![1f64, -2.0]).unwrap()).unwrap();
    io::save_npy(path("k.npy"), &Tensor::scalar(-3i64).unwrap()).unwrap();
    io::save_npy(path("big.npy"), &Tensor::scalar(1i64 << 40).unwrap()).unwrap();
    assert!(folder.run("run m.onnx --input x=x.npy --input k=k.npy --output out --profile").contains("neg"));
    assert_eq!(io::load_npy(path("out/_.._y.npy")).unwrap().to_vec::<f32>().unwrap(), [-1.0, 2.0]);
    assert_eq!(io::load_npy(path("out/_.._Y_2.npy")).unwrap().to_vec::<i32>().unwrap(), [3]);
    folder.refuses("run m.onnx --input x=x.npy --input k=big.npy", r#""k" is i64, but the model takes i32"#);
    folder.refuses("run m.onnx --input x=x.npy", "missing: k: int32");
    folder.refuses("run m.onnx --input x.npy", "NAME=FILE.npy");
    folder.refuses("run m.onnx --input x=absent.npy", "absent.npy");
    folder.refuses("run x.npy", "not an ONNX model");
}

#[test]
fn check_counts_every_folder_and_fails_if_one_does() {
    let folder = Folder::new();
    for (name, expected) in [("right", -1.0005), ("wrong", -1.002), ("nan", f32::NAN)] {
        write_test(&folder, name, expected);
    }
    fs::create_dir_all(folder.0.path().join("lost/test_data_set_0")).unwrap();
    assert_eq!(folder.run("check right"), "passed 1 of 1\n");
    let output = folder.command("check .").output().unwrap();
    let printed = String::from_utf8(output.stdout).unwrap();
    assert_eq!(
        (output.status.code(), printed.lines().count(), printed.lines().last()),
        (Some(1), 4, Some("passed 1 of 4"))
    );
    assert!(printed.contains(r#"wrong output "y": 1 of 1 elements differ"#), "{printed}");
    folder.refuses("check right/test_data_set_0", "has no model.onnx");
}

#[test]
fn inspect_describes_a_model_that_cannot_run() {
    let folder = Folder::new();
    let bytes = model(graph("x:1:n,3", "a = Neg x; y = acme.Frob a", "y:7"), 13).encode_to_vec();
    folder.write("model", &bytes);
    folder.write("cut.onnx", &bytes[..20]);
    let printed = folder.run("inspect model");
    for part in ["ai.onnx 13", "x: float [n, 3]", "Neg (1)", "unsupported  acme.Frob"] {
        assert!(printed.contains(part), "{printed}");
    }
    folder.refuses("inspect cut.onnx", "cut short");
}
