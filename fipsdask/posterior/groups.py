"""What `by=` means on observations."""

from typing import Any

import numpy as np

from fipsdask.linalg.arrays import Ints, spans
from fipsdask.model import aggregate
from fipsdask.model.inputs import Inputs
from fipsdask.model.space import Space


def observation_groups(inputs: Inputs, by: Any) -> tuple[Space, list[Ints]]:
    """Return the labels and the rows of the groups that have observations. Without `by`, each is a group."""
    if by is None:
        return inputs.obs.space, list(np.arange(len(inputs.obs))[:, None])
    given = inputs.given
    totals = aggregate.sum(given.obs.space, by)
    members = totals.matrix.whole().csr()
    members = (members if given.kept is None else members[:, given.kept]).sorted_indices()
    filled = np.diff(members.indptr) > 0
    return totals.rows.where(filled), [members.indices[rows] for rows in spans(np.unique(members.indptr))]
