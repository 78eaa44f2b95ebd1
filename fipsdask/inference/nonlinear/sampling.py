"""Exact draws for a nonlinear model: what the chains run, where they look for peaks, and whether that is affordable."""

import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fipsdask.errors import PlanError, SolveError
from fipsdask.inference.chains import CHAINS
from fipsdask.inference.nonlinear.runs import Probe
from fipsdask.inference.nonlinear.search import find_peak, first_tangent, peak_near, starting_landscape, state_mode
from fipsdask.inference.nonlinear.steps import Tangent
from fipsdask.inference.sampled.forward import Forward
from fipsdask.inference.sampled.row_model import RowModel
from fipsdask.linalg.arrays import Floats
from fipsdask.linalg.convergence import Convergence
from fipsdask.linalg.differences import FIRST_STEP
from fipsdask.model.operators.nonlinear import Jacobian
from fipsdask.solvers.planning.plan import duration
from fipsdask.solvers.statistics.passes import Pass

EFFECTIVE_SIZE = 1000  # by default: fewer than for a linear model, since each draw costs runs
SCATTERED_STARTS = 8  # drawn from the prior, to find other peaks
LONGEST_SAMPLING = 3600.0  # seconds, unless the user insists
LEAST_RISE = 1e-6  # between peaks that count as different
ADVICE = (
    "pass sample=False for the mode and the Laplace approximation. Chains are slow along a sharply curved ridge, which "
    "other variables may straighten, and diverge where the function fails, which Bounded can rule out."
)


@dataclass(frozen=True, eq=False)
class Differentiated:
    """The function as chains run it. Rough derivatives only slow them: each move is judged by the function itself."""

    probe: Probe
    steps: Floats  # of the differences

    def at(self, state: Floats) -> tuple[Floats, Jacobian]:
        modeled = self.probe(state)
        return modeled, _Derivatives(self, state, modeled)

    def jacobian(self, state: Floats, modeled: Floats) -> Jacobian:
        probe, (lower, upper) = self.probe, self.probe.bounds
        out = np.zeros((len(state), len(modeled)))
        if not np.isfinite(modeled).all():
            return out.T
        if probe.function.has_jacobian:
            found = probe.function.attempt_jacobian(state)
            return out.T if found is None else found
        moved = state + np.minimum(self.steps, 1e-3 * np.minimum(state - lower, upper - state))
        for k in np.flatnonzero((moved > state) & (probe.stds > 0)):
            beside = state.copy()
            beside[k] = moved[k]
            out[k] = (probe.function.attempt(beside) - modeled) / (moved[k] - state[k])
        return np.where(np.isfinite(out), out, 0.0).T


@dataclass(frozen=True, eq=False)
class _Derivatives:
    """A Jacobian that costs nothing unless it is used."""

    model: Differentiated
    state: Floats
    modeled: Floats

    @cached_property
    def _matrix(self) -> Jacobian:
        with np.errstate(all="ignore"):
            return self.model.jacobian(self.state, self.modeled)

    def __matmul__(self, panel: Floats) -> Floats:
        return np.asarray(self._matrix @ panel)

    @property
    def T(self) -> Jacobian:
        return self._matrix.T


class NonlinearModel(RowModel):
    advice = ADVICE

    def __init__(self, data: Pass, gamma: float, convergence: Convergence) -> None:
        super().__init__(data, {})
        self._landscape = starting_landscape(data, gamma, convergence)

    @cached_property
    def _scattered(self) -> list[Floats]:
        """States across the prior, as if its elements were independent. Flat ones stay at their first guess."""
        land = self._landscape
        if not land.variances.any():
            return []
        normals = np.random.default_rng(0).standard_normal((SCATTERED_STARTS // 2, len(land.mean)))
        places = land.mean + np.sqrt(land.variances) * np.vstack([normals, -normals])
        return [land.state_of(np.clip(place, *land.inputs.prior_cov.bounds)) for place in places]

    @cached_property
    def _peak(self) -> Tangent:
        """A peak to start from. If the first guess leads to none, as from a saddle, the scattered ones are tried."""
        try:
            return find_peak(first_tangent(self._landscape)).tangent
        except SolveError:
            for state in self._scattered:
                with suppress(SolveError):
                    return peak_near(self._landscape, state).tangent
            raise

    def forward(self) -> Forward:
        sizes, runs = self._landscape.runs.probe.sizes(self._peak.state), self._landscape.runs
        # One-sided differences want shorter steps than the central ones that suited the peak.
        return Differentiated(runs.probe, np.where(runs.steps > 0, runs.steps, FIRST_STEP * sizes) / 8)

    @cached_property
    def linear(self) -> Pass:
        return self._peak.as_problem()

    @property
    def is_light(self) -> bool:
        """One process runs the function one call at a time, so chains gain nothing there from tasks of their own."""
        return self.data.plan.resources.workers == 1

    def check_flat(self) -> None:
        """The search for a peak has done so."""

    def guesses(self, gamma: float) -> list[Floats]:
        is_flat = np.isinf(self._landscape.runs.probe.stds)
        others = [np.where(is_flat, self._peak.state, state) for state in self._scattered]
        return [state[self.free] for state in (self._peak.state, *others)]

    def mode(self, gamma: float, start: Floats, numbers: Floats) -> Floats:
        """Return the highest of the peaks that the first one, the mean and the scattered starts lead to."""
        land = replace(self._landscape, gamma=gamma, numbers=numbers)
        best, mean = peak_near(land, self._peak.state, self._peak.point.dual).tangent, land.inputs.prior.values.copy()
        mean[self.free] = start
        for state in (mean, *self._scattered):
            with suppress(SolveError):
                other = peak_near(land, state).tangent
                best = other if land.rise(best.point, other.point) < -LEAST_RISE else best
        return state_mode(best)[self.free]


def check_affordable(data: Pass) -> None:
    """Refuse chains that would spend too long in the model, to judge by one run of it."""
    counts, land = data.plan.runs, starting_landscape(data, 1.0, Convergence())
    assert counts is not None
    state = land.state_of(land.near(data.inputs.prior.values)[0])
    each = data.scratch.call("time model", _seconds, land.runs.probe, state)
    seconds = counts.in_chains * each / min(data.plan.resources.slots, CHAINS)
    if seconds > LONGEST_SAMPLING:
        cheaper = "" if counts.jacobians else " A jacobian would spare all but one run in each step."
        raise PlanError(
            f"Exact draws would take about {counts.in_chains:,} runs of the model, or {duration(seconds)} at "
            f"{each:.2g} s each. Pass sample=False to stop at the mode and the Laplace approximation, in about "
            f"{counts.to_mode:,} runs, or sample=True to draw anyway.{cheaper}"
        )


def _seconds(probe: Probe, state: Floats) -> float:
    """Return the time of a run with any Jacobian. The first may load or compile something, so it is timed again."""
    times: list[float] = []
    while len(times) < 3 and sum(times) < 60:
        began = time.perf_counter()
        probe(state)
        if probe.function.has_jacobian:
            probe.function.attempt_jacobian(state)
        times.append(time.perf_counter() - began)
    return min(times)
