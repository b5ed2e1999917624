"""Which operators PyTorch takes apart before gannet sees them."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from gannet import _dropout
from gannet._encoding import LOWERED, table_name
from gannet._operators import REPLACED

aten = torch.ops.aten
Decomposition = Callable[..., Any]

# PyTorch has decompositions of these too, outside its core set.
_FURTHER: list[Any] = [
    aten.addmv,
    aten.native_batch_norm,
    aten.upsample_bilinear2d,
    aten.upsample_bicubic2d,
]


@cache
def decompositions() -> dict[OpOverload, Decomposition]:
    """PyTorch's, for what gannet has no lowering of."""
    offered: dict[Any, Decomposition] = dict(core_aten_decompositions()) | get_decompositions(_FURTHER)
    chosen = {operator: decomposition for operator, decomposition in offered.items() if not _stays_whole(operator)}
    chosen[aten.native_dropout.default] = _dropout.decomposed
    chosen[aten.rand_like.default] = _rand_like
    chosen[aten.randn_like.default] = _randn_like
    chosen[aten.new_empty_strided.default] = _new_empty_strided
    return {operator: _on_the_cpu(decomposition) for operator, decomposition in chosen.items()}


def _stays_whole(operator: OpOverload) -> bool:
    """A random operator does, so that it draws what eager code draws."""
    return table_name(operator) in LOWERED or operator in REPLACED or torch.Tag.nondeterministic_seeded in operator.tags


def _on_the_cpu(decomposition: Decomposition) -> Decomposition:
    """Other devices keep PyTorch's fused kernels."""

    @wraps(decomposition)
    def decompose(*args: Any, **kwargs: Any) -> Any:
        is_elsewhere = any(isinstance(leaf, Tensor) and not leaf.is_cpu for leaf in tree_leaves((args, kwargs)))
        return NotImplemented if is_elsewhere else decomposition(*args, **kwargs)

    return decompose


# These read no element of `x`. Said so, they can be made before a plan runs, and do not split it.


def _rand_like(x: Tensor, **options: Any) -> Any:
    return aten.uniform.default(torch.empty_like(x, **options))


def _randn_like(x: Tensor, **options: Any) -> Any:
    return aten.normal_functional.default(torch.empty_like(x, **options))


def _new_empty_strided(x: Tensor, shape: list[int], strides: list[int], **options: Any) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=options.get("dtype") or x.dtype, device=options.get("device") or x.device)
