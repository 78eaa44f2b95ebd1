"""Footprints in one form, whichever model wrote them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats, Ints, Sparse, offsets
from fipsdask.readers.grid import Grid


@dataclass(frozen=True)
class Receptors:
    """What a file's footprints belong to. What it does not say is None or NaN."""

    times: np.ndarray
    site: str | None = None
    lat: float | Floats = np.nan  # of all, or of each
    lon: float | Floats = np.nan
    height: float | Floats = np.nan  # in metres above the ground
    period: np.timedelta64 | None = None  # of the observation that starts at each time
    is_stilt: bool = True
    is_column: bool = False
    max_level: float = np.nan  # how many of a retrieval's levels the column holds
    top: float = np.nan  # of the column, in metres
    species: str | None = None
    lifetime: float = np.nan  # in hours, of a gas whose decay the footprints hold


@dataclass(frozen=True)
class Layers:
    """The footprints of some receptors. A layer is one receptor's sensitivity to the fluxes at one time."""

    grid: Grid
    values: Sparse  # layer x cell
    rows: Ints  # each layer's receptor
    times: np.ndarray  # of each layer's fluxes
    is_residual: np.ndarray  # for each layer, whether it stands for all earlier times too
    is_missing: np.ndarray  # for each receptor
    units: str | None = None
    is_resolved: bool = True  # in time; if not, a receptor's one layer has the receptor's time

    @classmethod
    def stack(cls, parts: Sequence["Layers"]) -> "Layers":
        """Join the receptors of layers on one grid."""
        starts = offsets([len(part.is_missing) for part in parts])
        return replace(
            parts[0],
            values=sparse.vstack([part.values for part in parts], format="csr"),
            rows=np.concatenate([part.rows + start for part, start in zip(parts, starts, strict=False)]),
            times=np.concatenate([part.times for part in parts]),
            is_residual=np.concatenate([part.is_residual for part in parts]),
            is_missing=np.concatenate([part.is_missing for part in parts]),
        )

    def on(self, grid: Grid) -> "Layers":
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
    entries = np.flatnonzero(dense != 0)
    data, starts = dense.reshape(-1)[entries], np.arange(len(dense) + 1) * len(cells)
    data[data == fill] = np.nan
    is_filled = np.zeros(len(dense), bool)
    if not np.isfinite(data).all():
        if np.isinf(data).any():
            raise InputError("The footprint holds infinite values.")
        known = ~np.isnan(data)
        is_filled = np.diff(np.searchsorted(entries[~known], starts)) == len(cells)
        entries, data = entries[known], data[known]
    csr = data.astype(np.float64), cells[entries % len(cells)], np.searchsorted(entries, starts)
    return sparse.csr_array(csr, dense.shape), is_filled
