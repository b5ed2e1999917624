"""Runs MiniLM after each of ONNX Runtime's tools, there and in `gannet run`, and compares both with the f32 model.

It exits 1 if gannet's error is over a tenth above ONNX Runtime's. Where a tool rounds nothing, both must be within 1e-5.
"""

import logging
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from gannet_side import gannet
from huggingface_hub import hf_hub_download
from onnxruntime import quantization as q
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.optimizer import optimize_model
from tokenizers import Tokenizer

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SOURCE = Path(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
SUBJECTS = ["A gannet", "The old harbour master", "Nobody in the village", "My neighbour's cat", "The committee", "Each passenger"]
DEEDS = ["dives for fish.", "refused to sign the letter on Tuesday.", "likes rain.", "wondered how far the ferry had drifted that night."]
Inputs = dict[str, np.ndarray]


def encoded(texts: list[str]) -> Inputs:
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    rows = tokenizer.encode_batch(texts)
    ids = np.array([row.ids for row in rows])
    return {"input_ids": ids, "attention_mask": np.array([row.attention_mask for row in rows]), "token_type_ids": 0 * ids}


class Calibration(q.CalibrationDataReader):
    def __init__(self) -> None:
        self.batches = iter([encoded([f"{subject} {deed}" for deed in DEEDS]) for subject in SUBJECTS[:3]])

    def get_next(self) -> Inputs | None:
        return next(self.batches, None)


def optimised(path: Path, level: int = 0) -> Path:
    optimize_model(str(SOURCE), "bert", num_heads=12, hidden_size=384, opt_level=level).save_model_to_file(str(path))
    return path


def upgraded(path: Path, opset: int) -> Path:
    onnx.save(onnx.version_converter.convert_version(onnx.load(SOURCE), opset), path)
    return path


def dynamic(source: Path, path: Path) -> None:
    q.quantize_dynamic(source, path, per_channel=True, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT})


def static(path: Path, form: q.QuantFormat, operators: list[str] | None) -> None:
    activations = q.QuantType.QUInt8 if form == q.QuantFormat.QOperator else q.QuantType.QInt8
    q.quantize_static(upgraded(path, 14), path, Calibration(), form, operators, per_channel=True, activation_type=activations)


def four_bits(path: Path, source: Path = SOURCE, **options: object) -> None:
    quantizer = MatMulNBitsQuantizer(onnx.load(source), **options)
    quantizer.process()
    onnx.save(quantizer.model.model, path)


TOOLS: dict[str, Callable[[Path], object]] = {
    "optimiser": optimised,
    "optimiser, level 2": lambda path: optimised(path, 2),
    "as published, int8": lambda path: path.symlink_to(hf_hub_download(REPOSITORY, "onnx/model_quantized.onnx")),
    "dynamic": lambda path: dynamic(SOURCE, path),
    "optimiser, dynamic": lambda path: dynamic(optimised(path), path),
    "static pairs": lambda path: static(path, q.QuantFormat.QDQ, None),
    "static pairs, products": lambda path: static(path, q.QuantFormat.QDQ, ["MatMul"]),
    "static operators": lambda path: static(path, q.QuantFormat.QOperator, None),
    "static operators, products": lambda path: static(path, q.QuantFormat.QOperator, ["MatMul"]),
    "4 bits": four_bits,
    "4 bits, level 4": lambda path: four_bits(path, block_size=32, is_symmetric=True, accuracy_level=4),
    "4 bits, with tables": lambda path: four_bits(path, upgraded(path, 21), op_types_to_quantize=("MatMul", "Gather")),
    "4 bits, pairs": lambda path: four_bits(path, upgraded(path, 21), quant_format=q.QuantFormat.QDQ),
}


def in_onnxruntime(path: Path, inputs: Inputs) -> np.ndarray:
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    types = {port.name: np.int32 if port.type == "tensor(int32)" else np.int64 for port in session.get_inputs()}
    return np.asarray(session.run(None, {name: x.astype(types[name]) for name, x in inputs.items()})[0])


def in_gannet(path: Path, inputs: Inputs, folder: Path) -> np.ndarray:
    for name, x in inputs.items():
        np.save(folder / f"{name}.npy", x)
    gannet("run", path, *(f"--input={name}={folder / name}.npy" for name in inputs), "--output", folder / path.stem)
    return np.asarray(np.load(folder / path.stem / "last_hidden_state.npy"))


def main() -> int:
    logging.disable(logging.WARNING)
    onnxruntime.set_default_logger_severity(4)
    inputs = encoded([f"{subject} {deed}" for subject in SUBJECTS for deed in DEEDS])
    present = inputs["attention_mask"] == 1
    exact, failures = in_onnxruntime(SOURCE, inputs)[present], 0
    with tempfile.TemporaryDirectory() as folder:
        for number, (name, tool) in enumerate(TOOLS.items()):
            path = Path(folder, f"model{number}.onnx")
            tool(path)
            results = in_onnxruntime(path, inputs), in_gannet(path, inputs, Path(folder))
            theirs, ours = (float(np.linalg.norm(y[present] - exact) / np.linalg.norm(exact)) for y in results)
            is_close = ours <= max(1.1 * theirs, 1e-5)
            failures += not is_close
            print(f"{name:28} ONNX Runtime {theirs:.3e}  gannet {ours:.3e}  {'' if is_close else 'FAILED'}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
