"""What was solved and how, on which the other members of a Posterior build."""

from functools import cached_property

import pandas as pd

from fipsdask.errors import NotGaussianError
from fipsdask.inference.nonlinear.laplace import LaplaceInference
from fipsdask.inference.protocol import Inference
from fipsdask.linalg.arrays import Floats
from fipsdask.linalg.blocks import Block
from fipsdask.model.operators import matrices
from fipsdask.model.operators.operator import Operator, aggregation
from fipsdask.model.space import Space
from fipsdask.model.vector import Vector
from fipsdask.problem import Problem
from fipsdask.runtime.products import Products
from fipsdask.solvers.planning.plan import Plan

_CHECK_INSTEAD = "Use uncertainty(W) for what the data add, and check(...) for how well the model fits."


class Basics:
    """A problem with its inference and its mean."""

    def __init__(
        self, problem: Problem, inference: Inference, mean: Floats | None = None, is_confirmed: bool = True
    ) -> None:
        self.problem, self.inference, self.gamma, self._mean = problem, inference, inference.gamma, mean
        self._is_confirmed = is_confirmed  # unless an earlier version saved the mean, and it could not be checked

    def _offered[T](self, capability: T | None, member: str, advice: str = _CHECK_INSTEAD) -> T:
        """Return a capability of the inference, or say that it lacks it."""
        if capability is None:
            why = "this one is sampled" if self.is_sampled else "this one is a mixture over its Unknowns"
            raise NotGaussianError(f"Only a Gaussian posterior has {member}, and {why}. {advice}")
        return capability

    @cached_property
    def mean(self) -> Vector:
        """The posterior mean x̂, as a Vector. It is the estimate that adds up to totals.

        Examples
        --------
        >>> posterior.mean["flux"].round(2).to_dict()
        {'north': 11.97, 'south': 9.57}
        """
        return Vector(self.inference.mean if self._mean is None else self._mean, self.space)

    @property
    def space(self) -> Space:
        """The labels of the state.

        Examples
        --------
        >>> posterior.space
        Space(flux: 2 by region)
        """
        return self.problem.prior.space

    @property
    def plan(self) -> Plan:
        """The `Plan` by which the problem was solved.

        Examples
        --------
        >>> posterior.plan.passes
        1
        """
        return self.inference.data.plan

    @property
    def method(self) -> str:
        """The name of the method that solved the problem.

        Examples
        --------
        >>> posterior.method
        'state'
        """
        return self.plan.method

    @property
    def products(self) -> int:
        """How many products with a matrix-free H or its adjoint this solve has taken so far, or 0 if H is stored.

        The count includes the check of the adjoint, and everything that was asked of this posterior, of its draws
        and of those that `with_gamma` made from it.

        Examples
        --------
        >>> posterior.products
        0
        """
        forward = self.problem.forward.matrix
        return forward.count if isinstance(forward, Products) else 0

    @property
    def is_sampled(self) -> bool:
        """Whether the moments come from chains, as with a `Lognormal` block, and so have Monte Carlo errors.

        Such a posterior raises `NotGaussianError` for the members that need a Gaussian one, such as `dofs`.

        Examples
        --------
        >>> posterior.is_sampled
        False
        """
        return self.inference.is_sampled

    @property
    def is_laplace(self) -> bool:
        """Whether a `Nonlinear` model is replaced by its tangent at the mode, as ``solve(problem, sample=False)`` does.

        The mode is then exact, but the mean, the stds and the draws are approximate. See `nonlinearity`.

        Examples
        --------
        >>> posterior.is_laplace
        False
        """
        return isinstance(self.inference, LaplaceInference)

    @property
    def nonlinearity(self) -> float:
        """How far a Laplace result is from the true posterior. It is 0 for any other result.

        It is the std of log(true density / approximate density) over 32 draws, and infinite if the model fails at
        one. To first order, no mean is wrong by more than this many posterior stds. Above 0.5, `solve` logs a warning.

        Examples
        --------
        >>> posterior.nonlinearity
        0.0
        """
        return self.inference.nonlinearity if isinstance(self.inference, LaplaceInference) else 0.0

    @property
    def approximation(self) -> str | None:
        """The name of the approximation that this posterior is, or None if it is exact but for a Monte Carlo error.

        It is "Laplace" for a tangent, "interpolated" for three or more Unknowns on a large problem, and "single-peak"
        for Student-t errors in the iterative method. Tables and draws carry it as an attribute of the same name.

        Examples
        --------
        >>> posterior.approximation is None
        True
        """
        return self.inference.approximation

    @property
    def _attrs(self) -> dict[str, str]:
        return {"approximation": self.approximation} if self.approximation else {}

    def _named(self, table: pd.DataFrame) -> pd.DataFrame:
        table.attrs |= self._attrs
        return table

    def _weights(self, W: Operator | None) -> tuple[Space, Block]:
        if W is None:
            return self.space, matrices.identity(self.space.size).whole()
        W = aggregation(W, self.space)
        return W.rows, W.matrix.whole()
