//! The ranks of a job, and the collectives that users call.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use gannet_core::autograd::{self, Backward, Grads};
use gannet_core::ir::kernels::map::{Builder, Program};
use gannet_core::ir::{Op, Slot};
use gannet_core::{Device, Dtype, Result, Tensor, Var, ensure};

use crate::collective;
use crate::link::Link;
use crate::protocol::Action;

/// How [`World::all_reduce`] makes one value of those of all ranks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Combine {
    /// Their sum. Half floats are added in `f32`, and rounded once.
    Sum,
    /// Their mean, for floats.
    Mean,
    /// The largest, or NaN if there is one.
    Max,
    /// The smallest, or NaN if there is one.
    Min,
}

impl Combine {
    /// The elementwise program that combines one input from each of the `ranks`, in their order.
    pub(crate) fn program(self, ranks: usize) -> Program {
        let builder = Builder::default();
        let combined = (1..ranks).map(|rank| builder.input(rank)).fold(builder.input(0), |so_far, next| match self {
            Self::Sum | Self::Mean => so_far + next,
            Self::Max => so_far.maximum(next),
            Self::Min => so_far.minimum(next),
        });
        builder.finish(&[if self == Self::Mean { combined / ranks as f64 } else { combined }])
    }
}

/// All the processes that the launcher started. Clones are the same world; when the last is dropped, this rank leaves
/// the job, and waits for the others to do so.
///
/// Every rank must call the same collectives in the same order, on tensors of the same shape and dtype. If one does
/// not, or has left, all get an error that says so, and so does every later call. Collectives can be compiled, and
/// gradients flow through them as if the ranks' losses were added up.
#[derive(Clone)]
pub struct World(Arc<Shared>);

struct Shared {
    link: Link,
    turn: Var,
}

impl World {
    /// Starts MPI, or returns the world that is open. A program that no launcher started is a world of one.
    ///
    /// Ranks that may run on the same cores divide them, unless `GANNET_THREADS` or `set_threads` has chosen a number.
    pub fn init() -> Result<Self> {
        static OPEN: Mutex<Weak<Shared>> = Mutex::new(Weak::new());
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(shared) = open.upgrade() {
            return Ok(Self(shared));
        }
        let link = Link::open()?;
        link.placement.take_share_of_cores()?;
        let shared = Arc::new(Shared { link, turn: Var::frozen(Tensor::scalar(0i64)?.to(Device::Cpu)?) });
        *open = Arc::downgrade(&shared);
        Ok(Self(shared))
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.0.link.placement.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.0.link.placement.size
    }

    /// This process's number among those on its machine, by which it can choose a GPU.
    pub fn local_rank(&self) -> usize {
        self.0.link.placement.local_rank
    }

    /// This rank's rows of a `batch` that every rank holds. The ranks must divide its first axis.
    #[track_caller]
    pub fn shard(&self, batch: &Tensor) -> Result<Tensor> {
        let (shape, ranks) = (batch.shape(), self.size());
        let divides = shape.first().is_some_and(|rows| rows % ranks == 0);
        ensure!(divides, Shape, "shard", "{ranks} ranks cannot share the rows of {shape:?} equally");
        batch.narrow(0, self.rank() * (shape[0] / ranks), shape[0] / ranks)
    }

    /// Waits until every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        self.meet("barrier", "barrier".into())
    }

    /// Fails on every rank unless all give the same `text`, and names the first line that differs. Use it on
    /// whatever must agree and that no collective sees, such as options.
    pub fn ensure_same(&self, text: &str) -> Result<()> {
        self.meet("ensure_same", format!("ensure_same\n{text}"))
    }

    /// The ranks' tensors combined element by element. Every rank gets the same bits.
    #[track_caller]
    pub fn all_reduce(&self, x: &Tensor, how: Combine) -> Result<Tensor> {
        let (shape, dtype) = (x.shape(), x.dtype());
        let fits = match how {
            Combine::Sum => dtype != Dtype::Bool,
            Combine::Mean => dtype.is_float() || dtype.is_complex(),
            _ => dtype != Dtype::Bool && !dtype.is_complex(),
        };
        ensure!(fits, Dtype, "all_reduce", "{shape:?} is {dtype}, which has no {how:?}; use cast");
        self.exchange(Action::Reduce(how), x)
    }

    /// The tensor of the rank `root`. The others give one of its shape and dtype, whose values are not used.
    #[track_caller]
    pub fn broadcast(&self, x: &Tensor, root: usize) -> Result<Tensor> {
        ensure!(root < self.size(), Index, "broadcast", "there is no rank {root} among {}", self.size());
        self.exchange(Action::Broadcast { root }, x)
    }

    /// The ranks' tensors, stacked in order on a new first axis.
    #[track_caller]
    pub fn all_gather(&self, x: &Tensor) -> Result<Tensor> {
        self.exchange(Action::Gather, x)
    }

    pub(crate) fn meet(&self, op: &'static str, description: String) -> Result<()> {
        collective::start(self, op, description, Action::Meet, &[])?.finish().map(drop)
    }

    #[track_caller]
    fn exchange(&self, action: Action, x: &Tensor) -> Result<Tensor> {
        let derivative = Derivative { world: self.clone(), action };
        let detail = match action {
            Action::Reduce(how) => format!(" by {how:?}"),
            Action::Broadcast { root } => format!(" from rank {root}"),
            Action::Gather | Action::Meet => String::new(),
        };
        let description = format!("{} of {:?} {}{detail}", derivative.name(), x.shape(), x.dtype());
        let mut results =
            collective::start(self, derivative.name(), description, action, std::slice::from_ref(x))?.finish()?;
        if autograd::will_record(&[x]) {
            autograd::record(Arc::new(derivative), &[x], &mut results)?;
        }
        Ok(results.swap_remove(0))
    }

    pub(crate) fn link(&self) -> &Link {
        &self.0.link
    }

    pub(crate) fn turn(&self) -> &Var {
        &self.0.turn
    }
}

impl PartialEq for World {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "World(rank {} of {})", self.rank(), self.size())
    }
}

/// A collective in the autodiff graph.
#[derive(Debug, PartialEq)]
struct Derivative {
    world: World,
    action: Action,
}

impl Op for Derivative {
    fn name(&self) -> &'static str {
        match self.action {
            Action::Reduce(_) => "all_reduce",
            Action::Broadcast { .. } => "broadcast",
            Action::Gather => "all_gather",
            Action::Meet => "barrier",
        }
    }

    fn saves(&self, _: Slot, _: &[bool]) -> bool {
        matches!(self.action, Action::Reduce(Combine::Max | Combine::Min))
    }

    fn backward(&self, cx: &Backward) -> Result<Grads> {
        let world = &self.world;
        let total = world.all_reduce(&cx.grad()?, Combine::Sum)?;
        let gradient = match self.action {
            Action::Reduce(Combine::Sum) | Action::Meet => total,
            Action::Reduce(Combine::Mean) => total.div_scalar(world.size() as f64)?,
            Action::Reduce(Combine::Max | Combine::Min) => {
                let chosen = cx.input(0)?.eq(&cx.output(0)?)?.cast(total.dtype())?;
                total.mul(&chosen)?.div(&world.all_reduce(&chosen, Combine::Sum)?)?
            }
            // Every rank keeps the same graph, so that a higher derivative makes the same calls on all.
            Action::Broadcast { root } => {
                let is_root = Tensor::scalar(root == world.rank())?.to(total.device())?;
                is_root.where_cond(&total, &total.zeros_like()?)?
            }
            Action::Gather => total.select(0, world.rank() as isize)?,
        };
        cx.each(|_| Ok(gradient.clone()))
    }
}
