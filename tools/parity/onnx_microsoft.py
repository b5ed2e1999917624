"""Writes operators of `com.microsoft` and quantised graphs, with ONNX Runtime's results, as folders for `gannet check`."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from onnx import helper
from onnx_operators import Case, between, maybe, normal, pick, save, several, start, write

Inputs = list[np.ndarray | None]


def case(op: str, inputs: Inputs, attributes: dict[str, Any], outputs: int = 1) -> Case:
    return f"com.microsoft.{op}", inputs, attributes, outputs, 21


def codes(dtype: Any, *shape: int) -> np.ndarray:
    limits = ml_dtypes.iinfo(dtype)
    return np.array(np.random.randint(limits.min, limits.max + 1, shape)).astype(dtype)


def scales(*shape: int) -> np.ndarray:
    return np.array(np.random.uniform(0.005, 0.02, shape), np.float32)


def integers(*values: Any) -> np.ndarray:
    return np.array(values, np.int32)


def key_mask(keys: int) -> np.ndarray | None:
    ends = several(2, 2, keys)
    flags = (np.arange(keys) < np.array(ends)[:, None]).astype(np.int32)
    masks: Inputs = [None, integers(*ends), flags, integers(*ends, 0, 0)]
    return pick(masks)


def attention() -> Case:
    past, widths = pick([0, 3]), pick([[8, 8, 8], [8, 8, 4]])
    attributes: dict[str, Any] = {"num_heads": 2, "unidirectional": between(0, 1)} | pick([{}, {"scale": 0.3}])
    earlier, mask = normal(2, 2, 2, past, 4) if past else None, key_mask(5 + past)
    if between(0, 2) == 0:
        columns, kind = pick([(), (24,)]), pick([np.int8, np.uint8])
        quantized: Inputs = [codes(np.uint8, 2, 5, 8), codes(kind, 8, 24), normal(24), scales(), scales(*columns) / 4, mask]
        return case("QAttention", [*quantized, codes(np.uint8), codes(kind, *columns), earlier], attributes, 1 + bool(past))
    bias = None if past else maybe(normal(pick([1, 2]), 2, 5, 5))
    inputs = [normal(2, 5, 8), normal(8, sum(widths)) / 3, normal(sum(widths)), mask, earlier, bias]
    return case("Attention", inputs, attributes | {"qkv_hidden_sizes": widths}, 1 + bool(past))


def multi_head() -> Case:
    past, keys, by_head = pick([0, 0, 3]), pick([5, 5, 7]), between(0, 3) == 0
    k, v = (normal(2, 2, keys, 4), normal(2, 2, keys, 4)) if by_head else (normal(2, keys, 8), normal(2, keys, 8))
    earlier: Inputs = [normal(2, 2, past, 4), normal(2, 2, past, 4)] if past and not by_head else []
    total = keys + (past if earlier else 0)
    inputs = [normal(2, 5, 8), k, v, maybe(normal(24)), key_mask(total), maybe(normal(2, 2, 5, total)), *earlier]
    return case("MultiHeadAttention", inputs, {"num_heads": 2, "unidirectional": between(0, keys == 5)}, 3 if earlier else 1)


def grouped() -> Case:
    batch, count, past = pick([(2, 4, 0), (2, 1, 5), (1, 3, 5)])
    total, rotates = count + past, between(0, 1)
    qkv: Inputs = pick([[normal(batch, count, 128), None, None], [normal(batch, count, width) for width in (64, 32, 32)]])
    earlier: Inputs = [normal(batch, 2, past, 16), normal(batch, 2, past, 16)] if past else [None, None]
    angles = normal(12, 8)
    tables: Inputs = [np.cos(angles), np.sin(angles)] if rotates else [None, None]
    attributes: dict[str, Any] = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": rotates, "rotary_interleaved": between(0, 1)}
    attributes |= pick([{}, {"local_window_size": 2}, {"softcap": 1.5}, {"smooth_softmax": 1}, {"scale": 0.4}])
    extras: Inputs = pick([[], [], [None, normal(batch, 4, count, total)], [None, None, normal(4)]])
    inputs = [*qkv, *earlier, integers(*[total - 1] * batch), np.array(total, np.int32), *tables, *extras]
    return case("GroupQueryAttention", inputs, attributes, 3)


def rotary() -> Case:
    turned = pick([8, 4])
    angles, places = normal(9, turned // 2), pick([np.array([2]), np.random.randint(0, 9, (2, 3))])
    attributes = {"interleaved": between(0, 1)} | ({"num_heads": 2, "rotary_embedding_dim": turned} if turned < 8 else {})
    return case("RotaryEmbedding", [pick([normal(2, 3, 16), normal(2, 2, 3, 8)]), places, np.cos(angles), np.sin(angles)], attributes)


def fused() -> Case:
    x, row, tokens = normal(2, 3, 8), normal(8), np.random.randint(0, 6, (2, 3), np.int32)
    flags = {name: between(0, 1) for name in ("transA", "transB", "transBatchA", "transBatchB")}
    activation = pick([("Relu", []), ("Tanh", []), ("LeakyRelu", [0.2]), ("Clip", [-0.5, 0.7]), ("HardSigmoid", [0.3, 0.4])])
    settings = {"activation": activation[0]} | ({"activation_params": activation[1]} if activation[1] else {})
    mask, tables = integers([1, 1, 0], [1, 1, 1]), [(6, 8), (5, 8), (6, 8), (8,), (8,)]
    quantized: Inputs = [tokens, tokens, *(codes(np.uint8, *shape) for shape in tables), mask]
    cases = [
        case(pick(["Gelu", "FastGelu", "QuickGelu"]), [x], {}),
        case(pick(["BiasGelu", "FastGelu"]), [x, row], {}),
        case("FusedMatMul", [normal(4, 4, 4), normal(4, 4, 4)], flags | {"alpha": 0.5}),
        case("FusedGemm", [x[0], normal(5, 8), normal(5)], {"transB": 1, "activation": "LeakyRelu", "activation_alpha": 0.3}),
        case("FusedConv", [normal(1, 2, 5, 5), normal(3, 2, 3, 3), normal(3), maybe(normal(1, 3, 3, 3))], settings),
        case("EmbedLayerNormalization", [tokens, tokens, *(normal(*shape) for shape in tables), mask, maybe(tokens % 3)], {}, 3),
        case("QEmbedLayerNormalization", [*quantized, *(scales() for _ in tables), *(codes(np.uint8) for _ in tables)], {}, 2),
    ]
    return pick(cases)


def blocks() -> Case:
    bits, block, terms, outputs = pick([2, 4, 4, 8]), pick([16, 32, 128]), pick([48, 256, 300]), pick([5, 48])
    count = -(-terms // block)
    zeros = maybe(codes(np.uint8, outputs, -(-count * bits // 8)))
    if between(0, 3) == 0:
        kind = pick([ml_dtypes.int4, ml_dtypes.uint4, np.uint8])
        data, own = (codes(kind, 6, 32), codes(kind, 6, 2)) if kind == np.uint8 else (codes(kind, 6, 64), codes(kind, 6, 4))
        return case("GatherBlockQuantized", [data, np.array([[1, 5], [0, 1]]), scales(6, 4), maybe(own)], {"block_size": 16})
    weights: Inputs = [codes(np.uint8, outputs, count, block * bits // 8), scales(outputs, count) / (1 << bits), zeros, None]
    attributes = {"K": terms, "N": outputs, "bits": bits, "block_size": block}
    return case("MatMulNBits", [normal(pick([1, 7]), terms), *weights, maybe(normal(outputs))], attributes)


def products() -> Case:
    kind, columns = pick([np.int8, np.uint8]), pick([(), (20,)])
    a, b, zeros = codes(np.uint8, 2, 3, 70), codes(kind, 70, 20), codes(kind, *columns)
    first, result = [a[0], scales(), codes(np.uint8)], [scales() * 40, codes(np.uint8)]
    rank = between(1, 3)
    groups, size = pick([(1, 4), (1, 4), (4, 1), (2, 2)])
    windows = {"group": groups, "strides": several(rank, 1, 2), "dilations": several(rank, 1, 2), "pads": several(2 * rank, 0, 2)}
    image, kernel = codes(np.uint8, 2, 4, *several(rank, 6, 8)), codes(kind, 4, size, *several(rank, 1, 3))
    cases: list[Case] = [
        case("DynamicQuantizeMatMul", [normal(2, 3, 70), b, scales(*columns), zeros, maybe(normal(20))], {}),
        case("MatMulIntegerToFloat", [a, b, scales(), scales(*columns), codes(np.uint8), zeros, maybe(normal(20))], {}),
        case("QGemm", [*first, b.T.copy(), scales(*columns), zeros, integers(*range(20)), *pick([[], result])], {"transB": 1}),
        ("MatMulInteger", [a, b, codes(np.uint8), zeros], {}, 1, 21),
        ("QLinearMatMul", [*first, b, scales(*columns), zeros, *result], {}, 1, 21),
        ("ConvInteger", [image, kernel, codes(np.uint8), codes(kind)], windows, 1, 21),
        ("QLinearConv", [image, *first[1:], kernel, scales(4), np.zeros(4, kind), *result, integers(9, -700, 0, 55)], windows, 1, 21),
    ]
    return pick(cases)


def on_bytes() -> Case:
    kind = pick([np.int8, np.uint8])

    def typed(*shape: int) -> Inputs:
        return [codes(kind, *shape), scales(), codes(kind)]

    result = typed()[1:]
    pool = {"channels_last": between(0, 1)}
    cases = [
        case(pick(["QLinearAdd", "QLinearMul"]), [*typed(2, 5), *typed(5), *result], {}),
        case(pick(["QLinearSigmoid", "QLinearLeakyRelu"]), [*typed(2, 5), *result], {}),
        case("QLinearSoftmax", [*typed(2, 3, 2), np.array(1 / 256, np.float32), codes(kind)], {"axis": 1, "opset": pick([11, 13])}),
        case("QLinearGlobalAveragePool", [*typed(1, 3, 3, 3), *result], pool),
        case("QLinearAveragePool", [*typed(1, 3, 3, 3), *result], pool | {"kernel_shape": [2, 2]}),
        case("QLinearWhere", [normal(2, 5) > 0, *typed(2, 5), *typed(2, 5), *result], {}),
        case("QLinearConcat", [*result, *typed(2, 5), *typed(2, 3)], {"axis": 1}),
    ]
    return pick(cases)


def pairs() -> tuple[list[Any], dict[str, np.ndarray], dict[str, np.ndarray]]:
    """A float operator between `DequantizeLinear`s, as the static quantiser writes it: its nodes, inputs and initializers."""
    op, kind, own = pick(["MatMul", "Gemm", "Conv", "Gather", "blocks"]), pick([np.int8, np.uint8]), pick([np.int8, np.uint8])
    x, shape, axis = {"Conv": ((2, 3, 6, 6), (5, 3, 3, 3), 0), "Gemm": ((4, 40), (5, 40), 0)}.get(op, ((2, 4, 40), (40, 5), 1))
    sizes: tuple[int, ...] = () if op == "Gather" else pick([(), (5,)])
    spread: dict[str, Any]
    spread = {"axis": axis}
    if op == "blocks":
        kind, sizes, spread = pick([ml_dtypes.int4, ml_dtypes.uint4]), (3, 5), {"axis": 0, "block_size": 16}
    stored = {"w": codes(kind, *shape), "w_scale": scales(*sizes)} | pick([{}, {"w_zero": codes(kind, *sizes)}])
    nodes = [helper.make_node("DequantizeLinear", list(stored), ["weight"], **spread)]
    if op == "Gather":
        return [*nodes, helper.make_node(op, ["weight", "x"], ["y"])], {"x": np.array([3, -1])}, stored
    if op == "blocks":
        return [*nodes, helper.make_node("MatMul", ["x", "weight"], ["y"])], {"x": normal(*x)}, stored
    stored |= {"scale": scales(), "zero": codes(own)} | ({} if op == "MatMul" else {"bias": normal(5)})
    attributes: dict[str, Any] = {"pads": [1, 0, 1, 2]} if op == "Conv" else {"transB": 1} if op == "Gemm" else {}
    nodes.append(helper.make_node("DequantizeLinear", ["x", "scale", "zero"], ["floats"]))
    nodes.append(helper.make_node(op, ["floats", "weight", *(["bias"] if "bias" in stored else [])], ["y"], **attributes))
    return nodes, {"x": codes(own, *x)}, stored


FAMILIES: list[Callable[[], Case]] = [attention, multi_head, grouped, rotary, fused, blocks, products, on_bytes]

if __name__ == "__main__":
    args = start(__doc__)
    for number in range(args.cases):
        for family in FAMILIES:
            drawn = family()
            name = drawn[0].rpartition(".")[2]
            if name == "GatherBlockQuantized":
                node = helper.make_node(name, ["data", "x", "scales", "zeros"], ["y"], domain="com.microsoft", **drawn[2])
                given = {key: x for key, x in zip(node.input, drawn[1]) if x is not None}
                del node.input[len(given) :]
                save(args.folder / f"{name}_{number}", [node], {"x": given.pop("x")}, given, ["y"], 21)
            else:
                write(args.folder / f"{name}_{number}", drawn, constants=number % 2 == 0)
        save(args.folder / f"pairs_{number}", *pairs(), ["y"], 21)
