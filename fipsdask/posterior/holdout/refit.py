"""Score a group of observations by solving without it, which serves at any size and any weight.

Its log density given the rest, and its chi-squared, are what it adds to the log evidence and to the misfit.
"""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fipsdask.errors import InputError
from fipsdask.linalg import composites, varying
from fipsdask.linalg.arrays import Floats, Ints, cut, fetch, inverse_order
from fipsdask.linalg.conditioning import correlated_with, unexplained
from fipsdask.model.covariance import Covariance
from fipsdask.model.matrices import arrange
from fipsdask.model.operator import Operator
from fipsdask.model.vector import Vector
from fipsdask.posterior.holdout.scores import Scores, log_gaussian
from fipsdask.runtime.scratch import Scratch
from fipsdask.solvers.gaussian.protocol import Estimate, Solution, Solver
from fipsdask.solvers.gaussian.state import StateSolver
from fipsdask.solvers.planning.choice import solver_for
from fipsdask.solvers.statistics.normal_equations import weighted_sum
from fipsdask.solvers.unknowns.mixture import NEGLIGIBLE, Mixture

MOST_PARTS = 64  # each solve sums the statistics of all the other parts


def refit(solver: Solver, solution: Solution, groups: Sequence[Ints]) -> list[Scores | InputError]:
    """Return the scores of each group of rows, or the error that says why the rest give no posterior."""
    return list(_Refits(solver, solution, groups))


def _on_rows(solver: Solver, rows: Ints) -> Solver:
    """Return a solver for some rows, ascending. It keeps every Unknown: one that they do not see has its prior."""
    whole, row_pass = solver.inputs, fetch(solver.row_pass)
    used = np.zeros(len(whole.obs), bool)
    used[rows] = True
    part, space = copy(whole), whole.obs.space.where(used)
    vars(part).pop("row_pass", None)
    part.obs, part.offset = Vector(row_pass.values[rows], space), None
    part.obs_cov = Covariance(composites.submatrix(whole.obs_cov.matrix, rows), space)
    part.forward = Operator(arrange(row_pass.matrix, inverse_order(row_pass.order)[rows]), space, whole.prior.space)
    return solver_for(part, solver.plan, Scratch(solver.scratch), convergence=solver.convergence)


@dataclass(frozen=True, eq=False)
class _Refits:
    solver: Solver
    solution: Solution
    groups: Sequence[Ints]

    def __iter__(self) -> Iterator[Scores | InputError]:
        for g, rows in enumerate(self.groups):
            rest = _on_rows(self.solver, self._other_than(rows))
            if others := [part.equations for k, part in enumerate(self._parts) if k != g]:
                ones = np.ones(len(others))
                rest.saved = weighted_sum(others, ones, ones.astype(int), rest.scratch).to_arrays()
            try:
                solution = rest.solve(self.solution.gamma)
            except InputError as error:
                yield error
            else:
                yield self._scores(rows, rest, solution)

    def _other_than(self, rows: Ints) -> Ints:
        return np.delete(np.arange(len(self.solver.inputs.obs)), rows)

    @cached_property
    def _correlated(self) -> Ints:
        """Each row's group of correlated errors."""
        row_pass = self.solver.inputs.row_pass
        return row_pass.order if row_pass.groups is None else row_pass.groups[inverse_order(row_pass.order)]

    @cached_property
    def _parts(self) -> list[StateSolver]:
        """Solvers for each group and for all other rows, where their statistics add up and take less room than H."""
        solver, count = self.solver, len(self.groups)
        if not isinstance(solver, StateSolver) or not 2 < count <= MOST_PARTS:
            return []
        if 4.0 * count * solver.inputs.shape[1] ** 2 > solver.plan.sizes.forward_bytes:
            return []
        if any(len(correlated_with(rows, self._correlated)) > len(rows) for rows in self.groups):
            return []
        parts = [_on_rows(solver, rows) for rows in [*self.groups, self._other_than(np.concatenate(self.groups))]]
        return [part for part in parts if isinstance(part, StateSolver)]

    @cached_property
    def _whole(self) -> tuple[float, Estimate]:
        return self.solver.misfit(self.solution), self.solver.log_det(self.solution)

    def _scores(self, rows: Ints, rest: Solver, solution: Solution) -> Scores:
        (misfit, log_det), rest_misfit, rest_log_det = self._whole, rest.misfit(solution), rest.log_det(solution)
        log_density = float(log_gaussian(misfit - rest_misfit, log_det.value - rest_log_det.value, len(rows)))
        if isinstance(solution, Mixture) and isinstance(self.solution, Mixture):
            # Both misfits must be averaged over the Unknowns as the rest alone have them.
            evidences, misfits = self.solution.driver.density.evaluate(solution.nodes)[:, :2].T
            misfit = float(np.average(misfits, weights=solution.weights * np.isfinite(evidences)))
        error = float(np.hypot(log_det.error, rest_log_det.error)) / 2
        return Scores.of(self._errors(rows, solution), [len(rows)], log_density, misfit - rest_misfit, error)[0]

    def _errors(self, rows: Ints, solution: Solution) -> Floats:
        """Return the observed values less their prediction, which correlated errors of the rest inform too."""
        inputs, around = self.solver.inputs, correlated_with(rows, self._correlated)
        near, noise = _on_rows(self.solver, around), inputs.obs_cov.matrix
        if isinstance(solution, Mixture) and len(around) > len(rows) and varying.keys_of(noise):
            integral = solution.driver.integral
            nodes, weights, shifts = solution.nodes, solution.weights, integral.rows[integral.weights > NEGLIGIBLE, 2:]
        else:  # the errors are linear in the state alone, so its mean serves
            nodes, weights, shifts = np.ones((1, len(inputs.parameters))), np.ones(1), solution.shift[None]
        groups, is_held, total = self._correlated[around], np.isin(around, rows), np.zeros(len(rows))
        for some in cut(len(nodes), self.solver.plan.panel):
            residuals = near.inputs.obs.values - near.forward_times((inputs.prior.values + shifts[some]).T).T
            for numbers, weight, own in zip(nodes[some], weights[some], residuals, strict=True):
                fixed = varying.at(noise, inputs.parameters.values(numbers))
                total += weight * near.scratch.call(
                    "condition errors", unexplained, fixed, around, groups, is_held, own
                )
        return total
