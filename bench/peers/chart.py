"""Draws docs/speed.svg from the table in docs/performance.md. Run it after changing that table."""

import math
from html import escape
from pathlib import Path

DOCS = Path(__file__).resolve().parents[2] / "docs"
ROW, TOP, LEFT, PER_DOUBLING, WIDTH = 18, 52, 210, 84, 800


def results() -> list[tuple[str, str, float]]:
    """Each workload with its fastest peer and how many times faster gannet is."""
    lines = (DOCS / "performance.md").read_text().splitlines()
    first = next(number for number, line in enumerate(lines) if line.startswith("| workload | gannet"))
    found = []
    for line in lines[first + 2 :]:
        if not line.startswith("|"):
            break
        name, _, peer, _, ratio, *_ = (cell.strip(" *`") for cell in line.strip("|").split("|"))
        found.append((name, peer, float(ratio)))
    return sorted(found, key=lambda row: (not row[0].startswith("train"), -row[2]))


def position(ratio: float) -> float:
    return LEFT + PER_DOUBLING * math.log2(ratio)


def text(x: float, y: float, content: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(content)}</text>'


def main() -> None:
    rows = results()
    bottom = TOP + ROW * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 12}" font-family="sans-serif" font-size="12">',
        f'<rect width="{WIDTH}" height="{bottom + 12}" fill="white"/>',
        text(12, 20, "Times faster than the best of PyTorch, torch.compile, JAX, SciPy, OpenBLAS, ONNX Runtime and llama.cpp (log scale)"),
    ]
    for tick in (1, 2, 4, 8, 16, 32):
        parts.append(f'<path d="M{position(tick):.0f} {TOP - 6}V{bottom}" stroke="{"#444" if tick == 1 else "#e4e4e4"}"/>')
        parts.append(text(position(tick), TOP - 10, f"{tick}×", "middle"))
    for number, (name, peer, ratio) in enumerate(rows):
        y, (start, end) = TOP + ROW * number, sorted((position(1), position(ratio)))
        colour = "#2a6f97" if ratio >= 1 else "#c1552c"
        parts.append(f'<rect x="{start:.1f}" y="{y + 2}" width="{end - start:.1f}" height="{ROW - 5}" fill="{colour}"/>')
        parts += [text(12, y + 13, name), text(end + 6, y + 13, f"{ratio:.2f}× {peer}")]
    (DOCS / "speed.svg").write_text("\n".join([*parts, "</svg>\n"]))


if __name__ == "__main__":
    main()
