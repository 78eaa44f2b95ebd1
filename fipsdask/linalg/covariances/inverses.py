"""Products with the inverse of a covariance matrix, through its structure where that allows."""

from collections.abc import Callable
from functools import partial
from math import prod

import numpy as np

from fipsdask.linalg import krylov
from fipsdask.linalg.arrays import Floats, Ints, combine, inverse_order
from fipsdask.linalg.convergence import Convergence
from fipsdask.linalg.covariances.composites import BlockDiagonal, Scaled, Separable, submatrix, summed
from fipsdask.linalg.covariances.roots import Root, along_axes
from fipsdask.linalg.covariances.structures import LARGE_KERNEL, CovarianceMatrix, Diagonal
from fipsdask.linalg.whitening import inverse_root

LIFT = 1e-10  # of the diagonal, so that a singular matrix has an inverse

type Solve = Callable[[Floats], Floats]
"""Returns B⁻¹ @ panel. It is fit for tasks."""


def is_inverted_directly(structure: CovarianceMatrix) -> bool:
    """Return whether `inverse` needs no iterations."""
    if isinstance(structure, Scaled | BlockDiagonal):
        return all(map(is_inverted_directly, structure.parts))
    if (whole := _as_kronecker(structure)) is not None:
        return all(map(is_inverted_directly, whole.parts))
    return max(structure.dense_sizes(), default=0) <= LARGE_KERNEL


def inverse(structure: CovarianceMatrix) -> Solve:
    """Return the product with B⁻¹. Every variance must be above zero."""
    match structure:
        case Scaled():
            return partial(_unscaled, structure.std[:, None], inverse(structure.parts[0]))
        case BlockDiagonal():
            return partial(_by_blocks, [(own, inverse(part)) for own, part in structure.placed])
    if (whole := _as_kronecker(structure)) is not None:
        places = np.arange(whole.size) if whole.places is None else whole.places
        return partial(_by_factors, list(map(inverse, whole.parts)), whole.grid_shape, places)
    lifted = summed([structure, Diagonal(LIFT * structure.diagonal())])
    if is_inverted_directly(structure):
        return partial(_by_root, inverse_root(lifted))
    return partial(_by_iterations, krylov.System(lifted.times, lifted.diagonal(), Convergence()))


def _as_kronecker(structure: CovarianceMatrix) -> Separable | None:
    """Return the structure as a whole Kronecker product, in any order of the rows, if it is one.

    So is what is left where the same cells are masked at every step.
    """
    if not isinstance(structure, Separable):
        return None
    used, codes = zip(*(np.unique(own, return_inverse=True) for own in structure.codes), strict=True)
    if prod(map(len, used)) != structure.size or combine(codes)[1] != structure.size:
        return None
    if len(used) == 1 and structure.parts[0].size != structure.size:  # no factor is smaller than the whole
        return None
    return Separable(list(map(submatrix, structure.parts, used, strict=True)), codes)


def _unscaled(std: Floats, solve: Solve, panel: Floats) -> Floats:
    return solve(panel / std) / std


def _by_blocks(blocks: list[tuple[slice, Solve]], panel: Floats) -> Floats:
    return np.concatenate([solve(panel[own]) for own, solve in blocks])


def _by_factors(solves: list[Solve], shape: list[int], places: Ints, panel: Floats) -> Floats:
    return along_axes(solves, shape, panel[inverse_order(places)])[places]


def _by_iterations(system: krylov.System, panel: Floats) -> Floats:
    return krylov.conjugate_gradients(system, panel).solution


def _by_root(whitening: Root, panel: Floats) -> Floats:
    return np.asarray(whitening.T @ (whitening @ panel))
