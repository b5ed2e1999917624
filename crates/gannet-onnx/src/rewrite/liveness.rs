//! Dropping what no output needs, and finding when each value can be let go.

use std::collections::HashSet;

use crate::program::{Graph, Value};

/// Removes the nodes, further outputs and constants that nothing needs.
pub(super) fn prune(graph: &mut Graph, constants: &mut [Option<Value>]) {
    let mut needed = vec![false; constants.len()];
    keep_needed(graph, &mut needed);
    constants.iter_mut().zip(needed).filter(|(_, needed)| !needed).for_each(|(constant, _)| *constant = None);
}

fn keep_needed(graph: &mut Graph, needed: &mut [bool]) {
    graph.outputs.iter().for_each(|&slot| needed[slot] = true);
    graph.nodes.reverse();
    graph.nodes.retain_mut(|node| {
        node.outputs.iter_mut().for_each(|output| *output = output.filter(|&slot| needed[slot]));
        let is_needed = node.outputs.iter().any(Option::is_some);
        if is_needed {
            node.inputs.iter().flatten().for_each(|&slot| needed[slot] = true);
            node.subgraphs_mut().for_each(|subgraph| keep_needed(subgraph, needed));
        }
        is_needed
    });
    graph.nodes.reverse();
}

pub(super) fn mark_last_uses(graph: &mut Graph) {
    let mut unmarked: HashSet<_> = graph.nodes.iter().flat_map(|node| node.outputs.iter().flatten().copied()).collect();
    graph.outputs.iter().for_each(|slot| _ = unmarked.remove(slot));
    for node in graph.nodes.iter_mut().rev() {
        let mut last_uses = Vec::new();
        node.each_read(&mut |slot| last_uses.extend(unmarked.take(&slot)));
        node.last_uses = last_uses;
        node.subgraphs_mut().for_each(mark_last_uses);
    }
}
