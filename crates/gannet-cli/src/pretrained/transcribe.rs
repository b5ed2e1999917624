//! `gannet transcribe`.

use std::path::PathBuf;

use anyhow::Result;
use gannet::models::{Audio, Segment, Transcriber, TranscriptionOptions};

use super::meter::{Meter, note};
use super::{without_library_op, without_op};
use crate::devices::DeviceFlag;
use crate::output::one_line;

#[derive(clap::Args)]
pub struct Arguments {
    /// A Hugging Face name or a folder, of a Whisper model
    model: PathBuf,
    /// A WAV, FLAC or MP3 file
    audio: PathBuf,
    /// The language that is spoken, such as en or de [default: told from the first 30 s]
    #[arg(long, value_name = "CODE")]
    language: Option<String>,
    /// Write English, whatever is spoken
    #[arg(long)]
    translate: bool,
    /// Begin each line with its times
    #[arg(long)]
    timestamps: bool,
    #[command(flatten)]
    device: DeviceFlag,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let audio = Audio::read(&arguments.audio).map_err(without_op)?;
    let transcriber = super::load(&arguments.model, &arguments.device, Transcriber::load)?;
    let mut options = TranscriptionOptions::default().translate(arguments.translate).timestamps(arguments.timestamps);
    options.language = arguments.language;
    let length = audio.seconds();
    let mut meter = Meter::new(Some(length as u64), 0);
    let transcript = transcriber.stream(&audio, &options, |Segment { start, end, text, .. }| {
        let times =
            if options.timestamps { format!("[{} --> {}] ", clock(*start), clock(*end)) } else { String::new() };
        meter.aside(|| say!("{times}{}", one_line(text.trim())))?;
        let speed = meter.rate(*end as u64);
        meter.show(*end as u64, || format!("{end:.0} of {length:.0} s, {speed:.1} times real time"));
        anyhow::Ok(())
    });
    let transcript = transcript.map_err(without_library_op)?;
    let seconds = meter.seconds();
    let language = transcript.language;
    drop(meter);
    note(&format!("[{length:.1} s of sound ({language}) in {seconds:.1} s, {:.1} times real time]", length / seconds));
    Ok(())
}

fn clock(seconds: f64) -> String {
    let hundredths = (seconds * 100.0).round() as u64;
    let seconds = hundredths / 100;
    let minutes = seconds / 60;
    format!("{:02}:{:02}:{:02}.{:02}", minutes / 60, minutes % 60, seconds % 60, hundredths % 100)
}
