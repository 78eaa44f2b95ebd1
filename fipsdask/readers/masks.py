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
        """Read numbers that have names, or else are the regions' own and count from 1."""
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
            if source.name == "basis" or not (named := _names(file, source, codes)):
                codes, names = pd.factorize(pd.Series(codes, dtype="Int64").where(codes > 0), sort=True)
                return cls(grid, codes, pd.Index(np.asarray(names, np.int64), name=label))
            texts, places = list(named.values()), pd.Index(list(named)).get_indexer(codes)
            if len(nameless := codes[(places < 0) & (codes > 0)]):
                raise InputError(f"{source.name!r} holds {nameless.max()}, which has no name. Give it one, or NaN.")
            codes = places
        ranks, names = pd.factorize(pd.Index(texts))  # a name that stands twice is one region
        return cls(grid, np.where(codes < 0, -1, ranks[np.maximum(codes, 0)]), names.rename(label))

    def shares(self, grid: Grid) -> Sparse:
        """Return the share of each cell of another grid that lies in each region: region x cell."""
        inside = np.flatnonzero(self.codes >= 0)
        members = sparse.csr_array(
            (np.ones(len(inside)), (inside, self.codes[inside])), (self.grid.size, len(self.names))
        )
        return sparse.csr_array((sparse.kron(*grid.shares(self.grid), format="csr") @ members).T)


def _names(file: Any, source: Any, codes: Ints) -> dict[int, str]:
    """Return the name of each number, from the variable `name` or from CF's flags."""
    if "name" not in file.variables:
        meanings = (netcdf.attribute(source, "flag_meanings") or "").split()
        flags = np.atleast_1d(getattr(source, "flag_values", []))
        return dict(zip(map(int, flags), meanings, strict=True)) if len(flags) == len(meanings) else {}
    texts, along = _texts(file.variables["name"]), file.variables.get(file.variables["name"].dimensions[0])
    if along is None or np.dtype(along.dtype).kind not in "iuf":
        return dict(enumerate(texts))
    numbers = netcdf.values(along).astype(int).tolist()
    # R numbers a dimension from 1 whatever the map counts from.
    if numbers == list(range(1, len(texts) + 1)) and 0 in codes and len(texts) not in codes:
        raise InputError(
            f"{source.name!r} holds 0, but {along.name!r} numbers the names from 1. If 0 is the first name, drop that "
            "coordinate. If it is no region, put NaN in its place."
        )
    return dict(zip(numbers, texts, strict=True))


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
