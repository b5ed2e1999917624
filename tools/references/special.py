"""Special functions, and the last digits of the elementary ones, by mpmath."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Any

import torch
from draw import INF, NAN, either_sign, floats, integers, odd_steps, uniform
from mpmath import mp
from suite import FLOATS, WIDE_FLOATS, Json, Suite
from torch import Tensor

mp.dps = 50

BOUNDS = Path(__file__).resolve().parents[2] / "docs/accuracy.md"
POINTS_PER_RANGE = 12
# Central differences with this step leave about 24 of the 50 digits.
STEP = mp.mpf(10) ** -12

# A function of mpmath's numbers.
Exact = Callable[..., Any]


@dataclass(frozen=True)
class Range:
    """Where points are drawn: evenly, or evenly in their logarithm if the ends are of one sign and far apart."""

    low: float
    high: float

    def draw(self, count: int) -> Tensor:
        shares = torch.rand(count, dtype=torch.float64)
        if self.low * self.high > 0 and not 0.01 < self.high / self.low < 100:
            return self.low * (self.high / self.low) ** shares
        return self.low + (self.high - self.low) * shares


def inv_norm_cdf(p: Any) -> Any:
    """By Newton's method from PyTorch's 16 digits. `mp.erfinv(2p - 1)` would lose a tiny `p`."""
    x = mp.mpf(torch.special.ndtri(floats(float(p))).item())
    for _ in range(3):
        x -= (mp.ncdf(x) - p) / mp.npdf(x)
    return x


def log_norm_cdf(x: Any) -> Any:
    return mp.log(mp.ncdf(x)) if x < 0 else mp.log1p(-mp.ncdf(-x))


EXACT: dict[str, Exact] = {
    "exp": mp.exp,
    "exp2": lambda x: mp.power(2, x),
    "expm1": mp.expm1,
    "log": mp.log,
    "log2": lambda x: mp.log(x, 2),
    "log10": mp.log10,
    "log1p": mp.log1p,
    "sin": mp.sin,
    "cos": mp.cos,
    "tan": mp.tan,
    "asin": mp.asin,
    "acos": mp.acos,
    "atan": mp.atan,
    "sinh": mp.sinh,
    "cosh": mp.cosh,
    "tanh": mp.tanh,
    "asinh": mp.asinh,
    "acosh": mp.acosh,
    "atanh": mp.atanh,
    "pow": mp.power,
    "hypot": mp.hypot,
    "atan2": mp.atan2,
    "sigmoid": mp.sigmoid,
    "softplus": lambda x: mp.log1p(mp.exp(x)),
    "gelu": lambda x: x * mp.sigmoid(mp.sqrt(8 / mp.pi) * (x + mp.mpf("0.044715") * x**3)),
    "gelu_erf": lambda x: x * mp.ncdf(x),
    "sinpi": mp.sinpi,
    "cospi": mp.cospi,
    "rcbrt": lambda x: mp.sign(x) / mp.cbrt(abs(x)),
    "erf": mp.erf,
    "erfc": mp.erfc,
    "erfcx": lambda x: mp.erfc(x) * mp.exp(x * x),
    "erfinv": mp.erfinv,
    "erfcinv": lambda p: -inv_norm_cdf(p / 2) / mp.sqrt(2),
    "norm_cdf": mp.ncdf,
    "log_norm_cdf": log_norm_cdf,
    "inv_norm_cdf": inv_norm_cdf,
    "gamma": mp.gamma,
    "log_gamma": lambda x: mp.loggamma(x).real,
    "digamma": mp.digamma,
    "polygamma": lambda x, order: mp.polygamma(order, x),
    "j0": lambda x: mp.besselj(0, x),
    "j1": lambda x: mp.besselj(1, x),
    "jn": lambda x, order: mp.besselj(order, x),
    "y0": lambda x: mp.bessely(0, x),
    "y1": lambda x: mp.bessely(1, x),
    "yn": lambda x, order: mp.bessely(order, x),
    "i0e": lambda x: mp.besseli(0, x) * mp.exp(-abs(x)),
    "i1e": lambda x: mp.besseli(1, x) * mp.exp(-abs(x)),
    "gammainc": lambda a, x: mp.gammainc(a, 0, x, regularized=True),
    "gammaincc": lambda a, x: mp.gammainc(a, x, mp.inf, regularized=True),
    "betainc": lambda a, b, x: mp.betainc(a, b, 0, x, regularized=True),
}

TINY = Range(1e-30, 1e-2)
NEAR_ZERO = Range(-1, 1)
MODERATE = Range(-10, 10)
ANY_SIZE = Range(1e-36, 1e36)
LOGARITHMS = [Range(0.5, 2), Range(0.999, 1.001), ANY_SIZE]
ANGLES = [TINY, MODERATE, Range(-1000, 1000), Range(1e3, 1e30)]
BESSEL_J = [Range(1e-6, 1), Range(-12, 12), Range(12, 60), Range(60, 1e5)]
BESSEL_Y = [Range(1e-6, 1), Range(1, 12), Range(12, 30), Range(200, 1e5)]

# The keys are rows of the table of bounds. No result here overflows f32.
UNARY_RANGES: dict[str, list[Range]] = {
    "exp": [TINY, NEAR_ZERO, MODERATE, Range(-103, 88)],
    "exp2": [TINY, MODERATE, Range(-149, 127)],
    "expm1": [TINY, NEAR_ZERO, MODERATE, Range(-40, 88)],
    "log": LOGARITHMS,
    "log2": LOGARITHMS,
    "log10": LOGARITHMS,
    "log1p": [TINY, NEAR_ZERO, Range(-1, -0.99), ANY_SIZE],
    "sin": ANGLES,
    "cos": ANGLES,
    "tan": ANGLES,
    "asin": [TINY, NEAR_ZERO, Range(0.99, 1)],
    "acos": [TINY, NEAR_ZERO, Range(0.99, 1)],
    "atan": [NEAR_ZERO, MODERATE, ANY_SIZE],
    "sinh": [TINY, NEAR_ZERO, Range(-89, 89)],
    "cosh": [NEAR_ZERO, MODERATE, Range(-89, 89)],
    "tanh": [TINY, NEAR_ZERO, MODERATE, Range(5, 25)],
    "asinh": [NEAR_ZERO, MODERATE, ANY_SIZE],
    "acosh": [Range(1, 1.01), Range(1, 10), Range(10, 1e36)],
    "atanh": [TINY, NEAR_ZERO, Range(0.99, 0.9999)],
    "sigmoid": [NEAR_ZERO, MODERATE, Range(-85, 40)],
    "softplus": [NEAR_ZERO, MODERATE, Range(-85, 100)],
    "gelu": [TINY, NEAR_ZERO, MODERATE],
    "gelu_erf": [TINY, NEAR_ZERO, MODERATE],
    "sinpi": [TINY, MODERATE, Range(10, 1e7)],
    "cospi": [TINY, MODERATE, Range(10, 1e7)],
    "rcbrt": [MODERATE, ANY_SIZE, Range(-1e36, -1e-36)],
    "erf": [TINY, NEAR_ZERO, Range(-6, 6)],
    "erfc": [NEAR_ZERO, Range(-6, 6), Range(4, 9), Range(9, 26)],
    "erfcx": [NEAR_ZERO, Range(-9, 9), Range(9, 1e15)],
    "erfinv": [TINY, NEAR_ZERO, Range(0.99, 0.999999)],
    "erfcinv": [Range(1e-36, 1e-2), Range(0, 2), Range(1.99, 1.99999)],
    "norm_cdf": [NEAR_ZERO, MODERATE, Range(-37, -10)],
    "log_norm_cdf": [NEAR_ZERO, MODERATE, Range(-1e9, -10)],
    "inv_norm_cdf": [Range(1e-36, 1e-2), Range(0, 1), Range(0.49, 0.51), Range(0.99, 0.999999)],
    "gamma": [TINY, Range(0, 4), Range(4, 35), Range(-25, 0)],
    "log_gamma": [TINY, Range(0.5, 3), Range(3, 1e30), Range(-25, 0)],
    "digamma": [TINY, Range(0.5, 10), Range(10, 1e30), Range(-25, 0)],
    "polygamma(1)": [Range(1e-9, 1), Range(1, 20), Range(20, 1e15), Range(-10, 0)],
    "polygamma(2)": [Range(1e-9, 1), Range(1, 20), Range(20, 1e15)],
    "polygamma(30)": [Range(1, 20), Range(20, 150)],
    "j0": BESSEL_J,
    "j1": BESSEL_J,
    "jn(2)": [Range(1e-6, 1), Range(-2, 2), Range(2, 60), Range(60, 1e5)],
    "jn(5)": [Range(-5, 5), Range(5, 60)],
    "jn(40)": [Range(5, 40), Range(40, 200)],
    "jn(300)": [Range(200, 300), Range(300, 600)],
    "y0": BESSEL_Y,
    "y1": BESSEL_Y,
    "yn(2)": [Range(1e-6, 2), Range(2, 20), Range(200, 1e5)],
    "yn(5)": [Range(0.1, 5), Range(5, 20)],
    "yn(40)": [Range(5, 40), Range(40, 60)],
    "i0e": [TINY, MODERATE, Range(10, 1e9)],
    "i1e": [TINY, MODERATE, Range(10, 1e9)],
}
GAMMA_RANGES = [
    [Range(0.01, 1), Range(1e-3, 5)],
    [Range(1, 20), Range(0.5, 30)],
    [Range(150, 200), Range(120, 240)],
]
# Each case has a range for each argument.
RANGES: dict[str, list[list[Range]]] = {row: [[one] for one in ranges] for row, ranges in UNARY_RANGES.items()} | {
    "pow": [[Range(0.1, 10), MODERATE], [Range(0.99, 1.01), Range(-5000, 5000)], [ANY_SIZE, NEAR_ZERO]],
    "hypot": [[MODERATE, MODERATE], [ANY_SIZE, ANY_SIZE]],
    "atan2": [[MODERATE, MODERATE], [Range(1e-15, 1e15), Range(-1e15, -1e-15)]],
    "gammainc": GAMMA_RANGES,
    "gammaincc": GAMMA_RANGES,
    "betainc": [
        [Range(0.2, 2), Range(0.2, 2), Range(0, 1)],
        [Range(1, 20), Range(1, 20), Range(0.05, 0.95)],
        [Range(80, 120), Range(80, 120), Range(0.35, 0.65)],
    ],
}


def documented_bounds() -> dict[tuple[str, str], Json]:
    """The `ulps` and `abs` of each row and dtype in the table of measured errors."""
    bounds = {}
    for line in BOUNDS.read_text(encoding="utf-8").splitlines():
        if match := re.fullmatch(r"\| `(.+)` \|[^|]+\|[^|]+\| ([^|]+) \|[^|]+\| ([^|]+) \|", line):
            row, single, double = match.groups()
            for dtype, bound in [("f32", single), ("f64", double)]:
                bounds[row, dtype] = dict(zip(["ulps", "abs"], map(float, bound.split(" or "))))
    return bounds


def name_and_order(row: str) -> tuple[str, dict[str, int]]:
    """The op and the attributes that a name such as `jn(2)` stands for."""
    name, _, order = row.removesuffix(")").partition("(")
    return name, {"order": int(order)} if order else {}


def each_point(evaluate: Callable[[list[Any]], Any], args: Sequence[Tensor]) -> Tensor:
    """`evaluate` at each element of the broadcast `args`. If it gives a list, that becomes a last axis."""
    points = torch.stack(torch.broadcast_tensors(*args), -1)
    results = floats([evaluate([mp.mpf(x) for x in point]) for point in points.reshape(-1, len(args)).tolist()])
    return results.reshape(points.shape[:-1] + results.shape[1:])


def exact_values(name: str, *args: Tensor, **attrs: int) -> Tensor:
    return each_point(lambda point: float(EXACT[name](*point, **attrs)), args)


def needs_f64(name: str, attrs: dict[str, int]) -> bool:
    """Whether the bound for f32 holds only by computing in f64, which some GPUs lack."""
    if name in ("jn", "yn"):
        return attrs["order"] >= 40
    return name in ("gammainc", "gammaincc", "betainc")


def accuracy(suite: Suite) -> None:
    bounds = documented_bounds()
    for row, cases in RANGES.items():
        name, attrs = name_and_order(row)
        op = suite.op(name, partial(exact_values, name))
        for ranges in cases:
            for dtype in ["f64"] if needs_f64(name, attrs) else WIDE_FLOATS:
                bound = bounds[row, dtype]
                # The absolute part of these bounds holds only where the function has zeros.
                if (name == "log_gamma" and ranges[0].low >= 0) or (name in ("jn", "yn") and ranges[0].high <= attrs["order"]):
                    bound = {"ulps": bound["ulps"]}
                args = [one.draw(POINTS_PER_RANGE).to(FLOATS[dtype]).double() for one in ranges]
                op.but(floats=[dtype], accuracy=bound).values(*args, **attrs)


# The values at poles, at the ends of each domain and outside it. NaN gives NaN, and is added to each.
LIMITS: dict[str, dict[float, float]] = {
    "sinpi": {0: 0, 0.5: 1, 1: 0, -0.5: -1, 256: 0, INF: NAN},
    "cospi": {0: 1, 0.5: 0, 1: -1, -1.5: 0, 256: 1, -INF: NAN},
    "rcbrt": {0: INF, 8: 0.5, -0.125: -2, INF: 0, -INF: 0},
    "erfc": {0: 1, INF: 0, -INF: 2},
    "erfcx": {0: 1, INF: 0, -INF: INF, -32: INF},
    "erfinv": {0: 0, 1: INF, -1: -INF, 1.5: NAN, -INF: NAN},
    "erfcinv": {1: 0, 0: INF, 2: -INF, -0.5: NAN, 2.5: NAN},
    "norm_cdf": {0: 0.5, INF: 1, -INF: 0},
    "log_norm_cdf": {INF: 0, -INF: -INF},
    "inv_norm_cdf": {0.5: 0, 0: -INF, 1: INF, -0.5: NAN, 1.5: NAN},
    "gamma": {1: 1, 5: 24, 0: INF, -2: NAN, 192: INF, INF: INF},
    "log_gamma": {1: 0, 2: 0, 0: INF, -3: INF, INF: INF},
    "digamma": {0: -INF, -2: NAN, INF: INF},
    "polygamma(1)": {0: INF, INF: 0},
    "j0": {0: 1, INF: 0, -INF: 0},
    "j1": {0: 0, INF: 0, -INF: 0},
    "jn(3)": {0: 0, INF: 0},
    "jn(-1)": {1: NAN},
    "y0": {0: -INF, -1: NAN, INF: 0},
    "y1": {0: -INF, -1: NAN, INF: 0},
    "yn(3)": {0: -INF, -1: NAN, INF: 0},
    "yn(-1)": {1: NAN},
    "i0e": {0: 1, INF: 0, -INF: 0},
    "i1e": {0: 0, INF: 0, -INF: 0},
}


def given(results: Sequence[float], *args: Tensor, **attrs: int) -> Tensor:
    """A reference whose results are known."""
    return floats(results)


def limits(suite: Suite) -> None:
    for row, values in LIMITS.items():
        name, attrs = name_and_order(row)
        op = suite.op(name, partial(given, [*values.values(), NAN]))
        op.values(floats([*values, NAN]), **attrs)
        op.error(integers([3], 1, 2), **attrs)

    shapes, points = floats([2, 2, 2, -1, NAN, 2]), floats([0, INF, -1, 1, 1, NAN])
    suite.op("gammainc", torch.special.gammainc).values(shapes, points)
    suite.op("gammaincc", torch.special.gammaincc).values(shapes, points)
    suite.op("betainc", partial(given, [0, 1, NAN, NAN, NAN])).values(floats(2), floats(3), floats([0, 1, -0.5, 1.5, NAN]))

    op = suite.op("saturate", lambda x: x.nan_to_num(0).clamp(0, 1))
    op.case(odd_steps([67], 2))
    op.values(floats([NAN, INF, -INF, 0, -0.0, 1]))


def taylor_coefficients(f: Exact, point: list[Any]) -> list[float]:
    """Those of 1, of each offset, of each offset's square, and of each product of two offsets, in that order."""

    def moved(sign: int, *axes: int) -> Any:
        return f(*(x + sign * STEP * (axis in axes) for axis, x in enumerate(point)))

    axes = range(len(point))
    value = f(*point)
    ahead = [moved(1, axis) for axis in axes]
    behind = [moved(-1, axis) for axis in axes]
    slopes = [(ahead[axis] - behind[axis]) / (2 * STEP) for axis in axes]
    squares = [(ahead[axis] + behind[axis] - 2 * value) / (2 * STEP**2) for axis in axes]
    diagonal = {pair: (moved(1, *pair) + moved(-1, *pair) - 2 * value) / (2 * STEP**2) for pair in combinations(axes, 2)}
    mixed = [curvature - squares[i] - squares[j] for (i, j), curvature in diagonal.items()]
    return [float(coefficient) for coefficient in [value, *slopes, *squares, *mixed]]


def differentiable(name: str, *args: Tensor, **attrs: int) -> Tensor:
    """The Taylor polynomial of second order around `args`, so that PyTorch finds mpmath's first two derivatives."""
    coefficients = each_point(partial(taylor_coefficients, partial(EXACT[name], **attrs)), args)
    offsets = [arg - arg.detach() for arg in args]
    monomials = [1, *offsets, *(offset * offset for offset in offsets), *(a * b for a, b in combinations(offsets, 2))]
    return sum(coefficient * monomial for coefficient, monomial in zip(coefficients.unbind(-1), monomials, strict=True))


# Intervals that keep clear of poles, where derivatives are moderate.
SMOOTH: dict[str, list[tuple[float, float]]] = {
    "sinpi": [(-3, 3)],
    "cospi": [(-3, 3)],
    "rcbrt": [(0.25, 9), (-9, -0.25)],
    "erfc": [(-3, 3)],
    "erfcx": [(-1, 3), (3, 100)],
    "erfinv": [(-0.875, 0.875)],
    "erfcinv": [(0.125, 1.875)],
    "norm_cdf": [(-4, 4)],
    "log_norm_cdf": [(-4, 4), (-60, -4)],
    "inv_norm_cdf": [(0.0625, 0.9375)],
    "gamma": [(0.25, 5), (-1.75, -1.25)],
    "log_gamma": [(0.25, 5), (5, 200), (-2.75, -2.25)],
    "digamma": [(0.25, 5), (5, 200), (-2.75, -2.25)],
    "polygamma(0)": [(0.5, 6)],
    "polygamma(1)": [(0.5, 6), (-1.75, -1.25)],
    "polygamma(4)": [(1, 6)],
    "j0": [(-12, 12)],
    "j1": [(-12, 12)],
    "jn(0)": [(-12, 12)],
    "jn(3)": [(-12, 12)],
    "y0": [(0.5, 12)],
    "y1": [(0.5, 12)],
    "yn(3)": [(2, 12)],
    "i0e": [(0.125, 40), (-9, -0.125)],
    "i1e": [(0.125, 40), (-9, -0.125)],
}


def derivatives(suite: Suite) -> None:
    for row, intervals in SMOOTH.items():
        name, attrs = name_and_order(row)
        op = suite.op(name, partial(differentiable, name))
        for low, high in intervals:
            op.case(uniform([3, 7], low, high), **attrs)
        op.case(uniform([], *intervals[0]), **attrs)

    # gannet differentiates only once in the shape parameters.
    for name in ("gammainc", "gammaincc"):
        op = suite.op(name, partial(differentiable, name))
        for a, x in [(uniform([19], 0.5, 6), uniform([19], 0.25, 8)), (uniform([3, 1], 20, 30), uniform([4], 15, 35))]:
            op.but(derivatives=1).case(a, x)
            op.but(constants=[0]).case(a, x)
    op = suite.op("betainc", partial(differentiable, "betainc"))
    for a, b, x in [([7], [7], [7]), ([3, 1], [], [2])]:
        args = [uniform(a, 0.5, 8), uniform(b, 0.5, 8), uniform(x, 0.125, 0.875)]
        op.but(derivatives=1).case(*args)
        op.but(constants=[0, 1]).case(*args)

    op = suite.op("sincospi", lambda x: [differentiable("sinpi", x), differentiable("cospi", x)])
    op.case(uniform([37]))


def frexp(x: Tensor) -> Sequence[Tensor]:
    """The derivative of `torch.frexp` is computed in f32."""
    exponent = x.detach().frexp().exponent
    return x / 2.0 ** exponent.double(), exponent


def unbiased_exp(x: Tensor) -> Tensor:
    limits = torch.iinfo(torch.int32)
    return (x.frexp().exponent - 1).masked_fill((x == 0) | x.isnan(), limits.min).masked_fill(x.isinf(), limits.max)


def float_parts(suite: Suite) -> None:
    for name, reference in {"frexp": frexp, "unbiased_exp": unbiased_exp}.items():
        op = suite.op(name, reference)
        op.case(either_sign([67], 0.0625, 200))
        op.values(floats([0, -0.0, 1, -4, INF, -INF, NAN]))
        op.but(floats=WIDE_FLOATS).values(floats([math.ldexp(1.5, exponent) for exponent in (-126, -60, 60, 126)]))

    op = suite.op("ldexp", lambda x, exponents: x * 2.0 ** exponents.double())
    op.case(uniform([67]), integers([67], -6, 7, torch.int32))
    op.case(uniform([3, 1]), integers([4], -6, 7))
    op.values(floats([0, INF, NAN]), integers([3], -6, 7))

    op = suite.op("scale_by_n", lambda x, exponent: x * 2.0**exponent)
    for exponent in (-5, 0, 7):
        op.case(uniform([37]), exponent=exponent)
