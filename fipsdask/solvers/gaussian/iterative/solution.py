"""The iterative method's posterior for one gamma: solves with P = D + γLᵀHᵀR⁻¹HL, which is never formed."""

from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np

from fipsdask.linalg import krylov
from fipsdask.linalg.arrays import Floats, column_dots
from fipsdask.linalg.convergence import Convergence
from fipsdask.linalg.covariances.roots import Root
from fipsdask.linalg.sampling import RandomStreams
from fipsdask.linalg.subspace import Apply
from fipsdask.solvers.gaussian.iterative.checkpoints import Bookmark
from fipsdask.solvers.gaussian.protocol import Solution
from fipsdask.store.arrays import digest
from fipsdask.store.manifest import checksum
from fipsdask.store.unfinished import Steps


class Observed(Protocol):
    """What the method needs of H and R."""

    def gram_times(self, panel: Floats) -> Floats:
        """Return HᵀR⁻¹H @ panel."""

    def pulled_back(self, noise: RandomStreams) -> Floats:
        """Return draws from N(0, HᵀR⁻¹H)."""


@dataclass(frozen=True, eq=False)
class IterativeSolution(Solution):
    root: Root  # L
    proper: Floats  # D
    observed: Observed
    curvature: Floats  # an estimate of diag LᵀHᵀR⁻¹HL
    stop: Convergence
    steps: Steps | None = None  # in which long solves keep their place
    preconditioner: Floats | None = None  # a diagonal, if any

    def gram_times(self, panel: Floats) -> Floats:
        return self.gamma * self.observed.gram_times(panel)

    def precision_times(self, panel: Floats, gram_times: Apply | None = None) -> Floats:
        out = self.root.T @ (gram_times or self.gram_times)(self.root @ panel)
        out += self.proper[:, None] * panel
        return np.ascontiguousarray(out)

    @property
    def diagonal(self) -> Floats:
        return self.proper + self.gamma * self.curvature

    def roughly(self, tolerance: float) -> Self:
        """Return the same posterior, with solves that stop at this tolerance if it is the looser one."""
        return replace(self, stop=replace(self.stop, tolerance=max(self.stop.tolerance, tolerance)))

    def system(self, measure: krylov.Measure = krylov.in_norm) -> krylov.System:
        diagonal = np.ones(len(self.proper)) if self.preconditioner is None else self.preconditioner
        return krylov.System(self.precision_times, diagonal, self.stop, measure)

    def solve(self, right: Floats, measure: krylov.Measure = krylov.in_norm) -> krylov.Iterate:
        """Return P⁻¹ right, and its residual."""
        return krylov.conjugate_gradients(self.system(measure), right, keeper=self.bookmark(right))

    def bookmark(self, right: Floats, name: str | None = None) -> Bookmark | None:
        """Return that of a system, which is known by its right-hand side unless it has a name."""
        if self.steps is None:
            return None
        name = name or digest(np.ascontiguousarray(right))
        return Bookmark(self.steps, checksum([self.gamma, self.stop.tolerance, name]))

    def covariance_times(self, panel: Floats) -> Floats:
        return self.root @ self.solve(self.root.T @ panel).solution

    def kernel_times(self, panel: Floats) -> Floats:
        return self.covariance_times(self.gram_times(panel))

    def spread(self, panel: Floats) -> Floats:
        return self.inverse_form(self.root.T @ panel)

    def inverse_form(self, right: Floats) -> Floats:
        """Return bᵀP⁻¹b for each column b. With the residual r it is (b + r)ᵀx + rᵀP⁻¹r, whose last term is left."""
        found = self.solve(right, krylov.of_std)
        return column_dots(right + found.residual, found.solution)

    def prior_noise(self, noise: RandomStreams) -> Floats:
        return self.proper[:, None] * noise.normal("prior", len(self.proper))

    def perturbed(self, noise: RandomStreams) -> Floats:
        """Return draws from N(0, P): the system of the mean, with the prior and the data moved by their errors."""
        right = self.root.T @ self.observed.pulled_back(noise)
        return np.sqrt(self.gamma) * right + self.prior_noise(noise)

    def deviates(self, noise: RandomStreams) -> Floats:
        return self.root @ self.solve(self.perturbed(noise)).solution

    def rough_deviates(self, noise: RandomStreams, stds: float) -> Floats:
        """Return draws that are right to within so many posterior stds."""
        rough = replace(self, stop=replace(self.stop, tolerance=stds))
        return self.root @ rough.solve(self.perturbed(noise), krylov.in_stds).solution

    def balanced(self) -> tuple[Apply, float]:
        """Return the product with a matrix M whose eigenvalues lie closer than P's, and log det P - log det M."""
        scale = self.diagonal[:, None] ** -0.5
        return lambda panel: scale * self.precision_times(scale * panel), float(np.log(self.diagonal).sum())
