"""The evidence alone at many values of the Unknowns, for small problems in which those only scale stds.

Chains ask for it thousands of times, and a whole conditional posterior would take several times as long.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import block_diag, lapack

from fipsdask.inference.gaussians import log_gaussian
from fipsdask.inference.mixed.conditional import ByClass, Factoring
from fipsdask.inference.mixed.gradient import Gradient, Powers
from fipsdask.linalg.arrays import Floats, ValueOrRef, cut, fetch
from fipsdask.linalg.covariances import varying
from fipsdask.linalg.covariances.structures import Diagonal
from fipsdask.solvers.gaussian.prior import small_root

PANEL_ENTRIES = 2**18  # in the matrices that are summed at once


@dataclass(frozen=True, eq=False)
class QuickEvidence:
    """It factors the whitened [H d]ᵀR⁻¹[H d] + D. The last pivot gives the misfit, and the others the determinant."""

    data: ByClass
    stack: ValueOrRef[Floats]  # that of `data`, whitened unless there is a `root`
    root: Floats | None  # of B where every Unknown is 1, if it must be applied after their factors
    added: Floats  # D, and a 1 that keeps the last pivot positive
    errors: Powers
    prior: Powers | None  # if there are Unknowns in it

    @classmethod
    def of(cls, fit: Factoring, gradient: Gradient) -> QuickEvidence | None:
        if not isinstance(fit.data, ByClass) or fit.data.is_triangle or not gradient.is_known.all():
            return None
        at_ones = varying.at(fit.prior, dict.fromkeys(gradient.parameters, 1.0))
        factor, proper = small_root(at_ones, fit.flat)
        root, added = block_diag(factor @ np.eye(len(proper)), 1.0), np.append(proper, 1.0)
        prior = gradient.prior if varying.keys_of(fit.prior) else None
        if prior is not None and not isinstance(at_ones, Diagonal):
            return cls(fit.data, fit.data.stack, root, added, gradient.errors, prior)
        return cls(
            fit.data, fit.scratch.put(root.T @ fetch(fit.data.stack) @ root), None, added, gradient.errors, prior
        )

    def __call__(self, numbers: Floats, gamma: float, free: int) -> Floats:
        """Return the log evidence for each row of numbers, given the count of observations less the flat elements."""
        stack, pivots = fetch(self.stack), np.full((len(numbers), len(self.added)), np.nan)
        with np.errstate(all="ignore"):
            weights = gamma / self.errors.factors(numbers)
            for some in cut(len(numbers), max(PANEL_ENTRIES // stack[0].size, 1)):
                for out, matrix in zip(pivots[some], self._matrices(stack, weights[some], numbers[some]), strict=True):
                    factor, failure = lapack.dpotrf(matrix.T, lower=True, clean=False, overwrite_a=True)
                    if not failure:
                        out[:] = np.diagonal(factor)
            log_det = 2 * np.log(pivots[:, :-1]).sum(axis=1) - np.log(weights) @ self.data.scaling.counts
            found = log_gaussian(pivots[:, -1] ** 2 - 1, log_det + self.data.log_det, free)
        return np.where(np.isfinite(found), found, -np.inf)

    def _matrices(self, stack: Floats, weights: Floats, numbers: Floats) -> Floats:
        matrices = np.tensordot(weights, stack, 1)
        if self.prior is not None:
            stds = np.column_stack([self.prior.factors(numbers) ** 0.5, np.ones(len(numbers))])
            matrices *= stds[:, None]
            matrices *= stds[:, :, None]
        if self.root is not None:
            matrices = self.root.T @ matrices @ self.root
        np.einsum("kii->ki", matrices)[:] += self.added
        return matrices
