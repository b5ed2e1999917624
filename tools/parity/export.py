"""Checks gannet's ONNX exports with onnx.checker, and runs them in ONNX Runtime against gannet's own outputs.

It covers every op and its gradient, and whole models at other sizes than they were exported at. With --fine-tune it
also downloads MiniLM and checks what the example fine_tune_onnx exports.

Needs onnx, onnxruntime and safetensors. Run it from the repository's root: python tools/parity/export.py
"""

import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel
from safetensors import safe_open
from safetensors.numpy import load_file

TOLERANCE = 1e-4
CARGO = ["cargo", "run", "--quiet"]


def own_operators(model: onnx.ModelProto) -> set[str]:
    """Those of the gannet domain that the file does not define for other runtimes."""
    return {node.op_type for node in model.graph.node if node.domain == "gannet"} - {function.name for function in model.functions}


def compare(path: Path) -> str:
    """What came of the model at `path`. It raises if the model is invalid, or an output differs."""
    onnx.checker.check_model(path, full_check=True)
    if own_operators(onnx.load(path)):
        return "valid, and need gannet's own operators"
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = onnxruntime.InferenceSession(path, options)
    except NoKernel as error:
        print(f"{name_of(path)}: {error}")
        return "valid, but ONNX Runtime lacks a kernel for the dtype"
    for sample in map(load_file, samples_of(path)):
        outputs = session.run(None, {port.name: sample[port.name] for port in session.get_inputs()})
        for port, theirs in zip(session.get_outputs(), outputs):
            ours = sample[port.name]
            if ours.dtype.kind == "f":
                scale = np.abs(ours[np.isfinite(ours)]).max(initial=1.0)
                np.testing.assert_allclose(theirs, ours, rtol=0, atol=TOLERANCE * scale, strict=True, err_msg=port.name)
            else:
                np.testing.assert_array_equal(theirs, ours, strict=True, err_msg=port.name)
    return "match"


def samples_of(path: Path) -> list[Path]:
    samples = sorted(path.parent.glob(f"{path.stem}.*.safetensors"))
    assert samples, f"{path} has no samples"
    return samples


def name_of(path: Path) -> str:
    with safe_open(samples_of(path)[0], "np") as sample:
        return str((sample.metadata() or {}).get("name", path.name))


def main() -> int:
    outcomes = Counter[str]()
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*CARGO, "-p", "gannet-parity", "--bin", "parity-export", folder], check=True)
        if "--fine-tune" in sys.argv:
            from huggingface_hub import hf_hub_download

            files = [hf_hub_download("Xenova/all-MiniLM-L6-v2", name) for name in ("onnx/model.onnx", "tokenizer.json")]
            example = ["-p", "gannet-cli", "--example", "fine_tune_onnx", str(Path(files[1]).parent), f"{folder}/topics.onnx"]
            subprocess.run(CARGO + example, check=True)
        for path in sorted(Path(folder).glob("*.onnx")):
            try:
                outcomes[compare(path)] += 1
            except Exception as error:
                print(f"DIFFERS {name_of(path)}: {' '.join(str(error).split())[:400]}")
                outcomes["FAILED"] += 1
    for outcome, count in outcomes.most_common():
        print(count, outcome)
    return 0 if outcomes["match"] and not outcomes["FAILED"] else 1


if __name__ == "__main__":
    sys.exit(main())
