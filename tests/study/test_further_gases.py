"""Further gases that follow the main one by fixed ratios, against dense formulas."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import fipsdask as fd
from fipsdask.errors import InputError
from fipsdask.readers.footprint_files.catalog import File
from fipsdask.study.sources import open_source
from tests.study.towers_of_name import LAT, LON, textbook
from tests.towers import gridded

ROWS = np.arange(0, 96, 2)  # which have ethane
MOLAR = 16.0425 / 30.069  # for a ratio by mass


def ethane(towers, wells="0.05 mol/mol", **keys):
    values = 500 + 1e3 * 1.5 * towers.H((0, 0.05)).sum(axis=1)[ROWS]
    own = {
        "ratios": {"farms": 0, "wells": wells},
        "observations": {"files": towers.observations(ROWS).assign(value=values), "units": "ppt"},
        "background": {"value": "500 ppt"},
        "errors": {"std": "60 ppt"},
    }
    return {"c2h6": own | keys}


def test_two_gases_equal_the_dense_answer(towers):
    edges = np.array([480.0, 520, 450, 510])
    background = {"boundary": {"files": towers.boundary(edges / 1e3, "ppb"), "std": "5%"}, "offsets": {"std": "20 ppt"}}
    gases = ethane(towers, background=background, errors={"std": "60 ppt", "relative": "10%"})
    study, table = towers.study(gases=gases), towers.table
    signal = 1e3 * towers.H((0, 0.05))[ROWS]
    H = np.block(
        [[towers.H(), np.zeros((144, 6))], [signal, (towers.shares * edges)[ROWS], np.repeat(np.eye(2), 24, axis=0)]]
    )
    y = np.append(table["value"] - 1900, gases["c2h6"]["observations"]["files"]["value"])
    variances = np.append(16 + table["std"] ** 2, 60**2 + table["std"][ROWS] ** 2 + (0.1 * signal.sum(axis=1)) ** 2)
    prior = np.repeat([1, 0], [12, 2])
    change, covariance = textbook(H, y - H @ prior, variances, np.repeat([0.25, 0.05**2, 400], [8, 4, 2]))
    posterior = fd.solve(study.problem())
    assert list(posterior.space.blocks) == ["farms", "wells", "boundary_c2h6", "offset_c2h6"]
    np.testing.assert_allclose(posterior.mean.values, prior + change, rtol=1e-7)
    np.testing.assert_allclose(posterior.cov().dense(), covariance, rtol=1e-6, atol=1e-12)
    np.testing.assert_allclose(study.weights("all").dense()[:, :8], towers.study().weights("all").dense())
    assert study.left_out == {("footprints for c2h6", "no observation"): 96}


def test_fixed_sectors_and_fluxes_follow_their_ratios(towers):
    keys = towers.keys(gases=ethane(towers, ratios={"farms": "0.01 mol/mol", "wells": "0.05 mol/mol"}))
    keys["sectors"] = {"farms": {"files": "farms.nc", "state": "fixed"}, "wells": keys["sectors"]["wells"]}
    keys["sectors"]["wells"]["state"] = "flux"
    problem = fd.Study(keys, towers.folder).problem()
    modelled = (problem.forward @ problem.prior).values + problem.offset.values
    np.testing.assert_allclose(modelled[144:], 500 + 1e3 * towers.H((0.01, 0.05)).sum(axis=1)[ROWS])


@pytest.mark.parametrize(
    ("given", "ratio"), [("50 mmol mol-1", 0.05), ("50 ppt/ppb", 0.05), ("90 g C2H6/kg CH4", 0.09 * MOLAR)]
)
def test_units_of_ratios(towers, given, ratio):
    forward = towers.study(gases=ethane(towers, given)).problem().forward.dense()
    np.testing.assert_allclose(forward[144:], 1e3 * towers.H((0, ratio))[ROWS], rtol=1e-4)


def test_a_map_of_ratios(towers):
    fine = np.random.default_rng(0).uniform(10, 90, (len(LAT), 2 * len(LON)))
    fine[0, :3] = np.nan
    data = gridded("ratio", fine, "mmol/mol", None, LAT, LON[0] - 0.1 + 0.2 * np.arange(2 * len(LON)))
    with pytest.raises(InputError, match="no ratio in 1 of the cells of 'wells'"):
        towers.study(gases=ethane(towers, {"map": data})).problem()
    problem = towers.study(gases=ethane(towers, {"map": data, "value": "0.02 mol/mol"})).problem()
    cells = np.nan_to_num(fine, nan=20).reshape(len(LAT), -1, 2).mean(axis=2)
    np.testing.assert_allclose(problem.forward.dense()[144:], towers.H((0, cells))[ROWS])


def test_means_filters_and_validation_hold_for_each_gas(towers):
    gases = ethane(towers)
    gases["c2h6"]["observations"]["average"] = "4h"
    filters = {"high": {"variable": "value", "of": "observations", "above": "1800 ppb"}}
    study = towers.study(gases=gases, filters=filters, validation={"sites": "BBB"})
    means = 1e3 * towers.H((0, 0.05))[ROWS].reshape(-1, 2, 8).mean(axis=1)
    np.testing.assert_allclose(study.problem().forward.dense()[96:], means[:12])
    np.testing.assert_allclose(study.held_out().forward.dense(), np.vstack([towers.H()[48:96], means[12:]]))
    scores = study.held_out().scores(study.held_out().series(fd.solve(study.problem())))
    assert scores["count"].to_dict() == {("ch4", "BBB"): 48, ("c2h6", "BBB"): 12}


def test_footprints_are_read_once_and_a_store_keeps_both_gases(towers, tmp_path, monkeypatch):
    read, calls = File.read, []
    study = towers.study(gases=ethane(towers))
    source = open_source(study._written)
    monkeypatch.setattr(File, "read", lambda file, *more: calls.append(file.path) or read(file, *more))
    for _ in range(2):
        built = source.store(tmp_path / "store")
    assert len(calls) == len(set(calls)) == 3
    assert (built.units_of("ch4"), built.units_of("c2h6")) == ("ppb", "ppt")
    np.testing.assert_allclose(
        *(fd.solve(own).mean.values for own in (fd.open_problem(tmp_path / "store"), study.problem()))
    )


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"wells": 0.05}, "must say if it counts moles or mass"),
        ({"wells": "5%"}, "could count moles or mass"),
        ({"ratios": {"wells": "1 g/g"}}, r"In \[gases.c2h6\].*add farms = 0"),
        ({"ratios": {"farms": 0, "well": 0}}, "Did you mean 'wells'"),
        ({"errors": {"std": "5 m"}}, r"In \[gases.c2h6.errors\]"),
        ({"errors": {"sdt": "5 ppt"}}, "Unknown key 'gases.c2h6.errors.sdt'. Did you mean 'std'"),
        ({"wells": {"mapp": "a.nc", "value": "1 g/g"}}, "Did you mean 'map'"),
    ],
)
def test_faults(towers, keys, words):
    with pytest.raises(InputError, match=words):
        towers.study(gases=ethane(towers, **keys)).problem()


def test_a_gas_is_given_once(towers):
    with pytest.raises(InputError, match="names a gas twice"):
        towers.study(gases={"CH4": ethane(towers)["c2h6"]})


@pytest.mark.slow
def test_a_run_writes_mole_fractions_and_validation_for_each_gas(towers, tmp_path):
    keys = {"gases": ethane(towers), "validation": {"sites": "BBB"}, "cluster": {"workers": 1, "dashboard": False}}
    with fd.Run(study := towers.study({"average": "2h"}, output=tmp_path, **keys)) as run:
        run.publish()
    series, scores = (pd.read_csv(tmp_path / f"{name}.csv") for name in ("validation", "validation_scores"))
    wanted = study.held_out().series(fd.solve(study.problem()))
    np.testing.assert_allclose(series[wanted.columns], wanted)
    assert scores[["block", "count", "units"]].to_numpy().tolist() == [["ch4", 24, "ppb"], ["c2h6", 24, "ppt"]]
    signal = 1e3 * towers.H((0, 0.05)).sum(axis=1)[ROWS]
    with xr.open_dataset(tmp_path / "mole_fractions_c2h6.nc") as data:
        np.testing.assert_allclose(np.sort(data["mf_prior"]), 1e-12 * np.sort(500 + signal), rtol=1e-6)
        np.testing.assert_allclose(np.sort(data["mf_observed"]), 1e-12 * np.sort(500 + 1.5 * signal), rtol=1e-6)


def test_an_aggregate_takes_the_offsets_of_a_further_gas():
    settings = fd.examples.study_settings()
    background = {"value": "1900 ppb", "offsets": {"std": "5 ppb", "by_site": False}}
    further = {key: settings[key] for key in ("observations", "errors")} | {"background": background}
    keys = {"gases": {"c2h6": further | {"ratios": {"farms": "0.1 mol/mol"}}}, "aggregates": {"all": {}}}
    study = fd.Study(settings | keys)
    ones = fd.Vector(1.0, study.problem().prior.space)
    sums = study.weights("all") @ ones
    assert {block: sums[block].sum() for block in sums.space.blocks} == {"farms": 4, "offset_c2h6": 1}
