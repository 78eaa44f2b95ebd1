"""Real runs that are killed, or whose disk fails them, give the clean answer or a clear error, and lose nothing."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import pandas as pd
import psutil
import pytest
import xarray as xr

import fipsdask as fd
from tests.towers import Campaign

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
MORE = "[draws]\ncount = 300\nseed = 1\n[cluster]\nworkers = 2\ndashboard = false"


class Trials:
    """One output, whose inputs go back and forth between two versions."""

    def __init__(self, folder):
        self.campaign, self.result, self.version = Campaign(folder).write(), folder / "result", 0
        self.command = [sys.executable, "-m", "fipsdask", "run", self.campaign.run_file(MORE, state='step = "6h"')]
        self.values, self.answers = self.campaign.values.copy(), {}
        for _ in range(2):
            shutil.rmtree(self.result, ignore_errors=True)
            self.change()
            with self.start() as process:
                started = time.monotonic()
                errors = process.communicate()[1].splitlines()
            # The second version's observations are off, and its verdict says so.
            assert (process.returncode, [line for line in errors if "Verdict" not in line]) == (0, [])
            self.seconds, self.answers[self.version] = time.monotonic() - started, self.published()

    def change(self):
        self.version = 1 - self.version
        self.campaign.values = self.values + 20 * self.version * (np.arange(12) >= 8)
        self.campaign.observations()
        for k in range(8, 12):
            self.campaign.footprint(k)

    def start(self):
        """Return a run that has printed its plan, and is about to start its cluster."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = subprocess.Popen(self.command, start_new_session=True, **pipes)
        process.stdout.readline()
        return process

    def run(self):
        return subprocess.run(self.command, capture_output=True, text=True, timeout=300)

    def published(self):
        table = pd.read_csv(self.result / "nations.csv").select_dtypes("number").to_numpy()
        fluxes = xr.load_dataset(self.result / "fluxes.nc")["flux_total_posterior_country"].to_numpy()
        posterior = fd.open_posterior(self.result / "posterior.zarr")
        return np.concatenate([table.ravel(), fluxes.ravel(), posterior.mean.values, posterior.modeled_obs.values])

    def shown(self):
        """Return the version that all the results are of."""
        found = self.published()
        version = min(self.answers, key=lambda version: abs(found / self.answers[version] - 1).max())
        np.testing.assert_allclose(found, self.answers[version], rtol=1e-8)
        return version

    def check(self, code, errors):
        """Check a run that ended by itself."""
        assert (code == 0 and self.shown() == self.version) or (code == 1 and errors.startswith("Error: ")), errors
        assert "Traceback" not in errors

    def finish(self):
        self.shown()
        done = self.run()
        assert (done.returncode, self.shown()) == (0, self.version), done.stderr
        assert not [*self.result.glob(".fipsdask-[ds]*"), *self.result.glob(".fipsdask/scratch")]


@pytest.fixture(scope="module")
def trials(tmp_path_factory):
    return Trials(tmp_path_factory.mktemp("trials"))


@pytest.mark.parametrize("seed", range(20))
def test_kills(trials, seed):
    rng, victim = np.random.default_rng(seed), ("worker", "run", "worker", "everything")[seed % 4]
    trials.change()
    with trials.start() as process:
        main = psutil.Process(process.pid)
        time.sleep(trials.seconds * (seed + rng.random()) / 20)
        if victim == "worker":
            with suppress(psutil.Error, IndexError):  # there is none yet, or none any more
                workers = [worker for server in main.children() for worker in server.children()]
                workers[seed // 2 % 2].kill()
            errors = process.communicate(timeout=300)[1]
            trials.check(process.returncode, errors)
        else:
            (os.killpg if victim == "everything" else os.kill)(process.pid, signal.SIGKILL)
            process.communicate(timeout=60)  # which ends only when no worker is left to hold the pipes
    trials.finish()


@pytest.mark.parametrize(
    "pattern", ["problem.zarr/part-*/f*/c.0*", ".fipsdask/checkpoints/*/*/*/c.0*", "posterior.zarr/*/*/c.0*"]
)
@pytest.mark.parametrize("damage", ["deleted chunk", "flipped byte"])
def test_damage(trials, pattern, damage):
    for chunk in sorted(trials.result.glob(pattern))[::3]:
        content = bytearray(chunk.read_bytes())
        content[len(content) // 2] ^= 1
        chunk.unlink() if damage == "deleted chunk" else chunk.write_bytes(content)
    if not pattern.startswith("posterior"):
        trials.change()
        shutil.rmtree(
            trials.result / ".fipsdask/checkpoints" if pattern.startswith("problem") else "", ignore_errors=True
        )
    done = trials.run()
    assert (done.returncode, trials.shown()) == (0, trials.version), done.stderr
    fd.verify(trials.result / "posterior.zarr")


def test_a_full_disk(trials, tmp_path):
    shutil.move(trials.result, tmp_path / "result")
    trials.result.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=30m", "tmpfs", trials.result], capture_output=True
    ).returncode:
        pytest.skip("needs the right to mount a small file system")
    try:
        shutil.copytree(tmp_path / "result", trials.result, dirs_exist_ok=True)
        trials.change()
        for room in (0, 40, 150, 400, 1000, 2000):  # kB
            (filler := trials.result / "filler").write_bytes(bytes(shutil.disk_usage(trials.result).free - 1000 * room))
            done = trials.run()
            filler.unlink()
            assert done.returncode == 1 or room > 400
            trials.check(done.returncode, done.stderr)
            assert trials.shown() == (1 - trials.version if done.returncode else trials.version)
        trials.finish()
    finally:
        subprocess.run(["umount", trials.result], check=True)
