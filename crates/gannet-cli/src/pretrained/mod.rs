//! The commands for pretrained models: arguments and printing around `gannet::models`.

pub mod chat;
pub mod embed;
pub mod finetune;
pub mod language;
mod meter;
pub mod perplexity;
pub mod quantize;
pub mod transcribe;

use std::path::Path;
use std::sync::{Mutex, PoisonError};

use anyhow::{Result, anyhow};
use gannet::models::{Download, Source};
use indicatif::HumanBytes;

use self::meter::Meter;
use crate::devices::DeviceFlag;

/// What `load` makes of `model` on the `device`, with its downloads shown.
fn load<M>(model: &Path, device: &DeviceFlag, load: impl FnOnce(Source) -> gannet::Result<M>) -> Result<M> {
    gannet::set_default_device(device.open()?)?;
    let latest = Mutex::new(None::<(String, Meter)>);
    let show = move |Download { file, received, total, .. }: Download| {
        let mut latest = latest.lock().unwrap_or_else(PoisonError::into_inner);
        latest.take_if(|(known, _)| known != file);
        let (_, meter) = latest.get_or_insert_with(|| (file.into(), Meter::new(total, received)));
        let size = total.map(|total| format!(" of {}", HumanBytes(total))).unwrap_or_default();
        let speed = HumanBytes(meter.rate(received) as u64);
        meter.show(received, || format!("downloading {file}: {}{size}, {speed}/s", HumanBytes(received)));
        if Some(received) == total {
            *latest = None;
            meter::note(&format!("downloaded {file} ({})", HumanBytes(received)));
        }
    };
    load(Source::from(model).on_progress(show)).map_err(without_op)
}

/// The error without the name of the library's function, which means nothing to a user of the command.
fn without_op(error: gannet::Error) -> anyhow::Error {
    anyhow!("{}", error.message())
}

/// [`without_op`] for an error that may also be the command's own.
fn without_library_op(error: anyhow::Error) -> anyhow::Error {
    match error.downcast() {
        Ok(error) => without_op(error),
        Err(own) => own,
    }
}
