"""Draw docs/performance.png from the page's own table, and print the plan's projection for a large problem."""

import re
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import fipsdask as fd
from benchmarks.large import lazy_workload
from fipsdask.solvers.planning.plan import duration

PAGE = Path(__file__).parents[1] / "docs/performance.md"
ROW = re.compile(r"^\| `(\w+)` \|(?:[^|]*\|){4} ([\d.]+)x \| ([\d.]+)x[^|]*\|$", re.MULTILINE)
WORKERS = (1, 2, 10, 50, 100, 500)


def main() -> None:
    problem = lazy_workload(3_000_000, 24_000, 2_000, 0).problem()
    plans = [fd.plan(problem, workers=count, memory="8GB") for count in WORKERS]
    for count, plan in zip(WORKERS, plans, strict=True):
        print(f"{count:>4} workers: {duration(plan.seconds)}, {plan.disk_bytes / 1e9:,.0f} GB of scratch")
    names, ratios, goals = zip(*reversed(ROW.findall(PAGE.read_text("utf-8"))), strict=True)
    figure = Figure((9, 3.2), layout="constrained")
    measured, projected = figure.subplots(1, 2)
    labels = [f"{name}, {ratio}x" for name, ratio in zip(names, ratios, strict=True)]
    measured.barh(labels, np.array(ratios, float), color="#8ab4d8", log=True)
    measured.plot(np.array(goals, float), labels, "k|", markersize=14)
    measured.set(
        xlim=(1, 60), xlabel="times as fast as the baseline", title="Measured on two cores; a tick marks the goal"
    )
    projected.loglog(WORKERS, [plan.seconds / 60 for plan in plans], "o--", color="#777777")
    projected.set(xlabel="workers", ylabel="minutes", title="Projection, not measured: n 24,000, m 3 million")
    for axes in (measured, projected):
        axes.spines[["top", "right"]].set_visible(False)
        axes.title.set_fontsize(10)
    figure.savefig(PAGE.with_suffix(".png"), dpi=100)


if __name__ == "__main__":
    main()
