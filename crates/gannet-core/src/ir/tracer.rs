//! Running a function on symbols, to record it as a [`Func`].
//!
//! An op is recorded when one of its inputs is symbolic; on constants alone it just runs. Tracers nest: the body of a
//! loop is traced inside the function around it.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::panic::Location;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use smallvec::SmallVec;

use super::func::{Action, Func, Node, Operand, ValueId};
use super::open::Obstacles;
use super::record::Rewriter;
use super::region::RegionKind;
use super::threads::Watch;
use super::vars::State;
use crate::autograd::{self, Edge, is_recording};
use crate::context::{Context, THREAD};
use crate::nan_check::Line;
use crate::op::{Outputs, Spec};
use crate::state::{self, Access, Flag};
use crate::storage::{self, Symbol, Value, spec, symbol, symbolic};
use crate::{Result, Tensor, Var};

/// A function from tensors to tensors.
pub type Function<'a> = dyn Fn(&[&Tensor]) -> Result<Vec<Tensor>> + 'a;

/// What a trace knows of one argument.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Argument {
    /// Its dtype, device and layout.
    pub spec: Spec,
    /// Whether gradients flow to it.
    pub tracked: bool,
}

impl Argument {
    /// One that stands for `tensor`.
    pub fn like(tensor: &Tensor) -> Self {
        Self { spec: spec(tensor).rebased(), tracked: tensor.requires_grad() }
    }
}

/// Finds the elements of a traced value, where a shape or a branch depends on them.
pub trait Observer {
    /// The elements of `value`, in the function as far as it is traced. The rest of it can use only the values `alive`.
    fn observe(&self, func: &Func, value: ValueId, alive: &[ValueId]) -> Result<Tensor>;

    /// Notes that the function had better run without a plan, and why.
    fn give_up(&self, reason: &'static str);
}

/// What a [`trace`] does besides recording.
#[derive(Clone, Default)]
pub struct Options {
    /// Without one, it is an error if a shape depends on values.
    pub observer: Option<Rc<dyn Observer>>,
    /// Is shown each recorded op, and may replace it.
    pub rewriter: Option<Rewriter>,
    /// With these, axes can be open. A trace inside another inherits them.
    pub obstacles: Option<Rc<Obstacles>>,
}

/// A function, and all else that running it once on symbols showed.
#[derive(Default)]
pub struct Trace {
    /// It ends with its writes and switches.
    pub func: Func,
    /// The flags that it read, with the values for which it holds.
    pub guards: Vec<(Flag, bool)>,
    /// The `Var`s that it made and used.
    pub own_vars: Vec<Var>,
    /// Whether it ran a backward pass.
    pub differentiates: bool,
    /// The places in the gradient graph from before the trace that it used, as tensors without values.
    pub older: Vec<Tensor>,
    /// Whether it used a tensor that another thread got from a `Var` meanwhile.
    pub uses_other_threads: bool,
    /// Whether a gradient is, or may be, asked for a value that a rewrite has bypassed.
    pub needs_bypassed: bool,
}

/// What a trace shares with the regions inside it.
#[derive(Default)]
pub(super) struct Shared {
    pub options: Options,
    pub watch: Option<Watch>,
    pub uses_other_threads: Cell<bool>,
    pub differentiates: Cell<bool>,
    /// How many backward passes are under way.
    pub backward_passes: Cell<usize>,
    /// The tensors whose gradients have been asked for.
    pub targets: RefCell<Vec<Tensor>>,
    /// The autodiff nodes that rewrites have bypassed.
    pub bypassed: RefCell<HashSet<u64>>,
    pub needs_bypassed: Cell<bool>,
}

pub(super) struct Tracer {
    pub id: u64,
    /// `None` for a whole function.
    pub kind: Option<RegionKind>,
    /// The tracer around a region, whose symbols it may use.
    pub parent: Option<Rc<Tracer>>,
    pub shared: Rc<Shared>,
    /// The way to state that was in use when it began.
    pub outer: Rc<dyn Access>,
    /// `Var`s and flags from this id on were made inside it.
    pub first_own_state: u64,
    /// Autodiff nodes from this id on were made inside it.
    pub first_own_node: u64,
    /// Why the code cannot be a region after all.
    pub refusal: Cell<Option<&'static str>>,
    pub recording: RefCell<Recording>,
    pub state: RefCell<State>,
}

/// A tensor from outside, by its storage and its place in the gradient graph.
type External = (*const Value, Option<(u64, usize)>);

#[derive(Default)]
pub(super) struct Recording {
    pub func: Func,
    /// For each value, the autodiff node through which gradients flow to it, if any.
    pub edges: Vec<Option<u64>>,
    /// For each value, its symbol, to tell whether anything still holds that.
    pub symbols: Vec<Weak<Value>>,
    /// The tensors from outside that are inputs, in order.
    pub captures: Vec<Tensor>,
    /// The value of each tensor from outside. The function keeps those alive, so that no address is used twice.
    externals: HashMap<External, ValueId>,
    pub observed: HashMap<ValueId, Tensor>,
}

thread_local! {
    static INNERMOST: RefCell<Option<Rc<Tracer>>> = const { RefCell::new(None) };
}

/// Whether a function is being traced on this thread.
#[inline]
pub fn is_tracing() -> bool {
    THREAD.with(|thread| thread.is_tracing.get())
}

pub(super) fn current() -> Option<Rc<Tracer>> {
    if is_tracing() { INNERMOST.with_borrow(Clone::clone) } else { None }
}

/// Restores the earlier tracer when it is dropped.
struct Installed {
    earlier: Option<Rc<Tracer>>,
    _intercepted: state::Intercepted,
}

fn install(tracer: Option<Rc<Tracer>>) -> Installed {
    THREAD.with(|thread| thread.is_tracing.set(tracer.is_some()));
    let _intercepted = state::intercept(tracer.clone().map(|tracer| tracer as Rc<dyn Access>));
    Installed { earlier: INNERMOST.replace(tracer), _intercepted }
}

impl Drop for Installed {
    fn drop(&mut self) {
        THREAD.with(|thread| thread.is_tracing.set(self.earlier.is_some()));
        INNERMOST.set(self.earlier.take());
    }
}

/// Runs `f` on values, unwatched by any tracer or mode: all that those had to add has been recorded.
pub fn untraced<R>(f: &dyn Fn() -> R) -> R {
    let _installed = install(None);
    Context { recording: false, ..Context::DEFAULT }.scope(f)
}

/// Runs `function` on symbols. What was recorded is returned even if it fails.
#[track_caller]
pub fn trace(arguments: &[Argument], mut options: Options, function: &Function) -> (Trace, Result<()>) {
    options.obstacles = options.obstacles.or_else(|| current()?.shared.options.obstacles.clone());
    let tracer = Tracer::new(None, Rc::new(Shared { options, watch: Some(Watch::begin()), ..Shared::default() }));
    let symbols: Vec<_> = arguments.iter().map(|argument| tracer.argument(argument)).collect();
    let outcome = tracer.run(&symbols, function).and_then(|results| {
        tracer.finish(&results)?;
        tracer.record_effects()
    });
    let Recording { func, captures, .. } = tracer.recording.take();
    let shared = &tracer.shared;
    let (guards, own_vars) = tracer.state.take().into_guards_and_own_vars();
    let trace = Trace {
        func,
        guards,
        own_vars,
        differentiates: shared.differentiates.get(),
        older: autograd::older_than(&[captures, shared.targets.take()].concat(), tracer.first_own_node),
        uses_other_threads: shared.uses_other_threads.get(),
        needs_bypassed: shared.needs_bypassed.get(),
    };
    (trace, outcome)
}

impl Func {
    /// The trace of a `function` that uses nothing but its arguments and constants, without dead code.
    pub fn closed(arguments: &[Argument], function: &Function) -> Result<Self> {
        let func = Self::closed_whole(arguments, function)?;
        Ok(func.returning(&func.results))
    }

    /// [`Self::closed`] with every node, so that its values have the numbers of the symbols that `function` saw.
    pub fn closed_whole(arguments: &[Argument], function: &Function) -> Result<Self> {
        let (Trace { func, guards, .. }, outcome) = trace(arguments, Options::default(), function);
        outcome?;
        let is_closed = func.inputs.len() == arguments.len() && guards.is_empty();
        ensure!(is_closed, Graph, "compile", "a derivative uses a Var or a tracked tensor; pass it as an input");
        Ok(func)
    }
}

/// A new argument of the function being traced, for an interpreter that stands for values of its own by tensors.
#[track_caller]
pub fn with_new_input(spec: &Spec) -> Option<Tensor> {
    Some(current()?.argument(&Argument { spec: *spec, tracked: false }))
}

/// The node of the function being traced that defines `value`, with its operands as untracked tensors.
pub fn node_of(value: ValueId) -> Option<(Node, Vec<Tensor>, Vec<Spec>)> {
    let tracer = current()?;
    let func = &tracer.recording.borrow().func;
    let node = func.nodes.get(*func.producers.get(value)?)?;
    let operands = node.operands.iter().map(|operand| tracer.tensor_of(func, operand.value)).collect();
    Some((node.clone(), operands, func.specs[node.results.clone()].to_vec()))
}

impl Tracer {
    pub(super) fn new(kind: Option<RegionKind>, shared: Rc<Shared>) -> Rc<Self> {
        // The symbols of trace 0 are placeholders.
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Rc::new(Self {
            id: NEXT.fetch_add(1, Ordering::Relaxed),
            kind,
            parent: current().filter(|_| kind.is_some()),
            shared,
            outer: state::current(),
            first_own_state: state::next_id(),
            first_own_node: autograd::next_id(),
            refusal: Cell::new(None),
            recording: RefCell::default(),
            state: RefCell::default(),
        })
    }

    pub(super) fn run(self: &Rc<Self>, arguments: &[Tensor], function: &Function) -> Result<Vec<Tensor>> {
        let _installed = install(Some(self.clone()));
        function(&autograd::refs(arguments))
    }

    /// This tracer and those around it, from the inside out.
    pub(super) fn chain(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |tracer| tracer.parent.as_deref())
    }

    /// The tracer among those whose symbol `tensor` is, and its value there.
    pub(super) fn owner_of(&self, tensor: &Tensor) -> Option<(&Self, ValueId)> {
        let Symbol { trace, value } = symbol(tensor)?;
        self.chain().find(|tracer| tracer.id == trace).map(|tracer| (tracer, value))
    }

    /// An untracked tensor for `value`: its elements if it is a constant.
    pub(super) fn tensor_of(&self, func: &Func, value: ValueId) -> Tensor {
        match &func.producer(value).action {
            Action::Constant(tensor) | Action::Captured(tensor) => tensor.detach(),
            _ => symbolic(Symbol { trace: self.id, value }, &func.specs[value]),
        }
    }

    #[track_caller]
    pub(super) fn argument(&self, &Argument { spec, tracked }: &Argument) -> Tensor {
        let mut symbol = self.define(Action::Argument, &[], &[spec], Location::caller()).swap_remove(0);
        if tracked {
            symbol = symbol.with_requires_grad();
            self.note_edges(std::slice::from_ref(&symbol));
        }
        symbol
    }

    /// Appends a node, and returns its results as untracked symbols.
    pub(super) fn define(&self, action: Action, operands: &[Operand], specs: &[Spec], line: Line) -> Outputs {
        let recording = &mut *self.recording.borrow_mut();
        let mut symbols = Outputs::new();
        for (value, spec) in recording.func.push(action, operands, specs, line).zip(specs) {
            let symbol = symbolic(Symbol { trace: self.id, value }, spec);
            recording.edges.push(None);
            recording.symbols.push(Arc::downgrade(&symbol.value));
            symbols.push(symbol);
        }
        symbols
    }

    /// Notes that gradients which reach these symbols, as they are tracked now, flow on to their nodes.
    pub(super) fn note_edges(&self, symbols: &[Tensor]) {
        for tensor in symbols {
            if let (Some(symbol), Some(edge)) = (symbol(tensor), &tensor.edge) {
                self.recording.borrow_mut().edges[symbol.value] = Some(edge.id());
            }
        }
    }

    /// The operands of an op on `inputs`.
    pub(super) fn operands(&self, inputs: &[&Tensor], line: Line) -> Result<SmallVec<[Operand; 3]>> {
        let mut operands = SmallVec::new();
        for input in inputs {
            operands.push(self.operand(input, input.edge.as_ref().filter(|_| is_recording()), line)?);
        }
        Ok(operands)
    }

    /// A use of `tensor` at `edge` of the gradient graph. One from outside becomes a constant or an input.
    pub(super) fn operand(&self, tensor: &Tensor, edge: Option<&Edge>, line: Line) -> Result<Operand> {
        if let Some(Symbol { value, .. }) = symbol(tensor).filter(|symbol| symbol.trace == self.id) {
            let flows = edge.is_some_and(|edge| self.recording.borrow().edges[value] == Some(edge.id()));
            return Ok(Operand { value, flows });
        }
        let is_symbol = symbol(tensor).is_some();
        let fix = "pass it as an argument";
        ensure!(
            !is_symbol || self.owner_of(tensor).is_some(),
            Graph,
            "compile",
            "a tensor from another trace was used; {fix}"
        );
        let key = (Arc::as_ptr(&tensor.value), edge.map(Edge::key));
        let flows = edge.is_some();
        if let Some(&value) = self.recording.borrow().externals.get(&key) {
            return Ok(Operand { value, flows });
        }
        self.shared.note_constant(tensor);
        let held = if flows { tensor.clone() } else { tensor.detach() };
        let value = self.recording.borrow().func.specs.len();
        if is_symbol || flows {
            self.define(Action::Captured(held.clone()), &[], &[storage::spec(tensor).rebased()], line);
            self.recording.borrow_mut().captures.push(held);
        } else {
            self.define(Action::Constant(held), &[], &[*storage::spec(tensor)], line);
        }
        self.recording.borrow_mut().externals.insert(key, value);
        Ok(Operand { value, flows })
    }

    #[track_caller]
    pub(super) fn finish(&self, results: &[Tensor]) -> Result<()> {
        for result in results {
            let operand = self.operand(result, result.edge.as_ref(), Location::caller())?;
            self.recording.borrow_mut().func.results.push(operand);
        }
        self.shared.note_targets(&autograd::refs(results));
        Ok(())
    }
}

impl Shared {
    /// Notes that the gradients of `tensors` may be asked for.
    pub(super) fn note_targets(&self, tensors: &[&Tensor]) {
        let bypassed = self.bypassed.borrow();
        if tensors.iter().flat_map(|tensor| &tensor.edge).any(|edge| bypassed.contains(&edge.id())) {
            self.needs_bypassed.set(true);
        }
    }
}
