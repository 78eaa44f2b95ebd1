"""Covariance models, which describe a matrix for any labels, and Covariance, which is one on given labels."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

from fipsdask.errors import InputError
from fipsdask.linalg import composites
from fipsdask.linalg.arrays import Floats, Ints, as_indices, cut
from fipsdask.linalg.structures import Diagonal, Explicit, Structure
from fipsdask.linalg.varying import VaryingStd
from fipsdask.model import grids
from fipsdask.model.lognormal import exponentiated
from fipsdask.model.marginal import Marginal
from fipsdask.model.operator import Operator, aggregation, naming_entries
from fipsdask.model.space import Space
from fipsdask.model.unknown import Flat, Multiple, Unknown, parameters_on
from fipsdask.model.vector import Vector, as_floats, per_label, require, within_blocks

PANEL_ENTRIES = 2**23
LARGEST_STD = 1e150
ASYMMETRY = 1e-6  # of the product of two stds; float32 rounding stays below it


@dataclass(frozen=True)
class Role:
    """What a covariance is for, which decides the stds that it may have and the words of its errors."""

    name: str
    owner: str
    used: np.ndarray | None = None  # the labels whose stds matter, if not all


class Model(ABC):
    """A recipe for a covariance on any labels."""

    @abstractmethod
    def structure(self, space: Space, role: Role) -> Structure:
        """Return the matrix on `space`."""

    def with_std(self, std: Any) -> "Model":
        """Multiply the stds by a scalar, an array, a Vector, a Series or DataArray on some levels, or an Unknown."""
        if isinstance(std, Multiple):
            return self.with_std(std.factor).with_std(std.unknown)
        if isinstance(std, Unknown):
            return Inferred(self._proper(), std)
        if isinstance(std, xr.DataArray):
            std = grids.flatten(std) if std.ndim else std.item()
        return Scaled(self._proper(), std.copy() if isinstance(std, pd.Series) else _detached(std))

    def __add__(self, other: "Model") -> "Model":
        return Sum((self._proper(), other._proper())) if isinstance(other, Model) else NotImplemented

    def _proper(self) -> "Model":
        """Return this model, which must have no flat block, to be scaled or added to."""
        return self

    def build(self, space: Space) -> "Covariance":
        """Return the covariance that this model gives on `space`."""
        return Covariance(self.structure(space, Role("the covariance", "the space")), space, self)


def _detached(std: Any) -> Any:
    if isinstance(std, Vector):
        return std
    values = as_floats(std, "the std")
    return values if values.ndim else float(values)


@dataclass(frozen=True, eq=False)
class Scaled(Model):
    model: Model
    std: Any

    def structure(self, space: Space, role: Role) -> Structure:
        what = f"the std of {role.name}"
        std = per_label(within_blocks(self.std, space), space, what, role.owner)
        if role.used is not None:
            std = np.where(role.used, std, 1.0)
        require(np.isfinite(std) & (std >= 0), std, space, what, "finite and not negative")
        require(std < LARGEST_STD, std, space, what, f"below {LARGEST_STD:g}, so that its square is finite")
        return composites.scaled(self.model.structure(space, role), std)


@dataclass(frozen=True, eq=False)
class Inferred(Model):
    """A model whose stds are multiplied by an Unknown."""

    model: Model
    unknown: Unknown

    def structure(self, space: Space, role: Role) -> Structure:
        return VaryingStd([self.model.structure(space, role)], *parameters_on(self.unknown, space))


@dataclass(frozen=True, eq=False)
class Unbounded(Model):
    """What Flat() stands for. Its matrix is the proper part, zero: solvers treat the flat elements apart."""

    def structure(self, space: Space, role: Role) -> Structure:
        return Diagonal(np.zeros(space.size))


@dataclass(frozen=True, eq=False)
class Lognormal(Model):
    """The prior of a block that is positive: log x is Gaussian, with the covariance `model`.

    The problem's `prior` is the mean of x. The median lies below it, at prior · exp(-variance / 2).
    """

    model: Model

    def __post_init__(self) -> None:
        if not isinstance(self.model, Model) or isinstance(self.model, Lognormal):
            raise TypeError(
                f"Lognormal takes the covariance of log x, such as Independent().with_std(0.5), not {self.model!r}."
            )
        self.model._proper()

    def structure(self, space: Space, role: Role) -> Structure:
        return self.model.structure(space, role)

    def _proper(self) -> Model:
        raise InputError("A Lognormal cannot be scaled or added to. Do that within it: Lognormal(model.with_std(s)).")


def blocks_with(kind: type[Model] | tuple[type[Model], ...], model: Model, space: Space) -> list[str]:
    """Return the blocks to which a model gives a prior of some kind."""
    if isinstance(model, Covariance):
        return [] if model.model is None else blocks_with(kind, model.model, space)
    if isinstance(model, PerBlock):
        return [block for block in space.blocks if blocks_with(kind, model.models[block], space.only(block))]
    return list(space.blocks) if isinstance(model, kind) else []


def flat_blocks(model: Model, space: Space) -> list[str]:
    return blocks_with(Unbounded, model, space)


def check_errors(model: Model, space: Space) -> None:
    if flat_blocks(model, space):
        raise InputError("An observation error cannot be Flat(), which is improper. For a flat std, use an Unknown.")
    if blocks_with(Lognormal, model, space):
        raise InputError("An observation error cannot be Lognormal: only a block of the state can.")


@dataclass(frozen=True, eq=False)
class Sum(Model):
    terms: tuple[Model, ...]

    def structure(self, space: Space, role: Role) -> Structure:
        return composites.summed([term.structure(space, role) for term in self.terms])


@dataclass(frozen=True, eq=False)
class PerBlock(Model):
    """A model for each block, with no correlation between blocks."""

    models: Mapping[str, Model]

    def structure(self, space: Space, role: Role) -> Structure:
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


@dataclass(frozen=True, eq=False)
class Subset(Model):
    """A model on the labels of `space` at which `used` is true. Its bare arrays follow the whole space."""

    model: Model
    space: Space
    used: np.ndarray

    def structure(self, space: Space, role: Role) -> Structure:
        whole = self.model.structure(self.space, replace(role, used=self.used))
        return composites.submatrix(whole, np.flatnonzero(self.used))


def as_model(given: Any, argument: str) -> Model:
    """Return what a user passed as a covariance, which may be a mapping from blocks to models."""
    if isinstance(given, Mapping):
        return PerBlock({block: as_model(model, f"{argument}[{block!r}]") for block, model in given.items()})
    if isinstance(given, Flat):
        return Unbounded()
    if not isinstance(given, Model):
        raise TypeError(
            f"{argument} must be a covariance, not {type(given).__name__}: "
            "Independent().with_std(s), for instance, or Covariance(matrix, space)."
        )
    return given


class Covariance(Model):
    """A covariance on a space. `matrix` is a symmetric NumPy or SciPy sparse array, or a labelled frame."""

    def __init__(self, matrix: Any, space: Space, model: Model | None = None, mean: Floats | None = None) -> None:
        if not isinstance(space, Space):
            raise TypeError(f"A Covariance's labels must be a Space, such as prior.space, not {type(space).__name__}.")
        self.space = space
        self.matrix = matrix if isinstance(matrix, Structure) else _explicit(matrix, space)
        self.model = model  # what it was built from, where that is known
        self._mean = mean  # on which the covariance of a lognormal block depends

    def structure(self, space: Space, role: Role) -> Structure:
        order = space.order_in(self.space, role.owner, role.name)
        return self.matrix if order is None else composites.submatrix(self.matrix, order)

    def _proper(self) -> Model:
        if len(self.flat) or len(self.lognormal):
            kind = "flat" if len(self.flat) else "Lognormal"
            raise InputError(f"A covariance with a {kind} block cannot be scaled or added to. Give a model per block.")
        return self

    @cached_property
    def flat(self) -> Ints:
        """The positions of the elements whose prior is flat."""
        return self._positions(Unbounded)

    @cached_property
    def lognormal(self) -> Ints:
        """The positions of the elements for which `matrix` is the covariance of the logs."""
        return self._positions(Lognormal)

    def _positions(self, kind: type[Model]) -> Ints:
        runs = [as_indices(self.space.slices[block]) for block in blocks_with(kind, self, self.space)]
        return np.concatenate([np.zeros(0, int), *runs])

    @cached_property
    def marginal(self) -> Marginal:
        """The covariance of x, averaged over the priors of its Unknowns, with flat elements infinite."""
        if not len(self.lognormal):
            return Marginal.of(self.matrix, self.flat)
        if self._mean is None:
            raise InputError("The covariance of a Lognormal depends on its mean. Take it from problem.prior_cov.")
        parts, infinite = [], [self.flat]
        for own in map(as_indices, self.space.slices.values()):
            parts.append(composites.submatrix(self.matrix, own))
            if np.isin(own[:1], self.lognormal).any():
                parts[-1], is_infinite = exponentiated(parts[-1], self._mean[own])
                infinite.append(own[is_infinite])
        return Marginal.of(composites.block_diagonal(parts), np.concatenate(infinite))

    @property
    def variances(self) -> Vector:
        return Vector(self.marginal.evaluate(lambda matrix: matrix.diagonal()), self.space)

    def aggregate(self, W: Operator) -> "Covariance":
        """Return W B Wᵀ, without forming B."""
        W = aggregation(W, self.space)
        weights = W.matrix.whole()

        def sandwich(matrix: Structure) -> Floats:
            out = np.empty((weights.height,) * 2)
            for rows in cut(len(out), PANEL_ENTRIES // max(matrix.panel_height, 1)):
                out[:, rows] = weights.times(matrix.times(weights.take(rows).dense().T))
            return (out + out.T) / 2

        return Covariance(Explicit(self.marginal.evaluate(sandwich)), W.rows)

    @classmethod
    def computed(cls, matrix: Floats, space: Space) -> "Covariance":
        """Wrap a result that is symmetric but for rounding."""
        return cls(Explicit((matrix + matrix.T) / 2), space)

    def dense(self) -> Floats:
        """Return every entry in one NumPy array."""
        everything = np.arange(self.space.size)
        return self.marginal.evaluate(lambda matrix: matrix.entries(everything, everything))

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.dense(), self.space.index, self.space.index)

    def __repr__(self) -> str:
        return f"Covariance({self.space})"


def _explicit(matrix: Any, space: Space) -> Structure:
    try:
        block = Operator(matrix, space, space).matrix.whole()
    except InputError as error:
        raise InputError(f"In the covariance matrix: {error}") from None
    with naming_entries("The covariance matrix", space, space):
        block.check_finite(slice(0, space.size))
    values: Any = block.values if block.values.shape[1] == space.size else block.dense()
    variances = values.diagonal().astype(np.float64)
    filled = values.count_nonzero() if block.is_sparse else np.count_nonzero(values)
    if filled == np.count_nonzero(variances) and (variances >= 0).all():
        return Diagonal(variances)
    values, std = values.astype(np.float64), np.sqrt(np.abs(variances))
    symmetric = (values + values.T) / 2
    skew = sparse.coo_array(values - symmetric)
    if len(far := np.flatnonzero(np.abs(skew.data) > ASYMMETRY * std[skew.row] * std[skew.col])):
        i, j = skew.row[far[0]], skew.col[far[0]]
        raise InputError(
            f"The covariance matrix is not symmetric: between {space.quote([i])} and {space.quote([j])} "
            f"it holds both {values[i, j]} and {values[j, i]}."
        )
    return Explicit(sparse.csr_array(symmetric) if block.is_sparse else symmetric)
