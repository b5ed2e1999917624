//! Quantised matrices, alone and in layers, beside every transform.

use gannet::io::{Archive, Checkpoint, load, save_npz, save_safetensors, save_safetensors_sharded};
use gannet::nn::{Embedding, Gru, Linear, Lora, Module, MultiHeadAttention, mixed_precision};
use gannet::{AdamW, BlockFormat, Dtype, Generator, QuantizedMatrix, Reduce, Result, Tensor, Var};
use gannet::{checkpoint, compile, grad, gradcheck, jvp, randn_f32, vmap};

/// Of what the Python package `gguf` makes of the bytes in the test below, for each of `BlockFormat::ALL`.
const HASHES: [u32; 13] = [
    0xa08f_0400,
    0xdabc_c7cb,
    0xee87_2600,
    0x332c_b5d8,
    0x33f5_b5c0,
    0x616c_fd00,
    0x297c_f800,
    0x21a8_2f12,
    0x85dd_6bc0,
    0x57b5_d152,
    0x71d0_4940,
    0x8f99_2e68,
    0x0060_0000,
];

fn values(x: &Tensor) -> Vec<f32> {
    x.detach().cast(Dtype::F32).unwrap().to_vec().unwrap()
}

/// The size of the difference, relative to that of `expected`.
#[track_caller]
fn error(found: &Tensor, expected: &Tensor) -> f32 {
    assert_eq!(found.shape(), expected.shape());
    let (found, expected) = (values(found), values(expected));
    let difference: f32 = found.iter().zip(&expected).map(|(a, b)| (a - b).powi(2)).sum();
    (difference / expected.iter().map(|x| x * x).sum::<f32>()).sqrt()
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, cause: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(cause), "{message:?} does not say {cause:?}");
}

#[derive(Module)]
struct Network {
    tokens: Embedding,
    hidden: Linear,
    narrow: Linear,
    head: Embedding,
}

impl Network {
    fn new(seed: u64) -> Result<Self> {
        let generator = &Generator::new(seed);
        let tokens = Embedding::new(21, 256, generator)?;
        Ok(Self {
            head: tokens.clone(),
            tokens,
            hidden: Linear::new(256, 40, generator)?,
            narrow: Linear::new(40, 256, generator)?,
        })
    }

    fn forward(&self, tokens: &Tensor) -> Result<Tensor> {
        let x = self.tokens.forward(tokens)?;
        self.head.logits(&x.add(&self.narrow.forward(&self.hidden.forward(&x)?.silu()?)?)?)
    }
}

fn tokens() -> Tensor {
    Generator::new(1).integers(&[2, 5], 0, 21).unwrap()
}

#[test]
fn every_format_has_the_values_that_gguf_gives_it() -> Result<()> {
    for (&format, expected) in BlockFormat::ALL.iter().zip(HASHES) {
        let row = 512 / format.block_len() * format.block_bytes();
        let blocks = Tensor::from_vec(
            [17, row],
            (0..17 * row as u64).map(|at| ((at * at * 31 + at * 7 + at / 13) % 251) as u8).collect(),
        )?;
        let matrix = QuantizedMatrix::from_blocks(&blocks, format)?;
        let bits = values(&matrix.dequantize()?).into_iter().map(|x| if x.is_nan() { 0 } else { x.to_bits() });
        assert_eq!(bits.fold(0u32, |hash, bits| hash.wrapping_mul(31).wrapping_add(bits)), expected, "{format}");
        assert_eq!(matrix.to_blocks()?.to_vec::<u8>()?, blocks.to_vec::<u8>()?);
    }
    Ok(())
}

#[test]
fn a_product_is_that_of_the_weights_in_any_dtype_layout_and_direction() -> Result<()> {
    let matrix = QuantizedMatrix::new(&randn_f32(&[37, 96], 0)?, BlockFormat::Q5_1)?;
    for weight in [matrix.t(), matrix.clone()] {
        let ([inputs, outputs], floats) = (weight.shape(), weight.dequantize()?);
        let (all, bias) = (randn_f32(&[inputs, 3, 2], 1)?.permute(&[2, 1, 0])?, randn_f32(&[outputs], 2)?);
        for x in [all.clone(), all.select(0, 1)?.select(0, 0)?, all.flip(&[2])?] {
            for (dtype, tolerance) in [(Dtype::F32, 0.01), (Dtype::F64, 1e-6), (Dtype::BF16, 0.02), (Dtype::F16, 0.01)]
            {
                let y = weight.linear(&x.cast(dtype)?, Some(&bias))?;
                assert!(
                    y.dtype() == dtype && error(&y, &x.linear(&floats, Some(&bias))?) < tolerance,
                    "{weight:?} {dtype}"
                );
            }
        }
        assert_eq!(weight.linear(&all.narrow(0, 0, 0)?, None)?.shape(), [0, 3, outputs]);
        let rows = Tensor::from_vec([2, 1], vec![36i32, 0])?;
        assert_eq!(values(&weight.embedding(&rows)?), values(&floats.embedding(&rows)?));
    }
    Ok(())
}

#[test]
fn gradients_are_those_of_the_weights() -> Result<()> {
    // More weights than one slab has.
    let weight = QuantizedMatrix::from_blocks(
        &Generator::new(0).integers(&[4200, 32 * 18], 0, 40)?.cast(Dtype::U8)?,
        BlockFormat::Q4_0,
    )?
    .t();
    let (x, bias) = (randn_f32(&[3, 1024], 1)?.with_requires_grad(), randn_f32(&[4200], 2)?.with_requires_grad());
    let (floats, upstream) = (weight.dequantize()?, randn_f32(&[3, 4200], 3)?);
    let gradients = |y: Tensor| grad(&y.mul(&upstream)?.sum(None, false)?, &[&x, &bias]);
    let (found, expected) = (gradients(weight.linear(&x, Some(&bias))?)?, gradients(x.linear(&floats, Some(&bias))?)?);
    assert!(found.iter().zip(&expected).all(|(found, expected)| error(found, expected) < 1e-5));
    let (_, tangent) = jvp(|x| Ok(vec![weight.linear(x[0], None)?]), &[&x.detach()], &[&x.detach()])?;
    assert!(error(&tangent[0], &x.matmul(&floats)?) < 1e-5);

    let small = QuantizedMatrix::new(&randn_f32(&[3, 32], 4)?, BlockFormat::Q8_0)?.t();
    gradcheck(
        |x| Ok(vec![small.linear(x[0], None)?.sin()?]),
        &[&randn_f32(&[2, 32], 5)?.cast(Dtype::F64)?.with_requires_grad()],
    )
}

#[test]
fn a_module_gives_the_same_compiled_mapped_and_in_mixed_precision() -> Result<()> {
    let (network, tokens) = (Network::new(0)?, tokens());
    let compiled = compile(|x| Ok(vec![network.forward(x[0])?]));
    let (floats, count) = (compiled.call(&[&tokens])?.remove(0), network.parameter_count());
    network.quantize(BlockFormat::Q6_K)?;
    let eager = network.forward(&tokens)?;
    assert!((1e-4..0.03).contains(&error(&eager, &floats)));
    // 40 inputs are no whole blocks.
    assert!(network.head.weight.quantized().is_some() && network.narrow.weight.quantized().is_none());
    assert!(
        network.parameter_count() == count && network.summary().contains("[256, 40]  q6_k"),
        "{}",
        network.summary()
    );

    assert_eq!(values(&compiled.call(&[&tokens])?[0]), values(&eager));
    assert_eq!(values(&vmap(|x| Ok(vec![network.forward(x[0])?]), &[&tokens], &[Some(0)])?[0]), values(&eager));
    assert!(error(&mixed_precision(Dtype::BF16, || network.forward(&tokens))?, &eager) < 0.02);
    let (weight, x, biases) =
        (network.hidden.weight.quantized().unwrap(), randn_f32(&[3, 256], 1)?, randn_f32(&[2, 40], 2)?);
    let each = vmap(|bias| Ok(vec![weight.linear(&x, Some(bias[0]))?]), &[&biases], &[Some(0)])?;
    assert_eq!(values(&each[0].select(0, 1)?), values(&weight.linear(&x, Some(&biases.select(0, 1)?))?));

    network.dequantize()?;
    assert!(error(&compiled.call(&[&tokens])?[0], &eager) < 0.01 && network.tokens.weight.get().requires_grad());
    assert_refused(network.quantize(BlockFormat::Q4_0), "another format");
    Ok(())
}

#[test]
fn layers_that_hold_linear_ones_take_them_quantised() -> Result<()> {
    let (generator, x) = (&Generator::new(0), randn_f32(&[2, 3, 32], 1)?);
    let (attention, gru) = (MultiHeadAttention::new(32, 2, generator)?.causal(true), Gru::new(32, 32, generator)?);
    let outputs = || {
        let cached = attention.forward_cached(&x, &attention.cache(2, 4)?)?;
        Result::<_>::Ok([attention.forward(&x)?, attention.forward_cross(&x, &x, None)?, cached, gru.forward(&x)?])
    };
    let floats = outputs()?;
    (&attention, &gru).quantize(BlockFormat::Q8_0)?;
    assert!(outputs()?.iter().zip(&floats).all(|(found, expected)| (1e-5..0.02).contains(&error(found, expected))));
    Ok(())
}

#[test]
fn adapters_train_on_top_and_resume_exactly() -> Result<()> {
    let (folder, tokens) = (tempfile::tempdir().unwrap(), tokens());
    let path = folder.path().join("run");
    let start = |seed: u64| {
        let mut network = Network::new(seed)?;
        network.quantize(BlockFormat::Q4_K)?;
        network.freeze();
        network.hidden.adapter = Some(Lora::new(&network.hidden, 4, 8.0, &Generator::new(seed))?);
        Result::<_>::Ok((AdamW::new(&network, 0.01)?, std::sync::Arc::new(network)))
    };
    let train = |(optimizer, network): &(AdamW, std::sync::Arc<Network>), steps: usize| {
        let step = compile(|x| {
            let network = network.clone();
            let logits = checkpoint(move |x| Ok(vec![network.forward(x[0])?]), x)?.remove(0);
            Ok(vec![optimizer.step(logits.div_scalar(64.0)?.cross_entropy(&x[0].flip(&[1])?, Reduce::Mean)?)?])
        });
        (0..steps).map(|_| step.call(&[&tokens])?[0].item_f32()).collect::<Result<Vec<_>>>()
    };
    let (run, other) = (start(0)?, start(7)?);
    let (blocks, first) = (run.1.hidden.weight.quantized().unwrap().to_blocks()?, train(&run, 10)?);
    Checkpoint::save(&path, &run, &[])?;
    Checkpoint::open(&path)?.restore(&other)?;
    let rest = train(&run, 10)?;
    assert!(rest[9] < first[0] - 0.2 && rest == train(&other, 10)?, "{first:?} {rest:?}");
    assert_eq!(run.1.hidden.weight.quantized().unwrap().to_blocks()?.to_vec::<u8>()?, blocks.to_vec::<u8>()?);
    let x = randn_f32(&[256], 0)?;
    assert!(error(&run.1.hidden.merged()?.forward(&x)?, &run.1.hidden.forward(&x)?) < 0.01);
    Ok(())
}

#[test]
fn files_keep_the_weights_quantised() -> Result<()> {
    let (folder, network) = (tempfile::tempdir().unwrap(), Network::new(0)?);
    network.quantize(BlockFormat::IQ4_NL)?;
    let (path, archive) = (folder.path().join("file"), Archive::of(&network)?);
    save_safetensors(&path, &archive)?;
    save_safetensors_sharded(folder.path(), &archive, 4000)?;
    for file in [load(&path)?, load(folder.path())?] {
        let other = Network::new(1)?;
        file.load_into(&other)?;
        assert!(file.metadata.is_empty() && values(&other.forward(&tokens())?) == values(&network.forward(&tokens())?));
    }
    // What is no layer's weight gets the floats.
    let (alone, matrix) = (Var::new(Tensor::zeros(&[21, 256], Dtype::F64)?), &archive.quantized["tokens.weight"]);
    archive.clone().rename(|name| (name == "tokens.weight").then(|| "value".into()))?.load_into(&alone)?;
    assert_eq!((alone.get().dtype(), values(&alone.get())), (Dtype::F64, values(&matrix.dequantize()?)));

    // These blocks are as large.
    let other = Network::new(1)?;
    other.quantize(BlockFormat::Q4_0)?;
    assert_refused(archive.load_into(&other), "[21, 256] iq4_nl in the file, [21, 256] q4_0 in the module");
    assert_refused(Archive::of(&Network::new(2)?)?.load_into(&other), "f32 in the file");
    assert_refused(save_npz(&path, &archive), "is quantised");
    assert_refused(archive.tensor("tokens.weight"), "it is in `quantized`");
    Ok(())
}

#[test]
fn what_does_not_fit_is_refused_and_changes_nothing() -> Result<()> {
    let (format, x) = (BlockFormat::Q4_0, randn_f32(&[4, 32], 0)?);
    let matrix = QuantizedMatrix::new(&x, format)?;
    assert_refused(QuantizedMatrix::new(&x, BlockFormat::Q4_K), "not whole q4_k blocks of 256");
    assert_refused(QuantizedMatrix::new(&x.flatten()?, format), "not a matrix");
    assert_refused(QuantizedMatrix::new(&x.narrow(0, 0, 0)?, format), "not a matrix");
    assert_refused(QuantizedMatrix::new(&x.cast(Dtype::I8)?, format), "i8");
    assert_refused(QuantizedMatrix::from_blocks(&x.cast(Dtype::U8)?, format), "18 u8 each");
    assert_refused(matrix.linear(&x, None), "inner sizes differ");
    assert_refused(matrix.t().linear(&Tensor::scalar(1f32)?, None), "inner sizes differ");
    assert_refused(matrix.t().linear(&x, Some(&x)), "a bias of [4, 32]");
    assert_refused(matrix.embedding(&Tensor::scalar(4i64)?), "index 4 is out of range");
    assert!(compile(|x| QuantizedMatrix::new(x[0], format)?.dequantize().map(|x| vec![x])).plan(&[&x]).is_err());
    assert_refused(Linear::new(5, 32, &Generator::new(0))?.quantize(format), "a multiple of 32 inputs");

    let network = Network::new(0)?;
    network.hidden.weight.set(&network.hidden.weight.get().mul_scalar(f64::INFINITY)?)?;
    assert_refused(network.quantize(format), "hidden.weight");
    assert!(network.tokens.weight.quantized().is_none());
    Ok(())
}
