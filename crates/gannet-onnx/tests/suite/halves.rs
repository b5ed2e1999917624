//! Norms of floats whose squares are beyond their type, against the same nodes in `f64`.

use gannet_core::{Dtype, Tensor};
use gannet_onnx::proto::{OperatorSetIdProto, data_type};

use crate::build::{graph, model};
use crate::{assert_close, assert_refused, load, normal, tensor, try_load, values};

/// `y` from `x`, the constants `two`, `eps` and `root` of its type, and a `gain` for its last axis.
fn run(nodes: &str, x: &Tensor) -> Tensor {
    let code = data_type::of(x.dtype());
    let constants = [("two", "2.0"), ("eps", "1e-4"), ("root", "-0.5"), ("gain", "[1.0,-2.0,0.5,1.0]")]
        .map(|(name, value)| format!("{name} = Cast {value} : to={code}"))
        .join(";");
    let mut proto = model(graph(&format!("x:{code}"), &format!("{constants}; {nodes}"), "y"), 17);
    proto.opset_import.push(OperatorSetIdProto { domain: "com.microsoft".into(), version: 1 });
    try_load(&proto).and_then(|model| model.call(&[x])).unwrap_or_else(|error| panic!("{nodes}: {error}")).remove(0)
}

#[track_caller]
fn assert_like_f64(nodes: &str) {
    for (dtype, tolerance) in [(Dtype::F16, 2e-3), (Dtype::BF16, 1.6e-2)] {
        for size in [1.0, 400.0, 10_000.0] {
            let x = normal(&[2, 4, 3, 4], 1).mul_scalar(size).unwrap().cast(dtype).unwrap();
            let (y, exact) = (run(nodes, &x), run(nodes, &x.cast(Dtype::F64).unwrap()));
            assert_eq!(y.dtype(), dtype, "{nodes}");
            for (given, wanted) in values(&y).into_iter().zip(values(&exact)) {
                let is_close = (given - wanted).abs() <= tolerance * wanted.abs().max(0.1);
                assert!(is_close, "{nodes} in {dtype} at {size}: {given}, not {wanted}");
            }
        }
    }
}

#[test]
fn spelled_out_norms_hold_over_any_axes() {
    let spellings = [
        "m = ReduceMean x : AXES; d = Sub x m; p = Pow d two; v = ReduceMean p : AXES; e = Add v eps; r = Sqrt e
         y = Div d r",
        "p = Mul x x; v = ReduceMean p : AXES; e = Add v eps; r = Sqrt e; i = Reciprocal r; n = Mul x i
         y = Mul n gain",
        // No fusion knows the rest.
        "p = Pow x two; v = ReduceMean p : AXES; e = Add v eps; i = Pow e root; y = Mul x i",
        "v = ReduceSumSquare x : AXES; e = Max v eps; r = Sqrt e; y = Div x r",
        "p = Mul x x; f = Reshape p [2,4,3,4]; v = ReduceMean f : AXES; r = Sqrt v; s = Shape p; w = Expand r s
         y = Div x w",
    ];
    for spelling in spellings {
        for axes in ["[-1]", "[1]", "[2]", "[1,3]", "[0,2,3]", "[1,2,3]"] {
            assert_like_f64(&spelling.replace("AXES", &format!("axes={axes}")));
        }
    }
}

#[test]
fn norm_operators_hold() {
    for nodes in [
        "y = LayerNormalization x gain : axis=1",
        "y = SimplifiedLayerNormalization x gain",
        "y = com.microsoft.SkipLayerNormalization x x gain gain",
        "y = com.microsoft.SkipSimplifiedLayerNormalization x x gain",
        "y = InstanceNormalization x gain gain",
        "y = MeanVarianceNormalization x",
        "f = Reshape x [-1]; y = LpNormalization f : p=1",
        "f = Reshape x [2,-1]; y = Gemm f f : transB=1 alpha=1e-6",
    ] {
        assert_like_f64(nodes);
    }
}

#[test]
fn norm_operators_hold_where_f32_squares_overflow() {
    let x = normal(&[2, 4, 3, 4], 1).mul_scalar(1e25).unwrap();
    for nodes in [
        "y = LayerNormalization x gain",
        "y = MeanVarianceNormalization x",
        "y = LpNormalization x",
        "n = ReduceL2 x : axes=[1]; y = Div x n",
        "n m i = LayerNormalization x gain; w = CastLike i x; y = Mul x w",
        "y = InstanceNormalization x gain gain",
        "y = BatchNormalization x gain gain gain gain : training_mode=1",
        "y = LRN x : size=3 beta=0.5",
        "n = LRN x : size=3; a = Abs x; r = Sqrt a; y = Mul n r",
        "n = LRN x : size=3 beta=1.0; y = Mul n x",
    ] {
        assert_close(&run(nodes, &x), &values(&run(nodes, &x.cast(Dtype::F64).unwrap())), nodes);
    }
}

#[test]
fn a_huge_channel_spoils_no_other_window_of_a_response_norm() {
    let (x, nodes) = (tensor(&[1, 5, 1], &[1e25, 1.0, 2.0, 3.0, 4.0]), "y = LRN x : size=3 beta=0.5");
    assert_close(&run(nodes, &x), &values(&run(nodes, &x.cast(Dtype::F64).unwrap())), nodes);
}

#[test]
fn a_chain_is_rounded_wherever_it_ends() {
    // 2049 lies between two values of f16.
    let x = tensor(&[1], &[2047.0]).cast(Dtype::F16).unwrap();
    for end in ["y = Add x two", "s = Add x two; y = Cast s : to=1", "s = Add x two; y = Concat s : axis=0"] {
        assert_close(&run(end, &x), &[2048.0], end);
    }
    let mixed = load(graph("x:10", "s = Add x x; y = Add s 1.0", "y"));
    assert_refused(mixed.call(&[&x]), "f16");
}

#[test]
fn the_norms_of_onnx_runtime_give_their_further_outputs() {
    let x = tensor(&[1, 1, 4], &[1.0, -1.0, 3.0, -3.0]);
    let (skip, simplified) = ("com.microsoft.SkipLayerNormalization", "com.microsoft.SkipSimplifiedLayerNormalization");
    let factor = 1.0 / 5f64.sqrt();
    let normed = [factor, 2.0 * factor, 1.5 * factor, -3.0 * factor];
    let cases: [(String, &[f64]); 7] = [
        ("y = SimplifiedLayerNormalization x gain".into(), &normed),
        ("n y = SimplifiedLayerNormalization x gain".into(), &[factor]),
        (format!("y = {simplified} x x gain"), &normed),
        (format!("n _ _ y = {simplified} x x gain gain"), &[3.0, -4.0, 6.5, -5.0]),
        (format!("y = {skip} x x gain [1.0,1.0,1.0,1.0] [7.0,7.0,7.0,7.0]"), &normed.map(|value| value + 1.0)),
        (format!("n y = {skip} x x gain _ [7.0,7.0,7.0,7.0]"), &[7.0]),
        (format!("n _ y = {skip} x x gain"), &[factor / 2.0]),
    ];
    for (nodes, expected) in cases {
        assert_close(&run(&nodes, &x), expected, &nodes);
    }
}
