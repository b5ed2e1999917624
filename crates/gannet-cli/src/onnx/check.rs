//! `gannet check`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use gannet::onnx::{Model, load_tensor};
use gannet::{Device, Dtype, Tensor};

use crate::devices::DeviceFlag;
use crate::output::one_line;

const MODEL: &str = "model.onnx";

#[derive(clap::Args)]
pub struct Arguments {
    /// A folder with model.onnx beside test_data_set_N folders, or a folder of such folders
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    device: DeviceFlag,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let device = arguments.device.open()?;
    let tests = arguments.paths.iter().map(|path| tests_in(path)).collect::<Result<Vec<_>>>()?.concat();
    let mut passed = 0;
    let mut printed = Ok(());
    for test in &tests {
        match check(test, device) {
            Ok(()) => passed += 1,
            Err(error) => {
                printed = printed.and_then(|()| say!("{}", one_line(&format!("{}: {error:#}", test.display()))))
            }
        }
    }
    printed = printed.and_then(|()| say!("passed {passed} of {}", tests.len()));
    // A reader that has gone must not turn a failure into a success.
    if passed < tests.len() { Ok(ExitCode::FAILURE) } else { printed.map(|()| ExitCode::SUCCESS) }
}

/// The entries of `folder` whose names start with `prefix`, in order.
fn entries(folder: &Path, prefix: &str) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder).and_then(Iterator::collect::<std::io::Result<Vec<_>>>);
    let entries = entries.with_context(|| format!("cannot read the folder {}", folder.display()))?;
    let wanted = entries.iter().filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    let mut paths: Vec<_> = wanted.map(fs::DirEntry::path).collect();
    paths.sort();
    Ok(paths)
}

fn data_sets(test: &Path) -> Result<Vec<PathBuf>> {
    Ok(entries(test, "test_data_set_")?.into_iter().filter(|path| path.is_dir()).collect())
}

/// A folder that has lost its model or its data still counts, and fails.
fn tests_in(path: &Path) -> Result<Vec<PathBuf>> {
    let is_test = |folder: &Path| folder.join(MODEL).exists() || data_sets(folder).is_ok_and(|sets| !sets.is_empty());
    if is_test(path) {
        return Ok(vec![path.into()]);
    }
    let tests: Vec<_> = entries(path, "")?.into_iter().filter(|folder| is_test(folder)).collect();
    ensure!(!tests.is_empty(), "{} has no {MODEL}, and nor has any folder in it", path.display());
    Ok(tests)
}

fn check(test: &Path, device: Device) -> Result<()> {
    let model = Model::load(test.join(MODEL))?.to(device)?;
    let sets = data_sets(test)?;
    ensure!(!sets.is_empty(), "it has no test_data_set_N folder");
    for set in sets {
        check_set(&model, &set).with_context(|| set.file_name().unwrap_or_default().display().to_string())?;
    }
    Ok(())
}

fn check_set(model: &Model, set: &Path) -> Result<()> {
    let read = |side: &str, wanted: usize| {
        let found = entries(set, side)?.iter().filter(|path| path.extension().is_some_and(|end| end == "pb")).count();
        ensure!(found == wanted, "it has {found} files named {side}N.pb, and the model needs {wanted}");
        (0..wanted).map(|index| Ok(load_tensor(set.join(format!("{side}{index}.pb")))?)).collect::<Result<Vec<_>>>()
    };
    let inputs = read("input_", model.inputs().len())?;
    let expected = read("output_", model.outputs().len())?;
    let inputs = inputs.iter().map(|input| input.to(model.device())).collect::<gannet::Result<Vec<_>>>()?;
    let outputs = model.call(&inputs.iter().collect::<Vec<_>>())?;
    for ((port, output), expected) in model.outputs().iter().zip(outputs).zip(expected) {
        compare(&output.to(Device::Cpu)?, &expected).with_context(|| format!("wrong output {:?}", port.name))?;
    }
    Ok(())
}

/// The relative and the absolute tolerance. Those of half floats are a few of their rounding errors.
fn tolerances(dtype: Dtype) -> (f64, f64) {
    match dtype {
        Dtype::F16 => (4e-3, 1e-3),
        Dtype::BF16 => (3e-2, 8e-3),
        _ => (1e-3, 1e-5),
    }
}

fn compare(output: &Tensor, expected: &Tensor) -> Result<()> {
    let describe = |x: &Tensor| format!("{} {:?}", x.dtype(), x.shape());
    ensure!(describe(output) == describe(expected), "it is {}, not {}", describe(output), describe(expected));
    if !expected.dtype().is_float() {
        return compare_elements(output, expected, |a: i64, b| a == b);
    }
    let (relative, absolute) = tolerances(expected.dtype());
    compare_elements(output, expected, |a: f64, b| {
        a == b || (a.is_nan() && b.is_nan()) || (b.is_finite() && (a - b).abs() <= absolute + relative * b.abs())
    })
}

fn compare_elements<E: gannet::Element>(
    output: &Tensor,
    expected: &Tensor,
    agree: impl Fn(E, E) -> bool,
) -> Result<()> {
    let (output, expected) = (output.cast(E::DTYPE)?.to_vec::<E>()?, expected.cast(E::DTYPE)?.to_vec::<E>()?);
    let mut wrong = (0..output.len()).filter(|&place| !agree(output[place], expected[place]));
    let Some(first) = wrong.next() else { return Ok(()) };
    let count = 1 + wrong.count();
    let total = output.len();
    bail!("{count} of {total} elements differ; element {first} is {:?}, not {:?}", output[first], expected[first])
}
