"""Plans and solves on unusual workers, and in folders that cannot serve."""

import errno
import os
from pathlib import Path

import numpy as np
import pytest
from distributed import Client, LocalCluster

import fipsdask as fd
from tests.cases import assert_solves, labelled, small


@pytest.mark.parametrize(
    "given",
    [{"memory": "lots"}, {"memory": np.nan}, {"memory": np.inf}, {"memory": 0}, {"workers": 1.5}, {"threads": 0}],
)
def test_senseless_resources_are_quoted(given):
    ((name, value),) = given.items()
    with pytest.raises(fd.InputError, match=f"{name}.*not {value!r}"):
        fd.plan(labelled(small()), **given)


@pytest.mark.parametrize(
    ("workdir", "message"), [("file", "is a file"), ("file/a", "is a file"), ("memory://a", "URL")]
)
def test_the_plan_refuses_a_workdir_that_is_no_folder(workdir, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("file").touch()
    with pytest.raises(fd.PlanError, match=message):
        fd.plan(labelled(small()), workdir=workdir)


def test_a_disk_that_fills_is_named_and_left_clean(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    problem = labelled(small(20, 200))
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", full)
        with pytest.raises(fd.PlanError, match=r"scratch folder.*No space left"):
            fd.solve(problem, "state", workdir=tmp_path)
    assert not list(tmp_path.iterdir())


def test_threaded_workers_solve_and_the_posterior_outlives_their_client():
    arrays = small(30, 150)
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    cluster = LocalCluster(n_workers=2, threads_per_worker=2, processes=False, protocol="tcp", **options)
    with cluster, Client(cluster):
        posteriors = [fd.solve(labelled(arrays), method) for method in ("state", "observation", "iterative")]
        draws = posteriors[0].draws(40, seed=1)
        medians = draws.quantile(0.5)
    for posterior in posteriors:
        assert posterior.plan.resources.slots == 4
        assert_solves(posterior, arrays)
    np.testing.assert_allclose(draws.quantile(0.5), medians, atol=1e-12)
