//! Several ranks under Open MPI's `mpirun`, talking over loopback.

mod command;
mod library;

use std::process::{Command, Output};

/// `mpirun`, up to its ranks. A job that hangs is ended, and its test fails.
fn mpirun() -> Command {
    let mut command = Command::new("mpirun");
    command.args("--allow-run-as-root --oversubscribe --bind-to none --timeout 200".split(' '));
    for (name, value) in
        [("pml", "ob1"), ("btl", "self,tcp"), ("btl_tcp_if_include", "lo"), ("oob_tcp_if_include", "lo")]
    {
        command.args(["--mca", name, value]);
    }
    command.env("GANNET_THREADS", "1").stdin(std::process::Stdio::null());
    command
}

/// All that a job printed.
fn transcript(output: &Output) -> String {
    format!("{}{}", String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr))
}

/// The largest difference between corresponding elements.
fn distance(a: &gannet::Tensor, b: &gannet::Tensor) -> f64 {
    assert_eq!(a.shape(), b.shape());
    let [a, b] = [a, b].map(|x| x.cast(gannet::Dtype::F64).and_then(|x| x.to_vec_f64()).unwrap());
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).max_by(f64::total_cmp).unwrap_or(0.0)
}
