"""Aggregates before and after, with their intervals."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fipsdask.model.operators.operator import Operator
from fipsdask.model.space import Space
from fipsdask.posterior.posterior import Posterior
from fipsdask.report import canvas, levels
from fipsdask.report.fit import Z95

MOST_BARS, MOST_SERIES, MOST_BLOCKS = 20, 6, 3
ENDS, PRIOR_DRAWS = [0.025, 0.975], 2000
COLORS = {"prior": canvas.PRIOR, "posterior": canvas.POSTERIOR}


def moments(posterior: Posterior, W: Operator, shift: Any = 0.0) -> pd.DataFrame:
    """Return the means and stds of Wx + shift, a priori and a posteriori, and the reduction of the stds."""
    table = posterior.uncertainty(W)
    table.insert(0, "prior_mean", (W @ posterior.problem.prior_mean).values + shift)
    table.insert(1, "posterior_mean", (W @ posterior.mean).values + shift)
    return table


def with_intervals(table: pd.DataFrame, posterior: Posterior, W: Operator) -> pd.DataFrame:
    """Add how far skewed 95% intervals reach below and above the `moments`' means. An improper prior has none."""
    if not posterior.is_sampled:
        return table
    problem, table = posterior.problem, table.assign(prior_below=np.nan, prior_above=np.nan)
    found = {"posterior": np.quantile(posterior.deviations(W), ENDS, axis=0)}
    if not problem.improper:
        found["prior"] = (W @ problem.draws(PRIOR_DRAWS, seed=0)).quantile(ENDS).to_numpy().T - (
            W @ problem.prior_mean
        ).values
    for stage, (low, high) in found.items():
        table[f"{stage}_below"], table[f"{stage}_above"] = -low, high
    return table


def draw(table: pd.DataFrame, rows: Space, units: str = "", names: Mapping[str, str] | None = None) -> canvas.Sheet:
    """Draw `moments` along time if the only block has several times, and otherwise as a bar for each row.

    `names` gives short names for some labels.
    """
    blocks = {b: table.iloc[own].reset_index(drop=True) for b, own in rows.slices.items() if own.stop > own.start}
    labels = {block: levels.frame_of(rows[block]) for block in list(blocks)[:MOST_BLOCKS]}
    labels = {block: own.replace(names) if names else own for block, own in labels.items()}
    first, units = next(iter(labels)), canvas.typeset(units)
    time = levels.time_of(labels[first])
    if len(blocks) == 1 and time is not None and labels[first][time].nunique() > 1:
        return _along_time(blocks[first], labels[first], time, units)
    sheet = canvas.Sheet(len(labels), 1, 0.2 + 0.3 * min(max(len(blocks[block]) for block in labels), MOST_BARS))
    for axes, block in zip(sheet.panels, labels, strict=True):
        shown, count = _bars(axes, blocks[block], labels[block]), len(blocks[block])
        canvas.describe(axes, block + (f": the {len(shown)} largest of {count:,}" if len(shown) < count else ""), units)
        sheet.left = max(sheet.left, canvas.margin_for(shown))
    return sheet


def interval(table: pd.DataFrame, stage: str) -> tuple[pd.Series, pd.Series]:
    """Return the ends of the 95% intervals of the prior or the posterior. A flat prior has none."""
    mean, half = table[f"{stage}_mean"], Z95 * table[f"{stage}_std"].replace(np.inf, np.nan)
    return mean - table.get(f"{stage}_below", half), mean + table.get(f"{stage}_above", half)


def _bars(axes: Any, table: pd.DataFrame, labels: pd.DataFrame) -> list[str]:
    """Draw the largest rows, and return their names."""
    shown = table.loc[table["posterior_mean"].abs().nlargest(MOST_BARS).index.sort_values()]
    names = [canvas.label(text, 26) for text in levels.joined(labels.loc[shown.index])]
    draw_intervals(axes, shown, names, 5)
    axes.locator_params("x", nbins=5)
    return names


def draw_intervals(axes: Any, table: pd.DataFrame, names: Sequence[str], dot: float) -> None:
    """Draw each row's prior and posterior, from the top down. `dot` is the size of a mean."""
    places = np.arange(len(table))
    for (stage, color), step in zip(COLORS.items(), (-0.16, 0.16), strict=True):
        mean, ends = table[f"{stage}_mean"], interval(table, stage)
        axes.hlines(places + step, *ends, color=color, linewidth=2)
        axes.plot(mean.where(ends[0].notna()), places + step, "o", color=color, ms=dot, label=stage)
    axes.set_yticks(places, names)
    axes.set_ylim(len(table) - 0.4, -0.6)
    axes.grid(axis="x", color=canvas.RULE, linewidth=0.4)


def _along_time(table: pd.DataFrame, labels: pd.DataFrame, time: str, units: str) -> canvas.Sheet:
    others = labels.drop(columns=time)
    groups = labels.groupby(list(others), sort=False).ngroup() if others.shape[1] else pd.Series(0, labels.index)
    largest = table["posterior_mean"].abs().groupby(groups).sum().nlargest(MOST_SERIES).index
    sheet = canvas.Sheet(len(largest), 2, 1.7, below=0.45)
    for axes, group in zip(sheet.panels, largest, strict=True):
        times = labels[time][groups == group].sort_values()
        own, dense = table.loc[times.index], len(times) > canvas.MOST_SHAPES
        for stage, color in COLORS.items():
            ends = interval(own, stage)
            mean = own[f"{stage}_mean"].where(ends[0].notna())
            axes.fill_between(times, *ends, color=color, alpha=0.18, linewidth=0, rasterized=dense)
            axes.plot(times, mean, "-" if len(times) > 60 else "o-", color=color, ms=4, linewidth=1.3, label=stage)
        canvas.date_axis(axes)
        canvas.describe(axes, levels.joined(others.loc[times.index[:1]])[0], y=units)
    if (count := groups.nunique()) > len(largest):
        sheet.note = f"The {len(largest)} largest of {count:,} series"
    return sheet
