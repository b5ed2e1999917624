"""Reductions, scans, sorts and order statistics."""

from collections.abc import Sequence
from functools import partial

import torch
from draw import INF, INTEGERS, NAN, Shape, booleans, distinct, either_sign, floats, full_range, integers, sprinkled, tied, uniform
from suite import Reference, Suite
from torch import Tensor

Axes = Sequence[int] | None

# Each has a shape, the axes to reduce, and whether they are kept.
OVER_AXES: list[tuple[Shape, Axes, bool]] = [
    ((7,), None, False),
    ((3, 4), None, True),
    ((3, 5), [0], False),
    ((3, 5), [-1], True),
    ((2, 3, 4), [1], False),
    ((2, 3, 4), [2, 0], True),
    ((2, 3, 1, 4), [-1, 1], False),
    ((0, 3), [1], False),
    ((3, 131), [1], False),
    ((67, 5), [0], False),
    ((5, 67), [0], True),
]
LARGE: list[tuple[Shape, Axes, bool]] = [((263, 257), [0], False), ((263, 257), [1], False), ((7, 1201, 3), [1], True)]
ALONG_AXIS: list[tuple[Shape, int]] = [
    ((7,), 0),
    ((1,), -1),
    ((3, 5), 0),
    ((3, 5), -1),
    ((2, 3, 4), 1),
    ((2, 1, 3), -2),
    ((0, 3), 1),
    ((3, 131), 1),
    ((67, 5), 0),
    ((5, 67), 0),
]
NON_FINITE_ROWS = [[1, NAN, 3, NAN], [INF, 2, INF, 0.5], [-INF, 2, -1, -INF], [INF, 1, -INF, 1], [-INF, -INF, -INF, -INF]]


def reduced(reduce: Reference, x: Tensor, axes: Axes, keepdims: bool) -> Tensor:
    """Applies `reduce(rows, -1)` to rows that each hold the elements of one result."""
    inner = list(range(x.dim())) if axes is None else [axis % x.dim() for axis in axes]
    outer = [axis for axis in range(x.dim()) if axis not in inner]
    rows = x.permute(outer + inner).unsqueeze(-1).flatten(len(outer))
    result = reduce(rows, -1)
    return result.reshape([1 if axis in inner else length for axis, length in enumerate(x.shape)]) if keepdims else result


def accumulated(accumulate: Reference, x: Tensor, axis: int) -> Tensor:
    """Sums and products keep i32, which PyTorch widens."""
    result = accumulate(x, axis)
    return result.int() if x.dtype == torch.int32 else result


def variance(x: Tensor, axis: int) -> Tensor:
    """`torch.var` warns of a tensor without elements."""
    return (x - x.mean(axis, keepdim=True)).square().mean(axis)


def over_axes(suite: Suite) -> None:
    references: dict[str, Reference] = {
        "sum": partial(accumulated, torch.sum),
        "mean": torch.mean,
        "prod": partial(accumulated, torch.prod),
        "variance": variance,
        "stddev": lambda x, axis: variance(x, axis).sqrt(),
    }
    for name, reference in references.items():
        op = suite.op(name, partial(reduced, reference))
        for shape, axes, keepdims in OVER_AXES:
            op.case(either_sign(shape, 0.875, 1.125) if name == "prod" else distinct(shape), axes=axes, keepdims=keepdims)
        op.values(uniform([]), axes=None, keepdims=False)
        op.values(uniform([2, 3]), axes=[], keepdims=False)
        op.values(uniform([3, 0]), axes=[1], keepdims=False)
        op.values(floats(NON_FINITE_ROWS), axes=[1], keepdims=False)
        op.error(uniform([2, 3]), axes=[2], keepdims=False)
        op.error(uniform([2, 3]), axes=[1, -1], keepdims=False)
        if name != "prod":
            for shape, axes, keepdims in LARGE:
                op.case(uniform(shape), axes=axes, keepdims=keepdims)
        if name in ("sum", "prod"):
            for dtype in INTEGERS:
                op.case(full_range([3, 67 if name == "sum" else 5], dtype), axes=[1], keepdims=False)
                op.case(full_range([3, 67], dtype), axes=[0], keepdims=True)
            op.case(booleans([5, 3], 70), axes=[1], keepdims=False)
        else:
            op.error(integers([4], 0, 9), axes=None, keepdims=False)
            # The mean dwarfs the spread, which a sum of squares would lose.
            op.but(floats=["f64", "f32"], derivatives=1).case(uniform([3, 67]) + 64, axes=[1], keepdims=False)

    suite.op("prod", partial(reduced, torch.prod)).case(floats([[2, 0, 3], [0, 1.5, 0], [0, 0, 0]]), axes=[1], keepdims=False)
    # A sum kept in half floats would stall long before its end.
    suite.op("sum", partial(reduced, torch.sum)).case(uniform([40009], 0.25, 1), axes=None, keepdims=False)
    op = suite.op("stddev", partial(reduced, partial(torch.std, correction=0)), derivatives=1)
    op.case(floats([[2, 2, 2, 2], [1, 2, 4, 0]]), axes=[1], keepdims=False)

    for name, reference, percent_true in [("any", torch.any, 10), ("all", torch.all, 90)]:
        op = suite.op(name, partial(reduced, reference))
        for shape, axes, keepdims in OVER_AXES:
            op.case(booleans(shape, percent_true), axes=axes, keepdims=keepdims)
        # One element decides each row, at every position of a vector.
        lone = torch.eye(67, dtype=torch.bool)[::3]
        op.case(lone if name == "any" else ~lone, axes=[1], keepdims=False)
        op.case(booleans([3, 0]), axes=[1], keepdims=False)
        op.case(floats([[0, -0.0], [0, NAN], [0.5, -INF]]), axes=[1], keepdims=False)


def norm(x: Tensor, axes: Axes, keepdims: bool, p: float) -> Tensor:
    return torch.linalg.vector_norm(x, p, axes, keepdims)


def norms(suite: Suite) -> None:
    op = suite.op("norm", norm)
    for shape, axes, keepdims in OVER_AXES:
        op.case(either_sign(shape), axes=axes, keepdims=keepdims, p=2.0)
    for p in (1.0, 3.0, 1.5, 0.5, -1.0):
        op.case(either_sign([3, 5], 0.5), axes=[1], keepdims=False, p=p)
        op.case(either_sign([2, 19, 3], 0.5), axes=[0, 1], keepdims=True, p=p)
    for p in (INF, -INF):
        # No two magnitudes are equal.
        op.case((torch.randperm(111).reshape(3, 37) + 1) * either_sign([3, 37]).sign() / 32, axes=[1], keepdims=False, p=p)
    op.values(tied([3, 19]), axes=[1], keepdims=False, p=0.0)
    for p in (1.0, 2.0, 3.0):
        op.but(derivatives=1).case(floats([[0, 0, 0], [0, 3, -4]]), axes=[1], keepdims=False, p=p)
        op.values(floats(NON_FINITE_ROWS), axes=[1], keepdims=False, p=p)
    op.values(uniform([3, 0]), axes=[1], keepdims=False, p=2.0)

    op = suite.op("logsumexp", lambda x, axis, keepdims: x.logsumexp(axis, keepdims))
    for number, (shape, axis) in enumerate(ALONG_AXIS):
        op.case(uniform(shape), axis=axis, keepdims=number % 2 == 0)
    op.but(derivatives=1).case(floats([[100, 99, -100], [-120, -121, -119], [0, -INF, 1]]), axis=1, keepdims=False)
    op.values(floats(NON_FINITE_ROWS), axis=1, keepdims=False)
    op.values(uniform([3, 0]), axis=1, keepdims=False)


def extremes(suite: Suite) -> None:
    # `max` and `min` along an axis give the gradient to the first of equals; `amax` and `amin` share it out.
    references: dict[str, Reference] = {
        "amax": lambda x, axis, keepdims: x.max(axis, keepdims).values,
        "amin": lambda x, axis, keepdims: x.min(axis, keepdims).values,
        "argmax": lambda x, axis, keepdims: x.argmax(axis, keepdims),
        "argmin": lambda x, axis, keepdims: x.argmin(axis, keepdims),
    }
    for name, reference in references.items():
        op = suite.op(name, reference)
        for number, (shape, axis) in enumerate(ALONG_AXIS):
            op.case(uniform(shape), axis=axis, keepdims=number % 2 == 0)
        for axis in (0, 1):
            op.case(tied([19, 21]), axis=axis, keepdims=False)
            op.values(sprinkled(uniform([5, 67]), NAN, NAN, NAN, INF, -INF), axis=axis, keepdims=False)
        op.case(uniform([2, 35003]), axis=1, keepdims=False)
        op.values(floats(NON_FINITE_ROWS), axis=1, keepdims=False)
        for dtype in INTEGERS:
            op.case(full_range([3, 67], dtype), axis=1, keepdims=False)
        op.error(uniform([3, 0]), axis=1, keepdims=False)
        op.error(uniform([3]), axis=1, keepdims=False)

    for name, reference in {"max_all": lambda x: x.flatten().max(0).values, "min_all": lambda x: x.flatten().min(0).values}.items():
        op = suite.op(name, reference)
        for x in (uniform([]), uniform([3, 67]), tied([4, 5]), full_range([37], torch.int32)):
            op.case(x)
        op.error(uniform([0]))


def scans(suite: Suite) -> None:
    references: dict[str, Reference] = {
        "cumsum": partial(accumulated, torch.cumsum),
        "cumprod": partial(accumulated, torch.cumprod),
        "logcumsumexp": lambda x, axis: x.logcumsumexp(axis),
    }
    for name, reference in references.items():
        op = suite.op(name, reference)
        for shape, axis in ALONG_AXIS:
            op.case(either_sign(shape, 0.875, 1.125) if name == "cumprod" else uniform(shape), axis=axis)
        op.values(uniform([3, 0]), axis=1)
        op.values(floats(NON_FINITE_ROWS), axis=1)
        op.error(uniform([2, 3]), axis=-3)
        if name != "logcumsumexp":
            for dtype in INTEGERS:
                op.case(full_range([3, 7], dtype), axis=1)
            op.case(booleans([19], 90), axis=0)

    suite.op("cumsum", references["cumsum"]).case(uniform([2, 9001], -1, 1), axis=1)
    suite.op("cumprod", references["cumprod"]).case(floats([[2, 0, 3, 1.5], [0, 1.5, 0, 2], [1, -2, 3, 0]]), axis=1)
    suite.op("logcumsumexp", references["logcumsumexp"], derivatives=1).case(floats([-100, -99, 0, 100, 99, -100]), axis=0)


def sort(x: Tensor, axis: int, descending: bool) -> Sequence[Tensor]:
    return x.sort(dim=axis, descending=descending, stable=True)


def topk(x: Tensor, axis: int, k: int) -> Sequence[Tensor]:
    """`torch.topk` is not stable."""
    return [part.narrow(axis, 0, k) for part in sort(x, axis, descending=True)]


def sorts(suite: Suite) -> None:
    op = suite.op("sort", sort)
    for descending in (False, True):
        for shape, axis in ALONG_AXIS:
            op.case(uniform(shape), axis=axis, descending=descending)
        op.case(tied([2, 67]), axis=1, descending=descending)
        op.case(uniform([4099]), axis=0, descending=descending)
        op.values(floats([0.0, NAN, -0.0, INF, -1, NAN, 0.0, -INF]), axis=0, descending=descending)
        for dtype in INTEGERS:
            op.case(full_range([2, 37], dtype), axis=1, descending=descending)
    op.error(uniform([3]), axis=1, descending=False)

    op = suite.op("topk", topk)
    for shape, axis in ALONG_AXIS:
        op.case(uniform(shape), axis=axis, k=(shape[axis] + 1) // 2)
    for k in (0, 1, 20, 67):
        op.case(tied([2, 67]), axis=1, k=k)
    op.case(uniform([2, 4099]), axis=1, k=40)
    op.values(floats(NON_FINITE_ROWS), axis=1, k=3)
    op.case(full_range([2, 37], torch.int64), axis=1, k=5)
    op.error(uniform([2, 3]), axis=1, k=4)


def order_statistics(suite: Suite) -> None:
    for name, reference in {"cummax": lambda x, axis: x.cummax(axis).values, "cummin": lambda x, axis: x.cummin(axis).values}.items():
        op = suite.op(name, reference)
        for shape, axis in ALONG_AXIS:
            op.case(uniform(shape), axis=axis)
        op.case(tied([3, 9]), axis=1)
        op.values(floats(NON_FINITE_ROWS), axis=1)
        op.case(full_range([3, 9], torch.int32), axis=1)

    op = suite.op("quantile", lambda x, axis, q, keepdims: x.quantile(q, axis, keepdims))
    for q in (0.0, 0.1, 0.5, 0.75, 1.0):
        op.case(distinct([3, 8]), axis=1, q=q, keepdims=False)
        op.case(distinct([38, 2]), axis=0, q=q, keepdims=True)
    op.case(distinct([1]), axis=0, q=0.3, keepdims=False)
    op.values(floats([[1, NAN, 3], [4, 2, 2]]), axis=1, q=0.25, keepdims=False)
    op.error(uniform([4]), axis=0, q=1.5, keepdims=False)
    op.error(uniform([0]), axis=0, q=0.5, keepdims=False)

    op = suite.op("median", lambda x, axis, keepdims: x.quantile(0.5, axis, keepdims))
    for shape, axis in [((7,), 0), ((3, 6), 1), ((2, 67, 2), -2)]:
        op.case(distinct(shape), axis=axis, keepdims=axis < 0)

    op = suite.op("searchsorted", lambda ascending, values, right: torch.searchsorted(ascending, values, right=right))
    for right in (False, True):
        op.case(tied([11]).sort().values, tied([3, 4]), right=right)
        op.case(uniform([3, 67]).sort().values, uniform([3, 19], -4, 4), right=right)
        op.case(uniform([0]), uniform([3]), right=right)
        op.case(floats([-INF, 0, 1, INF]), floats([INF, -INF, -0.0, NAN]), right=right)
        op.case(integers([19], -9, 9).sort().values, integers([23], -11, 11), right=right)

    op = suite.op("unique", lambda x: x.unique(return_inverse=True, return_counts=True))
    for x in (tied([3, 7]), uniform([131]), uniform([]), uniform([0]), floats([INF, 0, -INF, 0, INF])):
        op.values(x)
    for dtype in INTEGERS:
        op.case(integers([4, 9], -9, 9, dtype))
