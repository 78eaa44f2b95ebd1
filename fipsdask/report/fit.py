"""How the model fits a bounded sample of the observations, whose rows of H are in memory."""

from dataclasses import dataclass
from functools import cached_property

import dask.array as da
import numpy as np
import pandas as pd
lazy from scipy import stats

from fipsdask.draws.draws import Draws
from fipsdask.linalg.arrays import Floats, Ints
from fipsdask.linalg.covariances import composites, varying
from fipsdask.model.covariances.student import errors_like
from fipsdask.model.inputs import Inputs
from fipsdask.model.operators.arranged import arrange
from fipsdask.model.operators.matrices import Array
from fipsdask.model.operators.operator import Operator
from fipsdask.model.space import Space
from fipsdask.model.vector import Vector
from fipsdask.posterior.members.fit import ObservationSample
from fipsdask.posterior.posterior import Posterior
from fipsdask.report import levels

MOST_ROWS, MOST_VALUES = 2500, 2_500_000  # of the replicated observations
MOST_FACTORED = 200  # rows of a covariance whose unknown scale takes a factorization for each draw
DRAWS, FEW_DRAWS, LARGE_STATE = 200, 64, 200_000
Z95 = 1.96
BACKGROUNDS = ("background", "boundary", "offset")  # blocks of the state, also with a gas after an underscore


@dataclass(frozen=True, eq=False)
class ObservationFit:
    space: Space
    table: pd.DataFrame  # `observed`, `prior`, `posterior`, `error_std` and `predictive_std`, in the order of `space`
    replicated: Floats | None  # draw x observation, unless nothing can be drawn
    sample: ObservationSample | None  # which tasks that only draw are spared
    df: Floats | None = None  # of the errors, if any is Student-t

    @classmethod
    def of(cls, posterior: Posterior, sample: ObservationSample, replicated: Floats | None) -> ObservationFit:
        problem, rows = posterior.problem, sample.rows
        df = None if problem.obs_cov.df is None else problem.obs_cov.df[rows]
        columns = {
            "observed": problem.obs.values[rows],
            "prior": (sample.forward @ problem.prior).values + _offset(problem, rows),
            "posterior": (sample.forward @ posterior.mean).values + _offset(problem, rows),
            "error_std": error_stds(posterior)[rows],
            "predictive_std": np.nan if replicated is None else replicated.std(axis=0, ddof=1),
        }
        if replicated is not None and df is not None:  # whose std may not exist: this one gives the same interval
            low, high = np.quantile(replicated, [0.025, 0.975], axis=0)
            columns["predictive_std"] = (high - low) / (2 * Z95)
        return cls(sample.forward.rows, pd.DataFrame(columns), replicated, sample, df)

    @cached_property
    def standardized(self) -> Floats:
        """Each residual over the std of its error, or if that is Student-t, the normal deviate that is as rare."""
        z = np.asarray((self.table["observed"] - self.table["posterior"]) / self.table["error_std"])
        if self.df is None:
            return z
        beyond = np.maximum(stats.t.sf(np.abs(z), self.df), np.finfo(float).tiny)
        return np.where(np.isinf(self.df), z, np.sign(z) * stats.norm.isf(beyond))

    def independent(self, rows: Ints) -> float:
        """Return how many independent rows would give a mean square that varies as much as that of some rows."""
        if self.replicated is None:
            return len(rows)
        own = self.table.iloc[rows]
        errors = (self.replicated[:, rows] - own["posterior"].to_numpy()) / own["error_std"].to_numpy()
        squares = np.mean(errors**2, axis=1)
        return min(float(2 * squares.mean() ** 2 / squares.var()), len(rows))

    def baseline(self, posterior: Posterior, prior: Floats | None = None) -> Floats | None:
        """Return the modelled values without any flux, if there is a background and the model is linear.

        `prior` gives each observation's baseline a priori. By default that is the offset and the background's blocks.
        """
        assert self.sample is not None
        problem, chosen = posterior.problem, background_of(posterior.space)
        if posterior.plan.runs is not None or (prior is None and problem.offset is None and not chosen.any()):
            return None
        state = posterior.mean.values - (0 if prior is None else problem.prior.values)
        solved = (self.sample.forward @ Vector(state * chosen, posterior.space)).values
        return solved + (_offset(problem, self.sample.rows) if prior is None else prior[self.sample.rows])

    def scores(self) -> pd.DataFrame:
        """Return each group's errors, as modelled less observed, and the share within its 95% predictive intervals."""
        observed, prior, posterior, _, spread = self.table.to_numpy().T
        found = []
        for _, name, rows, _ in levels.groups(self.space):
            scores = {"series": name, "count": len(rows)}
            for stage, modelled in (("prior", prior), ("posterior", posterior)):
                errors = modelled[rows] - observed[rows]
                scores |= {f"{stage}_bias": errors.mean(), f"{stage}_rmse": np.sqrt((errors**2).mean())}
            if self.replicated is not None:
                scores["within_interval"] = (np.abs(errors) <= Z95 * spread[rows]).mean()
            found.append(scores)
        return pd.DataFrame(found).set_index("series")


def error_stds(posterior: Posterior) -> Floats:
    """Return the std or the scale of each observation's error, with gamma, and any Unknowns at their medians."""
    problem, errors = posterior.problem, posterior.problem.obs_cov.matrix
    if problem.parameters:
        errors = varying.at(errors, problem.parameters.values(posterior.unknowns["q0.5"].to_numpy()))
    return np.sqrt(np.abs(errors.diagonal()) / posterior.gamma)


def is_background(block: str) -> bool:
    return block.partition("_")[0] in BACKGROUNDS


def background_of(space: Space) -> np.ndarray:
    """Return which elements of a state belong to the background."""
    return np.repeat(list(map(is_background, space.blocks)), list(map(len, space.blocks.values())))


def thinned(posterior: Posterior, count: int) -> ObservationSample:
    """Return as much of the posterior's sample as is cheap to replicate `count` times."""
    sample, is_costly = posterior.sample, varying.scales_of(posterior.problem.obs_cov.matrix)
    most = min(MOST_FACTORED if is_costly else MOST_ROWS, max(MOST_VALUES // count, 1))
    if len(sample.rows) <= most:
        return sample
    kept = np.random.default_rng(0).permutation(len(sample.rows)) < most  # a stride could alias with sites or hours
    matrix, which = sample.forward.matrix, np.flatnonzero(kept)
    rows = Array.of(matrix.whole().take(which)) if posterior.plan.runs is None else arrange(matrix, which)
    return ObservationSample(sample.rows[kept], Operator(rows, sample.forward.rows.where(kept), sample.forward.cols))


def replications(states: Draws, sample: ObservationSample) -> da.Array:
    """Return lazy draw x observation: the sample, observed anew with its errors."""
    problem = states.origin.inputs
    matrix = composites.submatrix(problem.obs_cov.matrix, sample.rows)
    errors = errors_like(problem.obs_cov, matrix, sample.forward.rows, sample.rows)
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
