"""Tables as Markdown, which also reads well in a terminal, and as a chart."""

from xml.sax.saxutils import escape

from contest import Row, Table

COLUMNS = {
    "save": "save, GB/s",
    "restore": "restore, GB/s",
    "save_cpu": "save, CPU s/GB",
    "restore_cpu": "restore, CPU s/GB",
    "stored": "stored, %",
    "memory": "extra memory, MiB",
}
WITH_SPREAD = ("save", "restore", "memory")
OUR_COLOUR, PEER_COLOUR = "#0b6bcb", "#a4acb5"


def grid(lines: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines = [lines[0], ["-" * width for width in widths], *lines[1:]]
    return "".join("| " + " | ".join(map(str.ljust, line, widths)) + " |\n" for line in lines)


def cell(row: Row, figure: str) -> str:
    if figure not in row.samples:
        return ""
    samples = row.samples[figure]
    digits = 1 if row[figure] >= 10 else 3 if row[figure] < 0.3 else 2
    spread = f" ({min(samples):.{digits}f}–{max(samples):.{digits}f})"
    return f"{row[figure]:.{digits}f}" + (spread if figure in WITH_SPREAD and len(samples) > 1 else "")


def figures_table(table: Table) -> str:
    figures = [figure for figure in COLUMNS if any(figure in row.samples for row in table.rows)]
    lines = [["", *(COLUMNS[figure] for figure in figures)]]
    lines += [[row.name, *(cell(row, figure) for figure in figures)] for row in table.rows]
    return f"### {table.title}\n\n{grid(lines)}"


def targets_table(tables: list[Table]) -> str:
    lines = [["setting", "ratio", "measured", "target", ""]]
    for table in tables:
        for target in table.targets:
            bound = f"{'≤' if target.at_most else '≥'} {target.bound:g}×"
            lines.append(
                [table.title, target.what, f"{target.ratio:.3f}×", bound, "met" if target.met else "MISSED"]
            )
    return grid(lines)


def chart(tables: list[Table]) -> str:
    """s3ckpt at its defaults beside its peers: a panel for each table, each phase on its own scale."""
    shapes, y = [], 14

    def text(x: float, words: str, style: str = "") -> None:
        shapes.append(f'<text x="{x:.0f}" y="{y + 12}"{style}>{escape(words)}</text>')

    lefts = {"save": 190, "restore": 520}
    for phase, left in lefts.items():
        text(left, f"{COLUMNS[phase]} (longer is faster)", ' fill="#59636e"')
    for table in tables:
        names = dict.fromkeys(
            row.name.partition(" (")[0] for row in table.rows if not row.name.startswith("s3ckpt,")
        )
        if len(names) < 2:
            continue
        y += 26
        text(12, table.title, ' font-weight="bold"')
        for name in names:
            y += 19
            text(24, name)
            for phase, left in lefts.items():
                if phase in table.rows[0].samples:
                    row = table.best(name, phase)
                    width = 270 * row[phase] / max(table.best(other, phase)[phase] for other in names)
                    colour = OUR_COLOUR if name == "s3ckpt" else PEER_COLOUR
                    shapes.append(
                        f'<rect x="{left}" y="{y}" width="{width:.1f}" height="15" fill="{colour}"/>'
                    )
                    text(left + width + 5, cell(row, phase).split()[0])
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="850" height="{y + 30}" font-family="sans-serif" '
        'font-size="12">\n<rect width="100%" height="100%" fill="white"/>\n'
        + "\n".join(shapes)
        + "\n</svg>\n"
    )
