//! Shared slots: the only state in a program.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use gannet_base::{Layout, sort_by_number};
use smallvec::SmallVec;

use super::{Access, Change, Flag, Stored, current, is_intercepted, new_id};
use crate::apply::apply_in_place;
use crate::autograd::{Edge, no_grad};
use crate::axis::transpose_hint;
use crate::op::Op;
use crate::ops::quantized::Form;
use crate::storage::{expect_values, relaid, view};
use crate::{Result, Tensor, backend, ir};

/// A shared slot that holds a [`Tensor`]: a parameter, an optimiser's moment, a running statistic or a cache.
///
/// Clones are the same slot, which is how weights are tied, and compare equal. A tensor read from a slot never
/// changes: an update writes in place only when nothing else holds the old value.
#[derive(Clone)]
pub struct Var(Arc<Slot>);

struct Slot {
    id: u64,
    content: Mutex<Content>,
    trainable: Flag,
    /// Whether it is the state of a `Generator`, which `vmap` may split.
    is_generator: bool,
    /// What its value means, while that has the shape of this form's words. Plans count on it, so it never changes.
    form: OnceLock<Form>,
}

struct Content {
    /// Empty only while locked. A trainable value becomes a leaf when it is first read, and stays that leaf until it
    /// is replaced, even while the slot is frozen.
    value: Option<Tensor>,
    /// How many times it has been updated.
    generation: u64,
    /// Copies of views of this generation's value, each with the view's layout.
    prepared: Vec<(Layout, Tensor)>,
}

impl Var {
    /// A trainable slot: what is read from it is tracked, if it is a float.
    pub fn new(value: Tensor) -> Self {
        Self::holding(&value, Flag::new(true), false)
    }

    /// A slot that gets no gradient.
    pub fn frozen(value: Tensor) -> Self {
        Self::holding(&value, Flag::new(false), false)
    }

    /// The state of a generator.
    pub(crate) fn of_generator(state: Tensor) -> Self {
        Self::holding(&state, Flag::new(false), true)
    }

    fn holding(value: &Tensor, trainable: Flag, is_generator: bool) -> Self {
        let content = Mutex::new(Content { value: Some(value.detach()), generation: 0, prepared: Vec::new() });
        Self(Arc::new(Slot { id: new_id(), content, trainable, is_generator, form: OnceLock::new() }))
    }

    /// The current value. Until the next update every read is the same leaf, so gradients can be asked for it.
    ///
    /// Of a [quantised](Self::quantized) slot it is the packed bits, as integers.
    pub fn get(&self) -> Tensor {
        if is_intercepted() { current().read(self) } else { Stored.read(self) }
    }

    /// Stores `value`, which must have the shape and dtype of the current one, on that one's device.
    pub fn set(&self, value: &Tensor) -> Result<()> {
        check_storable("Var::set", value)?;
        modify_vars("Var::set", &[self], |state| {
            let (old, new) = (&state[0], value);
            let (held, given) = (old.sizes(), new.sizes());
            ensure!(
                held == given,
                Shape,
                "Var::set",
                "it holds {held:?}, not {given:?}{}",
                transpose_hint(held, given)
            );
            ensure!(
                old.dtype() == new.dtype(),
                Dtype,
                "Var::set",
                "it holds {}, not {}; use cast",
                old.dtype(),
                new.dtype()
            );
            state[0] = new.to(old.device())?;
            Ok(())
        })
    }

    /// Stores `value`, whatever its shape and dtype, and returns the old one.
    pub fn replace(&self, value: &Tensor) -> Result<Tensor> {
        check_storable("Var::replace", value)?;
        modify_vars("Var::replace", &[self], |state| Ok(std::mem::replace(&mut state[0], value.clone())))
    }

    /// Whether reads are tracked.
    pub fn is_trainable(&self) -> bool {
        self.0.trainable.get()
    }

    /// Starts or stops tracking. Backward passes skip all work that only frozen slots would need.
    pub fn set_trainable(&self, trainable: bool) {
        self.0.trainable.set(trainable);
    }

    pub(super) fn form(&self) -> &OnceLock<Form> {
        &self.0.form
    }

    pub(crate) fn trainable(&self) -> &Flag {
        &self.0.trainable
    }

    #[inline]
    fn lock(&self) -> MutexGuard<'_, Content> {
        self.0.content.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A symbol that has left its trace must not take the place of real values.
fn check_storable(op: &'static str, value: &Tensor) -> Result<()> {
    if ir::is_tracing() { Ok(()) } else { expect_values(op, value) }
}

impl PartialEq for Var {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Var {}

impl std::hash::Hash for Var {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        var_id(self).hash(state);
    }
}

impl fmt::Debug for Var {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let value = stored_value(self);
        if let Some(form) = self.form().get().filter(|form| form.fits(&value)) {
            return write!(f, "Var({form})");
        }
        write!(f, "Var({:?}, {}{})", value.sizes(), value.dtype(), if value.requires_grad() { "" } else { ", frozen" })
    }
}

const FILLED: &str = "a slot is refilled before it is unlocked";

/// A number that tells the slot from all others; newer slots have larger ones.
#[inline]
pub fn var_id(var: &Var) -> u64 {
    var.0.id
}

/// Whether it is the state of a `Generator`.
pub fn is_generator(var: &Var) -> bool {
    var.0.is_generator
}

/// Whether this is the only handle to its slot.
pub fn is_sole_handle(var: &Var) -> bool {
    Arc::strong_count(&var.0) == 1
}

/// What the slot really holds, even while a function is being traced: a leaf if it is trainable.
pub fn stored_value(var: &Var) -> Tensor {
    if var.0.trainable.stored() { stored_leaf(var) } else { stored_untracked(var) }
}

/// [`stored_value`] as it is whenever the slot is trainable.
pub fn stored_leaf(var: &Var) -> Tensor {
    let mut content = var.lock();
    let value = content.value.as_mut().expect(FILLED);
    if !value.requires_grad() {
        *value = leaf_of(var, value);
    }
    value.clone()
}

/// An untracked `value` as a new leaf, which is known to be a value of `var`.
pub(crate) fn leaf_of(var: &Var, value: &Tensor) -> Tensor {
    value.tracked_as(Some(var_id(var)))
}

/// [`stored_value`] without tracking.
pub fn stored_untracked(var: &Var) -> Tensor {
    inspect_var(var, Tensor::detach)
}

/// Shows `look` what the slot really holds. It must not touch the slot itself.
#[inline]
pub fn inspect_var<R>(var: &Var, look: impl FnOnce(&Tensor) -> R) -> R {
    look(var.lock().value.as_ref().expect(FILLED))
}

/// Whether anything but the slot holds its leaf, and so could ask for that leaf's gradient.
pub fn is_leaf_in_use(var: &Var) -> bool {
    inspect_var(var, |value| value.edge.as_ref().is_some_and(Edge::is_in_use))
}

/// [`stored_untracked`], and how many times the slot had been updated by then.
pub fn stored_generation(var: &Var) -> (Tensor, u64) {
    let content = var.lock();
    (content.value.as_ref().expect(FILLED).detach(), content.generation)
}

/// The elements at `part` of `value`, copied into `layout`. If that is still the slot's value, as read in
/// `generation`, the copy is kept until the next update, so that all plans share it.
pub fn prepared(var: &Var, (value, generation): (&Tensor, u64), part: Layout, layout: Layout) -> Result<Tensor> {
    let mut content = var.lock();
    let is_current = content.generation == generation;
    let known = content.prepared.iter().find(|(of, copy)| is_current && *of == part && *copy.layout() == layout);
    if let Some((_, copy)) = known {
        return Ok(copy.clone());
    }
    let copy = relaid("compile", &view(value, part), layout)?;
    if is_current {
        content.prepared.push((part, copy.clone()));
    }
    Ok(copy)
}

/// Puts back what [`stored_value`] gave.
pub(super) fn restore(var: &Var, value: Tensor) {
    let mut content = var.lock();
    content.value = Some(value);
    content.note_update();
}

impl Content {
    fn note_update(&mut self) {
        self.generation += 1;
        self.prepared.clear();
    }
}

/// Replaces the values of distinct `vars` by the outputs of `op` on them and `others`, in place where possible. See
/// [`modify_vars_in_place`] for what `op` must do on a GPU.
#[track_caller]
pub fn update_vars(op: impl Op, vars: &[&Var], others: &[&Tensor]) -> Result<()> {
    modify_vars_in_place(op.name(), vars, |state| apply_in_place(op, state, others))
}

/// Lets `modify` change the untracked values of distinct `vars` as one step that no other thread sees half done.
/// It must not touch these slots in any other way. What it leaves in the slice is stored even if it fails; a value that
/// it leaves alone stays the leaf that it was.
///
/// A GPU reports a failed op only later, when code that the failure should have stopped has run on. So until then,
/// values on that device stay as they are.
#[inline]
pub fn modify_vars<R>(op: &'static str, vars: &[&Var], modify: impl FnOnce(&mut [Tensor]) -> Result<R>) -> Result<R> {
    with_result(modify, &mut |change| modify_distinct(op, vars, &mut |state| change_unless_failed(op, state, change)))
}

/// Gives `modify` to `run` as a [`Change`], so that `run` is compiled once, and returns its result.
#[inline]
fn with_result<R>(
    modify: impl FnOnce(&mut [Tensor]) -> Result<R>,
    run: &mut dyn FnMut(&mut Change) -> Result<()>,
) -> Result<R> {
    let mut modify = Some(modify);
    let mut result = None;
    run(&mut |state| {
        result = modify.take().map(|modify| modify(state)).transpose()?;
        Ok(())
    })?;
    Ok(result.expect("a change that succeeds has been made"))
}

/// Makes `change`, but not on a GPU that has a failure to report.
fn change_unless_failed(op: &'static str, state: &mut [Tensor], change: &mut Change) -> Result<()> {
    // A plan sees to that itself.
    let may_have_failed = state.iter().any(|value| backend::may_have_failed(value.device())) && !ir::is_tracing();
    if !may_have_failed {
        return change(state);
    }
    let mut new = state.to_vec();
    change(&mut new)?;
    state.iter().zip(&mut new).try_for_each(|(old, new)| keep_old_if_failed(op, old, new))?;
    state.swap_with_slice(&mut new);
    Ok(())
}

/// Makes `new` equal `old` if a failure on the device of that is yet to be reported, or else reports it now.
fn keep_old_if_failed(op: &'static str, old: &Tensor, new: &mut Tensor) -> Result<()> {
    if Arc::ptr_eq(&old.value, &new.value) || !backend::may_have_failed(old.device()) {
        return Ok(());
    }
    if (old.device(), old.dtype(), old.sizes()) != (new.device(), new.dtype(), new.sizes()) {
        return backend::await_checks(op, old.device());
    }
    *new = backend::unless_failed(op, old, new)?;
    Ok(())
}

/// [`modify_vars`] for an op whose GPU kernels themselves change nothing after a failure, and so may write in place.
#[inline]
pub fn modify_vars_in_place<R>(
    op: &'static str,
    vars: &[&Var],
    modify: impl FnOnce(&mut [Tensor]) -> Result<R>,
) -> Result<R> {
    with_result(modify, &mut |change| modify_distinct(op, vars, change))
}

fn modify_distinct(op: &'static str, vars: &[&Var], change: &mut Change) -> Result<()> {
    let order = lock_order(vars);
    let distinct = order.windows(2).all(|pair| vars[pair[0]] != vars[pair[1]]);
    ensure!(distinct, Overlap, op, "one Var is updated twice at once");
    if is_intercepted() { current().modify(vars, change) } else { Taken::new(vars, &order).change(change) }
}

pub(super) fn modify_stored(vars: &[&Var], change: &mut Change) -> Result<()> {
    Taken::new(vars, &lock_order(vars)).change(change)
}

/// Every thread locks in the same order, so none can wait for another in a circle.
fn lock_order(vars: &[&Var]) -> SmallVec<[usize; 32]> {
    let mut order: SmallVec<_> = (0..vars.len()).collect();
    sort_by_number(&mut order, |&index| var_id(vars[index]));
    order
}

/// Values out of their locked slots, so that they can be unique. They go back even after a panic.
pub struct Taken<'a> {
    locks: Vec<Option<MutexGuard<'a, Content>>>,
    /// The untracked values, which replace the old ones when this is dropped.
    pub state: Vec<Tensor>,
    /// The old values that are leaves in use, by their places in `state`.
    leaves: Vec<(usize, Tensor)>,
}

impl<'a> Taken<'a> {
    /// Locks distinct `vars`, whatever is being traced.
    pub fn of(vars: &[&'a Var]) -> Self {
        Self::new(vars, &lock_order(vars))
    }

    fn new(vars: &[&'a Var], order: &[usize]) -> Self {
        let mut locks: Vec<_> = vars.iter().map(|_| None).collect();
        order.iter().for_each(|&index| locks[index] = Some(vars[index].lock()));
        let mut taken = Self { state: Vec::with_capacity(locks.len()), locks, leaves: Vec::new() };
        for (index, content) in taken.locks.iter_mut().flatten().enumerate() {
            let value = content.value.take().expect(FILLED);
            // Any other leaf is let go, as it would keep the value from being updated in place.
            if value.edge.as_ref().is_some_and(Edge::is_in_use) {
                taken.leaves.push((index, value.clone()));
            }
            taken.state.push(value.into_untracked());
        }
        taken
    }

    /// How many times the slot at `place` had been updated before.
    pub fn generation(&self, place: usize) -> u64 {
        self.locks[place].as_ref().map_or(0, |content| content.generation)
    }

    fn change(mut self, change: &mut Change) -> Result<()> {
        ir::note_untraced_access(&self.state);
        no_grad(|| change(&mut self.state))
    }
}

impl Drop for Taken<'_> {
    fn drop(&mut self) {
        self.state.iter_mut().for_each(|value| value.edge = None);
        for (index, leaf) in self.leaves.drain(..) {
            if Arc::ptr_eq(&leaf.value, &self.state[index].value) {
                self.state[index] = leaf;
            }
        }
        for (content, value) in self.locks.iter_mut().flatten().zip(self.state.drain(..)) {
            content.value = Some(value);
            content.note_update();
        }
    }
}
