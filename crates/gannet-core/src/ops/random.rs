//! Seeded random numbers.
//!
//! Every draw is an op on the generator's state, so a traced function draws afresh on each call.

use gannet_base::length::{any_open, examples, fixed};
use gannet_base::{Length, Lengths};
#[cfg(feature = "any-gpu")]
use gannet_gpu as gpu;
use gannet_kernels::random::{self, Continuous, Standard, Stream};
use gannet_kernels::{self as kernels, ArrayMut, ArrayRef, Layout};
use half::{bf16, f16};

use crate::apply::apply;
use crate::autograd::{Backward, Grads, Masking};
use crate::ir::Batch;
use crate::kernel::Kernel;
use crate::op::{Effects, Op, Outputs, Slot, Spec, Specs};
use crate::state::modify_vars;
use crate::{Device, Dtype, Result, Tensor, Var, default_device, with_default_device};

/// A seeded source of random tensors.
///
/// Its numbers (Philox4x32-10) depend only on the seed, on how many draws came before, and on each element's
/// position: never on the thread count, or on whether the code is compiled. Clones share one state.
///
/// Draws go to the default device, or to that of their operand, wherever the state is. Every device gives the same
/// integers and masks, and the same floats but for rounding.
///
/// ```
/// use gannet::{Dtype, Generator};
///
/// let generator = Generator::new(7);
/// let first = generator.normal(&[2, 3], 0.0, 1.0, Dtype::F32)?;
/// let again = Generator::new(7).normal(&[2, 3], 0.0, 1.0, Dtype::F32)?;
/// assert_eq!(first.to_vec::<f32>()?, again.to_vec::<f32>()?);
/// assert!(generator.integers(&[10], 1, 7)?.to_vec::<i64>()?.iter().all(|roll| (1..7).contains(roll)));
/// # Ok::<(), gannet::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Generator {
    state: Var,
}

/// What a [`Draw`] draws from.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Distribution {
    /// Floats.
    Continuous(Continuous),
    /// `I64` from the first bound up to, but without, the second.
    Integers(i64, i64),
    /// The positions of the only axis, shuffled.
    Permutation,
    /// A position on the last axis of the second input, which holds logits.
    Categorical,
}

/// Random values. The first input is a generator's state, or one for each example of a batch.
#[derive(Debug, Clone, PartialEq)]
pub struct Draw {
    name: &'static str,
    /// What is drawn.
    pub distribution: Distribution,
    /// The shape of one draw.
    pub shape: Lengths,
    /// The output's element type: `F32`, `F64` or `I64`.
    pub dtype: Dtype,
}

/// The axes of a batch of generators' states.
fn examples_of<L>(states: &[L]) -> &[L] {
    &states[..states.len() - 1]
}

/// The layouts of each draw's parts of row-major `operands`, the first of which holds the generators' states.
fn each_draw<const N: usize>(operands: [Layout; N]) -> impl Iterator<Item = [Layout; N]> {
    let leading = operands[0].rank() - 1;
    let count = operands[0].numel() / 2;
    let part = move |whole: Layout, draw: usize| {
        let one = Layout::contiguous(&whole.shape()[leading..]).expect("it is a part of a shape");
        Layout::strided(one.shape(), one.strides(), whole.offset() + draw * one.numel()).expect("it lies in the whole")
    };
    (0..count).map(move |draw| operands.map(|whole| part(whole, draw)))
}

/// The states of `count` generators that are seeded by one draw from the one whose `state` this is.
pub fn split_generator(state: &Var, count: Length) -> Result<Tensor> {
    let generator = Generator { state: state.clone() };
    let device = state.get().device();
    let seeds = with_default_device(device, || generator.integers_of(&[count], i64::MIN, i64::MAX))?;
    Tensor::stack(&[&seeds, &seeds.splat_like(0.0)?], 1)
}

impl Op for Draw {
    fn name(&self) -> &'static str {
        self.name
    }

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }

    fn shape(&self, _: usize, inputs: &[Lengths]) -> Option<Lengths> {
        Some(Lengths::from_slice(&[examples_of(&inputs[0]), &self.shape].concat()))
    }

    fn effects(&self) -> Effects {
        if self.distribution == Distribution::Categorical { Effects::CanFail } else { Effects::Allocates }
    }

    fn is_always_recorded(&self) -> bool {
        any_open(&self.shape)
    }

    fn batch(&self, batch: &Batch) -> Option<Result<Outputs>> {
        Some(batch.on_repeated(self.clone()))
    }
}

// SAFETY: it promises nothing but to write its own outputs alone.
unsafe impl Kernel for Draw {
    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        Spec::packed(self.name, &[examples_of(inputs[0].shape()), &examples(&self.shape)].concat(), self.dtype)?.alone()
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        let last = inputs[inputs.len() - 1];
        for [state, logits, out] in each_draw([*inputs[0].layout(), *last.layout(), *outputs[0].layout()]) {
            let stream = Stream::of(inputs[0].with_layout(&state));
            let out = outputs[0].with_layout(&out);
            match self.distribution {
                Distribution::Continuous(ref distribution) => random::continuous(stream, distribution, out),
                Distribution::Integers(low, high) => random::integers(stream, low, high, out),
                Distribution::Permutation => random::permutation(stream, out),
                Distribution::Categorical => random::categorical(stream, last.with_layout(&logits), out),
            }?;
        }
        Ok(())
    }

    #[cfg(feature = "any-gpu")]
    fn run_on_gpu(&self, script: &mut gpu::Script, inputs: &[gpu::Array], outputs: &[gpu::Array]) -> gpu::Result {
        use gpu::ops::random;
        let last = inputs[inputs.len() - 1];
        for [state, logits, out] in each_draw([inputs[0].layout, last.layout, outputs[0].layout]) {
            let (state, out) = (inputs[0].with_layout(state), outputs[0].with_layout(out));
            match self.distribution {
                Distribution::Continuous(ref distribution) => random::continuous(script, state, distribution, out),
                Distribution::Integers(low, high) => random::integers(script, state, low, high, out),
                Distribution::Permutation => random::permutation(script, state, out),
                Distribution::Categorical => random::categorical(script, state, last.with_layout(logits), out),
            }?;
        }
        Ok(())
    }
}

/// Dropout of the first input; the second is a generator's state. The mask is drawn again, not stored.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Dropout {
    /// The probability that an element is zeroed.
    pub p: f64,
}

impl Op for Dropout {
    fn name(&self) -> &'static str {
        "dropout"
    }

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }

    fn shape(&self, _: usize, inputs: &[Lengths]) -> Option<Lengths> {
        Some(inputs[0].clone())
    }

    fn batch(&self, batch: &Batch) -> Option<Result<Outputs>> {
        Some(batch.on_repeated(*self))
    }

    fn saves(&self, slot: Slot, _: &[bool]) -> bool {
        slot == Slot::Input(1)
    }

    fn masking(&self) -> Masking {
        Masking::Selects
    }

    fn backward(&self, cx: &Backward) -> Result<Grads> {
        cx.each(|_| apply(*self, &[&cx.grad()?, &cx.input(1)?]))
    }
}

// SAFETY: it promises nothing but to write its own outputs alone.
unsafe impl Kernel for Dropout {
    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        Spec::packed("dropout", inputs[0].shape(), inputs[0].dtype)?.alone()
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        each_draw([*inputs[1].layout(), *inputs[0].layout(), *outputs[0].layout()]).try_for_each(|[state, x, out]| {
            let stream = Stream::of(inputs[1].with_layout(&state));
            random::dropout(stream, self.p, inputs[0].with_layout(&x), outputs[0].with_layout(&out))
        })
    }

    #[cfg(feature = "any-gpu")]
    fn run_on_gpu(&self, script: &mut gpu::Script, inputs: &[gpu::Array], outputs: &[gpu::Array]) -> gpu::Result {
        each_draw([inputs[1].layout, inputs[0].layout, outputs[0].layout]).try_for_each(|[state, x, out]| {
            let (state, x) = (inputs[1].with_layout(state), inputs[0].with_layout(x));
            gpu::ops::random::dropout(script, state, self.p, x, outputs[0].with_layout(out))
        })
    }
}

/// The largest value of a float `dtype` that is at most `bound`.
fn rounded_down(bound: f64, dtype: Dtype) -> f64 {
    macro_rules! half {
        ($type:ty) => {{
            let nearest = <$type>::from_f64(bound);
            let below = nearest.to_bits().wrapping_add_signed(if nearest.is_sign_negative() { 1 } else { -1 });
            if nearest.to_f64() <= bound { nearest.to_f64() } else { <$type>::from_bits(below).to_f64() }
        }};
    }
    match dtype {
        Dtype::F16 => half!(f16),
        Dtype::BF16 => half!(bf16),
        Dtype::F32 if f64::from(bound as f32) > bound => (bound as f32).next_down().into(),
        Dtype::F32 => (bound as f32).into(),
        _ => bound,
    }
}

impl Draw {
    fn new(name: &'static str, distribution: Distribution, shape: &[Length], dtype: Dtype) -> Result<Self> {
        Spec::packed(name, &examples(shape), dtype)?;
        Ok(Self { name, distribution, shape: shape.into(), dtype })
    }

    /// A draw whose values lie within the limits even after a cast to `dtype`.
    pub fn floats(name: &'static str, mut distribution: Continuous, shape: &[Length], dtype: Dtype) -> Result<Self> {
        ensure!(dtype.is_float(), Dtype, name, "{dtype} is not a float; use integers");
        let Continuous { scale, shift, limits: [low, high], .. } = distribution;
        let computed = if dtype == Dtype::F64 { dtype } else { Dtype::F32 };
        let fits = |value: f64| value.abs() <= rounded_down(f64::MAX, computed);
        ensure!(fits(scale) && fits(shift), Domain, name, "{shift:e} or the spread {scale:e} is not finite in {dtype}");
        ensure!(scale >= 0.0, Domain, name, "the spread {scale} is negative");
        let limits = [-rounded_down(-low, dtype), rounded_down(high, dtype)];
        // A range too narrow to hold a value of the dtype gives the nearest one.
        distribution.limits = if limits[0] <= limits[1] { limits } else { [low, low] };
        Self::new(name, Distribution::Continuous(distribution), shape, computed)
    }

    fn normal(name: &'static str, shape: &[Length], mean: f64, std: f64, dtype: Dtype) -> Result<Self> {
        let limits = [f64::NEG_INFINITY, f64::INFINITY];
        Self::floats(name, Continuous { standard: Standard::Normal, scale: std, shift: mean, limits }, shape, dtype)
    }
}

fn initial_state(seed: u64) -> Result<Tensor> {
    Tensor::from_slice(&[2], &[seed.cast_signed(), 0])
}

/// The first normal draw of a generator with this seed. It involves no state, so it is a constant in a trace.
#[track_caller]
pub fn seeded_normal(op: &'static str, shape: &[usize], seed: u64, dtype: Dtype) -> Result<Tensor> {
    apply(Draw::normal(op, &fixed(shape), 0.0, 1.0, dtype)?, &[&initial_state(seed)?])?.cast(dtype)
}

impl Generator {
    /// A generator at the start of the sequence of `seed`. Different seeds give independent sequences.
    pub fn new(seed: u64) -> Self {
        // If even this cannot be allocated, every draw says why.
        Self { state: Var::of_generator(initial_state(seed).unwrap_or_else(|_| Tensor::placeholder())) }
    }

    /// The seed and the number of draws so far, as an `I64` tensor of shape `[2]`. Save and restore it to resume.
    pub fn state(&self) -> &Var {
        &self.state
    }

    /// The state for one draw on `device`, which is counted.
    #[track_caller]
    fn advance(&self, op: &'static str, device: Device) -> Result<Tensor> {
        let state = modify_vars(op, &[&self.state], |state| {
            let shape = state[0].sizes();
            let dtype = state[0].dtype();
            if shape != [2] {
                // What kept `new` from making a state, such as a wrong `GANNET_THREADS`, is the better explanation.
                initial_state(0).map_err(|error| error.in_op(op))?;
                return Err(error!(Shape, op, "the generator's state is {shape:?}, not [2]"));
            }
            ensure!(dtype == Dtype::I64, Dtype, op, "the generator's state is {dtype}, not i64");
            let step = with_default_device(state[0].device(), || Tensor::from_slice(&[2], &[0i64, 1]));
            let next = state[0].add(&step.map_err(|error| error.in_op(op))?)?;
            Ok(std::mem::replace(&mut state[0], next))
        })?;
        Ok(blame!(op, state.to(device)))
    }

    #[track_caller]
    fn draw(&self, draw: Draw, dtype: Dtype) -> Result<Tensor> {
        let state = self.advance(draw.name, default_device())?;
        apply(draw, &[&state])?.cast(dtype)
    }

    /// Floats spread evenly from `low` up to, but without, `high`. If the two are equal, that value.
    #[track_caller]
    pub fn uniform(&self, shape: &[usize], low: f64, high: f64, dtype: Dtype) -> Result<Tensor> {
        self.uniform_of(&fixed(shape), low, high, dtype)
    }

    #[track_caller]
    fn uniform_of(&self, shape: &[Length], low: f64, high: f64, dtype: Dtype) -> Result<Tensor> {
        ensure!(low <= high, Domain, "uniform", "the range {low}..{high} is empty");
        let limits = [low, high.next_down()];
        let distribution = Continuous { standard: Standard::Uniform, scale: high - low, shift: low, limits };
        self.draw(Draw::floats("uniform", distribution, shape, dtype)?, dtype)
    }

    /// Normally distributed floats with this `mean` and standard deviation.
    #[track_caller]
    pub fn normal(&self, shape: &[usize], mean: f64, std: f64, dtype: Dtype) -> Result<Tensor> {
        self.draw(Draw::normal("normal", &fixed(shape), mean, std, dtype)?, dtype)
    }

    /// [`Self::normal`], given that each value lies in `low..=high`. The bounds are values, not multiples of `std`,
    /// and may be infinite or far out in a tail.
    #[track_caller]
    pub fn truncated_normal(
        &self,
        shape: &[usize],
        mean: f64,
        std: f64,
        low: f64,
        high: f64,
        dtype: Dtype,
    ) -> Result<Tensor> {
        const OP: &str = "truncated_normal";
        ensure!(low < high, Domain, OP, "the range {low}..{high} is empty");
        ensure!(std > 0.0, Domain, OP, "the standard deviation {std} is not positive");
        // Farther out, every draw rounds to the nearer bound, where the limits put it.
        const FARTHEST_SCORE: f64 = 1e30;
        let score = |bound: f64| ((bound - mean) / std).clamp(-FARTHEST_SCORE, FARTHEST_SCORE);
        let standard = Standard::Truncated(score(low), score(high));
        let distribution = Continuous { standard, scale: std, shift: mean, limits: [low, high] };
        self.draw(Draw::floats(OP, distribution, &fixed(shape), dtype)?, dtype)
    }

    /// Booleans, each true with its own probability. A probability outside `0..=1` acts as the nearer end.
    #[track_caller]
    pub fn bernoulli(&self, probabilities: &Tensor) -> Result<Tensor> {
        probabilities.expect_float("bernoulli")?;
        // A uniform `f64` is such a count of 2⁻⁵³, but not every device has that type.
        const STEPS: i64 = 1 << f64::MANTISSA_DIGITS;
        let drawn = blame!("bernoulli", self.integers_like(probabilities, 0, STEPS));
        let needed = formula!("bernoulli", |p| (p * STEPS as f64).ceil());
        Ok(blame!("bernoulli", drawn.lt(&needed.apply(&[&probabilities.detach()], &[], Dtype::I64)?)))
    }

    /// For each row along the last axis of `logits`, an `I64` position drawn with the probabilities of its softmax.
    /// A logit of negative infinity is never drawn.
    #[track_caller]
    pub fn categorical(&self, logits: &Tensor) -> Result<Tensor> {
        logits.expect_float("categorical")?;
        let Some((1.., rows)) = logits.sizes().split_last() else {
            return Err(error!(Shape, "categorical", "{:?} has no categories on its last axis", logits.sizes()));
        };
        let draw = Draw::new("categorical", Distribution::Categorical, &logits.lengths()[..rows.len()], Dtype::I64)?;
        apply(draw, &[&self.advance("categorical", logits.device())?, &logits.detach().widened()?])
    }

    /// `I64` values from `low` up to, but without, `high`, all exactly equally likely.
    #[track_caller]
    pub fn integers(&self, shape: &[usize], low: i64, high: i64) -> Result<Tensor> {
        self.integers_of(&fixed(shape), low, high)
    }

    #[track_caller]
    fn integers_of(&self, shape: &[Length], low: i64, high: i64) -> Result<Tensor> {
        ensure!(low < high, Domain, "integers", "the range {low}..{high} is empty");
        self.draw(Draw::new("integers", Distribution::Integers(low, high), shape, Dtype::I64)?, Dtype::I64)
    }

    /// The `I64` numbers below `n` in random order.
    #[track_caller]
    pub fn permutation(&self, n: usize) -> Result<Tensor> {
        self.draw(Draw::new("permutation", Distribution::Permutation, &[n.into()], Dtype::I64)?, Dtype::I64)
    }

    /// [`Self::uniform`] with the shape, dtype and device of `model`.
    #[track_caller]
    pub fn uniform_like(&self, model: &Tensor, low: f64, high: f64) -> Result<Tensor> {
        with_default_device(model.device(), || self.uniform_of(&model.lengths(), low, high, model.dtype()))
    }

    /// [`Self::normal`] with the shape, dtype and device of `model`.
    #[track_caller]
    pub fn normal_like(&self, model: &Tensor, mean: f64, std: f64) -> Result<Tensor> {
        with_default_device(model.device(), || {
            self.draw(Draw::normal("normal", &model.lengths(), mean, std, model.dtype())?, model.dtype())
        })
    }

    /// [`Self::integers`] with the shape and device of `model`.
    #[track_caller]
    pub fn integers_like(&self, model: &Tensor, low: i64, high: i64) -> Result<Tensor> {
        with_default_device(model.device(), || self.integers_of(&model.lengths(), low, high))
    }
}

impl Tensor {
    /// Zeroes each element with probability `p` and divides the others by `1 - p`, which keeps the mean. At `p = 0`
    /// it draws nothing. The mask takes no memory: the backward pass draws it again.
    #[track_caller]
    pub fn dropout(&self, p: f64, generator: &Generator) -> Result<Self> {
        self.expect_float("dropout")?;
        ensure!((0.0..=1.0).contains(&p), Domain, "dropout", "{:?}: {p} is not a probability", self.sizes());
        if p == 0.0 {
            return Ok(self.clone());
        }
        if p == 1.0 {
            return formula!("dropout", |x| x.where_positive(0.0)).apply(&[self], &[], self.dtype());
        }
        apply(Dropout { p }, &[&self.widened()?, &generator.advance("dropout", self.device())?])?.cast(self.dtype())
    }
}
