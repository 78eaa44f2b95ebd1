"""Gauss-Newton steps. Each is the posterior mean of a linear Gaussian problem, which the usual solvers give."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from fipsdask.errors import InputError, SolveError
from fipsdask.inference.matrix_free import MatrixFreeInference
from fipsdask.inference.nonlinear.landscape import Landscape, Point
from fipsdask.linalg.arrays import EPSILON, Floats
from fipsdask.linalg.covariances import composites
from fipsdask.linalg.covariances.structures import Diagonal
from fipsdask.model.covariances.blockwise import as_model
from fipsdask.model.covariances.correlation import Independent
from fipsdask.model.covariances.covariance import Covariance
from fipsdask.model.inputs import Aligned
from fipsdask.model.operators.nonlinear import Jacobian
from fipsdask.model.operators.operator import Operator
from fipsdask.model.unknown import Flat, Parameters
from fipsdask.model.vector import Vector
from fipsdask.runtime.products import Products
from fipsdask.runtime.scratch import Scratch
from fipsdask.solvers.gaussian.protocol import Solution
from fipsdask.solvers.methods import solver_for
from fipsdask.solvers.planning.choice import project
from fipsdask.solvers.planning.sizes import Sizes
from fipsdask.solvers.statistics.passes import Pass

MOST_CORRECTION = 0.25  # of a step's length. Longer steps leap to other valleys, or out onto plateaus.
LEAST_SHARE = 0.1  # of the gain that the tangent promises, which a step must deliver


@dataclass(frozen=True, eq=False)
class Tangent:
    """The linear problem that touches the nonlinear one at a point."""

    landscape: Landscape
    point: Point
    jacobian: Jacobian  # along the state
    earlier: Floats | float = 0.0  # the `stiffness` of the tangent before

    @classmethod
    def at(cls, landscape: Landscape, point: Point, earlier: Floats | float = 0.0) -> Tangent | None:
        jacobian = landscape.runs.jacobian(landscape.state_of(point.place), point.modeled)
        return None if jacobian is None else cls(landscape, point, jacobian, earlier)

    @property
    def state(self) -> Floats:
        return self.landscape.state_of(self.point.place)

    @cached_property
    def matrix(self) -> Jacobian:
        """The derivatives along the place."""
        if not self.landscape.is_log.any():
            return self.jacobian
        return self.jacobian @ sparse.diags_array(np.where(self.landscape.is_log, self.state, 1.0))

    @cached_property
    def residuals(self) -> Floats:
        return self.landscape.residuals(self.point)

    @cached_property
    def _weights(self) -> Floats:
        return self.landscape.weights(self.point)

    def weighted(self, errors: Floats) -> Floats:
        return self._weights * self.landscape.precision_times(errors)

    @cached_property
    def stiffness(self) -> Floats:
        """What damping is scaled by: the data's curvature along each element. It forgets earlier values slowly."""
        return np.maximum(self.landscape.gamma * self.landscape.runs.column_squares(self.matrix), self.earlier / 4)

    @cached_property
    def scatter(self) -> float:
        """The mean squared residual. Gains are measured against it, so that the stated errors' size does not matter."""
        return float(self.residuals @ self.weighted(self.residuals)) / max(len(self.residuals), 1)

    @cached_property
    def signal(self) -> float:
        """The mean square of the modelled values, in the same units."""
        values = self.landscape.runs.probe.weights * self.point.modeled
        return self.landscape.gamma * float(values @ values) / max(len(values), 1)

    @property
    def rounding(self) -> float:
        """How far rounding in the modelled values blurs the energy."""
        blur = EPSILON * np.linalg.norm(self.point.modeled * self.weighted(self.residuals))
        return float(blur) + EPSILON**2 * self.signal

    @cached_property
    def undamped(self) -> Step | None:
        """The plain Gauss-Newton step, or None if the observations do not determine the flat elements here."""
        try:
            return self.step(0.0)
        except InputError, SolveError:
            if len(self.landscape.inputs.prior_cov.flat):
                return None
            raise

    def step(self, damping: float) -> Step:
        """Return the step whose curvature has `damping` times the stiffness added (Levenberg and Marquardt).

        A group of correlated elements has its whole prior precision raised instead, which needs no inverse of B.
        """
        land, prior = self.landscape, self.landscape.inputs.prior_cov
        ratios = np.zeros(land.groups.max() + 1)
        np.maximum.at(ratios, land.groups, self.stiffness * land.variances)
        raised = 1 + damping * ratios[land.groups]
        mean, spread = (land.mean - self.point.place) / raised, composites.scaled(prior.matrix, raised**-0.5)
        mean[prior.flat], flat = 0.0, [] if damping else prior.blocks_of("flat", prior.space)
        if damping and len(prior.flat):
            variances, seen = np.zeros(len(mean)), prior.flat[self.stiffness[prior.flat] > 1e-250]
            variances[seen] = 1 / (damping * self.stiffness[seen])
            spread = composites.summed([spread, Diagonal(variances)])
        kinds = as_model({block: Flat() if block in flat else Independent() for block in prior.space.blocks}, "prior")
        solution = self._solve(Vector(mean, prior.space), Covariance(spread, prior.space, kinds))
        return Step(self, raised, mean + solution.shift, solution)

    def _solve(self, mean: Vector, spread: Covariance) -> Solution:
        land, plan, rows = self.landscape, self.landscape.data.plan, self.landscape.inputs.obs.space
        noise = Covariance(composites.scaled(land.inputs.obs_cov.matrix, self._weights**-0.5), rows)
        inputs = Aligned(mean, spread, Vector(self.residuals, rows), noise, self._operator, None, Parameters([]))
        scratch = Scratch(land.data.scratch)
        if plan.products is not None:
            return MatrixFreeInference.of(Pass(inputs, plan, scratch), land.gamma, land.convergence).solution
        plan = project(plan.method, Sizes.of(inputs, plan.resources), plan.resources)
        with inputs.naming_faults():
            return solver_for(Pass(inputs, plan, scratch), convergence=land.convergence).solve(land.gamma).solution

    @cached_property
    def _operator(self) -> Operator:
        return self._labelled(self.matrix)

    def _labelled(self, jacobian: Jacobian) -> Operator:
        data = self.landscape.data
        forward = Operator(jacobian, data.inputs.obs.space, data.inputs.prior.space)
        if data.plan.products is None:
            return forward
        return Operator(Products(forward.matrix, data.scratch, may_form=False), forward.rows, forward.cols)

    def as_problem(self) -> Pass:
        """Return the problem with f(x̂) + J(x - x̂) for f(x). Flat elements count from x̂, which keeps their digits."""
        data, state, given = self.landscape.data, self.state, self.landscape.data.inputs
        mean, offset = given.prior.values.copy(), self.point.modeled - self.jacobian @ state
        mean[given.prior_cov.flat] = state[given.prior_cov.flat]
        constant = Vector(offset if given.offset is None else offset + given.offset.values, given.obs.space)
        prior, forward = Vector(mean, given.prior.space), self._labelled(self.jacobian)
        inputs = Aligned(prior, given.prior_cov, given.obs, given.obs_cov, forward, constant, given.parameters)
        return Pass(inputs, data.plan, Scratch(data.scratch))


@dataclass(frozen=True, eq=False)
class Step:
    tangent: Tangent
    raised: Floats  # the factor by which damping raised each element's prior precision
    change: Floats  # of the place, but for bounds
    solution: Solution

    def _end(self, change: Floats, residuals: Floats) -> tuple[Floats, Floats]:
        """Return the place within the bounds and its dual, given the step that is best for some residuals."""
        tangent, land, start = self.tangent, self.tangent.landscape, self.tangent.point
        place, forces = land.within_bounds(start.place + change, self.solution.covariance_times)
        pull = tangent.matrix.T @ tangent.weighted(residuals - tangent.matrix @ (place - start.place))
        return place, land.dual_at(place, start.dual + (pull + forces - start.dual) / self.raised)

    @cached_property
    def end(self) -> Point:
        """Where the step leads, with the tangent's values."""
        place, dual = self._end(self.change, self.tangent.residuals)
        start = self.tangent.point
        return Point(place, dual, start.modeled + self.tangent.matrix @ (place - start.place))

    @cached_property
    def gain(self) -> float:
        """What the tangent promises. Without damping it is half the step's squared length in posterior stds."""
        tangent, start = self.tangent, self.tangent.point
        change = self.end.place - start.place
        seen = tangent.matrix @ change
        weighted = tangent.weighted(seen)
        promised = weighted @ (tangent.residuals - seen / 2) - change @ (start.dual + self.end.dual) / 2
        # The second is never more, but it is a sum of squares, which an inaccurate solve cannot cancel.
        return float(max(promised, (weighted @ seen + abs(change @ (self.end.dual - start.dual))) / 2))

    @np.errstate(all="ignore")
    def take(self) -> Point | None:
        """Return the point that the step reaches, or None if the tangent is no guide that far.

        What the function does beyond the tangent is solved for again. That bends the step along a curved valley.
        """
        tangent, land, start = self.tangent, self.tangent.landscape, self.tangent.point
        reached = land.point(self.end.place, self.end.dual)
        if not np.isfinite(surprise := reached.modeled - self.end.modeled).all():
            return None
        correction = -self.solution.covariance_times((tangent.matrix.T @ tangent.weighted(surprise))[:, None])[:, 0]
        scales = tangent.stiffness + np.divide(1, land.variances, out=0 * self.change, where=land.variances > 0)
        if not scales @ correction**2 <= MOST_CORRECTION**2 * scales @ (reached.place - start.place) ** 2:
            return None
        bent = land.point(*self._end(self.change + correction, tangent.residuals - surprise))
        rise, best = min(((land.rise(start, each), each) for each in (bent, reached)), key=lambda pair: pair[0])
        return best if rise <= -LEAST_SHARE * self.gain else None
