"""Times `gannet train` on one one-thread rank and on two, in alternation, and prints the ratios.

usage: python bench/ranks.py GANNET TEXT [--rounds N] [--steps N] [--tcp]

GANNET is a build with the `mpi` feature. The ranks talk through shared memory, or with --tcp over loopback.
"""

import argparse
import os
import re
import statistics
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor

CONTEXT = 64
LOOPBACK = "--mca btl self,tcp --mca btl_tcp_if_include lo"


def tokens_per_second(options: argparse.Namespace, ranks: int, batch: int) -> float:
    launcher = f"mpirun --allow-run-as-root -n {ranks} --mca pml ob1 --mca oob_tcp_if_include lo"
    transport = LOOPBACK if options.tcp else "--mca btl self,vader"
    with tempfile.TemporaryDirectory() as folder:
        train = [options.gannet, "train", options.text, f"--batch={batch}", f"--steps={options.steps}", f"--out={folder}/model"]
        command = (f"{launcher} {transport}".split() if ranks > 1 else []) + train
        output = subprocess.run(command, env={**os.environ, "GANNET_THREADS": "1"}, check=True, stdout=subprocess.PIPE, text=True).stdout
    return float(re.findall(r"steps in .* s, (\d+) tokens/s", output)[0])


def unconnected(options: argparse.Namespace, batch: int) -> float:
    """What two ranks could reach if messages cost nothing: twice the slower of two processes that run side by side."""
    with ThreadPoolExecutor(2) as pool:
        return 2 * min(pool.map(lambda _: tokens_per_second(options, 1, batch // 2), range(2)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gannet")
    parser.add_argument("text")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--tcp", action="store_true")
    options = parser.parse_args()
    runs = [
        ("one process", 12, lambda batch: tokens_per_second(options, 1, batch)),
        *(("two ranks", size, lambda batch: tokens_per_second(options, 2, batch)) for size in (12, 24)),
        *(("two unconnected processes", size, lambda batch: unconnected(options, batch)) for size in (12, 24)),
    ]
    rounds = [[measure(batch) for _, batch, measure in runs] for _ in range(options.rounds)]
    print("| run | global batch | tokens/s | ms a step | times one process |\n|---|---|---|---|---|")
    for column, (name, batch, _) in enumerate(runs):
        speed = statistics.median(row[column] for row in rounds)
        ratio = statistics.median(row[column] / row[0] for row in rounds)
        print(f"| {name} | {batch} | {speed:,.0f} | {batch * CONTEXT / speed * 1e3:.1f} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
