//! The random numbers behind one sample, and rejection sampling from them.

use gannet_core::ir::base::{Length, Lengths};
use gannet_core::ir::kernels::random::{Continuous, Standard};
use gannet_core::ops::{Draw, split_generator};
use gannet_core::{Dtype, Generator, Result, Tensor, ir, with_default_device};
use gannet_graph::func::while_loop;

use crate::support::{broadcast, number};

/// What a sample holds until a proposal has been accepted. No distribution that is drawn so has negative values.
pub(super) const PENDING: f64 = -1.0;
/// Over half of all proposals are accepted, so no element is ever left after this many.
const MAX_ROUNDS: f64 = 200.0;

/// What is added to a generator's state, which is its key and its count of draws.
const NEXT_DRAW: [i64; 2] = [0, 1];
const NEXT_KEY: [i64; 2] = [1, 0];

/// A generator of its own, which one draw seeds. So what follows does not depend on how many rounds a sample took.
#[derive(Clone)]
pub(super) struct Draws {
    name: &'static str,
    state: Tensor,
    shape: Lengths,
    dtype: Dtype,
}

impl Draws {
    /// For numbers of `shape`, in the dtype of `like` and on its device.
    pub fn new(name: &'static str, generator: &Generator, shape: &[Length], like: &Tensor) -> Result<Self> {
        let state = split_generator(generator.state(), Length::ONE)?.squeeze(0)?.to(like.device())?;
        Ok(Self { name, state, shape: shape.into(), dtype: like.dtype() })
    }

    /// Numbers from 0 up to, but without, 1.
    pub fn uniform(&mut self) -> Result<Tensor> {
        self.draw(Standard::Uniform)
    }

    pub fn normal(&mut self) -> Result<Tensor> {
        self.draw(Standard::Normal)
    }

    fn draw(&mut self, standard: Standard) -> Result<Tensor> {
        let distribution = Continuous { standard, scale: 1.0, shift: 0.0, limits: [f64::NEG_INFINITY, f64::INFINITY] };
        let numbers = ir::apply(Draw::floats(self.name, distribution, &self.shape, self.dtype)?, &[&self.state])?;
        self.advance(NEXT_DRAW)?;
        Ok(numbers)
    }

    fn advance(&mut self, step: [i64; 2]) -> Result<()> {
        let step = with_default_device(self.state.device(), || Tensor::from_slice(&[2], &step))?;
        self.state = self.state.add(&step)?;
        Ok(())
    }

    /// Replaces each element of `first` that is [`PENDING`] by its first proposal that is not.
    pub fn until_accepted(&mut self, first: &Tensor, propose: impl Fn(&mut Self) -> Result<Tensor>) -> Result<Tensor> {
        let has_pending = |[values, _, round]: &[Tensor; 3]| {
            values.lt_scalar(0.0)?.any(None, false)?.and(&round.lt_scalar(MAX_ROUNDS)?)
        };
        let round = |[values, state, round]: [Tensor; 3]| {
            let mut draws = Self { state, ..self.clone() };
            let values = values.lt_scalar(0.0)?.where_cond(&propose(&mut draws)?, &values)?;
            Ok([values, draws.state, round.add_scalar(1.0)?])
        };
        let start = [broadcast(first, &self.shape)?, self.state.clone(), number(0.0, first)?];
        let [values, ..] = while_loop(has_pending, round, start)?;
        // Later numbers come from another key, and so do not depend on the rounds that other elements took.
        self.advance(NEXT_KEY)?;
        values.mask_fill(&values.lt_scalar(0.0)?, f64::NAN)
    }
}
