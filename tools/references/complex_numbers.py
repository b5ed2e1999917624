"""Ops on complex tensors, which cases write as real ones with a last axis of 2."""

from functools import partial
from typing import Any

import torch
from draw import Shape, either_sign, floats, integers, uniform
from suite import Op, Reference, Suite
from torch import Tensor

SHAPES: list[Shape] = [(), (3, 5), (0, 2), (67,)]
PAIRS: list[tuple[Shape, Shape]] = [((), ()), ((3, 1), (4,)), ((67,), (67,))]

UNARY: dict[str, Reference] = {
    "conj": torch.conj,
    "abs": torch.abs,
    "angle": torch.angle,
    "sign": torch.sgn,
    "square": torch.square,
    "reciprocal": torch.reciprocal,
    "sqrt": torch.sqrt,
    "exp": torch.exp,
    "expm1": torch.expm1,
    "log": torch.log,
    "log1p": torch.log1p,
    "sin": torch.sin,
    "cos": torch.cos,
    "tan": torch.tan,
    "asin": torch.asin,
    "acos": torch.acos,
    "atan": torch.atan,
    "sinh": torch.sinh,
    "cosh": torch.cosh,
    "tanh": torch.tanh,
    "asinh": torch.asinh,
    "acosh": torch.acosh,
    "atanh": torch.atanh,
    "sigmoid": torch.sigmoid,
}


def as_reals(z: Tensor) -> Tensor:
    return torch.view_as_real(z.resolve_conj()) if z.is_complex() else z


def on_complex(reference: Reference, *args: Tensor, **attrs: Any) -> Tensor:
    return as_reals(reference(*(torch.view_as_complex(arg) if arg.is_floating_point() else arg for arg in args), **attrs))


def complex_op(suite: Suite, name: str, reference: Reference) -> Op:
    return suite.op(name, partial(on_complex, reference))


def off_the_axes(shape: Shape) -> Tensor:
    """Numbers in all four quadrants. Every pole and branch cut of these functions lies on an axis."""
    return either_sign([*shape, 2], 0.375, 2)


def functions(suite: Suite) -> None:
    for name, reference in UNARY.items():
        op = complex_op(suite, f"complex_{name}", reference)
        for shape in SHAPES:
            op.case(off_the_axes(shape))
        if name in ("sqrt", "log", "angle"):
            # On the cut, the sign of a zero picks the side.
            op.values(floats([[-4, 0.0], [-4, -0.0], [4, 0], [0, 2], [0, -2], [0, 0]]))
        if name in ("abs", "sign"):
            op.values(floats([[0, 0], [3, -4], [0, 2]]))
        if name == "tanh":
            op.values(floats([[200, 1], [-200, 2]]))

    for name, reference in {"add": torch.add, "mul": torch.mul, "div": torch.div, "pow": torch.pow}.items():
        op = complex_op(suite, f"complex_{name}", reference)
        for left, right in PAIRS:
            op.case(off_the_axes(left), off_the_axes(right) / (2 if name == "pow" else 1))
        op.error(off_the_axes([3]), off_the_axes([4]))


def polar(size: Tensor, angle: Tensor) -> Tensor:
    return as_reals(torch.polar(*torch.broadcast_tensors(size, angle)))


def structure(suite: Suite) -> None:
    for name, reference in {"complex": lambda a, b: as_reals(torch.complex(a, b)), "polar": polar}.items():
        op = suite.op(name, reference)
        for left, right in PAIRS:
            op.case(uniform(left, 0.25, 3), uniform(right))

    for name, reference in {"real": torch.real, "imag": torch.imag}.items():
        op = complex_op(suite, name, reference)
        for shape in SHAPES:
            op.case(uniform([*shape, 2]))

    op = complex_op(suite, "complex_matmul", torch.matmul)
    for left, right in [((3, 4), (4, 5)), ((4,), (4,)), ((2, 1, 3, 4), (3, 4, 2)), ((3, 0), (0, 2)), ((19, 35), (35, 21))]:
        op.case(uniform([*left, 2], -1, 1), uniform([*right, 2], -1, 1))
    op.error(uniform([2, 3, 2]), uniform([2, 3, 2]))

    reductions: dict[str, Reference] = {
        "complex_mean": lambda z, axes: z.mean(axes),
        "complex_prod": lambda z, axes: z.prod() if axes is None else z.prod(*axes),
    }
    for name, reference in reductions.items():
        op = complex_op(suite, name, reference)
        for axes in ([0], [-1], None):
            op.case(either_sign([3, 5, 2], 0.5, 0.875), axes=axes)

    # The runner fixes the attributes of these.
    complex_op(suite, "complex_cumsum", lambda z: z.cumsum(-1)).case(uniform([3, 19, 2]))
    complex_op(suite, "complex_diagonal", lambda z: z.diagonal(1, -2, -1)).case(uniform([2, 4, 5, 2]))
    complex_op(suite, "complex_roll", lambda z: z.roll(2, -1)).case(uniform([3, 7, 2]))
    complex_op(suite, "complex_index_select", lambda z, index: z.index_select(-1, index)).case(uniform([3, 5, 2]), integers([7], 0, 5))
