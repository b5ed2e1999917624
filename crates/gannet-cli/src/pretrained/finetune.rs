//! `gannet finetune`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result, ensure};
use gannet::models::{DataSummary, FineTuning, FineTuningOptions};
use gannet::nn::Module;
use gannet_fs::Unnamed;

use super::meter::{Meter, note};
use super::{language, without_op};
use crate::devices::DeviceFlag;
use crate::interrupt::{self, INTERRUPTED};
use crate::settings::{Precision, precision, within};

const CHECKPOINT: &str = "checkpoint.safetensors";
/// The lines with the loss that a whole run prints.
const LINES: u64 = 20;

#[derive(clap::Args)]
pub struct Arguments {
    /// A Hugging Face name, a folder or a GGUF file, of a language model
    model: PathBuf,
    /// A text, or JSON Lines such as {"messages": [{"role": "user", "content": ...}, {"role": "assistant", ...}]}
    data: PathBuf,
    /// The folder for the result and the checkpoint, which is new or empty [default: named after the data]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Go on exactly with the run in this folder, or in --out; of its settings only --steps can change
    #[arg(long, value_name = "DIR")]
    resume: Option<Option<PathBuf>>,
    /// Also save the checkpoint every so many steps
    #[arg(long, value_name = "N", value_parser = within(1..=1u64 << 40), allow_negative_numbers = true)]
    save_every: Option<u64>,
    /// Write a whole model with the adapters added in, and not the adapters
    #[arg(long, conflicts_with = "full")]
    merge: bool,
    /// Gradient checkpointing: compute each block again in the backward pass, which saves most of the memory
    #[arg(long)]
    recompute: bool,
    #[command(flatten)]
    device: DeviceFlag,

    /// Train all the weights, and not LoRA adapters
    #[arg(long, conflicts_with_all = ["rank", "alpha"], help_heading = "Training")]
    full: bool,
    /// The adapters' rank [default: 16]
    #[arg(long, value_parser = within(1..=4096usize), allow_negative_numbers = true, help_heading = "Training")]
    rank: Option<usize>,
    /// The adapters are scaled by alpha / rank [default: twice the rank]
    #[arg(long, value_parser = within(1e-6..=1e6f64), allow_negative_numbers = true, help_heading = "Training")]
    alpha: Option<f64>,
    /// Peak learning rate, which falls to zero [default: 0.0002, or 0.00002 with --full]
    #[arg(long, value_parser = within(1e-9..=10f64), allow_negative_numbers = true, help_heading = "Training")]
    rate: Option<f64>,
    /// Steps in the whole run [default: three passes over the data, but at most 1000]
    #[arg(long, value_parser = within(0..=1u64 << 40), allow_negative_numbers = true, help_heading = "Training")]
    steps: Option<u64>,
    /// Examples in a step [default: 4]
    #[arg(long, value_parser = within(1..=1usize << 20), allow_negative_numbers = true, help_heading = "Training")]
    batch: Option<usize>,
    /// The most tokens in an example [default: 512]
    #[arg(long, alias = "context", value_parser = within(1..=1usize << 24), allow_negative_numbers = true, help_heading = "Training")]
    length: Option<usize>,
    /// The share of the examples that is held out, at most 64 of them [default: 0.1]
    #[arg(long, value_name = "SHARE", value_parser = within(0.0..=0.9f64), allow_negative_numbers = true, help_heading = "Training")]
    held_out: Option<f64>,
    /// Seed of the adapters and of the examples' order [default: 0]
    #[arg(long, value_parser = within(0..=u64::MAX), allow_negative_numbers = true, help_heading = "Training")]
    seed: Option<u64>,
    /// Of products: f32, bf16, or on a CUDA card tf32 [default: f32]
    #[arg(long, value_parser = precision, help_heading = "Training")]
    precision: Option<Precision>,
}

impl Arguments {
    /// `options` with what the flags say.
    fn applied_to(&self, mut options: FineTuningOptions) -> FineTuningOptions {
        options.rank = if self.full { 0 } else { self.rank.unwrap_or(options.rank) };
        options.alpha = self.alpha.or(options.alpha);
        options.learning_rate = self.rate.or(options.learning_rate);
        options.steps = self.steps.or(options.steps);
        options.batch_size = self.batch.unwrap_or(options.batch_size);
        options.length = self.length.or(options.length);
        options.held_out = self.held_out.unwrap_or(options.held_out);
        options.seed = self.seed.unwrap_or(options.seed);
        if let Some(precision) = self.precision {
            options.precision = precision.dtype();
            options.tf32 = precision == Precision::Tf32;
        }
        options
    }

    /// The folder of the run that is resumed, if one is.
    fn resumed(&self) -> Result<Option<&Path>> {
        let Some(folder) = &self.resume else { return Ok(None) };
        folder.as_deref().or(self.out.as_deref()).context("--resume needs the run's folder").map(Some)
    }

    /// The folder that gets the result. It is not made yet.
    fn destination(&self) -> Result<PathBuf> {
        let is_free =
            |folder: &Path| fs::read_dir(folder).map_or(!folder.exists(), |mut entries| entries.next().is_none());
        match (&self.out, self.resumed()?) {
            (None, Some(resumed)) => Ok(resumed.into()),
            (Some(out), resumed) => {
                let is_own = resumed.is_some_and(|resumed| same_file::is_same_file(resumed, out).unwrap_or(false));
                ensure!(
                    is_own || is_free(out),
                    "{} is in use; name a new --out, or go on with --resume",
                    out.display()
                );
                Ok(out.clone())
            }
            (None, None) => {
                let stem = format!("{}-tuned", self.data.file_stem().unwrap_or_default().to_string_lossy());
                let mut names = [stem.clone()].into_iter().chain((2..).map(|number| format!("{stem}-{number}")));
                Ok(names.find(|name| !Path::new(name).exists()).unwrap_or_default().into())
            }
        }
    }
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let resumed = arguments.resumed()?.map(|folder| folder.join(CHECKPOINT));
    let saved = resumed.as_ref().map(FineTuningOptions::from_checkpoint).transpose().map_err(without_op)?;
    let options = arguments.applied_to(saved.unwrap_or_default());
    if options.tf32 {
        Precision::Tf32.select();
    }
    // A folder in use or missing data shows before the model is loaded.
    arguments.destination()?;
    fs::metadata(&arguments.data).with_context(|| arguments.data.display().to_string())?;
    let mut model = language::load(&arguments.model, &arguments.device)?;
    model.decoder.gradient_checkpointing = arguments.recompute;
    let mut tuning = FineTuning::new(model, &arguments.data, options).map_err(without_op)?;
    if let Some(checkpoint) = &resumed {
        tuning.resume(checkpoint).map_err(without_op)?;
    }

    // Another run may have taken the folder meanwhile. From here on this one's checkpoint holds it.
    let folder = arguments.destination()?;
    let checkpoint = folder.join(CHECKPOINT);
    fs::create_dir_all(&folder)
        .and_then(|()| Unnamed::beside(&checkpoint))
        .with_context(|| folder.display().to_string())?;
    let stop = interrupt::watch()?;
    if !checkpoint.exists() {
        tuning.save_checkpoint(&checkpoint)?;
    }
    describe(&tuning, &arguments.data);
    if let Some(loss) = tuning.held_out_loss()? {
        note(&format!("held-out loss {loss:.4} at step {}", tuning.steps_done()?));
    }

    let is_finished = train(&mut tuning, &checkpoint, arguments.save_every, &|| stop.load(Ordering::Relaxed))?;
    tuning.save_checkpoint(&checkpoint)?;
    if !is_finished {
        note(&format!("stopped at step {}; go on with --resume {}", tuning.steps_done()?, folder.display()));
        return Ok(INTERRUPTED.into());
    }
    let loss = tuning.held_out_loss()?;
    let mut model = tuning.into_model();
    if arguments.merge {
        model.decoder.merge_adapters()?;
    }
    model.save(&folder).map_err(without_op)?;
    note(&format!("saved in {0}; try `gannet chat {0}` or `gannet generate {0}`", folder.display()));
    if let Some(loss) = loss {
        say!("val_loss {loss:.4}")?;
    }
    Ok(ExitCode::SUCCESS)
}

fn describe(tuning: &FineTuning, data: &Path) {
    let DataSummary { examples, tokens, held_out, cut, skipped, .. } = tuning.data();
    note(&format!("{}: {examples} examples of {tokens} tokens, and {held_out} held out", data.display()));
    if cut > 0 {
        note(&format!(
            "{cut} conversations are cut off at --length, of which {skipped} have no reply left and are left out"
        ));
    }
    let trained = tuning.model().parameters().into_iter().filter(|var| var.is_trainable());
    let trained = trained.collect::<Vec<_>>().parameter_count();
    let all = tuning.model().parameter_count();
    note(&format!("training {trained} of {all} parameters for {} steps", tuning.steps()));
}

/// Whether the run has reached its end.
fn train(
    tuning: &mut FineTuning,
    checkpoint: &Path,
    save_every: Option<u64>,
    must_stop: &dyn Fn() -> bool,
) -> Result<bool> {
    let first = tuning.steps_done()?;
    let steps = tuning.steps();
    let mut meter = Meter::new(Some(steps), first);
    let mut tokens = 0;
    for step in first + 1..=steps {
        if must_stop() {
            return Ok(false);
        }
        let (loss, more) = tuning.step().map_err(without_op).with_context(|| format!("step {step}"))?;
        tokens += more;
        let status = format!("step {step}/{steps}  loss {loss:.4}  {:.0} tokens/s", tokens as f64 / meter.seconds());
        if step == first + 1 || step == steps || step.is_multiple_of(steps.div_ceil(LINES)) {
            meter.note(&status);
        }
        meter.show(step, || status);
        if save_every.is_some_and(|every| step.is_multiple_of(every)) {
            tuning.save_checkpoint(checkpoint)?;
        }
    }
    Ok(true)
}
