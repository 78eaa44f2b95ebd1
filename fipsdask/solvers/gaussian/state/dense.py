"""The state method within one task, for small problems that are solved thousands of times."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from fipsdask.linalg import blas
from fipsdask.linalg.arrays import EPSILON, Floats, Ints
from fipsdask.linalg.covariances.roots import Root
from fipsdask.linalg.covariances.structures import CovarianceMatrix
from fipsdask.linalg.tiles import Lower, Symmetric, solve_checked
from fipsdask.runtime.scratch import Scratch
from fipsdask.solvers.gaussian.prior import small_root
from fipsdask.solvers.gaussian.protocol import (
    SAFE_AMPLIFICATION,
)
from fipsdask.solvers.gaussian.state.solution import StateSolution, factor_by_qr

MISFIT_ERROR = 1e-5  # what cancellation may cost the log evidence


def solve_in_task(
    reduced: Floats, is_triangle: bool, prior: CovarianceMatrix, flat: Ints, scratch: Scratch
) -> tuple[StateSolution, Callable[[], bool]]:
    """Return the solution, and a function that says whether it has kept its digits.

    `reduced` is [H d]ᵀR⁻¹[H d], or with `is_triangle`, rows whose Gram matrix that is.
    """
    root, proper = small_root(prior, flat)
    if is_triangle:
        factor, step, misfit = factor_by_qr(reduced, root, proper)
        solution = StateSolution(1.0, root @ step, scratch, root, proper, factor, reduced, misfit)
        return solution, lambda: bool((100 * EPSILON) ** 2 * (reduced[:, -1] ** 2).sum() <= max(misfit, 1.0))
    precision, gradient = whitened(reduced[:-1, :-1], root), root.T @ reduced[:-1, -1]
    diagonal = np.diagonal(precision) + proper
    np.fill_diagonal(precision, diagonal)
    blas.cholesky(precision)
    factor = Lower([0, len(proper)], {(0, 0): precision})
    step, gram = factor.solve_both(gradient[:, None])[:, 0], Symmetric([0, prior.size], {(0, 0): reduced[:-1, :-1]})
    misfit = float(reduced[-1, -1] - gradient @ step)

    def is_accurate() -> bool:
        growth = solve_checked(factor, gradient, lambda *_: np.diag(diagonal))[2]
        return growth <= SAFE_AMPLIFICATION and 100 * EPSILON * reduced[-1, -1] <= MISFIT_ERROR

    return StateSolution(1.0, root @ step, scratch, root, proper, factor, gram, misfit), is_accurate


def whitened(gram: Floats, root: Root) -> Floats:
    """Return a new array LᵀGL."""
    if isinstance(root, sparse.dia_array):
        out = gram * root.diagonal()
        out *= root.diagonal()[:, None]
        return out
    return np.ascontiguousarray(root.T @ (root.T @ gram).T)
