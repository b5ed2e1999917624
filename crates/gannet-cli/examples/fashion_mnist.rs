//! Trains a small convolutional network until it gets over 90% of Fashion-MNIST's test set right.
//!
//! `cargo run --release -p gannet-cli --example fashion_mnist [FOLDER]`

#[path = "common/fashion.rs"]
mod fashion;

use std::time::Instant;

use anyhow::{Result, ensure};
use gannet::data::{Loader, LoaderOptions};
use gannet::nn::{Conv2d, Linear, Sequential};
use gannet::optim::Schedule;
use gannet::{AdamW, ConvOptions, Generator, PoolOptions, Reduce, Tensor, compile};

const EPOCHS: usize = 2;

fn main() -> Result<()> {
    let ((pictures, classes), (test_pictures, test_classes)) = (fashion::load("train")?, fashion::load("t10k")?);
    let generator = Generator::new(0);
    let conv =
        |inputs, outputs| Conv2d::new(inputs, outputs, [3, 3], ConvOptions::default().padding([1, 1]), &generator);
    let shrink = |x: &Tensor| x.max_pool2d(PoolOptions::new([2, 2]))?.relu();
    let model = Sequential::new()
        .then(conv(1, 16)?)
        .then_fn(shrink)
        .then(conv(16, 32)?)
        .then_fn(shrink)
        // Convolutions keep the channels last in memory, so this order needs no copy.
        .then_fn(|x| x.permute(&[0, 2, 3, 1])?.reshape(&[-1, 7 * 7 * 32]))
        .then(Linear::new(7 * 7 * 32, 128, &generator)?)
        .then_fn(Tensor::relu)
        .then(Linear::new(128, 10, &generator)?);

    let loader = Loader::from_tensors(&[&pictures, &classes], LoaderOptions::new(100).shuffle(true))?;
    let steps = (EPOCHS * loader.batches_per_epoch()) as u64;
    let optimizer = AdamW::new(&model, Schedule::linear(5e-3, 0.0, steps).warm_up(steps / 10))?;
    let step =
        compile(|batch| Ok(vec![optimizer.step(model.forward(batch[0])?.cross_entropy(batch[1], Reduce::Mean)?)?]));
    let start = Instant::now();
    for epoch in 1..=EPOCHS {
        let mut total = 0.0;
        for batch in loader.epoch() {
            let batch = batch?;
            total += step.call(&[&batch[0], &batch[1]])?[0].item_f32()?;
        }
        println!("epoch {epoch}: loss {:.3} after {:.1?}", total / loader.batches_per_epoch() as f32, start.elapsed());
    }

    let accuracy = fashion::accuracy(&test_pictures, &test_classes, |x| model.forward(x))?;
    println!("test accuracy {:.2}%", 100.0 * accuracy);
    ensure!(accuracy > 0.9, "that is not over 90%");
    Ok(())
}
