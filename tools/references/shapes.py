"""Views, copies and joins."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from draw import INF, NAN, Shape, booleans, full_range, integers, sprinkled, uniform
from suite import Op, Suite
from torch import Tensor


def other_dtypes(op: Op, *shapes: Shape, **attrs: Any) -> None:
    """Elements of every width must arrive unchanged, and so must floats that are not finite."""
    op.values(*(sprinkled(uniform(shape), NAN, INF, -INF) for shape in shapes), **attrs)
    for dtype in (torch.int64, torch.int32, torch.uint8):
        op.case(*(full_range(shape, dtype) for shape in shapes), **attrs)
    op.case(*(booleans(shape) for shape in shapes), **attrs)


def reshapes(suite: Suite) -> None:
    op = suite.op("reshape", lambda x, shape: x.reshape(shape))
    for old, new in [([2, 3, 4], [4, 6]), ([2, 3, 4], [-1]), ([6, 5], [3, -1, 2]), ([], [1, 1]), ([1, 1], []), ([0, 4], [2, 0, 5])]:
        op.case(uniform(old), shape=new)
    other_dtypes(op, [3, 38], shape=[19, -1])
    for new in ([5], [-1, -1], [4, -1], [-2, -3]):
        op.error(uniform([2, 3]), shape=new)

    op = suite.op("unflatten", lambda x, axis, sizes: x.unflatten(axis, sizes))
    op.case(uniform([2, 12, 3]), axis=1, sizes=[3, 4])
    op.case(uniform([2, 6]), axis=-1, sizes=[2, 1, 3])
    op.error(uniform([2, 6]), axis=1, sizes=[4, 2])

    for name, reference in {"flatten": torch.flatten, "copy": torch.clone, "to_contiguous": Tensor.contiguous}.items():
        op = suite.op(name, reference)
        for shape in ([], [2, 0], [2, 3, 4], [37, 35]):
            op.case(uniform(shape))
        other_dtypes(op, [5, 19])

    op = suite.op("unsqueeze", lambda x, axis: x.unsqueeze(axis))
    for axis in (0, 1, 2, -1, -3):
        op.case(uniform([2, 3]), axis=axis)
    op.case(uniform([]), axis=0)
    op.error(uniform([2, 3]), axis=3)

    op = suite.op("squeeze", lambda x, axis: x.squeeze() if axis is None else x.squeeze(axis))
    for squeezed in (0, 2, -2, None):
        op.case(uniform([1, 3, 1, 2]), axis=squeezed)
    op.case(uniform([1]), axis=0)
    op.error(uniform([1, 3]), axis=1)


def transposes(suite: Suite) -> None:
    op = suite.op("permute", lambda x, axes: x.permute(axes))
    for shape, axes in [([], []), ([2, 3, 4], [1, 2, 0]), ([2, 3, 4], [-1, 1, 0]), ([2, 0, 3], [2, 0, 1]), ([2, 19, 5, 7], [0, 2, 3, 1])]:
        op.case(uniform(shape), axes=axes)
    op.case(uniform([2, 1, 2, 3, 1, 2, 2, 2]), axes=[7, 0, 5, 2, 4, 3, 1, 6])
    other_dtypes(op, [3, 5, 7], axes=[2, 0, 1])
    for axes in ([0], [0, 0], [0, 2]):
        op.error(uniform([2, 3]), axes=axes)

    for name in ("transpose", "t"):
        op = suite.op(name, lambda x: x.mT)
        for shape in ([1, 4], [2, 3, 4], [0, 2], [67, 35]):
            op.case(uniform(shape))
        op.error(uniform([3]))
    other_dtypes(suite.op("transpose", lambda x: x.mT), [19, 21])

    op = suite.op("swap_axes", lambda x, a, b: x.transpose(a, b))
    for a, b in [(0, 2), (-1, 1), (1, 1), (3, -4)]:
        op.case(uniform([2, 3, 4, 2]), a=a, b=b)
    op.error(uniform([2, 3]), a=0, b=2)

    op = suite.op("flip", lambda x, axes: x.flip(axes))
    for shape, axes in [([67], [0]), ([3, 4], [-1]), ([2, 3, 4], [2, 0]), ([2, 3], []), ([0, 3], [0, 1])]:
        op.case(uniform(shape), axes=axes)
    other_dtypes(op, [3, 37], axes=[1])
    op.error(uniform([3]), axes=[1])

    op = suite.op("roll", lambda x, shift, axis: x.roll(shift, axis))
    for shift in (0, 2, -1, 5, 13, -12):
        op.case(uniform([2, 5, 3]), shift=shift, axis=1)
    op.case(uniform([2, 0]), shift=1, axis=1)
    other_dtypes(op, [2, 67], shift=20, axis=-1)


def sliced(x: Tensor, ranges: Sequence[Sequence[int | None]]) -> Tensor:
    """PyTorch's own slices cannot step backwards."""
    for axis, bounds in enumerate(ranges):
        positions = range(x.shape[axis])[slice(*bounds)]
        x = x.index_select(axis, torch.tensor(positions, dtype=torch.int64))
    return x


def slices(suite: Suite) -> None:
    op = suite.op("slice", sliced)
    whole = (None, None, None)
    for bounds in [(1, 5, None), (-4, None, 2), (None, None, -1), (5, 1, -2), (-99, 99, 3), (99, -99, -3), (4, 2, None), (7, None, 1)]:
        op.case(uniform([7, 3]), ranges=[bounds])
        op.case(uniform([2, 7, 4]), ranges=[whole, bounds, (1, None, 2)])
    other_dtypes(op, [3, 131], ranges=[(1, None, None), (None, 2, -3)])
    op.error(uniform([4]), ranges=[(None, None, 0)])
    op.error(uniform([4]), ranges=[whole, whole])

    op = suite.op("narrow", lambda x, axis, start, len: x.narrow(axis, start, len))
    for axis, start, length in [(0, 1, 2), (1, 0, 5), (-1, 3, 1), (1, 5, 0)]:
        op.case(uniform([3, 5, 4]), axis=axis, start=start, len=length)
    op.error(uniform([5]), axis=0, start=3, len=3)

    op = suite.op("select", lambda x, axis, index: x.select(axis, index))
    for axis, index in [(0, 2), (1, -5), (-1, 1)]:
        op.case(uniform([3, 5, 4]), axis=axis, index=index)
    op.case(uniform([3]), axis=0, index=-1)
    for index in (3, -4):
        op.error(uniform([3]), axis=0, index=index)

    op = suite.op("split", lambda x, sizes, axis: x.split(sizes, axis))
    for sizes, axis in [([2, 1, 3], 0), ([6], 0), ([0, 5], 1), ([4, 0, 1], -1)]:
        op.case(uniform([6, 5]), sizes=sizes, axis=axis)
    other_dtypes(op, [2, 37], sizes=[17, 20], axis=1)
    op.error(uniform([6]), sizes=[2, 3], axis=0)


def repeats(suite: Suite) -> None:
    op = suite.op("broadcast_to", lambda x, shape: x.broadcast_to(shape))
    for old, new in [([], [2, 3]), ([3], [4, 3]), ([2, 1, 3], [2, 2, 5, 3]), ([1, 2], [0, 2]), ([3, 1], [3, 131]), ([2], [2])]:
        op.case(uniform(old), shape=new)
    other_dtypes(op, [3, 1], shape=[2, 3, 19])
    op.error(uniform([2]), shape=[3])
    op.error(uniform([1, 3]), shape=[3])

    op = suite.op("tile", lambda x, repeats: x.tile(repeats))
    for counts in ([2, 3], [2], [3, 1, 2], [1, 1], [0, 2]):
        op.case(uniform([2, 3]), repeats=counts)
    other_dtypes(op, [2, 7], repeats=[2, 5])

    op = suite.op("repeat_interleave", lambda x, repeats, axis: x.repeat_interleave(repeats, axis))
    for count, axis in [(2, 0), (3, 1), (19, -1), (1, 1), (0, 1)]:
        op.case(uniform([2, 3, 2]), repeats=count, axis=axis)
    other_dtypes(op, [2, 7], repeats=3, axis=1)

    op = suite.op("meshgrid", lambda *vectors: torch.stack(torch.meshgrid(*vectors, indexing="ij")))
    op.case(uniform([3]), uniform([5]))
    op.case(uniform([2]), uniform([1]), uniform([4]))


def pad(x: Tensor, widths: Sequence[Sequence[int]], mode: str, value: float) -> Tensor:
    if mode == "constant":
        return F.pad(x, [width for pair in reversed(widths) for width in pair], value=value)
    # The other modes of `F.pad` reach only the last axes, so each axis is read at its padded positions.
    for axis, pair in enumerate(widths):
        positions = F.pad(torch.arange(x.shape[axis]).double()[None], list(pair), mode)
        x = x.index_select(axis, positions[0].long())
    return x


def pads(suite: Suite) -> None:
    op = suite.op("pad", pad)
    for mode in ("constant", "reflect", "replicate", "circular"):
        op.case(uniform([5]), widths=[[4, 2]], mode=mode, value=0.0)
        op.case(uniform([3, 4]), widths=[[1, 2], [0, 3]], mode=mode, value=-1.5)
        op.case(uniform([2, 2, 3, 37]), widths=[[0, 0], [1, 0], [2, 2], [1, 5]], mode=mode, value=2.0)
        op.case(uniform([2, 3]), widths=[[0, 0], [0, 0]], mode=mode, value=0.0)
        other_dtypes(op, [3, 7], widths=[[1, 1], [2, 3]], mode=mode, value=1.0)
    op.case(uniform([2]), widths=[[5, 7]], mode="replicate", value=0.0)
    op.case(uniform([0, 2]), widths=[[1, 1], [0, 1]], mode="constant", value=-INF)
    op.error(uniform([3]), widths=[[3, 0]], mode="reflect", value=0.0)
    op.error(uniform([2, 3]), widths=[[1, 1]], mode="constant", value=0.0)


def joins(suite: Suite) -> None:
    op = suite.op("cat", lambda *parts, axis: torch.cat(parts, axis))
    op.case(uniform([4]), axis=0)
    op.case(uniform([2, 3]), uniform([1, 3]), axis=0)
    op.case(uniform([2, 3, 2]), uniform([2, 0, 2]), uniform([2, 1, 2]), axis=-2)
    op.case(uniform([3, 67]), uniform([3, 1]), uniform([3, 19]), axis=1)
    op.case(uniform([0, 2]), uniform([0, 3]), axis=1)
    op.case(*(uniform([2, length]) for length in range(1, 12)), axis=1)
    other_dtypes(op, [2, 19], [2, 5], axis=1)
    op.error(uniform([2, 3]), uniform([2, 4]), axis=0)
    op.error(uniform([2]), integers([2], 0, 9), axis=0)
    op.error(uniform([]), uniform([]), axis=0)

    op = suite.op("stack", lambda *parts, axis: torch.stack(parts, axis))
    for axis in (0, 1, 2, -1):
        op.case(uniform([2, 5]), uniform([2, 5]), uniform([2, 5]), axis=axis)
    op.case(uniform([]), uniform([]), axis=0)
    op.case(uniform([0]), axis=1)
    other_dtypes(op, [37], [37], axis=1)
    op.error(uniform([2]), uniform([3]), axis=0)


def diagonals(suite: Suite) -> None:
    offsets = [([4, 4], 0), ([3, 5], 1), ([2, 5, 3], -2), ([3, 3], 7), ([3, 3], -7), ([0, 3], 0), ([19, 21], -3)]
    for name, reference in {"triu": torch.triu, "tril": torch.tril}.items():
        op = suite.op(name, reference)
        for shape, offset in offsets:
            op.case(uniform(shape), diagonal=offset)
        other_dtypes(op, [4, 5], diagonal=0)
        op.error(uniform([3]), diagonal=0)

    op = suite.op("diagonal", lambda x, offset: x.diagonal(offset, -2, -1))
    for shape, offset in offsets:
        op.case(uniform(shape), offset=offset)
    other_dtypes(op, [4, 5], offset=1)
    op.error(uniform([3]), offset=0)

    op = suite.op("diag_embed", torch.diag_embed)
    for shape in ([1], [19], [2, 3, 2], [2, 0]):
        op.case(uniform(shape))
    other_dtypes(op, [2, 4])


def windows(suite: Suite) -> None:
    op = suite.op("unfold", lambda x, axis, size, step: x.unfold(axis, size, step))
    for axis, size, step in [(1, 3, 1), (1, 4, 2), (1, 2, 5), (1, 9, 1), (0, 1, 1), (-1, 2, 1)]:
        op.case(uniform([2, 9, 3]), axis=axis, size=size, step=step)
    other_dtypes(op, [67], axis=0, size=19, step=7)
    op.error(uniform([4]), axis=0, size=5, step=1)
    op.error(uniform([4]), axis=0, size=2, step=0)
