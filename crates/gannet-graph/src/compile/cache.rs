//! Finding, making or forgoing the plan for a call.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use gannet_core::ir::{self, Argument, Context, Function};
use gannet_core::{Result, Tensor, error};

use super::Plan;
use super::segment::Progress;
use super::staged::{Outcome, Staged};

/// Plans kept per function, whatever they hold. With no room, only signatures that recur soon are kept.
const CAPACITY: usize = 16;
/// A signature recurs soon if it is this often among the latest [`CAPACITY`] that were not kept.
const RECURRENCES: usize = 2;
/// Further plans are kept for signatures that have recurred, up to this many and this much memory.
const MOST_PLANS: usize = 256;
const ROOM_BYTES: usize = 32 << 20;
/// How often a call starts again because other threads change its `Var`s, before it runs eagerly.
const MOST_ATTEMPTS: usize = 1000;

struct Entry {
    /// Which function, where one cache serves several.
    version: u64,
    context: Context,
    arguments: Vec<Argument>,
    staged: Arc<Staged>,
    /// Roughly the memory that it alone holds, or all the room if that is not known.
    bytes: usize,
}

#[derive(Default)]
struct Entries {
    /// The most recently used first.
    plans: VecDeque<Entry>,
    /// Hashes of the latest signatures that were not kept, for want of room.
    not_kept: VecDeque<u64>,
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
                        self.keep(&call, &staged)?;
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
        let call = Call { version, context: Context::settled(), inputs };
        let mut progress = Progress::default();
        let staged = match self.find(&call, &mut progress)? {
            Some(staged) => staged,
            None => {
                let staged = Arc::new(Staged::new(inputs, function, &mut progress)?);
                self.keep(&call, &staged)?;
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
        while let Some(staged) = self.matching(call, progress) {
            let Some(next) = staged.splits.get(progress.splits.len()) else { return Ok(Some(staged)) };
            if !progress.advance(&next.segment, call.inputs)? {
                break;
            }
        }
        Ok(None)
    }

    fn matching(&self, call: &Call, progress: &Progress) -> Option<Arc<Staged>> {
        let same = |(model, input): (&Argument, &&Tensor)| {
            model.tracked == input.requires_grad() && ir::spec(input).is_like(&model.spec)
        };
        let fits = |Entry { version, context, arguments, staged, .. }: &Entry| {
            (*version, *context, arguments.len()) == (call.version, call.context, call.inputs.len())
                && arguments.iter().zip(call.inputs).all(same)
                && staged.splits.len() >= progress.splits.len()
                && progress.splits.iter().zip(&staged.splits).all(|(taken, known)| taken.has_outcome_of(known))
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
        let count = entries.plans.len();
        let Entries { plans, not_kept } = &mut *entries;
        let has_room = || count < MOST_PLANS && bytes_of_extra(plans) + plans[0].bytes < ROOM_BYTES;
        let recurs_soon = not_kept.iter().take(CAPACITY).filter(|&&seen| seen == signature).count() >= RECURRENCES;
        if count < CAPACITY || recurs_soon || (not_kept.contains(&signature) && has_room()) {
            return true;
        }
        not_kept.truncate(MOST_PLANS - 1);
        not_kept.push_front(signature);
        false
    }

    fn keep(&self, call: &Call, staged: &Arc<Staged>) -> Result<()> {
        if staged.reason_to_run_eagerly(call.inputs).is_none() {
            staged.last_segment()?;
        }
        let arguments = call.inputs.iter().map(|input| Argument::like(input)).collect();
        let plans = &mut self.lock().plans;
        if let [first] = plans.make_contiguous() {
            first.bytes = bytes_beside(&first.staged, staged);
        }
        let bytes = plans.front().map_or(ROOM_BYTES, |last| bytes_beside(staged, &last.staged));
        let Call { version, context, .. } = *call;
        plans.push_front(Entry { version, context, arguments, staged: staged.clone(), bytes });
        while plans.len() > MOST_PLANS || bytes_of_extra(plans) >= ROOM_BYTES {
            plans.pop_back();
        }
        Ok(())
    }
}

/// The memory of the plans beyond the latest [`CAPACITY`].
fn bytes_of_extra(plans: &VecDeque<Entry>) -> usize {
    plans.iter().skip(CAPACITY).map(|entry| entry.bytes).fold(0, usize::saturating_add)
}

/// Roughly the memory that `staged` holds and `other` does not, so without a model's weights.
fn bytes_beside(staged: &Staged, other: &Staged) -> usize {
    let Some((constants, bytes)) = staged.memory_held() else { return ROOM_BYTES };
    let (shared, _) = other.memory_held().unwrap_or_default();
    let own = constants.into_iter().filter(|(id, _)| !shared.contains_key(id));
    own.map(|(_, bytes)| bytes).fold(bytes, usize::saturating_add).min(ROOM_BYTES)
}
