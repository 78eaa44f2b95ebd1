"""Gaussian errors and a linear forward model, from the statistics of one pass over H: G = HᵀR⁻¹H and its vectors."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fipsdask.errors import SolveError
from fipsdask.inference.chains import Goal, Trace
from fipsdask.inference.hamiltonian import Coordinates, trial_step
from fipsdask.inference.sampled import bouncing
from fipsdask.inference.sampled.forward import Linear
from fipsdask.inference.sampled.likelihood import Fit, Likelihood
from fipsdask.inference.sampled.model import LIGHT_ENTRIES, SampledModel
from fipsdask.inference.sampled.prior import times
from fipsdask.inference.sampled.products.model import coordinates_of
from fipsdask.inference.sampled.rows import RowLikelihood, gaussian_loss
from fipsdask.inference.sampled.target import Target
from fipsdask.inference.sampled.transport import StandardCoordinates
from fipsdask.linalg.arrays import EPSILON, Floats, Ints, ValueOrRef
from fipsdask.linalg.covariances import varying
from fipsdask.linalg.covariances.roots import unit_diagonal
from fipsdask.runtime.scratch import Scratch
from fipsdask.solvers.gaussian.flat import determined_triangle
from fipsdask.solvers.statistics.passes import Pass
from fipsdask.solvers.statistics.reduction import reduce_observations
from fipsdask.solvers.statistics.sample import RowSample
from fipsdask.solvers.statistics.values import Statistics
from fipsdask.store.checkpoints import Arrays

WIDE = 4  # elements for each observation
LONGER = 1.1  # times the step in dense coordinates, from which product coordinates repay their dearer gradients


@dataclass(frozen=True, eq=False)
class Quadratic:
    """Each class of observations has the misfit s - 2bᵀ(x - x0) + (x - x0)ᵀG(x - x0)."""

    mean: Floats  # x0
    grams: Floats  # G for each class, and likewise b, s and the count of observations
    gradients: Floats
    squares: Floats
    sizes: Ints
    gamma: float = 1.0

    @property
    def classes(self) -> int:
        return len(self.sizes)

    def with_gamma(self, gamma: float) -> Quadratic:
        return replace(self, gamma=gamma)

    def _weighted(self, states: Floats, logs: Floats) -> tuple[Floats, Floats]:
        """Return the misfit of each state and class, and half the gradient of their sum."""
        changes, weights = states - self.mean, self.gamma * np.exp(logs)
        pulls = np.array([times(changes, gram) for gram in self.grams]).swapaxes(0, 1) - self.gradients
        misfits = self.squares + np.matvec(pulls - self.gradients, changes)
        return weights * misfits, np.vecmat(weights, pulls)

    def at(self, states: Floats, logs: Floats) -> Fit:
        misfits, gradient = self._weighted(states, logs)
        return Fit(0.5 * (misfits.sum(axis=1) - logs @ self.sizes), gradient, 0.5 * (misfits - self.sizes))

    def misfits(self, states: Floats, logs: Floats) -> Floats:
        return self._weighted(states, logs)[0].sum(axis=1)

    def diagonal(self, state: Floats, logs: Floats) -> Floats:
        return self.gamma * np.exp(logs) @ np.diagonal(self.grams, axis1=1, axis2=2)

    def curvature(self, state: Floats, logs: Floats, weights: Floats) -> Floats:
        found, factors = np.zeros(self.grams.shape[1:]), self.gamma * np.exp(logs) * weights
        for own in np.flatnonzero(weights):
            found += factors[own] * self.grams[own]
        return found


class StatisticsModel(SampledModel):
    def __init__(self, data: Pass, saved: Arrays) -> None:
        super().__init__(data, saved)
        self._stack = saved.get("stack")
        self._rows: RowSample | None = None

    @property
    def rows(self) -> RowSample:
        return self.data.sample if self._rows is None else self._rows

    @cached_property
    def likelihood(self) -> ValueOrRef[Likelihood]:
        scratch, counts = self.scratch, self.scaling.counts
        if self._stack is None:
            statistics = reduce_observations(self.data, self.classes, len(counts))
            self._stack = scratch.call("gather statistics", Statistics.stacked, statistics, scratch)
            self._rows = statistics.sample
        mean = self.data.inputs.prior.values
        return scratch.call("gather statistics", _quadratic, self.free, self._stack, mean, counts, scratch)

    @cached_property
    def target(self) -> ValueOrRef[Target]:
        inputs, weights = self.data.inputs, 1 / self.scaling.factors(self.starts)
        flat = np.flatnonzero(np.isin(self.free, inputs.prior_cov.flat))
        if len(flat) and not self.scratch.call("check flat elements", _are_determined, flat, self.likelihood, weights):
            determined_triangle(self.data, varying.at(inputs.obs_cov.matrix, self.starts))
        return super().target

    @property
    def is_light(self) -> bool:
        return (len(self.scaling.counts) + 3) * len(self.free) ** 2 <= LIGHT_ENTRIES

    @property
    def _is_wide(self) -> bool:
        """Few observations confine the state to a thin curved sheet, which product coordinates may follow better."""
        return self.is_light and 0 < WIDE * int(self.scaling.counts.sum()) <= len(self.free)

    def coordinates(self, gamma: float) -> ValueOrRef[Coordinates]:
        found = super().coordinates(gamma)
        if EPSILON * self.scratch.call("check rounding", _prior_misfit, found) > 0.01:
            raise SolveError(
                "The prior lies so many observation errors from the data that rounding would distort the posterior. "
                "Check the units, and move the prior's mean nearer."
            )
        return found

    def sample(self, gamma: float, goal: Goal, name: Callable[[int], str]) -> Trace:
        fitted = self.coordinates(gamma)
        game = self.scratch.call("find mode", bouncing.billiard, fitted, self.scratch)
        if self._is_wide and self.scratch.call("find mode", _suits_products, fitted, game is not None):
            with suppress(SolveError):
                followed = coordinates_of(self, self.scratch.call("find mode", _as_rows, self.likelihood), gamma)
                if game is not None or trial_step(followed, self.scratch) > LONGER * trial_step(fitted, self.scratch):
                    return self._sample_in(followed, goal, name)
        if game is not None:
            return bouncing.sample(game, goal, name, self.data)
        return self._sample_in(fitted, goal, name)

    def to_arrays(self) -> Arrays:
        return {} if self._stack is None else {"stack": self._stack}


def _quadratic(free: Ints, stack: Floats, mean: Floats, sizes: Ints, scratch: Scratch) -> ValueOrRef[Likelihood]:
    grams = np.ascontiguousarray(stack[:, free[:, None], free])
    return scratch.put(Quadratic(mean[free], grams, stack[:, -1, free], stack[:, -1, -1].copy(), sizes))


def _suits_products(fitted: StandardCoordinates, is_thin: bool) -> bool:
    """They need one peak and a known correlation. Bouncing is better on a thin ridge, unless Unknowns slow it."""
    if is_thin:
        return bool(len(fitted.best)) and fitted.target.precision.ndim == 1
    return fitted.target.is_fixed and not fitted.rivals


def _as_rows(likelihood: Quadratic) -> RowLikelihood:
    """Return as many observations as there were, with the same statistics. A saved posterior may have no others."""
    rows = []
    for gram, pull, square, size in zip(
        likelihood.grams, likelihood.gradients, likelihood.squares, likelihood.sizes, strict=True
    ):
        stds, correlation = unit_diagonal(np.block([[gram, pull[:, None]], [pull, square]]))
        values, vectors = np.linalg.eigh(correlation)
        rows.append(np.sqrt(values[-size:, None].clip(0)) * vectors.T[-size:] * stds)
    stacked, class_of = np.vstack(rows), np.repeat(np.arange(likelihood.classes), likelihood.sizes)
    matrix, mean = stacked[:, :-1].copy(), likelihood.mean
    observed = stacked[:, -1] + matrix @ mean
    return RowLikelihood(Linear(matrix), observed, np.eye(len(matrix)), class_of, gaussian_loss, mean, slice(None))


def _are_determined(flat: Ints, likelihood: Quadratic, weights: Floats) -> bool:
    """Return whether the statistics leave no doubt, which spares a pass over H."""
    std, correlation = unit_diagonal(np.tensordot(weights, likelihood.grams[:, flat[:, None], flat], 1))
    return bool(std.all() and np.linalg.eigvalsh(correlation)[0] > 1e-8)


def _prior_misfit(fitted: StandardCoordinates) -> float:
    target = fitted.target
    return float(target.likelihood.misfits(target.prior.mean[None], target.split(fitted.logs[None])[0])[0])
