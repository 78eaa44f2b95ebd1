"""What is known of a study's problem: its outline before any footprint is read, and all of it afterwards."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import pandas as pd

from fipsdask.linalg.arrays import combine
from fipsdask.linalg.covariances import varying
from fipsdask.model.covariances.covariance import Covariance
from fipsdask.model.operators.matrices import BLOCK_BYTES, MatrixSize
from fipsdask.model.space import Space
from fipsdask.model.unknown import Parameters
from fipsdask.problem import Problem
from fipsdask.runtime.resources import Resources
from fipsdask.solvers.planning.sizes import Sizes
from fipsdask.study.fluxes.emissions import Emissions
from fipsdask.study.validation import HeldOut
lazy from fipsdask.study.footprints.candidates import Unobserved


@dataclass(frozen=True)
class Built:
    problem: Problem
    left_out: Mapping[tuple[str, str], int] = field(default_factory=dict)  # by what it is, and the reason
    obs_units: str = ""
    notes: Sequence[str] = ()  # sentences on what was taken for what
    emissions: Emissions | None = None  # for a state on a grid
    gamma: float | None = None  # where the problem's own files can state it
    interest: np.ndarray | None = None  # the state's elements that lie in a region of interest, where it has one
    rows: pd.DataFrame | None = None  # what is known of each observation that has a footprint, as `by_window` gives it
    held_out: HeldOut | None = None
    parts: frozenset[str] = frozenset()  # those of the store that hold the footprints, whether they are fitted or not
    unobserved: Unobserved | None = None  # where there are footprints

    def units_of(self, block: str) -> str:
        """Return the units of a block of the observations, which is a gas if they have footprints."""
        own = () if self.rows is None else self.rows["units"][self.rows["species"] == block]
        return next(iter(own), self.obs_units)


@dataclass(frozen=True)
class Outline:
    """The labels, the covariances and the sizes, which are enough to check a run's keys and to plan it."""

    prior_cov: Covariance
    obs_cov: Covariance
    observations: Space  # with those that are NaN
    sizes: Callable[[Resources], Sizes]
    emissions: Emissions | None
    gamma: float | None = None
    interest: np.ndarray | None = None

    @classmethod
    def of(cls, built: Built) -> Outline:
        problem, known = built.problem, (built.emissions, built.gamma, built.interest)
        return cls(problem.prior_cov, problem.obs_cov, problem.given.obs.space, partial(Sizes.of, problem), *known)

    @classmethod
    def expected(cls, emissions: Emissions, prior_cov: Covariance, obs_cov: Covariance, row_entries: int) -> Outline:
        """Return the outline of a problem whose H will be stored sparse, with so many entries in a row."""
        count, row_bytes = len(obs_cov.space), 12 * row_entries
        weight = MatrixSize(count * row_entries, count * row_bytes, min(count * row_bytes, BLOCK_BYTES))
        group = int(np.bincount(combine([obs_cov.matrix.groups()])[0]).max()) if count else 1
        height = max(min(BLOCK_BYTES // row_bytes, count), group)
        sizes = Sizes.expected(prior_cov, obs_cov, weight, height, group, is_stored=group == 1)
        return cls(prior_cov, obs_cov, obs_cov.space, lambda _: sizes, emissions)

    @property
    def state(self) -> Space:
        return self.prior_cov.space

    @cached_property
    def parameters(self) -> Parameters:
        return Parameters([*varying.keys_of(self.prior_cov.matrix), *varying.keys_of(self.obs_cov.matrix)])
