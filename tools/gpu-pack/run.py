#!/usr/bin/env python3
"""Checks and times gannet on this machine's GPU. It needs a driver, and PyTorch in the Python that runs it.

The most telling parts come first, and a failure does not stop the rest. It leaves report.md and a log of each part.
"""

import argparse
import contextlib
import itertools
import os
import re
import signal
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

PACK = Path(__file__).resolve().parent
PART_SECONDS = 480
HEADLINE_WORKLOADS = ["train_gpt", "train_llama_bf16"]
LARGER_WORKLOADS = ["gemm_bf16", "train_llama", "train_lstm"]
TF32_WORKLOADS = ["train_gpt", "train_llama", "train_cnn", "gemm_1024"]
# The tests of what only a real GPU has.
TELLING_TESTS = ["halves::", "epilogues::", "failures::"]
# What gannet says when a fast kernel fails its trial, or a step runs without a CUDA graph. The values are right even so.
NOTES = r"gannet: (on .* is not used|a compiled step runs without)"
# Each process has a context of its own on the card.
MOST_PROCESSES = 8
REPORTED_LINES = 30
Command = list[str | Path]


@dataclass
class Part:
    name: str
    # They run side by side.
    commands: list[Command]
    # Picks the lines of the log that go into the report.
    digest: Callable[[list[str]], list[str]]
    # compare.py exits with 1 when an aim is missed, which is a figure and not a failure.
    is_timing: bool = False


def matching(pattern: str) -> Callable[[list[str]], list[str]]:
    return lambda lines: [line for line in lines if re.search(pattern, line)]


def total_of_cases(lines: list[str]) -> list[str]:
    counts = [re.fullmatch(r"passed (\d+) of (\d+)", line) for line in lines]
    passed = sum(int(count[1]) for count in counts if count)
    read = sum(int(count[2]) for count in counts if count)
    return [f"passed {passed} of {read}", *(line for line, count in zip(lines, counts) if not count)]


def share_out_cases(scratch: Path, every: int) -> list[Path]:
    cases = (PACK / "cases.jsonl").read_bytes().splitlines(keepends=True)[::every]
    count = min(os.cpu_count() or 1, MOST_PROCESSES, len(cases))
    files = [scratch / f"cases-{number}.jsonl" for number in range(count)]
    for number, file in enumerate(files):
        file.write_bytes(b"".join(cases[number::count]))
    return files


def other_workloads() -> list[str]:
    names = [line.split("\t")[0] for line in (PACK / "peers/targets.tsv").read_text().splitlines()[1:]]
    return [name for name in names[: names.index("decode_distilgpt2")] if name not in HEADLINE_WORKLOADS] + LARGER_WORKLOADS


def parts_for(device: str, programs: Path, cases: list[Path], out: Path) -> list[Part]:
    def timing(name: str, turns: int, workloads: list[str], *flags: str) -> Part:
        saved = out / f"{file_name(device, name)}.json"
        options: Command = ["--device", device, "--turns", str(turns), "--save", saved, *flags]
        return Part(name, [[sys.executable, PACK / "peers/compare.py", *options, *workloads]], matching(r"^\||targets met"), True)

    runner: Command = [programs / "conformance", "--device", device]
    test_results = matching(r"FAILED|^test result")
    training: Command = [programs / "gannet", "train", "--device", device]
    return [
        Part("first tests", [[programs / "tests", *TELLING_TESTS]], test_results),
        timing("headline speed", 5, HEADLINE_WORKLOADS),
        Part("eager cases", [[*runner, file] for file in cases], total_of_cases),
        Part("other tests", [[programs / "tests", *(f"--skip={tests}" for tests in TELLING_TESTS)]], test_results),
        Part("compiled cases", [[*runner, "--compiled", file] for file in cases], total_of_cases),
        Part("command", [training], lambda lines: lines[-2:]),
        Part("lone tests", [[programs / "tests", "--ignored", "--test-threads=1"]], test_results),
        timing("other speed", 2, other_workloads()),
        *([timing("TF32 speed", 3, TF32_WORKLOADS, "--tf32")] if device.startswith("cuda") else []),
    ]


def file_name(device: str, part: str) -> str:
    return re.sub(r"\W", "-", f"{device} {part}")


def run_side_by_side(commands: list[Command], log: Path, folder: Path, seconds: float) -> list[int | None]:
    """The exit status of each command, or None if it had to be stopped."""
    deadline = time.monotonic() + seconds
    log.write_text("")
    with log.open("a") as file:
        processes = [subprocess.Popen(command, stdout=file, stderr=file, cwd=folder, start_new_session=True) for command in commands]
    try:
        for process in processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
        return [process.poll() for process in processes]
    finally:
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def run_part(part: Part, log: Path, folder: Path, seconds: float) -> tuple[str, list[str]]:
    """The verdict, and the lines to report."""
    statuses = run_side_by_side(part.commands, log, folder, seconds)
    lines = log.read_text(errors="replace").splitlines()
    digest = part.digest(lines)
    if notes := sorted({line[note.start() :] for line in lines if (note := re.search(NOTES, line))}):
        return "FAILED to use a fast path", notes + digest
    if None in statuses:
        return "FAILED by running out of time", digest or lines[-3:]
    if part.is_timing:
        is_whole = any(line.endswith("targets met") for line in digest)
        return ("measured", digest) if is_whole else ("FAILED", digest + lines[-3:])
    return ("FAILED", digest or lines[-3:]) if any(statuses) else ("passed", digest)


def describe_machine(programs: Path) -> list[str]:
    commands: list[Command] = [
        [programs / "gannet", "devices"],
        ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"],
        [sys.executable, "-c", "import torch; print('PyTorch', torch.__version__)"],
    ]
    lines = [f"gannet {(PACK / 'version').read_text().strip()}, {os.cpu_count()} cores"]
    for command in commands:
        with contextlib.suppress(FileNotFoundError, subprocess.TimeoutExpired):
            lines += subprocess.run(command, capture_output=True, text=True, timeout=60).stdout.splitlines()
    return lines


def use_libraries_of_pytorch() -> None:
    """Its wheels bring NVRTC and cuBLASLt, so no toolkit is needed."""
    wheels = map(str, Path(sysconfig.get_path("purelib")).glob("nvidia/*/lib"))
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), *wheels]))


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("devices", nargs="*", metavar="DEVICE", default=["cuda:0", "gpu"])
    parser.add_argument("--only", default="", metavar="PATTERN", help="keep the parts whose names match, such as 'cases|headline'")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take one reference case in N")
    parser.add_argument("--seconds", type=float, default=PART_SECONDS, help="the limit of each part")
    parser.add_argument("--out", type=Path, default=PACK / "results", metavar="DIR")
    return parser.parse_args()


def main() -> int:
    args = arguments()
    out: Path = args.out.resolve()
    logs = out / "logs"
    logs.mkdir(parents=True, exist_ok=True)
    use_libraries_of_pytorch()
    failed = False
    with tempfile.TemporaryDirectory() as folder, (out / "report.md").open("w") as report:

        def say(heading: str, lines: list[str]) -> None:
            shown = [f"    {line[:200]}" for line in lines[:REPORTED_LINES]]
            for file in (report, sys.stdout):
                print(f"## {heading}\n", *shown, "", sep="\n", file=file, flush=True)

        scratch = Path(folder)
        with tarfile.open(PACK / "programs.tar.xz") as programs:
            programs.extractall(scratch, filter="data")
        os.environ["GANNET_BENCH"] = str(scratch / "gannet-bench")
        say("The machine", describe_machine(scratch))
        cases = share_out_cases(scratch, args.every)
        for same_parts in itertools.zip_longest(*(parts_for(device, scratch, cases, logs) for device in args.devices)):
            for device, part in zip(args.devices, same_parts):
                if not part or not re.search(args.only, f"{device} {part.name}"):
                    continue
                os.environ["GANNET_TEST_DEVICE"] = device
                start = time.monotonic()
                verdict, lines = run_part(part, logs / f"{file_name(device, part.name)}.log", scratch, args.seconds)
                failed |= verdict.startswith("FAILED")
                say(f"{device} {part.name}: {verdict} in {time.monotonic() - start:.0f} s", lines)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
