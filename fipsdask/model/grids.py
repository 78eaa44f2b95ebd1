"""Between a block's flat labels and the dimensions of an xarray."""

from math import prod
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from dask import delayed

from fipsdask.errors import InputError
from fipsdask.model import labels

# Labels that fill less of their grid than this, such as satellite soundings, stay on one dimension.
LEAST_FILL = 0.01
SMALL_GRID = 10_000


def flatten(array: xr.DataArray) -> pd.Series:
    """Return the cells of an array, labelled by its coordinates."""
    bare = [str(dim) for dim in array.dims if dim not in array.indexes]
    if bare or not array.dims:
        raise InputError(
            f"The array {array.name or ''} has no coordinate for {bare or 'any dimension'}. "
            "Inputs meet by label, so assign one with assign_coords."
        )
    if array.ndim == 1:
        return array.to_series()
    axes = [array.indexes[dim] for dim in array.dims]
    levels, codes = [], []
    for axis, along in zip(axes, np.indices(array.shape, np.int32, sparse=True), strict=True):
        for name in axis.names:
            own, values = labels.level(axis, name)
            levels.append(values)
            codes.append(np.broadcast_to(own[along], array.shape).ravel())
    index = pd.MultiIndex(levels, codes, names=[name for axis in axes for name in axis.names])
    return pd.Series(array.to_numpy().ravel(), index, name=array.name)


def unflatten(values: Any, index: pd.Index, name: str, leading: tuple[str, ...] = ()) -> xr.DataArray:
    """Return NumPy or Dask `values`, whose last axis follows `index`, with a dimension per level.

    Cells without a label are NaN.
    """
    if not isinstance(index, pd.MultiIndex):
        return xr.DataArray(values, {index.name: index}, (*leading, index.name), name)
    codes, levels = zip(*(labels.sorted_level(index, level) for level in index.names), strict=True)
    shape = tuple(map(len, levels))
    if prod(shape) > max(SMALL_GRID, len(index) / LEAST_FILL):
        stacked = xr.Coordinates.from_pandas_multiindex(index, "element")
        return xr.DataArray(values, stacked, (*leading, "element"), name)
    places = np.asarray(np.ravel_multi_index(codes, shape))
    if isinstance(values, np.ndarray):
        grid = _spread(values, places, shape)
    else:
        whole = values.rechunk({-1: -1})
        grid = whole.map_blocks(
            _spread,
            delayed(places),
            shape,
            chunks=(*whole.chunks[:-1], *shape),
            new_axis=range(whole.ndim, len(leading) + len(shape)),
            meta=np.empty((0,) * (len(leading) + len(shape))),
        )
    return xr.DataArray(grid, dict(zip(index.names, levels, strict=True)), (*leading, *index.names), name)


def _spread(values: np.ndarray, places: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    grid = np.full((*values.shape[:-1], prod(shape)), np.nan)
    grid[..., places] = values
    return grid.reshape(*values.shape[:-1], *shape)
