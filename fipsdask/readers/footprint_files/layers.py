"""Footprints in one form, whichever model wrote them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from fipsdask.durations import DAY, HOUR
from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats, Ints, Sparse, offsets
from fipsdask.readers.gridded.grid import Grid


@dataclass(frozen=True)
class Receptors:
    """What a file's footprints belong to. What it does not say is None or NaN."""

    times: np.ndarray
    site: str | None = None
    lat: float | Floats = np.nan  # of all, or of each
    lon: float | Floats = np.nan
    height: float | Floats = np.nan  # in metres above the ground
    level: str | None = None  # how the receptor's name spells a height above the sea, or a column
    period: np.timedelta64 | np.ndarray | None = None  # of the observation
    lead: float | Floats = 0.0  # the share of that period which lies before the receptor's time
    is_stilt: bool = True
    has_hours: bool = False  # whether a NAME file holds time-resolved footprints
    is_column: bool = False
    max_level: float = np.nan  # how many of a retrieval's levels the column holds
    top: float = np.nan  # of the column, in metres above the ground
    species: str | None = None
    lifetime: float = np.nan  # in hours, of a gas whose decay the footprints hold


@dataclass(frozen=True)
class Spans:
    """When the fluxes of some layers occur. A time-integrated layer starts and ends at its receptor's time."""

    starts: np.ndarray
    ends: np.ndarray
    is_residual: np.ndarray  # whether a layer stands for all earlier times too

    @classmethod
    def of(cls, starts: np.ndarray, ends: np.ndarray) -> Spans:
        return cls(starts.astype("M8[s]"), ends.astype("M8[s]"), np.zeros(len(starts), bool))

    @classmethod
    def join(cls, parts: Sequence[Spans]) -> Spans:
        columns = zip(*((part.starts, part.ends, part.is_residual) for part in parts), strict=True)
        return cls(*map(np.concatenate, columns))

    def __getitem__(self, which: Ints) -> Spans:
        return Spans(self.starts[which], self.ends[which], self.is_residual[which])

    @property
    def is_integrated(self) -> np.ndarray:
        return np.asarray(self.starts == self.ends)

    def hourly(self) -> tuple[Ints, Spans, Floats]:
        """Cut the layers into hours. Return each piece's layer, its span, and its share of the layer.

        An integrated layer takes the hours of its day, and a residual the 24 that end with its own, so that neither
        meets one hour of a daily cycle.
        """
        starts = np.where(self.is_residual, self.starts + HOUR - DAY, self.starts)
        starts = np.where(self.is_integrated, starts.astype("M8[D]"), starts)
        ends = np.where(self.is_residual | self.is_integrated, starts + DAY, self.ends)
        layers, ranks = pieces(-((starts - ends) // HOUR))
        begins = starts[layers] + ranks * HOUR
        hours = Spans.of(begins, np.minimum(begins + HOUR, ends[layers]))
        return layers, hours, (hours.ends - begins) / (ends - starts)[layers]


def pieces(counts: Ints) -> tuple[Ints, Ints]:
    """Return the item of each piece and its rank there, given how many pieces each item has."""
    items = np.repeat(np.arange(len(counts)), counts)
    return items, np.arange(len(items)) - offsets(counts)[items]


@dataclass(frozen=True)
class Layers:
    """The footprints of some receptors. A layer is one receptor's sensitivity to the mean flux over a span."""

    grid: Grid
    values: Sparse  # layer x cell
    rows: Ints  # each layer's receptor, in ascending order
    spans: Spans
    is_missing: np.ndarray  # for each receptor
    units: str | None = None
    lifetime: float = np.nan  # in hours, where only a file's inside tells it
    lacking_weights: Sequence[str] = ()  # those of a retrieval that a column says it does not hold

    @classmethod
    def single(cls, grid: Grid, values: Sparse, spans: Spans, units: str | None, is_missing: bool = False) -> Layers:
        """Return the layers of one receptor."""
        return cls(grid, values, np.zeros(values.shape[0], int), spans, np.array([is_missing]), units)

    @classmethod
    def stack(cls, parts: Sequence[Layers]) -> Layers:
        """Join the receptors of layers on one grid."""
        starts = offsets([len(part.is_missing) for part in parts])
        return replace(
            parts[0],
            values=sparse.vstack([part.values for part in parts], format="csr"),
            rows=np.concatenate([part.rows + start for part, start in zip(parts, starts, strict=False)]),
            spans=Spans.join([part.spans for part in parts]),
            is_missing=np.concatenate([part.is_missing for part in parts]),
        )

    def cut(self, layers: Ints, spans: Spans, shares: Floats) -> Layers:
        """Return pieces of these layers, given each one's layer, span and share."""
        if len(layers) == len(self.rows):
            return replace(self, spans=spans)
        values = self.values[layers]
        values.data *= np.repeat(shares, np.diff(values.indptr))
        return replace(self, values=values, rows=self.rows[layers], spans=spans)

    def on(self, grid: Grid) -> Layers:
        """Return these layers on a grid that holds their own."""
        if (cells := grid.locate(self.grid)) is None:
            raise InputError(
                f"Its grid of {self.grid} does not lie within the other footprints' of {grid}. If they are crops of "
                "one lattice, give [state] an extent = [south, north, west, east] that holds them all."
            )
        if grid.shape == self.grid.shape:
            return self
        own = self.values
        moved = sparse.csr_array((own.data, cells[own.indices], own.indptr), (own.shape[0], grid.size))
        return replace(self, grid=grid, values=moved)


def without_zeros(dense: Floats, cells: Ints, fill: float = np.nan) -> tuple[Sparse, np.ndarray]:
    """Return a file's layers as CSR over the grid's `cells`, and which of them hold only fills.

    A fill, which is NaN or `fill`, elsewhere means no sensitivity.
    """
    dense = dense.reshape(-1, len(cells))
    if dense.flags.c_contiguous:
        data, places, starts = _nonzero(dense)
    else:  # NAME's times vary fastest, and turning its entries around is quicker than turning all of its values
        found = sparse.csc_array(_nonzero(dense.T), dense.shape).tocsr()
        data, places, starts = found.data, found.indices, found.indptr
    data[data == fill] = np.nan
    is_filled = np.zeros(len(dense), bool)
    if not np.isfinite(data).all():
        if np.isinf(data).any():
            raise InputError("The footprint holds infinite values.")
        known = ~np.isnan(data)
        fills = np.searchsorted(np.flatnonzero(~known), starts)  # before each layer
        is_filled = np.diff(fills) == len(cells)
        data, places, starts = data[known], places[known], starts - fills
    return sparse.csr_array((data.astype(np.float64), cells[places], starts), dense.shape), is_filled


def _nonzero(dense: Floats) -> tuple[Floats, Ints, Ints]:
    """Return the values that are not zero, their columns, and where each row starts among them."""
    entries, firsts = np.flatnonzero(dense != 0), np.arange(len(dense) + 1) * dense.shape[1]
    data, starts = dense.reshape(-1)[entries], np.searchsorted(entries, firsts)
    entries -= np.repeat(firsts[:-1], np.diff(starts))
    return data, entries, starts
