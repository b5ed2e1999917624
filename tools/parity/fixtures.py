"""Writes the small NumPy and PyTorch files that gannet-io's tests read."""

import argparse
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

FOLDER = Path(__file__).resolve().parents[2] / "crates/gannet-io/tests/formats/data"


class MakesFolder:
    """Unpickling this in Python makes a folder."""

    def __reduce__(self) -> tuple[object, tuple[str]]:
        return os.mkdir, ("made-by-a-pickle",)


def write_numpy() -> None:
    values = np.arange(-2, 4).reshape(2, 3)
    np.save(FOLDER / "fortran_big.npy", np.asfortranarray(np.arange(24).reshape(2, 3, 4).astype(">f4")))
    arrays = {
        f"{order}_{code}": values.astype(sign + code)
        for order, sign in (("le", "<"), ("be", ">"))
        for code in ("i1", "i2", "i4", "i8", "f2", "f4", "f8")
    }
    arrays |= {
        code: (values + 252 * (code == "u1") + 60002 * (code != "u1")).astype(">" + code)
        for code in ("u1", "u2", "u4", "u8")
    }
    arrays |= {"mask": values > 0, "scalar": np.array(2.5), "empty": np.zeros((0, 3)), "names": np.array(["a", "bc"])}
    np.savez_compressed(FOLDER / "compressed.npz", allow_pickle=False, **arrays)
    np.savez(FOLDER / "stored.npz", a=values.astype("f4"), b=values.T)


def write_torch() -> None:
    base = torch.arange(12.0).reshape(3, 4)
    views = {"base": base, "transposed": base.T, "window": base[1:, 1::2], "repeated": base[2, :2].expand(2, 2)}
    others = [base[0].bfloat16(), base[0] > 1, torch.tensor([-3], dtype=torch.int8), torch.zeros(0, 2)]
    state = {"views": views, "others": others, "parameter": nn.Parameter(base[1].double()), 7: torch.tensor(5)}
    state |= {"epoch": 3, "betas": (0.9, 0.999), "args": argparse.Namespace(name="run"), "trap": MakesFolder()}
    torch.save(state, FOLDER / "nested.pt")
    torch.save(state, FOLDER / "legacy.pt", _use_new_zipfile_serialization=False)
    torch.save(state, FOLDER / "protocol4.pt", pickle_protocol=4)
    linear = nn.Linear(3, 2)
    linear.load_state_dict({"weight": base[:2, :3], "bias": base[2, :2]})
    torch.save(nn.Sequential(linear, nn.ReLU(), nn.BatchNorm1d(2)), FOLDER / "module.pt")


def write_mixed() -> None:
    """Files with one ordinary tensor among all that is unusual."""
    weight, huge = np.array([1, 2], np.float32), np.array([2**63], np.uint64)
    arrays: dict[str, Any] = {"complex": np.array([1j], np.complex64), "deep": np.zeros((1,) * 9), "huge": huge}
    np.savez_compressed(FOLDER / "mixed.npz", weight=weight, **arrays)
    state: dict[str, object] = {name: torch.from_numpy(array) for name, array in arrays.items()}
    state |= {
        "conjugated": torch.tensor([1 + 2j], dtype=torch.complex128).conj(),
        "sparse": torch.eye(2).to_sparse(),
        "quantised": torch.quantize_per_tensor(torch.ones(3), 0.5, 0, torch.qint32),
        "meta": torch.empty(2, device="meta"),
        "negated": torch.tensor([1 + 2j, 3 - 4j]).conj().imag,
        "weight": torch.from_numpy(weight),
        "scalars": [np.float64(0.25), np.float32(0.1), np.float16(-2), np.int8(-3), np.uint64(2**63), np.True_],
        "best": {np.int64(7): np.str_("época")},
    }
    torch.save(state, FOLDER / "mixed_legacy.pt", _use_new_zipfile_serialization=False, pickle_protocol=4)
    torch.save(state | {"eight_bits": torch.ones(2).to(torch.float8_e4m3fn)}, FOLDER / "mixed.pt")


if __name__ == "__main__":
    write_numpy()
    write_torch()
    write_mixed()
