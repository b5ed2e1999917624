//! Writes exported models into a folder, each with sets of inputs and the outputs that gannet computes, for `export.py`.

use std::path::Path;

use conformance::evaluate::refs;
use conformance::exports::Subject;
use conformance::networks;
use gannet::io::{Archive, save_safetensors};
use gannet::{Dtype, Result};

fn write(subject: &Subject, stem: &Path) -> Result<()> {
    subject.export().save(stem.with_extension("onnx"))?;
    for (set, inputs) in subject.inputs.iter().enumerate() {
        let outputs = (subject.function)(&refs(inputs))?;
        let named = |role: &'static str, tensors: Vec<_>| {
            tensors.into_iter().enumerate().map(move |(i, x)| (format!("{role}_{i}"), x))
        };
        let mut archive = Archive::default();
        archive.tensors.extend(named("input", inputs.clone()).chain(named("output", outputs)));
        archive.metadata.insert("name".into(), subject.name.clone());
        save_safetensors(stem.with_extension(format!("{set}.safetensors")), &archive)?;
    }
    Ok(())
}

fn main() -> Result<()> {
    let folder = std::env::args().nth(1).expect("usage: parity-export FOLDER");
    let mut subjects = networks::all()?;
    for record in conformance::ops::all().iter().filter(|record| !record.data_dependent) {
        for sample in &record.small {
            for (dtype, differentiates) in [(Dtype::F32, false), (Dtype::F32, !record.loops), (Dtype::I64, false)] {
                subjects.push(Subject::of_op(record, sample, dtype, differentiates)?);
            }
        }
    }
    subjects.retain(|subject| (subject.function)(&refs(&subject.inputs[0])).is_ok_and(|outputs| !outputs.is_empty()));
    subjects
        .iter()
        .enumerate()
        .try_for_each(|(index, subject)| write(subject, &Path::new(&folder).join(index.to_string())))?;
    subjects[0].export().external_above(0).save(Path::new(&folder).join("0.onnx"))
}
