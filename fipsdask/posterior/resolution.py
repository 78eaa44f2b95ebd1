"""What the observations resolve: the DOFS of each block, and the correlations between aggregates."""

import numpy as np
import pandas as pd

from fipsdask.inference.protocol import Product
from fipsdask.linalg.arrays import Floats, Ints, as_indices
from fipsdask.model.space import BLOCK, Space
from fipsdask.solvers.statistics.passes import Pass


def dofs_by_block(data: Pass, kernel: Product, dofs: float) -> pd.Series:
    """Return each block's part of tr A. That of the largest is what the others leave of the whole."""
    space = data.inputs.prior.space
    largest, found = max(space.blocks, key=lambda block: len(space[block])), np.zeros(space.size)
    if len(others := np.delete(np.arange(space.size), as_indices(space.slices[largest]))):
        found[others] = kernel_diagonal(data, kernel, others)
    traces = pd.Series({block: found[own].sum() for block, own in space.slices.items()}, name="dofs")
    traces[largest] = dofs - traces.sum()
    return traces.rename_axis(BLOCK)


def kernel_diagonal(data: Pass, kernel: Product, elements: Ints) -> Floats:
    """Return the DOFS of each of some elements, at a product with A for each."""
    size = data.inputs.prior.space.size
    return np.concatenate(data.by_panels("DOFS by block", _diagonal, len(elements), kernel, elements, size))


def _diagonal(some: slice, kernel: Product, elements: Ints, size: int) -> Floats:
    own = elements[some]
    places, panel = (own, np.arange(len(own))), np.zeros((size, len(own)))
    panel[places] = 1
    return kernel(panel)[places]


def correlation(covariance: Floats, rows: Space) -> pd.DataFrame:
    """Return the correlations, which are NaN for a row that cannot vary."""
    variances = np.diagonal(covariance)
    stds = np.sqrt(np.where(variances > 0, variances, np.nan))
    return pd.DataFrame(np.clip(covariance / stds / stds[:, None], -1, 1), rows.index, rows.index)
