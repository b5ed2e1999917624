//! Data-parallel training: every rank holds the whole model, and all step by the mean of their gradients.

use std::fmt::Write;

use gannet_core::ir::{is_tracing, spec, stored_untracked};
use gannet_core::{Dtype, Result, Tensor, Var, ensure, instruction_set};
use gannet_nn::Stages;
use gannet_nn::nn::{Module, Visitor};
use gannet_nn::optim::Optimizer;

use crate::collective::{self, Started};
use crate::protocol::Action;
use crate::{Combine, World};

const OP: &str = "DataParallel";
/// A bucket costs three rounds of messages, so it is not sent with fewer bytes than this.
const LEAST_BUCKET: usize = 1 << 20;
/// The last bucket has nothing to hide behind, so a large model is cut into about this many.
const BUCKETS: usize = 32;

/// An optimiser whose steps use the mean of all ranks' gradients, so that their weights stay the same to the bit.
///
/// Gradients are sent in buckets while the rest of the backward pass runs, eagerly and under `compile` alike. As a
/// [`Module`] it is the optimiser that it wraps, so a checkpoint resumes on any number of ranks.
#[derive(Debug, Clone)]
pub struct DataParallel {
    world: World,
    optimizer: Optimizer,
}

impl DataParallel {
    /// Gives every rank the parameters and the optimiser's state that rank 0 has. A model's buffers, such as running
    /// statistics and dropout's generator, stay each rank's own.
    ///
    /// It fails on all ranks if they differ in parameters' names, shapes or dtypes, in the optimiser's settings, or
    /// in what decides the bits of an update: gannet's version and the instruction set.
    pub fn new(world: &World, optimizer: impl Into<Optimizer>) -> Result<Self> {
        ensure!(!is_tracing(), Graph, OP, "it cannot be made in a traced function; make it before");
        let optimizer = optimizer.into();
        let stages = Stages(&optimizer);
        let version = env!("CARGO_PKG_VERSION");
        let isa = instruction_set();
        let settings = stages.describe();
        world.meet(OP, format!("{OP}::new\ngannet {version}\nGANNET_ISA={isa}\n{settings}"))?;
        let state = optimizer.named_state();
        let vars: Vec<_> = stages.parameters().map(|(_, var)| var).chain(state.iter().map(|(_, var)| var)).collect();
        copy_from_rank_0(world, &vars)?;
        Ok(Self { world: world.clone(), optimizer })
    }

    /// The optimiser inside, for its rate and its count of steps. Its `accumulate` adds to this rank's next step
    /// without any message; its own `step` and `apply` would change this rank alone.
    pub fn optimizer(&self) -> &Optimizer {
        &self.optimizer
    }

    /// Steps by the gradient of the mean of all ranks' `loss`, and returns that mean untracked.
    ///
    /// If the optimiser allows unused parameters, a rank that does not use one gives it a gradient of zeros, and one
    /// that no rank uses stays still. A gradient that is not finite on any rank skips the step on all.
    #[track_caller]
    pub fn step(&self, loss: Tensor) -> Result<Tensor> {
        let stages = Stages(&self.optimizer);
        let value = loss.detach();
        // The loss travels as the gradient of one more parameter. So do the flags of those in use, which come first
        // because they are known last.
        let flag_bytes = stages.allows_unused().then(|| stages.parameters().len() * Dtype::F32.size_of());
        let mut members = vec![Member { name: "the parameters in use", dtype: Dtype::F32, bytes: flag_bytes }];
        members.extend(stages.parameters().map(|(name, var)| Member::of(name, &var.get(), var.is_trainable())));
        members.push(Member::of("the loss", &value, true));
        let mut exchange = Exchange::new(&self.world, &members);
        let last = members.len() - 1;
        exchange.arrived[last] = Some(value);
        if let Some(used) = stages.totals(loss, &mut |index, gradient| exchange.offer(1 + index, gradient))? {
            exchange.offer(0, used.cast(Dtype::F32)?)?;
        }
        let mut means = exchange.finish()?;
        let loss = means.pop().flatten().expect("the loss is in a bucket");
        let used = means.remove(0).map(|share| share.cast(Dtype::Bool)).transpose()?;
        stages.update(means, used).map(|()| loss)
    }
}

impl Module for DataParallel {
    fn visit(&self, visitor: &mut Visitor) {
        self.optimizer.visit(visitor);
    }
}

fn copy_from_rank_0(world: &World, vars: &[&Var]) -> Result<()> {
    // The moments of a frozen parameter are one zero that takes no memory, and stay so.
    let is_uniform = |var: &&Var| {
        let layout = spec(&stored_untracked(var)).layout;
        layout.numel() > 1 && layout.strides().iter().all(|&stride| stride == 0)
    };
    let uniform = Tensor::from_vec([vars.len()], vars.iter().map(is_uniform).collect())?;
    for (var, uniform) in vars.iter().zip(world.broadcast(&uniform, 0)?.to_vec::<bool>()?) {
        let own = stored_untracked(var);
        let value = if uniform {
            let element = (0..own.rank()).try_fold(own.clone(), |part, _| part.select(0, 0))?;
            world.broadcast(&element, 0)?.broadcast_to(own.shape())?
        } else {
            world.broadcast(&own, 0)?
        };
        var.set(&value)?;
    }
    Ok(())
}

/// What is known of a gradient before the backward pass.
struct Member<'a> {
    name: &'a str,
    dtype: Dtype,
    /// `None` if there will be no gradient.
    bytes: Option<usize>,
}

impl<'a> Member<'a> {
    fn of(name: &'a str, value: &Tensor, is_sent: bool) -> Self {
        let dtype = value.dtype();
        Self { name, dtype, bytes: is_sent.then(|| value.numel().saturating_mul(dtype.size_of())) }
    }
}

/// Groups the members by dtype, last first, which is the order in which a backward pass usually finds them. It
/// depends on the model alone, so all ranks cut alike.
fn cut_into_buckets(members: &[Member]) -> Vec<Vec<usize>> {
    let total = members.iter().filter_map(|member| member.bytes).fold(0, usize::saturating_add);
    let (mut full, mut open) = (Vec::new(), Vec::<(Dtype, usize, Vec<usize>)>::new());
    for (index, &Member { dtype, bytes, .. }) in members.iter().enumerate().rev() {
        let Some(bytes) = bytes else { continue };
        let place = open.iter().position(|bucket| bucket.0 == dtype).unwrap_or_else(|| {
            open.push((dtype, 0, Vec::new()));
            open.len() - 1
        });
        let (_, filled, bucket) = &mut open[place];
        *filled = filled.saturating_add(bytes);
        bucket.push(index);
        if *filled >= LEAST_BUCKET.max(total / BUCKETS) {
            full.push(open.remove(place).2);
        }
    }
    full.extend(open.into_iter().map(|bucket| bucket.2));
    full
}

/// One step's gradients on their way.
struct Exchange<'a> {
    world: &'a World,
    members: &'a [Member<'a>],
    buckets: Vec<Vec<usize>>,
    /// The gradients that wait for their bucket to fill.
    arrived: Vec<Option<Tensor>>,
    /// The first buckets, in order.
    started: Vec<Started>,
}

impl<'a> Exchange<'a> {
    fn new(world: &'a World, members: &'a [Member<'a>]) -> Self {
        let buckets = cut_into_buckets(members);
        let arrived = vec![None; members.len()];
        Self { world, members, buckets, arrived, started: Vec::new() }
    }

    /// Takes one gradient, and starts each bucket that is full and next in order.
    fn offer(&mut self, index: usize, gradient: Tensor) -> Result<()> {
        self.arrived[index] = Some(gradient);
        while let Some(bucket) = self.buckets.get(self.started.len())
            && bucket.iter().rev().all(|&member| self.arrived[member].is_some())
        {
            let gradients: Vec<_> = bucket.iter().filter_map(|&member| self.arrived[member].take()).collect();
            let mut description = format!("{OP}::step");
            for (&member, gradient) in bucket.iter().zip(&gradients) {
                let _ =
                    write!(description, "\n{} {:?} {}", self.members[member].name, gradient.shape(), gradient.dtype());
            }
            let mean = Action::Reduce(Combine::Mean);
            self.started.push(collective::start(self.world, OP, description, mean, &gradients)?);
        }
        Ok(())
    }

    /// The mean of each member.
    fn finish(self) -> Result<Vec<Option<Tensor>>> {
        let complete = self.started.len() == self.buckets.len();
        ensure!(complete, Gradient, OP, "a parameter was frozen or unfrozen during the step");
        let mut means = vec![None; self.members.len()];
        for (bucket, started) in self.buckets.iter().zip(self.started) {
            bucket.iter().zip(started.finish()?).for_each(|(&member, mean)| means[member] = Some(mean));
        }
        Ok(means)
    }
}
