"""Filters, means and errors, against pandas and dense formulas."""

import re
import tomllib
from pathlib import Path

import dask
import numpy as np
import pandas as pd
import pytest

import fipsdask as fd
from fipsdask.errors import InputError
from fipsdask.readers.footprint_files.catalog import File
from fipsdask.store.parts import remove_unused_parts
from fipsdask.study.sources import open_source
from tests.study.towers_of_name import LAT, LON, SITES, textbook


def kept(towers, study):
    return towers.rows_of(study.problem().obs.space).tolist()


def inlets(table):
    return table["site"].map({site: own[2] for site, own in SITES.items()})


@pytest.mark.parametrize(
    ("test", "passes"),
    [
        ({"variable": "pblh", "above": "0.2 km"}, lambda t: t["PBLH"] > 200),
        ({"variable": "PBLH", "above": "200 m", "missing": "keep"}, lambda t: ~(t["PBLH"] <= 200)),
        ({"variable": "PBLH", "above": "50 m", "from_inlet": True}, lambda t: t["PBLH"] > 50 + inlets(t)),
        ({"variable": "temperature", "above": "283.15 K", "below": "20 degC"}, lambda t: t["celsius"].between(10, 20)),
        ({"variable": "wind_direction", "directions": [300, 60]}, lambda t: ~t["direction"].between(60, 300)),
        (
            {"variable": "wind_direction", "directions": {"aaa": [90, 180], "BBB": [180, 0]}, "sites": ["AAA", "bbb"]},
            lambda t: np.select(
                [t["site"] == "AAA", t["site"] == "BBB"], [t["direction"].between(90, 180), t["direction"] > 180], True
            ),
        ),
        ({"variable": "gust", "of": "observations", "above": "7.2 km/h"}, lambda t: t["gust"] > 2),
        ({"variable": "std", "of": "observations", "below": "0.002 ppm"}, lambda t: t["std"] < 2),
    ],
)
def test_a_filter_keeps_what_passes_and_counts_the_rest(towers, test, passes):
    study, wanted = towers.study(filters={"mine": test}), np.flatnonzero(passes(towers.table))
    assert 0 < len(wanted) < len(towers.table)
    assert kept(towers, study) == wanted.tolist()
    np.testing.assert_allclose(study.problem().forward.dense(), towers.H()[wanted])
    for what in ("observations", "footprints"):
        assert sum(n for (own, _), n in study.left_out.items() if own == what) == len(towers.table) - len(wanted)


def test_missing_values_have_their_own_reason_in_netcdf_too(towers):
    data = towers.observations().to_xarray()
    data["gust"].attrs["units"], data["value"].attrs["units"] = "m s-1", "ppb"
    filters = {
        "calm": {"variable": "Gust", "of": "observations", "above": "-1 m/s"},
        "mixed": {"variable": "PBLH", "above": "0 m"},
    }
    assert towers.study({"files": data}, filters=filters).left_out == {
        ("observations", "no value for the filter 'calm'"): 3,
        ("footprints", "no observation"): 3,
        ("observations", "no value for the filter 'mixed'"): 2,
        ("footprints", "no value for the filter 'mixed'"): 2,
    }


@pytest.mark.parametrize("radius", [None, "60 km"])
def test_local_influence(towers, radius):
    shares = []
    for foot, site in zip(towers.feet, towers.table["site"], strict=True):
        lat, lon, _ = SITES[site]
        i, j = np.abs(LAT - lat).argmin(), np.abs(LON - lon).argmin()
        a, b = np.radians(LAT)[:, None], np.radians(lat)
        km = 6371 * np.arccos(np.sin(a) * np.sin(b) + np.cos(a) * np.cos(b) * np.cos(np.radians(LON - lon)))
        near = foot[km <= 60] if radius else foot[max(i - 2, 0) : i + 3, max(j - 2, 0) : j + 3]
        shares.append(near.sum() / foot.sum())
    study = towers.study(filters={"local": {"variable": "local_influence", "below": "25%", "radius": radius}})
    assert 20 < len(wanted := np.flatnonzero(np.array(shares) < 0.25)) < 120
    assert kept(towers, study) == wanted.tolist()


@pytest.mark.parametrize(
    ("test", "words"),
    [
        ({"variable": "PBL", "above": "1 m"}, "AAA_feet.nc.*no variable 'PBL'.*Did you mean 'PBLH'"),
        ({"variable": "rain", "of": "observations", "above": 1}, "obs.csv has no column of numbers 'rain'"),
        ({"variable": "PBLH", "above": 200}, 'Write above = "200 m"'),
        ({"variable": "PBLH", "above": "2 m/s"}, "is in 'm', which cannot be converted to 'm/s'"),
        ({"variable": "PBLH", "above": "2 km", "below": "1 km"}, "Swap"),
        ({"variable": "PBLH", "above": {"AAA": "1 m"}}, "no entry for the site 'BBB'"),
        ({"variable": "PBLH", "above": "1 m", "sites": "AAB"}, "No observation is of the site 'AAB'"),
        ({"variable": "PBLH", "above": "1 m", "species": "co"}, "no gas 'co'"),
        ({"variable": "PBLH", "above": "9 km"}, "fails the filter 'mine': 142"),
        ({"variable": "gust", "of": "observations", "above": "99 m/s"}, "fails the filter 'mine': 141"),
        ({"variable": "local_influence", "below": 10}, "must be a share"),
        ({"variable": "PBLH"}, "needs either thresholds"),
        ({"variable": "wind_direction", "directions": [-30, 30]}, "from 0 to 360"),
    ],
)
def test_faults_of_filters(towers, test, words):
    with pytest.raises(InputError, match=words):
        towers.study(filters={"mine": test}).problem()


def test_other_choices_read_no_footprint_again(towers, tmp_path, monkeypatch):
    def stored(*more, below, **keys):
        filters = {"local": {"variable": "local_influence", "below": below}}
        source = open_source(towers.study(*more, filters=filters, **keys).settings)
        with monkeypatch.context() as patch:
            if (tmp_path / "store").exists():
                patch.delattr(File, "read")
            built = source.store(tmp_path / "store")
        remove_unused_parts(tmp_path / "store", built.parts)
        return fd.open_problem(tmp_path / "store")

    assert len(stored(below="30%", sites="AAA").obs) < 48
    np.testing.assert_allclose(
        stored({"average": "4h"}, below="100%").forward.dense(), towers.H().reshape(-1, 4, 8).mean(axis=1)
    )
    np.testing.assert_allclose(stored(below="100%", errors={"floor": "9 ppb"}).forward.dense(), towers.H())


@pytest.mark.parametrize(
    ("keys", "window"),
    [
        ({"average": "4h"}, lambda t: t.dt.floor("4h")),
        ({"average": "4h", "least_footprints": 3}, lambda t: t.dt.floor("4h")),
        ({"average": "1D", "hours": [12, 16]}, lambda t: t.dt.floor("D").where(t.dt.hour.between(12, 15))),
        (
            {"average": "1D", "hours": [22, 4], "hours_timezone": "+02:00"},
            lambda t: (t + pd.Timedelta("4h")).dt.floor("D").where((t.dt.hour >= 20) | (t.dt.hour < 2)),
        ),
    ],
)
def test_means_take_the_same_receptors_for_all_their_parts(towers, keys, window):
    present = np.flatnonzero(np.random.default_rng(0).random(len(towers.table)) < 0.8)
    study = towers.study(
        {"files": towers.observations(present), **keys},
        filters={"mixed": {"variable": "PBLH", "above": "100 m"}},
        background={"boundary": {"files": "edges.nc", "std": "1%"}, "offsets": {"std": "2 ppb"}},
    )
    table = towers.table.assign(window=window(towers.table["time"])).iloc[present].query("PBLH > 100")
    groups = [own for _, own in table.groupby(["site", "window"]) if len(own) >= keys.get("least_footprints", 1)]
    A = np.array([np.isin(np.arange(len(towers.table)), own.index) / len(own) for own in groups])
    H = A @ np.hstack([towers.H(), towers.shares * towers.edges, pd.get_dummies(towers.table["site"])])
    y, variances = A @ towers.table["value"], 4**2 + A**2 @ towers.table["std"] ** 2
    prior = np.repeat([1, 1, 0], [8, 4, 3])
    change, covariance = textbook(H, y - H @ prior, variances, np.repeat([0.25, 1e-4, 4], [8, 4, 3]))
    posterior = fd.solve(study.problem())
    np.testing.assert_allclose(posterior.mean.values, prior + change, rtol=1e-7)
    np.testing.assert_allclose(posterior.cov().dense(), covariance, rtol=1e-6, atol=1e-12)
    rows = study._built.rows
    assert list(rows["time"]) == list(rows["begin"]) == [own["time"].min() for own in groups]
    assert list(rows["end"]) == [own["time"].max() + pd.Timedelta("1h") for own in groups]
    lost = sum(count for (what, _), count in study.left_out.items() if what == "observations")
    assert lost + rows["count"].sum() == len(present)


@pytest.mark.parametrize("timescale", [None, "3h"])
@pytest.mark.parametrize("relative_to", ["modelled", "observed"])
def test_relative_errors_and_their_floor(towers, relative_to, timescale):
    floors, table = {"AAA": 9, "BBB": 7, "CCC": 0}, towers.table
    errors = {"std": "2 ppb", "relative": "20%", "relative_to": relative_to, "timescale": timescale}
    errors["floor"] = {site: f"{floor} ppb" for site, floor in floors.items()}
    problem = towers.study(errors=errors, background={"boundary": {"files": "edges.nc"}}).problem()
    observed = table["value"] - towers.shares @ towers.edges
    free = 4 + table["std"] ** 2 + (0.2 * (observed if relative_to == "observed" else towers.H().sum(axis=1))) ** 2
    wanted = np.maximum(free, table["site"].map(floors) ** 2)
    assert 10 < (wanted > free).sum() < 96
    np.testing.assert_allclose(problem.obs_cov.variances.values, wanted)


@pytest.mark.parametrize("method", ["residual", "Percentile"])
def test_floors_from_the_data_of_each_site(towers, method):
    values, signals = (np.reshape(own, (3, 48)) for own in (towers.table["value"].to_numpy(), towers.H().sum(axis=1)))
    low, median = np.quantile(values, [0.05, 0.5], axis=1)
    floors = (values - signals).std(axis=1) if method == "residual" else median - low
    variances = towers.study(errors={"floor": method}).problem().obs_cov.variances.values
    np.testing.assert_allclose(np.sqrt(variances), np.maximum(np.repeat(floors, 48), towers.table["std"]))


@pytest.mark.parametrize("page", ["choosing-data.md", "gases.md"])
def test_the_run_files_in_the_docs_have_right_keys(towers, page):
    keys = towers.keys()
    blocks = re.findall(
        r"^```toml\n(.*?)^```", (Path(__file__).parents[2] / "docs" / page).read_text("utf-8"), re.M | re.S
    )
    assert blocks
    for block in blocks:
        fd.Study(keys := dask.config.merge(keys, tomllib.loads(block)))


def test_an_observed_enhancement_needs_a_background(towers):
    with pytest.raises(InputError, match="only offsets"):
        towers.study(errors={"relative": "9%", "relative_to": "observed"}, background={"offsets": {}}).problem()


def test_sites(towers):
    study = towers.study(sites=["aaa", "CCC"])
    assert kept(towers, study) == [*range(48), *range(96, 144)]
    assert study.left_out["observations", "not among the 'sites'"] == 48
    with pytest.raises(InputError, match=r"'ABB'\. Did you mean 'BBB'"):
        towers.study(sites=["AAA", "ABB"]).problem()
