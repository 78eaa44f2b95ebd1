"""The grid of an IMI run: its elements, its region of interest and its rim."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import numpy as np
import xarray as xr

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats
from fipsdask.readers import netcdf
from fipsdask.readers.imi_run.config import Config, Resolution
from fipsdask.readers.imi_run.folder import Folder
from fipsdask.readers.paths import as_path

RIM = 4  # cells at each edge of a nested grid, where GEOS-Chem does not move the air
STEPS = {name: tuple(map(float, name.split("x"))) for name in get_args(Resolution)}
DEFAULT_RESOLUTION: Resolution = "0.25x0.3125"
COARSEST_NESTED = 0.5
CUBE = ["nf", "Ydim", "Xdim"]  # the dimensions of GCHP's cubed sphere


def state_vector(path: str | os.PathLike[str]) -> xr.DataArray:
    """Read the map of an IMI run's emission elements.

    Parameters
    ----------
    path : path
        The run's StateVector.nc.

    Returns
    -------
    xarray.DataArray
        Each cell's element, from 1, and NaN outside. It is on (lat, lon), or on (nf, Ydim, Xdim) for GCHP.
    """
    path = as_path(path)
    with netcdf.opened(path) as file:
        source = netcdf.variable(file, ["StateVector"])
        dimensions = CUBE if CUBE[0] in source.dimensions else ["lat", "lon"]
        axes = {name: netcdf.values(netcdf.variable(file, [name])) for name in dimensions if name not in CUBE}
        numbers = netcdf.values(source, dimensions).astype(np.float64)
    cells = xr.DataArray(np.where(numbers > 0, numbers, np.nan), axes, dimensions, "element")
    found = np.unique(cells.values[cells.notnull()])
    wrong = np.flatnonzero(found != np.arange(1, len(found) + 1))
    if len(wrong) or not len(found):
        fault = f"{found[wrong[0]]:g} stands where {wrong[0] + 1} should" if len(wrong) else "it has none"
        raise InputError(f"The elements in {path} must count up from 1, but {fault}. Give the run's own file.")
    return cells


@dataclass(frozen=True)
class Domain:
    cells: xr.DataArray
    config: Config
    elements: int
    of_interest: int  # how many elements lie in the region of interest. The buffer's follow them

    @classmethod
    def read(cls, folder: Folder) -> Domain:
        cells, config = state_vector(folder.state_vector), folder.config
        elements = int(cells.max())
        last, key = elements - config.buffer_count, f"nBufferClusters: {config.buffer_count}"
        if config.buffer_rings is not None and "lat" in cells.dims:
            inner = slice(config.buffer_rings + RIM, -config.buffer_rings - RIM)
            last, key = int(cells.fillna(0).values[inner, inner].max(initial=0)), f"BufferRings: {config.buffer_rings}"
        if last < 1:
            raise InputError(
                f"{folder.config_file} has {key}, which leaves none of the {elements:,} elements of "
                f"{folder.state_vector} for the region of interest. Take both from one run."
            )
        return cls(cells, config, elements, last)

    @property
    def is_cubed(self) -> bool:
        return CUBE[0] in self.cells.dims

    @property
    def is_regional(self) -> bool:
        if self.config.is_regional is not None:
            return self.config.is_regional
        if self.is_cubed:
            return False
        east = np.sort(self.cells.lon.values % 360)
        return bool(np.diff(east, append=east[0] + 360).max() >= 15)  # no grid is so coarse, so that is a gap

    @property
    def rim(self) -> tuple[float, float]:
        """The rim's width in degrees of latitude and of longitude."""
        spacing = np.median(np.abs(np.diff(self.cells.lon))) if self.cells.lon.size > 1 else np.nan
        own = [name for name, (_, step) in STEPS.items() if np.isclose(step, spacing, rtol=1e-3)]
        north, east = STEPS[self.config.resolution or next(iter(own), DEFAULT_RESOLUTION)]
        return (RIM * north, RIM * east) if north <= COARSEST_NESTED else (0.0, 0.0)

    def faults(self, lat: Floats, lon: Floats, keep_rim: bool) -> dict[str, np.ndarray]:
        """Return the observations that IMI leaves out for their place, by reason."""

        def beyond(*margins: float) -> np.ndarray:
            axes = zip((lat, lon), (self.cells.lat.values, self.cells.lon.values), margins, strict=True)
            return np.any([(at < axis.min() + gap) | (at > axis.max() - gap) for at, axis, gap in axes], axis=0)

        found = {"no position": ~np.isfinite(lat + lon)}
        if self.is_cubed:
            return found
        found["outside the domain"] = beyond(0, 0)
        return found if keep_rim else found | {f"in the rim of {RIM} cells at the domain's edge": beyond(*self.rim)}

    def on_cells(self, path: Path, variable: str) -> Floats:
        """Return a file's map at these cells, averaged over its times, and NaN where it has none."""
        with netcdf.opened(path) as file:
            source = netcdf.variable(file, [variable])
            axes = {name: netcdf.values(netcdf.variable(file, [name])) for name in ("lat", "lon")}
            others = [name for name in source.dimensions if name not in axes]
            maps = netcdf.values(source, [*others, *axes]).astype(np.float64)
        mean = xr.DataArray(maps.reshape(-1, *maps.shape[-2:]).mean(axis=0), axes, list(axes))
        return mean.reindex_like(self.cells, method="nearest", tolerance=1e-3).values
