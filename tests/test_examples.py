"""The run files that come with the project. The tower's is in test_tacolneston.py."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from fipsdask.cli import app
from fipsdask.pipeline.job import prepare
from fipsdask.pipeline.stages import ingest
from fipsdask.study.settings.loading import load
from tests.imi_files import in_tg_per_year, posterior_mean, write_imi
from tests.pipeline.running import execute
from tests.towers import Campaign


@pytest.fixture
def pipelines(tmp_path):
    return shutil.copytree(Path(__file__).parents[1] / "pipelines", tmp_path / "pipelines")


def tables(path):
    return {name: sheet.values for name, sheet in execute(ingest(prepare(load(path)))).tables.items()}


def test_satellite(pipelines, tmp_path):
    run = write_imi(tmp_path / "fipsdask-demo/imi")
    found, mean = tables(pipelines / "satellite.toml"), posterior_mean(run)
    np.testing.assert_allclose(found["scale-factors"]["posterior_mean"], mean[:20])
    total = mean[:16] @ in_tg_per_year(run.flux)[5:9, 5:9].ravel()
    assert found["total"]["posterior_mean"].item() == pytest.approx(total)


def test_regression(pipelines):
    table = pd.read_csv(pipelines / "chambers.csv").dropna()
    fit = np.linalg.lstsq(table[["temperature", "water_level"]].assign(one=1), table["flux"])[0]
    found = tables(pipelines / "regression.toml")["coefficients"]["posterior_mean"]
    np.testing.assert_allclose(np.sort(found), np.sort(fit))


@pytest.mark.parametrize("is_uncommented", [False, True])
def test_init_writes_a_file_that_loads_and_never_replaces_one(tmp_path, monkeypatch, is_uncommented):
    monkeypatch.chdir(tmp_path)
    assert [CliRunner().invoke(app, ["init"]).exit_code for _ in range(2)] == [0, 1]
    text = Path("run.toml").read_text("utf-8")
    if is_uncommented:
        lines = [line.removeprefix("# ") for line in text.splitlines() if " = " in line or line.endswith("]")]
        Path("run.toml").write_text("\n".join(line for line in lines if not line.startswith(("window", "A value"))))
        assert load(Path("run.toml")).cluster.workers == 4
        return
    Campaign(tmp_path).write()
    names = {"footprints/": "feet/", "observations/*": "obs.csv", "inventory.nc": "farms.nc", "countries.nc": "mask.nc"}
    for old, new in (names | {'# units = "ppb"': 'units = "ppb"'}).items():
        text = text.replace(old, new)
    Path("run.toml").write_text(text, "utf-8")
    assert len(prepare(load(Path("run.toml"))).tables.rows["countries"]) == 3
