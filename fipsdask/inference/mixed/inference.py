"""The posterior of a problem with Unknowns: find their peaks, integrate, and mix the conditional posteriors."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
import pandas as pd

from fipsdask.errors import SolveError
from fipsdask.inference.chains import Goal
from fipsdask.inference.gaussians import Components, GaussianInference, about
from fipsdask.inference.mixed import quadrature, sampling
from fipsdask.inference.mixed.conditional import Conditional
from fipsdask.inference.mixed.emulation import EmulatedIntegral, emulate
from fipsdask.inference.mixed.engines import Engines
from fipsdask.inference.mixed.integral import Integral
from fipsdask.inference.mixed.lattices import cover
from fipsdask.inference.mixed.mixture import Fitter, Mixture, at_nodes
from fipsdask.inference.mixed.proposal import Proposal
from fipsdask.inference.mixed.search import Search, searched
from fipsdask.inference.protocol import INTERPOLATED, SUMMARY_QUANTILES, Drawer, summary
from fipsdask.inference.unknowns.peaks import Peak
from fipsdask.linalg.arrays import Floats, Ints
from fipsdask.linalg.blocks import Block
from fipsdask.linalg.convergence import Convergence
from fipsdask.model.operators.matrices import identity
from fipsdask.solvers.gaussian.protocol import Estimate, spreads
from fipsdask.solvers.planning.unknowns import MOST_ON_LATTICES, takes_chains
from fipsdask.solvers.statistics.sample import RowSample
from fipsdask.store.checkpoints import Arrays
from fipsdask.store.unfinished import Steps

logger = logging.getLogger(__name__)

EFFECTIVE_SIZE = 1000
LAST_RESORT = 10  # times the usual work of a fit, up to which chains take over where interpolation fails
NEGLIGIBLE = 1e-30  # a node's weight
DEEPEST = 15.0  # nodes further than this below the top, in log weight, hold less than a millionth of the mass


@dataclass(frozen=True, eq=False)
class MixedInference(GaussianInference):
    engines: Engines
    convergence: Convergence

    @cached_property
    def _found(self) -> tuple[Search, list[Peak]]:
        return searched(self.engines, self.gamma)

    @property
    def _search(self) -> Search:
        return self._found[0]

    @property
    def _goal(self) -> Goal | None:
        """How precise the integral must be, unless it is on lattices."""
        has_many = len(self.data.inputs.parameters) > MOST_ON_LATTICES
        return Goal.of(EFFECTIVE_SIZE, self.convergence, self.engines.arrays) if has_many else None

    @cached_property
    def _integral(self) -> Integral:
        search, peaks = self._found
        if (goal := self._goal) is not None:
            return _over_many(search, peaks, goal)
        fineness = quadrature.FINE if search.is_cheap else quadrature.COARSE
        lattices = search.run("integrate", partial(cover, peaks=peaks, fineness=fineness))
        if lattices.heavy is not None:
            logger.warning(
                "The posterior of the Unknown %r has no finite variance. A std that grows with it has none "
                "either, and is reported as a lower bound: use quantiles of draws, or a prior with a lighter tail.",
                str(self.data.inputs.parameters[lattices.heavy]),
            )
        return lattices

    @property
    def approximation(self) -> str | None:
        integral = vars(self).get("_integral")  # printing a saved posterior must not start the integral
        return INTERPOLATED if isinstance(integral, EmulatedIntegral) else None

    @cached_property
    def _used(self) -> Ints:
        return np.flatnonzero(self._integral.weights > NEGLIGIBLE)

    def _nodes(self, which: Ints) -> tuple[Floats, Floats]:
        """Return the values of the Unknowns at some points of the integral, and their weights."""
        return self._search.density.numbers(self._integral.points[which]), self._integral.weights[which]

    @cached_property
    def _ahead(self) -> dict[int, Conditional]:
        """The conditional posterior at each point, where those are too dear for tasks to repeat."""
        if self._search.fitter.engine.flops is not None and not isinstance(self._integral, EmulatedIntegral):
            return {}
        fitter = replace(self._search.fitter, engine=self.engines.on_cluster)
        return dict(zip(self._used.tolist(), map(fitter, self._nodes(self._used)[0]), strict=True))

    def _components(self, which: Ints) -> Components:
        nodes, weights = self._nodes(which)
        if self._ahead:
            return Components(nodes, weights, partial(iter, [self._ahead[k].solution for k in which.tolist()]))
        return Components(nodes, weights, partial(self._search.fitter.solutions, nodes))

    @cached_property
    def solution(self) -> Mixture:
        with self.data.inputs.naming_faults():
            parts, fitter = self._components(self._used), self._search.fitter
        shift = parts.weights @ self._integral.rows[self._used, 2:]
        if fitter.engine.spectral is not None:
            merged = partial(fitter.engine.spectral.merged, fitter.values(parts.nodes), parts.weights, self.gamma)
            return Mixture(self.gamma, shift, self.data.scratch, np.ones(1), merged)
        return Mixture(self.gamma, shift, self.data.scratch, parts.weights, parts.solutions)

    @property
    def _weighty(self) -> Ints:
        return np.flatnonzero(self._integral.weights > np.exp(-DEEPEST) * self._integral.weights.max())

    @property
    def components(self) -> Components:
        parts = self._components(self._weighty)
        rim = np.flatnonzero(parts.weights < np.exp(-quadrature.COARSE.depth) * parts.weights.max())
        return replace(parts, weights=parts.weights / parts.weights.sum(), rim=None if self._goal else rim)

    @property
    def shifts(self) -> Floats:
        return self._integral.rows[self._weighty, 2:]

    @cached_property
    def variances(self) -> Estimate:
        return Estimate(self.spreads(identity(len(self.shift)).whole()))

    def spreads(self, weights: Block) -> Floats:
        return spreads(self.data, self.solution, weights)

    @cached_property
    def dofs(self) -> Estimate:
        nodes, weights = self._nodes(self._used)
        if self._ahead:
            return Estimate(weights @ [conditional.dofs() for conditional in self._ahead.values()])
        batches = np.array_split(nodes, 2 * self.data.plan.resources.slots)
        each = self.data.scratch.map("degrees of freedom", _dofs, batches, self._search.fitter)
        return Estimate(weights @ np.concatenate(each))

    @property
    def misfit(self) -> float:
        """Averaged over the Unknowns."""
        return float(self._integral.weights @ self._integral.rows[:, 1])

    def misfit_over(self, other: Components) -> float:
        evidences, misfits = self._search.density.evaluate(other.nodes)[:, :2].T
        return float(np.average(misfits, weights=other.weights * np.isfinite(evidences)))

    @cached_property
    def log_evidence(self) -> Estimate:
        return self._integral.log_mass()

    @property
    def best_evidence(self) -> Floats:
        return self._search.best_evidence(self._integral.points[self._integral.rows[:, 0].argmax()])

    @property
    def unknowns(self) -> pd.DataFrame:
        (points, masses), (nodes, weights) = self._integral.fine(), self._nodes(self._used)
        numbers = self._search.density.numbers(points)
        if self._goal:  # whose nodes are a few of the points, and not a rule of higher order
            nodes, weights = numbers, masses
        mean = weights @ nodes
        quantiles = np.quantile(numbers, SUMMARY_QUANTILES, 0, weights=masses, method="inverted_cdf")
        std = np.sqrt(weights @ (nodes - mean) ** 2)
        return summary(self.data.inputs.parameters, mean, std, quantiles, self._integral.diagnostics)

    def ranks(self, weights: Block, totals: Floats, numbers: Floats) -> Floats:
        points, masses = self._integral.fine()
        below = self._search.density.numbers(points) < numbers
        return np.append(super().ranks(weights, totals, numbers), masses @ below)

    def mode(self, mean: Floats) -> Floats:
        """Return the conditional mean with the Unknowns at their medians."""
        medians = self.unknowns["q0.5"].to_numpy()
        return self.data.inputs.prior.values + self._search.density.evaluate(medians[None])[0, 2:]

    def draws(self, seed: int, count: int) -> tuple[Drawer, Floats]:
        fitter = self._search.fitter
        drawer = at_nodes(self._integral, fitter.parameters, self._ahead) if self._ahead else fitter.draws
        numbers = self._search.density.numbers(self._integral.draws(seed, count))
        return partial(about, self.data.inputs.prior.values, drawer), numbers

    @cached_property
    def kept_draws(self) -> Steps | None:
        nodes, weights = self._nodes(self._used)
        return self.data.steps_of("draws", self.gamma, self._search.fitter.engine.kind, numbers=nodes[weights.argmax()])

    @property
    def chains(self) -> int:
        return self._integral.chains

    @property
    def rows(self) -> RowSample:
        return self.engines.rows

    def to_arrays(self) -> Arrays:
        return {**self.engines.arrays, **(self._goal.to_arrays() if self._goal else {})}

    def without_each(self, groups: Sequence[Ints]) -> Iterator[Self]:
        for rows in groups:
            rest = self.data.on_rows(self.other_rows(rows))
            yield replace(self, data=rest, engines=Engines(rest, {}))


def _over_many(search: Search, peaks: Sequence[Peak], goal: Goal) -> Integral:
    size, flops = len(search.start), search.fitter.engine.flops
    proposal = search.run("fit proposal", partial(Proposal.of, peaks=peaks))
    if not takes_chains(size, flops):
        try:
            return emulate(search.density, proposal, goal.effective_size)
        except SolveError:
            if not takes_chains(size, flops and flops / LAST_RESORT):
                raise
    return sampling.sample(search, peaks, proposal, goal)


def _dofs(numbers: Floats, fitter: Fitter) -> Floats:
    return np.array([fitter(point).dofs() for point in numbers])
