"""Reading and writing at positions that a tensor holds. A negative position counts from the end."""

import torch
import torch.nn.functional as F
from draw import INF, INTEGERS, NAN, Shape, booleans, distinct, either_sign, floats, full_range, integers, uniform
from suite import Reference, Suite
from torch import Tensor

# Each has the shape of a tensor, that of an index with one position for each element, and the axis that it points along.
PER_ELEMENT: list[tuple[Shape, Shape, int]] = [
    ((5,), (9,), 0),
    ((3, 4), (3, 6), 1),
    ((3, 4), (5, 4), 0),
    ((4, 5), (2, 3), -1),
    ((2, 3, 4), (2, 5, 3), 1),
    ((3, 4), (3, 0), 1),
    ((3, 67), (3, 131), 1),
    ((7, 37), (11, 37), 0),
]
# Each has the shape of a tensor, an axis, and how many of its slices an index names.
PER_SLICE: list[tuple[Shape, int, int]] = [
    ((5,), 0, 8),
    ((4, 3), 0, 6),
    ((4, 3), -1, 2),
    ((2, 5, 3), 1, 7),
    ((3, 2), 0, 0),
    ((6, 67), 0, 9),
]
AGGREGATES = ("sum", "mean", "prod", "amax", "amin")


def positions(shape: Shape, length: int, dtype: torch.dtype = torch.int64) -> Tensor:
    return integers(shape, -length, length, dtype)


def from_start(index: Tensor, x: Tensor, axis: int) -> Tensor:
    return index.long() % x.shape[axis]


def gather(x: Tensor, index: Tensor, axis: int) -> Tensor:
    return x.gather(axis, from_start(index, x, axis))


def index_select(x: Tensor, index: Tensor, axis: int) -> Tensor:
    whole_axes = (slice(None),) * (axis % x.dim())
    return x[(*whole_axes, index.long())]


def reads(suite: Suite) -> None:
    op = suite.op("gather", gather)
    for shape, index_shape, axis in PER_ELEMENT:
        op.case(uniform(shape), positions(index_shape, shape[axis]), axis=axis)
    op.case(uniform([263, 67]), positions([263, 257], 67, torch.int32), axis=1)
    op.case(floats([NAN, INF, -INF, 1]), positions([9], 4), axis=0)
    for dtype in INTEGERS:
        op.case(full_range([3, 5], dtype), positions([3, 7], 5), axis=1)
    for bad in (torch.tensor([3]), torch.tensor([-4]), torch.tensor([[0]]), floats([0])):
        op.error(uniform([3]), bad, axis=0)

    op = suite.op("take", lambda x, index, axis: gather(x, index.unsqueeze(axis), axis).squeeze(axis))
    for shape, index_shape, axis in [((4, 5), (4,), 1), ((4, 5), (5,), 0), ((2, 3, 4), (2, 4), -2), ((6,), (), 0), ((67, 3), (67,), 1)]:
        op.case(uniform(shape), positions(index_shape, shape[axis]), axis=axis)
    op.error(uniform([2, 3]), torch.tensor([0, 3]), axis=1)

    op = suite.op("index_select", index_select)
    for shape, axis, count in PER_SLICE:
        op.case(uniform(shape), positions([count], shape[axis]), axis=axis)
    op.case(uniform([2, 5, 3]), positions([2, 2], 5, torch.int32), axis=1)
    op.case(uniform([2, 5]), positions([], 5), axis=1)
    for dtype in INTEGERS:
        op.case(full_range([4, 19], dtype), positions([6], 4), axis=0)
    op.error(uniform([3, 2]), torch.tensor([3]), axis=0)

    op = suite.op("index", lambda x, rows, columns: x[rows, columns])
    op.case(uniform([4, 5]), positions([7], 4), positions([7], 5))
    op.case(uniform([4, 5, 3]), positions([3, 1], 4), positions([2], 5, torch.int32))
    op.error(uniform([4, 5]), torch.tensor([0]), torch.tensor([5]))


def scatter(x: Tensor, index: Tensor, source: Tensor, axis: int) -> Tensor:
    """Of duplicates the last stays, and it alone gets a gradient. PyTorch promises neither, so slices go in one by one."""
    for places, values in zip(index.split(1, axis), source.split(1, axis)):
        x = x.scatter(axis, from_start(places, x, axis), values)
    return x


def index_copy(x: Tensor, index: Tensor, source: Tensor, axis: int) -> Tensor:
    for place, values in zip(index.split(1), source.split(1, axis)):
        x = x.index_copy(axis, from_start(place, x, axis), values)
    return x


def writes(suite: Suite) -> None:
    references: dict[str, Reference] = {
        "scatter": scatter,
        "scatter_add": lambda x, index, source, axis: x.scatter_add(axis, from_start(index, x, axis), source),
    }
    for name, reference in references.items():
        op = suite.op(name, reference)
        for shape, index_shape, axis in PER_ELEMENT:
            op.case(uniform(shape), positions(index_shape, shape[axis]), uniform(index_shape), axis=axis)
        op.values(floats([1, INF, NAN, 2]), torch.tensor([1, 3, 2], dtype=torch.int32), floats([-INF, NAN, 4]), axis=0)
        for dtype in INTEGERS:
            op.case(full_range([3, 5], dtype), positions([3, 7], 5), full_range([3, 7], dtype), axis=1)
        op.error(uniform([3]), torch.tensor([0, 3]), uniform([2]), axis=0)
        op.error(uniform([3]), torch.tensor([0, 1]), uniform([1]), axis=0)
    suite.op("scatter_add", references["scatter_add"]).case(uniform([7]), positions([9001], 7), uniform([9001]), axis=0)

    references = {
        "index_copy": index_copy,
        "index_add": lambda x, index, source, axis: x.index_add(axis, from_start(index, x, axis), source),
    }
    for name, reference in references.items():
        op = suite.op(name, reference)
        for shape, axis, count in PER_SLICE:
            source_shape = list(shape)
            source_shape[axis] = count
            op.case(uniform(shape), positions([count], shape[axis]), uniform(source_shape), axis=axis)
        op.case(full_range([4, 3], torch.int32), positions([6], 4, torch.int32), full_range([6, 3], torch.int32), axis=0)
        op.error(uniform([3, 2]), torch.tensor([3]), uniform([1, 2]), axis=0)
        op.error(uniform([3, 2]), torch.tensor([0]), uniform([1, 3]), axis=0)


def lookups(suite: Suite) -> None:
    for name in ("embedding", "embedding_fused"):
        op = suite.op(name, lambda table, index: F.embedding(index, table))
        for rows, width, index_shape in [(5, 3, [7]), (4, 67, [2, 3]), (3, 1, [2, 2, 2]), (6, 4, []), (3, 2, [0]), (50, 35, [9, 41])]:
            op.case(uniform([rows, width]), integers(index_shape, 0, rows))
        op.case(uniform([4, 19]), integers([9], 0, 4, torch.int32))
        for bad in (4, -1):
            op.error(uniform([4, 2]), torch.tensor([0, bad]))

    op = suite.op("one_hot", lambda index, depth: F.one_hot(index.long(), depth).float())
    for shape, depth in [([5], 3), ([], 4), ([2, 3], 67), ([3], 1), ([0], 2)]:
        op.case(integers(shape, 0, depth), depth=depth)
    op.case(integers([7], 0, 5, torch.int32), depth=5)
    for bad in (3, -1):
        op.error(torch.tensor([bad]), depth=3)


def masks(suite: Suite) -> None:
    op = suite.op("masked_select", torch.masked_select)
    for shape, mask_shape in [([9], [9]), ([3, 4], [4]), ([3, 1], [2, 1, 4]), ([], []), ([0, 2], [2]), ([5, 131], [5, 131])]:
        op.case(uniform(shape), booleans(mask_shape))
    for percent_true in (0, 100):
        op.case(uniform([2, 3]), booleans([2, 3], percent_true))
    op.case(full_range([37], torch.int64), booleans([37]))
    op.error(uniform([2, 3]), booleans([2]))

    op = suite.op("nonzero", torch.nonzero)
    for shape in ([9], [3, 4], [2, 3, 4], [], [0, 2], [9, 1031]):
        op.case(booleans(shape, 30))
    op.case(booleans([2, 3], 0))
    op.case(floats([0, -0.0, NAN, 0.5, -INF]))
    op.case(integers([4, 5], -1, 2, torch.int32))


def scatter_reduce(x: Tensor, index: Tensor, source: Tensor, axis: int, reduce: str) -> Tensor:
    return x.scatter_reduce(axis, from_start(index, x, axis), source, reduce)


def segment_reduce(x: Tensor, segments: Tensor, count: int, reduce: str) -> Tensor:
    empty = {"sum": 0.0, "mean": 0.0, "prod": 1.0, "amax": -INF, "amin": INF}[reduce]
    groups = [x[segments == segment] for segment in range(count)]
    return torch.stack([getattr(torch, reduce)(group, 0) if len(group) else x.new_full(x.shape[1:], empty) for group in groups])


def aggregates(suite: Suite) -> None:
    op = suite.op("scatter_reduce", scatter_reduce)
    for reduce in AGGREGATES:
        for shape, index_shape, axis in [((5,), (9,), 0), ((3, 4), (3, 6), 1), ((4, 37), (6, 37), 0)]:
            # One draw for both, so that no maximum is tied.
            joint_shape = list(shape)
            joint_shape[axis] += index_shape[axis]
            joint = either_sign(joint_shape, 0.5, 1.5) if reduce == "prod" else distinct(joint_shape)
            x, source = joint.split([shape[axis], index_shape[axis]], axis)
            op.case(x, positions(index_shape, shape[axis]), source, axis=axis, reduce=reduce)
        if reduce not in ("mean", "prod"):
            op.case(integers([5], -9, 9), positions([9], 5), integers([9], -9, 9), axis=0, reduce=reduce)
        op.values(floats([1, 2, NAN, 3]), torch.tensor([0, 0, 2, 3]), floats([NAN, 5, 1, INF]), axis=0, reduce=reduce)
    op.error(uniform([3]), torch.tensor([3]), uniform([1]), axis=0, reduce="amax")

    op = suite.op("segment_reduce", segment_reduce)
    for reduce in AGGREGATES:
        op.case(distinct([9, 19]) / 2, torch.randperm(9) % 3, count=3, reduce=reduce)
        op.values(distinct([5]), torch.tensor([3, 0, 3, 0, 0], dtype=torch.int32), count=5, reduce=reduce)
    op.error(uniform([2]), torch.tensor([0, 2]), count=2, reduce="sum")

    op = suite.op("bincount", lambda x, len: x.flatten().bincount(minlength=len))
    op.case(integers([19], 0, 5), len=8)
    op.case(integers([7, 1031], 0, 67, torch.int32), len=67)
    op.case(integers([0], 0, 1), len=3)
    for bad in (3, -1):
        op.error(torch.tensor([0, bad]), len=3)
