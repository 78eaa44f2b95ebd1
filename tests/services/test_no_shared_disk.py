"""Solves whose store, scratch files and checkpoints are on S3, by workers that each have a disk of their own."""

import gc
import os
import pickle
import subprocess
import sys
import time
from collections import Counter
from itertools import count, cycle
from pathlib import Path
from uuid import uuid4

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from distributed import Event
from filelock import Timeout
from scipy import stats

import fipsdask as fd
from fipsdask.linalg.arrays import fetch
from fipsdask.runtime import cache
from fipsdask.runtime.leases import Lease
from fipsdask.runtime.places import locate
from fipsdask.runtime.scratch import Scratch
from fipsdask.solvers.gaussian.sequential import schedule
from fipsdask.solvers.planning import projections
from tests.buckets import assert_no_keys, cluster_apart, worker_apart
from tests.cases import assert_close, blocks_of, line
from tests.clusters import until
from tests.proxy import TROUBLES, proxy_to
from tests.reference import Dense

METHODS = ["state", "observation", "sequential", "iterative"]

# Large enough that tiles, blocks and chunks of draws are objects, where smaller ones would travel in the graph.
RNG = np.random.default_rng(0)
STEPS, CELLS, ROWS = 6, 70, 480
STEP, CELL = np.indices((STEPS, CELLS)).reshape(2, -1)
STATE = fd.Space({"flux": pd.MultiIndex.from_arrays([STEP, CELL], names=["t", "x"])})
BACK = (np.arange(ROWS) * STEPS // ROWS)[:, None] - STEP
H, Y = RNG.random(BACK.shape) * (BACK >= 0) * (BACK < 3) / 10, RNG.normal(5, 1, ROWS)
B = np.exp(-np.abs(STEP[:, None] - STEP) / 2 - np.abs(CELL[:, None] - CELL) / 3)
DENSE = Dense(H=H, B=B, R=np.eye(ROWS), x0=np.ones(len(B)), y=Y)
PRIOR = fd.Kronecker(fd.Exponential("t", 2.0), fd.Exponential("x", 3.0))


def problem(forward=H, std=1.0):
    rows, obs_cov = line("obs", ROWS), fd.Independent().with_std(std)
    return fd.Problem(
        fd.Vector(np.ones(len(B)), STATE), PRIOR, fd.Vector(Y, rows), obs_cov, fd.Operator(forward, rows, STATE)
    )


@pytest.fixture(scope="module", autouse=True)
def several_tiles():
    with pytest.MonkeyPatch.context() as patch, blocks_of(400_000):
        for name in ("SMALLEST_TILE", "USUAL_TILE", "LARGEST_TILE"):
            patch.setattr(projections, name, 210)
        patch.setattr(schedule, "SPAN_BYTES", 400_000)
        yield


@pytest.fixture(scope="module")
def endpoint(s3):
    return os.environ["AWS_ENDPOINT_URL"]


@pytest.fixture(scope="module", autouse=True)
def proxy(endpoint):
    with proxy_to(endpoint) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", server.url)
        yield server


@pytest.fixture(scope="module")
def local_draws(tmp_path_factory):
    """Those of each method from a folder, in this process."""
    problem().to_zarr(folder := tmp_path_factory.mktemp("local") / "problem.zarr")
    return {method: drawn(fd.solve(fd.open_problem(folder), method)) for method in METHODS}


@pytest.fixture(scope="module")
def workers(proxy, local_draws, tmp_path_factory):
    with cluster_apart(tmp_path_factory.getbasetemp()) as client:
        yield client


@pytest.fixture(scope="module")
def store(workers):
    problem().to_zarr(url := "s3://stores/problem.zarr")
    return url


@pytest.fixture
def work():
    return f"s3://stores/{uuid4().hex}/my work [1]"


def drawn(posterior):
    return posterior.draws(80, seed=1, chunk=40).data.compute()


def assert_solves(store, method, work, local_draws):
    posterior = fd.solve(fd.open_problem(store), method, workdir=work)
    assert_close(posterior.mean.values, DENSE.mean, 1e-6)
    assert_close(drawn(posterior), local_draws[method], 1e-6)
    return posterior


def assert_no_scratch(s3, work):
    gc.collect()
    until(lambda: not [name for name in s3.find(work) if "fipsdask-scratch-" in name], 20)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_gives_the_local_answer_and_leaves_no_scratch(s3, store, work, local_draws, method):
    posterior = assert_solves(store, method, work, local_draws)
    W = fd.aggregate.sum(STATE, by="t")
    assert_close(posterior.cov(W).dense(), W.dense() @ DENSE.cov @ W.dense().T, 1e-6)
    found = posterior.draws(80, seed=1, chunk=40).quantile([0.1, 0.9])
    assert_close(np.asarray(found).T, np.quantile(local_draws[method], [0.1, 0.9], axis=0), 1e-6)
    posterior.to_zarr(f"{work}.zarr")
    assert_close(drawn(fd.open_posterior(f"{work}.zarr", work)), local_draws[method], 1e-6)
    assert_no_keys(*map(s3.cat_file, s3.find(work)), pickle.dumps(posterior.draws(2, seed=1).data))
    del posterior
    assert_no_scratch(s3, work)


@pytest.mark.parametrize("method", METHODS)
def test_a_worker_may_be_killed_with_its_disk(workers, endpoint, store, work, local_draws, tmp_path_factory, method):
    requests = count(1)

    def kill_midway(_, path):
        if "?" not in path and next(requests) == 4:
            victim.kill()

    address, disk = workers.scheduler.address, tmp_path_factory.getbasetemp()
    with proxy_to(endpoint, kill_midway) as own, worker_apart(address, disk, AWS_ENDPOINT_URL=own.url) as victim:
        until(lambda: len(workers.nthreads()) == 3)
        assert_solves(store, method, work, local_draws)
        assert victim.poll() == -9
    until(lambda: len(workers.nthreads()) == 2)


def test_requests_may_fail_or_be_slow(s3, workers, proxy, work, local_draws, monkeypatch):
    requests, troubles, seen = count(), cycle(TROUBLES), Counter()

    def spoil_some(*_):
        seen[trouble := next(troubles) if next(requests) % 23 == 0 else None] += 1
        return trouble

    monkeypatch.setattr(proxy, "choose", spoil_some)
    problem().to_zarr(f"{work}.zarr")
    for method in METHODS:
        assert_solves(f"{work}.zarr", method, work, local_draws)
    assert_no_scratch(s3, work)
    assert min(seen[trouble] for trouble in TROUBLES) >= 3


@pytest.mark.parametrize("trouble", TROUBLES)
def test_each_trouble_is_survived_by_each_kind_of_request(proxy, work, monkeypatch, trouble):
    seen = set()

    def spoil_the_first(method, path):
        is_first = (method, "?" in path) not in seen
        seen.add((method, "?" in path))
        return trouble if is_first else None

    monkeypatch.setattr(proxy, "choose", spoil_the_first)
    content, path = RNG.bytes(10**6), locate(work) / "large"
    with Lease(path.with_name("lock")):
        path.write_bytes(content)
    seen.discard(("GET", False))
    with cache.local_copy(path) as file:
        assert file.read_bytes() == content
    assert path.parent.files() == [path]


def test_a_second_solve_uses_the_checkpoints(store, proxy, work, monkeypatch):
    fd.solve(fd.open_problem(store), "state", workdir=work, checkpoints=f"{work}/kept")
    paths = []
    monkeypatch.setattr(proxy, "choose", lambda _, path: paths.append(path))
    again = fd.solve(fd.open_problem(store), "state", workdir=work, checkpoints=f"{work}/kept")
    assert_close(again.mean.values, DENSE.mean)
    assert [path for path in paths if "/kept/" in path] and not [path for path in paths if "forward-" in path]


def test_a_solve_that_lost_its_lock_leaves_the_checkpoints_alone(s3, store, proxy, work, monkeypatch):
    theirs = locate(work) / "kept/statistics/part-0123456789ab/zarr.json"

    def take_over(method, path):
        if method == "PUT" and "fipsdask-scratch-" not in path and path.endswith(".lock"):
            locked.append(path)
        elif locked and method == "GET" and "?" in path:  # the solve has its lock, and lists the checkpoints
            s3.pipe({f"{work}/kept/statistics/.lock": b"another's", str(theirs): b"{}"})
            locked.clear()

    locked = []
    monkeypatch.setattr(proxy, "choose", take_over)
    with pytest.raises(fd.BusyError, match="was lost"):
        fd.solve(fd.open_problem(store), "state", workdir=work, checkpoints=f"{work}/kept")
    assert [file for file in locate(f"{work}/kept").files() if "part-" in file.key] == [theirs]


def test_an_unknown_gives_the_local_answer(workers, work):
    unknown = problem(std=fd.Unknown("sigma", stats.lognorm(0.5)))
    unknown.to_zarr(f"{work}.zarr")
    remote = fd.solve(fd.open_problem(f"{work}.zarr"), workdir=work)
    sigmas = np.linspace(1, 4, 601)
    values, vectors = np.linalg.eigh(H @ B @ H.T)
    residual, variances = vectors.T @ (Y - H.sum(axis=1)), values + sigmas[:, None] ** 2 / 4
    logs = stats.norm.logpdf(residual, scale=variances**0.5).sum(axis=1) + stats.lognorm(0.5).logpdf(sigmas / 2)
    expected = 1 + B @ H.T @ vectors @ np.average(residual / variances, axis=0, weights=np.exp(logs - logs.max()))
    assert_close(remote.mean.values, expected, 1e-4)
    assert np.isfinite(drawn(remote)).all()


def test_chains_run_and_are_kept(s3, workers, work):
    rows, state, y = line("obs", 3), line("flux", 1), np.array([1.0, 2.0, 1.5])
    forward, prior_cov = fd.Operator(np.ones((3, 1)), rows, state), fd.Lognormal(fd.Independent().with_std(0.5))
    fd.Problem(fd.Vector([1.0], state), prior_cov, fd.Vector(y, rows), fd.Independent(), forward).to_zarr(
        f"{work}.zarr"
    )
    first, second = (fd.solve(fd.open_problem(f"{work}.zarr"), workdir=work, effective_size=200) for _ in range(2))
    x = np.linspace(0.01, 8, 2000)
    density = stats.lognorm(0.5, scale=np.exp(-0.125)).pdf(x) * stats.norm.pdf(y[:, None] - x).prod(axis=0)
    assert first.mean.values == second.mean.values == pytest.approx(np.average(x, weights=density), abs=0.1)
    assert any("/chains/" in name for name in s3.find(work))


def test_a_source_that_must_be_staged_is_written_with_no_shared_folder(s3, workers, proxy, work, monkeypatch):
    paths = []
    monkeypatch.setattr(proxy, "choose", lambda _, path: paths.append(path))
    monkeypatch.setattr("fipsdask.store.forward.band_limit", lambda _: 1)
    problem(da.from_array(H, (240, 210))).to_zarr(work)
    assert [path for path in paths if "fipsdask-scratch-" in path and "lease" not in path and "?" not in path]
    assert_no_scratch(s3, work)
    assert_close(fd.solve(fd.open_problem(work), workdir=f"{work}.work").mean.values, DENSE.mean)


def test_workers_that_share_nothing_are_told_to_give_a_url(store, work, tmp_path):
    stored = fd.open_problem(store)
    with dask.config.set({"temporary-directory": str(tmp_path)}):
        for use in (lambda: fd.solve(stored), lambda: stored.draws(5)):
            with pytest.raises(fd.PlanError, match=r"2 of the workers.*cannot see.*workdir='s3://bucket/work'"):
                use()
    with pytest.raises(fd.PlanError, match=r"cannot see.*`checkpoints`.*s3://"):
        fd.solve(stored, workdir=work, checkpoints=tmp_path)
    with pytest.raises(fd.PlanError, match="URL of a workdir") as caught:
        fd.solve(stored, workdir="s3://name:hidden@stores/work")
    assert "hidden" not in str(caught.value)


def test_a_task_that_outlasts_its_failed_stage_leaves_nothing(s3, workers, work):
    def late(scratch):
        Event("closed").wait()
        scratch.put(H)

    with pytest.raises(ZeroDivisionError), Scratch(work) as scratch:
        straggler = workers.submit(late, scratch)
        scratch.map("fail", lambda k: [scratch.put(H), 1 / k], [0])
    Event("closed").set()
    assert "is gone" in str(straggler.exception())
    assert not [name for name in s3.find(work) if "fipsdask-scratch-" in name]


def test_scratch_goes_when_python_ends_and_a_killed_ones_with_the_next(s3, endpoint, work):
    code = "import os, sys; from fipsdask.runtime.scratch import Scratch; s = Scratch(sys.argv[1]); s.put(bytes(10**6))"
    with Scratch(work) as living:
        held, before = living.put(H), s3.find(work)
        subprocess.run([sys.executable, "-c", f"{code}; os.kill(os.getpid(), 9)", work], check=False)
        assert len(s3.find(work)) == len(before) + 2
        by_name = os.environ | {"AWS_ENDPOINT_URL": endpoint.replace("127.0.0.1", "localhost")}  # which is looked up
        subprocess.run([sys.executable, "-c", code, work], env=by_name, check=True)
        assert s3.find(work) == before
        assert (fetch(held) == H).all()


def test_a_changed_scratch_object_is_not_unpickled(workers, work):
    with Scratch(work) as scratch:
        held = scratch.put(H)
        held.path.write_bytes(bytes(len(held.path.read_bytes())))
        with pytest.raises(fd.StoreError, match="was changed"):
            workers.submit(fetch, held).result()


def test_copies_stay_within_their_limit_and_follow_their_objects(work):
    paths = [locate(work) / f"{k}.nc" for k in range(5)]
    for path in paths:
        path.write_bytes(bytes(1000))
    with dask.config.set({cache.SETTING: 3500}), cache.local_copy(paths[0]) as in_use:
        files = []
        for path in paths[1:]:
            with cache.local_copy(path) as file:
                files.append(file)
        assert list(map(Path.exists, [in_use, *files])) == [True, False, False, True, True]
    paths[-1].write_bytes(b"new")
    with cache.local_copy(paths[-1]) as file:
        assert file.read_bytes() == b"new"


def test_a_lease_lasts_while_it_is_renewed_and_no_longer(work):
    path = locate(work) / "lock"
    with Lease(path, seconds=2) as first:
        time.sleep(3.2)
        with pytest.raises(Timeout):
            Lease(path).acquire(timeout=0)
        first._ended.set()  # as if its machine were suspended
        second = Lease(path).acquire(timeout=10)
        with pytest.raises(fd.BusyError, match="was lost"):
            first.check()
    second.check()
    second.release()
    assert not path.exists()
