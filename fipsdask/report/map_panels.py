"""Maps of the prior, the posterior, their difference and the reduction of uncertainty."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib import colors as norms
lazy from matplotlib import patheffects

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats
from fipsdask.report import canvas
from fipsdask.report.map_view import edges, stretch, view
from fipsdask.report.maps import Fields
from fipsdask.report.outlines import outlines

TOP = 99.5  # the percentile at which colours end, so that one hot spot does not hide the rest
DECADES = 3  # of a logarithmic scale
MOST_NAMED, MOST_SITES = 15, 60
LINES = {"coasts": (canvas.INK, 0.45), "borders": ("#5b6773", 0.45), "regions of the totals": ("#8e44ad", 0.8)}


@dataclass(frozen=True)
class MapStyle:
    extent: Sequence[float] | None = None
    colors: str | None = None  # these three are those of the prior and the posterior
    limits: Sequence[float] | None = None
    log: bool = False


def draw(fields: Fields, style: MapStyle) -> canvas.Sheet:
    fields, box = view(fields, style.extent)
    rows, columns = (_within(edges(own), *ends) for own, ends in ((fields.y, box[:2]), (fields.x, box[2:])))
    ys, xs = edges(fields.y)[rows.start : rows.stop + 1], edges(fields.x)[columns.start : columns.stop + 1]
    prior, posterior = fields.prior[rows, columns], fields.posterior[rows, columns]
    scale, reach, units = _scale(prior, posterior, style), _top(posterior - prior), canvas.typeset(fields.units)
    shown = {
        "Prior": (prior, *scale, units),
        "Posterior": (posterior, *scale, units),
        "Posterior − prior": (posterior - prior, "RdBu_r", norms.Normalize(-reach, reach), units),
    }
    if fields.reduction is not None:
        percent = 100 * fields.reduction[rows, columns]
        shown["Uncertainty reduction"] = (percent, "GnBu", norms.Normalize(0, np.clip(_top(percent), 1, 100)), "%")
    lines = {kind: _joined(outlines(kind, *box), box) for kind in ("coasts", "borders") if fields.in_degrees}
    if fields.countries is not None:
        lines["regions of the totals"] = _between(fields.countries[rows, columns], ys, xs)
    shape = stretch(fields, float(box[:2].mean())) * (box[1] - box[0]) / (box[3] - box[2])
    sheet = canvas.Sheet(len(shown), 2, np.clip(shape, 0.2, 3), left=0.55, below=0.35, right=0.9, is_shaped=True)
    for axes, (title, (values, colors, norm, units)) in zip(sheet.panels, shown.items(), strict=True):
        image = axes.pcolorfast(xs, ys, np.ma.masked_invalid(values), cmap=colors, norm=norm)
        for name, points in lines.items():
            if len(points):
                label = None if name in ("coasts", "borders") else name
                axes.plot(*points.T, color=LINES[name][0], linewidth=LINES[name][1], label=label)
        if fields.sites is not None:
            _mark(axes, fields.sites, box)
        axes.set(ylim=box[:2], xlim=box[2:], facecolor="#eef0f2")
        axes.spines[:].set_visible(True)
        if fields.in_degrees:
            axes.xaxis.set_major_formatter(lambda x, _: _degrees((x + 180) % 360 - 180, "WE"))
            axes.yaxis.set_major_formatter(lambda y, _: _degrees(y, "SN"))
        canvas.describe(axes, title)
        _color_bar(axes, image, values, units)
    return sheet


def _within(bounds: Floats, low: float, high: float) -> slice:
    """Return the cells that reach between two limits."""
    first, last = np.searchsorted(bounds, low, "right") - 1, np.searchsorted(bounds, high)
    return slice(max(int(first), 0), min(int(last), len(bounds) - 1))


def _scale(prior: Floats, posterior: Floats, style: MapStyle) -> tuple[str, Any]:
    """Sinks get a scale about zero. A few slightly negative estimates of a source do not."""
    top = _top(np.stack([prior, posterior]))
    is_signed = np.nanmin(posterior, initial=0) < -top / 2 or np.nanmin(prior, initial=0) < -top / 10
    low, high = style.limits or (top / 10**DECADES if style.log else -top * is_signed, top)
    if low >= high or (style.log and low <= 0):
        raise InputError(f"The limits are {[low, high]}. Give the lower first, and for log=True both above 0.")
    norm = norms.LogNorm(low, high) if style.log else norms.Normalize(low, high)
    return style.colors or ("RdBu_r" if low < 0 < high else "YlOrBr"), norm


def _top(values: Floats) -> float:
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    return float(np.percentile(sizes, TOP)) if len(sizes) else 1.0


def _degrees(value: float, sides: str) -> str:
    size = round(abs(value), 6)
    return f"{size:g}°" + ("" if size in (0, 180) else sides[int(value > 0)])


def _color_bar(axes: Any, image: Any, values: Floats, units: str) -> None:
    low, high = image.get_clim()
    is_below, is_above = bool((values < low).any()), bool((values > high).any())
    extend = ("neither", "min", "max", "both")[is_below + 2 * is_above]
    bar = axes.figure.colorbar(image, axes.inset_axes((1.03, 0, 0.04, 1)), extend=extend)
    if isinstance(image.norm, norms.LogNorm):
        bar.minorticks_off()
    else:
        bar.ax.locator_params(nbins=4)
        bar.ax.ticklabel_format(axis="y", useOffset=False, scilimits=(-2, 4))
    bar.ax.tick_params(labelsize=canvas.FONT_SIZE - 1, length=2)
    bar.ax.yaxis.get_offset_text().set(size=canvas.FONT_SIZE - 1, ha="left")
    bar.ax.spines["outline"].set_visible(False)
    bar.set_label(canvas.label(units), size=canvas.FONT_SIZE)


def _mark(axes: Any, sites: pd.DataFrame, box: Floats) -> None:
    """Mark the sites that stand still, and the places of all other observations."""
    is_moving = sites["site"].duplicated(keep=False) | (len(sites) > MOST_SITES and sites["site"].is_unique)
    is_shown = sites["lat"].between(*box[:2]) & sites["lon"].between(*box[2:])
    if len(moving := sites[is_shown & is_moving]):
        dense = len(moving) > canvas.MOST_SHAPES
        style = {"color": canvas.INK, "ms": 1.5 if dense else 3.5, "mew": 0, "rasterized": dense}
        axes.plot(moving["lon"], moving["lat"], "o", label="observations", **style)
    if len(towers := sites[is_shown & ~is_moving]):
        axes.plot(towers["lon"], towers["lat"], "^", color=canvas.INK, ms=6.5, mec="white", mew=0.6, label="sites")
    if len(towers) <= MOST_NAMED and axes is axes.figure.axes[0]:
        halo = [patheffects.withStroke(linewidth=2, foreground="white")]
        for name, lat, lon in towers.drop_duplicates(["lat", "lon"])[["site", "lat", "lon"]].to_numpy():
            side = -1 if lon > 0.25 * box[2] + 0.75 * box[3] else 1
            style = {"size": canvas.FONT_SIZE - 1.5, "ha": "left" if side > 0 else "right", "path_effects": halo}
            axes.annotate(canvas.label(name, 14), (lon, lat), (4 * side, 3), textcoords="offset points", **style)


def _joined(lines: Sequence[Floats], box: Floats) -> Floats:
    """Return one broken line of the stretches that lie in or near a view."""
    points = np.vstack([np.zeros((0, 2)), *(part for line in lines for part in (line, [[np.nan, np.nan]]))])
    (x, y), reach = points.T, 0.2 * max(box[1] - box[0], box[3] - box[2], 5)
    is_near = (y > box[0] - reach) & (y < box[1] + reach) & (x > box[2] - reach) & (x < box[3] + reach)
    is_near &= (x % 360 != 180) & (y > -90) & ((x % 360 != 0) | (y > -68))  # where the data cut land in two
    return np.where(is_near[:, None], points, np.nan)[is_near | np.roll(is_near, 1)]


def _between(countries: np.ndarray, ys: Floats, xs: Floats) -> Floats:
    """Return a broken line along the cell edges that part two regions."""
    i, j = np.nonzero(countries[:, 1:] != countries[:, :-1])
    k, m = np.nonzero(countries[1:] != countries[:-1])
    gaps = np.full(len(i) + len(k), np.nan)
    x = np.column_stack([np.r_[xs[j + 1], xs[m]], np.r_[xs[j + 1], xs[m + 1]], gaps])
    y = np.column_stack([np.r_[ys[i], ys[k + 1]], np.r_[ys[i + 1], ys[k + 1]], gaps])
    return np.column_stack([x.ravel(), y.ravel()])
