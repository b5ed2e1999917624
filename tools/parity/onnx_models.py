"""Compares `gannet run` with ONNX Runtime on models as both of PyTorch's exporters write them.

Each model is small and randomly initialised, is traced at one batch size and length, and is run at two others. With
--pretrained, MiniLM and ResNet-18 are compared too. It exits 1 if an output differs by more than 1e-4.
"""

import argparse
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import timm
import torch
import transformers as hf
from torch import Tensor, nn

TOLERANCE = 1e-4
TRACED, TRIED = (2, 12), [(1, 7), (3, 20)]
Inputs = Callable[[int, int], dict[str, Tensor]]


@dataclass
class Family:
    build: Callable[[], nn.Module]
    inputs: Inputs
    """The inputs for a batch size and a length. Axes that change with those are exported as dynamic."""


class FirstOutput(nn.Module):
    """Takes a Transformers model's inputs by position, and gives its main output."""

    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(**dict(zip(self.names, inputs)))[0]


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(8, 16, num_layers=2, bidirectional=True, batch_first=True)
        self.gru = nn.GRU(32, 8, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.gru(self.lstm(x)[0])[0]


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.Sequential(
            nn.ReflectionPad2d(1), nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.SiLU(), nn.MaxPool2d(2), nn.Conv2d(8, 16, 3, 2, 1)
        )
        self.up = nn.Sequential(
            nn.ConvTranspose2d(16, 8, 3, 2, 1, 1), nn.BatchNorm2d(8), nn.PReLU(8), nn.Upsample(scale_factor=2, mode="bilinear")
        )
        self.out = nn.Sequential(nn.Conv2d(11, 8, 1), nn.PixelShuffle(2), nn.Upsample(scale_factor=2), nn.AvgPool2d(3, 2, 1))

    def forward(self, x: Tensor) -> Tensor:
        return self.out(torch.cat([x, self.up(self.down(x))], 1))


def text(batch: int, length: int) -> dict[str, Tensor]:
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[-1, length - 2 :] = 0
    return {"input_ids": torch.randint(3, 99, (batch, length)), "attention_mask": mask}


def translation(batch: int, length: int) -> dict[str, Tensor]:
    return text(batch, length) | {"decoder_input_ids": torch.randint(3, 99, (batch, length + 3))}


def speech(batch: int, length: int) -> dict[str, Tensor]:
    tokens = {f"decoder_{name}": x for name, x in text(batch, length).items()}
    return {"input_features": torch.randn(batch, 8, 32)} | tokens


def images(side: int | None = None, name: str = "x") -> Inputs:
    return lambda batch, length: {name: torch.randn(batch, 3, side or 8 * length, side or 8 * length)}


def transformer(kind: str, inputs: Inputs, attention: str | None = None, **settings: Any) -> Family:
    def build() -> nn.Module:
        sizes = {"vocab_size": 100, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
        # Larger weights than the default, so that attention is far from uniform.
        config = hf.AutoConfig.for_model(kind, **sizes | {"use_cache": False, "initializer_range": 0.2} | settings)
        return FirstOutput(hf.AutoModel.from_config(config, attn_implementation=attention), list(inputs(*TRACED)))

    return Family(build, inputs)


TOKENS: dict[str, Any] = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
DECODER: dict[str, Any] = {"decoder_layers": 1, "decoder_attention_heads": 4, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
FAMILIES = {
    "bert": transformer("bert", text),
    "gpt2": transformer("gpt2", text, "eager", **TOKENS),
    "llama": transformer("llama", text, num_key_value_heads=2),
    "t5": transformer("t5", translation, "eager", d_kv=8, d_ff=64, num_decoder_layers=1),
    "whisper": transformer("whisper", speech, num_mel_bins=8, max_source_positions=16, **TOKENS, **DECODER),
    "vit": transformer("vit", images(32, "pixel_values"), image_size=32, patch_size=8),
    "mobilenet": Family(lambda: timm.create_model("tf_mobilenetv3_small_075", num_classes=10), images(64)),
    "convnext": Family(lambda: timm.create_model("convnext_atto", depths=(1, 1, 1, 1), ls_init_value=1.0), images()),
    "unet": Family(UNet, images()),
    "lstm": Family(Recurrent, lambda batch, length: {"x": torch.randn(batch, length, 8)}),
}


def calibrated(family: Family) -> nn.Module:
    """The model, with the statistics of real activations in its batch norms, so that no output fades to zero."""
    torch.manual_seed(0)
    model = family.build().eval()
    for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
        norm.train().momentum = 1.0
    with torch.no_grad():
        model(*family.inputs(16, TRACED[1]).values())
    return model.eval()


def export(family: Family, dynamo: bool, path: Path) -> None:
    model, inputs, others = calibrated(family), family.inputs(*TRACED), family.inputs(*TRIED[1])
    varying = {name: [axis for axis in range(x.dim()) if x.shape[axis] != others[name].shape[axis]] for name, x in inputs.items()}
    options: dict[str, Any]
    if dynamo:
        shapes = tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in varying.values())
        options = {"dynamic_shapes": (shapes,) if isinstance(model, FirstOutput) else shapes}
    else:
        # Opset 14 has neither LayerNormalization nor Gelu, so both are spelled out.
        options = {"opset_version": 14, "dynamic_axes": {name: {axis: f"{name}_{axis}" for axis in axes} for name, axes in varying.items()}}
    options |= {"input_names": list(inputs), "output_names": ["y"], "dynamo": dynamo, "verbose": False}
    torch.onnx.export(model, tuple(inputs.values()), path, **options)


def difference(gannet: list[str], path: Path, inputs: dict[str, Tensor]) -> tuple[float, set[str]]:
    """The largest difference of the first output from ONNX Runtime's, and the fused kernels that ran."""
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    expected = session.run(None, {name: x.numpy() for name, x in inputs.items()})[0]
    with tempfile.TemporaryDirectory() as scratch:
        command = [*gannet, str(path), "--output", scratch, "--profile"]
        for name, x in inputs.items():
            np.save(f"{scratch}/{name}.npy", x.numpy())
            command += ["--input", f"{name}={scratch}/{name}.npy"]
        printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        output = np.load(Path(scratch, f"{session.get_outputs()[0].name}.npy"))
    assert output.shape == expected.shape and expected.std() > 100 * TOLERANCE, (output.shape, expected.shape, expected.std())
    return float(np.abs(output - expected).max()), {name for name in ("attention", "layer_norm", "rms_norm", "gelu") if name in printed}


def pretrained() -> dict[str, tuple[Path, Inputs]]:
    sys.path.append(str(Path(__file__).resolve().parents[2] / "bench/peers"))
    from onnxruntime_peer import minilm_file, resnet18_file

    def sentences(batch: int, length: int) -> dict[str, Tensor]:
        return text(batch, length) | {"token_type_ids": torch.zeros(batch, length, dtype=torch.int64)}

    return {"MiniLM": (minilm_file(), sentences), "ResNet-18": (resnet18_file(), lambda _, __: {"image": torch.randn(1, 3, 224, 224)})}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the exported models are kept; those already there are used again")
    parser.add_argument("families", nargs="*", metavar="FAMILY", default=list(FAMILIES), help=", ".join(FAMILIES))
    parser.add_argument("--gannet", default="target/release/gannet", help="the command to compare")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--pretrained", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    args.folder.mkdir(parents=True, exist_ok=True)
    models = pretrained() if args.pretrained else {}
    for name in args.families:
        for exporter in ("torchscript", "dynamo"):
            path = args.folder / f"{name}-{exporter}.onnx"
            if not path.exists():
                export(FAMILIES[name], exporter == "dynamo", path)
            models[path.stem] = (path, FAMILIES[name].inputs)
    torch.manual_seed(1)
    failures = 0
    for name, (path, inputs) in models.items():
        results = [difference([args.gannet, "run", "--device", args.device], path, inputs(*sizes)) for sizes in TRIED]
        worst = float(np.max([result[0] for result in results]))
        failures += not worst <= TOLERANCE
        print(f"{name:24} {worst:8.1e}  {', '.join(sorted(results[-1][1]))}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
