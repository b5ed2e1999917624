"""Nodes of a graph as the plain data that `_native.Program` takes."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload

from gannet import _native
from gannet._numbers import Numbers, Symbolic

LOWERED = frozenset(_native.operators())


def table_name(target: object) -> str:
    return str(target).removeprefix("aten.").removesuffix(".default")


def is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def tensor_inputs(node: fx.Node) -> list[fx.Node]:
    return [source for source in node.all_input_nodes if is_tensor(source)]


def results(node: fx.Node) -> list[list[fx.Node]]:
    """For each result of an operator, the nodes that stand for it."""
    if is_tensor(node):
        return [[node]]
    found: list[list[Any]] = [[] for _ in node.meta["val"]]
    for user in node.users:
        if user.target is operator.getitem and is_tensor(user):
            assert isinstance(user.args[1], int)
            found[user.args[1]].append(user)
    return found


class Encoder:
    def __init__(self, numbers: Numbers) -> None:
        self._numbers = numbers
        self._declarations: dict[fx.Node, object] = {}

    def program(self, inputs: Sequence[fx.Node], nodes: Iterable[fx.Node], outputs: Iterable[tuple[fx.Node, bool]]) -> _native.Program:
        """Each output comes with whether PyTorch will see it."""
        values = {node: number for number, node in enumerate(inputs)}
        count = len(values)
        encoded = []
        for node in nodes:
            args = [self._arg(arg, values) for arg in _in_schema_order(node)]
            declared = []
            for names in results(node):
                declared.append(self._declaration(names[0]) if names else None)
                if names:
                    values |= dict.fromkeys(names, count)
                    count += 1
            encoded.append((table_name(node.target), args, declared))
        numbered = [(values[node], is_visible) for node, is_visible in outputs]
        return _native.Program([self._declaration(node) for node in inputs], encoded, numbered)

    def _declaration(self, node: fx.Node) -> object:
        if node not in self._declarations:
            example = node.meta["val"]
            shape, strides, offset = self._arg([example.shape, example.stride(), example.storage_offset()], {})
            self._declarations[node] = (str(example.dtype), shape, strides, offset)
        return self._declarations[node]

    def _arg(self, arg: Any, values: dict[fx.Node, int]) -> Any:
        if arg is None or isinstance(arg, int | float | str):
            return arg
        if isinstance(arg, fx.Node):
            return ("value", values[arg]) if is_tensor(arg) else self._arg(arg.meta["val"], values)
        if isinstance(arg, list | tuple):
            return [self._arg(item, values) for item in arg]
        if isinstance(arg, Symbolic):
            return ("number", self._numbers.place(arg))
        # The declaration of a result says what these would.
        if isinstance(arg, torch.dtype | torch.device | torch.layout | torch.memory_format):
            return None
        raise ValueError(f"gannet does not take a {type(arg).__name__}")


def _in_schema_order(node: fx.Node) -> list[Any]:
    assert isinstance(node.target, OpOverload)
    later = node.target._schema.arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(parameter.name, parameter.default_value) for parameter in later)]
