"""A Gaussian prior that is cut off at bounds."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats, as_indices
from fipsdask.linalg.covariances import composites, varying
from fipsdask.linalg.covariances.structures import CovarianceMatrix
from fipsdask.model.covariances.covariance import Covariance, CovarianceModel, Role, detached
from fipsdask.model.space import Space
from fipsdask.model.unknown import Flat
from fipsdask.model.vector import Vector, per_label, require, within_blocks


@dataclass(frozen=True, eq=False)
class Bounded(CovarianceModel):
    """The prior of a block that stays within bounds: a Gaussian that is cut off at them.

    Its density is proportional to N(x; prior, model) where lower ≤ x ≤ upper, and is zero elsewhere. So the problem's
    `prior` is the centre of the Gaussian before the cut, and may lie on a bound. The posterior is sampled exactly.

    Parameters
    ----------
    model : covariance model
        The covariance of the Gaussian before the cut. An Unknown may scale its stds only if its elements are
        independent.
    lower, upper : float, array, Vector, Series or DataArray, optional
        One bound for all elements, or one for each, labelled as for `with_std`. None or an infinite value is no bound.

    Examples
    --------
    >>> import pandas as pd
    >>> import fipsdask as fd
    >>> most = pd.Series({"north": 3.0, "south": float("inf")}).rename_axis("region")
    >>> prior_cov = fd.Bounded(fd.Independent().with_std(2.0), lower=0, upper=most)
    >>> prior_cov.build(fd.Space({"flux": most.index})).bounds
    array([[ 0.,  0.],
           [ 3., inf]])
    """

    model: CovarianceModel
    lower: Any = None
    upper: Any = None
    kind = "bounded"

    def __post_init__(self) -> None:
        if isinstance(self.model, Flat):
            raise TypeError("Bounded cuts off a Gaussian, so it cannot take Flat(). Give a very wide std instead.")
        if not isinstance(self.model, CovarianceModel) or self.model.kind != "gaussian":
            raise TypeError(
                f"Bounded takes the covariance of a Gaussian, such as Independent().with_std(0.5), not {self.model!r}."
            )
        self.model._proper()
        for side, none in (("lower", -np.inf), ("upper", np.inf)):
            bound = None if (given := getattr(self, side)) is None else detached(given, f"the {side} bound")
            object.__setattr__(self, side, None if isinstance(bound, float) and bound == none else bound)

    def structure(self, space: Space, role: Role) -> CovarianceMatrix:
        return self.model.structure(space, role)

    def bounds_on(self, space: Space) -> Floats:
        bounds = super().bounds_on(space)
        for row, side in zip(bounds, ("lower", "upper"), strict=True):
            if (given := getattr(self, side)) is not None:
                row[:] = per_label(within_blocks(given, space), space, f"the {side} bound", "its block")
                require(~np.isnan(row), row, space, f"the {side} bound", "a number, or infinite where there is none")
        require(bounds[0] < bounds[1], bounds[0], space, "the lower bound", "below the upper bound")
        return bounds

    def _proper(self) -> CovarianceModel:
        raise InputError("A Bounded cannot be scaled or added to. Do that within it: Bounded(model.with_std(s), 0).")


def check_bounded(prior: Vector, covariance: Covariance) -> None:
    """Refuse bounds that leave an element no value, and Unknowns under which the cut prior cannot be normalized."""
    if not len(covariance.bounded):
        return
    lower, upper = covariance.bounds
    is_fine = (covariance.matrix.diagonal() > 0) | ((lower <= prior.values) & (prior.values <= upper))
    require(is_fine, prior.values, prior.space, "a prior whose std is zero", "within its bounds")
    correlated = [block for piece, _ in correlated_pieces(covariance) for block in covariance.pieces[piece].blocks]
    for block in covariance.blocks_of("bounded", prior.space):
        matrix = composites.submatrix(covariance.matrix, as_indices(prior.space.slices[block]))
        keys = varying.keys_of(matrix)
        if keys and block in correlated:
            raise InputError(
                f"The Unknown {keys[0].name!r} is within the Bounded block {block!r}, whose elements are correlated. "
                "The share of such a Gaussian that lies within the bounds changes with the Unknown and has no closed "
                "form. Give that number a value, make the elements independent, or use a lognormal prior."
            )
        if improper := [key.name for key in keys if key.unknown.is_flat]:
            raise InputError(
                f"The Unknown {improper[0]!r} is Flat() within a Bounded, so the posterior need not integrate. "
                "Give it a proper prior, such as scipy.stats.halfnorm(scale=1)."
            )


def correlated_pieces(covariance: Covariance) -> Iterator[tuple[slice, Bounded]]:
    """Yield each of a covariance's `pieces` that has both bounds and correlations, with its prior."""
    for piece, space in covariance.pieces.items() if len(covariance.bounded) else ():
        own = as_indices(piece)
        matrix = composites.submatrix(covariance.matrix, own)
        if np.isin(own, covariance.bounded).any() and np.bincount(matrix.groups()).max() > 1:
            yield piece, Bounded(Covariance(matrix, space), *covariance.bounds[:, own])
