"""Formats tables as Markdown, which also reads well in a terminal."""

from contest import Row, Table

COLUMNS = {
    "save": "save, GB/s",
    "restore": "restore, GB/s",
    "save_cpu": "save, CPU s/GB",
    "restore_cpu": "restore, CPU s/GB",
    "save_cycles": "save, cycles a byte",
    "restore_cycles": "restore, cycles a byte",
    "stored": "stored, %",
    "memory": "extra memory, MiB",
}
WITH_SPREAD = ("save", "restore", "memory")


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


def section(machine: str, tables: list[Table]) -> str:
    blocks = [f"Measured on {machine}\n"]
    for table in tables:
        blocks += [figures_table(table), *([targets_table([table])] if table.targets else [])]
    return "\n".join(blocks)
