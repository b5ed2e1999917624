//! `gannet perplexity`.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::meter::{Meter, note};
use super::{language, without_op};
use crate::devices::DeviceFlag;
use crate::settings::{Precision, precision};

/// Tokenising takes some hundred times the memory of its text.
const MAX_BYTES: u64 = 16 << 20;

#[derive(clap::Args)]
pub struct Arguments {
    /// A language model's Hugging Face name, folder or GGUF file
    model: PathBuf,
    /// The text, which is cut into windows of 512 tokens. The second half of each is scored
    text: PathBuf,
    /// Stop after this many windows [default: all]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    windows: Option<u32>,
    /// Of products: f32, bf16, or on a CUDA card tf32 [default: f32]
    #[arg(long, value_parser = precision)]
    precision: Option<Precision>,
    #[command(flatten)]
    device: DeviceFlag,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let name = || arguments.text.display().to_string();
    let text = gannet_fs::read_text_file(&arguments.text, MAX_BYTES).with_context(name)?;
    let mut model = language::load(&arguments.model, &arguments.device)?;
    model.precision = arguments.precision.and_then(Precision::select);
    let losses = model.window_losses(&text).map_err(without_op).with_context(name)?;
    let losses = losses.take(arguments.windows.map_or(usize::MAX, |count| count as usize));
    let count = losses.len() as u64;
    let mut meter = Meter::new(Some(count), 0);
    let mut total = 0.0;
    for (done, loss) in (1..).zip(losses) {
        total += loss.map_err(without_op)?;
        meter.show(done, || format!("window {done}/{count}: {:.4} so far", (total / done as f64).exp()));
    }
    let seconds = meter.seconds();
    drop(meter);
    note(&format!("{count} windows in {seconds:.1} s"));
    say!("perplexity {:.4}", (total / count as f64).exp())
}
