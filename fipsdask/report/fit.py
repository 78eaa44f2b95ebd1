"""How the model fits a bounded sample of the observations, whose rows of H are in memory."""

from collections.abc import Iterator
from dataclasses import dataclass

import dask.array as da
import numpy as np
import pandas as pd

from fipsdask.draws.draws import Draws
from fipsdask.linalg.arrays import Floats, Ints, members
from fipsdask.linalg.covariances import composites, varying
from fipsdask.model.covariances.covariance import Covariance
from fipsdask.model.inputs import Inputs
from fipsdask.model.operators.matrices import Array
from fipsdask.model.operators.operator import Operator
from fipsdask.model.space import Space
from fipsdask.posterior.posterior import ObservationSample, Posterior
from fipsdask.report import levels

MOST_ROWS, MOST_VALUES = 2500, 2_500_000  # of the replicated observations
MOST_FACTORED = 200  # rows of a covariance whose unknown scale takes a factorization for each draw
DRAWS, FEW_DRAWS, LARGE_STATE = 200, 64, 200_000
Z95 = 1.96


@dataclass(frozen=True, eq=False)
class ObservationFit:
    space: Space
    table: pd.DataFrame  # `observed`, `prior`, `posterior`, `error_std` and `predictive_std`, in the order of `space`
    replicated: Floats | None  # draw x observation, unless nothing can be drawn

    @classmethod
    def of(cls, posterior: Posterior, sample: ObservationSample, replicated: Floats | None) -> ObservationFit:
        problem, rows = posterior.problem, sample.rows
        errors = problem.obs_cov.matrix
        if problem.parameters:
            errors = varying.at(errors, problem.parameters.values(posterior.unknowns["q0.5"].to_numpy()))
        columns = {
            "observed": problem.obs.values[rows],
            "prior": (sample.forward @ problem.prior).values + _offset(problem, rows),
            "posterior": (sample.forward @ posterior.mean).values + _offset(problem, rows),
            "error_std": np.sqrt(np.abs(errors.diagonal()[rows]) / posterior.gamma),
            "predictive_std": np.nan if replicated is None else replicated.std(axis=0, ddof=1),
        }
        return cls(sample.forward.rows, pd.DataFrame(columns), replicated)

    def groups(self) -> Iterator[tuple[str, Ints, pd.DataFrame]]:
        """Yield the name, rows and other labels of each site, or of each block that has no sites."""
        for block, own in self.space.slices.items():
            labels = levels.frame_of(self.space[block])
            if not len(labels):
                continue
            if (site := levels.site_of(labels)) is None or labels[site].is_unique:
                yield block, np.arange(own.start, own.stop), labels
                continue
            codes, sites = pd.factorize(labels[site])
            for name, rows in zip(sites, members(codes), strict=True):
                name = f"{block}, {name}" if len(self.space.blocks) > 1 else str(name)
                yield name, own.start + rows, labels.iloc[rows].drop(columns=site)

    def scores(self) -> pd.DataFrame:
        """Return each group's errors, as modelled less observed, and the share within its 95% predictive intervals."""
        observed, prior, posterior, _, spread = self.table.to_numpy().T
        found = []
        for name, rows, _ in self.groups():
            scores = {"series": name, "count": len(rows)}
            for stage, modelled in (("prior", prior), ("posterior", posterior)):
                errors = modelled[rows] - observed[rows]
                scores |= {f"{stage}_bias": errors.mean(), f"{stage}_rmse": np.sqrt((errors**2).mean())}
            if self.replicated is not None:
                scores["within_interval"] = (np.abs(errors) <= Z95 * spread[rows]).mean()
            found.append(scores)
        return pd.DataFrame(found).set_index("series")


def thinned(posterior: Posterior, count: int) -> ObservationSample:
    """Return as much of the posterior's sample as is cheap to replicate `count` times."""
    sample, is_costly = posterior.sample, varying.scales_of(posterior.problem.obs_cov.matrix)
    most = min(MOST_FACTORED if is_costly else MOST_ROWS, max(MOST_VALUES // count, 1))
    if len(sample.rows) <= most:
        return sample
    kept = np.random.default_rng(0).permutation(len(sample.rows)) < most  # a stride could alias with sites or hours
    rows = Array.of(sample.forward.matrix.whole().take(np.flatnonzero(kept)))
    return ObservationSample(sample.rows[kept], Operator(rows, sample.forward.rows.where(kept), sample.forward.cols))


def replications(states: Draws, sample: ObservationSample) -> da.Array:
    """Return lazy draw x observation: the sample, observed anew with its errors."""
    problem = states.origin.inputs
    errors = Covariance(composites.submatrix(problem.obs_cov.matrix, sample.rows), sample.forward.rows)
    return states.predict(sample.forward, errors, _offset(problem, sample.rows)).data


def _offset(problem: Inputs, rows: Ints) -> Floats:
    return np.zeros(len(rows)) if problem.offset is None else problem.offset.values[rows]


def enough_draws(posterior: Posterior) -> int:
    """Return how many draws a figure gets: fewer where each is dear."""
    return FEW_DRAWS if posterior.method == "iterative" or posterior.space.size > LARGE_STATE else DRAWS


def fit(posterior: Posterior, seed: int) -> ObservationFit:
    """Return the fit of a problem that has observations, from draws of its own."""
    sample = thinned(posterior, count := enough_draws(posterior))
    if posterior.problem.indefinite:
        return ObservationFit.of(posterior, sample, None)
    return ObservationFit.of(posterior, sample, replications(posterior.draws(count, seed), sample).compute())
