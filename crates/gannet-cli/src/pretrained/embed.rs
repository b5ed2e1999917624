//! `gannet embed`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use gannet::models::Embedder;
use gannet_fs::Unnamed;

use super::meter::{Meter, note};
use super::without_op;
use crate::devices::DeviceFlag;
use crate::files::{holds_other_than_npy, is_same};

const MAX_BYTES: u64 = 1 << 30;

#[derive(clap::Args)]
pub struct Arguments {
    /// A Hugging Face name or a folder, of a model of the BERT family
    model: PathBuf,
    /// The texts, one on each line, in UTF-8 or UTF-16
    file: PathBuf,
    /// The NumPy file that gets a row for each line
    #[arg(long, value_name = "FILE.npy")]
    out: PathBuf,
    /// What to put before each text, such as "query: " [default: the model's, or nothing]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    #[command(flatten)]
    device: DeviceFlag,
}

pub fn run(Arguments { model, file, out, prompt, device }: Arguments) -> Result<()> {
    let named = || out.display().to_string();
    let is_taken = is_same(&file, &out) || out.is_dir() || holds_other_than_npy(&out).with_context(named)?;
    ensure!(!is_taken, "the vectors would replace {}, which is no .npy file; name another --out", named());
    if !out.exists() {
        // A folder that cannot be written shows before the work.
        Unnamed::beside(&out).with_context(named)?;
    }
    let text = gannet_fs::read_text_file(&file, MAX_BYTES).with_context(|| file.display().to_string())?;
    let lines: Vec<_> = text.lines().collect();
    ensure!(!lines.is_empty(), "{}: the file is empty", file.display());

    let mut embedder = super::load(&model, &device, Embedder::load)?;
    embedder.prompt = prompt.unwrap_or(embedder.prompt);
    let mut meter = Meter::new(Some(lines.len() as u64), 0);
    let vectors = embedder.embed_with_progress(&lines, |done| {
        let speed = meter.rate(done as u64);
        meter.show(done as u64, || format!("{done}/{} lines, {speed:.0} lines/s", lines.len()));
    });
    let vectors = vectors.map_err(without_op)?;
    let seconds = meter.seconds();
    drop(meter);
    gannet::io::save_npy(&out, &vectors)?;
    let speed = lines.len() as f64 / seconds;
    let most = embedder.max_tokens;
    let shape = vectors.shape();
    note(&format!("{shape:?} in {}: {seconds:.1} s, {speed:.0} lines/s, of at most {most} tokens each", named()));
    Ok(())
}
