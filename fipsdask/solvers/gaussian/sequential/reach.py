"""The times that each row of H sees, from one pass over those rows that no earlier solve has surveyed."""

import numpy as np
import pandas as pd

from fipsdask.linalg.arrays import Floats, inverse_order
from fipsdask.linalg.blocks import Block
from fipsdask.linalg.covariances.structures import Diagonal
from fipsdask.model.operators.arranged import arrange
from fipsdask.model.operators.matrices import Matrix
from fipsdask.model.row_pass import RowPass
from fipsdask.runtime.progress import expect_rows
from fipsdask.runtime.staging import stream
from fipsdask.solvers.gaussian.sequential.checkpoints import Identity, load_latest, replace_latest
from fipsdask.solvers.gaussian.sequential.terms import Clock
from fipsdask.solvers.statistics.passes import Pass

STAGE = "survey rows"


def reach_of(data: Pass, forward: Matrix, clock: Clock, identity: Identity | None) -> Floats:
    """Return for each row the oldest time that it sees in each block with a time, and then the newest in any.

    Where it sees none, those are infinity and minus infinity.
    """
    reach = np.full((forward.shape[0], len(clock.blocks) + 1), np.nan)
    if identity and (kept := load_latest(identity.folder / "reach")) and kept[0]["blocks"] == list(clock.blocks):
        places = pd.Index(kept[1]["rows"]).get_indexer(identity.rows)
        reach[places >= 0] = kept[1]["reach"][places[places >= 0]]
    if len(new := np.flatnonzero(np.isnan(reach[:, -1]))):
        row_pass = RowPass.over(arrange(forward, new), np.zeros(len(new)), Diagonal(np.ones(len(new))))
        expect_rows(STAGE, len(new))
        parts = data.scratch.map(STAGE, _survey, row_pass.shares(data.plan.shares), row_pass, clock)
        reach[new] = np.concatenate(parts)[inverse_order(row_pass.order)]
        if identity:
            rows, first = np.unique(identity.rows, return_index=True)
            about = {"blocks": list(clock.blocks)}
            replace_latest(identity.folder / "reach", {"rows": rows, "reach": reach[first]}, about)
    return reach


def _survey(share: slice, row_pass: RowPass, clock: Clock) -> Floats:
    return np.concatenate([_reach(block, clock) for _, block in stream(row_pass, share)])


def _reach(block: Block, clock: Clock) -> Floats:
    rows, never = block.csr(), len(clock.times)
    if not rows.data.all():
        rows = rows.copy()
        rows.eliminate_zeros()
    found = np.full((block.height, len(clock.blocks) + 1), never)
    found[:, -1] = 0
    if len(filled := np.flatnonzero(np.diff(rows.indptr))):
        ticks, starts = clock.ticks[rows.indices], rows.indptr[filled]
        found[filled, -1] = np.maximum.reduceat(ticks, starts)
        for k, own in enumerate(clock.blocks.values()):
            is_own = (own.start <= rows.indices) & (rows.indices < own.stop)
            found[filled, k] = np.minimum.reduceat(ticks if is_own.all() else np.where(is_own, ticks, never), starts)
    return np.append(clock.times, np.inf)[found]
