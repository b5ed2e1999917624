//! Finding small trees of nodes.

use std::collections::HashMap;

use gannet_core::{Dtype, Tensor};

use crate::host;
use crate::program::{Node, Slot, Value};

#[derive(Clone)]
pub(super) enum Pattern {
    /// Any value, but the same wherever this name occurs.
    Any(&'static str),
    /// A constant of rank 0 or 1 with this one element, as nearly as `f32` or its own half type can have it.
    Number(f64),
    /// The one output of such a node. The operands of `Add` and `Mul` may be in either order.
    Op(&'static str, Vec<Pattern>),
    /// The first of these that leads to a match.
    Either(Vec<Pattern>),
    /// What both describe.
    Both(Box<[Pattern; 2]>),
}

pub(super) fn op<const N: usize>(name: &'static str, inputs: [&Pattern; N]) -> Pattern {
    Pattern::Op(name, inputs.map(Pattern::clone).into())
}

pub(super) fn either<const N: usize>(choices: [&Pattern; N]) -> Pattern {
    Pattern::Either(choices.map(Pattern::clone).into())
}

/// `pattern`, which `Any(name)` then stands for.
pub(super) fn named(name: &'static str, pattern: &Pattern) -> Pattern {
    Pattern::Both(Box::new([pattern.clone(), Pattern::Any(name)]))
}

fn is_number(constant: &Tensor, wanted: f64) -> bool {
    let Some(number) = host::known_number(constant) else { return false };
    if matches!(constant.dtype(), Dtype::F16 | Dtype::BF16) {
        return host::number(wanted, constant).is_ok_and(|rounded| host::known_number(&rounded) == Some(number));
    }
    // Exporters write constants such as `sqrt(2)` with seven digits.
    (number - wanted).abs() <= 1e-6 * wanted.abs()
}

#[derive(Clone, Default)]
pub(super) struct Match {
    names: Vec<(&'static str, Slot)>,
    /// The positions of its nodes, the last one first.
    pub(super) nodes: Vec<usize>,
}

impl Match {
    pub(super) fn slot(&self, name: &str) -> Option<Slot> {
        self.names.iter().find(|entry| entry.0 == name).map(|entry| entry.1)
    }
}

pub(super) struct Finder<'a> {
    /// Those that are part of an earlier match are gone.
    pub(super) nodes: &'a [Option<Node>],
    pub(super) producers: &'a HashMap<Slot, usize>,
    pub(super) constants: &'a [Option<Value>],
    pub(super) uses: &'a [usize],
}

impl Finder<'_> {
    /// A match that gives `slot`, and whose other values nothing outside it uses. None of those is among `operands`.
    pub(super) fn find(&self, pattern: &Pattern, slot: Slot, operands: &[&str]) -> Option<Match> {
        self.matches(pattern, slot, Match::default()).into_iter().find(|found| {
            let nodes = || found.nodes.iter().filter_map(|&position| self.nodes[position].as_ref());
            let uses_inside =
                |slot| nodes().flat_map(|node| &node.inputs).filter(|&&input| input == Some(slot)).count();
            let is_operand = |slot| operands.iter().any(|name| found.slot(name) == Some(slot));
            nodes()
                .skip(1)
                .filter_map(Node::sole_output)
                .all(|slot| uses_inside(slot) == self.uses[slot] && !is_operand(slot))
        })
    }

    /// All the ways in which `so_far` can go on to match `pattern` at `slot`.
    fn matches(&self, pattern: &Pattern, slot: Slot, mut so_far: Match) -> Vec<Match> {
        let holds = match pattern {
            Pattern::Any(name) => {
                so_far.names.push((name, slot));
                so_far.slot(name) == Some(slot)
            }
            Pattern::Number(wanted) => {
                let constant = self.constants[slot].as_ref().and_then(|value| value.tensor().ok());
                constant.is_some_and(|constant| constant.rank() <= 1 && is_number(constant, *wanted))
            }
            Pattern::Either(choices) => {
                return choices.iter().flat_map(|choice| self.matches(choice, slot, so_far.clone())).collect();
            }
            Pattern::Both(both) => return self.all(&both[..], &[Some(slot); 2], so_far),
            Pattern::Op(name, inputs) => return self.node(name, inputs, slot, so_far).unwrap_or_default(),
        };
        if holds { vec![so_far] } else { Vec::new() }
    }

    fn node(&self, name: &str, inputs: &[Pattern], slot: Slot, mut so_far: Match) -> Option<Vec<Match>> {
        let position = *self.producers.get(&slot)?;
        let node = self.nodes[position].as_ref().filter(|node| node.op == name && node.inputs.len() == inputs.len())?;
        if !so_far.nodes.contains(&position) {
            so_far.nodes.push(position);
        }
        let mut found = self.all(inputs, &node.inputs, so_far.clone());
        if let ("Add" | "Mul", &[first, second]) = (name, &*node.inputs) {
            found.extend(self.all(inputs, &[second, first], so_far));
        }
        Some(found)
    }

    fn all(&self, patterns: &[Pattern], slots: &[Option<Slot>], so_far: Match) -> Vec<Match> {
        patterns.iter().zip(slots).fold(vec![so_far], |found, (pattern, slot)| {
            found
                .into_iter()
                .flat_map(|so_far| slot.map(|slot| self.matches(pattern, slot, so_far)))
                .flatten()
                .collect()
        })
    }
}
