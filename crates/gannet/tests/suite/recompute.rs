//! Activation checkpointing, custom ops and the NaN check.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use gannet::prelude::*;
use gannet::{CustomBackward, CustomOp, ErrorKind, apply_custom, checkpoint, compile, grad_tracked, gradcheck};
use gannet::{hessian, jvp, with_nan_check};

fn leaf(data: &[f64]) -> Tensor {
    Tensor::from_slice(&[data.len()], data).unwrap().with_requires_grad()
}

fn total(x: &Tensor) -> Result<Tensor> {
    x.sum(None, false)
}

#[track_caller]
fn assert_close(found: &[Tensor], expected: &[Tensor]) {
    let flat = |tensors: &[Tensor]| tensors.iter().flat_map(|x| x.to_vec_f64().unwrap()).collect::<Vec<_>>();
    let (found, expected) = (flat(found), flat(expected));
    let close = found.len() == expected.len() && found.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-12);
    assert!(close && expected.iter().any(|&x| x != 0.0), "{found:?} is not {expected:?}");
}

type Block = Arc<dyn Fn(&[&Tensor]) -> Result<Vec<Tensor>> + Send + Sync>;

fn checkpointed(block: Block) -> Block {
    Arc::new(move |x| {
        let block = block.clone();
        checkpoint(move |x| block(x), x)
    })
}

fn compiled(block: Block) -> Block {
    let compiled = compile(move |x| block(x));
    Arc::new(move |x| compiled.call(x))
}

/// Gradients of two orders and the final state, for a block that gets tracked tensors in every way there is.
fn observe(wrap: fn(Block) -> Block) -> Result<Vec<Tensor>> {
    let (x, weight) = (leaf(&[0.3, -0.2, 0.5, 0.9, 0.1, -0.7]), Var::new(leaf(&[1.5])));
    let (generator, statistic) = (Generator::new(1), Var::frozen(leaf(&[1.0])));
    let input = x.sin()?;
    let (captured, shared) = (input.exp()?, (weight.clone(), generator.clone(), statistic.clone()));
    let block = wrap(Arc::new(move |x| {
        let (weight, generator, statistic) = &shared;
        let y = (x[0] * weight.get() * &captured * statistic.get())?.tanh()?.dropout(0.3, generator)?;
        statistic.set(&(statistic.get() * 0.5 + total(&y)?)?)?;
        Ok(vec![(y * statistic.get())?, x[0].clone(), x[0].gt(&captured)?])
    }));
    let once = block(&[&input])?;
    let twice = block(&[&once[0]])?;
    let loss = total(&(&twice[0] * &once[1] + &input)?)?;
    let wanted = [&x, &input, &weight.get()];
    let first = grad_tracked(&loss, &wanted)?;
    let second = grad(&total(&first[0].square()?)?, &wanted)?;
    let state = vec![loss.clone(), statistic.get(), generator.state().get().cast(Dtype::F64)?];
    Ok([grad(&loss, &wanted)?, first, second, state].concat())
}

#[test]
fn a_checkpoint_changes_no_gradient_and_no_state() -> Result<()> {
    let plain = observe(|block| block)?;
    assert_close(&observe(checkpointed)?, &plain);
    assert_close(&observe(|block| checkpointed(checkpointed(block)))?, &plain);
    assert_close(&observe(|block| checkpointed(compiled(block)))?, &plain);
    Ok(())
}

#[test]
fn a_checkpoint_works_in_a_compiled_step() -> Result<()> {
    let steps = |inner: fn(Block) -> Block, outer: fn(Block) -> Block| -> Result<Vec<Tensor>> {
        let (weight, generator) = (Var::new(leaf(&[0.5; 16])), Generator::new(2));
        let shared = weight.clone();
        let block = inner(Arc::new(move |x| Ok(vec![(x[0] * shared.get())?.dropout(0.5, &generator)?.sin()?])));
        let step = outer(Arc::new(move |x| grad(&total(&block(x)?[0])?, &[&weight.get()])));
        (0..3).map(|_| Ok(step(&[&leaf(&[2.0]).detach()])?.remove(0))).collect()
    };
    assert_close(&steps(checkpointed, compiled)?, &steps(|block| block, |step| step)?);
    Ok(())
}

#[test]
fn a_checkpoint_keeps_nothing_and_runs_again() -> Result<()> {
    let (calls, inner) = (Arc::new(AtomicUsize::new(0)), Arc::new(std::sync::Mutex::new(None)));
    let (counter, leak, x) = (calls.clone(), inner.clone(), leaf(&[1.0]));
    let block = move |x: &[&Tensor]| {
        counter.fetch_add(1, Ordering::Relaxed);
        let hidden = x[0].exp()?;
        *leak.lock().unwrap() = Some(hidden.detach());
        Ok(vec![hidden.sin()?])
    };
    let y = checkpoint(block, &[&x])?;
    // Only a tensor that nothing else holds can be written.
    inner.lock().unwrap().take().unwrap().fill(0.0)?;
    assert_close(&grad(&y[0], &[&x])?, &[(x.exp()?.cos()? * x.exp())?]);
    assert_eq!(calls.load(Ordering::Relaxed), 2);
    Ok(())
}

#[test]
fn a_checkpoint_may_take_derivatives_and_chain_deeply() -> Result<()> {
    let slope = |x: &[&Tensor]| {
        let time = leaf(&[0.4, 0.8]);
        grad_tracked(&total(&time.mul(x[0])?.sin()?)?, &[&time])
    };
    gradcheck(|x| checkpoint(slope, x), &[&leaf(&[1.0, 2.0])])?;
    assert_eq!(backward(&total(&checkpoint(slope, &[&leaf(&[1.0])])?[0])?)?.len(), 2);

    let chain = || -> Result<f64> {
        let x = leaf(&[1.0]);
        let mut y = x.clone();
        for _ in 0..20_000 {
            y = checkpoint(move |_| Ok(vec![y.neg()?]), &[])?.remove(0);
        }
        grad(&y, &[&x])?[0].item()
    };
    assert_eq!(std::thread::Builder::new().stack_size(256 << 10).spawn(chain).unwrap().join().unwrap()?, 1.0);
    Ok(())
}

#[test]
fn a_checkpoint_that_changes_its_mind_is_an_error() -> Result<()> {
    let (x, other, generator) = (leaf(&[1.0]), leaf(&[2.0]), Generator::new(3));
    let variants: [Block; 3] = [
        Arc::new(move |x| Ok(vec![x[0].dropout(0.5, &generator)?])),
        Arc::new(move |x| Ok(vec![x[0].mul(&other)?])),
        Arc::new(|x| Ok(vec![x[0].unsqueeze(0)?])),
    ];
    for (variant, first) in variants.iter().flat_map(|variant| [(variant.clone(), true), (variant.clone(), false)]) {
        let mode = AtomicBool::new(first);
        let block =
            move |x: &[&Tensor]| if mode.fetch_not(Ordering::Relaxed) { variant(x) } else { Ok(vec![x[0].neg()?]) };
        assert_eq!(grad(&checkpoint(block, &[&x])?[0], &[&x]).unwrap_err().op(), "checkpoint");
    }
    Ok(())
}

/// `x³` from raw values, with the given rule.
struct Cube(fn(&CustomBackward) -> Result<Vec<Option<Tensor>>>);

impl CustomOp for Cube {
    fn name(&self) -> &'static str {
        "cube"
    }

    fn forward(&self, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        Ok(vec![Tensor::from_vec(inputs[0].shape(), inputs[0].to_vec_f64()?.iter().map(|x| x * x * x).collect())?])
    }

    fn backward(&self, cx: &CustomBackward) -> Result<Vec<Option<Tensor>>> {
        self.0(cx)
    }
}

fn alone(gradient: Result<Tensor>) -> Result<Vec<Option<Tensor>>> {
    Ok(vec![Some(gradient?)])
}

#[test]
fn a_rule_in_tensor_ops_gives_every_derivative() -> Result<()> {
    let cube = |x: &[&Tensor]| apply_custom(Cube(|cx| alone(3.0 * &cx.outputs[0] / &cx.inputs[0] * &cx.grads[0])), x);
    let x = leaf(&[2.0, -1.0]);
    gradcheck(cube, &[&x])?;
    assert_close(&jvp(cube, &[&x], &[&leaf(&[1.0, 10.0])])?.1, &[leaf(&[12.0, 30.0])]);
    assert_close(&[hessian(|x| total(&cube(&[x])?[0]), &x)?], &[leaf(&[12.0, 0.0, 0.0, -6.0])]);
    Ok(())
}

#[test]
fn a_rule_holds_inside_and_around_compiled_code() -> Result<()> {
    struct Reversed;
    impl CustomOp for Reversed {
        fn name(&self) -> &'static str {
            "reversed"
        }
        fn forward(&self, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
            Ok(vec![inputs[0].clone()])
        }
        fn backward(&self, cx: &CustomBackward) -> Result<Vec<Option<Tensor>>> {
            alone(-&cx.grads[0])
        }
    }
    let block: Block = Arc::new(|x| Ok(vec![apply_custom(Reversed, x)?[0].square()?]));
    let slope = |block: Block| -> Block { Arc::new(move |x| Ok(gannet::vjp(&*block, x, x)?.1)) };
    let rate = |block: Block| -> Block { Arc::new(move |x| Ok(jvp(&*block, x, x)?.1)) };
    for derivative in [slope, rate] {
        for inner in [block.clone(), compiled(block.clone()), compiled(checkpointed(block.clone()))] {
            for function in [derivative(inner.clone()), compiled(derivative(inner))] {
                assert_close(&function(&[&leaf(&[3.0]).detach()])?, &[leaf(&[-18.0])]);
            }
        }
    }
    Ok(())
}

#[test]
fn any_other_rule_gives_first_derivatives_and_refuses_the_rest() -> Result<()> {
    let rules: [fn(&CustomBackward) -> _; 3] = [
        |cx| alone(&cx.grads[0] * (3.0 * cx.inputs[0].detach().item::<f64>()?.powi(2))),
        |cx| no_grad(|| alone(3.0 * cx.inputs[0].square()? * &cx.grads[0])),
        |cx| {
            let x = cx.inputs[0].detach().with_requires_grad();
            alone(Ok(grad(&(x.pow_scalar(3.0) * &cx.grads[0])?, &[&x])?.remove(0)))
        },
    ];
    for rule in rules {
        let (x, cube) = (leaf(&[2.0]), |x: &[&Tensor]| apply_custom(Cube(rule), x));
        let slope = grad_tracked(&cube(&[&x])?[0], &[&x])?;
        assert_close(&slope, &[leaf(&[12.0])]);
        for error in [grad(&slope[0], &[&x]).unwrap_err(), jvp(cube, &[&x], &[&x]).unwrap_err()] {
            assert_eq!((error.op(), error.kind()), ("cube", ErrorKind::Gradient));
        }
    }
    Ok(())
}

#[test]
fn a_wrong_custom_op_is_named() -> Result<()> {
    let x = leaf(&[2.0]);
    let failure = |op| grad(&apply_custom(op, &[&x]).unwrap()[0], &[&x]).unwrap_err().to_string();
    assert_eq!(failure(Cube(|_| Ok(vec![]))), "cube: its backward gave 0 gradients for 1 inputs");
    assert_eq!(failure(Cube(|cx| alone(total(&cx.grads[0])))), "cube: gradient 0 is [], but its input is [1]");
    let narrow = Cube(|cx| alone(cx.grads[0].cast(Dtype::F32)));
    assert_eq!(failure(narrow), "cube: gradient 0 is f32, but its input is f64; use cast");

    struct Hiding(Var);
    impl CustomOp for Hiding {
        fn name(&self) -> &'static str {
            "hiding"
        }
        fn forward(&self, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
            Ok(vec![inputs[0].mul(&self.0.get())?])
        }
        fn backward(&self, cx: &CustomBackward) -> Result<Vec<Option<Tensor>>> {
            alone(cx.grads[0].mul(&self.0.get()))
        }
    }
    assert_eq!(apply_custom(Hiding(Var::new(x.clone())), &[&x]).unwrap_err().kind(), ErrorKind::Gradient);
    Ok(())
}

#[test]
fn the_first_nan_is_traced_to_its_line() -> Result<()> {
    #[track_caller]
    fn assert_blames<T: std::fmt::Debug>(result: Result<T>, op: &str, line: u32) {
        let error = result.unwrap_err();
        assert!(error.op() == op && error.message().contains(&format!("{}:{line}:", file!())), "{error}");
    }
    let (x, infinite) = (leaf(&[-1.0, 0.0]), leaf(&[f64::INFINITY]));
    assert_blames(with_nan_check(|| x.exp()?.add(&gannet::log(&x)?)), "log", line!());
    assert_blames(with_nan_check(|| &infinite - &infinite), "sub", line!());
    let not_a_number = x.log()?;
    with_nan_check(|| not_a_number.exp()?.add(&x))?;

    // The value is 0, but the slopes that meet at `x` are infinite and opposite.
    let (root, line) = (|x: &Tensor| Ok(vec![(x.sqrt()? - x.sqrt()?)?]), line!());
    let zero = leaf(&[0.0]);
    for loss in [root(&zero)?, checkpoint(move |x| root(x[0]), &[&zero])?] {
        assert!(grad(&loss[0], &[&zero])?[0].item::<f64>()?.is_nan());
        assert_blames(with_nan_check(|| grad(&loss[0], &[&zero])), "sqrt", line);
    }
    let cube = || apply_custom(Cube(|_| alone(Tensor::full(&[1], f64::NAN, Dtype::F64))), &[&zero]);
    assert_blames(with_nan_check(|| grad(&cube()?[0], &[&zero])), "cube", line!() - 1);
    assert_blames(with_nan_check(|| compile(|x| Ok(vec![x[0].exp()?.neg()?.log()?])).call(&[&x])), "log", line!());
    Ok(())
}
