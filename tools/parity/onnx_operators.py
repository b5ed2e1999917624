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
from onnx import NodeProto, helper, numpy_helper

# The operator, its inputs (None for one left out), its attributes, its number of outputs and its opset.
Case = tuple[str, list[np.ndarray | None], dict[str, Any], int, int]
Arrays = dict[str, np.ndarray]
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


def fraction() -> float:
    """Most of these round in f32, which decides on which side of a whole number a position falls."""
    return between(1, 15) / between(1, 12)


def resize_by_any_scale() -> Case:
    x, mode = normal(1, 1, *several(2, 4, 40)), pick(["nearest"] * 4 + ["linear", "cubic"])
    scales = np.array([1, 1, max(fraction(), 0.25), max(fraction(), 0.25)], np.float32)
    if mode != "cubic" and between(0, 7) == 0:
        op, scales, opset = pick([("Resize", scales, 10), ("Upsample", scales.clip(1), 9)])
        return op, [x, scales], {"mode": mode}, 1, opset
    ways = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "half_pixel_symmetric", "tf_crop_and_resize"]
    way = pick(ways + ["tf_half_pixel_for_nn"] * (mode == "nearest"))
    attributes: dict[str, Any] = {"mode": mode, "coordinate_transformation_mode": way, "extrapolation_value": 9.0}
    attributes["nearest_mode"] = pick(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
    if mode != "nearest":
        # Near zero, the rounding of ONNX Runtime's weights would exceed the tolerance.
        x += 10
    sizes = np.array(several(2, 2, 60))
    if way == "tf_crop_and_resize":
        # ONNX Runtime does not crop an axis that keeps its length.
        sizes += sizes == x.shape[2:]
        region = np.array([0, 0, *several(2, -2, 4), 10, 10, *several(2, 6, 12)], np.float32) / 10
        return "Resize", [x, region, None, np.array([1, 1, *sizes])], attributes, 1, 19
    if between(0, 1):
        return "Resize", [x, None, scales], attributes, 1, 19
    attributes |= {"axes": [2, 3], "keep_aspect_ratio_policy": pick(["stretch", "stretch", "not_larger", "not_smaller"])}
    return "Resize", [x, None, None, sizes], attributes, 1, 19


def tenths(*shape: int, low: int, high: int) -> np.ndarray:
    return np.array(np.random.randint(low, high + 1, shape) / 10, np.float32)


def positions_from_floats() -> Case:
    """Round numbers, which land on the edges between cells or within a rounding error of them."""
    x, images = normal(2, 2, pick([5, 6, 10, 11]), pick([5, 6, 10, 11])), np.array(several(6, 0, 1))
    corners = np.sort(np.random.randint(-2, 12, (6, 2, 2)), 1).reshape(6, 4).astype(np.float32) * 10
    grid = {"mode": "nearest", "padding_mode": pick(["zeros", "border", "reflection"]), "align_corners": between(0, 1)}
    align = {"output_height": between(1, 3), "output_width": between(1, 3), "sampling_ratio": pick([0, 0, 2])}
    scale = {"spatial_scale": pick([0.1, 0.05, 0.15, 1 / 30])}
    boxes, scores = tenths(1, 12, 4, low=0, high=6), tenths(1, 2, 12, low=0, high=9)
    scores[0, 0, 0] = -np.inf
    limits: list[np.ndarray | None] = [np.array([9]), tenths(1, low=1, high=6), maybe(tenths(1, low=0, high=5))]
    start, step = tenths(low=-9, high=9), pick([-1, 1]) * tenths(low=1, high=7)
    ends = [np.array(value, np.float32) for value in (start, round(float(start + between(0, 30) * step), 1), step)]
    mel = [between(4, 40), pick([64, 400, 512]), pick([8000, 16000])]
    cases: list[Case] = [
        ("GridSample", [x, tenths(2, 6, 6, 2, low=-30, high=30)], grid, 1, 20),
        ("RoiAlign", [x + 10, corners, images], align | scale, 1, pick([10, 16])),
        ("MaxRoiPool", [x, np.column_stack([images, corners]).astype(np.float32)], {"pooled_shape": several(2, 1, 7)} | scale, 1, 13),
        ("NonMaxSuppression", [boxes, scores, *limits], {"center_point_box": between(0, 1)}, 1, 11),
        ("Range", [*ends], {}, 1, 11),
        ("OneHot", [np.round(normal(6) * 4), np.array(5.7, np.float32), normal(2)], {}, 1, 11),
        ("MelWeightMatrix", [*map(np.array, mel), np.array(pick([0, 20]), np.float32), np.array(3800, np.float32)], {}, 1, 17),
    ]
    return pick(cases)


def integers_from_floats() -> Case:
    """Results that are whole or halves in exact arithmetic, where one rounding error would change them by one."""
    dtype, count = pick([np.int32, np.int64]), between(1, 110)
    equal = np.repeat(np.random.randint(-50, 50, (40, 1)), count, 1).astype(dtype)
    bases, halves = np.arange(1, 30).astype(dtype), tenths(200, low=-300, high=300) / 2
    cases: list[Case] = [
        ("ReduceMean", [equal], {"axes": [1]}, 1, 13),
        ("ReduceL2", [equal[:, : pick([1, 4, 9, 25, 49])]], {"axes": [1]}, 1, 13),
        ("Pow", [bases, pick([np.array(between(1, 6), np.float32), np.full(29, between(1, 6), np.float32)])], {}, 1, 15),
        ("Pow", [bases**2, np.full(29, 0.5, np.float32)], {}, 1, 15),
        ("QuantizeLinear", [halves, tenths(low=1, high=7), np.array(128, np.uint8)], {}, 1, 19),
        ("DynamicQuantizeLinear", [halves], {}, 3, 11),
        ("Mod", [halves, tenths(low=1, high=7)], {"fmod": 1}, 1, 13),
    ]
    return pick(cases)


def half_norms() -> Case:
    """Their squares and sums are beyond f16."""
    x, axis = (normal(2, 4, 3, 200) * pick([1, 400, 9000])).astype(np.float16), between(0, 3)
    gain, bias = (normal(*x.shape[axis:]).astype(np.float16) for _ in range(2))
    row, channel = normal(200).astype(np.float16), normal(4).astype(np.float16)
    cases: list[Case] = [
        ("LayerNormalization", [x, gain, bias], {"axis": axis}, 1, 17),
        ("RMSNormalization", [x, gain], {"axis": axis}, 1, 23),
        ("SimplifiedLayerNormalization", [x, gain], {"axis": axis}, between(1, 2), 14),
        ("com.microsoft.SkipSimplifiedLayerNormalization", [x[0], x[1] / 4, row, maybe(row)], {}, 1, 14),
        ("com.microsoft.SkipLayerNormalization", [x[0], x[1] / 4, row, maybe(row), maybe(row)], {}, 1, 14),
        ("InstanceNormalization", [x, channel, channel], {}, 1, 14),
        ("GroupNormalization", [x, channel, channel], {"num_groups": 2}, 1, 21),
        ("LpNormalization", [x], {"axis": axis, "p": between(1, 2)}, 1, 14),
        ("MeanVarianceNormalization", [x], {}, 1, 13),
        ("LRN", [x], {"size": 3}, 1, 13),
    ]
    return pick(cases)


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
    domain, _, op = op.rpartition(".")
    nodes = [helper.make_node(op, names, results, domain=domain, **attributes)]
    save(folder, nodes, fed, {name: x for name, x in given.items() if name not in fed}, results, opset)


def save(folder: Path, nodes: list[NodeProto], fed: Arrays, stored: Arrays, results: list[str], opset: int) -> None:
    """Writes a model with the inputs `fed` and the initializers `stored`, and what ONNX Runtime makes of its nodes."""
    graph = helper.make_graph(
        nodes,
        folder.name,
        [helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for name, x in fed.items()],
        [helper.make_empty_tensor_value_info(name) for name in results],
        [numpy_helper.from_array(x, name) for name, x in stored.items()],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        outputs = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"]).run(None, fed)
    except Exception:  # Its errors share no narrower base.
        return
    (folder / "test_data_set_0").mkdir(parents=True, exist_ok=True)
    (folder / "model.onnx").write_bytes(model)
    for side, values in (("input", fed.values()), ("output", outputs)):
        for index, x in enumerate(values):
            (folder / f"test_data_set_0/{side}_{index}.pb").write_bytes(numpy_helper.from_array(x).SerializeToString())


def start(description: str) -> argparse.Namespace:
    """Reads the command line, seeds the draws and quietens ONNX Runtime."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cases", type=int, default=200, help="for each family")
    random.seed(0)
    np.random.seed(0)
    onnxruntime.set_default_logger_severity(4)
    return parser.parse_args()


FAMILIES: list[Callable[[], Case]] = [convolution, pooling, resize, recurrent, slicing, sampling, integers, others]
FAMILIES += [resize_by_any_scale, positions_from_floats, integers_from_floats, half_norms]

if __name__ == "__main__":
    args = start(__doc__)
    for family in FAMILIES:
        for number in range(args.cases):
            case = family()
            write(args.folder / f"{family.__name__}_{case[0]}_{number}", case, constants=number % 2 == 0)
