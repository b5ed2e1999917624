"""Writes single operators with random attributes, and ONNX Runtime's results, as folders for `gannet check`.

They cover combinations that the standard's own tests leave out. Those that ONNX Runtime refuses are skipped.
"""

import argparse
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

# The operator, its inputs (None for one left out), its attributes, its number of outputs and its opset.
Case = tuple[str, list[np.ndarray | None], dict[str, Any], int, int]
pick, between = random.choice, random.randint


def normal(*shape: int) -> np.ndarray:
    return np.random.normal(size=shape).astype(np.float32)


def several(count: int, low: int, high: int) -> list[int]:
    return [between(low, high) for _ in range(count)]


def maybe(x: np.ndarray) -> np.ndarray | None:
    return x if between(0, 1) else None


def convolution() -> Case:
    op, rank, groups, inputs, outputs = pick(["Conv", "ConvTranspose"]), between(1, 3), between(1, 3), between(1, 3), between(1, 3)
    attributes: dict[str, Any] = {"group": groups, "strides": several(rank, 1, 3), "dilations": several(rank, 1, 2)}
    attributes |= pick([{"pads": several(2 * rank, 0, 3)}] * 3 + [{"auto_pad": pick(["SAME_UPPER", "SAME_LOWER", "VALID"])}])
    channels = (groups * outputs, inputs) if op == "Conv" else (groups * inputs, outputs)
    kernel = several(rank, 3 if op == "ConvTranspose" and "auto_pad" in attributes else 1, 4)
    if op == "ConvTranspose" and "pads" in attributes:
        attributes["output_padding"] = [between(0, stride - 1) for stride in attributes["strides"]]
    x = normal(2, groups * inputs, *several(rank, 7, 10))
    return op, [x, normal(*channels, *kernel) / 4, maybe(normal(groups * outputs))], attributes, 1, 19


def pooling() -> Case:
    op, rank = pick(["MaxPool", "AveragePool", "LpPool"]), between(1, 3)
    kernel, is_dilated = several(rank, 1, 4), between(0, 2) == 0
    attributes = {"kernel_shape": kernel, "strides": several(rank, 1, 3), "pads": [between(0, size - 1) for size in kernel * 2]}
    options = {"ceil_mode": between(0, 1), "dilations": several(rank, 1, 1 + is_dilated)}
    if op == "AveragePool":
        # With all three, ONNX Runtime and the standard's tests disagree.
        options["count_include_pad"] = 0 if is_dilated and options["ceil_mode"] else between(0, 1)
    return op, [normal(2, 3, *several(rank, 7, 10))], attributes | options, between(1, 2) if op == "MaxPool" else 1, 22


def resize() -> Case:
    x, mode = normal(1, 2, *several(2, 3, 9)), pick(["nearest", "linear", "cubic"])
    ways = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "half_pixel_symmetric"]
    attributes = {"mode": mode, "coordinate_transformation_mode": pick(ways), "exclude_outside": int(mode == "cubic" and between(0, 1))}
    attributes["nearest_mode"] = pick(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
    scales = np.array([1, 1, pick([0.5, 2, 4]), pick([0.5, 1, 2, 4])], np.float32)
    if between(0, 5) == 0:
        return "Resize", [x, scales], {"mode": pick(["nearest", "linear"])}, 1, 10
    if mode == "nearest" or between(0, 1):
        return "Resize", [x, None, scales], attributes, 1, 19
    return "Resize", [x, None, None, np.array([1, 2, *several(2, 2, 14)])], attributes, 1, 19


def recurrent() -> Case:
    op, gates = pick([("RNN", 1), ("GRU", 3), ("LSTM", 4)])
    direction = pick(["forward", "reverse", "bidirectional"])
    ways = 1 + (direction == "bidirectional")
    weights = [normal(ways, gates * 3, 4) / 2, normal(ways, gates * 3, 3) / 2, maybe(normal(ways, gates * 6))]
    inputs = [normal(5, 2, 4), *weights, maybe(np.array(several(2, 1, 5), np.int32)), maybe(normal(ways, 2, 3))]
    attributes = {"hidden_size": 3, "direction": direction} | pick([{}, {"clip": 0.7}])
    if op == "LSTM":
        inputs += [maybe(normal(ways, 2, 3)), maybe(normal(ways, 9))]
    attributes |= {"GRU": {"linear_before_reset": between(0, 1)}, "LSTM": {"input_forget": between(0, 1)}}.get(op, {})
    return op, inputs, attributes, 3 if op == "LSTM" else 2, 14


def slicing() -> Case:
    edges = [np.array([pick([-99, -4, -1, 0, 1, 3, 99]) for _ in range(2)]) for _ in range(2)]
    if between(0, 1):
        return "Slice", [normal(4, 5, 3), *edges, np.array([1, -3]), np.array([pick([-2, -1, 1, 3]) for _ in range(2)])], {}, 1, 13
    return "Pad", [normal(6, 7), np.array(several(4, -1, 3))], {"mode": pick(["constant", "reflect", "edge", "wrap"])}, 1, 19


def sampling() -> Case:
    x, corners = normal(2, 3, 6, 7), np.sort(np.random.uniform(-1, 9, (4, 2, 2)), 1).reshape(4, 4).astype(np.float32)
    images = np.array(several(4, 0, 1))
    grid = {"mode": pick(["linear", "nearest", "cubic"]), "padding_mode": pick(["zeros", "border", "reflection"])}
    align = {"output_height": 2, "output_width": 3, "sampling_ratio": between(0, 2), "mode": pick(["avg", "max"])}
    cases: list[Case] = [
        ("GridSample", [x, normal(2, 4, 5, 2)], grid | {"align_corners": between(0, 1)}, 1, 20),
        ("RoiAlign", [x, corners, images], align, 1, pick([10, 16])),
        ("MaxRoiPool", [x, np.column_stack([images, corners]).astype(np.float32)], {"pooled_shape": [2, 3]}, 1, 13),
    ]
    return pick(cases)


def integers() -> Case:
    dtype = pick([np.int8, np.uint8, np.int16, np.int32, np.uint32, np.int64])
    a, b = (np.random.randint(-120, 120, shape).astype(dtype) for shape in ((3, 8), (8,)))
    op = pick(["Add", "Sub", "Mul", "Div", "Mod", "Max", "Less", "BitwiseXor"])
    return op, [a, b | np.array(2, dtype)], {"fmod": between(0, 1)} if op == "Mod" and dtype != np.uint32 else {}, 1, 18


def others() -> Case:
    x, codes = normal(2, 3, 4), np.random.randint(0, 256, (3, 700), np.uint8)
    cases: list[Case] = [
        (pick(["Softmax", "LogSoftmax", "Hardmax"]), [x], {"axis": between(0, 2)}, 1, pick([7, 11, 13])),
        ("DFT", [normal(2, pick([1, 7, 74, 96, 400]), between(1, 2)) / 20], {"inverse": between(0, 1)}, 1, 17),
        ("Det", [normal(3, 5, 5)], {}, 1, 11),
        ("LRN", [normal(2, 6, 3, 3)], {"size": pick([1, 3, 5]), "alpha": 0.5}, 1, 13),
        ("ReverseSequence", [x, np.array(several(3, 1, 2))], {}, 1, 10),
        ("MatMulInteger", [codes, codes.T.copy(), np.array(3, np.uint8), np.array(250, np.uint8)], {}, 1, 10),
        ("CumSum", [x, np.array(between(-3, 2))], {"exclusive": between(0, 1), "reverse": between(0, 1)}, 1, 14),
        ("TopK", [np.round(x), np.array([2])], {"axis": between(0, 2), "largest": between(0, 1)}, 2, 11),
    ]
    return pick(cases)


def write(folder: Path, case: Case, constants: bool) -> None:
    """With `constants`, all inputs but the first are initializers, so that the model can be planned."""
    op, inputs, attributes, count, opset = case
    names, results = ["" if x is None else f"x{index}" for index, x in enumerate(inputs)], [f"y{index}" for index in range(count)]
    given = {name: x for name, x in zip(names, inputs) if x is not None}
    fed = dict(list(given.items())[:1]) if constants else given
    graph = helper.make_graph(
        [helper.make_node(op, names, results, **attributes)],
        op,
        [helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for name, x in fed.items()],
        [helper.make_empty_tensor_value_info(name) for name in results],
        [numpy_helper.from_array(x, name) for name, x in given.items() if name not in fed],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10).SerializeToString()
    try:
        outputs = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"]).run(None, fed)
    except Exception:  # Its errors share no narrower base.
        return
    (folder / "test_data_set_0").mkdir(parents=True, exist_ok=True)
    (folder / "model.onnx").write_bytes(model)
    for side, values in (("input", fed.values()), ("output", outputs)):
        for index, x in enumerate(values):
            (folder / f"test_data_set_0/{side}_{index}.pb").write_bytes(numpy_helper.from_array(x).SerializeToString())


FAMILIES: list[Callable[[], Case]] = [convolution, pooling, resize, recurrent, slicing, sampling, integers, others]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cases", type=int, default=200, help="for each family")
    args = parser.parse_args()
    random.seed(0)
    np.random.seed(0)
    onnxruntime.set_default_logger_severity(4)
    for family in FAMILIES:
        for number in range(args.cases):
            case = family()
            write(args.folder / f"{case[0]}_{number}", case, constants=number % 2 == 0)
