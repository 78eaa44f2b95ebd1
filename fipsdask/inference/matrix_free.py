"""The posterior for an H that is a model. Each question is answered by iterating, or from H if that is cheaper."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Self

import numpy as np

from fipsdask.inference.fixed import FixedInference
from fipsdask.inference.gaussians import about
from fipsdask.inference.protocol import Drawer
from fipsdask.linalg.arrays import Floats, Ints, ValueOrRef, as_indices, even_edges, fetch, spans
from fipsdask.linalg.blocks import Block
from fipsdask.linalg.convergence import Convergence
from fipsdask.linalg.sampling import RandomStreams
from fipsdask.model.inputs import Inputs
from fipsdask.model.operators.adjoint import check_adjoint
from fipsdask.model.operators.arranged import arrange
from fipsdask.model.operators.operator import Operator
from fipsdask.runtime.products import Products
from fipsdask.runtime.scratch import Scratch
from fipsdask.solvers.gaussian.iterative.matrix_free import MatrixFreeSolver
from fipsdask.solvers.gaussian.prior import Prior
from fipsdask.solvers.gaussian.protocol import Estimate, Solved, Solver
from fipsdask.solvers.methods import solver_for
from fipsdask.solvers.planning.plan import ProductPlan
from fipsdask.solvers.statistics.passes import Pass
from fipsdask.solvers.statistics.products import ProductPass

TOLERANCE = 1e-6  # by default, since every digit costs runs of the model
# The products that iterating usually takes for a total, for a draw, and for an estimate from random probes.
TOTAL_PRODUCTS, DRAW_PRODUCTS, ESTIMATE_PRODUCTS = 6, 12, 3000


def with_products[Problem: Inputs](problem: Problem, plan: ProductPlan, scratch: Scratch) -> Problem:
    """Return the problem with an H that counts its products, having checked the adjoint, and formed H if planned."""
    forward, given = Products(problem.forward.matrix, scratch, may_form=False), problem.given
    stds, errors = (np.sqrt(np.abs(each.variances.values)) for each in (problem.prior_cov, problem.obs_cov))
    # An element that cannot vary still enters the modelled observations.
    stds, errors = np.where(stds == 0, np.abs(problem.prior.values), stds), np.where(np.isfinite(errors), errors, 1.0)
    forward.precision = check_adjoint(forward.times, forward.transposed_times, stds, errors)
    forward.may_form = plan.instead is not None
    if plan.is_formed:
        forward.form()
    rows = given.spread(np.arange(problem.shape[0]), fill=0)
    whole = Operator(arrange(forward, rows), given.obs.space, problem.prior.space)
    return type(problem)(problem.prior, given.prior_cov, given.obs, given.obs_cov, whole, given.offset, **problem.units)


@dataclass(frozen=True, eq=False)
class MatrixFreeInference(FixedInference):
    data: ProductPass
    exact_solver: Callable[[], Solver] | None  # on the formed H, for all gammas

    @classmethod
    def of(cls, given: Pass, gamma: float, convergence: Convergence) -> Self:
        data, products = ProductPass(given.inputs, given.plan, given.scratch), given.plan.products
        solver = MatrixFreeSolver(data, Prior.of(data), convergence=convergence)
        if products is None or (exact := products.instead) is None:
            return cls(data, gamma, solver, None)
        return cls(data, gamma, solver, cache(lambda: solver_for(Pass(data.inputs, exact, data.scratch), solver.prior)))

    @cached_property
    def _exact(self) -> FixedInference:
        assert self.exact_solver is not None
        solver = self.exact_solver()
        return FixedInference(solver.data, self.gamma, solver)

    def _cheaper(self, products: float) -> Solved:
        """Return what answers a question for which iterating would take about so many products."""
        return self._exact._solved if self.exact_solver and self.data.forward.expect(products) else self._solved

    @cached_property
    def variances(self) -> Estimate:
        return self._cheaper(ESTIMATE_PRODUCTS).variances()

    def spreads(self, weights: Block) -> Floats:
        return self._cheaper(TOTAL_PRODUCTS * weights.height).spreads(weights)

    @cached_property
    def dofs(self) -> Estimate:
        return self._cheaper(ESTIMATE_PRODUCTS).dofs()

    @cached_property
    def log_evidence(self) -> Estimate:
        return self._evidence(self._cheaper(ESTIMATE_PRODUCTS))

    @property
    def holdout(self) -> FixedInference:  # type: ignore[override]
        self.data.forward.form()
        return self._exact if self.exact_solver else self

    def draws(self, seed: int, count: int) -> tuple[Drawer, Floats]:
        """Draws that take products are made at once and kept, since lazy ones would pay again for every use.

        The method depends on the count alone, so that a seed gives the same draws whatever was asked before.
        """
        if self.exact_solver and DRAW_PRODUCTS * count >= min(self.data.inputs.shape):
            self.data.forward.form()
            return self._exact.draws(seed, count)
        edges, sampler = even_edges(count, self.data.plan.panel), self._solved.sampler()
        panels = [self.scratch.put(sampler(RandomStreams(seed, some))) for some in spans(edges)]
        return partial(about, self.mean, partial(_kept, panels, np.array(edges))), np.zeros((count, 0))


def _kept(panels: list[ValueOrRef[Floats]], edges: Ints, noise: RandomStreams) -> Floats:
    wanted = as_indices(noise.draws)
    panel_of = np.searchsorted(edges, wanted, "right") - 1
    return np.hstack([fetch(panels[k])[:, wanted[panel_of == k] - edges[k]] for k in np.unique(panel_of)])
