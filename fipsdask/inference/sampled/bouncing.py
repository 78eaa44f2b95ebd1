"""A Gaussian posterior within bounds, sampled by exact Hamiltonian motion (Pakman and Paninski 2014).

The state swings about the Gaussian's mean, x(t) = mean + Re(w exp(it)), and bounces off each bound that it meets. No
step is integrated, so this serves where a smooth prior or precise data leave a ridge too thin for the soft bounds of
`maps`. Elsewhere those are quicker, since every bounce costs time.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import ceil, cos, pi, sin

import numpy as np
from scipy.linalg import solve_triangular

from fipsdask.inference.chains import CHAINS, Chains, Goal, OneByOne, Stretch, Trace, converge
from fipsdask.inference.sampled import mode
from fipsdask.inference.sampled.maps import Map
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
ADVICE = "tighten the widest prior stds."


@dataclass(frozen=True, eq=False)
class Billiard:
    mean: Floats  # of the Gaussian before the cut
    root: Floats
    covariance: Floats
    box: Floats  # a row of lower and one of upper bounds
    start: Floats  # a state well within them


def billiard(fitted: StandardCoordinates, scratch: Scratch) -> ValueOrRef[Billiard] | None:
    """Return the posterior of a quadratic likelihood as a cut Gaussian, if it is one and its ridge is thin."""
    target, prior, count = fitted.target, fitted.target.prior, len(fitted.target.prior.lower)
    if prior.lognormal or len(fitted.best) or not count:
        return None
    x, std = target.map.at(fitted.centre).state, np.linalg.norm(fitted.basis[:count].astype(np.float64), axis=1)
    is_near = np.minimum(x[:count] - prior.lower, prior.upper - x[:count]) < NEAR * std
    if not (is_near & (std > THIN * target.map.knees)).any():
        return None
    plain = replace(target, map=Map(*np.zeros((3, 0))))
    terms = plain.terms(x, fitted.logs, target.precision)
    lower = mode.hessian(plain, x, terms, fitted.logs, target.precision, of_x=True)[1]
    root = solve_triangular(lower, np.eye(len(x)), lower=True, check_finite=False).T
    return scratch.put(Billiard(x - root @ (terms.gradient[0] @ root), root, root @ root.T, prior.box, x))


@dataclass(frozen=True, eq=False)
class Bouncing(OneByOne):
    billiard: ValueOrRef[Billiard]
    duration: float  # of a swing, on average. A quarter turn gives an independent draw where no bound is met.
    is_tuning: bool = False

    def walk(self, start: Floats, key: Sequence[int], count: int, stride: int) -> Stretch:
        table, rng = fetch(self.billiard), np.random.default_rng(key)
        usual = USUAL_BOUNCES * (int(np.isfinite(table.box).sum()) + 5)
        x, duration, kept, lost = start, self.duration, [], 0
        for _ in range(count):
            for _ in range(stride):
                velocity, time = table.root @ rng.standard_normal(len(x)), duration * rng.uniform(0.7, 1.3)
                end, left, bounces = _swing(table, x, velocity, time, usual * (2 if self.is_tuning else MOST_BOUNCES))
                if self.is_tuning:
                    duration = min(pi / 2, 2 * duration, (time - left) * usual / max(bounces, 1) or duration / 2)
                # The way back has as many bounces, so refusing a swing for their count keeps the distribution.
                x, lost = (x, lost + 1) if left and not self.is_tuning else (end, lost)
            kept.append(x)
        return Stretch(x, np.array(kept), lost, duration)


def _swing(table: Billiard, x: Floats, velocity: Floats, time: float, most: int) -> tuple[Floats, float, int]:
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


def sample(table: ValueOrRef[Billiard], goal: Goal, name: Callable[[int], str], data: Pass) -> Trace:
    found = fetch(table)
    key = digest(np.vstack([found.mean, np.diagonal(found.covariance), found.box]))
    checkpoints = data.checkpoints_of("bounces", key, goal.effective_size, goal.most_steps)
    chains = Chains(Bouncing(table, pi / 2, True), np.tile(found.start, (CHAINS, 1)), data.scratch, checkpoints)
    chains, paths = chains.run([0, 1], WARM_UP, is_warm_up=True)
    paths.discard()
    chains = replace(chains, sampler=Bouncing(table, paths.step_size))
    return converge(chains, goal, ceil(goal.effective_size / CHAINS), name, ADVICE)
