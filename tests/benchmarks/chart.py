"""Draws the first table of docs/performance.md as docs/images/cpu.png. Needs matplotlib."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[2] / "docs"

table = re.search(r"(?:^\|.*\n)+", (DOCS / "performance.md").read_text(), re.MULTILINE)[0]
rows = [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]
figure = Figure(figsize=(7, 3.2), layout="constrained")
axes = figure.subplots()
for shift, column, label, colour in ((-0.2, 4, "HTTP", "#2f5bd3"), (0.2, 8, "HTTPS", "#9db4ee")):
    points = [(at + shift, float(row[column])) for at, row in enumerate(rows) if row[column]]
    axes.bar_label(axes.bar(*zip(*points, strict=True), 0.4, label=label, color=colour))
axes.set_xticks(range(len(rows)), [row[0] for row in rows])
axes.set_title("The cheapest peer's CPU, divided by that of trio_agents")
axes.spines[["top", "right"]].set_visible(False)
axes.margins(y=0.1)
axes.legend(frameon=False)
figure.savefig(DOCS / "images" / "cpu.png", dpi=110)
