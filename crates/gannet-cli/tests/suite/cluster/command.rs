//! `mpirun gannet train`.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use gannet::io::Checkpoint;

use super::{distance, mpirun, transcript};
use crate::Folder;
use crate::train::{TINY, val_loss, with_text};

/// A job in which each of `parts` is a number of ranks and their arguments.
fn job(folder: &Folder, parts: &[(usize, &str)]) -> Command {
    let mut command = mpirun();
    for (index, (ranks, arguments)) in parts.iter().enumerate() {
        command.args((index > 0).then_some(":")).args(["-n", &ranks.to_string(), env!("CARGO_BIN_EXE_gannet")]);
        command.args(arguments.split_whitespace());
    }
    command.current_dir(&folder.0);
    command
}

#[track_caller]
fn succeeds(mut job: Command) -> String {
    let output = job.output().unwrap();
    assert!(output.status.success(), "{}", transcript(&output));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn ranks_follow_one_process_on_the_same_global_batch() {
    // Wide enough for several buckets. The command itself fails unless the ranks end with the same bits.
    let (folder, flags) = (with_text(), "train birds.txt --layers 3 --width 128 --context 9 --steps 20 --warm-up 5");
    let open = |name: &str| Checkpoint::open(folder.0.path().join(name)).unwrap();
    let (alone, wanted) = (folder.run(&format!("{flags} --out alone")), open("alone"));
    let (compiled, eager) = (format!("{flags} --out team"), format!("{flags} --out team --eager"));
    let (compiled, eager) = (&*compiled, &*eager);
    // Five ranks do not divide the batch of 12.
    for parts in [&[(2, compiled)][..], &[(4, compiled)], &[(4, eager)], &[(1, eager), (4, compiled)]] {
        let output = succeeds(job(&folder, parts));
        assert_eq!(output.matches("val_loss").count(), 1, "{output}");
        assert!((val_loss(&output) - val_loss(&alone)).abs() < 1.5e-4, "{output}\n{alone}");
        let found = open("team");
        for (name, tensor) in &wanted.archive().tensors {
            let distance = distance(tensor, &found.archive().tensors[name]);
            assert!(distance <= 1e-4, "{parts:?}: {name} is off by {distance}");
        }
    }
}

#[test]
fn ranks_that_differ_or_fail_alone_end_the_job_with_the_cause() {
    let folder = with_text();
    folder.write("other.txt", "a different text altogether\n".repeat(9));
    let usual = format!("train birds.txt {TINY} --steps 50");
    for (first, second, causes) in [
        (&*usual, &*format!("{usual} --rate 0.5"), &["rank 0 has `--rate 0.001`, but rank 1 has `--rate 0.5`"][..]),
        (&usual, &usual.replace("birds", "other"), &["the ranks disagree: rank 0 has `text "]),
        (&usual, &usual.replace("birds", "missing"), &["rank 1: missing.txt", "rank 1 has left the job"]),
        (&format!("{usual} --out no/such"), &usual, &["rank 0: cannot write", "rank 0 has left the job"]),
        ("train --batch 1", "train --batch 1", &["too small for 2"]),
    ] {
        let output = job(&folder, &[(1, first), (1, second)]).output().unwrap();
        let said = transcript(&output);
        assert!(output.status.code() == Some(1) && causes.iter().all(|cause| said.contains(cause)), "{said}");
    }
    assert!(!folder.0.path().join("birds.safetensors").exists());
}

#[test]
#[cfg(target_os = "linux")]
fn a_dead_rank_ends_the_job_and_a_resumed_one_ends_with_the_same_bytes() {
    let (folder, flags) = (with_text(), format!("train birds.txt {TINY} --steps 400"));
    succeeds(job(&folder, &[(2, &format!("{flags} --out whole"))]));
    // A rank that is asked to stop takes the others with it at the same step. One that is killed cannot.
    for (signal, out) in [("-KILL", "killed"), ("-TERM", "stopped")] {
        let mut command = job(&folder, &[(2, &format!("{flags} --out {out} --save-every 5"))]);
        let mut launcher = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(launcher.stdout.take().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().starts_with("step 20/")));
        let ranks = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", launcher.id())).unwrap();
        let kill = format!("kill {signal} {}", ranks.split_whitespace().last().unwrap());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
        let output = launcher.wait_with_output().unwrap();
        let said = transcript(&output);
        assert!(!output.status.success() && !said.contains("time limit"), "{said}");
        assert!(signal == "-KILL" || said.matches("go on with").count() == 1, "{said}");
        assert!(succeeds(job(&folder, &[(2, &format!("train --resume {out}"))])).contains("resuming after step"));
        assert!(folder.read(out) == folder.read("whole"));
    }
    assert!(folder.run("train birds.txt --resume killed --steps 410").contains("resuming after step 400"));
}

#[test]
fn ranks_on_one_machine_share_its_cores() {
    let (folder, cores) = (Folder::new(), std::thread::available_parallelism().unwrap().get());
    let mut command = job(&folder, &[(2, &format!("train {TINY} --steps 1"))]);
    command.env_remove("GANNET_THREADS");
    let output = succeeds(command);
    assert!(output.contains(&format!(", {} thread", (cores / 2).max(1))) && output.contains("of 2 ranks"), "{output}");
}
