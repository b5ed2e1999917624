//! The first-order optimisers and their settings.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::Arc;

use gannet_core::ir::kernels::update::Rule;
use gannet_core::{Result, Tensor, ensure};

use super::schedule::check_size;
use super::{Optimizer, Schedule};
use crate::nn::Module;

type Selector = dyn Fn(&str, &Tensor) -> bool + Send + Sync;

/// Settings for some of the parameters. Where several groups give a parameter the same setting, the last one holds.
#[derive(Clone)]
pub struct Group {
    pub(super) selects: Arc<Selector>,
    /// The name that must select something, since it could be misspelled.
    pub(super) name: Option<String>,
    pub(super) rate_scale: Option<f64>,
    pub(super) decay: Option<f64>,
}

impl Group {
    /// The parameters for whose name and value `selects` is true.
    pub fn new(selects: impl Fn(&str, &Tensor) -> bool + Send + Sync + 'static) -> Self {
        Self { selects: Arc::new(selects), name: None, rate_scale: None, decay: None }
    }

    /// The parameters of rank 0 or 1: biases and gains.
    pub fn vectors() -> Self {
        Self::new(|_, value| value.rank() < 2)
    }

    /// The parameter or part at `path`, such as `"blocks.0"`. It is an error if there is none.
    pub fn named(path: &str) -> Self {
        let name = Some(path.to_owned());
        let path = path.to_owned();
        let ends_a_part = |rest: &str| rest.is_empty() || rest.starts_with('.');
        Self { name, ..Self::new(move |name, _| name.strip_prefix(&path).is_some_and(ends_a_part)) }
    }

    /// Multiplies their learning rate.
    pub fn rate_scale(self, scale: f64) -> Self {
        Self { rate_scale: Some(scale), ..self }
    }

    /// Sets their weight decay.
    pub fn decay(self, decay: f64) -> Self {
        Self { decay: Some(decay), ..self }
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group")
            .field("rate_scale", &self.rate_scale)
            .field("decay", &self.decay)
            .finish_non_exhaustive()
    }
}

#[derive(Debug, Clone)]
pub(super) struct Settings {
    /// The optimiser's name in errors.
    pub op: &'static str,
    pub rule: Rule,
    pub schedule: Schedule,
    pub decay: f64,
    pub clip: Option<f64>,
    pub groups: Vec<Group>,
    pub accumulating: bool,
    pub allow_unused: bool,
}

impl Settings {
    pub fn check(&self) -> Result<()> {
        let op = self.op;
        self.schedule.check(op)?;
        check_size(op, "decay", self.decay)?;
        ensure!(self.clip.is_none_or(|limit| limit > 0.0), Domain, op, "the clipping limit must be above 0");
        for group in &self.groups {
            check_size(op, "decay of a group", group.decay.unwrap_or(0.0))?;
            check_size(op, "rate scale of a group", group.rate_scale.unwrap_or(0.0))?;
        }
        match self.rule {
            Rule::Sgd { momentum, nesterov } => {
                ensure!(!nesterov || momentum > 0.0, Domain, op, "Nesterov's method needs a momentum above 0");
                check_size(op, "momentum", momentum)
            }
            Rule::Adam { betas, epsilon, .. } => {
                let fit = betas.iter().all(|&beta| (0.0..1.0).contains(&(beta as f32)));
                ensure!(fit, Domain, op, "the betas {betas:?} must be at least 0 and below 1");
                check_size(op, "eps", epsilon)
            }
        }
    }
}

/// The settings of the optimiser `O`, from its `options` function.
#[derive(Debug, Clone)]
#[must_use = "call `build` to make the optimiser"]
pub struct Options<O>(Settings, PhantomData<O>);

impl<O> Options<O> {
    fn with(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        change(&mut self.0);
        self
    }

    /// Sets the weight decay.
    pub fn decay(self, decay: f64) -> Self {
        self.with(|settings| settings.decay = decay)
    }

    /// Scales the gradients down whenever their [`global_norm`](super::global_norm) is above `limit`.
    pub fn clip(self, limit: f64) -> Self {
        self.with(|settings| settings.clip = Some(limit))
    }

    /// Gives some parameters settings of their own.
    pub fn group(self, group: Group) -> Self {
        self.with(|settings| settings.groups.push(group))
    }

    /// Keeps a sum of gradients for each parameter, which [`Optimizer::accumulate`] needs.
    pub fn accumulating(self, accumulating: bool) -> Self {
        self.with(|settings| settings.accumulating = accumulating)
    }

    /// Passes over trainable parameters that get no gradient. Without this, a step fails and names them.
    pub fn allow_unused(self, allow: bool) -> Self {
        self.with(|settings| settings.allow_unused = allow)
    }
}

macro_rules! optimizers {
    ($($(#[$doc:meta])* $name:ident: $rule:expr, decay $decay:literal;)*) => {$(
        $(#[$doc])*
        #[derive(Debug, Clone, Module)]
        pub struct $name(Optimizer);

        impl $name {
            /// An optimiser of the parameters of `module` with the default settings. `rate` is an `f64` or a
            /// [`Schedule`].
            pub fn new(module: &impl Module, rate: impl Into<Schedule>) -> Result<Self> {
                Self::options(rate).build(module)
            }

            /// The default settings, to change and then build.
            pub fn options(rate: impl Into<Schedule>) -> Options<Self> {
                let op = stringify!($name);
                let schedule = rate.into();
                let groups = Vec::new();
                let rule = $rule;
                let decay = $decay;
                let clip = None;
                let accumulating = false;
                let allow_unused = false;
                Options(Settings { op, rule, schedule, decay, clip, groups, accumulating, allow_unused }, PhantomData)
            }
        }

        impl Options<$name> {
            /// The optimiser of the parameters of `module`. Frozen ones take no memory until they are unfrozen,
            /// but checkpoints hold their moments: give it only the trained part of a mostly frozen model.
            pub fn build(self, module: &impl Module) -> Result<$name> {
                Optimizer::new(self.0, module.named_parameters()).map($name)
            }
        }

        impl Deref for $name {
            type Target = Optimizer;

            fn deref(&self) -> &Optimizer {
                &self.0
            }
        }

        impl From<$name> for Optimizer {
            fn from(optimizer: $name) -> Self {
                optimizer.0
            }
        }
    )*};
}

optimizers! {
    /// Gradient descent, by default with no momentum or decay.
    Sgd: Rule::Sgd { momentum: 0.0, nesterov: false }, decay 0.0;
    /// Adam. Its decay, 0 by default, is added to the gradient.
    Adam: Rule::Adam { betas: [0.9, 0.999], epsilon: 1e-8, decoupled: false }, decay 0.0;
    /// Adam whose decay, 0.01 by default, shrinks the parameters directly.
    AdamW: Rule::Adam { betas: [0.9, 0.999], epsilon: 1e-8, decoupled: true }, decay 0.01;
}

/// Defines methods that each set one field of a rule.
macro_rules! rule_setters {
    ($($name:ident)*: $variant:ident $setters:tt) => { $(rule_setters!(@one $name $variant $setters);)* };
    (@one $name:ident $variant:ident { $($(#[$doc:meta])* $method:ident($($argument:ident: $type:ty),*): $field:ident = $value:expr;)* }) => {
        impl Options<$name> {$(
            $(#[$doc])*
            pub fn $method(mut self, $($argument: $type),*) -> Self {
                if let Rule::$variant { $field: field, .. } = &mut self.0.rule {
                    *field = $value;
                }
                self
            }
        )*}
    };
}

rule_setters!(Sgd: Sgd {
    /// Sets the share of its velocity that a parameter keeps from step to step.
    momentum(momentum: f64): momentum = momentum;
    /// Looks ahead along the velocity.
    nesterov(nesterov: bool): nesterov = nesterov;
});

rule_setters!(Adam AdamW: Adam {
    /// Sets the shares of the two moments that are kept: by default 0.9 and 0.999.
    betas(first: f64, second: f64): betas = [first, second];
    /// Sets what is added to the root of the second moment: by default 1e-8.
    eps(eps: f64): epsilon = eps;
});
