//! The limit on the iterations of a run's loops.

use std::cell::{Cell, OnceCell};

use gannet_core::ir::{self, Effects, Op, Outputs, Routine, Spec, Specs};
use gannet_core::{Dtype, Result, Tensor, Var};

use crate::{INTERNAL, host};

/// Past this many unrolled iterations the model runs unplanned, as planning would take longer than it saves.
const MOST_UNROLLED: u64 = 4096;

/// A higher limit counts as this one, so that the total stays within an `i64`.
const HIGHEST_LIMIT: u64 = 1 << 62;

pub(crate) struct Budget {
    most: u64,
    /// The iterations so far. It is a `Var`, so that a traced loop with another inside it carries it along.
    spent: OnceCell<Var>,
    unrolled: Cell<u64>,
}

impl Budget {
    pub(crate) fn new(most: u64) -> Self {
        Self { most: most.min(HIGHEST_LIMIT), spent: OnceCell::new(), unrolled: Cell::new(0) }
    }

    /// The count, which is made on first use. That must not be inside a traced subgraph, so call this before tracing
    /// one.
    pub(crate) fn counter(&self) -> Result<&Var> {
        let zero = host::scalar(0i64)?;
        Ok(self.spent.get_or_init(|| Var::frozen(zero)))
    }

    /// Counts iterations that are about to run.
    pub(crate) fn spend(&self, count: u64) -> Result<()> {
        let spent = self.counter()?;
        if count == 0 {
            return Ok(());
        }
        let total = spent.get().add(&host::scalar(count.min(self.most + 1) as i64)?)?;
        ir::apply(Limit(self.most), &[&total])?;
        spent.set(&total)
    }

    /// Counts iterations that a trace is about to hold one by one.
    pub(crate) fn unroll(&self, count: u64) -> Result<()> {
        self.unrolled.update(|unrolled| unrolled.saturating_add(count));
        if ir::is_tracing() && self.unrolled.get() > MOST_UNROLLED {
            return Err(ir::give_up(INTERNAL, "it has a long loop that must be traced step by step"));
        }
        Ok(())
    }
}

/// Fails if its input is above this.
#[derive(Debug, PartialEq)]
struct Limit(u64);

impl Op for Limit {
    fn name(&self) -> &'static str {
        "max_iterations"
    }

    fn routine(&self) -> Option<&dyn Routine> {
        Some(self)
    }

    fn effects(&self) -> Effects {
        Effects::CanFail
    }
}

impl Routine for Limit {
    fn specs(&self, _: &[&Spec]) -> Result<Specs> {
        Spec::packed(self.name(), &[], Dtype::I64)?.alone()
    }

    fn call(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        let total = inputs[0].item::<i64>()? as u64;
        let most = self.0;
        require!(total <= most, Domain, "the model's loops take more than {most} iterations, the limit for one run");
        Ok([inputs[0].clone()].into_iter().collect())
    }
}
