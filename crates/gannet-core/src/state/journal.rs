//! What a function found in `Var`s and flags, kept so that it can run again as it did then.
//!
//! In a replay every access gets what the same access got the first time, and updates go nowhere.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use super::{Access, Change, Flag, Var, current, intercept};
use crate::autograd::no_grad;
use crate::{Result, Tensor};

#[derive(Clone)]
pub(crate) enum Entry {
    Values(Vec<Tensor>),
    Flag(bool),
}

/// What each access saw, in order.
pub(crate) type Journal = Vec<Entry>;

struct Writer {
    outer: Rc<dyn Access>,
    journal: RefCell<Journal>,
}

impl Access for Writer {
    fn read(&self, var: &Var) -> Tensor {
        let value = self.outer.read(var);
        self.journal.borrow_mut().push(Entry::Values(vec![value.clone()]));
        value
    }

    fn modify(&self, vars: &[&Var], change: &mut Change) -> Result<()> {
        self.outer.modify(vars, &mut |state| {
            self.journal.borrow_mut().push(Entry::Values(state.to_vec()));
            change(state)
        })
    }

    fn flag(&self, flag: &Flag) -> bool {
        let value = self.outer.flag(flag);
        self.journal.borrow_mut().push(Entry::Flag(value));
        value
    }

    fn set_flag(&self, flag: &Flag, value: bool) {
        self.outer.set_flag(flag, value);
    }
}

struct Reader {
    outer: Rc<dyn Access>,
    rest: RefCell<std::vec::IntoIter<Entry>>,
    /// Whether an access has not matched its entry.
    has_mismatch: Cell<bool>,
}

impl Reader {
    fn values(&self, count: usize) -> Option<Vec<Tensor>> {
        match self.rest.borrow_mut().next() {
            Some(Entry::Values(values)) if values.len() == count => Some(values),
            _ => {
                self.has_mismatch.set(true);
                None
            }
        }
    }
}

impl Access for Reader {
    fn read(&self, var: &Var) -> Tensor {
        self.values(1).and_then(|mut values| values.pop()).unwrap_or_else(|| self.outer.read(var))
    }

    fn modify(&self, vars: &[&Var], change: &mut Change) -> Result<()> {
        let mismatch = || error!(Gradient, "checkpoint", "the function used other Vars when it ran again");
        let mut state = self.values(vars.len()).ok_or_else(mismatch)?;
        no_grad(|| change(&mut state))
    }

    fn flag(&self, flag: &Flag) -> bool {
        if let Some(Entry::Flag(value)) = self.rest.borrow_mut().next() {
            return value;
        }
        self.has_mismatch.set(true);
        self.outer.flag(flag)
    }

    fn set_flag(&self, _: &Flag, _: bool) {}
}

/// Runs `f` and notes its accesses.
pub(crate) fn write<R>(f: impl FnOnce() -> R) -> (R, Journal) {
    let writer = Rc::new(Writer { outer: current(), journal: RefCell::default() });
    let _intercepted = intercept(Some(writer.clone()));
    (f(), writer.journal.take())
}

/// Runs `f` on what `journal` noted. It is `None` if `f` made other accesses this time.
pub(crate) fn replay<R>(journal: Journal, f: impl FnOnce() -> R) -> Option<R> {
    let reader = Rc::new(Reader { outer: current(), rest: journal.into_iter().into(), has_mismatch: false.into() });
    let _intercepted = intercept(Some(reader.clone()));
    let result = f();
    let has_matched = !reader.has_mismatch.get() && reader.rest.borrow().len() == 0;
    has_matched.then_some(result)
}
