"""Correlation models. Each is a product of factors, and each factor depends on some levels of the labels."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Real
from types import EllipsisType
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats, Ints, combine, representatives
from fipsdask.linalg.covariances import composites
from fipsdask.linalg.covariances.gridded import kernel_on_plane, kernel_on_sphere
from fipsdask.linalg.covariances.structures import CovarianceMatrix, Diagonal, Kernel
from fipsdask.linalg.covariances.varying import VaryingScale
from fipsdask.model import grouping, labels
from fipsdask.model.covariances.covariance import CovarianceModel, Role
from fipsdask.model.labels import LATITUDES, LONGITUDES
from fipsdask.model.space import Space
from fipsdask.model.unknown import Parameter, Unknown

type Factor = tuple[CovarianceMatrix, Ints]
"""A matrix, and each label's row in it."""

EARTH_RADIUS_KM = 6371.0
ARC_METRICS = ("great_circle", "haversine")
METRICS = (*ARC_METRICS, "chord", "euclidean")
LARGEST_NU = 30.0


class Correlation(CovarianceModel):
    """A model with unit variances. Blocks are independent of each other."""

    @abstractmethod
    def factors(self, block: str, index: pd.Index) -> list[Factor]: ...

    @abstractmethod
    def group_keys(self, block: str, index: pd.Index) -> tuple[grouping.Key, ...]:
        """Return the keys of the groups between which there is no correlation."""

    def named(self, block: str, index: pd.Index) -> set[str | None]:
        """Return the levels for which the model says whether, or how far, the correlation holds along them."""
        return grouping.levels_of(self.group_keys(block, index), block, index)

    def structure(self, space: Space, role: Role) -> CovarianceMatrix:
        try:
            parts = [self._on_block(block, index) for block, index in space.blocks.items()]
        except InputError as error:
            raise InputError(f"In {role.name}: {error}") from None
        return composites.block_diagonal(parts)

    def _on_block(self, block: str, index: pd.Index) -> CovarianceMatrix:
        return composites.separable(self.factors(block, index)) if len(index) else Diagonal(np.ones(0))


def _identity(codes: Ints) -> Factor:
    return Diagonal(np.ones(int(codes.max()) + 1)), codes


def _within(within: Any, block: str, index: pd.Index) -> Factor:
    codes = grouping.group(grouping.as_keys(within), block, index).codes
    if len(outside := np.flatnonzero(codes < 0)):
        raise InputError(f"within= puts some labels in no group: {labels.quote(index, outside, block)}")
    return _identity(codes)


def names_in(levels: str | Sequence[str]) -> list[str]:
    return [levels] if isinstance(levels, str) else list(levels)


def _detach(model: Correlation) -> None:
    """Copy the lists and tables that a model was given, so that a store holds what the problem was built from."""
    if not isinstance(levels := getattr(model, "levels", None), str | None):
        object.__setattr__(model, "levels", tuple(levels))
    if not isinstance(within := getattr(model, "within", None), str | None):
        object.__setattr__(model, "within", grouping.as_keys(within))


@dataclass(frozen=True, eq=False)
class Independent(Correlation):
    """Errors that are not correlated.

    Like every correlation model, it has a std of 1 until `with_std` gives another.

    Parameters
    ----------
    levels : str or list of str, optional
        In a `Kronecker` product, the levels along which there is no correlation. By default they are those that no
        other factor has.

    Examples
    --------
    >>> fd.Independent().with_std([2.0, 3.0]).build(fd.Space({"flux": ["north", "south"]})).dense()
    array([[4., 0.],
           [0., 9.]])
    """

    levels: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        _detach(self)

    def factors(self, block: str, index: pd.Index) -> list[Factor]:
        return [_within(self.group_keys(block, index), block, index)]

    def group_keys(self, block: str, index: pd.Index) -> tuple[grouping.Key, ...]:
        return grouping.as_keys(names_in(index.names if self.levels is None else self.levels))

    def _on_block(self, block: str, index: pd.Index) -> CovarianceMatrix:
        return Diagonal(np.ones(len(index))) if self.levels is None else super()._on_block(block, index)


def is_white(correlation: Correlation) -> bool:
    """Return whether a model is the bare Independent(), which correlates no two labels."""
    return isinstance(correlation, Independent) and correlation.levels is None


@dataclass(frozen=True, eq=False)
class Constant(Correlation):
    """An error that a whole group shares, such as the bias of a site.

    The correlation is 1 within a group, and 0 between groups.

    Parameters
    ----------
    within : optional
        The groups, in any form that `aggregate.sum` takes as `by`. Every label needs a group. By default each block is
        one.

    Examples
    --------
    Each observation has an error of its own, and one that it shares with its site.

    >>> rows = fd.Space({"ch4": pd.MultiIndex.from_product([["MHD", "TAC"], [12, 13]], names=["site", "hour"])})
    >>> errors = fd.Independent().with_std(2.0) + fd.Constant(within="site").with_std(1.0)
    >>> errors.build(rows).dense()
    array([[5., 1., 0., 0.],
           [1., 5., 0., 0.],
           [0., 0., 5., 1.],
           [0., 0., 1., 5.]])
    """

    within: Any = None

    def __post_init__(self) -> None:
        _detach(self)

    def factors(self, block: str, index: pd.Index) -> list[Factor]:
        return [_within(self.within, block, index)]

    def group_keys(self, block: str, index: pd.Index) -> tuple[grouping.Key, ...]:
        return grouping.as_keys(self.within)


@dataclass(frozen=True, eq=False)
class Decay(Correlation):
    """Correlation that falls with the distance along `levels`. `Exponential` describes the parameters."""

    levels: str | Sequence[str]
    scale: Any
    _: KW_ONLY
    metric: str | None = None
    within: Any = None
    across: str | Sequence[str] | EllipsisType = ()

    nu: ClassVar[float]

    def __post_init__(self) -> None:
        _detach(self)
        if not self.levels:
            raise InputError(f"Name the levels along which correlation decays, not {self.levels!r}.")
        if self.across is not ...:
            object.__setattr__(self, "across", self._checked_across())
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
        except TypeError, ValueError:
            length = np.nan
        if not 0 < float(length) < np.inf or str(self.scale).isdigit() != isinstance(self.scale, int | np.integer):
            raise InputError(f"The scale must be a positive number or a duration such as '30D', not {self.scale!r}.")

    def _checked_across(self) -> tuple[str, ...]:
        given: Any = () if self.across is None else self.across
        names = tuple(given) if isinstance(given, list | tuple) else (given,)
        if not all(isinstance(name, str) for name in names):
            raise TypeError(f"across= takes the names of levels, not {given!r}.")
        others = [*names_in(self.levels), *(key for key in grouping.as_keys(self.within) if isinstance(key, str))]
        if twice := [name for name in names if name in others]:
            raise InputError(f"across= names {twice[0]!r}, and so does `levels` or within=. Name it in one of them.")
        return names

    @property
    def crossed(self) -> list[str]:
        """The levels that `across` names."""
        return [] if self.across is ... else names_in(self.across)

    def group_keys(self, block: str, index: pd.Index) -> tuple[grouping.Key, ...]:
        return grouping.as_keys(self.within)

    def named(self, block: str, index: pd.Index) -> set[str | None]:
        crossed = index.names if self.across is ... else self.crossed
        return {*names_in(self.levels), *crossed, *super().named(block, index)}

    def _on_block(self, block: str, index: pd.Index) -> CovarianceMatrix:
        matrix = super()._on_block(block, index)
        if len(index) and (tie := grouping.tied(index, self.named(block, index))):
            pair, levels = tie
            names = repr(levels[0] if len(levels) == 1 else levels)
            raise InputError(
                f"{type(self).__name__} would correlate labels perfectly that differ only in {names}, such as "
                f"{labels.quote(index, pair, block)}.\nName {names} in within= if they are independent, or in across= "
                "if the correlation holds across them."
            )
        return matrix

    def factors(self, block: str, index: pd.Index) -> list[Factor]:
        # Sorted by name, so that neither the order of the labels nor that of `levels` changes the matrix.
        found = {name: labels.sorted_level(index, name) for name in sorted(names_in(self.levels))}
        codes, count = combine([own for own, _ in found.values()])
        first = representatives(codes, count)
        places = {name: values[own[first]] for name, (own, values) in found.items()}
        if isinstance(self.scale, Unknown):
            is_time = labels.instants(next(iter(places.values()))).dtype.kind in "Mm"
            unit = replace(self, scale="1D" if is_time else 1.0)._kernel(places)
            key = Parameter(self.scale.name, None, self.scale)
            kernel: Kernel = VaryingScale(unit.points, unit.nu, unit.radius, unit=unit, key=key)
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
            if len(places) != 2 or not isinstance(self.scale, Real):
                return Kernel(np.column_stack(list(axes.values())), self.nu)
            first, second = (values.to_numpy(np.float64) for values in places.values())
            return kernel_on_plane(first, second, float(self.scale), self.nu)
        if len(places) != 2 or not isinstance(self.scale, Real):
            raise InputError(f"A distance on the sphere needs a latitude and a longitude, not {list(places)}.")
        north, east = sorted(names_in(self.levels), key=lambda name: (name in longitude) - (name in latitude))
        if np.abs(places[north]).max() > 90:
            raise InputError(f"The level {north!r} goes beyond 90 degrees, so it is no latitude.")
        lat, lon = (places[name].to_numpy(np.float64) for name in (north, east))
        # Kernels smoother than the exponential are no covariances on the arc, so they take the chord.
        along_arc = self.metric in ARC_METRICS and self.nu <= 0.5
        return kernel_on_sphere(lat, lon, EARTH_RADIUS_KM / float(self.scale), self.nu, along_arc)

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
    r"""A correlation that falls exponentially with the distance in time or space.

    Two labels at the distance d have the correlation

    .. math:: \rho(d) = \exp(-d / \ell)

    where ℓ is the `scale`. The std is 1 until `with_std` gives another. Blocks are independent of each other.

    Parameters
    ----------
    levels : str or list of str
        The levels along which distance counts, such as "time" or ["lat", "lon"].
    scale : float, str or Unknown
        The distance at which the correlation has fallen to 1/e. It is a duration such as "30D" along times, km on the
        sphere, and otherwise a number in the level's own unit.
    metric : {"great_circle", "chord", "euclidean"}, optional
        How to measure distance. Levels named lat, latitude, lon, long or longitude need one. "great_circle" (or
        "haversine") and "chord" are in km on a sphere of radius 6,371 km, and "euclidean" is in degrees. If the levels
        have other names, list the latitude first.
    within : optional
        Groups between which there is no correlation, in any form that `aggregate.sum` takes as `by`. Every label needs
        a group.
    across : str or list of str, optional
        Levels across whose values the correlation holds undiminished, or ``...`` for all that are not named otherwise.

    Notes
    -----
    Distance counts only `levels`, so the model must be told what any other level means. With two sites at one time,
    ``Exponential("time", "5D")`` is an `InputError`. Add ``within="site"`` if the sites are independent. Add
    ``across="site"`` if the correlation holds from one site to another, which makes it perfect at one time. In a
    `Kronecker` product, another factor may name the level instead. A level needs no naming if the named ones already
    tell all labels apart, as for the height of each site's only inlet.

    Examples
    --------
    >>> days = fd.Space({"flux": pd.date_range("2024-01-01", periods=3, name="time")})
    >>> fd.Exponential("time", "2D").build(days).dense().round(2)
    array([[1.  , 0.61, 0.37],
           [0.61, 1.  , 0.61],
           [0.37, 0.61, 1.  ]])
    """

    nu = 0.5


class Gaussian(Decay):
    r"""A correlation that falls smoothly, like a bell curve, with the distance in time or space.

    Two labels at the distance d have the correlation

    .. math:: \rho(d) = \exp\left(-\frac{d^2}{2 \ell^2}\right)

    where ℓ is the `scale`.

    Parameters
    ----------
    levels : str or list of str
        The levels along which distance counts, such as "time" or ["lat", "lon"].
    scale : float, str or Unknown
        A duration such as "30D" along times, km on the sphere, and otherwise a number in the level's own unit.
    metric : {"great_circle", "chord", "euclidean"}, optional
        As for `Exponential`. On the sphere it always takes the chord, since it is not a covariance on the arc.
    within, across : optional
        What the other levels mean, as for `Exponential`.

    Examples
    --------
    >>> cells = fd.Space({"flux": pd.MultiIndex.from_product([[51.0, 52.0], [0.0]], names=["lat", "lon"])})
    >>> fd.Gaussian(["lat", "lon"], 100, metric="great_circle").build(cells).dense().round(2)
    array([[1.  , 0.54],
           [0.54, 1.  ]])
    """

    nu = np.inf


@dataclass(frozen=True, eq=False)
class Matern(Decay):
    r"""A correlation whose smoothness you choose, between that of `Exponential` and that of `Gaussian`.

    Two labels at the distance d have the correlation

    .. math:: \rho(d) = \frac{2^{1 - \nu}}{\Gamma(\nu)} z^\nu K_\nu(z), \qquad z = \sqrt{2 \nu} \, d / \ell

    where ℓ is the `scale`, and K is the modified Bessel function of the second kind.

    Parameters
    ----------
    levels : str or list of str
        The levels along which distance counts, such as "time" or ["lat", "lon"].
    scale : float, str or Unknown
        A duration such as "30D" along times, km on the sphere, and otherwise a number in the level's own unit.
    nu : float, default 1.5
        The smoothness, above 0 and at most 30. At 0.5 the model is `Exponential`, and it tends to `Gaussian`.
    metric : {"great_circle", "chord", "euclidean"}, optional
        As for `Exponential`. Above nu = 0.5 it always takes the chord on the sphere, since it is not a covariance on
        the arc.
    within, across : optional
        What the other levels mean, as for `Exponential`.

    Examples
    --------
    >>> heights = fd.Space({"profile": pd.Index([0.0, 100.0], name="height")})
    >>> fd.Matern("height", 100, nu=1.5).build(heights).dense().round(2)
    array([[1.  , 0.48],
           [0.48, 1.  ]])
    """

    nu: float = 1.5  # type: ignore[misc]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.nu, Real) or not 0 < self.nu <= LARGEST_NU:
            raise InputError(f"nu must be above 0 and at most {LARGEST_NU:g}, not {self.nu}. Beyond, use Gaussian.")


DECAYS: dict[str, type[Decay]] = {"exponential": Exponential, "gaussian": Gaussian, "matern": Matern}
