//! What a file holds, read without its weights.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use gannet_core::Result;

use crate::Port;
use crate::load::{Source, Weights, domain_of, open_inputs, qualified_name};
use crate::operators;
use crate::proto::NodeProto;

/// What [`inspect`] finds.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Summary {
    /// The program that wrote the file, with its version.
    pub producer: String,
    /// The version of each domain of operators. The default one is `ai.onnx`.
    pub opsets: BTreeMap<String, i64>,
    /// The inputs that a run needs.
    pub inputs: Vec<Port>,
    /// The outputs that a run gives.
    pub outputs: Vec<Port>,
    /// How many nodes there are of each operator, in all graphs and functions.
    pub operators: BTreeMap<String, usize>,
    /// The operators that gannet lacks.
    pub unsupported: Vec<String>,
    /// The number of elements in the main graph's initializers.
    pub weights: u64,
    /// The file's notes.
    pub metadata: BTreeMap<String, String>,
}

/// Describes the model at `path`, even one that gannet cannot run. It reads no weights.
pub fn inspect(path: impl AsRef<Path>) -> Result<Summary> {
    let (model, graph) = Source::File(path.as_ref()).decode("onnx::inspect", Weights::Skip)?;
    let functions: HashSet<_> = model.functions.iter().map(|each| (domain_of(&each.domain), &each.name)).collect();
    let mut pending: Vec<&NodeProto> =
        graph.node.iter().chain(model.functions.iter().flat_map(|each| &each.node)).collect();
    let (mut counts, mut unsupported) = (BTreeMap::new(), Vec::new());
    while let Some(node) = pending.pop() {
        let name = qualified_name(node);
        let domain = domain_of(&node.domain);
        let is_known = functions.contains(&(domain, &node.op_type)) || operators::find(domain, &node.op_type).is_some();
        if !is_known && !counts.contains_key(&name) {
            unsupported.push(name.clone());
        }
        *counts.entry(name).or_default() += 1;
        pending
            .extend(node.attribute.iter().filter_map(|attribute| attribute.g.as_ref()).flat_map(|graph| &graph.node));
    }
    unsupported.sort();
    let elements = |dims: &[i64]| dims.iter().fold(1u64, |count, &len| count.saturating_mul(len.max(0) as u64));
    Ok(Summary {
        producer: format!("{} {}", model.producer_name, model.producer_version).trim().into(),
        opsets: model.opset_import.iter().map(|opset| (domain_of(&opset.domain).into(), opset.version)).collect(),
        inputs: open_inputs(&graph).map(Port::of).collect(),
        outputs: graph.output.iter().map(Port::of).collect(),
        operators: counts,
        unsupported,
        weights: graph.initializer.iter().map(|tensor| elements(&tensor.dims)).fold(0, u64::saturating_add),
        metadata: model.metadata_props.iter().map(|entry| (entry.key.clone(), entry.value.clone())).collect(),
    })
}
