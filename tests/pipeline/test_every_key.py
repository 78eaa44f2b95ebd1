"""After a change to any key of the run file, a run on the old output equals a fresh one."""

import shutil
from functools import reduce
from typing import get_args, get_origin

import numpy as np
import pytest

import fipsdask as fd
from fipsdask.pipeline.record import of_inputs
from fipsdask.study.settings.loading import checked, load
from fipsdask.study.settings.schema import RunFile
from fipsdask.study.settings.values import Section
from fipsdask.study.sources import open_source
from tests.pipeline.changes import OF_PROBLEMS, OF_RESULTS, RUNS, WITHOUT_EFFECT, To, write_files
from tests.towers import HOURS, Campaign, gridded


def sections_in(annotation):
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return [annotation]
    return [section for part in get_args(annotation) for section in sections_in(part)]


def keys_of(section):
    for key, field in section.model_fields.items():
        if inner := sections_in(field.annotation):
            name = "NAME." * (get_origin(field.annotation) is dict)
            yield from (f"{key}.{name}{own}" for own in keys_of(inner[0]))
        if not inner or key == "std":  # which is an amount or a table
            yield key


def test_every_key_has_a_change():
    """A new key needs one in changes.py."""
    keys = {key for key in keys_of(RunFile) if key != "workdir" and not key.startswith("cluster.")}
    # A further gas has sections of the same kinds as the main gas's.
    keys -= {
        key
        for key in keys
        if key.startswith("gases.") and key.removeprefix("gases.NAME.") in keys and key.count(".") > 2
    }
    assert keys == {*OF_PROBLEMS, *OF_RESULTS}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_files(folder := tmp_path_factory.mktemp("files"))
    return folder


def settings_of(folder, keys):
    content = {"output": "result"}
    for key, value in keys.items():
        *sections, last = key.split(".")
        if value is not None:
            reduce(lambda table, name: table.setdefault(name, {}), sections, content)[last] = value
    return checked(RunFile, content, folder=folder)


def before_and_after(folder, key):
    to = to if isinstance(to := (OF_PROBLEMS | OF_RESULTS)[key], To) else To(to)
    keys = RUNS.get(key.partition(".")[0], RUNS["footprints"]) | {"method": "state"} | to.given
    return settings_of(folder, keys), settings_of(folder, keys | to.along | {key: to.value})


def opened(settings, output):
    (output / ".fipsdask").mkdir(exist_ok=True)  # where a run keeps what it knows of IMI's files
    return open_source(settings.model_copy(update={"output": output}))


def numbers(settings, source, output):
    """Return the numbers of the stored problem and of its posterior."""
    problem = (source.store or source.read)(output / "problem.zarr").problem
    found = [problem.forward.matrix.whole().dense().ravel(), problem.prior.values, problem.row_pass.values]
    is_quick = not problem.parameters or (settings.errors.unknown and not settings.errors.unknown.by)
    if is_quick and not len(problem.prior_cov.lognormal):
        posterior = fd.solve(problem, settings.method, settings.gamma, checkpoints=output / "checkpoints")
        found += [posterior.mean.values, posterior.variances.values]
    return np.concatenate(found)


def are_equal(one, other):
    return one.shape == other.shape and np.allclose(one, other, rtol=1e-7, atol=0)


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    """Return the output of a run and its numbers. Many changes start from the same run."""
    done = {}

    def run(settings):
        if (key := repr(settings)) not in done:
            output = tmp_path_factory.mktemp("first")
            done[key] = output, numbers(settings, opened(settings, output), output)
        return done[key]

    return run


@pytest.mark.slow
@pytest.mark.parametrize("key", OF_PROBLEMS)
def test_a_rerun_equals_a_fresh_run(folder, first_run, tmp_path, key):
    before, after = before_and_after(folder, key)
    output, earlier = first_run(before)
    source = opened(after, old := shutil.copytree(output, tmp_path / "old"))
    fresh = numbers(after, opened(after, tmp_path) if after.imi else source, tmp_path)
    assert are_equal(numbers(after, source, old), fresh)
    assert key in WITHOUT_EFFECT or not are_equal(fresh, earlier)  # or stale work would pass


def test_no_change_passes_for_none(folder):
    unnoticed = [key for key in OF_PROBLEMS | OF_RESULTS if len({*map(of_inputs, before_and_after(folder, key))}) < 2]
    assert not unnoticed


def test_giving_a_key_its_default_is_a_change_and_moving_to_another_cluster_is_none(folder):
    plain, given, moved = (
        of_inputs(settings_of(folder, RUNS["imi"] | more))
        for more in ({}, {"gamma": 1.0}, {"workdir": "w", "cluster.workers": 3})
    )
    assert moved == plain != given


def test_an_inventory_that_gains_steps_keeps_the_stored_rows(tmp_path):
    def parts():
        open_source(load(campaign.run_file())).store(tmp_path / "problem.zarr")
        return set(tmp_path.glob("problem.zarr/part-*"))

    campaign = Campaign(tmp_path).write([0, 7])
    whole = gridded("flux", 1e-6 * campaign.flux[::6], "mol/m2/s", HOURS[::6])
    campaign.save(whole.isel(time=slice(-2)), "farms.nc")
    first = parts()
    campaign.save(whole, "farms.nc")
    assert parts() == first
    campaign.save(whole.copy(data={"flux": 2 * whole["flux"].values}), "farms.nc")
    assert parts() > first
