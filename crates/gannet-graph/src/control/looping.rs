//! The op of `scan` and `while_loop`.

use std::sync::{Arc, OnceLock};

use gannet_base::{Length, MAX_RANK};
use gannet_core::autograd::{Backward, Grads, Masking, map_each, stack_each, will_record};
use gannet_core::ir::{self, Batch, Effects, Func, Op, Operand, Outputs, Routine, Slot, Spec, Specs, ValueId};
use gannet_core::{Result, Tensor};

use super::reversal::Reversal;
use crate::memo::Memo;
use crate::plan::{LoopOperands, Role, Schedule};
use crate::refs;
use crate::subroutine::{Subroutine, packed, specs_of};
use crate::transform::grad::{Request, values_to_save};

/// Runs a function again and again.
///
/// The op and its body both take some invariants, the carry, and then inputs of which each step gets one row. The body
/// gives the next carry and then outputs, which the op stacks.
#[derive(Debug, Clone)]
pub struct Loop {
    pub(super) body: Arc<Body>,
    /// The number of steps. With `None` it goes on while the first of the carry is true, and has no rows or outputs.
    pub length: Option<Length>,
    /// Whether it takes and gives the last row first.
    pub reverse: bool,
}

/// A loop's function, and all that has been made of it.
pub(super) struct Body {
    pub(super) step: Subroutine,
    pub(super) invariants: usize,
    pub(super) carries: usize,
    /// If its outputs include all that a backward pass needs of each step, where.
    pub(super) history: Option<History>,
    with_history: OnceLock<Arc<Body>>,
    pub(super) reversals: Memo<Request, Option<Arc<Reversal>>>,
}

/// Places among a body's results.
pub(super) struct History {
    /// Of the carry as each step got it.
    pub(super) carries: Vec<usize>,
    /// Of each value that a derivative reads.
    pub(super) saved: Vec<(ValueId, usize)>,
}

/// The spec of one row of `whole`.
pub(super) fn row_of(whole: &Spec) -> Result<Spec> {
    Ok(Spec::packed_open("scan", &whole.lengths()[1..], whole.dtype)?.on(whole.device))
}

impl Body {
    pub(super) fn new(func: Func, invariants: usize, carries: usize, history: Option<History>) -> Arc<Self> {
        let step = Subroutine::new(func);
        Arc::new(Self { step, invariants, carries, history, with_history: OnceLock::new(), reversals: Memo::default() })
    }

    /// The places of the carry among the inputs.
    pub(super) fn carry(&self) -> std::ops::Range<usize> {
        self.invariants..self.invariants + self.carries
    }

    /// Spreads `marks` on the inputs to each of the carry that `of_results` marks in some step, and returns that.
    pub(super) fn propagate(&self, marks: &mut [bool], of_results: &dyn Fn(&[bool]) -> Vec<bool>) -> Vec<bool> {
        loop {
            let results = of_results(marks);
            let mut is_settled = true;
            for (mark, &result) in marks[self.carry()].iter_mut().zip(&results) {
                is_settled &= *mark || !result;
                *mark |= result;
            }
            if is_settled {
                return results;
            }
        }
    }

    fn with_history(&self) -> Arc<Self> {
        let mut func = self.step.func.clone();
        let carried: Vec<_> = func.inputs[self.carry()].to_vec();
        let saved: Vec<_> =
            values_to_save(&func).into_iter().filter(|&value| func.specs[value].shape().len() < MAX_RANK).collect();
        let mut port_of = |value: ValueId, flows: bool| {
            let serves = |output: &Operand| output.value == value && (output.flows || !flows);
            if let Some(output) = func.results[self.carries..].iter().position(serves) {
                return self.carries + output;
            }
            func.results.push(Operand { value, flows });
            func.results.len() - 1
        };
        let carries = carried.into_iter().map(|value| port_of(value, true)).collect();
        let saved = saved.into_iter().map(|value| (value, port_of(value, false))).collect();
        Self::new(func, self.invariants, self.carries, Some(History { carries, saved }))
    }
}

impl Loop {
    pub(super) fn new(body: Func, invariants: usize, carries: usize, length: Option<Length>) -> Self {
        Self { body: Body::new(body, invariants, carries, None), length, reverse: false }
    }

    /// The function of one step.
    pub fn body(&self) -> &Func {
        &self.body.step.func
    }

    /// The places of the carry among the inputs.
    pub fn carry(&self) -> std::ops::Range<usize> {
        self.body.carry()
    }

    /// Its outputs, each tracked if a gradient can flow from it. If any is, it keeps each step's history.
    #[track_caller]
    pub(super) fn apply(&self, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        let mut marks: Vec<_> = inputs.iter().map(|input| will_record(&[input])).collect();
        let mut tracked = self.body.propagate(&mut marks, &|marks| self.body().tracked_results(marks));
        // After no steps the carry is the first one.
        tracked.iter_mut().zip(&marks[self.carry()]).for_each(|(tracked, &mark)| *tracked |= mark);
        let mut op = self.clone();
        if tracked.contains(&true) && self.length.is_some() && self.body.history.is_none() {
            op.body = self.body.with_history.get_or_init(|| self.body.with_history()).clone();
        }
        let outputs = ir::apply_multi(op, inputs)?.into_iter().zip(tracked);
        Ok(outputs.map(|(output, tracked)| if tracked { output } else { output.detach() }).collect())
    }

    /// The same loop with only the stacked outputs that are `used`, and the place of each that stays.
    pub(crate) fn pruned(&self, used: &[bool]) -> Option<(Self, Vec<usize>)> {
        let kept: Vec<_> = (0..used.len()).filter(|&port| port < self.body.carries || used[port]).collect();
        (kept.len() < used.len()).then(|| {
            let results: Vec<_> = kept.iter().map(|&port| self.body().results[port]).collect();
            let body = Body::new(self.body().returning(&results), self.body.invariants, self.body.carries, None);
            (Self { body, ..*self }, kept)
        })
    }

    /// The plan of one step, for inputs like these.
    pub(super) fn plan(&self, inputs: &[Spec]) -> Result<Arc<Schedule>> {
        let carry = self.carry();
        let mut specs = Vec::new();
        let mut roles = Vec::new();
        for (index, input) in inputs.iter().enumerate() {
            let (spec, role) = if index < carry.start {
                (*input, Role::Steady)
            } else if index < carry.end {
                (packed(input), Role::Carried)
            } else if input.layout.numel() == 0 {
                (row_of(input)?, Role::Argument)
            } else {
                (Spec { layout: input.layout.select(0, 0), ..*input }, Role::Argument)
            };
            specs.push(spec);
            roles.push(role);
        }
        self.body.step.plan_as(&specs, &roles, &|inputs| {
            let mut results = map_each(&refs(&self.body().call(inputs)?), &Tensor::to_contiguous)?;
            results.rotate_left(carry.len());
            Ok(results)
        })
    }

    /// Its outputs on values, and how many steps it took.
    fn run(&self, inputs: &[&Tensor]) -> Result<(Vec<Tensor>, usize)> {
        let specs = specs_of(inputs);
        let carry = self.carry();
        let outputs = self.specs(&specs.iter().collect::<Vec<_>>())?;
        let mut state = map_each(&inputs[carry.clone()], &|x| x.detach().to_contiguous())?;
        let operands = LoopOperands {
            invariants: &inputs[..carry.start],
            rows: &inputs[carry.end..],
            stacked: &outputs[carry.len()..],
            length: self.length.map(Length::example),
            reverse: self.reverse,
        };
        let (stacked, steps) = self.plan(&specs)?.repeat(&operands, &mut state)?;
        state.extend(stacked);
        Ok((state, steps))
    }

    /// The outputs of a `while_loop` on values, from a loop of a fixed length.
    fn counted(&self, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        let values = map_each(inputs, &|input| ir::observe(self.name(), input))?;
        let (_, steps) = ir::untraced(&|| self.run(&refs(&values)))?;
        // A history needs an axis for the steps.
        if inputs[self.carry()].iter().any(|x| x.rank() == MAX_RANK) {
            return self.unrolled(inputs, steps);
        }
        Self { length: Some(Length::from(steps)), ..self.clone() }.apply(inputs)
    }

    /// Its outputs from one call of the body for each step.
    pub(super) fn unrolled(&self, inputs: &[&Tensor], steps: usize) -> Result<Vec<Tensor>> {
        let carry = self.carry();
        let mut state: Vec<_> = inputs[carry.clone()].iter().copied().cloned().collect();
        let mut columns = vec![Vec::new(); self.body().results.len() - carry.len()];
        for step in 0..steps {
            let index = if self.reverse { steps - 1 - step } else { step };
            let rows = map_each(&inputs[carry.end..], &|x| x.select(0, index as isize))?;
            state = self.body().call(&[&inputs[..carry.start], &refs(&state), &refs(&rows)].concat())?;
            columns.iter_mut().zip(state.drain(carry.len()..)).for_each(|(column, output)| column.push(output));
        }
        if self.reverse {
            columns.iter_mut().for_each(|column| column.reverse());
        }
        if steps > 0 {
            state.extend(stack_each(&columns)?);
        }
        Ok(state)
    }
}

impl PartialEq for Loop {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.body, &other.body) && (self.length, self.reverse) == (other.length, other.reverse)
    }
}

impl std::fmt::Debug for Body {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.step.fmt(f)
    }
}

impl Op for Loop {
    fn name(&self) -> &'static str {
        if self.length.is_some() { "scan" } else { "while_loop" }
    }

    fn routine(&self) -> Option<&dyn Routine> {
        Some(self)
    }

    fn effects(&self) -> Effects {
        self.body().effects()
    }

    fn is_always_recorded(&self) -> bool {
        true
    }

    fn regions(&self) -> Vec<&Func> {
        vec![self.body()]
    }

    fn batch(&self, batch: &Batch) -> Option<Result<Outputs>> {
        Some(super::batching::of_loop(self, batch).map(Outputs::from_vec))
    }

    /// On values, a loop of as many steps as this one takes, with their history.
    fn decompose(&self, inputs: &[&Tensor]) -> Option<Result<Vec<Tensor>>> {
        Some(if self.length.is_some() { self.apply(inputs) } else { self.counted(inputs) })
    }

    fn saves(&self, slot: Slot, _: &[bool]) -> bool {
        let (Slot::Output(port), Some(history)) = (slot, &self.body.history) else {
            return matches!(slot, Slot::Input(_));
        };
        history.carries.contains(&port) || history.saved.iter().any(|saved| saved.1 == port)
    }

    fn masking(&self) -> Masking {
        Masking::Handles { needs_mask: true }
    }

    fn backward(&self, cx: &Backward) -> Result<Grads> {
        match (self.length, &self.body.history) {
            (Some(length), Some(_)) => super::reversal::backward(self, length, cx),
            (Some(_), None) => cx.through_decomposition(),
            (None, _) => {
                let history = self.body.with_history.get_or_init(|| self.body.with_history());
                super::deferred::backward(Arc::new(self.clone()), super::reversal::reached(history, cx)?, cx)
            }
        }
    }
}

impl Routine for Loop {
    fn specs(&self, inputs: &[&Spec]) -> Result<Specs> {
        let mut specs: Specs = inputs[self.carry()].iter().map(|spec| packed(spec)).collect();
        for row in &self.body().result_specs()[self.body.carries..] {
            let shape = [&[self.length.unwrap_or(Length::ZERO)], &row.lengths()[..]].concat();
            specs.push(Spec::packed_open(self.name(), &shape, row.dtype)?.on(row.device));
        }
        Ok(specs)
    }

    fn call(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        Ok(self.run(inputs)?.0.into())
    }
}
