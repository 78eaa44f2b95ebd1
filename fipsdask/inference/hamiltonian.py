"""The Hamiltonian sampler that every inference shares, and its warm-up."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import ceil, exp, log, sqrt
from typing import Any, Protocol

import numpy as np

from fipsdask.inference.chains import CHAINS, Chains, Goal, Paths, Stretch, Trace, converge
from fipsdask.linalg.arrays import Floats, ValueOrRef, cut, fetch
from fipsdask.linalg.trajectories import Asking, Point, Trajectory, answer
from fipsdask.runtime.scratch import Scratch
from fipsdask.solvers.statistics.passes import Pass
from fipsdask.store.arrays import digest
from fipsdask.store.checkpoints import NO_CHECKPOINTS

ACCEPTANCES = (0.8, 0.95, 0.99)  # to tune the step for: the next is taken if there are divergences
WARM_UP = 60  # draws of each chain, once for the variances and once for each acceptance
TRIAL = 20  # draws of each chain, by which coordinates are compared
# What is tuned is rounded to this. Tuning would otherwise magnify the last bits of the statistics, which
# differ between clusters, until the draws had nothing in common.
GRAIN = 1 / 128
LONGEST_STEP = 1.4  # in radians of the rotation
# A quarter turn gives an independent draw, while a whole trajectory ends near the opposite side, where squares are as
# before. So where steps are at least this long, that share of the trajectories are single steps.
QUARTER_TURN, SINGLE_SHARE = 0.9, 0.8
JITTER = 0.15  # of the step, so that no direction keeps turning full circle
MEASURED_AT_ONCE = 2000  # coordinates of a warm-up
VALUES_AT_ONCE = 2**15  # of the positions that are turned into values

type Jump = Callable[[Floats, np.random.Generator], tuple[Floats, float]]
"""Proposes a position, with the log of the chance of the way back over that of the way there. It is fit for tasks."""


class Coordinates(Protocol):
    """The posterior, in positions without bounds that are roughly standard normal. Fit for tasks."""

    @property
    def size(self) -> int: ...

    @property
    def rivals(self) -> tuple[Floats, ...]:
        """The positions of other peaks that matter."""

    def energy(self, positions: Floats, /) -> tuple[Floats, Any]:
        """Return the gradient and the value of the negative log density, at each row of positions."""

    def values(self, positions: Floats, /) -> Floats:
        """Return the free elements, and then the Unknowns, at each row of positions."""


@dataclass
class _Tuning:
    """Dual averaging of the log of the step size, with the constants of Hoffman and Gelman (2014)."""

    acceptance: float
    centre: float
    count: int = 0
    shortfall: float = 0.0
    average: float = 0.0

    def next_step(self, accepted: float) -> float:
        self.count += 1
        self.shortfall += (self.acceptance - accepted - self.shortfall) / (self.count + 10)
        tried = GRAIN * round((self.centre - sqrt(self.count) / 0.05 * self.shortfall) / GRAIN)
        tried = min(tried, log(LONGEST_STEP))
        self.average += (tried - self.average) * self.count**-0.75
        return exp(tried)


@dataclass(frozen=True, eq=False)
class NoUTurn:
    coordinates: ValueOrRef[Coordinates]
    centre: Floats  # of the positions, as are the stds
    stds: Floats
    step_size: float
    acceptance: float | None = None  # to aim at in a warm-up, whose values are the positions and then the gradients
    jump: Jump | None = None  # proposed before each trajectory, once the warm-up is over

    def advance(self, starts: Floats, keys: Sequence[Sequence[int]], count: int, stride: int) -> list[Stretch]:
        coordinates = fetch(self.coordinates)

        def energy(scaled: Floats) -> tuple[Floats, Floats]:
            gradients, values = coordinates.energy(self.centre + self.stds * scaled)
            return self.stds * gradients, values

        chains = zip(starts, map(np.random.default_rng, keys), strict=True)
        found = answer([self._walk(start, rng, count, stride, not coordinates.rivals) for start, rng in chains], energy)
        if self.acceptance is not None:
            return found
        runs = cut(count, max(VALUES_AT_ONCE // len(self.centre), 1))
        return [
            each._replace(values=np.vstack([coordinates.values(each.values[some]) for some in runs])) for each in found
        ]

    def _walk(
        self, position: Floats, rng: np.random.Generator, count: int, stride: int, rotates: bool
    ) -> Asking[Stretch]:
        """Return positions as the values. Steps do not rotate about the centre if rival peaks lie far from it."""
        step_size, kept, divergences = self.step_size, [], 0
        tuning = None if self.acceptance is None else _Tuning(self.acceptance, log(step_size))
        point = yield from self._point_at(position)
        for _ in range(count):
            for _ in range(stride):
                if self.jump and not tuning:
                    proposed, log_odds = self.jump(position, rng)
                    other = yield from self._point_at(proposed)
                    point = other if other.energy - point.energy - log_odds < rng.exponential() else point
                trajectory = Trajectory(step_size * (1 + rng.uniform(-JITTER, JITTER)), rotates, rng)
                is_single = rotates and not tuning and step_size >= QUARTER_TURN and rng.random() < SINGLE_SHARE
                point = yield from trajectory.choose(point, 1) if is_single else trajectory.choose(point)
                position, divergences = self.centre + self.stds * point.position, divergences + trajectory.has_diverged
                if tuning:
                    step_size = tuning.next_step(trajectory.acceptance)
            kept.append(np.append(position, point.gradient / self.stds) if tuning else position)
        return Stretch(position, np.array(kept), divergences, exp(tuning.average) if tuning else step_size)

    def _point_at(self, position: Floats) -> Asking[Point]:
        scaled = (position - self.centre) / self.stds
        return Point(scaled, *(yield scaled))


def sample(
    coordinates: ValueOrRef[Coordinates],
    goal: Goal,
    name: Callable[[int], str],
    data: Pass,
    advice: str,
    jump: Jump | None = None,
    together: bool = False,
) -> Trace:
    """Start from draws of the Gaussian that fits the peak, tune the variances and the step, and run to the goal.

    Where other peaks matter, some chains start at those, so that R-hat shows it if `jump` does not take them across.
    `together` is as for `Chains`.
    """
    size, rivals = fetch(coordinates).size, fetch(coordinates).rivals
    starts = np.random.default_rng(0).standard_normal((CHAINS, size))
    for start, rival in zip(starts[1:], rivals, strict=False):
        start[:] = rival
    key = data.scratch.call("probe density", fingerprint, coordinates)
    checkpoints = data.checkpoints_of("chains", key, goal.effective_size, goal.most_steps, together)
    sampler = NoUTurn(coordinates, np.zeros(size), np.ones(size), 0.5 * size**-0.25, ACCEPTANCES[0], jump)
    chains, paths = Chains(sampler, starts, data.scratch, checkpoints, together).run([0, 1], WARM_UP, is_warm_up=True)
    centre, stds = np.hstack([_fitted(paths, some, bool(rivals)) for some in cut(size, MEASURED_AT_ONCE)])
    sampler = NoUTurn(coordinates, centre, stds, paths.step_size, jump=jump)
    paths.discard()

    def tuned(attempt: int, chains: Chains) -> Chains:
        nonlocal sampler
        tuning = replace(chains, sampler=replace(sampler, acceptance=ACCEPTANCES[attempt]))
        chains, paths = tuning.run([1, attempt], WARM_UP, is_warm_up=True)
        paths.discard()
        sampler = replace(sampler, step_size=paths.step_size)
        return replace(chains, sampler=sampler)

    tunings = [partial(tuned, attempt) for attempt in range(len(ACCEPTANCES))]
    return converge(chains, goal, ceil(goal.effective_size / CHAINS), name, advice, tunings)


def trial_step(coordinates: ValueOrRef[Coordinates], scratch: Scratch) -> float:
    """Return the step that a few draws of a small problem allow. It is long if the coordinates fit well."""
    size = fetch(coordinates).size
    starts = np.random.default_rng(0).standard_normal((CHAINS, size))
    sampler = NoUTurn(coordinates, np.zeros(size), np.ones(size), 0.5 * size**-0.25, ACCEPTANCES[0])
    paths = Chains(sampler, starts, scratch, NO_CHECKPOINTS, together=True).run([0, 0], TRIAL, is_warm_up=True)[1]
    paths.discard()
    return paths.step_size


def _fitted(warm_up: Paths, some: slice, has_rivals: bool) -> Floats:
    """Return a row of the centres of some coordinates and one of their stds, within a peak.

    Matching the gradients as well as the positions leaves no sampling error where a coordinate is Gaussian.
    """
    size, axes = warm_up.width // 2, 1 if has_rivals else (0, 1)
    positions = warm_up.take(some)[:, WARM_UP // 4 :]
    gradients = warm_up.take(slice(size + some.start, size + some.stop))[:, WARM_UP // 4 :]
    with np.errstate(all="ignore"):
        spread, steepness = (each.var(axis=axes, keepdims=True).mean(axis=(0, 1)) for each in (positions, gradients))
        logs = np.nan_to_num(np.log(spread / steepness) / 4, posinf=0, neginf=0)
    stds = np.exp(GRAIN * np.round(logs / GRAIN))
    centres = np.nan_to_num(positions.mean(axis=(0, 1)) / stds - stds * gradients.mean(axis=(0, 1)))
    return np.array([stds * GRAIN * np.round(centres / GRAIN), stds])


def fingerprint(coordinates: Coordinates) -> str:
    """Return what changes if chains would: with gamma, or the shapes of the Unknowns' priors, for instance."""
    position = np.sin(1 + np.arange(coordinates.size))[None]
    with np.errstate(all="ignore"):
        return digest(np.column_stack([coordinates.values(position), *coordinates.energy(position)]))
