"""Writes the ONNX standard's own operator tests that are in gannet's scope, for `gannet check`."""

import argparse
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.case.test_case import TestCase

# These follow what docs/onnx.md calls unsupported.
DOMAINS = {"", "ai.onnx"}
TEXT_AND_IMAGE_OPERATORS = {"TfIdfVectorizer", "ImageDecoder"}
UNSUPPORTED_TYPES = {"STRING", "COMPLEX64", "COMPLEX128", "FLOAT8E8M0", "FLOAT6E2M3", "FLOAT6E3M2"}

RANDOM_OPERATORS = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
NARROW_INTEGERS = {
    TensorProto.INT2: (-2, 1),
    TensorProto.UINT2: (0, 3),
    TensorProto.INT4: (-8, 7),
    TensorProto.UINT4: (0, 15),
}


def nodes_of(graph: GraphProto) -> Iterator[NodeProto]:
    """Those of its loops and branches too."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from nodes_of(attribute.g)


def as_tensor(value: Any, name: str) -> TensorProto:
    return value if isinstance(value, TensorProto) else numpy_helper.from_array(np.asarray(value), name)


def drops_at_random(node: NodeProto, inputs: dict[str, Any]) -> bool:
    if node.op_type != "Dropout" or len(node.input) < 3:
        return False
    ratio, training = node.input[1:]
    return bool(inputs[training]) and inputs[ratio] != 0


def casts_out_of_range(graph: GraphProto, inputs: dict[str, Any]) -> bool:
    limits = NARROW_INTEGERS.get(graph.output[0].type.tensor_type.elem_type)
    if limits is None or graph.node[0].op_type not in ("Cast", "CastLike"):
        return False
    name = graph.node[0].input[0]
    source = numpy_helper.to_array(as_tensor(inputs[name], name))
    return source.dtype.kind == "f" and bool(source.min() < limits[0] or source.max() > limits[1])


def reason_to_leave_out(graph: GraphProto, first_inputs: Sequence[Any]) -> str | None:
    nodes = list(nodes_of(graph))
    ports = [*graph.input, *graph.output]
    inputs = {port.name: value for port, value in zip(graph.input, first_inputs)}
    if any(node.domain not in DOMAINS for node in nodes):
        return "another domain"
    if any(not port.type.HasField("tensor_type") for port in ports):
        return "a sequence or an optional as the model's own input or output"
    if any(TensorProto.DataType.Name(port.type.tensor_type.elem_type) in UNSUPPORTED_TYPES for port in ports):
        return "an unsupported type"
    if any(node.op_type in TEXT_AND_IMAGE_OPERATORS for node in nodes):
        return "an operator on text or on image files"
    if any(node.op_type in RANDOM_OPERATORS or drops_at_random(node, inputs) for node in nodes):
        return "results that hold NumPy's random numbers"
    if casts_out_of_range(graph, inputs):
        return "a cast of floats to integers that cannot hold them, which the standard leaves undefined"
    return None


def write(test: TestCase, folder: Path) -> None:
    assert test.model is not None and test.data_sets is not None
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(test.model, folder / "model.onnx")
    graph = test.model.graph
    for number, (inputs, outputs) in enumerate(test.data_sets):
        data_set = folder / f"test_data_set_{number}"
        data_set.mkdir(exist_ok=True)
        for side, ports, values in [("input", graph.input, inputs), ("output", graph.output, outputs)]:
            for place, (port, value) in enumerate(zip(ports, values, strict=True)):
                (data_set / f"{side}_{place}.pb").write_bytes(as_tensor(value, port.name).SerializeToString())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder to write into")
    out = parser.parse_args().out

    with warnings.catch_warnings():
        # Some tests overflow or divide by zero on purpose.
        warnings.simplefilter("ignore", RuntimeWarning)
        tests = collect_testcases()
    left_out: Counter[str] = Counter()
    for test in tests:
        assert test.model is not None and test.data_sets is not None
        if reason := reason_to_leave_out(test.model.graph, test.data_sets[0][0]):
            left_out[reason] += 1
        else:
            write(test, out / test.name)
    for reason, count in left_out.most_common():
        print(f"left out {count} with {reason}")
    print(f"wrote {len(tests) - left_out.total()} of {len(tests)} tests")


if __name__ == "__main__":
    main()
