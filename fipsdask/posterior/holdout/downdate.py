"""Take small groups of observations out of a posterior, without solving again.

The precision of y is Q = R⁻¹ - ZŜZᵀ, with Z = R⁻¹H. Given the rest, a group g has the covariance Q_gg⁻¹, and lies
Q_gg⁻¹a_g from its prediction, where a = R⁻¹(y - H mean). This holds for flat priors too. The posterior of Unknowns
given the rest is their posterior given all, divided by that density of the group.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from scipy import linalg, special

from fipsdask.errors import PlanError
from fipsdask.inference.gaussians import Components, GaussianInference, correlated_rows, log_gaussian
from fipsdask.linalg.arrays import Floats, Ints, column_dots, cut, inverse_order, members, offsets
from fipsdask.linalg.conditioning import Reach, precision_columns
from fipsdask.linalg.covariances import varying
from fipsdask.linalg.covariances.structures import SMALL_GROUP, CovarianceMatrix, stacks
from fipsdask.model.operators.matrices import ReadCache
from fipsdask.model.row_pass import RowPass
from fipsdask.model.unknown import Parameters
from fipsdask.posterior.holdout.scores import Scores
from fipsdask.runtime.resources import in_bytes
from fipsdask.solvers.planning.plan import Plan

BATCH_ROWS = 512
# Q is a difference. It has cancelled below this share of R⁻¹, or below the second at a node of little weight.
LEAST_SHARE, LAST_SHARE = 1e-4, 1e-10
RIM_MASS = 1e-3  # what the outer nodes of a lattice may gain before the mass beyond them matters
LEAST_EFFECTIVE_SHARE = 0.5  # of a sampler's nodes


def downdate(inference: GaussianInference, groups: Sequence[Ints]) -> list[Scores | None]:
    """Return the scores of each group of rows, or None where the group is too large or weighs too much."""
    data, inputs = inference.data, inference.data.inputs
    sizes = np.array([len(rows) for rows in groups])
    places = inverse_order(inputs.row_pass.order)
    # Groups that are near each other in H share a task, so that it reads few bands.
    by_place = np.argsort(places[[rows[0] for rows in groups]])
    small = by_place[sizes[by_place] <= data.plan.panel]
    width = min(BATCH_ROWS, max(data.plan.panel // 2, 1))
    batches = [small[some] for some in packed(sizes[small], width)]
    layout = _Layout(places, correlated_rows(inputs.row_pass), None)
    model = _Model(inputs.prior.values, inputs.obs_cov.matrix, inputs.parameters, inference.gamma, inference.components)
    tasks = [[groups[g] for g in batch.tolist()] for batch in batches]
    if inputs.row_pass.groups is not None:
        layout = replace(layout, reach=(reach := Reach.of(model.noises(), layout.groups)))
        _check_room(data.plan, max((len(reach.around(np.concatenate(task))) for task in tasks), default=0))
    found: dict[int, Scores | None] = {}
    scored = data.scratch.map("hold out", _score, tasks, data.row_pass, layout, model)
    for batch, scores in zip(batches, scored, strict=True):
        found.update(zip(batch.tolist(), scores, strict=True))
    return [found.get(g) for g in range(len(groups))]


def _check_room(plan: Plan, reached: int) -> None:
    needed, room = 24.0 * plan.sizes.largest_factored**2 + 32.0 * BATCH_ROWS * reached, plan.resources.task_bytes
    if needed > room:
        raise PlanError(
            f"Conditioning on {max(reached, plan.sizes.largest_factored):,} correlated observations takes "
            f"{in_bytes(needed)}, and a task has {in_bytes(room)}. Give the workers more memory, hold out runs of "
            "neighbouring observations, or make the correlated groups smaller by within=."
        )


def packed(sizes: Ints, width: int) -> list[Ints]:
    """Return runs of groups that have at most twice `width` rows together, and each larger group by itself."""
    return members(np.where(sizes > width, -1 - np.arange(len(sizes)), offsets(sizes * (sizes <= width))[:-1] // width))


@dataclass(frozen=True, eq=False)
class _Model:
    prior: Floats
    noise: CovarianceMatrix
    parameters: Parameters
    gamma: float
    components: Components

    def noise_at(self, node: Floats) -> CovarianceMatrix:
        return varying.at(self.noise, self.parameters.values(node))

    def noises(self) -> Iterator[CovarianceMatrix]:
        """Yield R at each node, or once if no Unknown enters it."""
        nodes = self.components.nodes
        return map(self.noise_at, nodes if varying.keys_of(self.noise) else nodes[:1])

    def reweighted(self, log_densities: Floats) -> tuple[Floats, Floats, Floats]:
        """Return the nodes' weights without each group, its log density or NaN if they are too few, and its error."""
        before, rim = self.components.weights, self.components.rim
        logs = np.log(before)[:, None] - log_densities
        total = special.logsumexp(logs, axis=0)
        weights = np.exp(logs - total)
        if rim is None:
            share = 1 / column_dots(weights, weights) / len(weights)
            suffice, error = share > LEAST_EFFECTIVE_SHARE, np.sqrt(abs(1 / share - 1) / len(weights))
        else:
            suffice, error = weights[rim].sum(axis=0) < RIM_MASS, np.zeros(len(total))
        return weights, np.where(suffice, -total, np.nan), error


@dataclass(frozen=True, eq=False)
class _Layout:
    """What is found once for all observations, so that a task's work does not grow with their count."""

    places: Ints  # each one's row in the pass
    groups: Ints
    reach: Reach | None  # unless the errors are independent


@dataclass(frozen=True, eq=False)
class _Rows:
    """Some observations, as a task reads them."""

    rows: Ints
    row_pass: RowPass
    layout: _Layout
    memo: ReadCache = field(default_factory=dict)

    @cached_property
    def _forward(self) -> Floats:
        return self.row_pass.matrix.read(self.layout.places[self.rows], self.memo).dense()

    def weighed(self, noise: CovarianceMatrix) -> tuple[Floats, Floats, Floats]:
        """Return their square of R⁻¹, their columns of Zᵀ, and their part of R⁻¹y."""
        rows, matrix, values = self.rows, self.row_pass.matrix, self.row_pass.values
        if (reach := self.layout.reach) is None:
            weights = 1 / noise.diagonal()[rows]
            return np.diag(weights), np.multiply(self._forward.T, weights, order="C"), weights * values[rows]
        precision, panel = np.zeros((len(rows), len(rows))), np.zeros((matrix.shape[1], len(rows)))
        seen = np.zeros(len(rows))
        for around, columns in precision_columns(noise, rows, reach.around(rows), self.layout.groups):
            _, there, here = np.intersect1d(around, rows, assume_unique=True, return_indices=True)
            precision[here] = columns[there]
            seen += values[around] @ columns
            for some in cut(len(around), matrix.block_height):
                matrix.read(self.layout.places[around[some]], self.memo).add_transposed_times(panel, columns[some])
        return precision, panel, seen


def _score(groups: Sequence[Ints], row_pass: RowPass, layout: _Layout, model: _Model) -> list[Scores | None]:
    sizes, components = [len(rows) for rows in groups], model.components
    held, codes = _Rows(np.concatenate(groups), row_pass, layout), np.repeat(np.arange(len(groups)), sizes)
    errors = np.empty((len(components.nodes), len(codes)))
    chi2, log_densities = np.empty((2, len(components.nodes), len(groups)))
    least = np.maximum(LEAST_SHARE * components.weights / components.weights.max(), LAST_SHARE)
    by_size, weighed = list(stacks(codes)), None
    for k, solution in enumerate(components.solutions()):
        if weighed is None or varying.keys_of(model.noise):
            weighed = [model.gamma * part for part in held.weighed(model.noise_at(components.nodes[k]))]
        precision, panel, seen = weighed
        spread, residuals = solution.covariance_times(panel), seen - (model.prior + solution.shift) @ panel
        for stack in by_size:
            own, explained = codes[stack[:, 0]], panel.T[stack] @ spread.T[stack].mT
            errors[k, stack], chi2[k, own], log_densities[k, own] = _given_rest(
                precision[stack[:, :, None], stack[:, None]], explained, residuals[stack], least[k]
            )
    weights, log_density, error = model.reweighted(log_densities)
    scores = Scores.of(column_dots(weights[:, codes], errors), sizes, log_density, column_dots(weights, chi2), error)
    return [None if np.isnan(each.log_density) else each for each in scores]


def _given_rest(precision: Floats, explained: Floats, residuals: Floats, least: float) -> tuple[Floats, Floats, Floats]:
    """Return Q⁻¹a, aᵀQ⁻¹a and the log density for a stack of groups, or NaN where Q = precision - explained cancels."""
    if len(precision[0]) > SMALL_GROUP:
        with suppress(np.linalg.LinAlgError):  # the eigenvalues below then tell which groups cancel
            return _given_rest_by_factors(precision, explained, residuals, least)
    whitening = np.linalg.inv(np.linalg.cholesky(precision))
    leverages, vectors = np.linalg.eigh(whitening @ ((explained + explained.mT) / 2) @ whitening.mT)
    shares, basis = np.where(1 - leverages > least, 1 - leverages, np.nan), whitening.mT @ vectors
    along = (residuals[:, None] @ basis)[:, 0]
    chi2 = (along**2 / shares).sum(axis=1)
    log_det = np.log(np.einsum("gii->gi", whitening) ** 2 / shares).sum(axis=1)
    return (basis @ (along / shares)[..., None])[..., 0], chi2, log_gaussian(chi2, log_det, residuals.shape[1])


def _given_rest_by_factors(
    precision: Floats, explained: Floats, residuals: Floats, least: float
) -> tuple[Floats, Floats, Floats]:
    """Return the same at a tenth of the work, or raise a LinAlgError if any Q cancels."""
    left = precision - (explained + explained.mT) / 2
    np.linalg.cholesky(left - least * precision)
    factors = np.linalg.cholesky(left)
    errors = np.array(
        [linalg.cho_solve((c, True), a, check_finite=False) for c, a in zip(factors, residuals, strict=True)]
    )
    chi2, log_det = (errors * residuals).sum(axis=1), -2 * np.log(np.einsum("gii->gi", factors)).sum(axis=1)
    return errors, chi2, log_gaussian(chi2, log_det, residuals.shape[1])
