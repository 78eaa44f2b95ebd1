"""Find the peaks of the density of many Unknowns, at a cost that grows gently with their count.

From each peak, the search looks along every axis for another rise. It also asks what would happen if an Unknown that
has grown to take up a conflict could not: it holds that one at its start, lets the others adjust, and then frees it.
"""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
lazy from scipy import optimize

from fipsdask.errors import SolveError
from fipsdask.inference.unknowns.density import Density
from fipsdask.inference.unknowns.peaks import (
    DEEPEST_PEAK,
    DEEPEST_RIVAL,
    DIFFERENCE,
    LEVEL,
    MOST_PEAKS,
    REACH,
    SEARCH_STEPS,
    Peak,
    climb,
    expansion,
    no_evidence,
)
from fipsdask.linalg.arrays import Floats
from fipsdask.solvers.planning.unknowns import MOST_BY_NEWTON

OFFSETS = np.array([-12, -5, -2, 1, 2, 3, 4.5, 6, 8, 12, 25])  # from a peak along each axis, in log units
RAISED = 0.7  # an Unknown that is this far above its start, and so has doubled, may be taking up a conflict
MOST_HELD = 4  # single numbers that are held in turn, for each peak
ROUGH_GAIN = 0.5  # that a climb may leave if it only prepares another
MOST_ROUNDS = 6  # of a climb along gradients


def find_many_peaks(density: Density, start: Floats, gain: float = 1e-3) -> list[Peak]:
    """Return the distinct peaks that the search reaches, from the one with the most mass down.

    It ends once more than `MOST_PEAKS` rival the largest, which `check_complete` refuses.
    """
    peaks = [summit(density, start, start, gain)]
    for peak in peaks:  # which grows
        if _count_rivals(peaks) > MOST_PEAKS:
            break
        depth = max(each.log_mass for each in peaks) - peak.log_mass
        if depth > (DEEPEST_PEAK if len(peaks) < MOST_PEAKS else DEEPEST_RIVAL):
            continue
        for point in [*_other_rises(density, peak), *_without_each_raised(density, peak, start)]:
            with suppress(SolveError):
                if _leaves(density, point, peaks, start):
                    found = summit(density, point, start, gain)
                    if not any(known.is_at(found.top) and found.is_at(known.top) for known in peaks):
                        peaks.append(found)
    return sorted(peaks, key=lambda peak: -peak.log_mass)


def _count_rivals(peaks: list[Peak]) -> int:
    masses = np.array([peak.log_mass for peak in peaks])
    return int(np.count_nonzero(masses > masses.max() - DEEPEST_RIVAL))


def check_complete(peaks: list[Peak]) -> None:
    """Refuse a search that was cut short, since the peaks that it has not found would get no weight."""
    if _count_rivals(peaks) > MOST_PEAKS:
        raise SolveError(
            f"The posterior of the Unknowns has more than {MOST_PEAKS} separate peaks: in many places the observations "
            "contradict each other or the prior, and nothing decides which error is the large one. Give the sites "
            "offsets of their own, or let several share an Unknown."
        )


def _leaves(density: Density, point: Floats, peaks: list[Peak], start: Floats) -> bool:
    """Return whether the way uphill may end at a new peak. Where gradients are cheap, that spares its curvature."""
    if len(point) <= MOST_BY_NEWTON:
        return True
    top = _ascend(density, point, np.ones(len(point), bool), start, 0.01)
    return not any(peak.is_at(top) for peak in peaks)


def _names(density: Density) -> list[np.ndarray]:
    """Return which numbers belong to each Unknown that has several."""
    places, every = map(density.parameters.positions, density.parameters.unknowns), range(len(density.parameters))
    return [np.isin(every, own) for own in places if len(own) > 1]


def _other_rises(density: Density, peak: Peak) -> Iterator[Floats]:
    """Yield the highest points of other hills on the lines through a peak."""
    directions = np.array([*np.eye(len(peak.top)), *_names(density)])
    points = peak.centre + OFFSETS[:, None] * directions[:, None]
    heights, middle = density(points.reshape(-1, len(peak.top))).reshape(len(directions), -1), sum(OFFSETS < 0)
    for line, own in zip(points, heights, strict=True):
        beside = np.pad(np.insert(own, middle, peak.height), 1, constant_values=-np.inf)
        is_top = (beside[1:-1] > beside[:-2] + LEVEL) & (beside[1:-1] > beside[2:] + LEVEL)
        yield from line[np.delete(is_top, middle)]


def _without_each_raised(density: Density, peak: Peak, start: Floats) -> Iterator[Floats]:
    raised, every = peak.top - start, np.arange(len(start))
    singles = [every == k for k in np.argsort(-raised)[:MOST_HELD]]
    for held in [*singles, *_names(density)]:
        if np.median(raised[held]) > RAISED and not held.all():
            with suppress(SolveError):
                point = _ascend(density, np.where(held, start, peak.top), ~held, start, ROUGH_GAIN)
                if np.abs(point - peak.top)[~held].max() > RAISED / 2:  # another has taken over
                    yield point


def summit(density: Density, point: Floats, start: Floats, gain: float) -> Peak:
    """Return the peak uphill of a point."""
    if len(point) <= MOST_BY_NEWTON:
        return climb(density, point, start, gain)
    top = _ascend(density, point, np.ones(len(point), bool), start, gain)
    if density.slopes is None:
        height, _, hessian = expansion(density, top)
    else:
        heights, gradients = density.with_gradients(np.vstack([top, top + DIFFERENCE * np.eye(len(top))]))
        height, hessian = heights[0], (gradients[1:] - gradients[0]) / DIFFERENCE
    if not np.isfinite(hessian).all():
        raise no_evidence()
    return Peak.of(top, height, -(hessian + hessian.T) / 2, start)


def _ascend(density: Density, point: Floats, is_free: np.ndarray, start: Floats, gain: float) -> Floats:
    """Return the top that the free coordinates reach by L-BFGS, in units that their curvatures set anew each round."""
    steps, point = DIFFERENCE * np.eye(len(point))[is_free], point.copy()
    for _ in range(MOST_ROUNDS):
        heights = density(np.vstack([point, point + steps, point - steps]))
        if not np.isfinite(heights).all():
            raise no_evidence()
        up, down = np.split(heights[1:] - heights[0], 2)
        slopes = (up - down) / (2 * DIFFERENCE)
        stds = np.maximum(np.maximum(-(up + down) / DIFFERENCE**2, np.abs(slopes)), 1.0) ** -0.5
        if np.sum((slopes * stds) ** 2) < 2 * gain:
            break

        def depth(moves: Floats, origin: Floats = point, stds: Floats = stds) -> tuple[float, Floats]:
            there = origin.copy()
            there[is_free] += stds * moves
            (height,), (gradient,) = density.with_gradients(there[None])
            is_finite = np.isfinite(height + gradient.sum())
            return (-height, -stds * gradient[is_free]) if is_finite else (1e100, 0 * moves)

        # A round moves each coordinate by a bounded factor, so that no trial step lands where nothing can be computed.
        away, reach = (point - start)[is_free], 8.0
        bounds = np.column_stack([np.maximum(-REACH - away, -reach), np.minimum(REACH - away, reach)]) / stds[:, None]
        options = {"maxiter": SEARCH_STEPS, "ftol": 0, "gtol": np.sqrt(gain / len(stds))}
        found = optimize.minimize(depth, 0 * stds, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
        point[is_free] += stds * found.x
    return point
