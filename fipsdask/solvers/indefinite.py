"""The state method for an explicit covariance that has no root: Ŝ = (I + γBG)⁻¹B, by LU on one worker."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fipsdask.errors import InputError, NotPositiveError, SolveError
from fipsdask.linalg.arrays import Floats, Held, fetch, spans
from fipsdask.linalg.sampling import Noise
from fipsdask.linalg.structures import Structure, stacks
from fipsdask.linalg.tiles import Symmetric
from fipsdask.model.sweep import Sweep
from fipsdask.runtime.shelf import Shelf
from fipsdask.runtime.staging import stream
from fipsdask.solvers.normal_equations import NormalEquations
from fipsdask.solvers.protocol import Estimate, Solution, Solver, Statistics
from fipsdask.solvers.reduction import reduce_observations


@dataclass(frozen=True, eq=False)
class IndefiniteSolution(Solution):
    covariance: Held[Floats]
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
            return self.shelf.call("reduce observations", _reduce_by_lu, self.sweep, prior, self.shelf)
        return reduce_observations(self)

    def statistics(self) -> Statistics:
        return self.equations.to_arrays()

    def solve(self, gamma: float) -> Solution:
        shelf = Shelf(self.shelf)
        prior = self.inputs.prior_cov.matrix
        covariance, shift, log_det, dofs = shelf.call("solve", _solve, self.equations, prior, gamma, shelf)
        return IndefiniteSolution(gamma, shift, shelf, covariance, self.equations.gram, log_det, dofs)

    def sampler(self, solution: IndefiniteSolution) -> Callable[[Noise], Floats]:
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


def _reduce_by_lu(sweep: Sweep, reference: Floats, shelf: Shelf) -> NormalEquations:
    size = len(reference)
    total, log_det = np.zeros((size + 1, size + 1)), 0.0
    for rows, block in stream(sweep):
        own, groups = sweep.order[rows], sweep.groups_in(rows)
        augmented = np.column_stack([block.dense(), sweep.values[own] - block.times(reference)])
        for stack in stacks(np.arange(len(own)) if groups is None else groups):
            noise = sweep.noise.entries(own[stack], own[stack])
            try:
                weighted = np.linalg.solve(noise, augmented[stack])
            except np.linalg.LinAlgError:
                raise NotPositiveError(int(own[stack[np.abs(np.linalg.det(noise)).argmin(), 0]])) from None
            total += augmented[stack.ravel()].T @ weighted.reshape(stack.size, -1)
            log_det += _log_det(noise)
    gram = Symmetric([0, size], {(0, 0): shelf.put(total[:-1, :-1].copy())})
    return NormalEquations(gram, reference, total[:-1, -1].copy(), float(total[-1, -1]), log_det)


def _solve(
    equations: NormalEquations, prior: Structure, gamma: float, shelf: Shelf
) -> tuple[Held[Floats], Floats, float, float]:
    everything = np.arange(prior.size)
    spread = prior.entries(everything, everything)
    gram = gamma * np.hstack([equations.gram.columns(part) for part in spans(equations.gram.edges)])
    system = np.eye(prior.size) + spread @ gram
    try:
        covariance = np.linalg.solve(system, spread)
    except np.linalg.LinAlgError:
        raise SolveError("With a covariance that is not positive semidefinite, this problem is singular.") from None
    shift = covariance @ (gamma * equations.gradient)
    return shelf.put(covariance), shift, _log_det(system), float(np.vdot(covariance, gram))
