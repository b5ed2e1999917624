//! Indices and sizes that are computed from floats, where rounding decides. The values are ONNX Runtime's.

use gannet_core::{Dtype, Tensor};

use crate::build::{graph, model};
use crate::{assert_close, assert_refused, load, try_load, values};

/// `y` from `x`, an image of one row that counts to `len`.
fn on_row(len: usize, opset: i64, nodes: &str) -> Tensor {
    let x = Tensor::arange(0.0, len as f64, 1.0, Dtype::F32).unwrap().reshape(&[1, 1, 1, -1]).unwrap();
    let outputs = try_load(&model(graph("x:1", nodes, "y"), opset)).and_then(|model| model.call(&[&x]));
    outputs.unwrap_or_else(|error| panic!("{nodes}: {error}")).remove(0)
}

fn nearest(len: usize, scale: f32, transformation: &str, rounding: &str) -> Vec<f64> {
    let attributes = format!("coordinate_transformation_mode={transformation} nearest_mode={rounding}");
    values(&on_row(len, 19, &format!("y = Resize x _ [1.0,1.0,1.0,{scale:?}] : {attributes}")))
}

#[test]
fn shrinking_by_a_whole_factor_takes_every_nth_pixel() {
    // From 7 on, even `f32` puts some multiples beside themselves.
    for factor in 2..7 {
        let every = |first: usize| (0..8).map(|place| (first + place * factor) as f64).collect::<Vec<_>>();
        let shrunk = |transformation, rounding| nearest(8 * factor + 1, 1.0 / factor as f32, transformation, rounding);
        assert_eq!(shrunk("asymmetric", "floor"), every(0), "1/{factor}");
        assert_eq!(shrunk("asymmetric", "ceil"), every(0), "1/{factor}");
        assert_eq!(shrunk("half_pixel", "round_prefer_floor"), every((factor - 1) / 2), "1/{factor}");
        assert_eq!(shrunk("half_pixel", "round_prefer_ceil"), every(factor / 2), "1/{factor}");
    }
}

#[test]
fn nearest_pixels_at_other_scales() {
    assert_eq!(nearest(5, 1.2, "asymmetric", "floor"), [0., 0., 1., 2., 3., 4.]);
    assert_eq!(nearest(10, 0.6, "asymmetric", "floor"), [0., 1., 3., 5., 6., 8.]);
    assert_eq!(nearest(24, 0.3, "half_pixel", "round_prefer_ceil"), [1., 5., 8., 11., 15., 18., 21.]);
    assert_eq!(nearest(5, 1.15, "half_pixel", "floor"), [0., 1., 2., 3., 4.]);
    assert_close(&on_row(9, 10, "y = Resize x [1.0,1.0,1.0,0.33333334]"), &[0., 3., 6.], "opset 10");
}

#[test]
fn a_range_has_the_length_of_its_exact_quotient() {
    for (ends, len) in [("0.0 0.3 0.1", 4), ("0.0 0.9 0.3", 3), ("0.1 1.1 0.1", 11), ("0.3 0.0 -0.1", 4)] {
        assert_eq!(on_row(1, 11, &format!("y = Range {ends}")).numel(), len, "{ends}");
    }
}

#[test]
fn a_sample_between_two_pixels_is_rounded_before_it_is_reflected() {
    // These are the positions -1.5, 1.5 and 4.5.
    let nodes =
        "g = Reshape [-1.5,0.0,0.0,0.0,1.5,0.0] [1,1,3,2]; y = GridSample x g : mode=nearest padding_mode=reflection";
    assert_close(&on_row(4, 20, nodes), &[1., 2., 3.], nodes);
}

#[test]
fn a_region_of_two_pixels_has_two_samples() {
    // 20 times the `f32` nearest to 0.1 is a little over 2. Three samples would give a larger mean of the squares.
    let nodes = "s = Mul x x; r = Reshape [0.0,0.0,20.0,10.0] [1,4]; y = RoiAlign s r [0] : spatial_scale=0.1";
    assert_close(&on_row(4, 10, nodes), &[1.5], nodes);
}

#[test]
fn without_a_threshold_every_box_is_a_candidate() {
    let nodes = "b = Reshape [0.0,0.0,1.0,1.0] [1,1,4]; s = Reshape -inf [1,1,1]; y = NonMaxSuppression b s 1";
    assert_eq!(on_row(1, 11, nodes).shape(), [1, 3]);
}

#[test]
fn whole_results_are_not_truncated_to_the_number_below() {
    for count in 1..=110 {
        let nodes = format!("t = Expand [7,-1] [{count},2]; y = ReduceMean t : axes=[0]");
        assert_close(&on_row(1, 13, &nodes), &[7., -1.], &nodes);
    }
    assert_close(&on_row(1, 15, "y = Pow [5,7,10,49] [3.0,2.0,3.0,0.5]"), &[125., 49., 1000., 7.], "powers");
}

#[test]
fn half_floats_are_quantised_by_their_exact_quotient() {
    // It is 101.494, and the nearest f16 is 101.5.
    let nodes = "h = Cast [30.453125] : to=10; s = Cast 0.3 : to=10; y = QuantizeLinear h s";
    assert_close(&on_row(1, 21, nodes), &[101.], nodes);
}

#[test]
fn totals_of_bytes_are_bytes() {
    let x = Tensor::from_slice(&[2], &[200u8, 100]).unwrap();
    let cases: [(&str, &[u8]); 6] = [
        ("y = ReduceSum x", &[44]),
        ("y = ReduceProd x", &[32]),
        ("y = ReduceL1 x", &[44]),
        ("y = CumSum x 0", &[200, 44]),
        ("y = CumProd x 0", &[200, 32]),
        ("y = Einsum x : equation=i->", &[44]),
    ];
    for (nodes, expected) in cases {
        assert_eq!(load(graph("x:2", nodes, "y")).call(&[&x]).unwrap()[0].to_vec::<u8>().unwrap(), expected, "{nodes}");
    }
}

#[test]
fn a_bad_index_names_its_node_in_a_plan_too() {
    let x = Tensor::zeros(&[3, 1], Dtype::F32).unwrap();
    let [good, bad] = [2i64, 7].map(|index| Tensor::from_slice(&[1, 1], &[index]).unwrap());
    for (op, inputs) in [("Gather", "x i"), ("GatherElements", "x i"), ("GatherND", "x i"), ("ScatterND", "x i row")] {
        let nodes = format!("row = Slice x [0] [1]; found = {op} {inputs}; y = Neg found");
        let model = load(graph("x:1 i:7", &nodes, "y"));
        model.plan(&[&x, &good]).unwrap();
        assert_refused(model.call(&[&x, &bad]), &format!("{op} node \"found\""));
        model.call(&[&x, &good]).unwrap();
        let unplanned = load(graph("x:1 i:7", &format!("{nodes}; z = NonZero x"), "y z"));
        assert_refused(unplanned.call(&[&x, &bad]), &format!("{op} node \"found\""));
    }
    assert_refused(load(graph("i:7", "z = Sub i i; y = Div i z", "y")).call(&[&bad]), "Div node \"y\"");
}
