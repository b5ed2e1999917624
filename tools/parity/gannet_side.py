"""Running gannet's side of the comparisons."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]


def command(program: str) -> list[str]:
    """What runs `gannet` or one of this folder's programs. GANNET_PARITY names a folder in which they are already built."""
    if "GANNET_PARITY" in os.environ:
        return [str(Path(os.environ["GANNET_PARITY"], program))]
    package = "gannet-cli" if program == "gannet" else "gannet-parity"
    return ["cargo", "run", "--quiet", "--release", "--manifest-path", str(ROOT / "Cargo.toml"), "-p", package, "--bin", program, "--"]


def gannet(*arguments: object) -> str:
    """What the `gannet` command prints."""
    done = subprocess.run([*command("gannet"), *map(str, arguments)], capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stdout


def ask(request: dict[str, Any]) -> dict[str, Any]:
    """The answer of `parity-models`."""
    line = json.dumps(request, default=str)
    answer: dict[str, Any] = json.loads(
        subprocess.run(command("parity-models"), input=line, stdout=subprocess.PIPE, text=True, check=True).stdout
    )
    if "error" in answer:
        raise RuntimeError(answer["error"])
    return answer
