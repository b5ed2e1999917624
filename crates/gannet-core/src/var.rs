//! Shared slots: the only state in a program.

use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::apply::apply_in_place;
use crate::autograd::{Edge, no_grad};
use crate::axis::transpose_hint;
use crate::op::Op;
use crate::storage::expect_values;
use crate::{Result, Tensor, journal, trace};

/// A shared slot that holds a [`Tensor`]: a parameter, an optimiser's moment, a running statistic or a cache.
///
/// Clones are the same slot, which is how weights are tied, and compare equal. A tensor read from a slot never
/// changes: an update writes in place only when nothing else holds the old value.
#[derive(Clone)]
pub struct Var(Arc<Slot>);

struct Slot {
    id: u64,
    /// Empty only while locked. A trainable value becomes a leaf when it is first read, and stays that leaf until it
    /// is replaced, even while the slot is frozen.
    value: Mutex<Option<Tensor>>,
    trainable: AtomicBool,
}

static NEXT_ID: AtomicU64 = AtomicU64::new(0);

impl Var {
    /// A trainable slot: what is read from it is tracked, if it is a float.
    pub fn new(value: Tensor) -> Self {
        Self::holding(&value, true)
    }

    /// A slot that gets no gradient.
    pub fn frozen(value: Tensor) -> Self {
        Self::holding(&value, false)
    }

    fn holding(value: &Tensor, trainable: bool) -> Self {
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        Self(Arc::new(Slot { id, value: Mutex::new(Some(value.detach())), trainable: trainable.into() }))
    }

    /// The current value. Until the next update every read is the same leaf, so gradients can be asked for it.
    #[inline]
    pub fn get(&self) -> Tensor {
        if let Some(Ok(mut values)) = journal::replayed(1) {
            return values.swap_remove(0);
        }
        let value = match trace::current() {
            Some(tracer) => tracer.read(self),
            None => stored_value(self),
        };
        journal::note(std::slice::from_ref(&value));
        value
    }

    /// Stores `value`, which must have the shape and dtype of the current one, on that one's device.
    pub fn set(&self, value: &Tensor) -> Result<()> {
        check_storable("Var::set", value)?;
        modify_vars("Var::set", &[self], |state| {
            let (old, new) = (&state[0], value);
            let (held, given) = (old.shape(), new.shape());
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
        let trainable = self.0.trainable.load(Ordering::Relaxed);
        if trace::is_tracing() {
            let slot = Arc::downgrade(&self.0);
            trace::guard(move || slot.upgrade().is_none_or(|slot| slot.trainable.load(Ordering::Relaxed) == trainable));
        }
        trainable
    }

    /// Starts or stops tracking. Backward passes skip all work that only frozen slots would need.
    pub fn set_trainable(&self, trainable: bool) {
        self.0.trainable.store(trainable, Ordering::Relaxed);
    }

    #[inline]
    fn lock(&self) -> MutexGuard<'_, Option<Tensor>> {
        self.0.value.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A symbol that has left its trace must not take the place of real values.
fn check_storable(op: &'static str, value: &Tensor) -> Result<()> {
    if trace::is_tracing() { Ok(()) } else { expect_values(op, value) }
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
        write!(f, "Var({:?}, {}{})", value.shape(), value.dtype(), if value.requires_grad() { "" } else { ", frozen" })
    }
}

const FILLED: &str = "a slot is refilled before it is unlocked";

/// A number that tells the slot from all others; newer slots have larger ones.
#[inline]
pub fn var_id(var: &Var) -> u64 {
    var.0.id
}

/// The least id that a slot made from now on can have.
pub fn next_var_id() -> u64 {
    NEXT_ID.load(Ordering::Relaxed)
}

/// Whether this is the only handle to its slot.
pub fn is_sole_handle(var: &Var) -> bool {
    Arc::strong_count(&var.0) == 1
}

/// What the slot really holds, even while a function is being traced: a leaf if it is trainable.
#[inline]
pub fn stored_value(var: &Var) -> Tensor {
    let mut slot = var.lock();
    let value = slot.as_mut().expect(FILLED);
    if !is_trainable(var) {
        return value.detach();
    }
    if !value.requires_grad() {
        *value = leaf_of(var, value);
    }
    value.clone()
}

/// An untracked `value` as a new leaf, which is known to be a value of `var`.
#[inline]
pub fn leaf_of(var: &Var, value: &Tensor) -> Tensor {
    value.tracked_as(Some(var_id(var)))
}

/// [`stored_value`] without tracking.
#[inline]
pub fn stored_untracked(var: &Var) -> Tensor {
    inspect_var(var, Tensor::detach)
}

/// Shows `look` what the slot really holds. It must not touch the slot itself.
#[inline]
pub fn inspect_var<R>(var: &Var, look: impl FnOnce(&Tensor) -> R) -> R {
    look(var.lock().as_ref().expect(FILLED))
}

/// [`Var::is_trainable`], without making the current trace depend on it.
#[inline]
pub fn is_trainable(var: &Var) -> bool {
    var.0.trainable.load(Ordering::Relaxed)
}

/// Replaces the values of distinct `vars` by the outputs of `op` on them and `others`, in place where possible.
#[track_caller]
pub fn update_vars(op: impl Op, vars: &[&Var], others: &[&Tensor]) -> Result<()> {
    modify_vars(op.name(), vars, |state| apply_in_place(op, state, others))
}

/// Lets `modify` change the untracked values of distinct `vars` as one step that no other thread sees half done.
/// It must not touch these slots in any other way. What it leaves in the slice is stored even if it fails; a value that
/// it leaves alone stays the leaf that it was.
pub fn modify_vars<R>(op: &'static str, vars: &[&Var], modify: impl FnOnce(&mut [Tensor]) -> Result<R>) -> Result<R> {
    // Every thread locks in the same order, so none can wait for another in a circle.
    let mut order: Vec<usize> = (0..vars.len()).collect();
    order.sort_unstable_by_key(|&index| var_id(vars[index]));
    let distinct = order.windows(2).all(|pair| vars[pair[0]] != vars[pair[1]]);
    ensure!(distinct, Overlap, op, "one Var is updated twice at once");
    if let Some(state) = journal::replayed(vars.len()) {
        return no_grad(|| modify(&mut state?));
    }
    let modify = |state: &mut [Tensor]| {
        journal::note(state);
        modify(state)
    };
    if let Some(tracer) = trace::current() {
        let mut state: Vec<_> = vars.iter().map(|var| tracer.read(var).detach()).collect();
        let result = no_grad(|| modify(&mut state))?;
        vars.iter().zip(state).try_for_each(|(var, value)| tracer.write(var, value.detach()))?;
        return Ok(result);
    }
    let mut locks: Vec<_> = order.iter().map(|&index| (index, vars[index].lock())).collect();
    locks.sort_unstable_by_key(|&(index, _)| index);
    let mut taken = Taken { state: Vec::with_capacity(locks.len()), locks, leaves: Vec::new() };
    for (index, slot) in &mut taken.locks {
        let value = slot.take().expect(FILLED);
        // Any other leaf is let go, as it would keep the value from being updated in place.
        if value.edge.as_ref().is_some_and(Edge::is_in_use) {
            taken.leaves.push((*index, value.clone()));
        }
        taken.state.push(value.into_untracked());
    }
    no_grad(|| modify(&mut taken.state))
}

/// Values out of their locked slots, so that they can be unique. They go back even after a panic.
struct Taken<'a> {
    locks: Vec<(usize, MutexGuard<'a, Option<Tensor>>)>,
    state: Vec<Tensor>,
    /// The old values that are leaves in use, by their places in `state`.
    leaves: Vec<(usize, Tensor)>,
}

impl Drop for Taken<'_> {
    fn drop(&mut self) {
        self.state.iter_mut().for_each(|value| value.edge = None);
        for (index, leaf) in self.leaves.drain(..) {
            if Arc::ptr_eq(&leaf.value, &self.state[index].value) {
                self.state[index] = leaf;
            }
        }
        for ((_, slot), value) in self.locks.iter_mut().zip(self.state.drain(..)) {
            **slot = Some(value);
        }
    }
}
