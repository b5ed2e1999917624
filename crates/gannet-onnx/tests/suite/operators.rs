//! Values worked out by hand, for each family. The standard's own tests run through `gannet check`.

use crate::build::{graph, model};
use crate::{assert_close, tensor, try_load};

const INF: f64 = f64::INFINITY;

/// An opset, nodes that make `y` from `x = [[1, -2, 3], [4, 5, -6]]` or its views, and the elements of `y`.
pub const CASES: &[(i64, &str, &[f64])] = &[
    (13, "y = Div [7,-7,7,-7] [2,2,-2,-2]", &[3., -3., -3., 3.]),
    (13, "y = Mod [7,-7,7,-7] [3,3,-3,-3] : fmod=1", &[1., -1., 1., -1.]),
    (13, "p = Pow [3,-1,2] [39,-3,-1]; y = Mod p 1000", &[267., 999., 0.]),
    (7, "y = Clip x : min=-1.0 max=4.0", &[1., -1., 3., 4., 4., -1.]),
    (13, "y = Clip x _ 2.0", &[1., -2., 2., 2., 2., -6.]),
    (14, "a = Cast [100,-100] : to=3; y = Add a a", &[-56., 56.]),
    (21, "y = Cast [0.3,17.0,500.0,0.001] : to=17", &[0.3125, 16., 448., 0.001953125]),
    (21, "y = Cast [70000.0,5.5] : to=19 saturate=0", &[INF, 6.]),
    (21, "q = QuantizeLinear x 0.5 : output_dtype=22; y = DequantizeLinear q 0.5", &[1., -2., 3., 3.5, 3.5, -4.]),
    (10, "a = Cast [255,1] : to=2; b = Cast [-128,7] : to=3; y = MatMulInteger a b", &[-32633.]),
    (28, "y = BitShift [-8,1,5] [1,64,2] : direction=RIGHT", &[-4., 0., 1.]),
    (29, "c = Cast [0,1,2,0,1] : to=2; y = Pack c : radix=3 group_size=5", &[102.]),
    (29, "c = Cast [136,198,250] : to=2; y = Unpack c 8 : bits=3", &[0., 1., 2., 3., 4., 5., 6., 7.]),
    (9, "y = Slice x : starts=[1] ends=[9] axes=[1]", &[-2., 3., 5., -6.]),
    (13, "y = Slice x [-1] [-9] [1] [-2]", &[3., 1., -6., 4.]),
    (18, "y = Pad row [0,0,4,0,0,-1] : mode=reflect", &[5., 4., 3., -2., 1., -2., 3., 4., 5.]),
    (18, "y = Pad [1,2,3] [-4,2] 9", &[9.]),
    (18, "_ y = Split x : axis=1 num_outputs=2", &[3., -6.]),
    (13, "i = Reshape [1,-1,0,1] [2,2]; y = GatherND x i", &[-6., -2.]),
    (18, "y = ScatterElements [1.0,9.0] [0,0,1] [5.0,3.0,2.0] : reduction=max", &[5., 9.]),
    (18, "y = ScatterElements [1,9] [0,0,1] [5,3,2] : reduction=mul", &[15., 18.]),
    (11, "v f y = Unique [2,1,2,7] : sorted=0", &[0., 1., 0., 2.]),
    (11, "y = OneHot [-1,3] 3 [0.0,5.0]", &[0., 0., 5., 0., 0., 0.]),
    (18, "e = Slice x [0] [0] [1]; y = ReduceMax e [1]", &[-INF, -INF]),
    (14, "y = CumSum x 1 : exclusive=1 reverse=1", &[1., 3., 0., -1., -6., 0.]),
    (11, "y = Hardmax x : axis=0", &[0., 0., 0., 0., 1., 0.]),
    (13, "y = NegativeLogLikelihoodLoss x [2,-1] : ignore_index=-1", &[-3.]),
    (13, "y = Gemm x x [1.0,2.0] : transB=1 alpha=2.0 beta=0.5", &[28.5, -47., -47.5, 155.]),
    (11, "s = Slice x [0] [2] [1]; y = Det s", &[13.]),
    (11, "w = Reshape [1.0,10.0] [1,1,2]; y = Conv row w : pads=[0,1] strides=[2] dilations=[3]", &[41., -57.]),
    (11, "w = Reshape [1.0,10.0] [1,1,2,1,1]; v = Unsqueeze image : axes=[4]; y = Conv v w", &[41., 48., -57.]),
    (11, "w = Reshape [1.0,10.0] [1,1,2]; y = ConvTranspose row w : pads=[0,2]", &[1., 8., -17., 34., 45.]),
    (12, "v y = MaxPool image : kernel_shape=[2,2] pads=[0,0,0,1]", &[4., 4., 2.]),
    (12, "y = MaxPool image : kernel_shape=[2,2] pads=[0,0,0,1]", &[5., 5., 3.]),
    (19, "y = AveragePool row : kernel_shape=[4] strides=[4] ceil_mode=1 count_include_pad=1", &[1.5, -0.5]),
    (13, "y = Resize image _ [1.0,1.0,0.5,2.0] : mode=linear", &[2.5, 2.25, 1.75, 0.75, -0.75, -1.5]),
    (13, "y = Resize x _ _ [1,2] : mode=linear coordinate_transformation_mode=align_corners", &[1., 3.]),
    (20, "g = Reshape [0.5,0.0,2.0,-1.0] [1,1,2,2]; y = GridSample image g : align_corners=1", &[0., 0.]),
    (
        20,
        "g = Reshape [-0.5,0.0,2.0,-1.0] [1,1,2,2]; y = GridSample image g : align_corners=1 padding_mode=border",
        &[2., 3.],
    ),
    (17, "s = Reshape [1.0,2.0,3.0,4.0] [1,4,1]; y = DFT s : onesided=1", &[10., 0., -2., 2., -2., 0.]),
    (14, "s = Reshape x [6,1,1]; w = Reshape 1.0 [1,1,1]; a y = RNN s w w : direction=reverse clip=0.5", &[0.46211716]),
    (23, "z = Sub image image; y = Attention z z image : is_causal=1", &[1., -2., 3., 2.5, 1.5, -1.5]),
    (
        11,
        "s = SplitToSequence x : keepdims=0; t = SequenceErase s 0; y = ConcatFromSequence t : axis=0",
        &[4., 5., -6.],
    ),
    (
        11,
        "b = Reshape [0.0,0.0,2.0,2.0,0.0,0.0,2.0,3.0,5.0,5.0,6.0,6.0] [1,3,4]; s = Reshape [0.5,0.9,0.1] [1,1,3]
        y = NonMaxSuppression b s 9 0.5",
        &[0., 0., 1., 0., 0., 2.],
    ),
];

pub fn case(opset: i64, nodes: &str) -> gannet_onnx::proto::ModelProto {
    model(graph("x:1:2,3", &format!("row = Reshape x [1,1,6]; image = Reshape x [1,1,2,3]; {nodes}"), "y"), opset)
}

pub fn input() -> gannet_core::Tensor {
    tensor(&[2, 3], &[1., -2., 3., 4., 5., -6.])
}

#[test]
fn operators_give_the_standards_values() {
    for &(opset, nodes, expected) in CASES {
        let outputs = try_load(&case(opset, nodes)).and_then(|model| model.call(&[&input()]));
        assert_close(&outputs.unwrap_or_else(|error| panic!("{nodes}: {error}"))[0], expected, nodes);
    }
}

#[test]
fn long_transforms_are_split_correctly() {
    let nodes = "t = Range 0.0 360.0 1.0; a = Mul t 0.12217305; c = Cos a; s = Reshape c [1,360,1]; f = DFT s
        m = Div f 180.0; y = Round m";
    let mut expected = [0.0; 720];
    (expected[2 * 7], expected[2 * 353]) = (1.0, 1.0);
    assert_close(&try_load(&case(17, nodes)).unwrap().call(&[&input()]).unwrap()[0], &expected, "seven cycles");
}

#[test]
fn random_operators_follow_the_seed_and_move_on() {
    let draws = || {
        let model = try_load(&case(13, "y = RandomNormalLike x")).unwrap();
        [0, 1].map(|_| crate::values(&model.call(&[&input()]).unwrap()[0]))
    };
    assert_eq!(draws(), draws());
    assert_ne!(draws()[0], draws()[1]);
}
