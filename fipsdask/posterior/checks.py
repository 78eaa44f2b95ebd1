"""Predictive checks: where a statistic of the observations falls among those of replicated observations."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import product
from numbers import Real

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from fipsdask.draws.draws import Draws
from fipsdask.draws.summary import summarize
from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats
from fipsdask.model.space import BLOCK
from fipsdask.model.vector import Vector, per_label

type Function = Callable[[xr.DataArray], xr.DataArray]
type Statistics = str | Function | Sequence[str | Function] | Mapping[str, str | Function]

NAMED = ("mean", "std", "min", "max")


def check(
    replicated: Draws,
    statistic: Statistics,
    obs: Vector | None = None,
    *,
    level: float = 0.95,
    block: str | None = None,
) -> pd.DataFrame:
    """Compare statistics of the observations with those of simulated observations.

    A tail probability near 0 or 1 means that the model does not reproduce that statistic.

    Parameters
    ----------
    replicated : Draws
        Draws of observations, such as ``draws.predict()`` gives.
    statistic : str, function, or a list or dict of these
        "mean", "std", "min", "max", or a function of one block's DataArray that keeps its dimension "draw". Several
        share one generation of the draws.
    obs : Vector, optional
        The observations, by default the problem's.
    level : float, default 0.95
        The probability of the central interval.
    block : str, optional
        The block to check. By default each is checked by itself.

    Returns
    -------
    pandas.DataFrame
        It has a row for each block and statistic, or for each label that a statistic keeps. The columns are the
        `observed` value, the replicated `mean` and `std`, the `lower` and `upper` ends of the interval, the
        `tail_probability`, and its Monte Carlo standard error `tail_error`. The tail probability is the share of draws
        above the observed value, with ties counted half.

    Examples
    --------
    Check the prior, before solving.

    >>> replicated = fd.examples.two_regions().draws(1000, seed=1).predict()
    >>> fd.check(replicated, "max")[["observed", "lower", "upper", "tail_probability"]].round(1)
                     observed  lower  upper  tail_probability
    block statistic
    ch4   max            22.0   13.9   25.9               0.2
    """
    if not isinstance(replicated, Draws):
        raise TypeError(f"Expected Draws of observations, such as draws.predict(), not {type(replicated).__name__}.")
    if not isinstance(level, Real) or not 0 < float(level) < 1:
        raise InputError(f"The level must lie strictly between 0 and 1, such as 0.95 for 95%, not {level!r}.")
    space, functions = replicated.space, _by_name(statistic)
    obs = replicated.origin.inputs.obs if obs is None else obs
    if isinstance(obs, Vector) and not set(space.blocks) <= set(obs.space.blocks):
        raise InputError(f"The draws are of {space}, and the observations of {obs.space}. Check draws.predict().")
    values = per_label(obs, space, "the observations", "the draws")
    as_one_draw = Draws(da.from_array(values[None], -1, name=False), space, replicated.origin)
    labels, observed, lazy = [], [], []
    for own in space.blocks if block is None else [block]:
        simulated, actual = replicated[own], as_one_draw[own].compute()
        for name, function in functions.items():
            drawn, seen = _applied(function, name, simulated), _applied(function, name, actual)[0]
            labels += [(own, label) for label in _labels(name, seen)]
            observed.append(seen.to_numpy().ravel())
            lazy += [drawn, ((drawn > seen) + 0.5 * (drawn == seen)).where(drawn.notnull() & seen.notnull())]
    found = summarize(lazy, [(1 - level) / 2, (1 + level) / 2])
    mean, std, (lower, upper) = (_joined(found[::2], name) for name in ("mean", "std", "quantiles"))
    tail = _joined(found[1::2], "mean")
    columns = {"observed": np.concatenate(observed), "mean": mean, "std": std, "lower": lower, "upper": upper}
    columns |= {"tail_probability": tail, "tail_error": share_error(tail, len(replicated))}
    return pd.DataFrame(columns, pd.MultiIndex.from_tuples(labels, names=[BLOCK, "statistic"]), dtype=float)


def share_error(share: Floats, count: int) -> Floats:
    """Return the standard error of a share of `count` trials. Half a trial each way keeps it above 0 at 0 and 1."""
    smoothed = (share * count + 0.5) / (count + 1)
    return np.sqrt(smoothed * (1 - smoothed) / count)


def _by_name(statistic: Statistics) -> dict[str, Function]:
    if not isinstance(statistic, Mapping):
        several = statistic if isinstance(statistic, Sequence) and not isinstance(statistic, str) else [statistic]
        statistic = {}
        for k, one in enumerate(several):
            name = one if isinstance(one, str) else getattr(one, "__name__", "<lambda>")
            name = name.replace("<lambda>", "statistic")
            statistic[f"{name}_{k}" if name in statistic else name] = one
    if not statistic:
        raise InputError(f"There is no statistic to check. Give one of {list(NAMED)}, or a function.")
    for one in statistic.values():
        if not callable(one) and one not in NAMED:
            raise InputError(f"A statistic must be one of {list(NAMED)} or a function of an xarray, not {one!r}.")
    return {name: one if callable(one) else partial(_over_all, name=one) for name, one in statistic.items()}


def _over_all(values: xr.DataArray, name: str) -> xr.DataArray:
    return getattr(values, name)([dim for dim in values.dims if dim != "draw"])


def _applied(function: Function, name: str, values: xr.DataArray) -> xr.DataArray:
    found = function(values)
    if not isinstance(found, xr.DataArray) or found.sizes.get("draw") != values.sizes["draw"]:
        what = f"has the sizes {dict(found.sizes)}" if isinstance(found, xr.DataArray) else f"is {type(found).__name__}"
        raise InputError(
            f"The statistic {name!r} must be a DataArray with a value for each draw, but {what}. "
            f"Reduce over {list(values.dims[1:])} only."
        )
    return found.transpose("draw", ...)


def _labels(name: str, seen: xr.DataArray) -> list[str]:
    if not seen.ndim:
        return [name]
    return [f"{name}[{', '.join(map(str, cell))}]" for cell in product(*map(seen.get_index, seen.dims))]


def _joined(summaries: Sequence[xr.Dataset], name: str) -> Floats:
    """Return one variable of each summary, with their cells in one last axis."""
    leading = (2,) if name == "quantiles" else ()
    return np.concatenate([summary[name].to_numpy().reshape(*leading, -1) for summary in summaries], axis=-1)
