"""What Student-t errors made of the observations: those that they weighed down, and how large the errors really are."""

import numpy as np
import pandas as pd
lazy from scipy import optimize, stats

from fipsdask.linalg.arrays import Floats
from fipsdask.linalg.student import StudentLoss
from fipsdask.posterior.posterior import Posterior
from fipsdask.report.fit import error_stds

LOW_WEIGHT = 0.25
QUANTILES = (np.arange(200) + 0.5) / 200


def weighed_down(posterior: Posterior) -> pd.DataFrame:
    """Return the observations of low weight, the lowest first."""
    obs = posterior.problem.obs
    table = pd.DataFrame({"observed": obs.values, "modelled": posterior.modeled_obs.values}, obs.space.index)
    table["scales_off"] = (table["observed"] - table["modelled"]) / error_stds(posterior)
    table["weight"] = posterior.observation_weights.values
    return table[table["weight"] < LOW_WEIGHT].sort_values("weight", kind="stable")


def chances(df: Floats) -> Floats:
    """Return the probability that an error which follows its model has a low weight."""
    found, own = np.zeros(len(df)), df[np.isfinite(df)]
    found[np.isfinite(df)] = 2 * stats.t.sf(np.sqrt((own + 1) / LOW_WEIGHT - own), own)
    return found


def scale_factor(chi2: float, df: Floats) -> float:
    """Return the factor by which errors exceed their scales, if they give this reduced chi-squared on average.

    Under Student-t errors that is more than its root, since the weights cap each term at df + 1.
    """
    kinds, counts = np.unique(df, return_counts=True)
    loss, z = StudentLoss(kinds), stats.t.ppf(QUANTILES[:, None], kinds)

    def excess(log_factor: float) -> float:
        errors = np.exp(log_factor) * z
        squares = loss.weights(errors) * errors**2
        return float(np.average(squares.mean(axis=0), weights=counts)) - chi2

    low, high = -20.0, 20.0
    return float(np.exp(low if excess(low) > 0 else high if excess(high) < 0 else optimize.brentq(excess, low, high)))
