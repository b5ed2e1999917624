//! `gannet run`.

use std::collections::HashSet;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use gannet::onnx::{LoadOptions, Model};
use gannet::{Device, Dtype, Tensor, io};

use crate::devices::DeviceFlag;
use crate::output::one_line;

/// The bytes of an output's name that go into that of its file.
const LONGEST_NAME: usize = 200;

#[derive(clap::Args)]
pub struct Arguments {
    /// An ONNX file
    model: PathBuf,
    /// The tensor for one of the model's inputs; give one for each
    #[arg(long, value_name = "NAME=FILE.npy")]
    input: Vec<String>,
    /// The folder that gets a NAME.npy for each output; without it, only their shapes are printed
    #[arg(long, value_name = "DIR")]
    output: Option<PathBuf>,
    #[command(flatten)]
    device: DeviceFlag,
    /// Run the model a second time, and print the time of each kernel
    #[arg(long)]
    profile: bool,
    /// The most iterations that the model's loops may take together
    #[arg(long, value_name = "N", default_value_t = LoadOptions::default().max_iterations)]
    max_iterations: u64,
    /// Let the inputs' axes differ in length even if the model gives them one name
    #[arg(long)]
    ignore_names: bool,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let device = arguments.device.open()?;
    let options = LoadOptions::default().max_iterations(arguments.max_iterations).check_names(!arguments.ignore_names);
    let model = Model::load_with(&arguments.model, options)?.to(device)?;
    let inputs = arguments.input.iter().map(|input| read_input(&model, input)).collect::<Result<Vec<_>>>()?;
    let inputs: Vec<_> = inputs.iter().map(|(name, tensor)| (*name, tensor)).collect();
    if let Some(folder) = &arguments.output {
        fs::create_dir_all(folder).with_context(|| format!("cannot make the folder {}", folder.display()))?;
    }
    let (mut outputs, mut taken, mut lines) = (model.run(&inputs)?, HashSet::new(), Vec::new());
    for (name, tensor) in model.outputs().iter().filter_map(|port| outputs.remove_entry(&port.name)) {
        let mut line = format!("{name}: {} {:?}", tensor.dtype(), tensor.shape());
        if let Some(folder) = &arguments.output {
            let path = folder.join(file_name(&name, &mut taken));
            // NumPy has no bf16.
            let dtype = if tensor.dtype() == Dtype::BF16 { Dtype::F32 } else { tensor.dtype() };
            io::save_npy(&path, &tensor.cast(dtype)?.to(Device::Cpu)?)?;
            line += &format!(" in {}", path.display());
        }
        lines.push(line);
    }
    // A closed pipe ends the command, so all the files come first.
    lines.iter().try_for_each(|line| say!("{}", one_line(line)))?;
    if arguments.profile {
        let (outputs, profile) = gannet::profile(|| model.run(&inputs));
        outputs?;
        say!("{profile}")?;
    }
    Ok(())
}

/// The name and the tensor of a `NAME=FILE`. Either may hold an equals sign.
fn read_input<'a>(model: &Model, argument: &'a str) -> Result<(&'a str, Tensor)> {
    let mut splits = argument.match_indices('=').map(|(at, _)| (&argument[..at], &argument[at + 1..]));
    let port = |name: &str| model.inputs().iter().find(|port| port.name == name);
    let Some((name, path)) = splits.clone().find(|(name, _)| port(name).is_some()).or_else(|| splits.next()) else {
        bail!("--input {argument} is not NAME=FILE.npy");
    };
    let tensor = io::load_npy(path).with_context(|| format!("input {name:?}"))?;
    // NumPy makes f64 and i64 unless told otherwise, and has no bf16.
    let converted = match port(name).and_then(|port| port.dtype) {
        Some(wanted) if wanted.is_float() && tensor.dtype().is_float() => tensor.cast(wanted)?,
        Some(wanted) if !tensor.dtype().is_float() && is_exact(&tensor, wanted)? => tensor.cast(wanted)?,
        _ => tensor,
    };
    Ok((name, converted.to(model.device())?))
}

/// Whether `dtype` holds every value of `tensor`.
fn is_exact(tensor: &Tensor, dtype: Dtype) -> gannet::Result<bool> {
    let wide = tensor.cast(Dtype::I64)?;
    wide.cast(dtype)?.cast(Dtype::I64)?.eq(&wide)?.all(None, false)?.item()
}

/// A name that stays in its folder on any system, and differs from those `taken` in more than case.
fn file_name(output: &str, taken: &mut HashSet<String>) -> String {
    let plain = |c: char| if c.is_alphanumeric() || "-_.".contains(c) { c } else { '_' };
    let stem: String = output[..output.floor_char_boundary(LONGEST_NAME)].chars().map(plain).collect();
    let stem = if stem.is_empty() || stem.starts_with('.') { format!("_{stem}") } else { stem };
    let mut names = [format!("{stem}.npy")].into_iter().chain((2u64..).map(|number| format!("{stem}_{number}.npy")));
    names.find(|name| taken.insert(name.to_lowercase())).expect("the numbers do not run out")
}
