//! An optimiser's step, taken apart for data-parallel training.

use gannet_core::autograd::{Receiver, gradients_as_ready, no_grad};
use gannet_core::ops::update::Member;
use gannet_core::{Result, Tensor, Var};

use super::backward::checked_pass;
use super::optimizer::{Optimizer, Parameter};
use super::options::Settings;

/// The parts of a step, for a wrapper that puts work of its own between them.
pub struct Stages<'a>(pub &'a Optimizer);

impl Stages<'_> {
    /// The parameters, in the order of their gradients.
    pub fn parameters(&self) -> impl ExactSizeIterator<Item = (&str, &Var)> + Clone {
        self.0.named_vars()
    }

    /// A line on each thing that shapes an update and is not held in a `Var`.
    pub fn describe(&self) -> String {
        let Settings { op, rule, ref schedule, clip, accumulating, allow_unused, .. } = self.0.settings;
        let parameter = |Parameter { name, var, member: Member { rate_scale, decay, .. }, .. }: &Parameter| {
            let value = var.get();
            let (shape, dtype, frozen) = (value.shape(), value.dtype(), !value.requires_grad());
            format!("{name} {shape:?} {dtype}, frozen {frozen}, rate scale {rate_scale}, decay {decay}\n")
        };
        let parameters: String = self.0.parameters.iter().map(parameter).collect();
        let options = format!("clip {clip:?}\naccumulating {accumulating}\nallow_unused {allow_unused}");
        format!("{op} {rule:?}\n{schedule:?}\n{options}\n{parameters}")
    }

    /// Whether a trainable parameter may go without a gradient.
    pub fn allows_unused(&self) -> bool {
        self.0.settings.allow_unused
    }

    /// Hands `receive` each parameter's gradient, with those accumulated before, as soon as it is complete. A
    /// trainable parameter that has none gets zeros, if the optimiser allows unused ones; then the result says
    /// which parameters have had a gradient since the last step.
    pub fn totals(&self, loss: Tensor, receive: &mut Receiver) -> Result<Option<Tensor>> {
        let Settings { op, allow_unused, .. } = self.0.settings;
        let mut hand_over = |index: usize, gradient: Option<Tensor>| {
            let Parameter { var, .. } = &self.0.parameters[index];
            match self.0.parameters[index].total(op, gradient)? {
                Some(total) => receive(index, total),
                None if var.is_trainable() => receive(index, var.get().zeros_like()?),
                None => Ok(()),
            }
        };
        let found = checked_pass(op, loss, self.parameters(), allow_unused, |outputs, values| {
            let mut found = vec![None; values.len()];
            gradients_as_ready(outputs, values, &mut |index, gradient| {
                found[index] = Some(());
                hand_over(index, Some(gradient))
            })?;
            Ok(found)
        })?;
        no_grad(|| {
            (0..found.len()).filter(|&index| found[index].is_none()).try_for_each(|index| hand_over(index, None))
        })?;
        allow_unused.then(|| self.0.used(found.iter().map(Option::is_some))).transpose()
    }

    /// Clips and applies what [`Self::totals`] gave.
    #[track_caller]
    pub fn update(&self, totals: Vec<Option<Tensor>>, used: Option<Tensor>) -> Result<()> {
        self.0.update(totals.into_iter().map(Ok), used)
    }
}
