//! Sequences of ops with odd shapes, layouts, dtypes and arguments. Their values and derivatives must be the same
//! compiled, on packed inputs and on another instruction set.

mod program;

use std::cell::Cell;

use conformance::array::{Array, Layout};
use conformance::compare::{Tolerance, arrays, precision, same_kind};
use conformance::evaluate::refs;
use conformance::sample::Random;
use gannet::{Dtype, ErrorKind, Result, Tensor, compile, grad, grad_tracked, vmap};
use gannet_kernels::settings::{Isa, with_isa};

use self::program::{Program, is_small};
use crate::dice::Dice;

pub fn run(input: &[u8]) -> Result<()> {
    let dice = &mut Dice(input);
    let (isa, order, way) = (dice.pick(&Isa::available()), dice.pick(&[0, 1, 1, 2]), dice.below(8));
    let program = with_isa(isa, || Program::draw(dice));
    let inputs = &program.inputs;
    let function = |inputs: &[&Tensor]| derivatives(&program, order, inputs, &Ok);
    let expected = read(&with_isa(isa, || function(&refs(inputs)))?)?;
    let (way, found) = match way {
        0 if inputs.iter().all(|x| is_small(x.shape())) => {
            let packed = inputs.iter().map(|x| Array::of(x)?.tensor(Layout::Packed)).collect::<Result<Vec<_>>>()?;
            ("packed", function(&refs(&packed)))
        }
        1 if !inputs.is_empty() && inputs[0].rank() < 8 => {
            let (mut batched, mut axes) = (inputs.clone(), vec![None; inputs.len()]);
            (batched[0], axes[0]) = (Tensor::stack(&[&inputs[0], &inputs[0]], 0)?, Some(0));
            // Not every op can be mapped, so an error is no finding.
            ("mapped", vmap(function, &refs(&batched), &axes)?.iter().map(|y| y.select(0, 1)).collect())
        }
        _ => ("compiled", with_isa(isa, || compile(function).call(&refs(inputs)))),
    };
    let fail = |cause: &dyn std::fmt::Display| {
        let (op, isa) = (program.last_op(), isa.name());
        panic!("{way}/{op}: on {isa}, derivatives to order {order}: {cause}\n{}", program.describe())
    };
    let found = match found.and_then(|found| read(&found)) {
        Err(error) if error.kind() == ErrorKind::OutOfMemory => return Ok(()),
        found => found.unwrap_or_else(|error| fail(&error)),
    };
    assert_eq!(found.len(), expected.len());
    let dtypes = inputs.iter().map(Tensor::dtype).chain(program.run(inputs, &Ok)?.into_iter().map(|y| y.dtype()));
    let tolerance = Tolerance::Scaled((30.0 * dtypes.map(precision).fold(0.0, f64::max)).min(0.5));
    for (index, (found, expected)) in found.iter().zip(&expected).enumerate() {
        if let Err(cause) = same_kind(found, expected.dtype, &expected.shape) {
            fail(&format!("result {index}: {cause}"));
        }
        if let Err(cause) = arrays(found, expected, tolerance)
            && !program.is_random()
            && is_stable(&program, order, index, expected)?
        {
            fail(&format!("result {index}: {cause}"));
        }
    }
    Ok(())
}

fn read(tensors: &[Tensor]) -> Result<Vec<Array>> {
    tensors.iter().map(Array::of).collect()
}

/// The last results, and derivatives of them up to `order`.
fn derivatives(
    program: &Program,
    order: usize,
    inputs: &[&Tensor],
    adjust: &dyn Fn(Tensor) -> Result<Tensor>,
) -> Result<Vec<Tensor>> {
    let leaf = |x: &Tensor| if order > 0 && is_small(x.shape()) { x.with_requires_grad() } else { x.clone() };
    let inputs: Vec<_> = inputs.iter().copied().map(leaf).collect();
    let mut results = program.run(&inputs, adjust)?;
    let leaves: Vec<_> = inputs.iter().filter(|x| x.requires_grad()).collect();
    results.drain(..results.len().saturating_sub(2));
    for level in 1..=order {
        let Some(last) = results.iter().rfind(|y| y.requires_grad()) else { break };
        let loss = last.tanh()?.sum(None, false)?;
        results.extend(if level < order { grad_tracked(&loss, &leaves) } else { grad(&loss, &leaves) }?);
    }
    Ok(results.iter().map(Tensor::detach).collect())
}

/// Whether a result is finite, and stays as it is when all values on the way to it are rounded otherwise.
fn is_stable(program: &Program, order: usize, index: usize, expected: &Array) -> Result<bool> {
    let is_finite = Cell::new(expected.floats().iter().all(|value| value.is_finite()));
    for seed in 0..6 {
        let random = Cell::new(seed);
        let disturb = |x: Tensor| {
            if !x.dtype().is_float() || !is_small(x.shape()) {
                return Ok(x);
            }
            is_finite.set(is_finite.get() && x.is_finite()?.all(None, false)?.item()?);
            let size = if x.dtype().size_of() == 2 { 1e-2 } else { precision(x.dtype()) / 30.0 };
            let mut random = Random(random.replace(random.get() + 6));
            let mut noise = || {
                let values = (0..x.numel()).map(|_| size * (2.0 * random.unit() - 1.0)).collect();
                Tensor::from_vec::<f64>(x.shape(), values)
            };
            x.cast(Dtype::F64)?.mul(&noise()?.add_scalar(1.0)?)?.add(&noise()?)?.cast(x.dtype())
        };
        let inputs = program.inputs.iter().cloned().map(disturb).collect::<Result<Vec<_>>>()?;
        let results = read(&derivatives(program, order, &refs(&inputs), &disturb)?)?;
        let tolerance = Tolerance::Scaled((10.0 * precision(expected.dtype)).min(0.2));
        if !is_finite.get() || results.get(index).is_none_or(|found| arrays(found, expected, tolerance).is_err()) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Short programs of random bytes.
pub fn seeds() -> Vec<Vec<u8>> {
    let mut random = Random(0);
    (0..1000).map(|_| (0..96).map(|_| random.bits() as u8).collect()).collect()
}
