"""Flat priors: elements whose estimate rests on the data alone."""

import numpy as np
from scipy import sparse

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats, Ints
from fipsdask.linalg.roots import Root, side_by_side
from fipsdask.linalg.structures import CovarianceMatrix
from fipsdask.model.inputs import Inputs
from fipsdask.model.row_pass import RowPass
from fipsdask.runtime.staging import stream_whitened
from fipsdask.solvers.gaussian.protocol import Solver
from fipsdask.solvers.gaussian.square_root import Triangle

# Columns of unit length are dependent if a combination of them is shorter than this. Four digits would be left.
DEPENDENT = 1e-12


def with_flat(root: Root, flat: Ints, flat_root: Root | None = None) -> tuple[Root, Floats]:
    """Return a prior's root with a column added for each flat element, and D: 1 for the old columns, 0 for those.

    The precision of the whitened state is then D + LᵀGL.
    """
    if not len(flat):
        return root, np.ones(root.shape[1])
    added = sparse.eye_array(len(flat), format="csr") if flat_root is None else flat_root
    whole = side_by_side([(slice(0, root.shape[0]), root), (flat, added)], root.shape[0])
    return whole, np.repeat([1.0, 0.0], [root.shape[1], len(flat)])


def diagonal_root(variances: Floats, flat: Ints) -> tuple[Floats, Floats]:
    """Return the diagonals of L and D for independent elements, where a flat one keeps its own column."""
    std, proper = np.sqrt(variances), np.ones(len(variances))
    std[flat], proper[flat] = 1.0, 0.0
    return std, proper


def check_determined(columns: Floats, inputs: Inputs) -> None:
    """Refuse flat elements whose whitened columns of H, or a triangle of those, are dependent."""
    lengths, count = np.linalg.norm(columns, axis=0), columns.shape[1]
    scaled = np.vstack([columns / np.where(lengths > 0, lengths, 1.0), np.zeros((count, count))])
    _, values, vectors = np.linalg.svd(scaled, full_matrices=False)
    free = np.linalg.norm(vectors[values < DEPENDENT], axis=0) > 1e-6
    if free.any():
        raise InputError(
            f"The prior is flat, and the observations do not determine {free.sum():,} of its elements: "
            f"{inputs.prior.space.quote(inputs.prior_cov.flat[free])}\n"
            "No observation sees them, or they trade off exactly. Drop the redundant ones, or give them a proper prior."
        )


def determined_triangle(solver: Solver, noise: CovarianceMatrix | None = None) -> Floats:
    """Return T with TᵀT = XᵀR⁻¹X for the flat columns X of H, from one pass. They must be independent.

    Where R has Unknowns, `noise` is R at plausible values of them.
    """
    flat = solver.inputs.prior_cov.flat
    total = Triangle(len(flat))
    for part in solver.by_shares("check flat elements", _flat_triangle, flat, noise):
        total.add(part)
    triangle = total.finish()
    check_determined(triangle, solver.inputs)
    return triangle


def _flat_triangle(share: slice, row_pass: RowPass, flat: Ints, noise: CovarianceMatrix | None) -> Floats:
    total = Triangle(len(flat))
    for part in stream_whitened(row_pass if noise is None else row_pass.with_noise(noise), share):
        total.add(part.weights[:, None] * part.block.pick(flat))
    return total.finish()
