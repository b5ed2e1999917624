"""Turns a call of a reference function into a case: its outputs, its derivatives, and their JSON."""

import math
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from draw import PERIOD, either_sign, repeated
from torch import Tensor

Json = dict[str, Any]
# Takes a case's tensors by position and its attributes by name, and gives a tensor or a sequence of them.
Reference = Callable[..., Any]

FLOATS = {"f64": torch.float64, "f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
ALL_FLOATS = tuple(FLOATS)
WIDE_FLOATS = ("f64", "f32")
DTYPES = FLOATS | {"i64": torch.int64, "i32": torch.int32, "i8": torch.int8, "u8": torch.uint8, "bool": torch.bool}
# References compute in f64, so that dtype stands for each of a case's floats in turn.
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()} | {torch.float64: "float"}

# Of a result with more elements, about this many are listed.
MOST_LISTED = 600


def spelled(value: Any) -> Any:
    """`value`, or its name if it is a number that JSON lacks."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def listing(tensor: Tensor, elements: Tensor) -> Json:
    data = elements.tolist()
    if not elements.isfinite().all():
        data = [spelled(value) for value in data]
    return {"dtype": DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data": data}


def as_input(tensor: Tensor | None) -> Json | None:
    if tensor is None:
        return None
    elements = tensor.flatten()
    if len(elements) > PERIOD and torch.equal(repeated(elements[:PERIOD], tensor.shape), tensor):
        elements = elements[:PERIOD]
    return listing(tensor, elements)


def as_result(tensor: Tensor) -> Json:
    # A gradient of zeros can lack storage until it is copied.
    elements = tensor.detach().clone().flatten()
    if len(elements) <= MOST_LISTED:
        return listing(tensor, elements)
    # A step that shared a factor with an axis would never visit some of its positions.
    step = math.ceil(len(elements) / MOST_LISTED)
    while math.gcd(step, len(elements)) > 1:
        step += 1
    return listing(tensor, elements[::step]) | {"step": step}


def gradients(outputs: Sequence[Tensor], weights: Sequence[Tensor], leaves: Sequence[Tensor]) -> Sequence[Tensor]:
    """The gradients of the sum of all `outputs` times their `weights`. They can be differentiated again."""
    total = torch.stack([(output * weight).sum() for output, weight in zip(outputs, weights)]).sum()
    if not total.requires_grad:
        return [torch.zeros_like(leaf) for leaf in leaves]
    return torch.autograd.grad(total, leaves, create_graph=True, materialize_grads=True)


def weights_like(tensor: Tensor) -> Tensor:
    """A cotangent or a tangent. No element is 0, which would hide a wrong derivative."""
    return either_sign(tensor.shape, 0.125, 1).to(tensor.dtype)


def is_float(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.dtype == torch.float64


class Suite:
    """The cases made so far."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.cases: list[Json] = []
        self.counts: Counter[str] = Counter()

    def op(self, name: str, reference: Reference, **settings: Any) -> "Op":
        """Starts on an op. Its inputs depend on no other op's, so a new case changes few of the old ones."""
        torch.manual_seed(zlib.crc32(f"{self.seed} {name} {self.counts[name]}".encode()))
        return Op(self, name, reference, **settings)


@dataclass(frozen=True)
class Op:
    """Adds cases of one op to a suite."""

    suite: Suite
    name: str
    reference: Reference
    floats: Sequence[str] = ALL_FLOATS
    # 0 checks values alone, 1 gradients too, and 2 also Hessian-vector products and forward mode.
    derivatives: int = 2
    # The places of float arguments that are not differentiated.
    constants: Sequence[int] = ()
    # `ulps` and `abs`, in place of the usual tolerance.
    accuracy: Json | None = None
    # The output's dtype, where it is f64 whatever the inputs' is.
    output_dtype: str | None = None

    def but(self, **settings: Any) -> "Op":
        return replace(self, **settings)

    def case(self, *args: Tensor | None, **attrs: Any) -> None:
        """Adds a case with all that the settings ask for."""
        case = self.start(args, attrs)
        varied = [place for place, arg in enumerate(args) if self.derivatives and is_float(arg) and place not in self.constants]
        tracked = [arg if arg is None else arg.clone().requires_grad_(place in varied) for place, arg in enumerate(args)]
        result = self.reference(*tracked, **attrs)
        outputs = [result] if isinstance(result, Tensor) else list(result)
        case["out"] = [as_result(output) for output in outputs]
        if self.output_dtype:
            case["out"][0]["dtype"] = self.output_dtype
        if self.accuracy:
            case |= self.accuracy
        if varied and outputs[0].is_floating_point():
            case |= self.differentiate(outputs[0], tracked, varied)

    def values(self, *args: Tensor | None, **attrs: Any) -> None:
        """Adds a case without derivatives, for points where they are not defined."""
        self.but(derivatives=0).case(*args, **attrs)

    def error(self, *args: Tensor | None, **attrs: Any) -> None:
        """Adds a call that gannet must refuse."""
        self.start(args, attrs)["error"] = True

    def start(self, args: Sequence[Tensor | None], attrs: Json) -> Json:
        self.suite.counts[self.name] += 1
        case: Json = {
            "id": f"{self.name}/{self.suite.counts[self.name]}",
            "op": self.name,
            "attrs": {key: spelled(value) for key, value in attrs.items()},
            "args": [as_input(arg) for arg in args],
        }
        for arg in args:
            if arg is not None and is_float(arg):
                case["floats"] = list(self.floats)
                for name in self.floats:
                    if not ((arg.to(FLOATS[name]).double() == arg) | arg.isnan()).all():
                        raise ValueError(f"{case['id']}: {name} cannot hold an input exactly")
        self.suite.cases.append(case)
        return case

    def differentiate(self, output: Tensor, args: Sequence[Tensor | None], varied: Sequence[int]) -> Json:
        def per_argument(tensors: Sequence[Tensor], write: Callable[[Tensor], Json | None]) -> list[Json | None]:
            by_place = dict(zip(varied, tensors))
            return [write(by_place[place]) if place in by_place else None for place in range(len(args))]

        leaves = [arg for place, arg in enumerate(args) if arg is not None and place in varied]
        cotangent = weights_like(output)
        grads = gradients([output], [cotangent], leaves)
        fields: Json = {"cotangent": as_input(cotangent), "grads": per_argument(grads, as_result)}
        if self.derivatives > 1:
            tangents = [weights_like(leaf) for leaf in leaves]
            fields["tangents"] = per_argument(tangents, as_input)
            fields["hvp"] = per_argument(gradients(grads, tangents, leaves), as_result)
        return fields
