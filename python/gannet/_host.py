"""The module that PyTorch runs in place of a graph: gannet's plans, and the nodes around them."""

import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.dlpack import to_dlpack

from gannet import _native
from gannet._dropout import draw_mask, is_drawn_by_gannet
from gannet._encoding import is_tensor, tensor_inputs
from gannet._placement import Placement, Segment

# Keys in the `meta` of its nodes: that one runs a plan, that its time is gannet's, and why one runs in PyTorch.
IS_PLAN = "gannet_is_plan"
IS_GANNETS = "gannet_is_own"
FALLBACK = "gannet_fallback"


def host_module(module: fx.GraphModule) -> fx.GraphModule:
    """A module that gives what `module` does. It takes the inputs as one list, which it empties."""
    return fx.GraphModule(module, _Builder(module.graph).build())


def _runner(program: _native.Program) -> Callable[..., list[Tensor]]:
    def run_plan(numbers: Sequence[float], *inputs: Tensor, profiles: list[str] | None = None) -> list[Tensor]:
        capsules = [to_dlpack(tensor.resolve_neg()) for tensor in inputs]
        outputs, profile = program.run(numbers, capsules, torch.get_num_threads(), profiles is not None)
        if profiles is not None and profile is not None:
            profiles.append(profile)
        return [torch._C._from_dlpack(output) for output in outputs]

    return run_plan


class _Builder:
    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.placement = Placement(graph)
        self.order = {node: place for place, node in enumerate(graph.nodes)}
        self.host = fx.Graph()
        # The host's node for each value that it has.
        self.copies: dict[fx.Node, Any] = {}
        # For each segment, the values that it hands over.
        self.outputs: dict[Segment, set[fx.Node]] = defaultdict(set)

    def build(self) -> fx.Graph:
        placement = self.placement
        members = {step: self._with_floating(step.nodes) for step in placement.steps if isinstance(step, Segment)}
        inputs = {segment: self._inputs(segment, nodes) for segment, nodes in members.items()}
        for node in placement.visible.union(self.graph.output_node().all_input_nodes, *inputs.values()):
            if node in placement.handed_over or (node in placement.segment_of and is_tensor(node)):
                self.outputs[placement.segment_of[placement.base(node)]].add(node)

        given = self.host.placeholder("inputs")
        self.numbers = self.host.call_function(_numbers_of(placement), (given,))
        for place, node in enumerate(self.graph.find_nodes(op="placeholder")):
            self.copies[node] = self.host.call_function(operator.getitem, (given, place))
        self.host.call_method("clear", (given,))
        for step in placement.steps:
            if isinstance(step, Segment):
                self._add_plan(step, inputs[step])
            else:
                self._on_host(step)
        self.host.output(fx.map_arg(self.graph.output_node().args[0], self._on_host))
        return self.host

    def _with_floating(self, nodes: list[fx.Node]) -> list[fx.Node]:
        """`nodes` and the floating ones that they need, in order."""
        found, pending = set(nodes), list(nodes)
        while pending:
            new = [source for source in pending.pop().all_input_nodes if source in self.placement.floating and source not in found]
            found.update(new)
            pending += new
        return sorted(found, key=self.order.__getitem__)

    def _inputs(self, segment: Segment, nodes: list[fx.Node]) -> list[fx.Node]:
        sources = dict.fromkeys(source for node in nodes for source in tensor_inputs(node))
        return [node for node in sources if node not in self.placement.floating and self.placement.segment_of.get(node) is not segment]

    def _add_plan(self, segment: Segment, inputs: list[fx.Node]) -> None:
        outputs = sorted(self.outputs[segment], key=self.order.__getitem__)
        nodes = self._with_floating(segment.nodes + [node for node in outputs if node in self.placement.floating])
        operators = [node for node in nodes if node.target is not operator.getitem]
        program = self.placement.encoder.program(inputs, operators, [(node, node in self.placement.visible) for node in outputs])
        plan = self.host.call_function(_runner(program), (self.numbers, *map(self._on_host, inputs)))
        plan.meta = {IS_PLAN: True, IS_GANNETS: True}
        for place, node in enumerate(outputs):
            self.copies[node] = self.host.call_function(operator.getitem, (plan, place))

    def _on_host(self, node: fx.Node) -> Any:
        """The host's value for `node`, made now if it has none. A loop stands for recursion, as chains of views can be long."""
        pending = [node]
        while pending:
            last = pending[-1]
            if last not in self.copies:
                missing = [source for source in self._needs(last) if source not in self.copies]
                if missing:
                    pending += missing
                    continue
                self.copies[last] = self._copy(last)
            pending.pop()
        return self.copies[node]

    def _is_absent(self, node: fx.Node) -> bool:
        """Whether it is a result that an operator in gannet does not have, such as the gradient of a missing bias."""
        return node in self.placement.segment_of and not is_tensor(node)

    def _needs(self, node: fx.Node) -> list[fx.Node]:
        return [] if self._is_absent(node) or self.placement.is_known_number(node) else node.all_input_nodes

    def _copy(self, node: fx.Node) -> Any:
        if self._is_absent(node):
            return None
        if self.placement.is_known_number(node):
            number = node.meta["val"]
            if isinstance(number, int | float):
                return number
            return self.host.call_function(operator.getitem, (self.numbers, self.placement.numbers.place(number)))
        copy = self.host.node_copy(node, self.copies.__getitem__)
        if is_drawn_by_gannet(node):
            copy.target, copy.meta = draw_mask, {IS_GANNETS: True}
        else:
            copy.meta = {FALLBACK: self.placement.reasons[node]} if node in self.placement.reasons else {}
        return copy


def _numbers_of(placement: Placement) -> Callable[[Sequence[Any]], Sequence[float]]:
    numbers = placement.numbers

    def sizes(inputs: Sequence[Any]) -> Sequence[float]:
        return numbers.of(inputs)

    return sizes
