"""The examples of docs/python.md run."""

import re
from pathlib import Path

import numpy as np
import onnx_models
import pytest

EXAMPLES = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/python.md").read_text(), re.DOTALL)


@pytest.mark.parametrize("number", range(3))
def test_an_example(number, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.onnx").write_bytes(onnx_models.layer(np.ones((6, 3), np.float32)))
    assert len(EXAMPLES) == 3
    exec(EXAMPLES[number], {"__name__": __name__})
