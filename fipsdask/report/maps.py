"""Maps of the prior, the posterior, their difference and the reduction of uncertainty."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
lazy from matplotlib.figure import Figure

from fipsdask.linalg.arrays import Floats, cut
from fipsdask.model import labels
from fipsdask.model.grids import LEAST_FILL, SMALL_GRID
from fipsdask.model.space import Space
from fipsdask.posterior.posterior import Posterior
from fipsdask.report import canvas, levels

SLAB_ENTRIES = 2**20
TOP = 99.5  # the percentile at which colours end, so that one hot spot does not hide the rest


@dataclass(frozen=True, eq=False)
class Fields:
    """Averages over time and any other levels, each y by x."""

    y: Floats
    x: Floats
    prior: Floats
    posterior: Floats
    reduction: Floats | None
    units: str = ""
    in_degrees: bool = True
    countries: np.ndarray | None = None  # the number of the country that holds most of each cell, or -1


def gridded(space: Space) -> dict[str, tuple[str, str]]:
    """Return the blocks that lie on a grid, each with its levels of latitude and longitude."""
    found = {}
    for block, index in space.blocks.items():
        y, x = levels.named(index.names, labels.LATITUDES), levels.named(index.names, labels.LONGITUDES)
        if y is not None and x is not None and len(index):
            down, across = labels.level(index, y)[1], labels.level(index, x)[1]
            numeric = down.dtype.kind in "iuf" and across.dtype.kind in "iuf"
            if numeric and len(down) * len(across) <= max(SMALL_GRID, len(index) / LEAST_FILL):
                found[block] = y, x
    return found


def of_block(posterior: Posterior, block: str, variances: Floats | None, units: str = "") -> Fields:
    """Return the fields of a block of `gridded`, given the posterior variances of the whole state if any."""
    (down, y), (across, x) = (labels.sorted_level(posterior.space[block], n) for n in gridded(posterior.space)[block])
    cells, own = np.ravel_multi_index((down, across), (len(y), len(x))), posterior.space.slices[block]
    counts = np.bincount(cells, minlength=len(y) * len(x))

    def average(values: Floats) -> Floats:
        return (np.bincount(cells, values[own], len(counts)) / np.where(counts, counts, np.nan)).reshape(len(y), -1)

    problem, reduction = posterior.problem, None
    if variances is not None:
        reduction = _reduction(average(problem.prior_cov.variances.values), average(variances))
    before, after = average(problem.prior.values), average(posterior.mean.values)
    return Fields(y.to_numpy(float), x.to_numpy(float), before, after, reduction, units)


def of_fluxes(fluxes: xr.Dataset) -> Fields:
    """Return the fields of a dataset in the PARIS layout, read a slab at a time. Each step counts by its length."""
    y, x = (str(dim) for dim in fluxes["flux_total_posterior"].dims[-2:])
    down, across = (np.argsort(fluxes[dim].to_numpy()) for dim in (y, x))
    lengths = np.ptp(fluxes["time_bnds"].to_numpy().reshape(-1, 2), axis=1) if "time_bnds" in fluxes else np.zeros(1)

    def average(name: str, power: int = 1) -> Floats:
        array = fluxes[name]
        weights = lengths.astype(float) if lengths.all() else np.ones(len(array) if array.ndim > 2 else 1)
        total = sum(np.tensordot(weights[some], slab**power, 1) for some, slab in _slabs(array, y, x))
        return np.asarray(total / weights.sum())[down][:, across]

    stages, reduction, countries = ("prior", "posterior"), None, None
    if all(f"stdev_flux_total_{stage}" in fluxes for stage in stages):
        reduction = _reduction(*(average(f"stdev_flux_total_{stage}", 2) for stage in stages))
    if "country_fraction" in fluxes and fluxes["country_fraction"].size:
        countries = _largest_shares(fluxes["country_fraction"], y, x)[down][:, across]
    prior, posterior = (average(f"flux_total_{stage}") for stage in stages)
    units, in_degrees = fluxes["flux_total_posterior"].attrs.get("units", ""), y in labels.LATITUDES
    ys, xs = fluxes[y].to_numpy()[down], fluxes[x].to_numpy()[across]
    return Fields(ys, xs, prior, posterior, reduction, units, in_degrees, countries)


def _slabs(array: xr.DataArray, y: str, x: str) -> Iterator[tuple[slice, Floats]]:
    """Yield runs of a stack of maps, or of a single map."""
    array = array.transpose(..., y, x) if array.ndim > 2 else array.expand_dims("map")
    for some in cut(len(array), SLAB_ENTRIES // (array.sizes[y] * array.sizes[x])):
        yield some, array[some].to_numpy().astype(float)


def _largest_shares(fractions: xr.DataArray, y: str, x: str) -> np.ndarray:
    """Return the country that holds most of each cell, or -1 where all together hold less than half of it."""
    held, largest, countries = np.zeros((3, fractions.sizes[y], fractions.sizes[x]))
    for some, slab in _slabs(fractions, y, x):
        shares = np.nan_to_num(slab)
        countries = np.where(shares.max(0) > largest, some.start + shares.argmax(0), countries)
        held, largest = held + shares.sum(0), np.maximum(largest, shares.max(0))
    return np.where(held >= 0.5, countries, -1).astype(int)


def _reduction(before: Floats, after: Floats) -> Floats:
    with np.errstate(invalid="ignore"):
        return 1 - np.sqrt(after / np.where(before > 0, before, np.nan))


def draw(fields: Fields) -> Figure:
    both, change = np.stack([fields.prior, fields.posterior]), fields.posterior - fields.prior
    top, reach = _top(both), _top(change)
    # Sinks get a scale about zero. A few slightly negative estimates of a source do not.
    signed = np.nanmin(both, initial=0) < -top / 2 or np.nanmin(fields.prior, initial=0) < -top / 10
    scale = ("RdBu_r", -top, top) if signed else ("YlOrBr", 0.0, top)
    shown = {
        "Prior": (fields.prior, *scale, fields.units),
        "Posterior": (fields.posterior, *scale, fields.units),
        "Posterior − prior": (change, "RdBu_r", -reach, reach, fields.units),
    }
    if fields.reduction is not None:
        percent = 100 * fields.reduction
        shown["Uncertainty reduction"] = (percent, "GnBu", 0.0, min(_top(percent), 100), "%")
    ys, xs = _edges(fields.y), _edges(fields.x)
    stretch = 1 / max(np.cos(np.radians(fields.y.mean())), 0.2) if fields.in_degrees else 1.0
    shape = np.clip(stretch * np.ptp(ys) / np.ptp(xs), 0.3, 1.2)
    figure, panels = canvas.panels(len(shown), 2, 3.5 * float(shape), left=0.5, below=0.35, right=1.0)
    borders = None if fields.countries is None else _borders(fields.countries, ys, xs)
    for axes, (title, (values, colors, low, high, units)) in zip(panels, shown.items(), strict=True):
        image = axes.pcolorfast(xs, ys, np.ma.masked_invalid(values), cmap=colors, vmin=low, vmax=high)
        if borders is not None:
            axes.plot(*borders, color=canvas.INK, linewidth=0.5, scalex=False, scaley=False)
        axes.spines[:].set_visible(True)
        if fields.in_degrees:
            axes.xaxis.set_major_formatter("{x:g}°")
            axes.yaxis.set_major_formatter("{x:g}°")
        canvas.describe(axes, title)
        beyond = np.nanmin(values, initial=low) < low, np.nanmax(values, initial=high) > high
        extend = ("neither", "min", "max", "both")[beyond[0] + 2 * beyond[1]]
        bar = figure.colorbar(image, axes.inset_axes((1.03, 0, 0.035, 1)), extend=extend)
        bar.ax.locator_params(nbins=4)
        bar.ax.tick_params(labelsize=canvas.FONT_SIZE - 1, length=2)
        bar.ax.yaxis.get_offset_text().set(size=canvas.FONT_SIZE - 1, ha="left")
        bar.ax.spines["outline"].set_visible(False)
        bar.set_label(canvas.label(units), size=canvas.FONT_SIZE)
    return figure


def _top(values: Floats) -> float:
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    return float(np.percentile(sizes, TOP)) if len(sizes) else 1.0


def _edges(centres: Floats) -> Floats:
    halves = np.diff(centres) / 2 if len(centres) > 1 else np.array([0.5])
    return np.r_[centres[0] - halves[0], centres[:-1] + halves[: len(centres) - 1], centres[-1] + halves[-1]]


def _borders(countries: np.ndarray, ys: Floats, xs: Floats) -> Any:
    """Return the x and y of a broken line along the cell edges that part two countries."""
    i, j = np.nonzero(countries[:, 1:] != countries[:, :-1])
    k, m = np.nonzero(countries[1:] != countries[:-1])
    gaps = np.full(len(i) + len(k), np.nan)
    x = np.column_stack([np.r_[xs[j + 1], xs[m]], np.r_[xs[j + 1], xs[m + 1]], gaps])
    y = np.column_stack([np.r_[ys[i], ys[k + 1]], np.r_[ys[i + 1], ys[k + 1]], gaps])
    return x.ravel(), y.ravel()
