"""A rectangular grid in one form, however a file writes it: ascending, east of -180 degrees, and without jitter."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import pandas as pd
from scipy import sparse

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats, Ints, Sparse, inverse_order
from fipsdask.model.covariances.correlation import EARTH_RADIUS_KM
from fipsdask.model.labels import SPACING_SHARE

JITTER = 4e-5  # degrees: a float32 step at a longitude of 360


@dataclass(frozen=True, eq=False)
class Grid:
    """Cell centres, in degrees or else in metres. Cells count eastward first."""

    north: Floats
    east: Floats
    is_spherical: bool = True
    stated_edges: tuple[Floats | None, Floats | None] = (None, None)  # where they are not halfway between centres

    @classmethod
    def of(cls, north: Floats, east: Floats, is_spherical: bool) -> tuple[Grid, Ints]:
        """Return the grid of a file's coordinates, and its cell for each of the file's."""
        east = _wrapped(east) if is_spherical else east
        for axis in (north, east):
            if not len(axis) or not np.isfinite(axis).all() or (np.diff(np.sort(axis)) < JITTER).any():
                raise InputError(f"The coordinates {axis[:3]}... are empty, missing or repeated.")
        if is_spherical and np.abs(north).max() > 90.01:
            raise InputError(f"The latitudes reach {np.abs(north).max():g}. Are they and the longitudes swapped?")
        rows, columns = (inverse_order(np.argsort(axis)) for axis in (north, east))
        grid = cls(_steady(np.sort(north)), _steady(np.sort(east)), is_spherical)
        return grid, (rows[:, None] * len(east) + columns).ravel()

    @classmethod
    def union(cls, grids: Sequence[Grid]) -> Grid:
        """Return the smallest grid that holds some grids of one lattice."""
        first, axes = grids[0], []
        if all(grid.shape == first.shape and first.locate(grid) is not None for grid in grids):
            return first
        for name in ("north", "east"):
            own = [getattr(grid, name) for grid in grids]
            step, centres = min(map(_spacing, own)), np.concatenate(own)
            centres = _wrapped(centres) if name == "east" and first.is_spherical else centres
            count = round(float(np.ptp(centres) / step)) + 1
            axes.append(_steady(np.linspace(centres.min(), centres.max(), count)))
        joined = cls(axes[0], axes[1], first.is_spherical)
        for grid in grids:
            if joined.locate(grid) is None:
                raise InputError(f"The footprints lie on grids whose cells do not line up: {first} and {grid}.")
        return joined

    def widened(self, south: float, north: float, west: float, east: float) -> Grid:
        """Return this grid with the further cells of its lattice whose centres lie within some limits."""
        self._check_box("extent", south, north, west, east)
        turn = 360 * round((self.east.mean() - (west + east) / 2) / 360) if self.is_spherical else 0
        axes = []
        for own, edges, limits in zip(
            (self.north, self.east), self.edges, ([south, north], [west + turn, east + turn]), strict=True
        ):
            step = np.ptp(edges) / len(own)
            low, high = (np.array(limits) - own[0]) / step
            first, last = min(np.ceil(low - SPACING_SHARE), 0), max(np.floor(high + SPACING_SHARE), len(own) - 1)
            axes.append(own[0] + step * np.arange(first, last + 1))
        return Grid.of(axes[0], axes[1], self.is_spherical)[0]

    def within(self, south: float, north: float, west: float, east: float) -> np.ndarray:
        """Return whether each cell's centre lies within some limits, whose longitudes may be written in any turn."""
        self._check_box("crop", south, north, west, east)
        beyond = (self.east - west + JITTER) % 360 if self.is_spherical else self.east - west + JITTER
        rows = (self.north >= south - JITTER) & (self.north <= north + JITTER)
        return np.outer(rows, (beyond >= 0) & (beyond <= east - west + 2 * JITTER)).ravel()

    def _check_box(self, key: str, south: float, north: float, west: float, east: float) -> None:
        if self.is_spherical and (max(-south, north) > 90 or east - west > 360):
            raise InputError(f"The {key} {[south, north, west, east]} is no [south, north, west, east] in degrees.")

    def places(self, cells: Ints) -> tuple[Floats, Floats]:
        """Return the centres of some cells. Those at both ends of a global grid get longitudes that join up."""
        rows, columns = np.divmod(cells, len(self.east))
        return self.north[rows], _wrapped(self.east[columns]) if self.is_global else self.east[columns]

    @property
    def is_global(self) -> bool:
        return self.is_spherical and float(np.ptp(self.east)) + 1.5 * _spacing(self.east) > 360

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.north), len(self.east)

    @property
    def size(self) -> int:
        return len(self.north) * len(self.east)

    @property
    def names(self) -> tuple[str, str]:
        return ("lat", "lon") if self.is_spherical else ("y", "x")

    @property
    def index(self) -> pd.MultiIndex:
        return pd.MultiIndex.from_product([self.north, self.east], names=self.names)

    def __str__(self) -> str:
        axes = zip(self.names, (self.north, self.east), strict=True)
        return " by ".join(f"{len(axis)} {name} from {axis[0]:g} to {axis[-1]:g}" for name, axis in axes)

    @property
    def key(self) -> tuple[object, ...]:
        """What equal grids share."""
        arrays = (self.north, self.east, *self.stated_edges)
        return self.is_spherical, *(None if own is None else own.tobytes() for own in arrays)

    @cached_property
    def edges(self) -> tuple[Floats, Floats]:
        if min(self.shape) < 2:
            raise InputError(f"The size of the cells of a grid of {self} is unknown. It needs two along each side.")
        north, east = (
            self.halfway(centres) if stated is None else stated
            for centres, stated in zip((self.north, self.east), self.stated_edges, strict=True)
        )
        return np.clip(north, -90, 90) if self.is_spherical else north, east

    @staticmethod
    def halfway(centres: Floats) -> Floats:
        """Return the edges that lie halfway between centres, and as far beyond the outer ones."""
        first, last = 1.5 * centres[0] - 0.5 * centres[1], 1.5 * centres[-1] - 0.5 * centres[-2]
        return np.concatenate([[first], (centres[1:] + centres[:-1]) / 2, [last]])

    @cached_property
    def areas(self) -> Floats:
        """Each cell's square metres."""
        scale = np.radians(1) * (1e3 * EARTH_RADIUS_KM) ** 2 if self.is_spherical else 1.0
        return scale * np.outer(np.diff(self._measure(self.edges[0])), np.diff(self.edges[1])).ravel()

    def _measure(self, north: Floats) -> Floats:
        return np.sin(np.radians(north)) if self.is_spherical else north

    def locate(self, other: Grid) -> Ints | None:
        """Return this grid's cell for each of another's, or None if it lacks some, or theirs are of another size."""
        return _locate(self, other)

    def shares(self, other: Grid) -> tuple[Sparse, Sparse]:
        """Return for each axis the share of each of this grid's cells that each of another's covers."""
        if other.is_spherical != self.is_spherical:
            raise InputError(f"Its grid is {other}, but the footprints' is {self}. Put it on theirs.")
        (north, east), (their_north, their_east) = self.edges, other.edges
        turns = (-360, 0, 360) if self.is_spherical else (0,)
        across = [_overlaps(east, _snapped(their_east + turn, east)) for turn in turns]
        down = _overlaps(self._measure(north), self._measure(_snapped(their_north, north)))
        return down, sum(across[1:], across[0])

    def refined(self, other: Grid) -> tuple[Grid, Ints]:
        """Return the grid of the pieces into which another's edges cut these cells, and the cell of each piece."""
        edges, centres, places = [], [], []
        for own, theirs, turns in zip(self.edges, other.edges, ([0], [-360, 0, 360]), strict=True):
            cuts = np.concatenate([_snapped(theirs + turn * self.is_spherical, own) for turn in turns])
            edges.append(np.union1d(own, cuts[(cuts > own[0]) & (cuts < own[-1])]))
            centres.append((edges[-1][1:] + edges[-1][:-1]) / 2)
            places.append(np.searchsorted(own, edges[-1][:-1], "right") - 1)
        pieces = Grid(centres[0], centres[1], self.is_spherical, (edges[0], edges[1]))
        return pieces, (places[0][:, None] * len(self.east) + places[1]).ravel()

    def coarsened(self, factors: tuple[int, int]) -> tuple[Grid, Ints]:
        """Return the grid of blocks of cells, counted from the south-west corner, and each cell's block."""
        rows, columns = (np.arange(size) // factor for size, factor in zip(self.shape, factors, strict=True))
        north, east = (
            np.round(np.bincount(own, centres) / np.bincount(own), 8)
            for own, centres in ((rows, self.north), (columns, self.east))
        )
        return Grid(north, east, self.is_spherical), (rows[:, None] * len(east) + columns).ravel()


def _wrapped(east: Floats) -> Floats:
    """Return longitudes from -180, running on past 180 if the grid straddles that meridian."""
    east = east - 360 * np.floor((east + 180 + JITTER) / 360)
    ordered = np.sort(east)
    gaps = np.diff(ordered)
    if len(gaps) and gaps.max() > 1.5 * (ordered[0] + 360 - ordered[-1]):
        return np.where(east <= ordered[gaps.argmax()], east + 360, east)
    return east


def _spacing(centres: Floats) -> float:
    return float(np.diff(centres).min(initial=1.0 if len(centres) < 2 else np.inf))


def _steady(centres: Floats) -> Floats:
    """Return the centres that rounding to float32 has blurred: evenly spaced, and of few decimals if they fit."""
    if len(centres) > 2:
        count = np.arange(len(centres))
        line = np.polynomial.Polynomial.fit(count, centres, 1)(count)
        if np.abs(line - centres).max() < SPACING_SHARE * _spacing(centres):
            centres = line
    rounded = np.round(centres, 4) + 0.0
    return rounded if np.abs(rounded - centres).max() < JITTER / 2 else np.round(centres, 8)


@lru_cache(maxsize=16)
def _locate(grid: Grid, other: Grid) -> Ints | None:
    found = []
    for name in ("north", "east"):
        own, theirs = getattr(grid, name), getattr(other, name)
        if name == "east" and grid.is_spherical:
            theirs = theirs - 360 * np.floor((theirs - own[0] + _spacing(own) / 2) / 360)
        found.append(pd.Index(own).get_indexer(theirs, "nearest", tolerance=SPACING_SHARE * _spacing(own)))
        if (found[-1] < 0).any() or (np.diff(found[-1]) % len(own) != 1).any():
            return None
    return (found[0][:, None] * len(grid.east) + found[1]).ravel() if grid.is_spherical == other.is_spherical else None


def _snapped(edges: Floats, onto: Floats) -> Floats:
    """Move edges that nearly meet others onto them, so that rounding leaves no slivers."""
    tolerance = SPACING_SHARE * min(_spacing(edges), _spacing(onto))
    nearest = pd.Index(onto).get_indexer(edges, "nearest", tolerance=tolerance)
    return np.where(nearest < 0, edges, onto[nearest])


def _overlaps(edges: Floats, others: Floats) -> Sparse:
    cuts = np.union1d(edges, others)
    i, j = (np.searchsorted(own, cuts[:-1], "right") - 1 for own in (edges, others))
    both = (i >= 0) & (i < len(edges) - 1) & (j >= 0) & (j < len(others) - 1)
    shares = np.diff(cuts)[both] / np.diff(edges)[i[both]]
    return sparse.csr_array((shares, (i[both], j[both])), (len(edges) - 1, len(others) - 1))
