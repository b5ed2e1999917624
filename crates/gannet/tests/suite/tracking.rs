//! No gradient is lost without a word.

use gannet::nn::{Linear, Module};
use gannet::optim::Lbfgs;
use gannet::*;

use crate::modules::values;

#[track_caller]
pub fn assert_says<T: std::fmt::Debug>(outcome: Result<T>, words: &str) {
    let error = outcome.unwrap_err();
    assert!(error.message().contains(words), "{error} lacks {words}");
}

fn slope(y: &Tensor, x: &Tensor) -> Result<Tensor> {
    Ok(grad(y, &[x])?.remove(0))
}

#[test]
fn what_leaves_a_value_alone_leaves_its_gradients() -> Result<()> {
    let harmless: [fn(&Var) -> Result<()>; 6] = [
        |var| {
            var.freeze();
            var.get();
            var.unfreeze();
            Ok(())
        },
        |var| var.set(&Tensor::zeros(&[2], Dtype::F64)?).map(|()| panic!("a shape was accepted")).or(Ok(())),
        |var| var.set(&Tensor::scalar(1f32)?).map(|()| panic!("a dtype was accepted")).or(Ok(())),
        |var| var.to_device(Device::Cpu),
        |var| var.to_dtype(Dtype::F64),
        |var| Sgd::new(var, 0.1)?.apply(vec![Some(Tensor::scalar(1f32)?)]).map(|()| panic!("it stepped")).or(Ok(())),
    ];
    for (number, touch) in harmless.into_iter().enumerate() {
        let weight = Var::new(Tensor::scalar(3.0)?);
        let loss = weight.get().square()?;
        touch(&weight)?;
        assert_eq!(values(&slope(&loss, &weight.get())?), [6.0], "{number}");
        // Only the slot holds the leaf now.
        drop((backward(&loss)?, loss));
        touch(&weight)?;
        assert_eq!(weight.get().grad().as_ref().map(values), Some(vec![6.0]), "{number}");
    }
    Ok(())
}

#[test]
fn an_untracked_loss_is_an_error_that_names_grad_tracked() -> Result<()> {
    let x = Tensor::scalar(3.0)?.with_requires_grad();
    let of_cube = |x: &Tensor| slope(&x.pow_scalar(3.0)?, x);
    let as_list = |x: &[&Tensor]| Ok(vec![of_cube(x[0])?]);
    assert_says(slope(&of_cube(&x)?, &x), "grad_tracked");
    assert_says(slope(&no_grad(|| x.square())?, &x), "no_grad");
    assert_says(grad_tracked(&x.detach(), &[&x]), "grad_tracked");
    assert_says(jacobian(of_cube, &x), "grad_tracked");
    assert_says(hessian(of_cube, &x), "grad_tracked");
    assert_says(vjp(as_list, &[&x], &[&x]), "grad_tracked");
    assert_says(jvp(as_list, &[&x], &[&x]), "grad_tracked");
    assert_says(compile(|x| grad(&of_cube(x[0])?, x)).call(&[&x]), "grad_tracked");
    assert_says(vmap(|x| grad(&of_cube(x[0])?, x), &[&x.unsqueeze(0)?], &[Some(0)]), "grad_tracked");
    Ok(())
}

#[test]
fn a_tracked_gradient_can_always_be_differentiated_again() -> Result<()> {
    let x = Tensor::scalar(3.0)?.with_requires_grad();
    let derivatives = |x: &[&Tensor]| {
        let mut found = vec![x[0].square()?];
        for order in 0..5 {
            found.extend(grad_tracked(&found[order], x)?);
        }
        Ok(vec![stack(&found.iter().collect::<Vec<_>>(), 0)?])
    };
    let mapped = vmap(derivatives, &[&x.unsqueeze(0)?], &[Some(0)])?;
    for found in [derivatives(&[&x])?, compile(derivatives).call(&[&x])?, mapped] {
        assert_eq!(values(&found[0]), [9.0, 6.0, 2.0, 0.0, 0.0, 0.0]);
    }
    let unrelated = Tensor::scalar(1.0)?.with_requires_grad();
    assert_eq!(values(&slope(&grad_tracked(&unrelated, &[&x])?[0], &x)?), [0.0]);
    assert_eq!(values(&hessian(|x| x.mul_scalar(2.0), &x)?), [0.0]);
    Ok(())
}

#[test]
fn the_gradient_for_a_value_that_the_loss_never_saw_is_an_error() -> Result<()> {
    let weight = Var::new(Tensor::scalar(3.0)?);
    let (old, loss) = (weight.get(), weight.get().square()?);
    weight.set(&Tensor::scalar(4.0)?)?;
    assert_says(slope(&loss, &weight.get()), "an earlier value of the Var");
    assert_eq!(values(&slope(&loss, &old)?), [6.0]);
    Ok(())
}

#[test]
fn state_carried_across_steps_must_be_detached() -> Result<()> {
    let cell = Linear::new(4, 4, &Generator::new(0))?;
    let optimizer = Sgd::options(0.1).accumulating(true).build(&cell)?;
    let advance = |state: &Tensor| {
        let next = cell.forward(state)?.tanh()?;
        optimizer.step(next.square()?.sum(None, false)?).map(|_| next)
    };
    let carried = advance(&randn_f32(&[1, 4], 0)?)?;
    let loss = || cell.forward(&carried)?.sum(None, false);
    let (before, layer) = (values(&cell.weight.get()), cell.clone());
    assert_says(advance(&carried), "detach");
    assert_says(optimizer.accumulate(loss()?), "detach");
    assert_says(Lbfgs::new(&cell)?.step(loss), "detach");
    assert_says(advance(&checkpoint(move |x| Ok(vec![layer.forward(x[0])?]), &[&carried])?[0]), "detach");
    assert_says(compile(|x| Ok(vec![advance(x[0])?])).call(&[&carried]), "detach");
    assert_says(compile(|x| Ok(vec![advance(&advance(x[0])?)?])).call(&[&carried.detach()]), "detach");
    assert_eq!(values(&cell.weight.get()), before);
    advance(&carried.detach())?;

    // Old values of another optimiser's parameters are no fault, as when two networks take turns.
    let head = Linear::new(4, 1, &Generator::new(1))?;
    Sgd::new(&head, 0.1)?.step(head.forward(&carried)?).map(drop)
}
