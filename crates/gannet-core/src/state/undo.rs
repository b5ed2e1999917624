//! Taking back what a function did to state before it failed.

use std::cell::RefCell;
use std::collections::HashSet;
use std::rc::Rc;

use super::{Access, Change, Flag, Var, current, intercept, restore, stored_value, var_id};
use crate::{Result, Tensor};

#[derive(Default)]
struct Earlier {
    ids: HashSet<u64>,
    vars: Vec<(Var, Tensor)>,
    flags: Vec<(Flag, bool)>,
}

struct Undo {
    outer: Rc<dyn Access>,
    earlier: RefCell<Earlier>,
}

impl Access for Undo {
    fn read(&self, var: &Var) -> Tensor {
        self.outer.read(var)
    }

    fn modify(&self, vars: &[&Var], change: &mut Change) -> Result<()> {
        for &var in vars {
            let earlier = &mut *self.earlier.borrow_mut();
            if earlier.ids.insert(var_id(var)) {
                earlier.vars.push((var.clone(), stored_value(var)));
            }
        }
        self.outer.modify(vars, change)
    }

    fn flag(&self, flag: &Flag) -> bool {
        self.outer.flag(flag)
    }

    fn set_flag(&self, flag: &Flag, value: bool) {
        self.earlier.borrow_mut().flags.push((flag.clone(), flag.stored()));
        self.outer.set_flag(flag, value);
    }
}

/// Runs `f`, which is not being traced. If it fails, the `Var`s and flags that it changed get their old values back.
/// To that end those are kept, so the first update of each is not in place.
pub fn all_or_nothing(f: &dyn Fn() -> Result<Vec<Tensor>>) -> Result<Vec<Tensor>> {
    let undo = Rc::new(Undo { outer: current(), earlier: RefCell::default() });
    let _intercepted = intercept(Some(undo.clone()));
    f().inspect_err(|_| {
        let Earlier { vars, flags, .. } = undo.earlier.take();
        vars.into_iter().for_each(|(var, value)| restore(&var, value));
        flags.iter().rev().for_each(|(flag, value)| flag.store(*value));
    })
}
