"""A longer record is factored from where the shorter one ended, and gives what one solve of all of it does."""

import shutil

import numpy as np
import pandas as pd
import pytest

import fipsdask as fd
from fipsdask.solvers.gaussian.sequential import factor, reach, schedule, sweeps
from tests.solvers.problems import assert_close
from tests.solvers.records import WHITE, banded, record

STEPS, CELLS = 200, 3


@pytest.fixture(autouse=True)
def work(monkeypatch):
    """Record the spans that are factored and substituted, and the counts of rows that are surveyed."""
    monkeypatch.setattr(schedule, "WINDOW_VARIABLES", 9)
    monkeypatch.setattr(schedule, "SPAN_BYTES", 10_000)
    done = {"factored": [], "substituted": [], "surveyed": []}

    def watch(module, name, log, what):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given: (done[log].append(what(*given)), function(*given))[1])

    watch(factor, "eliminate", "factored", lambda _, span, *rest: span)
    watch(sweeps, "solve_backwards", "substituted", lambda *given: given[2:])
    watch(reach, "_reach", "surveyed", lambda block, _: block.height)
    return done


def solved(folder, work, **changes):
    for log in work.values():
        log.clear()
    problem = fd.open_problem(folder / "p.zarr")
    if changes:
        given = {"prior": problem.prior, "prior_cov": problem.given.prior_cov, "obs": problem.obs}
        problem = fd.Problem(**given | {"obs_cov": problem.given.obs_cov} | changes, forward=problem.forward)
    return fd.solve(problem, "sequential", workdir=folder / "work")


def append(folder, new):
    fd.append(folder / "p.zarr", new.obs, new.given.obs_cov, new.forward, prior=new.prior)


def assert_same(posterior, problem):
    expected = fd.solve(problem, "state")
    assert_close(posterior.mean.values, expected.mean.values, 1e-10)
    assert_close(posterior.variances.values, expected.variances.values, 1e-10)
    assert posterior.log_evidence == pytest.approx(expected.log_evidence, rel=1e-10)


@pytest.mark.parametrize("timescale", [None, "1D"])
def test_one_more_step_costs_the_end_of_the_record(tmp_path, work, timescale):
    banded(STEPS, CELLS, timescale=timescale).to_zarr(tmp_path / "p.zarr")
    earlier = solved(tmp_path, work)
    count = len(work["factored"])
    for steps in (STEPS + 1, STEPS + 2):
        append(tmp_path, banded(steps, CELLS, first=steps - 1, timescale=timescale))
        posterior = solved(tmp_path, work)
        assert work["surveyed"] == [2]
        assert len(work["factored"]) <= 2 < count / 3
        assert len(work["substituted"]) < count / 2
    whole = banded(STEPS + 2, CELLS, timescale=timescale)
    assert_same(posterior, whole)
    assert_close(*(each.draws(3, 1).data.compute() for each in (posterior, fd.solve(whole, "sequential"))))
    assert_same(earlier, banded(STEPS, CELLS, timescale=timescale))


def test_a_late_observation_is_factored_from_its_step_on(tmp_path, work):
    whole = banded(STEPS, CELLS)
    whole.to_zarr(tmp_path / "p.zarr")
    solved(tmp_path, work)
    count = len(work["factored"])
    rows = fd.Space({"ch4": pd.MultiIndex.from_tuples([(pd.Timestamp("2020-04-10"), 9)], names=["time", "site"])})
    forward = fd.Operator(np.eye(1, STEPS * CELLS, 100 * CELLS), rows, whole.prior.space)
    fd.append(tmp_path / "p.zarr", fd.Vector([7.0], rows), WHITE, forward)
    posterior = solved(tmp_path, work)
    assert count / 3 < min(work["factored"]) < 2 * count / 3
    assert_same(posterior, posterior.problem)


@pytest.mark.parametrize("noise", ["chain", "by day"])
def test_no_change_is_missed(tmp_path, work, noise):
    problem, _ = record(["exponential", "independent"], noise)
    problem.to_zarr(tmp_path / "p.zarr")
    models, errors, values = dict(problem.given.prior_cov.models), problem.given.obs_cov, problem.obs.values.copy()
    values[3] += 1

    def sector(timescale, length):
        return fd.Kronecker(fd.Exponential("time", timescale, across="year"), fd.Exponential("x", length))

    changes = {}
    for change in [
        {},
        {"prior": fd.Vector(2.0, problem.prior.space)},
        {"obs": fd.Vector(values, problem.obs.space)},
        {"obs_cov": errors + WHITE},
        *({"obs_cov": fd.Exponential("time", s, within="site", across=...) + WHITE} for s in ("1D", "3D")),
        *({"obs_cov": fd.Matern("time", s, within="site", across=...) + WHITE} for s in ("1D", "3D")),
        *({"prior_cov": models | {"s0": sector(*s)}} for s in [("2D", 1), ("3D", 1), ("3D", 2)]),
        {"prior_cov": models | {"s0": sector("3D", 2).with_std(2.0)}},
    ]:
        posterior = solved(tmp_path, work, **(changes := changes | change))
        assert_close(posterior.mean.values, fd.solve(posterior.problem, "state").mean.values, 1e-10)


def test_an_update_needs_no_room_for_the_factor_that_is_kept(tmp_path, work):
    banded(STEPS, CELLS).to_zarr(tmp_path / "p.zarr")
    first = solved(tmp_path, work).plan.disk_bytes
    assert first - solved(tmp_path, work).plan.disk_bytes > 8 * STEPS * CELLS * 2 * CELLS


def test_another_gamma_leaves_the_checkpoints(tmp_path, work):
    banded(60, CELLS).to_zarr(tmp_path / "p.zarr")
    assert solved(tmp_path, work).with_gamma(3).dofs > 0
    solved(tmp_path, work)
    assert work == {"factored": [], "substituted": [], "surveyed": []}


def test_damaged_or_deleted_checkpoints_are_made_anew(tmp_path, work):
    whole = banded(60, CELLS)
    whole.to_zarr(tmp_path / "p.zarr")
    solved(tmp_path, work)
    for chunk in (tmp_path / "work").glob("*/sequential/**/c.0*"):
        chunk.write_bytes(bytes(chunk.stat().st_size))
    assert_same(solved(tmp_path, work), whole)
    posterior = solved(tmp_path, work)
    shutil.rmtree(next((tmp_path / "work").glob("fipsdask-checkpoints-*")))
    assert_same(posterior, whole)
