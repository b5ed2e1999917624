//! Seeded random programs give the same values, gradients and state compiled, mapped and eager.

use gannet::{Dtype, Generator, Result, Tensor, Var, compile, grad, vmap};

use crate::programs::{Dice, assert_close, random_op, random_program};

#[test]
fn compiled_programs_match_eager_ones() -> Result<()> {
    for seed in 0..600 {
        let (n, dtype) = (
            [1, 3, 7, 18, 33, 150][if seed % 25 == 0 { 5 } else { seed as usize % 5 }],
            [Dtype::F32, Dtype::F64][seed as usize % 2],
        );
        let generator = Generator::new(seed);
        let draw = || generator.uniform(&[n, n], -1.0, 1.0, dtype);
        let start = [draw()?, draw()?];
        let [eager_state, compiled_state] = [(); 2].map(|()| start.clone().map(Var::new));
        let compiled = compile(|inputs| random_program(seed, inputs, &compiled_state, true));
        for _ in 0..3 {
            let inputs = [draw()?, draw()?.t()?];
            compiled.plan(&[&inputs[0], &inputs[1]])?;
            assert_close(
                &compiled.call(&[&inputs[0], &inputs[1]])?,
                &random_program(seed, &inputs.each_ref(), &eager_state, true)?,
                seed,
            )?;
            assert_close(&compiled_state.each_ref().map(Var::get), &eager_state.each_ref().map(Var::get), seed)?;
        }
    }
    Ok(())
}

#[test]
fn mapped_programs_match_a_loop() -> Result<()> {
    for seed in 1000..1150 {
        let (n, generator) = (2 + seed as usize % 4, Generator::new(seed));
        let draw = |shape: &[usize]| generator.uniform(shape, -1.0, 1.0, Dtype::F64);
        let (examples, shared, state) = (draw(&[n, 3, n])?, draw(&[n, n])?, [Var::new(draw(&[n, n])?)]);
        let program = |inputs: &[&Tensor]| random_program(seed, inputs, &state, false);
        let mapped = |inputs: &[&Tensor]| vmap(program, inputs, &[Some(1), None]);
        for results in [mapped(&[&examples, &shared])?, compile(mapped).call(&[&examples, &shared])?] {
            for example in 0..3 {
                let got = results.iter().map(|result| result.select(0, example)).collect::<Result<Vec<_>>>()?;
                assert_close(&got, &program(&[&examples.select(1, example)?, &shared])?, seed)?;
            }
        }
    }
    Ok(())
}

#[test]
fn gradients_flow_through_compiled_and_mapped_calls() -> Result<()> {
    for seed in 2000..2100 {
        let generator = Generator::new(seed);
        let draw = || generator.uniform(&[4, 4], -1.0, 1.0, Dtype::F64);
        let (x, weight) = (draw()?.with_requires_grad(), Var::new(draw()?));
        let forward = |inputs: &[&Tensor]| {
            let (mut dice, mut values) = (Dice(seed), vec![weight.get(), inputs[0].clone()]);
            (0..8).try_for_each(|_| random_op(&mut dice, &values).map(|value| values.push(value)))?;
            Ok(values.split_off(9))
        };
        let gradients = |y: Vec<Tensor>| grad(&y[0].sin()?.sum(None, false)?, &[&x, &weight.get()]);
        let (expected, compiled) = (gradients(forward(&[&x])?)?, compile(forward));
        for _ in 0..2 {
            assert_close(&gradients(compiled.call(&[&x])?)?, &expected, seed)?;
        }
        assert_close(&gradients(vmap(forward, &[&x.unsqueeze(0)?], &[Some(0)])?)?, &expected, seed)?;
    }
    Ok(())
}
