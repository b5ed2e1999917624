//! A part of a function as a function of its own. This prunes dead code, splits a plan, and lets a backward pass take
//! what the forward one saved.

use std::ops::Range;

use smallvec::SmallVec;

use super::func::{Action, Func, Node, Operand, ValueId};

/// What [`Func::extract`] gives.
pub struct Part {
    /// It takes only arguments, and neither reads nor writes state.
    pub func: Func,
    /// The value of the whole that each of its inputs stands for.
    pub inputs: Vec<ValueId>,
    /// The same for all of its values.
    pub origins: Vec<ValueId>,
}

#[derive(Clone, Copy, Default)]
struct Need {
    /// Whether it is taken as an input instead of being computed.
    is_given: bool,
    is_live: bool,
    /// Whether gradients reach it from a result.
    flows: bool,
}

impl Func {
    /// The function that computes `results`, and runs the required nodes among `checks`.
    ///
    /// Its inputs are `inputs`, and then those of `given` and of this function's own inputs that it needs.
    pub fn extract(&self, inputs: &[ValueId], given: &[ValueId], results: &[Operand], checks: Range<usize>) -> Part {
        let needs = self.needs([inputs, given, &self.inputs], results, &checks);
        let mut part = Part { func: Func::default(), inputs: Vec::new(), origins: Vec::new() };
        let mut renamed = vec![None; self.specs.len()];
        let used = given.iter().chain(&self.inputs).filter(|&&value| needs[value].is_live);
        for (place, &value) in inputs.iter().chain(used).enumerate() {
            if place < inputs.len() || renamed[value].is_none() {
                let argument = part.func.push(Action::Argument, &[], &[self.specs[value]], self.producer(value).line);
                renamed[value].get_or_insert(argument.start);
                part.inputs.push(value);
                part.origins.push(value);
            }
        }
        let rename = |renamed: &[Option<ValueId>], value: ValueId| renamed[value].expect("operands come first");
        for (place, node) in self.nodes.iter().enumerate() {
            let Some(flows) = demand(node, &needs, checks.contains(&place)) else { continue };
            let computed = node.results.clone().filter(|&value| !needs[value].is_given);
            if is_bypassed(node, flows) {
                for value in computed.filter(|&value| needs[value].is_live) {
                    renamed[value] = node.alias_of(value).and_then(|same| renamed[same]);
                }
                continue;
            }
            let operand = |old: &Operand| Operand { value: rename(&renamed, old.value), flows: old.flows && flows };
            let operands: SmallVec<[_; 3]> = node.operands.iter().map(operand).collect();
            let defined = part.func.push(node.action.clone(), &operands, &self.specs[node.results.clone()], node.line);
            part.origins.extend(node.results.clone());
            computed.for_each(|value| renamed[value] = Some(defined.start + value - node.results.start));
            part.func.nodes.last_mut().expect("it was just added").is_required = node.is_required;
        }
        part.func.results = results.iter().map(|old| Operand { value: rename(&renamed, old.value), ..*old }).collect();
        part
    }

    /// The same function with these results in place of its own, and without what they do not need.
    pub fn returning(&self, results: &[Operand]) -> Func {
        self.extract(&self.inputs, &[], results, 0..self.nodes.len()).func
    }

    fn needs(&self, given: [&[ValueId]; 3], results: &[Operand], checks: &Range<usize>) -> Vec<Need> {
        let mut needs = vec![Need::default(); self.specs.len()];
        given.into_iter().flatten().for_each(|&value| needs[value].is_given = true);
        let mark = |needs: &mut [Need], value: ValueId, flows: bool| {
            needs[value].is_live = true;
            needs[value].flows |= flows;
        };
        results.iter().for_each(|result| mark(&mut needs, result.value, result.flows));
        for (place, node) in self.nodes.iter().enumerate().rev() {
            let Some(flows) = demand(node, &needs, checks.contains(&place)) else { continue };
            if !is_bypassed(node, flows) {
                node.operands.iter().for_each(|operand| mark(&mut needs, operand.value, operand.flows && flows));
                continue;
            }
            for value in node.results.clone() {
                if let Some(same) = node.alias_of(value).filter(|_| needs[value].is_live && !needs[value].is_given) {
                    mark(&mut needs, same, false);
                }
            }
        }
        needs
    }
}

/// If `node` is needed, whether gradients flow through it.
fn demand(node: &Node, needs: &[Need], is_checked: bool) -> Option<bool> {
    let mut computed = needs[node.results.clone()].iter().filter(|need| need.is_live && !need.is_given).peekable();
    let is_needed = computed.peek().is_some() || (is_checked && node.is_required);
    is_needed.then(|| computed.any(|need| need.flows))
}

/// Whether its results can be replaced by the operands that they are.
fn is_bypassed(node: &Node, flows: bool) -> bool {
    match node.action {
        Action::Derivative(_) => !flows,
        Action::Reread(_) => true,
        _ => false,
    }
}
