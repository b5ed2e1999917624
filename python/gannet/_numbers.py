"""The sizes in a graph whose shapes change, as functions of its inputs' shapes."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import sympy
import torch
from torch import fx

Symbolic: TypeAlias = torch.SymInt | torch.SymFloat | torch.SymBool


class UnknownNumberError(Exception):
    """A number does not follow from the shapes of the graph's inputs."""


class Numbers:
    """The expressions that a graph needs, each with its place in what `of` gives."""

    def __init__(self, graph: fx.Graph) -> None:
        # For each symbol, the input that is it, or that has it as the length of an axis.
        self._sources: dict[sympy.Symbol, tuple[int, int | None]] = {}
        for place, node in enumerate(graph.find_nodes(op="placeholder")):
            example = node.meta.get("val")
            is_tensor = isinstance(example, torch.Tensor) and not example.is_nested
            for axis, size in enumerate(example.shape) if is_tensor else [(None, example)]:
                if isinstance(size, torch.SymInt) and isinstance(size.node.expr, sympy.Symbol):
                    self._sources.setdefault(size.node.expr, (place, axis))
        self._places: dict[tuple[Any, type], int] = {}
        # Their values in the call that was traced.
        self.examples: list[float] = []
        self._evaluate = lru_cache(maxsize=256)(self._evaluate_anew)

    def is_known(self, number: Symbolic) -> bool:
        return number.node.hint is not None and number.node.expr.free_symbols <= self._sources.keys()

    def place(self, number: Symbolic) -> int:
        key = (number.node.expr, number.node.pytype)
        if key not in self._places:
            if not self.is_known(number):
                raise UnknownNumberError
            self._places[key] = len(self.examples)
            self.examples.append(number.node.pytype(number.node.hint))
        return self._places[key]

    def of(self, inputs: Sequence[Any]) -> Sequence[float]:
        return self._evaluate(*[inputs[place] if axis is None else inputs[place].shape[axis] for place, axis in self._sources.values()])

    def _evaluate_anew(self, *values: int) -> list[float]:
        bindings = dict(zip(self._sources, map(sympy.Integer, values)))
        return [kind(expression.xreplace(bindings)) for expression, kind in self._places]
