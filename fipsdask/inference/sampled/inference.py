"""The posterior as draws from chains. Every moment has a Monte Carlo error."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pandas as pd

from fipsdask.errors import SolveError
from fipsdask.inference.chains import CHAINS, Goal, Paths, Trace
from fipsdask.inference.protocol import (
    ONE_PEAK,
    SUMMARY_QUANTILES,
    Drawer,
    Inference,
    PosteriorSamples,
    Product,
    summary,
    totals_of,
)
from fipsdask.inference.sampled.model import SampledModel
from fipsdask.linalg.arrays import Floats, Ints, ValueOrRef, cut, fetch
from fipsdask.linalg.blocks import Block
from fipsdask.linalg.convergence import Convergence
from fipsdask.linalg.sampling import RandomStreams
from fipsdask.runtime.scratch import Scratch, release_pages
from fipsdask.solvers.gaussian.protocol import Estimate
from fipsdask.solvers.planning.chains import PRODUCTS
from fipsdask.solvers.statistics.sample import RowSample
from fipsdask.store.checkpoints import Arrays

# The least effective size falls from the most to the least as draws get dear.
MOST_SIZE, LEAST_SIZE, SIZE_TIMES_ELEMENTS = 4000, 400, 200_000
SLAB_ENTRIES = 2**22  # of the draws, that are worked on at a time


@dataclass(frozen=True, eq=False)
class SampledInference(Inference):
    model: SampledModel
    convergence: Convergence
    saved: Arrays
    is_sampled = True

    @property
    def approximation(self) -> str | None:
        return ONE_PEAK if self.data.plan.method == PRODUCTS and self.data.plan.sizes.student else None

    @property
    def _goal(self) -> Goal:
        usual = np.clip(SIZE_TIMES_ELEMENTS // len(self.model.free), LEAST_SIZE, MOST_SIZE)
        return Goal.of(int(usual), self.convergence, self.saved)

    @cached_property
    def _trace(self) -> Trace:
        if not len(self.model.free):
            raise SolveError("Every std of the prior is zero, so there is nothing to sample. Give a std above zero.")
        with self.data.inputs.naming_faults():
            return self.model.sample(self.gamma, self._goal, self._name)

    def _name(self, number: int) -> str:
        inputs, free = self.data.inputs, self.model.free
        if number < len(free):
            return inputs.prior.space.quote(free[number : number + 1])
        return f"the Unknown {str(inputs.parameters[number - len(free)])!r}"

    @cached_property
    def _kept(self) -> Arrays:
        """The values, their diagnostics and the divergences, under their names in a store."""
        names = [f"{kind}-{self.gamma!r}" for kind in ("samples", "diagnostics", "divergences")]
        if names[0] in self.saved:
            return {name: self.saved[name] for name in names}
        trace = self._trace
        values = self.scratch.call("gather draws", _gathered, trace.paths, self.scratch)
        arrays = np.array([trace.r_hat, trace.effective_size]), np.array([trace.divergences])
        return dict(zip(names, [values, *map(self.scratch.put, arrays)], strict=True))

    def _split(self, values: Floats, fill: Floats | float) -> tuple[Floats, Floats]:
        """Return rows of the numbers that chains move as rows of all elements, and of the Unknowns."""
        states, free = np.full((len(values), self.data.inputs.shape[1]), fill), self.model.free
        states[:, free] = values[:, : len(free)]
        return states, values[:, len(free) :].copy()

    @cached_property
    def _centred(self) -> tuple[Floats, PosteriorSamples]:
        values, diagnostics, divergences = self._kept.values()
        about = self.model.free, self.data.inputs.prior.values, self.scratch
        shift, states, unknowns = self.scratch.call("gather draws", _about_mean, values, *about)
        r_hat, size = np.hstack(self._split(fetch(diagnostics), np.nan))
        return shift, PosteriorSamples(states, unknowns, r_hat, size, int(fetch(divergences)[0]))

    def _by_elements(self, stage: str, function: Callable[[Floats], Floats]) -> Floats:
        """Return a function of the centred draws, which is given a few elements at a time and keeps them last."""
        runs = cut(self.data.inputs.shape[1], SLAB_ENTRIES // len(self.samples.unknowns))
        return np.hstack(self.scratch.map(stage, _on_slab, runs, function, self.samples.states))

    @property
    def shift(self) -> Floats:
        return self._centred[0]

    @property
    def samples(self) -> PosteriorSamples:
        return self._centred[1]

    @property
    def covariance(self) -> Product:
        return partial(_covariance_times, self.samples.states)

    @cached_property
    def variances(self) -> Estimate:
        (sums, spread), count = self._by_elements("variances", _squares), len(self.samples.unknowns)
        # Squares mix more slowly than the draws themselves, by up to a half.
        sizes = np.fmin(self.samples.effective_size[: len(sums)], count) / 2
        return Estimate(sums / (count - 1), spread / np.sqrt(sizes))

    def spreads(self, weights: Block) -> Floats:
        return np.concatenate(self.data.by_panels("variances", _spreads, weights.height, self.samples.states, weights))

    @cached_property
    def misfit(self) -> float:
        """That of the data alone, averaged over the draws."""
        values, _, _ = self._kept.values()
        return self.model.misfit(self.gamma, values)

    @property
    def unknowns(self) -> pd.DataFrame:
        inputs, values = self.data.inputs, self.samples.unknowns
        quantiles = np.quantile(values, SUMMARY_QUANTILES, axis=0)
        diagnostics = self.samples.diagnostics(slice(inputs.shape[1], None))
        return summary(inputs.parameters, values.mean(axis=0), values.std(axis=0, ddof=1), quantiles, diagnostics)

    def median(self, mean: Floats) -> Floats:
        return mean + self._by_elements("medians", lambda states: np.asarray(np.median(states, axis=0)))

    def mode(self, mean: Floats) -> Floats:
        found = self.model.mode(self.gamma, mean[self.model.free], np.median(self.samples.unknowns, axis=0))
        return self._split(found[None], self.data.inputs.prior.values)[0][0]

    def ranks(self, weights: Block, totals: Floats, numbers: Floats) -> Floats:
        found = np.hstack([self.samples.deviations(weights) + weights.times(self.mean), self.samples.unknowns])
        return np.where(np.ptp(found, axis=0) == 0, 0.5, (found < np.append(totals, numbers)).mean(axis=0))

    def draws(self, seed: int, count: int) -> tuple[Drawer, Floats]:
        paths, free = self._trace.new_paths(seed, count), self.model.free
        unknowns = paths.pick(slice(None), count, slice(len(free), None))
        about = self.scratch.put((paths, free, self.data.inputs.prior.values))
        return partial(_pick, about, count), unknowns

    @property
    def chains(self) -> int:
        return CHAINS

    @property
    def rows(self) -> RowSample:
        return self.model.rows

    def to_arrays(self) -> Arrays:
        return {**self._kept, **self._goal.to_arrays(), **self.model.to_arrays()}


def _gathered(paths: Paths, scratch: Scratch) -> ValueOrRef[Floats]:
    return scratch.put(paths.take().reshape(-1, paths.width))


def _about_mean(
    values: Floats, free: Ints, prior: Floats, scratch: Scratch
) -> tuple[Floats, ValueOrRef[Floats], Floats]:
    """Return the mean of all elements less the prior's, their draws less that mean, and the draws of the Unknowns."""
    states = np.zeros((len(values), len(prior)))
    for some in cut(len(values), SLAB_ENTRIES // len(prior)):
        states[some, free] = values[some, : len(free)] - prior[free]
        release_pages()
    shift = states.mean(axis=0)
    states -= shift
    return shift, scratch.put(states), values[:, len(free) :].copy()


def _on_slab(elements: slice, function: Callable[[Floats], Floats], states: Floats) -> Floats:
    return function(states[:, elements])


def _squares(states: Floats) -> Floats:
    squares = states**2
    return np.array([squares.sum(axis=0), squares.std(axis=0)])


def _covariance_times(held: ValueOrRef[Floats], panel: Floats) -> Floats:
    states = fetch(held)
    return states.T @ (states @ panel) / (len(states) - 1)


def _spreads(rows: slice, states: Floats, weights: Block) -> Floats:
    return np.asarray(totals_of(states, weights.take(rows)).var(axis=0, ddof=1))


def _pick(about: ValueOrRef[tuple[Paths, Ints, Floats]], count: int, noise: RandomStreams) -> Floats:
    paths, free, prior = fetch(about)
    picked = paths.pick(noise.draws, count, slice(len(free)))
    states = np.repeat(prior[:, None], len(picked), axis=1)
    states[free] = picked.T
    return states
