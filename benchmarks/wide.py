"""The observation method on a tower problem with a million elements."""

import numpy as np
import pandas as pd
from scipy import linalg, sparse
from scipy.spatial.distance import cdist

import fipsdask as fd
from benchmarks.harness import Setting, cluster, report_ratio, write_store
from benchmarks.state import solved_mean
from benchmarks.workloads import Workload

SITES, SEEN_STEPS, PARTICLES = 25, 12, 100
TIME_SCALE, SPACE_SCALE = 30.0, 8.0


def footprints(m: int, steps: int, side: int, rng: np.random.Generator) -> sparse.csr_array:
    """Rows by site and then time. Each holds where particles were, as they drift upwind and spread."""
    site, turn = np.divmod(np.arange(m), -(-m // SITES))
    last = SEEN_STEPS - 1 + turn * (steps - SEEN_STEPS + 1) // (turn.max() + 1)
    back, wind = np.arange(SEEN_STEPS)[:, None], rng.normal(0, 1.2, (2, m, 1, 1))
    centres = rng.uniform(0.2 * side, 0.8 * side, (2, SITES))[:, site, None, None] + wind * back
    places = np.rint(centres + rng.normal(size=(2, m, SEEN_STEPS, PARTICLES)) * (2 + back / 3)).astype(int) % side
    columns = ((last[:, None, None] - back) * side + places[0]) * side + places[1]
    rows = np.repeat(np.arange(m), SEEN_STEPS * PARTICLES)
    return sparse.csr_array((rng.random(rows.size) / PARTICLES, (rows, columns.ravel())), (m, steps * side**2))


def tower_problem(setting: Setting, steps: int = 240) -> tuple[Workload, fd.Problem]:
    rng, steps, side = setting.rng(), setting.vary(steps), setting.vary(64)
    work = Workload.around(footprints(setting.vary(6_000), steps, side, rng), rng)
    index = pd.MultiIndex.from_product([range(steps), range(side), range(side)], names=["step", "y", "x"])
    prior = fd.Kronecker(fd.Exponential("step", TIME_SCALE), fd.Exponential(["y", "x"], SPACE_SCALE))
    return work, work.problem(index, prior)


def _yadav_michalak(work: Workload, steps: int, side: int) -> np.ndarray:
    """HBHᵀ one step of HB at a time, skipping the rows that do not see a step; then a dense solve."""
    points = np.indices((side, side)).reshape(2, -1).T
    in_space = np.exp(-cdist(points, points) / SPACE_SCALE)
    in_time = np.exp(-np.abs(np.subtract.outer(np.arange(steps), np.arange(steps))) / TIME_SCALE)
    scaled = (work.forward @ sparse.diags_array(work.prior_std)).tocsc()
    by_step = [scaled[:, t * side**2 : (t + 1) * side**2].tocsr() for t in range(steps)]
    seeing = [np.flatnonzero(np.diff(part.indptr)) for part in by_step]
    # Each row's steps lie side by side, so that one batched product mixes them for a run of steps of HB.
    total, m = np.diag(work.obs_std**2), len(work.obs)
    spread, step_of = np.empty((m, SEEN_STEPS, side**2)), np.empty((m, SEEN_STEPS), int)
    seen, mixed, rows_at = np.zeros(m, int), np.empty(spread.shape), []
    for t, rows in enumerate(seeing):
        rows_at.append(by_step[t][rows])
        spread[rows, seen[rows]], step_of[rows, seen[rows]] = rows_at[t].toarray() @ in_space, t
        seen[rows] += 1
    for start in range(0, steps, SEEN_STEPS):
        run = np.arange(start, min(start + SEEN_STEPS, steps))
        np.matmul(in_time[run[:, None], step_of[:, None, :]], spread, out=mixed[:, : len(run)])
        for k, t in enumerate(run):
            total[seeing[t]] += rows_at[t].toarray() @ mixed[:, k].T
    weights = linalg.solve(total, work.obs - work.forward @ work.prior, assume_a="pos")
    return work.prior + work.prior_std * (in_time @ (scaled.T @ weights).reshape(steps, -1) @ in_space).ravel()


def wide(setting: Setting) -> None:
    """m 6,000, 240 steps of 64 x 64 cells of which a row sees 12, against the Yadav-Michalak product."""
    work, problem = tower_problem(setting)
    store = write_store("wide", problem, setting)
    steps, side, _ = problem.prior.space["flux"].levshape
    with cluster():
        report_ratio("wide", *setting.race(lambda: _yadav_michalak(work, steps, side), lambda: solved_mean(store)), 10)
