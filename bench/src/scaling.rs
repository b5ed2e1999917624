//! How time and memory grow with the size of the job.

use std::time::Instant;

use gannet::graph::{Executor, Graph};
use gannet::{AttentionOptions, Dtype, Result, Tensor, compile, grad, randn_f32};

use crate::{Workload, seconds_per_call, training};

/// Seconds, and the bytes of the plan.
type Cost = (f64, usize);

pub fn report() -> Result<()> {
    println!(
        "| job | size | ms | MiB | ten times the size: ms | MiB | time ratio | memory ratio |\n{}|",
        "|---".repeat(8)
    );
    row("build, sort and plan a graph", 10_000, "nodes", plan_graph)?;
    row("`train_gpt` step", 12, "sequences", |batch| step(training::gpt(batch, 64)?))?;
    // The shorter scan starts within a processor's cache, and the longer one outside it.
    for length in [512, 5120] {
        row("`train_scan` step", length, "positions", |length| step(training::scan(length)?))?;
    }
    row("causal attention and its gradients", 512, "positions", |length| step(attention(length)?))?;
    let seconds = fastest(|| {
        let Workload::Function(function, inputs) = training::gpt(12, 64)? else { unreachable!("it is a function") };
        let (compiled, start) = (compile(function), Instant::now());
        compiled.plan(&inputs.iter().collect::<Vec<_>>()).map(|_| (start.elapsed().as_secs_f64(), 0))
    })?;
    println!("\n`train_gpt` is traced and planned in {:.1} ms.", seconds.0 * 1e3);
    Ok(())
}

fn row(job: &str, size: usize, unit: &str, measure: impl Fn(usize) -> Result<Cost>) -> Result<()> {
    let (small, large) = (measure(size)?, measure(size * 10)?);
    let cells = |(seconds, bytes): Cost| format!("{:.1} | {:.1}", seconds * 1e3, bytes as f64 / f64::from(1 << 20));
    let (time, memory) = (large.0 / small.0, large.1 as f64 / small.1 as f64);
    println!("| {job} | {size} {unit} | {} | {} | {time:.1} | {memory:.1} |", cells(small), cells(large));
    Ok(())
}

fn fastest(measure: impl Fn() -> Result<Cost>) -> Result<Cost> {
    (0..4).try_fold(measure()?, |best, _| measure().map(|cost| if cost.0 < best.0 { cost } else { best }))
}

/// Residual layers, with branches that are read again later.
fn plan_graph(nodes: usize) -> Result<Cost> {
    let operand = Tensor::zeros(&[64, 64], Dtype::F32)?;
    fastest(|| {
        let (start, mut graph, executor) = (Instant::now(), Graph::new(), Executor::default());
        let (input, weight) = (graph.input_node(vec![64, 64]), graph.input_node(vec![64, 64]));
        let mut x = input;
        while graph.num_nodes() < nodes {
            let product = graph.matmul(x, weight)?;
            let activated = graph.relu(product)?;
            x = graph.add(x, activated)?;
        }
        graph.set_output_node(x)?;
        graph.topo_sort()?;
        let plan = executor.plan(&graph, vec![(input, operand.clone()), (weight, operand.clone())])?;
        Ok((start.elapsed().as_secs_f64(), plan.peak_memory()))
    })
}

fn step(workload: Workload) -> Result<Cost> {
    let Workload::Function(function, inputs) = workload else { unreachable!("it is a function") };
    let (compiled, inputs) = (compile(function), inputs.iter().collect::<Vec<_>>());
    Ok((seconds_per_call(|| compiled.call(&inputs).map(drop), 0.5)?, compiled.plan(&inputs)?.peak_memory()))
}

fn attention(length: usize) -> Result<Workload> {
    let function = |x: &[&Tensor]| {
        let [q, k, v] = [0, 1, 2].map(|operand| x[operand].with_requires_grad());
        grad(
            &q.attention(&k, &v, None, AttentionOptions::default().causal(true))?.square()?.sum(None, false)?,
            &[&q, &k, &v],
        )
    };
    Ok(Workload::Function(
        Box::new(function),
        (0..3).map(|seed| randn_f32(&[1, 4, length, 32], seed)).collect::<Result<_>>()?,
    ))
}
