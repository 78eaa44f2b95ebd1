"""A mixture of conditional posteriors, one for each of some values of the Unknowns, and draws from it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from fipsdask.errors import SolveError
from fipsdask.linalg.arrays import Floats, members
from fipsdask.linalg.sampling import RandomStreams
from fipsdask.model.unknown import Parameters
from fipsdask.solvers.gaussian.protocol import Solution
from fipsdask.solvers.unknowns.conditional import Fit
from fipsdask.solvers.unknowns.density import Density, coordinates
from fipsdask.solvers.unknowns.engines import Engine
from fipsdask.solvers.unknowns.lattices import Lattices
from fipsdask.solvers.unknowns.quadrature import Integral
from fipsdask.solvers.unknowns.spectral import Spectral

NEGLIGIBLE = 1e-30  # a node's weight


@dataclass(frozen=True, eq=False)
class Fitter:
    """An engine at one gamma, which takes the Unknowns' values as arrays."""

    engine: Engine
    parameters: Parameters
    gamma: float
    free: int  # the observations, less the flat elements
    size: int

    def __call__(self, numbers: Floats) -> Fit:
        return self.engine.fit(self.parameters.values(numbers), self.gamma)

    def rows(self, numbers: Floats) -> Floats:
        """Evaluate points one after another. One at which a factorization fails has no evidence."""
        rows = np.zeros((len(numbers), 2 + self.size))
        for row, point in zip(rows, numbers, strict=True):
            try:
                with np.errstate(all="ignore"):
                    fit = self(point)
            except SolveError, np.linalg.LinAlgError:
                row[0] = -np.inf
            else:
                row[:2] = -0.5 * (fit.misfit + fit.log_det + self.free * np.log(2 * np.pi)), fit.misfit
                row[2:] = fit.solution.shift
        return rows

    def is_accurate(self, numbers: Floats) -> bool:
        return self(numbers).is_accurate()


@dataclass(frozen=True, eq=False)
class Driver:
    """What the client keeps of a mixture."""

    fitter: Fitter
    density: Density
    integral: Integral
    fits: list[Fit]  # at the nodes, where they are solved on the cluster


@dataclass(frozen=True, eq=False)
class Mixture(Solution):
    nodes: Floats  # values of the Unknowns
    weights: Floats
    components: Fitter | Sequence[Solution]  # the latter where they are solved ahead on the cluster
    driver: Driver = field(repr=False)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"driver": None}

    def _each(self) -> Iterator[tuple[float, Solution, Floats]]:
        """Yield each part's weight, its solution, and how far its mean lies from the mixture's."""
        own = self.components
        if isinstance(own, Fitter) and isinstance(own.engine.fit, Spectral):
            each = list(map(own.parameters.values, self.nodes))
            yield 1.0, own.engine.fit.mixed(each, self.weights, own.gamma), np.zeros(len(self.shift))
            return
        for weight, solution in zip(self.weights, solutions_at(self.nodes, own), strict=True):
            yield weight, solution, solution.shift - self.shift

    def covariance_times(self, panel: Floats) -> Floats:
        terms = (w * (s.covariance_times(panel) + np.outer(away, away @ panel)) for w, s, away in self._each())
        return sum(terms, np.zeros(panel.shape))

    def spread(self, panel: Floats) -> Floats:
        return sum(
            (w * (s.spread(panel) + (away @ panel) ** 2) for w, s, away in self._each()), np.zeros(panel.shape[1])
        )

    def kernel_times(self, panel: Floats) -> Floats:
        return sum((w * s.kernel_times(panel) for w, s, _ in self._each()), np.zeros(panel.shape))


def solutions_at(nodes: Floats, components: Fitter | Sequence[Solution]) -> Iterator[Solution]:
    return (components(numbers).solution for numbers in nodes) if isinstance(components, Fitter) else iter(components)


def sampler_of(mixture: Mixture) -> Callable[[RandomStreams], Floats]:
    """Return a function that gives each draw's deviation from the mixture's mean, given the draw's Unknowns."""
    driver = mixture.driver
    if not driver.fits:
        return partial(_at_own_values, driver.fitter, mixture.shift)
    assert isinstance(driver.integral, Lattices)
    lattice = replace(driver.integral, rows=driver.integral.rows[:, :1].copy())  # without the means, which are large
    parts = [(fit.sampler(), fit.solution.shift - mixture.shift) for fit in driver.fits]
    used = np.flatnonzero(lattice.weights > NEGLIGIBLE).tolist()
    return partial(_at_nodes, lattice, driver.fitter.parameters, dict(zip(used, parts, strict=True)))


def _at_own_values(fitter: Fitter, shift: Floats, noise: RandomStreams) -> Floats:
    if isinstance(spectral := fitter.engine.fit, Spectral):
        return spectral.draws(list(map(fitter.parameters.values, noise.unknowns)), fitter.gamma, noise) - shift[:, None]
    out = np.empty((len(shift), noise.count))
    for k, fit in enumerate(map(fitter, noise.unknowns)):
        out[:, k] = fit.sampler()(noise.take(np.array([k])))[:, 0] + (fit.solution.shift - shift)
    return out


def _at_nodes(
    lattice: Lattices,
    parameters: Parameters,
    parts: Mapping[int, tuple[Callable[[RandomStreams], Floats], Floats]],
    noise: RandomStreams,
) -> Floats:
    nodes = np.array([lattice.node_for(point) for point in coordinates(parameters, noise.unknowns)])
    out = np.empty((len(next(iter(parts.values()))[1]), noise.count))
    for own in members(nodes):
        sampler, away = parts[nodes[own[0]]]
        out[:, own] = sampler(noise.take(own)) + away[:, None]
    return out
