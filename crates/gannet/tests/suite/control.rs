//! Loops and branches mean what plain Rust would, however they are transformed.

use std::sync::atomic::{AtomicUsize, Ordering};

use gannet::nn::{BatchNorm, Lstm, Module};
use gannet::*;

use crate::programs::assert_close;

type Function<'a> = &'a (dyn Fn(&[&Tensor]) -> Result<Vec<Tensor>> + Sync);

fn refs(tensors: &[Tensor]) -> Vec<&Tensor> {
    tensors.iter().collect()
}

fn drawn(shapes: &[&[usize]], seed: u64) -> Result<Vec<Tensor>> {
    let generator = Generator::new(seed);
    shapes.iter().map(|shape| generator.uniform(shape, -1.0, 1.0, Dtype::F64)).collect()
}

/// The gradients of a mixture of all that `function` gives.
fn slopes(function: Function, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
    let outputs = function(inputs)?;
    let cotangents = outputs.iter().map(Tensor::cos).collect::<Result<Vec<_>>>()?;
    Ok(vjp(function, inputs, &refs(&cotangents))?.1)
}

/// `function` is `plain` to the third derivative, when it is compiled and mapped in any order.
fn assert_means(function: Function, plain: Function, shapes: &[&[usize]]) -> Result<()> {
    fn to_order(order: usize, function: Function, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        if order == 0 { function(inputs) } else { slopes(&|inputs| to_order(order - 1, function, inputs), inputs) }
    }
    let examples = (0..3).map(|seed| drawn(shapes, seed)).collect::<Result<Vec<_>>>()?;
    let stack = |sets: &[Vec<Tensor>]| -> Result<Vec<_>> {
        (0..sets[0].len())
            .map(|place| Tensor::stack(&sets.iter().map(|set| &set[place]).collect::<Vec<_>>(), 0))
            .collect()
    };
    let (batch, axes, inside) = (stack(&examples)?, vec![Some(0); shapes.len()], compile(function));
    for order in 0..4 {
        let derived = |inputs: &[&Tensor]| to_order(order, function, inputs);
        let expected =
            examples.iter().map(|inputs| to_order(order, plain, &refs(inputs))).collect::<Result<Vec<_>>>()?;
        let compiled = compile(derived);
        for (inputs, expected) in examples.iter().zip(&expected) {
            assert_close(&derived(&refs(inputs))?, expected, order as u64)?;
            assert_close(&compiled.call(&refs(inputs))?, expected, 10 + order as u64)?;
            assert_close(&to_order(order, &|inputs| inside.call(inputs), &refs(inputs))?, expected, 20 + order as u64)?;
        }
        let mapped = |inputs: &[&Tensor]| vmap(derived, inputs, &axes);
        assert_close(&mapped(&refs(&batch))?, &stack(&expected)?, 30 + order as u64)?;
        assert_close(&compile(mapped).call(&refs(&batch))?, &stack(&expected)?, 40 + order as u64)?;
        let outside = |inputs: &[&Tensor]| to_order(order, &|inputs| vmap(function, inputs, &axes), inputs);
        assert_close(&outside(&refs(&batch))?, &stack(&expected)?, 50 + order as u64)?;
        assert_close(&compile(outside).call(&refs(&batch))?, &stack(&expected)?, 60 + order as u64)?;
    }
    // Only the first input differs between examples.
    let (mut inputs, mut axes) = (refs(&examples[0]), vec![None; shapes.len()]);
    let with_first = |first: &Vec<Tensor>| slopes(plain, &[&[&first[0]], &inputs[1..]].concat());
    let expected = stack(&examples.iter().map(with_first).collect::<Result<Vec<_>>>()?)?;
    (inputs[0], axes[0]) = (&batch[0], Some(0));
    assert_close(&vmap(|inputs| slopes(function, inputs), &inputs, &axes)?, &expected, 70)
}

fn is_above(x: &Tensor, limit: f64) -> Result<Tensor> {
    x.sum(None, false)?.gt(&Tensor::scalar(limit)?)
}

#[test]
fn a_scan_is_a_for_loop() -> Result<()> {
    let step = |weight: &Tensor, carry: &[&Tensor], row: &Tensor| {
        let next = carry[0].matmul(weight)?.add(row)?.tanh()?;
        Ok((vec![next.clone(), carry[0].clone()], vec![next.mul(carry[1])?, row.clone()]))
    };
    let scanned = |x: &[&Tensor]| {
        let (last, outputs) = scan(|carry, rows| step(x[2], carry, rows[0]), &[x[1], &x[1].ones_like()?], &[x[0]], 4)?;
        Ok([last, outputs].concat())
    };
    let plain = |x: &[&Tensor]| {
        let (mut carry, mut products) = (vec![x[1].clone(), x[1].ones_like()?], Vec::new());
        for time in 0..4 {
            let (next, outputs) = step(x[2], &refs(&carry), &x[0].select(0, time)?)?;
            carry = next;
            products.push(outputs[0].clone());
        }
        Ok([carry, vec![Tensor::stack(&refs(&products), 0)?, x[0].clone()]].concat())
    };
    assert_means(&scanned, &plain, &[&[4, 3], &[3], &[3, 3]])
}

#[test]
fn the_gradient_of_a_lookup_in_a_body_needs_no_table_for_each_step() -> Result<()> {
    let tokens = Tensor::from_vec([3, 2], vec![1i64, 1, 0, 4, 4, 1])?;
    let step = |table: &Tensor, state: &Tensor, tokens: &Tensor| state.add(&table.embedding(tokens)?)?.sin();
    let scanned = |x: &[&Tensor]| {
        Ok(scan(|carry, rows| Ok((vec![step(x[0], carry[0], rows[0])?], vec![])), &[x[1]], &[&tokens], 3)?.0)
    };
    let plain = |x: &[&Tensor]| {
        Ok(vec![(0..3).try_fold(x[1].clone(), |state, time| step(x[0], &state, &tokens.select(0, time)?))?])
    };
    for width in [1, 32] {
        assert_means(&scanned, &plain, &[&[5, width], &[2, width]])?;
        let inputs = drawn(&[&[1000, width], &[2, width]], 0)?;
        let plan = compile(|x| slopes(&scanned, x)).plan(&refs(&inputs))?.to_string();
        let mut whole_tables = plan.lines().filter(|line| line.starts_with("    ") && line.contains("f64[1000,"));
        assert!(
            whole_tables.all(|line| [" in b", "input()", "state()"].iter().any(|form| line.contains(form))),
            "{plan}"
        );
    }
    Ok(())
}

#[test]
fn a_while_loop_is_one() -> Result<()> {
    let grow = |x: &Tensor, rate: &Tensor| x.add(&x.mul(rate)?.sin()?.square()?)?.add_scalar(0.3);
    let looped = |x: &[&Tensor]| while_loop(|s| is_above(s[0], 0.5)?.not(), |s| Ok(vec![grow(s[0], x[1])?]), &[x[0]]);
    let plain = |x: &[&Tensor]| {
        let mut state = x[0].clone();
        while !is_above(&state, 0.5)?.item()? {
            state = grow(&state, x[1])?;
        }
        Ok(vec![state])
    };
    assert_means(&looped, &plain, &[&[2], &[2]])
}

#[test]
fn a_cond_is_an_if_and_the_other_branch_leaves_no_nan() -> Result<()> {
    let yes = |x: &Tensor, y: &Tensor| Ok(vec![x.sum(None, false)?.sqrt()?.mul(y)?, y.clone()]);
    let no = |x: &Tensor| Ok(vec![x.mul(&x.sum(None, false)?.neg()?.log()?)?, x.ones_like()?]);
    let branched = |x: &[&Tensor]| cond(&is_above(x[0], 0.0)?, |own| yes(own[0], x[1]), |own| no(own[0]), &[x[0]]);
    let plain = |x: &[&Tensor]| if is_above(x[0], 0.0)?.item()? { yes(x[0], x[1]) } else { no(x[0]) };
    assert_means(&branched, &plain, &[&[2], &[2]])
}

#[test]
fn they_nest() -> Result<()> {
    let halve = |state: &[&Tensor]| Ok(vec![state[0].sin()?.mul_scalar(0.6)?]);
    let is_large = |state: &[&Tensor]| is_above(&state[0].square()?, 0.2);
    let nested = |x: &[&Tensor]| {
        let step = |carry: &[&Tensor], rows: &[&Tensor]| {
            let shrink = |sum: &[&Tensor]| while_loop(is_large, halve, sum);
            Ok((
                cond(&is_above(rows[0], 0.0)?, shrink, |sum| Ok(vec![sum[0].cos()?]), &[&carry[0].add(rows[0])?])?,
                vec![],
            ))
        };
        Ok(scan(step, &[x[1]], &[x[0]], 3)?.0)
    };
    let plain = |x: &[&Tensor]| {
        let mut state = x[1].clone();
        for row in (0..3).map(|time| x[0].select(0, time)) {
            state = state.add(&row.clone()?)?;
            if !is_above(&row?, 0.0)?.item()? {
                state = state.cos()?;
                continue;
            }
            while is_large(&[&state])?.item()? {
                state = halve(&[&state])?.remove(0);
            }
        }
        Ok(vec![state])
    };
    assert_means(&nested, &plain, &[&[3, 2], &[2]])
}

#[test]
fn a_body_is_traced_and_planned_once_whatever_the_length() -> Result<()> {
    let (x, traces) = (Tensor::scalar(0.5)?, AtomicUsize::new(0));
    let mut sizes = Vec::new();
    for length in [3, 30_000] {
        let step = |carry: &[&Tensor], _: &[&Tensor]| {
            traces.fetch_add(1, Ordering::Relaxed);
            Ok((vec![carry[0].cos()?], Vec::new()))
        };
        let solve = |x: &[&Tensor]| Ok(scan(step, x, &[], length)?.0);
        let compiled = compile(|x| slopes(&solve, x));
        compiled.call(&[&x])?;
        sizes.push((compiled.plan(&[&x])?.num_steps(), traces.swap(0, Ordering::Relaxed)));
    }
    assert_eq!(sizes[0], sizes[1]);
    Ok(())
}

#[test]
fn no_steps_give_the_carry_and_empty_outputs() -> Result<()> {
    let inputs = drawn(&[&[3], &[0, 2]], 0)?;
    let step = |carry: &[&Tensor], rows: &[&Tensor]| Ok((vec![carry[0].exp()?], vec![rows[0].unsqueeze(0)?]));
    let scanned = |x: &[&Tensor]| scan(step, &[x[0]], &[x[1]], 0).map(|(last, outputs)| [last, outputs].concat());
    for results in [scanned(&refs(&inputs))?, compile(scanned).call(&refs(&inputs))?] {
        assert_close(&results, &[inputs[0].clone(), Tensor::zeros(&[0, 1, 2], Dtype::F64)?], 0)?;
    }
    assert_close(&slopes(&scanned, &refs(&inputs))?[..1], &[inputs[0].cos()?], 1)
}

#[test]
fn bodies_draw_random_numbers_and_update_vars_as_eager_code_does() -> Result<()> {
    let run = |is_compiled: bool| {
        let (generator, norm, visits) = (Generator::new(3), BatchNorm::new(2)?, Var::frozen(Tensor::scalar(0i64)?));
        let function = |x: &[&Tensor]| {
            let step = |carry: &[&Tensor], _: &[&Tensor]| {
                let next = norm.forward(&carry[0].add(&generator.normal(&[4, 2], 0.0, 1.0, Dtype::F32)?)?)?;
                let visit = |_: &[&Tensor]| visits.set(&visits.get().add_scalar(1.0)?).map(|()| Vec::new());
                cond(&next.select(0, 0)?.select(0, 0)?.gt(&Tensor::scalar(0f32)?)?, visit, |_| Ok(Vec::new()), &[])?;
                Ok((vec![next.dropout(0.25, &generator)?], vec![next]))
            };
            let (last, all) = scan(step, x, &[], 9)?;
            let slope = grad(&all[0].sin()?.sum(None, false)?, &[&norm.weight.get()])?;
            let is_unlucky = |_: &[&Tensor]| generator.uniform(&[], 0.0, 1.0, Dtype::F32)?.lt(&Tensor::scalar(0.8f32)?);
            Ok([while_loop(is_unlucky, |state| Ok(vec![state[0].add_scalar(1.0)?]), &refs(&last))?, all, slope]
                .concat())
        };
        let (compiled, x) = (compile(function), Tensor::ones(&[4, 2], Dtype::F32)?);
        let mut results = Vec::new();
        for _ in 0..3 {
            results.extend(if is_compiled {
                compiled.plan(&[&x]).and(compiled.call(&[&x]))?
            } else {
                function(&[&x])?
            });
        }
        results.extend((&norm, &visits, &generator).named_state().iter().map(|(_, var)| var.get()));
        Result::<_>::Ok(results)
    };
    assert_close(&run(true)?, &run(false)?, 0)
}

#[test]
fn each_example_draws_numbers_of_its_own() -> Result<()> {
    let run = |is_compiled: bool| {
        let generator = Generator::new(5);
        let step = |carry: &[&Tensor], _: &[&Tensor]| {
            Ok((vec![carry[0].add(&generator.normal(&[], 0.0, 0.5, Dtype::F64)?)?], Vec::new()))
        };
        let walks = |x: &[&Tensor]| vmap(|x| Ok(scan(step, x, &[], 4)?.0), x, &[Some(0)]);
        let (compiled, start) = (compile(walks), Tensor::zeros(&[4000], Dtype::F64)?);
        let once = || if is_compiled { compiled.call(&[&start]) } else { walks(&[&start]) };
        Result::<_>::Ok([once()?, once()?].concat())
    };
    let ends = run(false)?;
    assert_close(&run(true)?, &ends, 0)?;
    let moment = |a: &Tensor, b: &Tensor| a.mul(b)?.mean(None, false)?.item::<f64>();
    assert!((moment(&ends[0], &ends[0])? - 1.0).abs() < 0.1 && moment(&ends[0], &ends[1])?.abs() < 0.1);
    Ok(())
}

#[test]
fn a_failure_in_a_late_step_changes_no_var_and_one_in_an_untaken_branch_is_none() -> Result<()> {
    let (table, total) = (drawn(&[&[3]], 0)?.remove(0), Var::frozen(Tensor::scalar(0.0)?));
    let look_up = |index: &[&Tensor]| {
        total.set(&total.get().add(&table.index_select(0, &index[0].unsqueeze(0)?)?.squeeze(0)?)?)?;
        Ok(Vec::new())
    };
    let add_up = compile(|x| {
        let step = |_: &[&Tensor], rows: &[&Tensor]| {
            Ok((cond(&rows[0].lt(&Tensor::scalar(50i64)?)?, look_up, |_| Ok(Vec::new()), rows)?, Vec::new()))
        };
        Ok(scan(step, &[], x, 3)?.0)
    });
    add_up.call(&[&Tensor::from_slice(&[3], &[1i64, 99, 1])?])?;
    assert_eq!(add_up.call(&[&Tensor::from_slice(&[3], &[0i64, 1, 3])?]).unwrap_err().kind(), ErrorKind::Index);
    assert_close(&[total.get()], &[table.select(0, 1)?.mul_scalar(2.0)?], 0)
}

#[test]
fn a_recurrent_layer_trains_alike_compiled_checkpointed_and_in_mixed_precision() -> Result<()> {
    for precision in [Dtype::F32, Dtype::BF16] {
        let x = randn_f32(&[2, 7, 3], 0)?;
        let lstm = Lstm::new(3, 4, &Generator::new(0))?;
        let slopes = |x: &[&Tensor], is_checkpointed: bool| {
            let own = lstm.clone();
            let forward = move |x: &[&Tensor]| Ok(vec![own.forward(x[0])?]);
            let y =
                nn::mixed_precision(precision, || if is_checkpointed { checkpoint(forward, x) } else { forward(x) })?;
            grad(&y[0].square()?.sum(None, false)?, &refs(&lstm.parameters().iter().map(Var::get).collect::<Vec<_>>()))
        };
        let expected = slopes(&[&x], false)?;
        for is_checkpointed in [false, true] {
            let found = compile(|x| slopes(x, is_checkpointed)).call(&[&x])?;
            for (found, expected) in found.iter().zip(&expected) {
                let gap = found.sub(expected)?.norm(None, false, 2.0)?.div(&expected.norm(None, false, 2.0)?)?;
                assert!(gap.item::<f32>()? < if precision == Dtype::F32 { 1e-5 } else { 1e-2 }, "{precision}: {gap}");
            }
        }
    }
    Ok(())
}

#[test]
fn misuse_is_named() -> Result<()> {
    let (x, yes) = (Tensor::ones(&[3], Dtype::F32)?, Tensor::scalar(true)?);
    let same = |x: &[&Tensor]| Ok(vec![x[0].clone()]);
    let cases: [(Function, &str); 5] = [
        (
            &|x| Ok(scan(|c, _| Ok((vec![c[0].unsqueeze(0)?], vec![])), x, &[], 2)?.0),
            "carry 0 changes from [3] to [1, 3]",
        ),
        (&|x| Ok(scan(|c, _| Ok((same(c)?, vec![])), x, x, 4)?.0), "not 4 rows"),
        (&|x| while_loop(|s| s[0].gt(s[0]), same, x), "not one element"),
        (&|x| while_loop(|_| Ok(yes.clone()), |s| Ok(vec![s[0].cast(Dtype::F64)?]), x), "use cast"),
        (&|x| cond(&x[0].sum(None, false)?, same, same, x), "not bool"),
    ];
    for (function, cause) in cases {
        for error in [function(&[&x]).unwrap_err(), compile(function).call(&[&x]).unwrap_err()] {
            assert!(error.message().contains(cause), "{error}");
        }
    }
    Ok(())
}
