//! Keeping quantised weights as small as they are: the nodes that read their `DequantizeLinear` read them instead.

use std::collections::HashMap;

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
struct Source {
    node: Node,
    codes: Slot,
    scale: Tensor,
    zero: Option<Value>,
}

struct Rewriter<'a> {
    constants: &'a mut Vec<Option<Value>>,
    /// By the slot of each one's output.
    sources: HashMap<Slot, Source>,
    /// The nodes so far of the graph at hand.
    nodes: Vec<Node>,
}

pub(super) fn run(graph: &mut Graph, constants: &mut Vec<Option<Value>>) {
    Rewriter { constants, sources: HashMap::new(), nodes: Vec::new() }.graph(graph);
    let uses = super::count_uses(graph, constants.len());
    mark_sums_that_become_floats(graph, &uses);
}

fn is_byte(kind: Kind) -> bool {
    matches!(kind, Kind::Native(Dtype::I8 | Dtype::U8))
}

impl Rewriter<'_> {
    fn graph(&mut self, graph: &mut Graph) {
        let outer = std::mem::take(&mut self.nodes);
        for mut node in std::mem::take(&mut graph.nodes) {
            node.subgraphs_mut().for_each(|subgraph| self.graph(subgraph));
            self.sources.extend(self.source(&node));
            let is_replaced = match &*node.op {
                "MatMul" => self.integer_product(&node).or_else(|| self.block_product(&node)),
                "Gemm" | "Conv" => self.integer_product(&node),
                "Gather" => self.gather_first(&node),
                "com.microsoft.GatherBlockQuantized" => self.gather_from_bytes(&node),
                _ => None,
            };
            if is_replaced.is_none() {
                self.nodes.push(node);
            }
        }
        graph.nodes = std::mem::replace(&mut self.nodes, outer);
    }

    fn constant(&self, slot: Option<Slot>) -> Option<(&Tensor, Kind)> {
        self.constants[slot?].as_ref()?.typed().ok()
    }

    fn source(&self, node: &Node) -> Option<(Slot, Source)> {
        let is_plain = is_dequantizing(node)
            && node.kind("output_dtype").ok()?.is_none_or(|kind| kind == Kind::Native(Dtype::F32));
        let (scale, _) =
            self.constant(node.input(1)).filter(|(_, kind)| is_plain && *kind == Kind::Native(Dtype::F32))?;
        let zero = if let Some(slot) = node.input(2) { Some(self.constants[slot].clone()?) } else { None };
        let fits = zero.as_ref().is_none_or(|zero| zero.tensor().is_ok_and(|zero| zero.numel() == scale.numel()));
        fits.then_some((
            node.sole_output()?,
            Source { node: node.clone(), codes: node.input(0)?, scale: scale.clone(), zero },
        ))
    }

    fn slot(&mut self, constant: Option<Value>) -> Option<Slot> {
        self.constants.push(constant);
        Some(self.constants.len() - 1)
    }

    /// Appends a node that is named after `model`, and returns its output.
    fn push(
        &mut self,
        model: &Node,
        [domain, op]: [&str; 2],
        inputs: &[Option<Slot>],
        attributes: Vec<(String, Attribute)>,
    ) -> Option<Slot> {
        let (operator, _) = find(domain, op).expect("it is a known operator");
        let (op, opset) =
            if domain == DEFAULT_DOMAIN { (op.into(), model.opset) } else { (format!("{domain}.{op}"), 1) };
        let output = self.slot(None);
        let (label, inputs) = (model.label.clone(), inputs.to_vec());
        self.nodes.push(Node {
            label,
            op,
            operator,
            opset,
            attributes,
            inputs,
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

    /// A product or a convolution of bytes with one scale, and constant bytes with one or with one for each output.
    fn integer_product(&mut self, node: &Node) -> Option<()> {
        let [x, weight] = [0, 1].map(|index| self.sources.get(&node.input(index)?).cloned());
        let (x, weight) = (
            x.filter(|x| x.scale.numel() == 1)?,
            weight.filter(|weight| weight.node.int("block_size", 0).is_ok_and(|block| block == 0))?,
        );
        let (bytes, _) = self.constant(Some(weight.codes)).filter(|&(_, kind)| is_byte(kind))?;
        let (bytes, is_convolution, is_transposed) =
            (bytes.clone(), node.op == "Conv", node.flag("transB", false).ok()?);
        let output_axis = i64::from(!is_convolution && !is_transposed);
        let outputs = *bytes.shape().get(output_axis as usize)?;
        let is_per_output = weight.scale.shape() == [outputs]
            && [output_axis, output_axis - bytes.rank() as i64].contains(&weight.node.int("axis", 1).ok()?);
        let is_usual =
            [node.float("alpha", 1.0), node.float("beta", 1.0)].iter().all(|factor| matches!(factor, Ok(1.0)));
        let fits = is_byte(x.zero.as_ref()?.typed().ok()?.1)
            && (weight.scale.numel() == 1 || is_per_output)
            && if is_convolution { bytes.rank() > 2 && node.int("group", 1).ok()? == 1 } else { bytes.rank() == 2 }
            && is_usual
            && !node.flag("transA", false).ok()?;
        node.sole_output().filter(|_| fits)?;

        // What has a value for each output lies along the axis of the outputs.
        let shape: Vec<i64> = [-1].into_iter().chain((2..bytes.rank()).map(|_| 1)).collect();
        let lengths: Vec<_> = shape.iter().map(|&len| len as isize).collect();
        let scale = x.scale.flatten().and_then(|own| own.mul(&weight.scale.flatten()?)?.reshape(&lengths)).ok()?;
        let (scale, shape) = (self.slot(Some(scale.into())), self.slot(Some(host::list(&shape).ok()?.into())));
        let bytes = if is_transposed { self.slot(Some(bytes.t().ok()?.into())) } else { Some(weight.codes) };
        let (op, attributes) =
            if is_convolution { ("ConvInteger", node.attributes.clone()) } else { ("MatMulInteger", Vec::new()) };
        let sums = self.push(
            node,
            [DEFAULT_DOMAIN, op],
            &[Some(x.codes), bytes, x.node.input(2), weight.node.input(2)],
            attributes,
        );
        let to_floats = vec![("to".into(), Attribute::Int(Kind::Native(Dtype::F32).code().into()))];
        let floats = self.push(node, [DEFAULT_DOMAIN, "Cast"], &[sums], to_floats);
        let product = self.push(node, [DEFAULT_DOMAIN, "Mul"], &[floats, scale], Vec::new());
        if let bias @ Some(_) = node.input(2) {
            let bias = if is_convolution {
                self.push(node, [DEFAULT_DOMAIN, "Reshape"], &[bias, shape], Vec::new())
            } else {
                bias
            };
            self.push(node, [DEFAULT_DOMAIN, "Add"], &[product, bias], Vec::new());
        }
        self.finish(node)
    }

    /// A product with constants of 4 bits in blocks down their columns.
    fn block_product(&mut self, node: &Node) -> Option<()> {
        let weight = self.sources.get(&node.input(1)?)?.clone();
        let (codes, Kind::Integer { bits: 4, signed }) = self.constant(Some(weight.codes))? else { return None };
        let (&[terms, outputs], block) = (codes.shape(), weight.node.count("block_size", None).ok()?) else {
            return None;
        };
        let fits = block >= 16 && block.is_power_of_two() && weight.scale.shape() == [terms.div_ceil(block), outputs];
        node.sole_output().filter(|_| fits && codes.numel() > 0 && matches!(weight.node.int("axis", 1), Ok(0 | -2)))?;
        let parts = || {
            let padding = [[0, 0], [0, terms.next_multiple_of(block) - terms]];
            let rows = nibbles(&codes.t()?.pad(&padding, gannet_core::ops::PadMode::Constant(0.0))?, signed)?;
            let zeros = self.nibble_zeros(weight.zero.as_ref(), &weight.scale, signed, Tensor::t)?;
            Result::<_>::Ok([
                Some(rows.reshape_to(&[outputs, terms.div_ceil(block), block / 2])?),
                Some(weight.scale.t()?.to_contiguous()?),
                zeros,
            ])
        };
        let [codes, scales, zeros] = parts().ok()?.map(|part| self.slot(Some(part?.into())));
        let sizes = [("K", terms), ("N", outputs), ("block_size", block)]
            .map(|(name, size)| (name.into(), Attribute::Int(size as i64)));
        self.push(node, [MICROSOFT, "MatMulNBits"], &[node.input(0), codes, scales, zeros], sizes.into());
        self.finish(node)
    }

    /// The packed zero points of 4-bit codes, which are as the `scales` until they are `turned`. `None` stands for the middle.
    fn nibble_zeros(
        &self,
        zeros: Option<&Value>,
        scales: &Tensor,
        signed: bool,
        turned: fn(&Tensor) -> Result<Tensor>,
    ) -> Result<Option<Tensor>> {
        match zeros {
            None if signed => Ok(None),
            None => nibbles(&turned(&scales.zeros_like()?)?, false).map(Some),
            Some(zeros) => nibbles(&turned(&zeros.tensor()?.reshape_to(scales.shape())?)?, signed).map(Some),
        }
    }

    /// Rows of a table with one scale.
    fn gather_first(&mut self, node: &Node) -> Option<()> {
        let table = self.sources.get(&node.input(0)?).filter(|table| table.scale.numel() == 1)?.clone();
        self.constant(Some(table.codes)).and(node.sole_output())?;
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
        let zeros = if let Some(slot) = node.input(3) { Some(self.constants[slot].as_ref()?) } else { None };
        let is_usual =
            (node.int("gather_axis", 0).ok()?, node.int("quantize_axis", 1).ok()?, node.int("bits", 4).ok()?)
                == (0, 1, 4);
        node.sole_output().filter(|_| is_usual && matches!(*codes.shape(), [_, width] if width.is_multiple_of(2)))?;
        let parts =
            [Some(nibbles(codes, signed).ok()?), self.nibble_zeros(zeros, scales, signed, |x| Ok(x.clone())).ok()?];
        let [codes, zeros] = parts.map(|part| self.slot(Some(part?.into())));
        self.nodes.push(Node { inputs: vec![codes, node.input(1), node.input(2), zeros], ..node.clone() });
        Some(())
    }
}

/// A matrix of 4-bit integers as unsigned ones, two to a byte.
fn nibbles(codes: &Tensor, signed: bool) -> Result<Tensor> {
    packed_fields(&codes.cast(Dtype::U8)?.add_scalar(if signed { 8.0 } else { 0.0 })?, 4)
}

/// A plan fuses what follows a product with it only if that gives floats.
fn mark_sums_that_become_floats(graph: &mut Graph, uses: &[usize]) {
    let is_cast = |node: &&Node| node.op == "Cast" && matches!(node.kind("to"), Ok(Some(Kind::Native(Dtype::F32))));
    let cast: std::collections::HashSet<_> =
        graph.nodes.iter().filter(is_cast).filter_map(|node| node.input(0)).collect();
    for node in &mut graph.nodes {
        node.subgraphs_mut().for_each(|subgraph| mark_sums_that_become_floats(subgraph, uses));
        let is_sum = matches!(&*node.op, "MatMulInteger" | "ConvInteger");
        if is_sum && node.sole_output().is_some_and(|slot| uses[slot] == 1 && cast.contains(&slot)) {
            node.attributes.push((GIVES_FLOATS.into(), Attribute::Int(1)));
        }
    }
}
