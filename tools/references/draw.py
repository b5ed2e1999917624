"""Inputs for cases, from PyTorch's global generator, which `Suite.op` seeds.

Floats are multiples of 1/64 with at most 8 significant bits, so every float dtype holds them exactly.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

Shape = Sequence[int]

INF = math.inf
NAN = math.nan
INTEGERS = (torch.int64, torch.int32, torch.int8, torch.uint8)

STEPS_PER_UNIT = 64
# A longer input repeats, which keeps the files small. The period is prime, so rows of any usual length differ.
PERIOD = 509


def repeated(values: Tensor, shape: Shape) -> Tensor:
    """The vector `values`, over and over until it fills `shape`."""
    return values[torch.arange(math.prod(shape)) % max(len(values), 1)].reshape(shape)


def representable(values: Tensor) -> Tensor:
    """Nearby values that every float dtype holds."""
    return (values * STEPS_PER_UNIT).round().div(STEPS_PER_UNIT).bfloat16().double()


def integers(shape: Shape, low: int, high: int, dtype: torch.dtype = torch.int64) -> Tensor:
    """From `low` up to but without `high`."""
    return repeated(torch.randint(low, high, [min(math.prod(shape), PERIOD)]), shape).to(dtype)


def full_range(shape: Shape, dtype: torch.dtype) -> Tensor:
    """Integers of any size that `dtype` holds."""
    return integers(shape, torch.iinfo(dtype).min, torch.iinfo(dtype).max, dtype)


def booleans(shape: Shape, percent_true: int = 50) -> Tensor:
    return integers(shape, 0, 100) < percent_true


def uniform(shape: Shape, low: float = -3, high: float = 3) -> Tensor:
    steps = integers(shape, math.ceil(low * STEPS_PER_UNIT), math.floor(high * STEPS_PER_UNIT) + 1)
    return representable(steps.double() / STEPS_PER_UNIT)


def either_sign(shape: Shape, low: float = 0.25, high: float = 3) -> Tensor:
    """Floats whose magnitudes lie between `low` and `high`."""
    magnitudes = uniform(shape, low, high)
    return torch.where(booleans(shape), magnitudes, -magnitudes)


def odd_steps(shape: Shape, limit: float = 3) -> Tensor:
    """Odd multiples of 1/64 within `limit` of 0. They miss the kinks and jumps that functions have at round numbers."""
    pairs = int(limit * STEPS_PER_UNIT) // 2
    return (2 * integers(shape, -pairs, pairs) + 1).double() / STEPS_PER_UNIT


def distinct(shape: Shape) -> Tensor:
    """Floats between -4 and 4, of which no two among `PERIOD` neighbours are equal."""
    return repeated((torch.randperm(PERIOD) - PERIOD // 2).double() / STEPS_PER_UNIT, shape)


def tied(shape: Shape) -> Tensor:
    """Floats with only five different values."""
    return integers(shape, -2, 3).double()


def sprinkled(values: Tensor, *specials: float) -> Tensor:
    """`values` with each of `specials` at a random place of its own."""
    result = values.flatten().clone()
    result[torch.randperm(len(result))[: len(specials)]] = floats(specials)
    return result.reshape(values.shape)


def floats(values: object) -> Tensor:
    """A number, or nested lists of them."""
    return torch.tensor(values, dtype=torch.float64)
