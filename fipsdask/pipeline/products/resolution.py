"""What the observations resolve: how the rows of each table are told apart, and the DOFS of each block."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from fipsdask.model.operators.operator import Operator
from fipsdask.pipeline.job import Job
from fipsdask.pipeline.products.extras import chosen_tables, is_cheap, is_free, row_names
from fipsdask.pipeline.products.sheets import ResultTable
from fipsdask.posterior.posterior import Posterior


@dataclass(frozen=True)
class Resolution:
    """Square frames by the name of each table. A kernel's row is an estimate, and its column a truth."""

    kernels: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    correlations: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    dofs: pd.DataFrame | None = None  # each block's `elements` and `dofs`

    def tables(self) -> Iterator[tuple[str, ResultTable]]:
        if self.dofs is not None:
            yield "dofs", ResultTable.of(self.dofs)
        if parts := {name: self._long(name) for name in self.correlations}:
            yield "resolution", ResultTable.of(pd.concat(parts, names=["table", "row", "other"]))

    def _long(self, name: str) -> pd.DataFrame:
        pairs = self.correlations[name]
        kernel = self.kernels.get(name, pd.DataFrame()).reindex_like(pairs)
        columns = {"averaging_kernel": np.ravel(kernel), "correlation": np.ravel(pairs)}
        return pd.DataFrame(columns, pd.MultiIndex.from_product([pairs.index, pairs.columns]))


def resolution(job: Job, posterior: Posterior) -> Resolution:
    """Without a section [resolution], only what is cheap, and only for a state on a grid."""
    asked, has_kernel = job.settings.resolution, posterior.inference.kernel is not None
    if not asked and not (job.built.emissions and is_cheap(posterior)):
        return Resolution()
    names = chosen_tables(job, asked.tables if asked else None, bool(asked))
    kernels, correlations, dofs = {}, {}, None
    for name in names if asked or is_free(job, "resolution") else []:
        W, rows = job.aggregates[name], row_names(job, name)
        if asked or len(rows) > 1:
            correlations[name] = pd.DataFrame(posterior.correlation(W).to_numpy(), rows, rows)
            if has_kernel:
                # The truth of a group cannot change by itself while those of its members stay.
                kept = ~job.is_group.get(name, np.zeros(len(rows), bool))
                apart = Operator(W.matrix.whole().csr()[kept], W.rows.where(kept), W.cols)
                kernels[name] = pd.DataFrame(posterior.averaging_kernel(apart).dense(), rows[kept], rows[kept])
    if has_kernel and (asked or is_free(job, "dofs")):
        sizes = [len(index) for index in posterior.space.blocks.values()]
        dofs = pd.DataFrame({"elements": sizes, "dofs": posterior.dofs_by_block})
    return Resolution(kernels, correlations, dofs)
