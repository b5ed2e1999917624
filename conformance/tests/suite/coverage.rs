//! The table of records and the manual's list of ops are complete.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use conformance::ops;

use crate::point::report;

/// Methods that give tensors but are not ops on their receiver's values.
fn is_exempt(method: &str) -> bool {
    method.ends_with("_like") || ["backward", "stop_gradient", "to"].contains(&method)
}

/// The op methods in one source file: those from `Tensor`s to `Result`s of `Tensor`s, and the lines of
/// `elementwise!`.
fn op_methods(source: &str, methods: &mut BTreeSet<String>) {
    let name = |signature: &str| signature.split(['(', '<']).next().unwrap_or_default().to_owned();
    let blocks = |opening: &'static str| source.split(opening).skip(1).filter_map(|rest| rest.split("\n}").next());
    for signature in blocks("\nimpl Tensor {").flat_map(|block| block.split("\n    pub fn ").skip(1)) {
        let signature = signature.split(" {\n").next().unwrap_or_default();
        let Some((parameters, result)) = signature.rsplit_once("->") else { continue };
        let has_tensor = |text: &str| ["&self", "Self", "Tensor"].iter().any(|word| text.contains(word));
        if has_tensor(parameters) && result.contains("Result<") && has_tensor(result) {
            methods.insert(name(signature));
        }
    }
    for line in blocks("\nelementwise! {").flat_map(str::lines).filter(|line| !line.trim().starts_with("//")) {
        methods.extend(line.split_once(" fn ").map(|(_, signature)| name(signature)));
    }
}

fn scan(folder: &Path, methods: &mut BTreeSet<String>) {
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            scan(&path, methods);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            op_methods(&fs::read_to_string(path).unwrap().replace("\r\n", "\n"), methods);
        }
    }
}

#[test]
fn every_op_method_has_a_record() {
    let mut methods = BTreeSet::new();
    scan(&crate::in_repository("crates/gannet-core/src"), &mut methods);
    assert!(["silu", "cat", "split", "matmul"].iter().all(|&known| methods.contains(known)), "{methods:?}");
    let is_recorded = |method: &str| ops::all().iter().any(|op| op.name == method || op.covers.contains(&method));
    let missing = methods.iter().filter(|method| !is_recorded(method) && !is_exempt(method));
    report(&missing.map(|method| format!("{method} has no record in conformance/src/ops")).collect::<Vec<_>>());
}

#[test]
fn every_record_has_samples_and_a_name_of_its_own() {
    let mut names = BTreeSet::new();
    let faulty = ops::all().iter().filter(|op| !names.insert(op.name) || op.small.is_empty() || op.large.is_empty());
    report(
        &faulty.map(|op| format!("{} stands twice, or lacks a small or a large sample", op.name)).collect::<Vec<_>>(),
    );
}

#[test]
fn the_manual_lists_every_method() {
    let surface = fs::read_to_string(crate::in_repository("tools/api/surface.txt")).unwrap();
    let signatures = surface.lines().filter_map(|line| line.strip_prefix("gannet::Tensor: pub fn "));
    let methods: BTreeSet<_> = signatures.filter_map(|signature| signature.split(['(', '<']).next()).collect();
    let page = fs::read_to_string(crate::in_repository("docs/operations.md")).unwrap();
    let rows = page.lines().filter(|line| line.starts_with('|'));
    let listed: BTreeSet<_> = rows.flat_map(|row| row.split('`').skip(1).step_by(2)).collect();
    assert!(methods.contains("matmul"), "{methods:?}");
    let differing = methods.symmetric_difference(&listed);
    report(&differing.map(|method| format!("{method} is in only one of the manual and the API")).collect::<Vec<_>>());
}
