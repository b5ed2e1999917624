//! The command as users run it, with tiny models. One binary, because linking is most of the wait.

#[cfg(feature = "mpi")]
mod cluster;
#[cfg(unix)]
mod destinations;
mod devices;
mod faults;
mod limits;
#[cfg(feature = "hub")]
mod models;
#[cfg(feature = "onnx")]
mod onnx;
mod train;

use std::fs;
use std::process::{Command, Output};

use gannet::io::{Archive, save_safetensors};
use gannet::{Dtype, Result, Tensor};
use tempfile::TempDir;

/// A scratch folder in which the command runs.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), content).unwrap();
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.0.path().join(name)).unwrap()
    }

    /// The command with these arguments, which hold no spaces.
    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_gannet"));
        command.args(arguments.split_whitespace()).current_dir(&self.0).env("GANNET_THREADS", "1");
        command
    }

    /// What a run that must succeed prints.
    #[track_caller]
    fn run(&self, arguments: &str) -> String {
        let Output { status, stdout, stderr } = self.command(arguments).output().unwrap();
        assert!(status.success(), "{arguments}: {}", String::from_utf8_lossy(&stderr));
        String::from_utf8(stdout).unwrap()
    }

    /// Checks that a run fails with one line that holds `cause`.
    #[track_caller]
    fn refuses(&self, arguments: &str, cause: &str) {
        assert_refused(&mut self.command(arguments), cause);
    }
}

/// Checks that `command` fails with one line that holds `cause`.
#[track_caller]
fn assert_refused(command: &mut Command, cause: &str) {
    let Output { status, stderr, .. } = command.output().unwrap();
    let message = String::from_utf8(stderr).unwrap();
    let clear = matches!(status.code(), Some(1 | 2)) && message.lines().count() == 1 && message.contains(cause);
    assert!(clear, "{command:?}: {status}: {message}");
}

#[test]
fn inspect_lists_tensors_and_notes() -> Result<()> {
    let folder = Folder::new();
    let x = Tensor::zeros(&[2, 3], Dtype::F16)?;
    let mut archive = Archive::from_iter([("h.10", x.clone()), ("h.2", x.cast(Dtype::Bool)?)]);
    archive.metadata.insert("note".into(), "two\nlines\u{1b}".into());
    save_safetensors(folder.0.path().join("file"), &archive)?;
    let listing =
        "h.2   bool  [2, 3]\nh.10  f16   [2, 3]\nnote = two\\nlines\\u{1b}\ntensors: 2, elements: 12, size: 18 B\n";
    assert_eq!(folder.run("inspect file"), listing);
    folder.write("file", "<html>");
    folder.refuses("inspect file", "file: this is not a safetensors");
    Ok(())
}

#[test]
fn inspect_names_what_it_cannot_load() {
    let folder = Folder::new();
    folder.write("mixed", include_bytes!("../../../gannet-io/tests/formats/data/mixed.pt"));
    let listing = folder.run("inspect mixed");
    let parts = ["conjugated  c128  [1]\n", "eight_bits  (not loaded: it is of float8_e4m3fn", "not loaded: 6\n"];
    assert!(parts.iter().all(|part| listing.contains(part)), "{listing}");
}

#[test]
fn help_has_examples_and_shells_get_completions() {
    let folder = Folder::new();
    for command in ["", "train", "generate", "inspect", "completions"] {
        assert!(folder.run(&format!("{command} --help")).contains("Examples:\n  "), "{command}");
    }
    for shell in ["bash", "zsh", "fish", "powershell"] {
        assert!(folder.run(&format!("completions {shell}")).contains("save-every"), "{shell}");
    }
}
