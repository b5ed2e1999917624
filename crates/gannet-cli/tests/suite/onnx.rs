//! `run`, `check` and `inspect` on ONNX models.

#[expect(dead_code)]
#[path = "../../../gannet-onnx/tests/suite/build.rs"]
mod build;

use std::fs;

use build::{floats, graph, model};
use gannet::{Dtype, Tensor, io};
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
    folder.refuses("run m.onnx --input x=x.npy --input k=big.npy", "takes int32, which cannot hold 1099511627776");
    folder.refuses("run m.onnx --input x=x.npy", "missing: k: int32");
    folder.refuses("run m.onnx --input x.npy", "NAME=FILE.npy");
    folder.refuses("run m.onnx --input x=absent.npy", "absent.npy");
    folder.refuses("run x.npy", "not an ONNX model");
}

#[test]
fn run_refuses_values_that_do_not_fit() -> gannet::Result<()> {
    let floats = |values: &[f64]| Tensor::from_slice(&[values.len()], values);
    let integers = |values: &[i64]| Tensor::from_slice(&[values.len()], values);
    let infinity = f64::INFINITY;
    // ONNX's code for a type, values that it holds, and values that it does not.
    let cases = [
        (3, integers(&[-128, 127])?, integers(&[128, -129, 100_000])?),
        (3, integers(&[-128, 127])?.cast(Dtype::I32)?, integers(&[200])?.cast(Dtype::I32)?),
        (2, integers(&[0, 255])?, integers(&[-1, 256])?),
        (4, integers(&[65_535])?, integers(&[-1, 65_536])?),
        (12, integers(&[(1 << 32) - 1])?, integers(&[-1, 1 << 32, i64::MIN])?),
        (13, integers(&[1 << 62])?, integers(&[-1])?),
        (22, integers(&[-8, 7])?, integers(&[8])?),
        (9, integers(&[0, 1])?, integers(&[2])?),
        (1, integers(&[1 << 24, 1 << 40])?, integers(&[(1 << 24) + 1, i64::MAX])?),
        (10, integers(&[2048])?, integers(&[2049, 1 << 20, i64::MAX])?),
        (10, floats(&[65_504.0, -infinity])?, floats(&[1e6, -65_520.0])?),
        (1, floats(&[0.5, infinity])?, floats(&[1e39])?),
        (17, floats(&[448.0])?, floats(&[500.0, infinity])?),
        (23, floats(&[-6.0])?, floats(&[8.0, f64::NAN])?),
    ];
    let (folder, run) = (Folder::new(), "run m.onnx --input x=x.npy --output out");
    let path = |name: &str| folder.0.path().join(name);
    for (code, held, others) in cases {
        folder.write("m.onnx", model(graph(&format!("x:{code}"), "y = Identity x", "y"), 13).encode_to_vec());
        io::save_npy(path("x.npy"), &held)?;
        folder.run(run);
        let found = io::load_npy(path("out/y.npy"))?;
        assert_eq!(found.cast(Dtype::F64)?.to_vec_f64()?, held.cast(Dtype::F64)?.to_vec_f64()?, "{code}");
        for index in 0..others.numel() {
            io::save_npy(path("x.npy"), &others.narrow(0, index, 1)?)?;
            folder.refuses(run, "which cannot hold");
        }
    }
    folder.write("m.onnx", model(graph("x:7", "y = Identity x", "y"), 13).encode_to_vec());
    folder.refuses(run, "is f64, but the model takes int64");
    Ok(())
}

#[test]
fn run_never_overwrites_an_input() {
    let folder = Folder::new();
    write_model_of_two_outputs(&folder);
    let (x, path) = (folder.read("x.npy"), |name: &str| folder.0.path().join(name));
    folder.write("second.npy", &x);
    let mut cases = vec!["x=second.npy --output .", "x=./second.npy --output new/.."];
    #[cfg(unix)]
    {
        fs::create_dir(path("linked")).unwrap();
        for (target, link) in [("second.npy", "link.npy"), (".", "here"), ("../x.npy", "linked/second.npy")] {
            std::os::unix::fs::symlink(target, path(link)).unwrap();
        }
        cases.extend(["x=link.npy --output .", "x=second.npy --output here", "x=x.npy --output linked"]);
    }
    for flags in cases {
        folder.refuses(&format!("run two.onnx --input {flags}"), "output \"second\" would replace the input");
        assert!(folder.read("second.npy") == x && folder.read("x.npy") == x && !path("first.npy").exists());
    }
    folder.write("first.npy", folder.read("two.onnx"));
    folder.refuses("run first.npy --input x=x.npy --output .", "would replace the input first.npy");
}

#[test]
fn run_replaces_only_arrays() {
    let folder = Folder::new();
    write_model_of_two_outputs(&folder);
    let command = "run two.onnx --input x=x.npy --output .";
    assert_eq!(folder.run(command), folder.run(command));
    folder.write("second.npy", "weights");
    folder.refuses(command, "second.npy, which is no .npy file");
    assert_eq!(folder.read("second.npy"), b"weights");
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
