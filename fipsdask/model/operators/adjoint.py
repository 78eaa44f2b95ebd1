"""The test that a model is linear and that its adjoint is its transpose: yᵀ(Hx) = (Hᵀy)ᵀx for random x and y."""

from collections.abc import Callable

import numpy as np

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import EPSILON, Floats

PRODUCTS = 10  # that the test takes
WEIGHTS = np.array([[1.0, 0.0, -1.3], [0.0, 1.0, 0.6]])  # two probes, and a blend of them that must give their blend
LARGEST_ROUNDING = 1e-4  # a long run in float32 stays below this, so a model that strays further is not linear
ROUNDINGS = 20  # by which the two sides may differ
LEAST_ALLOWED = 3e-7  # which coefficients that are rounded to float32 on one side alone explain
LOUDEST = 30.0  # the most that one row or column weighs in the test, beside the median
TINY = 1e-300


def check_adjoint(
    times: Callable[[Floats], Floats], transposed_times: Callable[[Floats], Floats], stds: Floats, errors: Floats
) -> float:
    """Refuse a model that is not linear or whose adjoint is wrong, and return the relative precision of its products.

    The test is made in units of the elements' `stds` and the observations' `errors`, so that a fault counts as it
    would in the posterior. An element whose std is not finite takes the one that the observations would give it.
    """
    if not len(stds) or not len(errors):
        return EPSILON
    rng = np.random.default_rng(0)
    weights, known = 1 / errors[:, None], np.isfinite(stds)
    seen = _rms(transposed_times(weights * rng.normal(size=(len(errors), 2))))
    scales = np.where(known, stds, 1 / np.where(seen > 0, seen, 1.0))[:, None]
    at_zero, signal = times(scales * rng.normal(size=scales.shape) * [0.0, 1.0]).T
    if not np.isfinite(seen).all() or not np.isfinite(signal).all():
        raise InputError("A matrix that is part of the forward operator holds NaN or infinity. Write 0 in its place.")
    if at_zero.any():
        raise InputError(
            f"The forward operator is not linear: for a state of zeros it gives up to {np.abs(at_zero).max():.3g}. "
            "Take that constant part, such as a background, out of the model, and pass it to Problem as offset=."
        )
    # One very precise observation, or one very wide prior, must not drown a fault in the others.
    scales, weights = scales * _quieter(seen * scales[:, 0]), weights * _quieter(np.abs(signal) / errors)

    x, y = rng.normal(size=(len(stds), 2)) @ WEIGHTS, rng.normal(size=(len(errors), 2)) @ WEIGHTS
    forward, backward = weights * times(scales * x), scales * transposed_times(weights * y)
    rounding = max(_bend(forward, "forward operator"), _bend(backward, "adjoint of the forward operator"))
    one_way, other_way = y[:, :2].T @ forward[:, :2], backward[:, :2].T @ x[:, :2]
    typical = max(_length(forward[:, :2]), _length(backward[:, :2]), TINY) * np.sqrt(2)  # of those four products
    mismatch, allowed = _length(one_way - other_way) / typical, max(ROUNDINGS * rounding, LEAST_ALLOWED)
    if mismatch > allowed:
        worst = np.abs(one_way - other_way).argmax()
        raise InputError(
            f"The adjoint of the forward operator is wrong. For a random x and y, y·(Hx) is {one_way.flat[worst]:.10g} "
            f"but (Hᵀy)·x is {other_way.flat[worst]:.10g}. Such pairs differ by {mismatch:.2g} of their usual size, "
            f"and the model's rounding explains at most {allowed:.2g}.\nrmatvec must be the exact transpose of matvec, "
            "with the same units, weights, boundaries and order of steps."
        )
    return max(rounding, mismatch, EPSILON)


def _rms(panel: Floats) -> Floats:
    return np.linalg.norm(panel, axis=1) / np.sqrt(panel.shape[1])


def _length(panel: Floats) -> float:
    return float(np.linalg.norm(panel))


def _quieter(sizes: Floats) -> Floats:
    """Return a column of factors that bring the largest sizes down to the others."""
    loudest = LOUDEST * max(float(np.median(sizes)), 1.0)
    return (loudest / np.maximum(sizes, loudest))[:, None]


def _bend(results: Floats, what: str) -> float:
    """Return by what share the result for the blend of two probes misses the blend of their results."""
    share = _length(results[:, 2] - results[:, :2] @ WEIGHTS[:, 2]) / max(_length(results), TINY) * 2
    if share > LARGEST_ROUNDING:
        raise InputError(
            f"The {what} is not linear: its result for a weighted sum of two vectors misses the same sum of its "
            f"results by {share:.2g} of their size, and rounding explains at most {LARGEST_ROUNDING:g}.\nTurn off "
            "limiters and clipping, let no run depend on the one before, or give the model as Nonlinear(function, ...)."
        )
    return share
