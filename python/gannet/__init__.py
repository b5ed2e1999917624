"""gannet for Python: `torch.compile(model, backend="gannet")`, and `gannet.onnx` in place of ONNX Runtime."""

from gannet import onnx
from gannet._errors import GannetError, OutOfRangeError
from gannet._explain import Explanation, Fallback, explain
from gannet._native import __version__

__all__ = ["Explanation", "Fallback", "GannetError", "OutOfRangeError", "__version__", "explain", "onnx"]
