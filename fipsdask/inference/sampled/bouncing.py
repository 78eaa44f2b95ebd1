"""A Gaussian posterior within bounds, sampled by exact Hamiltonian motion (Pakman and Paninski 2014).

The state swings about the Gaussian's mean, x(t) = mean + Re(w exp(it)), and bounces off each bound that it meets. No
step is integrated, so this serves where a smooth prior or precise data leave a ridge too thin for the soft bounds of
`maps`. Elsewhere those are quicker, since every bounce costs time. Any Unknowns move in turn with the state.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import ceil, cos, pi, sin

import numpy as np
from scipy.linalg import solve_triangular

from fipsdask.inference.chains import CHAINS, Chains, Goal, OneByOne, Stretch, Trace, converge
from fipsdask.inference.sampled import mode
from fipsdask.inference.sampled.maps import Map
from fipsdask.inference.sampled.target import Target
from fipsdask.inference.sampled.transport import StandardCoordinates
from fipsdask.linalg.arrays import Floats, ValueOrRef, fetch
from fipsdask.runtime.scratch import Scratch
from fipsdask.solvers.statistics.passes import Pass
from fipsdask.store.arrays import digest

THIN = 8.0  # an element's std over its knee, from which soft bounds take too many steps
NEAR = 5.0  # stds from a bound, within which it matters
WARM_UP = 20  # draws of each chain
USUAL_BOUNCES = 10  # for each bound in one draw. With more, the swings are shortened.
MOST_BOUNCES = 50  # times the usual count, at which a swing is given up
WALK = 4  # steps for each Unknown between two swings
MOST_PINNED = 30.0  # about the swings that one independent draw of the Unknowns may take
ADVICE = "tighten the widest prior stds."


@dataclass(frozen=True, eq=False)
class Table:
    """The posterior of the state at some values of the Unknowns."""

    mean: Floats  # of the Gaussian before the cut
    root: Floats
    covariance: Floats
    box: Floats  # a row of lower and one of upper bounds

    @classmethod
    def of(cls, target: Target, x: Floats, point: Floats) -> Table:
        logs = target.scales.logs(point)
        terms = target.terms(x, logs, target.precision)
        lower = mode.hessian(target, x, terms, logs, target.precision, of_x=True)[1]
        root = solve_triangular(lower, np.eye(len(x)), lower=True, check_finite=False).T
        return cls(x - root @ (terms.gradient[0] @ root), root, root @ root.T, target.prior.box)


@dataclass(frozen=True, eq=False)
class Billiard:
    target: Target  # whose coordinates are the state itself
    start: Floats  # a state well within the bounds
    best: Floats  # the Unknowns' coordinates
    axes: Floats  # of their spread, given the state
    table: Table  # at the best Unknowns

    def walked(self, x: Floats, point: Floats, rng: np.random.Generator) -> Floats:
        """Return the Unknowns' coordinates after some steps of Metropolis, with the state held."""
        energy, count = self._energy(x, point), len(point)
        for step in rng.standard_normal((WALK * count, count)) @ self.axes.T * 2.4 / count**0.5:
            if (other := self._energy(x, point + step)) - energy < rng.exponential():
                point, energy = point + step, other
        return point

    def _energy(self, x: Floats, point: Floats) -> float:
        target, scales = self.target, self.target.scales
        return float(target.terms(x, scales.logs(point), target.precision).energy[0] - scales.density(point[None])[0])


def billiard(fitted: StandardCoordinates, scratch: Scratch) -> ValueOrRef[Billiard] | None:
    """Return the posterior of a quadratic likelihood as a cut Gaussian, if it is one and its ridge is thin."""
    target, prior, count = fitted.target, fitted.target.prior, len(fitted.target.prior.lower)
    if prior.lognormal or not count or not target.is_fixed or fitted.rivals:
        return None
    x, std = target.map.at(fitted.centre).state, np.linalg.norm(fitted.basis[:count].astype(np.float64), axis=1)
    is_near = np.minimum(x[:count] - prior.lower, prior.upper - x[:count]) < NEAR * std
    if not (is_near & (std > THIN * target.map.knees)).any():
        return None
    pinned, turned = _pinned(fitted)
    if pinned.max(initial=0) > MOST_PINNED:
        return None
    plain, axes = replace(target, map=Map(*np.zeros((3, 0)))), fitted.axes @ turned / np.sqrt(1 + pinned)
    return scratch.put(Billiard(plain, x, fitted.best, axes, Table.of(plain, x, fitted.best)))


def _pinned(fitted: StandardCoordinates) -> tuple[Floats, Floats]:
    """Return what a known state says of the Unknowns, over their posterior's precision, and along which axes."""
    if not len(fitted.best):
        return np.zeros(0), np.eye(0)
    scales = fitted.target.scales
    slopes = fitted.axes.T @ scales.expand(fitted.best)[1][:, 1:-1]
    counts = np.concatenate([scaling.counts for scaling in scales.scalings])
    values, vectors = np.linalg.eigh(slopes * counts @ slopes.T / 2)
    return values, vectors


@dataclass(frozen=True, eq=False)
class Bouncing(OneByOne):
    """A position holds the state, and then the Unknowns' coordinates."""

    billiard: ValueOrRef[Billiard]
    duration: float  # of a swing, on average. A quarter turn gives an independent draw where no bound is met.
    is_tuning: bool = False

    def walk(self, start: Floats, key: Sequence[int], count: int, stride: int) -> Stretch:
        game, rng = fetch(self.billiard), np.random.default_rng(key)
        (x, point), table = np.split(start, [len(game.start)]), game.table
        usual = USUAL_BOUNCES * (int(np.isfinite(table.box).sum()) + 5)
        duration, kept, lost = self.duration, [], 0
        for _ in range(count):
            for _ in range(stride):
                if len(point):
                    point = game.walked(x, point, rng)
                    table = Table.of(game.target, x, point)
                velocity, time = table.root @ rng.standard_normal(len(x)), duration * rng.uniform(0.7, 1.3)
                end, left, bounces = _swing(table, x, velocity, time, usual * (2 if self.is_tuning else MOST_BOUNCES))
                if self.is_tuning:
                    duration = min(pi / 2, 2 * duration, (time - left) * usual / max(bounces, 1) or duration / 2)
                # The way back has as many bounces, so refusing a swing for their count keeps the distribution.
                x, lost = (x, lost + 1) if left and not self.is_tuning else (end, lost)
            kept.append(np.append(x, game.target.scales.density.numbers(point)) if len(point) else x)
        return Stretch(np.append(x, point), np.array(kept), lost, duration)


def _swing(table: Table, x: Floats, velocity: Floats, time: float, most: int) -> tuple[Floats, float, int]:
    """Return the state after some time or the `most` bounces, with the time that is left and the count of bounces."""
    sides, which = np.nonzero(np.isfinite(table.box))
    inward = 1.0 - 2 * sides
    floors, away = inward * (table.box[sides, which] - table.mean[which]), x - table.mean
    for bounces in range(most):  # noqa: B007
        height, speed = inward * away[which], inward * velocity[which]
        # The height above the mean is an amplitude times cos(t - phase), and falls through the floor once a turn.
        share = floors / np.sqrt(height**2 + speed**2)
        times = np.where(share > -1, np.arctan2(speed, height) + np.arccos(share.clip(-1, 1)), np.inf)
        first = times.argmin()
        step = min(max(float(times[first]), 0.0), time)
        away, velocity = cos(step) * away + sin(step) * velocity, cos(step) * velocity - sin(step) * away
        if not (time := time - step):
            break
        row = table.covariance[hit := which[first]]
        velocity -= 2 * velocity[hit] / row[hit] * row
    return np.clip(table.mean + away, *table.box), time, bounces


def sample(game: ValueOrRef[Billiard], goal: Goal, name: Callable[[int], str], data: Pass) -> Trace:
    found = fetch(game)
    table, start = found.table, np.append(found.start, found.best)
    key = digest(np.hstack([table.mean, np.diagonal(table.covariance), *table.box, start, *found.axes]))
    checkpoints = data.checkpoints_of("bounces", key, goal.effective_size, goal.most_steps)
    chains = Chains(Bouncing(game, pi / 2, True), np.tile(start, (CHAINS, 1)), data.scratch, checkpoints)
    chains, paths = chains.run([0, 1], WARM_UP, is_warm_up=True)
    paths.discard()
    chains = replace(chains, sampler=Bouncing(game, paths.step_size))
    return converge(chains, goal, ceil(goal.effective_size / CHAINS), name, ADVICE)
