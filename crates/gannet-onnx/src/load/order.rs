//! Putting nodes in an order in which they can run.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

use gannet_core::Result;

use crate::program::Node;

/// `nodes` with each after those that it reads from, and otherwise in their own order.
pub(super) fn sorted(nodes: Vec<Node>) -> Result<Vec<Node>> {
    let outputs =
        nodes.iter().enumerate().flat_map(|(at, node)| node.outputs.iter().flatten().map(move |&slot| (slot, at)));
    let producers: HashMap<_, _> = outputs.collect();
    let mut waiting = vec![0usize; nodes.len()];
    let mut readers = vec![Vec::new(); nodes.len()];
    for (position, node) in nodes.iter().enumerate() {
        node.each_read(&mut |slot| {
            if let Some(&producer) = producers.get(&slot) {
                waiting[position] += 1;
                readers[producer].push(position);
            }
        });
    }
    let mut ready: BinaryHeap<_> = (0..nodes.len()).filter(|&position| waiting[position] == 0).map(Reverse).collect();
    let (mut left, mut sorted): (Vec<_>, _) = (nodes.into_iter().map(Some).collect(), Vec::new());
    while let Some(Reverse(position)) = ready.pop() {
        sorted.extend(left[position].take());
        for &reader in &readers[position] {
            waiting[reader] -= 1;
            ready.extend((waiting[reader] == 0).then_some(Reverse(reader)));
        }
    }
    match left.iter().flatten().next() {
        Some(node) => Err(fault!(Format, "the graph has a cycle, on which {node} depends")),
        None => Ok(sorted),
    }
}
