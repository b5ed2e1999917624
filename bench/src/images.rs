//! Training steps of ResNet-18 and MobileNetV2, as timm builds them.

use gannet::nn::{BatchNorm, Conv2d, Flatten, Layer, Linear, Module, Pool2d, Sequential};
use gannet::{ConvOptions, Generator, PoolOptions, Reduce, Result, Tensor};

use crate::training::{labelled, training};
use crate::{Entry, Workload};

pub const WORKLOADS: &[Entry] = &[("train_resnet18", resnet18), ("train_mobilenet", mobilenet)];

const CLASSES: usize = 1000;

/// `branch(x) + shortcut(x)`.
#[derive(Module)]
struct Residual {
    branch: Sequential,
    shortcut: Sequential,
}

impl Layer for Residual {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.branch.forward(x)?.add(&self.shortcut.forward(x)?)
    }
}

/// A convolution that keeps the size of an image but for its stride, and a batch norm.
fn normed([inputs, outputs]: [usize; 2], side: usize, stride: usize, groups: usize) -> Result<Sequential> {
    let options = ConvOptions::default().stride([stride; 2]).padding([side / 2; 2]).groups(groups);
    let convolution = Conv2d::new(inputs, outputs, [side; 2], options, &Generator::new((inputs * outputs) as u64))?;
    Ok(Sequential::new().then(convolution.without_bias()).then(BatchNorm::new(outputs)?))
}

fn classifier(body: Sequential, features: usize) -> Result<Workload> {
    let generator = Generator::new(0);
    let model = body.then(Pool2d::Adaptive([1, 1])).then(Flatten).then(Linear::new(features, CLASSES, &generator)?);
    training(model, labelled(&[8, 3, 224, 224], CLASSES, &generator)?, |model, x| {
        model.forward(x[0])?.cross_entropy(x[1], Reduce::Mean)
    })
}

fn resnet18() -> Result<Workload> {
    let pooling = Pool2d::Max(PoolOptions::new([3, 3]).stride([2, 2]).padding([1, 1]));
    let mut body = normed([3, 64], 7, 2, 1)?.then_fn(Tensor::relu).then(pooling);
    let mut inputs = 64;
    for outputs in [64, 64, 128, 128, 256, 256, 512, 512] {
        let stride = outputs / inputs;
        let first = normed([inputs, outputs], 3, stride, 1)?.then_fn(Tensor::relu);
        let branch = first.then(normed([outputs; 2], 3, 1, 1)?);
        let shortcut = if stride == 1 { Sequential::new() } else { normed([inputs, outputs], 1, stride, 1)? };
        body = body.then(Residual { branch, shortcut }).then_fn(Tensor::relu);
        inputs = outputs;
    }
    classifier(body, inputs)
}

fn relu6(x: &Tensor) -> Result<Tensor> {
    x.clamp(0.0, 6.0)
}

fn mobilenet() -> Result<Workload> {
    // Expansion, channels, blocks and the first block's stride.
    let stages =
        [[1, 16, 1, 1], [6, 24, 2, 2], [6, 32, 3, 2], [6, 64, 4, 2], [6, 96, 3, 1], [6, 160, 3, 2], [6, 320, 1, 1]];
    let mut body = normed([3, 32], 3, 2, 1)?.then_fn(relu6);
    let mut inputs = 32;
    for [expansion, outputs, blocks, first_stride] in stages {
        for block in 0..blocks {
            let wide = inputs * expansion;
            let stride = if block == 0 { first_stride } else { 1 };
            let widening =
                if expansion == 1 { Sequential::new() } else { normed([inputs, wide], 1, 1, 1)?.then_fn(relu6) };
            let filtered = widening.then(normed([wide; 2], 3, stride, wide)?).then_fn(relu6);
            let branch = filtered.then(normed([wide, outputs], 1, 1, 1)?);
            body = if block == 0 {
                body.then(branch)
            } else {
                body.then(Residual { branch, shortcut: Sequential::new() })
            };
            inputs = outputs;
        }
    }
    classifier(body.then(normed([inputs, 1280], 1, 1, 1)?).then_fn(relu6), 1280)
}
