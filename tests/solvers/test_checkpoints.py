"""With a workdir, a solve reads only the blocks that no earlier one has reduced, and gives the same answer."""

from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import fipsdask as fd
from fipsdask.model.operators import matrices
from fipsdask.posterior import solving
from fipsdask.posterior.solving import plan
from fipsdask.runtime.scratch import Scratch
from fipsdask.solvers.gaussian import factorization, protocol
from fipsdask.solvers.gaussian.observation import modeled_covariance
from fipsdask.solvers.statistics import reduction
from fipsdask.solvers.statistics.passes import Pass
from fipsdask.store.checkpoints import Checkpoints
from fipsdask.store.forward import StoredForward

STATE = fd.Space({"flux": pd.Index(np.arange(30.0), name="km")})
RNG = np.random.default_rng(0)
H, Y = RNG.random((660, 30)), RNG.normal(15, 1, 660)


def batch(rows):
    space = fd.Space(
        {"y": pd.MultiIndex.from_arrays([np.arange(660)[rows] // 3, np.arange(660)[rows]], names=["pair", "k"])}
    )
    errors = fd.Constant("pair") + fd.Independent()
    return {"obs": fd.Vector(Y[rows], space), "obs_cov": errors, "forward": fd.Operator(H[rows], space, STATE)}


@pytest.fixture
def store(tmp_path, monkeypatch):
    """600 observations in ten blocks."""
    monkeypatch.setattr(matrices.Matrix, "block_height", 60)
    fd.Problem(fd.Vector(np.ones(30), STATE), fd.Independent(), **batch(slice(600))).to_zarr(tmp_path / "p")
    return tmp_path / "p"


def spying(monkeypatch, holder, name, fail_at=None):
    calls, original = [], getattr(holder, name)

    def spy(*arguments):
        if len(calls) == fail_at:
            raise KeyboardInterrupt
        calls.append(arguments)
        return original(*arguments)

    monkeypatch.setattr(holder, name, spy)
    return calls


@pytest.fixture
def blocks_read(store, monkeypatch):
    """Solve the stored problem with some inputs changed, check it against a plain solve, and count the blocks read."""

    def count(gamma=1.0, **changes):
        stored = fd.open_problem(store)
        problem = fd.Problem(
            **{name: getattr(stored, name) for name in ("prior", "prior_cov", "obs", "obs_cov", "forward")} | changes
        )
        with monkeypatch.context() as patch:
            calls = spying(patch, StoredForward, "load_band")
            found = fd.solve(problem, "state", gamma, workdir=store.parent)
            figures = [*found.mean.values, *found.variances.values, found.log_evidence, *found.modeled_obs.values]
        plain = fd.solve(problem, "observation", gamma)
        np.testing.assert_allclose(
            figures, [*plain.mean.values, *plain.variances.values, plain.log_evidence, *plain.modeled_obs.values], 1e-8
        )
        return len(calls)

    return count


def test_only_what_is_new_is_read(store, blocks_read):
    assert blocks_read() == 10
    assert blocks_read(2.0, prior=fd.Vector(np.linspace(0, 3, 30), STATE), prior_cov=fd.Exponential("km", 3.0)) == 0
    fd.append(store, **batch(slice(600, 660)))
    assert blocks_read() == 1
    changed = fd.Vector(Y + (np.arange(660) == 650), batch(slice(660))["obs"].space)
    assert blocks_read(obs=changed) == 1
    assert blocks_read(obs=changed, obs_cov=fd.Constant("pair").with_std(1.001) + fd.Independent()) == 11


def test_statistics_far_from_the_prior_or_damaged_are_made_anew(store, blocks_read):
    far = fd.open_problem(store)
    fd.solve(
        fd.Problem(fd.Vector(np.full(30, 1e7), STATE), far.prior_cov, far.obs, far.obs_cov, far.forward),
        workdir=store.parent,
    )
    assert blocks_read() == 10
    chunk = sorted(store.parent.glob("fipsdask-checkpoints-*/statistics/*/gram*/c.0.0"))[0]
    chunk.write_bytes(b"!" + chunk.read_bytes()[1:])
    assert 0 < blocks_read() < 10


@pytest.mark.parametrize(("first", "second"), [((30, 1), (30, 1)), ((8, 3), (8, 3)), ((8, 1), (13, 2))])
def test_an_interrupted_pass_goes_on_under_any_plan(store, blocks_read, monkeypatch, first, second):
    def plan_with(tile, patches):
        monkeypatch.setattr(
            solving, "plan", lambda *a, **k: replace(plan(*a, **k), gram_tile=tile, patch_count=patches)
        )

    monkeypatch.setattr(reduction, "LEAST_SECONDS", 0)
    monkeypatch.setattr(reduction, "DISK_BYTES", np.inf)
    plan_with(*first)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        spying(patch, StoredForward, "load_band", fail_at=7)
        fd.solve(fd.open_problem(store), "state", workdir=store.parent)
    plan_with(*second)
    assert blocks_read() <= (10 - 7 / first[1]) * second[1] + 1e-9
    assert blocks_read() == 0


@pytest.mark.parametrize(("module", "name"), [(modeled_covariance, "_dense_strip"), (factorization, "_factor_tile")])
def test_the_observation_method_goes_on(store, monkeypatch, module, name):
    monkeypatch.setattr(protocol, "LONG_FACTORIZATION", 0)
    monkeypatch.setattr(solving, "plan", lambda *a, **k: replace(plan(*a, **k), tile=200))
    problem, counts = fd.open_problem(store), []
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        spying(patch, module, name, fail_at=2)
        fd.solve(problem, "observation", workdir=store.parent)
    for workdir in (store.parent, None):
        with monkeypatch.context() as patch:
            calls = spying(patch, module, name)
            counts.append((fd.solve(problem, "observation", workdir=workdir).mean.values, len(calls)))
    np.testing.assert_array_equal(counts[0][0], counts[1][0])
    assert counts[0][1] == counts[1][1] - 2
    wider = fd.Problem(problem.prior, fd.Independent().with_std(2.0), problem.obs, problem.obs_cov, problem.forward)
    np.testing.assert_allclose(
        fd.solve(wider, "observation", workdir=store.parent).mean.values, fd.solve(wider).mean.values
    )


def test_elements_may_be_named_like_their_blocks(tmp_path):
    state, rows = fd.Space({name: pd.Index([name]) for name in ("bias", "trend")}), batch(slice(6))
    rows["forward"] = fd.Operator(H[:6, :2], rows["obs"].space, state)
    (problem := fd.Problem(fd.Vector(0.0, state), fd.Independent(), **rows)).to_zarr(tmp_path / "p")
    found = fd.solve(fd.open_problem(tmp_path / "p"), "state", workdir=tmp_path)
    np.testing.assert_allclose(found.mean.values, fd.solve(problem).mean.values)


def test_solves_that_share_checkpoints_take_turns(store, monkeypatch):
    stored, runs, others = fd.open_problem(store), reduction._runs, []

    def gram(std):
        own = fd.Problem(stored.prior, stored.prior_cov, stored.obs, fd.Independent().with_std(std), stored.forward)
        data = Pass(own, fd.plan(own, "state"), Scratch(), checkpoints=store.parent / "kept")
        return reduction.reduce_observations(data).grams[0].times(np.eye(30))

    def meanwhile(*arguments):
        monkeypatch.setattr(reduction, "_runs", runs)
        others.append(pool.submit(gram, 2.0))
        wait(others, timeout=0.4)
        return runs(*arguments)

    monkeypatch.setattr(reduction, "_runs", meanwhile)
    with ThreadPoolExecutor() as pool:
        np.testing.assert_allclose([gram(1.0), 4 * others[0].result()], 2 * [H[:600].T @ H[:600]])


def test_checkpoints_that_others_replaced_still_compute(tmp_path):
    replaced, _ = Checkpoints.start(tmp_path, "a"), Checkpoints.start(tmp_path, "b")
    assert replaced.get("ones", lambda: np.ones(2)).tolist() == [1, 1]
