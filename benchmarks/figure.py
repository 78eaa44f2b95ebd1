"""Draw docs/performance.png from the page's own tables."""

import re
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

PAGE = Path(__file__).parents[1] / "docs/performance.md"
ROW = re.compile(r"^\| `(\w+)` \|(?:[^|]*\|){4} ([\d.]+)x \| ([\d.]+)x", re.MULTILINE)


def simulated_row(name: str) -> np.ndarray:
    """Return the numbers in one row of the simulation's table."""
    section = PAGE.read_text("utf-8").partition("## A simulation")[2]
    row = next(line for line in section.splitlines() if line.startswith(f"| {name} |"))
    return np.array(row.replace(",", "").split("|")[2:-1], float)


def main() -> None:
    names, ratios, goals = zip(*reversed(ROW.findall(PAGE.read_text("utf-8"))), strict=True)
    figure = Figure((9, 4.2), layout="constrained")
    measured, simulated = figure.subplots(1, 2)
    labels = [f"{name}, {ratio}x" for name, ratio in zip(names, ratios, strict=True)]
    measured.barh(labels, np.array(ratios, float), color="#8ab4d8", log=True)
    measured.plot(np.array(goals, float), labels, "k|", markersize=14)
    measured.set(
        xlim=(0.5, 60), xlabel="times as fast as the baseline", title="Measured on two cores; a tick marks the goal"
    )
    simulated.loglog(simulated_row("workers"), simulated_row("seconds") / 60, "o--", color="#777777")
    simulated.set(xlabel="workers", ylabel="minutes", title="Simulated, not measured: n 24,000, m 3 million")
    for axes in (measured, simulated):
        axes.spines[["top", "right"]].set_visible(False)
        axes.title.set_fontsize(10)
    figure.savefig(PAGE.with_suffix(".png"), dpi=100)


if __name__ == "__main__":
    main()
