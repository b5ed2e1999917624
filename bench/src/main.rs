//! Times gannet on the workloads of `peers/targets.tsv`, through its public API only.

mod decode;
mod kernels;
mod llama;
mod neighbours;
mod onnx;
mod scaling;
mod timing;
mod training;

use std::process::ExitCode;

use gannet::{Result, Tensor, compile, default_device, profile, set_default_device};

const USAGE: &str = "usage: gannet-bench [--device D] [--quick] [--profile] [WORKLOAD...]
       gannet-bench --scaling | --neighbours | --serving
Prints a JSON line per result; with no names, for every workload.
  --device D    compute on D, such as gpu or cuda:0, in a build with that feature
  --quick       time for a tenth as long
  --profile     also print each workload's time per op, on standard error
  --scaling     print how time and memory grow with the size of graphs, batches and sequences
  --neighbours  print the speed of the main kernels at round sizes and at those beside them
  --serving     print the memory of an ONNX model over 10,000 calls of varying length";

type Function = Box<dyn Fn(&[&Tensor]) -> Result<Vec<Tensor>> + Send + Sync>;

/// What is timed.
enum Workload {
    /// A function and its operands, timed both eagerly and under `compile`.
    Function(Function, Vec<Tensor>),
    /// A step that is timed as it is, and reported under this peer name.
    Step(&'static str, Box<dyn FnMut() -> Result<()>>),
}

/// A workload's name, and how to set it up.
type Entry = (&'static str, fn() -> Result<Workload>);

#[derive(Clone, Copy)]
struct Options {
    quick: bool,
    profile: bool,
}

fn report(name: &str, peer: &str, options: Options, mut step: impl FnMut() -> Result<()>) -> Result<()> {
    let wait = || default_device().synchronize();
    let seconds = timing::seconds_per_queued_call(&mut step, wait, if options.quick { 0.1 } else { 1.0 })?;
    println!(r#"{{"workload": "{name}", "peer": "{peer}", "seconds": {seconds:e}}}"#);
    if options.profile {
        let calls = (0.2 / seconds).clamp(1.0, 100.0) as usize;
        let (result, table) = profile(|| (0..calls).try_for_each(|_| step()));
        eprintln!("{name}, {peer}, {calls} calls\n{table:#}\n");
        result?;
    }
    Ok(())
}

fn run(&(name, build): &Entry, options: Options) -> Result<()> {
    match build()? {
        Workload::Step(peer, step) => report(name, peer, options, step),
        Workload::Function(function, inputs) => {
            let arguments: Vec<_> = inputs.iter().collect();
            report(name, "gannet-eager", options, || function(&arguments).map(drop))?;
            // A model starts afresh, as its speed can depend on how far it has been trained.
            drop((function, inputs));
            let Workload::Function(function, inputs) = build()? else { return Ok(()) };
            let (compiled, inputs) = (compile(function), inputs.iter().collect::<Vec<_>>());
            compiled.plan(&inputs)?;
            report(name, "gannet", options, || compiled.call(&inputs).map(drop))
        }
    }
}

fn main() -> ExitCode {
    let mut arguments: Vec<_> = std::env::args().skip(1).collect();
    if let Some(at) = arguments.windows(2).position(|pair| pair[0] == "--device") {
        if let Err(error) = arguments[at + 1].parse().and_then(set_default_device) {
            eprintln!("gannet-bench: {error}");
            return ExitCode::FAILURE;
        }
        arguments.drain(at..at + 2);
    }
    let (flags, names): (Vec<_>, Vec<_>) = arguments.into_iter().partition(|argument| argument.starts_with('-'));
    let has = |flag: &str| flags.iter().any(|given| given == flag);
    if !flags
        .iter()
        .all(|flag| ["--quick", "--profile", "--scaling", "--neighbours", "--serving"].contains(&flag.as_str()))
    {
        eprintln!("{USAGE}");
        return ExitCode::from(if has("--help") || has("-h") { 0 } else { 2 });
    }
    let options = Options { quick: has("--quick"), profile: has("--profile") };
    let workloads =
        [kernels::WORKLOADS, training::WORKLOADS, llama::WORKLOADS, decode::WORKLOADS, onnx::WORKLOADS].concat();
    for name in names.iter().filter(|&name| workloads.iter().all(|entry| entry.0 != name)) {
        eprintln!("gannet-bench: skipping {name}, which it does not have");
    }
    let mut chosen = workloads.iter().filter(|entry| names.is_empty() || names.iter().any(|name| name == entry.0));
    let outcome = match (has("--scaling"), has("--neighbours")) {
        (true, _) => scaling::report(),
        (_, true) => neighbours::report(),
        _ if has("--serving") => onnx::report_memory(),
        _ => chosen.try_for_each(|entry| run(entry, options)),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("gannet-bench: {error}");
            ExitCode::FAILURE
        }
    }
}
