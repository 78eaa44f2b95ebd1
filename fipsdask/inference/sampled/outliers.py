"""The peaks of a posterior with Student-t errors, each of which takes other observations for the outliers."""

import logging
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from fipsdask.errors import SolveError
from fipsdask.inference.hamiltonian import Coordinates
from fipsdask.inference.sampled import mode, transport
from fipsdask.inference.sampled.rows import RowLikelihood
from fipsdask.inference.sampled.target import Target
from fipsdask.inference.sampled.transport import StandardCoordinates
from fipsdask.inference.unknowns.density import coordinates
from fipsdask.inference.unknowns.peaks import DEEPEST_RIVAL
from fipsdask.linalg.arrays import Floats, Ints, ValueOrRef, column_dots, cut
from fipsdask.runtime.scratch import Scratch

logger = logging.getLogger(__name__)

DISTRUSTED = 0.4  # the weight below which an observation may have a peak of its own
DIVIDED = 0.25  # of the observations: if least squares miss more, those above and below them are fitted apart
MOST_SINGLES, MOST_RIVALS = 32, 12
WAY = np.array([0.15, 0.3, 0.5, 0.75, 1.0])  # the shares of a move at which the density is probed
STEEP = 5.0  # a drop in the log density that chains seldom cross
STATES_AT_ONCE = 64
ADVICE = (
    "raise the df of the Student-t errors. A large R-hat can mean that the posterior has several peaks, which take "
    "different observations for the outliers: give the instruments that disagree offsets or larger errors."
)


def fit(gamma: float, target: Target, guesses: list[Floats], scratch: Scratch) -> ValueOrRef[Coordinates]:
    """Return the coordinates about the best peak, sought also from the least-squares fit and from each outlier."""
    target, logs = target.with_gamma(gamma), target.scales.logs(target.scales.start)
    start = target.start(logs, guesses[0] if guesses else None)
    likelihood, guesses = cast(RowLikelihood, target.likelihood), [*guesses]

    def least_squares(weights: Floats) -> Floats:
        plain = replace(target, likelihood=replace(likelihood, loss=partial(_weighted_squares, weights)))
        plain = plain.with_knees(start, logs, target.precision)
        return plain.map.at(mode.find_mode(plain, start, logs, target.precision, least_gain=1.0)[0]).state

    with suppress(SolveError):  # then the other starts must serve
        guesses.append(least_squares(np.ones(len(likelihood.observed))))
        z = likelihood.linearized(guesses[-1][None])[0][0] * likelihood.scales(target.split(logs)[0])
        if np.count_nonzero(np.abs(likelihood.loss(z)[1]) < DISTRUSTED * np.abs(z)) > DIVIDED * len(z):
            guesses += [least_squares(np.where(side, 1.0, 1e-4)) for side in (z > 0, z < 0)]
    return scratch.put(transport.fit(target, guesses, rival_starts))


def _weighted_squares(weights: Floats, z: Floats) -> tuple[Floats, Floats, Floats]:
    return 0.5 * z**2 @ weights, weights * z, np.broadcast_to(weights, z.shape)


def peaks_of(fitted: Coordinates) -> Floats:
    """Return the values at each peak that matters, and warn if there are several."""
    if fitted.rivals:
        logger.warning(
            "The posterior has separate peaks (%d were found), which take different observations for the outliers. "
            "The mean may lie between them, so look at the draws and at the observations' weights.",
            1 + len(fitted.rivals),
        )
    return np.array([fitted.values(position) for position in (np.zeros(fitted.size), *fitted.rivals)])


def highest(gamma: float, target: Target, states: Floats, numbers: Floats) -> Floats:
    """Return the one of some states that has the highest density, at some values of the Unknowns."""
    point = coordinates(target.scales.parameters, numbers)
    of_data, of_prior = target.split(np.tile(target.scales.logs(point), (len(states), 1)))
    data = target.with_gamma(gamma).likelihood.at(states, of_data)
    prior = target.prior.at(states, of_prior, target.correlation_at(point)[0])
    return states[np.argmin(data.energy + prior.energy)]


def rival_starts(peak: StandardCoordinates) -> list[Floats]:
    """Return states that have other outliers than a peak, lie beyond a ridge, and may hold as much mass."""
    target, precision = peak.target, peak.target.correlation_at(peak.best)[0]
    state = target.map.at(peak.centre).state
    if not len(moves := _moves(peak)):
        return []
    states = _inside(target, state, state + np.multiply.outer(WAY, moves)).reshape(-1, len(state))
    places = np.vstack([peak.centre, *map(target.map.coordinates, states)])
    logs = np.tile(peak.logs, (len(places), 1))
    with np.errstate(all="ignore"):
        found = [target.terms(places[some], logs[some], precision).energy for some in cut(len(places), STATES_AT_ONCE)]
    energies = np.concatenate(found)
    rises = (energies[1:] - energies[0]).reshape(len(WAY), -1)
    climbed = np.maximum.accumulate(rises)
    beyond = np.where(rises < climbed, rises, np.inf)
    lowest = beyond.argmin(axis=0) * len(moves) + np.arange(len(moves))
    ridges, ends = climbed.ravel()[lowest], beyond.ravel()[lowest]
    # A straight way misses the other peak, the more so the higher the ridge is.
    hopeful = np.flatnonzero(ends < DEEPEST_RIVAL + ridges / 2)
    distinct, away = list[int](), np.linalg.solve(peak.basis, (places[1 + lowest] - peak.centre).T).T
    for k in hopeful[np.argsort(ends[hopeful])].tolist():
        if all(np.linalg.norm(away[k] - away[other]) > np.linalg.norm(away[other]) / 2 for other in distinct):
            distinct.append(k)
    if any(ends[k] < DEEPEST_RIVAL / 2 and ridges[k] > STEEP for k in distinct[MOST_RIVALS:]):
        raise SolveError(
            f"The posterior has more than {MOST_RIVALS} separate peaks: in many places the observations contradict "
            "each other or the prior, and nothing decides which are the outliers. Check the instruments and the "
            "background, give larger errors, or give an instrument an offset of its own."
        )
    return list(states[lowest[distinct[:MOST_RIVALS]]])


def _moves(peak: StandardCoordinates) -> Floats:
    """Return changes of the state that fit some outliers, or let go of one observation, at the least cost to all else.

    The outliers are fitted all together, by sign, and singly where the fewest others contradict them. Those that are
    let go of are the ones that drag the state furthest.
    """
    likelihood, mapped = cast(RowLikelihood, peak.target.likelihood), peak.target.map.at(peak.centre)
    whitened, jacobians = likelihood.linearized(mapped.state[None])
    scales = likelihood.scales(peak.target.split(peak.logs)[0])
    z, root = whitened[0] * scales, mapped.slope[:, None] * peak.basis  # whose square is the covariance at the peak
    seen = (likelihood.pushed(jacobians[0], root.T[some]) * scales for some in cut(len(root), STATES_AT_ONCE))
    variances, (_, pulls, curvatures) = sum(column_dots(part, part) for part in seen), likelihood.loss(z)
    slack = pulls * variances / np.maximum(1 - curvatures * variances, 1e-9)  # what z would gain without its own row
    is_out, is_dragging = (np.abs(likelihood.loss(own)[1]) < DISTRUSTED * np.abs(own) for own in (z, z + slack))
    fitted, freed = _largest(variances * is_out), _largest(pulls * slack * (is_dragging & ~is_out))
    sets = np.vstack([is_out, is_out & (z > 0), is_out & (z < 0), np.append(fitted, freed)[:, None] == range(len(z))])
    directions = likelihood.pulled(jacobians, sets * np.sign(z) * scales) @ root @ root.T
    changes, wanted, moves = likelihood.pushed(jacobians[0], directions) * scales, np.where(is_out, z, -slack), []
    for own, direction, change in zip(sets, directions, changes, strict=True):
        if (moved := own & (change * z > 0)).any():
            moves.append(np.median(wanted[moved] / change[moved]) * direction)
    return np.array(moves).reshape(-1, len(root))


def _largest(values: Floats) -> Ints:
    return np.argsort(-values)[: min(MOST_SINGLES, np.count_nonzero(values))]


def _inside(target: Target, state: Floats, moved: Floats) -> Floats:
    """Stop each element short of its bounds, by a hundredth of its distance from them in `state`."""
    lower, upper, count = target.prior.lower, target.prior.upper, len(target.prior.lower)
    moved[..., :count] = moved[..., :count].clip(
        0.99 * lower + 0.01 * state[:count], 0.99 * upper + 0.01 * state[:count]
    )
    return moved
