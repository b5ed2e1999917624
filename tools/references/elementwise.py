"""Arithmetic, elementary functions, activations, comparisons, logic and casts."""

import math
import operator
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from draw import INF, INTEGERS, NAN, Shape, booleans, either_sign, floats, full_range, integers, odd_steps, tied, uniform
from suite import DTYPES, FLOATS, WIDE_FLOATS, Reference, Suite
from torch import Tensor

Draw = Callable[[Shape], Tensor]

# 131 passes two vectors of 64 bytes, with a remainder.
SHAPES: list[Shape] = [(7,), (), (2, 0, 3), (3, 1, 5), (131,)]
PAIRS: list[tuple[Shape, Shape]] = [
    ((5,), (5,)),
    ((), ()),
    ((2, 3), ()),
    ((), (4,)),
    ((4, 1), (1, 3)),
    ((2, 1, 3, 1), (4, 1, 2)),
    ((0, 3), (1, 3)),
    ((131,), (131,)),
    ((3, 37), (37,)),
    ((3, 37), (3, 1)),
]
# Enough elements for several threads.
LARGE = (3, 97, 241)

FINITE_EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, -2.5, 3.0, -3.0]
EDGES = [*FINITE_EDGES, NAN, INF, -INF]


def between(low: float, high: float) -> Draw:
    return partial(uniform, low=low, high=high)


def sign(x: Tensor) -> Tensor:
    return torch.where(x.isnan(), x.detach(), x.sign())


def softplus(x: Tensor) -> Tensor:
    """`F.softplus` turns into the identity past a threshold."""
    return -F.logsigmoid(-x)


def hard_sigmoid(x: Tensor) -> Tensor:
    """The slope of `F.hardsigmoid` is a sixth only to the precision of f32."""
    return F.relu6(x + 3) / 6


POSITIVE = between(0.25, 6)
WITHIN_ONE = between(-0.875, 0.875)
PAST_THREE: Draw = partial(odd_steps, limit=4)

UNARY: dict[str, tuple[Reference, Draw]] = {
    "neg": (torch.neg, uniform),
    "abs": (torch.abs, uniform),
    "sign": (sign, uniform),
    "square": (torch.square, uniform),
    "sqrt": (torch.sqrt, POSITIVE),
    "rsqrt": (torch.rsqrt, POSITIVE),
    "reciprocal": (torch.reciprocal, either_sign),
    "exp": (torch.exp, uniform),
    "exp2": (torch.exp2, uniform),
    "expm1": (torch.expm1, uniform),
    "log": (torch.log, POSITIVE),
    "log2": (torch.log2, POSITIVE),
    "log10": (torch.log10, POSITIVE),
    "log1p": (torch.log1p, between(-0.75, 5)),
    "sin": (torch.sin, between(-12, 12)),
    "cos": (torch.cos, between(-12, 12)),
    "tan": (torch.tan, between(-1.25, 1.25)),
    "asin": (torch.asin, WITHIN_ONE),
    "acos": (torch.acos, WITHIN_ONE),
    "atan": (torch.atan, uniform),
    "sinh": (torch.sinh, uniform),
    "cosh": (torch.cosh, uniform),
    "tanh": (torch.tanh, uniform),
    "asinh": (torch.asinh, uniform),
    "acosh": (torch.acosh, between(1.25, 8)),
    "atanh": (torch.atanh, WITHIN_ONE),
    "erf": (torch.erf, uniform),
    "floor": (torch.floor, uniform),
    "ceil": (torch.ceil, uniform),
    "round": (torch.round, uniform),
    "trunc": (torch.trunc, uniform),
    "relu": (torch.relu, uniform),
    "sigmoid": (torch.sigmoid, uniform),
    "silu": (F.silu, uniform),
    "gelu": (partial(F.gelu, approximate="tanh"), uniform),
    "gelu_erf": (F.gelu, uniform),
    "softplus": (softplus, uniform),
    "log_sigmoid": (F.logsigmoid, uniform),
    "softsign": (F.softsign, odd_steps),
    "mish": (F.mish, uniform),
    "hard_sigmoid": (hard_sigmoid, PAST_THREE),
    "hard_swish": (F.hardswish, PAST_THREE),
    "is_nan": (torch.isnan, uniform),
    "is_inf": (torch.isinf, uniform),
    "is_finite": (torch.isfinite, uniform),
}
# At an infinity their formulas are 0 · ∞ or ∞ / ∞, and gannet promises neither NaN nor the limit.
UNDEFINED_AT_INFINITY = {"silu", "gelu", "gelu_erf", "mish", "hard_swish", "softsign"}
# A plain formula for these, or for their derivatives, overflows far from 0.
SATURATING = {"tanh", "sigmoid", "silu", "gelu", "gelu_erf", "softplus", "log_sigmoid", "mish", "erf", "atan", "asinh"}


def unary(suite: Suite) -> None:
    for name, (reference, draw) in UNARY.items():
        op = suite.op(name, reference)
        for shape in SHAPES:
            op.case(draw(shape))
        op.values(floats([*FINITE_EDGES, NAN] if name in UNDEFINED_AT_INFINITY else EDGES))
        if name in SATURATING:
            op.case(floats([-200, -96, -30, -12, 12, 30, 96, 200]))
            op.case(floats([-8, -6, -4.5, 0, 4.5, 6, 8]))
        if name in ("abs", "relu"):
            op.case(floats([-1, 0, -0.0, 1]))
        if name in ("exp", "gelu", "relu"):
            op.case(draw(LARGE))
        if name in ("neg", "abs", "sign", "square"):
            for dtype in INTEGERS:
                op.case(full_range([67], dtype))
        if name in ("sqrt", "exp", "log", "sin", "tanh", "sigmoid", "gelu"):
            op.error(integers([3], 1, 5))


def clamp(x: Tensor, min: float, max: float) -> Tensor:
    """Unlike in PyTorch, the gradient at a bound is 0."""
    return torch.where((x > min) & (x < max), x, x.detach().clamp(min, max))


def with_scalars(suite: Suite) -> None:
    op = suite.op("leaky_relu", lambda x, slope: F.leaky_relu(x, slope))
    for shape, slope in zip(SHAPES, [0.01, 0.2, 0.5, -0.5, 1.75]):
        op.case(odd_steps(shape), slope=slope)
    op.values(floats(EDGES), slope=0.1)

    op = suite.op("elu", lambda x, alpha: F.elu(x, alpha))
    for shape, alpha in zip(SHAPES, [1.0, 0.3, 1.0, 2.0, 1.67]):
        op.case(odd_steps(shape), alpha=alpha)
    op.case(floats([-200, -30, 30, 200]), alpha=1.0)
    op.values(floats(EDGES), alpha=0.5)

    op = suite.op("clamp", clamp)
    for shape, (low, high) in zip(SHAPES, [(-1.0, 1.5), (0.0, INF), (0.0, 1.0), (-INF, 0.25), (-2.0, 0.75)]):
        op.case(uniform(shape), min=low, max=high)
    op.case(tied([19]), min=-1.0, max=1.0)
    op.case(tied([9]), min=1.0, max=1.0)
    op.values(floats(EDGES), min=-0.5, max=2.0)
    op.values(floats(EDGES), min=-INF, max=INF)
    op.case(uniform([9]), min=1.0, max=-1.0)
    op.error(uniform([3]), min=NAN, max=1.0)

    by_scalar: dict[str, Reference] = {
        "add_scalar": lambda x, scalar: x + scalar,
        "mul_scalar": lambda x, scalar: x * scalar,
        "div_scalar": lambda x, scalar: x / scalar,
    }
    for name, reference in by_scalar.items():
        op = suite.op(name, reference)
        for shape, scalar in zip(SHAPES, [0.3, -2.0, 1.0, 17.5, -0.7]):
            op.case(uniform(shape), scalar=scalar)
        for scalar in (0.0, -3.0, INF):
            op.values(floats(EDGES), scalar=scalar)
        if name != "div_scalar":
            op.case(full_range([37], torch.int32), scalar=3)

    op = suite.op("pow_scalar", lambda x, exponent: x**exponent)
    for exponent in (0.0, 1.0, 2.0, 3.0, 4.0, 7.0):
        op.case(torch.cat([floats([0]), uniform([36], -2, 2)]), exponent=exponent)
    for exponent in (-1.0, -2.0, -3.0):
        op.case(either_sign([37], 0.5), exponent=exponent)
    for exponent in (0.5, -0.5, 1.5, 0.3, -1.7):
        op.case(uniform([37], 0.5, 4), exponent=exponent)
    for exponent in (0.0, 2.0, 3.0, -1.0, 1.5):
        op.values(floats(EDGES), exponent=exponent)


def power(base: Tensor, exponent: Tensor) -> Tensor:
    """At an exponent of 0, `torch.pow` gives 0 for the mixed second derivative, which is `1 / base`."""
    return torch.exp(exponent * base.log()) if (base > 0).all() else base**exponent


BINARY: dict[str, tuple[Reference, Draw, Draw]] = {
    "add": (torch.add, uniform, uniform),
    "sub": (torch.sub, uniform, uniform),
    "mul": (torch.mul, uniform, uniform),
    "div": (torch.div, uniform, partial(either_sign, low=0.5)),
    "pow": (power, between(0.5, 3), between(-2, 2)),
    "atan2": (torch.atan2, either_sign, either_sign),
    "hypot": (torch.hypot, either_sign, either_sign),
    "logaddexp": (torch.logaddexp, uniform, uniform),
    "maximum": (torch.maximum, uniform, uniform),
    "minimum": (torch.minimum, uniform, uniform),
    "floor_div": (lambda a, b: torch.div(a, b, rounding_mode="floor"), between(-9, 9), partial(either_sign, low=0.5)),
    "rem": (torch.remainder, between(-9, 9), partial(either_sign, low=0.5)),
}


def binary(suite: Suite) -> None:
    edges = floats(EDGES)
    for name, (reference, draw_left, draw_right) in BINARY.items():
        op = suite.op(name, reference)
        for left, right in PAIRS:
            op.case(draw_left(left), draw_right(right))
        op.values(edges[:, None], edges)
        op.error(draw_left([2, 3]), draw_right([2]))
        op.error(draw_left([3]), integers([3], 1, 4))
        if name in ("add", "mul"):
            op.case(draw_left(LARGE), draw_right(LARGE[1:]))
        if name in ("maximum", "minimum"):
            op.case(tied([37]), tied([37]))
        if name in ("add", "sub", "mul", "maximum", "minimum"):
            for dtype in INTEGERS:
                op.case(full_range([2, 67], dtype), full_range([67], dtype))
        if name in ("floor_div", "rem"):
            for dtype in INTEGERS:
                divisors = either_sign([67], 1, 12) if dtype.is_signed else uniform([67], 1, 12)
                op.case(full_range([2, 67], dtype).clamp(min=-torch.iinfo(dtype).max), divisors.to(dtype))
            op.error(torch.tensor([4, 5]), torch.tensor([2, 0]))

    suite.op("pow", torch.pow, constants=[1]).case(either_sign([3, 7], 0.5, 2), floats([-3, -2, -1, 0, 1, 2, 3]))
    suite.op("logaddexp", torch.logaddexp).case(floats([-200, 200, 96, 160]), floats([-201, 199, -96, 160]))
    op = suite.op("hypot", torch.hypot, floats=WIDE_FLOATS, accuracy={"ulps": 2})
    op.values(floats([3 * 2.0**100, 5 * 2.0**-100]), floats([4 * 2.0**100, 12 * 2.0**-100]))


def compare_to_scalar(compare: Reference, x: Tensor, scalar: float) -> Tensor:
    return compare(x, scalar)


def comparisons(suite: Suite) -> None:
    edges = floats(EDGES)
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        compare = getattr(operator, name)
        op = suite.op(name, compare)
        for left, right in PAIRS[3:9]:
            op.case(tied(left), tied(right))
        op.case(edges[:, None], edges)
        for dtype in INTEGERS:
            op.case(full_range([2, 67], dtype), full_range([67], dtype))
        # Neighbours that f64 cannot tell apart.
        op.case(integers([19], 2**60, 2**60 + 3), integers([19], 2**60, 2**60 + 3))
        op.error(tied([2, 3]), tied([3, 2]))

        op = suite.op(f"{name}_scalar", partial(compare_to_scalar, compare))
        op.case(tied([2, 67]), scalar=1.0)
        op.case(edges, scalar=0.0)
        op.case(edges, scalar=NAN)
        op.case(integers([37], -3, 4, torch.int32), scalar=-1)


def logic(suite: Suite) -> None:
    for name, reference in {"and": operator.and_, "or": operator.or_, "xor": operator.xor}.items():
        op = suite.op(name, reference)
        for left, right in PAIRS[3:9]:
            op.case(booleans(left), booleans(right))
        op.error(uniform([3]), uniform([3]))

    op = suite.op("not", torch.logical_not)
    for shape in SHAPES:
        op.case(booleans(shape))

    op = suite.op("where_cond", torch.where)
    for left, right in PAIRS:
        op.case(booleans(right), uniform(left), uniform(right))
    op.case(booleans([3, 1, 1]), uniform([4, 1]), uniform([5]))
    op.case(booleans([4, len(EDGES)]), floats(EDGES), floats(EDGES[::-1]))
    for dtype in INTEGERS:
        op.case(booleans([67]), full_range([67], dtype), full_range([2, 1], dtype))
    op.error(uniform([3]), uniform([3]), uniform([3]))
    op.error(booleans([3]), uniform([3]), integers([3], 0, 5))

    op = suite.op("mask_fill", lambda x, mask, value: x.masked_fill(mask, value))
    for (shape, mask), value in zip(PAIRS, [0.0, 1.5, -INF, 2.0, -7.0, 0.25, 1.0, -INF, NAN, INF]):
        op.case(uniform(shape), booleans(mask), value=value)
    op.case(full_range([3, 5], torch.int64), booleans([5]), value=-4)
    op.error(uniform([2, 3]), booleans([2]), value=0.0)


def bits(suite: Suite) -> None:
    for name, reference in {"bit_and": operator.and_, "bit_or": operator.or_, "bit_xor": operator.xor}.items():
        op = suite.op(name, reference)
        for dtype in INTEGERS:
            op.case(full_range([2, 67], dtype), full_range([67], dtype))
        op.error(uniform([3]), uniform([3]))

    for name, reference in {"shift_left": operator.lshift, "shift_right": operator.rshift}.items():
        op = suite.op(name, reference)
        for dtype in INTEGERS:
            width = torch.iinfo(dtype).bits
            op.case(full_range([2, 67], dtype), integers([67], 0, width, dtype))
            op.case(full_range([5, 1], dtype), torch.tensor([width - 1, width, width + 1, -1]).to(dtype))

    op = suite.op("bit_not", torch.bitwise_not)
    for dtype in INTEGERS:
        op.case(full_range([67], dtype))


def cast(x: Tensor, dtype: str) -> Tensor:
    """A float that no integer holds saturates, and NaN becomes 0. PyTorch leaves both undefined."""
    target = DTYPES[dtype]
    if not x.is_floating_point() or target not in INTEGERS:
        return x.to(target)
    limits = torch.iinfo(target)
    wholes = [0 if math.isnan(value) else int(min(max(value, limits.min), limits.max)) for value in x.flatten().tolist()]
    return torch.tensor(wholes, dtype=target).reshape(x.shape)


def casts(suite: Suite) -> None:
    for target in DTYPES:
        op = suite.op("cast", cast, output_dtype=target)
        op.case(uniform([131], -100, 100), dtype=target)
        op.values(floats([*EDGES, 127, 128, -129, 255, 256, -512]), dtype=target)
        op.case(booleans([37]), dtype=target)
        for source in INTEGERS:
            # Integers narrow by wrapping, and round where a float has too few bits.
            op.case(integers([67], -60000, 60000, source) if target in FLOATS else full_range([67], source), dtype=target)
        # Values that must round, or that pass the range of the narrower types.
        fine = torch.cat([torch.randn(60).double(), floats([1 + 2**-8, 1 + 2**-11, 1 + 3 * 2**-11, 65520, 2**31, -(2**40), 2.0**70])])
        op.but(floats=WIDE_FLOATS).values(fine, dtype=target)
