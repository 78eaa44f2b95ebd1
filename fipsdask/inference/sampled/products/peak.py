"""Peaks of the density at fixed Unknowns, found through products alone."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
from scipy import sparse

from fipsdask.inference.sampled.products.rooted import Rooted
from fipsdask.linalg import newton
from fipsdask.linalg.arrays import Floats
from fipsdask.linalg.covariances.roots import premultiply, side_by_side

ROUGH_GAIN, FINE_GAIN = 0.1, 1e-9  # what may be left to gain in the log density


def rough_peak(rooted: Rooted, logs: Floats) -> Floats:
    """Return about where the density of u peaks, leaving aside what the bounds do to correlated elements."""
    size = len(rooted.proper)
    return newton.minimize(partial(_about, rooted, logs, False), np.zeros(size), _no_bounds(size), ROUGH_GAIN)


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
    margin = np.minimum((high - low) / 2, 0.5)
    start = np.append(np.zeros(width), np.clip(0.0, low + margin, high - margin))

    def drawn(point: Floats) -> Floats:
        departures = point[width:, None]
        return np.append(np.zeros(width), departures if rooted.precision is None else rooted.precision(departures))

    def about(point: Floats) -> newton.Local:
        rest, pull = _about(plain, logs, True, point), drawn(point)
        return newton.Local(
            rest.value + point @ pull / 2,
            rest.gradient + pull,
            lambda vector, is_convex: rest.hessian(vector, is_convex) + drawn(vector),
        )

    found = newton.minimize(about, start, np.hstack([_no_bounds(width), limits]), FINE_GAIN)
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
