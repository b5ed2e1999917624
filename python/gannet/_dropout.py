"""Dropout with the masks that eager PyTorch would draw, and its generator left as that would leave it."""

import sys
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx
from torch._prims_common import compute_elementwise_output_logical_to_physical_perm, is_contiguous_or_false
from torch.utils.dlpack import to_dlpack

from gannet import _native

aten = torch.ops.aten
_MOST_AXES = 8
# `torch.compile` starts the first, and a `DataLoader` with workers the second.
_THREADS_THAT_NEVER_DRAW = ("tqdm_monitor", "QueueFeederThread")
_native_thread_draws = threading.Event()


def decomposed(x: Tensor, probability: float, train: bool | None) -> Any:
    """`native_dropout`. The draw reads only the shape of `x`, so it can be made before a plan runs and does not split it."""
    if train is False:
        return NotImplemented
    if probability == 1:
        return x * 0, torch.zeros_like(x, dtype=torch.bool)
    # Eager code fills its mask in the order in which `x` lies in memory.
    order, _ = compute_elementwise_output_logical_to_physical_perm(x)
    drawn = aten.bernoulli.p(x.new_empty([x.shape[axis] for axis in order], dtype=torch.bool), 1 - probability)
    kept = drawn.permute([order.index(axis) for axis in range(x.dim())])
    return x * kept * (1 / (1 - probability)), kept


def is_drawn_by_gannet(node: fx.Node) -> bool:
    if node.target is not aten.bernoulli.p or node.kwargs:
        return False
    mask = node.meta["val"]
    fits = mask.is_cpu and mask.dtype == torch.bool and mask.dim() <= _MOST_AXES and is_contiguous_or_false(mask)
    return fits and _draws_as_pytorch_does()


def draw_mask(like: Tensor, probability: float) -> Tensor:
    """`bernoulli.p` for booleans."""
    # Only PyTorch can lock its generator, and setting the state would undo what another thread has just drawn.
    if _another_thread_may_draw():
        return aten.bernoulli.p(like, probability)
    generator = torch.default_generator
    before = generator.get_state()
    mask, after = _drawn(before, like.shape, probability)
    # A thread that Python does not know has drawn meanwhile, and its numbers must not come again.
    if not torch.equal(generator.get_state(), before):
        _native_thread_draws.set()
        return aten.bernoulli.p(like, probability)
    generator.set_state(after)
    return mask


def _another_thread_may_draw() -> bool:
    # The frames also show threads that `threading` has not started.
    harmless = {thread.ident for thread in threading.enumerate() if thread.name in _THREADS_THAT_NEVER_DRAW}
    return _native_thread_draws.is_set() or len(sys._current_frames().keys() - harmless) > 1


def _drawn(state: Tensor, shape: Sequence[int], probability: float) -> tuple[Tensor, Tensor]:
    mask, after = map(torch._C._from_dlpack, _native.bernoulli(to_dlpack(state), shape, probability))
    return mask, after


@cache
def _draws_as_pytorch_does() -> bool:
    """Some builds of PyTorch use MKL's generator for this, which is fast as it is."""
    with torch.utils._python_dispatch._disable_current_modes():
        generator = torch.Generator().manual_seed(0)
        before = generator.get_state()
        expected = torch.empty(1000, dtype=torch.bool, device="cpu").bernoulli_(0.5, generator=generator)
        try:
            mask, after = _drawn(before, expected.shape, 0.5)
        except RuntimeError:
            return False
        return torch.equal(mask, expected) and torch.equal(after, generator.get_state())
