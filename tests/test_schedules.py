"""The cron and sbatch examples, run by a shell with a stand-in for fipsdask."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PIPELINES = Path(__file__).parents[1] / "pipelines"
needs_shell = pytest.mark.skipif(os.name != "posix" or not shutil.which("bash"), reason="needs sh and bash")


def shell(folder, code, *command):
    folder.mkdir()
    (program := folder / "fipsdask").write_text(f'#!/bin/sh\nprintf "%s|" "$@"\nexit {code}\n')
    program.chmod(0o755)
    variables = {"PATH": f"{folder}:{os.environ['PATH']}", "FIPSDASK": str(program), "FOLDER": str(folder)}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


@needs_shell
@pytest.mark.parametrize("code", [0, 75, 1, 2])
def test_cron_speaks_only_of_failures(tmp_path, code):
    command = (PIPELINES / "hourly.cron").read_text().splitlines()[-1].split(maxsplit=5)[5]
    assert "%" not in command  # which cron takes for a line break
    folder = tmp_path / "my data"
    logged = f"run|{folder}/run.toml|"
    assert shell(folder, code, "sh", "-c", command) == ((0, "") if code in (0, 75) else (code, logged))
    assert (folder / "run.log").read_text() == logged


@needs_shell
@pytest.mark.parametrize("code", [0, 1])
def test_the_batch_job_ends_as_the_run_does(tmp_path, code):
    found = shell(tmp_path / "bin", code, "bash", PIPELINES / "run.sbatch", "my $run.toml")
    assert found == (code, "run|--wait|--|my $run.toml|")


def test_the_flow_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "prefect", None)
    with pytest.raises(SystemExit, match=r"pip install '\.\[prefect\]'"):
        runpy.run_path(str(PIPELINES / "flow.py"))
