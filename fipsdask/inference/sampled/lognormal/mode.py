"""The peak of the density at fixed Unknowns, by Newton's method, and the curvature there."""

import numpy as np
from scipy.linalg import cho_solve

from fipsdask.errors import SolveError
from fipsdask.inference.sampled.lognormal.target import Target, Terms
from fipsdask.linalg.arrays import Floats

MOST_STEPS, MOST_HALVINGS = 300, 40
GAIN = 1e-9  # what is left to gain in the log density at the end
LONGEST_STEP = 3.0  # in log x
FAR_STARTS = 4


def curvatures(target: Target, terms: Terms, logs: Floats, precision: Floats) -> tuple[Floats, Floats]:
    """Return the Gauss-Newton Hessians of the likelihood and of the prior."""
    data = np.tensordot(np.exp(logs[: len(target.sizes)]), target.grams, 1)
    data *= terms.slope
    data *= terms.slope[:, None]
    scale = terms.stretch / terms.std
    return data, np.diag(precision * scale**2) if precision.ndim == 1 else scale[:, None] * precision * scale


def factor(target: Target, terms: Terms, logs: Floats, precision: Floats, of_x: bool = False) -> Floats:
    """Return the Cholesky factor of the Hessian, or where that has none, of the Hessian without its negative parts."""
    hessian, prior = curvatures(target, terms, logs, precision)
    hessian += prior
    k, weights = target.count, np.exp(logs[: len(target.sizes)])
    share, stretch = terms.slope[:k] / target.knees, terms.stretch[:k]
    bend = stretch * (1 - share - stretch)  # d² log x/dv²
    rest = (weights @ terms.pulls * terms.slope)[:k] * (1 - share) + (terms.drawn / terms.std)[:k] * bend
    rest += bend if of_x else bend + share * (1 - share)
    diagonal = np.diagonal(hessian).copy()
    for extra, lift in ((rest, 0), (np.maximum(rest, 0), 0), (np.maximum(rest, 0), 1e-12)):
        np.fill_diagonal(hessian, (1 + lift) * diagonal + np.append(extra, np.zeros(len(diagonal) - k)))
        try:
            return np.linalg.cholesky(hessian)
        except np.linalg.LinAlgError:
            continue
    raise SolveError(
        "The curvature of the lognormal posterior is singular to within rounding. "
        "Tighten the widest prior stds, and loosen the smallest observation errors."
    )


def far_starts(target: Target, logs: Floats) -> list[Floats]:
    """Return states in which one element alone takes up what the data want beyond the prior, where that gains most.

    The energy is convex in log x up to about e times the prior. Further out, each such element can have its own peak.
    """
    k, weights = target.count, np.exp(logs[: len(target.sizes)])
    pull = weights @ target.gradients[:, :k]
    curvature = weights @ np.diagonal(target.grams, axis1=1, axis2=2)[:, :k]
    step = np.divide(pull, curvature, out=np.zeros(k), where=(pull > 0) & (curvature > 0))
    raised, std = np.log1p(step / target.mean[:k]), target.stds(logs)[:k]
    # The prior's part is halved, since a peak stops short of what the data want.
    gain = np.where(raised > 1, pull * step - (raised / std) ** 2 / 2, 0.0)
    chosen = [each for each in np.argsort(-gain, kind="stable")[:FAR_STARTS] if gain[each] > 0]
    return [target.mean + step[each] * (np.arange(len(target.mean)) == each) for each in chosen]


def find_mode(target: Target, x: Floats, logs: Floats, precision: Floats, of_x: bool = False) -> tuple[Floats, Floats]:
    """Return the coordinates of the peak that lies uphill of `x`, and the factor of the curvature there."""
    v = target.coordinates(x)
    terms = target.terms(v, logs, precision, of_x)
    for _ in range(MOST_STEPS):
        lower = factor(target, terms, logs, precision, of_x)
        step = -cho_solve((lower.T, False), terms.gradient, check_finite=False)
        if (gain := -step @ terms.gradient) < GAIN:
            return v, lower
        length = 1 / max(1, (step * terms.stretch)[: target.count].max(initial=0) / LONGEST_STEP)
        for _ in range(MOST_HALVINGS):
            with np.errstate(all="ignore"):
                tried = target.terms(v + length * step, logs, precision, of_x)
            if tried.energy < terms.energy - 0.1 * length * gain and np.isfinite(tried.gradient).all():
                break
            length /= 2
        else:  # only rounding is left
            return v, lower
        v, terms = v + length * step, tried
    raise SolveError(
        f"The mode of the lognormal posterior was not found in {MOST_STEPS} steps. "
        "Check that the prior is near the right size, and in the right units."
    )
