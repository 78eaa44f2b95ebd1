"""The state method for an explicit covariance that has no root: Ŝ = (I + γBG)⁻¹B, by LU on one worker."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fipsdask.errors import InputError, NotPositiveError, SolveError
from fipsdask.linalg.arrays import Floats, ValueOrRef, fetch, spans
from fipsdask.linalg.sampling import RandomStreams
from fipsdask.linalg.structures import CovarianceMatrix, stacks
from fipsdask.linalg.tiles import Symmetric
from fipsdask.model.row_pass import RowPass
from fipsdask.runtime.scratch import Scratch
from fipsdask.runtime.staging import stream
from fipsdask.solvers.gaussian.protocol import Estimate, Solution, Solver, Statistics
from fipsdask.solvers.statistics.normal_equations import NormalEquations
from fipsdask.solvers.statistics.reduction import reduce_observations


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


class IndefiniteSolver(Solver):
    @cached_property
    def equations(self) -> NormalEquations:
        if self.saved is not None:
            return NormalEquations.from_arrays(self.saved)
        prior = self.inputs.prior.values
        if any("obs_cov" in name for name in self.inputs.indefinite):
            return self.scratch.call("reduce observations", _reduce_by_lu, self.row_pass, prior, self.scratch)
        return reduce_observations(self)

    def statistics(self) -> Statistics:
        return self.equations.to_arrays()

    def solve(self, gamma: float) -> Solution:
        scratch = Scratch(self.scratch)
        prior = self.inputs.prior_cov.matrix
        covariance, shift, log_det, dofs = scratch.call("solve", _solve, self.equations, prior, gamma, scratch)
        return IndefiniteSolution(gamma, shift, scratch, covariance, self.equations.gram, log_det, dofs)

    def sampler(self, solution: IndefiniteSolution) -> Callable[[RandomStreams], Floats]:
        raise InputError(
            f"The {self.inputs.indefinite[0]} is not positive semidefinite, so there is no distribution to draw from."
        )

    def dofs(self, solution: IndefiniteSolution) -> Estimate:
        return Estimate(solution.dofs)

    def log_det(self, solution: IndefiniteSolution) -> Estimate:
        return Estimate(self.noise_log_det(self.equations.log_det, solution.gamma) + solution.log_det)

    def misfit(self, solution: IndefiniteSolution) -> float:
        return solution.gamma * float(self.equations.squares - self.equations.gradient @ solution.shift)


def _log_det(matrices: Floats) -> float:
    """Return the sum of log determinants, or NaN if one is negative: there is no density then."""
    signs, logs = np.linalg.slogdet(matrices)
    return float(np.sum(logs)) if np.all(signs > 0) else np.nan


def _reduce_by_lu(row_pass: RowPass, reference: Floats, scratch: Scratch) -> NormalEquations:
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
                raise NotPositiveError(int(own[stack[np.abs(np.linalg.det(noise)).argmin(), 0]])) from None
            total += augmented[stack.ravel()].T @ weighted.reshape(stack.size, -1)
            log_det += _log_det(noise)
    gram = Symmetric([0, size], {(0, 0): scratch.put(total[:-1, :-1].copy())})
    return NormalEquations(gram, reference, total[:-1, -1].copy(), float(total[-1, -1]), log_det)


def _solve(
    equations: NormalEquations, prior: CovarianceMatrix, gamma: float, scratch: Scratch
) -> tuple[ValueOrRef[Floats], Floats, float, float]:
    everything = np.arange(prior.size)
    spread = prior.entries(everything, everything)
    gram = gamma * np.hstack([equations.gram.columns(part) for part in spans(equations.gram.edges)])
    system = np.eye(prior.size) + spread @ gram
    try:
        covariance = np.linalg.solve(system, spread)
    except np.linalg.LinAlgError:
        raise SolveError("With a covariance that is not positive semidefinite, this problem is singular.") from None
    shift = covariance @ (gamma * equations.gradient)
    return scratch.put(covariance), shift, _log_det(system), float(np.vdot(covariance, gram))
