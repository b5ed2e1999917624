//! From a file to a graph of slots.

mod external;
mod graphs;
mod order;
mod stream;
mod tensors;

use std::collections::HashSet;
use std::path::Path;

use gannet_core::{Result, Tensor};
use gannet_io::Input;
use gannet_io::file::Place;

use self::stream::{ReadAt, Stream};
use crate::kind::Kind;
use crate::operators::DEFAULT_DOMAIN;
use crate::program::{Graph, Slot, Value};
use crate::proto::{GraphProto, Message, ModelProto, NodeProto, TensorProto, ValueInfoProto};
use crate::{Port, within};

pub(crate) use stream::Weights;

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
        let (model, mut graph) = source.decode(op, Weights::Read)?;
        drop_unreadable_and_unused(&mut graph);
        graphs::load(&model, &graph, tensors::Reader::new(source)).map_err(|error| source.blame(op, &error))
    }
}

/// An initializer of a type that gannet lacks does no harm if nothing reads it.
fn drop_unreadable_and_unused(graph: &mut GraphProto) {
    let is_unreadable = |tensor: &&TensorProto| Kind::from_code(tensor.data_type.into()).is_err();
    let mut unused: HashSet<_> = graph.initializer.iter().filter(is_unreadable).map(|x| x.name.clone()).collect();
    let mut pending = vec![&*graph];
    while let Some(graph) = pending.pop() {
        for name in graph.node.iter().flat_map(|node| &node.input).chain(graph.output.iter().map(|port| &port.name)) {
            unused.remove(name);
        }
        pending.extend(graph.node.iter().flat_map(|node| &node.attribute).filter_map(|each| each.g.as_deref()));
    }
    graph.initializer.retain(|tensor| !unused.contains(&tensor.name));
    graph.input.retain(|input| !unused.contains(&input.name));
}

impl Source<'_> {
    fn blame(self, op: &'static str, error: &gannet_core::Error) -> gannet_core::Error {
        match self {
            Self::File(path) => within(op, path.display(), error),
            Self::Memory(bytes) => within(op, format_args!("{} bytes", bytes.len()), error),
        }
    }

    /// The file as one message, which users know as `what`.
    fn message<M: Message + Default>(self, op: &'static str, what: &str, weights: Weights) -> Result<M> {
        let decode = |read_at: ReadAt, len: usize| {
            let mut stream = Stream::new(read_at, len, weights);
            let message = M::decode(&mut stream);
            match stream.failure {
                // That of a read names the file already.
                Some(failure) if failure.op() == op => Err(failure),
                Some(failure) => Err(self.blame(op, &failure)),
                None => message.map_err(|error| self.blame(op, &undecodable(what, &error))),
            }
        };
        match self {
            Self::File(path) => Input::read(Place { op, path }, |input| {
                decode(&|start, target| input.read_at(start, target), input.len)
            }),
            Self::Memory(bytes) => {
                let read_at = |start: usize, target: &mut [u8]| {
                    target.copy_from_slice(&bytes[start..][..target.len()]);
                    Ok(())
                };
                decode(&read_at, bytes.len())
            }
        }
    }

    /// The model, and its main graph taken out of it.
    pub(crate) fn decode(self, op: &'static str, weights: Weights) -> Result<(ModelProto, GraphProto)> {
        let mut model: ModelProto = self.message(op, "an ONNX model", weights)?;
        let graph = model.graph.take().filter(|graph| !graph.output.is_empty());
        let absent = || self.blame(op, &fault!(Format, "this is not an ONNX model: it has no graph with outputs"));
        Ok((model, graph.ok_or_else(absent)?))
    }
}

/// The decoder's `error` for a file that was to be `what`.
fn undecodable(what: &str, error: &prost::DecodeError) -> gannet_core::Error {
    // The text starts with the whole path of fields, which can be a hundred long.
    let text = error.to_string();
    let cause = text.rsplit(": ").find(|part| part.contains(' ')).unwrap_or(&text);
    if cause.contains("recursion") {
        return fault!(Format, "its messages are nested more than 100 deep");
    }
    fault!(Format, "this is not {what}, or it is damaged or cut short ({cause})")
}

/// Reads a file that holds one `TensorProto`, as the `.pb` files of ONNX's test data do, into main memory.
pub fn load_tensor(path: impl AsRef<Path>) -> Result<Tensor> {
    let op = "onnx::load_tensor";
    let source = Source::File(path.as_ref());
    let proto: TensorProto = source.message(op, "an ONNX tensor", Weights::Read)?;
    let value = tensors::Reader::new(source).read(&proto);
    // A copy can be written in place.
    value.and_then(|value| value.tensor()?.copy()).map_err(|error| source.blame(op, &error))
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
