"""Sort the observations into groups, score each by the cheapest exact means, and say what it replicates."""

import logging
from typing import Any

import numpy as np
import pandas as pd

from fipsdask.errors import InputError
from fipsdask.inference.gaussians import GaussianInference
from fipsdask.linalg.arrays import Ints
from fipsdask.model.inputs import Inputs
from fipsdask.model.labels import counted
from fipsdask.model.row_pass import RowPass
from fipsdask.posterior.groups import observation_groups
from fipsdask.posterior.holdout.downdate import downdate
from fipsdask.posterior.holdout.refit import refit
from fipsdask.posterior.holdout.scores import Scores
from fipsdask.runtime.staging import stream
from fipsdask.solvers.statistics.passes import Pass

logger = logging.getLogger(__name__)

EXISTING_GROUPS = "new data from existing groups"
NEW_GROUPS = "new groups from the existing population"
UNDETERMINED = "none: undetermined without the group"


def cross_validate(inputs: Inputs, inference: GaussianInference, by: Any) -> pd.DataFrame:
    """Return a row of held-out scores for each group of observations."""
    _check_possible(inference.data)
    space, groups = observation_groups(inputs, by)
    replication = np.where(_see_alone(inference.data, groups), NEW_GROUPS, EXISTING_GROUPS).astype(object)
    scores: list[Scores | InputError | None] = [*downdate(inference, groups)]
    if left := [g for g, found in enumerate(scores) if found is None]:
        logger.info("Solving again without each of %s.", counted(len(left), "group"))
        for g, found in zip(left, refit(inference, [groups[g] for g in left]), strict=True):
            scores[g] = found
    if lost := [g for g, found in enumerate(scores) if isinstance(found, InputError)]:
        replication[lost] = UNDETERMINED
        logger.warning(
            "The other observations cannot predict %s, whose scores are NaN: %s. Without the first: %s",
            counted(len(lost), "group"),
            space.quote(np.array(lost)),
            scores[lost[0]],
        )
    nothing = Scores(np.nan, np.nan, np.nan, np.nan, 0.0)
    rows = [found if isinstance(found, Scores) else nothing for found in scores]
    table = pd.DataFrame(rows, space.index, list(Scores._fields), float).assign(replication=replication)
    table.insert(0, "count", [len(rows) for rows in groups])
    error = table.pop("log_density_error")
    return table.assign(log_density_error=error) if error.any() else table


def _check_possible(data: Pass) -> None:
    inputs = data.inputs
    if not len(inputs.obs):
        raise InputError("The problem has no observations to hold out.")
    if inputs.indefinite:
        raise InputError(f"The {inputs.indefinite[0]} is not positive semidefinite, so predictions have no density.")


def _see_alone(data: Pass, groups: list[Ints]) -> np.ndarray:
    """Return whether each group is the only one to see some uncertain element of the state."""
    codes = np.full(len(data.inputs.obs), len(groups))
    codes[np.concatenate([np.zeros(0, int), *groups])] = np.repeat(np.arange(len(groups)), list(map(len, groups)))
    lowest, highest = zip(*data.by_shares("find new groups", _seen_by, codes), strict=True)
    first, last = np.min(lowest, axis=0), np.max(highest, axis=0)
    return np.isin(np.arange(len(groups)), first[(first == last) & (data.inputs.prior_cov.variances.values != 0)])


def _seen_by(share: slice, row_pass: RowPass, codes: Ints) -> tuple[Ints, Ints]:
    """Return, for each column of H, the lowest and the highest code among the rows that see it."""
    lowest, highest = np.full(row_pass.matrix.shape[1], len(codes) + 1), np.full(row_pass.matrix.shape[1], -1)
    for rows, block in stream(row_pass, share):
        down, across = block.csr().nonzero()
        seen = codes[row_pass.order[rows]][down]
        np.minimum.at(lowest, across, seen)
        np.maximum.at(highest, across, seen)
    return lowest, highest
