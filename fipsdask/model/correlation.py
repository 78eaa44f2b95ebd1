"""Correlation models. Each is a product of factors, and each factor depends on some levels of the labels."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Real
from typing import Any, ClassVar, TypeAlias

import numpy as np
import pandas as pd

from fipsdask.errors import InputError
from fipsdask.linalg import composites
from fipsdask.linalg.arrays import Floats, Ints, combine, representatives
from fipsdask.linalg.structures import Diagonal, Kernel, Structure
from fipsdask.linalg.varying import VaryingScale
from fipsdask.model import grouping, labels
from fipsdask.model.covariance import Model, Role
from fipsdask.model.labels import LATITUDES, LONGITUDES
from fipsdask.model.space import Space
from fipsdask.model.unknown import Parameter, Unknown

Factor: TypeAlias = tuple[Structure, Ints]
"""A matrix, and each label's row in it."""

EARTH_RADIUS_KM = 6371.0
ARC_METRICS = ("great_circle", "haversine")
METRICS = (*ARC_METRICS, "chord", "euclidean")
LARGEST_NU = 30.0


class Correlation(Model):
    """A model with unit variances. Blocks are independent of each other."""

    @abstractmethod
    def factors(self, block: str, index: pd.Index) -> list[Factor]: ...

    def structure(self, space: Space, role: Role) -> Structure:
        try:
            parts = [self._on_block(block, index) for block, index in space.blocks.items()]
        except InputError as error:
            raise InputError(f"In {role.name}: {error}") from None
        return composites.block_diagonal(parts)

    def _on_block(self, block: str, index: pd.Index) -> Structure:
        return composites.separable(self.factors(block, index)) if len(index) else Diagonal(np.ones(0))


def on_unit_sphere(lat: Floats, lon: Floats) -> Floats:
    lat, lon = np.radians(lat), np.radians(lon)
    return np.column_stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)])


def _identity(codes: Ints) -> Factor:
    return Diagonal(np.ones(int(codes.max()) + 1)), codes


def _within(within: Any, block: str, index: pd.Index) -> Factor:
    codes = grouping.group(grouping.as_keys(within), block, index).codes
    if len(outside := np.flatnonzero(codes < 0)):
        raise InputError(f"within= puts some labels in no group: {labels.quote(index, outside, block)}")
    return _identity(codes)


def _names(levels: str | Sequence[str]) -> list[str]:
    return [levels] if isinstance(levels, str) else list(levels)


def _detach(model: Correlation) -> None:
    """Copy the lists and tables that a model was given, so that a store holds what the problem was built from."""
    if not isinstance(levels := getattr(model, "levels", None), str | None):
        object.__setattr__(model, "levels", tuple(levels))
    if not isinstance(within := getattr(model, "within", None), str | None):
        object.__setattr__(model, "within", grouping.as_keys(within))


@dataclass(frozen=True, eq=False)
class Independent(Correlation):
    """No correlation. In a Kronecker product, none between `levels`: by default, those no other factor has."""

    levels: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        _detach(self)

    def factors(self, block: str, index: pd.Index) -> list[Factor]:
        return [_within(_names(index.names if self.levels is None else self.levels), block, index)]

    def _on_block(self, block: str, index: pd.Index) -> Structure:
        return Diagonal(np.ones(len(index))) if self.levels is None else super()._on_block(block, index)


@dataclass(frozen=True, eq=False)
class Constant(Correlation):
    """Perfect correlation within each group, or within the whole block: an error that they share."""

    within: Any = None

    def __post_init__(self) -> None:
        _detach(self)

    def factors(self, block: str, index: pd.Index) -> list[Factor]:
        return [_within(self.within, block, index)]


@dataclass(frozen=True, eq=False)
class Decay(Correlation):
    """Correlation that falls with the distance along `levels`, and is zero between the groups of `within`.

    `scale` is a number, a duration such as "30D" for a time level, kilometres on the sphere, or an Unknown.
    """

    levels: str | Sequence[str]
    scale: Any
    _: KW_ONLY
    metric: str | None = None
    within: Any = None

    nu: ClassVar[float]

    def __post_init__(self) -> None:
        _detach(self)
        if not self.levels:
            raise InputError(f"Name the levels along which correlation decays, not {self.levels!r}.")
        if isinstance(self.scale, np.timedelta64):  # which NumPy counts among the integers
            object.__setattr__(self, "scale", pd.Timedelta(self.scale))
        if self.metric not in (None, *METRICS):
            raise InputError(f"The metric must be one of {METRICS}, not {self.metric!r}.")
        if isinstance(self.scale, Unknown):
            if self.scale.by is not None:
                raise InputError(f"The Unknown {self.scale.name!r} is a scale, so it is one number and takes no `by`.")
            return
        try:
            length = self.scale if isinstance(self.scale, Real) else pd.Timedelta(self.scale).total_seconds()
        except (TypeError, ValueError):
            length = np.nan
        if not 0 < float(length) < np.inf or str(self.scale).isdigit() != isinstance(self.scale, int | np.integer):
            raise InputError(f"The scale must be a positive number or a duration such as '30D', not {self.scale!r}.")

    def factors(self, block: str, index: pd.Index) -> list[Factor]:
        # Sorted by name, so that neither the order of the labels nor that of `levels` changes the matrix.
        found = {name: labels.sorted_level(index, name) for name in sorted(_names(self.levels))}
        codes, count = combine([own for own, _ in found.values()])
        first = representatives(codes, count)
        places = {name: values[own[first]] for name, (own, values) in found.items()}
        if isinstance(self.scale, Unknown):
            is_time = labels.instants(next(iter(places.values()))).dtype.kind in "Mm"
            unit = replace(self, scale="1D" if is_time else 1.0)._kernel(places)
            key = Parameter(self.scale.name, None, self.scale)
            kernel: Kernel = VaryingScale(unit.points, unit.nu, unit.radius, key=key)
        else:
            kernel = self._kernel(places)
        return [*([] if self.within is None else [_within(self.within, block, index)]), (kernel, codes)]

    def _kernel(self, places: dict[str, pd.Index]) -> Kernel:
        axes = {name: self._in_scales(name, values) for name, values in places.items()}
        latitude, longitude = ([n for n in places if n.lower() in kind] for kind in (LATITUDES, LONGITUDES))
        if self.metric is None and (latitude or longitude):
            raise InputError(
                f"State how to measure distance along {list(places)}: metric='great_circle' with a scale in km, "
                "or metric='euclidean' with a scale in degrees."
            )
        if self.metric in (None, "euclidean"):
            return Kernel(np.column_stack(list(axes.values())), self.nu)
        if len(places) != 2 or not isinstance(self.scale, Real):
            raise InputError(f"A distance on the sphere needs a latitude and a longitude, not {list(places)}.")
        north, east = sorted(_names(self.levels), key=lambda name: (name in longitude) - (name in latitude))
        if np.abs(places[north]).max() > 90:
            raise InputError(f"The level {north!r} goes beyond 90 degrees, so it is no latitude.")
        radius = EARTH_RADIUS_KM / float(self.scale)
        points = radius * on_unit_sphere(*(places[name].to_numpy(np.float64) for name in (north, east)))
        # Kernels smoother than the exponential are no covariances on the arc, so they take the chord.
        return Kernel(points, self.nu, radius if self.metric in ARC_METRICS and self.nu <= 0.5 else None)

    def _in_scales(self, name: str, values: pd.Index) -> Floats:
        values = labels.instants(values)
        is_time = values.dtype.kind in "Mm"
        if not is_time and values.dtype.kind not in "fiu":
            raise InputError(
                f"A distance needs numbers or times, but the level {name!r} holds {values.dtype}. "
                "Convert dates with pd.to_datetime, or xarray's with convert_calendar('standard')."
            )
        if is_time == isinstance(self.scale, Real):
            raise InputError(
                f"The level {name!r} holds {'times' if is_time else 'numbers'}, so the scale must be "
                f"{'a duration such as 30D' if is_time else 'a number'}, not {self.scale!r}. "
                "Combine time and space with Kronecker."
            )
        if is_time:
            return np.asarray((values - values.min()) / pd.Timedelta(self.scale), np.float64)
        if not np.isfinite(values).all():
            raise InputError(f"A distance needs finite labels, but the level {name!r} holds an infinite one.")
        return values.to_numpy(np.float64) / float(self.scale)


class Exponential(Decay):
    """exp(-d / scale) at distance d."""

    nu = 0.5


class Gaussian(Decay):
    """exp(-d² / 2 scale²) at distance d."""

    nu = np.inf


@dataclass(frozen=True, eq=False)
class Matern(Decay):
    """The Matérn correlation at √(2 nu) d / scale. It is Exponential at nu = 0.5 and tends to Gaussian."""

    nu: float = 1.5  # type: ignore[misc]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.nu, Real) or not 0 < self.nu <= LARGEST_NU:
            raise InputError(f"nu must be above 0 and at most {LARGEST_NU:g}, not {self.nu}. Beyond, use Gaussian.")


DECAYS: dict[str, type[Decay]] = {"exponential": Exponential, "gaussian": Gaussian, "matern": Matern}


class Kronecker(Correlation):
    """The product of correlations over different levels, on a whole grid or any subset of it."""

    def __init__(self, *parts: Correlation) -> None:
        if not parts or not all(isinstance(part, Correlation) for part in parts):
            raise TypeError("Kronecker takes correlation models. Give the stds to the product, with with_std.")
        self.parts: tuple[Correlation, ...] = tuple(
            leaf for part in parts for leaf in (part.parts if isinstance(part, Kronecker) else [part])
        )

    def factors(self, block: str, index: pd.Index) -> list[Factor]:
        named = [part for part in self.parts if not (isinstance(part, Independent) and part.levels is None)]
        factors = [factor for part in named for factor in part.factors(block, index)]
        taken = {name for part in named for name in _names(getattr(part, "levels", []))}
        shared = [key for part in named if isinstance(part, Constant) for key in grouping.as_keys(part.within)]
        rest = [name for name in index.names if name not in taken | grouping.levels_of(tuple(shared), block, index)]
        if len(named) < len(self.parts):
            return [*factors, _within(rest, block, index)]
        told_apart = combine([codes for _, codes in factors])[1] == len(index)
        if not told_apart and not any(isinstance(part, Constant) for part in named):
            raise InputError(
                f"No factor of the Kronecker product covers the levels {rest} of block {block!r}. "
                "Add Independent() for no correlation along them, or Constant() for perfect correlation."
            )
        return factors

    def __repr__(self) -> str:
        return f"Kronecker({', '.join(map(repr, self.parts))})"
