//! Computing what depends on constants alone, so that all plans share the result, and skipping what changes nothing.

use gannet_core::{Device, Generator, Tensor, broadcast_shapes};

use crate::interpreter::Interpreter;
use crate::precision;
use crate::program::{Graph, Node, Slot, Value};

/// Folding may make this many elements for each that the model stores, and [`SPARE_ELEMENTS`] more.
const GROWTH: usize = 4;
const SPARE_ELEMENTS: usize = 1 << 22;

struct Folder<'a> {
    constants: &'a mut [Option<Value>],
    /// The slot to read in place of each.
    aliases: Vec<Slot>,
    elements_left: usize,
    may_fold: fn(&Node) -> bool,
    generator: Generator,
}

/// Only the nodes that `may_fold` are computed.
pub(super) fn run(graph: &mut Graph, constants: &mut [Option<Value>], may_fold: fn(&Node) -> bool) {
    let stored: usize = constants.iter().flatten().filter_map(|value| value.tensor().ok()).map(Tensor::numel).sum();
    let aliases = (0..constants.len()).collect();
    let elements_left = GROWTH * stored + SPARE_ELEMENTS;
    Folder { constants, aliases, elements_left, may_fold, generator: Generator::new(0) }.graph(graph);
}

/// The most elements that `node` makes from `inputs`, if their shapes alone tell.
fn most_elements(node: &Node, inputs: &[&Tensor]) -> Option<usize> {
    match node.op.trim_start_matches("com.microsoft.") {
        "Constant" | "Shape" | "Size" | "Transpose" | "Squeeze" | "Unsqueeze" | "Slice" | "Split" => Some(0),
        "Reshape" | "Flatten" | "Cast" | "CastLike" | "Sqrt" | "Neg" | "Exp" | "Reciprocal" | "Not" | "Concat"
        | "QuantizeLinear" | "DequantizeLinear" => Some(inputs.iter().map(|input| input.numel()).sum()),
        "Unpack" | "DequantizePacked" => inputs.first()?.numel().checked_mul(32),
        "Gather" => inputs.first()?.numel().checked_mul(inputs.get(1)?.numel()),
        "Add" | "Sub" | "Mul" | "Div" | "Pow" | "Equal" | "Where" => {
            let shape = inputs.iter().try_fold(Vec::new(), |shape, input| broadcast_shapes(&shape, input.shape()).ok());
            shape?.into_iter().try_fold(1, usize::checked_mul)
        }
        _ => None,
    }
}

impl Folder<'_> {
    fn graph(&mut self, graph: &mut Graph) {
        graph.nodes.retain_mut(|node| {
            node.inputs.iter_mut().flatten().for_each(|slot| *slot = self.aliases[*slot]);
            node.subgraphs_mut().for_each(|subgraph| self.graph(subgraph));
            self.skip(node).or_else(|| self.fold(node)).is_none()
        });
        graph.outputs.iter_mut().for_each(|slot| *slot = self.aliases[*slot]);
    }

    fn skip(&mut self, node: &Node) -> Option<()> {
        let is_identity = node.op == "Identity" || (node.op == "Dropout" && node.input(2).is_none());
        self.aliases[node.sole_output().filter(|_| is_identity)?] = node.input(0)?;
        Some(())
    }

    /// A node that fails is left in place, as it may be in a branch that never runs.
    fn fold(&mut self, node: &Node) -> Option<()> {
        if !(self.may_fold)(node) {
            return None;
        }
        let inputs = node.inputs.iter().flatten().map(|&slot| self.constants[slot].as_ref()?.tensor().ok());
        let elements = most_elements(node, &inputs.collect::<Option<Vec<_>>>()?)?;
        self.elements_left = self.elements_left.checked_sub(elements)?;
        let outputs = Interpreter::new(self.constants, &self.generator, Device::Cpu, 0).node(node).ok()?;
        let outputs: Vec<_> =
            outputs.into_iter().map(|output| precision::rounded(output).ok()).collect::<Option<_>>()?;
        for (slot, value) in node.outputs.iter().zip(outputs) {
            slot.inspect(|&slot| self.constants[slot] = Some(value));
        }
        Some(())
    }
}
