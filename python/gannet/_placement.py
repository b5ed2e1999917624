"""Deciding which nodes of a graph run in gannet, and in which plan."""

import operator
from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import fx
from torch._ops import OperatorBase, OpOverload
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._pytree import tree_leaves

from gannet._encoding import LOWERED, Encoder, is_tensor, table_name, tensor_inputs
from gannet._numbers import Numbers, Symbolic, UnknownNumberError

# The key in a node's `meta` that says that only gannet will read this output, in a backward pass.
IN_ANY_LAYOUT = "gannet_in_any_layout"


@dataclass(eq=False)
class Segment:
    """Nodes that run as one plan."""

    nodes: list[fx.Node] = field(default_factory=list)


class Placement:
    """The steps of a graph, in order: segments, and between them nodes that run in PyTorch.

    Views and constants are not steps. They *float*: each side makes those that it needs. So a view of a weight is never
    copied, and an output that is a view shares memory with its base as it does in eager code.
    """

    def __init__(self, graph: fx.Graph) -> None:
        self.numbers = Numbers(graph)
        self.encoder = Encoder(self.numbers)
        self.steps: list[fx.Node | Segment] = []
        self.floating: set[fx.Node] = set()
        self.segment_of: dict[fx.Node, Segment] = {}
        # Why each operator that runs in PyTorch does.
        self.reasons: dict[fx.Node, str] = {}
        self._has_as_strided = any("as_strided" in str(node.target) for node in graph.nodes)
        self._mutates = any(isinstance(node.target, OpOverload) and node.target._schema.is_mutable for node in graph.nodes)

        current = Segment()
        for node in graph.nodes:
            if node.op == "call_function" and not self.is_known_number(node):
                current = self._place(node, current)
        if current.nodes:
            self.steps.append(current)

        outputs = graph.output_node().all_input_nodes
        read = {source for step in self.steps if isinstance(step, fx.Node) for source in self.value_inputs(step)}
        read.update(output for output in outputs if not output.meta.get(IN_ANY_LAYOUT))
        # The views that a plan hands over as they are, without their bases.
        self.handed_over = self._views_to_hand_over(read.union(outputs), read)
        # The values that PyTorch reads, which must lie in memory as it expects.
        self.visible: set[fx.Node] = set()
        pending = list(read)
        while pending:
            node = pending.pop()
            if node in self.floating and node not in self.visible and node not in self.handed_over:
                pending += node.all_input_nodes
            self.visible.add(node)

    def _views_to_hand_over(self, leaving: set[fx.Node], read: set[fx.Node]) -> set[fx.Node]:
        """Those of the values `leaving` gannet whose base nobody could miss: it has no other view, or PyTorch reads none."""
        sharing: dict[fx.Node, list[fx.Node]] = defaultdict(list)
        for node in leaving:
            if self.base(node) in self.segment_of and is_tensor(node):
                sharing[self.base(node)].append(node)
        views: set[fx.Node] = set()
        pytorch_reads_storage = any("as_strided" in str(node.target) for node in self.reasons)
        for base, nodes in sharing.items():
            is_alone = len(nodes) == 1 and _is_whole(nodes[0]) and not pytorch_reads_storage
            if is_alone or read.isdisjoint(nodes):
                views.update(node for node in nodes if node is not base)
        return views

    def is_known_number(self, node: fx.Node) -> bool:
        """Whether it is arithmetic on the inputs' shapes, which needs no tensor that the graph computes."""
        if node.op != "call_function" or (isinstance(node.target, OpOverload) and not table_name(node.target).startswith("sym_")):
            return False
        example = node.meta.get("val")
        return self.numbers.is_known(example) if isinstance(example, Symbolic) else isinstance(example, int | float)

    def value_inputs(self, node: fx.Node) -> list[fx.Node]:
        return [source for source in node.all_input_nodes if not self.is_known_number(source)]

    def base(self, node: fx.Node) -> fx.Node:
        """What `node` is a view of, or else itself."""
        while node in self.floating and (sources := _viewed(node)):
            node = sources[0]
        return node

    def _place(self, node: fx.Node, current: Segment) -> Segment:
        """Gives the segment that is open afterwards."""
        if node.target is operator.getitem and node.args[0] in self.floating:
            self.floating.add(node)
        elif node.target is operator.getitem and node.args[0] in self.segment_of:
            self.segment_of[node] = self.segment_of[node.all_input_nodes[0]]
        elif reason := self._refusal(node):
            if isinstance(node.target, OperatorBase) and _example_tensors(node):
                self.reasons[node] = reason
            # A node that needs nothing of the open segment runs before it, and does not split it.
            waits = any(self.segment_of.get(self.base(source)) is current for source in self.value_inputs(node))
            if waits:
                self.steps.append(current)
                current = Segment()
            self.steps.append(node)
        elif _is_view(node) or not tensor_inputs(node):
            self.floating.add(node)
        else:
            current.nodes.append(node)
            self.segment_of[node] = current
        return current

    def _refusal(self, node: fx.Node) -> str | None:
        """Why gannet cannot run `node`, if it cannot."""
        if not isinstance(node.target, OpOverload):
            return "gannet lacks this operator"
        if any("val" not in each.meta for each in (node, *node.all_input_nodes)):
            return "PyTorch does not say what it takes or gives"
        if self._mutates:
            return "the graph has a write in place that PyTorch could not take out"
        for tensor in _example_tensors(node):
            if not tensor.is_cpu:
                return f"a tensor is on {tensor.device}"
            if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg() or tensor._is_zerotensor():
                return "a tensor is not a plain array"
        if torch.Tag.nondeterministic_seeded in node.target.tags and table_name(node.target) not in LOWERED:
            return "it draws from PyTorch's generator, as eager code does"
        if table_name(node.target) not in LOWERED:
            return "gannet lacks this operator"
        if _compares_in_another_default_dtype(node):
            return "it compares integers with a float, and the default dtype is not float32"
        if self._depends_on_storage(node):
            return "it depends on memory beyond a tensor's elements"
        try:
            return self.encoder.program(tensor_inputs(node), [node], []).refusal(self.numbers.examples)
        except UnknownNumberError:
            return "a shape or a number depends on values"
        except (ValueError, OverflowError) as error:
            return str(error)

    def _depends_on_storage(self, node: fx.Node) -> bool:
        """`as_strided` counts from the start of a storage, and can read what lies between a tensor's elements."""
        if not self._has_as_strided or not is_tensor(node):
            return False
        if "as_strided" in str(node.target):
            return self.base(tensor_inputs(node)[0]).op == "placeholder"
        return not _is_whole(node) and not _is_view(node)


def _example_tensors(node: fx.Node) -> list[torch.Tensor]:
    """Those that it takes and gives."""
    examples = tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    return [example for example in examples if isinstance(example, torch.Tensor)]


def _compares_in_another_default_dtype(node: fx.Node) -> bool:
    """The result of a comparison does not show the dtype in which it is made, so gannet assumes the usual default."""
    if torch.get_default_dtype() == torch.float32 or not is_tensor(node) or node.meta["val"].dtype != torch.bool:
        return False
    examples = [arg.meta["val"] if isinstance(arg, fx.Node) else arg for arg in node.args]
    has_float = any(isinstance(example, float | torch.SymFloat) for example in examples)
    return has_float and bool(tensor_inputs(node)) and not any(tensor.is_floating_point() for tensor in _example_tensors(node))


def _is_whole(node: fx.Node) -> bool:
    """Whether its elements lie without gaps from the start of their storage."""
    example = node.meta["val"]
    return is_non_overlapping_and_dense_or_false(example) and statically_known_true(example.storage_offset() == 0)


def _is_view(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and (node.target.is_view or node.target is torch.ops.aten._unsafe_view.default)


def _viewed(node: fx.Node) -> list[fx.Node]:
    return node.all_input_nodes[:1] if node.target is operator.getitem else tensor_inputs(node)
