"""The evidence and the mean at many values of the Unknowns, for small problems in which those only scale stds.

Chains ask for them thousands of times, and a whole conditional posterior would take several times as long.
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

PANEL_ENTRIES = 2**19  # in the matrices that are summed at once


@dataclass(frozen=True, eq=False)
class QuickFits:
    """It factors the whitened [H d]ᵀR⁻¹[H d] + D. The last pivot gives the misfit, and the others the determinant."""

    data: ByClass
    errors: Powers
    prior: Powers | None  # if there are Unknowns in it
    root: Floats  # of B where every Unknown is 1, with a 1 for d
    added: Floats  # D, and a 1 that keeps the last pivot positive
    whitened: ValueOrRef[Floats] | None  # the stack of `data`, if the root can be applied before the factors are

    @classmethod
    def of(cls, fit: Factoring, gradient: Gradient) -> QuickFits | None:
        if not isinstance(fit.data, ByClass) or fit.data.is_triangle or not gradient.is_known.all():
            return None
        at_ones = varying.at(fit.prior, dict.fromkeys(gradient.parameters, 1.0))
        factor, proper = small_root(at_ones, fit.flat)
        root, whitened = block_diag(factor @ np.eye(len(proper)), 1.0), None
        prior = gradient.prior if varying.keys_of(fit.prior) else None
        if prior is None or isinstance(at_ones, Diagonal):
            whitened = fit.scratch.put(root.T @ fetch(fit.data.stack) @ root)
        return cls(fit.data, gradient.errors, prior, root, np.append(proper, 1.0), whitened)

    def rows(self, numbers: Floats, gamma: float, free: int) -> Floats:
        """Return what `Fitter.rows` does, given the count of observations less the flat elements."""
        stack = fetch(self.data.stack if self.whitened is None else self.whitened)
        pivots, steps = np.full((2, len(numbers), len(self.added)), np.nan)
        weights, stds = gamma / self.errors.factors(numbers), np.ones((len(numbers), len(self.root)))
        if self.prior is not None:
            stds[:, :-1] = self.prior.factors(numbers) ** 0.5
        last = np.eye(1, len(self.added), len(self.added) - 1)[0]
        for some in cut(len(numbers), max(PANEL_ENTRIES // stack[0].size, 1)):
            for k, matrix in enumerate(self._matrices(stack, weights[some], stds[some]), some.start):
                factor, failure = lapack.dpotrf(matrix.T, lower=True, clean=False, overwrite_a=True)
                if not failure:
                    pivots[k], steps[k] = np.diagonal(factor), lapack.dtrtrs(factor, last, lower=True, trans=1)[0]
        shifts, misfits = -pivots[:, -1:] * steps @ self.root.T * stds, pivots[:, -1] ** 2 - 1
        log_dets = 2 * np.log(pivots[:, :-1]).sum(axis=1) - np.log(weights) @ self.data.scaling.counts
        rows = np.column_stack([log_gaussian(misfits, log_dets + self.data.log_det, free), misfits, shifts[:, :-1]])
        has_failed = ~np.isfinite(rows[:, 0])
        rows[has_failed], rows[has_failed, 0] = 0.0, -np.inf
        return rows

    def _matrices(self, stack: Floats, weights: Floats, stds: Floats) -> Floats:
        matrices = np.tensordot(weights, stack, 1)
        if self.prior is not None:
            matrices *= stds[:, None]
            matrices *= stds[:, :, None]
        if self.whitened is None:
            matrices = self.root.T @ matrices @ self.root
        np.einsum("kii->ki", matrices)[:] += self.added
        return matrices
