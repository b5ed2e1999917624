//! Fused attention gives what its nodes would, whatever the mask hides.

use gannet_core::autograd::grad;
use gannet_core::{Dtype, Tensor};
use gannet_onnx::Model;

use crate::build::graph;
use crate::{load, normal, values};

const LOWEST: &str = "-3.4028234e38";

/// Attention whose scores `s` become `t` by `masking`: fused, and with outputs that keep it from that.
fn both_ways(masking: &str, zeroes_nan: bool) -> [Model; 2] {
    let weights = if zeroes_nan { "p = Softmax t; n = IsNaN p; w = Where n 0.0 p" } else { "w = Softmax t" };
    let nodes = format!("s = MatMul q k; {masking}; {weights}; y = MatMul w v");
    ["y", "y w"].map(|outputs| load(graph("q:1 k:1 v:1 keep:9", &nodes, outputs)))
}

/// Queries, transposed keys whose first is `first_key`, values, and a mask that hides it and blinds the last query.
fn inputs(queries: usize, keys: usize, first_key: f64) -> [Tensor; 4] {
    let is_kept = |place: usize| !(place % keys).is_multiple_of(3) && place / keys + 1 < queries;
    let keep = Tensor::from_vec([queries, keys], (0..queries * keys).map(is_kept).collect()).unwrap();
    let is_first = Tensor::from_vec([keys], (0..keys).map(|key| key == 0).collect()).unwrap();
    let k = normal(&[2, 4, keys], 1).mask_fill(&is_first, first_key).unwrap();
    [normal(&[2, queries, 4], 0), k, normal(&[2, keys, 4], 2), keep]
}

#[track_caller]
fn assert_same(fused: &Tensor, plain: &Tensor, context: &str) {
    assert_eq!(fused.shape(), plain.shape(), "{context}");
    for (given, wanted) in values(fused).into_iter().zip(values(plain)) {
        assert!(
            (given - wanted).abs() < 1e-4 || (given.is_nan() && wanted.is_nan()),
            "{context}: {given}, not {wanted}"
        );
    }
}

#[track_caller]
fn assert_fused_alike(masking: &str, first_keys: &[f64]) {
    for zeroes_nan in [false, true] {
        let [fused, plain] = both_ways(masking, zeroes_nan);
        for (queries, keys) in [(1, 5), (3, 5), (70, 150)] {
            for &first_key in first_keys {
                let inputs = inputs(queries, keys, first_key);
                let inputs = inputs.each_ref();
                assert!(fused.plan(&inputs).unwrap().to_string().contains("attention"), "{masking}");
                let context = format!("{masking} on {queries} queries and a key of {first_key}");
                assert_same(&fused.call(&inputs).unwrap()[0], &plain.call(&inputs).unwrap()[0], &context);
            }
        }
    }
}

#[test]
fn where_hides_any_score_and_a_blind_query_gets_what_softmax_gives() {
    for fill in [LOWEST, "-1e31", "-inf"] {
        for masking in [format!("t = Where keep s {fill}"), format!("hide = Not keep; t = Where hide {fill} s")] {
            assert_fused_alike(&masking, &[1.0, 1e36, f64::INFINITY, f64::NAN]);
        }
    }
}

#[test]
fn an_added_mask_gives_a_blind_query_what_softmax_gives() {
    for fill in [LOWEST, "-1e31", "-inf"] {
        assert_fused_alike(&format!("m = Where keep 0.0 {fill}; t = Add s m"), &[1.0]);
        assert_fused_alike(
            &format!("m = Where keep 0.0 {fill}; b = Add s m; c = Neg m; d = Neg c; t = Add b d"),
            &[1.0],
        );
    }
}

#[test]
fn no_gradient_reaches_the_scores_of_a_blind_query() {
    let gradients = both_ways(&format!("t = Where keep s {LOWEST}"), false).map(|model| {
        let [q, k, v, keep] = inputs(3, 5, 1.0);
        let [q, k, v] = [q, k, v].map(|x| x.with_requires_grad());
        let loss = model.call(&[&q, &k, &v, &keep]).unwrap()[0].square().unwrap().sum(None, false).unwrap();
        grad(&loss, &[&q, &k, &v]).unwrap()
    });
    for (fused, plain) in gradients[0].iter().zip(&gradients[1]) {
        assert_same(fused, plain, "a gradient");
    }
}

#[test]
fn two_lowest_half_floats_do_not_add_up_to_infinity() {
    let nodes = "s = MatMul x x; m = Add low low; t = Add s m; w = Softmax t; y = MatMul w x";
    let x = Tensor::ones(&[2, 2], Dtype::F16).unwrap();
    let y = load(graph("x:10 low:10", nodes, "y")).call(&[&x, &x.mul_scalar(-65504.0).unwrap()]).unwrap().remove(0);
    assert_eq!((y.dtype(), values(&y)), (Dtype::F16, vec![1.0; 4]));
}
