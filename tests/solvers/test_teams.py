"""Many threads add their tiles up between them and look ahead in the factorization, and give the answer of few."""

from dataclasses import replace

import numpy as np
import pytest
from dask.sizeof import sizeof
from scipy import sparse

import fipsdask as fd
from fipsdask.errors import NotPositiveError
from fipsdask.linalg.arrays import even_edges
from fipsdask.linalg.tiles import Symmetric
from fipsdask.model.operators import matrices
from fipsdask.posterior import solving
from fipsdask.posterior.solving import plan
from fipsdask.runtime.scratch import Scratch
from fipsdask.solvers.gaussian import factorization
from fipsdask.solvers.statistics.values import Statistics
from fipsdask.store.checkpoints import Checkpoints
from fipsdask.store.forward import StoredForward
from tests.solvers.test_checkpoints import spying
from tests.solvers.test_plan import shaped


def plan_for(monkeypatch, workers, **changes):
    def planned(problem, method, **_):
        return replace(plan(problem, method, workers=workers, memory="4GB"), **changes)

    monkeypatch.setattr(solving, "plan", planned)


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Store 720 observations in 24 blocks, and give them with the textbook mean."""

    def make(n=30, density=1.0):
        monkeypatch.setattr(matrices.Matrix, "block_height", 30)
        rng = np.random.default_rng(0)
        H, y = rng.random((720, n)) * (rng.random((720, n)) < density), rng.normal(5, 1, 720)
        empty = shaped(720, n, H if density == 1 else sparse.csr_array(H))
        obs = fd.Vector(y, empty.obs.space)
        fd.Problem(empty.prior, empty.prior_cov, obs, empty.obs_cov, empty.forward).to_zarr(tmp_path / "p")
        return fd.open_problem(tmp_path / "p"), np.linalg.solve(H.T @ H + np.eye(n), H.T @ y + 1), H

    return make


@pytest.mark.parametrize("is_kept", [False, True])
@pytest.mark.parametrize(("workers", "patches", "rounds", "density"), [(5, 1, 1, 1), (11, 3, 3, 1), (64, 2, 2, 0.1)])
def test_teams_give_the_textbook_answer(stored, tmp_path, monkeypatch, workers, patches, rounds, density, is_kept):
    problem, mean, H = stored(density=density)
    plan_for(monkeypatch, workers, gram_tile=8, patch_count=patches, rounds=rounds)
    reads = spying(monkeypatch, StoredForward, "load_band")
    posterior = fd.solve(problem, "state", workdir=tmp_path if is_kept else None)
    assert len(reads) == 24 * patches
    np.testing.assert_allclose(posterior.mean.values, mean, 1e-9)
    np.testing.assert_allclose(posterior.modeled_obs.values, H @ mean, atol=1e-9)


def test_a_kill_costs_one_round(stored, tmp_path, monkeypatch):
    problem, mean, _ = stored()
    plan_for(monkeypatch, 8, gram_tile=8, patch_count=2, rounds=3)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        spying(patch, StoredForward, "load_band", fail_at=35)
        fd.solve(problem, "state", workdir=tmp_path)
    assert len(list(tmp_path.glob("fipsdask-checkpoints-*/statistics/*/gram-0-0"))) == 1
    reads = spying(monkeypatch, StoredForward, "load_band")
    np.testing.assert_allclose(fd.solve(problem, "state", workdir=tmp_path).mean.values, mean, 1e-9)
    assert len(reads) == 16


def test_more_workers_write_no_more(stored, monkeypatch):
    problem, written = stored(n=200)[0], {}
    for workers in (2, 32):
        with monkeypatch.context() as patch:
            plan_for(patch, workers)
            calls = spying(patch, Scratch, "put")
            fd.solve(problem, "state")
        written[workers] = sum(getattr(call[1], "nbytes", 0) for call in calls)
    assert 0 < written[32] <= written[2]


def test_the_planned_disk_does_not_grow_with_the_workers():
    problem = shaped(300_000, 24_000)
    two, *more = (fd.plan(problem, "state", workers=count, memory="8GB") for count in (2, 32, 500))
    assert all(each.rounds and each.disk_bytes <= 1.5 * two.disk_bytes for each in more)


def test_dask_knows_the_size_of_sums():
    empty = Statistics.zeros(1, [0, 100], np.zeros(100))
    assert sizeof(replace(empty, grams=[Symmetric([0, 100], {(0, 0): np.ones((100, 100))})])) >= 80_000


@pytest.mark.parametrize("band", [5, 40])
def test_looking_ahead_changes_no_bit_of_the_factor(tmp_path, band):
    lower = np.triu(np.tril(np.random.default_rng(0).random((40, 40))), -band) + 3 * np.eye(40)
    matrix, edges, kept = lower @ lower.T, even_edges(40, 5), Checkpoints.start(tmp_path, "key")

    def source(rows, columns):
        return matrix[rows, columns].copy() if matrix[rows, columns].any() else None

    def factor(source, **options):
        with Scratch() as scratch:
            return factorization.cholesky(source, edges, scratch, **options).times(np.eye(40))

    assert factorization.looks_ahead(32, 8)
    np.testing.assert_allclose(plain := factor(source), lower, atol=1e-12)
    np.testing.assert_array_equal(factor(source, slots=32, kept=kept), plain)
    if band == 40:  # every tile is then kept, and the matrix is not needed
        np.testing.assert_array_equal(factor(None, slots=32, kept=kept), plain)
    matrix[7, 7] = -1
    with pytest.raises(NotPositiveError) as failure:
        factor(source, slots=32)
    assert failure.value.position == 7


@pytest.mark.slow
@pytest.mark.parametrize("is_kept", [False, True])
def test_teams_on_a_cluster(stored, tmp_path, monkeypatch, client, is_kept):
    problem, mean, H = stored()
    plan_for(monkeypatch, 11, gram_tile=8, tile=8, patch_count=2, rounds=2)
    posterior = fd.solve(problem, "state", workdir=tmp_path if is_kept else None)
    np.testing.assert_allclose(posterior.mean.values, mean, 1e-9)
    np.testing.assert_allclose(posterior.variances.values, np.diag(np.linalg.inv(H.T @ H + np.eye(30))), 1e-9)
