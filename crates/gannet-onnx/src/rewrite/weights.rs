//! Preparing constant weights: batch norm folded into them, and stored as the kernels read them.

use std::collections::HashMap;

use gannet_core::ir::kernels::Layout;
use gannet_core::ir::kernels::conv::WEIGHT_ORDER;
use gannet_core::{Dtype, Result, Tensor};

use crate::operators::{along, batch_norm_as_affine, pack_blocks, pack_weight, unpacked_blocks, unpacked_weight};
use crate::program::{Graph, Node, Slot, Value};

/// The inputs of `node` that have been packed for the integer kernels, each with its place and as the file had it.
pub(crate) fn unpacked(node: &Node, constants: &[Option<Value>]) -> Result<Vec<(usize, Value)>> {
    Ok(unpacked_blocks(node, constants)?.into_iter().chain(unpacked_weight(node, constants)?).collect())
}

struct Weights<'a> {
    constants: &'a mut Vec<Option<Value>>,
    uses: Vec<usize>,
}

pub(super) fn run(graph: &mut Graph, constants: &mut Vec<Option<Value>>) {
    let uses = super::count_uses(graph, constants.len());
    Weights { constants, uses }.graph(graph);
}

impl Weights<'_> {
    fn graph(&mut self, graph: &mut Graph) {
        let mut convolutions: HashMap<Slot, usize> = HashMap::new();
        let mut kept: Vec<Node> = Vec::with_capacity(graph.nodes.len());
        for mut node in std::mem::take(&mut graph.nodes) {
            node.subgraphs_mut().for_each(|subgraph| self.graph(subgraph));
            let source = node.input(0).filter(|&slot| node.op == "BatchNormalization" && self.uses[slot] == 1);
            if let Some(&position) = source.and_then(|slot| convolutions.get(&slot))
                && self.fold_batch_norm(&mut kept[position], &node).is_some()
            {
                continue;
            }
            if node.op == "Conv" {
                convolutions.extend(node.sole_output().map(|slot| (slot, kept.len())));
            }
            kept.push(node);
        }
        for node in &mut kept {
            self.store_for_kernel(node).or_else(|| self.pack(node));
        }
        graph.nodes = kept;
    }

    fn constant(&self, node: &Node, index: usize) -> Option<Tensor> {
        self.constants[node.input(index)?].as_ref()?.tensor().ok().cloned()
    }

    /// Makes `convolution` give the output of `norm`, if their weights are constants that fit.
    fn fold_batch_norm(&mut self, convolution: &mut Node, norm: &Node) -> Option<()> {
        let output = norm.sole_output()?;
        let slot = convolution.input(1).filter(|&slot| self.uses[slot] == 1)?;
        let weight =
            self.constant(convolution, 1).filter(|weight| matches!(weight.dtype(), Dtype::F32 | Dtype::F64))?;
        let per_channel = |node: &Node, index: usize| {
            self.constant(node, index)
                .filter(|x| Some(x.shape()) == weight.shape().get(..1) && x.dtype() == weight.dtype())
        };
        let statistics = [per_channel(norm, 1)?, per_channel(norm, 2)?, per_channel(norm, 3)?, per_channel(norm, 4)?];
        let bias = if convolution.input(2).is_some() { Some(per_channel(convolution, 2)?) } else { None };
        let folded = || -> Result<_> {
            require!(!norm.flag("training_mode", false)?, Unsupported, "its statistics are those of each batch");
            let (scale, shift) = batch_norm_as_affine(norm, &statistics)?;
            let shift = bias.map_or(Ok(shift.clone()), |bias| bias.mul(&scale)?.add(&shift))?;
            Ok((weight.mul(&along(&scale, 0, weight.rank())?)?, shift))
        };
        let (weight, bias) = folded().ok()?;
        self.constants[slot] = Some(weight.into());
        convolution.inputs.truncate(2);
        convolution.inputs.push(Some(self.constants.len()));
        self.constants.push(Some(bias.into()));
        self.uses.push(1);
        convolution.outputs = vec![Some(output)];
        Some(())
    }

    /// Gives a quantised product its weight as the integer kernels read it.
    fn pack(&mut self, node: &mut Node) -> Option<()> {
        let (index, packed) =
            pack_weight(node, self.constants).or_else(|| Some((1, pack_blocks(node, self.constants)?)))?;
        let slot = node.input(index)?;
        if self.uses[slot] == 1 {
            self.constants[slot] = Some(packed);
        } else {
            node.inputs[index] = Some(self.constants.len());
            self.constants.push(Some(packed));
            self.uses.push(1);
        }
        Some(())
    }

    /// Changes the layout of a weight, and nothing that an op could see.
    fn store_for_kernel(&mut self, node: &Node) -> Option<()> {
        let slot = node.input(1)?;
        let weight = self.constant(node, 1).filter(|weight| weight.dtype().is_float())?;
        let order: Vec<usize> = match (&*node.op, weight.rank()) {
            ("Conv" | "ConvTranspose", 4) => WEIGHT_ORDER.to_vec(),
            ("Conv" | "ConvTranspose", 3) => {
                WEIGHT_ORDER.iter().filter(|&&axis| axis != 2).map(|&axis| axis.min(2)).collect()
            }
            _ => return None,
        };
        let signed = |order: &[usize]| order.iter().map(|&axis| axis as isize).collect::<Vec<_>>();
        let stored = weight.permute(&signed(&order)).and_then(|weight| weight.to_contiguous()).ok()?;
        let stored = stored.permute(&signed(&Layout::inverse_order(&order))).ok()?;
        self.constants[slot] = Some(self.constants[slot].as_ref()?.lend_kind(stored));
        Some(())
    }
}
