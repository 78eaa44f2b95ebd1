import numpy as np
import pytest

import fipsdask as fd
from fipsdask.runtime.scratch import Scratch
from fipsdask.solvers.gaussian.iterative import solver as iterative
from tests.reference import Dense
from tests.solvers.problems import assert_close, assert_solves, shrink, towers

METHODS = ["state", "observation", "sequential", "iterative"]


@pytest.fixture(scope="module")
def draws_without_a_client():
    return {m: fd.solve(towers(source="dask", m=12)[0], m).draws(30, seed=5, chunk=7).data.compute() for m in METHODS}


@pytest.mark.parametrize("method", METHODS)
def test_workers_give_the_answer_and_draws_of_one_process(draws_without_a_client, client, method, monkeypatch):
    monkeypatch.setattr(Scratch.put, "__defaults__", (0,))
    monkeypatch.setattr(iterative, "SHARED_ENTRIES", 0)
    problem, arrays = towers(source="dask", m=12)
    posterior = fd.solve(problem, method)
    assert posterior.plan.resources.workers == 2
    assert_solves(posterior, arrays)
    expected = np.quantile(draws_without_a_client[method], [0.2, 0.9], axis=0).T
    assert_close(posterior.draws(30, seed=5).quantile([0.2, 0.9]).to_numpy(), expected)


@pytest.mark.slow
def test_a_posterior_outlives_its_workers_and_takes_its_files_along(client, tmp_path, monkeypatch):
    shrink(monkeypatch)
    problem, arrays = towers()
    posterior = fd.solve(problem, workdir=tmp_path)
    client.restart()
    assert_close(posterior.variances.values, np.diag(Dense(**arrays).cov))
    assert list(tmp_path.iterdir())
    del posterior
    assert not list(tmp_path.iterdir())
