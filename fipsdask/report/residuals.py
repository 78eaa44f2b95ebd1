"""Figures of the fit to the observations: series, residuals and the predictive check."""

from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from fipsdask.linalg.arrays import Floats
from fipsdask.report import canvas, levels
from fipsdask.report.canvas import INK, POSTERIOR, PRIOR
from fipsdask.report.fit import Z95, ObservationFit

MOST_SERIES, MOST_BLOCKS = 12, 3
LONGEST_GAP = 0.05  # the share of a series' span that a line may bridge


def series(fit: ObservationFit, units: str = "") -> Figure:
    """Draw observed and modelled values, in a panel for each of the sites or blocks that have the most."""
    groups = list(fit.groups())
    most = np.sort(np.argsort([-len(rows) for _, rows, _ in groups], kind="stable")[:MOST_SERIES])
    figure, panels = canvas.panels(len(most), 1 if len(most) < 4 else 2, 1.9 if len(most) < 4 else 1.15, below=0.45)
    for axes, (name, rows, labels) in zip(panels, (groups[k] for k in most), strict=True):
        along = _along(labels)
        x = pd.Series(np.arange(len(rows))) if along is None else labels[along].reset_index(drop=True).sort_values()
        _one_series(axes, x.to_numpy(), fit.table.iloc[rows[x.index]], along is not None and x.dtype.kind == "M")
        canvas.describe(axes, name, "" if x.dtype.kind == "M" else along or "observation", units)
    if len(most) < len(groups):
        figure.text(0.01, 1, f"The {len(most)} longest of {len(groups):,} series", va="top", size=canvas.FONT_SIZE)
    canvas.legend(figure)
    return figure


def _along(labels: pd.DataFrame) -> str | None:
    """Return the level of times, or else the only level that varies if it holds numbers."""
    numbers = [name for name in labels if labels[name].dtype.kind in "iuf"]
    return levels.time_of(labels) or (numbers[0] if len(numbers) == 1 else None)


def _one_series(axes: Any, x: np.ndarray, table: pd.DataFrame, in_time: bool) -> None:
    dense, steps = len(x) > canvas.MOST_SHAPES, np.diff(x)
    half = Z95 * table["predictive_std"].to_numpy()
    prior, posterior = table["prior"].to_numpy(), table["posterior"].to_numpy()
    interval = {"color": POSTERIOR, "alpha": 0.2, "label": "95% predictive interval", "rasterized": dense}
    # Lines suit one instrument's record. Soundings that share times, and a regression's rows, are no curve.
    if in_time and len(x) > 30 and steps.all():
        gaps = np.flatnonzero(steps > LONGEST_GAP * (x[-1] - x[0])) + 1
        at = np.insert(x, gaps, x[gaps])
        prior, posterior, half = (np.insert(values, gaps, np.nan) for values in (prior, posterior, half))
        style: dict[str, Any] = {"linewidth": 0.9}
        if np.isfinite(half).any():
            axes.fill_between(at, posterior - half, posterior + half, linewidth=0, **interval)
    else:
        at, style = x, {"linestyle": "", "marker": "o", "ms": 1.5 if dense else 3.5, "rasterized": dense}
        if np.isfinite(half).any():
            axes.vlines(x, posterior - half, posterior + half, linewidth=1 if dense else 3, **interval)
    axes.plot(at, prior, color=PRIOR, label="prior", **style)
    axes.plot(at, posterior, color=POSTERIOR, label="posterior", **style)
    size = 2 if len(x) > 100 else 5
    axes.plot(x, table["observed"].to_numpy(), ".", color=INK, ms=size, label="observed", rasterized=dense)
    if in_time:
        canvas.date_axis(axes)


def residuals(fit: ObservationFit, units: str = "") -> Figure:
    """Draw for each block modelled against observed values, the residuals, and the data among their replications."""
    blocks = [(block, own) for block, own in fit.space.slices.items() if own.stop > own.start][:MOST_BLOCKS]
    columns, suffix = 2 if fit.replicated is None else 3, f" ({units})" if units else ""
    figure, panels = canvas.panels(columns * len(blocks), columns, 2.3)
    for k, (block, own) in enumerate(blocks):
        table, prefix = fit.table.iloc[own], f"{block}: " if len(blocks) > 1 else ""
        scatter, histogram, *check = panels[columns * k : columns * (k + 1)]
        _scatter(scatter, table)
        canvas.describe(scatter, prefix + "Fit", "observed" + suffix, "modelled" + suffix)
        _histogram(histogram, ((table["observed"] - table["posterior"]) / table["error_std"]).dropna().to_numpy())
        canvas.describe(histogram, prefix + "Residuals", "(observed − posterior) / error std", "density")
        if fit.replicated is not None:
            _among_replications(check[0], table["observed"].to_numpy(), fit.replicated[:, own])
            canvas.describe(check[0], prefix + "Predictive check", "percentile", "less replications' median")
    canvas.legend(figure)
    return figure


def _scatter(axes: Any, table: pd.DataFrame) -> None:
    dense = len(table) > canvas.MOST_SHAPES
    for stage, color in (("prior", PRIOR), ("posterior", POSTERIOR)):
        style = {"ms": 2 if dense else 4, "mew": 0, "alpha": 0.6, "rasterized": dense}
        axes.plot(table["observed"].to_numpy(), table[stage].to_numpy(), "o", color=color, **style)
        axes.plot([], [], "o", color=color, ms=4, label=stage)
    ends = table["observed"].min(), table["observed"].max()
    axes.plot(ends, ends, color=INK, linewidth=0.8)


def _histogram(axes: Any, scores: Floats) -> None:
    reach = max(4.0, np.abs(scores).max(initial=0))
    counts, edges = np.histogram(scores, int(np.clip(2 * np.sqrt(len(scores)), 8, 48)), (-reach, reach))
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
