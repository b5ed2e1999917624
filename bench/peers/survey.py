"""Times the rows of survey.txt in eager gannet and eager PyTorch, in turns, and prints how many times faster gannet is.

Run it from the project's root. It exits 1 if the geometric mean is under 3, or a row under 0.9.
"""

import argparse
import os
import re
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from compare import HERE, Contestant, gannet_command
from timing import Step, seconds_per_call
from torch import Tensor

LEAST_MEAN, LEAST_ROW = 3.0, 0.9
# Those of `gannet-bench --quick`, and long enough for the other side's threads to stop spinning.
WARM_UP_SECONDS, WAKE_SECONDS, BATCH_SECONDS, PAUSE_SECONDS = 0.03, 0.004, 0.02, 0.02
DTYPES = {
    "f32": torch.float32,
    "f64": torch.float64,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "i64": torch.int64,
    "i32": torch.int32,
    "u8": torch.uint8,
    "bool": torch.bool,
}

# Each takes the operands and then the whole numbers.
OPS: dict[str, Callable[..., Tensor]] = {
    "add_scalar": torch.add,
    "and": torch.logical_and,
    "attention": lambda q, k, v, *rest: F.scaled_dot_product_attention(
        q, k, v, *rest[:-1], is_causal=rest[-1] == 1, enable_gqa=q.shape[1] != k.shape[1]
    ),
    "bce_with_logits": F.binary_cross_entropy_with_logits,
    "bilinear": lambda x, side: F.interpolate(x, side, mode="bilinear"),
    "cast": lambda x, model: x.to(model.dtype),
    "cat": lambda *x: torch.cat(x[:-1], x[-1]),
    "conv1d": lambda x, w, stride, padding, groups: F.conv1d(x, w, None, stride, padding, 1, groups),
    "conv2d": lambda x, w, stride, padding, groups: F.conv2d(x, w, None, stride, padding, 1, groups),
    "conv_transpose1d": lambda x, w, stride, padding, groups: F.conv_transpose1d(x, w, None, stride, padding, 0, groups),
    "conv_transpose2d": lambda x, w, stride, padding, groups: F.conv_transpose2d(x, w, None, stride, padding, 0, groups),
    "copy": lambda x: x.clone(memory_format=torch.contiguous_format),
    "dropout": lambda x: F.dropout(x, 0.1),
    "embedding": lambda table, index: F.embedding(index, table),
    "flip": lambda x, *axes: x.flip(axes),
    "floor_div": torch.floor_divide,
    "gather": lambda x, index, axis: x.gather(axis, index),
    "gelu_erf": F.gelu,
    "global_avg_pool": lambda x: F.adaptive_avg_pool2d(x, 1),
    "group_norm": lambda x, gain, bias, groups: F.group_norm(x, groups, gain, bias),
    "hard_swish": F.hardswish,
    "index_add": lambda x, index, source, axis: x.index_add(axis, index, source),
    "index_select": lambda x, index, axis: x.index_select(axis, index),
    "is_nan": torch.isnan,
    "layer_norm": lambda x, gain, bias: F.layer_norm(x, gain.shape, gain, bias),
    "leaky_relu": lambda x: F.leaky_relu(x, 0.1),
    "mask_fill": lambda x, mask: x.masked_fill(mask, 0),
    "mean": lambda x, *axes: x.mean(axes),
    "nearest": F.interpolate,
    "norm": lambda x, *axes: torch.linalg.vector_norm(x, dim=axes),
    "not": torch.logical_not,
    "pad": lambda x, width: F.pad(x, [width] * 4),
    "pad_reflect": lambda x, width: F.pad(x, [width] * 4, "reflect"),
    "permute": lambda x, *axes: x.permute(axes).contiguous(),
    "pow_scalar": torch.pow,
    "rem": torch.remainder,
    "repeat_interleave": lambda x, axis, repeats: x.repeat_interleave(repeats, axis),
    "rms_norm": lambda x, gain: F.rms_norm(x, gain.shape, gain, 1e-5),
    "roll": lambda x, axis, shift: x.roll(shift, axis),
    "scatter": lambda x, index, source, axis: x.scatter(axis, index, source),
    "scatter_add": lambda x, index, source, axis: x.scatter_add(axis, index, source),
    "sort": lambda x, axis: x.sort(axis).values,
    "stack": lambda *x: torch.stack(x[:-1], x[-1]),
    "sum": lambda x, *axes: x.sum(axes),
    "tile": lambda x, *repeats: x.tile(repeats),
    "topk": lambda x, axis, count: x.topk(count, axis).values,
    "variance": lambda x, *axes: x.var(axes, correction=0),
}


def drawn(dtype_name: str, lengths: str, bound: str, view: str) -> Tensor:
    dtype, shape = DTYPES[dtype_name], [int(length) for length in lengths.split(",") if length]
    if dtype.is_floating_point:
        x = torch.empty(shape).uniform_(*((0.1, int(bound)) if bound else (-1, 1)))
    else:
        x = torch.randint(0, 2, shape) if dtype == torch.bool else torch.randint(*((0, int(bound)) if bound else (1, 100)), shape)
    views: dict[str, Callable[[Tensor], Tensor]] = {
        "": lambda x: x,
        "t": lambda x: x.mT,
        "half": lambda x: x[..., : shape[-1] // 2],
        "even": lambda x: x.flatten(0, -2)[:, ::2],
        "last": lambda x: x.contiguous(memory_format=torch.channels_last),
    }
    return views.get(view, lambda x: x.expand(*shape[:-1], int(view)))(x.to(dtype))


def torch_step(row: str) -> Step:
    name, *words = row.split()
    op = OPS.get(name) or getattr(F, name, None) or getattr(torch, name)
    operands = [drawn(*parts) for parts in re.findall(r"(\w+)\[([\d,]*)\]<?(\d*)\.?(\w*)", row)]
    numbers = [int(word) for word in words if re.fullmatch(r"-?\d+", word)]
    if words[-1] != "backward":
        return lambda: op(*operands, *numbers)
    floats = [x.requires_grad_() for x in operands if x.is_floating_point()]
    cotangent = torch.empty(op(*operands, *numbers).shape).uniform_(-1, 1).to(floats[0].dtype)
    return lambda: torch.autograd.grad(op(*operands, *numbers), floats, cotangent)


def measure(row: str, gannet: Contestant, turns: int) -> tuple[float, float, float]:
    """The median seconds of gannet and of PyTorch, and the median of their ratios."""
    step, calls = torch_step(row), 1
    while (estimate := seconds_per_call(step, calls, lambda: None)) * calls < WARM_UP_SECONDS or calls == 1:
        calls *= 2
    pairs = []
    for _ in range(turns):
        time.sleep(PAUSE_SECONDS)
        ours = gannet.turn(row, PAUSE_SECONDS)["gannet-eager"]
        seconds_per_call(step, max(1, round(WAKE_SECONDS / estimate)), lambda: None)
        pairs.append((ours, seconds_per_call(step, max(1, round(BATCH_SECONDS / estimate)), lambda: None)))
    ours, theirs = (statistics.median(side) for side in zip(*pairs))
    return ours, theirs, statistics.median(b / a for a, b in pairs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("pattern", nargs="?", default="", help="keep the rows that match")
    args = parser.parse_args()
    lines = (HERE / "survey.txt").read_text().splitlines()
    rows = [line for line in lines if line and not line.startswith("#") and re.search(args.pattern, line)]
    if not rows:
        parser.error("no row matches")
    torch.set_num_threads(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)
    gannet, leads = Contestant("gannet", [*gannet_command("cpu"), "--quick"], {}), []
    print("| times faster | gannet µs | PyTorch µs | row |\n|---|---|---|---|")
    for row in rows:
        ours, theirs, lead = measure(row, gannet, args.turns)
        leads.append(lead)
        print(f"| {lead:.2f} | {ours * 1e6:.1f} | {theirs * 1e6:.1f} | {row} |", flush=True)
    mean, slow = statistics.geometric_mean(leads), sum(lead < LEAST_ROW for lead in leads)
    print(f"\n{len(rows)} rows: geometric mean {mean:.2f}, lowest {min(leads):.2f}, {slow} under {LEAST_ROW}")
    return int(mean < LEAST_MEAN or slow > 0)


if __name__ == "__main__":
    sys.exit(main())
