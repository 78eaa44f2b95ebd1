"""The one driver of chains: it runs any sampler as tasks, keeps checkpoints, and stops when the draws can be trusted.

Draws wait in the scratch folder while the chains run, and are diagnosed there, some numbers at a time.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil
from typing import NamedTuple, Protocol, Self

import numpy as np

from fipsdask.errors import SolveError
from fipsdask.linalg.arrays import Floats, Positions, ValueOrRef, cut, fetch
from fipsdask.linalg.convergence import Convergence
from fipsdask.linalg.diagnostics import r_hat_and_effective_size
from fipsdask.runtime import progress
from fipsdask.runtime.scratch import Scratch, discard
from fipsdask.store.checkpoints import Arrays, Checkpoints

CHAINS = 4
# Among thousands of numbers a few exceed 1.01 by chance, so that bound holds for all but one in twenty.
USUAL_R_HAT, MOST_R_HAT, EXCUSED = 1.01, 1.05, 0.05
MOST_DIVERGENT = 0.002  # of the steps
LEAST_DIAGNOSED = 25  # steps of each chain
ROUND_ENTRIES, LEAST_ROUND = 2**18, 16  # in the steps of one task, and the least of those steps
DIAGNOSED_ENTRIES = 2**20  # in one task
MOST_KEPT_ENTRIES = 2**27  # of all draws. Chains that run longer are thinned.


class Stretch(NamedTuple):
    """Some steps of one chain."""

    end: Floats  # the position from which the chain goes on
    values: Floats  # step x number: what the positions stand for, and what must converge
    divergences: int = 0
    step_size: float = 0.0


class Sampler(Protocol):
    """Fit for tasks."""

    def advance(self, starts: Floats, keys: Sequence[Sequence[int]], count: int, stride: int) -> list[Stretch]:
        """Take `count * stride` steps from each row of positions, and keep each `stride`th. Its key seeds a chain."""


class OneByOne(ABC):
    """A sampler whose chains share no work."""

    @abstractmethod
    def walk(self, start: Floats, key: Sequence[int], count: int, stride: int) -> Stretch: ...

    def advance(self, starts: Floats, keys: Sequence[Sequence[int]], count: int, stride: int) -> list[Stretch]:
        return [self.walk(start, key, count, stride) for start, key in zip(starts, keys, strict=True)]


class _Round(NamedTuple):
    held: Sequence[ValueOrRef[Floats]]  # step x number, for each chain
    rows: range  # that are kept of those


@dataclass(frozen=True, eq=False)
class Paths:
    """The values along all the chains. Fit for tasks."""

    rounds: Sequence[_Round] = ()
    width: int = 0
    steps: int = 0  # that each chain took, whether they are kept or not
    divergences: int = 0
    step_size: float = 0.0  # at the end, in the median chain

    @property
    def count(self) -> int:
        """Of the draws of all chains."""
        return CHAINS * sum(len(each.rows) for each in self.rounds)

    def __add__(self, later: Paths) -> Paths:
        steps, divergences = self.steps + later.steps, self.divergences + later.divergences
        return replace(later, rounds=[*self.rounds, *later.rounds], steps=steps, divergences=divergences)

    def thinned(self) -> Paths:
        return replace(self, rounds=[_Round(held, rows[::2]) for held, rows in self.rounds])

    def take(self, numbers: slice = slice(None)) -> Floats:
        """Return some numbers as chain x draw x number."""
        out, first = np.empty((CHAINS, self.count // CHAINS, len(range(self.width)[numbers]))), 0
        for held, rows in self.rounds:
            for chain, values in zip(out, map(fetch, held), strict=True):
                chain[first : first + len(rows)] = values[:: rows.step, numbers]
            first += len(rows)
        return out

    def pick(self, draws: Positions, count: int, numbers: slice = slice(None)) -> Floats:
        """Return some of the first `count` draws as draw x number. They are counted chain after chain."""
        is_wanted = np.arange(self.count // CHAINS) * CHAINS + np.arange(CHAINS)[:, None] < count
        chains, steps = (each[draws] for each in np.nonzero(is_wanted))
        out, first = np.empty((len(steps), len(range(self.width)[numbers]))), 0
        for held, rows in self.rounds:
            is_within = (first <= steps) & (steps < first + len(rows))
            for chain in np.unique(chains[is_within]).tolist():
                own = is_within & (chains == chain)
                out[own] = fetch(held[chain])[:: rows.step, numbers][steps[own] - first]
            first += len(rows)
        return out

    def diagnose(self, scratch: Scratch) -> tuple[Floats, Floats]:
        """Return the rank-normalized R-hat and the bulk effective size of each number."""
        slabs = cut(self.width, max(DIAGNOSED_ENTRIES // self.count, 1))
        r_hat, size = np.hstack(scratch.map("diagnose chains", _diagnose, slabs, self))
        return r_hat, size

    def discard(self) -> None:
        discard(values for each in self.rounds for values in each.held)


def _diagnose(numbers: slice, paths: Paths) -> Floats:
    return r_hat_and_effective_size(paths.take(numbers))


@dataclass(frozen=True, eq=False)
class Chains:
    sampler: Sampler
    positions: Floats  # chain x coordinate
    scratch: Scratch
    checkpoints: Checkpoints
    together: bool = False  # in one task, which pays where a step spends its time in Python rather than in arithmetic

    def run(self, key: Sequence[int], count: int, stride: int = 1, is_warm_up: bool = False) -> tuple[Self, Paths]:
        """Return the chains `count` kept steps on, and those steps. A warm-up adapts as it goes, so it is one task."""
        positions, paths, stage = self.positions, Paths(), "warm up" if is_warm_up else "sample"
        most = count if is_warm_up else ceil(max(ROUND_ENTRIES // positions.shape[1], LEAST_ROUND) / stride)
        for number, some in enumerate(cut(count, most)):
            keys, length = [(*key, number, k) for k in range(CHAINS)], some.stop - some.start
            tasks = [(keys[own], positions[own]) for own in cut(CHAINS, CHAINS if self.together else 1)]
            found = self.scratch.map(
                stage, _advance, tasks, self.sampler, length, stride, self.checkpoints, self.scratch
            )
            heads, held = np.vstack([rows for rows, _ in found]), [values for _, own in found for values in own]
            (widths, divergences, step_sizes), positions = heads[:, :3].T, heads[:, 3:]
            about = int(widths[0]), length * stride, int(divergences.sum()), float(np.median(step_sizes))
            paths += Paths([_Round(held, range(length))], *about)
        return replace(self, positions=positions), paths


def _advance(
    task: tuple[Sequence[Sequence[int]], Floats],
    sampler: Sampler,
    count: int,
    stride: int,
    checkpoints: Checkpoints,
    scratch: Scratch,
) -> tuple[Floats, list[ValueOrRef[Floats]]]:
    """Return each chain's count of values, divergences, step size and end in a row, and each chain's values."""
    keys, starts = task

    def packed() -> Floats:
        with np.errstate(all="ignore"):
            found = sampler.advance(starts, keys, count, stride)
        return np.array([np.hstack([values.shape[1], *rest, end, values.ravel()]) for end, values, *rest in found])

    name = "-".join(map(str, ("stretches", *keys[0], count, stride)))
    heads, rows = np.hsplit(checkpoints.get(name, packed), [3 + starts.shape[1]])
    return heads.copy(), [scratch.put(values.reshape(count, -1)) for values in rows]


@dataclass(frozen=True)
class Goal:
    effective_size: int  # of every number
    most_steps: int  # of each chain

    @classmethod
    def of(cls, usual_size: int, convergence: Convergence, saved: Arrays) -> Goal:
        """A saved posterior keeps its own, so that its chains come out the same."""
        if "effort" in saved:
            return cls(*fetch(saved["effort"]).tolist())
        return cls(convergence.effective_size or usual_size, convergence.max_iterations)

    def to_arrays(self) -> Arrays:
        return {"effort": np.array([self.effective_size, self.most_steps])}


@dataclass(frozen=True, eq=False)
class Trace:
    """The draws so far, how good they are, and the chains at their end."""

    paths: Paths
    r_hat: Floats
    effective_size: Floats
    chains: Chains
    goal: Goal

    @cached_property
    def values(self) -> Floats:
        """Draw x number, chain after chain. `paths.take` gives some numbers without holding all."""
        return self.paths.take().reshape(-1, self.paths.width)

    @property
    def divergences(self) -> int:
        return self.paths.divergences

    @property
    def is_smooth(self) -> bool:
        return self.divergences <= MOST_DIVERGENT * CHAINS * self.paths.steps

    @property
    def has_converged(self) -> bool:
        agrees = np.mean(~(self.r_hat <= USUAL_R_HAT)) <= EXCUSED and self.r_hat.max() <= MOST_R_HAT
        return bool(self.is_smooth and agrees and self.effective_size.min() >= self.goal.effective_size)

    def __str__(self) -> str:
        least, needed = self.effective_size.min(), self.goal.effective_size
        return f"effective size {least:,.0f} of {needed:,}, R-hat {self.r_hat.max():.3f} ({USUAL_R_HAT} is good)"

    def new_draws(self, seed: int, count: int) -> Floats:
        """Return new draws, chain after chain."""
        paths = self.new_paths(seed, count)
        values = paths.pick(slice(None), count)
        paths.discard()
        return values

    def new_paths(self, seed: int, count: int) -> Paths:
        """Return `count` new draws or a few more, spaced so that every effective size is a quarter of that or more."""
        lags, each = CHAINS * self.paths.steps / self.effective_size, ceil(count / CHAINS)
        stride = ceil(max(lags.max() / 3, np.median(lags) / 1.3))
        chains, paths = self.chains.run([3, seed], 2, ceil(lags.max()))  # away from where other seeds start
        while True:
            paths.discard()
            paths = chains.run([4, seed], each, stride)[1]
            if paths.divergences > max(10 * MOST_DIVERGENT * count * stride, 3):
                raise SolveError(f"{paths.divergences:,} of the new draws diverged. Tighten the widest prior stds.")
            # The least of many estimates from short chains is low by chance alone.
            if each < LEAST_DIAGNOSED or np.quantile(paths.diagnose(chains.scratch)[1], EXCUSED) >= count / 4:
                return paths
            if (stride := 2 * stride) * each > self.goal.most_steps + 4 * each * lags.max():
                raise SolveError(
                    f"The chains have stopped mixing, so they give no {count:,} draws. Raise max_iterations."
                )


def converge(
    chains: Chains,
    goal: Goal,
    first_steps: int,
    name: Callable[[int], str],
    advice: str,
    tunings: Sequence[Callable[[Chains], Chains]] = (lambda chains: chains,),
) -> Trace:
    """Return good draws, or raise an error with the `name` of the worst number and the sampler's `advice`.

    Chains run on by half their length at a time. If too many steps diverge, they start again after the next tuning.
    """
    spent = 0
    try:
        for attempt, tuned in enumerate(tunings):
            chains, paths, stride = tuned(chains), Paths(), 1
            while True:
                if paths.count > max(MOST_KEPT_ENTRIES / max(paths.width, 1), 3 * goal.effective_size):
                    paths, stride = paths.thinned(), 2 * stride
                more = max(min(paths.steps // 2 or first_steps, goal.most_steps - spent) // stride, 4)
                chains, later = chains.run([2, attempt, paths.steps], more, stride)
                spent, paths = spent + later.steps, paths + later
                trace = Trace(paths, *paths.diagnose(chains.scratch), chains, goal)
                if trace.has_converged:
                    return trace
                progress.report_convergence(str(trace))
                if not trace.is_smooth or spent >= goal.most_steps:
                    break
            paths.discard()
            if spent >= goal.most_steps:
                break
    finally:
        progress.report_convergence("")
    sizes, steps = trace.effective_size, CHAINS * paths.steps
    worst = int(np.nan_to_num(sizes).argmin())
    diverged = f"{trace.divergences:,} of the last {steps:,} draws diverged ({MOST_DIVERGENT:.1%} may)."
    remedy = "Raise max_iterations" if trace.is_smooth else f"{diverged} Tighten the widest prior stds"
    raise SolveError(
        f"The chains have not converged in {spent:,} draws each. The effective size of {name(worst)} is "
        f"{sizes[worst]:,.0f} ({goal.effective_size:,} are needed), and the largest R-hat is {trace.r_hat.max():.3f} "
        f"({USUAL_R_HAT} is good). {remedy}, or {advice}"
    )
