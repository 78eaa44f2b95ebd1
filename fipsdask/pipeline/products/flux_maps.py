"""Each cell's flux and its std in each step, made a slab of steps at a time.

A cell follows one element of each sector at most. So its variance follows from those of elements and of pairs of
them, which are far fewer than the cells.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy import sparse

from fipsdask.linalg.arrays import Floats, Ints, offsets, spans
from fipsdask.pipeline.products.spreads import Spreads
from fipsdask.study.fluxes.emissions import Emissions
from fipsdask.study.fluxes.sectors import GriddedSector
from fipsdask.study.tables.weights import slabs

TOTAL = "total"


@dataclass(frozen=True)
class _Pairs:
    """The elements of two sectors that share a cell."""

    sectors: tuple[str, str]
    cells: Ints  # that follow an element of both
    ranks: Ints  # the pair of each of those cells
    first: Ints  # positions in the state: step x pair
    second: Ints


def maps(emissions: Emissions, spreads: Spreads) -> Iterator[tuple[str, Floats]]:
    """Yield the name and the next slab, step x cell, of each map of the total, and of each sector if several."""
    recipe, posterior = emissions.recipe, spreads.posterior
    steps, solved = recipe.steps.cut(recipe.period), [sector for sector in recipe.sectors if sector.count]
    places = {
        sector.name: emissions.start(sector, np.array(list(steps)))[:, None] + np.arange(sector.count)
        for sector in solved
    }
    pairs = [_pairs(a, b, places) for a, b in combinations(solved, 2)]
    after, covariances = _second_moments(spreads, list(places.values()), pairs)
    shift, before = posterior.mean.values - emissions.prior.values, posterior.problem.prior_cov.variances.values
    periods = list(steps.values())
    for found in zip(*(slabs(sector, periods) for sector in recipe.sectors), strict=True):
        total, leverages = np.zeros((4, *found[0][1].shape)), {}
        for sector, (some, flux) in zip(recipe.sectors, found, strict=True):
            moments = np.array([flux, flux, np.zeros_like(flux), np.zeros_like(flux)])
            if sector.count:
                leverage = leverages[sector.name] = np.where(sector.elements >= 0, sector.leverage(flux), 0.0)
                at = places[sector.name][some][:, sector.elements]
                moments[1] += leverage * shift[at]
                moments[2], moments[3] = leverage**2 * before[at], leverage**2 * after[at]
            total += moments
            if len(recipe.sectors) > 1 and sector.name != TOTAL:
                yield from _named(sector.name, moments)
        for pair, covariance in zip(pairs, covariances, strict=True):
            a, b = (leverages[name][:, pair.cells] for name in pair.sectors)
            total[3][:, pair.cells] += 2 * a * b * covariance[some][:, pair.ranks]
        yield from _named(TOTAL, total)


def _pairs(a: GriddedSector, b: GriddedSector, places: dict[str, Ints]) -> _Pairs:
    cells = np.flatnonzero((a.elements >= 0) & (b.elements >= 0))
    codes, ranks = np.unique(a.elements[cells] * b.count + b.elements[cells], return_inverse=True)
    first, second = places[a.name][:, codes // b.count], places[b.name][:, codes % b.count]
    return _Pairs((a.name, b.name), cells, ranks, first, second)


def _second_moments(spreads: Spreads, places: list[Ints], pairs: list[_Pairs]) -> tuple[Floats, list[Floats]]:
    """Return the posterior variances of the state, which are zero but at `places`, and the pairs' covariances."""
    size = spreads.posterior.space.size
    identity, variances, used = sparse.eye_array(size, format="csr"), np.zeros(size), _joined(places)
    variances[used] = spreads.variances(identity[used])
    first, second = _joined([pair.first for pair in pairs]), _joined([pair.second for pair in pairs])
    found, runs = spreads.covariances(identity, variances, first, second), offsets([p.first.size for p in pairs])
    return variances, [found[own].reshape(pair.first.shape) for pair, own in zip(pairs, spans(runs), strict=True)]


def _joined(arrays: list[Ints]) -> Ints:
    return np.concatenate([np.zeros(0, int), *arrays], axis=None)


def _named(name: str, moments: Floats) -> Iterator[tuple[str, Floats]]:
    for k, when in enumerate(("prior", "posterior")):
        yield f"flux_{name}_{when}", moments[k]
        yield f"stdev_flux_{name}_{when}", np.sqrt(np.maximum(moments[2 + k], 0))
