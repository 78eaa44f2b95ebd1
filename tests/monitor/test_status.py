import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace

import pytest
from typer.testing import CliRunner

import fipsdask as fd
from fipsdask.cli import app
from fipsdask.monitor import journal
from fipsdask.monitor.monitor import Monitor
from fipsdask.monitor.tracker import Tracker
from fipsdask.pipeline import record
from fipsdask.runtime import progress
from fipsdask.study.settings.loading import load
from fipsdask.study.settings.output import output_of
from tests.pipeline.conftest import small_problem


@pytest.fixture
def file(tmp_path):
    small_problem().to_zarr(tmp_path / "problem.zarr")
    (tmp_path / "run.toml").write_text('problem = "problem.zarr"\noutput = "a/../result"\n', "utf-8-sig")
    return tmp_path / "run.toml"


@pytest.fixture
def own(tmp_path):
    (tmp_path / "result/.fipsdask").mkdir(parents=True)
    return tmp_path / "result/.fipsdask"


def status(file):
    return CliRunner().invoke(app, ["status", str(file)]).output


def test_before_any_run_nothing_is_written(file):
    assert output_of(file) == load(file).output
    assert status(file) == f"No run on {output_of(file)} is on record.\nThere are no results.\n"
    assert not output_of(file).exists()
    file.write_text("output = 3")
    assert "'output' must be" in status(file)


@pytest.mark.parametrize(
    ("error", "words"),
    [(fd.InputError("Mend [b]it[/b]."), "failed at"), (KeyError("x"), "KeyError('x')"), (SystemExit(1), "was killed")],
)
def test_a_run_says_how_it_ended(file, error, words):
    with suppress(type(error)), fd.Run(file):
        assert status(file).startswith("Running since")
        progress.report("factor", 0, 3)
        raise error
    shown = status(file)
    assert words in shown
    assert "in the stage 'factor'" in shown
    assert ("Mend [b]it[/b]." in shown) == isinstance(error, fd.InputError)


@pytest.mark.parametrize(
    ("changes", "state"),
    [
        ({}, "running"),
        ({"started": 1e9}, "killed"),  # this process has only inherited the number
        ({"process": 2**31 - 1}, "killed"),
        ({"host": "elsewhere", "process": 2**31 - 1}, "running"),
        ({"host": "elsewhere", "started": time.time() - 600}, "killed"),
    ],
)
def test_a_run_that_left_no_last_word(own, changes, state):
    journal.write(own, replace(Tracker("result").figures(), **changes))
    assert journal.read(own).state == state


def test_results_go_out_of_date(file, own):
    (table := own.parent / "total.csv").write_text("1")
    (own.parent / ".fipsdask-tables.json").write_text('{"total.csv": ""}')
    record.Record(inputs=record.of_inputs(load(file)), results=record.of_results([table])).write(own / record.FILE)
    with fd.Run(file) as run:
        assert run.is_current
    assert status(file).endswith("with nothing to do.\nThe results are up to date.\n")
    table.write_text("12")
    assert "some were edited or removed" in status(file)
    file.write_text(file.read_text("utf-8") + "gamma = 2", "utf-8")
    assert "the run file, its inputs or fipsdask changed" in status(file)


def test_a_live_run_is_shown_without_large_libraries(file, own):
    with Monitor("result", own):
        command = [sys.executable, "-X", "importtime", "-m", "fipsdask", "status", file]
        done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.startswith("Running since")
    assert not {"numpy", "dask", "pandas"} & set(done.stderr.split())
