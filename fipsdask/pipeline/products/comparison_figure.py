"""Each of a few totals in a panel, with a row for each scenario."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fipsdask.report import canvas
from fipsdask.report.fit import Z95

MOST_PANELS, MOST_SCENARIOS = 4, 41


@dataclass(frozen=True)
class Panel:
    title: str
    units: str
    moments: pd.DataFrame  # the prior's and the posterior's mean and std, by scenario. NaN where one lacks the total


def draw(panels: Sequence[Panel], main: str) -> canvas.Sheet:
    sheet = canvas.Sheet(len(panels), 2, 0.2 + 0.26 * len(panels[0].moments), left=1.5)
    for axes, panel in zip(sheet.panels, panels, strict=True):
        _intervals(axes, panel.moments.replace(np.inf, np.nan), main)  # a flat prior has no interval to draw
        canvas.describe(axes, panel.title, panel.units)
    return sheet


def _intervals(axes: Any, moments: pd.DataFrame, main: str) -> None:
    places = np.arange(len(moments))
    for stage, color, step in (("prior", canvas.PRIOR, -0.16), ("posterior", canvas.POSTERIOR, 0.16)):
        mean, half = moments[f"{stage}_mean"], Z95 * moments[f"{stage}_std"]
        axes.hlines(places + step, mean - half, mean + half, color=color, linewidth=2)
        axes.plot(mean.where(half.notna()), places + step, "o", color=color, ms=4, label=stage)
    if np.isfinite(mean[main] + half[main]):
        axes.axvspan(mean[main] - half[main], mean[main] + half[main], color=canvas.POSTERIOR, alpha=0.1, linewidth=0)
    axes.set_yticks(places, [canvas.label(name, 20) for name in moments.index])
    axes.set_ylim(len(moments) - 0.4, -0.6)
    axes.grid(axis="x", color=canvas.RULE, linewidth=0.4)
