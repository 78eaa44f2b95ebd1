"""The Laplace approximation: the posterior of the linear problem that touches the nonlinear one at its peak."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter

import numpy as np

from fipsdask.errors import SolveError
from fipsdask.inference.nonlinear.landscape import Point
from fipsdask.inference.nonlinear.search import find_peak, first_tangent, peak_near, starting_landscape, state_mode
from fipsdask.inference.nonlinear.steps import Tangent
from fipsdask.inference.protocol import LAPLACE, Drawer, Inference
from fipsdask.linalg.arrays import Floats
from fipsdask.linalg.blocks import Block
from fipsdask.linalg.convergence import Convergence
from fipsdask.linalg.sampling import RandomStreams
from fipsdask.solvers.statistics.passes import Pass
from fipsdask.store.checkpoints import Arrays

logger = logging.getLogger(__name__)

MOST_ROUNDS = 50  # of finding the peak and the Unknowns in turn
SETTLED = 0.01  # the mean square of the last round's move, in posterior stds
CHECKED_DRAWS = 32
MOST_NONLINEARITY = 0.5  # beyond which a warning is logged


def _of_linear(name: str) -> property:
    return property(attrgetter(f"linear.{name}"))


@dataclass(frozen=True, eq=False)
class LaplaceInference(Inference):
    """Only the function is approximated. Unknowns, and priors and errors that are not Gaussian, are treated exactly."""

    convergence: Convergence
    infer: Callable[[Pass, float, Convergence], Inference]  # gives a linear problem's inference

    @cached_property
    def _found(self) -> tuple[Inference, Tangent, Tangent]:
        """The linear problem's inference, its tangent, and the peak at the medians of its Unknowns."""
        data = self.data
        tangent = find_peak(first_tangent(starting_landscape(data, self.gamma, self.convergence))).tangent
        for _ in range(MOST_ROUNDS):
            linear = self.infer(tangent.as_problem(), self.gamma, self.convergence)
            if not data.inputs.parameters:
                return linear, tangent, tangent
            landscape = replace(tangent.landscape, numbers=linear.unknowns["q0.5"].to_numpy())
            peak = peak_near(landscape, tangent.state, tangent.point.dual).tangent
            seen = peak.matrix @ (peak.point.place - tangent.point.place)
            if seen @ peak.weighted(seen) <= SETTLED * min(data.inputs.shape):
                return linear, tangent, peak
            tangent = peak
        raise SolveError(
            f"The mode and the Unknowns did not settle in {MOST_ROUNDS} rounds, so the posterior is far from Gaussian. "
            "Sample it, or give the Unknowns tighter priors."
        )

    @property
    def approximation(self) -> str:
        return LAPLACE

    @property
    def linear(self) -> Inference:
        return self._found[0]

    @cached_property
    def nonlinearity(self) -> float:
        """The std, over draws, of the log of the true density over the approximate one."""
        linear, tangent, peak = self._found
        drawer, unknowns = linear.draws(0, CHECKED_DRAWS)
        noise = RandomStreams(0, slice(0, CHECKED_DRAWS), unknowns)
        states = linear.scratch.call("check linearity", drawer, noise).T
        straight = tangent.point.modeled + (tangent.jacobian @ (states - tangent.state).T).T
        land, place, dual = peak.landscape, peak.point.place, peak.point.dual
        pairs = zip(straight, land.runs.modeled(states), strict=True)
        rises = [land.rise(Point(place, dual, approximate), Point(place, dual, true)) for approximate, true in pairs]
        with np.errstate(over="ignore"):
            return float(np.std(rises, ddof=1)) if np.isfinite(rises).all() else np.inf

    @cached_property
    def mean(self) -> Floats:
        """Whoever solves asks for this, and so learns whether to trust it."""
        if self.nonlinearity > MOST_NONLINEARITY:
            logger.warning(
                "The model is not close to linear over the posterior: its nonlinearity is %.2g, and below %g is good. "
                "The mode is right, but the Laplace mean, stds and draws may be far off. Solve with sample=True.",
                self.nonlinearity,
                MOST_NONLINEARITY,
            )
        is_gaussian = not self.data.inputs.parameters and not self.is_sampled
        return self._found[1].state if is_gaussian else self.linear.mean

    @property
    def shift(self) -> Floats:
        return self.mean - self.data.inputs.prior.values

    def mode(self, mean: Floats) -> Floats:
        return state_mode(self._found[2])

    def median(self, mean: Floats) -> Floats | None:
        return self.linear.median(mean)

    def spreads(self, weights: Block) -> Floats:
        return self.linear.spreads(weights)

    def ranks(self, weights: Block, totals: Floats, numbers: Floats) -> Floats:
        return self.linear.ranks(weights, totals, numbers)

    def draws(self, seed: int, count: int) -> tuple[Drawer, Floats]:
        return self.linear.draws(seed, count)

    def to_arrays(self) -> Arrays:
        return {}

    is_sampled = _of_linear("is_sampled")
    covariance = _of_linear("covariance")
    variances = _of_linear("variances")
    misfit = _of_linear("misfit")
    unknowns = _of_linear("unknowns")
    chains = _of_linear("chains")
    scratch = _of_linear("scratch")
    rows = _of_linear("rows")
    log_evidence = _of_linear("log_evidence")
    best_evidence = _of_linear("best_evidence")
    dofs = _of_linear("dofs")
    kernel = _of_linear("kernel")
    holdout = _of_linear("holdout")
    samples = _of_linear("samples")
