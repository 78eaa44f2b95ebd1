"""Flat priors: elements whose estimate rests on the data alone."""

import numpy as np

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats, Ints
from fipsdask.linalg.covariances.structures import CovarianceMatrix
from fipsdask.model.inputs import Aligned
from fipsdask.model.row_pass import RowPass
from fipsdask.runtime.staging import stream_whitened
from fipsdask.solvers.statistics.passes import Pass
from fipsdask.solvers.statistics.triangles import RunningQR

# Columns of unit length are dependent if a combination of them is shorter than this. Four digits would be left.
DEPENDENT = 1e-12


def check_determined(columns: Floats, inputs: Aligned) -> None:
    """Refuse flat elements whose whitened columns of H, or a triangle of those, are dependent."""
    lengths, count = np.linalg.norm(columns, axis=0), columns.shape[1]
    scaled = np.vstack([columns / np.where(lengths > 0, lengths, 1.0), np.zeros((count, count))])
    _, values, vectors = np.linalg.svd(scaled, full_matrices=False)
    null = vectors[values < DEPENDENT]
    free = np.linalg.norm(null, axis=0) > 1e-6
    if free.any():
        raise InputError(
            f"The prior is flat, and the observations do not determine {free.sum():,} of its elements: "
            f"{inputs.prior.space.quote(inputs.prior_cov.flat[free])}\n"
            "No observation sees them, or they trade off exactly. Drop the redundant ones, or give them a proper prior."
        )


def determined_triangle(data: Pass, noise: CovarianceMatrix | None = None) -> Floats:
    """Return T with TᵀT = XᵀR⁻¹X for the flat columns X of H, from one pass. They must be independent.

    Where R has Unknowns, `noise` is R at plausible values of them.
    """
    flat = data.inputs.prior_cov.flat
    total = RunningQR(len(flat))
    for part in data.by_shares("check flat elements", _flat_triangle, flat, noise):
        total.add(part)
    triangle = total.finish()
    check_determined(triangle, data.inputs)
    return triangle


def _flat_triangle(share: slice, row_pass: RowPass, flat: Ints, noise: CovarianceMatrix | None) -> Floats:
    total = RunningQR(len(flat))
    for part in stream_whitened(row_pass if noise is None else row_pass.with_noise(noise), share):
        total.add(part.weights[:, None] * part.block.pick(flat))
    return total.finish()
