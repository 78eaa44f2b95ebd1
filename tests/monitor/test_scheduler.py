import re
import time
from contextlib import contextmanager, suppress
from html import escape
from urllib.error import HTTPError
from urllib.request import urlopen

import pytest
from distributed import Client, LocalCluster
from prometheus_client.parser import text_string_to_metric_families

import fipsdask as fd
from fipsdask.monitor import monitor, page, plugin
from fipsdask.monitor.figures import Figures
from fipsdask.monitor.monitor import Monitor
from fipsdask.monitor.tracker import Tracker
from fipsdask.runtime import progress, tally
from fipsdask.runtime.graphs import map_tasks
from fipsdask.runtime.tally import counted
from fipsdask.solvers.gaussian.iterative import solver as iterative
from tests.pipeline.conftest import small_problem

NAME = '<script>"a"\\\n'


@pytest.fixture(scope="module")
def client():
    """A scheduler without a dashboard, and a worker in this process."""
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with LocalCluster(n_workers=1, processes=False, protocol="tcp", **options) as cluster, Client(cluster) as one:
        yield one


@contextmanager
def monitored(client, folder, name=NAME):
    plan = fd.plan(small_problem(), workers=1, memory="1GB")
    with Monitor(name, folder) as one, one.attached(client, lambda: plan):
        yield one


def get(client, path):
    with urlopen(f"http://127.0.0.1:{client.cluster.scheduler.http_server.port}/{path}") as answer:
        return answer.read().decode()


def metrics(client, name=NAME):
    samples = (sample for family in text_string_to_metric_families(get(client, "metrics")) for sample in family.samples)
    return {(each.name, each.labels.get("state")): each.value for each in samples if each.labels.get("output") == name}


def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def read_twice(rows):
    return [*counted([rows], int), *counted([rows], int)]


def test_rows_and_memory_reach_prometheus(client, tmp_path, monkeypatch):
    monkeypatch.setattr(monitor, "TICK_SECONDS", 0.01)
    with monitored(client, tmp_path) as one:
        map_tasks("read", read_twice, [3, 40])
        until(lambda: metrics(client).get(("fipsdask_observations_done", None)) == 86)
        assert metrics(client)["fipsdask_memory_bytes", None] > 1e7
        assert not one.figures().dashboard
    assert metrics(client)["fipsdask_state", "finished"] == 1
    with suppress(ZeroDivisionError), monitored(client, tmp_path):
        progress.expect_rows("divide", 5)
        map_tasks("divide", divmod, [1], 0)
    found = metrics(client)
    assert (found["fipsdask_state", "failed"], found["fipsdask_observations", None]) == (1, 5)
    with pytest.raises(HTTPError, match="404"):
        get(client, "inversion")


@pytest.mark.parametrize("shared_entries", [0, 1e9], ids=["here", "on a worker"])
def test_iterations_say_how_far_they_are_from_the_tolerance(client, tmp_path, monkeypatch, shared_entries):
    heard = []
    monkeypatch.setattr(iterative, "SHARED_ENTRIES", shared_entries)
    monkeypatch.setattr(Tracker, "note_convergence", lambda _, span, words: heard.append(words))
    monkeypatch.setattr(Tracker, "report_convergence", lambda _, words: heard.append(words))
    monkeypatch.setattr(tally, "QUIET_SECONDS", 0)
    with monitored(client, tmp_path):
        fd.solve(small_problem(), method="iterative", tolerance=1e-8)
        until(lambda: len(heard) > 2)
    error = re.fullmatch(r"error (\S+), to reach 1e-08; iteration 2 of at most 5,000", heard[0])[1]
    assert 1e-8 < float(error) < float("inf")
    assert shared_entries or heard[-1] == ""


@pytest.mark.parametrize("is_shared", [True, False])
def test_only_a_scheduler_of_the_runs_own_learns_why_it_failed(client, tmp_path, is_shared):
    with suppress(fd.InputError), Monitor("own", tmp_path) as one, one.attached(client, lambda: None, is_shared):
        raise fd.InputError(NAME)
    shown = page.render("runs.html", {"own": client.cluster.scheduler.plugins[plugin.Inversions.name].runs["own"]})
    assert (escape("<script>") in shown, "gives the cause" in shown) == (not is_shared, is_shared)


def test_a_run_whose_client_vanishes_is_shown_as_killed(client):
    client.register_plugin(plugin.Inversions())
    with Client(client.cluster, set_as_default=False) as other:
        other.log_event(plugin.TOPIC, {"output": "b", "host": "", "process": 1, "started": 0, "client": other.id})
        assert metrics(client, "b")["fipsdask_state", "running"] == 1
    until(lambda: metrics(client, "b")["fipsdask_state", "killed"] == 1)


def test_a_run_outlives_a_scheduler_without_fipsdask_and_a_folder_that_is_gone(client, tmp_path, monkeypatch):
    monkeypatch.setattr(plugin.Inversions, "__reduce__", lambda _: (__import__, ("no_fipsdask_here",)), raising=False)
    with monitored(client, tmp_path / "gone") as one:
        assert map_tasks("negate", abs, [-2]) == [2]
    assert one.figures().state == "finished"


def test_text_stays_text_and_a_long_history_stays_short():
    history = page.History(Figures(NAME, "host", 1, 0.0), "client")
    for second in range(1, 5000):
        known = {"stages": {NAME: 1.0}, "plan": {NAME: NAME}, "words": {"stage": (NAME, NAME)}}
        history.add(Figures(NAME, "host", 1, 0.0, second, observations_read=7 * second, **known))
    assert page.MOST_POINTS / 2 <= len(history.points) <= page.MOST_POINTS
    assert {rate for _, rate in history.charts[0].points[1:]} == {7}
    shown = page.render("runs.html", {NAME: history})
    assert "<script" not in shown
    assert shown.count(escape("<script>")) == 7
