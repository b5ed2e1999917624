//! A model of a workload on more threads than this machine has. It is the one part that reaches past the public API.
//!
//! The work is cut as for that many threads, and each task is timed on this one. An op then takes its serial time, and
//! for each hand-off that of the hand-off and of its tasks dealt in turn to whichever thread is free; but no less than
//! its inputs and outputs take to come from memory and go there.

use std::time::{Duration, Instant};

use gannet::{Error, ErrorKind, Result, profile};
use gannet_kernels::pool::{self, Recorded};

use crate::{Options, Step, timed_steps};

const THREADS: [usize; 3] = [1, 16, 64];
/// Each op keeps its best round, as a shared machine's speed drifts.
const ROUNDS: usize = 3;
/// Seconds for each doubling of the threads that a hand-off reaches: about what one to a second thread takes here.
const HAND_OFF: f64 = 0.5e-6;
/// Bytes a second for each core, as twelve channels of DDR5 give 64 cores.
const BANDWIDTH: f64 = 6e9;
const SHOWN: usize = 12;

struct Op {
    label: String,
    seconds: f64,
    is_serial: bool,
}

/// The ops of one label together, on many threads and on one.
struct Row<'a> {
    label: &'a str,
    seconds: f64,
    seconds_alone: f64,
}

fn job_seconds(tasks: &[Duration], threads: usize) -> f64 {
    let mut free_at = vec![0f64; threads.min(tasks.len())];
    for task in tasks {
        if let Some(earliest) = free_at.iter_mut().min_by(|a, b| a.total_cmp(b)) {
            *earliest += task.as_secs_f64();
        }
    }
    HAND_OFF * (free_at.len() as f64).log2() + free_at.into_iter().fold(0.0, f64::max)
}

/// Each op of one call, and last the time between ops.
fn modelled(step: &mut Step, threads: usize) -> Result<Vec<Op>> {
    let timed_call = || {
        let start = Instant::now();
        step().map(|()| (start, start.elapsed()))
    };
    let ((outcome, table), jobs) = pool::record(threads, || profile(timed_call));
    let (start, wall) = outcome?;
    let trace: serde_json::Value = serde_json::from_str(&table.to_trace_json())
        .map_err(|cause| Error::new(ErrorKind::Format, "profile", cause.to_string()))?;
    let mut ops = Vec::new();
    let mut between = wall.as_secs_f64();
    let mut jobs = jobs.iter().peekable();
    for event in trace["traceEvents"].as_array().into_iter().flatten() {
        let number = |value: &serde_json::Value| value.as_f64().unwrap_or(0.0);
        let (begin, measured) = (number(&event["ts"]) / 1e6, number(&event["dur"]) / 1e6);
        let mut seconds = measured;
        let mut is_serial = true;
        while let Some(Recorded { tasks, .. }) =
            jobs.next_if(|job| (job.start - start).as_secs_f64() < begin + measured - 1e-6)
        {
            seconds += job_seconds(tasks, threads) - tasks.iter().sum::<Duration>().as_secs_f64();
            is_serial = false;
        }
        let from_memory =
            if threads == 1 { 0.0 } else { number(&event["args"]["bytes"]) / (BANDWIDTH * threads as f64) };
        // An op that reads a few rows of a table has taken less than the table's bytes would.
        let from_memory = from_memory.min(measured);
        let label = [&event["name"], &event["args"]["operands"]].map(|text| text.as_str().unwrap_or("")).join(" ");
        ops.push(Op { label, seconds: seconds.max(from_memory), is_serial });
        between -= measured;
    }
    ops.push(Op { label: "between kernels".into(), seconds: between, is_serial: false });
    Ok(ops)
}

pub fn report(workload: &str, options: Options) -> Result<()> {
    let Some(mut timed) = timed_steps(workload, Options { eager: false, ..options })?.pop() else { return Ok(()) };
    let mut best: [Vec<Op>; THREADS.len()] = Default::default();
    for _ in 0..ROUNDS {
        for (best, threads) in best.iter_mut().zip(THREADS) {
            let mut ops = modelled(&mut timed.step, threads)?;
            ops.iter_mut().zip(&*best).for_each(|(op, earlier)| op.seconds = op.seconds.min(earlier.seconds));
            *best = ops;
        }
    }
    let total = |ops: &[Op]| ops.iter().map(|op| op.seconds).sum::<f64>();
    println!("{workload}: {:.3} ms on one thread", total(&best[0]) * 1e3);
    for (ops, threads) in best.iter().zip(THREADS).skip(1) {
        println!("\n{threads} threads: {:.3} ms, {:.1} times as fast", total(ops) * 1e3, total(&best[0]) / total(ops));
        if let Some(op) = ops.iter().filter(|op| op.is_serial).max_by(|a, b| a.seconds.total_cmp(&b.seconds)) {
            println!("the longest op on one thread: {:.1} µs, {}", op.seconds * 1e6, op.label);
        }
        let mut rows = Vec::<Row>::new();
        for (op, alone) in ops.iter().zip(&best[0]) {
            match rows.iter_mut().find(|row| row.label == op.label) {
                Some(row) => {
                    row.seconds += op.seconds;
                    row.seconds_alone += alone.seconds;
                }
                None => rows.push(Row { label: &op.label, seconds: op.seconds, seconds_alone: alone.seconds }),
            }
        }
        rows.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        for Row { label, seconds, seconds_alone } in rows.into_iter().take(SHOWN) {
            println!("{:>10.3} ms {:>6.1} times  {label}", seconds * 1e3, seconds_alone / seconds);
        }
    }
    Ok(())
}
