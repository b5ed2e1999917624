"""Writes crates/gannet-base/src/math/fitted. Needs mpmath and rustfmt.

Usage: python tools/fit/fit.py [FAMILY...]
"""

import struct
import subprocess
import sys
from pathlib import Path

from families import FAMILIES, Entry
from polynomial import DOUBLE, SINGLE, Format, Goal, Number, fit

FOLDER = Path(__file__).resolve().parents[2] / "crates/gannet-base/src/math/fitted"


def literal(value: Number, form: Format) -> str:
    """The shortest Rust literal that rounds to the value."""
    exact = float(value)
    if form == DOUBLE:
        return repr(exact).replace("e+", "e")
    candidates = (float(f"{exact:.{digits}e}") for digits in range(9))
    return repr(next(c for c in candidates if struct.pack("f", c) == struct.pack("f", exact))).replace("e+", "e")


def numbers(entry: Entry, form: Format) -> tuple[list[Number], str]:
    """The entry's numbers for one format, and a remark on their error."""
    wanted = entry(form)
    if not isinstance(wanted, Goal):
        return wanted, ""
    found, error = fit(wanted, form)
    parts = [part for c in found[: wanted.exact] for part in (form.round(c), c - form.round(c))]
    return parts + found[wanted.exact :], f"// Weighted error: {error:.2g} * 2^-{form.bits}.\n"


def table(entry: Entry) -> str:
    """The Rust constant for one entry."""
    text = f"\n/// {entry.__doc__}\npub(in crate::math) const {entry.__name__.upper()}: Table = Table {{\n"
    for field, form in (("single", SINGLE), ("double", DOUBLE)):
        values, remark = numbers(entry, form)
        print(entry.__name__, field, len(values), remark.strip(), flush=True)
        text += f"{remark}{field}: &[\n"
        for at in range(0, len(values), 4):
            text += "        " + " ".join(f"{literal(value, form)}," for value in values[at : at + 4]) + "\n"
        text += "    ],\n"
    lines = (line if line.startswith(("/// ", "pub", " ")) or not line else "    " + line for line in text.split("\n"))
    return "\n".join(lines).replace("\npub(in", "\n#[rustfmt::skip]\npub(in") + "};\n"


def main() -> None:
    """Fits the families named on the command line, or all."""
    for family in sys.argv[1:] or FAMILIES:
        path = FOLDER / f"{family}.rs"
        head = "//! Written by `tools/fit/fit.py`.\n\nuse crate::math::table::Table;\n"
        path.write_text(head + "".join(table(entry) for entry in FAMILIES[family]))
        subprocess.run(["rustfmt", str(path)], check=True)


if __name__ == "__main__":
    main()
