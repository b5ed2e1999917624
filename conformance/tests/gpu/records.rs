//! Every op's own samples, moved to the device, against the CPU. `OP=text` keeps the ops whose names contain the text.
//!
//! It compiles about a thousand kernels, so it runs only when asked for with `--ignored`.

use conformance::array::Layout;
use conformance::compare::{self, Tolerance, precision};
use conformance::evaluate::{Trial, at};
use conformance::sample::{Random, Sample};
use conformance::{Record, ops};
use gannet::{Device, Dtype, Result, Tensor};

use crate::support::random;

fn check(record: &Record, sample: &Sample, device: Device) -> Result<(), String> {
    let arrays = sample.draw(Dtype::F32, record.domain, &mut Random::of(record.name));
    let varies = |&index: &usize| {
        sample.args[index].iter().any(|arg| arg.dtype.is_none()) && !record.constant_args.contains(&index)
    };
    let varied: Vec<_> = (0..arrays.len()).filter(varies).collect();
    let on = |device| {
        let tensor = |array: &conformance::array::Array| array.tensor(Layout::Packed)?.to(device);
        let args = arrays.iter().map(|array| array.as_ref().map(tensor).transpose()).collect::<Result<Vec<_>>>()?;
        let trial = Trial { record, args: &args, attrs: &sample.attrs, compiled: false };
        let outputs: Vec<Tensor> = trial.call(&args)?;
        assert!(args.is_empty() || outputs.iter().all(|output| output.device() == device), "{}", record.name);
        if varied.is_empty() || !outputs[0].dtype().is_float() {
            return trial.values();
        }
        let (outputs, gradients) =
            trial.gradients(&varied, &random(outputs[0].shape(), outputs[0].dtype(), 0).to(device)?)?;
        Ok([outputs, gradients].concat())
    };
    // Some samples are of integers alone, or ask for what `f32` cannot give.
    let Ok(expected) = on(Device::Cpu) else { return Ok(()) };
    if expected.iter().any(|array| array.dtype == Dtype::F64) && !crate::support::has_f64(device) {
        return Ok(());
    }
    let found = at("on the device", on(device))?;
    found.iter().zip(&expected).try_for_each(|(found, expected)| {
        compare::arrays(found, expected, Tolerance::Scaled(precision(expected.dtype)))
    })
}

#[test]
#[ignore = "slow on a software device"]
fn every_op_agrees_with_the_cpu() {
    let (device, filter, mut failures) = (device!(), std::env::var("OP").unwrap_or_default(), Vec::new());
    for record in ops::all().iter().filter(|record| record.name.contains(&filter)) {
        let large = record.large.iter().filter(|_| !record.is_elementwise);
        let failure = |sample: &Sample| {
            at(format_args!("{} on {}", record.name, sample.text), check(record, sample, device)).err()
        };
        failures.extend(record.small.iter().chain(large).find_map(failure));
    }
    assert!(failures.is_empty(), "{} failures:\n{}", failures.len(), failures.join("\n"));
}
