//! Whole models to export with named dimensions, and inputs of other sizes than those that they are exported at.

use gannet::nn::{BatchNorm, Conv2d, Embedding, Flatten, Gru, LayerNorm, Linear, Lstm, Module, MultiHeadAttention};
use gannet::nn::{RmsNorm, TransformerBlock};
use gannet::{AttentionOptions, ConvOptions, Dtype, Generator, Interpolation, PadMode, PoolOptions, Reduce, Result};
use gannet::{RopeOptions, Tensor, cond, grad, scan, vmap, while_loop};

use crate::evaluate::refs;
use crate::exports::{Function, Subject};

const WORDS: usize = 11;
/// The example's, then 1 and 2, then 10 and 100 times the example's.
const LENGTHS: [usize; 5] = [6, 1, 2, 60, 600];

/// The axes of a batch of tokens.
const SEQUENCES: [(usize, usize, &str); 2] = [(0, 0, "batch"), (0, 1, "length")];

/// All of them.
pub fn all() -> Result<Vec<Subject>> {
    let g = &Generator::new(0);
    let mut subjects = vec![decoder(g)?, rotary_and_scan(g)?, convolutional(g)?, perceptron_gradients(g)?];
    let g = &Generator::new(1);
    let models = [
        ("BERT", bert(g)?),
        ("Llama", llama(g)?),
        ("windowed attention", windowed(g)?),
        ("an LSTM and a GRU", recurrent(g)?),
        ("a recurrence's gradients", recurrent_gradients(g)?),
        ("loops and branches", controlled(g)?),
    ];
    let shapes: Vec<_> = LENGTHS.into_iter().enumerate().map(|(set, length)| [1 + set % 3, length]).collect();
    for (name, function) in models {
        subjects.push(on_tokens(name, function, &shapes, g)?);
    }
    Ok(subjects)
}

/// A function of a batch of tokens, with inputs of each of these `shapes`.
fn on_tokens(name: &str, function: Function, shapes: &[[usize; 2]], g: &Generator) -> Result<Subject> {
    let inputs = shapes.iter().map(|shape| Ok(vec![g.integers(shape, 0, WORDS as i64)?])).collect::<Result<_>>()?;
    Ok(Subject { name: name.into(), function, dimensions: SEQUENCES.into(), inputs })
}

fn floats(shape: &[usize], g: &Generator) -> Result<Tensor> {
    g.normal(shape, 0.0, 1.0, Dtype::F32)
}

/// Token 0 is padding.
fn bert(g: &Generator) -> Result<Function> {
    let words = Embedding::new(WORDS, 16, g)?;
    let places = Embedding::new(600, 16, g)?;
    let norm = LayerNorm::new(16)?;
    let block = TransformerBlock::new(MultiHeadAttention::new(16, 4, g)?, g)?;
    let pooler = Linear::new(16, 16, g)?;
    Ok(Box::new(move |x| {
        let embedded = words.forward(x[0])?.add(&places.weight.get().narrow_dims(0, 0, x[0].dim(1)?)?)?;
        let is_word = x[0].gt(&x[0].zeros_like()?)?.unsqueeze(1)?.unsqueeze(1)?;
        let hidden = block.forward_masked(&norm.forward(&embedded)?, Some(&is_word))?;
        Ok(vec![pooler.forward(&hidden.select(1, 0)?)?.tanh()?, hidden])
    }))
}

fn llama(g: &Generator) -> Result<Function> {
    let words = Embedding::new(WORDS, 16, g)?;
    let norm = RmsNorm::new(16)?;
    let attention = MultiHeadAttention::grouped(16, 4, 2, g)?.causal(true).rotary(RopeOptions::default());
    let [gate, up, down] = [Linear::new(16, 24, g)?, Linear::new(16, 24, g)?, Linear::new(24, 16, g)?];
    Ok(Box::new(move |x| {
        let hidden = words.forward(x[0])?;
        let hidden = hidden.add(&attention.forward(&norm.forward(&hidden)?)?)?;
        let normed = norm.forward(&hidden)?;
        let hidden = hidden.add(&down.forward(&gate.forward(&normed)?.silu()?.mul(&up.forward(&normed)?)?)?)?;
        Ok(vec![words.logits(&norm.forward(&hidden)?)?])
    }))
}

/// The window is wider than the example, so no trace of that could show it.
fn windowed(g: &Generator) -> Result<Function> {
    let words = Embedding::new(WORDS, 8, g)?;
    Ok(Box::new(move |x| {
        let hidden = words.forward(x[0])?.unsqueeze(1)?;
        let at = x[0].dim(1)?.arange(Dtype::F32)?;
        let near = at.unsqueeze(1)?.sub(&at)?.abs()?.le(&Tensor::scalar(20f32)?)?;
        let length = x[0].dim(1)?;
        let band = Tensor::full_dims(&[length, length], 1.0, Dtype::Bool)?.tril(0)?.triu(-30)?;
        let attend = |mask: &Tensor| hidden.attention(&hidden, &hidden, Some(mask), AttentionOptions::default());
        Ok(vec![attend(&near)?, attend(&band)?, hidden.narrow_dims(2, 0, length.min(40))?])
    }))
}

fn recurrent(g: &Generator) -> Result<Function> {
    let words = Embedding::new(WORDS, 5, g)?;
    let lstm = Lstm::new(5, 7, g)?;
    let gru = Gru::new(7, 3, g)?;
    Ok(Box::new(move |x| {
        let (states, [_, cell]) = lstm.forward_from(&words.forward(x[0])?, None)?;
        Ok(vec![gru.forward(&states.flip(&[1])?)?, cell, states])
    }))
}

fn recurrent_gradients(g: &Generator) -> Result<Function> {
    let words = Embedding::new(WORDS, 5, g)?;
    let gru = Gru::new(5, 3, g)?;
    Ok(Box::new(move |x| {
        let loss = gru.forward(&words.forward(x[0])?)?.square()?.mean(None, false)?;
        grad(&loss, &[&gru.hidden.weight.get(), &words.weight.get()])
    }))
}

fn controlled(g: &Generator) -> Result<Function> {
    let words = Embedding::new(WORDS, 3, g)?;
    Ok(Box::new(move |x| {
        let hidden = words.forward(x[0])?;
        let one = Tensor::scalar(1f32)?;
        let is_large = |state: &[&Tensor]| state[0].square()?.sum(None, false)?.gt(&one);
        let halve = |state: &[&Tensor]| Ok(vec![state[0].mul_scalar(0.5)?]);
        let shrunk = vmap(|row| while_loop(is_large, halve, row), &[&hidden], &[Some(0)])?;
        let is_long = x[0].dim(1)?.to_tensor(Dtype::F32)?.gt(&Tensor::scalar(30f32)?)?;
        let chosen = cond(&is_long, |y| Ok(vec![y[0].sin()?]), halve, &[&hidden])?;
        let step = |state: &[&Tensor], _: &[&Tensor]| Ok((vec![state[0].cos()?], vec![state[0].sum(None, false)?]));
        let (last, totals) = scan(step, &[&hidden.select(1, 0)?], &[], x[0].dim(1)?)?;
        Ok([shrunk, chosen, last, totals].concat())
    }))
}

fn decoder(g: &Generator) -> Result<Subject> {
    let (words, places) = (Embedding::new(WORDS, 16, g)?, Embedding::new(64, 16, g)?);
    let block = TransformerBlock::new(MultiHeadAttention::new(16, 4, g)?.causal(true), g)?;
    let function: Function = Box::new(move |x| {
        let positions = x[0].dim(1)?.arange(Dtype::I64)?;
        let logits = words.logits(&block.forward(&words.forward(x[0])?.add(&places.forward(&positions)?)?)?)?;
        Ok(vec![logits.select(1, -1)?, logits.cross_entropy(x[0], Reduce::Mean)?, logits])
    });

    on_tokens("a decoder", function, &[[1, 12], [5, 1], [3, 64], [4, 4]], g)
}

fn rotary_and_scan(g: &Generator) -> Result<Subject> {
    let table = floats(&[WORDS, 24], g)?;
    let mix = Linear::new(24, 24, g)?;
    let function: Function = Box::new(move |x| {
        let heads = |y: Tensor| y.reshape_dims(&[y.dim(0)?, y.dim(1)?, 4.into(), 6.into()])?.swap_axes(1, 2);
        let y = table.embedding(x[0])?.rms_norm(1e-6)?;
        let q = heads(mix.forward(&y)?)?.rope(RopeOptions::default())?;
        let v = heads(y.silu()?)?.narrow(1, 0, 2)?;
        let padding = x[0].gt(&x[0].zeros_like()?)?.unsqueeze(1)?.unsqueeze(1)?;
        let mixed = q.attention(&v, &v, Some(&padding), Default::default())?;
        Ok(vec![mixed.mean(Some(&[2]), false)?, y.sigmoid()?.gated_scan(&y)?.variance(Some(&[0, 1]), false)?])
    });

    on_tokens("rotary attention and a scan", function, &[[2, 32], [1, 1], [7, 32], [40, 5]], g)
}

fn convolutional(g: &Generator) -> Result<Subject> {
    let first = Conv2d::new(3, 8, [3, 3], ConvOptions::default().stride([2, 2]).padding([1, 1]), g)?;
    let norm = BatchNorm::new(8)?;
    norm.forward(&floats(&[4, 8, 2, 2], g)?)?;
    norm.eval();
    let filter = floats(&[8, 2, 2, 2], g)?;
    let function: Function = Box::new(move |x| {
        let y =
            norm.forward(&first.forward(&x[0].pad(&[[0, 0], [0, 0], [1, 2], [2, 0]], PadMode::Reflect)?)?)?.relu()?;
        let y = y.max_pool2d(PoolOptions::new([3, 3]).stride([2, 2]).padding([1, 1]))?;
        let doubled = y.interpolate_dims([y.dim(2)? * 2, y.dim(3)? * 2], Interpolation::Bilinear, false)?;
        let spread = doubled.conv_transpose2d(&filter, None, ConvOptions::default().stride([2, 2]))?;
        Ok(vec![y.adaptive_avg_pool2d([1, 1])?, Flatten.forward(&spread)?])
    });
    let shapes = [[1, 3, 24, 20], [3, 3, 9, 31], [2, 3, 64, 5]];
    let inputs = shapes.iter().map(|shape| Ok(vec![floats(shape, g)?])).collect::<Result<_>>()?;
    let dimensions = vec![(0, 0, "n"), (0, 2, "h"), (0, 3, "w")];
    Ok(Subject { name: "a convolutional net".into(), function, dimensions, inputs })
}

fn perceptron_gradients(g: &Generator) -> Result<Subject> {
    let layers = [Linear::new(5, 7, g)?, Linear::new(7, 1, g)?];
    let function: Function = Box::new(move |x| {
        let loss = layers[1].forward(&layers[0].forward(x[0])?.gelu()?)?.mse_loss(x[1], Reduce::Mean)?;
        let gradients = grad(&loss, &refs(&layers.parameters().iter().map(gannet::Var::get).collect::<Vec<_>>()))?;
        Ok([vec![gannet::optim::global_norm(&refs(&gradients))?], gradients].concat())
    });
    let batch = |rows: usize| Ok(vec![floats(&[rows, 5], g)?, floats(&[rows, 1], g)?]);
    let inputs = [4, 1, 100].into_iter().map(batch).collect::<Result<_>>()?;
    let dimensions = vec![(0, 0, "n"), (1, 0, "n")];
    Ok(Subject { name: "a perceptron's gradients".into(), function, dimensions, inputs })
}
