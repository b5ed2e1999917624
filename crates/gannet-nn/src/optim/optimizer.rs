//! What the first-order optimisers share.

use std::fmt;

use gannet_core::autograd::{map_each, refs};
use gannet_core::ir::base::dtype::is_differentiable;
use gannet_core::ir::kernels::update::{has_master, state_len, working_dtype};
use gannet_core::ir::{apply_in_place, inspect_var, modify_vars, modify_vars_in_place};
use gannet_core::ops::update::{COUNTERS, Member, Update, scalar_dtype};
use gannet_core::ops::{from_parts, to_parts};
use gannet_core::{Device, Dtype, Result, Tensor, Var, ensure, error, with_default_device};
use smallvec::SmallVec;

use super::backward::parameter_gradients;
use super::options::Settings;
use super::schedule::check_size;

use crate::nn::{Module, Visitor};

/// The methods of [`Sgd`](super::Sgd), [`Adam`](super::Adam) and [`AdamW`](super::AdamW), which all dereference to
/// this type and convert into it.
///
/// As a [`Module`] it holds its own state, for checkpoints, and not the parameters. Clones share that state.
#[derive(Clone)]
pub struct Optimizer {
    pub(super) settings: Settings,
    /// The number of steps, then of each parameter's updates.
    counts: Var,
    skipped: Var,
    peak_rate: Var,
    /// Whether each parameter's sum holds a gradient, if there are sums.
    accumulated: Option<Var>,
    pub(super) parameters: Vec<Parameter>,
}

#[derive(Clone)]
pub(super) struct Parameter {
    pub name: String,
    pub var: Var,
    pub member: Member,
    moments: Vec<Var>,
    /// The unrounded values, in use only while the parameter is a half float.
    master: Var,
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
        named.retain(|(_, var)| is_differentiable(var.get().dtype()));
        ensure!(!named.is_empty(), Domain, op, "the module has no float parameters");
        for group in &settings.groups {
            let Some(path) = &group.name else { continue };
            let found = named.iter().any(|(name, var)| (group.selects)(name, &var.get()));
            ensure!(found, Domain, op, "no parameter is at {path:?}; the names are like {:?}", named[0].0);
        }
        let dtype = scalar_dtype(named.iter().map(|(_, var)| var.get().dtype()));
        let device = named[0].1.get().device();
        let parameter = |(index, (name, var)): (usize, (String, Var))| {
            let value = var.get();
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
            let zeros = lazy_zeros(value.shape(), working_dtype(value.dtype()), device)?;
            let state = || Ok(Var::frozen(if value.requires_grad() { zeros.copy()? } else { zeros.clone() }));
            let moments = (0..settings.rule.moments()).map(|_| state()).collect::<Result<_>>()?;
            let master = if has_master(value.dtype()) { state()? } else { Var::frozen(zeros.clone()) };
            Ok(Parameter { name, var, member, moments, master, sum: settings.accumulating.then(state).transpose()? })
        };
        let parameters: Vec<_> = named.into_iter().enumerate().map(parameter).collect::<Result<_>>()?;
        let zeros = |shape: &[usize], dtype| lazy_zeros(shape, dtype, device)?.copy().map(Var::frozen);
        let counts = zeros(&[parameters.len() + 1], Dtype::I64)?;
        let skipped = zeros(&[], Dtype::I64)?;
        let accumulated = settings.accumulating.then(|| zeros(&[parameters.len()], Dtype::Bool)).transpose()?;
        let peak_rate = Var::frozen(lazy_zeros(&[], dtype, device)?.full_like(settings.schedule.peak)?);
        Ok(Self { settings, counts, skipped, peak_rate, accumulated, parameters })
    }

    /// Updates the trainable parameters by the gradient of a one-element `loss`, and returns the loss untracked.
    ///
    /// The graph is freed as the backward pass goes. If nothing else holds it, or a tensor read from a parameter,
    /// the parameters are updated in place. A step that fails changes nothing.
    ///
    /// A step with a gradient that is not finite is skipped: the parameters, their moments and [`Self::steps`] stay as
    /// they are, what was accumulated for it is dropped, and [`Self::skipped_steps`] counts it.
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
        let op = self.settings.op;
        let Some(accumulated) = &self.accumulated else {
            return Err(error!(Unsupported, op, "it keeps no sums of gradients; build it with accumulating(true)"));
        };
        let value = loss.detach();
        let gradients = self.gradients(loss)?;
        let arrived = self.flags(gradients.iter().map(Option::is_some))?;
        let mut vars = vec![accumulated];
        let mut terms = Vec::new();
        for (parameter, gradient) in self.parameters.iter().zip(gradients) {
            if let (Some(sum), Some(gradient)) = (&parameter.sum, gradient) {
                vars.push(sum);
                terms.push(gradient);
            }
        }
        modify_vars(op, &vars, |state| {
            // Nothing is stored until all is computed, so that a failure leaves no gradient half added.
            let mut next = vec![state[0].or(&arrived)?];
            for (sum, gradient) in state[1..].iter().zip(terms) {
                next.push(sum.add(&gradient.cast(sum.dtype())?)?);
            }
            state.swap_with_slice(&mut next);
            Ok(())
        })?;
        Ok(value)
    }

    /// The first half of a step: the gradient of each float parameter in the order of [`Module::parameters`], and
    /// `None` for a frozen or unused one.
    pub fn gradients(&self, loss: Tensor) -> Result<Vec<Option<Tensor>>> {
        parameter_gradients(self.settings.op, loss, self.named_vars(), self.settings.allow_unused)
    }

    /// The second half of a step: clips and applies what [`Self::gradients`] gave, changed as you like.
    #[track_caller]
    pub fn apply(&self, gradients: Vec<Option<Tensor>>) -> Result<()> {
        let (op, given, wanted) = (self.settings.op, gradients.len(), self.parameters.len());
        ensure!(given == wanted, Shape, op, "{given} gradients were given for {wanted} parameters");
        let has_only_sum = |(parameter, gradient): (&Parameter, &Option<Tensor>)| {
            parameter.sum.is_some() && gradient.is_none() && parameter.var.is_trainable()
        };
        let any_may_be_idle = self.parameters.iter().zip(&gradients).any(has_only_sum);
        let used = any_may_be_idle.then(|| self.used(gradients.iter().map(Option::is_some))).transpose()?;
        let totals = self.parameters.iter().zip(gradients).map(|(parameter, gradient)| parameter.total(op, gradient));
        self.update(totals, used)
    }

    /// The parameters with their names, in the order of their gradients.
    pub(super) fn named_vars(&self) -> impl ExactSizeIterator<Item = (&str, &Var)> + Clone {
        self.parameters.iter().map(|parameter| (&*parameter.name, &parameter.var))
    }

    /// One flag for each parameter, beside the optimiser's state.
    fn flags(&self, flags: impl Iterator<Item = bool>) -> Result<Tensor> {
        let device = inspect_var(&self.counts, Tensor::device);
        with_default_device(device, || Tensor::from_vec([self.parameters.len()], flags.collect()))
    }

    /// Whether each parameter has had a gradient since the last step, given which have one now.
    pub(super) fn used(&self, arrived: impl Iterator<Item = bool>) -> Result<Tensor> {
        let arrived = self.flags(arrived)?;
        match &self.accumulated {
            Some(accumulated) => accumulated.get().or(&arrived),
            None => Ok(arrived),
        }
    }

    /// [`Self::apply`] for gradients that include the accumulated ones. Parameters that are not `used` stay still.
    #[track_caller]
    pub(super) fn update(
        &self,
        totals: impl Iterator<Item = Result<Option<Tensor>>>,
        used: Option<Tensor>,
    ) -> Result<()> {
        let Settings { op, rule, clip, .. } = self.settings;
        let mut vars = SmallVec::<[&Var; 32]>::from_slice(&[&self.counts, &self.skipped]);
        let (mut updated, mut inputs) = (SmallVec::<[&Parameter; 8]>::new(), SmallVec::<[Tensor; 10]>::new());
        for (parameter, total) in self.parameters.iter().zip(totals) {
            if let Some(gradient) = total? {
                vars.push(&parameter.var);
                vars.extend(&parameter.moments);
                if has_master(gradient.dtype()) {
                    vars.push(&parameter.master);
                }
                updated.push(parameter);
                // If any input needed a copy, no parameter could be overwritten.
                inputs.push(if gradient.is_contiguous() { gradient } else { gradient.detach().to_contiguous()? });
            }
        }
        let rate = self.rate()?;
        let others: SmallVec<[&Tensor; 10]> = inputs.iter().chain([&rate]).chain(&used).collect();
        let members = updated.iter().map(|parameter| parameter.member).collect();
        let update = Update { rule, clip, members, state_len: vars.len() };
        modify_vars_in_place(op, &vars, |state| {
            let count = self.parameters.len();
            let is = |x: &Tensor, dtype, shape: &[usize]| x.dtype() == dtype && x.shape() == shape;
            let fits = is(&state[0], Dtype::I64, &[count + 1])
                && used.as_ref().is_none_or(|used| is(used, Dtype::Bool, &[count]))
                && rate.numel() == 1
                && working_dtype(rate.dtype()) == rate.dtype();
            ensure!(fits, Dtype, op, "its state was converted or replaced; make a new optimiser");
            let mut rest = &state[COUNTERS..];
            for (gradient, parameter) in inputs.iter().zip(&updated) {
                let (own, later) = rest.split_at(state_len(&rule, gradient.dtype()));
                check_fit(op, &parameter.name, own, gradient)?;
                rest = later;
            }
            if inputs.iter().any(|gradient| gradient.dtype().is_complex()) {
                return update_parts(update, state, &others);
            }
            apply_in_place(update, state, &others)
        })?;
        // The new sums take the memory of the gradients.
        drop(others);
        drop(inputs);
        self.clear_sums(&updated)
    }

    fn clear_sums(&self, spent: &[&Parameter]) -> Result<()> {
        let Some(accumulated) = &self.accumulated else { return Ok(()) };
        let mut is_kept = vec![true; self.parameters.len()];
        for Parameter { member, sum, .. } in spent {
            is_kept[member.counter - 1] = false;
            sum.iter().try_for_each(|sum| sum.set(&sum.get().zeros_like()?))?;
        }
        accumulated.set(&accumulated.get().and(&self.flags(is_kept.into_iter())?)?)
    }

    /// The number of steps taken, as an `i64` of rank 0.
    pub fn steps(&self) -> Result<Tensor> {
        self.counts.get().select(0, 0)?.copy()
    }

    /// The number of steps that were skipped, as a gradient was not finite, since the optimiser was made. It is an
    /// `i64` of rank 0, and no part of a checkpoint.
    pub fn skipped_steps(&self) -> Result<Tensor> {
        self.skipped.get().copy()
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
        self.peak_rate.set(&self.peak_rate.get().full_like(rate)?)
    }
}

impl Parameter {
    /// `gradient` with those accumulated before it.
    pub(super) fn total(&self, op: &'static str, gradient: Option<Tensor>) -> Result<Option<Tensor>> {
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

/// Applies `update` where some parameters are complex. As in PyTorch, each part is a parameter of its own.
#[track_caller]
fn update_parts(update: Update, state: &mut [Tensor], others: &[&Tensor]) -> Result<()> {
    let mut parts = map_each(&refs(state), &to_parts)?;
    apply_in_place(update, &mut parts, &refs(&map_each(others, &to_parts)?))?;
    let whole = |(parts, old): (&Tensor, &Tensor)| from_parts(parts, old.dtype());
    let mut next = parts.iter().zip(&*state).map(whole).collect::<Result<Vec<_>>>()?;
    state.swap_with_slice(&mut next);
    Ok(())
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
        is_differentiable(dtype)
            && state[1..].iter().all(|moment| moment.shape() == shape && moment.dtype() == working_dtype(dtype)),
        Dtype,
        op,
        "{name} has become {shape:?} of {dtype} since the optimiser was made; make a new one"
    );
    Ok(())
}

impl Module for Optimizer {
    fn visit(&self, visitor: &mut Visitor) {
        visitor.buffer("counts", &self.counts);
        visitor.buffer("rate", &self.peak_rate);
        visitor.unsaved(&self.skipped);
        // Without the flags, any sum may hold a gradient.
        visitor.buffer_with_default("accumulated", &self.accumulated, 1.0);
        for Parameter { name, var, moments, master, sum, .. } in &self.parameters {
            for (kind, moment) in ["first", "second"].iter().zip(moments) {
                visitor.buffer(format_args!("{kind}.{name}"), moment);
            }
            if has_master(inspect_var(var, Tensor::dtype)) {
                visitor.buffer_with_default(format_args!("master.{name}"), master, 0.0);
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
