"""Each of a few totals in a panel, with a row for each scenario."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fipsdask.report import canvas, totals

MOST_PANELS, MOST_SCENARIOS = 4, 41


@dataclass(frozen=True)
class Panel:
    title: str
    units: str
    moments: pd.DataFrame  # the prior's and the posterior's mean and std, by scenario. NaN where one lacks the total


def draw(panels: Sequence[Panel], main: str) -> canvas.Sheet:
    sheet = canvas.Sheet(len(panels), 2, 0.2 + 0.26 * len(panels[0].moments), left=1.5)
    for axes, panel in zip(sheet.panels, panels, strict=True):
        totals.draw_intervals(axes, panel.moments, [canvas.label(name, 20) for name in panel.moments.index], 4)
        low, high = (end[main] for end in totals.interval(panel.moments, "posterior"))
        if np.isfinite(high - low):
            axes.axvspan(low, high, color=canvas.POSTERIOR, alpha=0.1, linewidth=0)
        canvas.describe(axes, panel.title, panel.units)
    return sheet
