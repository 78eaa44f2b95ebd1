"""The posterior of a problem without Unknowns: one Gaussian, from one solve."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
import pandas as pd

from fipsdask.inference.gaussians import Components, GaussianInference, about, correlated_rows, log_gaussian
from fipsdask.inference.protocol import Drawer
from fipsdask.linalg.arrays import Floats, Ints
from fipsdask.linalg.blocks import Block
from fipsdask.linalg.conditioning import correlated_with
from fipsdask.solvers.gaussian.protocol import Estimate, Solution, Solved, Solver
from fipsdask.solvers.gaussian.state.solver import StateSolver
from fipsdask.solvers.methods import METHODS, solver_for
from fipsdask.solvers.statistics.reduction import reduce_observations
from fipsdask.solvers.statistics.sample import RowSample
from fipsdask.solvers.statistics.values import Statistics
from fipsdask.store.checkpoints import Arrays
from fipsdask.store.unfinished import Steps

MOST_PARTS = 64  # of the observations, where each solve without one sums the statistics of all the others


@dataclass(frozen=True, eq=False)
class FixedInference(GaussianInference):
    solver: Solver

    @cached_property
    def _solved(self) -> Solved:
        with self.data.inputs.naming_faults():
            return self.solver.solve(self.gamma)

    @property
    def solution(self) -> Solution:
        return self._solved.solution

    @cached_property
    def variances(self) -> Estimate:
        return self._solved.variances()

    def spreads(self, weights: Block) -> Floats:
        return self._solved.spreads(weights)

    @cached_property
    def misfit(self) -> float:
        return self._solved.misfit()

    @cached_property
    def log_evidence(self) -> Estimate:
        return self._evidence(self._solved)

    def _evidence(self, solved: Solved) -> Estimate:
        inputs, log_det = self.data.inputs, solved.log_det()
        free = inputs.shape[0] - len(inputs.prior_cov.flat)
        return Estimate(log_gaussian(self.misfit, log_det.value, free), log_det.error / 2)

    @cached_property
    def dofs(self) -> Estimate:
        return self._solved.dofs()

    @property
    def unknowns(self) -> pd.DataFrame:
        return pd.DataFrame(index=self.data.inputs.parameters.labels)

    @property
    def best_evidence(self) -> Floats:
        return np.zeros(0)

    def median(self, mean: Floats) -> Floats:
        return mean

    mode = median

    def draws(self, seed: int, count: int) -> tuple[Drawer, Floats]:
        return partial(about, self.mean, self._solved.sampler()), np.zeros((count, 0))

    @cached_property
    def kept_draws(self) -> Steps | None:
        return self.data.steps_of("draws", self.gamma, self.solver.convergence.tolerance)

    @property
    def rows(self) -> RowSample:
        return self.solver.sample

    def to_arrays(self) -> Arrays:
        return self.solver.to_arrays()

    @property
    def components(self) -> Components:
        return Components(np.zeros((1, 0)), np.ones(1), partial(iter, [self.solution]), np.zeros(0, int))

    @property
    def shifts(self) -> Floats:
        return self.shift[None]

    def misfit_over(self, other: Components) -> float:
        return self.misfit

    def without_each(self, groups: Sequence[Ints]) -> Iterator[Self]:
        parts = [*groups, self.other_rows(np.concatenate(groups))] if self._add_up(groups) else []
        passes = [self.data.on_rows(rows) for rows in parts]  # whose scratch folders keep the statistics
        statistics, prior = [reduce_observations(part) for part in passes], self.solver.prior
        for k, rows in enumerate(groups):
            rest = self.data.on_rows(self.other_rows(rows))
            if others := statistics[:k] + statistics[k + 1 :]:
                solver: Solver = StateSolver(rest, prior, Statistics.total(others).computed(rest.scratch))
            else:
                solver = solver_for(rest, prior, convergence=self.solver.convergence)
            yield replace(self, data=rest, solver=solver)

    def _add_up(self, groups: Sequence[Ints]) -> bool:
        """Return whether the groups have statistics that add up, and that take less room than H."""
        inputs, plan, count = self.data.inputs, self.data.plan, len(groups)
        if not METHODS[plan.method].from_statistics or not 2 < count <= MOST_PARTS:
            return False
        if 4.0 * count * inputs.shape[1] ** 2 > plan.sizes.forward_bytes:
            return False
        codes = correlated_rows(inputs.row_pass)
        return all(len(correlated_with(rows, codes)) == len(rows) for rows in groups)
