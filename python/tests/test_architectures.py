"""Whole models against eager PyTorch, in training, with their dropout. `-s` prints the errors and gannet's share of the time."""

import copy

import pytest
import torch
import torch.nn.functional as F
from architectures import OTHERS, TWENTY

import gannet

TOLERANCE = 1e-3
NUDGED_RUNS = 100
STEPS = 20
ALWAYS_RUN = ("convnext", "bert")


def logits_of(model, batch):
    result = model(**batch)
    return getattr(result, "logits", result)


def loss_of(logits):
    rows = logits.flatten(0, -2)
    return F.cross_entropy(rows, torch.arange(len(rows)) % rows.shape[1])


def distance(ours, theirs, floor=0.0):
    """The largest error, against the largest value."""
    return ((ours - theirs).abs().max() / max(theirs.abs().max(), floor)).item()


def distances(run, reference):
    """Between two results of `train`."""
    (logits, gradients, losses), (expected_logits, expected_gradients, expected_losses) = run, reference
    assert [each is None for each in gradients] == [each is None for each in expected_gradients]
    pairs = [pair for pair in zip(gradients, expected_gradients) if pair[0] is not None]
    # A gradient that is 0 in exact arithmetic, as of a bias before a norm, is all rounding.
    floor = 1e-3 * max(theirs.abs().max() for _, theirs in pairs)
    return {
        "logits": distance(logits, expected_logits),
        "gradients": max(distance(ours, theirs, floor) for ours, theirs in pairs),
        "losses": max(abs(ours / theirs - 1) for ours, theirs in zip(losses, expected_losses)),
    }


def widened(batch):
    return {name: tensor.double() if tensor.is_floating_point() else tensor for name, tensor in batch.items()}


def nudged(batch, generator):
    def moved(tensor):
        return tensor * (1 + 2**-24 * torch.randn(tensor.shape, generator=generator))

    return {name: moved(tensor) if tensor.is_floating_point() else tensor for name, tensor in batch.items()}


def differently_rounded(model, batches):
    """The same training in f64, and then with inputs whose last bits differ."""
    yield "in f64", copy.deepcopy(model).double(), map(widened, batches)
    generator = torch.Generator().manual_seed(0)
    for _ in range(NUDGED_RUNS):
        yield "on nudged inputs", copy.deepcopy(model), (nudged(batch, generator) for batch in batches)


def train(model, batches):
    """The first step's logits and gradients, and each step's loss."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    losses, first = [], None
    torch.manual_seed(1)
    for batch in batches:
        optimizer.zero_grad()
        logits = logits_of(model, batch)
        loss = loss_of(logits)
        loss.backward()
        first = first or (logits.detach(), [None if each.grad is None else each.grad.clone() for each in model.parameters()])
        optimizer.step()
        losses.append(loss.item())
    return *first, losses


CASES = [pytest.param(build, id=name, marks=[] if name in ALWAYS_RUN else pytest.mark.slow) for name, build in TWENTY.items()]
CASES += [pytest.param(build, id=name, marks=pytest.mark.release) for name, build in OTHERS.items()]


@pytest.mark.parametrize("build", CASES)
def test_it_follows_eager_pytorch(build):
    torch.compiler.reset()
    torch.manual_seed(0)
    eager, make_batch = build()
    # Some layers start at zero, which would hide the gradients beneath them.
    for parameter in eager.parameters():
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.05)
    model, untrained = copy.deepcopy(eager.train()), copy.deepcopy(eager)
    compiled = torch.compile(model, backend="gannet", fullgraph=True)
    batches = [make_batch() for _ in range(STEPS)]

    theirs, ours = train(eager, batches), train(compiled, batches)
    errors = distances(ours, theirs)
    # A rounding can move a ReLU across 0, and then PyTorch's own runs part ways. Ours must follow one of them.
    for name, other_model, other_batches in differently_rounded(untrained, batches):
        if max(errors.values()) < TOLERANCE:
            break
        other = train(other_model, other_batches)
        print(f"PyTorch's run {name} is {max(distances(other, theirs).values()):.1e} from its first.")
        errors = {part: min(error, errors[part]) for part, error in distances(ours, other).items()}
    explanation = sorted((gannet.explain(model, **batches[0]) for _ in range(5)), key=lambda each: each.share)[2]

    model.load_state_dict(eager.state_dict())
    model.eval(), eager.eval()
    with torch.no_grad():
        errors["inference"] = distance(logits_of(compiled, batches[0]), logits_of(eager, batches[0]))
    print(*(f"{name} {error:.1e}" for name, error in errors.items()), explanation)
    assert all(error < TOLERANCE for error in errors.values()), errors
    assert all("generator" in fallback.reason for fallback in explanation.fallbacks), str(explanation)
