"""A small run file with its local answer, and hosts that are network namespaces."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fipsdask as fd

RUN = 'problem = "problem.zarr"\noutput = "{output}"\n[aggregates.cells]\nby = "cell"\n[draws]\ncount = 50\n[cluster]\n'
FIPSDASK = (sys.executable, "-m", "fipsdask")


def write_problem(folder):
    """Store a problem, and return its posterior mean by the textbook."""
    rng = np.random.default_rng(0)
    H, y = rng.random((300, 12)), rng.normal(size=300)
    state, rows = fd.Space({"flux": pd.RangeIndex(12, name="cell")}), fd.Space({"y": pd.RangeIndex(300, name="row")})
    unit = fd.Independent()
    problem = fd.Problem(fd.Vector(np.zeros(12), state), unit, fd.Vector(y, rows), unit, fd.Operator(H, rows, state))
    problem.to_zarr(folder / "problem.zarr")
    return np.linalg.solve(np.eye(12) + H.T @ H, H.T @ y)


def write_run(folder, output, cluster=""):
    (file := folder / f"{output}.toml").write_text(RUN.format(output=output) + cluster)
    return file


@cache
def _local_table():
    with tempfile.TemporaryDirectory() as name:
        write_problem(folder := Path(name))
        file = write_run(folder, "result", "workers = 1\ndashboard = false")
        subprocess.run([*FIPSDASK, "run", file, "--cluster", "local"], check=True)
        return pd.read_csv(folder / "result/cells.csv")


def assert_same_as_local(output, mean):
    """Compare a finished run with the textbook, and with a run on a local cluster, quantiles included."""
    found = pd.read_csv(output / "cells.csv")
    np.testing.assert_allclose(found["posterior_mean"], mean, rtol=1e-10)
    pd.testing.assert_frame_equal(found, _local_table(), rtol=1e-10)


def require(*programs):
    if lacking := [program for program in (*programs, "unshare", "nsenter", "ip") if shutil.which(program) is None]:
        pytest.skip(f"needs {', '.join(lacking)}")
    if os.geteuid() or subprocess.run(["unshare", "--net", "true"], check=False).returncode:
        pytest.skip("needs root, to make network namespaces")


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


class Host(ExitStack):
    """Network and host-name namespaces with no way out. Leaving stops what was started in them."""

    def __init__(self, **environment):
        super().__init__()
        self.environment = os.environ | {name: str(value) for name, value in environment.items()}
        holder = self._start(["unshare", "--net", "--uts", "sh", "-c", "echo; exec sleep 900"], stdout=subprocess.PIPE)
        holder.stdout.readline()
        self.pid = holder.pid
        self.run("ip", "link", "set", "lo", "up")

    def _within(self, command):
        return ["nsenter", f"--target={self.pid}", "--net", "--uts", *map(str, command)]

    def _start(self, command, **options):
        process = self.enter_context(subprocess.Popen(command, env=self.environment, **options))
        self.callback(process.terminate)
        return process

    def start(self, *command):
        return self._start(self._within(command))

    def run(self, *command, code=0):
        """Return all that a command prints."""
        done = subprocess.run(
            self._within(command), env=self.environment, capture_output=True, text=True, timeout=120, check=False
        )
        assert code in (None, done.returncode), done.stdout + done.stderr
        return done.stdout + done.stderr
