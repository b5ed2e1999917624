"""Checks that files written by NumPy, PyTorch and safetensors load in gannet, and that gannet's load in them."""

import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gannet_side import command
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

Tensors = dict[str, Tensor]
WIDENED = dict.fromkeys((torch.int16, torch.uint16), torch.int32)
WIDENED |= dict.fromkeys((torch.uint32, torch.uint64), torch.int64)
DTYPES = [torch.float16, torch.float32, torch.float64, torch.int32, torch.int64, torch.int8, torch.uint8, torch.bool, *WIDENED]


def samples(dtypes: list[torch.dtype]) -> Tensors:
    tensors: Tensors = {}
    for dtype in dtypes:
        x = (torch.randn(3, 4, 5) * 40).clamp(-100 if dtype.is_signed else 0, 100).to(dtype)
        views = [x, x.permute(2, 1, 0), x[1:, ::2, 3], x[2, 1, 1], x[:0], x[0, 0].expand(2, 5)]
        tensors |= {f"{dtype}.{index}": view for index, view in enumerate(views)}
    return tensors


def written(folder: Path) -> Iterator[tuple[Path, Tensors]]:
    """Files from the other libraries, with what they hold."""
    plain, path = samples(DTYPES), folder / "theirs"
    arrays: dict[str, Any] = {name: x.numpy() for name, x in plain.items()}
    swapped: dict[str, Any] = {name: x.astype(x.dtype.newbyteorder(">"), order="F") for name, x in arrays.items()}
    for content in (arrays, swapped):
        for save in (np.savez, np.savez_compressed):
            save(path.with_suffix(".npz"), **content)
            yield path.with_suffix(".npz"), plain
        for version in ((1, 0), (2, 0), (3, 0)):
            with path.open("wb") as file:
                np.lib.format.write_array(file, content["torch.float32.1"], version)
            yield path, {"value": plain["torch.float32.1"]}

    every = plain | samples([torch.bfloat16])
    save_file({name: x.clone(memory_format=torch.contiguous_format) for name, x in every.items()}, path)
    yield path, every
    for protocol in (2, 5):
        for zipped in (True, False):
            torch.save(every, path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
            yield path, every
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4)).to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(2, 2, 5, 5)).square().sum().backward()
    optimizer.step()
    expected = {f"model.{name}": x for name, x in model.state_dict().items()}
    for index, state in optimizer.state_dict()["state"].items():
        expected |= {f"optimizer.state.{index}.{name}": x for name, x in state.items()}
    for held, zipped in ((model.state_dict(), True), (model, True), (model, False)):
        checkpoint = {"model": held, "optimizer": optimizer.state_dict(), "best": np.float64(0.5)}
        torch.save(checkpoint, path, _use_new_zipfile_serialization=zipped)
        yield path, expected


def read(path: Path) -> Tensors:
    if path.suffix == ".safetensors":
        return load_file(path)
    loaded = np.load(path)
    return {name: torch.from_numpy(x) for name, x in ({"value": loaded} if path.suffix == ".npy" else loaded).items()}


def main() -> None:
    torch.manual_seed(0)
    count = 0
    with tempfile.TemporaryDirectory() as name:
        for path, tensors in written(Path(name)):
            expected = {key: x.to(WIDENED.get(x.dtype, x.dtype)) for key, x in tensors.items()}
            endings = ["safetensors"] + ["npy"] * (len(tensors) == 1)
            endings += ["npz", "deflated.npz"] * all(x.dtype != torch.bfloat16 for x in tensors.values())
            for ours in (Path(name) / f"ours.{ending}" for ending in endings):
                subprocess.run([*command("parity-files"), path, ours], check=True)
                torch.testing.assert_close(read(ours), expected, rtol=0, atol=0)
                count += 1
    print(f"ok   {count} round trips")


if __name__ == "__main__":
    main()
