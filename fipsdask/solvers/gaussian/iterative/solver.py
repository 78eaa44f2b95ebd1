"""The iterative method for an H that is stored: its preconditioner, and the solve for the mean."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from fipsdask.linalg import krylov
from fipsdask.linalg.arrays import Floats, fetch
from fipsdask.linalg.convergence import Convergence
from fipsdask.linalg.covariances.roots import Root
from fipsdask.linalg.subspace import Apply
from fipsdask.runtime import tally
from fipsdask.runtime.scratch import Scratch
from fipsdask.solvers.gaussian.flat import determined_triangle
from fipsdask.solvers.gaussian.iterative import preconditioner, streaming
from fipsdask.solvers.gaussian.iterative.estimates import IterativeSolved
from fipsdask.solvers.gaussian.iterative.solution import IterativeSolution, Observed
from fipsdask.solvers.gaussian.prior import with_flat
from fipsdask.solvers.gaussian.protocol import Solver
from fipsdask.solvers.statistics.passes import Pass
from fipsdask.store.checkpoints import Arrays

# A flat element has no prior to keep P above the identity, which the error bound needs. Its whitened column is
# made this long instead, so that P stays there even if the other elements explain most of it.
FLAT_SCALE = 30.0
SHARED_ENTRIES = 5e7  # from here one product with H is worth sharing between workers
CORRECTIONS, CORRECTION_TOLERANCE = 6, 1e-5


@dataclass(frozen=True, eq=False)
class IterativeSolver(Solver):
    def to_arrays(self) -> Arrays:
        return {"convergence": np.array([self.convergence.tolerance, self.convergence.max_iterations])}

    def restored(self, arrays: Arrays) -> Self:
        tolerance, iterations = fetch(arrays["convergence"]).tolist()
        return replace(self, convergence=Convergence(tolerance, int(iterations)))

    @cached_property
    def whitened(self) -> tuple[Pass, float]:
        """A pass that is cheap to repeat, and log det R."""
        return streaming.whitened(self.data)

    def _summed(self, stage: str, function: Callable[..., Floats], column: Floats) -> Floats:
        """Return the sum of function(share, row_pass, column) over one pass."""
        return sum(self.whitened[0].by_shares(stage, function, column), np.zeros((len(column), 1)))

    @cached_property
    def root(self) -> tuple[Root, Floats, float]:
        """L, D, and the log determinant that whitening the flat elements adds to P's."""
        flat = self.data.inputs.prior_cov.flat
        if not len(flat):
            return *with_flat(self.prior.root, flat), 0.0
        whitening = FLAT_SCALE * np.linalg.inv(self._flat_triangle())
        return *with_flat(self.prior.root, flat, whitening), 2 * float(np.linalg.slogdet(whitening)[1])

    def _flat_triangle(self) -> Floats:
        return determined_triangle(self.data)

    @cached_property
    def observed(self) -> Observed:
        return streaming.Streamed(self.whitened[0].row_pass)

    @cached_property
    def curvature(self) -> Floats:
        return preconditioner.curvature(self.data, self.observed, self.root[0])

    def solve(self, gamma: float) -> IterativeSolved:
        (root, proper, _), scratch, stop = self.root, Scratch(self.data.scratch), self.convergence
        steps = self.data.steps_of("iterations", stop.tolerance)
        solution = IterativeSolution(
            gamma, np.zeros(0), scratch, root, proper, self.observed, self.curvature, stop, steps
        )
        solution = preconditioner.preconditioned(self.data, solution)
        # This system has a name, since another cluster rounds its right-hand side differently.
        first = self._iterate(solution, self._pull(solution, np.zeros((len(proper), 1))), "mean")
        return self._solved(solution, self._refined(solution, first), self.whitened[1])

    def _solved(self, solution: IterativeSolution, step: Floats, noise_log_det: float) -> IterativeSolved:
        """Return the posterior whose mean is the prior's plus L @ step."""
        root, proper, flat_log_det = self.root
        shifted, prior_misfit = replace(solution, shift=(root @ step)[:, 0]), float(proper @ step[:, 0] ** 2)
        return IterativeSolved(self, shifted, prior_misfit, noise_log_det - flat_log_det)

    def _pull(self, solution: IterativeSolution, step: Floats) -> Floats:
        """Return the residual of the system for the mean, summed from the observations' own residuals."""
        state = self.data.inputs.prior.values + (solution.root @ step)[:, 0]
        gradient = solution.gamma * self._summed("gradient", streaming.gradient, state)
        return solution.root.T @ gradient - solution.proper[:, None] * step

    def _iterate(self, solution: IterativeSolution, right: Floats, name: str | None = None) -> Floats:
        """Return P⁻¹ right for one column, with every worker's help if H is large."""
        if self.data.plan.sizes.entries < SHARED_ENTRIES:
            return self.data.scratch.call("iterate", _solve_aloud, solution, right, name)

        def gram_times(panel: Floats) -> Floats:
            return solution.gamma * self._summed("iterate", streaming.gram_times, panel)

        return _solve_aloud(solution, right, name, gram_times)

    def _refined(self, solution: IterativeSolution, step: Floats) -> Floats:
        """Correct the step L⁻¹(mean - prior) until it is right in every direction.

        A few very precise observations make up nearly all of its norm under P, so that the tolerance, and
        rounding, say little about what the other observations determine.
        """
        stop = self.convergence
        allowed = krylov.DRIFT * stop.tolerance * max(float(np.linalg.norm(step)), 1.0)
        rough = solution.roughly(CORRECTION_TOLERANCE)
        for _ in range(CORRECTIONS):
            if np.linalg.norm(pull := self._pull(solution, step)) <= allowed:
                return step
            step = step + (correction := self._iterate(rough, pull))
            if np.linalg.norm(correction) <= allowed:
                return step
        raise krylov.ill_conditioned("corrections to the mean do not shrink")


def _solve_aloud(
    solution: IterativeSolution, right: Floats, name: str | None, gram_times: Apply | None = None
) -> Floats:
    """Return P⁻¹ right, and say on the way how far it is from converging."""
    apply = partial(solution.precision_times, gram_times=gram_times)
    system = replace(solution.system(), apply=apply, tell=tally.report_convergence)
    try:
        return krylov.conjugate_gradients(system, right, keeper=solution.bookmark(right, name)).solution
    finally:
        tally.report_convergence("")
