//! `gannet devices`, and the flag that chooses one.

use anyhow::Result;
use gannet::{Device, DeviceInfo};

use crate::output::printable;

#[derive(clap::Args)]
pub struct DeviceFlag {
    /// Where to compute: cpu, auto, gpu, gpu:N or cuda:N, as `gannet devices` lists them
    #[arg(long, value_name = "D", default_value = "cpu")]
    device: String,
}

impl DeviceFlag {
    #[cfg(feature = "hub")]
    pub fn cpu() -> Self {
        Self { device: "cpu".into() }
    }

    pub fn open(&self) -> Result<Device> {
        Ok(self.device.parse()?)
    }
}

pub fn run() -> Result<()> {
    let best = Device::auto();
    for DeviceInfo { device, name, kind, memory, .. } in gannet::devices() {
        let memory = memory.map_or(String::new(), |bytes| format!("{:.1} GiB", bytes as f64 / f64::from(1 << 30)));
        say!(
            "{device:7} {kind:10} {memory:>10}  {}{}",
            printable(&name),
            if device == best { "  (auto)" } else { "" }
        )?;
    }
    Ok(())
}
