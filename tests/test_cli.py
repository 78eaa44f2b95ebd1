import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pandas as pd
import psutil
import pytest
from typer.testing import CliRunner

from fipsdask.cli import app
from fipsdask.pipeline import stages
from fipsdask.pipeline.job import prepare
from fipsdask.pipeline.stages import ingest, solve
from fipsdask.study.settings.loading import load
from tests.pipeline.running import execute

ROOT = Path(__file__).parents[1]


def fipsdask(*arguments, cwd):
    command = [sys.executable, "-m", "fipsdask", *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, encoding="utf-8", timeout=300)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """The demo's folder, and what the demo printed."""
    place = tmp_path_factory.mktemp("demo")
    done = fipsdask("demo", cwd=place)
    assert (done.returncode, done.stderr) == (0, "")
    return place / "fipsdask-demo", done.stdout


def test_the_demo_finds_the_truth(demo):
    place, shown = demo
    assert "Dashboard: http://127.0.0.1:" in shown
    assert "fails the filter 'mixing'" in shown
    rows = re.findall(r"(?:Kingdom|Ireland|Netherlands|Belgium) +\S+ ± \S+ +\S+ ± \S+ +(\S+) +(\S+) to (\S+)", shown)
    assert len(rows) == 12
    assert all(float(lower) < float(truth) < float(upper) for truth, lower, upper in rows)
    assert 0.85 < float(re.search(r"chi-squared: (\S+)", shown)[1]) < 1.15
    left = {path.name for path in (place / "result").iterdir()}
    assert left >= {"countries.csv", "sectors.csv", "validation.csv", "fluxes.nc", "report.html"}
    report = (place / "result/report.html").read_text("utf-8")
    assert all(word in report for word in (">truth<", "no-irish-towers", "GLN", "IVY", "mixing"))


@pytest.mark.slow
def test_the_manual_opens_the_results_of_the_demo(demo, monkeypatch):
    monkeypatch.chdir(demo[0].parent)
    names = {}
    exec((ROOT / "docs/results.md").read_text("utf-8").split("```python\n")[1].split("```")[0], names)
    names["fluxes"].close()
    assert (names["totals"]["posterior_mean"] > 0).all()
    assert names["mean_flux"].dims == ("latitude", "longitude")


@pytest.mark.slow
@pytest.mark.parametrize(
    "example",
    [*(ROOT / f"pipelines/{name}.toml" for name in ("minimal", "regional", "derived")), ROOT / "docs/run-file.md"],
    ids=lambda p: p.name,
)
def test_examples_run(demo, example):
    file = demo[0] / "example.toml"
    file.write_text(example.read_text("utf-8").split("```toml")[-1].split("```")[0], "utf-8")
    job = ingest(prepare(load(file)))
    tables = {name: pd.read_csv(job.output.table(name)) for name in execute(job).tables}
    assert all(tables[name].reduction.between(0, 1).all() for name in job.aggregates)
    assert all(tables[name].notna()["mean"].all() for name in job.derived)


def test_ports_are_on_loopback_and_a_fault_on_a_worker_is_one_plain_message(demo, tmp_path, monkeypatch, capfd):
    """One test, since a cluster takes seconds to start."""
    hosts = []

    def noting_hosts(job):
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        hosts.extend(c.laddr.ip for p in processes for c in p.net_connections() if c.status == psutil.CONN_LISTEN)
        return solve(job)

    monkeypatch.setattr(stages, "solve", noting_hosts)
    shutil.copytree(demo[0] / "result/problem.zarr", tmp_path / "problem.zarr")
    shutil.copytree(demo[0] / "result", tmp_path / "result", ignore=shutil.ignore_patterns(".fipsdask", "problem.zarr"))
    (tmp_path / "run.toml").write_text("problem = 'problem.zarr'\noutput = 'result'\ncluster.workers = 2")
    shutil.rmtree(next(tmp_path.glob("problem.zarr/*/forward-0-*")))
    with mock.patch.dict(os.environ):  # the run sets variables for its workers
        done = CliRunner().invoke(app, ["run", str(tmp_path / "run.toml")])
    assert len(hosts) >= 6
    assert set(hosts) == {"127.0.0.1"}
    assert done.exit_code == 1
    assert re.fullmatch(r"Error: .*problem\.zarr.*\n(.*\n)?", done.stderr + capfd.readouterr().err)
    assert (tmp_path / "result/countries.csv").exists()


@pytest.mark.parametrize(("memory", "code", "message"), [("3GB", 0, "3.0 GB each"), ("50MB", 1, "does not fit")])
def test_plan(demo, memory, code, message):
    file = demo[0] / "plan.toml"
    file.write_text(f"problem='result/problem.zarr'\noutput='new'\ncluster.memory='{memory}'")
    done = CliRunner().invoke(app, ["plan", str(file)])
    assert (done.exit_code, message in done.output) == (code, True)
    assert not (demo[0] / "new").exists()


def test_a_missing_file_is_named(tmp_path):
    assert fipsdask("run", "no.toml", cwd=tmp_path).stderr == "Error: no.toml: No such file or directory.\n"


def test_every_public_name_loads_but_matplotlib_waits_for_a_figure():
    code = "import sys; from fipsdask import *; from fipsdask.readers import *; print('matplotlib' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_help_imports_nothing_heavy():
    code = "import sys, fipsdask.cli; print({'numpy', 'dask', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
