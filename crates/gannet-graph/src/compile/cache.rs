//! Finding, making or forgoing the plan for a call.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use gannet_core::ir::{self, Argument, Context, Function};
use gannet_core::{Result, Tensor, error};

use super::Plan;
use super::segment::Progress;
use super::staged::{Outcome, Staged};

/// Plans kept per function. With more signatures than this, only those that recur soon are kept.
const CAPACITY: usize = 16;
/// How often a call starts again because other threads change its `Var`s, before it runs eagerly.
const MOST_ATTEMPTS: usize = 1000;

struct Entry {
    /// Which function, where one cache serves several.
    version: u64,
    context: Context,
    arguments: Vec<Argument>,
    staged: Arc<Staged>,
}

#[derive(Default)]
struct Entries {
    /// The most recently used first.
    plans: VecDeque<Entry>,
    /// Hashes of the latest signatures that were not kept, for want of room.
    passed_over: VecDeque<u64>,
}

#[derive(Default)]
pub(crate) struct Cache(Mutex<Entries>);

/// One call of one function.
struct Call<'a> {
    version: u64,
    context: Context,
    inputs: &'a [&'a Tensor],
}

impl Cache {
    fn lock(&self) -> MutexGuard<'_, Entries> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn call(&self, version: u64, inputs: &[&Tensor], function: &Function) -> Result<Vec<Tensor>> {
        // Inside another trace the ops join that one, and a checkpoint needs to see each use of a `Var`.
        if ir::is_intercepted() {
            return function(inputs);
        }
        let call = Call { version, context: Context::settled(), inputs };
        for _ in 0..MOST_ATTEMPTS {
            let mut progress = Progress::default();
            let staged = match self.find(&call, &mut progress)? {
                Some(staged) => staged,
                None => {
                    let staged = Arc::new(Staged::new(inputs, function, &mut progress)?);
                    if !staged.splits.is_empty() || self.is_worth_keeping(&call) {
                        self.keep(&call, &staged);
                    } else if staged.is_pure() && staged.reason_to_run_eagerly(inputs).is_none() {
                        // A plan for one run would cost more than it saves.
                        return staged.replay(inputs);
                    }
                    staged
                }
            };
            match staged.finish(inputs, &progress)? {
                Outcome::Ran(results) => return Ok(results),
                Outcome::Stale => {}
                Outcome::Declined => break,
            }
        }
        ir::all_or_nothing(&|| function(inputs))
    }

    pub(crate) fn plan(&self, version: u64, inputs: &[&Tensor], function: &Function) -> Result<Plan> {
        let (call, mut progress) = (Call { version, context: Context::settled(), inputs }, Progress::default());
        let staged = match self.find(&call, &mut progress)? {
            Some(staged) => staged,
            None => {
                let staged = Arc::new(Staged::new(inputs, function, &mut progress)?);
                self.keep(&call, &staged);
                staged
            }
        };
        if let Some(reason) = staged.reason_to_run_eagerly(inputs) {
            return Err(error!(Unsupported, "plan", "the function runs eagerly, because {reason}"));
        }
        staged.last_segment()?;
        Ok(Plan(staged))
    }

    /// The trace that holds for `call`. Segments are run for as long as a trace is known that goes that way.
    fn find(&self, call: &Call, progress: &mut Progress) -> Result<Option<Arc<Staged>>> {
        while let Some(staged) = self.going_the_same_way(call, progress) {
            let Some(next) = staged.splits.get(progress.splits.len()) else { return Ok(Some(staged)) };
            if !progress.advance(&next.segment, call.inputs)? {
                break;
            }
        }
        Ok(None)
    }

    fn going_the_same_way(&self, call: &Call, progress: &Progress) -> Option<Arc<Staged>> {
        let same = |(model, input): (&Argument, &&Tensor)| {
            model.tracked == input.requires_grad() && ir::spec(input).is_like(&model.spec)
        };
        let fits = |Entry { version, context, arguments, staged }: &Entry| {
            (*version, *context, arguments.len()) == (call.version, call.context, call.inputs.len())
                && arguments.iter().zip(call.inputs).all(same)
                && staged.splits.len() >= progress.splits.len()
                && progress.splits.iter().zip(&staged.splits).all(|(taken, known)| taken.leads_where(known))
                && staged.still_holds()
        };
        let plans = &mut self.lock().plans;
        let place = plans.iter().position(fits)?;
        if place > 0 {
            let entry = plans.remove(place)?;
            plans.push_front(entry);
        }
        Some(plans[0].staged.clone())
    }

    fn is_worth_keeping(&self, call: &Call) -> bool {
        let mut hasher = DefaultHasher::new();
        (call.version, call.context).hash(&mut hasher);
        call.inputs.iter().for_each(|input| Argument::like(input).hash(&mut hasher));
        let (signature, mut entries) = (hasher.finish(), self.lock());
        if entries.plans.len() < CAPACITY || entries.passed_over.iter().filter(|&&seen| seen == signature).count() >= 2
        {
            return true;
        }
        entries.passed_over.truncate(CAPACITY - 1);
        entries.passed_over.push_front(signature);
        false
    }

    fn keep(&self, call: &Call, staged: &Arc<Staged>) {
        let arguments = call.inputs.iter().map(|input| Argument::like(input)).collect();
        let plans = &mut self.lock().plans;
        plans.truncate(CAPACITY - 1);
        plans.push_front(Entry { version: call.version, context: call.context, arguments, staged: staged.clone() });
    }
}
