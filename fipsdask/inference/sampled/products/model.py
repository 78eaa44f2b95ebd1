"""A problem as chains sample it through products: the likelihood on rows, and the prior by its root."""

import logging
from dataclasses import replace
from functools import cached_property
from math import prod

import numpy as np
from scipy import sparse

from fipsdask.inference.hamiltonian import Coordinates
from fipsdask.inference.sampled.forward import DENSE_ENTRIES
from fipsdask.inference.sampled.model import SampledModel
from fipsdask.inference.sampled.prior import Prior
from fipsdask.inference.sampled.products import fit, peak
from fipsdask.inference.sampled.products.rooted import Rooted
from fipsdask.inference.sampled.row_model import RowModel
from fipsdask.inference.sampled.rows import RowLikelihood
from fipsdask.inference.sampled.scales import Scales
from fipsdask.inference.unknowns.density import coordinates
from fipsdask.linalg.arrays import Floats, ValueOrRef, cut
from fipsdask.linalg.covariances import composites, varying
from fipsdask.linalg.covariances.inverses import inverse
from fipsdask.linalg.covariances.roots import Root, premultiply, selection
from fipsdask.linalg.covariances.structures import CovarianceMatrix, Diagonal
from fipsdask.runtime.scratch import Scratch
from fipsdask.solvers.gaussian.factorization import root_of
from fipsdask.solvers.gaussian.prior import with_flat
from fipsdask.solvers.planning import chains

logger = logging.getLogger(__name__)

FLAT_MARGIN = 10.0  # times the widest posterior std that a flat element can have
PROBES = 8


class ProductModel(RowModel):
    @cached_property
    def rooted(self) -> ValueOrRef[Rooted]:
        self.check_flat()
        return _rooted_of(self, self.likelihood)

    def coordinates(self, gamma: float) -> ValueOrRef[Coordinates]:
        sizes = self.data.plan.sizes
        if sizes.student:
            logger.warning(
                "Student-t errors can give a posterior several peaks, and the iterative method samples about one only. "
                "Look at the observations' weights: if most of one instrument's are low, another peak may trust it."
            )
        ranks = chains.most_directions(sizes), chains.held_directions(sizes)
        return self.scratch.call("find mode", _fit, gamma, self.rooted, self.prior[1], ranks, self.scratch)

    def mode(self, gamma: float, start: Floats, numbers: Floats) -> Floats:
        scales = self.prior[1]
        logs = scales.logs(coordinates(scales.parameters, numbers))
        return self.scratch.call("find mode", _mode, gamma, self.rooted, logs)


def coordinates_of(model: SampledModel, likelihood: RowLikelihood, gamma: float) -> ValueOrRef[Coordinates]:
    """Return product coordinates for a small model of any kind, whose observations are given as a few rows."""
    rooted, rows = _rooted_of(model, likelihood), len(likelihood.observed)
    return model.scratch.call("find mode", _fit, gamma, rooted, model.prior[1], (rows, rows), model.scratch)


def _rooted_of(model: SampledModel, likelihood: ValueOrRef[RowLikelihood]) -> ValueOrRef[Rooted]:
    inputs, (prior, scales) = model.data.inputs, model.prior
    matrix = varying.at(inputs.prior_cov.matrix, dict.fromkeys(inputs.parameters, 1.0))
    standardize = sparse.diags_array(1 / prior.std) @ selection(model.free, matrix.size)
    root = premultiply(standardize.tocsr(), root_of(matrix, model.scratch))
    bounded = composites.submatrix(matrix, model.free[prior.lognormal : len(prior.lower)])
    given = likelihood, prior, root, bounded, scales.logs(scales.start)
    return model.scratch.call("invert prior", _rooted, model.scratch, *given)


def _rooted(
    scratch: Scratch, likelihood: RowLikelihood, prior: Prior, root: Root, bounded: CovarianceMatrix, logs: Floats
) -> ValueOrRef[Rooted]:
    precision = None
    if bounded.size and not isinstance(bounded, Diagonal):
        precision = inverse(composites.scaled(bounded, bounded.diagonal() ** -0.5))
    rooted = Rooted(likelihood, prior, root, np.ones(root.shape[1]), precision)
    if prior.is_flat.any():
        root, proper = with_flat(root, np.flatnonzero(prior.is_flat), _flat_root(rooted, logs))
        rooted = replace(rooted, root=root, proper=proper)
    if not sparse.issparse(root) and prod(root.shape) <= DENSE_ENTRIES:
        rooted = replace(rooted, root=root @ np.eye(root.shape[1]))
    return scratch.put(rooted)


def _flat_root(rooted: Rooted, logs: Floats) -> Floats:
    """Return columns for the flat elements, so long that the fit, which takes them for a prior, is not misled."""
    placed = rooted.place(np.zeros((1, len(rooted.proper))), logs[None])
    seen = fit.Sensitivity(rooted, placed.state[0], placed.slope[0], logs)
    flat = selection(np.flatnonzero(rooted.prior.is_flat), len(rooted.prior.mean))
    runs = cut(flat.shape[0], fit.PANEL_ENTRIES // max(seen.shape))
    columns = np.vstack([rooted.likelihood.pushed(seen.jacobian, flat[some].toarray()) for some in runs]) * seen.scales
    # The other elements widen a flat one's posterior by at most the root of their largest curvature, or of its trace.
    probes = np.random.default_rng(0).standard_normal((seen.shape[0], PROBES))
    trace = np.square(seen.T @ probes).sum() / PROBES
    return FLAT_MARGIN * np.sqrt(1 + trace) * np.linalg.inv(np.linalg.qr(columns.T, "r"))


def _with_gamma(rooted: Rooted, gamma: float) -> Rooted:
    return replace(rooted, likelihood=rooted.likelihood.with_gamma(gamma))


def _fit(
    gamma: float, rooted: Rooted, scales: Scales, ranks: tuple[int, int], scratch: Scratch
) -> ValueOrRef[Coordinates]:
    return scratch.put(fit.fit(_with_gamma(rooted, gamma), scales, *ranks))


def _mode(gamma: float, rooted: Rooted, logs: Floats) -> Floats:
    return peak.state_mode(_with_gamma(rooted, gamma), logs)
