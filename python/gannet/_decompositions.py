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
    """PyTorch's, for what gannet has no lowering of. Random operators stay whole, so that they draw what eager code draws."""
    chosen: dict[Any, Decomposition] = {
        operator: decomposition
        for operator, decomposition in (dict(core_aten_decompositions()) | get_decompositions(_FURTHER)).items()
        if table_name(operator) not in LOWERED and operator not in REPLACED and torch.Tag.nondeterministic_seeded not in operator.tags
    }
    chosen[aten.native_dropout.default] = _dropout.decomposed
    chosen[aten.rand_like.default] = _rand_like
    chosen[aten.randn_like.default] = _randn_like
    chosen[aten.new_empty_strided.default] = _new_empty_strided
    return {operator: _on_the_cpu(decomposition) for operator, decomposition in chosen.items()}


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
