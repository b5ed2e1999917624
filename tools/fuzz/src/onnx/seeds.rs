//! Models to start from.

#[path = "../../../../crates/gannet-onnx/tests/suite/build.rs"]
mod build;

use std::path::Path;

use conformance::exports::Subject;
use gannet::Dtype;
use gannet_onnx::proto::{EXTERNAL, FunctionProto, Message, ModelProto, StringStringEntryProto, TensorProto};

use self::build::{floats, graph, model, nodes, with_subgraph};

pub fn seeds() -> Vec<Vec<u8>> {
    let exported = conformance::ops::all().iter().filter_map(|record| {
        Subject::of_op(record, record.small.first()?, Dtype::F32, false).ok()?.export().to_bytes().ok()
    });
    let cases = std::env::var_os("ONNX_CASES").into_iter().flat_map(|folder| std::fs::read_dir(folder).unwrap());
    let models = cases.filter_map(|case| with_its_inputs(&case.ok()?.path())).chain(structured());
    exported.chain(models.map(|model| model.encode_to_vec())).collect()
}

/// The model in a folder for `gannet check`, with all its inputs but the first as initializers.
fn with_its_inputs(folder: &Path) -> Option<ModelProto> {
    let mut model = ModelProto::decode(&*std::fs::read(folder.join("model.onnx")).ok()?).ok()?;
    let graph = model.graph.as_mut()?;
    for (index, input) in graph.input.iter().enumerate().skip(1) {
        let file = std::fs::read(folder.join(format!("test_data_set_0/input_{index}.pb"))).ok()?;
        graph.initializer.push(TensorProto { name: input.name.clone(), ..TensorProto::decode(&*file).ok()? });
    }
    graph.input.truncate(1);
    Some(model)
}

/// What an export has none of: subgraphs, sequences, functions and external data.
fn structured() -> Vec<ModelProto> {
    let branch = graph("x:1:n", "n = Size x; c = Less n 2; y = If c", "y");
    let branch = with_subgraph(branch, "then_branch", graph("", "a = Neg x", "a"));
    let branch = with_subgraph(branch, "else_branch", graph("", "", "x"));
    let body = graph("i c v", "w = Add v v; s = ReduceSum w; more = Less s 20.0", "more w w:1:2");
    let repeat = with_subgraph(graph("x:1:2", "c = Cast 1 : to=9; y all = Loop 3 c x", "y all"), "body", body);
    let scan = graph("x:1:2,n", "s y = Scan [0.0,0.0] x : num_scan_inputs=1 scan_input_axes=[1]", "y");
    let scan = with_subgraph(scan, "body", graph("s v", "t = Add s v", "t t"));
    let sequence = "s = SplitToSequence x : axis=0; t = SequenceErase s 0; u = SequenceInsert t x 1; a = SequenceAt u 0
        y = ConcatFromSequence u : axis=0 new_axis=0";
    let mut external = graph("x:1:2", "y = Mul x w", "y");
    let entries = [("location", "data"), ("offset", "4"), ("length", "8")];
    let external_data = entries.map(|(key, value)| StringStringEntryProto { key: key.into(), value: value.into() });
    let weight = TensorProto { external_data: external_data.into(), data_location: EXTERNAL, ..floats("w", &[2], &[]) };
    external.initializer.push(weight);
    let mut calling = model(graph("x:1", "y = own.F x : k=0.5", "y"), 16);
    calling.functions.push(FunctionProto {
        name: "F".into(),
        domain: "own".into(),
        input: vec!["a".into()],
        output: vec!["b".into()],
        node: nodes("b = Elu a : alpha=@k"),
        ..Default::default()
    });
    let graphs = [branch, repeat, scan, graph("x:1:2,3", sequence, "a y"), external];
    graphs.map(|graph| model(graph, 16)).into_iter().chain([calling]).collect()
}
