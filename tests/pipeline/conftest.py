import numpy as np
import pandas as pd
import pytest

import fipsdask as fd
from fipsdask.config.loading import load


@pytest.fixture
def problem():
    times = pd.to_datetime(["2024-01-13", "2024-01-20", "2024-02-17"])
    grid = pd.MultiIndex.from_product([times, ["a", "=1+1"]], names=["time", "cell"])
    state = fd.Space({"flux": grid, "bias": pd.Index([7], name="site")})
    sites, unit, rng = fd.Space({"y": pd.RangeIndex(9)}), fd.Independent(), np.random.default_rng(0)
    forward = fd.Operator(rng.random((9, 7)), sites, state)
    return fd.Problem(fd.Vector(np.arange(7), state), unit, fd.Vector(rng.random(9), sites), unit, forward)


@pytest.fixture
def settings(tmp_path):
    """Load a run file that has the required keys, and then some text."""

    def written(text):
        (tmp_path / "run.toml").write_text(f'problem = "problem.zarr"\noutput = "result"\n{text}', "utf-8")
        return load(tmp_path / "run.toml")

    return written
