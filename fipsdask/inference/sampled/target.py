"""The posterior density of the coordinates v: a likelihood, a prior, and the map from v to the state."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fipsdask.inference.sampled.likelihood import Fit, Likelihood
from fipsdask.inference.sampled.maps import Map, Mapped
from fipsdask.inference.sampled.prior import Prior, PriorTerms, inverse_correlation, times
from fipsdask.inference.sampled.scales import Scales, differences, stencil
from fipsdask.linalg.arrays import Floats
from fipsdask.linalg.covariances import varying

KNEE = 1.0  # of a bounded element, in its stds given all the others


class Terms(NamedTuple):
    """The energy with a row for each point, and what its derivatives are made of."""

    energy: Floats
    gradient: Floats  # along v
    mapped: Mapped
    data: Fit
    prior: PriorTerms


@dataclass(frozen=True, eq=False)
class Target:
    """`logs` are those of the factors of `scales`: the likelihood's, and then the prior's."""

    likelihood: Likelihood
    prior: Prior
    scales: Scales
    precision: Any  # the prior's inverse correlation, as `times` takes it, where the search starts
    is_fixed: bool  # whether that correlation does not depend on the Unknowns
    map: Map

    def with_gamma(self, gamma: float) -> Target:
        return self if gamma == 1 else replace(self, likelihood=self.likelihood.with_gamma(gamma))

    def split(self, logs: Floats) -> tuple[Floats, Floats]:
        """Return the likelihood's logs, and the prior's."""
        return logs[..., : self.likelihood.classes], logs[..., self.likelihood.classes :]

    def terms(self, v: Floats, logs: Floats, precision: Any, of_x: bool = False) -> Terms:
        """Take rows of v and of logs, or one of each. The density is that of v, or with `of_x`, that of x."""
        mapped, (of_data, of_prior) = self.map.at(np.atleast_2d(v)), self.split(np.atleast_2d(logs))
        data, prior = self.likelihood.at(mapped.state, of_data), self.prior.at(mapped.state, of_prior, precision)
        energy, gradient = data.energy + prior.energy, mapped.slope * (data.gradient + prior.gradient)
        if not of_x:
            energy, gradient = energy - mapped.log_volume, gradient - mapped.bend
        return Terms(energy, gradient, mapped, data, prior)

    def by_logs(self, terms: Terms) -> Floats:
        """Return the energy's gradient along the logs of the factors."""
        groups = self.scales.count - self.likelihood.classes
        return np.concatenate([terms.data.by_logs, self.prior.by_logs(terms.prior, groups)], axis=1)

    def correlation_at(self, point: Floats) -> tuple[Any, float]:
        """Return the inverse correlation at one point of the Unknowns, and the correlation's log det if it varies."""
        if self.is_fixed:
            return self.precision, 0.0
        values = self.scales.parameters.values(self.scales.density.numbers(point))
        return inverse_correlation(varying.at(self.prior.matrix, values), self.prior.is_flat)

    def by_correlation(self, point: Floats, scaled: Floats) -> Floats:
        """Return the gradient along the Unknowns through the correlation, for one point and one row `scaled`."""
        energies = [0.0]
        for precision, log_det in map(self.correlation_at, stencil(point)[1:]):
            energies.append(0.5 * (np.vdot(scaled, times(scaled, precision)) + log_det))
        return differences(np.array(energies)[:, None])[1][:, 0]

    def _diagonals(self, x: Floats, logs: Floats, precision: Any) -> tuple[Floats, Floats]:
        """Return the diagonal of the likelihood's curvature along x, and of the prior's along what is Gaussian."""
        of_data, of_prior = self.split(logs)
        own = precision if precision.ndim == 1 else precision.diagonal()
        return self.likelihood.diagonal(x, of_data), own / self.prior.stds(of_prior) ** 2

    def start(self, logs: Floats, state: Floats | None = None) -> Floats:
        """Return a state, by default the prior's mean, moved inside any bounds that it lies near or beyond."""
        prior, x = self.prior, (self.prior.mean if state is None else state).copy()
        x[: prior.lognormal] = np.maximum(x, prior.mean / 1e3)[: prior.lognormal]
        own = slice(prior.lognormal, len(prior.lower))
        lower, upper = prior.lower[own], prior.upper[own]
        if len(lower):
            x[own] = x[own].clip(lower, upper)
            curvature = np.add(*self._diagonals(x, logs, self.precision))[own]
            margin = np.minimum(curvature**-0.5, (upper - lower) / 2)
            x[own] = x[own].clip(lower + margin, upper - margin)
        return x

    def with_knees(self, x: Floats, logs: Floats, precision: Any) -> Target:
        """Put the knees where they make the density of v most like a Gaussian about `x`.

        A lognormal element's is where the prior and the likelihood bend the energy about equally, so that it moves as
        log x where the prior governs it, and as x where the data do. A bounded element's is about its own spread,
        which shrinks as the data press it against the bound.
        """
        k, count = self.prior.lognormal, len(self.prior.lower)
        if not count:
            return self
        data, prior = self._diagonals(x, logs, precision)
        knees = x[:k] / np.maximum(np.log1p(2 * data[:k] * x[:k] ** 2 / prior[:k]), 1e-12)
        if count > k:
            of_data, of_prior = self.split(logs[None])
            pull = self.likelihood.at(x[None], of_data).gradient + self.prior.at(x[None], of_prior, precision).gradient
            spread = np.hypot(np.sqrt(data + prior), pull[0])[k:count] ** -1
            knees = np.append(knees, np.minimum(KNEE * spread, (self.prior.upper - self.prior.lower)[k:]))
        return replace(self, map=replace(self.map, knees=knees))
