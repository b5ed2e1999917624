"""Small ONNX models, as bytes."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

port = helper.make_tensor_value_info
node = helper.make_node


def model(nodes, inputs, outputs, **constants):
    initializers = [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "test", inputs, outputs, initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10).SerializeToString()


def layer(weight):
    """From `x`, `product` and its ReLU `y`."""
    nodes = [node("MatMul", ["x", "weight"], ["product"]), node("Relu", ["product"], ["y"])]
    outputs = [port(name, TensorProto.FLOAT, ["batch", None]) for name in ("y", "product")]
    return model(nodes, [port("x", TensorProto.FLOAT, ["batch", len(weight)])], outputs, weight=weight)


def identity(dtype, rank):
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return model([node("Identity", ["x"], ["y"])], [port("x", element, [None] * rank)], [port("y", element, [None] * rank)])


def loop():
    """Multiplies `x` by a matrix `rounds` times, at about a millisecond each."""
    matrix = [port(name, TensorProto.FLOAT, [400, 400]) for name in ("x", "y", "before", "after")]
    flags = [port(name, TensorProto.BOOL, []) for name in ("goes_on", "still_goes_on")]
    steps = [node("MatMul", ["before", "weight"], ["after"]), node("Identity", ["goes_on"], ["still_goes_on"])]
    body = helper.make_graph(steps, "body", [port("round", TensorProto.INT64, []), flags[0], matrix[2]], [flags[1], matrix[3]])
    nodes = [node("Loop", ["rounds", "", "x"], ["y"], body=body)]
    return model(nodes, [matrix[0], port("rounds", TensorProto.INT64, [])], [matrix[1]], weight=np.eye(400, dtype=np.float32))
