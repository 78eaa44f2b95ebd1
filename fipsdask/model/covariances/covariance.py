"""The algebra of covariances: a model is scaled, added to, and built on some labels, which gives a model again."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar, Literal

import numpy as np
import pandas as pd
import xarray as xr

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats, Ints, as_indices
from fipsdask.linalg.covariances import composites
from fipsdask.linalg.covariances.explicit import Explicit
from fipsdask.linalg.covariances.structures import CovarianceMatrix
from fipsdask.linalg.covariances.varying import VaryingStd
from fipsdask.linalg.quadratic import sandwich
from fipsdask.model import grids
from fipsdask.model.covariances import moments
from fipsdask.model.covariances.explicit import explicit
from fipsdask.model.covariances.lognormal import exponentiated
from fipsdask.model.covariances.marginal import Marginal
from fipsdask.model.operators.operator import Operator, aggregation
from fipsdask.model.space import Space
from fipsdask.model.unknown import Multiple, Unknown, parameters_on
from fipsdask.model.vector import Vector, as_floats, per_label, require, within_blocks

LARGEST_STD = 1e150

Kind = Literal["gaussian", "flat", "lognormal", "bounded"]


@dataclass(frozen=True)
class Role:
    """What a covariance is for, which decides the stds that it may have and the words of its errors."""

    name: str
    owner: str
    used: np.ndarray | None = None  # the labels whose stds matter, if not all


class CovarianceModel(ABC):
    """A recipe for a covariance on any labels."""

    kind: ClassVar[Kind] = "gaussian"

    @abstractmethod
    def structure(self, space: Space, role: Role) -> CovarianceMatrix:
        """Return the matrix on `space`."""

    def blocks_of(self, kind: Kind, space: Space) -> list[str]:
        """Return the blocks to which this model gives a distribution of some kind."""
        return list(space.blocks) if kind == self.kind else []

    def freedoms(self, space: Space) -> Floats:
        """Return each label's degrees of freedom, which are infinite unless its error is Student-t."""
        return np.full(space.size, np.inf)

    def bounds_on(self, space: Space) -> Floats:
        """Return a row of each element's lower bound and a row of its upper one, infinite but in a Bounded."""
        return np.array([[-np.inf], [np.inf]]).repeat(space.size, axis=1)

    def with_std(self, std: Any) -> CovarianceModel:
        """Return this model with its stds multiplied.

        With s for the factors, the covariance C becomes sᵢ Cᵢⱼ sⱼ. Two models add up as ``a + b``.

        Parameters
        ----------
        std : float, array, Series, DataArray, Vector or Unknown
            A factor for each label, in any form that `Vector` takes, or an `Unknown`, or an Unknown times such factors.
            Zero is allowed, but each observation's total error must be above zero.

        Returns
        -------
        covariance model

        Examples
        --------
        >>> fd.Constant().with_std([1.0, 2.0]).build(fd.Space({"flux": ["north", "south"]})).dense()
        array([[1., 2.],
               [2., 4.]])
        """
        if isinstance(std, Multiple):
            return self.with_std(std.factor).with_std(std.unknown)
        if isinstance(std, Unknown):
            return Inferred(self._proper(), std)
        return ScaledModel(self._proper(), detached(std, "the std"))

    def __add__(self, other: CovarianceModel) -> CovarianceModel:
        return SumModel((self._proper(), other._proper())) if isinstance(other, CovarianceModel) else NotImplemented

    def _proper(self) -> CovarianceModel:
        """Return this model, which must have no flat block, to be scaled or added to."""
        return self

    def build(self, space: Space) -> Covariance:
        """Return the covariance that this model gives on some labels.

        A `Problem` does this itself, so you need it only to look at a model.

        Parameters
        ----------
        space : Space
            The labels.

        Returns
        -------
        Covariance

        Examples
        --------
        >>> fd.Independent().build(fd.Space({"flux": ["north", "south"]}))
        Covariance(Space(flux: 2 by label))
        """
        return Covariance(self.structure(space, Role("the covariance", "the space")), space, self)


def detached(given: Any, what: str) -> Any:
    """Return a number, or values for labels, in a form that a store holds and that the caller cannot change."""
    if isinstance(given, xr.DataArray):
        given = grids.flatten(given) if given.ndim else given.item()
    if isinstance(given, Vector | pd.Series):
        return given.copy() if isinstance(given, pd.Series) else given
    values = as_floats(given, what)
    return values if values.ndim else float(values)


@dataclass(frozen=True, eq=False)
class ScaledModel(CovarianceModel):
    model: CovarianceModel
    std: Any

    def structure(self, space: Space, role: Role) -> CovarianceMatrix:
        what = f"the std of {role.name}"
        std = per_label(within_blocks(self.std, space), space, what, role.owner)
        if role.used is not None:
            std = np.where(role.used, std, 1.0)
        require(np.isfinite(std) & (std >= 0), std, space, what, "finite and not negative")
        require(std < LARGEST_STD, std, space, what, f"below {LARGEST_STD:g}, so that its square is finite")
        return composites.scaled(self.model.structure(space, role), std)


@dataclass(frozen=True, eq=False)
class Inferred(CovarianceModel):
    """A model whose stds are multiplied by an Unknown."""

    model: CovarianceModel
    unknown: Unknown

    def structure(self, space: Space, role: Role) -> CovarianceMatrix:
        return VaryingStd([self.model.structure(space, role)], *parameters_on(self.unknown, space))


@dataclass(frozen=True, eq=False)
class SumModel(CovarianceModel):
    terms: tuple[CovarianceModel, ...]

    def structure(self, space: Space, role: Role) -> CovarianceMatrix:
        return composites.summed([term.structure(space, role) for term in self.terms])


class Covariance(CovarianceModel):
    """A covariance on some labels: a matrix of your own, a model that was built, or a result.

    Only a matrix of your own can correlate different blocks. If it is not positive semidefinite, the problem is solved
    on one worker with a logged warning, and gives no draws.

    Parameters
    ----------
    matrix : array or DataFrame
        A symmetric NumPy or SciPy sparse array in the order of the space, or a labelled DataFrame. It is held in
        memory.
    space : Space
        The labels.
    model, mean : optional
        What the matrix was built from. fipsdask sets these itself, so leave them out.

    Attributes
    ----------
    space : Space
        The labels.

    Examples
    --------
    >>> state = fd.Space({"flux": pd.Index(["north", "south"], name="region")})
    >>> B = fd.Covariance(np.array([[4.0, 1.0], [1.0, 9.0]]), state)
    """

    def __init__(
        self, matrix: Any, space: Space, model: CovarianceModel | None = None, mean: Floats | None = None
    ) -> None:
        if not isinstance(space, Space):
            raise TypeError(f"A Covariance's labels must be a Space, such as prior.space, not {type(space).__name__}.")
        self.space = space
        self.matrix = matrix if isinstance(matrix, CovarianceMatrix) else explicit(matrix, space)
        self.model = model  # what it was built from, where that is known
        self._mean = mean  # on which the covariance of a lognormal or bounded block depends
        self.chains: dict[slice, moments.Chains] = {}  # from a Problem, for `pieces` that are bounded and correlated

    def structure(self, space: Space, role: Role) -> CovarianceMatrix:
        order = space.order_in(self.space, role.owner, role.name)
        return self.matrix if order is None else composites.submatrix(self.matrix, order)

    def blocks_of(self, kind: Kind, space: Space) -> list[str]:
        return super().blocks_of(kind, space) if self.model is None else self.model.blocks_of(kind, space)

    def freedoms(self, space: Space) -> Floats:
        if self.df is None:
            return super().freedoms(space)
        return self.df[space.locate(self.space, "the observations", "the observation error")]

    @cached_property
    def df(self) -> Floats | None:
        """The `freedoms`, if any error is Student-t. For those, `matrix` and `variances` hold the squared scales."""
        found = None if self.model is None else self.model.freedoms(self.space)
        return found if found is not None and np.isfinite(found).any() else None

    def _proper(self) -> CovarianceModel:
        if self.df is not None:
            raise InputError("A covariance with StudentT errors cannot be scaled or added to. Do that within StudentT.")
        if len(self.flat) or self.blocks_of("bounded", self.space) or len(self.lognormal):
            kind = "flat" if len(self.flat) else "Lognormal" if len(self.lognormal) else "Bounded"
            raise InputError(f"A covariance with a {kind} block cannot be scaled or added to. Give a model per block.")
        return self

    @cached_property
    def flat(self) -> Ints:
        """The positions of the elements whose prior is flat."""
        return self._positions("flat")

    @cached_property
    def lognormal(self) -> Ints:
        """The positions of the elements for which `matrix` is the covariance of the logs."""
        return self._positions("lognormal")

    def bounds_on(self, space: Space) -> Floats:
        order = space.order_in(self.space, "the prior", "the prior covariance")
        return self.bounds.copy() if order is None else self.bounds[:, order]

    @cached_property
    def bounds(self) -> Floats:
        """A row of each element's lower bound and a row of its upper one, infinite but in a Bounded block."""
        if self.model is None or not self.blocks_of("bounded", self.space):
            return super().bounds_on(self.space)
        return self.model.bounds_on(self.space)

    @cached_property
    def bounded(self) -> Ints:
        """The positions of the elements that bounds cut: their own, or those of an element that they correlate with."""
        own = self._positions("bounded")
        if not len(own):
            return own
        groups, has_bound = self.matrix.groups()[own], np.isfinite(self.bounds[:, own]).any(axis=0)
        return own[np.isin(groups, groups[has_bound])]

    @property
    def is_gaussian(self) -> bool:
        """Whether no element is lognormal or bounded."""
        return not len(self.lognormal) and not len(self.bounded)

    def _positions(self, kind: Kind) -> Ints:
        runs = [as_indices(self.space.slices[block]) for block in self.blocks_of(kind, self.space)]
        return np.concatenate([np.zeros(0, int), *runs])

    @cached_property
    def pieces(self) -> dict[slice, Space]:
        """The blocks by their positions, or else the whole space if a matrix correlates different blocks."""
        groups, slices = self.matrix.groups(), self.space.slices
        if sum(len(np.unique(groups[own])) for own in slices.values()) > len(np.unique(groups)):
            return {slice(0, self.space.size): self.space}
        return {own: self.space.only(block) for block, own in slices.items()}

    @cached_property
    def _moments(self) -> list[moments.Moments]:
        """Those of each piece of a prior that is not Gaussian. An Unknown remains only in a Gaussian piece's."""
        if self._mean is None:
            raise InputError("A Lognormal's or Bounded's covariance depends on its mean. Take it from a Problem.")
        found = []
        for piece in self.pieces:
            own = as_indices(piece)
            matrix, mean = composites.submatrix(self.matrix, own), self._mean[own]
            if piece in self.chains:
                found.append(moments.of_draws(self.chains[piece].states))
            elif np.isin(own, self.bounded).any():
                found.append(moments.of_independent(matrix, mean, self.bounds[:, own]))
            elif np.isin(own, self.lognormal).any():
                found.append(moments.Moments(mean, *exponentiated(matrix, mean)))
            else:
                found.append(moments.Moments(mean, matrix, np.isin(own, self.flat)))
        return found

    @cached_property
    def marginal(self) -> Marginal:
        """The covariance of x, averaged over the priors of its Unknowns, with flat elements infinite."""
        if self.is_gaussian:
            return Marginal.of(self.matrix, self.flat)
        _, parts, is_infinite = zip(*self._moments, strict=True)
        return Marginal.of(composites.block_diagonal(parts), np.flatnonzero(np.concatenate(is_infinite)))

    def mean_about(self, prior: Vector) -> Vector:
        """Return the mean of x, which bounds move away from the problem's `prior`."""
        return Vector(np.concatenate([own.mean for own in self._moments]), prior.space) if len(self.bounded) else prior

    @property
    def variances(self) -> Vector:
        """The variance of each label, as a Vector. It is infinite where the prior is flat.

        Examples
        --------
        >>> B.variances.values
        array([4., 9.])
        """
        return Vector(self.marginal.evaluate(lambda matrix: matrix.diagonal()), self.space)

    def aggregate(self, W: Operator) -> Covariance:
        """Return the covariance WBWᵀ of some aggregates, without forming this matrix B.

        Parameters
        ----------
        W : Operator
            The aggregates, such as `aggregate.sum` gives.

        Returns
        -------
        Covariance
            Its labels are the rows of W.

        Examples
        --------
        >>> B.aggregate(fd.aggregate.sum(state)).dense()
        array([[15.]])
        """
        W = aggregation(W, self.space)
        return Covariance(Explicit(self.marginal.evaluate(partial(sandwich, weights=W.matrix.whole()))), W.rows)

    @classmethod
    def computed(cls, matrix: Floats, space: Space) -> Covariance:
        """Wrap a result that is symmetric but for rounding."""
        return cls(Explicit((matrix + matrix.T) / 2), space)

    def dense(self) -> Floats:
        """Return every entry in one NumPy array, which must fit in memory.

        Returns
        -------
        numpy.ndarray

        Examples
        --------
        >>> B.dense()
        array([[4., 1.],
               [1., 9.]])
        """
        everything = np.arange(self.space.size)
        return self.marginal.evaluate(lambda matrix: matrix.entries(everything, everything))

    def to_frame(self) -> pd.DataFrame:
        """Return every entry in a DataFrame, which must fit in memory.

        Returns
        -------
        pandas.DataFrame
            The first level of its index and of its columns is "block".

        Examples
        --------
        >>> B.to_frame().loc["flux", "flux"]
        region  north  south
        region
        north     4.0    1.0
        south     1.0    9.0
        """
        return pd.DataFrame(self.dense(), self.space.index, self.space.index)

    def __repr__(self) -> str:
        return f"Covariance({self.space})"
