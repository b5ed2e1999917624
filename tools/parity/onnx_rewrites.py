"""Writes the groups of nodes that gannet rewrites, and ONNX Runtime's results, as folders for `gannet check`.

Each comes in several spellings, of which some only look like what is fused, and with values at which a fused kernel
could differ from the nodes: rows that are wholly masked, hidden scores that are huge, and squares beyond f16.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import NodeProto, helper
from onnx_operators import Arrays, between, normal, pick, save, start


class Graph:
    def __init__(self, dtype: type) -> None:
        self.dtype = dtype
        self.nodes: list[NodeProto] = []
        self.fed: Arrays = {}
        self.stored: Arrays = {}

    def add(self, to: Arrays, value: Any) -> str:
        name, array = f"x{len(self.fed) + len(self.stored)}", np.array(value)
        to[name] = array.astype(self.dtype) if array.dtype.kind == "f" else array
        return name

    def input(self, value: Any) -> str:
        return self.add(self.fed, value)

    def constant(self, value: Any) -> str:
        return self.add(self.stored, value)

    def either(self, value: Any) -> str:
        return self.add(pick([self.fed, self.stored]), value)

    def __call__(self, op: str, *inputs: str | float, **attributes: Any) -> str:
        names = [name if isinstance(name, str) else self.constant(name) for name in inputs]
        self.nodes.append(helper.make_node(op, names, [f"y{len(self.nodes)}"], **attributes))
        return str(self.nodes[-1].output[0])


def norm(g: Graph) -> str:
    shape, axes = (2, 4, 3, 6), pick([[-1], [3], [1], [2], [2, 3], [1, 3], [0, 2, 3]])
    x = g.input(normal(*shape) * pick([1, 400, 9000]))
    if between(0, 1):
        x = g("Sub", x, g("ReduceMean", x, axes=axes))
    squares = pick([lambda: g("Pow", x, 2.0), lambda: g("Mul", x, x)])()
    if between(0, 3):
        mean = g("ReduceMean", squares, axes=axes)
    else:
        mean = g("Div", g("ReduceSum", squares, g.constant(axes)), float(np.prod([shape[axis] for axis in axes])))
    variance = g("Add", mean, 1e-5)
    spellings: list[Callable[[], str]] = [
        lambda: g("Div", x, g("Sqrt", variance)),
        lambda: g("Mul", x, g("Reciprocal", g("Sqrt", variance))),
        lambda: g("Mul", x, g("Pow", variance, -0.5)),
    ]
    y = pick(spellings)()
    for op in ["Mul", "Add"][: between(0, 2)]:
        y = g(op, y, g.either(normal(*pick([(6,), (4, 1, 1), (3, 6), ()]))))
    return y


def attention(g: Graph) -> str:
    leading, queries, keys = pick([(), (2,), (2, 3)]), pick([1, 5, 70]), pick([4, 150])
    keep = np.random.rand(*pick([(queries, keys), (1, keys), (*leading, queries, keys)])) < 0.6
    keep[..., 0], keep[..., 1] = False, True
    if between(0, 1):
        keep[..., -1, :] = False
    fill = pick([-np.inf, float(np.finfo(g.dtype).min), -1e4] + [-1e31, -1e9] * (g.dtype == np.float32))
    way = pick(["keep", "hide", "add", "add with bias"])
    k = normal(*leading, 8, keys)
    if way in ("keep", "hide"):
        k[..., 0] = pick([1, np.nan, np.inf, np.finfo(g.dtype).max / 100])
    scores = g("Div", g("MatMul", g.input(normal(*leading, queries, 8)), g.input(k)), 2.0)
    if way == "keep":
        scores = g("Where", g.either(keep), scores, fill)
    elif way == "hide":
        scores = g("Where", g.either(~keep), fill, scores)
    elif fill == -1e4:
        # Added to scores it would round them, and differently in each runtime.
        scores = g("Add", scores, g.either(normal(*keep.shape)))
    else:
        if way == "add with bias":
            scores = g("Add", scores, g.either(normal(queries, keys)))
        scores = g("Add", scores, g("Where", g.either(keep), 0.0, fill))
    weights = g("Softmax", scores, axis=-1)
    if between(0, 2) == 0:
        weights = g("Where", g("IsNaN", weights), 0.0, weights)
    return g("MatMul", weights, g.input(normal(*leading, keys, 8) + 3))


def gelu(g: Graph) -> str:
    x, off = g.input(normal(50) * pick([1, 100])), pick([1, 1, 1.003, 1.02])
    if between(0, 1):
        odd = g("Erf", g("Div", x, 2**0.5))
    else:
        odd = g("Tanh", g("Mul", g("Add", x, g("Mul", g("Pow", x, 3.0), 0.044715)), (2 / np.pi) ** 0.5))
    return g("Mul", g("Mul", x, g("Add", odd, 1.0 * off)), 0.5)


def linear(g: Graph) -> str:
    product = g("MatMul", g.input(normal(*pick([(5,), (4, 5), (2, 4, 5)]))), g.either(normal(*pick([(5, 4), (2, 5, 4)]))))
    return g("Add", product, g.either(20 + normal(*pick([(4,), (1,), (4, 1), (1, 1, 1, 4)]))))


def batch_norm(g: Graph) -> str:
    rank, groups = between(1, 3), between(1, 2)
    bias = [g.constant(normal(4))] * between(0, 1)
    y = g("Conv", g.input(normal(2, 4, *[5] * rank)), g.constant(normal(4, 4 // groups, *[2] * rank) / 4), *bias, group=groups)
    statistics = [normal(4), 30 + normal(4), normal(4), np.abs(normal(4)) + 0.5]
    return g("BatchNormalization", y, *map(g.constant, statistics), epsilon=pick([1e-5, 0.1]))


def lengths(g: Graph) -> str:
    """Lengths computed in floats, as exporters write them for a scale factor."""
    g.dtype = np.float32
    x, factor = g("Cast", g.either(np.arange(1, 500)), to=1), between(1, 15) / between(1, 12)
    return g("Cast", g(pick(["Floor", "Ceil", "Round"]), g(pick(["Mul", "Div"]), x, factor)), to=7)


if __name__ == "__main__":
    args = start(__doc__)
    for family in (norm, attention, gelu, linear, batch_norm, lengths):
        for number in range(args.cases):
            graph = Graph(pick([np.float32, np.float16]))
            result = family(graph)
            save(args.folder / f"{family.__name__}_{number}", graph.nodes, graph.fed, graph.stored, [result], 17)
