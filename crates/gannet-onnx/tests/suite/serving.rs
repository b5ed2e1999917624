//! The interface: inputs, threads, graphs and training.

use gannet_core::autograd::grad;
use gannet_core::{Dtype, Tensor};
use gannet_graph::{Executor, compile};
use gannet_nn::nn::Module;
use gannet_onnx::proto::{Message, ModelProto};
use gannet_onnx::{LoadOptions, Model, Trainable};

use crate::build::{graph, model};
use crate::{assert_close, assert_refused, initializer, normal, tensor, try_load, values};

/// `(x + shift) @ weight`, reshaped to `[length, batch, 2]` by arithmetic on the shape.
fn projection() -> ModelProto {
    let nodes = "s = Shape x; b = Gather s [0]; n = Gather s [1]; target = Concat n b [-1] : axis=0
        a = Add x shift; p = MatMul a weight; y = Reshape p target";
    let mut graph = graph("x:1:batch,length,4 shift:1:length,4", nodes, "y");
    graph.initializer.push(initializer("weight", &normal(&[4, 2], 0)));
    model(graph, 13)
}

fn inputs_and_output(batch: usize, length: usize) -> ([Tensor; 2], Vec<f64>) {
    let (x, shift) = (normal(&[batch, length, 4], 1), normal(&[length, 4], 2));
    let y = x.add(&shift).unwrap().matmul(&normal(&[4, 2], 0)).unwrap();
    ([x, shift], values(&y))
}

#[test]
fn one_model_serves_many_threads_and_shapes() {
    let model = try_load(&projection()).unwrap();
    std::thread::scope(|scope| {
        for thread in 0..8 {
            let model = &model;
            scope.spawn(move || {
                for call in 0..200 {
                    let (batch, length) = (1 + thread % 3, 1 + (7 * call + thread) % 23);
                    let ([x, shift], expected) = inputs_and_output(batch, length);
                    let y = &model.run(&[("shift", &shift), ("x", &x)]).unwrap()["y"];
                    assert_eq!(y.shape(), [length, batch, 2]);
                    assert_close(y, &expected, "the projection");
                }
            });
        }
    });
}

#[test]
fn shape_arithmetic_is_no_step_of_the_plan() {
    let [x, shift] = inputs_and_output(2, 3).0;
    assert_eq!(try_load(&projection()).unwrap().plan(&[&x, &shift]).unwrap().num_steps(), 2);
}

#[test]
fn wrong_inputs_are_named() {
    let (model, [x, shift]) = (try_load(&projection()).unwrap(), inputs_and_output(2, 3).0);
    let (doubles, one_row) = (x.cast(Dtype::F64).unwrap(), normal(&[1, 4], 0));
    assert_refused(model.run(&[("x", &x)]), "missing: shift: float [length, 4]");
    assert_refused(
        model.run(&[("x", &x), ("shif", &shift)]),
        r#"no input "shif"; its inputs are x: float [batch, length, 4]"#,
    );
    assert_refused(model.run(&[("x", &x), ("x", &x)]), r#""x" is given twice"#);
    assert_refused(model.call(&[&x]), "1 inputs were given");
    assert_refused(model.call(&[&doubles, &shift]), r#""x" is f64, but the model takes f32"#);
    assert_refused(model.call(&[&shift, &shift]), r#""x" is [3, 4], but the model takes [batch, length, 4]"#);
    assert_refused(model.call(&[&x, &one_row]), r#""shift" is [1, 4], but "x" makes "length" 3"#);
    let lenient = Model::from_bytes(&projection().encode_to_vec(), LoadOptions::default().check_names(false)).unwrap();
    assert_eq!(lenient.call(&[&x, &one_row]).unwrap()[0].shape(), [3, 2, 2]);
}

#[test]
fn a_model_is_an_ordinary_graph() {
    let model = try_load(&projection()).unwrap();
    assert_refused(model.to_graph(&[("width", 2)]), r#"no input has a dimension named "width""#);
    let mut graph = model.to_graph(&[("length", 5)]).unwrap();
    let (inputs, y) = (graph.inputs().to_vec(), graph.ordered_outputs()[0]);
    assert_eq!(graph.node(y).unwrap().shape, [5, 1, 2]);
    let total = graph.call("total", &[y], |y| y[0].sum(None, false)).unwrap();
    let slope = graph.gradients(total, &inputs[1..]).unwrap()[0];
    graph.set_output_node(slope).unwrap();
    let (tensors, expected) = inputs_and_output(2, 1);
    let outputs = Executor::default().execute(&graph, inputs.into_iter().zip(tensors).collect()).unwrap();
    assert_close(&outputs[&y], &expected, "the output");
    let row_sums = normal(&[4, 2], 0).sum(Some(&[1]), false).unwrap();
    assert_close(&outputs[&slope], &values(&row_sums.mul_scalar(2.0).unwrap()), "the gradient");
}

#[test]
fn gradients_reach_tracked_inputs() {
    let (model, x) =
        (crate::load(graph("x:1", "s = Mul x x; y = ReduceSum s", "y")), tensor(&[2], &[1., -3.]).with_requires_grad());
    assert_close(&grad(&model.call(&[&x]).unwrap()[0], &[&x]).unwrap()[0], &[2., -6.], "the gradient");
}

#[test]
fn weights_can_be_trained() {
    let nodes = "c = Conv x filter; n = BatchNormalization c gain bias mean positive; h = Mul n 0.5; y = ReduceMean h : axes=[2,3]";
    let mut proto = crate::fusion::block(nodes, "y");
    let weights = &mut proto.graph.as_mut().unwrap().initializer;
    weights.retain(|weight| !["weight", "mask"].contains(&&*weight.name));
    weights.push(initializer("mean", &normal(&[4], 5)));
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, proto.encode_to_vec()).unwrap();
    let (model, x) = (Trainable::load(&file).unwrap(), normal(&[2, 3, 3, 3], 8));
    assert_eq!(model.named_parameters().iter().map(|entry| &entry.0).collect::<Vec<_>>(), ["gain", "bias", "filter"]);
    assert_eq!(model.named_state().len(), 5);
    assert_close(
        &model.call(&[&x]).unwrap()[0],
        &values(&try_load(&proto).unwrap().call(&[&x]).unwrap()[0]),
        "untrained",
    );
    let step = compile(|inputs| {
        let loss = model.run(&[("x", inputs[0])])?["y"].square()?.mean(None, false)?;
        let (vars, weights): (_, Vec<_>) =
            (model.parameters(), model.parameters().iter().map(|var| var.get()).collect());
        for ((var, weight), slope) in vars.iter().zip(&weights).zip(grad(&loss, &weights.iter().collect::<Vec<_>>())?) {
            var.set(&weight.sub(&slope.mul_scalar(0.05)?)?)?;
        }
        Ok(vec![loss])
    });
    let losses: Vec<_> = (0..200).map(|_| values(&step.call(&[&x]).unwrap()[0])[0]).collect();
    assert!(losses[199] < losses[0] / 20.0, "{} to {}", losses[0], losses[199]);
}
