//! Code that spells out attention, a norm or GELU is planned as one kernel, and means the same.

use gannet::*;

use crate::programs::assert_close;

type Function = fn(&[&Tensor]) -> Result<Tensor>;

fn centred(x: &Tensor) -> Result<Tensor> {
    x.sub(&x.mean(Some(&[-1]), true)?)
}

fn scores(x: &Tensor) -> Result<Tensor> {
    x.matmul(&x.sin()?.t()?)?.div_scalar(2.0)
}

fn gate(x: &Tensor) -> Result<Tensor> {
    x.div_scalar(2f64.sqrt())?.erf()?.add_scalar(1.0)
}

/// The plan of `function` with its gradients, once those and its values have been compared with eager code's.
fn checked_plan(function: Function) -> Result<String> {
    let generator = Generator::new(0);
    let inputs = [&[2, 3, 5, 4][..], &[4], &[5, 5]].map(|shape| generator.normal(shape, 0.0, 1.0, Dtype::F64).unwrap());
    let with_slopes = |x: &[&Tensor]| {
        let (mut values, slopes) = vjp(|x| Ok(vec![function(x)?.sin()?]), x, &[&x[0].cos()?])?;
        values.extend(slopes);
        Ok(values)
    };
    let (compiled, inputs) = (compile(with_slopes), inputs.each_ref());
    assert_close(&compiled.call(&inputs)?, &with_slopes(&inputs)?, 0)?;
    let mapped = |x: &[&Tensor]| vmap(|x| Ok(vec![function(x)?]), x, &[None, Some(0), None]);
    let gains = [inputs[0], &inputs[0].select(0, 0)?.select(0, 0)?, inputs[2]];
    assert_close(&compile(mapped).call(&gains)?, &mapped(&gains)?, 1)?;
    Ok(compiled.plan(&inputs)?.to_string())
}

#[test]
fn spelled_out_forms_become_one_kernel_each_way() -> Result<()> {
    let forms: [(&str, Function); 8] = [
        ("layer_norm", |x| {
            centred(x[0])?.div(&x[0].variance(Some(&[-1]), true)?.add_scalar(1e-5)?.sqrt()?)?.mul(x[1])?.add(x[1])
        }),
        ("layer_norm", |x| {
            centred(x[0])?.mul(&centred(x[0])?.square()?.mean(Some(&[-1]), true)?.add_scalar(1e-5)?.rsqrt()?)
        }),
        ("rms_norm", |x| {
            x[1].mul(&x[0].mul(&x[0].pow_scalar(2.0)?.mean(Some(&[-1]), true)?.add_scalar(1e-6)?.pow_scalar(-0.5)?)?)
        }),
        ("gelu_erf", |x| x[0].mul_scalar(0.5)?.mul(&gate(x[0])?)),
        ("gelu", |x| {
            let inner = x[0]
                .add(&x[0].pow_scalar(3.0)?.mul_scalar(0.044715)?)?
                .mul_scalar(std::f64::consts::FRAC_2_PI.sqrt())?;
            x[0].mul(&inner.tanh()?.add_scalar(1.0)?)?.mul_scalar(0.5)
        }),
        ("attention", |x| scores(x[0])?.softmax(-1)?.matmul(x[0])),
        ("attention", |x| scores(x[0])?.add(x[2])?.softmax(-1)?.matmul(x[0])),
        ("attention", |x| {
            let later = Tensor::ones(&[5, 5], Dtype::Bool)?.triu(1)?;
            scores(x[0])?.mask_fill(&later, f64::NEG_INFINITY)?.softmax(-1)?.matmul(x[0])
        }),
    ];
    for (index, (kernel, function)) in forms.into_iter().enumerate() {
        let plan = checked_plan(function)?;
        assert!(
            plan.contains(kernel) && !["sqrt", " erf(", "tanh"].iter().any(|part| plan.contains(part)),
            "{index}: {plan}"
        );
    }
    Ok(())
}

#[test]
fn forms_that_only_look_alike_keep_their_meaning() -> Result<()> {
    let forms: [(&str, Function); 6] = [
        ("layer_norm", |x| centred(x[0])?.div(&x[0].variance(Some(&[-2]), true)?.add_scalar(1e-5)?.sqrt()?)),
        ("rms_norm", |x| x[0].mul(&x[0].detach().square()?.mean(Some(&[-1]), true)?.add_scalar(1e-6)?.rsqrt()?)),
        ("rms_norm", |x| x[0].mul(&x[0].square()?.sum(Some(&[-1]), true)?.div_scalar(3.0)?.add_scalar(1e-6)?.rsqrt()?)),
        ("gelu", |x| x[0].mul_scalar(0.5)?.mul(&gate(x[0])?.detach())),
        ("gelu", |x| x[0].mul_scalar(0.5)?.mul(&x[0].div_scalar(2.000001f64.sqrt())?.erf()?.add_scalar(1.0)?)),
        ("attention", |x| scores(x[0])?.softmax(-2)?.matmul(x[0])),
    ];
    for (index, (kernel, function)) in forms.into_iter().enumerate() {
        assert!(!checked_plan(function)?.contains(kernel), "{index}");
    }
    Ok(())
}

#[test]
fn a_step_that_a_rewrite_would_skip_still_has_its_gradient() -> Result<()> {
    let x = Generator::new(0).normal(&[5, 4], 0.0, 1.0, Dtype::F64)?.with_requires_grad();
    let attend = |x: &[&Tensor]| {
        let weights = scores(x[0])?.softmax(-1)?;
        Ok(vec![weights.matmul(x[0])?.square()?.sum(None, false)?, weights])
    };
    let saliency = |both: Vec<Tensor>| grad(&both[0], &[&both[1]]);
    let expected = saliency(attend(&[&x])?)?;
    assert_close(&compile(|x| saliency(attend(x)?)).call(&[&x])?, &expected, 0)?;
    assert_close(&saliency(compile(attend).call(&[&x])?)?, &expected, 1)
}
