//! A resumed run has the same bits, whatever was frozen and however its weights lay in memory.

use std::path::Path;

use gannet::io::{Archive, Checkpoint, load_safetensors, save_safetensors};
use gannet::nn::{Linear, Module};
use gannet::*;
use tempfile::tempdir;

use crate::modules::values;
use crate::tracking::assert_says;

#[derive(Module)]
struct Run {
    model: [Linear; 2],
    optimizer: AdamW,
}

impl Run {
    fn new(width: usize, dtype: Dtype) -> Result<Self> {
        let generator = Generator::new(0);
        let model = [Linear::new(3 * width, width, &generator)?, Linear::new(width, 1, &generator)?];
        model.to_dtype(dtype)?;
        Ok(Self { optimizer: AdamW::options(1e-3).accumulating(true).build(&model)?, model })
    }

    fn loss(&self, seed: u64) -> Result<Tensor> {
        let weight = self.model[0].weight.get();
        let x = randn_f32(&[4, weight.shape()[0]], seed)?.cast(weight.dtype())?;
        self.model[1].forward(&self.model[0].forward(&x)?.tanh()?)?.square()?.mean(None, false)
    }

    /// It ends with a gradient that waits for the next step.
    fn train(&self) -> Result<Vec<Vec<f64>>> {
        for seed in 0..4 {
            self.optimizer.step(self.loss(seed)?).and(self.optimizer.accumulate(self.loss(seed + 9)?))?;
        }
        Ok(self.named_state().iter().map(|(_, var)| values(&var.get())).collect())
    }
}

fn saved(module: &impl Module) -> Result<Checkpoint> {
    let path = tempdir().unwrap().keep().join("run");
    let checkpoint = Checkpoint::save(&path, module, &[]).and_then(|()| Checkpoint::open(&path));
    std::fs::remove_dir_all(path.parent().unwrap()).unwrap();
    checkpoint
}

#[test]
fn what_was_frozen_is_frozen_again() -> Result<()> {
    for (frozen_when_saved, dtype) in [(false, Dtype::F32), (true, Dtype::F32), (false, Dtype::BF16)] {
        let (first, whole, in_parts) = (Run::new(8, dtype)?, Run::new(8, dtype)?, Run::new(8, dtype)?);
        for run in [&first, &whole, &in_parts] {
            run.model[0].weight.set_trainable(frozen_when_saved);
        }
        first.train()?;
        first.model[0].weight.set_trainable(!frozen_when_saved);
        first.train()?;
        let checkpoint = saved(&first)?;
        checkpoint.restore(&whole)?;
        checkpoint
            .restore_part("model", &in_parts.model)
            .and(checkpoint.restore_part("optimizer", &in_parts.optimizer))?;
        let wanted = first.train()?;
        assert!(whole.train()? == wanted && in_parts.train()? == wanted, "{frozen_when_saved} {dtype}");

        let lone = Var::new(Tensor::zeros(&[24, 8], dtype)?);
        checkpoint.restore_part("model.0.weight", &lone)?;
        assert_eq!(lone.is_trainable(), !frozen_when_saved);
        assert!(checkpoint.archive().metadata.is_empty());
    }
    Ok(())
}

#[test]
fn a_frozen_weight_lies_in_memory_as_it_did() -> Result<()> {
    let views: [fn() -> Result<Tensor>; 6] = [
        || randn_f32(&[96, 288], 1)?.t(),
        || randn_f32(&[288, 300], 1)?.narrow(1, 7, 96),
        || randn_f32(&[96, 900], 1)?.slice(s![.., ..864;3])?.t(),
        || randn_f32(&[288, 96], 1)?.flip(&[0]),
        || randn_f32(&[96, 288], 1)?.flip(&[1])?.t(),
        || randn_f32(&[288, 1], 1)?.broadcast_to(&[288, 96]),
    ];
    for (number, view) in views.into_iter().enumerate() {
        let (first, resumed) = (Run::new(96, Dtype::F32)?, Run::new(96, Dtype::F32)?);
        first.model[0].weight.set(&view()?)?;
        first.model[0].freeze();
        first.train()?;
        saved(&first)?.restore(&resumed)?;
        let kinds = |run: &Run| {
            let weight = run.model[0].weight.get();
            (
                weight.is_contiguous(),
                weight.strides().iter().map(|stride| stride.clamp(&-2, &2)).copied().collect::<Vec<_>>(),
            )
        };
        assert_eq!(kinds(&resumed), kinds(&first), "{number}");
        assert!(resumed.train()? == first.train()?, "{number}");
    }
    Ok(())
}

#[test]
fn the_state_of_an_optimiser_in_format_1_is_whole_without_the_newer_parts() -> Result<()> {
    let (folder, first, resumed) = (tempdir().unwrap(), Run::new(8, Dtype::BF16)?, Run::new(8, Dtype::BF16)?);
    first.train()?;
    let mut archive = Archive::of(&first)?;
    archive.tensors.retain(|name, _| !name.contains(".master.") && !name.ends_with(".accumulated"));
    archive.load_into(&first)?;
    archive.metadata.insert("gannet_checkpoint".into(), "1".into());
    save_safetensors(folder.path().join("old"), &archive)?;
    resumed.model[1].bias.freeze();
    Checkpoint::open(folder.path().join("old"))?.restore(&resumed)?;
    assert!(resumed.model[1].bias.parameters().iter().all(|var| !var.is_trainable()));
    resumed.unfreeze();
    let before = values(&resumed.model[0].weight.get());
    // Only what was accumulated before the save can move it.
    resumed.optimizer.apply(vec![None; 4]).and(first.optimizer.apply(vec![None; 4]))?;
    assert_ne!(values(&resumed.model[0].weight.get()), before);
    assert_eq!(resumed.train()?, first.train()?);
    Ok(())
}

#[test]
fn damaged_notes_are_named_and_never_change_a_value() -> Result<()> {
    let (folder, weight) = (tempdir().unwrap(), Var::new(randn_f32(&[2, 3], 0)?));
    let (path, wanted) = (folder.path().join("weight"), values(&weight.get()));
    Checkpoint::save(&path, &weight, &[])?;
    let mut archive = load_safetensors(&path)?;
    let mut with_strides = |note: &str| {
        archive.metadata.insert("gannet_strides".into(), note.into());
        save_safetensors(&path, &archive).and_then(|()| Checkpoint::open(&path)?.restore(&weight))
    };
    for strides in ["[0,0]", "[1]", "[1,1]", "[-9223372036854775808,9223372036854775807]"] {
        with_strides(&format!(r#"{{"value":{strides}}}"#))?;
        assert_eq!(values(&weight.get()), wanted, "{strides}");
    }
    assert_says(with_strides("{"), "gannet_strides");
    assert_says(Checkpoint::save(&path, &weight, &[("gannet_frozen", "mine")]), "cannot be named");
    Ok(())
}

/// The file was written once, from the run below, and must never be written again.
#[test]
fn a_file_of_format_2_opens() -> Result<()> {
    let (first, resumed) = (Run::new(2, Dtype::BF16)?, Run::new(2, Dtype::BF16)?);
    first.model[0].weight.set(&arange_f32(0.0, 12.0, 1.0)?.reshape(&[2, 6])?.cast(Dtype::BF16)?.t()?)?;
    first.model[0].weight.freeze();
    let huge = Tensor::full(&[1], 1e30, Dtype::BF16)?;
    first.optimizer.apply(vec![None, None, None, Some(huge)])?;
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../crates/gannet/tests/suite/format-2.safetensors");
    Checkpoint::open(path)?.restore(&resumed)?;
    let weight = resumed.model[0].weight.get();
    assert!(!weight.requires_grad() && weight.strides() == [1, 6]);
    for ((name, found), (_, wanted)) in resumed.named_state().iter().zip(first.named_state()) {
        let is_near = |(a, b): (&f64, f64)| (a - b).abs() <= 1e-2 * b.abs();
        assert!(values(&found.get()).iter().zip(values(&wanted.get())).all(is_near), "{name}");
    }
    Ok(())
}
