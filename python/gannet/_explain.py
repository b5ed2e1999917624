"""Showing which ops of a model gannet leaves to PyTorch, and where the time goes."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Fallback:
    """An operator that ran in PyTorch."""

    operator: str
    reason: str
    calls: int = 0
    seconds: float = 0.0


@dataclass
class Explanation:
    """What ran in the compiled graphs of one call. It prints as a table."""

    fallbacks: list[Fallback] = field(default_factory=list)
    profiles: list[str] = field(default_factory=list, repr=False)
    """For each plan that gannet ran, a table of its kernels' times."""
    gannet_seconds: float = 0.0
    pytorch_seconds: float = 0.0
    """Those of the fallbacks, and of the views and constants at the graphs' edges."""

    @property
    def share(self) -> float:
        """gannet's part of the time, from 0 to 1."""
        return self.gannet_seconds / (self.gannet_seconds + self.pytorch_seconds or 1.0)

    def _note(self, operator: str, reason: str, seconds: float) -> None:
        fallback = next((known for known in self.fallbacks if (known.operator, known.reason) == (operator, reason)), None)
        if fallback is None:
            fallback = Fallback(operator, reason)
            self.fallbacks.append(fallback)
        fallback.calls += 1
        fallback.seconds += seconds

    def __str__(self) -> str:
        head = f"gannet ran {len(self.profiles)} plan(s), for {self.share:.1%} of the time."
        if not self.fallbacks:
            return f"{head} No op was left to PyTorch."
        slowest_first = sorted(self.fallbacks, key=lambda fallback: -fallback.seconds)
        rows = [f"{each.seconds * 1e3:9.3f} ms {each.calls:5} x {each.operator}: {each.reason}" for each in slowest_first]
        return "\n".join([f"{head} These ran in PyTorch:", *rows])


RECORDING: ContextVar[Explanation | None] = ContextVar("recording", default=None)


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Compiles a module or a function with gannet, calls it once on the arguments, and tells what ran where.

    If its results require gradients, their backward pass runs too, and leaves every `.grad` as it is. The times of a
    first call include planning.
    """
    import torch

    explanation = Explanation()
    token = RECORDING.set(explanation)
    try:
        _differentiate(torch.compile(model, backend="gannet")(*args, **kwargs))
    finally:
        RECORDING.reset(token)
    return explanation


def _differentiate(results: object) -> None:
    import torch
    from torch.utils._pytree import tree_leaves

    tracked = [leaf for leaf in tree_leaves(results) if isinstance(leaf, torch.Tensor) and leaf.grad_fn is not None]
    leaves, seen = [], set()
    pending = [result.grad_fn for result in tracked]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
            if hasattr(node, "variable"):
                leaves.append(node.variable)
    if leaves:
        torch.autograd.grad(tracked, leaves, [torch.ones_like(result) for result in tracked], allow_unused=True)
