"""Plans are arithmetic on shapes: these problems could not be read, let alone solved, in a test."""

import re
import shutil
from types import SimpleNamespace

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import fipsdask as fd


def unreadable(chunk):
    raise AssertionError("Planning read H.")


def shaped(m, n, forward=None, prior=None, errors=None, index=None):
    state = fd.Space({"flux": pd.RangeIndex(n, name="cell") if index is None else index})
    rows = fd.Space({"ch4": pd.RangeIndex(m, name="time")})
    if forward is None:
        forward = da.zeros((m, n), np.float32, chunks=(max(2**22 // n, 1) * 4, n))
        forward = forward.map_blocks(unreadable, meta=forward._meta)
    return fd.Problem(
        fd.Vector(1, state),
        prior or fd.Independent(),
        fd.Vector(0, rows),
        errors or fd.Independent(),
        fd.Operator(forward, rows, state),
    )


def scattered(m, n):
    return sparse.csr_array((np.ones(5 * m), np.arange(5 * m) % n, np.arange(m + 1) * 5), (m, n))


@pytest.mark.parametrize(
    ("problem", "method"),
    [
        (lambda: shaped(6, 4), "state"),
        (lambda: shaped(1_000_000, 24_000), "state"),
        (lambda: shaped(6000, 10**6, scattered(6000, 10**6)), "observation"),
        (lambda: shaped(200_000, 200_000, scattered(200_000, 200_000)), "iterative"),
    ],
)
def test_the_method_follows_the_shape(problem, method):
    plan = fd.plan(problem(), workers=2, memory="3GB")
    assert plan.method == method
    assert plan.peak_bytes < 0.8 * 3e9
    assert all(word in str(plan) for word in (method, "peak memory", "scratch disk", "work", "passes over H", "time"))


def test_a_triangle_larger_than_a_worker_takes_several_passes():
    problem = shaped(100_000, 20_000)
    roomy, tight = (fd.plan(problem, workers=2, memory=memory) for memory in ("8GB", "1.5GB"))
    assert (roomy.passes, len(tight.patches)) == (1, tight.passes)
    assert tight.passes > 1
    assert sorted(tile for patch in tight.patches for tile in patch) == [
        (i, j) for i in range(len(tight.edges) - 1) for j in range(i + 1)
    ]


@pytest.mark.parametrize("method", ["state", "observation", "iterative"])
@pytest.mark.parametrize("memory", [1, "350MB"])
def test_a_refusal_names_a_memory_that_fits(method, memory):
    problem = shaped(50_000, 30_000)
    with pytest.raises(fd.PlanError, match="does not fit") as refusal:
        fd.plan(problem, method, workers=2, memory=memory)
    needed = re.search(r"needs ([\d.,]+ \wB) per worker", str(refusal.value))[1]
    assert fd.plan(problem, method, workers=2, memory=needed).method == method


def test_a_refusal_points_at_a_large_correlated_group():
    with pytest.raises(fd.PlanError, match="smaller groups of correlated observations than 60,000"):
        fd.plan(shaped(60_000, 100, errors=fd.Matern("time", 5)), "state", workers=2, memory="4GB")


def test_solve_refuses_before_reading_when_the_disk_is_short(monkeypatch, tmp_path):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**6))
    with pytest.raises(fd.PlanError, match=r"a workdir with .* free"):
        fd.solve(shaped(20_000, 5_000), workdir=tmp_path / "new")
    assert not list(tmp_path.iterdir())


def test_an_unknown_method_lists_the_known_ones():
    with pytest.raises(fd.InputError, match=r"'iterative'.*not 'stat'"):
        fd.plan(shaped(6, 4), "stat")


def test_the_plan_counts_the_passes_that_unknowns_cost():
    sigma, white = fd.Unknown("sigma", fd.Flat()), fd.Independent()
    known = white.with_std(np.linspace(1, 2, 200_000))
    assert fd.plan(shaped(200_000, 2000, errors=known.with_std(sigma))).passes == 1
    assert fd.plan(shaped(200_000, 2000, errors=known + white.with_std(sigma))).passes > 10
    three = white.with_std(sigma).with_std(fd.Unknown("b", fd.Flat())).with_std(fd.Unknown("c", fd.Flat()))
    assert fd.plan(shaped(200_000, 2000, errors=three)).passes == 1
