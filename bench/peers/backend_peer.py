"""PyTorch models under `torch.compile`: with its default back end, or with gannet's when BACKEND=gannet.

A `backend_` workload is a steady call. A `first_call_` one is the first call, in a new process with an empty cache.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator

import models_peer
import timing
import torch
import torch_peer
from timing import Step

SIDE = "gannet" if torch_peer.BACKEND == "gannet" else "torch.compile"


def inference(model: torch.nn.Module, *inputs: torch.Tensor) -> Step:
    forward = torch_peer.tuned(model.eval())
    return torch.no_grad()(lambda: forward(*inputs))


def distilbert() -> Step:
    from transformers import DistilBertConfig, DistilBertModel

    ids = torch.randint(1000, 20000, (8, 128))
    return inference(DistilBertModel(DistilBertConfig()), ids, torch.ones_like(ids))


def vit() -> Step:
    from transformers import ViTConfig, ViTForImageClassification

    return inference(ViTForImageClassification(ViTConfig(num_labels=1000)), torch.randn(1, 3, 224, 224))


MODELS: dict[str, Callable[[], Step]] = {
    "train_gpt": torch_peer.train_gpt,
    "train_llama": models_peer.FUSABLE["train_llama"],
    "train_resnet18": models_peer.FUSABLE["train_resnet18"],
    "distilbert": distilbert,
    "vit": vit,
}


def first_call(model: str) -> float:
    with tempfile.TemporaryDirectory() as empty:
        # Inductor keeps its precompiled headers in the temporary folder, wherever its cache is.
        env = os.environ | {"TORCHINDUCTOR_CACHE_DIR": empty, "TMPDIR": empty}
        return float(subprocess.run([sys.executable, __file__, model], env=env, check=True, stdout=subprocess.PIPE).stdout)


def steady_requests() -> Iterator[str]:
    """Answers the requests for first calls, and passes the others on."""
    for line in sys.stdin:
        if line.startswith("first_call_"):
            print(json.dumps({SIDE: first_call(line.strip().removeprefix("first_call_"))}), flush=True)
        else:
            yield line


if __name__ == "__main__":
    torch_peer.use_every_core()
    if sys.argv[1:]:
        step = MODELS[sys.argv[1]]()
        start = time.perf_counter()
        step()
        print(time.perf_counter() - start)
    else:
        timing.report(SIDE, {f"backend_{name}": build for name, build in MODELS.items()}, requests=steady_requests())
