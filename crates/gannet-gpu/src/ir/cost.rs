//! About how much a group does, found by following one of its threads through the kernel's index arithmetic.

use std::collections::HashMap;

use super::value::simplified;
use super::{Binary, Expression, Kernel, Place, Source, Statement, Type, Value};

/// What things cost, in multiplications: on a small GPU, memory and `f64` are this much slower.
const MEMORY_COST: u64 = 16;
const F64_COST: u64 = 32;
const CALL_COST: u64 = 200;
/// The iterations of a loop whose end depends on data.
const UNKNOWN_ITERATIONS: u64 = 256;

/// The work of the busiest of the first, middle and last of `groups` groups, in multiplications.
pub fn work_of_group(kernel: &Kernel, parameters: &[u32], groups: u32) -> u64 {
    let work = |group: u32| Estimator { parameters, group, known: HashMap::new() }.work(&kernel.body);
    let has_loop = kernel.body.iter().any(|statement| matches!(statement, Statement::Loop(_)));
    let of_thread = if has_loop { work(0).max(work(groups / 2)).max(work(groups - 1)) } else { work(0) };
    of_thread.saturating_mul(kernel.threads.into()).max(1)
}

/// The first thread of a group, which takes every branch and the first iteration of every loop.
struct Estimator<'a> {
    parameters: &'a [u32],
    group: u32,
    /// The named values that do not depend on data, as constants.
    known: HashMap<u32, Value>,
}

impl Estimator<'_> {
    fn constant(&self, value: Value) -> Option<Value> {
        match value.source {
            Source::Constant(_) => Some(value),
            Source::Parameter(number) => Some(self.parameters[number as usize].into()),
            Source::Named(name) => self.known.get(&name).copied(),
            Source::Thread => Some(0.into()),
            Source::Group => Some(self.group.into()),
        }
    }

    fn evaluate(&self, expression: Expression) -> Option<Value> {
        match expression {
            Expression::Get(variable) => self.constant(variable),
            Expression::Binary(op, a, b) => match (self.constant(a), self.constant(b)) {
                (Some(a), Some(b)) => simplified(op, a, b),
                // A length that was loaded is at most what it is clamped to.
                (known, None) | (None, known) => known.filter(|_| op == Binary::Min),
            },
            Expression::Select(condition, a, b) => {
                let fails = self.constant(condition) == Some(false.into());
                self.constant(if fails { b } else { a })
            }
            _ => None,
        }
    }

    fn iterations(&self, range: [Value; 3]) -> Option<u64> {
        let [start, end, step] = range.map(|value| self.constant(value)?.bits());
        Some(end?.saturating_sub(start?).div_ceil(step?.max(1)))
    }

    fn work(mut self, body: &[Statement]) -> u64 {
        // How often each open block runs.
        let mut repeats = vec![1u64];
        let mut work = 0u64;
        for statement in body {
            let times = repeats[repeats.len() - 1];
            work = work.saturating_add(times.saturating_mul(cost(statement)));
            let (name, content) = match *statement {
                Statement::Let(name, expression) => (name, self.evaluate(expression)),
                Statement::Declare(name, first) => (name, self.constant(first)),
                Statement::If(_) => {
                    repeats.push(times);
                    continue;
                }
                Statement::Loop(range) => {
                    let iterations = range.and_then(|range| self.iterations(range)).unwrap_or(UNKNOWN_ITERATIONS);
                    repeats.push(times.saturating_mul(iterations));
                    continue;
                }
                Statement::End => {
                    repeats.pop();
                    continue;
                }
                _ => continue,
            };
            if let (Source::Named(name), Some(content)) = (name.source, content) {
                self.known.insert(name, content);
            }
        }
        work
    }
}

fn cost(statement: &Statement) -> u64 {
    match *statement {
        Statement::Let(_, Expression::Load(Place::Buffer(_), _)) => MEMORY_COST,
        Statement::Store(Place::Buffer(_), ..) | Statement::StoreWord(..) | Statement::Cooperative(_) => MEMORY_COST,
        Statement::Let(result, expression) => {
            let steps = if matches!(expression, Expression::Call(..)) { CALL_COST } else { 1 };
            if result.ty == Type::F64 { steps * F64_COST } else { steps }
        }
        _ => 1,
    }
}
