"""Numbers in a covariance that are inferred along with the state, and the improper prior."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import special
lazy from scipy import integrate, stats

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats, Ints
from fipsdask.linalg.sampling import RandomStreams
from fipsdask.model import labels
from fipsdask.model.space import Space

# The log densities of common priors, but for a constant, in z = (value - loc) / scale. One call of SciPy's own takes
# as long as several steps of a small sampler.
_LOG_DENSITIES: dict[str, Callable[..., Floats]] = {
    "lognorm": lambda z, s: -np.log(z) * (1 + np.log(z) / (2 * s**2)),
    "gamma": lambda z, a: (a - 1) * np.log(z) - z,
    "invgamma": lambda z, a: -(a + 1) * np.log(z) - 1 / z,
    "expon": lambda z: -z,
    "uniform": lambda z: 0 * z,
    "loguniform": lambda z, *_: -np.log(z),
    **dict.fromkeys(["norm", "halfnorm", "truncnorm"], lambda z, *_: -0.5 * z**2),
    **dict.fromkeys(["cauchy", "halfcauchy"], lambda z: -np.log1p(z**2)),
}


@dataclass(frozen=True)
class Flat:
    """An improper prior, which says that nothing is known beforehand.

    As the prior covariance of a block it is uniform on all values, and the block's prior mean does not matter. As the
    prior of an `Unknown` it is uniform on the positive values. It cannot be drawn from.

    Examples
    --------
    With a flat prior, the posterior mean is the least-squares fit.

    >>> known = fd.examples.two_regions()
    >>> problem = fd.Problem(known.prior, fd.Flat(), known.obs, known.obs_cov, known.forward)
    >>> fd.solve(problem).mean.values.round(2)
    array([12.33,  9.33])
    """


@dataclass(frozen=True, eq=False)
class Unknown:
    r"""A positive number in a covariance that is inferred from the data.

    It may stand for a std, as in ``model.with_std(unknown)``, for a factor on known stds, as in
    ``model.with_std(unknown * stds)``, or for a correlation scale. A scale counts in days along time, and in km on the
    sphere. `solve` integrates over the Unknowns θ, so that every result includes their spread:

    .. math:: p(x \mid y) = \int p(x \mid y, \theta) \, p(\theta \mid y) \, d\theta

    Parameters
    ----------
    name : str
        Its name in the results. Unknowns of one name are one number.
    prior : scipy.stats distribution or Flat
        A frozen distribution such as ``stats.halfnorm(scale=2)``, of which the positive part counts, or ``Flat()``.
    by : str, optional
        The name of a level, such as "site". There is then one number for each of its values.

    Examples
    --------
    The true errors of these observations have a std of 2.

    >>> known = fd.examples.towers()
    >>> errors = fd.Independent().with_std(fd.Unknown("sigma", stats.halfnorm(scale=5)))
    >>> problem = fd.Problem(known.prior, known.prior_cov, known.obs, errors, known.forward, known.offset)
    >>> fd.solve(problem).unknowns[["mean", "std"]].round(1)
             mean  std
    unknown
    sigma     1.7  0.2
    """

    name: str
    prior: Any
    by: str | None = None

    # So that `array * unknown` comes to __rmul__ whole.
    __array_ufunc__ = None
    __pandas_priority__ = 10_000

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name or not isinstance(self.by, str | None):
            raise TypeError(f"An Unknown's name and `by` must be text, not {self.name!r} and {self.by!r}.")
        if self.is_flat:
            return
        if not hasattr(getattr(self.prior, "dist", None), "logpdf"):
            raise TypeError(
                f"The prior of the Unknown {self.name!r} must be Flat() or a frozen continuous scipy.stats "
                f"distribution, such as stats.halfnorm(scale=2), not {self.prior!r}."
            )
        if np.ndim(self.prior.sf(0.0)) or not self.prior.sf(0.0) > 0:
            raise InputError(f"The prior of the Unknown {self.name!r} must be one distribution with positive values.")

    def __mul__(self, factor: Any) -> Multiple:
        return Multiple(self, factor)

    __rmul__ = __mul__

    @property
    def is_flat(self) -> bool:
        return isinstance(self.prior, Flat)

    @cached_property
    def recipe(self) -> tuple[str, dict[str, float]] | None:
        """The prior's name in scipy.stats and its arguments, or None if it is flat."""
        if self.is_flat:
            return None
        names = [*(self.prior.dist.shapes or "").replace(",", " ").split(), "loc", "scale"]
        given = {"loc": 0.0, "scale": 1.0} | dict(zip(names, self.prior.args, strict=False)) | self.prior.kwds
        return self.prior.dist.name, {name: float(given[name]) for name in names}

    @cached_property
    def bounds(self) -> tuple[float, float]:
        low, high = (0.0, np.inf) if self.is_flat else self.prior.support()
        return max(float(low), 0.0), float(high)

    def log_density(self, values: Floats) -> Floats:
        """Return that of the prior, at values within its bounds."""
        return np.zeros(values.shape) if self.is_flat else self._log_shape(values) + self._log_constant

    def _log_shape(self, values: Floats) -> Floats:
        if self.recipe is None or type(self.prior.dist) is not self._family:
            return np.asarray(self.prior.logpdf(values))
        *shapes, loc, scale = self.recipe[1].values()
        return _LOG_DENSITIES[self.recipe[0]]((values - loc) / scale, *shapes)

    @cached_property
    def _family(self) -> type | None:
        """SciPy's own class of the prior's name, if its log density is listed."""
        name = self.prior.dist.name
        return type(getattr(stats, name)) if name in _LOG_DENSITIES else None

    @cached_property
    def _log_constant(self) -> float:
        median = self.quantile(0.5)
        return float(self.prior.logpdf(median) - self._log_mass - self._log_shape(median))

    @cached_property
    def _log_mass(self) -> float:
        return float(self.prior.logsf(0.0))

    def quantile(self, shares: Any) -> Floats:
        """Return quantiles of a proper prior."""
        return np.asarray(self.prior.isf((1 - np.asarray(shares)) * np.exp(self._log_mass)))

    @cached_property
    def moments(self) -> tuple[float, float]:
        """The prior's mean and mean square, which may be infinite."""
        if self.is_flat or not np.isfinite(self.prior.var()):
            return np.inf, np.inf
        if self._log_mass == 0:
            return float(self.prior.mean()), float(self.prior.var() + self.prior.mean() ** 2)
        # Over the quantiles and in medians: an integral over the values would miss a prior in small or large units.
        median = float(self.quantile(0.5))
        mean, square = (integrate.quad(lambda u, k=k: (self.quantile(u) / median) ** k, 0, 1)[0] for k in (1, 2))
        return median * mean, median**2 * square


@dataclass(frozen=True, eq=False)
class Multiple:
    """An Unknown times a number, or times a value per label."""

    unknown: Unknown
    factor: Any

    __array_ufunc__ = None
    __pandas_priority__ = 10_000

    def __mul__(self, factor: Any) -> Multiple:
        return Multiple(self.unknown, self.factor * factor)

    __rmul__ = __mul__


@dataclass(frozen=True)
class Parameter:
    """One number of an Unknown. Two with the same name and label are the same number."""

    name: str
    label: Any  # the value of the level `by`, or None
    unknown: Unknown = field(compare=False, repr=False)

    def __str__(self) -> str:
        return self.name if self.label is None else f"{self.name}[{self.label}]"


def parameters_on(unknown: Unknown, space: Space) -> tuple[list[Parameter], Ints]:
    """Return the numbers of an Unknown on a space, and which of them each label has."""
    if unknown.by is None or not space.size:
        return [Parameter(unknown.name, None, unknown)], np.zeros(space.size, int)
    try:
        codes, values = labels.sorted_level(space.index, unknown.by)
    except InputError as error:
        raise InputError(f"The Unknown {unknown.name!r} is by {unknown.by!r}. {error}") from None
    return [Parameter(unknown.name, label, unknown) for label in values.tolist()], codes


class Parameters(Sequence[Parameter]):
    """All the numbers that a problem infers, in a fixed order. Arrays of their values have this as last axis."""

    def __init__(self, found: Iterable[Parameter]) -> None:
        found, unknowns = list(found), dict[str, Unknown]()
        for parameter in found:
            first, own = unknowns.setdefault(parameter.name, parameter.unknown), parameter.unknown
            if (first.recipe, first.by) != (own.recipe, own.by):
                raise InputError(f"Two Unknowns are named {own.name!r} but differ. Give each its own name.")
        self.unknowns = dict(sorted(unknowns.items()))
        self._all = sorted(dict.fromkeys(found), key=lambda parameter: parameter.name)

    def __len__(self) -> int:
        return len(self._all)

    def __getitem__(self, position: Any) -> Any:
        return self._all[position]

    def __iter__(self) -> Iterator[Parameter]:
        return iter(self._all)

    @property
    def labels(self) -> pd.Index:
        return pd.Index([str(parameter) for parameter in self], name="unknown")

    @cached_property
    def bounds(self) -> Floats:
        """A row of the lowest values that the priors allow, and one of the highest."""
        return np.array([parameter.unknown.bounds for parameter in self]).reshape(-1, 2).T

    def positions(self, name: str) -> list[int]:
        return [k for k, parameter in enumerate(self) if parameter.name == name]

    def values(self, numbers: Floats) -> dict[Parameter, float]:
        """Return one value of each, as `varying.at` takes them."""
        return dict(zip(self._all, numbers.tolist(), strict=True))

    def log_priors(self, numbers: Floats) -> Floats:
        """Return the log density of each number by itself."""
        logs = np.empty(numbers.shape)
        for unknown, own in self._runs:
            logs[..., own] = unknown.log_density(numbers[..., own])
        return logs

    @cached_property
    def _runs(self) -> list[tuple[Unknown, slice]]:
        places = map(self.positions, self.unknowns)
        return [(self[own[0]].unknown, slice(own[0], own[-1] + 1)) for own in places]

    def prior_draws(self, noise: RandomStreams) -> Floats:
        """Return a row per draw. Each number has its own stream, so the others do not change it."""
        if improper := [name for name, unknown in self.unknowns.items() if unknown.is_flat]:
            raise InputError(f"The prior of the Unknown {improper[0]!r} is improper, so it cannot be drawn from.")
        columns = [p.unknown.quantile(special.ndtr(noise.normal(f"unknown {p}", 1)[0])) for p in self]
        return np.array(columns).reshape(len(self), noise.count).T
