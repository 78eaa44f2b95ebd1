"""What maps show: the prior, the posterior and the reduction of uncertainty on a grid, and the sites."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from fipsdask.linalg.arrays import Floats, Ints, cut
from fipsdask.model import labels
from fipsdask.model.grids import LEAST_FILL, SMALL_GRID
from fipsdask.model.space import Space
from fipsdask.posterior.posterior import Posterior
from fipsdask.report import levels
from fipsdask.units import FLUX, Gas

SLAB_ENTRIES = 2**20
PREFIXES = {"m": 1e-3, "µ": 1e-6, "n": 1e-9, "p": 1e-12, "f": 1e-15, "a": 1e-18}
MOST_PLACES = 3000  # of observations, on a map


@dataclass(frozen=True, eq=False)
class Fields:
    """Averages over time and any other levels, each y by x."""

    y: Floats
    x: Floats
    prior: Floats
    posterior: Floats
    reduction: Floats | None
    units: str = ""
    in_degrees: bool = True
    countries: np.ndarray | None = None  # the number of the country that holds most of each cell, or -1
    sites: pd.DataFrame | None = None  # as `places` gives them

    def along(self, axis: int, centres: Floats, order: Ints) -> Fields:
        """Return the fields on other rows or columns: those of `order`, in which -1 is a blank one."""
        is_known = np.expand_dims(order >= 0, 1 - axis)
        moved: dict[str, Any] = {
            name: np.where(is_known, values.take(order, axis), -1 if name == "countries" else np.nan)
            for name in ("prior", "posterior", "reduction", "countries")
            if (values := getattr(self, name)) is not None
        }
        moved["yx"[axis]] = centres
        return replace(self, **moved)

    def scaled(self, factor: float, units: str) -> Fields:
        return replace(self, prior=factor * self.prior, posterior=factor * self.posterior, units=units)

    def emitted(self, gas: Gas, units: str | None) -> Fields:
        """Return fluxes in some units of amount or mass, or else with the prefix that suits their size."""
        factor = gas.factor(self.units, FLUX, "The flux")
        if units:
            return self.scaled(factor / gas.factor(units, FLUX, "The map"), units)
        largest = factor * np.nanmax(np.abs(self.prior), initial=0)
        prefix = next((prefix for prefix, size in PREFIXES.items() if largest >= 2 * size), "n")
        return self.scaled(factor / PREFIXES[prefix], prefix + FLUX)


def gridded(space: Space) -> dict[str, tuple[str, str]]:
    """Return the blocks that lie on a grid, each with its levels of latitude and longitude."""
    found = {}
    for block, index in space.blocks.items():
        y, x = levels.named(index.names, labels.LATITUDES), levels.named(index.names, labels.LONGITUDES)
        if y is not None and x is not None and len(index):
            down, across = labels.level(index, y)[1], labels.level(index, x)[1]
            numeric = down.dtype.kind in "iuf" and across.dtype.kind in "iuf"
            if numeric and len(down) * len(across) <= max(SMALL_GRID, len(index) / LEAST_FILL):
                found[block] = y, x
    return found


def of_block(posterior: Posterior, block: str, variances: Floats | None, units: str = "") -> Fields:
    """Return the fields of a block of `gridded`, given the posterior variances of the whole state if any."""
    (down, y), (across, x) = (labels.sorted_level(posterior.space[block], n) for n in gridded(posterior.space)[block])
    cells, own = np.ravel_multi_index((down, across), (len(y), len(x))), posterior.space.slices[block]
    counts = np.bincount(cells, minlength=len(y) * len(x))

    def average(values: Floats) -> Floats:
        return (np.bincount(cells, values[own], len(counts)) / np.where(counts, counts, np.nan)).reshape(len(y), -1)

    problem, reduction = posterior.problem, None
    if variances is not None:
        reduction = _reduction(average(problem.prior_cov.variances.values), average(variances))
    before, after = average(problem.prior.values), average(posterior.mean.values)
    return Fields(y.to_numpy(float), x.to_numpy(float), before, after, reduction, units)


def of_fluxes(fluxes: xr.Dataset) -> Fields:
    """Return the fields of a dataset in the PARIS layout, read a slab at a time. Each step counts by its length."""
    y, x = (str(dim) for dim in fluxes["flux_total_posterior"].dims[-2:])
    down, across = (np.argsort(fluxes[dim].to_numpy()) for dim in (y, x))
    lengths = np.ptp(fluxes["time_bnds"].to_numpy().reshape(-1, 2), axis=1) if "time_bnds" in fluxes else np.zeros(1)

    def average(name: str, power: int = 1) -> Floats:
        array = fluxes[name]
        weights = lengths.astype(float) if lengths.all() else np.ones(len(array) if array.ndim > 2 else 1)
        total = sum(np.tensordot(weights[some], slab**power, 1) for some, slab in _slabs(array, y, x))
        return np.asarray(total / weights.sum())[down][:, across]

    stages, reduction, countries = ("prior", "posterior"), None, None
    if all(f"stdev_flux_total_{stage}" in fluxes for stage in stages):
        reduction = _reduction(*(average(f"stdev_flux_total_{stage}", 2) for stage in stages))
    if "country_fraction" in fluxes and fluxes["country_fraction"].size:
        countries = _largest_shares(fluxes["country_fraction"], y, x)[down][:, across]
    prior, posterior = (average(f"flux_total_{stage}") for stage in stages)
    units, in_degrees = fluxes["flux_total_posterior"].attrs.get("units", ""), y in labels.LATITUDES
    ys, xs = fluxes[y].to_numpy()[down], fluxes[x].to_numpy()[across]
    return Fields(ys, xs, prior, posterior, reduction, units, in_degrees, countries)


def _slabs(array: xr.DataArray, y: str, x: str) -> Iterator[tuple[slice, Floats]]:
    """Yield runs of a stack of maps, or of a single map."""
    array = array.transpose(..., y, x) if array.ndim > 2 else array.expand_dims("map")
    for some in cut(len(array), SLAB_ENTRIES // (array.sizes[y] * array.sizes[x])):
        yield some, array[some].to_numpy().astype(float)


def _largest_shares(fractions: xr.DataArray, y: str, x: str) -> np.ndarray:
    """Return the country that holds most of each cell, or -1 where all together hold less than half of it."""
    held, largest, countries = np.zeros((3, fractions.sizes[y], fractions.sizes[x]))
    for some, slab in _slabs(fractions, y, x):
        shares = np.nan_to_num(slab)
        countries = np.where(shares.max(0) > largest, some.start + shares.argmax(0), countries)
        held, largest = held + shares.sum(0), np.maximum(largest, shares.max(0))
    return np.where(held >= 0.5, countries, -1).astype(int)


def _reduction(before: Floats, after: Floats) -> Floats:
    with np.errstate(invalid="ignore"):
        return 1 - np.sqrt(after / np.where(before > 0, before, np.nan))


def places(labelled: pd.DataFrame) -> pd.DataFrame | None:
    """Return the distinct `site`, `lat` and `lon` of some observations, if they have latitudes and longitudes."""
    y, x = levels.named(labelled.columns, labels.LATITUDES), levels.named(labelled.columns, labels.LONGITUDES)
    if y is None or x is None or not all(labelled[name].dtype.kind in "iuf" for name in (y, x)):
        return None
    site = levels.named(labelled.columns, levels.SITES)
    found = pd.DataFrame({"site": "" if site is None else labelled[site], "lat": labelled[y], "lon": labelled[x]})
    found = found.dropna().round(3).drop_duplicates()
    return found.sample(MOST_PLACES, random_state=0) if len(found) > MOST_PLACES else found


def places_in(space: Space) -> pd.DataFrame | None:
    """Return the `places` that the labels of some observations state."""
    blocks = [index for index in space.blocks.values() if levels.named(index.names, labels.LATITUDES)]
    return places(pd.concat(map(levels.frame_of, blocks), ignore_index=True)) if blocks else None
