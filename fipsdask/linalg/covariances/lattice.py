"""Recognise points that lie on a grid with evenly spaced columns, whatever their order and whichever are missing."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from fipsdask.linalg.arrays import EPSILON, Floats, Ints

type Metric = Literal["plane", "chord", "arc"]

JITTER_STEPS = 2  # of float32, by which a coordinate may miss its place,
JITTER_SHARE = 5e-3  # provided that this is less than such a share of the spacing
MOST_EMPTY = 50  # nodes for each point. Beyond, the points count as scattered.


@dataclass(frozen=True, eq=False)
class Axis:
    """Coordinates as origin + step * places. The places are whole numbers, but for those of an uneven end."""

    origin: float
    step: float
    places: Floats
    is_even: np.ndarray
    circle: int | None = None  # the steps in 360 degrees, if that is a whole number

    @property
    def values(self) -> Floats:
        return self.origin + self.step * self.places

    @property
    def count(self) -> int:
        return int(self.places[self.is_even].max()) + 1


@dataclass(frozen=True, eq=False)
class Lattice:
    """Points on rows and columns, in degrees on a sphere and in any unit on a plane."""

    north: Floats  # of each row
    row: Ints  # of each point
    east: Axis
    metric: Metric
    row_step: float | None = None  # of a plane whose rows and columns are all evenly spaced

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.north), self.east.count

    @property
    def strays(self) -> Ints:
        """The points of an uneven column, which lie on no node."""
        return np.flatnonzero(~self.east.is_even)

    @property
    def coordinates(self) -> tuple[Floats, Floats]:
        """Each point's north and east, without the jitter."""
        return self.north[self.row], self.east.values

    def distances(self, north: Floats, other: Floats, columns_apart: Floats) -> Floats:
        """Return distances, in radii on a sphere. The arguments broadcast."""
        apart = self.east.step * columns_apart
        if self.metric == "plane":
            return np.asarray(np.sqrt((north - other) ** 2 + apart**2))
        north, other, apart = np.radians(north), np.radians(other), np.radians(apart)
        cosines = np.cos(north) * np.cos(other)
        near = np.sqrt(np.sin((north - other) / 2) ** 2 + cosines * np.sin(apart / 2) ** 2)  # half of the chord
        if self.metric == "chord":
            return np.asarray(2 * near)
        if near.max() < 0.999:
            return np.asarray(2 * np.arcsin(near))
        far = np.sqrt(np.sin((north + other) / 2) ** 2 + cosines * np.cos(apart / 2) ** 2)  # to the antipode
        return np.asarray(2 * np.arctan2(near, far))


def lattice_of(north: Floats, east: Floats, metric: Metric) -> Lattice | None:
    """Return the grid on which some points lie, if there is one that they fill reasonably."""
    is_spherical = metric != "plane"
    readings = [east, _in_one_piece(east)] if is_spherical else [east]
    rounding = JITTER_STEPS * _float32_step(east)
    found = [axis for values in readings if (axis := _axis_of(values, rounding, is_spherical))]
    if not found:
        return None
    columns = min(found, key=lambda axis: axis.count)
    rows = None if is_spherical else _axis_of(north, JITTER_STEPS * _float32_step(north), False)
    if rows and rows.is_even.all() and columns.is_even.all():
        centres = rows.origin + rows.step * np.arange(min(rows.count, MOST_EMPTY * len(north)))
        lattice = Lattice(centres, rows.places.astype(np.int64), columns, metric, rows.step)
    else:
        centres, row = np.unique(north, return_inverse=True)
        lattice = Lattice(centres, row, columns, metric)
    return lattice if len(centres) * columns.count < MOST_EMPTY * len(north) else None


def on_unit_sphere(lat: Floats, lon: Floats) -> Floats:
    lat, lon = np.radians(lat), np.radians(lon)
    return np.column_stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)])


def _float32_step(values: Floats) -> float:
    return float(np.finfo(np.float32).eps * np.abs(values).max())


def _in_one_piece(east: Floats) -> Floats:
    """Return longitudes that run eastward from the widest gap between them."""
    distinct = np.unique(east % 360)
    last = distinct[np.diff(distinct, append=distinct[0] + 360).argmax()]
    return np.where(east % 360 > last, east % 360 - 360, east % 360)


def _axis_of(values: Floats, rounding: float, is_longitude: bool) -> Axis | None:
    """Return evenly spaced coordinates as an axis. One end may be uneven, as coarsening leaves it."""
    distinct, which = np.unique(values, return_inverse=True)
    for even in (slice(None), slice(None, -1), slice(1, None)):
        if len(own := distinct[even]) < 3:
            continue
        gaps = np.diff(own)
        whole = np.cumulative_sum(np.rint(gaps / np.quantile(gaps, 0.5, method="lower")), include_initial=True)
        centred = whole - whole.mean()
        step = float(centred @ (own - own.mean()) / (centred @ centred))
        if (miss := _miss(own, whole, step)) > min(rounding, JITTER_SHARE * step):
            continue
        circle: int | None = max(round(360 / step), 1)
        if is_longitude and circle and _miss(own, whole, 360 / circle) <= 2 * miss + 360 * EPSILON:
            step = 360 / circle
        else:
            circle = None
        origin = float(np.mean(own - step * whole))
        places, is_even = (distinct - origin) / step, np.zeros(len(distinct), bool)
        places[even], is_even[even] = whole % circle if circle else whole, True
        return Axis(origin, step, places[which], is_even[which], circle)
    return None


def _miss(values: Floats, places: Floats, step: float) -> float:
    """Return how far the values lie, at most, from even steps."""
    residuals = values - step * places
    return float(np.abs(residuals - residuals.mean()).max())
