"""The posterior of the standard normal numbers u that stand behind a prior.

The root C of the prior's correlation gives each element a standard normal g = Cu, which is then mapped to x: by its
std, by the exponential for a lognormal element, and quantile for quantile onto the cut Gaussian for a bounded one.
That is the prior itself, unless bounded elements are correlated. A term with their inverse correlation makes up for it.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fipsdask.inference.sampled.likelihood import Fit
from fipsdask.inference.sampled.prior import Prior
from fipsdask.inference.sampled.rows import RowLikelihood, members_of
from fipsdask.linalg.arrays import Floats, Sparse
from fipsdask.linalg.covariances.inverses import Solve
from fipsdask.linalg.covariances.roots import Root
from fipsdask.linalg.truncated import Cut, QuantileMap


class Placed(NamedTuple):
    """Rows of the state, and their derivatives."""

    normals: Floats  # g
    state: Floats
    slope: Floats  # dx/dg
    by_std: Floats  # dx/d log(std)
    cut: Cut | None  # of the bounded elements


@dataclass(frozen=True, eq=False)
class Rooted:
    """`logs` are those of the likelihood's factors, and then the prior's."""

    likelihood: RowLikelihood
    prior: Prior
    root: Root  # C, with further columns for the flat elements
    proper: Floats  # for each column 1, or 0 for a flat element's
    precision: Solve | None  # the inverse correlation of the bounded elements, unless they are independent

    @property
    def bounded(self) -> slice:
        return slice(self.prior.lognormal, len(self.prior.lower))

    @cached_property
    def _transposed(self) -> Root:
        return self.root.T

    @cached_property
    def _members(self) -> Floats | Sparse:
        return members_of(self.prior.groups)

    @cached_property
    def _fixed_map(self) -> QuantileMap:
        return self._map(self.prior.std)

    def _map(self, std: Floats) -> QuantileMap:
        prior, own = self.prior, self.bounded
        mean, scale = prior.mean[own], std[..., own]
        return QuantileMap.between((prior.lower[own] - mean) / scale, (prior.upper[own] - mean) / scale)

    def split(self, logs: Floats) -> tuple[Floats, Floats]:
        """Return the likelihood's logs, and the prior's."""
        return logs[..., : self.likelihood.classes], logs[..., self.likelihood.classes :]

    def normals(self, u: Floats) -> Floats:
        """Return Cu for each row."""
        return np.ascontiguousarray((self.root @ u.T).T)

    def pulled(self, by_normals: Floats) -> Floats:
        """Return Cᵀ times each row."""
        return np.ascontiguousarray((self._transposed @ by_normals.T).T)

    def by_group(self, rows: Floats, count: int) -> Floats:
        """Return each row's sum over each of `count` groups of elements."""
        sums = np.zeros((len(rows), count))
        sums[:, : self._members.shape[0]] = (self._members @ rows.T).T
        return sums

    def place(self, u: Floats, logs: Floats) -> Placed:
        prior, normals, own, cut = self.prior, self.normals(u), self.bounded, None
        k, slope = prior.lognormal, prior.stds(self.split(logs)[1])
        by_std = slope * normals
        state = prior.mean + by_std
        if k:
            variance = slope[:, :k] ** 2
            state[:, :k] = prior.mean[:k] * np.exp(by_std[:, :k] - variance / 2)
            by_std[:, :k] = state[:, :k] * (by_std[:, :k] - variance)
            slope[:, :k] *= state[:, :k]
        if own.stop > k:
            mapping = self._map(slope) if len(prior.normalized) else self._fixed_map
            cut, std = mapping.at(normals[:, own]), slope[:, own]
            state[:, own] = np.clip(prior.mean[own] + std * cut.values, prior.lower[own], prior.upper[own])
            if len(prior.normalized):
                by_std[:, own] = std * (cut.values - mapping.by_stretch(normals[:, own], cut))
            slope[:, own] *= cut.slopes
        return Placed(normals, state, slope, by_std, cut)

    def bend(self, placed: Placed, logs: Floats) -> Floats:
        """Return d log(slope)/dg."""
        bend, k = np.zeros(placed.slope.shape), self.prior.lognormal
        bend[:, :k] = self.prior.stds(self.split(logs)[1])[:, :k]
        if placed.cut is not None:
            bend[:, self.bounded] = placed.cut.values * placed.cut.slopes - placed.normals[:, self.bounded]
        return bend

    def at(self, u: Floats, logs: Floats) -> Fit:
        """Return the energy of rows of u, with its gradients along u and the logs."""
        placed, (of_data, of_prior) = self.place(u, logs), self.split(logs)
        data, drawn = self.likelihood.at(placed.state, of_data), self.proper * u
        energy, by_normals = data.energy + 0.5 * np.vecdot(u, drawn), placed.slope * data.gradient
        if self.precision is not None and placed.cut is not None:
            both = np.vstack([placed.cut.values, placed.normals[:, self.bounded]])
            excess = self.precision(both.T).T - both
            (of_cut, of_normals), (to_cut, to_normals) = np.split(np.vecdot(both, excess), 2), np.split(excess, 2)
            energy += 0.5 * (of_cut - of_normals)
            by_normals[:, self.bounded] += placed.cut.slopes * to_cut - to_normals
        by_logs = -0.5 * self.by_group(data.gradient * placed.by_std, of_prior.shape[1])
        return Fit(energy, drawn + self.pulled(by_normals), np.hstack([data.by_logs, by_logs]))
