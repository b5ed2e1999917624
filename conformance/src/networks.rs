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

/// All of them.
pub fn all() -> Result<Vec<Subject>> {
    let g = &Generator::new(1);
    let models = [
        ("BERT", bert(g)?),
        ("Llama", llama(g)?),
        ("windowed attention", windowed(g)?),
        ("an LSTM and a GRU", recurrent(g)?),
        ("a recurrence's gradients", recurrent_gradients(g)?),
        ("loops and branches", controlled(g)?),
    ];
    let mut subjects = assorted()?;
    for (name, function) in models {
        let tokens = |(set, length): (usize, usize)| Ok(vec![g.integers(&[1 + set % 3, length], 0, WORDS as i64)?]);
        let inputs = LENGTHS.into_iter().enumerate().map(tokens).collect::<Result<_>>()?;
        subjects.push(Subject {
            name: name.into(),
            function,
            dimensions: vec![(0, 0, "batch"), (0, 1, "length")],
            inputs,
        });
    }
    Ok(subjects)
}

/// Token 0 is padding.
fn bert(g: &Generator) -> Result<Function> {
    let (words, places, norm) = (Embedding::new(WORDS, 16, g)?, Embedding::new(600, 16, g)?, LayerNorm::new(16)?);
    let (block, pooler) = (TransformerBlock::new(MultiHeadAttention::new(16, 4, g)?, g)?, Linear::new(16, 16, g)?);
    Ok(Box::new(move |x| {
        let embedded = words.forward(x[0])?.add(&places.weight.get().narrow_dims(0, 0, x[0].dim(1)?)?)?;
        let is_word = x[0].gt(&x[0].zeros_like()?)?.unsqueeze(1)?.unsqueeze(1)?;
        let hidden = block.forward_masked(&norm.forward(&embedded)?, Some(&is_word))?;
        Ok(vec![pooler.forward(&hidden.select(1, 0)?)?.tanh()?, hidden])
    }))
}

fn llama(g: &Generator) -> Result<Function> {
    let (words, norm) = (Embedding::new(WORDS, 16, g)?, RmsNorm::new(16)?);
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
        let (hidden, at) = (words.forward(x[0])?.unsqueeze(1)?, x[0].dim(1)?.arange(Dtype::F32)?);
        let near = at.unsqueeze(1)?.sub(&at)?.abs()?.le(&Tensor::scalar(20f32)?)?;
        let length = x[0].dim(1)?;
        let band = Tensor::full_dims(&[length, length], 1.0, Dtype::Bool)?.tril(0)?.triu(-30)?;
        let attend = |mask: &Tensor| hidden.attention(&hidden, &hidden, Some(mask), AttentionOptions::default());
        Ok(vec![attend(&near)?, attend(&band)?, hidden.narrow_dims(2, 0, length.min(40))?])
    }))
}

fn recurrent(g: &Generator) -> Result<Function> {
    let (words, lstm, gru) = (Embedding::new(WORDS, 5, g)?, Lstm::new(5, 7, g)?, Gru::new(7, 3, g)?);
    Ok(Box::new(move |x| {
        let (states, [_, cell]) = lstm.forward_from(&words.forward(x[0])?, None)?;
        Ok(vec![gru.forward(&states.flip(&[1])?)?, cell, states])
    }))
}

fn recurrent_gradients(g: &Generator) -> Result<Function> {
    let (words, gru) = (Embedding::new(WORDS, 5, g)?, Gru::new(5, 3, g)?);
    Ok(Box::new(move |x| {
        let loss = gru.forward(&words.forward(x[0])?)?.square()?.mean(None, false)?;
        grad(&loss, &[&gru.hidden.weight.get(), &words.weight.get()])
    }))
}

fn controlled(g: &Generator) -> Result<Function> {
    let words = Embedding::new(WORDS, 3, g)?;
    Ok(Box::new(move |x| {
        let (hidden, one) = (words.forward(x[0])?, Tensor::scalar(1f32)?);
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

fn assorted() -> Result<Vec<Subject>> {
    let g = &Generator::new(0);
    let floats = |shape: &[usize]| g.normal(shape, 0.0, 1.0, Dtype::F32);
    let tokens =
        |sizes: &[[usize; 2]]| sizes.iter().map(|shape| Ok(vec![g.integers(shape, 0, 11)?])).collect::<Result<_>>();
    let sequences = vec![(0, 0, "batch"), (0, 1, "length")];
    let subject =
        |name: &str, function, dimensions, inputs| Subject { name: name.into(), function, dimensions, inputs };

    let (words, places) = (Embedding::new(11, 16, g)?, Embedding::new(64, 16, g)?);
    let block = TransformerBlock::new(MultiHeadAttention::new(16, 4, g)?.causal(true), g)?;
    let decoder: Function = Box::new(move |x| {
        let positions = x[0].dim(1)?.arange(Dtype::I64)?;
        let logits = words.logits(&block.forward(&words.forward(x[0])?.add(&places.forward(&positions)?)?)?)?;
        Ok(vec![logits.select(1, -1)?, logits.cross_entropy(x[0], Reduce::Mean)?, logits])
    });

    let (table, mix) = (floats(&[11, 24])?, Linear::new(24, 24, g)?);
    let rotary: Function = Box::new(move |x| {
        let heads = |y: Tensor| y.reshape_dims(&[y.dim(0)?, y.dim(1)?, 4.into(), 6.into()])?.swap_axes(1, 2);
        let y = table.embedding(x[0])?.rms_norm(1e-6)?;
        let (q, v) = (heads(mix.forward(&y)?)?.rope(RopeOptions::default())?, heads(y.silu()?)?.narrow(1, 0, 2)?);
        let padding = x[0].gt(&x[0].zeros_like()?)?.unsqueeze(1)?.unsqueeze(1)?;
        let mixed = q.attention(&v, &v, Some(&padding), Default::default())?;
        Ok(vec![mixed.mean(Some(&[2]), false)?, y.sigmoid()?.gated_scan(&y)?.variance(Some(&[0, 1]), false)?])
    });

    let (first, norm) =
        (Conv2d::new(3, 8, [3, 3], ConvOptions::default().stride([2, 2]).padding([1, 1]), g)?, BatchNorm::new(8)?);
    norm.forward(&floats(&[4, 8, 2, 2])?)?;
    norm.eval();
    let filter = floats(&[8, 2, 2, 2])?;
    let images: Function = Box::new(move |x| {
        let y =
            norm.forward(&first.forward(&x[0].pad(&[[0, 0], [0, 0], [1, 2], [2, 0]], PadMode::Reflect)?)?)?.relu()?;
        let y = y.max_pool2d(PoolOptions::new([3, 3]).stride([2, 2]).padding([1, 1]))?;
        let doubled = y.interpolate_dims([y.dim(2)? * 2, y.dim(3)? * 2], Interpolation::Bilinear, false)?;
        let spread = doubled.conv_transpose2d(&filter, None, ConvOptions::default().stride([2, 2]))?;
        Ok(vec![y.adaptive_avg_pool2d([1, 1])?, Flatten.forward(&spread)?])
    });
    let pictures = [[1, 3, 24, 20], [3, 3, 9, 31], [2, 3, 64, 5]].iter().map(|shape| Ok(vec![floats(shape)?]));

    let layers = [Linear::new(5, 7, g)?, Linear::new(7, 1, g)?];
    let gradients: Function = Box::new(move |x| {
        let loss = layers[1].forward(&layers[0].forward(x[0])?.gelu()?)?.mse_loss(x[1], Reduce::Mean)?;
        let gradients = grad(&loss, &refs(&layers.parameters().iter().map(gannet::Var::get).collect::<Vec<_>>()))?;
        Ok([vec![gannet::optim::global_norm(&refs(&gradients))?], gradients].concat())
    });
    let rows = [4, 1, 100].iter().map(|&rows| Ok(vec![floats(&[rows, 5])?, floats(&[rows, 1])?]));

    Ok(vec![
        subject("a decoder", decoder, sequences.clone(), tokens(&[[1, 12], [5, 1], [3, 64], [4, 4]])?),
        subject("rotary attention and a scan", rotary, sequences, tokens(&[[2, 32], [1, 1], [7, 32], [40, 5]])?),
        subject(
            "a convolutional net",
            images,
            vec![(0, 0, "n"), (0, 2, "h"), (0, 3, "w")],
            pictures.collect::<Result<_>>()?,
        ),
        subject("a perceptron's gradients", gradients, vec![(0, 0, "n"), (1, 0, "n")], rows.collect::<Result<_>>()?),
    ])
}
