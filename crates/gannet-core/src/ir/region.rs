//! Tracing a closure inside other code: the body of a loop, a branch, a checkpointed block or a mapped function.

use std::collections::HashSet;
use std::rc::Rc;

use super::func::Func;
use super::tracer::{Argument, Function, Shared, Tracer, current};
use crate::state::{Access, Flag, var_id};
use crate::{Result, Tensor, Var};

/// How a region runs, which decides what may be taken out of it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RegionKind {
    /// Any number of times. An op that cannot fail, on nothing but values from outside, is recorded outside.
    Loop,
    /// Perhaps not at all, or again later. Every op stays inside.
    Block,
    /// Once for all examples. Any op on nothing but values from outside is recorded outside.
    Map,
}

/// A closure as a function that uses nothing but its inputs.
pub struct Region {
    /// Its inputs are the arguments and then `captures`. Its results are the closure's and then the values of `state`.
    pub func: Func,
    /// The traced or tracked tensors from outside that it uses. What it reads from `Var`s is among them.
    pub captures: Vec<Tensor>,
    /// The `Var`s that were named, and then any others that it writes.
    pub state: Vec<Var>,
    /// The flags that it leaves changed, with their new values.
    pub switches: Vec<(Flag, bool)>,
}

impl Region {
    /// How many of its function's results are the closure's.
    pub fn result_count(&self) -> usize {
        self.func.results.len() - self.state.len()
    }
}

/// Traces `function` as a region of `op`. Nothing is written to state.
///
/// In a loop or a map, the last `arguments` are not given to the function, but are what the `Var`s of `state` hold.
#[track_caller]
pub fn region(
    op: &'static str,
    kind: RegionKind,
    arguments: &[Argument],
    state: &[Var],
    function: &Function,
) -> Result<Region> {
    let shared = current().map_or_else(|| Rc::new(Shared::default()), |outer| outer.shared.clone());
    let tracer = Tracer::new(Some(kind), shared);
    let held = if kind == RegionKind::Block { &[] } else { state };
    let (given, for_state) = arguments.split_at(arguments.len() - held.len());
    let symbols: Vec<_> = given.iter().map(|argument| tracer.argument(argument)).collect();
    for (var, argument) in held.iter().zip(for_state) {
        tracer.hold(var, tracer.argument(&Argument { tracked: false, ..*argument }));
    }
    let mut results = tracer.run(&symbols, function)?;
    if let Some(cause) = tracer.refusal.get() {
        return Err(error!(Graph, op, "its function cannot be traced by itself, because {cause}"));
    }
    let mut state = state.to_vec();
    let named: HashSet<_> = state.iter().map(var_id).collect();
    for (var, _) in tracer.written() {
        if !named.contains(&var_id(&var)) {
            state.push(var);
        }
    }
    results.extend(state.iter().map(|var| tracer.read(var).detach()));
    tracer.finish(&results)?;
    let mut switches = tracer.state.borrow().switched();
    switches.retain(|(flag, value)| tracer.outer.flag(flag) != *value);
    let recording = tracer.recording.take();
    Ok(Region {
        func: recording.func.returning(&recording.func.results),
        captures: recording.captures,
        state,
        switches,
    })
}
