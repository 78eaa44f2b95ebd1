"""Whether to precondition by P's diagonal, beyond the prior's root.

Without it, every direction that the data hardly see has an eigenvalue near 1, and conjugate gradients deal with all of
those at once. Scaling pulls them apart. It pays only where the elements differ much in how well they are seen.
"""

from dataclasses import replace

import numpy as np

from fipsdask.linalg.arrays import Floats, cut
from fipsdask.linalg.covariances.roots import Root
from fipsdask.linalg.sampling import RandomStreams
from fipsdask.solvers.gaussian.iterative.estimates import PROBE_SEED
from fipsdask.solvers.gaussian.iterative.solution import IterativeSolution, Observed
from fipsdask.solvers.statistics.passes import Pass

PROBES, PANEL = 32, 16
WIDE_RANGE = 100.0  # of the diagonal, leaving out a hundredth at each end, from which it is always used
WORTHWHILE = 2.0  # how much it must otherwise narrow the eigenvalues


def curvature(data: Pass, observed: Observed, root: Root) -> Floats:
    """Return an estimate of diag LᵀHᵀR⁻¹HL."""
    probes = [RandomStreams(PROBE_SEED, some) for some in cut(PROBES, min(data.plan.panel, PANEL))]
    return np.sum(data.scratch.map("precondition", _squares, probes, observed, root), axis=0) / PROBES


def preconditioned(data: Pass, solution: IterativeSolution) -> IterativeSolution:
    """Return the solution with the diagonal that suits it best."""
    scaled = replace(solution, preconditioner=solution.diagonal)
    if not len(diagonal := solution.diagonal[solution.proper > 0]) or data.plan.panel < PANEL:
        return scaled
    low, high = np.quantile(diagonal, [0.01, 0.99])
    if high > WIDE_RANGE * low or data.scratch.call("precondition", _narrowing, solution) > WORTHWHILE:
        return scaled
    return replace(solution, preconditioner=np.where(solution.proper > 0, 1.0, solution.diagonal))


def _squares(noise: RandomStreams, observed: Observed, root: Root) -> Floats:
    return np.square(root.T @ observed.pulled_back(noise)).sum(axis=1)


def _narrowing(solution: IterativeSolution) -> float:
    draws = solution.perturbed(RandomStreams(PROBE_SEED, slice(PROBES, PROBES + PANEL)))
    return _scatter(draws) / _scatter(draws / np.sqrt(solution.diagonal)[:, None])


def _scatter(draws: Floats) -> float:
    """Return tr(M²) / tr(M)², which grows with the scatter of M's eigenvalues, from draws of N(0, M)."""
    gram = (scaled := draws / np.abs(draws).max()).T @ scaled
    between = gram[np.triu_indices(len(gram), 1)]
    return float(np.mean(between**2) / np.diagonal(gram).mean() ** 2)
