//! What the first-order optimisers share.

use std::fmt;

use gannet_core::autograd::{Receiver, gradients, gradients_as_ready, no_grad, seed};
use gannet_core::ir::kernels::update::working_dtype;
use gannet_core::ir::{apply_in_place, modify_vars, stored_value};
use gannet_core::{Device, Dtype, Result, Tensor, Var, ensure, with_default_device};
use smallvec::SmallVec;

use super::ops::{Member, Update, global_norm, scalar_dtype};
use super::options::Settings;
use super::schedule::check_size;
use crate::nn::{Module, Visitor};

/// The methods of [`Sgd`](super::Sgd), [`Adam`](super::Adam) and [`AdamW`](super::AdamW), which all dereference to
/// this type and convert into it.
///
/// As a [`Module`] it holds its own state, for checkpoints, and not the parameters. Clones share that state.
#[derive(Clone)]
pub struct Optimizer {
    settings: Settings,
    /// The number of steps, then of each parameter's updates.
    counts: Var,
    peak_rate: Var,
    parameters: Vec<Parameter>,
}

#[derive(Clone)]
struct Parameter {
    name: String,
    var: Var,
    member: Member,
    moments: Vec<Var>,
    /// Of the gradients since the last step.
    sum: Option<Var>,
}

/// Zeros that take no memory until they are first updated.
pub(super) fn lazy_zeros(shape: &[usize], dtype: Dtype, device: Device) -> Result<Tensor> {
    with_default_device(device, || Tensor::zeros(&[], dtype))?.broadcast_to(shape)
}

impl Optimizer {
    pub(super) fn new(settings: Settings, mut named: Vec<(String, Var)>) -> Result<Self> {
        let op = settings.op;
        settings.check()?;
        named.retain(|(_, var)| stored_value(var).dtype().is_float());
        ensure!(!named.is_empty(), Domain, op, "the module has no float parameters");
        for group in &settings.groups {
            let Some(path) = &group.name else { continue };
            let found = named.iter().any(|(name, var)| (group.selects)(name, &stored_value(var)));
            ensure!(found, Domain, op, "no parameter is at {path:?}; the names are like {:?}", named[0].0);
        }
        let dtype = scalar_dtype(named.iter().map(|(_, var)| stored_value(var).dtype()));
        let device = stored_value(&named[0].1).device();
        let parameter = |(index, (name, var)): (usize, (String, Var))| {
            let value = stored_value(&var);
            let mut member = Member { counter: index + 1, rate_scale: 1.0, decay: settings.decay };
            for group in settings.groups.iter().filter(|group| (group.selects)(&name, &value)) {
                member.rate_scale = group.rate_scale.unwrap_or(member.rate_scale);
                member.decay = group.decay.unwrap_or(member.decay);
            }
            ensure!(
                value.device() == device,
                Device,
                op,
                "{name} is on {}, and other parameters on {device}",
                value.device()
            );
            let state = || {
                let zeros = lazy_zeros(value.shape(), working_dtype(value.dtype()), device)?;
                Ok(Var::frozen(if value.requires_grad() { zeros.copy()? } else { zeros }))
            };
            let moments = (0..settings.rule.moments()).map(|_| state()).collect::<Result<_>>()?;
            Ok(Parameter { name, var, member, moments, sum: settings.accumulating.then(state).transpose()? })
        };
        let parameters: Vec<_> = named.into_iter().enumerate().map(parameter).collect::<Result<_>>()?;
        let counts = Var::frozen(lazy_zeros(&[parameters.len() + 1], Dtype::I64, device)?.copy()?);
        let peak_rate = Var::frozen(lazy_zeros(&[], dtype, device)?.full_like(settings.schedule.peak)?);
        Ok(Self { settings, counts, peak_rate, parameters })
    }

    /// Updates the trainable parameters by the gradient of a one-element `loss`, and returns the loss untracked.
    ///
    /// The graph is freed as the backward pass goes. If nothing else holds it, or a tensor read from a parameter,
    /// the parameters are updated in place. A step that fails changes nothing.
    #[track_caller]
    pub fn step(&self, loss: Tensor) -> Result<Tensor> {
        let value = loss.detach();
        self.apply(self.gradients(loss)?)?;
        Ok(value)
    }

    /// Adds the gradient of `loss` to what the next step uses, and returns the loss untracked. The gradients are
    /// summed, so divide each loss by their number to get a mean. It needs
    /// [`Options::accumulating`](super::Options::accumulating).
    #[track_caller]
    pub fn accumulate(&self, loss: Tensor) -> Result<Tensor> {
        let Settings { op, accumulating, .. } = self.settings;
        ensure!(accumulating, Unsupported, op, "it keeps no sums of gradients; build it with accumulating(true)");
        let value = loss.detach();
        for (parameter, gradient) in self.parameters.iter().zip(self.gradients(loss)?) {
            if let (Some(sum), Some(gradient)) = (&parameter.sum, gradient) {
                modify_vars(op, &[sum], |sum| {
                    sum[0] = sum[0].add(&gradient.cast(sum[0].dtype())?)?;
                    Ok(())
                })?;
            }
        }
        Ok(value)
    }

    /// The first half of a step: the gradient of each float parameter in the order of [`Module::parameters`], and
    /// `None` for a frozen or unused one.
    pub fn gradients(&self, loss: Tensor) -> Result<Vec<Option<Tensor>>> {
        parameter_gradients(self.settings.op, loss, Stages(self).parameters(), self.settings.allow_unused)
    }

    /// The second half of a step: clips and applies what [`Self::gradients`] gave, changed as you like.
    #[track_caller]
    pub fn apply(&self, gradients: Vec<Option<Tensor>>) -> Result<()> {
        let (op, given, wanted) = (self.settings.op, gradients.len(), self.parameters.len());
        ensure!(given == wanted, Shape, op, "{given} gradients were given for {wanted} parameters");
        self.update(self.parameters.iter().zip(gradients).map(|(parameter, gradient)| parameter.total(op, gradient)))
    }

    /// [`Self::apply`] for gradients that include the accumulated ones.
    #[track_caller]
    fn update(&self, totals: impl Iterator<Item = Result<Option<Tensor>>>) -> Result<()> {
        let Settings { op, rule, clip, .. } = self.settings;
        let mut vars = SmallVec::<[&Var; 32]>::from_slice(&[&self.counts]);
        let (mut updated, mut inputs) = (SmallVec::<[&Parameter; 8]>::new(), SmallVec::<[Tensor; 10]>::new());
        for (parameter, total) in self.parameters.iter().zip(totals) {
            if let Some(gradient) = total? {
                vars.push(&parameter.var);
                vars.extend(&parameter.moments);
                updated.push(parameter);
                // Were any input in need of a copy, no parameter could be overwritten.
                inputs.push(if gradient.is_contiguous() { gradient } else { gradient.detach().to_contiguous()? });
            }
        }
        let rate = self.rate()?;
        let norm = if clip.is_some() { Some(global_norm(&inputs.iter().collect::<Vec<_>>())?) } else { None };
        let others: SmallVec<[&Tensor; 10]> = inputs.iter().chain([&rate]).chain(&norm).collect();
        let update = Update { rule, clip, members: updated.iter().map(|parameter| parameter.member).collect() };
        modify_vars(op, &vars, |state| {
            let counts_fit = state[0].dtype() == Dtype::I64 && state[0].shape() == [self.parameters.len() + 1];
            let rate_fits = rate.numel() == 1 && working_dtype(rate.dtype()) == rate.dtype();
            ensure!(counts_fit && rate_fits, Dtype, op, "its state was converted or replaced; make a new optimiser");
            for ((state, gradient), parameter) in state[1..].chunks(1 + rule.moments()).zip(&inputs).zip(&updated) {
                check_fit(op, &parameter.name, state, gradient)?;
            }
            apply_in_place(update, state, &others)
        })?;
        for sum in updated.iter().flat_map(|parameter| &parameter.sum) {
            sum.set(&sum.get().zeros_like()?)?;
        }
        Ok(())
    }

    /// The number of steps taken, as an `i64` of rank 0.
    pub fn steps(&self) -> Result<Tensor> {
        self.counts.get().select(0, 0)?.copy()
    }

    /// The learning rate of the next step, as a float of rank 0.
    pub fn rate(&self) -> Result<Tensor> {
        let (peak, schedule) = (self.peak_rate.get(), &self.settings.schedule);
        if schedule.is_constant() {
            return Ok(peak);
        }
        schedule.rate(&peak, &self.counts.get().select(0, 0)?.cast(peak.dtype())?)
    }

    /// Sets the learning rate. A schedule is scaled as a whole, so that this is its peak.
    pub fn set_rate(&self, rate: f64) -> Result<()> {
        check_size(self.settings.op, "rate", rate)?;
        self.peak_rate.set(&stored_value(&self.peak_rate).full_like(rate)?)
    }
}

/// The parts of a step, for a wrapper that puts work of its own between them.
pub struct Stages<'a>(pub &'a Optimizer);

impl Stages<'_> {
    /// The parameters, in the order of their gradients.
    pub fn parameters(&self) -> impl ExactSizeIterator<Item = (&str, &Var)> + Clone {
        self.0.parameters.iter().map(|parameter| (&*parameter.name, &parameter.var))
    }

    /// A line on each thing that shapes an update and is not held in a `Var`.
    pub fn describe(&self) -> String {
        let Settings { op, rule, ref schedule, clip, accumulating, .. } = self.0.settings;
        let parameter = |Parameter { name, var, member: Member { rate_scale, decay, .. }, .. }: &Parameter| {
            let value = stored_value(var);
            let (shape, dtype, frozen) = (value.shape(), value.dtype(), !value.requires_grad());
            format!("{name} {shape:?} {dtype}, frozen {frozen}, rate scale {rate_scale}, decay {decay}\n")
        };
        let parameters: String = self.0.parameters.iter().map(parameter).collect();
        format!("{op} {rule:?}\n{schedule:?}\nclip {clip:?}\naccumulating {accumulating}\n{parameters}")
    }

    /// Hands `receive` each parameter's gradient, with those accumulated before, as soon as it is complete. A
    /// trainable parameter that has none gets zeros, if the optimiser allows unused ones.
    pub fn totals(&self, loss: Tensor, receive: &mut Receiver) -> Result<()> {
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
        })
    }

    /// Clips and applies what [`Self::totals`] gave.
    #[track_caller]
    pub fn update(&self, totals: Vec<Option<Tensor>>) -> Result<()> {
        self.0.update(totals.into_iter().map(Ok))
    }
}

impl Parameter {
    /// `gradient` with those accumulated before it.
    fn total(&self, op: &'static str, gradient: Option<Tensor>) -> Result<Option<Tensor>> {
        let Some(sum) = self.sum.as_ref().filter(|_| gradient.is_some() || self.var.is_trainable()) else {
            return Ok(gradient);
        };
        let (value, mut sum) = (self.var.get(), sum.get());
        if let Some(gradient) = gradient {
            check_fit(op, &self.name, &[value.clone(), sum.clone()], &gradient)?;
            sum = sum.add(&gradient.detach().cast(sum.dtype())?)?;
        }
        sum.cast(value.dtype()).map(Some)
    }
}

/// Fails unless a parameter's value, the moments after it and its gradient belong together.
fn check_fit(op: &'static str, name: &str, state: &[Tensor], gradient: &Tensor) -> Result<()> {
    let (shape, dtype) = (state[0].shape(), state[0].dtype());
    ensure!(gradient.shape() == shape, Shape, op, "{name} is {shape:?}, but its gradient is {:?}", gradient.shape());
    ensure!(
        state.iter().all(|part| part.device() == gradient.device()),
        Device,
        op,
        "{name} has moved to {} since the optimiser was made; move that too, or make a new one",
        state[0].device()
    );
    ensure!(gradient.dtype() == dtype, Dtype, op, "{name} is {dtype}, but its gradient is {}", gradient.dtype());
    ensure!(
        dtype.is_float()
            && state[1..].iter().all(|moment| moment.shape() == shape && moment.dtype() == working_dtype(dtype)),
        Dtype,
        op,
        "{name} has become {shape:?} of {dtype} since the optimiser was made; make a new one"
    );
    Ok(())
}

/// The gradient of `loss` for each of the named parameters. No read of a parameter outlives the call.
pub(super) fn parameter_gradients<'a>(
    op: &'static str,
    loss: Tensor,
    parameters: impl Iterator<Item = (&'a str, &'a Var)> + Clone,
    allow_unused: bool,
) -> Result<Vec<Option<Tensor>>> {
    checked_pass(op, loss, parameters, allow_unused, gradients)
}

/// Runs a backward `pass` that gives something for each parameter that it reaches, and fails if it misses any.
fn checked_pass<'a, T>(
    op: &'static str,
    loss: Tensor,
    parameters: impl Iterator<Item = (&'a str, &'a Var)> + Clone,
    allow_unused: bool,
    pass: impl FnOnce(Vec<(Tensor, Tensor)>, &[&Tensor]) -> Result<Vec<Option<T>>>,
) -> Result<Vec<Option<T>>> {
    let cotangent = seed(op, &loss)?;
    ensure!(
        loss.requires_grad(),
        Gradient,
        op,
        "the loss is not tracked; compute it from trainable parameters, outside no_grad and without detach"
    );
    let values: SmallVec<[Tensor; 8]> = parameters.clone().map(|(_, var)| var.get()).collect();
    let found = no_grad(|| pass(vec![(loss, cotangent)], &values.iter().collect::<SmallVec<[_; 8]>>()))?;
    let unused: Vec<_> = (parameters.zip(&values).zip(&found))
        .filter(|((_, value), gradient)| value.requires_grad() && gradient.is_none())
        .map(|(((name, _), _), _)| name)
        .collect();
    ensure!(
        found.iter().any(Option::is_some),
        Gradient,
        op,
        "no parameter got a gradient (trainable: {}); compute the loss from this module, after its last update",
        if unused.is_empty() { "none".into() } else { unused.join(", ") }
    );
    ensure!(
        allow_unused || unused.is_empty(),
        Gradient,
        op,
        "no gradient reached {}; freeze what the loss does not use, or build the optimiser with allow_unused(true)",
        unused.join(", ")
    );
    Ok(found)
}

impl Module for Optimizer {
    fn visit(&self, visitor: &mut Visitor) {
        visitor.buffer("counts", &self.counts);
        visitor.buffer("rate", &self.peak_rate);
        for Parameter { name, moments, sum, .. } in &self.parameters {
            for (kind, moment) in ["first", "second"].iter().zip(moments) {
                visitor.buffer(format_args!("{kind}.{name}"), moment);
            }
            visitor.buffer(format_args!("sum.{name}"), sum);
        }
    }
}

impl fmt::Debug for Optimizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Optimizer").field("settings", &self.settings).finish_non_exhaustive()
    }
}
