"""What a posterior says of aggregates Wx, computed a panel of W's rows at a time."""

import logging
from functools import partial
from typing import Literal

import numpy as np
import pandas as pd
from distributed.system import MEMORY_LIMIT

from fipsdask.errors import PlanError
from fipsdask.inference.protocol import Inference, Product
from fipsdask.linalg.arrays import EPSILON, Floats, cut
from fipsdask.linalg.blocks import Block
from fipsdask.linalg.covariances.structures import Diagonal
from fipsdask.linalg.quadratic import quadratic_forms
from fipsdask.model.covariances.marginal import Marginal
from fipsdask.model.labels import counted
from fipsdask.model.space import Space
from fipsdask.runtime.resources import in_bytes
from fipsdask.solvers.statistics.passes import Pass

logger = logging.getLogger(__name__)

# A variance is zero within this share of the largest that its weights and the prior's stds could give.
ROUNDOFF = 1e-10


def sandwich(data: Pass, times: Product, weights: Block, middle: Literal["covariance", "kernel"]) -> Floats:
    """Return WŜWᵀ or WAWᵀ."""
    if (size := 8.0 * weights.height**2) > MEMORY_LIMIT / 4:
        raise PlanError(
            f"The {middle} of {weights.height:,} aggregates takes {in_bytes(size)}, over a quarter of this machine's "
            "memory. Pass a W with fewer rows, or ask for their stds alone with uncertainty(W)."
        )
    parts = data.by_panels(f"aggregate {middle}", _sandwich, weights.height, times, weights)
    return np.hstack(parts) if parts else np.zeros((0, 0))


def _sandwich(rows: slice, times: Product, weights: Block) -> Floats:
    return weights.times(times(weights.take(rows).dense().T))


def variances(inference: Inference, weights: Block) -> tuple[Floats, Floats]:
    """Return diag WBWᵀ and diag WŜWᵀ."""
    data = inference.data
    runs, prior = cut(weights.height, -(-weights.height // data.plan.resources.slots)), data.inputs.prior_cov
    if isinstance(prior.matrix, Diagonal) or not runs:  # less work than sending it
        before = _prior_variances(slice(0, weights.height), weights, prior.marginal, 1)
    else:
        before = np.concatenate(
            data.scratch.map("prior variances", _prior_variances, runs, weights, prior.marginal, data.plan.panel)
        )
    return before, inference.spreads(weights) if runs else np.zeros(0)


def _prior_variances(rows: slice, weights: Block, prior: Marginal, panel: int) -> Floats:
    return prior.evaluate(partial(quadratic_forms, rows=weights.take(rows).csr(), panel=panel))


def times_pseudoinverse(kernel: Floats, weights: Block) -> Floats:
    """Return WAW⁺ from WAWᵀ, as W⁺ = Wᵀ(WWᵀ)⁺."""
    values = weights.values.astype(np.float64)
    gram = Block.of(values @ values.T).dense()
    norms = np.sqrt(np.diagonal(gram))
    scale = 1 / np.where(norms > 0, norms, 1.0)
    # Rows of W may differ in size by many orders, so the rank is judged with each scaled to unit length.
    eigenvalues, vectors = np.linalg.eigh(scale[:, None] * gram * scale)
    kept = eigenvalues > 100 * len(gram) * EPSILON
    scaled = vectors * scale[:, None]
    spanning, dropped = scaled[:, kept], scaled[:, ~kept]
    roots = np.sqrt(eigenvalues[kept])
    half = spanning / roots
    product = kernel @ half @ half.T
    null, _ = np.linalg.qr(dropped)
    return product - product @ null @ null.T


def uncertainty_table(before: Floats, after: Floats, bound: Floats, space: Space, is_definite: bool) -> pd.DataFrame:
    """Return stds and their reduction. `bound` is the largest variance that each row could have a priori."""
    bound = np.where(np.isfinite(bound), bound, 0.0)
    certain = np.abs(before) <= 8 * EPSILON * bound  # all that is left of an exact zero
    # Only a row without prior variance can lack it afterwards. Elsewhere a wide prior must not hide a negative one.
    slack = np.where(np.abs(before) <= ROUNDOFF * bound, ROUNDOFF, 64 * EPSILON) * bound
    stds = {}
    for name, variance in (("prior", before), ("posterior", after)):
        negative = (variance < -slack) & (not is_definite)
        if negative.any():
            logger.warning(
                "The %s variance is negative for %s: %s. A covariance is not positive semidefinite, so the std "
                "and the reduction there are NaN.",
                name,
                counted(int(negative.sum()), "row"),
                space.quote(np.flatnonzero(negative)),
            )
        variance = np.where(certain & (is_definite or name == "prior"), 0.0, np.maximum(variance, 0.0))
        stds[f"{name}_std"] = np.where(negative, np.nan, np.sqrt(variance))
    reduction = 1 - stds["posterior_std"] / np.where(stds["prior_std"] > 0, stds["prior_std"], np.nan)
    return pd.DataFrame(stds | {"reduction": reduction}, space.index)
