"""New elements of a block, drawn from its prior given the old ones.

With z a fresh deviate of all of them, x_new = z_new + B_no B_oo⁺ (x_old - z_old) has the conditional distribution.
So the conditional covariance is never formed, and the prior's own root serves.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod

import dask.array as da
import numpy as np
from scipy import sparse

from fipsdask.draws.chunks import Generation, Sample, fingerprint, next_stage
from fipsdask.draws.deviates import Stds, deviates, for_each_draw, peel
from fipsdask.draws.population import Population
from fipsdask.draws.transforms import Cut, Logs
from fipsdask.errors import InputError, PlanError
from fipsdask.linalg.arrays import EPSILON, Floats, Ints, Sparse, as_indices
from fipsdask.linalg.covariances import composites, varying
from fipsdask.linalg.covariances.composites import Separable
from fipsdask.linalg.covariances.roots import along_axes, unit_diagonal
from fipsdask.linalg.covariances.structures import CovarianceMatrix, assemble, stacks
from fipsdask.linalg.sampling import RandomStreams
from fipsdask.model.covariances.blockwise import Lognormal
from fipsdask.model.covariances.bounded import Bounded
from fipsdask.model.space import Space
from fipsdask.model.unknown import Parameters

LARGEST_GROUP = 3000  # of correlated elements, old and new, that are conditioned densely

type Gain = Callable[[Floats], Floats]
"""Returns B_no B_oo⁺ @ panel."""


@dataclass(frozen=True, eq=False)
class _Newcomers:
    """The new elements of one block. Their prior is D C D, on the old elements that bear on them and then on them."""

    given: Ints  # the old elements, among those of the draws
    places: Ints  # the new elements, among those of the result
    mean: Floats
    stds: Stds
    core: CovarianceMatrix
    sample: Sample
    gain: Gain | None  # None where it depends on the draw
    logs: tuple[Logs, Logs] | None  # of the old elements and the new, if the block is lognormal
    cut: Cut | None  # of the new elements, if the block is bounded

    def __call__(self, states: Floats, noise: RandomStreams, parameters: Parameters) -> Floats:
        old, new = slice(0, len(self.given)), slice(len(self.given), None)
        stds, fresh = self.stds(noise), self.sample(noise)
        if len(self.given):
            known = states[self.given]
            away = self.logs[0].deviates(known, noise) if self.logs else known - self.mean[old, None]
            surprise = away / stds[old] - fresh[old]
            for draws, core in for_each_draw(self.core, parameters, noise):
                fresh[new, draws] += (self.gain or gain_of(core, len(self.given)))(surprise[:, draws])
        away = stds[new] * fresh[new]
        through = self.logs[1] if self.logs else self.cut
        return through.states(away, noise) if through else self.mean[new, None] + away


def extend(data: da.Array, before: Space, population: Population, origin: Generation) -> da.Array:
    """Return draws on a population's labels, from draws on `before`, with which each of its blocks starts."""
    after = population.mean.space
    priors = {b: population.structure(b) for b in after.blocks if len(after[b]) > len(before[b])}
    parameters = Parameters(key for prior in priors.values() for key in varying.keys_of(prior))
    newcomers = []
    for block, prior in priors.items():
        count, groups, cut = len(before[block]), prior.groups(), None
        if isinstance(model := population.extended[block], Bounded):
            if np.bincount(groups).max() > 1:
                raise InputError(
                    f"Block {block!r} is bounded and correlated, so the bounds of new elements would change the prior "
                    "of the old ones. Solve with the new labels in the state."
                )
            added, bounds = np.arange(count, prior.size), model.bounds_on(after.only(block))[:, count:]
            centre = population.mean.values[after.slices[block]][count:]
            cut = Cut(added, centre, composites.submatrix(prior, added), parameters, bounds)
        # An element without variance says nothing of the others, however the model correlates them.
        given = np.flatnonzero(np.isin(groups[:count], groups[count:]) & (prior.diagonal()[:count] > 0))
        rows = np.concatenate([given, np.arange(count, prior.size)])
        stds, core = peel(composites.submatrix(prior, rows), parameters)
        try:
            gain = gain_of(core, len(given)) if len(given) else None
        except PlanError as error:
            raise PlanError(f"Block {block!r} cannot be extended. {error}") from None
        sample = deviates(core, parameters, f"extension to {fingerprint(after.only(block))}", origin.scratch)
        own = as_indices(after.slices[block])
        given, mean = given + before.slices[block].start, population.mean.values[own[rows]]
        gain = None if varying.keys_of(core) else gain
        logs = None
        if isinstance(population.extended[block], Lognormal):
            old, new = (
                Logs(some, population.mean.values[own[some]], composites.submatrix(prior, some), parameters)
                for some in np.split(rows, [len(given)])
            )
            logs = old, new
        newcomers.append(_Newcomers(given, own[count:], mean, stds, core, sample, gain, logs, cut))
    kept = np.concatenate([own.start + np.arange(len(before[block])) for block, own in after.slices.items()])
    step = partial(_extended, after.size, kept, newcomers, parameters)
    height = max((part.core.panel_height for part in newcomers), default=0)
    return next_stage("extend", step, data, after.size, origin, parameters, height)


def _extended(
    size: int, kept: Ints, newcomers: Sequence[_Newcomers], parameters: Parameters, states: Floats, noise: RandomStreams
) -> Floats:
    out = np.empty((size, noise.count))
    out[kept] = states
    for part in newcomers:
        out[part.places] = part(states, noise, parameters)
    return out


def gain_of(prior: CovarianceMatrix, count: int) -> Gain:
    """Return the gain from the first `count` elements to the rest: factor by factor, where they fill a grid."""
    if isinstance(prior, Separable) and prior.on_grid:
        known = [np.isin(np.arange(n), codes[:count]) for n, codes in zip(prior.grid_shape, prior.codes, strict=True)]
        cells = np.asarray(np.ravel_multi_index(prior.codes, prior.grid_shape))
        if len(np.unique(cells[:count])) == prod(int(mask.sum()) for mask in known):
            factors = [_completion(part, mask) for part, mask in zip(prior.parts, known, strict=True)]
            return partial(_along_factors, factors, cells[:count], cells[count:])
    return _completion(prior, np.arange(prior.size) < count)[count:, :count].__matmul__


def _along_factors(factors: Sequence[Sparse], old: Ints, new: Ints, panel: Floats) -> Floats:
    shape = [factor.shape[0] for factor in factors]
    grid = np.zeros((prod(shape), panel.shape[1]))
    grid[old] = panel
    return along_axes([factor.__matmul__ for factor in factors], shape, grid)[new]


def _completion(prior: CovarianceMatrix, known: np.ndarray) -> Sparse:
    """Return the matrix that keeps the known elements, and gives each other one its conditional mean."""
    matrix = sparse.diags_array(known.astype(float), format="csr")
    for stack in stacks(prior.groups()):
        stack = stack[known[stack].any(axis=1) & ~known[stack].all(axis=1)]
        if not len(stack):
            continue
        if stack.shape[1] > LARGEST_GROUP:
            raise PlanError(
                f"Its prior correlates {stack.shape[1]:,} old and new elements, and the limit is {LARGEST_GROUP:,}. "
                "Split them with within=, use a Kronecker prior, or solve with the new labels in the state."
            )
        std, correlation = unit_diagonal(prior.entries(stack, stack))
        is_known = known[stack][:, :, None]
        correlation *= is_known.mT
        values, vectors = np.linalg.eigh(correlation * is_known)
        values[values <= EPSILON * stack.shape[1] * values[:, -1:]] = np.inf  # what a singular prior rules out
        gain = ((correlation * ~is_known) @ vectors / values[:, None, :]) @ (vectors * is_known).mT
        gain *= std[:, :, None] / np.where(std > 0, std, np.inf)[:, None, :]
        matrix += assemble([(stack, gain)], prior.size)
    return matrix
