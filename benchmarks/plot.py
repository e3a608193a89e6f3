"""Draws the README's plot from the first table of docs/performance.md."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
_TITLES = {
    "Prefill, tokens/s": "Prefill, tokens/s (more is better)",
    "Decoding, tokens/s": "Decoding, tokens/s (more is better)",
}


def main() -> None:
    table = re.findall(r"(?m)(?:^\|.*\n)+", (DOCS / "performance.md").read_text(encoding="utf-8"))[0]
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
    names = [row[0].replace("`", "") for row in rows]
    colours = ["#1f6feb" if name.startswith("infermux") else "#9aa4b2" for name in names]
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    for axes, (column, title) in zip(figure.subplots(1, 2, sharey=True), _TITLES.items(), strict=True):
        values = [float(row[header.index(column)].replace(",", "")) for row in rows]
        axes.bar_label(axes.barh(names, values, color=colours), fmt="%g", padding=3)
        axes.set(xticks=[], ylim=(len(rows) - 0.5, -0.5), xlim=(0, 1.12 * max(values)))
        axes.set_title(title, loc="left", fontsize=10)
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    figure.savefig(DOCS / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
