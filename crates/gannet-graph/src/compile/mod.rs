//! Compiling a function.

mod cache;
mod plan;
mod segment;
mod staged;
mod tracking;

use gannet_core::{Result, Tensor};

pub(crate) use cache::Cache;
pub use plan::Plan;

/// Wraps `function` so that it runs as one optimised plan: forward, backward and optimiser alike.
///
/// The first call with each set of shapes, dtypes and layouts traces the function on symbols; later ones run the
/// plan without calling it. [`Var`](gannet_core::Var)s, random numbers and modules' modes behave as in eager code.
/// Everything else that the function captures is fixed at the trace, so pass what changes as an argument or keep
/// it in a `Var`. Reading a traced tensor's values is an error.
///
/// ```
/// use gannet::{Tensor, Var, compile, grad};
///
/// let weight = Var::new(Tensor::scalar(5f32)?);
/// let step = compile(|inputs| {
///     let w = weight.get();
///     let loss = w.sub(inputs[0])?.square()?;
///     weight.set(&w.sub(&grad(&loss, &[&w])?[0].mul_scalar(0.25)?)?)?;
///     Ok(vec![loss])
/// });
/// let target = Tensor::scalar(1f32)?;
/// assert_eq!(step.call(&[&target])?[0].item::<f32>()?, 16.0);
/// assert_eq!(step.call(&[&target])?[0].item::<f32>()?, 4.0);
/// # Ok::<(), gannet::Error>(())
/// ```
pub fn compile<'a>(function: impl Fn(&[&Tensor]) -> Result<Vec<Tensor>> + Send + Sync + 'a) -> Compiled<'a> {
    Compiled { function: Box::new(function), cache: Cache::default() }
}

type SyncFunction<'a> = dyn Fn(&[&Tensor]) -> Result<Vec<Tensor>> + Send + Sync + 'a;

/// A function that [`compile`] has wrapped. Threads can share it.
pub struct Compiled<'a> {
    function: Box<SyncFunction<'a>>,
    cache: Cache,
}

impl Compiled<'_> {
    /// Runs the function.
    ///
    /// Gradients flow through the results as in eager code, by a backward pass that is planned too. On the CPU, a call
    /// that fails changes no `Var`.
    pub fn call(&self, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        self.cache.call(0, inputs, &*self.function)
    }

    /// The plan that [`Self::call`] would run for inputs like these, which changes no `Var`. If the function would
    /// run eagerly instead, the error says why.
    pub fn plan(&self, inputs: &[&Tensor]) -> Result<Plan> {
        self.cache.plan(0, inputs, &*self.function)
    }
}

impl std::fmt::Debug for Compiled<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Compiled").finish_non_exhaustive()
    }
}
