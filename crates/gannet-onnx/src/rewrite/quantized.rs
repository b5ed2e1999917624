//! Keeping quantised weights as small as they are: the nodes that read their `DequantizeLinear` read them instead.

use std::collections::{HashMap, HashSet};

use gannet_core::ops::PadMode;
use gannet_core::{Dtype, Result, Tensor};

use crate::host;
use crate::kind::Kind;
use crate::operators::{DEFAULT_DOMAIN, GIVES_FLOATS, MICROSOFT, find, packed_fields};
use crate::program::{Attribute, Graph, Node, Slot, Value};

pub(super) fn is_dequantizing(node: &Node) -> bool {
    node.op.trim_start_matches("com.microsoft.") == "DequantizeLinear"
}

/// A `DequantizeLinear` to `f32` whose scale and zero point are constants.
#[derive(Clone)]
struct Dequantization {
    node: Node,
    codes: Slot,
    scale: Tensor,
    zero: Option<Value>,
}

struct Rewriter<'a> {
    constants: &'a mut Vec<Option<Value>>,
    /// By the slot of each one's output.
    dequantizations: HashMap<Slot, Dequantization>,
    /// The nodes so far of the graph at hand.
    nodes: Vec<Node>,
}

pub(super) fn run(graph: &mut Graph, constants: &mut Vec<Option<Value>>) {
    Rewriter { constants, dequantizations: HashMap::new(), nodes: Vec::new() }.graph(graph);
    let uses = super::count_uses(graph, constants.len());
    mark_sums_that_become_floats(graph, &uses);
}

fn is_byte(kind: Kind) -> bool {
    matches!(kind, Kind::Native(Dtype::I8 | Dtype::U8))
}

/// Each rewrite appends the nodes that replace one, or returns `None` and appends nothing.
impl Rewriter<'_> {
    fn graph(&mut self, graph: &mut Graph) {
        let outer = std::mem::take(&mut self.nodes);
        for mut node in std::mem::take(&mut graph.nodes) {
            node.subgraphs_mut().for_each(|subgraph| self.graph(subgraph));
            self.dequantizations.extend(self.dequantization(&node));
            let replacement = match &*node.op {
                "MatMul" => self.integer_product(&node).or_else(|| self.block_product(&node)),
                "Gemm" | "Conv" => self.integer_product(&node),
                "Gather" => self.gather_first(&node),
                "com.microsoft.GatherBlockQuantized" => self.gather_from_bytes(&node),
                _ => None,
            };
            if replacement.is_none() {
                self.nodes.push(node);
            }
        }
        graph.nodes = std::mem::replace(&mut self.nodes, outer);
    }

    fn constant(&self, slot: Option<Slot>) -> Option<(&Tensor, Kind)> {
        self.constants[slot?].as_ref()?.typed().ok()
    }

    fn dequantization(&self, node: &Node) -> Option<(Slot, Dequantization)> {
        let floats = Kind::Native(Dtype::F32);
        if !is_dequantizing(node) || node.kind("output_dtype").ok()?.is_some_and(|kind| kind != floats) {
            return None;
        }
        let (scale, _) = self.constant(node.input(1)).filter(|&(_, kind)| kind == floats)?;
        let zero = match node.input(2) {
            Some(slot) => Some(self.constants[slot].clone()?),
            None => None,
        };
        if let Some(zero) = &zero
            && zero.tensor().ok()?.numel() != scale.numel()
        {
            return None;
        }
        let dequantization = Dequantization { node: node.clone(), codes: node.input(0)?, scale: scale.clone(), zero };
        Some((node.sole_output()?, dequantization))
    }

    fn new_slot(&mut self, constant: Option<Value>) -> Option<Slot> {
        self.constants.push(constant);
        Some(self.constants.len() - 1)
    }

    /// Appends a node that is named after `original`, and returns its output.
    fn push(
        &mut self,
        original: &Node,
        [domain, op]: [&str; 2],
        inputs: &[Option<Slot>],
        attributes: Vec<(String, Attribute)>,
    ) -> Option<Slot> {
        let (operator, _) = find(domain, op).expect("it is a known operator");
        let (op, opset) =
            if domain == DEFAULT_DOMAIN { (op.into(), original.opset) } else { (format!("{domain}.{op}"), 1) };
        let output = self.new_slot(None);
        self.nodes.push(Node {
            label: original.label.clone(),
            op,
            operator,
            opset,
            attributes,
            inputs: inputs.to_vec(),
            outputs: vec![output],
            last_uses: Vec::new(),
        });
        output
    }

    /// Makes the latest node give the output of `replaced`.
    fn finish(&mut self, replaced: &Node) -> Option<()> {
        self.nodes.last_mut()?.outputs = replaced.outputs.clone();
        Some(())
    }

    /// The `DequantizeLinear` that gives the input of `node` at `index`.
    fn dequantized_input(&self, node: &Node, index: usize) -> Option<Dequantization> {
        self.dequantizations.get(&node.input(index)?).cloned()
    }

    /// Replaces a product or a convolution of bytes by one in integers, and a multiplication by the scales.
    fn integer_product(&mut self, node: &Node) -> Option<()> {
        let x = self.dequantized_input(node, 0)?;
        let weight = self.dequantized_input(node, 1)?;
        let bytes = self.constant(Some(weight.codes)).filter(|&(_, kind)| is_byte(kind))?.0.clone();
        if !suits_integer_kernels(node, &x, &weight, &bytes).ok()? {
            return None;
        }
        let is_convolution = node.op == "Conv";
        let is_transposed = node.flag("transB", false).ok()?;

        // What has a value for each output lies along the axis of the outputs.
        let shape: Vec<i64> = [-1].into_iter().chain((2..bytes.rank()).map(|_| 1)).collect();
        let lengths: Vec<_> = shape.iter().map(|&len| len as isize).collect();
        let scale = x.scale.flatten().and_then(|own| own.mul(&weight.scale.flatten()?)?.reshape(&lengths)).ok()?;
        let scale = self.new_slot(Some(scale.into()));
        let shape = self.new_slot(Some(host::list(&shape).ok()?.into()));
        let bytes = if is_transposed { self.new_slot(Some(bytes.t().ok()?.into())) } else { Some(weight.codes) };
        let (op, attributes) =
            if is_convolution { ("ConvInteger", node.attributes.clone()) } else { ("MatMulInteger", Vec::new()) };
        let inputs = [Some(x.codes), bytes, x.node.input(2), weight.node.input(2)];
        let sums = self.push(node, [DEFAULT_DOMAIN, op], &inputs, attributes);
        let to_floats = vec![("to".into(), Attribute::Int(Kind::Native(Dtype::F32).code().into()))];
        let floats = self.push(node, [DEFAULT_DOMAIN, "Cast"], &[sums], to_floats);
        let product = self.push(node, [DEFAULT_DOMAIN, "Mul"], &[floats, scale], Vec::new());
        let mut bias = node.input(2);
        if bias.is_some() {
            if is_convolution {
                bias = self.push(node, [DEFAULT_DOMAIN, "Reshape"], &[bias, shape], Vec::new());
            }
            self.push(node, [DEFAULT_DOMAIN, "Add"], &[product, bias], Vec::new());
        }
        self.finish(node)
    }

    /// Replaces a product with constants of 4 bits, in blocks down their columns, by a `MatMulNBits`.
    fn block_product(&mut self, node: &Node) -> Option<()> {
        let weight = self.dequantized_input(node, 1)?;
        let (codes, Kind::Integer { bits: 4, signed }) = self.constant(Some(weight.codes))? else { return None };
        let &[terms, outputs] = codes.shape() else { return None };
        let block = weight.node.count("block_size", None).ok()?;
        let blocks = terms.div_ceil(block);
        let fits = block >= 16
            && block.is_power_of_two()
            && weight.scale.shape() == [blocks, outputs]
            && codes.numel() > 0
            && matches!(weight.node.int("axis", 1), Ok(0 | -2));
        if !fits || node.sole_output().is_none() {
            return None;
        }
        let parts = || -> Result<_> {
            let padded = codes.t()?.pad(&[[0, 0], [0, blocks * block - terms]], PadMode::Constant(0.0))?;
            let codes = nibbles(&padded, signed)?.reshape_to(&[outputs, blocks, block / 2])?;
            let zeros = nibble_zeros(weight.zero.as_ref(), &weight.scale, signed, Tensor::t)?;
            Ok([Some(codes), Some(weight.scale.t()?.to_contiguous()?), zeros])
        };
        let [codes, scales, zeros] = parts().ok()?.map(|part| self.new_slot(Some(part?.into())));
        let sizes = [("K", terms), ("N", outputs), ("block_size", block)]
            .map(|(name, size)| (name.into(), Attribute::Int(size as i64)));
        self.push(node, [MICROSOFT, "MatMulNBits"], &[node.input(0), codes, scales, zeros], sizes.into());
        self.finish(node)
    }

    /// Replaces a lookup in a dequantised table with one scale by a lookup of the codes, which are dequantised
    /// afterwards.
    fn gather_first(&mut self, node: &Node) -> Option<()> {
        let table = self.dequantized_input(node, 0)?;
        if table.scale.numel() != 1 || self.constant(Some(table.codes)).is_none() || node.sole_output().is_none() {
            return None;
        }
        let rows =
            self.push(node, [DEFAULT_DOMAIN, "Gather"], &[Some(table.codes), node.input(1)], node.attributes.clone());
        let mut last = table.node;
        last.inputs[0] = rows;
        self.nodes.push(last);
        self.finish(node)
    }

    /// Integers of 4 bits take 32 each in a tensor, and the operator takes them two to a byte as well.
    fn gather_from_bytes(&mut self, node: &Node) -> Option<()> {
        let (codes, Kind::Integer { bits: 4, signed }) = self.constant(node.input(0))? else { return None };
        let (scales, _) = self.constant(node.input(2)).filter(|(scales, _)| scales.rank() == 2)?;
        let zeros = match node.input(3) {
            Some(slot) => Some(self.constants[slot].as_ref()?),
            None => None,
        };
        let fits = node.int("gather_axis", 0).ok()? == 0
            && node.int("quantize_axis", 1).ok()? == 1
            && node.int("bits", 4).ok()? == 4
            && matches!(*codes.shape(), [_, width] if width.is_multiple_of(2));
        if !fits || node.sole_output().is_none() {
            return None;
        }
        let codes = nibbles(codes, signed).ok()?;
        let zeros = nibble_zeros(zeros, scales, signed, |x| Ok(x.clone())).ok()?;
        let codes = self.new_slot(Some(codes.into()));
        let zeros = zeros.and_then(|zeros| self.new_slot(Some(zeros.into())));
        self.nodes.push(Node { inputs: vec![codes, node.input(1), node.input(2), zeros], ..node.clone() });
        Some(())
    }
}

/// Whether `node` multiplies bytes that have one scale by constant `bytes` that have one, or one for each output.
fn suits_integer_kernels(node: &Node, x: &Dequantization, weight: &Dequantization, bytes: &Tensor) -> Result<bool> {
    let is_convolution = node.op == "Conv";
    let is_plain_product =
        if is_convolution { bytes.rank() > 2 && node.int("group", 1)? == 1 } else { bytes.rank() == 2 };
    let is_unscaled = node.float("alpha", 1.0)? == 1.0 && node.float("beta", 1.0)? == 1.0;
    if !is_plain_product || !is_unscaled || node.flag("transA", false)? || node.sole_output().is_none() {
        return Ok(false);
    }
    // Only its zero point tells the type of `x` before the model runs.
    let Some(zero) = &x.zero else { return Ok(false) };
    if !is_byte(zero.typed()?.1) || x.scale.numel() != 1 || weight.node.int("block_size", 0)? != 0 {
        return Ok(false);
    }
    let output_axis = if is_convolution || node.flag("transB", false)? { 0 } else { 1 };
    let axis = weight.node.int("axis", 1)?;
    let is_per_output = weight.scale.shape() == [bytes.shape()[output_axis as usize]]
        && (axis == output_axis || axis == output_axis - bytes.rank() as i64);
    Ok(weight.scale.numel() == 1 || is_per_output)
}

/// The packed zero points of 4-bit codes, or `None` for the middle of their range. They have the shape of the `scales`
/// until `arrange` has moved their axes.
fn nibble_zeros(
    zeros: Option<&Value>,
    scales: &Tensor,
    signed: bool,
    arrange: fn(&Tensor) -> Result<Tensor>,
) -> Result<Option<Tensor>> {
    match zeros {
        None if signed => Ok(None),
        None => nibbles(&arrange(&scales.zeros_like()?)?, false).map(Some),
        Some(zeros) => nibbles(&arrange(&zeros.tensor()?.reshape_to(scales.shape())?)?, signed).map(Some),
    }
}

/// A matrix of 4-bit integers as unsigned ones, two to a byte.
fn nibbles(codes: &Tensor, signed: bool) -> Result<Tensor> {
    packed_fields(&codes.cast(Dtype::U8)?.add_scalar(if signed { 8.0 } else { 0.0 })?, 4)
}

/// A plan fuses what follows a product with it only if that gives floats.
fn mark_sums_that_become_floats(graph: &mut Graph, uses: &[usize]) {
    let is_cast = |node: &&Node| node.op == "Cast" && matches!(node.kind("to"), Ok(Some(Kind::Native(Dtype::F32))));
    let cast: HashSet<_> = graph.nodes.iter().filter(is_cast).filter_map(|node| node.input(0)).collect();
    for node in &mut graph.nodes {
        node.subgraphs_mut().for_each(|subgraph| mark_sums_that_become_floats(subgraph, uses));
        let is_sum = matches!(&*node.op, "MatMulInteger" | "ConvInteger");
        if is_sum && node.sole_output().is_some_and(|slot| uses[slot] == 1 && cast.contains(&slot)) {
            node.attributes.push((GIVES_FLOATS.into(), Attribute::Int(1)));
        }
    }
}
