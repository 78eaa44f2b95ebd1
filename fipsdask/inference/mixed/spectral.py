"""Where the Unknowns scale all of B and all of R, one eigendecomposition LᵀGL = VΛVᵀ serves every value."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from fipsdask.inference.mixed.conditional import ByClass, Conditional
from fipsdask.linalg.arrays import EPSILON, Floats, ValueOrRef, column_dots, fetch
from fipsdask.linalg.covariances.structures import CovarianceMatrix
from fipsdask.linalg.covariances.varying import Values
from fipsdask.linalg.sampling import RandomStreams
from fipsdask.runtime.scratch import Scratch
from fipsdask.solvers.gaussian.prior import small_root
from fipsdask.solvers.gaussian.protocol import SAFE_AMPLIFICATION, Solution
from fipsdask.solvers.gaussian.state.dense import MISFIT_ERROR, whitened
from fipsdask.solvers.statistics.classes import Scaling


@dataclass(frozen=True, eq=False)
class Spectral:
    """Along the basis LV, every conditional posterior has independent coordinates."""

    data: ByClass
    prior: Scaling
    vectors: ValueOrRef[Floats]  # V
    basis: ValueOrRef[Floats]  # LV
    eigenvalues: Floats
    gradient: Floats  # (LV)ᵀHᵀR⁻¹d
    squares: float
    scratch: Scratch

    @classmethod
    def of(cls, data: ByClass, prior: CovarianceMatrix, scaling: Scaling, scratch: Scratch) -> Spectral:
        (reduced,), root = fetch(data.stack), small_root(prior, np.zeros(0, int))[0]
        eigenvalues, vectors = np.linalg.eigh(whitened(reduced[:-1, :-1], root))
        basis, eigenvalues = np.asarray(root @ vectors), np.maximum(eigenvalues, 0)
        gradient, squares = basis.T @ reduced[:-1, -1], float(reduced[-1, -1])
        return cls(data, scaling, scratch.put(vectors), scratch.put(basis), eigenvalues, gradient, squares, scratch)

    def __call__(self, values: Values, gamma: float) -> Conditional:
        ((weight,), log_det), (spread,) = self.data.weights(values, gamma), self.prior.factors(values)
        signal, solution = weight * spread * self.eigenvalues, self.mixed([values], np.ones(1), gamma)
        return Conditional(
            solution,
            float(weight * (self.squares - self.gradient**2 @ solution.gains)),
            log_det + float(np.log1p(signal).sum()),
            lambda: partial(self._about, 0.0, solution.variances[:, None]),
            lambda: float((signal / (1 + signal)).sum()),
            lambda: signal.max() <= SAFE_AMPLIFICATION and 100 * EPSILON * weight * self.squares <= MISFIT_ERROR,
        )

    def _coordinates(self, each: Sequence[Values], gamma: float) -> tuple[Floats, Floats]:
        """Return the variances, and the gains that turn the gradient into the mean: a column for each set of values."""
        weights = np.concatenate([self.data.weights(values, gamma)[0] for values in each])
        spreads = np.concatenate([self.prior.factors(values) for values in each])
        variances = spreads / (1 + weights * spreads * self.eigenvalues[:, None])
        return variances, weights * variances

    def mixed(self, each: Sequence[Values], shares: Floats, gamma: float) -> _Mixed:
        """Return the moments of a mixture of conditional posteriors, which cost no more to apply than those of one."""
        variances, gains = self._coordinates(each, gamma)
        gain = gains @ shares
        apart = self.gradient[:, None] * (gains - gain[:, None]) * np.sqrt(shares)
        return _Mixed(
            1.0, fetch(self.basis) @ (gain * self.gradient), self.scratch, self, variances @ shares, gain, apart
        )

    def merged(self, each: Sequence[Values], shares: Floats, gamma: float) -> list[Solution]:
        """Return a mixture's parts as a single one."""
        return [self.mixed(each, shares, gamma)]

    def draws(self, each: Sequence[Values], gamma: float, noise: RandomStreams) -> Floats:
        """Return a draw at each set of values, less the prior mean."""
        variances, gains = self._coordinates(each, gamma)
        return self._about(gains * self.gradient[:, None], variances, noise)

    def _about(self, means: Floats | float, variances: Floats, noise: RandomStreams) -> Floats:
        # Turning the noise by Vᵀ makes this the symmetric root, which no choice of eigenvectors changes.
        normals = fetch(self.vectors).T @ noise.normal("posterior", len(variances))
        return fetch(self.basis) @ (means + np.sqrt(variances) * normals)


@dataclass(frozen=True, eq=False)
class _Mixed(Solution):
    source: Spectral
    variances: Floats  # along the basis, as are the next two
    gains: Floats
    apart: Floats  # a root of the covariance of the conditional means

    @cached_property
    def basis(self) -> Floats:
        return fetch(self.source.basis)

    def _times(self, along: Floats) -> Floats:
        return self.variances[:, None] * along + self.apart @ (self.apart.T @ along)

    def covariance_times(self, panel: Floats) -> Floats:
        return self.basis @ self._times(self.basis.T @ panel)

    def spread(self, panel: Floats) -> Floats:
        along = self.basis.T @ panel
        return column_dots(along, self._times(along))

    def kernel_times(self, panel: Floats) -> Floats:
        gram = fetch(self.source.data.stack)[0, :-1, :-1]
        return self.basis @ (self.gains[:, None] * (self.basis.T @ (gram @ panel)))
