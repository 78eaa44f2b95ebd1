"""The iterative method for an H that is a model. Its products are the cost, so all solves share one subspace.

P is then the identity plus a matrix of low rank, in which conjugate gradients find each large eigenvalue once.
A diagonal preconditioner would spoil that form, so there is none.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from fipsdask.linalg import krylov
from fipsdask.linalg.arrays import Floats, cut, unit_panel
from fipsdask.linalg.sampling import RandomStreams
from fipsdask.linalg.subspace import Apply, Subspace, inexact
from fipsdask.runtime import tally
from fipsdask.runtime.scratch import Scratch
from fipsdask.solvers.gaussian.factorization import root_of
from fipsdask.solvers.gaussian.flat import check_determined
from fipsdask.solvers.gaussian.iterative.estimates import IterativeSolved
from fipsdask.solvers.gaussian.iterative.solution import IterativeSolution
from fipsdask.solvers.gaussian.iterative.solver import CORRECTIONS, IterativeSolver
from fipsdask.solvers.statistics.products import ProductPass, Weighed

LARGEST_ROUNDING = 0.05  # of a modelled observation, in its errors. The mean is off by about as many stds.
STEP_SHARE = 8  # a step adds a direction for every so many right-hand sides, and at least one for each thread


@dataclass(frozen=True, eq=False, kw_only=True)
class MatrixFreeSolution(IterativeSolution):
    observed: Weighed
    subspace: Subspace
    slots: int

    def solve(self, right: Floats, measure: krylov.Measure = krylov.in_norm) -> krylov.Iterate:
        system = replace(self.system(measure), tell=tally.report_convergence)
        width = max(self.slots, right.shape[1] // STEP_SHARE)
        try:
            with self.subspace.at(self.gamma) as subspace:
                found = krylov.search(system, right, subspace, width)
                return found or krylov.conjugate_gradients(system, right, subspace)
        finally:
            tally.report_convergence("")

    def deviates(self, noise: RandomStreams) -> Floats:
        return self.rough_deviates(noise, self.stop.tolerance)

    def rough_deviates(self, noise: RandomStreams, stds: float) -> Floats:
        """Start from the prior's draw, since a solve would fill the subspace with what no observation sees."""
        with self.subspace.at(self.gamma) as subspace:
            start = subspace.conjugate(prior := self.prior_noise(noise))
        modeled = self.observed.forward.times(self.root @ start)
        departures = np.sqrt(self.gamma) * self.observed.errors(noise) - self.gamma * modeled
        right = self.root.T @ self.observed.gradient(departures) + prior - self.proper[:, None] * start
        rough = replace(self, stop=replace(self.stop, tolerance=stds))
        return self.root @ (start + rough.solve(right, krylov.in_stds).solution)

    def balanced(self) -> tuple[Apply, float]:
        with self.subspace.at(self.gamma) as subspace:
            return subspace.deflated(self.precision_times)


@dataclass(frozen=True, eq=False)
class MatrixFreeSolver(IterativeSolver):
    data: ProductPass

    @cached_property
    def observed(self) -> Weighed:
        rows = self.data.inputs.row_pass
        return Weighed(self.data.forward, rows.noise, rows.groups, rows.order, root_of(rows.noise, self.data.scratch))

    def _flat_triangle(self) -> Floats:
        inputs, flat = self.data.inputs, self.data.inputs.prior_cov.flat
        columns = [self.data.forward.columns(flat[some]) for some in cut(len(flat), self.data.plan.panel)]
        triangle = np.linalg.qr(self.data.whiten(np.hstack(columns))[0], "r")
        check_determined(triangle, inputs)
        return triangle

    @cached_property
    def subspace(self) -> Subspace:
        proper, products = self.root[1], self.data.plan.products
        assert products is not None
        return Subspace(proper, max(products.directions, len(self.data.inputs.prior_cov.flat)))

    @cached_property
    def _departures(self) -> Floats:
        """y - c - H prior, as a column."""
        inputs = self.data.inputs
        return inputs.row_pass.values[:, None] - self.data.forward.times(inputs.prior.values[:, None])

    def solve(self, gamma: float) -> IterativeSolved:
        values, (root, proper, _) = self.data.inputs.row_pass.values[:, None], self.root
        white, log_det = self.data.whiten(np.hstack([values, values - self._departures]))
        rounding = self.data.forward.precision * float(np.sqrt(gamma) * np.abs(white).max(initial=0.0))
        if rounding > LARGEST_ROUNDING:
            raise inexact(f"their rounding reaches {rounding:.1g} times an observation's error")
        solution = MatrixFreeSolution(
            gamma,
            np.zeros(0),
            Scratch(self.data.scratch),
            root,
            proper,
            curvature=np.zeros(0),
            stop=self.convergence,
            observed=self.observed,
            subspace=self.subspace,
            slots=self.data.plan.resources.slots if self.data.forward.runs_in_tasks else 1,
        ).roughly(self.data.forward.precision)
        # With the flat elements in the subspace, no residual touches them, and P ≥ I holds for what is left.
        with self.subspace.at(gamma) as subspace:
            first, count = int(proper.sum()), 0 if subspace.size else len(self.data.inputs.prior_cov.flat)
            for some in cut(count, self.data.plan.panel):
                flat = unit_panel(len(proper), slice(first + some.start, first + some.stop))
                subspace.extend(solution.precision_times, flat)
        return self._solved(solution, self._step(solution, max(rounding, solution.stop.tolerance)), log_det)

    def _step(self, solution: MatrixFreeSolution, allowed: float) -> Floats:
        """Return L⁻¹(mean - prior), to within the `allowed` posterior stds.

        The first gradient is large, and so is its rounding. Where that matters, the gradient is taken again.
        """
        precision, tolerance = self.data.forward.precision, solution.stop.tolerance
        step, residuals = np.zeros((len(solution.proper), 1)), self._departures
        for _ in range(CORRECTIONS):
            pull = solution.root.T @ (solution.gamma * self.observed.gradient(residuals))
            pull -= solution.proper[:, None] * step
            rounding = precision * float(np.linalg.norm(pull))
            step += solution.solve(pull, partial(krylov.in_stds, unit=max(allowed, rounding) / tolerance)).solution
            if rounding <= allowed:
                return step
            residuals = self._departures - self.data.forward.times(solution.root @ step)
        raise krylov.ill_conditioned("corrections to the mean do not shrink")
