//! Exported files: names, state, external data, refusals, and the stored format.

use std::fs;

use conformance::evaluate::refs;
use gannet::graph::{Executor, Graph};
use gannet::nn::{Dropout, Linear, Module};
use gannet::onnx::{Export, LoadOptions, Model, Trainable};
use gannet::*;
use tempfile::TempDir;

use crate::export::same;
use crate::point::Check;

fn reloaded(export: &Export) -> Result<Model> {
    Model::from_bytes(&export.to_bytes()?, LoadOptions::default())
}

fn ports(model: &Model) -> Vec<String> {
    model.inputs().iter().chain(model.outputs()).map(ToString::to_string).collect()
}

#[test]
fn a_graph_is_saved_with_its_named_dimensions_and_gradients() -> Check {
    let mut graph = Graph::new();
    let (x, w) = (graph.input_node(vec![1, 3]), graph.input_node(vec![3, 2]));
    graph.name_dimension(x, 0, "batch")?;
    let product = graph.matmul(x, w)?;
    let loss = graph.call("loss", &[product], |v| v[0].square()?.mean(None, false))?;
    let (gradient, constant) = (graph.gradients(loss, &[w])?[0], graph.constant(&randn_f32(&[2], 2)?));
    [product, gradient, w, constant].into_iter().try_for_each(|id| graph.set_output_node(id))?;

    let model = reloaded(&Export::graph(&graph).input_names(&["x", "value_2"]))?;
    assert_eq!(
        ports(&model)[..4],
        ["x: float [batch, 3]", "value_2: float [3, 2]", "output_0: float [batch, 2]", "output_1: float [3, 2]"]
    );
    let inputs = [randn_f32(&[10, 3], 0)?, randn_f32(&[3, 2], 1)?];
    let run = |graph: &Graph| {
        let outputs =
            Executor::default().execute(graph, graph.inputs().iter().copied().zip(inputs.clone()).collect())?;
        Result::<_>::Ok(graph.ordered_outputs().iter().map(|id| outputs[id].clone()).collect::<Vec<_>>())
    };
    same(&run(&model.to_graph(&[])?)?, &run(&graph)?, 1e-6)?;
    // An imported model exports again, and as the same bytes each time.
    let again = model.export(&refs(&inputs));
    assert!(ports(&reloaded(&again)?) == ports(&model) && again.to_bytes()? == again.to_bytes()?);
    same(&reloaded(&again)?.call(&refs(&inputs))?, &run(&graph)?, 1e-6)
}

#[test]
fn a_dimension_that_cannot_stay_open_can_be_fixed() -> Result<()> {
    let x = randn_f32(&[4, 4], 0)?;
    let unrolled = |x: &[&Tensor]| {
        let rows = x[0].add(x[1])?.add(x[2])?;
        Ok(vec![
            (1..rows.dim(1)?.known().unwrap_or_else(|| rows.shape()[1]) as isize)
                .try_fold(rows.select(1, 0)?, |state, at| state.tanh()? + rows.select(1, at)?)?,
        ])
    };
    let named = |export, input: usize| {
        Export::name_dimension(export, input, 0, &format!("n{input}")).name_dimension(input, 1, "time")
    };
    let export = (0..3).fold(Export::function(unrolled, &[&x; 3]), named);
    assert!(export.to_bytes().is_err());
    assert_eq!(
        ports(&reloaded(&export.fix_dimension("time"))?)[2..],
        ["input_2: float [n2, 4]", "output_0: float [?]"]
    );
    Ok(())
}

#[test]
fn an_imported_model_is_fine_tuned_and_exported_with_the_same_parameters() -> Check {
    let (folder, x, shift) = (TempDir::new()?, randn_f32(&[4, 3], 0)?, randn_f32(&[2], 1)?);
    let (path, layer) = (folder.path().join("model.onnx"), Linear::new(3, 2, &Generator::new(0))?);
    let export = Export::function(|x| Ok(vec![layer.forward(x[0])?.add(&shift)?]), &[&x]);
    export.weight_names(&layer).name_dimension(0, 0, "batch").save(&path)?;

    let model = Trainable::load(&path)?;
    let before = model.call(&[&x])?;
    Sgd::new(&model, 0.1)?.step(before[0].square()?.sum(None, false)?)?;
    model.export(&[&x]).save(&path)?;
    let (tuned, other) = (Trainable::load(&path)?, randn_f32(&[9, 3], 2)?);
    assert_eq!(tuned.named_parameters().iter().map(|(name, _)| name).collect::<Vec<_>>(), ["weight", "bias"]);
    assert!(same(&tuned.call(&[&x])?, &before, 1e-3).is_err());
    same(&tuned.call(&[&other])?, &model.call(&[&other])?, 1e-6)
}

#[test]
fn large_weights_go_beside_the_model_and_a_failure_leaves_the_old_ones() -> Check {
    let (folder, x) = (TempDir::new()?, randn_f32(&[2, 30], 0)?);
    let (path, files) = (folder.path().join("model.onnx"), || fs::read_dir(&folder).map(Iterator::count));
    let layers = [Linear::new(30, 40, &Generator::new(0))?, Linear::new(40, 50, &Generator::new(1))?];
    let forward = |x: &[&Tensor]| Ok(vec![layers[1].forward(&layers[0].forward(x[0])?)?]);
    let split = Export::function(forward, &[&x]).external_above(2000);
    let loads_as_it_is = || same(&Model::load(&path)?.call(&[&x])?, &forward(&[&x])?, 0.0);
    // The same weights get the same file.
    for (scale, count) in [(1.0, 2), (1.0, 2), (2.0, 3)] {
        layers[0].weight.set(&layers[0].weight.get().mul_scalar(scale)?)?;
        split.save(&path)?;
        assert!(files()? == count && fs::metadata(&path)?.len() < 2000);
        loads_as_it_is()?;
    }
    assert!(split.to_bytes().is_err());
    assert!(Export::function(|x| x[0].nonzero().map(|y| vec![y]), &[&x]).save(&path).is_err());
    loads_as_it_is()?;

    // The weights can be written here, and the model cannot.
    fs::create_dir(folder.path().join("folder"))?;
    assert!(split.save(folder.path().join("folder")).is_err() && files()? == 4);
    Export::function(forward, &[&x]).save(&path)?;
    assert_eq!(files()?, 4);
    loads_as_it_is()
}

#[test]
fn a_copy_of_a_model_keeps_its_weights_through_later_saves() -> Check {
    let (folder, x) = (TempDir::new()?, randn_f32(&[2, 64], 0)?);
    let (last, mut copies) = (folder.path().join("last.onnx"), Vec::new());
    for (seed, largest) in [(0, 0), (1, 0), (0, 0), (2, usize::MAX)] {
        let layer = Linear::new(64, 64, &Generator::new(seed))?;
        Export::function(|x| Ok(vec![layer.forward(x[0])?]), &[&x]).external_above(largest).save(&last)?;
        let copy = folder.path().join(format!("{}.onnx", copies.len()));
        fs::copy(&last, &copy)?;
        copies.push((copy, layer.forward(&x)?));
    }
    copies.into_iter().try_for_each(|(copy, y)| same(&Model::load(copy)?.call(&[&x])?, &[y], 1e-5))
}

struct Doubled;

impl CustomOp for Doubled {
    fn name(&self) -> &'static str {
        "doubled"
    }

    fn forward(&self, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        Ok(vec![inputs[0].mul_scalar(2.0)?])
    }

    fn backward(&self, cx: &CustomBackward) -> Result<Vec<Option<Tensor>>> {
        Ok(vec![Some(cx.grads[0].clone())])
    }
}

#[test]
fn what_a_file_cannot_hold_is_refused_with_its_cause() -> Result<()> {
    let (x, dropout) = (randn_f32(&[6, 3], 0)?, Dropout::new(0.5, &Generator::new(0))?);
    let of = |f: fn(&Tensor) -> Result<Tensor>| Export::function(move |x| Ok(vec![f(x[0])?]), &[&x]);
    let open = |f| of(f).name_dimension(0, 0, "n");
    let drops = || Export::function(|x| Ok(vec![dropout.forward(x[0])?]), &[&x]);
    let custom = |x: &[&Tensor]| apply_custom(Doubled, &[x[0]]);
    for (export, cause) in [
        (Export::function(custom, &[&x]), "doubled is a custom op"),
        (Export::function(|x| vmap(custom, &[x[0]], &[Some(0)]), &[&x]), "doubled is a custom op"),
        (drops(), "call eval"),
        (of(|x| x.nonzero()), "depends on values"),
        (Export::function(|_| Ok(Vec::new()), &[&x]), "no outputs"),
        (of(Tensor::exp).input_names(&["a", "b"]), "1 inputs, but 2 names"),
        (of(Tensor::exp).output_names(&["input_0"]), "given twice"),
        (of(Tensor::exp).name_dimension(0, 2, "n"), "no axis 2"),
        (open(Tensor::exp).name_dimension(0, 1, "n"), "the lengths 6 and 3"),
        (open(|x| x.reshape(&[18])), "3 * n cannot stay open"),
        (
            open(|x| if x.shape()[0] > 6 { x.exp() } else { x.sin() }),
            concat!("[n, 3] cannot stay open, because the code at ", file!()),
        ),
        (open(|x| x.mul_scalar((x.shape()[0] as f64).ln())), "use `dim`"),
        (open(|x| x.unsqueeze(0)?.adaptive_avg_pool2d([4, 2])), concat!("adaptive_avg_pool2d at ", file!())),
    ] {
        let error = export.to_bytes().map(drop).expect_err(cause).to_string();
        assert!(error.contains(cause), "{error}");
    }
    dropout.eval();
    drops().to_bytes().map(drop)
}

/// It uses every operator of version 1 of the `gannet` domain.
fn own_operators(inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
    let (x, generator) = (&inputs[0].with_requires_grad(), Generator::new(0));
    let unary = [
        Tensor::exp2,
        Tensor::expm1,
        Tensor::log2,
        Tensor::log10,
        Tensor::log1p,
        Tensor::sinpi,
        Tensor::rcbrt,
        Tensor::saturate,
        Tensor::gelu,
        Tensor::gelu_erf,
        Tensor::erfc,
        Tensor::erfcx,
        Tensor::erfinv,
        Tensor::erfcinv,
        Tensor::norm_cdf,
        Tensor::log_norm_cdf,
        Tensor::inv_norm_cdf,
        Tensor::gamma,
        Tensor::log_gamma,
        Tensor::digamma,
        Tensor::j0,
        Tensor::j1,
        Tensor::y0,
        Tensor::y1,
        Tensor::i0e,
        Tensor::i1e,
    ];
    let (y, rows) = (&x.flip(&[0])?, &x.reshape(&[1, 3, 1])?);
    let mut results = unary.iter().map(|f| f(x)).collect::<Result<Vec<_>>>()?;
    results.extend([x.atan2(y)?, x.hypot(y)?, x.frexp()?.0, x.jn(3)?, x.yn(2)?, x.gammainc(y)?, x.gammaincc(y)?]);
    results.extend([x.betainc(y, x)?, x.cumprod(0)?, x.logcumsumexp(0)?, rows.gated_scan(rows)?.flatten()?]);
    let gradient = grad(&Tensor::stack(&refs(&results), 0)?.sum(None, false)?, &[x])?;
    generator.state().set(inputs[1])?;
    results.extend([x.dropout(0.5, &generator)?, generator.truncated_normal(&[3], 1.0, 2.0, 0.0, 2.0, Dtype::F64)?]);
    let draws = [generator.categorical(x)?, generator.permutation(5)?, generator.integers(&[2], -9, 9)?];
    Ok([vec![Tensor::stack(&refs(&results), 0)?], gradient, draws.into()].concat())
}

/// The file stands for those that users have stored, so it must never be written anew.
#[test]
fn a_file_of_version_1_loads_and_means_the_same() -> Check {
    let inputs = [Tensor::from_slice(&[3], &[0.3, 0.55, 0.8])?, Tensor::from_slice(&[2], &[7i64, 1])?];
    let path = crate::in_repository("conformance/tests/suite/version-1.onnx");
    same(&Model::load(path)?.call(&refs(&inputs))?, &own_operators(&refs(&inputs))?, 1e-12)?;
    let today = reloaded(&Export::function(own_operators, &refs(&inputs)))?;
    same(&today.call(&refs(&inputs))?, &own_operators(&refs(&inputs))?, 1e-12)
}
