"""The posterior as draws from chains. Every moment has a Monte Carlo error."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pandas as pd

from fipsdask.errors import SolveError
from fipsdask.inference import hamiltonian
from fipsdask.inference.chains import CHAINS, Goal, Trace
from fipsdask.inference.protocol import SUMMARY_QUANTILES, Drawer, Inference, PosteriorSamples, Product, summary
from fipsdask.inference.sampled.model import SampledModel
from fipsdask.linalg.arrays import Floats, ValueOrRef, fetch
from fipsdask.linalg.blocks import Block
from fipsdask.linalg.convergence import Convergence
from fipsdask.linalg.sampling import RandomStreams
from fipsdask.solvers.gaussian.protocol import Estimate
from fipsdask.solvers.statistics.sample import RowSample
from fipsdask.store.checkpoints import Arrays

# The least effective size falls from the most to the least as draws get dear.
MOST_SIZE, LEAST_SIZE, SIZE_TIMES_ELEMENTS = 4000, 400, 400_000


@dataclass(frozen=True, eq=False)
class SampledInference(Inference):
    model: SampledModel
    convergence: Convergence
    saved: Arrays
    is_sampled = True

    @property
    def _goal(self) -> Goal:
        usual = np.clip(SIZE_TIMES_ELEMENTS // len(self.model.free), LEAST_SIZE, MOST_SIZE)
        return Goal.of(int(usual), self.convergence, self.saved)

    @cached_property
    def _trace(self) -> Trace:
        if not len(self.model.free):
            raise SolveError("Every std of the prior is zero, so there is nothing to sample. Give a std above zero.")
        with self.data.inputs.naming_faults():
            return hamiltonian.sample(self.model.coordinates(self.gamma), self._goal, self._name, self.data)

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
        arrays = trace.values, np.array([trace.r_hat, trace.effective_size]), np.array([trace.divergences])
        return dict(zip(names, map(self.scratch.put, arrays), strict=True))

    def _split(self, values: Floats, fill: Floats | float) -> tuple[Floats, Floats]:
        """Return rows of the numbers that chains move as rows of all elements, and of the Unknowns."""
        states, free = np.full((len(values), self.data.inputs.shape[1]), fill), self.model.free
        states[:, free] = values[:, : len(free)]
        return states, values[:, len(free) :].copy()

    @cached_property
    def _centred(self) -> tuple[Floats, PosteriorSamples]:
        values, diagnostics, divergences = map(fetch, self._kept.values())
        states, unknowns = self._split(values, self.data.inputs.prior.values)
        states -= self.data.inputs.prior.values
        shift, (r_hat, size) = states.mean(axis=0), np.hstack(self._split(diagnostics, np.nan))
        return shift, PosteriorSamples(self.scratch.put(states - shift), unknowns, r_hat, size, int(divergences[0]))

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
        squares = fetch(self.samples.states) ** 2
        # Squares mix more slowly than the draws themselves, by up to a half.
        sizes = np.fmin(self.samples.effective_size[: squares.shape[1]], len(squares)) / 2
        return Estimate(squares.sum(axis=0) / (len(squares) - 1), squares.std(axis=0) / np.sqrt(sizes))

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
        return mean + np.median(fetch(self.samples.states), axis=0)

    def mode(self, mean: Floats) -> Floats:
        found = self.model.mode(self.gamma, mean[self.model.free], np.median(self.samples.unknowns, axis=0))
        return self._split(found[None], self.data.inputs.prior.values)[0][0]

    def ranks(self, weights: Block, totals: Floats, numbers: Floats) -> Floats:
        found = np.hstack([self.samples.deviations(weights) + weights.times(self.mean), self.samples.unknowns])
        return np.where(np.ptp(found, axis=0) == 0, 0.5, (found < np.append(totals, numbers)).mean(axis=0))

    def draws(self, seed: int, count: int) -> tuple[Drawer, Floats]:
        states, unknowns = self._split(self._trace.new_draws(seed, count), self.data.inputs.prior.values)
        return partial(_pick, self.scratch.put(states)), unknowns

    @property
    def chains(self) -> int:
        return CHAINS

    @property
    def rows(self) -> RowSample:
        return self.model.rows

    def to_arrays(self) -> Arrays:
        return {**self._kept, **self._goal.to_arrays(), **self.model.to_arrays()}


def _covariance_times(held: ValueOrRef[Floats], panel: Floats) -> Floats:
    states = fetch(held)
    return states.T @ (states @ panel) / (len(states) - 1)


def _spreads(rows: slice, states: Floats, weights: Block) -> Floats:
    return np.asarray((states @ weights.take(rows).dense().T).var(axis=0, ddof=1))


def _pick(states: ValueOrRef[Floats], noise: RandomStreams) -> Floats:
    return np.array(fetch(states)[noise.draws].T)
