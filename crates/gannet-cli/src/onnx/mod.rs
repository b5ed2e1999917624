//! The commands for ONNX models.

pub mod check;
pub mod run;

use anyhow::Result;
use gannet::onnx::Summary;

use crate::inspect::print_notes;
use crate::output::one_line;

/// Prints what `gannet inspect` shows of a model.
pub fn describe(summary: &Summary) -> Result<()> {
    let line = |label: &str, text: String| say!("{label:12} {}", one_line(&text));
    let opsets: Vec<_> = summary.opsets.iter().map(|(domain, version)| format!("{domain} {version}")).collect();
    let operators: Vec<_> = summary.operators.iter().map(|(name, count)| format!("{name} ({count})")).collect();
    line("producer", summary.producer.clone())?;
    line("opsets", opsets.join(", "))?;
    summary.inputs.iter().try_for_each(|port| line("input", port.to_string()))?;
    summary.outputs.iter().try_for_each(|port| line("output", port.to_string()))?;
    line("operators", operators.join(", "))?;
    line("unsupported", if summary.unsupported.is_empty() { "none".into() } else { summary.unsupported.join(", ") })?;
    print_notes(&summary.metadata)?;
    say!("nodes: {}, weights: {}", summary.operators.values().sum::<usize>(), summary.weights)
}
