"""The flow of pipelines/flow.py under a real Prefect server, on loopback and with its telemetry off."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from urllib.request import Request, urlopen

import numpy as np
import pandas as pd
import pytest

import fipsdask as fd
from tests import towers

pytestmark = pytest.mark.skipif(not find_spec("prefect"), reason="needs the extra 'prefect'")

PIPELINES = Path(__file__).parents[2] / "pipelines"
CLUSTER = "[cluster]\nworkers = 1\ndashboard = false\n"

FAILING = """
import fipsdask as fd
import flow

class Failing:
    calls = 0
    def __init__(self, error):
        self.error = error
    def solve(self):
        self.calls += 1
        raise self.error("made up")

@flow.flow
def trial():
    for run in map(Failing, (OSError, fd.InputError)):
        flow.solve.with_options(retry_delay_seconds=0)(run, return_state=True)
        print(run.error.__name__, run.calls)

trial()
"""


class Server:
    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.api, self.log, self.processes = f"http://127.0.0.1:{self.port}/api", folder / "log", []
        self.variables = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")} | {
            "PREFECT_HOME": str(folder),
            "PREFECT_API_URL": self.api,
            "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
            "DO_NOT_TRACK": "1",
            "PREFECT_SERVER_UI_ENABLED": "false",
            "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "2",
            "PREFECT_RUNNER_POLL_FREQUENCY": "2",
        }

    @contextmanager
    def running(self, *arguments):
        with self.log.open("a") as log:
            options = {"env": self.variables, "cwd": self.log.parent, "stdout": log, "stderr": log}
            process = subprocess.Popen([sys.executable, *arguments], start_new_session=True, **options)
        self.processes.append(process)
        try:
            yield
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            self.processes.pop().wait()

    def find(self, what):
        with urlopen(Request(f"{self.api}/{what}/filter", b"{}", {"Content-Type": "application/json"})) as answer:
            return json.load(answer)

    def wait_for(self, find):
        deadline = time.monotonic() + 240
        while time.monotonic() < deadline and all(process.poll() is None for process in self.processes):
            with suppress(OSError):
                if found := find():
                    return found
            time.sleep(1)
        pytest.fail(self.log.read_text()[-6000:])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("prefect"))
    with server.running("-m", "prefect", "server", "start", "--host", "127.0.0.1", "--port", str(server.port)):
        server.wait_for(lambda: server.find("flows") == [])
        yield server


def test_a_schedule_takes_in_new_files_and_ends_with_the_answer_of_one_solve(server, tmp_path):
    def shown(other_than=None):
        """Return a completed run and the table that it made."""
        runs = {run["id"]: run for run in server.find("flow_runs")}
        assert not {"FAILED", "CRASHED"} & {run["state_type"] for run in runs.values()}, server.log.read_text()[-6000:]
        for artifact in server.find("artifacts"):
            run, rows = runs.get(artifact["flow_run_id"], {}), json.loads(artifact["data"])
            if run.get("state_type") == "COMPLETED" and rows != other_than:
                assert (artifact["key"], artifact["type"], run["auto_scheduled"]) == ("result-nations", "table", True)
                return run, rows
        return None

    def assert_answer(rows, receptors):
        months = towers.elements(towers.HOURS.month, np.arange(24).reshape(4, 6))
        _, mean, covariance, _ = campaign.answer(months * campaign.flux[..., None], 0.5, receptors)
        table = pd.DataFrame(rows)
        assert list(table["country"]) == ["Sea", "<b>x</b>", "'=1+1"]
        np.testing.assert_allclose(table["posterior_mean"], mean, rtol=1e-5)
        np.testing.assert_allclose(table["posterior_std"], np.sqrt(np.diag(covariance)), rtol=1e-5)

    early, late = [0, 1, 5, 6, 11], [2, 3, 4, 7, 8, 9, 10]
    campaign = towers.Campaign(tmp_path).write(early)
    file = campaign.run_file(CLUSTER)
    with server.running(PIPELINES / "flow.py", file, "--every", "5"):
        _, before = server.wait_for(shown)
        with fd.Run(file, wait=True):  # so that no run sees half of the new files
            for k in late:
                campaign.footprint(k)
            campaign.observations(late, "obs-late.csv")
        second, after = server.wait_for(lambda: shown(other_than=before))
        tasks = {"ingest", "solve", "publish", "show_totals"}
        server.wait_for(
            lambda: (
                tasks == {t["name"].split("-")[0] for t in server.find("task_runs") if t["flow_run_id"] == second["id"]}
            )
        )
    assert_answer(before, early)
    assert_answer(after, slice(None))
    assert "HashError" not in server.log.read_text()


def test_a_stage_is_retried_unless_the_input_is_bad(server):
    options = {"env": server.variables, "cwd": PIPELINES, "capture_output": True, "text": True, "timeout": 240}
    done = subprocess.run([sys.executable, "-B", "-c", FAILING], **options)
    assert done.stdout.splitlines() == ["OSError 3", "InputError 1"], done.stderr
