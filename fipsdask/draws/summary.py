"""Summaries of any function of the draws, with their Monte Carlo errors."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, overload

import dask.array as da
import numpy as np
import xarray as xr

from fipsdask.draws.chunks import scratch_behind
from fipsdask.draws.draws import Draws, probabilities
from fipsdask.draws.reduction import reduce_draws
from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats
from fipsdask.linalg.sampling import quantiles_in_place

type Drawn = xr.DataArray | Draws
type Levels = float | Sequence[float]

QUANTILES = (0.025, 0.5, 0.975)
MOMENTS = ("mean", "std", "mcse", "std_mcse")
BEYOND_CHANCE = 4  # standard errors of the correlation between successive draws, if they were independent


@overload
def summarize(draws: Drawn, quantiles: Levels = ...) -> xr.Dataset: ...
@overload
def summarize(draws: Sequence[Drawn], quantiles: Levels = ...) -> list[xr.Dataset]: ...
@overload
def summarize(draws: Mapping[Any, Drawn], quantiles: Levels = ...) -> dict[Any, xr.Dataset]: ...
def summarize(draws: Any, quantiles: Levels = QUANTILES) -> Any:
    """Compute the mean, the std and quantiles of any function of the draws, with their Monte Carlo errors.

    Parameters
    ----------
    draws : Draws, DataArray, or a list or mapping of these
        A DataArray needs a dimension "draw", and may be lazy. Several share one generation of the draws. The mean of
        booleans is a probability.
    quantiles : float or list of float, default (0.025, 0.5, 0.975)
        The probabilities of the quantiles.

    Returns
    -------
    xarray.Dataset, or a list or dict of these
        The variables are `mean`, `std` and `quantiles`, and their standard errors `mcse`, `std_mcse` and
        `quantiles_mcse`. A cell in which any draw is NaN is NaN.

    Notes
    -----
    The std has n - 1 degrees of freedom. Where a cell's successive draws have a correlation ρ above 4/√n, as those of a
    sampler may, its errors are multiplied by √((1 + ρ)/(1 - ρ)).

    Examples
    --------
    >>> flux = fd.solve(fd.examples.two_regions()).draws(1000, seed=1)["flux"]
    >>> ratio = fd.summarize(flux.sel(region="north") / flux.sel(region="south"))
    >>> print(f"{ratio['mean']:.1f} ± {ratio['std']:.1f}")
    1.3 ± 0.2
    """
    if isinstance(draws, Mapping):
        return dict(zip(draws, summarize(list(draws.values()), quantiles), strict=True))
    if not isinstance(draws, list | tuple):
        return summarize([draws], quantiles)[0]
    levels, arrays = probabilities(quantiles), [_draws_first(quantity) for quantity in draws]
    if not arrays:
        return []
    lazy = [_chunked(array.data) for array in arrays]
    found = reduce_draws(lazy, partial(_statistics, levels=levels), scratch_behind(lazy))
    return [_labelled(values, array, levels) for values, array in zip(found, arrays, strict=True)]


def _draws_first(quantity: Any) -> xr.DataArray:
    array = quantity.to_xarray() if isinstance(quantity, Draws) else quantity
    if not isinstance(array, xr.DataArray):
        raise TypeError(f"summarize takes Draws or a DataArray, such as draws['flux'], not {type(array).__name__}.")
    if "draw" not in array.dims:
        raise InputError(f"The array has the dimensions {list(array.dims)} but no 'draw'. Leave that one to summarize.")
    if array.dtype.kind not in "biuf":
        raise InputError(f"Only real numbers and booleans can be summarized, not {array.dtype}. Convert the array.")
    if empty := [dim for dim, size in array.sizes.items() if not size]:
        raise InputError(
            f"The array is empty along {empty}, as happens when xarray aligns arrays that share no label. "
            "Pick single elements with .sel(...) or .squeeze() before you combine them."
        )
    return array.transpose("draw", ...)


def _chunked(data: Any) -> da.Array:
    if not isinstance(data, da.Array):
        return da.from_array(np.asarray(data), name=False)
    return data.rechunk(tuple(tuple(filter(None, sizes)) for sizes in data.chunks))


def _statistics(rows: Floats, levels: Floats) -> Floats:
    """Return for each row its MOMENTS, its quantiles and their errors."""
    count = rows.shape[1]
    with np.errstate(all="ignore"):
        mean = rows.mean(axis=1)
        centred = rows - mean[:, None]
        inflation = _inflation(centred)
        squares = np.square(centred, out=centred)
        std = np.sqrt(squares.sum(axis=1) / (count - 1))
        std_error = np.where(std == 0, 0.0, squares.std(axis=1) / np.sqrt(count) / (2 * std))
        # The share of draws below a true quantile is binomial. Two of its stds to either side give the slope.
        spread = np.sqrt(levels * (1 - levels) / count)
        below, above = np.maximum(levels - 2 * spread, 0), np.minimum(levels + 2 * spread, 1)
        low, middle, high = np.hsplit(quantiles_in_place(rows, np.concatenate([below, levels, above])), 3)
        errors = (high - low) * spread / (above - below)
    inflated = inflation[:, None] * np.column_stack([std / np.sqrt(count), std_error, errors])
    return np.column_stack([mean, std, inflated[:, :2], middle, inflated[:, 2:]])


def _inflation(centred: Floats) -> Floats:
    """Return how many times each row's errors exceed those of independent draws, taking it as an AR(1) chain."""
    rho = np.einsum("ij,ij->i", centred[:, 1:], centred[:, :-1]) / np.einsum("ij,ij->i", centred, centred)
    return np.where(rho > BEYOND_CHANCE / np.sqrt(centred.shape[1]), np.sqrt((1 + rho) / (1 - rho)), 1.0)


def _labelled(values: Floats, array: xr.DataArray, levels: Floats) -> xr.Dataset:
    dims, coords = array.dims[1:], array.coords.to_dataset().drop_dims("draw", errors="ignore").coords
    found, errors = np.split(values[..., len(MOMENTS) :], 2, axis=-1)
    variables = {name: (dims, values[..., k]) for k, name in enumerate(MOMENTS)}
    variables |= {"quantiles": ((*dims, "quantile"), found), "quantiles_mcse": ((*dims, "quantile"), errors)}
    return xr.Dataset(variables, coords).assign_coords(quantile=levels).transpose("quantile", ...)
