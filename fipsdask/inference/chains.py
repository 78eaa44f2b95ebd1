"""The one driver of chains: it runs any sampler as tasks, keeps checkpoints, and stops when the draws can be trusted.

A chain is some walkers that move together: one for a Hamiltonian sampler, and many for an ensemble. Walkers are not
independent, so their paths count as one chain, end to end.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import ceil
from typing import NamedTuple, Protocol, Self

import numpy as np
lazy from arviz_stats.base import array_stats

from fipsdask.errors import SolveError
from fipsdask.linalg.arrays import Floats, ValueOrRef, cut, fetch
from fipsdask.linalg.convergence import Convergence
from fipsdask.runtime import progress
from fipsdask.runtime.scratch import Scratch
from fipsdask.store.checkpoints import Arrays, Checkpoints

CHAINS = 4
# Among thousands of numbers a few exceed 1.01 by chance, so that bound holds for all but one in twenty.
USUAL_R_HAT, MOST_R_HAT, EXCUSED = 1.01, 1.05, 0.05
MOST_DIVERGENT = 0.002  # of the draws
LEAST_DIAGNOSED = 25  # steps of each chain
ROUND_ENTRIES = 2**18  # in the steps of one task, which so takes about as long for any size
DIAGNOSED_AT_ONCE = 250


class Stretch(NamedTuple):
    """Some steps of one chain, as walker x step x number. From `Chains.run`, there is an axis of chains in front."""

    positions: Floats
    values: Floats  # what the positions stand for, and what must converge
    divergences: Floats  # one number for each step, as is the next
    step_sizes: Floats


class Sampler(Protocol):
    """Fit for tasks."""

    def advance(self, start: Floats, key: Sequence[int], count: int, stride: int) -> Stretch:
        """Take `count * stride` steps from walker x coordinate, and keep each `stride`th. The key seeds them."""


@dataclass(frozen=True, eq=False)
class Chains:
    sampler: Sampler
    positions: Floats  # chain x walker x coordinate
    scratch: Scratch
    checkpoints: Checkpoints

    def run(self, key: Sequence[int], count: int, stride: int = 1, is_warm_up: bool = False) -> tuple[Self, Stretch]:
        """Return the chains `count` kept steps on, and those steps. A warm-up adapts as it goes, so it is one task."""
        positions, size, parts = self.positions, self.positions.shape[-1], []
        for number, some in enumerate(
            cut(count, count if is_warm_up else ROUND_ENTRIES // positions[0].size // stride)
        ):
            tasks = [((*key, number, k), start) for k, start in enumerate(positions)]
            common = self.sampler, some.stop - some.start, stride, self.checkpoints
            parts.append(np.array(self.scratch.map("warm up" if is_warm_up else "sample", _advance, tasks, *common)))
            positions = parts[-1][:, :, -1, :size].copy()
        rows = np.concatenate(parts, axis=2)
        stretch = Stretch(rows[..., :size], rows[..., size:-2], rows[..., -2], rows[..., -1])
        return replace(self, positions=positions), stretch


def _advance(
    task: tuple[Sequence[int], Floats], sampler: Sampler, count: int, stride: int, checkpoints: Checkpoints
) -> Floats:
    key, start = task
    name = "-".join(map(str, (*key, count, stride)))
    with np.errstate(all="ignore"):
        return checkpoints.get(name, lambda: np.dstack(sampler.advance(start, key, count, stride)))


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

    values: Floats  # draw x number, chain after chain
    r_hat: Floats
    effective_size: Floats
    divergences: int
    chains: Chains
    goal: Goal

    @property
    def is_smooth(self) -> bool:
        return self.divergences <= MOST_DIVERGENT * len(self.values)

    @property
    def has_converged(self) -> bool:
        agrees = np.mean(~(self.r_hat <= USUAL_R_HAT)) <= EXCUSED and self.r_hat.max() <= MOST_R_HAT
        return bool(self.is_smooth and agrees and self.effective_size.min() >= self.goal.effective_size)

    def __str__(self) -> str:
        least, needed = self.effective_size.min(), self.goal.effective_size
        return f"effective size {least:,.0f} of {needed:,}, R-hat {self.r_hat.max():.3f} ({USUAL_R_HAT} is good)"

    def new_draws(self, seed: int, count: int) -> Floats:
        """Return new draws, chain after chain, spaced so that every effective size is a quarter of `count` or more."""
        lags, each = len(self.values) / self.effective_size, ceil(count / (CHAINS * self.chains.positions.shape[1]))
        stride = ceil(max(lags.max() / 3, np.median(lags) / 1.3))
        chains = self.chains.run([3, seed], 2, ceil(lags.max()))[0]  # away from where other seeds start
        while True:
            stretch = chains.run([4, seed], each, stride)[1]
            if (divergences := int(stretch.divergences.sum())) > max(10 * MOST_DIVERGENT * count * stride, 3):
                raise SolveError(f"{divergences:,} of the new draws diverged. Tighten the widest prior stds.")
            values = _by_chain(stretch.values)
            # The least of many estimates from short chains is low by chance alone.
            if each < LEAST_DIAGNOSED or np.quantile(diagnose(values, chains.scratch)[1], EXCUSED) >= count / 4:
                shares = np.array_split(np.arange(count), CHAINS)
                return np.concatenate([own[: len(share)] for own, share in zip(values, shares, strict=True)])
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
            chains, parts, steps, divergences = tuned(chains), list[Floats](), 0, 0
            while True:
                more = max(min(steps // 2 or first_steps, goal.most_steps - spent), 4)
                chains, stretch = chains.run([2, attempt, steps], more)
                spent, steps, divergences = spent + more, steps + more, divergences + int(stretch.divergences.sum())
                parts.append(stretch.values.copy())
                values = _by_chain(np.concatenate(parts, axis=2))
                r_hat, size = diagnose(values, chains.scratch)
                trace = Trace(values.reshape(-1, values.shape[-1]), r_hat, size, divergences, chains, goal)
                if trace.has_converged:
                    return trace
                progress.report_convergence(str(trace))
                if not trace.is_smooth or spent >= goal.most_steps:
                    break
            if spent >= goal.most_steps:
                break
    finally:
        progress.report_convergence("")
    worst = int(np.nan_to_num(size).argmin())
    diverged = f"{divergences:,} of the last {len(trace.values):,} draws diverged ({MOST_DIVERGENT:.1%} may)."
    remedy = "Raise max_iterations" if trace.is_smooth else f"{diverged} Tighten the widest prior stds"
    raise SolveError(
        f"The chains have not converged in {spent:,} draws each. The effective size of {name(worst)} is "
        f"{size[worst]:,.0f} ({goal.effective_size:,} are needed), and the largest R-hat is {r_hat.max():.3f} "
        f"({USUAL_R_HAT} is good). {remedy}, or {advice}"
    )


def _by_chain(values: Floats) -> Floats:
    return values.reshape(CHAINS, -1, values.shape[-1])


def diagnose(values: Floats, scratch: Scratch) -> tuple[Floats, Floats]:
    """Return the rank-normalized R-hat and the bulk effective size of each number of chain x draw x number."""
    parts = (scratch.share(values[..., some].copy()) for some in cut(values.shape[-1], DIAGNOSED_AT_ONCE))
    r_hat, size = np.hstack(scratch.map("diagnose chains", _diagnose, parts))
    return r_hat, size


def _diagnose(held: ValueOrRef[Floats]) -> Floats:
    values, axes = fetch(held), {"chain_axis": 0, "draw_axis": 1}
    with np.errstate(all="ignore"):
        return np.array([array_stats.rhat(values, **axes), array_stats.ess(values, method="bulk", **axes)])
