"""Country masks and basis regions: maps of the region that each cell belongs to."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Ints, Sparse
from fipsdask.readers import netcdf
from fipsdask.readers.fields import gridded
from fipsdask.readers.grid import Grid

USUAL = ("country", "basis", "StateVector", "region", "mask")


@dataclass(frozen=True, eq=False)
class Mask:
    grid: Grid
    codes: Ints  # each cell's position among the names, or -1
    names: pd.Index

    @classmethod
    def read(cls, path: Path, variable: str | None = None) -> "Mask":
        """Read numbers that count from 0 into the variable `name`, or else are the regions' own and count from 1."""
        with netcdf.opened(path) as file:
            source = gridded(file, variable, USUAL)
            grid, cells, across = netcdf.grid_of(file, source.dimensions)
            others = [name for name in source.dimensions if name not in across]
            maps = netcdf.values(source, [*others, *across]).reshape(-1, grid.size)
            if not all(np.array_equal(other, maps[0], equal_nan=True) for other in maps[1:]):
                raise InputError(f"{source.name!r} changes along {others}. Give one map for the whole run.")
            numbers = np.full(grid.size, -1.0)
            numbers[cells] = np.nan_to_num(maps[0], nan=-1)
            if len(odd := numbers[np.abs(numbers - np.rint(numbers)) > 1e-3]):
                raise InputError(f"{source.name!r} holds {odd[0]:g}, but a region's number must be whole.")
            codes, label = np.rint(numbers).astype(np.int64), "country" if source.name == "country" else "region"
            if "name" not in file.variables or source.name == "basis":
                codes, names = pd.factorize(pd.Series(codes, dtype="Int64").where(codes > 0), sort=True)
                return cls(grid, codes, pd.Index(np.asarray(names, np.int64), name=label))
            texts = _texts(file.variables["name"])
            if codes.max() >= len(texts):
                raise InputError(f"{source.name!r} holds {codes.max()}, but counts from 0 into {len(texts)} names.")
        ranks, names = pd.factorize(pd.Index(texts))  # a name that stands twice is one region
        return cls(grid, np.where(codes < 0, -1, ranks[np.maximum(codes, 0)]), names.rename(label))

    def shares(self, grid: Grid) -> Sparse:
        """Return the share of each cell of another grid that lies in each region: region x cell."""
        inside = np.flatnonzero(self.codes >= 0)
        members = sparse.csr_array(
            (np.ones(len(inside)), (inside, self.codes[inside])), (self.grid.size, len(self.names))
        )
        return sparse.csr_array((sparse.kron(*grid.shares(self.grid), format="csr") @ members).T)


def _texts(source: Any) -> list[str]:
    found = source[...]
    if found.dtype == "S1":
        found = [row.tobytes().decode().rstrip("\0") for row in np.ma.filled(found, b"")]
    return [str(text).strip() for text in found]


def regions(path: str | os.PathLike[str], variable: str | None = None) -> pd.Series:
    """Return a country or basis mask for `by=`: each cell's name, or its number, and NaN for a cell in no region."""
    mask = Mask.read(Path(path), variable)
    values = np.append(mask.names.to_numpy(object), np.nan)[mask.codes]
    return pd.Series(values, mask.grid.index, name=mask.names.name).infer_objects()
