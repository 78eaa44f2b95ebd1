"""A mixture of conditional posteriors, one for each of some values of the Unknowns, and draws from it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fipsdask.errors import SolveError
from fipsdask.inference.gaussians import log_gaussian
from fipsdask.inference.mixed.conditional import Conditional
from fipsdask.inference.mixed.engines import Engine
from fipsdask.inference.mixed.integral import Integral
from fipsdask.inference.protocol import Drawer
from fipsdask.inference.unknowns.density import STEP, coordinates
from fipsdask.linalg.arrays import Floats, members
from fipsdask.linalg.covariances.varying import Values
from fipsdask.linalg.sampling import RandomStreams
from fipsdask.model.unknown import Parameters
from fipsdask.solvers.gaussian.protocol import Solution


@dataclass(frozen=True, eq=False)
class Fitter:
    """An engine at one gamma, which takes the Unknowns' values as arrays."""

    engine: Engine
    parameters: Parameters
    gamma: float
    free: int  # the observations, less the flat elements
    size: int

    def __call__(self, numbers: Floats) -> Conditional:
        return self.engine.fit(self.parameters.values(numbers), self.gamma)

    def values(self, nodes: Floats) -> list[Values]:
        return list(map(self.parameters.values, nodes))

    def solutions(self, nodes: Floats) -> Iterator[Solution]:
        return (self(numbers).solution for numbers in nodes)

    def rows(self, numbers: Floats) -> Floats:
        """Evaluate points one after another. One at which a factorization fails has no evidence."""
        if self.engine.quick is not None:
            with np.errstate(all="ignore"):
                return self.engine.quick.rows(numbers, self.gamma, self.free)
        rows = np.zeros((len(numbers), 2 + self.size))
        for row, point in zip(rows, numbers, strict=True):
            try:
                with np.errstate(all="ignore"):
                    fit = self(point)
            except SolveError, np.linalg.LinAlgError:
                row[0] = -np.inf
            else:
                row[:2] = log_gaussian(fit.misfit, fit.log_det, self.free), fit.misfit
                row[2:] = fit.solution.shift
                if fit.misfit < -1:  # which only rounding gives, and which would pass for a boundless evidence
                    row[0] = -np.inf
        return rows

    def slopes(self, numbers: Floats) -> Floats:
        """Return a row for each point: the log evidence, and then its slope along the log of each number."""
        gradient, rows = self.engine.gradient, np.full((len(numbers), 1 + numbers.shape[1]), -np.inf)
        assert gradient is not None
        steps = np.exp(STEP * np.eye(numbers.shape[1])[~gradient.is_known])
        for row, point in zip(rows, numbers, strict=True):
            with suppress(SolveError, np.linalg.LinAlgError), np.errstate(all="ignore"):
                if (fit := self(point)).misfit >= -1:
                    row[0], row[1:] = log_gaussian(fit.misfit, fit.log_det, self.free), gradient(fit, point, self.gamma)
                    if len(steps):
                        up, down = np.split(self.rows(np.vstack([point * steps, point / steps]))[:, 0], 2)
                        row[1:][~gradient.is_known] = (up - down) / (2 * STEP)
        return rows

    def is_accurate(self, numbers: Floats) -> bool:
        return self(numbers).is_accurate()

    def draws(self, noise: RandomStreams) -> Floats:
        """Return draws less the prior mean, each from the conditional posterior at its own Unknowns."""
        if self.engine.spectral is not None:
            return self.engine.spectral.draws(self.values(noise.unknowns), self.gamma, noise)
        out = np.empty((self.size, noise.count))
        for k, fit in enumerate(map(self, noise.unknowns)):
            out[:, k] = fit.sampler()(noise.take(np.array([k])))[:, 0] + fit.solution.shift
        return out


@dataclass(frozen=True, eq=False)
class Mixture(Solution):
    weights: Floats
    solutions: Callable[[], Iterable[Solution]]

    def _each(self) -> Iterator[tuple[float, Solution, Floats]]:
        """Yield each part's weight, its solution, and how far its mean lies from the mixture's."""
        for weight, solution in zip(self.weights, self.solutions(), strict=True):
            yield weight, solution, solution.shift - self.shift

    def covariance_times(self, panel: Floats) -> Floats:
        terms = (w * (s.covariance_times(panel) + np.outer(away, away @ panel)) for w, s, away in self._each())
        return sum(terms, np.zeros(panel.shape))

    def spread(self, panel: Floats) -> Floats:
        terms = (w * (s.spread(panel) + (away @ panel) ** 2) for w, s, away in self._each())
        return sum(terms, np.zeros(panel.shape[1]))

    def kernel_times(self, panel: Floats) -> Floats:
        return sum((w * s.kernel_times(panel) for w, s, _ in self._each()), np.zeros(panel.shape))


def at_nodes(integral: Integral, parameters: Parameters, ahead: Mapping[int, Conditional]) -> Drawer:
    """Return what gives draws less the prior mean, each from a node that was solved `ahead`, beside its Unknowns."""
    integral = replace(integral, rows=integral.rows[:, :1].copy())  # its means are large, and tasks do not need them
    return partial(_at_nodes, integral, parameters, {k: (c.sampler(), c.solution.shift) for k, c in ahead.items()})


def _at_nodes(
    integral: Integral, parameters: Parameters, parts: Mapping[int, tuple[Drawer, Floats]], noise: RandomStreams
) -> Floats:
    nodes = np.array([integral.node_for(point) for point in coordinates(parameters, noise.unknowns)])
    out = np.empty((len(next(iter(parts.values()))[1]), noise.count))
    for own in members(nodes):
        sampler, shift = parts[nodes[own[0]]]
        out[:, own] = sampler(noise.take(own)) + shift[:, None]
    return out
