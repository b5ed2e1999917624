//! Limited-memory BFGS.

use std::collections::VecDeque;

use gannet_core::ir::is_tracing;
use gannet_core::ir::kernels::update::has_master;
use gannet_core::ops::update::scalar_dtype;
use gannet_core::ops::{from_parts, to_parts};
use gannet_core::{Device, Dtype, Result, Tensor, Var, ensure, error};

use super::backward::parameter_gradients;
use super::line_search::{Trial, search};
use super::optimizer::lazy_zeros;
use super::schedule::check_size;
use crate::nn::{Module, Visitor};

const OP: &str = "Lbfgs";
const LONGEST_HISTORY: usize = 10_000;

/// The settings of [`Lbfgs`]. The defaults are PyTorch's, except that the line search is on.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct LbfgsOptions {
    rate: f64,
    iterations: usize,
    history: usize,
    line_search: bool,
    gradient_tolerance: f64,
    change_tolerance: f64,
    allow_unused: bool,
}

impl LbfgsOptions {
    /// Sets the length of a step, or with the line search of its first trial: by default 1.
    pub fn rate(self, rate: f64) -> Self {
        Self { rate, ..self }
    }

    /// Sets the most iterations in one call of [`Lbfgs::step`]: by default 20.
    pub fn iterations(self, iterations: usize) -> Self {
        Self { iterations, ..self }
    }

    /// Sets how many earlier iterations shape the direction: by default 100. Each takes twice the model's memory.
    pub fn history(self, history: usize) -> Self {
        Self { history, ..self }
    }

    /// Sets whether each step's length is searched for, until it meets the strong Wolfe conditions.
    pub fn line_search(self, line_search: bool) -> Self {
        Self { line_search, ..self }
    }

    /// A step ends when no element of the gradient is above `gradient` (by default 1e-7), or when the loss or the
    /// parameters change by less than `change` (1e-9).
    pub fn tolerances(self, gradient: f64, change: f64) -> Self {
        Self { gradient_tolerance: gradient, change_tolerance: change, ..self }
    }

    /// Gives trainable parameters that the loss does not reach a zero gradient. Without this, a step names them.
    pub fn allow_unused(self, allow_unused: bool) -> Self {
        Self { allow_unused, ..self }
    }

    /// The optimiser of those parameters of `module` that are trainable now.
    pub fn build(self, module: &impl Module) -> Result<Lbfgs> {
        check_size(OP, "rate", self.rate)?;
        check_size(OP, "gradient's tolerance", self.gradient_tolerance)?;
        check_size(OP, "change's tolerance", self.change_tolerance)?;
        ensure!(self.iterations > 0, Domain, OP, "a step needs at least one iteration");
        ensure!(
            (1..=LONGEST_HISTORY).contains(&self.history),
            Domain,
            OP,
            "the history must be from 1 to {LONGEST_HISTORY}"
        );
        let mut parameters = module.named_parameters();
        parameters.retain(|(_, var)| var.get().requires_grad());
        let values = || parameters.iter().map(|(_, var)| var.get());
        let len = values().try_fold(0, |len, x| to_parts(&x).map(|parts| parts.numel().saturating_add(len)))?;
        let dtype = scalar_dtype(values().map(|x| x.dtype()));
        ensure!(len > 0, Domain, OP, "the module has no trainable parameters");
        let device = parameters.first().map_or(Device::Cpu, |(_, var)| var.get().device());
        let vector = || lazy_zeros(&[len], dtype, device).map(Var::frozen);
        let pairs = (0..self.history).map(|_| Ok([vector()?, vector()?])).collect::<Result<_>>()?;
        let counts = Var::frozen(Tensor::zeros(&[2], Dtype::I64)?);
        let master = values().any(|x| has_master(x.dtype())).then(vector).transpose()?;
        Ok(Lbfgs { options: self, parameters, counts, last_move: vector()?, last_gradient: vector()?, pairs, master })
    }
}

/// A quasi-Newton optimiser for smooth losses on a fixed batch.
///
/// It decides on the host how often to evaluate the loss, so it cannot be compiled. As a [`Module`] it holds its own
/// state, for checkpoints.
#[derive(Debug, Clone)]
pub struct Lbfgs {
    options: LbfgsOptions,
    parameters: Vec<(String, Var)>,
    /// Of the iterations so far, and of the pairs in use.
    counts: Var,
    last_move: Var,
    last_gradient: Var,
    /// Moves and the changes of the gradient that they caused, oldest first.
    pairs: Vec<[Var; 2]>,
    /// Where the last step ended before it was rounded, if any parameter is a half float.
    master: Option<Var>,
}

impl Module for Lbfgs {
    fn visit(&self, visitor: &mut Visitor) {
        visitor.buffer("counts", &self.counts);
        visitor.buffer("last_move", &self.last_move);
        visitor.buffer("last_gradient", &self.last_gradient);
        visitor.buffer("pairs", &self.pairs);
        visitor.buffer_with_default("master", &self.master, 0.0);
    }
}

struct Pair {
    moved: Tensor,
    change: Tensor,
    curvature: f64,
}

impl Pair {
    fn new(moved: Tensor, change: Tensor) -> Result<Self> {
        Ok(Self { curvature: dot(&moved, &change)?, moved, change })
    }
}

/// Puts these values back when it is dropped, as by an error or a panic in the middle of a line search.
struct Undo<'a>(Vec<(&'a Var, Tensor)>);

impl Drop for Undo<'_> {
    fn drop(&mut self) {
        for (var, value) in &self.0 {
            // It fails only for a `Var` that the loss itself has reshaped.
            let _ = var.set(value);
        }
    }
}

fn dot(a: &Tensor, b: &Tensor) -> Result<f64> {
    a.mul(b)?.sum(None, false)?.item()
}

fn largest(x: &Tensor) -> Result<f64> {
    x.abs()?.amax(0, false)?.item()
}

fn add_scaled(x: &Tensor, factor: f64, y: &Tensor) -> Result<Tensor> {
    x.add(&y.mul_scalar(factor)?)
}

/// Minus the gradient times the inverse Hessian that `pairs` suggest, by the two-loop recursion.
fn direction(gradient: &Tensor, pairs: &VecDeque<Pair>) -> Result<Tensor> {
    let mut direction = gradient.neg()?;
    let mut shares = Vec::new();
    for pair in pairs.iter().rev() {
        let share = dot(&pair.moved, &direction)? / pair.curvature;
        direction = add_scaled(&direction, -share, &pair.change)?;
        shares.push(share);
    }
    if let Some(newest) = pairs.back() {
        direction = direction.mul_scalar(newest.curvature / dot(&newest.change, &newest.change)?)?;
    }
    for (pair, share) in pairs.iter().zip(shares.iter().rev()) {
        direction = add_scaled(&direction, share - dot(&pair.change, &direction)? / pair.curvature, &pair.moved)?;
    }
    Ok(direction)
}

impl Lbfgs {
    /// An optimiser of the trainable parameters of `module` with the default settings.
    pub fn new(module: &impl Module) -> Result<Self> {
        Self::options().build(module)
    }

    /// The default settings, to change and then build.
    pub fn options() -> LbfgsOptions {
        let (gradient_tolerance, change_tolerance) = (1e-7, 1e-9);
        let (iterations, history, line_search, allow_unused) = (20, 100, true, false);
        LbfgsOptions { rate: 1.0, iterations, history, line_search, gradient_tolerance, change_tolerance, allow_unused }
    }

    /// Runs several iterations, calling `loss` for each evaluation, and returns the first loss untracked. A step that
    /// fails or panics leaves the parameters as they were.
    pub fn step(&self, mut loss: impl FnMut() -> Result<Tensor>) -> Result<Tensor> {
        ensure!(!is_tracing(), Graph, OP, "it reads losses to steer itself, so call it outside the traced function");
        // Its history would go on moving a frozen parameter.
        if let Some((name, _)) = self.parameters.iter().find(|(_, var)| !var.is_trainable()) {
            return Err(error!(Gradient, OP, "{name} has been frozen since the optimiser was made; make a new one"));
        }
        let mut undo = Undo(self.parameters.iter().map(|(_, var)| (var, var.get().detach())).collect());
        let first_loss = self.iterate(&mut loss)?;
        undo.0.clear();
        Ok(first_loss)
    }

    fn iterate(&self, loss: &mut dyn FnMut() -> Result<Tensor>) -> Result<Tensor> {
        let LbfgsOptions { rate, iterations, history, line_search, gradient_tolerance, change_tolerance, .. } =
            self.options;
        let &[mut done, in_use] = &self.counts.get().to_vec::<i64>()?[..] else {
            return Err(error!(Shape, OP, "its state was replaced; make a new optimiser"));
        };
        let stored =
            self.pairs.iter().take(in_use as usize).map(|[moved, change]| Pair::new(moved.get(), change.get()));
        let mut pairs = stored.collect::<Result<VecDeque<_>>>()?;
        let (mut last_move, mut last_gradient) = (self.last_move.get(), self.last_gradient.get());

        let mut point = self.starting_point()?;
        let (first_loss, mut gradient) = self.evaluate(loss)?;
        let mut value = first_loss.item::<f64>()?;
        let mut evaluations = 1;
        ensure!(value.is_finite(), Domain, OP, "the loss is {value} at the start of the step");
        for iteration in 1..=iterations {
            if largest(&gradient)? <= gradient_tolerance {
                break;
            }
            let pair = Pair::new(last_move, gradient.sub(&last_gradient)?)?;
            if pair.curvature > 1e-10 {
                pairs.drain(..(pairs.len() + 1).saturating_sub(history));
                pairs.push_back(pair);
            }
            let direction = direction(&gradient, &pairs)?;
            let length =
                if done == 0 { rate * gradient.abs()?.sum(None, false)?.item::<f64>()?.recip().min(1.0) } else { rate };
            let slope = dot(&gradient, &direction)?;
            let reach = largest(&direction)?;
            ensure!(slope.is_finite(), Domain, OP, "the gradient is not finite where the loss is {value}");
            (done, last_gradient, last_move) =
                (done.saturating_add(1), gradient.clone(), direction.mul_scalar(length)?);
            if slope > -change_tolerance {
                break;
            }
            let mut trial = |at: f64| {
                self.place(&add_scaled(&point, at, &direction)?)?;
                let (loss, gradient) = self.evaluate(loss)?;
                evaluations += 1;
                Ok(Trial { at, loss: loss.item()?, slope: dot(&gradient, &direction)?, gradient })
            };
            let start = Trial { at: 0.0, loss: value, slope, gradient };
            let found = if line_search {
                search(start, length, reach, trial)?
            } else if iteration == iterations {
                // Nothing would read the last evaluation.
                Trial { at: length, ..start }
            } else {
                trial(length)?
            };
            last_move = direction.mul_scalar(found.at)?;
            point = point.add(&last_move)?;
            let stalled = found.at * reach <= change_tolerance || (found.loss - value).abs() < change_tolerance;
            (value, gradient) = (found.loss, found.gradient);
            if stalled || evaluations >= iterations.saturating_mul(5) / 4 {
                break;
            }
        }
        self.place(&point)?;
        if let Some(master) = &self.master {
            master.set(&point)?;
        }
        for ([moved, change], pair) in self.pairs.iter().zip(&pairs) {
            moved.set(&pair.moved).and(change.set(&pair.change))?;
        }
        self.last_move.set(&last_move).and(self.last_gradient.set(&last_gradient))?;
        self.counts.set(&Tensor::from_slice(&[2], &[done, pairs.len() as i64])?)?;
        Ok(first_loss)
    }

    /// The loss, and its gradient as one vector.
    fn evaluate(&self, loss: &mut dyn FnMut() -> Result<Tensor>) -> Result<(Tensor, Tensor)> {
        let loss = loss()?;
        let named = self.parameters.iter().map(|(name, var)| (&**name, var));
        let value = loss.detach();
        let gradients = parameter_gradients(OP, loss, named, self.options.allow_unused)?;
        let or_zeros = |(gradient, (_, var)): (Option<Tensor>, &(String, Var))| {
            gradient.map_or_else(|| lazy_zeros(var.get().shape(), var.get().dtype(), var.get().device()), Ok)
        };
        Ok((value, self.flatten(gradients.into_iter().zip(&self.parameters).map(or_zeros))?))
    }

    fn flatten(&self, parts: impl Iterator<Item = Result<Tensor>>) -> Result<Tensor> {
        let dtype = self.last_move.get().dtype();
        let parts = parts.map(|part| to_parts(&part?.detach())?.cast(dtype)?.flatten()).collect::<Result<Vec<_>>>()?;
        Tensor::cat(&parts.iter().collect::<Vec<_>>(), 0)
    }

    /// The parameters as one vector, with what rounding took from them at the end of the last step.
    fn starting_point(&self) -> Result<Tensor> {
        let stored = self.flatten(self.parameters.iter().map(|(_, var)| Ok(var.get())))?;
        let Some(master) = self.master.as_ref().map(Var::get) else { return Ok(stored) };
        // A master that does not round to its value is out of date, as the parameter has been set since.
        let rounded = self.flatten(self.parts(&master))?;
        rounded.eq(&stored)?.where_cond(&master, &stored)
    }

    /// The parts of `point`, each with its parameter's shape and dtype.
    fn parts(&self, point: &Tensor) -> impl Iterator<Item = Result<Tensor>> {
        let mut start = 0;
        self.parameters.iter().map(move |(_, var)| {
            let old = var.get();
            let model = to_parts(&old)?;
            let part = point.narrow(0, start, model.numel())?;
            start += model.numel();
            from_parts(&part.reshape_to(model.shape())?.cast(model.dtype())?, old.dtype())
        })
    }

    /// Sets the parameters to the parts of `point`.
    fn place(&self, point: &Tensor) -> Result<()> {
        self.parameters.iter().zip(self.parts(point)).try_for_each(|((_, var), part)| var.set(&part?))
    }
}
