"""ONNX models with the interface of ONNX Runtime: `import gannet.onnx as ort`. It needs no PyTorch."""

import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gannet import _native
from gannet._errors import GannetError

__all__ = [
    "ExecutionMode",
    "GraphOptimizationLevel",
    "InferenceSession",
    "NodeArg",
    "RunOptions",
    "SessionOptions",
    "get_available_providers",
    "get_device",
]

_PROVIDER = "CPUExecutionProvider"
# ONNX's element types whose names NumPy spells otherwise.
_NUMPY_NAMES = {"float": "float32", "double": "float64"}
# Types that NumPy has and gannet holds in another.
_CARRIERS = {"int16": "int32", "uint16": "int32", "uint32": "int64", "uint64": "int64"}
_NATIVE = {"float16", "float32", "float64", "int8", "int32", "int64", "uint8", "bool"}


class GraphOptimizationLevel(IntEnum):
    """Accepted and ignored: gannet always optimises."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    """Accepted and ignored."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class SessionOptions:
    """Only `intra_op_num_threads` has an effect. Other settings of ONNX Runtime can be set, and are ignored."""

    intra_op_num_threads: int = 0
    """With 0, as many as PyTorch has if it is imported, and else one for each core."""
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    log_severity_level: int = -1

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Accepted and ignored."""


class RunOptions:
    """Accepted and ignored."""

    log_severity_level: int = -1


@dataclass(frozen=True)
class NodeArg:
    """An input or an output. A length is a number, a name, or `None` if it is free."""

    name: str
    type: str
    shape: list[int | str | None]


def get_available_providers() -> list[str]:
    return [_PROVIDER]


def get_device() -> str:
    return "CPU"


class InferenceSession:
    """A model, from a path or from the bytes of a file. Threads can share it."""

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Sequence[str | tuple[str, Mapping[Any, Any]]] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        **ignored: Any,
    ) -> None:
        for provider in providers or []:
            name = provider if isinstance(provider, str) else provider[0]
            if name != _PROVIDER:
                warnings.warn(f"gannet has no {name}, and runs the model on the CPU", stacklevel=2)
        self._threads = sess_options.intra_op_num_threads if sess_options else 0
        if self._threads < 0:
            raise ValueError(f"intra_op_num_threads is {self._threads}, not 0 or more")
        self._model = _native.Model(path_or_bytes, self._threads, _pytorch_threads())
        self._input_types = {name: _numpy_name(element) for name, element, _ in self._model.inputs()}
        self._outputs = [(name, _numpy_name(element)) for name, element, _ in self._model.outputs()]
        self._output_places = {name: place for place, (name, _) in enumerate(self._outputs)}

    def get_inputs(self) -> list[NodeArg]:
        return [NodeArg(name, f"tensor({element})", shape or []) for name, element, shape in self._model.inputs()]

    def get_outputs(self) -> list[NodeArg]:
        return [NodeArg(name, f"tensor({element})", shape or []) for name, element, shape in self._model.outputs()]

    def get_providers(self) -> list[str]:
        return [_PROVIDER]

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[NDArray[Any]]:
        """The named outputs, or all. An input is a NumPy array, a nested list, or any array on the CPU that has `__dlpack__`."""
        if missing := [name for name in self._input_types if name not in input_feed]:
            raise ValueError(f"these inputs are missing: {missing}; given were {list(input_feed)}")
        if unknown := [name for name in input_feed if name not in self._input_types]:
            raise ValueError(f"the model has no inputs {unknown}; its inputs are {list(self._input_types)}")
        if unknown := [name for name in output_names or [] if name not in self._output_places]:
            raise ValueError(f"the model has no outputs {unknown}; its outputs are {list(self._output_places)}")

        inputs = [_capsule(name, input_feed[name], element) for name, element in self._input_types.items()]
        capsules = self._model.run(inputs, self._threads, _pytorch_threads())
        outputs = [_array(capsule, element) for capsule, (_, element) in zip(capsules, self._outputs)]
        return [outputs[self._output_places[name]] for name in output_names] if output_names else outputs


def _pytorch_threads() -> int:
    torch: Any = sys.modules.get("torch")
    return torch.get_num_threads() if hasattr(torch, "get_num_threads") else 0


def _numpy_name(element: str) -> str:
    return _NUMPY_NAMES.get(element, element)


def _from_list(name: str, given: Any, element: str) -> NDArray[Any]:
    array = np.asarray(given, element)
    if array.dtype.kind in "biu" and not np.array_equal(array, given):
        raise GannetError(f"input {name!r} holds numbers that {element}, which the model takes, does not")
    return array


def _capsule(name: str, given: Any, element: str) -> object:
    if not hasattr(given, "__dlpack__"):
        given = np.asarray(given) if isinstance(given, np.generic) else _from_list(name, given, element)
    if isinstance(given, np.ndarray):
        if given.dtype.name != element or (element not in _NATIVE and element not in _CARRIERS):
            raise GannetError(f"input {name!r} is {given.dtype.name}, but the model takes {element}")
        if element == "uint64" and (given > np.iinfo(np.int64).max).any():
            raise GannetError(f"input {name!r} holds {given.max()}, and gannet takes no integer above 2**63 - 1")
        # This copies only what DLPack cannot describe: a carried type, swapped bytes, or strides that split an element.
        given = np.require(given, _CARRIERS.get(element, element), "A")
    return given.__dlpack__(max_version=(1, 0))


class _Output:
    """A capsule, in the form that NumPy takes."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **options: Any) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return (1, 0)


def _array(capsule: object, element: str) -> NDArray[Any]:
    array = np.from_dlpack(_Output(capsule))
    return array.astype(element) if element in _CARRIERS else array
