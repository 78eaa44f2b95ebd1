"""Open a posterior with Unknowns that a version before 0.4.0 saved.

Those versions could put unlike observations in one class, drop a correlation, or miss a peak of the evidence. So what
they saved is used only where it still holds, and their mean only if solving again confirms it.
"""

import logging

import numpy as np

from fipsdask.errors import FipsdaskError
from fipsdask.inference.protocol import Inference
from fipsdask.linalg.arrays import Floats, fetch
from fipsdask.linalg.covariances.dependence import Variances, is_correlation_fixed
from fipsdask.problem import Problem
from fipsdask.solvers.statistics.classes import classes_of
from fipsdask.store.checkpoints import Arrays

logger = logging.getLogger(__name__)

AGREEMENT = 0.15  # in posterior stds, which is well beyond the error of any integral over the Unknowns


def still_valid(statistics: Arrays, problem: Problem) -> Arrays:
    """Return the statistics that this version would have saved too. The rest is computed again from H."""
    found, prior = classes_of(problem.obs_cov.matrix), problem.prior_cov.matrix
    # A mistake could only merge classes, so equal counts mean equal classes.
    counts = {len(fetch(statistics[name])) for name in ("stack", "triangles") if name in statistics}
    counts |= {sum(name.startswith("class") and name.endswith(".edges") for name in statistics)} - {0}
    if counts - {found and len(found[1].counts)}:
        return {}
    if "stack" in statistics and (not is_correlation_fixed(prior) or Variances.of(prior).is_mixed.any()):
        return {name: statistics[name] for name in ("stack", "effort") if name in statistics}
    return statistics


def confirmed_mean(inference: Inference, saved: Floats) -> Floats | None:
    """Solve again. Return the saved mean if it was right, the new one if not, and None if the solve is impossible."""
    try:
        mean, stds = inference.mean, np.sqrt(np.maximum(inference.variances.value, 0))
    except FipsdaskError as error:
        logger.warning(
            "This posterior was saved before version 0.4.0, which corrects some results with Unknowns. Its mean may be "
            "wrong, and cannot be checked here: %s",
            error,
        )
        return None
    if wrong := np.count_nonzero(np.abs(mean - saved) > AGREEMENT * stds):
        logger.warning(
            "This posterior was saved before version 0.4.0, with a mean that is wrong for %d of its %d elements. "
            "It has been solved again. Save it anew, and correct whatever was made from it.",
            wrong,
            len(mean),
        )
    return mean if wrong else saved
