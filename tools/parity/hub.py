"""Checks `gannet generate`'s downloads against a hub of its own on this machine, and its cache against Hugging Face's.

Give it the path of the built `gannet` command.
"""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
from huggingface_hub import scan_cache_dir, try_to_load_from_cache
from safetensors.numpy import save

COMMIT, TOKEN = "c0ffee" + "0" * 34, "made-up-token"


def model_files() -> dict[str, bytes]:
    """A GPT-2 in two shards that always predicts "b"."""
    shapes = {
        "ln_1": (2,),
        "ln_2": (2,),
        "attn.c_attn": (2, 6),
        "attn.c_proj": (2, 2),
        "mlp.c_fc": (2, 8),
        "mlp.c_proj": (8, 2),
    }
    block = {f"h.0.{name}.weight": np.zeros(shape, "f4") for name, shape in shapes.items()}
    block |= {f"h.0.{name}.bias": np.zeros(shape[-1:], "f4") for name, shape in shapes.items()}
    rest = {"wte.weight": np.eye(2, dtype="f4"), "wpe.weight": np.zeros((8, 2), "f4")}
    rest |= {"ln_f.weight": np.zeros(2, "f4"), "ln_f.bias": np.array([0, 1], "f4")}
    texts = {
        "config.json": {
            "model_type": "gpt2",
            "n_embd": 2,
            "n_head": 1,
            "n_layer": 1,
            "n_positions": 8,
            "vocab_size": 2,
        },
        "tokenizer.json": {"model": {"type": "WordLevel", "vocab": {"a": 0, "b": 1}, "unk_token": "a"}},
        "model.safetensors.index.json": {
            "weight_map": dict.fromkeys(block, "1.safetensors") | dict.fromkeys(rest, "2.safetensors")
        },
    }
    return {name: json.dumps(text).encode() for name, text in texts.items()} | {
        "1.safetensors": save(block),
        "2.safetensors": save(rest),
    }


FILES = model_files()


class Hub(BaseHTTPRequestHandler):
    """Has `me/tiny`, once named `me/old`, which needs a token. Its weights are in storage, under another host name."""

    # Whether the next transfer of weights breaks off.
    cut = False
    requests: list[str] = []

    def log_message(self, *_: object) -> None:
        self.requests.append(f"{self.command} {self.path}")

    def answer(self, status: int, headers: dict[str, str], body: bytes = b"") -> None:
        self.send_response(status)
        for name, value in (headers | {"content-length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            if Hub.cut and self.path.startswith("/storage"):
                Hub.cut, body = False, body[:-9]
            self.wfile.write(body)

    def do_GET(self) -> None:
        name, token = self.path.rsplit("/", 1)[1], self.headers["authorization"]
        content = FILES.get(name, b"")
        about = {"x-repo-commit": COMMIT, "x-linked-etag": f'"{hashlib.sha256(content).hexdigest()}"'}
        if self.path.startswith("/storage"):
            self.answer(400 if token else 200, {}, content)
        elif token != f"Bearer {TOKEN}":
            self.answer(401, {})
        elif self.path.startswith("/me/old/"):
            self.answer(307, {"location": self.path.replace("/old/", "/tiny/")})
        elif name not in FILES or not self.path.startswith("/me/tiny/"):
            self.answer(404, {})
        elif name.endswith(".safetensors"):
            storage = f"http://{self.headers['host'].replace('127.0.0.1', 'localhost')}/storage/{name}"
            self.answer(302, about | {"location": storage, "x-linked-size": str(len(content))})
        else:
            self.answer(200, about, content)

    do_HEAD = do_GET


def check(command: str, home: Path, server: ThreadingHTTPServer) -> None:
    base = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
    base |= {"HF_HOME": str(home), "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}

    def expect(text: str, model: str = "me/tiny", **variables: str) -> None:
        Hub.requests.clear()
        arguments = [command, "generate", model, "--prompt", "a", "--tokens", "3", "--temperature", "0"]
        result = subprocess.run(
            arguments, env=base | variables, capture_output=True, text=True, timeout=60, check=False
        )
        assert text in result.stdout + result.stderr, result

    expect("needs an HF_TOKEN")
    expect("no such model", "me/other", HF_TOKEN=TOKEN)
    expect("HF_HUB_OFFLINE is set", HF_HUB_OFFLINE="1")
    assert not Hub.requests
    (home / "token").write_text(TOKEN + "\n")
    Hub.cut = True
    expect("a b b b")
    assert not Hub.cut and not list(home.glob("**/.gannet-*")) and not list(home.glob("**/*.incomplete"))
    expect("a b b b")
    assert all(request.startswith("HEAD") for request in Hub.requests)
    expect("a b b b", f"me/tiny@{COMMIT}", HF_HUB_OFFLINE="true")
    assert not Hub.requests
    expect("a b b b", "me/old", HF_HUB_CACHE=str(home / "other"))
    assert (home / "other/models--me--old/refs/main").read_text() == COMMIT
    expect("a b b b", HF_TOKEN="wrong")

    assert not scan_cache_dir(home / "hub").warnings
    for name, content in FILES.items():
        assert Path(str(try_to_load_from_cache("me/tiny", name, cache_dir=home / "hub"))).read_bytes() == content


def main() -> None:
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server, tempfile.TemporaryDirectory() as home:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        check(sys.argv[1], Path(home), server)
        server.shutdown()
    print("ok   downloads and cache")


if __name__ == "__main__":
    main()
