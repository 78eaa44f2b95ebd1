"""Automatic basis regions and crops, against dense formulas."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import fipsdask as fd
from fipsdask.errors import InputError
from fipsdask.pipeline import stages
from fipsdask.pipeline.job import prepare
from fipsdask.pipeline.stages import ingest
from fipsdask.readers.footprint_files.reading import FootprintSlab
from fipsdask.readers.gridded.grid import Grid
from fipsdask.study.fluxes.partition import partition
from fipsdask.study.footprints import signals
from fipsdask.study.settings.loading import load
from tests.towers import HOURS, LAT, LON, TIMES, Campaign, elements, gridded

AUTO = 'std = "50%"\nbasis = "auto"\nregions = {}\n'
GRID = Grid(LAT, LON)


def table_of(study, name="nations"):
    """Return a table's prior, posterior and posterior covariance."""
    posterior, W, constant = fd.solve(study.problem()), study.weights(name), study.constant(name).values
    return (
        (W @ study.problem().prior).values + constant,
        (W @ posterior.mean).values + constant,
        posterior.cov(W).dense(),
    )


def assert_answer(study, campaign, pattern):
    for found, expected in zip(table_of(study), campaign.answer(pattern, 0.5), strict=False):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-7 * np.abs(expected).max())


def scaling(campaign, regions):
    """Return the pattern of monthly factors on regions that count from 0, with -1 for a fixed cell."""
    return (campaign.flux * (regions >= 0))[..., None] * elements(HOURS.month, np.maximum(regions, 0))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(0, 2**31), st.integers(1, 5), st.integers(0, 130), st.sampled_from([0, 0.1, 1]))
def test_the_count_is_exact_and_no_region_crosses_a_border(seed, most, more, seen):
    rng, grid = np.random.default_rng(seed), Grid(np.arange(9.0), np.arange(12.0))
    zones = np.unique(np.append(-1, rng.integers(-1, most, grid.size)), return_inverse=True)[1][1:] - 1
    signal, count = rng.lognormal(0, 4, grid.size) * (rng.random(grid.size) < seen), zones.max() + 1 + more
    regions = partition(grid, zones, signal, count)
    assert ((regions < 0) == (zones < 0)).all()
    assert set(regions[regions >= 0]) == set(range(min(count, (zones >= 0).sum())))
    assert (pd.Series(zones).groupby(regions).nunique() == 1).all()


def test_regions_are_rectangles_of_about_equal_signal():
    grid = Grid(np.linspace(30, 60, 150), np.linspace(-20, 20, 200))
    north, east = grid.places(np.arange(grid.size))
    signal = 1 / (1 + (north - 50) ** 2 + east**2)
    regions = partition(grid, np.zeros(grid.size, int), signal, 50)
    loads = np.bincount(regions, signal) / (signal.sum() / 50)
    assert 0.8 < loads.min() < loads.max() < 1.25
    for region in range(50):
        rows, columns = np.nonzero(regions.reshape(grid.shape) == region)
        assert len(rows) == (np.ptp(rows) + 1) * (np.ptp(columns) + 1)
    assert (partition(grid, np.zeros(grid.size, int), signal * np.pi * 1e-9, 50) == regions).all()


def test_regions_follow_the_observed_footprints_times_the_flux(campaign):
    campaign.observations(rows := [0, 1, 2, 7])
    regions = fd.Study.from_file(campaign.run_file(sector=AUTO.format(9))).basis("farms").values.ravel()
    signal, every = ((campaign.feet[own] * campaign.flux).sum(axis=(0, 1)).ravel() for own in (rows, slice(None)))
    assert (regions == partition(GRID, campaign.countries.ravel(), signal, 9) + 1).all()
    assert (regions != partition(GRID, campaign.countries.ravel(), every, 9) + 1).any()


def test_automatic_regions_give_the_dense_answer(campaign):
    study = fd.Study.from_file(campaign.run_file(sector=AUTO.format(7)))
    assert_answer(study, campaign, scaling(campaign, study.basis("farms").values - 1))


def test_a_cut_cell_goes_with_most_of_it_and_every_mask_counts(campaign):
    shifted = gridded("region", np.tile([1, 1, 1, 2, 2, 2, 2], (4, 1)), lon=np.append(LON, 1.012) - 0.1)
    campaign.save(shifted, "halves.nc")
    more = '[totals.halves]\nmask = "halves.nc"'
    regions = fd.Study.from_file(campaign.run_file(more, sector=AUTO.format(4), totals='regions = "Sea"')).basis(
        "farms"
    )
    zones = 2 * (campaign.countries == 0) + (np.arange(6) >= 3)
    assert (pd.factorize(zones.ravel())[0] + 1 == regions.values.ravel()).all()


@pytest.mark.slow
def test_the_published_map_gives_the_same_results(campaign, monkeypatch):
    monkeypatch.setattr(stages, "running", lambda *_: nullcontext(SimpleNamespace(as_current=nullcontext)))

    def run(basis):
        sector = f'std = "50%"\nlength = "40km"\n{basis}'
        with fd.Run(campaign.run_file(sector=sector)) as run:
            run.publish()
            return run.tables()["nations"]

    first = run('basis = "auto"\nregions = 8')
    assert xr.load_dataarray(campaign.folder / "result/basis_farms.nc").max() == 8
    pd.testing.assert_frame_equal(run('basis = "result/basis_farms.nc"'), first, rtol=1e-10)
    assert (campaign.folder / "result/basis_farms.nc").exists()


@pytest.mark.slow
def test_an_update_equals_a_fresh_run_and_a_rerun_reads_nothing(tmp_path, built, monkeypatch):
    def forward(folder, std="50%"):
        path = Campaign(folder).run_file(sector=AUTO.format(8).replace("50%", std))
        return built(path).problem.forward.matrix.whole().dense()

    monkeypatch.setattr(signals, "FILES_PER_SUM", 2)
    old, fresh = Campaign(tmp_path / "old").write([0, 1, 6, 7]), Campaign(tmp_path / "fresh").write()
    forward(old.folder)
    old.write()
    np.testing.assert_array_equal(forward(old.folder), forward(fresh.folder))
    for campaign in (old, fresh := Campaign(tmp_path / "other").write()):
        campaign.save(gridded("flux", 1e-6 * campaign.flux[::6] ** 3, "mol/m2/s", HOURS[::6]), "farms.nc")
    np.testing.assert_array_equal(forward(old.folder), forward(fresh.folder))
    prepared = prepare(load(old.run_file(sector=AUTO.format(8).replace("50%", "20%"))))  # which samples a few
    monkeypatch.setattr(FootprintSlab, "read", lambda *_: pytest.fail("A footprint was read."))
    ingest(prepared)


def test_without_observations_the_regions_are_divided_by_area(campaign):
    campaign.values[:] = np.nan
    campaign.observations()
    regions = fd.Study.from_file(campaign.run_file(sector=AUTO.format(5))).basis("farms").values.ravel()
    assert (regions == partition(GRID, campaign.countries.ravel(), GRID.areas, 5) + 1).all()


def test_a_plan_knows_the_size_without_choosing_the_regions(campaign, monkeypatch):
    monkeypatch.setattr(signals, "_summed", None)
    assert prepare(load(campaign.run_file(sector=AUTO.format(7)))).plan.sizes.elements == 2 * 7
    assert not (campaign.folder / "result").exists()


@pytest.mark.parametrize("where", ["state", "sector"])
def test_the_flux_outside_a_crop_is_held_fixed(campaign, where):
    keys = {"state": 'step = "1 month"\n', "sector": 'std = "50%"\n'}
    keys[where] += "crop = [40.334, 41, 359.2, 360]"
    regions = np.full((4, 6), -1)
    regions[1:, 1:4] = np.arange(9).reshape(3, 3)
    study = fd.Study.from_file(campaign.run_file(**keys))
    assert_answer(study, campaign, scaling(campaign, regions))
    assert any("15 cells outside the crop" in note and "basis" not in note for note in study.notes)


@pytest.mark.parametrize("lon", [np.arange(150.0, 220, 10) + 5, np.arange(-175.0, 180, 10)], ids=["Pacific", "globe"])
def test_a_crop_and_its_regions_reach_across_the_date_line(lon):
    rng, lat = np.random.default_rng(0), np.array([0.0, 10])
    feet, flux = rng.random((len(TIMES), 2, len(lon))), rng.random((2, len(lon)))
    footprints = gridded("fp", feet, "(mol/mol)/(mol/m2/s)", TIMES, lat, lon)["fp"].assign_attrs(site="A")
    sector = {"files": gridded("flux", flux, "nmol/m2/s", None, lat, lon), "std": "50%", "length": "500km"}
    keys = {
        "species": "ch4",
        "footprints": {"files": footprints, "period": "1h"},
        "observations": {"files": pd.DataFrame({"site": "A", "time": TIMES, "value": 9.0}), "units": "ppb"},
        "state": {"crop": [-5, 15, -190, -150]},
        "sectors": {"sea": sector | {"basis": "auto", "regions": 1}},
        "background": {"value": "0 ppb"},
        "errors": {"std": "1 ppb"},
    }
    problem, is_inside = fd.Study(keys).problem(), np.isin(lon % 360, [175, 185, 195, 205])
    H, signal = problem.forward.matrix.whole().dense(), (feet * flux).sum(axis=1)
    np.testing.assert_allclose(H[:, 0], signal[:, is_inside].sum(axis=1))
    np.testing.assert_allclose(9 - problem.row_pass.values, signal[:, ~is_inside].sum(axis=1))
    assert problem.prior.space["sea"].get_level_values("lon")[0] % 360 == 190


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ('basis = "auto"', "takes a count"),
        ("regions = 5", 'needs basis = "auto"'),
        ('basis = "Auto"\nregions = 2', "into 3 parts. Ask for 3 or more"),
        ('basis = "auto"\nregions = 100001', "at most 100,000"),
        ("crop = [0, 1, 0, 1]", "holds no cell"),
        ("crop = [0, 50, 170, -170]", "190 for -170"),
        ("crop = [100, 120, 0, 1]", "in degrees"),
    ],
)
def test_faults_are_named_before_reading(campaign, keys, message):
    with pytest.raises(InputError, match=message):
        prepare(load(campaign.run_file(sector=f'std = "50%"\n{keys}')))


def test_the_totals_that_a_crop_cuts_are_named():
    settings = fd.examples.study_settings()
    flux = settings["sectors"]["farms"]["files"]
    halves = {"halves": {"mask": (1 + (flux.lon > -1.5) + 0 * flux).rename("region").drop_attrs()}}
    study = fd.Study(settings | {"totals": halves, "state": {"crop": [50, 54, -4, -0.5]}})
    assert "In the table halves, the stds of 2 leave out their flux beyond the crop." in study.notes
