//! An imported model is exported with the meaning that it had, at every length.

use gannet_core::{Dtype, Tensor};
use gannet_onnx::proto::{GraphProto, TensorProto};
use gannet_onnx::{Export, LoadOptions, Model};

use crate::build::{graph, model, with_subgraph};
use crate::control::{branching, doubling};
use crate::{assert_close, assert_refused, load, normal, tensor, try_load, values};

#[track_caller]
fn reloaded(export: Export) -> Model {
    let bytes = export.to_bytes().unwrap();
    Model::from_bytes(&bytes, LoadOptions::default()).unwrap()
}

#[track_caller]
fn assert_alike(again: &[Tensor], first: &[Tensor], context: &str) {
    assert_eq!(again.len(), first.len(), "{context}");
    for (again, first) in again.iter().zip(first) {
        assert_eq!((again.shape(), again.dtype()), (first.shape(), first.dtype()), "{context}");
        assert_close(again, &values(first), context);
    }
}

/// The model of `graph`, whose input is `[2, n, 4, 4]`, means the same when it is exported alone or inside a function.
#[track_caller]
fn assert_survives(graph: GraphProto, opset: i64, context: &str) {
    let (first, example) = (try_load(&model(graph, opset)).unwrap(), normal(&[2, 6, 4, 4], 0));
    let around = |x: &[&Tensor]| {
        let y = first.call(&[&x[0].sin()?])?.remove(0);
        Ok(vec![y.cast(Dtype::F32)?.mean(Some(&[0]), false)?, y.dim(-1)?.arange(Dtype::I64)?])
    };
    let alone = reloaded(first.export(&[&example]));
    let inside = reloaded(Export::function(around, &[&example]).name_dimension(0, 1, "length"));
    for length in [2, 6, 200] {
        let x = normal(&[2, length, 4, 4], 1);
        assert_alike(&alone.call(&[&x]).unwrap(), &first.call(&[&x]).unwrap(), context);
        assert_alike(&inside.call(&[&x]).unwrap(), &around(&[&x]).unwrap(), context);
    }
}

#[test]
fn nodes_of_every_opset_keep_their_meaning() {
    for (opset, nodes) in [
        (9, "y = Slice x : starts=[1] ends=[50] axes=[1]"),
        (9, "v i = TopK x : k=2 axis=1; c = Cast i : to=1; y = Add v c"),
        (9, "y = Pad x : pads=[0,1,0,0,0,2,0,1] value=1.5"),
        (9, "y = Clip x : max=0.5"),
        (7, "y = Upsample x : scales=[1.0,1.0,2.0,2.0]"),
        (9, "s = Cast [1.0,1.0,2.0,3.0] : to=1; y = Upsample x s : mode=linear"),
        (11, "y = Softmax x"),
        (11, "y = LogSoftmax x : axis=-2"),
        (11, "a b = Split x : axis=2; c d = Split a : axis=3 split=[1,3]; y = Concat d c b : axis=3"),
        (11, "u = Unsqueeze x : axes=[0]; s = ReduceSum u : axes=[2]; y = Squeeze s : axes=[0]"),
        (13, "m = ReduceMean x : axes=[1]; t = ReduceMax x; d = Sub x m; y = Div d t"),
        (14, "s = Shape x; n = Gather s 1; r = Range 0 n 1; f = Cast r : to=1; y = Clip f 1.0 128.0"),
        (
            14,
            "t = Transpose x : perm=[0,2,1,3]; u = Transpose t : perm=[0,1,3,2]; p = MatMul t u; y = Trilu p 100 : upper=0",
        ),
        (13, "q = QuantizeLinear x 0.02; y = DequantizeLinear q 0.02"),
        (23, "y = RMSNormalization x [1.0,2.0,3.0,4.0]"),
    ] {
        assert_survives(graph("x:1:2,n,4,4", nodes, "y"), opset, nodes);
    }
}

#[test]
fn a_nearest_resize_of_opset_10_picks_the_same_pixels() {
    let x = tensor(&[2, 5], &[0., 1., 2., 3., 4., 5., 6., 7., 8., 9.]);
    // Rows are taken from 0, 0.67 and 1.33, rounded down, and columns from 0, 1.67 and 3.33, rounded up.
    let expected = [0., 2., 4., 0., 2., 4., 5., 7., 9.];
    let scales = tensor(&[2], &[1.5, 0.6]);
    for (inputs, nodes, given) in
        [("x:1:2,5", "y = Resize x [1.5,0.6]", vec![&x]), ("x:1:2,5 s:1:2", "y = Resize x s", vec![&x, &scales])]
    {
        let first = try_load(&model(graph(inputs, nodes, "y:1:3,3"), 10)).unwrap();
        assert_close(&first.call(&given).unwrap()[0], &expected, nodes);
        assert_close(&reloaded(first.export(&given)).call(&given).unwrap()[0], &expected, nodes);
    }
}

#[test]
fn a_scale_too_small_to_change_a_length_picks_the_same_pixels() {
    let x = tensor(&[2, 5], &[0., 1., 2., 3., 4., 5., 6., 7., 8., 9.]);
    // Rows are taken from 0 and 0.83, rounded down, unless no length changes at all.
    for (scales, expected) in [
        ([1.2, 0.6], &[0., 2., 4., 0., 2., 4.][..]),
        ([1.0, 0.6], &[0., 2., 4., 5., 7., 9.]),
        ([1.2, 1.0], &[0., 1., 2., 3., 4., 5., 6., 7., 8., 9.]),
    ] {
        let given = tensor(&[2], &scales);
        let constant = format!("y = Resize x [{:?},{:?}]", scales[0], scales[1]);
        let output = format!("y:1:2,{}", expected.len() / 2);
        for (inputs, nodes, given) in
            [("x:1:2,5", &*constant, vec![&x]), ("x:1:2,5 s:1:2", "y = Resize x s", vec![&x, &given])]
        {
            let first = try_load(&model(graph(inputs, nodes, &output), 10)).unwrap();
            assert_close(&first.call(&given).unwrap()[0], expected, nodes);
            assert_close(&reloaded(first.export(&given)).call(&given).unwrap()[0], expected, nodes);
        }
    }
}

#[test]
fn a_quantised_weight_is_written_as_it_was_read() {
    let nodes = "q = QuantizeLinear x 0.02; z = Cast 3 : to=3; y = MatMulInteger q w _ z";
    let mut quantised = graph("x:1:2,n,4,4", nodes, "y");
    let raw_data = Some(vec![1, 255, 128, 127, 0, 9, 200, 7].into());
    quantised.initializer.push(TensorProto {
        name: "w".into(),
        dims: vec![4, 2],
        data_type: 3,
        raw_data,
        ..Default::default()
    });
    assert_survives(quantised, 13, nodes);
}

#[test]
fn subgraphs_and_shapes_that_depend_on_values_are_kept() {
    let scan = graph(
        "x:1:2,n,4,4",
        "z = ReduceSum x [1] : keepdims=0; s y = Scan z x : num_scan_inputs=1 scan_input_axes=[1]",
        "y",
    );
    assert_survives(
        with_subgraph(scan, "body", graph("s:1:2,4,4 v:1:2,4,4", "t = Sub v s", "t:1:2,4,4 s:1:2,4,4")),
        17,
        "Scan",
    );
    assert_survives(graph("x:1:2,n,4,4", "r = Relu x; y = NonZero r", "y:7:4,found"), 13, "NonZero");

    let by_size = load(branching("n = Size x; c = Less n 100"));
    let again = reloaded(by_size.export(&[&normal(&[5], 0)]));
    for x in [normal(&[1], 0), normal(&[500], 0)] {
        assert_alike(&again.call(&[&x]).unwrap(), &by_size.call(&[&x]).unwrap(), "If");
    }

    let mut looping = doubling();
    looping.output = graph("", "", "y:1:2 all:1:steps,2").output;
    let (looping, x) = (load(looping), tensor(&[2], &[1.0, 2.0]));
    let limits = [2i64, 9].map(|limit| Tensor::scalar(limit).unwrap());
    let again = reloaded(looping.export(&[&x, &limits[0]]));
    for limit in &limits {
        assert_alike(&again.call(&[&x, limit]).unwrap(), &looping.call(&[&x, limit]).unwrap(), "Loop");
    }
}

#[test]
fn a_node_without_a_later_form_is_traced_and_then_no_dimension_stays_open() {
    let nodes = "y = GroupNormalization x [1.0,2.0] [0.0,1.0] : num_groups=2";
    let (first, x) = (try_load(&model(graph("x:1:n,4,3", nodes, "y"), 18)).unwrap(), normal(&[2, 4, 3], 0));
    assert_refused(first.export(&[&x]).to_bytes(), "fix_dimension");
    let again = reloaded(first.export(&[&x]).fix_dimension("n"));
    assert_alike(&again.call(&[&x]).unwrap(), &first.call(&[&x]).unwrap(), nodes);
}
