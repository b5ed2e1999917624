//! Each rewrite takes place, and gives what the nodes would one by one.

use crate::build::{graph, model, nodes};
use crate::{assert_close, initializer, normal, try_load, values};

pub const LAYER_NORM: &str = "m = ReduceMean x : axes=[-1]; d = Sub x m; p = Pow d 2.0; v = ReduceMean p : axes=[-1]
    e = Add v 1e-5; r = Sqrt e; n = Div d r; s = Mul n gain; y = Add bias s";
const BATCH_NORM: &str = "c = Conv x filter; y = BatchNormalization c gain bias gain positive";

pub fn block(text: &str, outputs: &str) -> gannet_onnx::proto::ModelProto {
    let mut graph = graph("x:1", text, outputs);
    let weights =
        [("gain", &[4][..]), ("bias", &[4]), ("weight", &[4, 4]), ("mask", &[5, 5]), ("filter", &[4, 3, 2, 2])];
    graph.initializer =
        (0..).zip(weights).map(|(seed, (name, shape))| initializer(name, &normal(shape, seed))).collect();
    graph.initializer.push(initializer("positive", &normal(&[4], 9).abs().unwrap()));
    model(graph, 14)
}

/// The plan of `text`, once its result has been compared with that of a model in which every value is an output.
#[track_caller]
fn checked_plan(text: &str) -> String {
    let (x, all): (_, Vec<_>) =
        (normal(&[2, 3, 5, 4], 7), nodes(text).into_iter().rev().flat_map(|node| node.output).collect());
    let (fused, plain) = (try_load(&block(text, "y")).unwrap(), try_load(&block(text, &all.join(" "))).unwrap());
    assert_close(&fused.call(&[&x]).unwrap()[0], &values(&plain.call(&[&x]).unwrap()[0]), text);
    fused.plan(&[&x]).unwrap().to_string()
}

#[test]
fn exported_forms_become_one_kernel() {
    let attention = |scores: &str| format!("k = Transpose x : perm=[0,1,3,2]; {scores}; y = MatMul w x");
    let forms = [
        ("layer_norm", LAYER_NORM.into()),
        ("rms_norm", "p = Mul x x; v = ReduceMean p : axes=[3]; e = Add v 1e-6; r = Sqrt e; i = Div 1.0 r; n = Mul x i; y = Mul gain n".into()),
        ("gelu_erf", "a = Div x 1.4142135; b = Erf a; c = Add b 1.0; d = Mul x c; y = Mul d 0.5".into()),
        (
            "gelu",
            "h = Mul x 0.5; a = Pow x 3.0; b = Mul a 0.044715; c = Add x b; d = Mul c 0.7978846; e = Tanh d; f = Add e 1.0; y = Mul h f".into(),
        ),
        ("matmul", "p = MatMul x weight; y = Add bias p".into()),
        ("attention", attention("s = MatMul x k; t = Div s 2.0; u = Add t mask; w = Softmax u")),
        ("attention", attention("s = MatMul x k; b = Transpose mask; t = Add s b; u = Add mask t; w = Softmax u")),
        ("attention", attention("a = Mul x 0.7; b = Mul 0.7 k; s = MatMul a b; p = Softmax s; n = IsNaN p; w = Where n 0.0 p")),
        ("attention", attention("s = MatMul x k; keep = Less mask 0.9; t = Where keep s -3.4028234e38; w = Softmax t")),
    ];
    for (kernel, text) in forms {
        let plan = checked_plan(&text);
        assert!(
            plan.contains(kernel)
                && !["softmax", "sum", "add", "mul("].iter().any(|part| plan.replace("matmul", "").contains(part)),
            "{text}\n{plan}"
        );
    }
}

#[test]
fn forms_that_only_look_alike_keep_their_meaning() {
    let forms = [
        ("layer_norm", LAYER_NORM.replace("axes=[-1]", "axes=[1]")),
        ("layer_norm", LAYER_NORM.replacen("axes=[-1]", "axes=[-2,-1]", 1)),
        ("gelu", "a = Div x 1.5; b = Erf a; c = Add b 1.0; d = Mul x c; y = Mul d 0.5".into()),
        (
            "attention",
            "k = Transpose x : perm=[0,1,3,2]; s = MatMul x k; w = Softmax s : axis=2; y = MatMul w x".into(),
        ),
        (
            "attention",
            "k = Transpose x : perm=[0,1,3,2]; s = MatMul x k; t = Mul s mask; w = Softmax t; y = MatMul w x".into(),
        ),
    ];
    for (kernel, text) in forms {
        assert!(!checked_plan(&text).contains(kernel), "{text}");
    }
}

#[test]
fn batch_norm_is_folded_into_the_weights() {
    let plan = checked_plan(BATCH_NORM);
    assert!(plan.contains("conv2d") && !plan.contains("mul"), "{plan}");
}
