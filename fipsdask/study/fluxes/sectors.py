"""A sector: an inventory f0, and the elements x that adjust it.

In each step the flux on the footprints' grid is f = f0 + Λ(x - x0). Λ gives each cell its element's change: times
f0 for scale factors, and as it is for fluxes. So the prior gives back the inventory, however coarse the elements.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

from fipsdask import units
from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats, Ints, Sparse, renumber
from fipsdask.readers.gridded.grid import Grid
from fipsdask.readers.gridded.masks import Mask
from fipsdask.study.fluxes.inventory import Inventory
from fipsdask.study.fluxes.partition import partition
from fipsdask.study.settings.fluxes import AUTO, Sector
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
    cropped: int = 0  # how many cells of the domain lie outside the crop
    zones: Ints | None = None  # of an automatic basis: each cell's, or -1. No region crosses their borders

    @classmethod
    def open(
        cls, name: str, settings: Sector, grid: Grid, gas: units.Gas, period: Period, zones: Ints | None = None
    ) -> GriddedSector:
        """An automatic basis needs the `zones`. It is divided by area, until the footprints are read."""
        inventory = Inventory.open(settings, grid, gas).extended(settings, period)
        inventory.require(period, "the period")
        domain = inventory.domain(period)
        fixed = cls(name, settings.state, inventory, grid, domain, np.full(grid.size, -1), grid.index[:0])
        if settings.state == "fixed":
            return fixed
        is_solved = domain if settings.crop is None else domain & grid.within(*settings.crop)
        if not is_solved.any():
            raise InputError(f"The crop {settings.crop} holds no cell with a flux. The footprints' grid has {grid}.")
        fixed = replace(fixed, cropped=int((domain & ~is_solved).sum()))
        if settings.basis == AUTO:
            assert zones is not None
            return replace(fixed, zones=_zones_among(zones, is_solved, settings)).divided(grid.areas, settings)
        if settings.basis is not None:
            codes, labels = regions_on(grid, Mask.read(settings.basis, settings.basis_variable), str(settings.basis))
        else:
            north, east = settings.coarsen or (1, 1)
            coarse, codes = grid.coarsened((north, east))
            labels = coarse.index
        return fixed._grouped(np.where(is_solved, codes, -1), labels, settings)

    def divided(self, signal: Floats, settings: Sector) -> GriddedSector:
        """Return this sector with its automatic regions chosen, so that each has about the same `signal`."""
        assert self.zones is not None
        assert settings.regions is not None
        codes = partition(self.grid, self.zones, signal, settings.regions)
        return self._grouped(codes, pd.Index(np.arange(codes.max() + 1) + 1, name="region"), settings)

    def _grouped(self, codes: Ints, labels: pd.Index, settings: Sector) -> GriddedSector:
        """Return this sector with an element for each label that some cell's code points to."""
        used, ranks = renumber(codes[codes >= 0], len(labels))
        elements = np.full(self.grid.size, -1)
        elements[codes >= 0] = ranks
        sector = replace(self, elements=elements, labels=labels[used])
        if settings.basis is None or settings.length is None:
            return sector
        return replace(sector, labels=pd.MultiIndex.from_arrays([sector.labels, *sector.centroids()]))

    def basis(self) -> xr.DataArray:
        """Return a map of the elements, as the key `basis` takes it. They count from 1, and 0 is a cell of none."""
        grid, about = self.grid, {"long_name": f"basis regions of the sector {self.name}"}
        each = ("degrees_north", "degrees_east") if grid.is_spherical else ("m", "m")
        axes = zip(grid.names, (grid.north, grid.east), each, strict=True)
        coordinates = [(name, centres, {"units": unit}) for name, centres, unit in axes]
        return xr.DataArray(self.elements.reshape(grid.shape) + 1, coordinates, name="basis", attrs=about)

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
        north, east = (self.grid.index.get_level_values(name).to_numpy() for name in self.grid.names)
        if self.grid.is_global:  # where a region can lie at both ends of the grid
            middles = np.degrees(np.arctan2(*(self.means(part(np.radians(east))) for part in (np.sin, np.cos))))
            east = east + 360 * np.round((middles[self.elements] - east) / 360)
        places = zip(self.grid.names, (north, east), strict=True)
        return [pd.Index(self.means(own).round(6), name=name) for name, own in places]

    def leverage(self, flux: Floats) -> Floats:
        """Return Λ's entries, given the inventory at the same cells."""
        return flux if self.kind == "scale" else np.full(flux.shape, MICRO)

    def prior(self, step: Period) -> Floats:
        """Return x0 in a step: ones, or the inventory's mean over each element."""
        return self.means(self.inventory.mean(step)) / MICRO if self.kind == "flux" else np.ones(self.count)


def _zones_among(zones: Ints, is_solved: np.ndarray, settings: Sector) -> Ints:
    """Number the zones of the cells that are solved for. Each needs a region at least."""
    used, ranks = np.unique(zones[is_solved], return_inverse=True)
    if settings.regions is not None and settings.regions < len(used):
        raise InputError(
            f"regions = {settings.regions} is too few, since no region crosses a border of the totals, and those "
            f"divide the sector into {len(used)} parts. Ask for {len(used)} or more, or list fewer 'regions' under "
            "[totals]."
        )
    found = np.full(len(zones), -1)
    found[is_solved] = ranks
    return found


def regions_on(grid: Grid, mask: Mask, name: str) -> tuple[Ints, pd.Index]:
    """Return the region that holds most of each cell, or -1 where regions hold less than half of it."""
    shares = mask.shares(grid).tocsc()
    if not (is_held := shares.sum(axis=0) >= 0.5).any():
        raise InputError(f"No region of {name}, with {mask.grid}, lies on the footprints' grid of {grid}.")
    shares.data = shares.data.round(6)  # so that rounding does not decide ties
    shares.sort_indices()
    return np.where(is_held, shares.argmax(axis=0), -1), mask.names
