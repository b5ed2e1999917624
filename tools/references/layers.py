"""Softmax, normalisations, attention and recurrences."""

import torch
import torch.nn.functional as F
from draw import INF, NAN, Shape, booleans, distinct, floats, integers, uniform
from suite import WIDE_FLOATS, Suite
from torch import Tensor

# The derivatives of a normalised row much shorter than these are nearly all cancellation.
ROWS: list[Shape] = [(7,), (3, 5), (2, 3, 16), (0, 4), (3, 67), (37, 6), (2, 1031)]
# It is exact in f32, in which some ops take it.
EPS = 2.0**-17


def softmaxes(suite: Suite) -> None:
    for name, reference in {"softmax": lambda x, axis: x.softmax(axis), "log_softmax": lambda x, axis: x.log_softmax(axis)}.items():
        op = suite.op(name, reference)
        for shape in [*ROWS, (3, 1), (263, 257)]:
            op.case(uniform(shape), axis=-1)
        for shape, axis in [((3, 5), 0), ((2, 7, 3), 1), ((5, 67), 0), ((67, 5), -2)]:
            op.case(uniform(shape), axis=axis)
        op.case(floats([[200, 199, -200], [-200, -201, -202]]), axis=1)
        op.case(floats([[0, -INF, 1], [-INF, -INF, 2]]), axis=1)
        op.values(floats([[1, NAN, 0], [-INF, -INF, -INF], [1, 2, 3]]), axis=1)
        op.values(uniform([2, 0]), axis=1)
        op.error(uniform([3]), axis=1)
        op.error(integers([3], 0, 5), axis=0)


def layer_norm(x: Tensor, gain: Tensor | None = None, bias: Tensor | None = None, *, eps: float) -> Tensor:
    return scaled(F.layer_norm(x, x.shape[-1:], eps=eps), gain, bias)


def rms_norm(x: Tensor, gain: Tensor | None = None, *, eps: float) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], gain, eps)


def group_norm(x: Tensor, gain: Tensor | None = None, bias: Tensor | None = None, *, groups: int, eps: float) -> Tensor:
    return scaled(F.group_norm(x, groups, eps=eps).movedim(1, -1), gain, bias).movedim(-1, 1)


def scaled(x: Tensor, gain: Tensor | None, bias: Tensor | None) -> Tensor:
    if gain is not None:
        x = x * gain
    return x if bias is None else x + bias


def norms(suite: Suite) -> None:
    for name, reference in {"layer_norm": layer_norm, "rms_norm": rms_norm}.items():
        op = suite.op(name, reference)
        for shape in [*ROWS, (263, 257)]:
            op.case(distinct(shape), eps=EPS)
        op.case(uniform([3, 1]), eps=0.25)
        op.case(floats([[0, 0, 0], [2, 2, 2]]), eps=0.25)
        # Their squares pass the range of f16.
        op.case(distinct([2, 37]) * 256, eps=EPS)
        op.but(floats=WIDE_FLOATS, derivatives=1).case(distinct([2, 37]) + 64, eps=EPS)
        op.values(floats([[1, NAN, 2], [1, 2, 4]]), eps=EPS)
        op.error(integers([2, 3], 0, 5), eps=EPS)

    op = suite.op("layer_norm_with", layer_norm)
    for shape in ROWS:
        op.case(distinct(shape), uniform(shape[-1:]), uniform(shape[-1:]), eps=EPS)
    op.case(distinct([3, 19]), uniform([19]), None, eps=0.125)
    op.case(distinct([3, 19]), None, uniform([19]), eps=0.125)
    op.error(uniform([2, 3]), uniform([2]), None, eps=EPS)

    op = suite.op("rms_norm_with", rms_norm)
    for shape in ROWS:
        op.case(distinct(shape), uniform(shape[-1:]), eps=EPS)
    op.case(distinct([3, 19]), None, eps=0.125)
    op.error(uniform([2, 3]), uniform([2]), eps=EPS)

    grouped = [((2, 12), 2), ((2, 4, 5), 1), ((1, 6, 3, 3), 3), ((2, 3, 2, 2, 3), 3), ((2, 38, 5, 7), 2)]
    op = suite.op("group_norm", group_norm)
    for shape, groups in grouped:
        op.case(distinct(shape), groups=groups, eps=EPS)
    for groups in (4, 0):
        op.error(uniform([2, 6, 3]), groups=groups, eps=EPS)

    op = suite.op("group_norm_with", group_norm)
    for shape, groups in grouped:
        op.case(distinct(shape), uniform([shape[1]]), uniform([shape[1]]), groups=groups, eps=EPS)
    op.case(distinct([2, 4, 5]), None, uniform([4]), groups=2, eps=0.125)

    op = suite.op("whiten", lambda x: (x - x.mean()) / (x.std(correction=0) + 1e-8))
    for shape in ([7], [3, 5], [2, 3, 67]):
        op.case(distinct(shape))


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None = None, window: int | None = None
) -> Tensor:
    """PyTorch's own `is_causal` aligns the first query with the first key, and gannet's the last with the last."""
    queries, keys = q.shape[2], k.shape[2]
    behind = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    added = q.new_zeros(queries, keys)
    if mask is not None:
        added = torch.where(mask, added, -INF) if mask.dtype == torch.bool else added + mask
    if causal:
        added = added.masked_fill(behind < 0, -INF)
    if window is not None:
        added = added.masked_fill(behind.abs() >= window, -INF)
    # The fused kernels have no second derivative.
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return F.scaled_dot_product_attention(q, k, v, added, scale=scale, enable_gqa=True)


def heads(batch: int, query_heads: int, key_heads: int, queries: int, keys: int, width: int, value_width: int) -> list[Tensor]:
    """Queries, keys and values."""
    shapes = [(batch, query_heads, queries, width), (batch, key_heads, keys, width), (batch, key_heads, keys, value_width)]
    return [uniform(shape, -1.5, 1.5) for shape in shapes]


def attentions(suite: Suite) -> None:
    op = suite.op("attention", attention)
    for causal in (False, True):
        op.case(*heads(1, 1, 1, 1, 1, 1, 1), None, causal=causal)
        op.case(*heads(2, 2, 2, 5, 5, 4, 4), None, causal=causal)
        op.case(*heads(1, 4, 2, 3, 7, 5, 3), None, causal=causal, scale=0.3)
        op.case(*heads(1, 3, 1, 6, 4, 3, 2), None, causal=causal)
        op.case(*heads(2, 4, 2, 1, 131, 16, 16), None, causal=causal)
        op.case(*heads(1, 2, 1, 67, 67, 19, 21), None, causal=causal)
        op.case(*heads(1, 1, 1, 131, 277, 8, 8), None, causal=causal)
        op.case(*heads(1, 2, 2, 9, 11, 64, 64), None, causal=causal)
        for mask_shape in ([4, 6], [2, 1, 1, 6], [2, 2, 4, 6]):
            op.case(*heads(2, 2, 1, 4, 6, 3, 3), booleans(mask_shape, 60), causal=causal)
            op.case(*heads(2, 2, 1, 4, 6, 3, 3), uniform(mask_shape), causal=causal, scale=1.0)
        op.case(*heads(1, 2, 2, 37, 71, 8, 8), booleans([37, 71], 20), causal=causal)
        op.case(*heads(1, 2, 1, 6, 8, 4, 4), None, causal=causal, window=3)
        op.case(*heads(1, 1, 1, 131, 140, 4, 4), None, causal=causal, window=19)
    # The second query has nothing to attend to.
    attends = torch.tensor([[True, False, True], [False, False, False]])
    op.case(*heads(1, 2, 2, 2, 3, 4, 4), attends, causal=False)
    op.case(*heads(1, 2, 2, 2, 3, 4, 4), uniform([2, 3]).masked_fill(~attends, -INF), causal=False)
    op.values(*heads(1, 1, 1, 0, 3, 4, 4), None, causal=False)
    op.error(*heads(1, 3, 2, 2, 2, 4, 4), None, causal=False)
    op.error(*heads(1, 1, 1, 2, 3, 4, 4), booleans([3, 2]), causal=False)
    op.error(uniform([1, 1, 2, 4]), uniform([1, 1, 2, 3]), uniform([1, 1, 2, 3]), None, causal=False)


def rope(x: Tensor, shift: Tensor | None = None, *, base: float, offset: int, interleaved: bool) -> Tensor:
    length, width = x.shape[-2:]
    positions = torch.arange(length).double()[:, None] + offset
    if shift is not None:
        positions = positions + shift.reshape([-1] + [1] * (x.dim() - 1))
    angles = positions * base ** (-torch.arange(0, width, 2).double() / width)
    first, second = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    turned = [first * angles.cos() - second * angles.sin(), first * angles.sin() + second * angles.cos()]
    return torch.stack(turned, -1).flatten(-2) if interleaved else torch.cat(turned, -1)


def rotations(suite: Suite) -> None:
    op = suite.op("rope", rope)
    for interleaved in (False, True):
        op.case(uniform([3, 2]), base=10000.0, offset=0, interleaved=interleaved)
        op.case(uniform([2, 5, 8]), base=100.0, offset=3, interleaved=interleaved)
        op.case(uniform([2, 2, 1, 64]), base=10000.0, offset=4095, interleaved=interleaved)
        op.case(uniform([1, 2, 19, 70]), base=500000.0, offset=100000, interleaved=interleaved)
        op.case(uniform([2, 0, 4]), base=10000.0, offset=0, interleaved=interleaved)
    op.error(uniform([2, 3]), base=10000.0, offset=0, interleaved=False)
    op.error(uniform([4]), base=10000.0, offset=0, interleaved=False)

    op = suite.op("rope_at", rope)
    for interleaved in (False, True):
        op.case(uniform([2, 3, 8]), integers([], 0, 5000), base=10000.0, offset=2, interleaved=interleaved)
        op.case(uniform([3, 2, 2, 38]), integers([3], 0, 5000, torch.int32), base=10000.0, offset=0, interleaved=interleaved)


def gated_scan(gates: Tensor, inputs: Tensor) -> Tensor:
    state = torch.zeros_like(inputs[:, 0])
    states = []
    for gate, value in zip(gates.unbind(1), inputs.unbind(1)):
        state = gate * state + value
        states.append(state)
    return torch.stack(states, 1)


def fused_block(x: Tensor, wa: Tensor, wb: Tensor, wo: Tensor, wf1: Tensor, wf2: Tensor, *gains: Tensor, eps: float) -> Tensor:
    g1, g2, g3, g4 = gains
    normed = rms_norm(x, g1, eps=eps)
    states = gated_scan(torch.sigmoid(normed @ wa[:-1] + wa[-1]), normed @ wb)
    mixed = x + F.silu(states * g2) @ wo
    return mixed + (F.silu(rms_norm(mixed, g3, eps=eps) @ wf1) @ wf2) * g4


def recurrences(suite: Suite) -> None:
    op = suite.op("gated_scan", gated_scan)
    for shape in ([1, 1, 1], [2, 5, 3], [1, 4, 67], [3, 131, 2], [2, 37, 19], [0, 2, 3]):
        op.case(uniform(shape, -1, 1), uniform(shape))
    op.case(integers([2, 9, 3], 0, 2).double(), uniform([2, 9, 3]))
    op.error(uniform([2, 3]), uniform([2, 3]))
    op.error(uniform([1, 2, 3]), uniform([1, 3, 3]))

    op = suite.op("fused_block", fused_block)
    for batch, time, width, hidden in [(1, 1, 4, 3), (2, 5, 6, 8), (1, 37, 5, 2), (2, 7, 19, 35)]:
        matrices = [(width + 1, width), (width, width), (width, width), (width, hidden), (hidden, width)]
        weights = [uniform(shape, -0.5, 0.5) for shape in matrices]
        gains = [uniform([width], 0.5, 1.25) for _ in range(4)]
        op.case(distinct([batch, time, width]), *weights, *gains, eps=EPS)
    op.error(uniform([batch, time, width + 1]), *weights, *gains, eps=EPS)
