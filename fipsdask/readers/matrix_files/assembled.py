"""An H that is already assembled, in NetCDF, Zarr or npz, and the variables that lie beside it."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path
from uuid import uuid4

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from netCDF4 import default_fillvals

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats
from fipsdask.model.operators.matrices import BLOCK_BYTES
from fipsdask.model.operators.operator import Operator
from fipsdask.model.operators.watching import WatchedFile, WatchedZarr
from fipsdask.model.space import Space
from fipsdask.model.vector import as_floats
from fipsdask.readers import netcdf
from fipsdask.readers.bucket import BucketFile, Chunks
from fipsdask.readers.matrix_files import npz
from fipsdask.readers.matrix_files.bare import chosen, has_dimensions, matrix_in, zarr_array, zarr_store
from fipsdask.readers.paths import as_path

ROW_NAMES = {"obs", "observation", "observations", "receptor", "measurement", "nmeasure", "sounding", "row"}
COLUMN_NAMES = {"state", "element", "parameter", "column", "col"}


def operator(
    path: str | os.PathLike[str],
    variable: str | None = None,
    rows: str | Sequence[str] | None = None,
    labels: Sequence[str] = (),
    obs_block: str = "obs",
    block: str = "flux",
    workdir: npz.Workdir = None,
) -> Operator:
    """Open an H that is stored in a NetCDF, Zarr or npz file, without loading it.

    Parameters
    ----------
    path : path
        The file.
    variable : str, optional
        The variable that holds H. It can be left out where there is no other candidate.
    rows : str or list of str, optional
        The dimensions of the observations. The others flatten into the state. By default it is the one with a name such
        as "obs" or "receptor", or else the first of two that has no name such as "state". A square H whose names do not
        tell needs this argument.
    labels : list of str, optional
        Variables to add as levels.
    obs_block, block : str, optional
        The names of the blocks of the rows and of the columns, by default "obs" and "flux".
    workdir : path, optional
        Where a compressed npz is unpacked. Every worker must see it.

    Returns
    -------
    Operator
        It is lazy, and labelled by its coordinates, or by positions where it has none.

    Examples
    --------
    >>> coords = {"obs": ["a", "b", "c"], "lat": [51.0, 52.0], "lon": [0.0, 1.0]}
    >>> xr.DataArray(np.ones((3, 2, 2)), coords, name="H").to_netcdf("H.nc")
    >>> fd.readers.operator("H.nc", "H")
    Operator(rows=Space(obs: 3 by obs), cols=Space(flux: 4 by lat, lon))
    """
    path = as_path(path).absolute()
    if has_dimensions(path):
        return Flattening.find(path, variable, rows).operator(labels, obs_block, block)
    if rows is not None or labels:
        raise InputError(f"{path} has no named dimensions, so it takes neither rows nor labels. Leave them out.")
    matrix = matrix_in(path, variable, workdir)
    down, across = pd.RangeIndex(matrix.shape[0], name="obs"), pd.RangeIndex(matrix.shape[1], name="state")
    return Operator(matrix, Space({obs_block: down}), Space({block: across}))


@contextmanager
def opened(path: Path, listed: Chunks | None = None) -> Iterator[xr.Dataset]:
    if listed is not None or path.is_dir():
        source = zarr_store(path if listed is None else listed)
        with npz.reading(path), xr.open_zarr(source, chunks=None, consolidated=False, decode_timedelta=False) as data:
            yield data
    else:
        with netcdf.opened(path) as file:  # which closes the file: xarray would wait for the lock held here
            store = xr.backends.NetCDF4DataStore(file, lock=False)
            data = xr.open_dataset(store, engine="store", cache=False, decode_cf=False)
            for each in data.data_vars.values():  # xarray masks only the fills that a file declares
                is_measured = each.dtype.kind == "f" or "scale_factor" in each.attrs
                if is_measured and not {"_FillValue", "missing_value"} & set(each.attrs):
                    each.attrs["_FillValue"] = each.dtype.type(default_fillvals[each.dtype.str[1:]])
            yield xr.decode_cf(data, decode_timedelta=False)


def variable_in(data: xr.Dataset, path: Path, name: str) -> xr.Variable:
    npz.require_name(path, name, list(map(str, data.variables)))
    return data.variables[name]


@dataclass(frozen=True)
class Flattening:
    """Which of a variable's dimensions flatten into the rows of H, and which into its columns."""

    path: Path
    variable: str
    down: Mapping[str, int]
    across: Mapping[str, int]

    @classmethod
    def find(cls, path: Path, variable: str | None, rows: str | Sequence[str] | None) -> Flattening:
        with opened(path) as data:
            variable = variable or chosen(path, None, [str(name) for name in data if data[name].ndim > 1])
            array = variable_in(data, path, variable)
        sizes = {str(dim): size for dim, size in array.sizes.items()}
        if array.dtype.kind not in "biuf" or 0 in array.shape:
            raise InputError(f"{variable!r} in {path} must hold real numbers, not {array.size} of {array.dtype}.")
        rows = [rows] if isinstance(rows, str) else _rows_among(sizes) if rows is None else rows
        if not rows or not set(rows) < set(sizes):
            raise InputError(
                f"{variable!r} in {path} has the dimensions {list(sizes)}. The observations must lie along some of "
                f"them, and the state along the rest{f', but they lie along {list(rows)}' if rows else ''}. "
                f"Say which, such as rows={next(iter(sizes), 'obs')!r}."
            )
        down = {dim: size for dim, size in sizes.items() if dim in rows}
        return cls(path, variable, down, {dim: size for dim, size in sizes.items() if dim not in rows})

    def operator(self, labels: Sequence[str], obs_block: str, block: str) -> Operator:
        with opened(self.path) as data:
            named = {name: variable_in(data, self.path, name) for name in labels}
            of_rows = {name: array for name, array in named.items() if set(array.dims) <= set(self.down)}
            of_columns = {name: array for name, array in named.items() if name not in of_rows}
            down, across = self._index(data, self.down, of_rows), self._index(data, self.across, of_columns)
            array = data.variables[self.variable]
        return Operator(self._lazy(array), Space({obs_block: down}), Space({block: across}))

    def values(self, name: str, sizes: Mapping[str, int]) -> Floats:
        """Return a variable in the order of the rows or the columns, repeated along dimensions that it lacks."""
        with opened(self.path) as data:
            flat = self._flat(name, _valid(variable_in(data, self.path, name)), sizes)
        return as_floats(flat, f"{name!r} in {self.path}")

    def _flat(self, name: str, array: xr.Variable, sizes: Mapping[str, int]) -> np.ndarray:
        if not set(array.dims) <= set(sizes):
            raise InputError(
                f"{name!r} in {self.path} has the dimensions {list(array.dims)}, but must lie along {list(sizes)}, "
                f"as one side of {self.variable!r} does. Name another variable."
            )
        return array.to_base_variable().set_dims(dict(sizes)).transpose(*sizes).values.ravel()

    def _index(self, data: xr.Dataset, sizes: Mapping[str, int], named: Mapping[str, xr.Variable]) -> pd.Index:
        levels = {name: array for dim in sizes for name, array in _coordinates(data, dim).items()} | dict(named)
        columns = [as_labels(self._flat(name, array, sizes)) for name, array in levels.items()]
        return pd.MultiIndex.from_arrays(columns, names=list(levels))

    def _watched(self) -> WatchedFile | WatchedZarr | Chunks:
        if self.path.is_dir():
            if isinstance(self.path, BucketFile):
                return Chunks(self.path)
            return WatchedZarr(zarr_array(self.path, self.variable))
        return WatchedFile.of(self.path)

    def _lazy(self, array: xr.Variable) -> da.Array:
        """Return chunks cut along the first dimension of either side, between the file's own chunks."""
        own = array.encoding.get("preferred_chunks", {})
        (row, height), (column, width) = next(iter(self.down.items())), next(iter(self.across.items()))
        cell = array.nbytes / (height * width)
        tall = min(_multiple(own.get(row, 1), BLOCK_BYTES / (cell * width)), height)
        wide = _multiple(own.get(column, 1), 4 * BLOCK_BYTES / (cell * tall))
        shape = prod(self.down.values()), prod(self.across.values())
        chunks = da.core.normalize_chunks((tall * shape[0] // height, wide * shape[1] // width), shape)
        name, meta = f"read-forward-{uuid4().hex}", np.empty((0, 0), array.dtype)
        source = self._watched()
        return da.map_blocks(_Chunks(self, {row: tall, column: wide}, source).read, chunks=chunks, name=name, meta=meta)


@dataclass(frozen=True)
class _Chunks:
    layout: Flattening
    steps: Mapping[str, int]
    source: WatchedFile | WatchedZarr | Chunks

    def read(self, block_id: tuple[int, int]) -> np.ndarray:
        layout = self.layout
        cuts = {dim: slice(k * n, (k + 1) * n) for (dim, n), k in zip(self.steps.items(), block_id, strict=True)}
        if isinstance(self.source, WatchedFile):
            self.source.check()
        with opened(layout.path, self.source if isinstance(self.source, Chunks) else None) as data:
            part = _valid(data.variables[layout.variable].isel(cuts).load())
        if isinstance(self.source, WatchedZarr):
            self.source.check(tuple(cuts.get(str(dim), slice(None)) for dim in part.dims))
        return part.transpose(*layout.down, *layout.across).values.reshape(prod(part.sizes[d] for d in layout.down), -1)


def _valid(array: xr.Variable) -> xr.Variable:
    """Return a variable with NaN outside the valid range that it states, which xarray does not apply."""
    if not {"valid_range", "valid_min", "valid_max"} & set(array.attrs) or array.dtype.kind not in "iuf":
        return array
    about = array.attrs
    limits = np.array(
        about.get("valid_range", [about.get("valid_min", -np.inf), about.get("valid_max", np.inf)]), float
    )
    scale, offset = array.encoding.get("scale_factor", 1), array.encoding.get("add_offset", 0)
    stored = (array - offset) / scale  # the range is that of the packed numbers
    if np.dtype(array.encoding.get("dtype", float)).kind in "iu":
        stored = stored.round()
    return array.where((stored >= limits[0]) & (stored <= limits[1]))


def _multiple(unit: int, about: float) -> int:
    return unit * max(int(about // unit), 1)


def _rows_among(sizes: Mapping[str, int]) -> list[str]:
    """Return the dimension that is named like observations. Of two, it is otherwise the first that can be."""
    if named := [dim for dim in sizes if dim.casefold() in ROW_NAMES]:
        return named
    possible = [dim for dim in sizes if dim.casefold() not in COLUMN_NAMES] if len(sizes) == 2 else []
    # Were a square H the other way round, no later check of a size would show it.
    return [] if len(possible) == 2 and len(set(sizes.values())) == 1 else possible[:1]


def _coordinates(data: xr.Dataset, dim: str) -> dict[str, xr.Variable]:
    """Return what tells the places along a dimension apart: its own coordinate, the others on it, or positions."""
    if dim in data.indexes and data.indexes[dim].is_unique:
        return {dim: data.variables[dim]}
    along = {str(name): array.variable for name, array in data.coords.items() if array.dims == (dim,)}
    along = {name: array for name, array in along.items() if name == dim or array.notnull().all()}
    if dim in along or (along and pd.MultiIndex.from_arrays([array.values for array in along.values()]).is_unique):
        return along
    return {dim: xr.Variable(dim, np.arange(data.sizes[dim]))} | along


def as_labels(values: np.ndarray) -> np.ndarray:
    """Return values that pandas can index, with text for the bytes that NetCDF character arrays give."""
    if values.dtype.kind == "S":
        return np.char.decode(values, "utf-8")
    return values.astype(object) if values.dtype.kind == "T" else values
