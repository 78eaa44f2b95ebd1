"""Which part of a grid a map shows."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats, Ints, members
from fipsdask.report.maps import Fields

STRAY = 0.01  # the share of a region's cells, on each side, that may fall outside the view: far islands
SEEN = 0.15  # of the largest reduction of uncertainty: where there is more, the observations see the fluxes
MARGIN, LEAST_MARGIN = 0.12, 3  # of the view's size, and in cells
WORTH_ZOOMING = 0.6  # of the grid's area
GAP = 1.9  # times the steps beside it: a wider one has no cells


def view(fields: Fields, extent: Sequence[float] | None = None) -> tuple[Fields, Floats]:
    """Return the fields on longitudes without a break in the view, and its south, north, west and east.

    Unless it is given, the view holds the regions of the totals, or else the cells that the observations see.
    """
    if extent is not None and not (len(extent) == 4 and extent[0] < extent[1] and extent[2] < extent[3]):
        raise InputError(f"The extent {list(extent)} is no [south, north, west, east]. For 170°W past 180°, give 190.")
    if fields.in_degrees:
        fields = _unbroken(fields, None if extent is None else (extent[2] + extent[3]) / 2)
    fields = _with_gaps(_with_gaps(fields, 0), 1)
    whole = np.r_[edges(fields.y)[[0, -1]], edges(fields.x)[[0, -1]]]
    if extent is not None:
        if extent[0] >= whole[1] or extent[1] <= whole[0] or extent[2] >= whole[3] or extent[3] <= whole[2]:
            raise InputError(f"The extent {list(extent)} misses the grid, which spans {whole.round(2).tolist()}.")
        return fields, np.array(extent, float)
    boxes = (_around(fields, groups, whole) for groups in _subjects(fields))
    return fields, next((box for box in boxes if _area(box) < WORTH_ZOOMING * _area(whole)), whole)


def edges(centres: Floats) -> Floats:
    halves = np.diff(centres) / 2 if len(centres) > 1 else np.array([0.5])
    return np.r_[centres[0] - halves[0], centres[:-1] + halves[: len(centres) - 1], centres[-1] + halves[-1]]


def _subjects(fields: Fields) -> list[list[Ints]]:
    """Return what a view might hold, the best first: each as groups of cells."""
    found: list[list[Ints]] = []
    if fields.countries is not None and len(cells := np.flatnonzero(fields.countries >= 0)):
        _, codes = np.unique(fields.countries.ravel()[cells], return_inverse=True)
        found.append([cells[own] for own in members(codes)])
    if fields.reduction is not None and (most := np.nanmax(fields.reduction, initial=0)) > 0:
        found.append([np.flatnonzero(fields.reduction > SEEN * most)])
    return found


def _around(fields: Fields, groups: Sequence[Ints], whole: Floats) -> Floats:
    """Return the box around some groups of cells and the sites near them, with a margin and no extreme shape."""
    ends = []
    for cells in groups:
        down, across = np.divmod(cells, len(fields.x))
        ends += list(np.quantile([fields.y[down], fields.x[across]], [STRAY, 1 - STRAY], axis=1))
    points = np.array(ends)
    if fields.sites is not None:
        places, size = fields.sites[["lat", "lon"]].to_numpy(float), np.ptp(points, axis=0).max()
        is_near = (places > points.min(0) - size / 2) & (places < points.max(0) + size / 2)
        points = np.vstack([points, places[is_near.all(1)]])
    middle, spans = (points.min(0) + points.max(0)) / 2, np.ptp(points, axis=0)
    cell = np.array([(whole[1] - whole[0]) / len(fields.y), (whole[3] - whole[2]) / len(fields.x)])
    spans += 2 * np.maximum(MARGIN * spans, LEAST_MARGIN * cell)
    factor = stretch(fields, middle[0])
    spans = np.maximum(spans, [0.6 * spans[1] / factor, 0.9 * spans[0] * factor])
    low, high = np.maximum(middle - spans / 2, whole[::2]), np.minimum(middle + spans / 2, whole[1::2])
    return np.column_stack([low, high]).ravel()


def stretch(fields: Fields, latitude: float) -> float:
    """Return how much longer a unit of y is than one of x."""
    return 1 / max(float(np.cos(np.radians(latitude))), 0.2) if fields.in_degrees else 1.0


def _area(box: Floats) -> float:
    return float((box[1] - box[0]) * (box[3] - box[2]))


def _unbroken(fields: Fields, middle: float | None) -> Fields:
    """Cut the circle of longitudes at the grid's widest gap, or if it has none, opposite to what is to be shown."""
    turned = np.sort(fields.x % 360)
    gaps = np.diff(turned, append=turned[0] + 360)
    if len(gaps) < 3 or gaps.max() > GAP * np.median(gaps):
        own = turned[gaps.argmax()] + gaps.max() / 2 + 180
        middle = own - 360 * np.round((own - (middle or 0) - 1e-6) / 360)
    elif middle is None:
        subject = next(iter(_subjects(fields)), [np.zeros(0, int)])
        towards = np.exp(1j * np.radians(fields.x[np.concatenate(subject) % len(fields.x)]))
        is_compact = len(towards) and abs(towards.mean()) > 0.7
        middle = float(np.angle(towards.mean(), deg=True)) if is_compact else 0.0
    x, order = np.unique((fields.x - middle + 180) % 360 + middle - 180, return_index=True)
    if fields.sites is not None:
        fields = replace(
            fields, sites=fields.sites.assign(lon=(fields.sites["lon"] - middle + 180) % 360 + middle - 180)
        )
    return fields.along(1, x, order)


def _with_gaps(fields: Fields, axis: int) -> Fields:
    """Add blank cells beside each gap of an axis, or the cells there would stretch across it."""
    centres = (fields.y, fields.x)[axis]
    steps = np.diff(centres)
    if len(steps) < 2:
        return fields
    before, after = np.r_[steps[1], steps[:-1]], np.r_[steps[1:], steps[-2]]
    if not len(gaps := np.flatnonzero(steps > GAP * np.maximum(before, after))):
        return fields
    added = np.r_[centres[gaps] + before[gaps], centres[gaps + 1] - after[gaps]]
    every, order = np.unique(np.r_[centres, added], return_index=True)
    return fields.along(axis, every, np.where(order < len(centres), order, -1))
