import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import psutil
import pytest
from typer.testing import CliRunner

from fipsdask.cli import app
from fipsdask.config.loading import load
from fipsdask.demo import folder, methane
from fipsdask.pipeline.job import prepare
from fipsdask.pipeline.stages import execute, running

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
    assert "24 left out as NaN" in shown
    rows = re.findall(r"± \S+ +(\S+) ± (\S+) +(\S+)", shown)
    assert len(rows) == 10
    assert all(abs(float(mean) - float(truth)) < 3 * float(std) for mean, std, truth in rows)
    left = {path.name for path in (place / "result").iterdir()}
    assert left == {".fipsdask-tables.json", "posterior.zarr", "regions.csv", "weeks.csv"}


def test_the_demo_keeps_edits(demo):
    file = demo[0] / "run.toml"
    file.write_text(edited := "gamma = 2\n" + file.read_text("utf-8"), "utf-8")
    assert folder.write(methane.simulate(), demo[0]).read_text("utf-8") == edited


@pytest.mark.parametrize("example", [*sorted(ROOT.glob("pipelines/*.toml")), ROOT / "docs/run-file.md"], ids=str)
def test_examples_run(demo, example):
    file = demo[0] / "example.toml"
    file.write_text(example.read_text("utf-8").split("```toml")[-1].split("```")[0], "utf-8")
    job = prepare(load(file))
    execute(job)
    for name in job.aggregates:
        assert pd.read_csv(job.output.table(name)).reduction.between(0, 1).all()


def test_every_port_is_on_loopback(demo):
    with running(prepare(load(demo[0] / "run.toml"))):
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        hosts = [c.laddr.ip for p in processes for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
    assert len(hosts) >= 6
    assert set(hosts) == {"127.0.0.1"}


def test_a_fault_on_a_worker_is_one_plain_message(demo, tmp_path):
    shutil.copytree(demo[0], tmp_path, dirs_exist_ok=True)
    shutil.rmtree(next(tmp_path.glob("problem.zarr/*/forward-0-*")))
    done = fipsdask("run", "run.toml", cwd=tmp_path)
    assert done.returncode == 1
    assert re.fullmatch(r"Error: .*problem\.zarr.*\n(.*\n)?", done.stderr)
    assert (tmp_path / "result/weeks.csv").exists()


@pytest.mark.parametrize(("memory", "code", "message"), [("3GB", 0, "3.0 GB each"), ("50MB", 1, "does not fit")])
def test_plan(demo, memory, code, message):
    (file := demo[0] / "plan.toml").write_text(f"problem='problem.zarr'\noutput='new'\ncluster.memory='{memory}'")
    done = CliRunner().invoke(app, ["plan", str(file)])
    assert (done.exit_code, message in done.output) == (code, True)
    assert not (demo[0] / "new").exists()


def test_a_missing_file_is_named(tmp_path):
    assert fipsdask("run", "no.toml", cwd=tmp_path).stderr == "Error: no.toml: No such file or directory.\n"


def test_help_imports_nothing_heavy():
    code = "import sys, fipsdask.cli; print({'numpy', 'dask', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
