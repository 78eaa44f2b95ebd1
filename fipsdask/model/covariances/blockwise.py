"""What a problem takes for the covariance of its blocks: a flat or lognormal prior, or a model for each."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats
from fipsdask.linalg.covariances import composites
from fipsdask.linalg.covariances.structures import CovarianceMatrix, Diagonal
from fipsdask.model.covariances.covariance import CovarianceModel, Kind, Role
from fipsdask.model.space import Space
from fipsdask.model.unknown import Flat


@dataclass(frozen=True, eq=False)
class Unbounded(CovarianceModel):
    """What Flat() stands for. Its matrix is the proper part, zero: solvers treat the flat elements apart."""

    kind = "flat"

    def structure(self, space: Space, role: Role) -> CovarianceMatrix:
        return Diagonal(np.zeros(space.size))


@dataclass(frozen=True, eq=False)
class Lognormal(CovarianceModel):
    r"""The prior of a block that must stay positive, such as emissions: log x is Gaussian.

    The problem's `prior` is the mean m of x. With Σ for the covariance that `model` gives:

    .. math:: \log x \sim N(\log m - \tfrac{1}{2} \operatorname{diag} \Sigma, \; \Sigma)

    The median therefore lies below the mean. The posterior is sampled by chains.

    Parameters
    ----------
    model : covariance model
        The covariance of log x. Scale it and add to it here, since a Lognormal itself can be neither.

    Examples
    --------
    A std of 0.5 in the log of a flux of 10 is a std of 5.33 in the flux.

    >>> known = fd.examples.two_regions()
    >>> positive = fd.Lognormal(fd.Independent().with_std(0.5))
    >>> problem = fd.Problem(known.prior, positive, known.obs, known.obs_cov, known.forward)
    >>> np.sqrt(problem.prior_cov.variances.values).round(2)
    array([5.33, 5.33])
    """

    model: CovarianceModel
    kind = "lognormal"

    def __post_init__(self) -> None:
        if not isinstance(self.model, CovarianceModel) or self.model.kind in ("lognormal", "bounded"):
            raise TypeError(
                f"Lognormal takes the covariance of log x, such as Independent().with_std(0.5), not {self.model!r}."
            )
        self.model._proper()

    def structure(self, space: Space, role: Role) -> CovarianceMatrix:
        return self.model.structure(space, role)

    def _proper(self) -> CovarianceModel:
        raise InputError("A Lognormal cannot be scaled or added to. Do that within it: Lognormal(model.with_std(s)).")


@dataclass(frozen=True, eq=False)
class PerBlock(CovarianceModel):
    """A model for each block, with no correlation between blocks."""

    models: Mapping[str, CovarianceModel]

    def structure(self, space: Space, role: Role) -> CovarianceMatrix:
        if set(self.models) != set(space.blocks):
            raise InputError(
                f"There are models for the blocks {list(self.models)} in {role.name}, but the blocks of "
                f"{role.owner} are {list(space.blocks)}. Give one for each."
            )
        parts = []
        for block, own in space.slices.items():
            used = None if role.used is None else role.used[own]
            part = Role(f"{role.name} of block {block!r}", f"block {block!r} of {role.owner}", used)
            parts.append(self.models[block].structure(space.only(block), part))
        return composites.block_diagonal(parts)

    def blocks_of(self, kind: Kind, space: Space) -> list[str]:
        return [block for block in space.blocks if self.models[block].blocks_of(kind, space.only(block))]

    def freedoms(self, space: Space) -> Floats:
        return np.concatenate([self.models[block].freedoms(space.only(block)) for block in space.blocks])

    def bounds_on(self, space: Space) -> Floats:
        return np.hstack([self.models[block].bounds_on(space.only(block)) for block in space.blocks])


@dataclass(frozen=True, eq=False)
class Subset(CovarianceModel):
    """A model on the labels of `space` at which `used` is true. Its bare arrays follow the whole space."""

    model: CovarianceModel
    space: Space
    used: np.ndarray

    def structure(self, space: Space, role: Role) -> CovarianceMatrix:
        whole = self.model.structure(self.space, replace(role, used=self.used))
        return composites.submatrix(whole, np.flatnonzero(self.used))

    def freedoms(self, space: Space) -> Floats:
        return self.model.freedoms(self.space)[self.used]


def as_model(given: Any, argument: str) -> CovarianceModel:
    """Return what a user passed as a covariance, which may be a mapping from blocks to models."""
    if isinstance(given, Mapping):
        return PerBlock({block: as_model(model, f"{argument}[{block!r}]") for block, model in given.items()})
    if isinstance(given, Flat):
        return Unbounded()
    if not isinstance(given, CovarianceModel):
        raise TypeError(
            f"{argument} must be a covariance, not {type(given).__name__}: "
            "Independent().with_std(s), for instance, or Covariance(matrix, space)."
        )
    return given


def check_errors(model: CovarianceModel, space: Space) -> None:
    if model.blocks_of("flat", space):
        raise InputError("An observation error cannot be Flat(), which is improper. For a flat std, use an Unknown.")
    if model.blocks_of("lognormal", space) or model.blocks_of("bounded", space):
        raise InputError("An observation error cannot be Lognormal or Bounded: only a block of the state can.")
