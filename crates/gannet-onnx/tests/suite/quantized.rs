//! Quantised operators on the integer kernels, against the same in floats. `tools/parity/onnx_microsoft.py` compares them
//! with ONNX Runtime.

use gannet_core::ir::array;
use gannet_core::{BlockFormat, Dtype, Generator, Result, Tensor};
use gannet_nn::nn::{Embedding, Linear, Module};
use gannet_onnx::proto::{OperatorSetIdProto, TensorProto, data_type};
use gannet_onnx::{Export, LoadOptions, Model};

use crate::build::{graph, model};
use crate::{assert_close, assert_refused, normal, try_load, values};

pub type Weights<'a> = &'a [(&'a str, Tensor)];

pub fn stored(name: &str, x: &Tensor) -> TensorProto {
    let raw_data = Some(array("test", &x.to_contiguous().unwrap()).unwrap().as_bytes().to_vec().into());
    let dims = x.shape().iter().map(|&len| len as i64).collect();
    TensorProto { name: name.into(), dims, data_type: data_type::of(x.dtype()), raw_data, ..Default::default() }
}

/// The model of `text` from `inputs` to `y`, in which `ms` is `com.microsoft`.
pub fn try_with(inputs: &str, text: &str, initializer: Vec<TensorProto>) -> Result<Model> {
    let mut proto = model(graph(inputs, &text.replace("ms.", "com.microsoft."), "y"), 23);
    proto.graph.as_mut().unwrap().initializer = initializer;
    proto.opset_import.push(OperatorSetIdProto { domain: "com.microsoft".into(), version: 1 });
    try_load(&proto)
}

#[track_caller]
pub fn with(x: &Tensor, text: &str, weights: Weights) -> Model {
    let initializer = weights.iter().map(|(name, x)| stored(name, x)).collect();
    try_with(&format!("x:{}", data_type::of(x.dtype())), text, initializer).unwrap()
}

fn bytes(shape: &[usize], dtype: Dtype, seed: u64) -> Tensor {
    Generator::new(seed).integers(shape, 0, 256).unwrap().cast(dtype).unwrap()
}

fn scales(shape: &[usize]) -> Tensor {
    Generator::new(9).uniform(shape, 0.001, 0.002, Dtype::F32).unwrap()
}

/// Checks that `model` has this `step`, and gives what is `expected` also once it has been exported, alone and traced.
#[track_caller]
fn check(model: &Model, x: &Tensor, step: &str, expected: &Tensor) {
    let plan = model.plan(&[x]).unwrap().to_string();
    assert!(plan.contains(step), "{plan}");
    let exports = [model.export(&[x]), Export::function(|x| model.call(x), &[x])];
    let again = exports.map(|export| Model::from_bytes(&export.to_bytes().unwrap(), LoadOptions::default()).unwrap());
    for model in [model].into_iter().chain(&again) {
        let y = model.call(&[x]).unwrap().remove(0);
        assert_eq!(y.shape(), expected.shape(), "{plan}");
        assert_close(&y, &values(expected), &plan);
    }
}

#[test]
fn products_of_bytes_are_exact() -> Result<()> {
    for [own, weights] in [[Dtype::U8, Dtype::I8], [Dtype::I8, Dtype::U8]] {
        let (x, w) = (bytes(&[2, 3, 301], own, 0), bytes(&[301, 19], weights, 1));
        let (rows, columns) = (bytes(&[3], own, 2), bytes(&[19], weights, 3));
        let centred = |x: &Tensor, zero: &Tensor| x.cast(Dtype::I32)?.sub(&zero.cast(Dtype::I32)?);
        let expected = centred(&x, &rows.unsqueeze(1)?)?.matmul(&centred(&w, &columns)?)?;
        let weights = [("w", w), ("rows", rows), ("columns", columns)];
        // The second reader of the weight needs it as it is.
        let text = "p = MatMulInteger x w rows columns; n = Size w; c = Cast n : to=6; d = Sub c c; y = Add p d";
        let model = with(&x, text, &weights);
        assert_eq!(model.call(&[&x])?[0].to_vec::<i32>()?, expected.to_vec::<i32>()?);
        check(&model, &x, "integer_product", &expected);
    }
    Ok(())
}

#[test]
fn operators_between_dequantised_pairs_run_in_integers() -> Result<()> {
    for (node, [input, weight], axis) in [
        ("MatMul a b", [&[2, 3, 40][..], &[40, 5]], 1),
        ("Gemm a b bias : transB=1", [&[3, 40], &[5, 40]], 0),
        ("Conv a b bias : pads=[1,0,2,1] strides=[2,1] dilations=[1,2]", [&[2, 3, 7, 6], &[5, 3, 3, 2]], 0),
        ("Conv a b", [&[1, 3, 7], &[5, 3, 1]], 0),
    ] {
        let (x, zero) = (bytes(input, Dtype::U8, 0), bytes(&[], Dtype::U8, 1));
        let weights = [
            ("w", bytes(weight, Dtype::I8, 2)),
            ("zeros", bytes(&[5], Dtype::I8, 3)),
            ("scales", scales(&[5])),
            ("zero", zero),
            ("bias", normal(&[5], 4)),
        ];
        let text = |more: &str| {
            format!(
                "a = DequantizeLinear x 0.01 zero; c = DequantizeLinear w scales zeros : axis={axis}; b = {more}; y = {node}"
            )
        };
        let floats = with(&x, &text("Mul c 1.0"), &weights);
        assert!(!floats.plan(&[&x])?.to_string().contains("integer_product"));
        check(&with(&x, &text("Identity c"), &weights), &x, "integer_product", &floats.call(&[&x])?[0]);
    }
    Ok(())
}

#[test]
fn weights_in_blocks_stay_packed() -> Result<()> {
    for (bits, block, zeros) in [(4, 32, "_"), (4, 16, "zeros"), (2, 64, "zeros"), (8, 512, "_")] {
        let (x, count) = (normal(&[3, 300], 0), 300usize.div_ceil(block));
        let weights = [
            ("w", bytes(&[7, count, block * bits / 8], Dtype::U8, 1)),
            ("scales", scales(&[7 * count])),
            ("zeros", bytes(&[7 * (count * bits).div_ceil(8)], Dtype::U8, 2)),
            ("blocks", Tensor::from_vec([300], (0..300).map(|term| term / block as i32).collect())?),
            ("bias", normal(&[7], 3)),
        ];
        let model = |listed: &str, level: usize| {
            let sizes = format!("K=300 N=7 bits={bits} block_size={block} accuracy_level={level}");
            with(&x, &format!("y = ms.MatMulNBits x w scales {zeros} {listed} bias : {sizes}"), &weights)
        };
        // With a list of each term's block it is computed in floats.
        let expected = model("blocks", 0).call(&[&x])?.remove(0);
        check(&model("_", 0), &x, "quantized_linear", &expected);
        let gap: f64 = model("_", 4).call(&[&x])?[0].sub(&expected)?.abs()?.max_all()?.item()?;
        assert!(gap > 1e-6 && gap < 0.05, "{gap}");
    }
    Ok(())
}

#[test]
fn integers_of_four_bits_are_packed_too() -> Result<()> {
    const INT4: i32 = 22;
    let codes = TensorProto { dims: vec![32, 32], data_type: INT4, ..stored("w", &bytes(&[512], Dtype::U8, 0)) };
    let initializer = || vec![codes.clone(), stored("down", &scales(&[2, 32])), stored("along", &scales(&[32, 2]))];
    let (x, rows) = (normal(&[3, 32], 1), Tensor::from_vec([2], vec![31i64, 4])?);
    let product = |more: &str| {
        try_with(
            "x:1",
            &format!("c = DequantizeLinear w down : axis=0 block_size=16; b = {more}; y = MatMul x b"),
            initializer(),
        )
    };
    check(&product("Identity c")?, &x, "quantized_linear", &product("Mul c 1.0")?.call(&[&x])?[0]);
    let floats = try_with("x:7", "t = DequantizeLinear w along : axis=1 block_size=16; y = Gather t x", initializer())?;
    let packed = try_with("x:7", "y = ms.GatherBlockQuantized w x along : block_size=16", initializer())?;
    check(&packed, &rows, "u8[32, 16]", &floats.call(&[&rows])?[0]);
    Ok(())
}

#[test]
fn a_file_cannot_claim_that_a_weight_is_packed() {
    let mut proto =
        model(graph("x:1", "y = com.microsoft.MatMulNBits x w : K=32 N=16 block_size=32 packed=1", "y"), 23);
    proto.opset_import.push(OperatorSetIdProto { domain: "com.microsoft".into(), version: 1 });
    let graph = proto.graph.as_mut().unwrap();
    graph.initializer = vec![stored("w", &bytes(&[1], Dtype::I32, 0))];
    graph.node[0].attribute[3].name = "packed from scales".into();
    assert_refused(try_load(&proto).unwrap().call(&[&normal(&[32], 0)]), "MatMulNBits");
}

#[test]
fn quantised_layers_are_exported_as_their_floats() -> Result<()> {
    let generator = &Generator::new(0);
    let (table, layer) = (Embedding::new(9, 32, generator)?, Linear::new(32, 32, generator)?);
    let forward = |x: &[&Tensor]| Ok(vec![table.logits(&layer.forward(&table.forward(x[0])?)?)?]);
    (&table, &layer).quantize(BlockFormat::Q4_1)?;
    let export = Export::function(forward, &[&generator.integers(&[2], 0, 9)?]).name_dimension(0, 0, "length");
    let (again, tokens) =
        (Model::from_bytes(&export.to_bytes()?, LoadOptions::default())?, generator.integers(&[5], 0, 9)?);
    (&table, &layer).dequantize()?;
    assert_close(&again.call(&[&tokens])?[0], &values(&forward(&[&tokens])?[0]), "the export");
    Ok(())
}

#[test]
fn a_quantised_layer_inside_a_loop_or_a_branch_is_exported_as_its_floats() -> Result<()> {
    let layer = Linear::new(32, 32, &Generator::new(0))?;
    let step = |state: &[&Tensor], _: &[&Tensor]| Ok((vec![layer.forward(state[0])?], Vec::new()));
    let forward = |x: &[&Tensor]| {
        let state = gannet_graph::scan(step, x, &[], 3)?.0.remove(0);
        let is_positive = state.sum(None, false)?.gt_scalar(0.0)?;
        let once = |x: &[&Tensor]| Ok(vec![layer.forward(x[0])?]);
        gannet_graph::cond(&is_positive, once, |x| once(&[&x[0].neg()?]), &[&state])
    };
    layer.quantize(BlockFormat::Q4_1)?;
    let x = normal(&[2, 32], 1);
    let again = Model::from_bytes(&Export::function(forward, &[&x]).to_bytes()?, LoadOptions::default())?;
    layer.dequantize()?;
    assert_close(&again.call(&[&x])?[0], &values(&forward(&[&x])?[0]), "the export");
    Ok(())
}
