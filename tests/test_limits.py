"""Absurd sizes are refused before anything is built or started, by a message that names the key and the limit."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fipsdask as fd
from fipsdask import limits
from fipsdask.pipeline.job import prepare
from fipsdask.runtime.clusters.local import local_cluster
from fipsdask.runtime.resources import Resources
from fipsdask.study.settings.loading import load
from tests.towers import Campaign

HUGE = 10**12
YEAR = "start = 2024-01-01\nend = 2025-01-01\n"
BATCH = '[cluster]\nkind = "slurm"\nworkers = 2\nmemory = "2GB"'
HELD = 'std = "50%"\nhold = true\n'


@pytest.fixture(scope="module")
def campaign(tmp_path_factory):
    return Campaign(tmp_path_factory.mktemp("campaign")).write([0, 3, 7])


def many(count):
    return np.linspace(0.1, 0.9, count + 1).tolist()


@pytest.mark.parametrize(
    ("section", "key", "value", "limit"),
    [
        ("", "max_iterations", HUGE, limits.ITERATIONS),
        ("", "effective_size", HUGE, limits.EFFECTIVE_SIZE),
        ("", "gamma_sweep", many(limits.GAMMAS), limits.GAMMAS),
        ("[draws]", "count", HUGE, limits.DRAWS),
        ("[draws]", "quantiles", many(limits.QUANTILES), limits.QUANTILES),
        ("[calibration]", "runs", HUGE, limits.RUNS),
        ("[calibration]", "levels", many(limits.QUANTILES), limits.QUANTILES),
        ("[cluster]", "workers", HUGE, limits.WORKERS),
        (BATCH, "min_workers", HUGE, limits.WORKERS),
        ("[cluster]", "threads", HUGE, limits.THREADS),
        ("[cluster]", "memory", "2PB", 100),
        (BATCH, "walltime", f"{HUGE}h", limits.YEARS),
        ("[state]", "window", f"{HUGE} months", limits.YEARS),
        ("[sectors.a]", "coarsen", HUGE, limits.CELLS),
        ("[[footprints]]", "period", "900 years", limits.AVERAGED_YEARS),
        ("[[observations]]", "duration", "900 years", limits.AVERAGED_YEARS),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_key_above_its_limit(tmp_path, section, key, value, limit):
    (tmp_path / "run.toml").write_text(f'output = "result"\nproblem = "p.zarr"\n{section}\n{key} = {value!r}')
    with pytest.raises(fd.InputError, match=rf"{key}.* at most {limit:,}\b") as caught:
        load(tmp_path / "run.toml")
    assert len(str(caught.value)) < 1000


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"state": YEAR + 'step = "1s"'}, f"limit is {limits.STEPS:,}.*'step'"),
        ({"state": YEAR, "totals": 'frequency = "1s"'}, f"limit is {limits.STEPS:,}.*'frequency'"),
        ({"state": YEAR, "more": '[aggregates.a]\nfrequency = "1s"'}, f"limit is {limits.STEPS:,}.*'frequency'"),
        ({"more": '[aggregates.a]\nfrequency = "999999999999D"'}, f"frequency.* at most {limits.YEARS:,} years"),
        ({"more": '[cross_validation]\nfrequency = "1us"'}, "frequency' must be a length of time"),
        ({"state": "end = 9999-01-01"}, f"'state.end' .* {limits.FIRST_YEAR} to {limits.LAST_YEAR}"),
    ],
)
def test_sizes_that_follow_from_the_files(campaign, keys, message):
    with pytest.raises(fd.InputError, match=message):
        prepare(load(campaign.run_file(sector=HELD, **keys)))


def test_what_users_really_bring_is_accepted(campaign):
    more = '[draws]\ncount = 1_000_000\n[cluster]\nkind = "slurm"\nworkers = 5000\nthreads = 128\nmemory = "2TB"'
    job = prepare(load(campaign.run_file(more, sector=HELD, state='start = 2015-01-01\nend = 2025-01-01\nstep = "1D"')))
    assert job.plan.sizes.elements == 24 * 3653


def test_more_local_workers_than_the_machine_holds_are_not_started(tmp_path):
    with pytest.raises(fd.InputError, match=r"'workers'.*the limit is"), local_cluster(Resources(HUGE, 1, 1), tmp_path):
        pass


@pytest.mark.parametrize(
    ("call", "limit"),
    [
        (lambda problem: fd.solve(problem).draws(HUGE), limits.DRAWS),
        (lambda problem: fd.solve(problem).draws(2).quantile(many(limits.QUANTILES)), limits.QUANTILES),
        (lambda problem: fd.solve(problem, max_iterations=HUGE), limits.ITERATIONS),
        (lambda problem: fd.solve(problem, effective_size=HUGE), limits.EFFECTIVE_SIZE),
        (lambda problem: fd.calibrate(problem, runs=HUGE), limits.RUNS),
        (lambda problem: fd.plan(problem, workers=HUGE), limits.WORKERS),
        (lambda problem: fd.plan(problem, threads=HUGE), limits.THREADS),
    ],
)
def test_python_has_the_same_limits(call, limit):
    state, rows = (fd.Space({name: pd.RangeIndex(2, name="k")}) for name in "xy")
    unit, forward = fd.Independent(), fd.Operator(np.eye(2), rows, state)
    with pytest.raises(fd.InputError, match=f"limit is {limit:,}"):
        call(fd.Problem(fd.Vector(0.0, state), unit, fd.Vector(1.0, rows), unit, forward))


def test_the_manual_states_each_limit():
    table = (Path(__file__).parents[1] / "docs/limits.md").read_text("utf-8")
    stated = {int(number.replace(",", "")) for number in re.findall(r"\d[\d,]*", table)}
    assert {value for name, value in vars(limits).items() if name.isupper() and name != "MEMORY"} <= stated
