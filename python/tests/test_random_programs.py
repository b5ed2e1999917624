"""Seeded programs that mix views, writes and ops that gannet lacks, so that plans are split in every way."""

import random

import pytest
import torch
import torch.nn.functional as F
from conftest import WHOLE
from memory import sharing
from torch.testing import assert_close

# Each takes two tensors of 4 by 4, and gives one.
STEPS = [
    lambda a, b: a.T,
    lambda a, b: a[:],
    lambda a, b: a.detach(),
    lambda a, b: a.clone(),
    lambda a, b: a.contiguous().view(2, 8).view(4, 4),
    lambda a, b: a.reshape(16).flip(0).unflatten(0, (4, 4)),
    lambda a, b: a[1:2].expand(4, 4),
    lambda a, b: torch.cat([a, b], 1)[:, 1::2],
    lambda a, b: torch.stack([a, b]).permute(1, 0, 2).unbind(1)[1],
    lambda a, b: torch.cat(a.split(3)[::-1]),
    lambda a, b: a.repeat(2, 1).as_strided((4, 4), (1, 5), 2),
    lambda a, b: torch.ones(4, 4),
    lambda a, b: a + b,
    lambda a, b: (a * b).tanh(),
    lambda a, b: (a @ b).sin(),
    lambda a, b: a.softmax(0),
    lambda a, b: F.dropout(a, 0.25),
    lambda a, b: F.conv2d(a.reshape(1, 4, 2, 2), b[..., None, None] / 4).view(4, 4),
    lambda a, b: a.cummax(1).values,
    lambda a, b: torch.fft.ifft(a).real,
    lambda a, b: a.index_add(0, torch.tensor([1, 1, 3, 0]), b),
    lambda a, b: with_a_row_of(a.clone(), b),
]


def with_a_row_of(a, b):
    a.T[1:3].mul_(0.5)
    a[2] = b[:, 1]
    return a


@pytest.mark.parametrize("seed", range(300 if WHOLE else 10))
def test_a_random_program(seed):
    chance = random.Random(seed)
    steps = [(chance.choice(STEPS), chance.randrange(min(3, count)), chance.randrange(count)) for count in range(2, 14)]
    returned = [-1, *(chance.randrange(len(steps)) for _ in range(3))]

    def program(x, y):
        values = [x, y]
        for step, back, other in steps:
            values.append(step(values[-1 - back], values[other]))
        return [values[place] for place in returned]

    def outcome(function):
        torch.manual_seed(seed)
        inputs = [torch.randn(4, 4, requires_grad=seed % 3 > 0), torch.randn(4, 9)[:, 1::2].requires_grad_(seed % 3 > 1)]
        results = function(*inputs)
        tracked = [result for result in results if result.requires_grad]
        leaves = [each for each in inputs if each.requires_grad]
        loss = sum((result * torch.arange(16.0).view(4, 4)).sum() for result in tracked)
        gradients = torch.autograd.grad(loss, leaves, allow_unused=True, materialize_grads=True) if tracked else []
        return (results, gradients), [result.stride() for result in results], sharing([*inputs, *results])

    torch.compiler.reset()
    # This back end runs the same functional graphs op by op. Like gannet it drops a draw that nothing uses.
    with torch._functorch.config.patch(view_replay_for_aliased_outputs=False):
        expected_values, *expected_layouts = outcome(torch.compile(program, backend="aot_eager", fullgraph=True))
    values, *layouts = outcome(torch.compile(program, backend="gannet", fullgraph=True))
    assert_close(values, expected_values, rtol=1e-4, atol=1e-3)
    assert layouts == expected_layouts
