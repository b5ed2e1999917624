//! Operators of `com.microsoft` against the standard's that they stand for.

use gannet_core::{Dtype, Generator, Result, Tensor};

use crate::quantized::with;
use crate::{assert_close, assert_refused, normal, values};

fn weights() -> Result<Vec<(&'static str, Tensor)>> {
    let shapes = [
        ("row", &[8][..]),
        ("matrix", &[8, 24]),
        ("bias", &[24]),
        ("past", &[2, 1, 2, 4]),
        ("narrow", &[2, 3, 4]),
        ("table", &[6, 8]),
        ("angles", &[6, 2]),
        ("filter", &[4, 1, 8]),
    ];
    let mut weights: Vec<_> = (1..).zip(shapes).map(|(seed, (name, shape))| (name, normal(shape, seed))).collect();
    weights.extend([
        ("ends", Tensor::from_vec([2], vec![3i32, 2])?),
        ("shown", Tensor::from_vec([2, 1, 1, 3], vec![true, true, true, true, true, false])?),
        ("lasts", Tensor::from_vec([2], vec![4i32, 4])?),
        ("places", Tensor::from_vec([2, 3], vec![2i64, 3, 4, 2, 3, 4])?),
        ("codes", Generator::new(0).integers(&[8, 24], -128, 128)?.cast(Dtype::I8)?),
        ("middle", Tensor::scalar(128u8)?),
    ]);
    Ok(weights)
}

#[test]
fn each_gives_what_its_parts_do() -> Result<()> {
    const HEADS: &str = "q_num_heads=2 kv_num_heads=2";
    const PARTS: &str = "s = Add p bias; q k v = Split s : axis=2 num_outputs=3";
    const BYTES: &str = "u scale zero = DynamicQuantizeLinear x";
    const FLOATS: &str = "i = MatMulInteger u codes zero; f = Cast i : to=1; g = Mul f scale; p = Mul g 0.01";
    const TURNED: &str = "q = RotaryEmbedding x angles angles places : num_heads=2; k = RotaryEmbedding narrow angles angles places : num_heads=1";
    const GROUPED: &str = "q_num_heads=2 kv_num_heads=1 is_causal=1";
    const PAIRED: &str = "u = QuantizeLinear x 0.1 middle; f = DequantizeLinear u 0.1 middle";
    let pairs = [
        ("y = ms.BiasGelu x row", "s = Add x row; y = Gelu s"),
        ("y = ms.FastGelu x", "y = Gelu x : approximate=tanh"),
        ("y = ms.QuickGelu x", "s = Mul x 1.702; g = Sigmoid s; y = Mul x g"),
        ("y = ms.BiasSplitGelu x row", "s = Add x row; a b = Split s : axis=2 num_outputs=2; g = Gelu b; y = Mul a g"),
        (
            "y = ms.FusedMatMul x x : transB=1 alpha=0.5",
            "t = Transpose x : perm=[0,2,1]; p = MatMul x t; y = Mul p 0.5",
        ),
        ("y = ms.NhwcConv x filter", "t = Transpose filter : perm=[2,0,1]; s = Squeeze t [2]; y = MatMul x s"),
        (
            "i = Unsqueeze x [1]; y = ms.SkipGroupNorm i row row i : groups=2 activation=1",
            "s = Add x x; t = Transpose s : perm=[0,2,1]; n = GroupNormalization t row row : num_groups=2
             b = Transpose n : perm=[0,2,1]; a = Swish b; y = Unsqueeze a [1]",
        ),
        (
            "y = ms.EmbedLayerNormalization places _ table table _ row row",
            "w = Gather table places; p = Gather table [0,1,2]; s = Add w p; y = LayerNormalization s row row : epsilon=1e-12",
        ),
        (
            "y = ms.Attention x matrix bias ends : num_heads=2",
            &format!("p = MatMul x matrix; {PARTS}; y = Attention q k v shown : {HEADS}"),
        ),
        (
            "y = ms.MultiHeadAttention x x x : num_heads=2 unidirectional=1",
            &format!("y = Attention x x x : {HEADS} is_causal=1"),
        ),
        ("y = ms.RotaryEmbedding x [2] angles angles", "y = RotaryEmbedding x angles angles places : num_heads=2"),
        (
            "y = ms.GroupQueryAttention x narrow narrow past past lasts 5 angles angles : num_heads=2 kv_num_heads=1 do_rotary=1",
            &format!("{TURNED}; y = Attention q k narrow _ past past : {GROUPED}"),
        ),
        (
            "_ y = ms.GroupQueryAttention x narrow narrow past past lasts 5 : num_heads=2 kv_num_heads=1",
            "k = Unsqueeze narrow [1]; y = Concat past k : axis=2",
        ),
        ("y = ms.DynamicQuantizeMatMul x codes 0.01 _ bias", &format!("{BYTES}; {FLOATS}; y = Add p bias")),
        (
            &format!("{BYTES}; y = ms.QAttention u codes bias scale 0.01 _ zero : num_heads=2"),
            &format!("{BYTES}; {FLOATS}; {PARTS}; y = Attention q k v : {HEADS}"),
        ),
        (
            &format!("{PAIRED}; y = ms.QLinearAdd u 0.1 middle u 0.1 middle 0.13 middle"),
            &format!("{PAIRED}; s = Add f f; y = QuantizeLinear s 0.13 middle"),
        ),
    ];
    let (x, weights) = (normal(&[2, 3, 8], 0), weights()?);
    for (own, parts) in pairs {
        let [found, expected] = [own, parts].map(|text| with(&x, text, &weights).call(&[&x]).unwrap().remove(0));
        assert_eq!((found.shape(), found.dtype()), (expected.shape(), expected.dtype()), "{own}");
        assert_close(&found, &values(&expected), own);
    }
    Ok(())
}

#[test]
fn what_they_cannot_do_is_refused_by_name() -> Result<()> {
    let (x, weights) = (normal(&[2, 3, 8], 0), weights()?);
    for (text, cause) in [
        ("y = ms.Attention x matrix bias : num_heads=2 do_rotary=1", "do_rotary"),
        ("y = ms.Attention x matrix bias : num_heads=2 qkv_hidden_sizes=[8,8]", "do not make a width of 24"),
        ("y = ms.MultiHeadAttention x x x _ _ _ _ _ ends : num_heads=2", "past_sequence_length"),
        ("y = ms.GroupQueryAttention x narrow narrow past past lasts 4 : num_heads=2 kv_num_heads=1", "out of range"),
        ("y = ms.MatMulNBits x codes row : K=8 N=8 bits=3 block_size=16", "bits is 3"),
        ("y = ms.MatMulNBits x codes row : K=8 N=8 block_size=8", "block_size is 8"),
        ("y = ms.MatMulNBits x codes row : K=8 N=8 block_size=24", "block_size is 24"),
        ("y = MatMulInteger x codes", "the weight is bytes"),
    ] {
        assert_refused(with(&x, text, &weights).call(&[&x]), cause);
    }
    Ok(())
}
