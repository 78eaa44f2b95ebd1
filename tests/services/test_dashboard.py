"""A real run, watched in Chromium, by Prometheus's parser, with `fipsdask status` and in its log."""

import logging
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from urllib.request import urlopen

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from prometheus_client.parser import text_string_to_metric_families

import fipsdask as fd
from fipsdask.monitor import performance, plugin

ROWS, COLUMNS = 30_000, 3_000
OUTPUT = "<img src=x onerror=alert(1)>"
FIPSDASK = [sys.executable, "-m", "fipsdask"]
FLAGS = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    webdriver = pytest.importorskip("selenium.webdriver")
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    profile = f"user-data-dir={tmp_path_factory.mktemp('profile')}"
    for flag in [*FLAGS.split(), "disable-sync", "window-size=1240,900", profile, *["no-sandbox"] * is_root]:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


def store(folder, rows, columns):
    H = da.random.default_rng(0).random((rows, columns), "float32", chunks=(1000, -1))
    state, seen = (
        fd.Space({"flux": pd.RangeIndex(columns, name="cell")}),
        fd.Space({"y": pd.RangeIndex(rows, name="k")}),
    )
    prior, obs = fd.Vector(np.zeros(columns), state), fd.Vector(np.ones(rows), seen)
    problem = fd.Problem(prior, fd.Independent(), obs, fd.Independent(), fd.Operator(H, seen, state))
    problem.to_zarr(folder / "problem.zarr")


def text(browser, selector):
    """The page replaces its elements, so one is found and read in a single step."""
    return browser.execute_script("return document.querySelector(arguments[0])?.textContent ?? ''", selector)


def is_lost(browser):
    return browser.execute_script("return document.getElementById('runs').classList.contains('lost')")


def visible(browser, selector):
    return [each.text for each in browser.find_elements("css selector", selector) if each.is_displayed()]


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return found


def status(file):
    return subprocess.run([*FIPSDASK, "status", file], capture_output=True, text=True, check=True).stdout


def test_the_page_moves_during_a_run(browser, tmp_path):
    store(tmp_path, ROWS, COLUMNS)
    file = tmp_path / "run.toml"
    file.write_text(f'problem = "problem.zarr"\noutput = "{OUTPUT}"\nmethod = "state"\n[cluster]\nworkers = 1')
    with subprocess.Popen([*FIPSDASK, "run", file], stdout=subprocess.PIPE, text=True) as run:
        try:
            link = next(line.split()[1] for line in run.stdout if line.startswith("Dashboard:"))
            browser.get(link)
            seen = set()

            def is_moving():
                done = int("0" + re.sub(r"\D", "", text(browser, ".observations .value")))
                seen.update([done] * (0 < done < ROWS))
                return len(seen) >= 2

            until(is_moving)
            shown = text(browser, "#runs")
            with urlopen(link.replace("inversion", "metrics")) as answer:
                families = text_string_to_metric_families(answer.read().decode())
            live = status(file)
            assert text(browser, "h1") == f"{tmp_path.name}/{OUTPUT}"
            assert not browser.find_elements("css selector", "#runs img")
            until(lambda: is_lost(browser))
            log = run.communicate(timeout=120)[0]
        finally:
            run.terminate()
    assert run.returncode == 0
    assert visible(browser, ".state") == ["finished"]
    assert visible(browser, ".ending") == [f"The run finished. Its report is {tmp_path / OUTPUT / 'report.html'}"]
    assert text(browser, ".whole-run .value") == "100%"
    assert re.search(r"whole run +\d\d?% \(solve, ", live)
    for part in ("reduce observations", "of 30,000", "observations/s", "in this stage", "planned per worker"):
        assert part in shown
    metrics = {sample.name: sample.value for family in families for sample in family.samples}
    assert max(seen) <= metrics["fipsdask_observations_done"] <= metrics["fipsdask_observations"] == ROWS
    assert 1e8 < metrics["fipsdask_memory_bytes"] < metrics["fipsdask_memory_limit_bytes"]
    assert re.search(rf"(?s)^Running since .*observations +[\d,]+ of 30,000.*dashboard +{link}", live)
    assert re.search(r"(?m)^\d{4}-\d\d-\d\dT\S+ reduce observations: done in", log)
    assert re.fullmatch(
        r"(?s)The last run finished at .*Its report is .*report.html\n.*The results are up to date.\n", status(file)
    )


@pytest.mark.parametrize("is_heard", [True, False])
def test_the_page_outlives_a_run_that_fails_at_once(browser, tmp_path, monkeypatch, is_heard):
    store(tmp_path, 200, 20)
    (file := tmp_path / "my run.toml").write_text('problem = "problem.zarr"\noutput = "out"\ncluster.workers = 1')
    with suppress(fd.InputError), fd.Run(file) as run:
        run.ingest()
        browser.get(run.monitor.figures().dashboard)
        until(lambda: text(browser, ".state") == "running")
        if not is_heard:  # as if the process were killed
            monkeypatch.setattr(run.monitor, "_tell", lambda *_: None)
            monkeypatch.setattr(plugin.Inversions, "remove_client", lambda *_, **__: None)
        raise fd.InputError(f"Mend {OUTPUT}.")
    until(lambda: is_lost(browser))
    assert visible(browser, ".state") == ["failed" if is_heard else "no answer"]
    assert (f"Mend {OUTPUT}." if is_heard else f"fipsdask status '{file}'") in visible(browser, ".ending")[0]
    assert not browser.find_elements("css selector", "#runs img")


def test_two_runs_on_a_scheduler_that_exists(browser, tmp_path, monkeypatch):
    store(tmp_path, 200, 20)
    options = {"n_workers": 1, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(**options) as cluster, Client(cluster, set_as_default=False) as client:
        scheduler = cluster.scheduler
        for name, draws, least in [("first", "", 600), ("second", "draws.count = 50", 0)]:
            monkeypatch.setattr(performance, "LEAST_SECONDS", least)
            (file := tmp_path / f"{name}.toml").write_text(
                f'problem = "problem.zarr"\noutput = "{name}"\n{draws}\n'
                f'[cluster]\nkind = "existing"\naddress = "{cluster.scheduler_address}"'
            )
            with fd.Run(file) as run:
                run.ingest()
                logging.getLogger("distributed.scheduler").error("The password is hunter2.")
                run.publish()
        assert "hunter2" in str(client.get_scheduler_logs())
        report = (tmp_path / "second/.fipsdask/performance.html").read_text("utf-8")
        assert not (tmp_path / "first/.fipsdask/performance.html").exists()
        assert "reduce-observations" in report
        assert "hunter2" not in report

        stages = {name[0] for name in scheduler.extensions["spans"].spans_search_by_name}
        assert {"reduce observations", "draws", "summarize"} <= stages
        assert all(re.fullmatch(r"[A-Za-z_]+(-[A-Za-z_]+)*", name) for name in scheduler.task_prefixes)

        browser.get(cluster.dashboard_link)
        (link,) = browser.find_elements("link text", "Inversion")
        link.click()
        until(lambda: text(browser, "#runs").count("The run finished.") == 2)
        assert text(browser, "h1") == f"{tmp_path.name}/second"
