"""Losses, and distributions given by logits. Classes lie along the last axis, where PyTorch has them second."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from draw import INF, Shape, floats, integers, odd_steps, uniform
from products import linear
from suite import Reference, Suite
from torch import Tensor

REDUCTIONS = ("mean", "sum", "none")
LOGITS: list[Shape] = [(4, 5), (7,), (2, 3, 4), (3, 1), (3, 131), (67, 3), (2, 1031)]


def against_broadcast(loss: Reference, x: Tensor, target: Tensor, **attrs: Any) -> Tensor:
    return loss(x, target.expand_as(x), **attrs)


def eighths(shape: Shape) -> Tensor:
    """Their distance from `odd_steps` is never 0 or a round number, where some losses have a kink."""
    return integers(shape, -16, 17).double() / 8


def pairwise(suite: Suite) -> None:
    losses: list[tuple[str, Reference, Callable[[Shape], Tensor], dict[str, float]]] = [
        ("mse_loss", F.mse_loss, uniform, {}),
        ("l1_loss", F.l1_loss, eighths, {}),
        ("huber_loss", F.huber_loss, eighths, {"delta": 1.0}),
        ("huber_loss", F.huber_loss, eighths, {"delta": 0.375}),
        ("bce_with_logits", F.binary_cross_entropy_with_logits, partial(uniform, low=0, high=1), {}),
    ]
    for name, loss, draw_target, attrs in losses:
        op = suite.op(name, partial(against_broadcast, loss))
        for reduction in REDUCTIONS:
            for shape, target_shape in [((), ()), ((3, 5), (3, 5)), ((2, 3, 4), (3, 1)), ((131,), (131,))]:
                op.case(odd_steps(shape), draw_target(target_shape), reduction=reduction, **attrs)
            op.values(uniform([0, 3]), draw_target([0, 3]), reduction=reduction, **attrs)
        op.case(floats([-100, -20, 20, 100]), floats([1, 0, 0.25, 0]), reduction="none", **attrs)
        op.error(uniform([3, 1]), draw_target([3]), reduction="mean", **attrs)


def by_rows(loss: Reference, scores: Tensor, target: Tensor, reduction: str, **options: Any) -> Tensor:
    rows = scores.reshape(-1, scores.shape[-1])
    targets = target.reshape(rows.shape) if target.is_floating_point() else target.flatten().long()
    result = loss(rows, targets, reduction=reduction, **{name: value for name, value in options.items() if value is not None})
    return result.reshape(scores.shape[:-1]) if reduction == "none" else result


cross_entropy = partial(by_rows, F.cross_entropy)


def classes(logits_shape: Shape, dtype: torch.dtype = torch.int64) -> Tensor:
    return integers(logits_shape[:-1], 0, logits_shape[-1], dtype)


def masked_ce(logits: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    counted = mask != 0
    total = (cross_entropy(logits[counted], target[counted], "none") * mask[counted]).sum()
    return total / mask.abs().sum() if counted.any() else total


def entropy(logits: Tensor) -> Tensor:
    logs = logits.log_softmax(-1)
    return -(logs.exp() * logs.masked_fill(logits == -INF, 0)).sum(-1)


def by_class(suite: Suite) -> None:
    for name, reference in {"nll_loss": partial(by_rows, F.nll_loss), "cross_entropy": cross_entropy}.items():
        op = suite.op(name, reference)
        for reduction in REDUCTIONS:
            for shape in LOGITS:
                op.case(uniform(shape), classes(shape), reduction=reduction)
            op.values(uniform([0, 3]), classes([0, 3]), reduction=reduction)
        op.case(floats([[100, 99, -100], [0, -INF, 1]]), torch.tensor([2, 0], dtype=torch.int32), reduction="none")
        for bad in ([0, 3], [0, -1], [0]):
            op.error(uniform([2, 3]), torch.tensor(bad), reduction="mean")

    op = suite.op("cross_entropy", cross_entropy)
    for reduction in REDUCTIONS:
        # Soft labels: each row has 1/2, 1/4, 1/4 and 0 in some order.
        shares = torch.stack([floats([0.5, 0.25, 0.25, 0])[torch.randperm(4)] for _ in range(3)])
        op.case(uniform([3, 4]), shares, reduction=reduction)

    op = suite.op("cross_entropy_with", cross_entropy)
    for reduction in REDUCTIONS:
        for ignore_index, smoothing in [(None, 0.1), (-100, 0.0), (2, 0.25), (0, 1.0)]:
            for shape in ([6, 4], [2, 3, 67]):
                target = classes(shape)
                target.view(-1)[:2] = torch.tensor([ignore_index or 0, 1])
                op.case(uniform(shape), target, reduction=reduction, ignore_index=ignore_index, label_smoothing=smoothing)
    op.case(uniform([2, 3]), torch.tensor([-1, -1]), reduction="sum", ignore_index=-1, label_smoothing=0.0)
    op.error(uniform([2, 3]), torch.tensor([0, 5]), reduction="mean", ignore_index=-100, label_smoothing=0.0)
    op.error(uniform([2, 3]), torch.tensor([0, 1]), reduction="mean", ignore_index=None, label_smoothing=1.5)

    op = suite.op("linear_cross_entropy", lambda x, target, weight, bias, **attrs: cross_entropy(linear(x, weight, bias), target, **attrs))
    for reduction in REDUCTIONS:
        for rows, width, count in [([7], 3, 5), ([2, 9], 19, 67)]:
            args = [uniform([*rows, width], -1, 1), integers(rows, 0, count), uniform([width, count], -1, 1), uniform([count])]
            op.case(*args, reduction=reduction, ignore_index=1, label_smoothing=0.125)

    op = suite.op("masked_ce", masked_ce, constants=[2])
    for shape in ([4, 5], [3, 131], [67, 3]):
        op.case(uniform(shape), classes(shape), integers(shape[:1], 0, 2).double())
        op.case(uniform(shape), classes(shape), uniform(shape[:1]))
    op.case(uniform([3, 4]), torch.tensor([1, -100, 99]), floats([2, 0, 0]))
    op.case(uniform([2, 4]), torch.tensor([1, 2]), floats([0, 0]))
    op.error(uniform([2, 4]), torch.tensor([1, 4]), floats([1, 1]))

    op = suite.op("categorical_log_prob", lambda logits, actions: -cross_entropy(logits, actions, "none"))
    for shape in LOGITS:
        op.case(uniform(shape), classes(shape))
    op.values(floats([[0, -INF, 1], [0, -INF, 1]]), torch.tensor([1, 2]))
    op.error(uniform([2, 3]), torch.tensor([0, 3]))

    op = suite.op("categorical_entropy", entropy)
    for shape in LOGITS:
        op.case(uniform(shape))
    op.case(floats([[0, -INF, 1], [-INF, 2, -INF], [100, 99, -100]]))


def ctc_loss(logits: Tensor, targets: Tensor, frames: Tensor, labels: Tensor) -> Tensor:
    return F.ctc_loss(logits.log_softmax(-1).transpose(0, 1), targets, frames, labels, reduction="none")


def ctc(suite: Suite) -> None:
    # PyTorch has no second derivative of it.
    op = suite.op("ctc_loss", ctc_loss, derivatives=1)
    for batch, time, count, longest in [(1, 3, 2, 1), (3, 8, 4, 3), (4, 13, 3, 5), (2, 23, 19, 7)]:
        # Even labels that all repeat, with a blank between each two, fit these frames.
        frames = integers([batch], 2 * longest, time + 1)
        op.case(uniform([batch, time, count]), integers([batch, longest], 1, count), frames, integers([batch], 1, longest + 1))
    targets = torch.tensor([[1, 1, 2], [2, 1, 2]])
    op.case(uniform([2, 4, 3]), targets, torch.tensor([4, 3]), torch.tensor([3, 0]))
    # The first row has too few frames.
    op.values(uniform([2, 4, 3]), targets, torch.tensor([3, 3]), torch.tensor([3, 3]))
    op.error(uniform([4, 3]), targets, torch.tensor([3, 3]), torch.tensor([3, 3]))
