//! The op of `cond`.

use std::sync::Arc;

use gannet_core::autograd::{Backward, Grads, Masking, will_record};
use gannet_core::ir::{self, Argument, Batch, Effects, Func, Op, Outputs, Routine, Spec, Specs};
use gannet_core::{Result, Tensor};

use crate::memo::Memo;
use crate::plan::Schedule;
use crate::refs;
use crate::subroutine::{Subroutine, packed};
use crate::transform::grad::{self, GradientPort, Pullback, Request, Source, pull_back};

/// Runs one of two functions on its inputs after the first, which is the test.
#[derive(Clone)]
pub struct Branch(Arc<Sides>);

struct Sides {
    /// For true, and for false.
    functions: [Subroutine; 2],
    /// The branch between their backward passes, and where the gradients are among its outputs.
    derivatives: Memo<Request, (Branch, Vec<Option<GradientPort>>)>,
}

impl Branch {
    pub(super) fn new(yes: Func, no: Func) -> Self {
        Self(Arc::new(Sides { functions: [yes, no].map(Subroutine::new), derivatives: Memo::default() }))
    }

    /// The functions for true and for false.
    pub fn sides(&self) -> [&Func; 2] {
        self.0.functions.each_ref().map(|side| &side.func)
    }

    /// Its outputs, each tracked if a gradient can flow from it on either side.
    #[track_caller]
    pub(super) fn apply(&self, test: &Tensor, operands: &[&Tensor]) -> Result<Vec<Tensor>> {
        let marks: Vec<_> = operands.iter().map(|operand| will_record(&[operand])).collect();
        let [yes, no] = self.sides().map(|side| side.tracked_results(&marks));
        let outputs = ir::apply_multi(self.clone(), &[&[test], operands].concat())?.into_iter().enumerate();
        Ok(outputs.map(|(port, output)| if yes[port] || no[port] { output } else { output.detach() }).collect())
    }

    pub(super) fn plans(&self, inputs: &[Spec]) -> Result<Vec<Arc<Schedule>>> {
        self.0.functions.iter().map(|side| side.plan(&inputs[1..])).collect()
    }

    /// It takes the operands and then the cotangents. Each side runs its forward function again.
    fn derivative(&self, request: &Request) -> Result<(Self, Vec<Option<GradientPort>>)> {
        let [yes, no] = self.sides();
        let (yes_pass, no_pass) = (pull_back(yes, request, &[])?, pull_back(no, request, &[])?);
        let mut found = Vec::new();
        let mut outputs = 0;
        for (input, &wants_mask) in request.wants_masks.iter().enumerate() {
            let arrives = yes_pass.found[input].is_some() || no_pass.found[input].is_some();
            found.push(arrives.then(|| GradientPort::after(&mut outputs, wants_mask)));
        }
        let specs = yes.input_specs();
        let cotangents = request.cotangents();
        let of_result = |source: &Source| match *source {
            Source::Gradient(port) | Source::Mask(port) => Some(packed(&yes.specs[yes.results[port].value])),
            Source::Input(_) | Source::Saved(_) => None,
        };
        let all = specs.iter().copied().chain(cotangents.iter().filter_map(of_result));
        let arguments: Vec<_> = all.map(|spec| Argument { spec, tracked: request.is_recorded }).collect();
        let side = |pass: &Pullback| {
            Func::closed(&arguments, &|arguments| {
                let given = |source: &Source| match *source {
                    Source::Input(input) => arguments[input],
                    _ => arguments[specs.len() + cotangents.iter().take_while(|&own| own != source).count()],
                };
                let pulled = pass.body.func.call(&pass.sources.iter().map(given).collect::<Vec<_>>())?;
                let mut results = Vec::new();
                for (input, grad) in grad::gradients(&pass.found, &pulled).into_iter().enumerate() {
                    let Some(GradientPort { mask, .. }) = found[input] else { continue };
                    results.extend(grad::as_tensors(grad, &specs[input], mask.is_some())?);
                }
                Ok(results)
            })
        };
        Ok((Self::new(side(&yes_pass)?, side(&no_pass)?), found))
    }
}

impl PartialEq for Branch {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl std::fmt::Debug for Branch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Branch").field(&self.0.functions).finish()
    }
}

impl Op for Branch {
    fn name(&self) -> &'static str {
        "cond"
    }

    fn routine(&self) -> Option<&dyn Routine> {
        Some(self)
    }

    fn effects(&self) -> Effects {
        let [yes, no] = self.sides();
        yes.effects().max(no.effects())
    }

    fn is_always_recorded(&self) -> bool {
        true
    }

    fn regions(&self) -> Vec<&Func> {
        self.sides().into()
    }

    fn batch(&self, batch: &Batch) -> Option<Result<Outputs>> {
        Some(super::batching::of_branch(self, batch).map(Outputs::from_vec))
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Option<Result<Vec<Tensor>>> {
        let [yes, no] = self.sides();
        let is_true = ir::observe(self.name(), inputs[0]).and_then(|test| test.item::<bool>());
        let chosen = is_true.map(|is_true| if is_true { yes } else { no });
        Some(chosen.and_then(|side| side.call(&inputs[1..])))
    }

    fn masking(&self) -> Masking {
        Masking::Handles { needs_mask: true }
    }

    fn backward(&self, cx: &Backward) -> Result<Grads> {
        let request = Request::of(cx, 1);
        let derived =
            self.0.derivatives.get(|known| *known == request, || Ok((request.clone(), self.derivative(&request)?)));
        // A user's derivative may read values or `Var`s.
        let Ok((derivative, found)) = derived else { return cx.through_decomposition() };
        let mut inputs = cx.inputs()?;
        for source in request.cotangents() {
            inputs.push(grad::cotangent(cx, source)?);
        }
        let mut grads = grad::gradients(&found, &derivative.apply(&inputs[0], &refs(&inputs[1..]))?);
        grads.insert(0, None);
        Ok(grads)
    }
}

impl Routine for Branch {
    fn specs(&self, _: &[&Spec]) -> Result<Specs> {
        Ok(self.sides()[0].result_specs().iter().map(packed).collect())
    }

    fn call(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        let [yes, no] = &self.0.functions;
        let chosen = if inputs[0].item::<bool>()? { yes } else { no };
        Ok(chosen.run(&inputs[1..])?.into())
    }
}
