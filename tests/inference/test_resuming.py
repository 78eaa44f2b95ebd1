"""Iterations, integrals over Unknowns and draws go on from where they were interrupted, and give the same answer."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import fipsdask as fd
from fipsdask.inference.mixed import search
from fipsdask.inference.mixed.mixture import Fitter
from fipsdask.linalg import krylov
from fipsdask.linalg.sampling import RandomStreams
from fipsdask.solvers.statistics import passes
from fipsdask.store import unfinished
from tests.solvers.test_checkpoints import spying

STATE = fd.Space({"flux": pd.Index(np.arange(20.0), name="km")})
ROWS = fd.Space({"y": pd.RangeIndex(30, name="k")})
RNG = np.random.default_rng(0)
H, Y = RNG.random((30, 20)), RNG.normal(11, 1, 30)
SIGMA = fd.Unknown("sigma", stats.lognorm(0.3))
UNIT, SMOOTH = fd.Independent(), fd.Exponential("km", 3.0)


@pytest.fixture
def solve(tmp_path):
    """Solve a stored problem with some inputs changed, with checkpoints or without."""
    fd.Problem(fd.Vector(1.0, STATE), UNIT, fd.Vector(Y, ROWS), UNIT, fd.Operator(H, ROWS, STATE)).to_zarr(
        tmp_path / "p"
    )
    forward = fd.open_problem(tmp_path / "p").forward

    def solved(method, kept=True, mean=1.0, B=SMOOTH, y=Y, R=UNIT, **more):
        problem = fd.Problem(fd.Vector(mean, STATE), B, fd.Vector(y, ROWS), R, forward)
        return fd.solve(problem, method, checkpoints=tmp_path / "kept" if kept else None, **more)

    return solved


@pytest.fixture
def dear(monkeypatch):
    """Make every step worth keeping."""
    monkeypatch.setattr(unfinished, "LEAST_SECONDS", 0)
    monkeypatch.setattr(unfinished, "BYTES_PER_SECOND", np.inf)
    monkeypatch.setattr(search, "CHEAP_FLOPS", 0)


@pytest.fixture
def calls(monkeypatch):
    """Return what some work gives and its calls of a function, or interrupt it after some of them."""

    def counted(holder, name, work, stop=None):
        with monkeypatch.context() as patch:
            made = spying(patch, holder, name, stop)
            if stop is None:
                return work(), len(made)
            with pytest.raises(KeyboardInterrupt):
                work()
        return None

    return counted


def kept_bytes(tmp_path):
    return sum(int(folder.suffix[1:]) for folder in {p.parent for p in tmp_path.glob("kept/unfinished/**/part-*")})


def test_iterations_go_on(solve, dear, calls, tmp_path):
    plain, whole = calls(krylov, "orthonormal", lambda: solve("iterative", kept=False))
    calls(krylov, "orthonormal", lambda: solve("iterative"), stop=7)
    for left in (whole - 7, 0):
        found, count = calls(krylov, "orthonormal", lambda: solve("iterative"))
        assert count == left
        np.testing.assert_array_equal(found.mean.values, plain.mean.values)
    assert kept_bytes(tmp_path) == 8 * (20 + 1)  # only the solution is left
    W = fd.aggregate.mean(STATE)
    wanted, whole = calls(krylov, "orthonormal", lambda: plain.cov(W).dense())
    calls(krylov, "orthonormal", lambda: found.cov(W).dense(), stop=5)
    spread, count = calls(krylov, "orthonormal", lambda: solve("iterative").cov(W).dense())
    assert (count, spread) == (whole - 5, wanted)


def test_a_higher_limit_goes_on_from_the_last_iteration(solve, dear, calls):
    _, whole = calls(krylov, "orthonormal", lambda: solve("iterative", kept=False))
    with pytest.raises(fd.SolveError, match="after 6 iterations"):
        solve("iterative", max_iterations=6)
    assert calls(krylov, "orthonormal", lambda: solve("iterative"))[1] == whole - 6


@pytest.mark.parametrize(
    ("method", "share"), [("state", 0.2), ("state", 0.9), pytest.param("observation", 0.4, marks=pytest.mark.slow)]
)
def test_an_integral_goes_on(solve, dear, calls, method, share):
    R = UNIT.with_std(SIGMA)
    plain, whole = calls(Fitter, "__call__", lambda: solve(method, kept=False, R=R))
    calls(Fitter, "__call__", lambda: solve(method, R=R), stop=(done := int(share * whole)))
    found, count = calls(Fitter, "__call__", lambda: solve(method, R=R))
    assert count <= whole - done + 1  # the check of digits is not kept
    np.testing.assert_allclose(found.mean.values, plain.mean.values, rtol=1e-10)
    np.testing.assert_allclose(found.unknowns, plain.unknowns, rtol=1e-6)


@pytest.mark.parametrize("R", [UNIT, UNIT.with_std(SIGMA)], ids=["known", "unknown"])
def test_draws_go_on_in_other_chunks(solve, dear, monkeypatch, calls, R):
    def draws(posterior, chunk, seed=3):
        return posterior.draws(12, seed, chunk).data.compute(scheduler="sync")

    def drawn(work):
        with monkeypatch.context() as patch:
            made = spying(patch, RandomStreams, "normal")
            return work(), sum(noise.count for noise, purpose, _ in made if purpose == "posterior")

    plain = solve("state", kept=False, R=R)
    solve("state", R=R).draws(12, 3, 4).data[4:8].compute(scheduler="sync")
    posterior = solve("state", R=R)
    for chunk, seed, left in [(5, 3, 8), (12, 3, 0), (12, 4, 12)]:
        found, count = drawn(lambda chunk=chunk, seed=seed: draws(posterior, chunk, seed))
        assert count == left
        np.testing.assert_allclose(found, draws(plain, 12, seed), rtol=1e-6)


CHANGES = [
    {"mean": 1.001},
    {"B": fd.Exponential("km", 3.01)},
    {"y": Y + 1e-3},
    {"R": UNIT.with_std(1.01)},
    {"gamma": 1.01},
]


@pytest.mark.parametrize("method", ["state", pytest.param("iterative", marks=pytest.mark.slow)])
def test_nothing_stale_is_used_or_left(solve, dear, monkeypatch, tmp_path, method):
    monkeypatch.setattr(krylov, "DRIFT", 1e12)  # or its last check would mend a stale solution
    sizes = set()
    models = [each for one in CHANGES for each in ({}, one)]
    for change in models:
        found, plain = (solve(method, kept, **change).draws(2, 0, 2).data.compute() for kept in (True, False))
        np.testing.assert_allclose(found, plain, rtol=1e-9)
        sizes.add(kept_bytes(tmp_path))
    assert 0 < max(sizes) <= 2 * min(sizes)  # iterations are kept for both gammas


@pytest.mark.slow
def test_evaluations_of_another_model_are_not_used(solve, dear):
    """Where the Unknown is 1, the first two are the same model."""
    R = UNIT.with_std(SIGMA)
    for model in [{"B": SMOOTH.with_std(SIGMA)}, {"R": R}, {"R": R, "mean": 2.0}, {"R": R, "mean": 2.0, "gamma": 2.0}]:
        found, plain = (solve("state", kept, **model) for kept in (True, False))
        assert found.log_evidence == pytest.approx(plain.log_evidence, rel=1e-9)


@pytest.mark.slow
def test_damage_costs_only_the_work(solve, dear, tmp_path):
    wanted = solve("iterative").draws(2, 0, 2).data.compute()
    for chunk in (chunks := list(tmp_path.glob("kept/unfinished/**/c.0*"))):
        chunk.write_bytes(b"!!" + chunk.read_bytes()[2:])
    assert chunks
    np.testing.assert_array_equal(solve("iterative").draws(2, 0, 2).data.compute(), wanted)


def test_draws_stay_within_their_room(solve, dear, monkeypatch, tmp_path):
    monkeypatch.setattr(passes, "MOST_BYTES", 1000)
    solve("state").draws(12, 0, 2).data.compute(scheduler="sync")
    assert kept_bytes(tmp_path) == 3 * 8 * 2 * 20


def test_cheap_stages_and_unseeded_draws_write_nothing(solve, tmp_path, monkeypatch):
    monkeypatch.setattr(search, "CHEAP_FLOPS", 0)
    for posterior in (solve("iterative"), solve("state", R=UNIT.with_std(SIGMA))):
        posterior.draws(4, 0).data.compute()
    monkeypatch.setattr(unfinished, "LEAST_SECONDS", 0)
    monkeypatch.setattr(unfinished, "BYTES_PER_SECOND", np.inf)
    posterior.draws(4).data.compute()
    assert not (tmp_path / "kept/unfinished").exists()
