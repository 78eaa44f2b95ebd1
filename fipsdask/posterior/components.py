"""A posterior as weighted Gaussians: one for each node of its Unknowns, or a single one if it has none."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fipsdask.linalg.arrays import Floats
from fipsdask.solvers.gaussian.protocol import Solution
from fipsdask.solvers.unknowns.mixture import Fitter, Mixture, solutions_at

DEEPEST = 15.0  # nodes further than this below the top, in log weight, hold less than a millionth of the mass


@dataclass(frozen=True, eq=False)
class Components:
    """Fit for tasks. Iterating gives the conditional posterior at each node."""

    nodes: Floats  # values of the Unknowns
    weights: Floats
    source: Fitter | Sequence[Solution]

    @classmethod
    def of(cls, solution: Solution) -> Components:
        if not isinstance(solution, Mixture):
            return cls(np.zeros((1, 0)), np.ones(1), [solution])
        used = np.flatnonzero(solution.weights > np.exp(-DEEPEST) * solution.weights.max())
        weights, fits = solution.weights[used], solution.driver.fits
        source = [fits[k].solution for k in used] if fits else solution.driver.fitter
        return cls(solution.nodes[used], weights / weights.sum(), source)

    def __iter__(self) -> Iterator[Solution]:
        return solutions_at(self.nodes, self.source)
