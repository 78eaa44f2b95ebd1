"""The density of groups of observations given the state and the other observations, at each draw of a posterior."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg

from fipsdask.inference.gaussians import correlated_rows, log_gaussian
from fipsdask.inference.protocol import Inference
from fipsdask.linalg.arrays import Floats, Ints, column_dots, combine
from fipsdask.linalg.blocks import Block
from fipsdask.linalg.conditioning import Reach, precision_columns, precision_times, unexplained
from fipsdask.linalg.covariances import composites, varying
from fipsdask.linalg.covariances.structures import SMALL_GROUP, CovarianceMatrix
from fipsdask.linalg.whitening import whiten
from fipsdask.posterior.residuals import Residuals
from fipsdask.solvers.statistics.passes import Pass


@dataclass(frozen=True, eq=False)
class Correlations:
    """Those of a problem's errors. Where chains sample, Unknowns scale correlated errors alike, and so change none."""

    matrix: CovarianceMatrix
    stds: Floats  # of which only the ratios within a group count
    codes: Ints  # each row's group of correlated errors
    is_tied: np.ndarray  # whether that has other rows
    reach: Reach

    @classmethod
    def of(cls, data: Pass) -> Correlations:
        inputs = data.inputs
        noise = varying.at(inputs.obs_cov.matrix, dict.fromkeys(inputs.parameters, 1.0))
        stds, codes = np.sqrt(noise.diagonal()), correlated_rows(inputs.row_pass)
        matrix = composites.scaled(noise, 1 / stds)
        return cls(matrix, stds, codes, np.bincount(codes)[codes] > 1, Reach.of([matrix], codes))

    def decorrelated(self, pulls: Floats) -> Floats:
        """Return R⁻¹e, given e / diag R."""
        rows, solved = np.flatnonzero(self.is_tied), pulls.copy()
        if len(rows):
            panel = (pulls * self.stds)[rows, None]
            solved[rows] = precision_times(self.matrix, rows, self._groups(rows), panel)[:, 0] / self.stds[rows]
        return solved

    def unexplained(self, held: Ints, near: Ints, errors: Floats) -> Floats:
        """Return the errors of the rows `held`, less what those of the others `near` them predict."""
        if len(near) == len(held):
            return errors
        z = errors / self.stds[near]
        return self.stds[held] * unexplained(self.matrix, near, self.codes[near], np.isin(near, held), z)

    def log_density(self, held: Ints, near: Ints, z: Floats) -> Floats:
        """Return that of the rows `held` given the others `near` them, for columns of errors in their stds."""
        is_held = np.isin(near, held)
        if len(held) > SMALL_GROUP:
            return self._joint(near, z) - self._joint(near[~is_held], z[~is_held])
        columns = np.empty((len(near), len(held)))
        for rows, own in precision_columns(self.matrix, held, near, self.codes):
            columns[near.searchsorted(rows)] = own
        factor = np.linalg.cholesky(columns[is_held])
        white = linalg.solve_triangular(factor, columns.T @ z, lower=True, check_finite=False)
        return log_gaussian(column_dots(white, white), -2 * float(np.log(factor.diagonal()).sum()), len(held))

    def _joint(self, rows: Ints, z: Floats) -> Floats:
        chi2, log_det = np.zeros(z.shape[1]), 0.0
        if len(rows):
            for part in whiten(Block.of(z), np.zeros(len(rows)), self.matrix, rows, self._groups(rows)):
                white = part.weights[:, None] * part.block.dense()
                chi2, log_det = chi2 + column_dots(white, white), log_det + part.log_det
        return log_gaussian(chi2, log_det, len(rows))

    def _groups(self, rows: Ints) -> Ints:
        return combine([self.codes[rows]])[0]


@dataclass(frozen=True, eq=False)
class HeldGroups:
    """Some groups of ascending rows, each given all other rows that are `present`, at the draws of one posterior."""

    data: Pass  # over all observations
    correlations: Correlations
    groups: Sequence[Ints]
    inference: Inference
    present: np.ndarray

    def _near(self, rows: Ints) -> Ints:
        around = self.correlations.reach.around(rows) if self.correlations.is_tied[rows].any() else rows
        return around[self.present[around]]

    @cached_property
    def _rows(self) -> Ints:
        return np.sort(self._near(np.concatenate(self.groups)))

    @cached_property
    def residuals(self) -> Residuals:
        return Residuals(self.data.on_rows(self._rows), self.inference)

    def log_densities(self) -> Floats:
        """Return group x draw."""
        found, is_tied = np.empty((len(self.groups), self.residuals.count)), self.correlations.is_tied
        for draws, errors, variances in self.residuals:
            z = errors / np.sqrt(variances)
            alone = self.residuals.loss.log_densities(z) * ~is_tied[self._rows, None] - np.log(variances) / 2
            for own, rows in zip(found, self.groups, strict=True):
                own[draws] = alone[self._rows.searchsorted(rows)].sum(axis=0)
                if len(tied := rows[is_tied[rows]]):
                    near = self._near(tied)
                    own[draws] += self.correlations.log_density(tied, near, z[self._rows.searchsorted(near)])
        return found

    def errors(self, weights: Floats) -> list[Floats]:
        """Return each group's observed less predicted values, given the weights as group x draw."""
        nears = [self._near(rows) for rows in self.groups]
        means = [np.zeros(len(near)) for near in nears]
        for draws, errors, _ in self.residuals:
            for mean, near, own in zip(means, nears, weights, strict=True):
                mean += errors[self._rows.searchsorted(near)] @ own[draws]
        return list(map(self.correlations.unexplained, self.groups, nears, means, strict=True))
