"""The least value of a smooth function within bounds, from products with its Hessian.

Each step is Newton's, by conjugate gradients. Bounds are kept by a barrier that fades, as in an interior-point method.
The Hessian should be the identity or more in most directions, since nothing else preconditions it.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg

from fipsdask.errors import SolveError
from fipsdask.linalg.arrays import Floats

MOST_STEPS, MOST_HALVINGS, MOST_PRODUCTS = 500, 60, 2000
STEP_TOLERANCE = 1e-3  # of the residual of one step, as a share of the gradient
LAST_BARRIER = 1e-3  # as a share of what may be left to gain


class Local(NamedTuple):
    """A function about one point."""

    value: float
    gradient: Floats
    hessian: Callable[[Floats, bool], Floats]  # times a vector; with True, without the parts that are negative


def minimize(about: Callable[[Floats], Local], point: Floats, box: Floats, least_gain: float) -> Floats:
    """Return the least point downhill of one strictly inside `box`, a row of lower and a row of upper bounds."""
    size, finite = len(point), np.flatnonzero(np.isfinite(box))
    which, inward, bounds = finite % size, np.where(finite < size, 1.0, -1.0), box.ravel()[finite]
    here, distance = about(point), inward * (point[which] - bounds)
    force, gain, length, last = 1 / distance, np.inf, 0.0, LAST_BARRIER * least_gain
    for _ in range(MOST_STEPS):
        barrier = max(distance @ force / max(len(which), 1) * (0.1 if length > 0.5 else 0.5), last)
        slope = here.gradient - np.bincount(which, inward * barrier / distance, size)
        step = _step(here, slope, np.bincount(which, force / distance, size), is_near=gain < 1)
        gain, farther = -step @ slope, inward * step[which]
        stronger = (barrier - force * farther) / distance - force
        length, has_fallen = _longest(distance, farther), False
        for _ in range(MOST_HALVINGS if gain > least_gain else 1):
            with np.errstate(all="ignore"):
                tried = about(point + length * step)
            rise = tried.value - here.value - barrier * np.log1p(length * farther / distance).sum()
            if has_fallen := bool(rise < -0.1 * length * gain and np.isfinite(tried.gradient).all()):
                break
            length /= 2
        if not has_fallen and gain < 1:  # what is left to gain is lost in the rounding of the value
            length = _longest(distance, farther)
            tried = about(point + length * step)
        point, here, distance = point + length * step, tried, distance + length * farther
        force = force + _longest(force, stronger) * stronger
        if barrier == last and (gain <= least_gain or (not has_fallen and gain < 1)):
            point[which[force > distance]] = bounds[force > distance]
            return point
        if not has_fallen and not gain < 1:
            break
    raise SolveError(
        "The mode of the posterior was not found. Check that the prior is near the right size, and in the right units."
    )


def _step(here: Local, slope: Floats, stiffness: Floats, is_near: bool) -> Floats:
    """The whole Hessian is tried only near the end, where it is likely to be positive."""

    def solved(is_convex: bool) -> tuple[Floats, int]:
        shape, scaling = (len(slope), len(slope)), sparse.diags_array(1 / (1 + stiffness))
        hessian = LinearOperator(shape, lambda way: here.hessian(way, is_convex) + stiffness * way, dtype=float)
        return cg(hessian, -slope, rtol=STEP_TOLERANCE, maxiter=MOST_PRODUCTS, M=scaling)

    if is_near:
        step, has_failed = solved(is_convex=False)
        if not has_failed and step @ slope < 0:
            return step
    return solved(is_convex=True)[0]


def _longest(positive: Floats, change: Floats) -> float:
    """Return the share of a change, at most 1, that keeps some numbers above zero."""
    return 0.99 / float(np.max(-change / positive, initial=0.99))
