"""Chains of mici's No-U-Turn sampler, as tasks, and whether to trust them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import mici
import numpy as np
from arviz_stats.base import array_stats

from fipsdask.linalg.arrays import Floats, ValueOrRef, cut, fetch
from fipsdask.runtime.scratch import Scratch
from fipsdask.solvers.lognormal.transport import StandardCoordinates
from fipsdask.store.memo import Memo

CHAINS = 4
DEEPEST_TREE = 9
ROUND_ENTRIES = 2**18  # in the draws of one task, which so takes about as long for any size
DIAGNOSED_AT_ONCE = 250


@dataclass(frozen=True, eq=False)
class Chains:
    transport: ValueOrRef[StandardCoordinates]
    positions: Floats  # where each chain stands
    variances: Floats  # of the positions
    step: float
    scratch: Scratch
    memo: Memo

    def run(self, key: Sequence[int], count: int, stride: int = 1, acceptance: float | None = None) -> Run:
        """Go on for `count` draws of each chain. With an `acceptance` to aim at, the step is tuned meanwhile."""
        chains, parts = self, []
        for number, some in enumerate(
            cut(count, count if acceptance else ROUND_ENTRIES // len(self.variances) // stride)
        ):
            setting = _Setting(self.variances, self.step, some.stop - some.start, stride, acceptance, self.memo)
            tasks = [((*key, number, k), position) for k, position in enumerate(chains.positions)]
            stage = "sample" if acceptance is None else "warm up"
            parts.append(np.array(self.scratch.map(stage, _walk, tasks, self.transport, setting)))
            chains = replace(chains, positions=parts[-1][:, -1, : len(self.variances)])
        rows, size = np.concatenate(parts, axis=1), len(self.variances)
        chains = replace(chains, step=float(np.median(rows[:, -1, -1])))
        return Run(chains, rows[..., :size], rows[..., size : 2 * size], int(rows[..., -2].sum()))


@dataclass(frozen=True, eq=False)
class Run:
    chains: Chains  # where they ended
    positions: Floats  # chain x draw x coordinate
    values: Floats
    divergences: int


@dataclass(frozen=True, eq=False)
class _Setting:
    variances: Floats
    step: float
    count: int
    stride: int
    acceptance: float | None
    memo: Memo


def _walk(task: tuple[Sequence[int], Floats], transport: StandardCoordinates, setting: _Setting) -> Floats:
    name = "-".join(map(str, (*task[0], setting.count, setting.stride)))
    with np.errstate(all="ignore"):
        return setting.memo.get(name, partial(_rows, *task, transport, setting))


def _rows(key: Sequence[int], position: Floats, transport: StandardCoordinates, setting: _Setting) -> Floats:
    """Return for each draw its position, its values, its divergences, and the step to go on with."""
    rng, state = np.random.default_rng(key), mici.states.ChainState(pos=position.copy(), mom=None, dir=1)
    system = mici.systems.EuclideanMetricSystem(
        lambda at: transport.energy(at)[1], metric=1 / setting.variances, grad_neg_log_dens=transport.energy
    )
    integrator = mici.integrators.LeapfrogIntegrator(system, setting.step)
    nuts = mici.transitions.MultinomialDynamicIntegrationTransition(system, integrator, max_tree_depth=DEEPEST_TREE)
    state.mom, rows = system.sample_momentum(state, rng), np.zeros((setting.count, 2 * len(position) + 2))
    if setting.acceptance is not None:
        adapter = mici.adapters.DualAveragingStepSizeAdapter(
            setting.acceptance, log_step_size_reg_target=np.log(setting.step)
        )
        tuning = adapter.initialize(state, nuts)
    for row in rows:
        for _ in range(setting.stride):
            state.mom = system.sample_momentum(state, rng)
            state, found = nuts.sample(state, rng)
            row[-2] += found["diverging"]
            if setting.acceptance is not None:
                adapter.update(tuning, state, found, nuts)
        row[:-2] = np.append(state.pos, transport.values(state.pos))
    if setting.acceptance is not None:
        adapter.finalize(tuning, state, nuts, rng)
    rows[:, -1] = integrator.step_size
    return rows


def warmed_up(transport: ValueOrRef[StandardCoordinates], count: int, scratch: Scratch, memo: Memo) -> Chains:
    """Start from draws of the Gaussian that fits the peak, and tune the step and the variances, which all share.

    Where other peaks matter, some chains start at those, so that R-hat shows it if they do not pass between them.
    """
    size, rivals = fetch(transport).size, fetch(transport).rivals
    starts = np.random.default_rng(0).standard_normal((CHAINS, size))
    for start, rival in zip(starts[1:], rivals, strict=False):
        start[:] = rival
    chains = Chains(transport, starts, np.ones(size), 0.5 * size**-0.25, scratch, memo)
    run = chains.run([0, 1], count, acceptance=0.8)
    settled = run.positions[:, count // 4 :].reshape(-1, size)
    return replace(run.chains, variances=(len(settled) * settled.var(axis=0) + 10) / (len(settled) + 10))


def diagnose(values: Floats, scratch: Scratch) -> tuple[Floats, Floats]:
    """Return the rank-normalized R-hat and the bulk effective size of each of the last axis."""
    parts = (scratch.share(values[..., some].copy()) for some in cut(values.shape[-1], DIAGNOSED_AT_ONCE))
    r_hat, size = np.hstack(scratch.map("diagnose chains", _diagnose, parts))
    return r_hat, size


def _diagnose(held: ValueOrRef[Floats]) -> Floats:
    values, axes = fetch(held), {"chain_axis": 0, "draw_axis": 1}
    with np.errstate(all="ignore"):
        return np.array([array_stats.rhat(values, **axes), array_stats.ess(values, method="bulk", **axes)])
