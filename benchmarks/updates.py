"""Solving again after an append."""

import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

import fipsdask as fd
from benchmarks import workloads
from benchmarks.harness import Setting, cluster, report, seconds
from benchmarks.workloads import Workload

RUN = 'problem = "p.zarr"\noutput = "result"\n[cluster]\nworkers = 2\n'


def append(setting: Setting) -> None:
    """The dense problem with 1% more observations, against its first solve: in Python, and the whole command."""
    m, n, rng, store = setting.vary(200_000), setting.vary(2_000), setting.rng(), setting.folder / "p.zarr"
    first = Workload.around(workloads.dense_forward(m, n, rng), rng).problem()
    first.to_zarr(store)
    (setting.folder / "run.toml").write_text(RUN)

    def batch() -> dict:
        start = len(fd.open_problem(store).obs)
        rows = fd.Space(
            {name: pd.RangeIndex(start, start + m // 100, name=i.name) for name, i in first.obs.space.blocks.items()}
        )
        forward = fd.Operator(workloads.dense_forward(m // 100, n, rng), rows, first.prior.space)
        return {"obs": fd.Vector(rng.normal(size=m // 100), rows), "obs_cov": fd.Independent(), "forward": forward}

    def solve() -> np.ndarray:
        return fd.solve(fd.open_problem(store), workdir=setting.folder / "work").mean.values

    def command() -> None:
        subprocess.run(
            [sys.executable, "-m", "fipsdask", "run", setting.folder / "run.toml"], check=True, capture_output=True
        )

    def compare(name: str, job: Callable[[], object], kept: Path, goal: float) -> None:
        times = []
        for _ in range(setting.repeats + 1):
            shutil.rmtree(kept, ignore_errors=True)
            before, new = seconds(job), batch()
            times.append((before, seconds(lambda new=new: fd.append(store, **new)) + seconds(job)))
        before, after = map(statistics.median, zip(*times[1:], strict=True))
        report(
            name, f"{after / before:.0%}: {after:.2f} s against {before:.2f} s", f"{goal:.0%}", after <= goal * before
        )

    with cluster():
        compare("append: Python", solve, setting.folder / "work", 0.1)
        np.testing.assert_allclose(solve(), fd.solve(fd.open_problem(store)).mean.values, rtol=1e-7, atol=1e-9)
    compare("append: command", command, setting.folder / "result", 0.4)
