//! From a file to a graph of slots.

mod graphs;
mod order;
mod tensors;

use std::collections::HashSet;
use std::path::Path;

use gannet_core::{Result, Tensor, ensure};
use gannet_io::file::Place;

use crate::operators::DEFAULT_DOMAIN;
use crate::program::{Graph, Slot, Value};
use crate::proto::{Bytes, GraphProto, Message, ModelProto, NodeProto, TensorProto, ValueInfoProto};
use crate::{Port, within};

#[derive(Clone, Copy)]
pub(crate) enum Source<'a> {
    File(&'a Path),
    Memory(&'a [u8]),
}

/// A model as its file has it, before any rewrite.
pub(crate) struct Loaded {
    pub(crate) graph: Graph,
    pub(crate) constants: Vec<Option<Value>>,
    /// Those of the main graph, by name.
    pub(crate) initializers: Vec<(String, Slot)>,
    pub(crate) inputs: Vec<Port>,
    pub(crate) outputs: Vec<Port>,
}

impl Loaded {
    pub(crate) fn from_source(op: &'static str, source: Source) -> Result<Self> {
        let (model, graph) = source.decode(op)?;
        graphs::load(&model, &graph, tensors::Reader::new(op, source)).map_err(|error| source.blame(op, &error))
    }
}

/// The content of a file, mapped into memory.
fn mapped(op: &'static str, path: &Path) -> Result<Bytes> {
    struct Owner(gannet_io::file::Bytes);
    impl AsRef<[u8]> for Owner {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    Ok(Bytes::from_owner(Owner(Place { op, path }.map()?)))
}

impl Source<'_> {
    fn blame(self, op: &'static str, error: &gannet_core::Error) -> gannet_core::Error {
        match self {
            Self::File(path) => within(op, path.display(), error),
            Self::Memory(bytes) => within(op, format_args!("{} bytes", bytes.len()), error),
        }
    }

    /// The file as one message, which users know as `what`.
    fn message<M: Message + Default>(self, op: &'static str, what: &str) -> Result<M> {
        let bytes = match self {
            Self::File(path) => mapped(op, path)?,
            Self::Memory(bytes) => {
                let (len, mut copy) = (bytes.len(), Vec::new());
                ensure!(copy.try_reserve_exact(len).is_ok(), OutOfMemory, op, "{len} bytes could not be allocated");
                copy.extend_from_slice(bytes);
                copy.into()
            }
        };
        M::decode(bytes.clone()).map_err(|error| {
            // The text starts with the whole path of fields, which can be a hundred long.
            let text = error.to_string();
            let cause = text.rsplit(": ").find(|part| part.contains(' ')).unwrap_or(&text);
            let fault = match gannet_io::resemblance(&bytes) {
                _ if cause.contains("recursion") => fault!(Format, "its messages are nested more than 100 deep"),
                Some(other) => fault!(Format, "this is not {what}: {other}"),
                None => fault!(Format, "this is not {what}, or it is damaged or cut short ({cause})"),
            };
            self.blame(op, &fault)
        })
    }

    /// The model, and its main graph taken out of it.
    pub(crate) fn decode(self, op: &'static str) -> Result<(ModelProto, GraphProto)> {
        let mut model: ModelProto = self.message(op, "an ONNX model")?;
        let graph = model.graph.take().filter(|graph| !graph.output.is_empty());
        let absent = || self.blame(op, &fault!(Format, "this is not an ONNX model: it has no graph with outputs"));
        Ok((model, graph.ok_or_else(absent)?))
    }
}

/// Reads a file that holds one `TensorProto`, as the `.pb` files of ONNX's test data do, into main memory.
pub fn load_tensor(path: impl AsRef<Path>) -> Result<Tensor> {
    let (op, source) = ("onnx::load_tensor", Source::File(path.as_ref()));
    let proto: TensorProto = source.message(op, "an ONNX tensor")?;
    let value = tensors::Reader::new(op, source).read(&proto);
    value.and_then(|value| value.tensor().cloned()).map_err(|error| source.blame(op, &error))
}

/// The name of a domain, with that of the default one spelled out.
pub(crate) fn domain_of(written: &str) -> &str {
    if written.is_empty() { DEFAULT_DOMAIN } else { written }
}

/// The node's operator, with its domain unless that is the default one.
pub(crate) fn qualified_name(node: &NodeProto) -> String {
    match domain_of(&node.domain) {
        DEFAULT_DOMAIN => node.op_type.clone(),
        domain => format!("{domain}.{}", node.op_type),
    }
}

/// The inputs that have no initializer. Old files list every weight as an input too.
pub(crate) fn open_inputs(graph: &GraphProto) -> impl Iterator<Item = &ValueInfoProto> {
    let initialized: HashSet<_> = graph.initializer.iter().map(|tensor| &tensor.name).collect();
    graph.input.iter().filter(move |input| !initialized.contains(&input.name))
}
