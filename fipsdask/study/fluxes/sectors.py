"""A sector: an inventory f0, and the elements x that adjust it.

In each step the flux on the footprints' grid is f = f0 + Λ(x - x0). Λ gives each cell its element's change: times
f0 for scale factors, and as it is for fluxes. So the prior gives back the inventory, however coarse the elements.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse

from fipsdask import units
from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats, Ints, Sparse, renumber
from fipsdask.readers.gridded.grid import Grid
from fipsdask.readers.gridded.masks import Mask
from fipsdask.study.fluxes.inventory import Inventory
from fipsdask.study.settings.fluxes import Sector
from fipsdask.study.steps import Period

STATE_FLUX = "umol m-2 s-1"  # the unit of elements that are fluxes
MICRO = 1e-6


@dataclass(frozen=True, eq=False)
class GriddedSector:
    name: str
    kind: str  # "scale", "flux" or "fixed"
    inventory: Inventory
    grid: Grid
    domain: np.ndarray  # the cells that have a value in the period
    elements: Ints  # each cell's, or -1 if it stays at the inventory
    labels: pd.Index  # of the elements of one step

    @classmethod
    def open(cls, name: str, settings: Sector, grid: Grid, gas: units.Gas, period: Period) -> GriddedSector:
        inventory = Inventory.open(settings, grid, gas)
        if settings.repeat and not inventory.timeline.is_timeless:
            inventory = replace(inventory, timeline=inventory.timeline.repeated(period.start, period.end))
        inventory.require(period, "the period")
        domain = inventory.domain(period)
        if settings.basis is not None:
            codes, labels = regions_on(grid, Mask.read(settings.basis, settings.basis_variable), str(settings.basis))
        else:
            north, east = settings.coarsen or (1, 1)
            coarse, codes = grid.coarsened((north, east))
            labels = coarse.index
        is_solved = (codes >= 0) & domain & (settings.state != "fixed")
        used, ranks = renumber(codes[is_solved], len(labels))
        elements = np.full(grid.size, -1)
        elements[is_solved] = ranks
        sector = cls(name, settings.state, inventory, grid, domain, elements, labels[used])
        if settings.basis is None or settings.length is None:
            return sector
        return replace(sector, labels=pd.MultiIndex.from_arrays([sector.labels, *sector.centroids()]))

    @property
    def count(self) -> int:
        return len(self.labels)

    @cached_property
    def members(self) -> Sparse:
        """1 where a cell belongs to an element: cell x element."""
        cells = np.flatnonzero(self.elements >= 0)
        return sparse.csr_array((np.ones(len(cells)), (cells, self.elements[cells])), (self.grid.size, self.count))

    def means(self, values: Floats) -> Floats:
        """Return the mean of the cells' values over the area of each element."""
        return np.asarray((self.grid.areas * values) @ self.members / (self.grid.areas @ self.members))

    def centroids(self) -> list[pd.Index]:
        cells = self.grid.index
        return [pd.Index(self.means(cells.get_level_values(k).to_numpy()).round(6), name=k) for k in self.grid.names]

    def leverage(self, flux: Floats) -> Floats:
        """Return Λ's entries, given the inventory at the same cells."""
        return flux if self.kind == "scale" else np.full(flux.shape, MICRO)

    def prior(self, step: Period) -> Floats:
        """Return x0 in a step: ones, or the inventory's mean over each element."""
        return self.means(self.inventory.mean(step)) / MICRO if self.kind == "flux" else np.ones(self.count)


def regions_on(grid: Grid, mask: Mask, name: str) -> tuple[Ints, pd.Index]:
    """Return the region that holds most of each cell, or -1 where regions hold less than half of it."""
    shares = mask.shares(grid).tocsc()
    if not (is_held := shares.sum(axis=0) >= 0.5).any():
        raise InputError(f"No region of {name}, with {mask.grid}, lies on the footprints' grid of {grid}.")
    shares.data = shares.data.round(6)  # so that rounding does not decide ties
    shares.sort_indices()
    return np.where(is_held, shares.argmax(axis=0), -1), mask.names
