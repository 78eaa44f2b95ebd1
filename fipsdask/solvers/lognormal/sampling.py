"""Run chains until they can be trusted, within a budget."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil

import numpy as np

from fipsdask.errors import SolveError
from fipsdask.linalg.arrays import Floats, ValueOrRef
from fipsdask.runtime.scratch import Scratch
from fipsdask.solvers.lognormal.chains import CHAINS, Chains, diagnose, warmed_up
from fipsdask.solvers.lognormal.transport import StandardCoordinates
from fipsdask.store.memo import Memo

# Among thousands of numbers a few exceed 1.01 by chance, so that bound holds for all but one in twenty.
USUAL_R_HAT, MOST_R_HAT, EXCUSED = 1.01, 1.05, 0.05
MOST_DIVERGENT = 0.002  # of the draws
ACCEPTANCES = (0.8, 0.95, 0.99)  # to tune the step for: the next is taken if there are divergences
WARM_UP = 60  # draws of each chain, once for the variances and once for each acceptance
LEAST_DIAGNOSED = 25  # draws of each chain


@dataclass(frozen=True, eq=False)
class Sampled:
    values: Floats  # chain x draw x number
    r_hat: Floats
    effective_size: Floats
    divergences: int

    @property
    def count(self) -> int:
        return CHAINS * self.values.shape[1]

    def is_good(self, least_size: int) -> bool:
        agrees = np.mean(~(self.r_hat <= USUAL_R_HAT)) <= EXCUSED and self.r_hat.max() <= MOST_R_HAT
        return bool(agrees and self.effective_size.min() >= least_size)


def sample(
    transport: ValueOrRef[StandardCoordinates],
    least_size: int,
    budget: int,
    name: Callable[[int], str],
    scratch: Scratch,
    memo: Memo,
) -> tuple[Sampled, Chains]:
    """Return good draws and the chains at their end, or raise. The `budget` counts each chain's draws."""
    chains, spent = warmed_up(transport, WARM_UP, scratch, memo), 0
    for level, acceptance in enumerate(ACCEPTANCES):
        chains = chains.run([1, level], WARM_UP, acceptance=acceptance).chains
        values, divergences, more = np.zeros((CHAINS, 0, len(chains.variances))), 0, ceil(least_size / CHAINS)
        while True:
            more = max(min(more, budget - spent), 4)
            run = chains.run([2, level, values.shape[1]], more)
            chains, spent, divergences = run.chains, spent + more, divergences + run.divergences
            values = np.concatenate([values, run.values], axis=1)
            found = Sampled(values, *diagnose(values, scratch), divergences)
            is_smooth = divergences <= MOST_DIVERGENT * found.count
            if is_smooth and found.is_good(least_size):
                return found, chains
            if not is_smooth or spent >= budget:
                break
            more = values.shape[1] // 2
        if spent >= budget:
            break
    worst = int(np.nan_to_num(found.effective_size).argmin())
    remedy = "Raise max_iterations" if is_smooth else "Tighten the widest prior stds"
    raise SolveError(
        f"The chains have not converged in {spent:,} draws each. The effective size of {name(worst)} is "
        f"{found.effective_size[worst]:,.0f} ({least_size:,} are needed), the largest R-hat is {found.r_hat.max():.3f} "
        f"({USUAL_R_HAT} is good), and {found.divergences:,} of the last {found.count:,} draws diverged "
        f"({MOST_DIVERGENT:.1%} may). "
        f"{remedy}, or coarsen the state. A large R-hat can mean that the data lie far out in the prior's tail, "
        "where the posterior has several peaks."
    )


def draw(chains: Chains, earlier: Sampled, seed: int, count: int, budget: int) -> Floats:
    """Return `count` new draws, spaced so that every effective size is a quarter of that or more."""
    lags, each = earlier.count / earlier.effective_size, ceil(count / CHAINS)
    stride = ceil(max(lags.max() / 3, np.median(lags) / 1.3))
    chains = chains.run([3, seed], 2, ceil(lags.max())).chains  # away from where other seeds start
    while True:
        run = chains.run([4, seed], each, stride)
        if run.divergences > max(10 * MOST_DIVERGENT * count * stride, 3):
            raise SolveError(f"{run.divergences:,} of the new draws diverged. Tighten the widest prior stds.")
        # The least of many estimates from short chains is low by chance alone.
        if each < LEAST_DIAGNOSED or np.quantile(diagnose(run.values, chains.scratch)[1], EXCUSED) >= count / 4:
            return run.values.reshape(-1, run.values.shape[-1])[:count]
        if (stride := 2 * stride) * each > budget + 4 * each * lags.max():
            raise SolveError(f"The chains have stopped mixing, so they give no {count:,} draws. Raise max_iterations.")
