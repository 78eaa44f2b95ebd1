"""Figures of the fit to the observations: series, residuals and the predictive check."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fipsdask.linalg.arrays import Floats
from fipsdask.report import canvas, levels
from fipsdask.report.canvas import BASELINE, INK, POSTERIOR, PRIOR
from fipsdask.report.fit import Z95, ObservationFit

MOST_SERIES, MOST_BLOCKS = 12, 3
LONGEST_GAP = 0.05  # the share of a series' span that a line may bridge


@dataclass(frozen=True, eq=False)
class Series:
    """Observations of one site. The table has `observed`, `prior`, `posterior`, `low`, `high` and maybe `baseline`."""

    name: str
    labels: pd.DataFrame
    table: pd.DataFrame
    units: str


def series_of(fit: ObservationFit, units: Mapping[str, str], baseline: Floats | None = None) -> list[Series]:
    """Return the series of each site, or of each block that has no sites. `units` are by block."""
    mean, half = fit.table["posterior"], Z95 * fit.table["predictive_std"]
    table = fit.table.assign(low=mean - half, high=mean + half, **({} if baseline is None else {"baseline": baseline}))
    groups = levels.groups(fit.space)
    return [Series(name, labels, table.iloc[rows], units.get(block, "")) for block, name, rows, labels in groups]


def series(every: Sequence[Series]) -> canvas.Sheet:
    """Draw observed and modelled values, in a panel for each of the longest series."""
    most = np.sort(np.argsort([-len(own.table) for own in every], kind="stable")[:MOST_SERIES])
    sheet = canvas.Sheet(len(most), 1 if len(most) < 6 else 2, 1.9 if len(most) < 3 else 1.25, below=0.45)
    for axes, own in zip(sheet.panels, (every[k] for k in most.tolist()), strict=True):
        along = _along(own.labels)
        x = (
            pd.Series(range(len(own.table)))
            if along is None
            else own.labels[along].reset_index(drop=True).sort_values()
        )
        _one_series(axes, x.to_numpy(), own.table.iloc[x.index], x.dtype.kind == "M")
        canvas.describe(
            axes, own.name, "" if x.dtype.kind == "M" else along or "observation", canvas.typeset(own.units)
        )
    if len(most) < len(every):
        sheet.note = f"The {len(most)} longest of {len(every):,} series"
    return sheet


def _along(labels: pd.DataFrame) -> str | None:
    """Return the level of times, or else the only level that varies if it holds numbers."""
    numbers = [name for name in labels if labels[name].dtype.kind in "iuf"]
    return levels.time_of(labels) or (numbers[0] if len(numbers) == 1 else None)


def _one_series(axes: Any, x: np.ndarray, table: pd.DataFrame, in_time: bool) -> None:
    dense, steps = len(x) > canvas.MOST_SHAPES, np.diff(x)
    curves, has_interval = {name: table[name].to_numpy() for name in table}, table["low"].notna().any()
    interval = {"color": POSTERIOR, "alpha": 0.2, "label": "95% predictive interval", "rasterized": dense}
    # Lines suit one instrument's record. Soundings that share times, and a regression's rows, are no curve.
    if in_time and len(x) > 30 and steps.all():
        gaps = np.flatnonzero(steps > LONGEST_GAP * (x[-1] - x[0])) + 1
        at = np.insert(x, gaps, x[gaps])
        curves = {name: np.insert(values, gaps, np.nan) for name, values in curves.items()}
        style: dict[str, Any] = {"linewidth": 0.7 if dense else 1.0}
        if has_interval:
            axes.fill_between(at, curves["low"], curves["high"], linewidth=0, **interval)
    else:
        at, style = x, {"linestyle": "", "marker": "o", "ms": 1.5 if dense else 3.5, "rasterized": dense}
        if has_interval:
            axes.vlines(x, curves["low"], curves["high"], linewidth=1 if dense else 3, **interval)
    for name, color in (("baseline", BASELINE), ("prior", PRIOR), ("posterior", POSTERIOR)):
        if name in curves:
            axes.plot(at, curves[name], color=color, label=name, **style)
    size = 2 if len(x) > 100 else 5
    axes.plot(x, table["observed"].to_numpy(), ".", color=INK, ms=size, label="observed", rasterized=dense)
    if in_time:
        canvas.date_axis(axes)


def residuals(fit: ObservationFit, units: Mapping[str, str]) -> canvas.Sheet:
    """Draw for each block modelled against observed values, the residuals, and the data among their replications."""
    blocks = [(block, own) for block, own in fit.space.slices.items() if own.stop > own.start][:MOST_BLOCKS]
    columns = 2 if fit.replicated is None else 3
    sheet = canvas.Sheet(columns * len(blocks), columns, 1.9, narrowest=2.3)
    for k, (block, own) in enumerate(blocks):
        table, prefix = fit.table.iloc[own], f"{block}: " if len(blocks) > 1 else ""
        suffix = f" ({canvas.typeset(units[block])})" if block in units else ""
        scatter, histogram, *check = sheet.panels[columns * k : columns * (k + 1)]
        _scatter(scatter, table)
        canvas.describe(scatter, prefix + "Fit", "observed" + suffix, "modelled" + suffix)
        _histogram(histogram, fit.standardized[own])
        canvas.describe(histogram, prefix + "Residuals", "residual / error std", "density")
        if fit.replicated is not None:
            _among_replications(check[0], table["observed"].to_numpy(), fit.replicated[:, own])
            canvas.describe(check[0], prefix + "Predictive check", "percentile", "less replications' median")
    return sheet


def _scatter(axes: Any, table: pd.DataFrame) -> None:
    dense = len(table) > canvas.MOST_SHAPES
    for stage, color in (("prior", PRIOR), ("posterior", POSTERIOR)):
        style = {"ms": 2 if dense else 4, "mew": 0, "alpha": 0.6, "rasterized": dense}
        axes.plot(table["observed"].to_numpy(), table[stage].to_numpy(), "o", color=color, **style)
        axes.plot([], [], "o", color=color, ms=4, label=stage)
    ends = table["observed"].min(), table["observed"].max()
    axes.plot(ends, ends, color=INK, linewidth=0.8)


def _histogram(axes: Any, scores: Floats) -> None:
    reach = max(4.0, float(np.abs(scores).max(initial=0)))
    bins = int(np.clip(2 * len(scores) ** 0.5, 8, 48))
    counts, edges = np.histogram(scores, bins, (-reach, reach))
    axes.stairs(counts / np.diff(edges) / max(len(scores), 1), edges, fill=True, color=POSTERIOR, alpha=0.5)
    z = np.linspace(-4, 4, 81)
    axes.plot(z, np.exp(-z * z / 2) / np.sqrt(2 * np.pi), "--", color=INK, linewidth=1, label="standard normal")


def _among_replications(axes: Any, observed: Floats, replicated: Floats) -> None:
    """Draw the data's percentiles against the range of those of replicated data sets, less their median."""
    ranks = np.unique(np.linspace(0, len(observed) - 1, 101).round().astype(int)[1:-1])
    low, middle, high = np.quantile(np.sort(replicated)[:, ranks], [0.025, 0.5, 0.975], axis=0)
    x = 100 * (ranks + 0.5) / len(observed)
    axes.fill_between(x, low - middle, high - middle, color=POSTERIOR, alpha=0.2, lw=0, label="95% of replications")
    axes.plot(x, np.sort(observed)[ranks] - middle, color=INK, linewidth=1.2, label="observed")
