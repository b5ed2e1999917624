//! Seeded random programs that use every mode and kind of state mean the same compiled as eagerly.

use gannet::nn::{Dropout, Module};
use gannet::*;

use crate::programs::{Dice, assert_close, random_op};

const SIDE: usize = 3;

#[derive(Clone, Module)]
struct State {
    weights: Vec<Var>,
    #[module(buffer)]
    total: Var,
    dropout: Dropout,
    generator: Generator,
}

impl State {
    fn new(seed: u64) -> Result<Self> {
        let generator = Generator::new(seed);
        let draw = || generator.uniform(&[SIDE, SIDE], -1.0, 1.0, Dtype::F64);
        let (weights, total) = (vec![Var::new(draw()?), Var::new(draw()?)], Var::frozen(draw()?));
        Ok(Self { weights, total, dropout: Dropout::new(0.3, &generator)?, generator })
    }

    /// Every value, and every switch that can be seen.
    fn snapshot(&self) -> Result<Vec<Tensor>> {
        let mut all: Vec<_> = self.named_state().iter().map(|(_, var)| var.get().detach()).collect();
        all.push(Tensor::from_vec([2], self.weights.iter().map(Var::is_trainable).collect())?);
        all.push(self.dropout.forward(&Tensor::ones(&[8], Dtype::F64)?)?);
        Ok(all)
    }

    /// A few steps from `inputs`, nested at most `depth` deep. In a `pure` block, state is only read or drawn from.
    fn block(&self, seed: u64, inputs: &[&Tensor], depth: usize, pure: bool) -> Result<Vec<Tensor>> {
        let (mut dice, mut values) = (Dice(seed), inputs.iter().copied().cloned().collect::<Vec<_>>());
        for _ in 0..2 + dice.below(3 + 2 * depth) {
            let (a, b, weight) = (dice.pick(&values), dice.pick(&values), &self.weights[dice.below(2)]);
            let (inner_seed, coin) = (dice.below(1 << 30) as u64, dice.below(2) == 0);
            let inner = |x: &[&Tensor]| self.block(inner_seed, x, depth - 1, pure);
            let is_positive = |x: &Tensor| x.sum(None, false)?.gt(&Tensor::scalar(1e-3)?);
            let next = match dice.below(if depth == 0 { 12 } else { 21 }) {
                0 | 1 => a.matmul(&weight.get())?.tanh()?,
                2 => self.dropout.forward(&a)?,
                3 => a.add(&self.total.get())?.sin()?,
                4 if !pure => self.total.set(&a.cos()?).map(|()| b)?,
                5 if !pure => {
                    weight.set_trainable(coin);
                    a.mul(&weight.get())?
                }
                6 if !pure => {
                    if coin {
                        self.train()
                    } else {
                        self.eval()
                    };
                    self.dropout.forward(&a)?
                }
                0..12 => random_op(&mut dice, &values)?,
                12 => no_grad(|| inner(&[&a, &b]))?.remove(0),
                13 => nn::mixed_precision(Dtype::F32, || a.matmul(&b)?.matmul(&weight.get()))?.tanh()?,
                14 => with_default_device(Device::Cpu, || inner(&[&a, &b]))?.remove(0),
                15 | 16 => {
                    let own = self.clone();
                    checkpoint(move |x| own.block(inner_seed, x, depth - 1, true), &[&a, &b])?.remove(0)
                }
                17 => {
                    let step = |carry: &[&Tensor], rows: &[&Tensor]| {
                        let next = inner(&[&b, &carry[0].mul(rows[0])?])?;
                        Ok((next.clone(), vec![next[0].select(0, 0)?]))
                    };
                    let (last, rows) = scan(step, &[&a], &[&b], SIDE)?;
                    last[0].add(&rows[0])?.sin()?
                }
                18 => {
                    let count = Tensor::scalar(0.0)?;
                    let test = |state: &[&Tensor]| {
                        state[1].lt(&a.sum(None, false)?.sin()?.mul_scalar(2.0)?.add_scalar(0.501)?)
                    };
                    let body =
                        |state: &[&Tensor]| Ok(vec![inner(&[&b, state[0]])?.remove(0), state[1].add_scalar(1.0)?]);
                    while_loop(test, body, &[&a, &count])?.remove(0)
                }
                19 => cond(&is_positive(&a)?, inner, |x| self.block(!inner_seed, x, depth - 1, pure), &[&a, &b])?
                    .remove(0),
                _ => {
                    let kept = a.masked_select(&a.gt(&Tensor::scalar(1e-3)?)?)?;
                    b.add(&kept.sum(None, false)?.div_scalar(1.0 + kept.numel() as f64)?)?.sin()?
                }
            };
            values.push(next);
        }
        Ok(vec![values[values.len() - 1].add(&dice.pick(&values))?.tanh()?])
    }

    /// A step of training. Halfway it looks up `inputs[1]`, which may fail.
    fn step(&self, seed: u64, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        let x = inputs[0].with_requires_grad();
        let y = self.block(seed, &[&self.weights[0].get(), &x], 2, false)?.remove(0);
        let loss = y.mul(&x)?.mean(None, false)?;
        let leaves: Vec<_> = self.weights.iter().map(Var::get).filter(Tensor::requires_grad).chain([x]).collect();
        let mut results = grad(&loss, &leaves.iter().collect::<Vec<_>>())?;
        self.weights[0].set(&self.weights[0].get().sub(&results[0].tanh()?.mul_scalar(0.1)?)?)?;
        results.extend([y.detach().index_select(0, inputs[1])?, loss.detach()]);
        self.total.set(&y)?;
        Ok(results)
    }
}

/// Products in `f32` round values that may differ in their last bits, so only the precision of that type is asked.
fn assert_alike(got: &[Tensor], expected: &[Tensor], seed: u64) -> Result<()> {
    let narrowed = |all: &[Tensor]| all.iter().map(|x| x.cast(Dtype::F32)).collect::<Result<Vec<_>>>();
    assert_close(&narrowed(got)?, &narrowed(expected)?, seed)
}

/// Returns whether it has a plan.
fn matches_eager_code(seed: u64) -> Result<bool> {
    let (eager, planned, draws) = (State::new(seed)?, State::new(seed)?, Generator::new(!seed));
    let compiled = compile(|inputs| planned.step(seed, inputs));
    let mut dice = Dice(seed);
    // One program in ten meets more signatures than plans are kept.
    for call in 0..if seed.is_multiple_of(10) { 40 } else { 5 } {
        let x = draws.uniform(&[SIDE, SIDE], -1.0, 1.0, Dtype::F64)?;
        let rows = draws.integers(&[1 + call * usize::from(seed.is_multiple_of(10))], 0, SIDE as i64)?;
        let change = dice.below(6);
        for state in [&eager, &planned] {
            match change {
                0 => state.weights[1].set_trainable(call % 2 == 0),
                1 => state.eval(),
                2 => state.train(),
                _ => {}
            }
        }
        let failure = compiled.call(&[&x, &rows.add_scalar(SIDE as f64)?]).unwrap_err();
        assert_eq!(failure.kind(), ErrorKind::Index, "seed {seed}: {failure}");
        assert_alike(&planned.snapshot()?, &eager.snapshot()?, seed)?;

        let both = || Ok((compiled.call(&[&x, &rows])?, eager.step(seed, &[&x, &rows])?));
        let (got, expected) = if change == 3 { nn::mixed_precision(Dtype::F32, both)? } else { both()? };
        assert_alike(&got, &expected, seed)?;
        assert_alike(&planned.snapshot()?, &eager.snapshot()?, seed)?;
    }
    Ok(compiled.plan(&[&eager.total.get(), &draws.integers(&[1], 0, 1)?]).is_ok())
}

#[test]
fn compiled_programs_match_eager_ones_and_a_failed_call_changes_nothing() {
    let seeds = std::env::var("SEEDS").map_or(150, |count| count.parse().unwrap());
    let is_planned = |&seed: &u64| matches_eager_code(seed).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
    let planned = (0..seeds).filter(is_planned).count() as u64;
    assert!(planned * 20 > seeds * 19, "only {planned} of {seeds} had plans");
}

#[test]
fn gradients_outside_a_compiled_call_match_eager_ones() -> Result<()> {
    for seed in 5000..5150 {
        let (eager, planned) = (State::new(seed)?, State::new(seed)?);
        let compiled = compile(|inputs| planned.block(seed, inputs, 2, false));
        for call in 0..3 {
            let x = Generator::new(call).uniform(&[SIDE, SIDE], -1.0, 1.0, Dtype::F64)?.with_requires_grad();
            let slopes = |state: &State, y: Result<Vec<Tensor>>| {
                let leaves: Vec<_> =
                    state.weights.iter().map(Var::get).filter(Tensor::requires_grad).chain([x.clone()]).collect();
                grad(&y?[0].mul(&x)?.sum(None, false)?, &leaves.iter().collect::<Vec<_>>())
            };
            assert_alike(
                &slopes(&planned, compiled.call(&[&x]))?,
                &slopes(&eager, eager.block(seed, &[&x], 2, false))?,
                seed,
            )?;
            assert_alike(&planned.snapshot()?, &eager.snapshot()?, seed)?;
        }
    }
    Ok(())
}

#[test]
fn threads_share_a_program_and_lose_no_update() -> Result<()> {
    for seed in 9000..9008 {
        let (state, calls) = (State::new(seed)?, Var::frozen(Tensor::scalar(0i64)?));
        state.eval();
        let forward = |inputs: &[&Tensor]| state.block(seed, &inputs[..1], 2, true)?[0].index_select(0, inputs[1]);
        let compiled = compile(|inputs| calls.set(&calls.get().add_scalar(1.0)?).and(Ok(vec![forward(inputs)?])));
        let work = |thread: u64| -> Result<()> {
            let draws = Generator::new(thread);
            for rows in 1..=20 {
                let inputs =
                    [draws.uniform(&[SIDE, SIDE], -1.0, 1.0, Dtype::F64)?, draws.integers(&[rows], 0, SIDE as i64)?];
                assert_alike(&compiled.call(&inputs.each_ref())?, &[forward(&inputs.each_ref())?], seed)?;
            }
            Ok(())
        };
        std::thread::scope(|scope| {
            [0, 1, 2]
                .map(|thread| scope.spawn(move || work(thread)))
                .into_iter()
                .try_for_each(|thread| thread.join().unwrap())
        })?;
        assert_eq!(calls.get().item::<i64>()?, 60);
    }
    Ok(())
}
