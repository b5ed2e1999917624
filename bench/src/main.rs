//! Times gannet on the workloads of `peers/targets.tsv` and `peers/survey.txt`, through its public API only.

mod images;
mod kernels;
mod llama;
mod loops;
mod model;
mod neighbours;
mod onnx;
mod pretrained;
mod scaling;
mod science;
mod survey;
mod timing;
mod training;

use std::process::ExitCode;

use gannet::{Result, Tensor, compile, default_device, profile, set_default_device};
use timing::Timer;

const USAGE: &str = "usage: gannet-bench [--device D] [--tf32] [--quick] [--profile] [--compiled] [WORKLOAD...]
       gannet-bench [--device D] [--quick] --turns
       gannet-bench --model WORKLOAD...
       gannet-bench --scaling | --neighbours | --serving | --batching
Prints the seconds that a call of each workload takes; with no names, of all. A row of the survey is a workload too.
  --device D    compute on D, such as gpu or cuda:0, in a build with that feature
  --tf32        let a CUDA card round the factors of f32 products to TF32
  --quick       time for a fifth as long
  --profile     also print each workload's time per op, on standard error
  --compiled    leave out the eager form of what can be compiled
  --turns       for each workload named on a line of standard input, time one batch and print a line of JSON
  --model       model each workload on 16 and 64 threads
  --scaling     print how time and memory grow with the size of graphs, batches and sequences
  --neighbours  print the speed of the main kernels at round sizes and at those beside them
  --serving     print the memory of an ONNX model over 10,000 calls of varying length
  --batching    print the tokens a second of one prompt, and of sixteen at once";

const FLAGS: [&str; 10] = [
    "--tf32",
    "--quick",
    "--profile",
    "--compiled",
    "--turns",
    "--model",
    "--scaling",
    "--neighbours",
    "--serving",
    "--batching",
];

/// About how long a workload is profiled, unless that would take more calls than these.
const PROFILE_SECONDS: f64 = 0.2;
const MOST_PROFILED_CALLS: f64 = 100.0;

type Function = Box<dyn Fn(&[&Tensor]) -> Result<Vec<Tensor>> + Send + Sync>;
type Step = Box<dyn FnMut() -> Result<()>>;

/// What is timed.
enum Workload {
    /// A function and its operands, timed both eagerly and under `compile`.
    Function(Function, Vec<Tensor>),
    /// A step that is timed as it is, and reported under this name.
    Step(&'static str, Step),
}

/// A workload's name, and how to set it up.
type Entry = (&'static str, fn() -> Result<Workload>);

#[derive(Clone, Copy)]
struct Options {
    /// The factor on the durations of warming up and of timing.
    scale: f64,
    profile: bool,
    eager: bool,
}

/// A workload in one mode, warmed up.
struct TimedStep {
    name: &'static str,
    step: Step,
    timer: Timer,
}

fn wait() -> Result<()> {
    default_device().synchronize()
}

fn seconds_per_call(mut step: impl FnMut() -> Result<()>, scale: f64) -> Result<f64> {
    Timer::new(&mut step, &wait, scale)?.median(&mut step, &wait)
}

fn entries() -> Vec<Entry> {
    let models = [training::WORKLOADS, llama::WORKLOADS, images::WORKLOADS, pretrained::WORKLOADS, onnx::WORKLOADS];
    [kernels::WORKLOADS, &models.concat(), science::WORKLOADS, loops::WORKLOADS].concat()
}

fn build(name: &str) -> Result<Option<Workload>> {
    match entries().iter().find(|entry| entry.0 == name) {
        Some((_, build)) => build().map(Some),
        None => survey::workload(name),
    }
}

/// The workload in each of its modes, or nothing if there is no such workload.
fn timed_steps(workload: &str, options: Options) -> Result<Vec<TimedStep>> {
    let mut steps = Vec::<(_, Step)>::new();
    match build(workload)? {
        None => {}
        Some(Workload::Step(name, step)) => steps.push((name, step)),
        Some(Workload::Function(function, inputs)) => {
            let compiled = compile(function);
            compiled.plan(&refs(&inputs))?;
            // Each mode has a model of its own, as speed can depend on how far that has been trained.
            if options.eager
                && let Some(Workload::Function(function, inputs)) = build(workload)?
            {
                steps.push(("gannet-eager", Box::new(move || function(&refs(&inputs)).map(drop))));
            }
            steps.push(("gannet", Box::new(move || compiled.call(&refs(&inputs)).map(drop))));
        }
    }
    let warmed_up =
        |(name, mut step): (_, Step)| Ok(TimedStep { name, timer: Timer::new(&mut step, &wait, options.scale)?, step });
    steps.into_iter().map(warmed_up).collect()
}

fn refs(tensors: &[Tensor]) -> Vec<&Tensor> {
    tensors.iter().collect()
}

fn time_on_request(options: Options) -> Result<()> {
    let mut built = String::new();
    let mut steps = Vec::new();
    for workload in std::io::stdin().lines().map_while(|line| line.ok()) {
        if workload != built {
            steps.clear();
            steps = timed_steps(workload.trim(), options)?;
            built = workload;
        }
        let turn = |TimedStep { name, step, timer }: &mut TimedStep| Ok((*name, timer.turn(step, &wait)?));
        println!("{}", timing::json(&steps.iter_mut().map(turn).collect::<Result<Vec<_>>>()?));
    }
    Ok(())
}

fn report(workload: &str, options: Options) -> Result<()> {
    let mut times = Vec::new();
    for TimedStep { name, mut step, timer } in timed_steps(workload, options)? {
        let seconds = timer.median(&mut step, &wait)?;
        times.push((name, seconds));
        if options.profile {
            let calls = (PROFILE_SECONDS / seconds).clamp(1.0, MOST_PROFILED_CALLS) as usize;
            let (result, table) = profile(|| (0..calls).try_for_each(|_| step()));
            eprintln!("{workload}, {name}, {calls} calls\n{table}\n\n{table:#}\n");
            result?;
        }
    }
    println!("{workload}: {}", timing::json(&times));
    Ok(())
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
    if !flags.iter().all(|flag| FLAGS.contains(&flag.as_str())) {
        eprintln!("{USAGE}");
        return ExitCode::from(if has("--help") || has("-h") { 0 } else { 2 });
    }
    #[cfg(feature = "cuda")]
    gannet::set_tf32(has("--tf32"));
    let scale = if has("--quick") { 0.2 } else { 1.0 };
    let options = Options { scale, profile: has("--profile"), eager: !has("--compiled") };
    let outcome = if has("--turns") {
        time_on_request(options)
    } else if has("--model") {
        names.iter().try_for_each(|name| model::report(name, options))
    } else if has("--scaling") {
        scaling::report()
    } else if has("--neighbours") {
        neighbours::report()
    } else if has("--batching") {
        pretrained::report_batching()
    } else if has("--serving") {
        onnx::report_memory()
    } else if names.is_empty() {
        entries().iter().try_for_each(|entry| report(entry.0, options))
    } else {
        names.iter().try_for_each(|name| report(name, options))
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("gannet-bench: {error}");
            ExitCode::FAILURE
        }
    }
}
