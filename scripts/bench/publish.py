"""Puts the figures that `make bench` kept into the documentation.

The sections that were measured replace theirs in performance-tables.md, and the others stay. The headline
table of performance.md and its chart are then drawn from that file.
"""

import argparse
import re
from pathlib import Path
from xml.sax.saxutils import escape

from contest import PHASES
from report import COLUMNS, grid
from sections import NAMES

OUR_COLOUR, PEER_COLOUR = "#0b6bcb", "#a4acb5"
HEADLINE = re.compile(r"(?<=<!-- figures -->\n).*(?=<!-- end of figures -->)", re.DOTALL)
INTRODUCTION = """# Performance tables

`make bench` and `make bench-page` generate this file. [performance.md](performance.md) has the summary
and the method. A figure is a median, with the least and the greatest of the runs in brackets.
Peers' settings are threads × part size.
"""

# The rows of a Markdown table, each with its cells by the heading of their column.
Rows = list[dict[str, str]]


def tables_in(text: str) -> list[tuple[str, Rows]]:
    """Every table, with the title that it stands under."""
    tables, title = [], ""
    for block in text.strip().split("\n\n"):
        if block.startswith("### "):
            title = block.removeprefix("### ")
        elif block.startswith("|"):
            head, _, *lines = (
                [cell.strip() for cell in line.split("|")[1:-1]] for line in block.splitlines()
            )
            tables.append((title, [dict(zip(head, line, strict=True)) for line in lines]))
    return tables


def headline(tables: list[tuple[str, Rows]]) -> str:
    ratios: dict[tuple[str, str], dict[str, str]] = {}
    for title, rows in tables:
        for row in rows:
            phase, _, peer = row.get("ratio", "").partition(" against ")
            if phase in PHASES:
                ratio = float(row["measured"].rstrip("×"))
                ratios.setdefault((title, peer), {})[phase] = f"{ratio:.{2 if ratio < 3 else 1}f}×"
    lines = [[*key, *(cells.get(phase, "") for phase in PHASES)] for key, cells in ratios.items()]
    return grid([["setting", "s3ckpt's rate against", *PHASES], *lines])


def best_rates(rows: Rows, phase: str) -> dict[str, str]:
    """The rate of each contestant at its fastest setting. s3ckpt counts only at its defaults."""
    best: dict[str, str] = {}
    for row in rows:
        name, rate = row.get("", "").partition(" (")[0], row.get(COLUMNS[phase], "").partition(" ")[0]
        if rate and not name.startswith("s3ckpt,"):
            best[name] = max(rate, best.get(name, rate), key=float)
    return best


def chart(tables: list[tuple[str, Rows]]) -> str:
    """Draws a panel for each table that has a peer, with each phase on its own scale."""
    shapes, y = [], 14

    def text(x: float, words: str, style: str = "") -> None:
        shapes.append(f'<text x="{x:.0f}" y="{y + 12}"{style}>{escape(words)}</text>')

    lefts = {"save": 190, "restore": 520}
    for phase, left in lefts.items():
        text(left, f"{COLUMNS[phase]} (longer is faster)", ' fill="#59636e"')
    for title, rows in tables:
        rates = {phase: best_rates(rows, phase) for phase in PHASES}
        names = rates["save"] | rates["restore"]
        if len(names) < 2:
            continue
        y += 26
        text(12, title, ' font-weight="bold"')
        for name in names:
            y += 19
            text(24, name)
            for phase, left in lefts.items():
                if rate := rates[phase].get(name):
                    width = 270 * float(rate) / max(map(float, rates[phase].values()))
                    colour = OUR_COLOUR if name == "s3ckpt" else PEER_COLOUR
                    shapes.append(
                        f'<rect x="{left}" y="{y}" width="{width:.1f}" height="15" fill="{colour}"/>'
                    )
                    text(left + width + 5, rate)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="850" height="{y + 30}" font-family="sans-serif" '
        'font-size="12">\n<rect width="100%" height="100%" fill="white"/>\n'
        + "\n".join(shapes)
        + "\n</svg>\n"
    )


def publish(kept: Path, docs: Path, names: list[str]) -> None:
    file, page = docs / "performance-tables.md", docs / "performance.md"
    _, *parts = re.split(r"^## (.*)$", file.read_text(), flags=re.MULTILINE)
    sections = dict(zip(parts[::2], parts[1::2], strict=True))
    sections |= {path.stem: path.read_text() for path in kept.glob("*.md")}
    text = "".join(f"\n## {name}\n\n{sections[name].strip()}\n" for name in names if name in sections)
    file.write_text(INTRODUCTION + text)

    tables = tables_in(text)
    machines = "".join(dict.fromkeys(re.findall(r"^Measured on .*\n", text, re.MULTILINE)))
    page.write_text(HEADLINE.sub(lambda _: f"{headline(tables)}\n{machines}", page.read_text()))
    page.with_suffix(".svg").write_text(chart(tables))
    print(f"wrote {file}, {page} and its chart")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kept", type=Path, help="the folder where `make bench` kept its sections")
    parser.add_argument("docs", type=Path)
    parser.add_argument("programs", nargs="*", help="the sections that are programs of their own")
    arguments = parser.parse_args()
    publish(arguments.kept, arguments.docs, [*NAMES, *arguments.programs])
