//! What is done to a model once, when it is loaded. No rewrite changes what a model means or whether it fails.

mod fold;
mod liveness;
mod quantized;
mod weights;

use std::sync::Arc;

use crate::load::Loaded;
use crate::program::Program;

pub(crate) use weights::unpacked;

pub(crate) fn run(loaded: Loaded) -> Program {
    let Loaded { mut graph, mut constants, inputs, outputs, .. } = loaded;
    // Quantised weights must not be folded into floats before their readers have had the chance to take them as they
    // are.
    fold::run(&mut graph, &mut constants, |node| !quantized::is_dequantizing(node));
    quantized::run(&mut graph, &mut constants);
    liveness::prune(&mut graph, &mut constants);
    fold::run(&mut graph, &mut constants, |_| true);
    liveness::prune(&mut graph, &mut constants);
    weights::run(&mut graph, &mut constants);
    liveness::prune(&mut graph, &mut constants);
    liveness::mark_last_uses(&mut graph);
    Program { graph: Arc::new(graph), constants, inputs, outputs }
}

/// How many times each of `slots` values is used.
fn count_uses(graph: &crate::program::Graph, slots: usize) -> Vec<usize> {
    let mut uses = vec![0; slots];
    graph.each_read(&mut |slot| uses[slot] += 1);
    uses
}
