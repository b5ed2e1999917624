"""Runs PyTorch's own OpInfo samples through torch.compile with gannet, and compares values and gradients with eager code.

It runs every op that has samples, since most decompose into lowered ones. A whole run in float32 also fails if a lowered
operator never ran in gannet.
"""

import argparse
import itertools
import logging
import multiprocessing
import os
import sys
import warnings
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo
from torch.utils._pytree import tree_leaves

import gannet
from gannet._encoding import LOWERED, Encoder, table_name

OPS = {op.full_name: op for op in op_db}
# Relative and absolute. For float32 they are those of PyTorch's tests of its own compiler.
TOLERANCES = {torch.float32: (1.3e-5, 1.5e-5), torch.float64: (1e-7, 1e-7), torch.bfloat16: (2e-2, 2e-2), torch.float16: (3e-3, 3e-3)}
SAMPLED_OPS, SAMPLES_OF_EACH = slice(0, None, 7), 2
UNINITIALISED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
# No sample in float32 reaches these, so test_backend.py has them.
WITHOUT_SAMPLES = {"div.Scalar_mode", "fmod.Scalar", "remainder.Scalar_Tensor", "bitwise_xor.Tensor"}
WITHOUT_SAMPLES |= {f"bitwise_{name}.Scalar" for name in ("and", "or", "xor")}
ONE_ELEMENT = "over rows of one element the gain's gradient is 0, which gannet gives; PyTorch gives up to 2e-4 of rounding"
# The samples that may differ, each with the cause.
EXCEPTIONS = dict.fromkeys([("native_layer_norm", 8), ("native_layer_norm", 10), ("nn.functional.layer_norm", 2)], ONE_ELEMENT)
PLANNED = set()


@dataclass
class Outcome:
    name: str
    samples: int = 0
    with_gradients: int = 0
    # Samples on which eager code fails.
    unchecked: int = 0
    failures: dict = field(default_factory=dict)
    planned: set = field(default_factory=set)
    refused: Counter = field(default_factory=Counter)


def note_planned_operators():
    encode = Encoder.program

    def program(self, inputs, nodes, outputs):
        if outputs:
            PLANNED.update(table_name(node.target) for node in nodes)
        return encode(self, inputs, nodes, outputs)

    Encoder.program = program


def assert_close(ours, theirs, op):
    if not isinstance(theirs, torch.Tensor):
        assert ours == theirs or (ours != ours and theirs != theirs), f"{ours} is not {theirs}"
        return
    relative, absolute = TOLERANCES.get(theirs.real.dtype, (0, 0))
    # A sum's rounding grows with its terms, however near 0 it ends.
    if absolute and theirs.numel() and theirs.layout == torch.strided and not isinstance(op, UnaryUfuncInfo | BinaryUfuncInfo):
        absolute *= max(1.0, theirs.detach().abs().nan_to_num(0, 0, 0).max().item() / 2)
    torch.testing.assert_close(ours, theirs, rtol=relative, atol=absolute, equal_nan=True)


def with_gradients(function, sample):
    """The results, and the gradients of a fixed random weighting of them."""
    torch.manual_seed(0)
    results = function(sample.input, sample.args, sample.kwargs)
    tracked = [each for each in tree_leaves(sample.output_process_fn_grad(results)) if getattr(each, "requires_grad", False)]
    inputs = [each for each in tree_leaves((sample.input, sample.args, sample.kwargs)) if getattr(each, "requires_grad", False)]
    if not tracked or not inputs:
        return tree_leaves(results), []
    weights = [torch.randn(each.shape, dtype=each.dtype) for each in tracked]
    gradients = torch.autograd.grad(tracked, inputs, weights, allow_unused=True, materialize_grads=True)
    return tree_leaves(results), list(gradients)


def copied(results):
    """Alone, a view or a constant would be made by PyTorch."""
    if isinstance(results, list | tuple):
        return [copied(each) for each in results]
    return results.clone() if isinstance(results, torch.Tensor) else results


def check_sample(op, sample, outcome):
    method = op.get_op()

    def function(first, args, kwargs):
        results = copied(method(first, *args, **kwargs))
        return results.zero_() if op.name in UNINITIALISED else results

    try:
        expected = with_gradients(function, sample)
    except Exception:
        outcome.unchecked += 1
        return
    torch.compiler.reset()
    explanation = gannet.Explanation()
    token = gannet._explain.RECORDING.set(explanation)
    try:
        found = with_gradients(torch.compile(function, backend="gannet", dynamic=False), sample)
    finally:
        gannet._explain.RECORDING.reset(token)
    outcome.samples += 1
    outcome.with_gradients += bool(expected[1])
    outcome.refused.update((table_name(each.operator), each.reason) for each in explanation.fallbacks)
    for kind, ours, theirs in zip(("a value", "a gradient"), found, expected):
        for pair in zip(ours, theirs, strict=True):
            try:
                assert_close(*pair, op)
            except AssertionError as error:
                raise AssertionError(f"{kind}: {error}") from None


def check_op(job):
    name, dtype, most = job
    op, outcome = OPS[name], Outcome(name)
    PLANNED.clear()
    is_tracked = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    torch.manual_seed(0)
    samples = list(op.sample_inputs("cpu", dtype, requires_grad=is_tracked))
    for number, sample in itertools.islice(enumerate(samples), 0, None, max(1, len(samples) // most) if most else 1):
        try:
            check_sample(op, sample, outcome)
        except Exception as error:
            outcome.failures[number] = " ".join(str(error).split())[:300]
    outcome.planned = set(PLANNED)
    return outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", action="store_true", help="a fixed few samples of a fixed few ops")
    parser.add_argument("--most", type=int, help="about this many samples of each op")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("ops", nargs="*", metavar="OP")
    args = parser.parse_args()
    dtype = getattr(torch, args.dtype)
    names = [name for name in args.ops or OPS if dtype in OPS[name].supported_dtypes("cpu")]
    if args.sample:
        names, args.most = names[SAMPLED_OPS], SAMPLES_OF_EACH

    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)
    note_planned_operators()
    total, failed = Outcome("all"), []
    with multiprocessing.get_context("fork").Pool(os.cpu_count()) as pool:
        for outcome in pool.imap_unordered(check_op, [(name, dtype, args.most) for name in names]):
            total.samples += outcome.samples
            total.with_gradients += outcome.with_gradients
            total.planned |= outcome.planned
            total.refused += outcome.refused
            total.unchecked += outcome.unchecked
            if outcome.unchecked:
                print(f"eager PyTorch fails on {outcome.unchecked} samples of {outcome.name}")
            for number, failure in outcome.failures.items():
                name, cause = f"{outcome.name}, sample {number}", EXCEPTIONS.get((outcome.name, number))
                print(f"excepted {name}: {cause}" if cause else f"FAILED {name}: {failure}", flush=True)
                if not cause:
                    failed.append(name)

    for (operator, reason), count in sorted(total.refused.items()):
        if operator in LOWERED and "complex" not in reason:
            print(f"left to PyTorch in {count} samples: {operator}: {reason}")
    if not args.ops and not args.most and dtype == torch.float32:
        failed += [f"{operator} never ran in gannet" for operator in sorted(LOWERED - total.planned - WITHOUT_SAMPLES)]
    print(f"{len(names)} ops and {total.samples} samples, {total.with_gradients} with gradients")
    print(f"{len(total.planned)} of {len(LOWERED)} lowered operators ran; {len(failed)} failures", *failed[-20:], sep="\n")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
