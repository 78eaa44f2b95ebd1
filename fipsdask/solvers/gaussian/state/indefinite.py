"""The state method for an explicit covariance that has no root: Ŝ = (I + γBG)⁻¹B, by LU on one worker."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fipsdask.errors import InputError, NotPositiveError, SolveError
from fipsdask.linalg.arrays import Floats, ValueOrRef, fetch, spans
from fipsdask.linalg.covariances.structures import CovarianceMatrix, stacks
from fipsdask.linalg.sampling import RandomStreams
from fipsdask.linalg.tiles import Symmetric
from fipsdask.model.inputs import is_indefinite
from fipsdask.model.row_pass import RowPass
from fipsdask.runtime.scratch import Scratch
from fipsdask.runtime.staging import stream
from fipsdask.solvers.gaussian.protocol import (
    Estimate,
    Solution,
    Solved,
)
from fipsdask.solvers.gaussian.state.solver import StateSolver
from fipsdask.solvers.statistics.reduction import reduce_observations
from fipsdask.solvers.statistics.values import Statistics


@dataclass(frozen=True, eq=False)
class IndefiniteSolution(Solution):
    covariance: ValueOrRef[Floats]
    gram: Symmetric
    log_det: float  # of I + γBG
    dofs: float

    def covariance_times(self, panel: Floats) -> Floats:
        return fetch(self.covariance) @ panel

    def kernel_times(self, panel: Floats) -> Floats:
        return self.covariance_times(self.gamma * self.gram.times(panel))


class IndefiniteSolver(StateSolver):
    @cached_property
    def reduced(self) -> Statistics:
        data = self.data
        if self.statistics is None and is_indefinite(data.inputs.obs_cov.matrix):
            return data.scratch.call(
                "reduce observations", _reduce_by_lu, data.row_pass, data.inputs.prior.values, data.scratch
            )
        return self.statistics or reduce_observations(data)

    def solve(self, gamma: float) -> IndefiniteSolved:
        scratch, prior = Scratch(self.data.scratch), self.prior.covariance.matrix
        covariance, shift, log_det, dofs = scratch.call("solve", _solve, self.reduced, prior, gamma, scratch)
        solution = IndefiniteSolution(gamma, shift, scratch, covariance, self.reduced.grams[0], log_det, dofs)
        return IndefiniteSolved(self, solution)


@dataclass(frozen=True, eq=False)
class IndefiniteSolved(Solved):
    solver: IndefiniteSolver
    solution: IndefiniteSolution

    def sampler(self) -> Callable[[RandomStreams], Floats]:
        name = self.data.inputs.indefinite[0]
        raise InputError(f"The {name} is not positive semidefinite, so there is no distribution to draw from.")

    def dofs(self) -> Estimate:
        return Estimate(self.solution.dofs)

    def log_det(self) -> Estimate:
        return Estimate(self._noise_log_det(self.solver.reduced.log_det) + self.solution.log_det)

    def misfit(self) -> float:
        reduced = self.solver.reduced
        return self.solution.gamma * float(reduced.squares[0] - reduced.gradients[0] @ self.solution.shift)


def _log_det(matrices: Floats) -> float:
    """Return the sum of log determinants, or NaN if one is negative: there is no density then."""
    signs, logs = np.linalg.slogdet(matrices)
    return float(np.sum(logs)) if np.all(signs > 0) else np.nan


def _reduce_by_lu(row_pass: RowPass, reference: Floats, scratch: Scratch) -> Statistics:
    size = len(reference)
    total, log_det = np.zeros((size + 1, size + 1)), 0.0
    for rows, block in stream(row_pass):
        own, groups = row_pass.order[rows], row_pass.groups_in(rows)
        augmented = np.column_stack([block.dense(), row_pass.values[own] - block.times(reference)])
        for stack in stacks(np.arange(len(own)) if groups is None else groups):
            noise = row_pass.noise.entries(own[stack], own[stack])
            try:
                weighted = np.linalg.solve(noise, augmented[stack])
            except np.linalg.LinAlgError:
                determinants = np.linalg.det(noise)
                row = stack[np.abs(determinants).argmin(), 0]
                raise NotPositiveError(int(own[row])) from None
            total += augmented[stack.ravel()].T @ weighted.reshape(stack.size, -1)
            log_det += _log_det(noise)
    gram = Symmetric([0, size], {(0, 0): scratch.put(total[:-1, :-1].copy())})
    return Statistics([gram], reference, total[None, :-1, -1].copy(), total[-1:, -1].copy(), np.array([log_det]))


def _solve(
    reduced: Statistics, prior: CovarianceMatrix, gamma: float, scratch: Scratch
) -> tuple[ValueOrRef[Floats], Floats, float, float]:
    everything = np.arange(prior.size)
    spread = prior.entries(everything, everything)
    gram = gamma * np.hstack([reduced.grams[0].columns(part) for part in spans(reduced.grams[0].edges)])
    system = np.eye(prior.size) + spread @ gram
    try:
        covariance = np.linalg.solve(system, spread)
    except np.linalg.LinAlgError:
        raise SolveError("With a covariance that is not positive semidefinite, this problem is singular.") from None
    shift = covariance @ (gamma * reduced.gradients[0])
    return scratch.put(covariance), shift, _log_det(system), float(np.vdot(covariance, gram))
