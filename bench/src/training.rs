//! The workloads that are a whole training step: the models of `peers/torch_peer.py`.

use gannet::nn::{Embedding, LayerNorm, Linear, Lstm, Module, MultiHeadAttention, TransformerBlock};
use gannet::{AdamW, ConvOptions, Dtype, Generator, PoolOptions, Reduce, Result, Tensor, Var, grad_tracked};

use crate::{Entry, Workload};

pub const WORKLOADS: &[Entry] = &[
    ("train_mlp_tiny", || mlp(&[16, 32, 32, 4], 16)),
    ("train_mlp", || mlp(&[784, 256, 128, 10], 128)),
    ("train_gpt", || gpt(12, 64)),
    ("train_gpt_bf16", || gpt_in(Dtype::BF16, 12, 64)),
    ("train_cnn", cnn),
    ("train_scan", || scan(512)),
    ("train_pinn", pinn),
    ("train_lstm", lstm),
];

/// An AdamW step with PyTorch's defaults, which skip a parameter that the loss does not reach.
pub fn training<M: Module + Send + Sync + 'static>(
    model: M,
    inputs: Vec<Tensor>,
    loss: impl Fn(&M, &[&Tensor]) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Workload> {
    let optimizer = AdamW::options(1e-4).decay(0.01).allow_unused(true).build(&model)?;
    Ok(Workload::Function(Box::new(move |inputs| Ok(vec![optimizer.step(loss(&model, inputs)?)?])), inputs))
}

fn dense(widths: &[usize], generator: &Generator) -> Result<Vec<Linear>> {
    widths.windows(2).map(|pair| Linear::new(pair[0], pair[1], generator)).collect()
}

fn through(layers: &[Linear], x: &Tensor, activation: fn(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
    layers[1..].iter().try_fold(layers[0].forward(x)?, |x, layer| layer.forward(&activation(&x)?))
}

pub fn labelled(shape: &[usize], classes: usize, generator: &Generator) -> Result<Vec<Tensor>> {
    Ok(vec![generator.normal(shape, 0.0, 1.0, Dtype::F32)?, generator.integers(&shape[..1], 0, classes as i64)?])
}

fn mlp(widths: &[usize], batch: usize) -> Result<Workload> {
    let generator = Generator::new(0);
    let inputs = labelled(&[batch, widths[0]], widths[widths.len() - 1], &generator)?;
    training(dense(widths, &generator)?, inputs, |layers, x| {
        through(layers, x[0], Tensor::relu)?.cross_entropy(x[1], Reduce::Mean)
    })
}

#[derive(Module)]
struct Gpt {
    tokens: Embedding,
    positions: Embedding,
    blocks: Vec<TransformerBlock>,
    norm: LayerNorm,
}

pub fn gpt(batch: usize, length: usize) -> Result<Workload> {
    gpt_in(Dtype::F32, batch, length)
}

fn gpt_in(products: Dtype, batch: usize, length: usize) -> Result<Workload> {
    let (vocabulary, width, generator) = (65, 128, &Generator::new(0));
    let block = |_| TransformerBlock::new(MultiHeadAttention::new(width, 4, generator)?.causal(true), generator);
    let model = Gpt {
        tokens: Embedding::new(vocabulary, width, generator)?,
        positions: Embedding::new(length, width, generator)?,
        blocks: (0..4).map(block).collect::<Result<_>>()?,
        norm: LayerNorm::new(width)?,
    };
    let tokens = || generator.integers(&[batch, length], 0, vocabulary as i64);
    let loss = |model: &Gpt, x: &[&Tensor]| {
        let embedded = model.tokens.forward(x[0])?.add(&model.positions.weight.get())?;
        let hidden = model.blocks.iter().try_fold(embedded, |hidden, block| block.forward(&hidden))?;
        let logits = model.tokens.logits(&model.norm.forward(&hidden)?)?;
        logits.reshape(&[x[1].numel() as isize, -1])?.cross_entropy(&x[1].flatten()?, Reduce::Mean)
    };
    training(model, vec![tokens()?, tokens()?], move |model, x| match products {
        Dtype::F32 => loss(model, x),
        dtype => gannet::nn::mixed_precision(dtype, || loss(model, x)),
    })
}

#[derive(Module)]
struct Cnn {
    filters: Vec<Var>,
    biases: Vec<Var>,
    head: Linear,
}

fn cnn() -> Result<Workload> {
    let generator = Generator::new(0);
    let (mut filters, mut biases) = (Vec::new(), Vec::new());
    for (inputs, outputs) in [(1, 32), (32, 64)] {
        let bound = (inputs as f64 * 9.0).powf(-0.5);
        filters.push(Var::new(generator.uniform(&[outputs, inputs, 3, 3], -bound, bound, Dtype::F32)?));
        biases.push(Var::new(generator.uniform(&[outputs], -bound, bound, Dtype::F32)?));
    }
    let model = Cnn { filters, biases, head: Linear::new(64 * 7 * 7, 10, &generator)? };
    training(model, labelled(&[64, 1, 28, 28], 10, &generator)?, |model, x| {
        let mut image = x[0].clone();
        for (filter, bias) in model.filters.iter().zip(&model.biases) {
            image = image.conv2d(&filter.get(), Some(&bias.get()), ConvOptions::default().padding([1, 1]))?;
            image = image.relu()?.max_pool2d(PoolOptions::new([2, 2]))?;
        }
        model.head.forward(&image.reshape(&[64, -1])?)?.cross_entropy(x[1], Reduce::Mean)
    })
}

pub fn scan(length: usize) -> Result<Workload> {
    let generator = Generator::new(0);
    let normal = || generator.normal(&[8, length, 128], 0.0, 1.0, Dtype::F32);
    training(dense(&[128; 3], &generator)?, vec![normal()?, normal()?], |layers, x| {
        layers[0].forward(x[0])?.sigmoid()?.gated_scan(&layers[1].forward(x[0])?)?.mse_loss(x[1], Reduce::Mean)
    })
}

fn pinn() -> Result<Workload> {
    let x = Tensor::from_vec([1024, 1], (0..1024).map(|i| i as f32 / 511.5 - 1.0).collect())?;
    let source = x.mul_scalar(3.0)?.sin()?;
    training(dense(&[1, 64, 64, 64, 1], &Generator::new(0))?, vec![x, source], |layers, inputs| {
        let x = inputs[0].with_requires_grad();
        let slope = grad_tracked(&through(layers, &x, Tensor::tanh)?.sum(None, false)?, &[&x])?;
        grad_tracked(&slope[0].sum(None, false)?, &[&x])?[0].mse_loss(inputs[1], Reduce::Mean)
    })
}

fn lstm() -> Result<Workload> {
    let generator = Generator::new(0);
    let layers = vec![Lstm::new(128, 256, &generator)?, Lstm::new(256, 256, &generator)?];
    let normal = |width| generator.normal(&[32, 64, width], 0.0, 1.0, Dtype::F32);
    training(layers, vec![normal(128)?, normal(256)?], |layers, x| {
        layers[1].forward(&layers[0].forward(x[0])?)?.mse_loss(x[1], Reduce::Mean)
    })
}
