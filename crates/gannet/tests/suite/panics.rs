//! A panic in the user's code reaches its caller, or becomes an error, and leaves the library as it was.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use gannet::data::{Loader, LoaderOptions};
use gannet::graph::{Executor, Graph, Kernel, KernelRegistry, OpKind};
use gannet::nn::{Linear, mixed_precision};
use gannet::optim::{Lbfgs, Schedule};
use gannet::*;
use gannet_kernels::settings::with_threads;

use crate::modules::values;

/// Panics the first time that it is touched. Clones share that one panic.
#[derive(Clone, Default)]
struct Fuse(Arc<AtomicBool>);

struct Blown;

impl Fuse {
    fn touch(&self) {
        if !self.0.swap(true, Ordering::Relaxed) {
            std::panic::panic_any(Blown);
        }
    }
}

#[track_caller]
fn assert_blows<T>(name: &str, f: impl FnOnce() -> T) {
    assert!(catch_unwind(AssertUnwindSafe(f)).is_err_and(|panic| panic.is::<Blown>()), "{name}");
}

/// Checks that no mode is left on, and that the pool works.
fn assert_unharmed(name: &str) -> Result<()> {
    assert!(!modes().contains(&true), "{name}: {:?}", modes());
    let layer = Linear::new(1, 1, &Generator::new(0))?.without_bias();
    let x = from_slice_f32(&[1.001], &[1, 1])?;
    let y = layer.forward(&x)?;
    assert_eq!(values(&y), values(&x.mul(&layer.weight.get())?), "{name}");
    assert_eq!(values(&grad(&y, &[&layer.weight.get()])?[0]), values(&x), "{name}");
    let total = with_threads(3, || ones(&[1 << 20], Dtype::F32)?.sum(None, false))?;
    assert_eq!(values(&total), [f64::from(1 << 20)], "{name}");
    Ok(())
}

fn modes() -> [bool; 4] {
    use gannet_core::{ir, profile};
    [ir::is_tracing(), ir::is_intercepted(), ir::checks_nan(), profile::is_active()]
}

/// The identity, which touches a fuse in one of its passes.
struct Fragile {
    fuse: Fuse,
    in_backward: bool,
}

impl CustomOp for Fragile {
    fn name(&self) -> &'static str {
        "fragile"
    }

    fn forward(&self, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        if !self.in_backward {
            self.fuse.touch();
        }
        Ok(vec![inputs[0].copy()?])
    }

    fn backward(&self, cx: &CustomBackward) -> Result<Vec<Option<Tensor>>> {
        self.fuse.touch();
        Ok(vec![Some(cx.grads[0].clone())])
    }
}

type Body = Arc<dyn Fn(&Tensor) -> Result<Tensor> + Send + Sync>;
type Scope = fn(Body, &Tensor) -> Result<Tensor>;

const SCOPES: &[(&str, Scope)] = &[
    ("eager", |f, x| f(x)),
    ("no_grad", |f, x| no_grad(|| f(x))),
    ("with_nan_check", |f, x| with_nan_check(|| f(x))),
    ("with_default_device", |f, x| with_default_device(Device::Cpu, || f(x))),
    ("mixed_precision", |f, x| mixed_precision(Dtype::BF16, || f(x))),
    ("profile", |f, x| profile(|| f(x)).0),
    ("compile", |f, x| Ok(compile(|x| Ok(vec![f(x[0])?])).call(&[x])?.remove(0))),
    ("vmap", |f, x| Ok(vmap(|x| Ok(vec![f(x[0])?]), &[x], &[Some(0)])?.remove(0))),
    ("checkpoint", |f, x| Ok(checkpoint(move |x| Ok(vec![f(x[0])?]), &[x])?.remove(0))),
    ("vjp", |f, x| Ok(vjp(|x| Ok(vec![f(x[0])?]), &[x], &[x])?.0.remove(0))),
    ("jvp", |f, x| Ok(jvp(|x| Ok(vec![f(x[0])?]), &[x], &[x])?.0.remove(0))),
    ("hessian", |f, x| hessian(|x| f(x)?.sum(None, false), x).and_then(|_| f(x))),
    ("Graph::call", |f, x| {
        let mut graph = Graph::new();
        let input = graph.typed_input(x.shape().into(), x.dtype());
        let output = graph.call("body", &[input], move |x| f(x[0]))?;
        graph.set_output_node(output)?;
        Ok(Executor::default().execute(&graph, vec![(input, x.clone())])?[&output].clone())
    }),
];

#[test]
fn every_scope_is_closed_after_a_panic_in_a_custom_op() -> Result<()> {
    let x = from_slice_f32(&[1.0, 2.0], &[2])?;
    for (&(name, scope), in_backward) in SCOPES.iter().flat_map(|scope| [(scope, false), (scope, true)]) {
        let (fuse, weight) = (Fuse::default(), Var::new(Tensor::scalar(3f32)?));
        let slope: Body = Arc::new(move |x| {
            let fragile = |x: &[&Tensor]| apply_custom(Fragile { fuse: fuse.clone(), in_backward }, x);
            Ok(vjp(fragile, &[x], &[&x.mul(&weight.get())?])?.1.remove(0))
        });
        assert_blows(name, || scope(slope.clone(), &x));
        assert_unharmed(name)?;
        assert_eq!(values(&scope(slope, &x)?), [3.0, 6.0], "{name}");
    }
    Ok(())
}

#[test]
fn a_backward_pass_that_panics_adds_nothing_and_can_run_again() -> Result<()> {
    let (x, fuse) = (Tensor::scalar(3f32)?.with_requires_grad(), Fuse::default());
    let fragile = move |x: &[&Tensor]| apply_custom(Fragile { fuse: fuse.clone(), in_backward: true }, x);
    let loss = checkpoint(fragile, &[&x])?[0].mul(&x)?;
    assert_blows("backward", || backward(&loss));
    assert!(x.grad().is_none());
    assert_eq!(values(&backward(&loss)?[0].1), [6.0]);

    // The second run of a checkpoint replays its `Var`s.
    let (fuse, has_run, count) = (Fuse::default(), AtomicBool::new(false), Var::frozen(Tensor::scalar(0f32)?));
    let counted = count.clone();
    let block = move |x: &[&Tensor]| {
        counted.set(&counted.get().add_scalar(1.0)?)?;
        if has_run.swap(true, Ordering::Relaxed) {
            fuse.touch();
        }
        Ok(vec![x[0].square()?])
    };
    let loss = checkpoint(block, &[&x])?.remove(0);
    assert_blows("checkpoint", || grad(&loss, &[&x]));
    assert_eq!((values(&grad(&loss, &[&x])?[0]), values(&count.get())), (vec![6.0], vec![1.0]));
    assert_unharmed("backward")
}

#[test]
fn a_trace_that_panics_updates_nothing_and_is_made_again() -> Result<()> {
    let (fuse, count) = (Fuse::default(), Var::frozen(Tensor::scalar(0f32)?));
    let step = compile(|_| {
        count.set(&count.get().add_scalar(1.0)?)?;
        fuse.touch();
        Ok(vec![count.get()])
    });
    assert!(std::thread::scope(|scope| scope.spawn(|| step.call(&[])).join()).is_err());
    assert_eq!([values(&step.call(&[])?[0]), values(&step.call(&[])?[0])], [[1.0], [2.0]]);
    Ok(())
}

#[test]
#[cfg(feature = "onnx")]
fn an_export_that_panics_can_be_tried_again() -> Result<()> {
    let (fuse, x) = (Fuse::default(), Tensor::scalar(2f32)?);
    let function = |x: &[&Tensor]| {
        fuse.touch();
        Ok(vec![x[0].neg()?])
    };
    let export = onnx::Export::function(function, &[&x]);
    assert_blows("export", || export.to_bytes());
    assert_eq!(values(&onnx::Model::from_bytes(&export.to_bytes()?, Default::default())?.call(&[&x])?[0]), [-2.0]);
    assert_unharmed("export")
}

#[test]
fn a_profile_holds_nothing_from_one_that_panicked() -> Result<()> {
    let x = ones(&[4], Dtype::F32)?;
    assert_blows("profile", || profile(|| x.exp().map(|_| Fuse::default().touch())));
    let names: Vec<_> = profile(|| x.neg()).1.totals().into_iter().map(|total| total.0).collect();
    assert_eq!(names, ["neg"]);
    Ok(())
}

#[test]
fn a_step_that_panics_leaves_the_parameters() -> Result<()> {
    let (weight, fuse) = (Var::new(Tensor::scalar(4.0)?), Fuse::default());
    let schedule = Schedule::custom(0.25, move |step| {
        fuse.touch();
        step.ones_like()
    });
    let sgd = Sgd::new(&weight, schedule)?;
    assert_blows("schedule", || sgd.step(weight.get().square()?));
    sgd.step(weight.get().square()?)?;
    assert_eq!((values(&weight.get()), sgd.steps()?.item::<i64>()?), (vec![2.0], 1));

    let (lbfgs, fuse) = (Lbfgs::new(&weight)?, Fuse::default());
    let loss = || {
        if weight.get().item::<f64>()? != 2.0 {
            fuse.touch();
        }
        weight.get().square()
    };
    assert_blows("Lbfgs", || lbfgs.step(loss));
    assert_eq!(values(&weight.get()), [2.0]);
    lbfgs.step(loss)?;
    assert!(values(&weight.get())[0].abs() < 1e-6);
    Ok(())
}

#[test]
fn a_loader_goes_on_with_the_batch_that_panicked() -> Result<()> {
    for prefetch in [0, 2] {
        let fuse = Fuse::default();
        let loader =
            Loader::from_fn(3, LoaderOptions::new(1).shuffle(false).prefetch(prefetch), move |examples, _| {
                if examples == [1] {
                    fuse.touch();
                }
                Ok(vec![Tensor::scalar(examples[0] as i64)?])
            })?;
        let next = || loader.next_batch()?[0].item::<i64>();
        assert_eq!(next()?, 0);
        match prefetch {
            0 => assert_blows("Loader", next),
            _ => assert!(next().unwrap_err().message().contains("panicked")),
        }
        assert_eq!([next()?, next()?], [1, 2]);
    }
    Ok(())
}

impl Kernel for Fuse {
    fn compute(&self, inputs: &[&Tensor], output: &mut Tensor) -> Result<()> {
        self.touch();
        output.add_assign(inputs[0])
    }
}

#[test]
fn a_kernel_that_panics_is_an_error_and_its_plan_runs_again() -> Result<()> {
    let (mut graph, mut registry) = (Graph::new(), KernelRegistry::default());
    registry.register(OpKind::ReLU, Box::new(Fuse::default()));
    let input = graph.input_node(vec![1]);
    let output = graph.relu(input)?;
    graph.set_output_node(output)?;
    let (executor, x) = (Executor::new(registry), from_slice_f32(&[-2.0], &[1])?);
    let execute = || executor.execute(&graph, vec![(input, x.clone())]);
    assert!(execute().unwrap_err().to_string().contains("it panicked"));
    assert_eq!(values(&execute()?[&output]), [-2.0]);
    assert_unharmed("Kernel")
}
