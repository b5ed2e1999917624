"""Convolution, pooling and resampling."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from draw import INF, NAN, Shape, distinct, odd_steps, sprinkled, tied, uniform
from suite import Suite
from torch import Tensor

# Each has the shape of the input, the number of outputs, the filter's size, and the attributes that are not the default.
Convolution = tuple[Shape, int, Shape, dict[str, Any]]

CONVOLUTIONS_1D: list[Convolution] = [
    ((1, 1, 5), 1, (1,), {}),
    ((2, 3, 9), 4, (3,), {"padding": [1]}),
    ((1, 2, 11), 3, (4,), {"stride": [3], "padding": [2]}),
    ((2, 4, 12), 6, (3,), {"dilation": [2], "groups": 2}),
    ((2, 19, 37), 19, (4,), {"padding": [3], "groups": 19}),
    ((1, 17, 67), 35, (5,), {"stride": [2], "padding": [2]}),
    ((3, 7), 2, (2,), {}),
    ((0, 2, 5), 3, (3,), {}),
]
CONVOLUTIONS_2D: list[Convolution] = [
    ((1, 1, 3, 3), 1, (3, 3), {}),
    ((2, 3, 5, 6), 4, (3, 3), {"padding": [1, 1]}),
    ((1, 2, 7, 8), 3, (2, 3), {"stride": [2, 3], "padding": [0, 2]}),
    ((1, 4, 7, 6), 6, (3, 2), {"dilation": [2, 3], "padding": [1, 1], "groups": 2}),
    ((1, 3, 5, 5), 6, (3, 3), {"groups": 3}),
    ((2, 19, 5, 4), 21, (1, 1), {}),
    ((1, 5, 6, 7), 7, (1, 1), {"stride": [2, 2]}),
    ((1, 35, 7, 9), 35, (3, 3), {"padding": [1, 1], "groups": 35}),
    ((1, 19, 9, 8), 19, (5, 5), {"stride": [2, 2], "padding": [2, 2], "groups": 19}),
    ((1, 3, 19, 21), 17, (7, 7), {"stride": [2, 2], "padding": [3, 3]}),
    ((2, 33, 13, 11), 35, (3, 3), {"padding": [1, 1]}),
    ((2, 4, 5), 3, (2, 2), {}),
    ((0, 2, 4, 4), 3, (3, 3), {}),
]
CONVOLUTIONS_3D: list[Convolution] = [
    ((2, 2, 3, 4, 5), 3, (2, 3, 2), {}),
    ((1, 3, 5, 4, 6), 2, (3, 1, 3), {"stride": [2, 1, 3], "padding": [1, 0, 1]}),
    ((1, 4, 5, 5, 3), 6, (2, 2, 2), {"dilation": [2, 3, 1], "groups": 2}),
    ((1, 9, 4, 5, 5), 17, (3, 3, 3), {"padding": [1, 1, 1]}),
]
# Each has the shape of the input, the kernel, the stride and the padding.
Pool = tuple[Shape, Shape, Shape, Shape]

POOLS_2D: list[Pool] = [
    ((1, 2, 4, 6), (2, 2), (2, 2), (0, 0)),
    ((2, 1, 6, 7), (3, 3), (2, 2), (1, 1)),
    ((2, 5, 8), (2, 3), (1, 2), (1, 0)),
    ((1, 1, 7, 7), (2, 2), (3, 3), (0, 0)),
    # In ceil mode the last window would start in the padding, and is dropped.
    ((1, 1, 5, 5), (2, 2), (2, 2), (1, 1)),
    ((1, 35, 5, 6), (3, 3), (1, 1), (1, 1)),
    ((0, 2, 4, 4), (2, 2), (2, 2), (0, 0)),
]
POOLS_3D: list[Pool] = [
    ((1, 2, 4, 4, 5), (2, 2, 2), (2, 2, 2), (0, 0, 0)),
    ((2, 5, 4, 6), (3, 2, 3), (2, 1, 2), (1, 1, 0)),
    ((1, 19, 3, 4, 3), (3, 3, 3), (1, 2, 1), (1, 1, 1)),
]
# Each has the shape of the input and the size of the result.
RESIZES: list[tuple[Shape, Shape]] = [
    ((1, 2, 3, 4), (6, 8)),
    ((2, 1, 3, 5), (7, 6)),
    ((1, 2, 9, 11), (4, 3)),
    ((2, 7, 3), (2, 10)),
    ((1, 1, 4, 5), (1, 1)),
    ((1, 1, 1, 1), (3, 2)),
    ((1, 19, 4, 5), (4, 9)),
]


def add_convolutions(suite: Suite, axes: int, table: Sequence[Convolution]) -> None:
    defaults: dict[str, Any] = {"stride": [1] * axes, "padding": [0] * axes, "dilation": [1] * axes, "groups": 1}
    for transposed in (False, True):
        name = f"conv_transpose{axes}d" if transposed else f"conv{axes}d"
        op = suite.op(name, getattr(F, name))
        for number, (shape, outputs, size, given) in enumerate(table):
            attrs = defaults | given
            channels = shape[-axes - 1]
            if transposed:
                weight_shape = [channels, outputs // attrs["groups"], *size]
                attrs["output_padding"] = [number % stride for stride in attrs["stride"]]
            else:
                weight_shape = [outputs, channels // attrs["groups"], *size]
            bias = None if number % 3 == 2 else uniform([outputs])
            op.case(uniform(shape, -1, 1), uniform(weight_shape, -1, 1), bias, **attrs)

        x = uniform([1, 2] + [3] * axes)
        weight = uniform([2, 2] + [2] * axes)
        op.error(x, uniform([3, 3] + [2] * axes), None, **defaults)
        op.error(x, weight, uniform([3]), **defaults)
        op.error(x, weight, None, **defaults | {"stride": [0] * axes})
        op.error(x, weight, None, **defaults | {"groups": 3})
        if not transposed:
            op.error(x, weight, None, **defaults | {"dilation": [3] * axes})


def convolutions(suite: Suite) -> None:
    add_convolutions(suite, 1, CONVOLUTIONS_1D)
    add_convolutions(suite, 2, CONVOLUTIONS_2D)


def pool(name: str, x: Tensor, kernel: Shape, **attrs: Any) -> Tensor:
    return getattr(F, name)(x, kernel, **attrs)


def add_pools(suite: Suite, axes: int, table: Sequence[Pool]) -> None:
    largest = suite.op(f"max_pool{axes}d", partial(pool, f"max_pool{axes}d"))
    average = suite.op(f"avg_pool{axes}d", partial(pool, f"avg_pool{axes}d"))
    for shape, kernel, stride, padding in table:
        for ceil_mode in (False, True):
            attrs = {"kernel": kernel, "stride": stride, "padding": padding, "ceil_mode": ceil_mode}
            largest.case(distinct(shape), **attrs)
            average.case(uniform(shape), **attrs, count_include_pad=True)
            if any(padding):
                average.case(uniform(shape), **attrs, count_include_pad=False)

    shape, kernel, stride, padding = table[1]
    attrs = {"kernel": kernel, "stride": stride, "padding": padding, "ceil_mode": False}
    largest.case(tied(shape), **attrs)
    # The padding must not win over values that are all negative.
    largest.case(uniform(shape, -3, -1), **attrs)
    for op in (largest, average):
        op.values(sprinkled(uniform(shape), NAN, INF, -INF), **attrs)
        op.error(uniform(shape), **attrs | {"kernel": [99] * axes})
        op.error(uniform(shape), **attrs | {"stride": [0] * axes})


def pools(suite: Suite) -> None:
    add_pools(suite, 2, POOLS_2D)
    op = suite.op("adaptive_avg_pool2d", lambda x, size: F.adaptive_avg_pool2d(x, size))
    for shape, size in RESIZES:
        op.case(uniform(shape), size=size)
    op.error(uniform([4, 4]), size=[2, 2])


def volumes(suite: Suite) -> None:
    add_convolutions(suite, 3, CONVOLUTIONS_3D)
    add_pools(suite, 3, POOLS_3D)


def interpolate(x: Tensor, size: Shape, mode: str, align_corners: bool, antialias: bool = False) -> Tensor:
    if mode == "nearest":
        # PyTorch finds these positions in floats, which can fall just short of a whole number.
        rows, columns = (torch.arange(new) * old // new for old, new in zip(x.shape[-2:], size))
        return x[..., rows[:, None], columns]
    images = x.reshape(-1, *x.shape[-3:])
    return F.interpolate(images, size, mode=mode, align_corners=align_corners, antialias=antialias).reshape(*x.shape[:-2], *size)


def resizes(suite: Suite) -> None:
    op = suite.op("interpolate", interpolate)
    for shape, size in RESIZES:
        op.case(uniform(shape), size=size, mode="nearest", align_corners=False)
        for align_corners in (False, True):
            op.case(uniform(shape), size=size, mode="bilinear", align_corners=align_corners)
    op.case(uniform([1, 1, 2, 26]), size=[82, 22], mode="nearest", align_corners=False)
    op.error(uniform([1, 1, 2, 2]), size=[4, 4], mode="nearest", align_corners=True)
    op.error(uniform([2, 2]), size=[4, 4], mode="bilinear", align_corners=False)


def grid_sample(x: Tensor, grid: Tensor, padding: str, align_corners: bool, nearest: bool = False) -> Tensor:
    return F.grid_sample(x, grid, "nearest" if nearest else "bilinear", padding, align_corners)


def resampling(suite: Suite) -> None:
    op = suite.op("interpolate", interpolate)
    for shape, size in RESIZES:
        for align_corners in (False, True):
            op.case(uniform(shape), size=size, mode="bicubic", align_corners=align_corners)
        for mode in ("bilinear", "bicubic"):
            op.case(uniform(shape), size=size, mode=mode, align_corners=False, antialias=True)

    op = suite.op("grid_sample", grid_sample)
    for padding in ("zeros", "border", "reflection"):
        for align_corners in (False, True):
            op.case(uniform([2, 2, 4, 5]), odd_steps([2, 3, 4, 2], 1.25), padding=padding, align_corners=align_corners)
            op.case(uniform([1, 19, 3, 2]), odd_steps([1, 2, 5, 2], 4), padding=padding, align_corners=align_corners)
            op.case(uniform([1, 2, 4, 5]), odd_steps([1, 3, 7, 2], 2), padding=padding, align_corners=align_corners, nearest=True)
    op.error(uniform([1, 1, 3, 3]), uniform([1, 2, 2, 3]), padding="zeros", align_corners=False)
    op.error(uniform([2, 1, 3, 3]), uniform([3, 2, 2, 2]), padding="zeros", align_corners=False)
