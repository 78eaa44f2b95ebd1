"""The posterior stds of aggregates without each group of the observations."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fipsdask.errors import InputError, NotGaussianError
from fipsdask.inference.gaussians import GaussianInference
from fipsdask.inference.protocol import Inference
from fipsdask.linalg.arrays import Floats, Ints
from fipsdask.linalg.blocks import Block
from fipsdask.model.inputs import Inputs
from fipsdask.model.labels import counted
from fipsdask.model.space import Space
from fipsdask.posterior.groups import observation_groups
from fipsdask.posterior.network.updates import Knowledge, Update, changes
from fipsdask.solvers.statistics.sample import share_of

logger = logging.getLogger(__name__)

# An aggregate does not depend on what has cancelled if their squared covariance is below this share of its variance.
UNRELATED = 1e-15


def worth(inputs: Inputs, inference: Inference, totals: Space, weights: Block, by: Any) -> pd.DataFrame:
    """Return the stds without each group: group x row of W."""
    whole = gaussian(inputs, inference, "worth")
    if not len(inputs.obs):
        raise InputError("The problem has no observations to leave out.")
    space, groups = observation_groups(inputs, by)
    variances = np.full((len(groups), weights.height), np.nan)
    is_cancelled = np.zeros(variances.shape, bool)
    if weights.height and not inputs.parameters:  # which would have another posterior without the group
        plan, now = whole.data.plan, whole.spreads(weights)
        everything = np.ones(len(inputs.obs), bool)
        update = Update(Knowledge(whole.solution), weights, everything, plan.panel, plan.resources.task_bytes / 2)
        data = whole.data.from_sample(inference.rows) if share_of(inputs.row_pass) == 1 else whole.data
        raised, cancelled = changes(data, update, groups, is_added=False)
        variances, is_cancelled = now + raised, cancelled > UNRELATED * np.abs(now)
    if len(left := np.flatnonzero((is_cancelled | np.isnan(variances)).any(axis=1))):
        logger.info("Solving again without each of %s.", counted(len(left), "group"))
        for g, found in zip(left, _solved_without(whole, [groups[g] for g in left], weights), strict=True):
            variances[g] = np.where(is_cancelled[g], np.inf, variances[g]) if found is None else found
    if len(lost := np.flatnonzero(np.isnan(variances).any(axis=1))):
        logger.warning(
            "The worth of %s is NaN: %s. Each needs a second solve, and without it a flat element is undetermined. "
            "Give the flat blocks a wide prior.",
            counted(len(lost), "group"),
            space.quote(lost),
        )
    return stds(variances, space.index, totals)


def gaussian(inputs: Inputs, inference: Inference, member: str) -> GaussianInference:
    """Return an inference that is Gaussian at any values of its Unknowns, or say why there is no exact answer."""
    if inference.holdout is None:
        raise NotGaussianError(
            f"{member}() is exact only for a Gaussian posterior, and this one is not: its stds depend on the observed "
            "values. Ask it of the same problem with Gaussian priors and errors of the same stds."
        )
    if inputs.indefinite:
        raise InputError(f"The {inputs.indefinite[0]} is not positive semidefinite. Repair it to use {member}().")
    return inference.holdout


def stds(variances: Floats, groups: pd.Index, totals: Space) -> pd.DataFrame:
    return pd.DataFrame(np.sqrt(np.maximum(variances, 0.0)), groups, totals.index)


def _solved_without(whole: GaussianInference, groups: Sequence[Ints], weights: Block) -> Iterator[Floats | None]:
    """Yield the variances without each group, or None where the rest leave a flat element undetermined."""
    for rest in whole.without_each(groups):
        try:
            yield rest.spreads(weights)
        except InputError:
            yield None
