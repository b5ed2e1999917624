//! Seeded random programs.

use gannet::{Dtype, Result, Tensor, Var, grad};

pub struct Dice(pub u64);

impl Dice {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) as usize % bound
    }

    /// Recent values are the likeliest, which makes chains; old ones make shared subexpressions.
    pub fn pick(&mut self, values: &[Tensor]) -> Tensor {
        let reach = if self.below(3) == 0 { values.len() } else { values.len().min(3) };
        values[values.len() - 1 - self.below(reach)].clone()
    }
}

/// One op on square matrices, giving another. Everything stays bounded, so errors do not blow up.
pub fn random_op(dice: &mut Dice, values: &[Tensor]) -> Result<Tensor> {
    let (a, b) = (dice.pick(values), dice.pick(values));
    let (n, axis) = (a.shape()[0], dice.below(2) as isize);
    let (position, shrink) = (dice.below(n), 1.0 / n as f64);
    match dice.below(23) {
        0 => a.add(&b)?.mul_scalar(0.5),
        1 => a.mul(&b)?.tanh(),
        2 => a.sub(&b.sigmoid()?),
        3 => a.gelu(),
        4 => a.sin(),
        5 => a.t(),
        6 => a.flip(&[axis]),
        7 => a.add(&b.select(axis, position as isize)?),
        8 => a.mul(&b.mean(Some(&[axis]), true)?),
        9 => a.sub(&b.square()?.mean(None, false)?)?.tanh(),
        10 => a.matmul(&b)?.mul_scalar(shrink),
        11 => a.linear(&b, Some(&a.diagonal(0)?))?.mul_scalar(shrink)?.silu()?.add(&a),
        12 => a.flatten()?.cos()?.reshape(&[n as isize, -1]),
        13 => Tensor::cat(&[&a.narrow(axis, position, n - position)?, &b.narrow(axis, 0, position)?], axis),
        14 => a.narrow(axis, position, 1)?.broadcast_to(&[n, n]),
        15 => a.mul(&b.detach().cos()?),
        16 => a.gt(&a.t()?.detach().add_scalar(10.0)?)?.where_cond(&b, &a),
        17 => a.softmax(axis),
        18 => a.copy(),
        19 => a.cast(Dtype::F64)?.exp()?.log1p()?.cast(a.dtype()),
        20 => Tensor::stack(&[&a, &b], axis)?.sum(Some(&[axis]), false)?.tanh(),
        21 => a.sub(&b.sin()?.flip(&[axis])?.t()?.sum(Some(&[0]), false)?.mul_scalar(shrink)?),
        _ => a.cumsum(axis)?.mul_scalar(shrink),
    }
}

/// Several values and gradients, with updates of `state` on the way.
pub fn random_program(seed: u64, inputs: &[&Tensor], state: &[Var], writes: bool) -> Result<Vec<Tensor>> {
    let mut dice = Dice(seed);
    let leaves: Vec<_> = inputs.iter().map(|x| x.with_requires_grad()).chain(state.iter().map(Var::get)).collect();
    let mut values = leaves.clone();
    for _ in 0..3 + dice.below(25) {
        values.push(random_op(&mut dice, &values)?);
        if dice.below(8) == 0 && writes {
            state[dice.below(state.len())].set(&dice.pick(&values))?;
            values.push(state[dice.below(state.len())].get());
        }
    }
    let loss = dice.pick(&values).mul(&dice.pick(&values))?.mean(None, false)?;
    let mut results = grad(&loss, &leaves.iter().collect::<Vec<_>>())?;
    if dice.below(2) == 0 && writes {
        state[0].set(&state[0].get().sub(&results[inputs.len()])?)?;
    }
    results.truncate(1 + dice.below(results.len()));
    results.extend([loss.detach(), dice.pick(&values).detach(), dice.pick(&values).t()?.detach()]);
    Ok(results)
}

pub fn assert_close(got: &[Tensor], expected: &[Tensor], seed: u64) -> Result<()> {
    assert_eq!(got.len(), expected.len());
    for (index, (got, expected)) in got.iter().zip(expected).enumerate() {
        assert_eq!((got.shape(), got.dtype()), (expected.shape(), expected.dtype()), "seed {seed}, result {index}");
        let tolerance = if got.dtype() == Dtype::F64 { 1e-11 } else { 1e-4 };
        let [got, expected] = [got, expected].map(|x| x.cast(Dtype::F64).and_then(|x| x.to_vec::<f64>()));
        for (got, expected) in got?.into_iter().zip(expected?) {
            assert!(
                (got - expected).abs() <= tolerance * expected.abs().max(1.0),
                "seed {seed}, result {index}: {got} is not {expected}"
            );
        }
    }
    Ok(())
}
