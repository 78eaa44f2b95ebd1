"""Observation errors with heavy tails."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats, Positions
from fipsdask.linalg.covariances.structures import CovarianceMatrix
from fipsdask.model.covariances.covariance import Covariance, CovarianceModel, Role
from fipsdask.model.space import Space

LEAST_DF = 1  # the Cauchy distribution
NO_SUMS = "StudentT errors cannot be part of another model. Add or scale within it: StudentT(first + second, df)."


@dataclass(frozen=True, eq=False)
class StudentT(CovarianceModel):
    """Independent observation errors with heavy tails, so that an outlier does not drag the state.

    An error e with the scale s has a density proportional to (1 + e²/(df s²))^(-(df + 1)/2). The posterior is
    sampled, and its `observation_weights` say how much each observation counted.

    Parameters
    ----------
    model : CovarianceModel
        Independent errors, whose stds are the scales. They may hold Unknowns.
    df : float
        The degrees of freedom, 1 or more. Fewer forgive more, 4 is a usual choice, and very many give the Gaussian.

    Examples
    --------
    >>> import fipsdask as fd
    >>> errors = fd.StudentT(fd.Independent().with_std(5.0), df=4)
    >>> by_block = {"towers": errors, "flasks": fd.Independent().with_std(2.0)}
    """

    model: CovarianceModel
    df: float

    def __post_init__(self) -> None:
        if not isinstance(self.model, CovarianceModel) or isinstance(self.model, StudentT):
            raise TypeError(
                f"StudentT takes the errors' scales, such as Independent().with_std(5), not {self.model!r}."
            )
        if not isinstance(self.df, Real) or isinstance(self.df, bool) or not LEAST_DF <= float(self.df) < np.inf:
            raise InputError(f"The df of StudentT must be a finite number of {LEAST_DF} or more, not {self.df!r}.")
        self.model._proper()

    def structure(self, space: Space, role: Role) -> CovarianceMatrix:
        return Tails(self.model, self.freedoms(space)).structure(space, role)

    def freedoms(self, space: Space) -> Floats:
        return np.full(space.size, float(self.df))

    def with_std(self, std: Any) -> CovarianceModel:
        return StudentT(self.model.with_std(std), self.df)

    def _proper(self) -> CovarianceModel:
        raise InputError(NO_SUMS)


@dataclass(frozen=True, eq=False)
class Tails(CovarianceModel):
    """A model of scales with degrees of freedom for each label, as appends and subsets leave them."""

    model: CovarianceModel
    df: Floats

    def structure(self, space: Space, role: Role) -> CovarianceMatrix:
        matrix = self.model.structure(space, role)
        used = np.arange(space.size) if role.used is None else np.flatnonzero(role.used)
        groups = matrix.groups()[used]
        is_tied = np.bincount(groups)[groups] > 1
        if len(tied := used[is_tied & np.isfinite(self.df[used])]):
            raise InputError(
                f"StudentT errors must be independent, but {role.name} correlates {space.quote(tied)}\n"
                "Give StudentT a model such as Independent().with_std(s), or make the correlated errors Gaussian."
            )
        return matrix

    def _proper(self) -> CovarianceModel:
        raise InputError(NO_SUMS)

    def freedoms(self, space: Space) -> Floats:
        return self.df


def errors_like(
    errors: Covariance, matrix: CovarianceMatrix, space: Space, rows: Positions = slice(None)
) -> Covariance:
    """Return errors with another matrix, which keep the degrees of freedom of some `rows`."""
    plain = Covariance(matrix, space)
    return plain if errors.df is None else Covariance(matrix, space, Tails(plain, errors.df[rows]))
