"""IMI's choice among the sets of hyperparameters that a config lists.

Its best member is the one whose prior cost J_A at the solution is closest to the count of state elements.
"""

from collections.abc import Sequence

import numpy as np

from fipsdask.linalg.arrays import Floats
from fipsdask.readers.imi_run.errors import Hyperparameters, log_std
from fipsdask.readers.imi_run.prior import RunPrior
from fipsdask.readers.imi_run.rows import SuperObservations


def best_member(
    members: Sequence[Hyperparameters], rows: SuperObservations, mismatch: Floats, prior: RunPrior
) -> tuple[Hyperparameters, float]:
    """Return the best member and its J_A / n. `mismatch` is the observations less the prior's model."""
    cost = _lognormal_cost if prior.domain.config.is_lognormal else _gaussian_cost
    costs = {}
    for obs_error in dict.fromkeys(member.obs_error for member in members):
        gram, pull = _normal_equations(rows, mismatch, rows.std(obs_error), len(prior.mean))
        for member in (member for member in members if member.obs_error == obs_error):
            costs[member] = cost(member.gamma * gram, member.gamma * pull, prior, prior.stds(member)) / len(pull)
    best = min(members, key=lambda member: abs(costs[member] - 1))
    return best, costs[best]


def _normal_equations(rows: SuperObservations, mismatch: Floats, std: Floats, size: int) -> tuple[Floats, Floats]:
    """Return Kᵀ R⁻¹ K and Kᵀ R⁻¹ mismatch."""
    gram, pull, (used, _) = np.zeros((size, size)), np.zeros(size), rows.usable(std)
    for some, block in rows.forward.blocks():
        kept = used[some]
        whitened = block.dense()[kept] / std[some][kept, None]
        gram += whitened.T @ whitened
        pull += whitened.T @ (mismatch[some][kept] / std[some][kept])
    return gram, pull


def _gaussian_cost(gram: Floats, pull: Floats, prior: RunPrior, stds: Floats) -> float:
    B = np.eye(len(stds))
    if prior.correlations is not None:
        B[: prior.domain.elements, : prior.domain.elements] = prior.correlations
    B *= np.outer(stds, stds)
    z = np.linalg.solve(np.eye(len(B)) + gram @ B, pull)  # B⁻¹ (x - x0), also where B has no inverse
    terms = z * (B @ z)
    if prior.domain.config.release != "2.1":  # later, J_A takes the error of OH before it is tightened
        terms[len(terms) - prior.hemispheres :] *= prior.oh_weight
    return float(terms.sum())


def _lognormal_cost(gram: Floats, pull: Floats, prior: RunPrior, stds: Floats) -> float:
    """Here J_A counts only the region of interest, at the mode of log x."""
    from scipy.optimize import minimize  # slow to import

    count = prior.domain.of_interest
    sigma = log_std(stds[:count])

    def cost(u: Floats) -> tuple[float, Floats]:
        factors = np.exp(sigma * u[:count] - sigma**2 / 2)
        change, slope = np.append(factors - 1, (stds * u)[count:]), np.append(sigma * factors, stds[count:])
        pushed = gram @ change
        return change @ (pushed / 2 - pull) + u @ u / 2, slope * (pushed - pull) + u

    mode = minimize(cost, np.zeros(len(stds)), jac=True, method="L-BFGS-B", options={"ftol": 1e-14}).x
    return float(mode[:count] @ mode[:count])
