"""mici's No-U-Turn sampler, and its warm-up."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import ceil

import numpy as np
lazy import mici

from fipsdask.inference.chains import CHAINS, Chains, Goal, Stretch, Trace, converge
from fipsdask.inference.sampled.protocol import Coordinates
from fipsdask.linalg.arrays import Floats, ValueOrRef, fetch
from fipsdask.solvers.statistics.passes import Pass
from fipsdask.store.arrays import digest

DEEPEST_TREE = 9
ACCEPTANCES = (0.8, 0.95, 0.99)  # to tune the step for: the next is taken if there are divergences
WARM_UP = 60  # draws of each chain, once for the variances and once for each acceptance
ADVICE = (
    "coarsen the state. A large R-hat can mean that the data lie far out in the prior's tail, where the posterior has "
    "several peaks."
)


@dataclass(frozen=True, eq=False)
class NoUTurn:
    coordinates: ValueOrRef[Coordinates]
    variances: Floats  # of the positions
    step_size: float
    acceptance: float | None = None  # to aim at, while the step is tuned

    def advance(self, start: Floats, key: Sequence[int], count: int, stride: int) -> Stretch:
        coordinates, rng = fetch(self.coordinates), np.random.default_rng(key)
        system = mici.systems.EuclideanMetricSystem(
            lambda at: coordinates.energy(at)[1], metric=1 / self.variances, grad_neg_log_dens=coordinates.energy
        )
        integrator = mici.integrators.LeapfrogIntegrator(system, self.step_size)
        nuts = mici.transitions.MultinomialDynamicIntegrationTransition(system, integrator, max_tree_depth=DEEPEST_TREE)
        state = mici.states.ChainState(pos=start[0].copy(), mom=None, dir=1)
        state.mom, positions, divergences = system.sample_momentum(state, rng), [], np.zeros((1, count))
        if self.acceptance is not None:
            adapter = mici.adapters.DualAveragingStepSizeAdapter(
                self.acceptance, log_step_size_reg_target=np.log(self.step_size)
            )
            tuning = adapter.initialize(state, nuts)
        for k in range(count):
            for _ in range(stride):
                state.mom = system.sample_momentum(state, rng)
                state, found = nuts.sample(state, rng)
                divergences[0, k] += found["diverging"]
                if self.acceptance is not None:
                    adapter.update(tuning, state, found, nuts)
            positions.append(state.pos.copy())
        if self.acceptance is not None:
            adapter.finalize(tuning, state, nuts, rng)
        values = np.array([[coordinates.values(position) for position in positions]])
        return Stretch(np.array([positions]), values, divergences, np.full((1, count), integrator.step_size))


def sample(coordinates: ValueOrRef[Coordinates], goal: Goal, name: Callable[[int], str], data: Pass) -> Trace:
    """Start from draws of the Gaussian that fits the peak, tune the variances and the step, and run to the goal.

    Where other peaks matter, some chains start at those, so that R-hat shows it if they do not pass between them.
    """
    size, rivals = fetch(coordinates).size, fetch(coordinates).rivals
    starts = np.random.default_rng(0).standard_normal((CHAINS, 1, size))
    for start, rival in zip(starts[1:], rivals, strict=False):
        start[:] = rival
    key = data.scratch.call("probe density", fingerprint, coordinates)
    checkpoints = data.checkpoints_of("chains", key, goal.effective_size, goal.most_steps)
    sampler = NoUTurn(coordinates, np.ones(size), 0.5 * size**-0.25, ACCEPTANCES[0])
    chains, stretch = Chains(sampler, starts, data.scratch, checkpoints).run([0, 1], WARM_UP, is_warm_up=True)
    settled = stretch.positions[:, :, WARM_UP // 4 :].reshape(-1, size)
    variances = (len(settled) * settled.var(axis=0) + 10) / (len(settled) + 10)
    sampler = NoUTurn(coordinates, variances, float(np.median(stretch.step_sizes[..., -1])))

    def tuned(attempt: int, chains: Chains) -> Chains:
        nonlocal sampler
        tuning = replace(chains, sampler=replace(sampler, acceptance=ACCEPTANCES[attempt]))
        chains, stretch = tuning.run([1, attempt], WARM_UP, is_warm_up=True)
        sampler = replace(sampler, step_size=float(np.median(stretch.step_sizes[..., -1])))
        return replace(chains, sampler=sampler)

    tunings = [partial(tuned, attempt) for attempt in range(len(ACCEPTANCES))]
    return converge(chains, goal, ceil(goal.effective_size / CHAINS), name, ADVICE, tunings)


def fingerprint(coordinates: Coordinates) -> str:
    """Return what changes if chains would: with gamma, or the shapes of the Unknowns' priors, for instance."""
    position = np.sin(1 + np.arange(coordinates.size))
    with np.errstate(all="ignore"):
        return digest(np.hstack([coordinates.values(position), *coordinates.energy(position)]))
