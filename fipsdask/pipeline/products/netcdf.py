"""Write compressed NetCDF files whose large variables never lie in memory whole."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import netCDF4
import xarray as xr

from fipsdask.readers.netcdf import NETCDF4_PYTHON_LOCK

# Every reader has zlib. Its higher levels take several times as long, and save only a few percent on such numbers.
COMPRESSION: dict[str, Any] = {"zlib": True, "complevel": 1, "shuffle": True}
TIME = {"units": "seconds since 1970-01-01", "calendar": "proleptic_gregorian", "dtype": "float64", "_FillValue": None}

type Slab = tuple[str, xr.Variable]
"""A variable's name, and its next values along its first dimension."""


def write(data: xr.Dataset | xr.DataTree, path: Path, slabs: Iterable[Slab] = ()) -> None:
    """Write `data`, which must have every dimension, and then the variables that come in slabs."""
    with _naming(path):
        (_compressed(data) if isinstance(data, xr.Dataset) else data).to_netcdf(path, engine="netcdf4")
    with _naming(path), NETCDF4_PYTHON_LOCK:
        file = netCDF4.Dataset(path, "a")
    try:
        filled = Counter[str]()
        for name, slab in slabs:  # which may read other files, so the library is not locked meanwhile
            with _naming(path), NETCDF4_PYTHON_LOCK:
                if name not in file.variables:
                    _create(file, name, slab)
                file[name][filled[name] : filled[name] + len(slab)] = slab.values
            filled[name] += len(slab)
    finally:
        with _naming(path), NETCDF4_PYTHON_LOCK:
            file.close()


def _compressed(data: xr.Dataset) -> xr.Dataset:
    data = data.copy()
    for variable in data.variables.values():
        if variable.dtype.kind in "fiM" and variable.size:
            variable.encoding = COMPRESSION | variable.encoding
    return data


def _create(file: netCDF4.Dataset, name: str, first: xr.Variable) -> None:
    """A chunk is one slab, and the cache holds no more than the two that the next slab can reach into."""
    options: dict[str, Any] = COMPRESSION | {
        "chunksizes": first.shape,
        "chunk_cache": 2 * first.nbytes * (len(first) > 1) + 1,
    }
    variable = file.createVariable(name, first.dtype, tuple(map(str, first.dims)), fill_value=float("nan"), **options)
    variable.setncatts(first.attrs)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # how the library reports a full disk, without saying so
        raise OSError(f"{path.name} cannot be written ({error}). Check for room and quota in the output.") from None
