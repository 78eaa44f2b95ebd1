"""The least value of a convex quadratic within bounds.

An interior-point method finds which bounds hold, in some twenty factorizations however ill-conditioned the matrix is.
The answer is then solved for with those elements exactly at their bounds.
"""

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from fipsdask.linalg.arrays import Floats

MOST_STEPS = 200
SLACK = 1e-8  # by which a solution may miss its conditions, in each element's stds given the others
NEAR, DONE = 1e-3, 1e-16  # products of distance and force: from where the bounds are guessed, and where to stop


def minimize(hessian: Floats, gradient: Floats, lower: Floats, upper: Floats) -> Floats:
    """Return the d between `lower` <= 0 and `upper` >= 0 at which gradient·d + dᵀ hessian d / 2 is least."""
    scale = np.sqrt(np.diagonal(hessian))
    step, sides = _unit_minimize(hessian / scale / scale[:, None], gradient / scale, lower * scale, upper * scale)
    return np.select([sides > 0, sides < 0], [lower, upper], np.clip(step / scale, lower, upper))


def _unit_minimize(hessian: Floats, gradient: Floats, lower: Floats, upper: Floats) -> tuple[Floats, Floats]:
    """Return the solution, and for each element 1 at its lower bound, -1 at its upper, or 0."""
    size, sides = len(gradient), 1.0 * (lower == 0) - (upper == 0)
    face, holds = _on_face(hessian, gradient, lower, upper, sides)
    if holds:
        return face, sides
    every = np.concatenate([lower, upper])
    finite = np.flatnonzero(np.isfinite(every))
    which, inward, bounds = finite % size, np.where(finite < size, 1.0, -1.0), every[finite]
    reach = max(1.0, float(np.abs(gradient).max()))
    step, distance, length = np.zeros(size), np.maximum(-inward * bounds, reach), 0.0
    force = reach**2 / distance
    for _ in range(MOST_STEPS):
        if (gap := float(np.mean(distance * force))) < NEAR:
            sides = np.sign(np.bincount(which, inward * (force > distance), size))
            face, holds = _on_face(hessian, gradient, lower, upper, sides)
            if holds:
                return face, sides
            if gap < DONE:
                break
        aim, miss = gap * (0.1 if length > 0.5 else 0.5), inward * (step[which] - bounds) - distance
        stiff = hessian + np.diag(np.bincount(which, force / distance, size))
        push = np.bincount(which, inward * (aim - force * miss) / distance, size)
        move = cho_solve(cho_factor(stiff, overwrite_a=True), push - hessian @ step - gradient)
        farther = inward * move[which] + miss
        stronger = (aim - force * farther) / distance - force
        length = 0.99 / max(0.99, np.max(-farther / distance), np.max(-stronger / force))
        step, distance, force = step + length * move, distance + length * farther, force + length * stronger
    return step, sides


def _on_face(hessian: Floats, gradient: Floats, lower: Floats, upper: Floats, sides: Floats) -> tuple[Floats, bool]:
    """Return the least point with some elements held at their bounds, and whether it is the solution."""
    step, free = np.select([sides > 0, sides < 0], [lower, upper], 0.0), np.flatnonzero(sides == 0)
    if len(free):
        pull = hessian @ step + gradient
        step[free] = -cho_solve(cho_factor(hessian[free[:, None], free], overwrite_a=True), pull[free])
    is_pressed = sides * (hessian @ step + gradient) >= -SLACK
    return step, bool((is_pressed & (step >= lower - SLACK) & (step <= upper + SLACK)).all())
