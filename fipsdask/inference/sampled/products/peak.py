"""Peaks of the density at fixed Unknowns, found through products alone."""

from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

import numpy as np
from scipy import sparse

from fipsdask.errors import SolveError
from fipsdask.inference.sampled.mode import far_starts
from fipsdask.inference.sampled.products.rooted import Rooted
from fipsdask.inference.unknowns.peaks import DEEPEST_RIVAL
from fipsdask.linalg import newton
from fipsdask.linalg.arrays import Floats
from fipsdask.linalg.covariances.roots import premultiply, side_by_side

ROUGH_GAIN, FINE_GAIN = 0.1, 1e-9  # what may be left to gain in the log density
CONFLICT = 5.0  # stds by which a peak has raised an element, or leaves the data unfitted, from which others are sought
APART = 3.0  # stds by which some number differs between distinct peaks
TIGHTENING = np.log(10.0)  # of the observations' precision, from one search to the next


def rough_peak(rooted: Rooted, logs: Floats) -> Floats:
    """Return about where the density of u peaks, leaving aside what the bounds do to correlated elements."""
    u: Floats = np.zeros(len(rooted.proper))
    for eased in _eased(rooted, logs):
        u = _descend(rooted, eased, u)
    return u


def _descend(rooted: Rooted, logs: Floats, u: Floats) -> Floats:
    return newton.minimize(partial(_about, rooted, logs, False), u, _no_bounds(len(u)), ROUGH_GAIN)


def higher_peak(rooted: Rooted, logs: Floats, near: Floats) -> Floats | None:
    """Return a peak above the one `near` a point, if a lognormal element makes one by taking up a conflict."""
    k, std = rooted.prior.lognormal, rooted.prior.stds(rooted.split(logs)[1])
    peaks = [_descend(rooted, logs, near)]
    normals = rooted.normals(peaks[0][None])[0, :k]
    is_raised = (normals > np.maximum(CONFLICT, 1 / std[:k])).any()
    starts = _raised(rooted, logs, peaks[0], CONFLICT**2)
    for start in [*starts, *(_raised(rooted, logs, 0 * near, 0.0) if is_raised else ())]:
        with suppress(SolveError), np.errstate(all="ignore"):  # a start may be absurd
            found = _descend(rooted, logs, start)
            if np.abs(rooted.normals(found - np.array(peaks))).max(axis=1).min() > APART:
                peaks.append(found)
    energies = np.array([_about(rooted, logs, False, u).value for u in peaks])
    if np.count_nonzero(energies < energies.min() + DEEPEST_RIVAL) > 1:
        raise several_peaks(
            "the data lie far out in the lognormal prior's tail, and different elements can explain them",
            "Widen the prior, check the largest observations",
        )
    return peaks[energies.argmin()] if energies.argmin() else None


def several_peaks(why: str, advice: str) -> SolveError:
    """Coordinates that suit one peak are useless at another."""
    return SolveError(
        f"The posterior has separate peaks, since {why}. The iterative method cannot pass between them. "
        f"{advice}, or use method='state'."
    )


def _raised(rooted: Rooted, logs: Floats, u: Floats, least_gain: float) -> list[Floats]:
    """Return the `far_starts` from a point. The elements that correlate with the raised one follow it."""
    state, k = rooted.place(u[None], logs[None]).state[0], rooted.prior.lognormal
    std, found = rooted.prior.stds(rooted.split(logs)[1])[:k], []
    for far in far_starts(rooted, state, logs, least_gain):
        rises = np.pad(np.log(far[:k] / state[:k]) / std, (0, len(state) - k))
        found.append(u + rooted.pulled(rises[None])[0])
    return found


def _eased(rooted: Rooted, logs: Floats) -> list[Floats]:
    """Return logs by which the observations tighten step by step, from errors that cover the prior's misfit to theirs.

    Precise ones make a narrow valley that bends, along which Newton's method could only creep.
    """
    state, (of_data, _) = rooted.place(np.zeros((1, len(rooted.proper))), logs[None]).state, rooted.split(logs)
    residuals = rooted.likelihood.linearized(state)[0] * rooted.likelihood.scales(of_data)
    excess = np.log1p(np.square(residuals).sum() / max(residuals.size, 1))
    is_data = np.arange(len(logs)) < len(of_data)
    return [logs - TIGHTENING * left * is_data for left in range(int(excess / TIGHTENING) + 2, -1, -1)]


def state_mode(rooted: Rooted, logs: Floats) -> Floats:
    """Return the peak of the density of x. Bounded elements may end on their bounds.

    Those are no longer mapped: each gets a variable of its own, its departure from the prior in stds.
    """
    prior, own, width = rooted.prior, rooted.bounded, len(rooted.proper)
    k, count, size = prior.lognormal, own.stop - own.start, len(prior.mean)
    is_mapped = np.ones(size)
    is_mapped[own] = 0.0
    mapped = premultiply(sparse.diags_array(is_mapped, format="csr"), rooted.root)
    root = side_by_side([(slice(0, size), mapped), (own, sparse.eye_array(count, format="csr"))], size)
    unbounded = replace(prior, lower=prior.lower[:k], upper=prior.upper[:k])
    plain = Rooted(rooted.likelihood, unbounded, root, np.append(rooted.proper, np.zeros(count)), None)
    bounds, std = np.array([prior.lower[own], prior.upper[own]]), prior.stds(rooted.split(logs)[1])[own]
    low, high = limits = (bounds - prior.mean[own]) / std
    margin, found = np.minimum((high - low) / 2, 0.1), np.zeros(width + count)
    box = np.hstack([_no_bounds(width), limits])

    def drawn(point: Floats) -> Floats:
        departures = point[width:, None]
        return np.append(np.zeros(width), departures if rooted.precision is None else rooted.precision(departures))

    def about(eased: Floats, point: Floats) -> newton.Local:
        rest, pull = _about(plain, eased, True, point), drawn(point)
        return newton.Local(
            rest.value + point @ pull / 2,
            rest.gradient + pull,
            lambda vector, is_convex: rest.hessian(vector, is_convex) + drawn(vector),
        )

    for eased in _eased(rooted, logs) if k else [logs]:
        found[width:] = found[width:].clip(low + margin, high - margin)
        found = newton.minimize(partial(about, eased), found, box, FINE_GAIN if (eased == logs).all() else ROUGH_GAIN)
    state: Floats = plain.place(found[None], logs[None]).state[0]
    state[own] = np.select(list(found[width:] == limits), list(bounds), state[own].clip(*bounds))
    return state


def _no_bounds(size: int) -> Floats:
    return np.repeat([[-np.inf], [np.inf]], size, axis=1)


def _about(rooted: Rooted, logs: Floats, of_x: bool, u: Floats) -> newton.Local:
    """Expand the energy of u. With `of_x` it is that of the lognormal elements themselves, which adds their logs."""
    likelihood, (of_data, _), k = rooted.likelihood, rooted.split(logs), rooted.prior.lognormal * of_x
    placed = rooted.place(u[None], logs[None])
    data, bend = likelihood.at(placed.state, of_data[None]), rooted.bend(placed, logs[None])
    by_normals, drawn = placed.slope * data.gradient, rooted.proper * u
    own = by_normals * bend
    by_normals[:, :k] += bend[:, :k]
    linearized = cache(lambda: likelihood.gauss_newton(placed.state[0], of_data))

    def hessian(vector: Floats, is_convex: bool) -> Floats:
        (scales, jacobian), normals = linearized(), rooted.normals(vector[None])
        seen = likelihood.pushed(jacobian, placed.slope * normals) * scales**2
        back = placed.slope * likelihood.pulled([jacobian], seen) + normals * (np.maximum(own, 0) if is_convex else own)
        return np.asarray(rooted.proper * vector + rooted.pulled(back)[0])

    value = data.energy[0] + u @ drawn / 2 + bend[0, :k] @ placed.normals[0, :k]
    return newton.Local(float(value), drawn + rooted.pulled(by_normals)[0], hessian)
