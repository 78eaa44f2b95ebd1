"""Averaging kernels and correlations between totals, as coloured squares."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from fipsdask.report import canvas

MOST_ROWS = 10
LONGEST_LABEL = 20


def draw(matrices: Mapping[str, pd.DataFrame]) -> canvas.Sheet:
    """Draw some square tables of the same rows, by title. Their values lie mostly between -1 and 1."""
    names = [canvas.label(name, LONGEST_LABEL) for name in next(iter(matrices.values())).index]
    margin, places = canvas.margin_for(names), np.arange(len(names))
    sheet = canvas.Sheet(len(matrices), 2, 0.5 + 0.2 * len(names), left=margin, below=0.1 + 0.7 * margin)
    for axes, (title, table) in zip(sheet.panels, matrices.items(), strict=True):
        axes.imshow(table.to_numpy(float), cmap="RdBu_r", vmin=-1, vmax=1, aspect="auto")
        for (i, j), value in np.ndenumerate(table.to_numpy(float)):
            if abs(value) >= 0.05 or (i == j and np.isfinite(value)):
                style = {"color": "white" if abs(value) > 0.6 else canvas.INK, "size": canvas.FONT_SIZE - 1.5}
                axes.text(j, i, f"{value:z.{2 if len(names) < 7 else 1}f}", ha="center", va="center", **style)
        axes.set_yticks(places, names)
        axes.set_xticks(places, names, rotation=45, ha="right", rotation_mode="anchor")
        canvas.describe(axes, title)
    return sheet
