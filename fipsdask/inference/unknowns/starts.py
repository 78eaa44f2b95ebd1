"""Where the search for the Unknowns starts: at values that carry the problem's own units."""

from collections.abc import Callable

import numpy as np

from fipsdask.linalg.arrays import Floats
from fipsdask.linalg.covariances import composites, varying
from fipsdask.linalg.covariances.dependence import Variances
from fipsdask.linalg.covariances.varying import Values, VaryingScale
from fipsdask.model.inputs import Aligned
from fipsdask.model.unknown import Parameter, Parameters

LEAST_GAP = 0.8  # in log units. Sites that disagree give two peaks only once one's error is √5 times the other's.
MOST_HANDOVERS = 4


def starting_values(inputs: Aligned, information: Callable[[Values], Floats] | None = None) -> dict[Parameter, float]:
    """Return the median of each proper prior, and for a flat one a value of the size of what it governs.

    A flat length starts at the extent of its points, and a flat std where it alone would explain the spread of the
    observations. For a std in B, that takes `information`, which gives diag(HᵀR⁻¹H) at some values.
    """
    values = {p: 1.0 if p.unknown.is_flat else float(p.unknown.quantile(0.5)) for p in inputs.parameters}
    prior, noise = inputs.prior_cov.matrix, inputs.obs_cov.matrix
    left = [p for p in inputs.parameters if p.unknown.is_flat]
    for part in [*composites.walk(prior), *composites.walk(noise)]:
        if isinstance(part, VaryingScale) and part.key in left:
            values[part.key] = float(np.linalg.norm(np.ptp(part.points, axis=0))) or 1.0
            left.remove(part.key)
    if in_noise := [p for p in left if p in varying.keys_of(noise)]:
        errors = Variances.of(noise)
        for p in in_noise:
            if (own := errors.due_to(p, values)).any():
                seen = inputs.row_pass.values[own > 0]
                spread = seen - seen.mean() if np.ptp(seen) else seen
                values[p] = float(np.mean(spread**2 / own[own > 0])) ** 0.5 or 1.0
    if information is not None and (in_prior := [p for p in left if p not in in_noise]):
        spreads, weights = Variances.of(prior), information(values)
        for p in in_prior:
            if signal := float(weights @ spreads.due_to(p, values)):
                values[p] = (inputs.shape[0] / signal) ** 0.5
    return values


def handovers(parameters: Parameters, start: Floats, peak: Floats) -> list[Floats]:
    """Return points at which other Unknowns take up a conflict, in the place of one that has grown most at a peak."""
    raised, found = peak - start, []
    for k in np.argsort(-raised).tolist():
        for own in sorted(map(parameters.positions, parameters.unknowns), key=lambda own: k not in own):
            if raised[k] - raised[own].min() > LEAST_GAP:
                point = peak.copy()
                point[own], point[k] = start[own] + raised[k], start[k] + raised.min()
                found.append(point)
    return found[:MOST_HANDOVERS]
