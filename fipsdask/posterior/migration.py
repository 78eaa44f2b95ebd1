"""Open a posterior with Unknowns that a version before 0.4.0 saved.

Those versions could put unlike observations in one class, drop a correlation, or miss a peak of the evidence. So what
they saved is used only where it still holds, and their mean only if solving again confirms it.
"""

import logging

import numpy as np

from fipsdask.errors import FipsdaskError
from fipsdask.linalg.arrays import Floats, fetch
from fipsdask.linalg.dependence import Variances, is_correlation_fixed
from fipsdask.model.vector import Vector
from fipsdask.posterior.posterior import Posterior
from fipsdask.problem import Problem
from fipsdask.solvers.gaussian.protocol import Statistics
from fipsdask.solvers.unknowns.classes import classes_of

logger = logging.getLogger(__name__)

AGREEMENT = 0.15  # in posterior stds, which is well beyond the error of any integral over the Unknowns


def still_valid(statistics: Statistics, problem: Problem) -> Statistics:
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


def confirm_mean(posterior: Posterior) -> None:
    """Solve again, and replace the saved mean if it was wrong."""
    try:
        mean: Floats = posterior.problem.prior.values + posterior._solution.shift
        stds = np.sqrt(np.maximum(posterior.variances.values, 0))
    except FipsdaskError as error:
        logger.warning(
            "This posterior was saved before version 0.4.0, which corrects some results with Unknowns. Its mean may be "
            "wrong, and cannot be checked here: %s",
            error,
        )
        posterior._is_confirmed = False
        return
    if wrong := np.count_nonzero(np.abs(mean - posterior.mean.values) > AGREEMENT * stds):
        logger.warning(
            "This posterior was saved before version 0.4.0, with a mean that is wrong for %d of its %d elements. "
            "It has been solved again. Save it anew, and correct whatever was made from it.",
            wrong,
            len(mean),
        )
        posterior.mean = Vector(mean, posterior.space)
