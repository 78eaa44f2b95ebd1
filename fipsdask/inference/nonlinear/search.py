"""The search for the mode by damped Gauss-Newton steps, and the tests that it ended at a peak."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import repeat

import numpy as np

from fipsdask.errors import InputError, SolveError
from fipsdask.inference.nonlinear.landscape import Landscape, Point
from fipsdask.inference.nonlinear.steps import Step, Tangent
from fipsdask.inference.unknowns.starts import starting_values
from fipsdask.linalg.arrays import Floats, unit_panel
from fipsdask.linalg.convergence import Convergence
from fipsdask.solvers.statistics.passes import Pass

MOST_STEPS = 1000
LEAST_DAMPING, FIRST_DAMPING, MOST_DAMPING = 1e-18, 1e-3, 1e18
RAISE, LOWER = 4.0, 5.0  # factors on the damping, after a step that fails and one that succeeds
# What is left to gain, as a share of the scatter. The first ends the search. The second is accepted where the
# function's own noise lets no step succeed: it is within a hundredth of a std.
SETTLED, STALLED = 1e-14, 5e-5
MOST_PROBED, CURVATURE_STEPS = 50, 5
LEAST_RISE = 0.01  # of what the tangent predicts, one std from a peak
ADVICE = "Give a prior that is nearer, since it is the first guess, or a tighter one."


def starting_landscape(data: Pass, gamma: float, convergence: Convergence) -> Landscape:
    return Landscape(data, gamma, np.array(list(starting_values(data.inputs).values())), convergence)


def first_tangent(landscape: Landscape) -> Tangent:
    """Return the tangent at the first guess, where the model and any Jacobian that it has must work."""
    place, dual = landscape.near(landscape.inputs.prior.values)
    point = Point(place, dual, landscape.runs.at_first_guess(landscape.state_of(place)))
    if (tangent := Tangent.at(landscape, point)) is None:
        raise InputError("At the first guess, which is the prior, the model has no finite derivatives. Move the prior.")
    landscape.runs.check(tangent.state, point.modeled, tangent.jacobian, "the first guess")
    return tangent


def peak_near(landscape: Landscape, state: Floats, dual: Floats | None = None) -> Step:
    """Return what `find_peak` does, from near a state. `dual` is that state's under a similar prior."""
    point = landscape.point(*landscape.near(state, dual))
    if not np.isfinite(point.modeled).all() or (tangent := Tangent.at(landscape, point)) is None:
        tangent = first_tangent(landscape)
    return find_peak(tangent)


def state_mode(peak: Tangent) -> Floats:
    """Return the peak of the density of x, given the one at which lognormal elements count by their logs."""
    if not peak.landscape.is_log.any():
        return peak.state
    landscape = replace(peak.landscape, of_x=True)
    point = replace(peak.point, dual=peak.point.dual + landscape.is_log)
    return find_peak(Tangent(landscape, point, peak.jacobian)).tangent.state


def find_peak(tangent: Tangent) -> Step:
    """Return the undamped step from the peak that lies uphill. It is negligible, and has the covariance there."""
    land, damping = tangent.landscape, 0.0
    most = min(land.convergence.max_iterations, MOST_STEPS)
    for _ in range(most + 1):
        found = _advance(tangent, damping or FIRST_DAMPING, try_undamped=not damping)
        if found is None and not _is_settled(tangent.undamped):
            found = _advance(tangent, LEAST_DAMPING, try_undamped=True)
        if found is None:
            break
        tangent, damping = found[0], found[1] / LOWER if found[1] > LEAST_DAMPING else 0.0
    land.runs.check(tangent.state, tangent.point.modeled, tangent.jacobian, "a state that the search reached")
    if found is not None:
        raise _failure(tangent, f"it was still moving after {most:,} steps")
    if (last := tangent.undamped) is None:
        raise _failure(tangent, "the observations do not determine the flat elements there")
    if not _is_settled(last) and last.gain > STALLED * (tangent.scatter + 1e-12 * tangent.signal):
        raise _failure(tangent, "no step lowers the misfit, although it still slopes, as on a plateau or at a kink")
    for doubtful in _doubtful_directions(last):
        if not _rises_both_ways(tangent, *doubtful):
            raise _failure(tangent, "that is a saddle or a plateau, so that the posterior has several peaks or none")
    return last


def _failure(tangent: Tangent, why: str) -> SolveError:
    state = np.array2string(tangent.state, precision=6, separator=", ", threshold=12, max_line_width=200)
    return SolveError(f"The search for the mode did not converge. It ended at {state}, and {why}. {ADVICE}")


def _is_settled(step: Step | None) -> bool:
    return step is not None and step.gain <= SETTLED * step.tangent.scatter + step.tangent.rounding


def _advance(tangent: Tangent, damping: float, try_undamped: bool) -> tuple[Tangent, float] | None:
    """Return the next tangent and the damping that led to it, or None if the steps fade before one succeeds."""
    ladder = damping * RAISE ** np.arange(np.log(MOST_DAMPING / damping) / np.log(RAISE))
    for each in [0.0] * try_undamped + ladder.tolist():
        with suppress(SolveError):  # too little damping to solve with
            if (step := tangent.step(each) if each else tangent.undamped) is None:
                continue
            if _is_settled(step):
                break
            if (point := step.take()) and (following := Tangent.at(tangent.landscape, point, tangent.stiffness)):
                return following, each
    return None


def _doubtful_directions(peak: Step) -> Iterator[tuple[Floats, Floats, float]]:
    """Yield directions v in which the energy might not rise, each with Ŝ⁻¹v and the count of stds to look ahead."""
    tangent, flat = peak.tangent, peak.tangent.landscape.inputs.prior_cov.flat
    loosest = np.argsort(-tangent.stiffness[flat] * peak.change[flat] ** 2)[:MOST_PROBED]
    units = unit_panel(len(peak.change), flat[loosest])
    if len(flat):
        yield from zip(peak.solution.covariance_times(units).T, units.T, repeat(_reach(tangent)))
    yield from _negative_curvature(peak)


def _negative_curvature(peak: Step) -> Iterator[tuple[Floats, Floats, float]]:
    """The Hessian is Ŝ⁻¹ - S, where S is the model's bend times the residuals' pull. Lanczos steps seek ŜS > 1."""
    tangent, land = peak.tangent, peak.tangent.landscape
    pull, size = tangent.weighted(tangent.residuals), len(peak.change)
    scales = tangent.stiffness + np.divide(1, land.variances, out=np.zeros(size), where=land.variances > 0)
    dual = np.sqrt(scales) * np.random.default_rng(0).standard_normal(size)
    directions, duals, bends = np.zeros((3, 0, size))
    for _ in range(min(size, CURVATURE_STEPS)):
        dual = dual - (directions @ dual) @ duals
        direction = peak.solution.covariance_times(dual[:, None])[:, 0]
        if not (square := direction @ dual) > 1e-6:
            break
        direction, dual, distance = direction / np.sqrt(square), dual / np.sqrt(square), 0.01 * _reach(tangent)
        place = np.clip(tangent.point.place + distance * direction, *land.inputs.prior_cov.bounds)
        point = land.point(place, tangent.point.dual)
        if not np.isfinite(point.modeled).all() or (beside := Tangent.at(land, point)) is None:
            break
        bend = (beside.matrix.T @ pull - tangent.matrix.T @ pull) / distance
        directions, duals, bends = (np.vstack(each) for each in ([directions, direction], [duals, dual], [bends, bend]))
        dual = bend
    if len(directions):
        values, vectors = np.linalg.eigh((directions @ bends.T + bends @ directions.T) / 2)
        if values[-1] > 1:
            yield vectors[:, -1] @ directions, vectors[:, -1] @ duals, 0.03 * _reach(tangent)


def _reach(tangent: Tangent) -> float:
    """Return how many stated stds make one by the residuals' own scatter, if fewer, and well above rounding."""
    return float(np.sqrt(min(tangent.scatter + 1e-12 * tangent.signal, 1.0))) or 1.0


def _rises_both_ways(tangent: Tangent, direction: Floats, dual: Floats, stds: float) -> bool:
    land, start = tangent.landscape, tangent.point
    of_prior = dual - tangent.matrix.T @ tangent.weighted(tangent.matrix @ direction)
    distance = stds / np.sqrt(direction @ dual)
    for signed in (distance, -distance):
        place = start.place + signed * direction
        rise = land.rise(start, land.point(place, land.dual_at(place, start.dual + signed * of_prior)))
        if rise < LEAST_RISE * stds**2 / 2:
            return False
    return True
