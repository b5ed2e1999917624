"""Prints the public surface of `gannet`, one declaration to a line, from the pages that `cargo doc` wrote.

    python tools/api/snapshot.py target/doc/gannet > tools/api/surface.txt

The pages are the one stable output that follows re-exports into the inner crates.
"""

import html
import re
import sys
from collections.abc import Iterator
from pathlib import Path

DECLARATION = re.compile(r'<pre class="rust item-decl"><code>(.*?)</code></pre>', re.DOTALL)
HEADER = re.compile(r'<h([34]) class="code-header">(.*?)</h\1>', re.DOTALL)
RE_EXPORT = re.compile(r"<code>(pub use .*?)</code>")
# What the compiler derives for every type says nothing of ours, but for these.
PROMISED_AUTO_TRAITS = re.compile(r"impl(<.*?>)? !?(Send|Sync) for ")


def plain(markup: str) -> str:
    markup = re.sub(r"<summary.*?</summary>|<a [^>]*class=\"tooltip\".*?</a>", "", markup, flags=re.DOTALL)
    text = " ".join(html.unescape(re.sub(r"<[^>]+>", "", markup.replace("<div", " <div"))).split())
    return text.replace("( ", "(").replace(", )", ")")


def members(page: str) -> Iterator[str]:
    """Trait implementations, and the members of inherent ones."""
    own, _, automatic = page.partition('<h2 id="blanket-implementations"')[0].partition('<h2 id="synthetic-')
    inherent = False
    for level, markup in HEADER.findall(own):
        line = plain(markup)
        if level == "3":
            inherent = line.startswith("impl") and " for " not in line
        if inherent == (level == "4") and (inherent or line.startswith("impl")):
            yield line
    yield from (line for _, markup in HEADER.findall(automatic) if PROMISED_AUTO_TRAITS.match(line := plain(markup)))


def surface(root: Path) -> set[str]:
    lines: set[str] = set()
    for path in root.rglob("*.html"):
        page = path.read_text(encoding="utf-8")
        name = "::".join(["gannet", *path.relative_to(root).parts[:-1], *path.stem.split(".")[1:]])
        declared = [plain(markup) for markup in DECLARATION.findall(page) + RE_EXPORT.findall(page)]
        lines.update(f"{name}: {line}" for line in [*declared, *members(page)])
    return lines


if __name__ == "__main__":
    found = surface(Path(sys.argv[1]))
    if not found:
        sys.exit(f"{sys.argv[1]} holds no pages of rustdoc")
    print("\n".join(sorted(found)))
