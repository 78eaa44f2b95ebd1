"""Scale a sector's stds so that the totals of some regions get the stds that are asked for."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse
lazy from scipy import optimize

from fipsdask import units
from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats, Ints, Sparse
from fipsdask.linalg.blocks import Block
from fipsdask.linalg.covariances import composites
from fipsdask.linalg.covariances.structures import CovarianceMatrix
from fipsdask.linalg.quadratic import sandwich
from fipsdask.model.covariances.lognormal import exponentiated
from fipsdask.model.names import suggestion
from fipsdask.study.fluxes.emissions import Emissions
from fipsdask.study.fluxes.regions import Regions, holders, regions_of
from fipsdask.study.fluxes.sectors import GriddedSector
from fipsdask.study.fluxes.stds import from_amount, share
from fipsdask.study.settings.fluxes import Std, Totals
from fipsdask.study.settings.schema import Settings
from fipsdask.study.steps import Period, Steps
from fipsdask.study.tables.weights import totals_over

TOLERANCE = 1e-10  # on the log of a std
FINER = 'Give the sector finer elements or basis = "auto", or leave that region out.'


@dataclass(frozen=True, eq=False)
class Prior:
    """A sector's block of the state, before its stds are scaled."""

    correlation: CovarianceMatrix
    stds: Floats
    is_lognormal: bool

    def variance(self, columns: Ints, weights: Floats, groups: Ints) -> Callable[[Floats], float]:
        """Return the variance of a sum of some elements, as a function of the factor on each group's stds."""
        correlation, stds = composites.submatrix(self.correlation, columns), self.stds[columns]

        def of_lognormal(factors: Floats) -> float:
            logs = composites.scaled(correlation, np.sqrt(np.log1p((factors[groups] * stds) ** 2)))
            return float(sandwich(exponentiated(logs, np.ones(len(stds)))[0], Block.of(weights[None])).item())

        if self.is_lognormal:
            return of_lognormal
        used, ranks = np.unique(groups, return_inverse=True)
        between = sandwich(correlation, Block.of(sparse.csr_array((weights * stds, (ranks, np.arange(len(ranks)))))))
        return lambda factors: float(factors[used] @ between @ factors[used])


def scaled_to_totals(std: Std, prior: Prior, sector: GriddedSector, emissions: Emissions, settings: Settings) -> Floats:
    """Return stds with one factor on the elements of each region, in each period of the table that `std` is of."""
    table = _table(std, settings.totals)
    regions, amounts = _asked(std, table, emissions)
    block, stds = emissions.prior.space.slices[sector.name], prior.stds.copy()
    owners = np.tile(_owners(regions, sector), len(emissions.numbers))
    if std.elsewhere is not None:
        given = from_amount(std.elsewhere, sector.kind, emissions.prior.values[block], "elsewhere")
        stds = np.where(owners < 0, given, stds)
    prior, factors = Prior(prior.correlation, stds, prior.is_lognormal), np.ones(len(stds))
    for period, steps in _periods(Steps.of(table.frequency, settings.state.start), emissions):
        totals, W = totals_over(emissions, regions.shares, [sector], [period])
        wanted = np.array([_in_moles(own, total, emissions.gas) for own, total in zip(amounts, totals, strict=True)])
        found = _factors(prior, W[:, block], wanted, owners, regions.names, std.elsewhere is not None)
        own = slice(steps.start * sector.count, steps.stop * sector.count)
        factors[own] = found[owners[own]]
    return stds * factors


def _table(std: Std, tables: Mapping[str, Totals]) -> Totals:
    if std.of is not None and std.of not in tables:
        known = suggestion(std.of, tables) if tables else "Add it, or remove 'of' for the whole domain."
        raise InputError(f"The std is of a table [totals.{std.of}], which there is not. {known}")
    return Totals() if std.of is None else tables[std.of]


def _asked(std: Std, table: Totals, emissions: Emissions) -> tuple[Regions, list[str | float]]:
    """Return the regions, and the std of each as it is written."""
    assert std.total is not None
    named = list(std.total) if isinstance(std.total, dict) else std.region
    if named is not None and table.mask is None:
        raise InputError(f"The std names the region {named[0]!r}, but [totals.{std.of}] has no mask.")
    regions = regions_of(table.model_copy(update={"regions": named or table.regions}), emissions.grid)
    if not isinstance(std.total, dict):
        return regions, [std.total] * len(regions.names)
    if len(regions.names) < len(std.total):
        raise InputError(f"The std names one region twice, among {named}. Remove one.")
    return regions, list(std.total.values())


def _in_moles(given: str | float, total: float, gas: units.Gas) -> float:
    """Return a std in mol/s, from a share of a `total` or from an amount per time."""
    if not isinstance(given, str) or units.amount(given, "%") is not None:
        return share(given, "total") * abs(total)
    if not (parts := units.WITH_UNIT.fullmatch(given.strip())) or not gas.measures(parts[2] or "", "mol/s"):
        raise InputError(f'The std of a total must be a share or an amount, like "30%" or "0.5 Tg/yr", not {given!r}.')
    return float(parts[1]) * gas.factor(parts[2], "mol/s", "The std of a total")


def _owners(regions: Regions, sector: GriddedSector) -> Ints:
    """Return the region that holds most of each element, or -1 if more of it lies in none."""
    areas = sparse.csr_array(regions.shares * sector.grid.areas) @ sector.members
    owners = holders(sparse.csr_array(areas / (sector.grid.areas @ sector.members)))
    # A region that is smaller than the elements takes the one that has most of it, unless another region holds that.
    for region in np.setdiff1d(np.flatnonzero(areas.sum(axis=1)), owners):
        if owners[element := areas[[region]].argmax()] < 0:
            owners[element] = region
    return owners


def _periods(periods: Steps, emissions: Emissions) -> Iterator[tuple[Period, range]]:
    """Yield each period of a table, with the state's steps in it. The first also takes the steps before it."""
    parts, done, numbers = list(periods.cut(emissions.recipe.period).values()), 0, emissions.numbers
    for period in parts:
        own = emissions.recipe.steps.over(period)
        if own.start - numbers.start < done:
            raise InputError(
                f"A step of the state lies only partly in the period from {period} of the table that the std is of. "
                "Name a table whose 'frequency' holds whole steps, or one that has none."
            )
        stop = len(numbers) if period is parts[-1] else own.stop - numbers.start
        yield period, range(done, stop)
        done = stop


def _factors(prior: Prior, W: Sparse, wanted: Floats, owners: Ints, names: pd.Index, is_rest_given: bool) -> Floats:
    """Return the factor on each region's stds that gives each row of W its std, and last that on all other elements.

    An element on a border counts in the totals on both sides, so the factors are found together.
    """
    variances = {}
    for region, name in enumerate(names):
        row = W[[region]].sorted_indices()
        is_free = (row.data != 0) & (prior.stds[row.indices] > 0)
        columns, weights = row.indices[is_free], row.data[is_free]
        if not len(columns):
            if wanted[region]:
                raise InputError(
                    f"The sector solves for no flux in {name!r}, so its total there can have no std. Name only the "
                    "other regions, or widen the crop or the basis."
                )
        elif not wanted[region]:
            raise InputError(f'The total of {name!r} would have no std. Give an amount, such as "0.5 Tg/yr".')
        elif region not in owners[columns]:
            raise InputError(f"{name!r} has no element of its own, so its total cannot be given a std. {FINER}")
        else:
            variances[region] = prior.variance(columns, weights / wanted[region], owners[columns])
    if not variances:
        raise InputError(f"The sector has no flux in {names[0]!r}, so a share of its total gives no std.")

    def factors(logs: Floats) -> Floats:
        found = np.full(len(names) + 1, np.exp(logs.mean()))
        found[list(variances)] = np.exp(logs)
        found[-1] = 1.0 if is_rest_given else found[-1]
        return found

    def misses(logs: Floats) -> Floats:
        own = factors(logs)
        return np.log([variance(own) for variance in variances.values()]) / 2

    with np.errstate(all="ignore"):  # where no factors serve, the search runs off
        logs = -misses(np.zeros(len(variances)))  # which is the answer if no element is shared
        if np.abs(left := misses(logs)).max() > TOLERANCE:
            search = optimize.root(misses, logs, method="lm", tol=1e-14)
            logs, left = search.x, search.fun
    if not np.abs(left).max() <= TOLERANCE:
        raise InputError(
            f"The total of {names[list(variances)[np.argmax(left)]]!r} cannot have so small a std, since the elements "
            f"that it shares with its neighbours give it more. {FINER}"
        )
    return factors(logs)
