"""Do the intervals cover as often as they claim? Draw a truth, simulate observations of it, and solve.

A truth's rank is the posterior probability below it. The central interval of a level covers the truths whose rank
is within half that level of one half.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import dask.array as da
import numpy as np
import pandas as pd

from fipsdask import limits
from fipsdask.draws.chunks import next_stage, whole_number
from fipsdask.draws.draws import Draws
from fipsdask.draws.reduction import reduce_draws
from fipsdask.errors import InputError
from fipsdask.inference.choice import is_gaussian
from fipsdask.inference.gaussians import gaussian_ranks
from fipsdask.inference.protocol import Product
from fipsdask.linalg.arrays import Floats, ValueOrRef, fetch
from fipsdask.linalg.conditioning import precision_times
from fipsdask.linalg.sampling import RandomStreams
from fipsdask.model.operators import matrices
from fipsdask.model.operators.operator import Operator, aggregation
from fipsdask.model.row_pass import RowPass
from fipsdask.model.space import Space
from fipsdask.posterior.checks import share_error
from fipsdask.posterior.posterior import Posterior
from fipsdask.posterior.solving import solve
from fipsdask.problem import Problem
from fipsdask.runtime.scratch import FolderPath
from fipsdask.runtime.staging import stream


def calibrate(
    problem: Problem,
    W: Operator | None = None,
    runs: int = 200,
    levels: float | Sequence[float] = (0.8, 0.95),
    seed: int | None = None,
    *,
    truth: Problem | None = None,
    method: str = "auto",
    workdir: FolderPath | None = None,
    effective_size: int | None = None,
) -> pd.DataFrame:
    """Return how often the posterior's intervals cover the truth, in simulated inversions.

    Each run draws a truth from the prior, Unknowns included, simulates its observations, and solves. A model covers its
    own simulations as often as it claims, unless the computation is at fault. The priors must be proper.

    Parameters
    ----------
    problem : Problem
        The model that is assumed when solving.
    W : Operator, optional
        The aggregates whose intervals are tested. By default they are the state's elements.
    runs : int, default 200
        The count of simulated sets of observations.
    levels : float or list of float, default (0.8, 0.95)
        The probabilities of the central intervals.
    seed : int, optional
        A seed, which makes the result repeatable.
    truth : Problem, optional
        Another model on the same labels to simulate from, to see what it costs to assume the wrong one.
    method, workdir, effective_size : optional
        As for `solve`.

    Returns
    -------
    pandas.DataFrame
        It has a row for each row of W and each Unknown. Each level has two columns, such as "coverage_0.8" and its
        standard error "error_0.8".

    Examples
    --------
    >>> fd.calibrate(fd.examples.two_regions(), runs=1000, levels=0.8, seed=1).round(2)
                  coverage_0.8  error_0.8
    block region
    flux  north           0.81       0.01
          south           0.81       0.01
    """
    claimed = np.atleast_1d(np.asarray(levels, float))
    limits.check(claimed.size, limits.QUANTILES, "The count of levels")
    if claimed.ndim != 1 or not len(claimed) or not ((claimed > 0) & (claimed < 1)).all():
        raise InputError(f"Levels must lie strictly between 0 and 1, such as 0.95 for 95%, not {levels}.")
    source = problem if truth is None else truth
    for given in (problem, source):
        if not isinstance(given, Problem):
            raise TypeError(f"Expected a Problem, not {type(given).__name__}. A Posterior has one as `.problem`.")
    W = _identity(problem.prior.space) if W is None else aggregation(W, problem.prior.space)
    states = source.draws(whole_number(runs, "count of runs", most=limits.RUNS), seed, workdir=workdir)
    observed = states.predict() if truth is None else _identity(problem.obs.space) @ states.predict()
    solved, covered = (
        partial(solve, method=method, workdir=workdir, effective_size=effective_size),
        partial(_coverage, levels=claimed),
    )
    if is_gaussian(problem):
        post = solved(problem)  # whose scratch files the lazy ranks read
        (coverage,) = reduce_draws([_ranks_at_once(post, W, states, observed)], covered, states.origin.scratch)
    else:
        coverage = covered(np.column_stack(list(_ranks_by_run(problem, solved, W, states, observed))))
    drawn = problem.parameters.labels.intersection(source.parameters.labels, sort=False).rename("unknown")
    rows = Space({block: W.rows[block] for block in W.rows.blocks} | ({"unknown": drawn} if len(drawn) else {}))
    columns: dict[str, Floats] = {}
    for level, share in zip(claimed, coverage.T, strict=True):
        columns |= {f"coverage_{level:g}": share, f"error_{level:g}": share_error(share, runs)}
    return pd.DataFrame(columns, rows.index)


def _identity(space: Space) -> Operator:
    return Operator(matrices.identity(space.size), space, space)


def _coverage(ranks: Floats, levels: Floats) -> Floats:
    """Return the share of each row's ranks that each level covers."""
    return np.column_stack([(np.abs(ranks - 0.5) <= level / 2).mean(axis=1) for level in levels])


def _ranks_at_once(post: Posterior, W: Operator, states: Draws, observed: Draws) -> da.Array:
    """Return lazy ranks, run x aggregate. Without Unknowns Ŝ serves every run, and only the mean is new."""
    inference, prior = post.inference, post.problem.prior.values
    step = _Mean(inference.data.row_pass, inference.covariance, prior, post.prior_modeled_obs.values)
    height = max(observed.space.size, post.plan.panel_height)
    means = next_stage("estimate", step, observed.data, post.space.size, states.origin, height=height)
    errors = (W @ states).data - (W @ Draws(means, post.space, states.origin)).data
    variances = post.uncertainty(W)["posterior_std"].to_numpy() ** 2
    return errors.map_blocks(partial(gaussian_ranks, variances=variances), meta=np.empty((0, 0)))


@dataclass(frozen=True, eq=False)
class _Mean:
    """The posterior mean x0 + ŜHᵀR⁻¹(y - Hx0 - c) for each column y of a panel, from one pass over H."""

    row_pass: ValueOrRef[RowPass]
    covariance: Product
    prior: Floats
    prior_modeled: Floats

    def __call__(self, observed: Floats, _: RandomStreams) -> Floats:
        row_pass, gradient = fetch(self.row_pass), np.zeros((len(self.prior), observed.shape[1]))
        for rows, block in stream(row_pass):
            own = row_pass.order[rows]
            departures = observed[own] - self.prior_modeled[own, None]
            block.add_transposed_times(
                gradient, precision_times(row_pass.noise, own, row_pass.groups_in(rows), departures)
            )
        return self.prior[:, None] + self.covariance(gradient)


def _ranks_by_run(
    problem: Problem, solved: Callable[[Problem], Posterior], W: Operator, states: Draws, observed: Draws
) -> Iterator[Floats]:
    """Yield the ranks of each run's aggregates, and then of the Unknowns that have a truth."""
    weights, origin = W.matrix.whole(), states.origin
    theirs = origin.inputs.parameters.labels.get_indexer(problem.parameters.labels)
    numbers = np.column_stack([origin.unknowns, np.full(len(states), np.nan)])[:, theirs]
    has_truth = np.append(np.ones(weights.height, bool), theirs >= 0)
    for (values, totals), own in zip(_in_step(observed.data, (W @ states).data), numbers, strict=True):
        yield solved(problem.with_obs(values)).inference.ranks(weights, totals, own)[has_truth]


def _in_step(first: da.Array, second: da.Array) -> Iterator[tuple[Floats, Floats]]:
    """Yield the rows of two arrays, computing a chunk of both at a time."""
    for chunks in zip(first.blocks, second.rechunk({0: first.chunks[0]}).blocks, strict=True):
        yield from zip(*da.compute(*chunks), strict=True)
