"""`gannet.onnx`, which these tests use without PyTorch."""

import gc
import subprocess
import sys
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx_models
import onnxruntime
import pytest
from onnx import TensorProto
from onnx_models import node, port

import gannet
import gannet.onnx as ort

WEIGHT = np.random.default_rng(0).standard_normal((6, 3), np.float32)
X = np.random.default_rng(1).standard_normal((4, 6), np.float32)


@pytest.fixture
def session():
    return ort.InferenceSession(onnx_models.layer(WEIGHT))


def test_changing_the_import_is_enough(tmp_path):
    path = tmp_path / "naïve model.onnx"
    path.write_bytes(onnx_models.layer(WEIGHT))

    def program(ort):
        options = ort.SessionOptions()
        options.intra_op_num_threads = 2
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
        options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
        session = ort.InferenceSession(path, sess_options=options, providers=["CPUExecutionProvider"])
        ports = [(each.name, each.type, each.shape[0]) for each in session.get_inputs() + session.get_outputs()]
        results = session.run(None, {"x": X}) + session.run(["product", "y"], {"x": X.tolist()}, ort.RunOptions())
        return ports, session.get_inputs()[0].shape, session.get_providers(), ort.get_device(), results

    *described, results = program(ort)
    *expected_description, expected = program(onnxruntime)
    assert described == expected_description
    for ours, theirs in zip(results, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5, strict=True)
        assert ours.flags.writeable and ours.flags.c_contiguous


def test_it_does_not_import_pytorch():
    program = "import sys, gannet; gannet.onnx.InferenceSession(sys.stdin.buffer.read()); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], input=onnx_models.layer(WEIGHT), check=True)


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


def misaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


def field_of_records(x):
    records = np.zeros(x.shape, [("flag", "u1"), ("value", x.dtype)])
    records["value"] = x
    return records["value"]


LAYOUTS = [
    np.asfortranarray,
    read_only,
    misaligned,
    field_of_records,
    lambda x: x[::-1, ::-1],
    lambda x: x[::2, 1::3],
    lambda x: x[:0],
    lambda x: np.broadcast_to(x[2], (5, 6)),
    lambda x: x.astype(x.dtype.newbyteorder()),
]


@pytest.mark.parametrize("dtype", "float16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64 bool".split())
def test_every_dtype_in_any_strides(dtype):
    session = ort.InferenceSession(onnx_models.identity(dtype, 2))
    values = (X > 0) if dtype == "bool" else (abs(X) * 40 if dtype.startswith("u") else X * 40).astype(dtype)
    for layout in LAYOUTS:
        x = layout(values)
        (y,) = session.run(None, {"x": x})
        np.testing.assert_array_equal(y, x.astype(dtype), strict=True)
        assert not np.shares_memory(x, y)


def test_an_integer_past_the_limit_is_refused():
    with pytest.raises(gannet.GannetError, match="9223372036854775808"):
        ort.InferenceSession(onnx_models.identity("uint64", 1)).run(None, {"x": np.array([1, 1 << 63], np.uint64)})


def test_a_list_is_not_truncated():
    session = ort.InferenceSession(onnx_models.identity("int64", 1))
    assert session.run(None, {"x": [1, 2.0, 2**53]})[0].tolist() == [1, 2, 2**53]
    with pytest.raises(gannet.GannetError, match="'x' holds numbers that int64"):
        session.run(None, {"x": [1, 2.5]})


def test_booleans_among_other_bytes():
    nodes = [node("Cast", ["x"], ["y"], to=TensorProto.INT32)]
    session = ort.InferenceSession(onnx_models.model(nodes, [port("x", TensorProto.BOOL, [3])], [port("y", TensorProto.INT32, [3])]))
    x = np.array([1, 200, 0, 7, 2], np.uint8).view(bool)[::2]
    assert session.run(None, {"x": x})[0].tolist() == [1, 0, 1]


def test_arrays_cross_without_a_copy():
    session = ort.InferenceSession(onnx_models.identity("float32", 2))
    x = np.ones((2000, 2000), np.float32)[::-1].T
    tracemalloc.start()
    (y,) = session.run(None, {"x": x})
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < x.nbytes // 100 and not y.flags.owndata

    # No copy of this view would fit in memory.
    nodes = [node("Gather", ["x", "first"], ["y"])]
    model = onnx_models.model(nodes, [port("x", TensorProto.FLOAT, [None, 6])], [port("y", TensorProto.FLOAT, [6])], first=0)
    (y,) = ort.InferenceSession(model).run(None, {"x": np.broadcast_to(X[0], (1 << 35, 6))})
    np.testing.assert_array_equal(y, X[0])


def test_outputs_are_the_callers_own_and_inputs_are_let_go():
    ports = [port(name, TensorProto.FLOAT, [4, 6]) for name in ("x", "constant", "a", "b")]
    nodes = [node("Identity", ["stored"], ["constant"]), node("Exp", ["x"], ["a"]), node("Exp", ["x"], ["b"])]
    session = ort.InferenceSession(onnx_models.model(nodes, ports[:1], ports[1:], stored=X))
    x = X.copy()
    constant, a, b = session.run(None, {"x": x})
    constant[:], a[:] = 0, 0
    np.testing.assert_array_equal(session.run(["constant"], {"x": x})[0], X)
    watched = weakref.ref(x)
    del x, session
    gc.collect()
    assert watched() is None
    np.testing.assert_allclose(b, np.exp(X), rtol=1e-6)


def test_threads_share_a_session(session):
    batches = [np.tile(X, (rows, 1)) for rows in range(1, 200)]
    with ThreadPoolExecutor(4) as pool:
        for x, (y,) in zip(batches, pool.map(lambda x: session.run(["product"], {"x": x}), batches)):
            np.testing.assert_allclose(y, x @ WEIGHT, atol=1e-5)


@pytest.mark.parametrize(
    ("names", "feed", "kind", "words"),
    [
        (None, {}, ValueError, "missing.*'x'"),
        (None, {"x": X, "z": X}, ValueError, "no inputs.*'z'"),
        (["z"], {"x": X}, ValueError, "no outputs.*'z'"),
        (None, {"x": X.astype(np.float64)}, gannet.GannetError, "'x' is float64, but the model takes float32"),
        (None, {"x": X.astype(str)}, gannet.GannetError, "'x' is str"),
        (None, {"x": X.T}, gannet.GannetError, r"\[6, 4\], but the model takes"),
        (None, {"x": np.ones((1,) * 9, np.float32)}, gannet.GannetError, "9 axes"),
    ],
)
def test_a_wrong_call_is_named(session, names, feed, kind, words):
    with pytest.raises(kind, match=words):
        session.run(names, feed)


def test_a_wrong_model_is_named(tmp_path):
    with pytest.raises(OSError, match="absent.onnx"):
        ort.InferenceSession(tmp_path / "absent.onnx")
    with pytest.raises(gannet.GannetError):
        ort.InferenceSession(onnx_models.layer(WEIGHT)[:-40])
    with pytest.raises(gannet.GannetError, match="Unheard"):
        ports = [port(name, TensorProto.FLOAT, []) for name in "xy"]
        ort.InferenceSession(onnx_models.model([node("Unheard", ["x"], ["y"])], ports[:1], ports[1:]))
    with pytest.raises(TypeError):
        ort.InferenceSession(3)
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        ort.InferenceSession(onnx_models.layer(WEIGHT), providers=[("CUDAExecutionProvider", {}), "CPUExecutionProvider"])
