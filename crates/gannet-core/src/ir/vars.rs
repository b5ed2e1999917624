//! `Var`s and flags as a tracer sees them. Nothing is stored until the traced function is called.

use std::collections::HashMap;
use std::panic::Location;
use std::sync::Arc;

use super::func::Action;
use super::tracer::Tracer;
use crate::autograd::no_grad;
use crate::state::{Access, Change, Flag, leaf_of, stored_untracked, var_id};
use crate::storage::spec;
use crate::{Result, Tensor, Var};
use gannet_base::dtype::is_differentiable;

/// A `Var` whose value the tracer holds. A region leaves those that it only reads to the code around it.
struct Held {
    var: Var,
    /// Once it has been read as a leaf, it stays that leaf until it is replaced.
    value: Tensor,
    is_written: bool,
}

struct Switch {
    flag: Flag,
    /// The value that it had before the call, if that was read.
    seen: Option<bool>,
    set: Option<bool>,
}

#[derive(Default)]
pub(super) struct State {
    vars: Vec<Held>,
    /// The places of the entries of `vars` and `switches`, by id.
    places: HashMap<u64, usize>,
    switches: Vec<Switch>,
    own_vars: Vec<Var>,
}

impl State {
    pub(super) fn into_guards_and_own_vars(self) -> (Vec<(Flag, bool)>, Vec<Var>) {
        (self.switches.into_iter().filter_map(|switch| Some((switch.flag, switch.seen?))).collect(), self.own_vars)
    }

    /// The flags from outside that have been set, with their last values.
    pub(super) fn switched(&self) -> Vec<(Flag, bool)> {
        self.switches.iter().filter_map(|switch| Some((switch.flag.clone(), switch.set?))).collect()
    }

    fn switch(&mut self, flag: &Flag) -> &mut Switch {
        let place = *self.places.entry(flag.id()).or_insert(self.switches.len());
        if place == self.switches.len() {
            self.switches.push(Switch { flag: flag.clone(), seen: None, set: None });
        }
        &mut self.switches[place]
    }
}

impl Tracer {
    /// Holds `value` for `var` from here on, and returns its place.
    pub(super) fn hold(&self, var: &Var, value: Tensor) -> usize {
        let state = &mut *self.state.borrow_mut();
        state.places.insert(var_id(var), state.vars.len());
        state.vars.push(Held { var: var.clone(), value, is_written: false });
        state.vars.len() - 1
    }

    /// The place of `var`, unless it is left to the code around a region.
    fn place_of(&self, var: &Var) -> Option<usize> {
        if let Some(&place) = self.state.borrow().places.get(&var_id(var)) {
            return Some(place);
        }
        if var_id(var) >= self.first_own_state {
            self.state.borrow_mut().own_vars.push(var.clone());
            return Some(self.hold(var, stored_untracked(var)));
        }
        if self.kind.is_some() {
            return None;
        }
        let spec = spec(&stored_untracked(var)).rebased();
        Some(self.hold(var, self.define(Action::Read(var.clone()), &[], &[spec], Location::caller()).swap_remove(0)))
    }

    /// The `Var`s from outside that have been written, with their last values.
    pub(super) fn written(&self) -> Vec<(Var, Tensor)> {
        let state = self.state.borrow();
        let written = state.vars.iter().filter(|held| held.is_written && var_id(&held.var) < self.first_own_state);
        written.map(|held| (held.var.clone(), held.value.detach())).collect()
    }

    /// Ends a whole function with its writes and switches.
    pub(super) fn record_effects(&self) -> Result<()> {
        let line = Location::caller();
        for (var, value) in self.written() {
            self.define(Action::Write(var), &[self.operand(&value, None, line)?], &[], line);
        }
        for (flag, value) in self.state.borrow().switched() {
            self.define(Action::Switch(flag, value), &[], &[], line);
        }
        Ok(())
    }

    /// The leaf for the untracked `value` of a trainable `Var`.
    fn new_leaf(&self, var: &Var, mut value: Tensor, is_written: bool) -> Tensor {
        let line = Location::caller();
        let is_outside = var_id(var) < self.first_own_state;
        let is_reread = is_written && is_outside && self.kind.is_none() && is_differentiable(value.dtype());
        if is_reread && let Ok(operand) = self.operand(&value, None, line) {
            let spec = self.recording.borrow().func.specs[operand.value];
            value = self.define(Action::Reread(var.clone()), &[operand], &[spec], line).swap_remove(0);
        } else if is_written || !is_outside {
            return leaf_of(var, &value);
        }
        let leaf = leaf_of(var, &value);
        self.note_edges(std::slice::from_ref(&leaf));
        leaf
    }

    /// What `var` holds, tracked or not.
    fn held(&self, var: &Var) -> Tensor {
        match self.place_of(var) {
            Some(place) => self.state.borrow().vars[place].value.clone(),
            None => self.outer.read(var),
        }
    }
}

impl Access for Tracer {
    fn read(&self, var: &Var) -> Tensor {
        let value = self.held(var);
        if !self.flag(var.trainable()) {
            return value.detach();
        }
        if value.requires_grad() || !is_differentiable(value.dtype()) {
            return value;
        }
        let Some(place) = self.place_of(var) else {
            self.refusal.set(Some("it unfreezes a Var"));
            return value;
        };
        let is_written = self.state.borrow().vars[place].is_written;
        let leaf = self.new_leaf(var, value, is_written);
        self.state.borrow_mut().vars[place].value = leaf.clone();
        leaf
    }

    fn modify(&self, vars: &[&Var], change: &mut Change) -> Result<()> {
        let before: Vec<_> = vars.iter().map(|var| self.held(var).detach()).collect();
        let mut after = before.clone();
        no_grad(|| change(&mut after))?;
        for ((var, old), new) in vars.iter().zip(before).zip(after) {
            // As in eager code, storing the value that is there already keeps its leaf.
            if !Arc::ptr_eq(&old.value, &new.value) {
                let place = self.place_of(var).unwrap_or_else(|| self.hold(var, old));
                let held = &mut self.state.borrow_mut().vars[place];
                held.value = new.into_untracked();
                held.is_written = true;
            }
        }
        Ok(())
    }

    fn flag(&self, flag: &Flag) -> bool {
        if flag.id() >= self.first_own_state {
            return flag.stored();
        }
        let mut state = self.state.borrow_mut();
        let switch = state.switch(flag);
        let before = || if self.kind.is_some() { self.outer.flag(flag) } else { flag.stored() };
        switch.set.unwrap_or_else(|| *switch.seen.get_or_insert_with(before))
    }

    fn set_flag(&self, flag: &Flag, value: bool) {
        if flag.id() >= self.first_own_state {
            flag.store(value);
        } else {
            self.state.borrow_mut().switch(flag).set = Some(value);
        }
    }
}
