//! `gannet run`.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use gannet::onnx::{LoadOptions, Model, Port};
use gannet::{Device, Dtype, Tensor, io};

use crate::devices::DeviceFlag;
use crate::files;
use crate::output::one_line;

/// The bytes of an output's name that go into that of its file.
const MAX_NAME_BYTES: usize = 200;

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
    let given = arguments.input.iter().map(|input| split(&model, input)).collect::<Result<Vec<_>>>()?;
    let tensors = given.iter().map(|&(name, path)| read_input(&model, name, path)).collect::<Result<Vec<_>>>()?;
    let inputs: Vec<_> = given.iter().map(|&(name, _)| name).zip(&tensors).collect();
    let mut paths = HashMap::new();
    if let Some(folder) = &arguments.output {
        // First, since a path through a folder that is missing leads to no file.
        fs::create_dir_all(folder).with_context(|| format!("cannot make the folder {}", folder.display()))?;
        let sources: Vec<_> = given.iter().map(|&(_, path)| path).chain([&*arguments.model]).collect();
        paths = output_paths(&model, folder, &sources)?;
    }
    let mut outputs = model.run(&inputs)?;
    let mut lines = Vec::new();
    for (name, tensor) in model.outputs().iter().filter_map(|port| outputs.remove_entry(&port.name)) {
        let mut line = format!("{name}: {} {:?}", tensor.dtype(), tensor.shape());
        if let Some(path) = paths.get(&*name) {
            // NumPy has no bf16.
            let dtype = if tensor.dtype() == Dtype::BF16 { Dtype::F32 } else { tensor.dtype() };
            io::save_npy(path, &tensor.cast(dtype)?.to(Device::Cpu)?)?;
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

/// The name and the path of a `NAME=FILE`. Either may hold an equals sign.
fn split<'a>(model: &Model, argument: &'a str) -> Result<(&'a str, &'a Path)> {
    let mut splits = argument.match_indices('=').map(|(at, _)| (&argument[..at], Path::new(&argument[at + 1..])));
    let known = splits.clone().find(|(name, _)| model.inputs().iter().any(|port| port.name == *name));
    known.or_else(|| splits.next()).with_context(|| format!("--input {argument} is not NAME=FILE.npy"))
}

fn read_input(model: &Model, name: &str, path: &Path) -> Result<Tensor> {
    let mut tensor = io::load_npy(path).with_context(|| format!("input {name:?}"))?;
    // NumPy makes f64 and i64 unless told otherwise, and has no bf16.
    if let Some(port) = model.inputs().iter().find(|port| port.name == name) {
        tensor = port.convert(&tensor).map_err(|error| anyhow!("{}: {}", path.display(), error.message()))?;
    }
    Ok(tensor.to(model.device())?)
}

/// The file in `folder` for each output, none of which is one of the run's `sources` or holds anything but an array.
fn output_paths<'a>(model: &'a Model, folder: &Path, sources: &[&Path]) -> Result<HashMap<&'a str, PathBuf>> {
    let mut paths = HashMap::new();
    let mut taken = HashSet::new();
    for Port { name, .. } in model.outputs() {
        let path = paths.entry(&**name).or_insert_with(|| folder.join(file_name(name, &mut taken)));
        if let Some(source) = sources.iter().find(|source| files::is_same(source, path)) {
            bail!("output {name:?} would replace the input {}; name another folder with --output", source.display());
        }
        // It could be the model's external data, or a link to that.
        if files::holds_other_than_npy(path).with_context(|| path.display().to_string())? {
            bail!("output {name:?} would replace {}, which is no .npy file; name another --output", path.display());
        }
    }
    Ok(paths)
}

/// A name that stays in its folder on any system, and differs from those `taken` in more than case.
fn file_name(output: &str, taken: &mut HashSet<String>) -> String {
    let plain = |c: char| if c.is_alphanumeric() || "-_.".contains(c) { c } else { '_' };
    let stem: String = output[..output.floor_char_boundary(MAX_NAME_BYTES)].chars().map(plain).collect();
    let stem = if stem.is_empty() || stem.starts_with('.') { format!("_{stem}") } else { stem };
    let mut names = [format!("{stem}.npy")].into_iter().chain((2u64..).map(|number| format!("{stem}_{number}.npy")));
    names.find(|name| taken.insert(name.to_lowercase())).expect("the numbers do not run out")
}
