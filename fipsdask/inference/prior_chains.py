"""Draws from a bounded prior whose elements are correlated: the posterior of a problem whose data say nothing."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from fipsdask.errors import SolveError
from fipsdask.inference.choice import inference_for
from fipsdask.inference.protocol import Inference
from fipsdask.linalg.arrays import Floats, fetch
from fipsdask.linalg.convergence import Convergence
from fipsdask.linalg.sampling import RandomStreams
from fipsdask.model.covariances.correlation import Independent
from fipsdask.model.covariances.covariance import CovarianceModel
from fipsdask.model.inputs import Inputs
from fipsdask.model.operators.matrices import zeros
from fipsdask.model.operators.operator import Operator
from fipsdask.model.space import Space
from fipsdask.model.vector import Vector
from fipsdask.runtime.resources import Resources, without_client
from fipsdask.runtime.scratch import Scratch
from fipsdask.solvers.planning.choice import choose
from fipsdask.solvers.statistics.passes import Pass

# The effective size falls from the most to the least as draws get dear.
MOST_SIZE, LEAST_SIZE, SIZE_TIMES_ELEMENTS = 8000, 400, 400_000
MOST_DENSE = 3000  # elements, up to which dense coordinates are taken, since they follow any correlation


@dataclass(frozen=True, eq=False)
class PriorChains:
    """They run in this process, since a problem has no workdir that a cluster is sure to see."""

    centre: Vector
    model: CovarianceModel

    @cached_property
    def _inference(self) -> Inference:
        space, row = self.centre.space, Space({"none": pd.RangeIndex(1, name="row")})
        blind = Operator(zeros(1, space.size), row, space)
        inputs = Inputs(self.centre, self.model, Vector(0.0, row), Independent().with_std(1.0), blind)
        size = int(np.clip(SIZE_TIMES_ELEMENTS // space.size, LEAST_SIZE, MOST_SIZE))
        method = "state" if space.size <= MOST_DENSE else "auto"
        data = Pass(inputs, choose(inputs, method, Resources.current(), None), Scratch())
        return inference_for(data, 1.0, Convergence(max_iterations=50_000, effective_size=size))

    @cached_property
    def states(self) -> Floats:
        try:
            with without_client():
                samples = self._inference.samples
                assert samples is not None
                return self._inference.mean + fetch(samples.states)
        except SolveError as error:
            raise SolveError(f"The bounded prior of {list(self.centre.space.blocks)} was not drawn. {error}") from None

    def draws(self, seed: int, count: int) -> Floats:
        with without_client():
            return self._inference.draws(seed, count)[0](RandomStreams(seed, slice(0, count))).T
