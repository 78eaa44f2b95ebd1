"""The posterior variances and covariances of very many weighted sums, each of which lies within one step."""

from collections.abc import Iterator
from dataclasses import dataclass

import dask
import numpy as np
import pandas as pd
from scipy import sparse

from fipsdask.linalg.arrays import Floats, Ints, Sparse, cut
from fipsdask.model.operators.operator import Operator
from fipsdask.model.space import Space
from fipsdask.pipeline.products.persisting import persisted
from fipsdask.posterior.posterior import Posterior
from fipsdask.runtime.scratch import Scratch

MOST_PRODUCTS, MOST_SOLVES = 5000, 500  # that exact maps may take in the observation and the iterative method
DRAWS = 1000
COVARIANCE_ROWS = 1000
PAIR_ENTRIES = 2**24  # of the sums of pairs of rows that are formed at a time


def are_maps_exact(method: str, observations: int, elements: int) -> bool:
    """Return whether maps get exact stds, or else estimates from draws."""
    affordable = {"observation": min(observations, elements) <= MOST_PRODUCTS, "iterative": elements <= MOST_SOLVES}
    return affordable.get(method, True)


@dataclass(frozen=True)
class Spreads:
    posterior: Posterior
    draws: tuple[int, int | None] | None = None  # a count and a seed, if the figures are estimated from draws

    def operator(self, rows: Sparse) -> Operator:
        return Operator(rows, Space({"rows": pd.RangeIndex(rows.shape[0])}), self.posterior.space)

    def variances(self, rows: Sparse) -> Floats:
        if not rows.shape[0]:
            return np.zeros(0)
        if self.draws is None:
            return np.asarray(self.posterior.uncertainty(self.operator(rows))["posterior_std"] ** 2)
        draws = self.operator(rows) @ self.posterior.draws(*self.draws)
        squares = ((draws.data - rows @ self.posterior.mean.values) ** 2).sum(axis=0)
        with Scratch(draws.origin.scratch) as scratch:
            (found,) = dask.compute(*persisted([squares], scratch), scheduler="sync")
        return np.asarray(found / draws.count)

    def covariances(self, rows: Sparse, variances: Floats, first: Ints, second: Ints) -> Floats:
        """Return the covariance of some pairs of rows, from the variance of each pair's sum and those of the rows."""
        # Scaled alike, so that the smaller of two variances is not lost in the larger.
        stds = np.sqrt(np.where(variances > 0, variances, 1.0))
        scaled, own = sparse.csr_array(sparse.diags_array(1 / stds) @ rows), variances / stds**2
        most = PAIR_ENTRIES * rows.shape[0] // max(2 * rows.nnz, 1)
        sums = [self.variances(scaled[first[some]] + scaled[second[some]]) for some in cut(len(first), most)]
        return (np.concatenate([np.zeros(0), *sums]) - own[first] - own[second]) / 2 * stds[first] * stds[second]

    def within_steps(self, rows: Sparse, variances: Floats, count: int) -> Iterator[Floats]:
        """Yield the covariance among each step's `count` rows, for a run of steps at a time: step x row x row."""
        steps = rows.shape[0] // count
        # A product with Ŝ goes through all steps, while the sequential method's variance of a row needs only its own.
        if count > 1 and (self.posterior.method != "sequential" or steps <= count):
            for some in cut(steps, COVARIANCE_ROWS // count):
                joint = self.posterior.cov(self.operator(rows[some.start * count : some.stop * count])).dense()
                yield np.einsum("titj->tij", joint.reshape(2 * (some.stop - some.start, count))).copy()
            return
        i, j = np.triu_indices(count, 1)
        for some in cut(steps, PAIR_ENTRIES // (4 * count**2)):
            own = slice(some.start * count, some.stop * count)
            starts = np.arange(0, own.stop - own.start, count)[:, None]
            found = self.covariances(rows[own], variances[own], (starts + i).ravel(), (starts + j).ravel())
            blocks = variances[own].reshape(-1, count, 1) * np.eye(count)
            blocks[:, i, j] = blocks[:, j, i] = found.reshape(len(starts), len(i))
            yield blocks
