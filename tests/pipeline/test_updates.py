"""Runs that follow each other on one output do only what is new, and give what one run of everything would."""

import os
import shutil
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import xarray as xr

import fipsdask as fd
from fipsdask.pipeline import stages
from fipsdask.pipeline.job import prepare
from fipsdask.pipeline.record import of_inputs
from fipsdask.readers.footprint_files.layers import Layers
from fipsdask.readers.imi_run import orbits
from fipsdask.readers.paths import stamps_below
from fipsdask.solvers.methods import METHODS
from fipsdask.store.forward import StoredForward
from fipsdask.study.footprints import ingest
from fipsdask.study.settings.loading import load
from tests.imi_files import posterior_mean, write_imi, write_orbit
from tests.towers import HOURS, Campaign, elements

CELLS = np.arange(24).reshape(4, 6)
EARLY, LATE = [0, 1, 2, 6, 7, 8], [3, 4, 5, 9, 10, 11]  # in January, and in February


@pytest.fixture
def campaign(tmp_path):
    return Campaign(tmp_path)


@pytest.fixture
def run(campaign, monkeypatch):
    """Run in this process. Return the totals, and the counts of footprints stored and of blocks of H read."""
    counts, stack, read = Counter(), Layers.stack, StoredForward.load_band
    monkeypatch.setattr(stages, "running", lambda *_: nullcontext(SimpleNamespace(as_current=nullcontext)))
    monkeypatch.setattr(ingest, "FILES_PER_PART", 2)
    monkeypatch.setattr(Layers, "stack", lambda parts: counts.update(files=len(parts)) or stack(parts))
    monkeypatch.setattr(StoredForward, "load_band", lambda *own: counts.update(blocks=1) or read(*own))

    def counted(more="", **keys):
        counts.clear()
        with fd.Run(campaign.run_file(more, **keys)) as started:
            started.publish()
            means = started.tables()["nations"]["posterior_mean"].to_numpy()
        return means, (counts["files"], counts["blocks"], started.results is not None)

    return counted


def expected(campaign, std=0.5, steps=HOURS.month, **more):
    return pytest.approx(campaign.answer(elements(steps, CELLS) * campaign.flux[..., None], std, **more)[1], rel=2e-5)


def arrive(campaign, rows):
    campaign.observations(rows, f"obs{rows[0]}.csv")
    return [campaign.footprint(k) for k in rows]


def test_new_changed_and_removed_files(campaign, run):
    campaign.write(EARLY)
    assert run() == (expected(campaign, rows=EARLY, hours=slice(26, 45)), (6, 3, True))
    assert run()[1] == (0, 0, False)
    late = arrive(campaign, LATE)  # which also adds a month to the state
    assert run() == (expected(campaign), (6, 3, True))
    assert run("[draws]\ncount = 70", sector="std = 0.2") == (expected(campaign, 0.2), (0, 0, True))

    status, campaign.feet[11] = late[-1].stat(), 2 * campaign.feet[11]
    campaign.signal[11] *= 2
    os.utime(campaign.footprint(11), ns=(status.st_atime_ns, status.st_mtime_ns))
    means, (files, _, _) = run()
    assert (means, files) == (expected(campaign), 1)
    late[0].unlink()
    assert run()[0] == expected(campaign, rows=sorted(EARLY + LATE[1:]))


def test_a_sliding_window_reads_only_new_files(campaign, run):
    campaign.write(EARLY)
    window = 'step = "12h"\nwindow = "1D"'
    run(state=window)
    arrive(campaign, [3, 9])
    means, (files, _, _) = run(state=window)
    assert (means, files) == (
        expected(campaign, steps=HOURS.floor("12h"), rows=[0, 1, 2, 3, 6, 7, 8, 9], hours=slice(26, 54)),
        2,
    )
    arrive(campaign, [4, 5, 10, 11])
    means, (files, _, _) = run(state=window)
    assert (means, files) == (expected(campaign, steps=HOURS.floor("12h"), rows=LATE, hours=slice(48, 72)), 4)
    assert len(list(campaign.folder.glob("result/problem.zarr/part-*"))) <= 4  # those that it left behind are gone


def test_damage_is_mended_and_a_second_run_is_refused(campaign, run):
    campaign.write()
    run()
    (campaign.folder / "result/nations.csv").unlink()
    shutil.rmtree(campaign.folder / "result/.fipsdask/checkpoints")
    next(campaign.folder.glob("result/problem.zarr/part-*/forward-0-data/c.0")).unlink()
    means, (files, _, _) = run()
    assert (means, files) == (expected(campaign), 2)
    with fd.Run(campaign.run_file()), pytest.raises(fd.BusyError, match="Another run"):
        run()


def test_the_posterior_keeps_the_background_columns_and_its_problem_store(campaign, run):
    campaign.write(EARLY[:2])
    offsets, result = '[background.offsets]\nstd = "5 ppb"', campaign.folder / "result"
    run(offsets)
    shutil.rmtree(result / "problem.zarr")
    assert run(offsets)[1][2]
    assert fd.verify(result / "posterior.zarr")
    saved, anew = fd.open_posterior(result / "posterior.zarr"), fd.solve(fd.open_problem(result / "problem.zarr"))
    np.testing.assert_allclose(saved.modeled_obs.values, anew.modeled_obs.values)


def test_a_square_matrix_is_stored_again_when_its_rows_become_its_columns(tmp_path):
    H = np.array([[1.0, 2], [3, 4]])
    xr.Dataset({"H": (("a", "b"), H), "along_a": ("a", [1, 2]), "along_b": ("b", [1, 2])}).to_netcdf(tmp_path / "m.nc")
    for obs, matrix in (("along_a", H), ("along_b", H.T)):
        keys = f'file = "m.nc"\nforward = "H"\nobs = "{obs}"\nobs_std = 1\nprior = 0\nprior_std = 1'
        (tmp_path / "run.toml").write_text(f'output = "result"\n[matrices]\n{keys}')
        stored = stages.ingest(prepare(load(tmp_path / "run.toml"))).problem.forward
        np.testing.assert_array_equal(stored.matrix.whole().dense(), matrix)


def test_a_broken_link_among_the_inputs_is_a_change_and_no_error(tmp_path):
    before = stamps_below([tmp_path])
    (tmp_path / "latest").symlink_to("nowhere")
    assert stamps_below([tmp_path]) != before


def test_auto_leaves_a_method_that_would_lose_digits_and_a_later_run_keeps_its_method(campaign, run, monkeypatch):
    def method(**keys):
        run(**keys)
        return fd.open_posterior(campaign.folder / "result/posterior.zarr").method

    campaign.write(EARLY[:2])
    with monkeypatch.context() as patch:
        patch.setitem(METHODS, "state", replace(METHODS["state"], handicap=(1e3, 1)))
        assert (method(sector='std = "1e8%"'), method()) == ("state", "observation")
    (campaign.folder / "result/nations.csv").unlink()
    assert method() == "observation"


def test_a_new_orbit_is_the_only_one_opened_and_reduced(tmp_path, monkeypatch):
    def solved():
        read.clear()
        return stages.solve(stages.ingest(prepare(load(tmp_path / "run.toml")))).mean.values

    run, read, band = write_imi(tmp_path / "imi", "orbits"), [], StoredForward.load_band
    monkeypatch.setattr(StoredForward, "load_band", lambda *own: read.append(1) or band(*own))
    (tmp_path / "run.toml").write_text('output = "result"\n[imi]\nfolder = "imi"')
    (tmp_path / "result/.fipsdask").mkdir(parents=True)
    first, second, _ = sorted(tmp_path.rglob("*.pkl"))
    run.table[5, 0] = np.nan
    write_orbit(first, run.table[:80], run.K[:80] / 1e9)
    late = second.rename(tmp_path / "late")
    np.testing.assert_allclose(solved(), posterior_mean(run, np.r_[0:5, 6:80, 160:240]))
    late.rename(second)
    opened, load_arrays = set(), orbits.load_arrays
    monkeypatch.setattr(orbits, "load_arrays", lambda path: opened.add(path) or load_arrays(path))
    np.testing.assert_allclose(solved(), posterior_mean(run, np.r_[0:5, 6:240]))
    assert (len(read), opened) == (1, {second})
    assert len(list(tmp_path.glob("result/problem.zarr/part-*"))) == 3


def test_an_edit_to_the_attributes_of_a_zarr_2_input_counts_as_a_change(tmp_path):
    xr.Dataset({"H": (("obs", "state"), np.eye(2)), "y": ("obs", [1.0, 2.0])}).to_zarr(tmp_path / "in", zarr_format=2)
    keys = 'file = "in", forward = "H", obs = "y", obs_std = 1, prior = 0, prior_std = 1'
    (tmp_path / "run.toml").write_text(f'output = "result"\nmatrices = {{ {keys} }}')
    before = of_inputs(settings := load(tmp_path / "run.toml"))
    assert of_inputs(settings) == before
    (tmp_path / "in/y/.zattrs").write_text('{"_ARRAY_DIMENSIONS": ["obs"], "scale_factor": 2}')
    assert of_inputs(settings) != before
