"""A run that is stopped, or that loses a worker as it starts, ends with its exit code and without a traceback."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from tests.towers import Campaign

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs process groups and a fork server")


@pytest.fixture
def run(tmp_path):
    """A run in a process group of its own, as a terminal starts it."""
    file = Campaign(tmp_path).write([0, 7]).run_file('[cluster]\nworkers = 1\nmemory = "1GB"\ndashboard = false')
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # or the run would inherit an ignored signal
    command = [sys.executable, "-m", "fipsdask", "run", file]
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, process_group=0) as started:
        signal.signal(signal.SIGINT, before)
        yield started
        with suppress(ProcessLookupError):
            os.killpg(started.pid, signal.SIGKILL)


def wait_for(run, condition):
    while not (found := condition()):
        assert run.poll() is None, run.stdout.read()
        time.sleep(0.002)
    return found


def workers(run):
    return [process for child in run.children() for process in child.children()]


MOMENTS = {
    "importing": lambda run, _: any("numpy" in mapped.path for mapped in run.memory_maps()),
    "starting workers": lambda run, _: workers(run),
    "solving": lambda _, folder: (folder / "result/.fipsdask/run.json").exists(),
}


@pytest.mark.parametrize(
    ("moment", "number"),
    [
        ("importing", signal.SIGINT),
        pytest.param("starting workers", signal.SIGTERM, marks=pytest.mark.slow),
        ("solving", signal.SIGINT),
    ],
)
def test_a_signal_to_every_process(run, tmp_path, moment, number):
    wait_for(run, lambda: MOMENTS[moment](run, tmp_path))
    os.killpg(run.pid, number)
    shown = run.communicate(timeout=120)[0]  # which returns when every process has closed the pipe
    assert "Traceback" not in shown
    assert run.returncode == 128 + number
    assert not (tmp_path / "result/.fipsdask/scratch").exists()


@pytest.mark.slow
def test_a_worker_that_dies_as_it_starts(run):
    wait_for(run, lambda: workers(run))[0].kill()
    shown = run.communicate(timeout=120)[0]
    assert "Traceback" not in shown
    # One that had just joined is replaced, and the run goes on.
    assert (run.returncode, "died as it started" in shown) in [(1, True), (0, False)]
