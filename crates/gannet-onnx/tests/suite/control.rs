//! Subgraphs and functions.

use gannet_core::Tensor;
use gannet_onnx::proto::{FunctionProto, GraphProto, ModelProto};

use crate::build::{graph, model, nodes, with_subgraph};
use crate::{assert_close, load, tensor, try_load};

pub fn branching(condition: &str) -> GraphProto {
    let outer = graph("x:1:n", &format!("twice = Add x x; {condition}; y = If c"), "y");
    let outer = with_subgraph(outer, "then_branch", graph("", "a = Neg twice", "a"));
    with_subgraph(outer, "else_branch", graph("", "", "twice"))
}

/// Doubles `x` while its sum is below 20, up to `n` times, and also gives each value.
pub fn doubling() -> GraphProto {
    let body = graph("i c v", "w = Add v v; s = ReduceSum w; more = Less s 20.0", "more w w:1:2");
    with_subgraph(graph("x:1:2 n:7:", "c = Cast 1 : to=9; y all = Loop n c x", "y all"), "body", body)
}

pub fn with_function(mut model: ModelProto, name: &str, body: &str) -> ModelProto {
    let (input, output) = (vec!["a".into()], vec!["b".into()]);
    model.functions.push(FunctionProto {
        name: name.into(),
        domain: "own".into(),
        input,
        output,
        node: nodes(body),
        ..Default::default()
    });
    model
}

#[test]
fn a_branch_on_a_shape_is_folded_and_one_on_values_is_planned() {
    let (by_shape, by_value) =
        (load(branching("n = Size x; c = Less n 2")), load(branching("s = ReduceSum x; c = Less s 2.0")));
    let (short, long) = (tensor(&[1], &[1.]), tensor(&[2], &[1., 2.]));
    for model in [&by_shape, &by_value] {
        assert_close(&model.call(&[&short]).unwrap()[0], &[-2.], "then");
        assert_close(&model.call(&[&long]).unwrap()[0], &[2., 4.], "else");
    }
    assert_eq!(by_shape.plan(&[&short]).unwrap().num_steps(), 1);
    assert!(by_value.plan(&[&short]).unwrap().to_string().contains("cond"));
}

#[test]
fn a_loop_ends_by_its_count_or_its_condition() {
    let (model, x) = (load(doubling()), tensor(&[2], &[1., 2.]));
    for (limit, last, all) in
        [(0i64, [1., 2.], &[][..]), (2, [4., 8.], &[2., 4., 4., 8.]), (i64::MAX, [8., 16.], &[2., 4., 4., 8., 8., 16.])]
    {
        let outputs = model.call(&[&x, &Tensor::scalar(limit).unwrap()]).unwrap();
        assert_close(&outputs[0], &last, "the carried value");
        assert_close(&outputs[1], all, "the history");
        assert_eq!(outputs[1].shape(), [all.len() / 2, 2]);
    }
}

#[test]
fn a_scan_of_any_length_runs_along_its_axis() {
    let outer = graph(
        "x:1:2,n",
        "s y = Scan [0.0,0.0] x : num_scan_inputs=1 scan_input_axes=[1] scan_input_directions=[1] scan_output_axes=[-1]",
        "y",
    );
    let model = load(with_subgraph(outer, "body", graph("s v", "t = Add s v", "t t")));
    for len in [3, 5000] {
        let x = crate::normal(&[2, len], 0).round().unwrap();
        assert_close(&model.call(&[&x]).unwrap()[0], &crate::values(&x.flip(&[1]).unwrap().cumsum(1).unwrap()), "sums");
    }
}

#[test]
fn functions_nest_and_pass_attributes_on() {
    let main = model(graph("x:1", "y = own.Outer h : slope=0.5; h = own.Outer x", "y"), 18);
    let main = with_function(
        with_function(main, "Outer", "b = own.Inner a : k=@slope"),
        "Inner",
        "b = LeakyRelu a : alpha=@k",
    );
    assert_close(
        &try_load(&main).unwrap().call(&[&tensor(&[2], &[3., -100.])]).unwrap()[0],
        &[3., -0.5],
        "slopes of 0.01 and 0.5",
    );
}
