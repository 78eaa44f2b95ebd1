"""The dense problem with its store and its scratch files on S3. The server shares the cores with the workers."""

import os
import shutil
import tempfile
from pathlib import Path
from uuid import uuid4

import numpy as np

import fipsdask as fd
from benchmarks import workloads
from benchmarks.harness import Setting, cluster, report
from benchmarks.state import solved_mean
from benchmarks.workloads import Workload

GOAL = 1.5


def _drop_copies() -> None:
    for copy in Path(tempfile.gettempdir()).glob("fipsdask-cache-*/*/"):
        shutil.rmtree(copy)


def dense_on_s3(setting: Setting, rows: int = 200_000) -> None:
    """The dense problem from SeaweedFS on loopback, with an s3:// workdir, against a folder. It needs `weed`."""
    if not shutil.which("weed"):
        print("dense_on_s3 is left out: it needs SeaweedFS's program weed on PATH, and the extras s3 and test.")
        return
    from tests.buckets import s3_server

    rng, folder, url = setting.rng(), setting.folder / "p.zarr", "s3://stores/p.zarr"
    work = Workload.around(workloads.dense_forward(setting.vary(rows), setting.vary(2_000), rng), rng)
    (server := setting.folder / "server").mkdir()

    def with_copies() -> np.ndarray:
        # A new workdir, whose checkpoints have none of the work.
        return fd.solve(fd.open_problem(url), workdir=f"s3://stores/{uuid4().hex}").mean.values

    def without_copies() -> np.ndarray:
        for worker in client.nthreads():
            client.run(_drop_copies, workers=[worker])
        return with_copies()

    with s3_server(server):
        os.environ["TMPDIR"] = str(setting.folder)  # so that only these workers' copies are dropped
        for store in (folder, url):
            work.problem().to_zarr(store)
        with cluster() as client:
            local, *remote = setting.race(lambda: solved_mean(folder), without_copies, with_copies)
    for name, ours in zip(("dense_on_s3", "dense_on_s3: with copies"), remote, strict=True):
        figure = f"{ours / local:.2f} of a folder's time: {ours:.2f} s against {local:.2f} s"
        report(name, figure, f"{GOAL:g}", ours <= GOAL * local)
