"""Country masks and basis regions: maps of the region that each cell belongs to."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats, Ints, Sparse
from fipsdask.readers import netcdf
from fipsdask.readers.gridded import extents
from fipsdask.readers.gridded.fields import gridded
from fipsdask.readers.gridded.grid import Grid
from fipsdask.readers.paths import as_path
from fipsdask.runtime.sharing import shared

USUAL = ("country", "basis", "StateVector", "region", "mask")
FROM_ZERO = "outer region definition"  # how InTEM's maps, in which 0 is a region like the others, describe themselves


@dataclass(frozen=True, eq=False)
class Mask:
    grid: Grid
    codes: Ints  # each cell's position among the names, or -1
    names: pd.Index

    @classmethod
    @shared(lambda _, path, variable=None: (path, variable))
    def read(cls, path: Path, variable: str | None = None) -> Mask:
        """Read numbers that have names, or else are the regions' own and count from 1."""
        with netcdf.opened(path) as file:
            source = gridded(file, variable, USUAL)
            grid, cells, across = extents.grid_of(file, source.dimensions)
            others = [name for name in source.dimensions if name not in across]
            maps = netcdf.values(source, [*others, *across]).reshape(-1, grid.size)
            if not all(np.array_equal(other, maps[0], equal_nan=True) for other in maps[1:]):
                raise InputError(f"{source.name!r} changes along {others}. Give one map for the whole run.")
            numbers = np.full(grid.size, np.nan)
            numbers[cells] = maps[0]
            if len(odd := numbers[np.abs(numbers - np.rint(numbers)) > 1e-3]):
                raise InputError(f"{source.name!r} holds {odd[0]:g}, but a region's number must be whole.")
            numbers, label = np.rint(numbers), "country" if source.name == "country" else "region"
            if source.name == "basis" or not (named := _names(file, source, numbers)):
                first = 0 if FROM_ZERO in netcdf.prose(file, "info") else 1
                codes, names = pd.factorize(np.where(numbers >= first, numbers, np.nan), sort=True)
                return cls(grid, codes, pd.Index(np.asarray(names, np.int64), name=label))
            texts, codes = list(named.values()), pd.Index(list(named), float).get_indexer(numbers)
            if len(nameless := numbers[(codes < 0) & (numbers > 0)]):
                raise InputError(f"{source.name!r} holds {nameless.max():.0f}, which has no name. Give it one, or NaN.")
        ranks, names = pd.factorize(pd.Index(texts))  # a name that stands twice is one region
        return cls(grid, np.where(codes < 0, -1, ranks[np.maximum(codes, 0)]), names.rename(label))

    @property
    def areas(self) -> Floats:
        """Each region's square metres."""
        return np.bincount(self.codes + 1, self.grid.areas, len(self.names) + 1)[1:]

    def shares(self, grid: Grid) -> Sparse:
        """Return the share of each cell of another grid that lies in each region: region x cell."""
        inside = np.flatnonzero(self.codes >= 0)
        members = sparse.csr_array(
            (np.ones(len(inside)), (inside, self.codes[inside])), (self.grid.size, len(self.names))
        )
        return sparse.csr_array((sparse.kron(*grid.shares(self.grid), format="csr") @ members).T)


def _names(file: Any, source: Any, held: Floats) -> dict[int, str]:
    """Return the name of each number, from the variable `name`, or from CF's flags if they name every region."""
    if "name" not in file.variables:
        meanings = (netcdf.attribute(source, "flag_meanings") or "").split()
        flags = np.atleast_1d(getattr(source, "flag_values", []))
        is_usable = len(flags) == len(meanings) and np.isin(held[held > 0], flags).all()
        return dict(zip(map(int, flags), meanings, strict=True)) if is_usable else {}
    texts, along = _texts(file.variables["name"]), file.variables.get(file.variables["name"].dimensions[0])
    if along is None or np.dtype(along.dtype).kind not in "iuf":
        return dict(enumerate(texts))
    numbers = netcdf.values(along).astype(int).tolist()
    # R numbers a dimension from 1 whatever the map counts from.
    if numbers == list(range(1, len(texts) + 1)) and len(texts) not in held:
        raise InputError(
            f"{along.name!r} numbers the names from 1 to {len(texts)}, but {source.name!r} never holds {len(texts)}. "
            "If the map counts from 0, drop that coordinate. If it counts from 1, also subtract 1 from it."
        )
    return dict(zip(numbers, texts, strict=True) if len(set(numbers)) == len(texts) else enumerate(texts))


def _texts(source: Any) -> list[str]:
    found = source[...]
    if found.dtype == "S1":
        found = [row.tobytes().decode().rstrip("\0") for row in np.ma.filled(found, b"")]
    return [str(text).strip() for text in found]


def regions(path: str | os.PathLike[str], variable: str | None = None) -> pd.Series:
    """Read a map of countries or other regions, to use as the `by` of an aggregate.

    Parameters
    ----------
    path : path
        A NetCDF file with a number for each cell.
    variable : str, optional
        The variable to read, if the file has several on its grid.

    Returns
    -------
    pandas.Series
        Each cell's name, or its number if the file has no names. A cell in no region is NaN.

    Examples
    --------
    >>> grid = {"lat": [52.0, 52.5], "lon": [1.0, 1.5]}
    >>> names = {"flag_values": [1, 2], "flag_meanings": "West East"}
    >>> xr.DataArray([[1, 2], [1, 2]], grid, name="region", attrs=names).to_netcdf("mask.nc")
    >>> fd.readers.regions("mask.nc").tolist()
    ['West', 'East', 'West', 'East']
    """
    mask = Mask.read(as_path(path), variable)
    values = np.append(mask.names.to_numpy(object), np.nan)[mask.codes]
    return pd.Series(values, mask.grid.index, name=mask.names.name).infer_objects()
