import numpy as np
import pandas as pd
import pytest
from scipy import stats

import fipsdask as fd
from fipsdask.pipeline.job import prepare
from fipsdask.pipeline.stages import ingest
from fipsdask.study.settings.loading import load
from fipsdask.terminal.summary import show_results
from tests.pipeline.running import execute

TIMES = pd.to_datetime(["2024-01-13", "2024-01-20", "2024-02-17"])
GRID = pd.MultiIndex.from_product([TIMES, ["a", "=1+1"]], names=["time", "cell"])
STATE = fd.Space({"flux": GRID, "bias": pd.Index([7], name="site")})
ROWS = fd.Space({"y": pd.MultiIndex.from_product([["P", "Q", "@R"], TIMES], names=["site", "time"])})
UNIT = fd.Independent()


def small_problem(prior_cov=UNIT, obs_cov=UNIT):
    rng = np.random.default_rng(0)
    H = rng.random((9, 7))
    y = H @ np.arange(7) + rng.normal(size=9)
    return fd.Problem(
        fd.Vector(np.arange(7), STATE), prior_cov, fd.Vector(y, ROWS), obs_cov, fd.Operator(H, ROWS, STATE)
    )


@pytest.fixture(autouse=True)
def _no_figures(request, monkeypatch):
    """Drawing takes longer than the rest of a small run, so only tests with `drawn` in their names do it."""
    if "drawn" not in request.node.name:
        monkeypatch.setattr("fipsdask.report.canvas.svg", lambda draw: b"")


@pytest.fixture
def problem():
    return small_problem()


@pytest.fixture
def vague():
    """A problem with a flat block and an unknown error std."""
    return small_problem({"flux": UNIT, "bias": fd.Flat()}, UNIT.with_std(fd.Unknown("sigma", stats.lognorm(0.5))))


@pytest.fixture
def uncertain():
    """A problem with an unknown error std, and a proper prior throughout."""
    return small_problem(obs_cov=UNIT.with_std(fd.Unknown("sigma", stats.lognorm(0.5))))


@pytest.fixture
def by_site():
    """A problem with an unknown error std for each of three sites, which takes a sampler."""
    return small_problem(obs_cov=UNIT.with_std(fd.Unknown("sigma", stats.lognorm(0.3), by="site")))


@pytest.fixture
def settings(tmp_path):
    """Load a run file that has the required keys, and then some text."""

    def written(text):
        (tmp_path / "run.toml").write_text(f'problem = "problem.zarr"\noutput = "result"\n{text}', "utf-8")
        return load(tmp_path / "run.toml")

    return written


@pytest.fixture
def job(problem, settings, tmp_path):
    """Store a problem, by default the plain one, and prepare a run file on it."""

    def prepared(text, problem=problem):
        problem.to_zarr(tmp_path / "problem.zarr", overwrite=True)
        return ingest(prepare(settings(text)))

    return prepared


@pytest.fixture
def run(job, tmp_path):
    """Run in this process, and return the text of each table in the output folder."""

    def tables(*arguments):
        prepared = job(*arguments)
        show_results(prepared, execute(prepared))
        return {path.stem: path.read_text("utf-8") for path in (tmp_path / "result").glob("*.csv")}

    return tables


@pytest.fixture
def table(tmp_path):
    """Read a table of the last run."""
    return lambda name: pd.read_csv(tmp_path / f"result/{name}.csv")
