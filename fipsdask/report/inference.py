"""Draws in the groups that ArviZ opens, within a bounded size."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import dask
import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from fipsdask.draws.draws import Draws
from fipsdask.linalg.arrays import Floats
from fipsdask.linalg.covariances import varying
from fipsdask.model import grids
from fipsdask.model.operators.operator import Operator
from fipsdask.model.space import Space
from fipsdask.posterior.members.fit import ObservationSample
from fipsdask.posterior.posterior import Posterior
from fipsdask.report import fit, levels

MOST_DRAWS = 10_000
MOST_VALUES = 2_000_000  # in the posterior group, and so in the prior's
UNNAMED = ("aggregate", "label")  # the levels of a row that has none

type Quantities = Mapping[str, tuple[Space, da.Array]]
"""The labels and the lazy draw x row of each quantity, by name."""

type Measure = Callable[[Draws], Quantities]
"""Returns the quantities of interest, given draws of the state."""


def to_arviz(
    posterior: Posterior, aggregates: Mapping[str, Operator] | None = None, count: int = 1000, seed: int | None = None
) -> xr.DataTree:
    """Return draws in the form that ArviZ plots and summarizes.

    They are those of ``posterior.draws(count, seed)``, with a sampler's chains kept apart.

    Parameters
    ----------
    posterior : Posterior
        The posterior to draw from.
    aggregates : mapping, optional
        Aggregations W to include, by name.
    count : int, default 1000
        How many draws to make. At most 10,000 are kept.
    seed : int, optional
        A seed, which makes them repeatable.

    Returns
    -------
    xarray.DataTree
        It holds the aggregates, the Unknowns, a small state and a sample of the observations. Its size is bounded, and
        its attribute `left_out` says what that excludes.

    Examples
    --------
    >>> posterior = fd.solve(fd.examples.two_regions())
    >>> tree = fd.to_arviz(posterior, {"total": fd.aggregate.sum(posterior.space)}, count=100, seed=1)
    >>> sorted(tree["posterior"].data_vars)
    ['flux', 'total']
    """
    measure, states = partial(_aggregated, aggregates or {}), posterior.draws(count, seed)
    sample = fit.thinned(posterior, min(count, MOST_DRAWS))
    replicated = fit.replications(states, sample) if len(sample.rows) else None
    export = Export.of(posterior, states, measure(states), measure, sample, replicated)
    return export.tree(dask.compute(export.arrays)[0])


def _aggregated(aggregates: Mapping[str, Operator], states: Draws) -> Quantities:
    return {name: (W.rows, (W @ states).data) for name, W in aggregates.items()}


@dataclass(frozen=True, eq=False)
class Export:
    """What a tree will hold. Its arrays are lazy, so that they can be computed together with others."""

    spaces: list[tuple[str, Space]]  # of each quantity
    arrays: dict[str, list[da.Array]]  # by group
    observed: tuple[Space, Floats]
    left_out: list[str]
    chains: int  # of the posterior's draws
    attrs: Mapping[str, str]  # that name an approximation

    @classmethod
    def of(
        cls,
        posterior: Posterior,
        states: Draws,
        measured: Quantities,
        measure: Measure,
        sample: ObservationSample,
        replicated: da.Array | None,
    ) -> Export:
        """`measured` is `measure(states)`, and `replicated` the sample's replications under the same draws."""
        problem, chains = posterior.problem, states.origin.chains
        length = min(len(states), MOST_DRAWS) // chains  # ArviZ needs the same of every chain
        count, left_out = chains * length, []
        if count < len(states):
            each = "" if chains == 1 else " in each chain"
            left_out.append(f"all draws after the first {length:,}{each} of {len(states):,}")
        first = partial(_first_of_each, chains=chains, length=length)
        offered = list(_everything(states, measured))
        sizes = np.array([space.size for _, space, _ in offered])
        order = np.argsort(sizes, kind="stable")
        kept = np.sort(order[(np.cumsum(sizes[order]) * count <= MOST_VALUES) & (sizes[order] > 0)])
        left_out += [
            f"{one[0]!r}, with {sizes[k]:,} rows" for k, one in enumerate(offered) if sizes[k] and k not in kept
        ]
        arrays = {"posterior": [first(offered[k][2]) for k in kept]}
        if (reason := _against_prior(posterior)) is not None:
            left_out.append(f"the prior, {reason}")
        elif len(kept):
            prior = problem.draws(count, states.origin.seed, workdir=states.origin.scratch.folder)
            before = list(_everything(prior, measure(prior)))
            arrays["prior"] = [before[k][2] for k in kept]
        if replicated is not None:
            arrays["posterior_predictive"] = [first(replicated)]
        if others := len(problem.obs) - len(sample.rows):
            left_out.append(f"{others:,} of {len(problem.obs):,} observations")
        observed = sample.forward.rows, problem.obs.values[sample.rows]
        return cls([offered[k][:2] for k in kept], arrays, observed, left_out, chains, states.origin.attrs)

    def tree(self, computed: Mapping[str, list[Floats]], units: Mapping[str, str] | None = None) -> xr.DataTree:
        """Return the groups, given the values of `arrays`."""
        groups = {}
        for group in computed.keys() & {"posterior", "prior"}:
            named, chains = zip(self.spaces, computed[group], strict=True), 1 if group == "prior" else self.chains
            groups[group] = _dataset([(name, space, values) for (name, space), values in named], units or {}, chains)
        if "posterior_predictive" in computed:
            space, values = self.observed
            replicated = computed["posterior_predictive"][0]
            groups["posterior_predictive"] = _dataset([(None, space, replicated)], {}, self.chains, as_grid=False)
            observed = _dataset([(None, space, values[None])], {}, 1, as_grid=False)
            groups["observed_data"] = observed.isel(chain=0, draw=0, drop=True)
        attrs = {"inference_library": "fipsdask", "left_out": "; ".join(self.left_out) or "nothing", **self.attrs}
        nodes = {group: groups[group].assign_attrs(attrs) for group in sorted(groups)}
        return xr.DataTree.from_dict({"/": xr.Dataset(attrs=attrs), **nodes})


def _first_of_each(draws: da.Array, chains: int, length: int) -> da.Array:
    starts = [int(own[0]) for own in np.array_split(np.arange(len(draws)), chains)]
    return da.concatenate([draws[start : start + length] for start in starts])


def _everything(states: Draws, measured: Quantities) -> Iterator[tuple[str, Space, da.Array]]:
    yield from ((name, space, draws) for name, (space, draws) in measured.items())
    for name in states.origin.inputs.parameters.unknowns:
        draws = states[name]
        index = draws.get_index(draws.dims[1]) if draws.ndim > 1 else pd.Index([name])
        yield name, Space({name: index}), draws.data.reshape(len(states), -1)
    for block, own in states.space.slices.items():
        yield block, states.space.only(block), states.data[:, own]


def _against_prior(posterior: Posterior) -> str | None:
    problem = posterior.problem
    if problem.improper:
        return "which is improper"
    if varying.scales_of(problem.prior_cov.matrix) and posterior.space.size > fit.MOST_FACTORED:
        return "whose unknown correlation scale takes a factorization for each draw"
    return None


def _dataset(
    quantities: list[tuple[Any, Space, Floats]], units: Mapping[str, str], chains: int, as_grid: bool = True
) -> xr.Dataset:
    """Return a variable for each block of each quantity. They share a dimension only where its labels are the same."""
    count = len(quantities[0][2]) if quantities else 0
    dataset = xr.Dataset(coords={"chain": np.arange(chains), "draw": np.arange(count // chains)})
    for name, space, values in quantities:
        for block, own in space.slices.items():
            if own.stop > own.start:
                wanted = block if name is None else name if len(space.blocks) == 1 else f"{name}_{block}"
                by_chain = values[:, own].reshape(chains, count // chains, -1)
                array = _variable(dataset, variable := _free(wanted, dataset), space[block], by_chain, as_grid)
                dataset[variable] = array.assign_attrs({"units": units[name]} if name in units else {})
    return dataset


def _variable(dataset: xr.Dataset, name: str, index: pd.Index, values: Floats, as_grid: bool) -> xr.DataArray:
    if len(index) == 1 and index.name in UNNAMED:
        return xr.DataArray(values[..., 0], dims=("chain", "draw"))
    labels, taken = levels.frame_of(index), {name, *dataset.variables, *dataset.dims}
    labels = labels.apply(lambda level: level if level.dtype.kind in "iufM" else level.astype(str).astype(object))
    if index.nlevels == 1 or (as_grid and prod(labels.nunique()) == len(index)):
        labels.columns = [f"_{k}" for k in range(index.nlevels)]
        array = grids.unflatten(values, labels.set_index(list(labels)).index, name, ("chain", "draw"))
    else:
        coords = {f"_{k}": ("_row", labels[level].to_numpy()) for k, level in enumerate(labels)}
        array = xr.DataArray(values, coords, ("chain", "draw", "_row")).rename(
            _row=(row := _free(f"{name}_row", taken))
        )
        taken.add(row)
    names: dict[str, str] = {}
    for k, level in enumerate(map(str, index.names)):
        own = array.indexes.get(f"_{k}")
        is_shared = own is not None and level in dataset.indexes and dataset.indexes[level].equals(own)
        if is_shared and level not in ("chain", "draw"):
            names[f"_{k}"] = level
        else:
            names[f"_{k}"] = _free(f"{name}_{level}" if level in taken else level, {*taken, *names.values()})
    return array.rename(names)


def _free(wanted: str, taken: Any) -> str:
    """Return a name that NetCDF allows, and that is not taken."""
    name = re.sub(r"[/\x00-\x1f\x7f]|^\W|\s$", "_", wanted) or "_"
    while name in taken or name in getattr(taken, "dims", ()):
        name += "_"
    return name
