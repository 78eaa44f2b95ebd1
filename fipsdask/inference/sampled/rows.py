"""The likelihood from the observations' own residuals, which serves any forward model and any errors."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

import numpy as np
from scipy import sparse

from fipsdask.inference.sampled.forward import DENSE_ENTRIES, Forward, HeldRows, Jacobian, Linear
from fipsdask.inference.sampled.likelihood import Fit
from fipsdask.linalg.arrays import Floats, Ints, Positions, Sparse, cut, unit_panel
from fipsdask.linalg.covariances.roots import Root, selection
from fipsdask.linalg.student import StudentLoss
from fipsdask.model.inputs import Aligned

PROBES = 32  # behind an estimate of the curvature's diagonal
PANEL_ENTRIES = 2**22

type Loss = Callable[[Floats], tuple[Floats, Floats, Floats]]
"""Takes rows of standardized residuals. Returns each row's energy, its slopes, and curvatures that are not negative."""


def gaussian_loss(residuals: Floats) -> tuple[Floats, Floats, Floats]:
    return 0.5 * np.vecdot(residuals, residuals), residuals, np.ones(residuals.shape)


def members_of(groups: Ints) -> Floats | Sparse:
    """Return the matrix that sums over each group. A small one multiplies fastest as an array."""
    members = selection(groups, int(groups.max(initial=0)) + 1).T.tocsr()
    return members.toarray() if prod(members.shape) <= DENSE_ENTRIES else members


def loss_of(inputs: Aligned) -> Loss:
    return gaussian_loss if inputs.obs_cov.df is None else StudentLoss(inputs.obs_cov.df)


@dataclass(frozen=True, eq=False)
class RowLikelihood:
    """The loss of the residuals √(gamma · factor) K⁻¹(y - f(x)), where KKᵀ = R with every Unknown at 1."""

    forward: Forward
    observed: Floats  # less any offset
    whitening: Root  # K⁻¹
    class_of: Ints  # each observation's
    loss: Loss
    fixed: Floats  # a whole state, for the elements that cannot vary
    free: Positions
    gamma: float = 1.0

    @cached_property
    def _members(self) -> Floats | Sparse:
        return members_of(self.class_of)

    @cached_property
    def _sizes(self) -> Ints:
        return np.bincount(self.class_of, minlength=1)

    @cached_property
    def _transposed(self) -> Root:
        return self.whitening.T

    @property
    def classes(self) -> int:
        return len(self._sizes)

    def with_gamma(self, gamma: float) -> RowLikelihood:
        return replace(self, gamma=gamma)

    def scales(self, logs: Floats) -> Floats:
        """Return what standardizes each whitened residual."""
        roots = np.sqrt(self.gamma * np.exp(logs))
        return roots[..., self.class_of]

    def linearized(self, states: Floats) -> tuple[Floats, list[Jacobian]]:
        """Return K⁻¹(y - f(x)) for each state, and the Jacobian at each, or the only one of a linear model."""
        whole = self.fixed[None].repeat(len(states), axis=0)
        whole[:, self.free] = states
        if isinstance(self.forward, Linear):
            modelled, jacobians = (self.forward.matrix @ whole.T).T, [self.forward.matrix]
        else:
            found = [self.forward.at(state) for state in whole]
            modelled, jacobians = np.array([each for each, _ in found]), [each for _, each in found]
        return (self.whitening @ (self.observed - modelled).T).T, jacobians

    def pushed(self, jacobian: Jacobian, rows: Floats) -> Floats:
        """Return K⁻¹J times each row."""
        whole = np.zeros((len(self.fixed), len(rows)))
        whole[self.free] = rows.T
        return np.asarray(self.whitening @ (jacobian @ whole)).T

    def pulled(self, jacobians: list[Jacobian], rows: Floats) -> Floats:
        """Return JᵀK⁻ᵀ times each row, with a Jacobian for each or one for all."""
        panel = self._transposed @ rows.T
        if len(jacobians) == 1:
            return np.asarray(jacobians[0].T @ panel)[self.free].T
        return np.array([jacobian.T @ own for jacobian, own in zip(jacobians, panel.T, strict=True)])[:, self.free]

    def at(self, states: Floats, logs: Floats) -> Fit:
        (whitened, jacobians), scales = self.linearized(states), self.scales(logs)
        residuals, sizes = whitened * scales, self._sizes
        energy, slopes, _ = self.loss(residuals)
        by_class = (self._members @ (slopes * residuals).T).T
        return Fit(energy - 0.5 * logs @ sizes, self.pulled(jacobians, -slopes * scales), 0.5 * (by_class - sizes))

    def misfits(self, states: Floats, logs: Floats) -> Floats:
        residuals = self.linearized(states)[0] * self.scales(logs)
        return np.vecdot(self.loss(residuals)[1], residuals)

    def gauss_newton(self, state: Floats, logs: Floats) -> tuple[Floats, Jacobian]:
        """Return S and J at one state, where the curvature is the square of diag(S) K⁻¹J."""
        (whitened, (jacobian,)), scales = self.linearized(state[None]), self.scales(logs)
        return scales * np.sqrt(self.loss(whitened * scales)[2][0]), jacobian

    def diagonal(self, state: Floats, logs: Floats) -> Floats:
        scales, jacobian = self.gauss_newton(state, logs)
        if len(state) <= PROBES:
            return np.square(self.pushed(jacobian, np.eye(len(state))) * scales).sum(axis=1)
        probes = np.eye(len(scales)) if len(scales) <= PROBES else _signs(len(scales)) / np.sqrt(PROBES)
        return np.square(self.pulled([jacobian], probes * scales)).sum(axis=0)

    def curvature(self, state: Floats, logs: Floats, weights: Floats) -> Floats:
        scales, jacobian = self.gauss_newton(state, logs)
        scales, size = scales * np.sqrt(weights[self.class_of]), len(state)
        is_independent = sparse.issparse(self.whitening) and self.whitening.nnz == len(scales)
        if is_independent and isinstance(jacobian, HeldRows):
            return jacobian.gram(scales * self.whitening.diagonal())[self.free][:, self.free].copy()
        out = np.empty((size, size))
        for some in cut(size, PANEL_ENTRIES // max(size, len(scales))):
            out[some] = self.pulled([jacobian], self.pushed(jacobian, unit_panel(size, some).T) * scales**2)
        return out


def _signs(size: int) -> Floats:
    return np.random.default_rng(0).choice([-1.0, 1.0], (PROBES, size))
