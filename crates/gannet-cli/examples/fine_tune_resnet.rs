//! Teaches an ImageNet ResNet-18 the classes of Fashion-MNIST from 2,000 pictures, training only its last stage.
//!
//! `cargo run --release -p gannet-cli --example fine_tune_resnet [FOLDER]`

#[path = "common/fashion.rs"]
mod fashion;

use anyhow::{Result, ensure};
use gannet::data::{Loader, LoaderOptions};
use gannet::models::ImageModel;
use gannet::nn::{Linear, Module};
use gannet::optim::Schedule;
use gannet::{AdamW, Generator, Interpolation, Reduce, Tensor, compile};

const SIDE: usize = 64;

fn main() -> Result<()> {
    let first = |count, (pictures, classes): (Tensor, Tensor)| {
        anyhow::Ok([pictures.narrow(0, 0, count)?, classes.narrow(0, 0, count)?])
    };
    let ([pictures, classes], test) = (first(2000, fashion::load("train")?)?, first(500, fashion::load("t10k")?)?);
    let mut model = ImageModel::load("timm/resnet18.a1_in1k")?;
    model.head = Some(Linear::new(512, 10, &Generator::new(0))?);
    model.freeze();
    // The rest stays frozen, so the backward pass ends here, and keeps its batch norms' statistics.
    let trained = (model.stages()[3], &model.head);
    trained.unfreeze();
    let logits = |x: &Tensor| {
        let large = x.interpolate([SIDE, SIDE], Interpolation::Bilinear, false)?;
        model.forward(&large.broadcast_to(&[x.shape()[0], 3, SIDE, SIDE])?)
    };

    let loader = Loader::from_tensors(&[&pictures, &classes], LoaderOptions::new(40).shuffle(true))?;
    let optimizer = AdamW::new(&trained, Schedule::linear(3e-3, 0.0, loader.batches_per_epoch() as u64).warm_up(5))?;
    let step = compile(|batch| Ok(vec![optimizer.step(logits(batch[0])?.cross_entropy(batch[1], Reduce::Mean)?)?]));
    trained.train();
    for (index, batch) in loader.epoch().enumerate() {
        let batch = batch?;
        let loss = step.call(&[&batch[0], &batch[1]])?[0].item_f32()?;
        if index % 10 == 0 {
            println!("step {index}: loss {loss:.3}");
        }
    }
    model.eval();

    let accuracy = fashion::accuracy(&test[0], &test[1], logits)?;
    println!("accuracy on 500 test pictures {:.1}%", 100.0 * accuracy);
    ensure!(accuracy > 0.75, "that is not over 75%");
    Ok(())
}
