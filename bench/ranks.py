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

LOOPBACK = "--mca btl self,tcp --mca btl_tcp_if_include lo"


def tokens_per_second(options: argparse.Namespace, ranks: int, batch: int) -> float:
    launcher = f"mpirun --allow-run-as-root -n {ranks} --mca pml ob1 --mca oob_tcp_if_include lo"
    transport = LOOPBACK if options.tcp else "--mca btl self,vader"
    with tempfile.TemporaryDirectory() as folder:
        train = [options.gannet, "train", options.text, f"--batch={batch}", f"--steps={options.steps}", f"--out={folder}/model"]
        command = (f"{launcher} {transport}".split() if ranks > 1 else []) + train
        output = subprocess.run(command, env={**os.environ, "GANNET_THREADS": "1"}, check=True, stdout=subprocess.PIPE, text=True).stdout
    return float(re.findall(r"steps in .* s, (\d+) tokens/s", output)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gannet")
    parser.add_argument("text")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--tcp", action="store_true")
    options = parser.parse_args()
    runs = [(1, 12), (2, 12), (2, 24), (1, 6)]
    rounds = [[tokens_per_second(options, *run) for run in runs] for _ in range(options.rounds)]
    print("| ranks | global batch | tokens/s | ms a step | times one rank |\n|---|---|---|---|---|")
    for column, (ranks, batch) in enumerate(runs):
        speed = statistics.median(row[column] for row in rounds)
        ratio = statistics.median(row[column] / row[0] for row in rounds)
        print(f"| {ranks} | {batch} | {speed:,.0f} | {batch * 64 / speed * 1e3:.1f} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
