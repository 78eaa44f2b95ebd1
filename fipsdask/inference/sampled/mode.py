"""The peak of the density at fixed Unknowns, by Newton's method on dense matrices, and the curvature there."""

from dataclasses import replace

import numpy as np
from scipy.linalg import cho_solve

from fipsdask.errors import SolveError
from fipsdask.inference.sampled.maps import Map
from fipsdask.inference.sampled.target import Target, Terms
from fipsdask.linalg import boxes
from fipsdask.linalg.arrays import Floats
lazy from fipsdask.inference.sampled.products.rooted import Rooted

MOST_STEPS, MOST_HALVINGS = 300, 60
GAIN = 1e-9  # what is left to gain in the log density at the end
LONGEST_STEP = 3.0  # in log x
FAR_STARTS = 4


def data_curvature(target: Target, terms: Terms, logs: Floats, weights: Floats) -> Floats:
    """Return the likelihood's Gauss-Newton Hessian along v, with a weight on each class."""
    slope = terms.mapped.slope[0]
    found = target.likelihood.curvature(terms.mapped.state[0], target.split(logs)[0], weights)
    found *= slope
    found *= slope[:, None]
    return found


def prior_curvature(target: Target, terms: Terms, precision: Floats) -> Floats:
    """Return the prior's Gauss-Newton Hessian along v."""
    scale = target.prior.stretch(terms.mapped.state[0], terms.mapped.slope[0]) / terms.prior.std[0]
    return np.diag(precision * scale**2) if precision.ndim == 1 else scale[:, None] * precision * scale


def own_curvature(target: Target, v: Floats, terms: Terms, of_x: bool = False) -> Floats:
    """Return the diagonal that the map and the log of a lognormal add to the Gauss-Newton Hessians."""
    k, mapped, prior = target.prior.lognormal, terms.mapped, terms.prior
    state, slope = mapped.state[0], mapped.slope[0]
    found = (terms.data.gradient + prior.gradient)[0] * slope * mapped.bend[0]
    found[:k] -= (prior.drawn / prior.std + 1)[0, :k] * (slope[:k] / state[:k]) ** 2
    return found if of_x else found + target.map.curvature(v)


def hessian(
    target: Target, v: Floats, terms: Terms, logs: Floats, precision: Floats, of_x: bool
) -> tuple[Floats, Floats]:
    """Return the Hessian and its Cholesky factor, or where it has none, those without its negative parts."""
    matrix = data_curvature(target, terms, logs, np.ones(target.likelihood.classes))
    matrix += prior_curvature(target, terms, precision)
    diagonal, rest = np.diagonal(matrix).copy(), own_curvature(target, v, terms, of_x)
    convex = np.maximum(rest, 0 if of_x else target.map.curvature(v))
    for extra, lift in ((rest, 0), (convex, 0), (convex, 1e-12)):
        np.fill_diagonal(matrix, (1 + lift) * diagonal + extra)
        try:
            return matrix, np.linalg.cholesky(matrix)
        except np.linalg.LinAlgError:
            continue
    raise SolveError(
        "The curvature of the posterior is singular to within rounding. "
        "Tighten the widest prior stds, and loosen the smallest observation errors."
    )


def far_starts(target: Target | Rooted, start: Floats, logs: Floats, least_gain: float = 0.0) -> list[Floats]:
    """Return states in which one lognormal element takes up what the data want beyond the prior, where that gains most.

    The energy is convex in log x up to about e times the prior. Further out, each such element can have its own peak.
    """
    if not (k := target.prior.lognormal):
        return []
    of_data, of_prior = target.split(logs)
    pull = -target.likelihood.at(start[None], of_data[None]).gradient[0, :k]
    curvature = target.likelihood.diagonal(start, of_data)[:k]
    step = np.divide(pull, curvature, out=np.zeros(k), where=(pull > 0) & (curvature > 0))
    raised, std = np.log1p(step / start[:k]), target.prior.stds(of_prior)[:k]
    # The prior's part is halved, since a peak stops short of what the data want.
    gain = np.where(raised > 1, pull * step - (raised / std) ** 2 / 2, 0.0)
    chosen = [each for each in np.argsort(-gain, kind="stable")[:FAR_STARTS] if gain[each] > least_gain]
    return [start + step[each] * (np.arange(len(start)) == each) for each in chosen]


def find_mode(
    target: Target, x: Floats, logs: Floats, precision: Floats, box: Floats | None = None, least_gain: float = GAIN
) -> tuple[Floats, Floats]:
    """Return the coordinates of the peak that lies uphill of `x`, and the factor of the curvature there.

    With a `box`, a row of lower and one of upper bounds on the coordinates, the density is that of x.
    """
    v, of_x, k = target.map.coordinates(x), box is not None, target.prior.lognormal
    terms = target.terms(v, logs, precision, of_x)
    for _ in range(MOST_STEPS):
        (matrix, lower), gradient = hessian(target, v, terms, logs, precision, of_x), terms.gradient[0]
        if box is None:
            step = -cho_solve((lower.T, False), gradient, check_finite=False)
        else:
            step = boxes.minimize(matrix, gradient, *(box - v))
        if (gain := -step @ gradient) < least_gain:
            return (v if box is None else _moved(v, step, box)), lower
        stretch = target.prior.stretch(terms.mapped.state[0], terms.mapped.slope[0])
        length = 1 / max(1, (step * stretch)[:k].max(initial=0) / LONGEST_STEP)
        for _ in range(MOST_HALVINGS):
            moved = target.map.limited(v, _moved(v, length * step, box))
            with np.errstate(all="ignore"):
                tried = target.terms(moved, logs, precision, of_x)
            enough = terms.energy[0] + 0.1 * min((moved - v) @ gradient, 0)
            if tried.energy[0] < enough and np.isfinite(tried.gradient).all():
                break
            length /= 2
        else:  # only rounding is left
            return (v if box is None or gain > 1 else _moved(v, step, box)), lower
        v, terms = moved, tried
    raise SolveError(
        f"The mode of the posterior was not found in {MOST_STEPS} steps. "
        "Check that the prior is near the right size, and in the right units."
    )


def _moved(v: Floats, step: Floats, box: Floats | None) -> Floats:
    """A step that reaches a bound ends exactly on it."""
    return v + step if box is None else np.select([step <= box[0] - v, step >= box[1] - v], list(box), v + step)


def state_mode(target: Target, x: Floats, logs: Floats, precision: Floats) -> Floats:
    """Return the peak of the density of x that lies uphill of `x`. Bounded elements may end on their bounds."""
    prior, knees = target.prior, target.with_knees(x, logs, precision).map.knees
    k, box = prior.lognormal, prior.box
    target = replace(target, map=Map(prior.lower[:k], prior.upper[:k], knees[:k]))
    return target.map.at(find_mode(target, x.clip(*box), logs, precision, box)[0]).state
