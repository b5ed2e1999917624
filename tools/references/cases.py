"""Writes the reference cases that the `conformance` program replays. README.md has their format."""

import argparse
import json
import re
import sys
from collections.abc import Callable
from pathlib import Path

import complex_numbers
import distributions
import elementwise
import fourier
import images
import indexing
import layers
import linalg
import losses
import products
import reductions
import shapes
import special
import torch
from suite import Suite

RECORDS = Path(__file__).resolve().parents[2] / "conformance/src/ops"

# Their results come from gannet's own random numbers, which PyTorch cannot draw.
WITHOUT_CASES = {"dropout", "attention_with_dropout"}

FILES: dict[str, list[Callable[[Suite], None]]] = {
    "elementwise": [
        elementwise.unary,
        elementwise.with_scalars,
        elementwise.binary,
        elementwise.comparisons,
        elementwise.logic,
        elementwise.casts,
    ],
    "reduce": [reductions.over_axes, reductions.norms, reductions.extremes, reductions.scans, reductions.sorts],
    "shape": [shapes.reshapes, shapes.transposes, shapes.slices, shapes.repeats, shapes.pads, shapes.joins, shapes.diagonals],
    "index": [indexing.reads, indexing.writes, indexing.lookups, indexing.masks],
    "matmul": [products.matmuls, products.einsums],
    "nn": [
        layers.softmaxes,
        layers.norms,
        layers.attentions,
        layers.rotations,
        layers.recurrences,
        images.convolutions,
        images.pools,
        images.resizes,
        losses.pairwise,
        losses.by_class,
    ],
    "special": [special.accuracy, special.limits, special.derivatives, special.float_parts],
    "science/linalg": [linalg.systems, linalg.determinants, linalg.factorisations, linalg.least_squares, linalg.matrix_functions],
    "science/complex": [complex_numbers.functions, complex_numbers.structure, fourier.transforms, fourier.spectrograms],
    "science/more": [
        elementwise.bits,
        reductions.order_statistics,
        shapes.windows,
        indexing.aggregates,
        products.geometry,
        images.volumes,
        images.resampling,
        losses.ctc,
        distributions.log_densities,
    ],
}


def recorded_ops() -> set[str]:
    """The names of the runner's records, in each of the ways that its source spells one."""
    source = "".join(path.read_text(encoding="utf-8") for path in RECORDS.glob("*.rs") if path.name != "mod.rs")
    methods = re.findall(r"\bop!\((\w+)", source)
    named = re.findall(r'\b(?:Record::new|record|linear)\(\s*"(\w+)"', source)
    on_complex = re.findall(r"\b(?:unary|binary)!\((\w+)", source)
    return {*methods, *named, *(f"complex_{name}" for name in on_complex)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder to write into")
    parser.add_argument("--seed", type=int, default=0, help="another seed draws other values for the same cases")
    arguments = parser.parse_args()

    # Sums on several threads round differently from one machine to the next.
    torch.set_num_threads(1)
    suite = Suite(arguments.seed)
    for name, families in FILES.items():
        first = len(suite.cases)
        for add_cases in families:
            add_cases(suite)
        path = arguments.out / f"{name}.jsonl"
        path.parent.mkdir(parents=True, exist_ok=True)
        lines = (json.dumps(case, separators=(",", ":"), allow_nan=False) + "\n" for case in suite.cases[first:])
        path.write_text("".join(lines), encoding="utf-8")

    covered = {case["op"] for case in suite.cases if "out" in case}
    recorded = recorded_ops() - WITHOUT_CASES
    if recorded - covered:
        sys.exit(f"these ops have a record in {RECORDS} but no case: {', '.join(sorted(recorded - covered))}")
    if covered - recorded:
        sys.exit(f"these ops have cases, but no record was found in {RECORDS}: {', '.join(sorted(covered - recorded))}")
    print(f"wrote {len(suite.cases)} cases of {len(covered)} ops")


if __name__ == "__main__":
    main()
