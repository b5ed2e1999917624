use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};
use std::time::Duration;

use crate::Folder;

pub const TINY: &str = "--layers 1 --heads 2 --width 16 --context 9 --batch 4";

fn text() -> String {
    "the gannet dives; ünder it, a fish\n".repeat(12)
}

pub fn with_text() -> Folder {
    let folder = Folder::new();
    folder.write("birds.txt", text());
    folder
}

pub fn val_loss(output: &str) -> f64 {
    output.lines().last().and_then(|line| line.strip_prefix("val_loss ")).expect(output).parse().unwrap()
}

/// Starts a run and reads its output up to the first step.
fn started(folder: &Folder, arguments: &str) -> (Child, impl Iterator + use<>) {
    let mut child = folder.command(arguments).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().starts_with("step ")));
    (child, lines)
}

/// Starts a run that would never end, calls `meanwhile`, and presses Ctrl-C. It gives what the run then says.
#[cfg(unix)]
pub fn interrupted(folder: &Folder, flags: &str, meanwhile: impl FnOnce()) -> String {
    let (child, _output) = started(folder, &format!("train birds.txt {flags} --steps 100000000"));
    meanwhile();
    let kill = format!("kill -INT {}", child.id());
    assert!(std::process::Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(130), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn a_text_is_learned_and_continued_in_every_mode() {
    let folder = with_text();
    // Enough to learn the text from any start, and so with any rounding: 100 seeds gave losses of 0.12 to 0.22.
    let flags = "--layers 1 --heads 2 --width 32 --context 9 --batch 16 --steps 400 --rate 0.01 --warm-up 20";
    for mode in ["", "--eager", "--precision bf16"] {
        let output = folder.run(&format!("train birds.txt {flags} --out birds.safetensors {mode}"));
        assert!(val_loss(&output) < 0.5, "{output}");
        assert!(
            ["step 400/400", "tokens/s", " left", "|*", "sample:"].iter().all(|part| output.contains(part)),
            "{output}"
        );
        assert_eq!(folder.run("generate birds.safetensors --prompt gann --tokens 8 --temperature 0"), "gannet dives\n");
    }
    let sample =
        |seed: u64| folder.run(&format!("generate birds.safetensors --temperature 3 --tokens 40 --seed {seed}"));
    assert!(sample(1) == sample(1) && sample(1) != sample(2));
    folder.refuses("generate birds.safetensors --prompt Z", "'Z'");
    folder.refuses("generate birds.txt", "not a safetensors file");
}

#[test]
fn with_no_file_it_learns_sums_and_marks_unseen_ones() {
    let output = Folder::new().run(&format!("train {TINY} --steps 100"));
    assert!(output.contains(" of 1000 unseen sums right") && val_loss(&output) < 2.0, "{output}");
}

#[test]
fn the_checkpoint_depends_on_neither_threads_nor_how_the_text_was_saved() {
    let (folder, marked) = (with_text(), format!("\u{feff}{}", text().replace('\n', "\r\n")));
    let arguments = "train birds.txt --layers 1 --width 64 --context 32 --steps 3 --out birds.safetensors";
    folder.run(arguments);
    let wanted = folder.read("birds.safetensors");
    let utf16 = |bytes: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(bytes).collect::<Vec<_>>();
    for (content, threads) in
        [(marked.as_bytes().to_vec(), "2"), (utf16(u16::to_le_bytes), "5"), (utf16(u16::to_be_bytes), "1")]
    {
        folder.write("birds.txt", content);
        assert!(folder.command(arguments).env("GANNET_THREADS", threads).output().unwrap().status.success());
        assert!(folder.read("birds.safetensors") == wanted, "{threads} threads");
    }
    folder.run(&format!("{arguments} --seed 1"));
    assert!(folder.read("birds.safetensors") != wanted);
}

#[test]
fn bad_files_and_flags_get_one_clear_line() {
    let folder = with_text();
    folder.write("empty", "");
    folder.write("short", "too short");
    folder.write("binary", b"\x89PNG\0\0");
    folder.write("latin", b"one\ncaf\xe9");
    folder.run(&format!("train birds.txt {TINY} --steps 2 --out done"));
    let done = folder.read("done");
    folder.write("cut", &done[..done.len() - 1]);
    for (arguments, cause) in [
        ("missing", "missing: "),
        ("empty", "is empty"),
        ("short", "too short"),
        ("binary", "line 1 is not UTF-8"),
        ("latin", "line 2 is not UTF-8"),
        ("--steps 0", "--steps"),
        ("--steps -3", "whole number"),
        ("--rate nan", "--rate"),
        ("--stesp 3", "--steps"),
        ("--heads 3", "does not divide"),
        ("--width 65536 --layers 1000", "GiB"),
        ("--precision f8", "f32, tf32 or bf16"),
        ("--out no/such/folder", "cannot write"),
        ("--out .", "folder"),
        ("birds.txt --out ./birds.txt", "training text"),
        ("birds.txt --resume cut", "truncated"),
        ("birds.txt --resume done --width 32", "--width 16"),
        ("birds.txt --resume done --steps 1", "2 steps"),
        ("short --resume done", "another text"),
        ("--resume done", "name the text"),
        (&format!("birds.txt {TINY} --rate 10 --decay 100 --warm-up 0 --out done"), "lower --rate"),
    ] {
        folder.refuses(&format!("train {arguments}"), cause);
    }
    assert!(folder.read("done") == done);
}

#[test]
fn a_run_that_is_killed_and_resumed_ends_with_the_same_bytes() {
    let (folder, arguments) = (with_text(), format!("train birds.txt {TINY} --steps 1500"));
    folder.run(&format!("{arguments} --out alone"));
    let mut next = format!("{arguments} --out killed --save-every 1");
    for delay in [0, 3, 11, 7] {
        let (mut child, _output) = started(&folder, &next);
        std::thread::sleep(Duration::from_millis(delay));
        child.kill().unwrap();
        assert!(!child.wait().unwrap().success(), "it ended before it was killed");
        next = "train --resume killed --save-every 1".into();
    }
    assert!(folder.run("train --resume killed").contains("resuming after step"));
    assert!(folder.read("killed") == folder.read("alone"));
}

/// The file stands for those that users have stored, so it must never be written anew.
#[test]
fn a_checkpoint_in_format_1_generates_and_resumes() {
    let folder = with_text();
    folder.write("old", include_bytes!("format-1.safetensors"));
    assert_eq!(folder.run("generate old --prompt gann --tokens 8 --temperature 0"), "gannet dives\n");
    let output = folder.run("train birds.txt --resume old --steps 310");
    assert!(output.contains("resuming after step 300") && val_loss(&output) < 0.5, "{output}");
}

#[test]
#[cfg(unix)]
fn ctrl_c_saves_what_was_learned() {
    let folder = with_text();
    assert!(interrupted(&folder, TINY, || {}).contains("--resume"));
    folder.run("generate birds.safetensors --tokens 3");
}

#[test]
fn a_closed_pipe_ends_a_run_without_a_panic_and_loses_nothing() {
    let folder = with_text();
    let (child, output) = started(&folder, &format!("train birds.txt {TINY} --steps 20000"));
    drop(output);
    assert!(child.wait_with_output().unwrap().status.success());
    let mut command = folder.command("generate birds.safetensors --tokens 100000000");
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    drop(child.stdout.take());
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}

#[test]
#[cfg(not(feature = "mpi"))]
fn a_build_without_mpi_refuses_to_train_once_per_rank() {
    let folder = Folder::new();
    let under_launcher =
        |variable, ranks| folder.command(&format!("train {TINY} --steps 1")).env(variable, ranks).output().unwrap();
    for variable in ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"] {
        let output = under_launcher(variable, "4");
        assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains("--features mpi"));
    }
    assert!(under_launcher("OMPI_COMM_WORLD_SIZE", "1").status.success());
}
