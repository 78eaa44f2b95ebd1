"""Features that are each tested alone, used together."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import fipsdask as fd
from fipsdask.study.observations.means import AVERAGED, SAME, by_window
from tests.study.test_further_gases import ethane
from tests.study.towers_of_name import LAT, LON, QUARTERS, TIMES, textbook

FACTOR = {"prior": "lognorm", "s": 0.3}
EDGES = {"files": "edges.nc", "std": "1%", "step": "1D", "timescale": "2D"}
IN_TIME = {"state": {"step": "4h"}, "sector": {"timescale": "12h", "length": "80km"}}
TOTALS = {"all": {"by_sector": True}, "daily": {"frequency": "1D", "units": "Gg/yr"}}


@pytest.fixture
def run(towers, tmp_path, monkeypatch):
    """Run a study in this process and without a report, and return its tables."""
    monkeypatch.setattr("fipsdask.pipeline.products.results.report", lambda *_, **__: {})
    monkeypatch.setattr(fd.Run, "client", SimpleNamespace(as_current=nullcontext))

    def tables(name="out", **keys):
        with fd.Run(towers.study(output=tmp_path / name, **keys)) as own:
            own.publish()
            return own.tables()

    return tables


def numbers(table):
    return table.select_dtypes("number")


@pytest.mark.slow
@pytest.mark.parametrize("case", ["network", "gases", "unknown"])
def test_the_sequential_method_gives_the_state_methods_tables(towers, run, tmp_path, case):
    keys = IN_TIME | {"totals": TOTALS, "cross_validation": {"by": "site"}, "gamma": 0.7}
    keys["errors"] = {"std": "4 ppb", "timescale": "6h"}
    if case == "network":
        keys["observations"] = {"files": towers.observations(slice(95)), "average": "3h"}
        keys["background"] = {"boundary": EDGES, "offsets": {"std": "3 ppb", "step": "12h"}}
        keys |= {"worth": {"count": 1}, "resolution": {}, "scenarios": {"one": {"sites": ["AAA"]}}}
    elif case == "gases":
        keys["sectors"] = {
            name: {"files": f"{name}.nc", "std": "50%", "basis": "auto", "regions": 4} | IN_TIME["sector"]
            for name in ("farms", "wells")
        }
        keys |= {"gases": ethane(towers, background={"offsets": {}}), "validation": {"sites": "BBB"}}
    else:
        keys |= {"errors": {"std": "4 ppb", "unknown": FACTOR}, "validation": {"sites": "BBB"}}
        keys |= {"state": {"step": "1D"}, "resolution": {}}
        del keys["cross_validation"]
    found, wanted = (run(method, method=method, **keys) for method in ("sequential", "state"))
    tolerance = 5e-3 if case == "unknown" else 1e-6  # whole solves get a coarser lattice
    assert found.keys() == wanted.keys()
    for name, table in wanted.items():
        if case != "unknown" or not name.startswith("validation"):  # which then comes from each method's own draws
            pd.testing.assert_frame_equal(numbers(found[name]), numbers(table), rtol=tolerance, atol=1e-9, obj=name)
    saved, other = (fd.open_posterior(tmp_path / method / "posterior.zarr") for method in ("sequential", "state"))
    np.testing.assert_allclose(saved.variances.values, other.variances.values, rtol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(("case", "method"), [("boundary", "sequential"), ("filters", "state"), ("gas", "sequential")])
def test_a_candidate_equals_observing_it(towers, case, method):
    keys = IN_TIME | {"totals": TOTALS, "errors": {"std": "4 ppb", "timescale": "6h", "relative": "5%"}}
    if case == "boundary":
        keys["background"] = {"boundary": EDGES, "offsets": {"std": "3 ppb", "step": "1D"}}
    elif case == "filters":
        keys["filters"] = {
            "mixed": {"variable": "PBLH", "above": "100 m", "from_inlet": True},
            "far": {"variable": "local_influence", "below": "30%", "radius": "50 km"},
        }
    else:
        keys["gases"] = ethane(towers, background={"value": "500 ppt", "offsets": {"std": "20 ppt"}})
    every = towers.observations().assign(std=2.0)
    fewer, whole = (towers.study({"files": own, "average": "2h"}, **keys) for own in (every[:96], every))
    found = fd.solve(fewer.problem(), method, 0.5).candidates(fewer.weights("daily"), **fewer.candidates())
    wanted = fd.solve(whole.problem(), "state", 0.5).uncertainty(whole.weights("daily"))["posterior_std"]
    np.testing.assert_allclose(found, [wanted], rtol=1e-7)


@pytest.mark.slow
def test_a_runs_kernels_and_trends_equal_dense_formulas(towers, run):
    totals = TOTALS | {"tera": {"frequency": "1D"}}
    derived = {
        "fast": {"trend": "daily"},
        "slow": {"trend": "tera"},
        "none": {"difference": ["fast", "slow"]},
        "one": {"ratio": ["fast", "slow"]},
        "warming": {"sum": "daily", "factor": 28},
        "in tera": {"sum": "tera", "factor": 28},
        "twice": {"sum": ["warming", "in tera"]},
    }
    found = run(totals=totals, resolution={"tables": "all"}, derived=derived, draws={"count": 20}, state={"step": "1D"})
    study = towers.study(totals=totals, state={"step": "1D"})
    H, W, variances = (
        study.problem().forward.dense(),
        study.weights("all").dense(),
        16 + towers.table["std"].to_numpy() ** 2,
    )
    _, covariance = textbook(H, np.zeros(len(H)), variances)
    kernel, spread = covariance @ H.T @ (H / variances[:, None]), W @ covariance @ W.T
    np.testing.assert_allclose(found["resolution"]["averaging_kernel"], np.ravel(W @ kernel @ np.linalg.pinv(W)))
    stds = np.sqrt(np.diagonal(spread))
    np.testing.assert_allclose(found["resolution"]["correlation"], np.ravel(spread / np.outer(stds, stds)))
    np.testing.assert_allclose(found["dofs"]["dofs"], np.diagonal(kernel).reshape(2, -1).sum(axis=1))
    assert abs(found["none"]["mean"][0]) < 1e-9 * abs(found["fast"]["mean"][0])
    assert found["none"]["units"][0] == "Gg/yr per year"
    assert found["one"]["mean"][0] == pytest.approx(1)
    assert found["twice"]["mean"][0] == pytest.approx(2 * found["warming"]["mean"][0])
    assert found["twice"]["units"][0] == "Gg/yr × 28"


@pytest.mark.slow
def test_a_lognormal_runs_mole_fractions(towers, run, tmp_path):
    run(sector={"lognormal": True}, validation={"sites": "BBB"}, effective_size=200, draws={"count": 200})
    posterior, data = (
        fd.open_posterior(tmp_path / "out/posterior.zarr"),
        xr.load_dataset(tmp_path / "out/mole_fractions.nc"),
    )
    data = data.sortby(["number_of_identifier", "time"])
    H = towers.H()
    np.testing.assert_allclose(1e9 * data["mf_posterior"], 1900 + H @ posterior.mean.values, rtol=1e-6)
    np.testing.assert_allclose(1e9 * data["mf_prior"], 1900 + H.sum(axis=1), rtol=1e-6)
    np.testing.assert_allclose(1e9 * data["mf_wells_posterior"], H[:, 4:] @ posterior.mean.values[4:], rtol=1e-6)
    stds = np.sqrt(np.diagonal(H @ posterior.cov().dense() @ H.T))
    np.testing.assert_allclose(1e9 * data["stdev_mf_posterior"], stds, rtol=0.25)


@pytest.mark.parametrize("form", ["array", "dataset", "series", "by site"])
def test_a_background_series_and_a_basis_as_objects(towers, form):
    times = pd.date_range(TIMES[0], periods=5, freq="13h")
    series = xr.DataArray(1.9 + 0.013 * np.arange(5), {"time": times}, attrs={"units": "ppm"})
    sites = xr.DataArray([0, 0.001, 0.002], {"site": ["AAA", "BBB", "CCC"]})
    given = {
        "array": series,
        "dataset": series.to_dataset(name="ch4"),
        "series": series.to_series(),
        "by site": (series + sites).assign_attrs(units="ppm"),
    }[form]
    given.attrs.update({"units": "ppm"} if form == "series" else {})
    basis = xr.DataArray(1 + QUARTERS.argmax(axis=2), {"lat": LAT, "lon": LON}).T.sortby("lat", ascending=False)
    sectors = {name: {"files": f"{name}.nc", "std": "50%", "basis": basis} for name in ("farms", "wells")}
    problem = towers.study(sectors=sectors, background={"series": {"files": given}}).problem()
    np.testing.assert_allclose(problem.forward.dense(), towers.H(), rtol=1e-6)
    wanted = 1900.5 + np.tile(np.arange(48), 3) + (form == "by site") * np.repeat([0, 1, 2], 48)
    np.testing.assert_allclose(problem.offset.values, wanted)


def test_a_boundary_as_an_object(towers):
    edges = towers.boundary(towers.edges / 1e9, "mol/mol").sortby("lat", ascending=False).transpose("lat", "lon", ...)
    problem = towers.study(background={"boundary": {"files": edges.chunk()}}).problem()
    np.testing.assert_allclose(problem.offset.values, towers.shares @ towers.edges)


def test_a_mean_of_soundings_may_cross_the_date_line():
    rows = pd.DataFrame(dict.fromkeys([*SAME, *AVERAGED, "begin", "end", "std", "count", "correlation"], 1.0), range(4))
    means, _ = by_window(rows.assign(window=[1, 1, 2, 2], lon=[179.7, -179.9, 1.0, 2.0]))
    np.testing.assert_allclose(means["lon"], [179.9, 1.5])
