"""Sort the observations into groups, score each by the cheapest sound means, and say what it replicates."""

import logging
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from fipsdask.errors import InputError
from fipsdask.inference.gaussians import GaussianInference
from fipsdask.inference.sampled.inference import SampledInference
from fipsdask.linalg.arrays import Ints
from fipsdask.model.inputs import Inputs
from fipsdask.model.labels import counted
from fipsdask.model.row_pass import RowPass
from fipsdask.posterior.groups import observation_groups
from fipsdask.posterior.holdout.downdate import downdate
from fipsdask.posterior.holdout.refit import refit
from fipsdask.posterior.holdout.sampled import SampledHoldout
from fipsdask.posterior.holdout.scores import Scores
from fipsdask.runtime.staging import stream
from fipsdask.solvers.statistics.passes import Pass

logger = logging.getLogger(__name__)

EXISTING_GROUPS = "new data from existing groups"
NEW_GROUPS = "new groups from the existing population"
UNDETERMINED = "none: undetermined without the group"


def cross_validate(inputs: Inputs, inference: GaussianInference | SampledInference, by: Any) -> pd.DataFrame:
    """Return a row of held-out scores for each group of observations."""
    _check_possible(inference.data)
    space, groups = observation_groups(inputs, by)
    owners = _only_seen_by(
        inference.model.linear if isinstance(inference, SampledInference) else inference.data, groups
    )
    is_new = np.isin(np.arange(len(groups)), owners[inputs.prior_cov.variances.values != 0])
    replication = np.where(is_new, NEW_GROUPS, EXISTING_GROUPS).astype(object)
    scores: list[Scores | InputError | None]
    if isinstance(inference, SampledInference):
        holdout = SampledHoldout(inference)
        scores, solve_without = [*holdout.reweight(groups)], holdout.refit
        # Draws cannot be reweighted into the prior of an element that only the group sees, unless it sees little.
        has_flat = np.isin(np.arange(len(groups)), owners[inputs.prior_cov.flat])
        has_several = np.array([len(rows) > 1 for rows in groups])
        for g in np.flatnonzero(has_flat | (is_new & has_several)).tolist():
            scores[g] = None
    else:
        scores, solve_without = [*downdate(inference, groups)], partial(refit, inference)
    if left := [g for g, found in enumerate(scores) if found is None]:
        logger.info("Solving again without each of %s.", counted(len(left), "group"))
        for g, found in zip(left, solve_without([groups[g] for g in left]), strict=True):
            scores[g] = found
    if lost := [g for g, found in enumerate(scores) if isinstance(found, InputError)]:
        replication[lost] = UNDETERMINED
        logger.warning(
            "The other observations cannot predict %s, whose scores are NaN: %s. Without the first: %s",
            counted(len(lost), "group"),
            space.quote(np.array(lost)),
            scores[lost[0]],
        )
    if far := [g for g, found in enumerate(scores) if isinstance(found, Scores) and np.isnan(found.log_density)]:
        logger.warning(
            "The log density of %s is NaN, since the posteriors with and without each lie too far apart: %s. "
            "The other scores hold. Hold out smaller groups, or raise effective_size.",
            counted(len(far), "group"),
            space.quote(np.array(far)),
        )
    nothing = Scores(np.nan, np.nan, np.nan, np.nan, 0.0)
    rows = [found if isinstance(found, Scores) else nothing for found in scores]
    table = pd.DataFrame(rows, space.index, list(Scores._fields), float).assign(replication=replication)
    table.insert(0, "count", [len(rows) for rows in groups])
    error = table.pop("log_density_error")
    return table.assign(log_density_error=error) if (error != 0).any() else table


def _check_possible(data: Pass) -> None:
    inputs = data.inputs
    if not len(inputs.obs):
        raise InputError("The problem has no observations to hold out.")
    if inputs.indefinite:
        raise InputError(f"The {inputs.indefinite[0]} is not positive semidefinite, so predictions have no density.")


def _only_seen_by(data: Pass, groups: list[Ints]) -> Ints:
    """Return for each element of the state the only group that sees it, or else a number that no group has."""
    codes = np.full(len(data.inputs.obs), len(groups))
    codes[np.concatenate([np.zeros(0, int), *groups])] = np.repeat(np.arange(len(groups)), list(map(len, groups)))
    lowest, highest = zip(*data.by_shares("find new groups", _seen_by, codes), strict=True)
    first, last = np.min(lowest, axis=0), np.max(highest, axis=0)
    return np.where(first == last, first, -1)


def _seen_by(share: slice, row_pass: RowPass, codes: Ints) -> tuple[Ints, Ints]:
    """Return, for each column of H, the lowest and the highest code among the rows that see it."""
    lowest, highest = np.full(row_pass.matrix.shape[1], len(codes) + 1), np.full(row_pass.matrix.shape[1], -1)
    for rows, block in stream(row_pass, share):
        down, across = block.csr().nonzero()
        seen = codes[row_pass.order[rows]][down]
        np.minimum.at(lowest, across, seen)
        np.maximum.at(highest, across, seen)
    return lowest, highest
