//! The command with a closed pipe, a full disk, a read-only folder or a memory cap.

#[cfg(unix)]
use std::{collections::BTreeMap, fs, path::PathBuf, process::Command};

use crate::Folder;
#[cfg(unix)]
use crate::assert_refused;
use crate::train::{TINY, with_text};

/// A folder with a checkpoint, and a use of every command that works in it.
fn every_command() -> (Folder, Vec<String>) {
    let (folder, train) = (with_text(), format!("train birds.txt {TINY} --steps 1 --out birds.safetensors"));
    folder.run(&train);
    let others = ["--help", "--version", "help train", "completions bash", "devices", "inspect birds.safetensors"];
    let commands = others.into_iter().chain([&*train, "generate birds.safetensors --tokens 3"]);
    #[cfg(feature = "onnx")]
    let commands = {
        crate::onnx::write_test(&folder, "case", -1.0);
        crate::onnx::write_model_of_two_outputs(&folder);
        commands.chain(["check case", "inspect two.onnx", RUN])
    };
    (folder, commands.map(String::from).collect())
}

#[cfg(feature = "onnx")]
const RUN: &str = "run two.onnx --input x=x.npy --output . --profile";

/// The commands of [`every_command`] that write files.
#[cfg(unix)]
fn writes(arguments: &str) -> bool {
    arguments.starts_with("train") || arguments.starts_with("run")
}

#[cfg(unix)]
fn contents(folder: &Folder) -> BTreeMap<PathBuf, Option<Vec<u8>>> {
    let paths = fs::read_dir(&folder.0).unwrap().map(|entry| entry.unwrap().path());
    paths.map(|path| (path.clone(), fs::read(path).ok())).collect()
}

/// The command after the shell's `ulimit` with these options.
#[cfg(unix)]
fn limited(folder: &Folder, limit: &str, arguments: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-ec", &format!("ulimit {limit}; exec \"$0\" {arguments}"), env!("CARGO_BIN_EXE_gannet")]);
    command.current_dir(&folder.0).env("GANNET_THREADS", "1");
    command
}

fn closed_pipe() -> std::io::PipeWriter {
    std::io::pipe().unwrap().1
}

#[test]
fn a_closed_pipe_is_no_failure_and_hides_none() {
    let (folder, commands) = every_command();
    for arguments in &commands {
        let status = folder.command(arguments).stdout(closed_pipe()).stderr(closed_pipe()).status().unwrap();
        assert!(status.success(), "{arguments}: {status}");
    }
    #[cfg(feature = "onnx")]
    assert!(["first.npy", "second.npy"].iter().all(|name| folder.0.path().join(name).is_file()));
    for (arguments, code) in [("inspect absent", 1), ("train --stesp 1", 2), ("", 2)] {
        let status = folder.command(arguments).stdout(closed_pipe()).stderr(closed_pipe()).status().unwrap();
        assert_eq!(status.code(), Some(code), "{arguments}");
    }
}

#[test]
#[cfg(target_os = "linux")]
fn output_to_a_full_disk_is_a_failure() {
    let (folder, commands) = every_command();
    for arguments in &commands {
        let full = fs::OpenOptions::new().write(true).open("/dev/full").unwrap();
        assert_refused(folder.command(arguments).stdout(full), "cannot write to standard output: No space left");
    }
}

#[test]
#[cfg(unix)]
fn a_file_that_cannot_grow_leaves_the_old_one_and_no_other() {
    let (folder, commands) = every_command();
    for arguments in commands.iter().filter(|arguments| writes(arguments)) {
        folder.run(arguments);
        let old = contents(&folder);
        assert_refused(&mut limited(&folder, "-f 1", arguments), "File too large");
        assert!(contents(&folder) == old, "{arguments}");
    }
}

#[test]
#[cfg(unix)]
fn in_a_read_only_folder_only_writing_fails() {
    use std::os::unix::fs::{MetadataExt, PermissionsExt};
    use std::os::unix::process::CommandExt;
    const NOBODY: u32 = 65_534;

    // Root may write anywhere, so another user runs a copy of the command that it can reach.
    let (folder, commands) = every_command();
    let succeeds = |program: &str, arguments: &[&str]| {
        assert!(Command::new(program).args(arguments).current_dir(&folder.0).status().unwrap().success());
    };
    succeeds("cp", &[env!("CARGO_BIN_EXE_gannet"), "gannet"]);
    succeeds("chmod", &["-R", "a+rX", "."]);
    let (old, is_root) = (contents(&folder), fs::metadata(&folder.0).unwrap().uid() == 0);
    fs::set_permissions(&folder.0, fs::Permissions::from_mode(0o555)).unwrap();
    for arguments in &commands {
        let mut command = Command::new(folder.0.path().join("gannet"));
        command.args(arguments.split_whitespace()).current_dir(&folder.0);
        if is_root {
            command.uid(NOBODY).gid(NOBODY);
        }
        if writes(arguments) {
            assert_refused(&mut command, "Permission denied")
        } else {
            assert!(command.output().unwrap().status.success(), "{arguments}")
        }
    }
    fs::set_permissions(&folder.0, fs::Permissions::from_mode(0o755)).unwrap();
    assert!(contents(&folder) == old);
}

#[test]
#[cfg(target_os = "linux")]
fn what_does_not_fit_under_a_memory_cap_gets_one_line() {
    let folder = with_text();
    let sparse = |name: &str, head: &[u8], len: u64| {
        folder.write(name, head);
        fs::OpenOptions::new().write(true).open(folder.0.path().join(name)).unwrap().set_len(len).unwrap();
    };
    // The first cannot be read, and the second cannot be decoded.
    sparse("long.txt", &[b'a'; 4096], 1 << 29);
    sparse("wide.txt", &[b"\xff\xfe", &b"a\0".repeat(2048)[..]].concat(), 130 << 20);
    let header = r#"{"x":{"dtype":"U8","shape":[500000000],"data_offsets":[0,500000000]}}"#;
    let head = [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat();
    sparse("large.safetensors", &head, head.len() as u64 + 500_000_000);
    // Listing a file takes no memory for its tensors.
    assert!(limited(&folder, "-v 250000", "inspect large.safetensors").output().unwrap().status.success());
    for arguments in ["train long.txt", "train wide.txt"] {
        assert_refused(&mut limited(&folder, "-v 250000", arguments), "out of memory");
    }
    for arguments in [
        "train birds.txt --layers 1 --width 2048",
        "train birds.txt --layers 1 --width 16 --batch 10000",
        "train birds.txt --layers 1 --width 16 --batch 10000 --eager",
        "generate large.safetensors",
    ] {
        assert_refused(&mut limited(&folder, "-v 250000", arguments), "could not be allocated");
    }
}
