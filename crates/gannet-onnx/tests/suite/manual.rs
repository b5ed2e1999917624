//! The manual's list of operators, against the tables that the loader reads.

use std::collections::BTreeSet;

use gannet_onnx::operator_names;

/// The operators in the tables under `heading`: the words in backticks that begin with a capital.
fn listed<'a>(page: &'a str, heading: &str) -> BTreeSet<&'a str> {
    let section = page.split("\n## ").find(|section| section.starts_with(heading)).expect(heading);
    let rows = section.lines().filter(|line| line.starts_with('|'));
    let quoted = rows.flat_map(|row| row.split('`').skip(1).step_by(2));
    quoted.filter(|word| word.starts_with(char::is_uppercase)).collect()
}

#[test]
fn the_manual_lists_exactly_the_operators_that_are_built_in() {
    let page = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/onnx-operators.md")).unwrap();
    let domains: BTreeSet<_> = operator_names().map(|(domain, _)| domain).collect();
    for domain in domains {
        let heading = if domain == "ai.onnx" { "The default domain".into() } else { format!("The domain `{domain}`") };
        let documented = listed(&page, &heading);
        let built_in = operator_names().filter(|&(own, _)| own == domain).map(|(_, name)| name).collect();
        let differences: Vec<_> = documented.symmetric_difference(&built_in).collect();
        assert!(differences.is_empty(), "in {domain}, only the manual or only the code has {differences:?}");
    }
}
