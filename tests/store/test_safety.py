"""A store never gives a wrong answer when damaged, and a write never loses what was there."""

import json
from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import fipsdask as fd
from tests.cases import assert_close, assert_solves, blocks_of, labelled, line, small, stored
from tests.reference import Dense

OLD, NEW = small(seed=1), small(seed=2)


def flipped(content, at):
    at = int(at * (len(content) - 1))
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


DAMAGE = {
    "deleted": lambda file: file.unlink(),
    "emptied": lambda file: file.write_bytes(b""),
    "truncated": lambda file: file.write_bytes(file.read_bytes()[:-8]),
    "first byte": lambda file: file.write_bytes(flipped(file.read_bytes(), 0)),
    "middle byte": lambda file: file.write_bytes(flipped(file.read_bytes(), 0.5)),
}


def files(folder):
    return {file: file.read_bytes() for file in sorted(folder.rglob("[!.]*")) if file.is_file()}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("kind", ["problem", "posterior"])
def test_damage_to_any_file_is_named_or_harmless(tmp_path, kind, damage):
    arrays = small() | {"R": np.eye(12)}
    arrays["H"][:6], arrays["y"][2] = np.eye(6, 5), np.nan
    rows, dense = fd.Space({"obs": pd.Index(list("abcdefghijkl"), name="id")}), Dense(**arrays)
    forward = fd.Operator(arrays["H"], rows, line("flux", 5))
    with blocks_of(384):
        problem = labelled(arrays, obs=fd.Vector(arrays["y"], rows), obs_cov=fd.Independent(), forward=forward)
        (problem if kind == "problem" else fd.solve(problem)).to_zarr(tmp_path)
    for file, content in files(tmp_path).items():
        if kind == "posterior" and file.name == "zarr.json" and file.parent != tmp_path:
            continue  # as in a problem store
        DAMAGE[damage](file)
        try:
            post = fd.solve(fd.open_problem(tmp_path)) if kind == "problem" else fd.open_posterior(tmp_path)
            found, modeled = post.cov().dense(), post.modeled_obs
        except fd.StoreError as error:
            assert str(tmp_path) in str(error)
            assert ("manifest" if file.parent == tmp_path else file.parent.name) in str(error)
        else:
            assert_close(found, dense.cov)
            assert_close(modeled.values, np.delete(arrays["H"] @ dense.mean, 2))
            assert modeled.space == problem.obs.space
        file.write_bytes(content)


def test_a_lost_block_of_h_is_found_on_use_and_placed_by_its_rows(tmp_path):
    with blocks_of(384):
        stored(
            labelled(OLD, forward=fd.Operator(sparse.csr_array(OLD["H"]), line("obs", 12), line("flux", 5))), tmp_path
        )
    next(tmp_path.rglob("forward-1-data/c.0")).unlink()
    problem = fd.open_problem(tmp_path / "problem.zarr")
    with pytest.raises(fd.StoreError, match="rows 6 to 11 of the forward operator"):
        fd.solve(problem)


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_failing_write_leaves_everything_as_it_was(tmp_path, error):
    def fail_late(chunk, block_id=None):
        if block_id[0] == 2:
            raise error
        return chunk

    H = da.from_array(NEW["H"], (4, 5)).map_blocks(fail_late, meta=np.empty((0, 0)))
    failing = labelled(NEW, forward=fd.Operator(H, line("obs", 12), line("flux", 5)))
    labelled(OLD).to_zarr(tmp_path / "old")
    before = files(tmp_path)
    for name in ("old", "new"):
        with blocks_of(256), pytest.raises(error):
            failing.to_zarr(tmp_path / name, overwrite=True)
    assert files(tmp_path) == before
    assert not (tmp_path / "new").exists()


def test_an_interrupt_just_after_the_commit_keeps_the_new_store(tmp_path, monkeypatch):
    labelled(OLD).to_zarr(tmp_path)
    replace = Path.replace

    def interrupted(source, target):
        replace(source, target)
        if target == tmp_path / "zarr.json":
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        labelled(NEW).to_zarr(tmp_path, overwrite=True)
    assert_solves(fd.solve(fd.open_problem(tmp_path)), NEW)


def test_a_killed_write_is_no_store_and_can_be_repeated(tmp_path):
    labelled(OLD).to_zarr(tmp_path)
    (tmp_path / "zarr.json").unlink()
    with pytest.raises(fd.StoreError, match="never finished"):
        fd.open_problem(tmp_path)
    labelled(NEW).to_zarr(tmp_path)
    assert_solves(fd.solve(fd.open_problem(tmp_path)), NEW)


def test_only_a_store_of_the_same_kind_is_replaced_and_only_when_asked(tmp_path):
    path, problem = tmp_path / "store", labelled(NEW)
    labelled(OLD).to_zarr(path)
    (tmp_path / "notes.txt").write_text("mine")
    before = files(tmp_path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        problem.to_zarr(path)
    for thing, place in ((problem, tmp_path), (problem, tmp_path / "notes.txt"), (fd.solve(problem), path)):
        with pytest.raises(FileExistsError, match="never replaced"):
            thing.to_zarr(place, overwrite=True)
    with pytest.raises(fd.StoreError, match="Cannot write the store"):
        problem.to_zarr(tmp_path / "notes.txt/store")
    assert files(tmp_path) == before
    problem.to_zarr(path, overwrite=True)
    assert len(list(path.glob("data-*"))) == 1
    assert_solves(fd.solve(fd.open_problem(path)), NEW)


def test_a_problem_can_replace_the_store_that_it_reads(tmp_path):
    problem = stored(labelled(OLD), tmp_path)
    problem.to_zarr(tmp_path / "problem.zarr", overwrite=True)
    assert_solves(fd.solve(fd.open_problem(tmp_path / "problem.zarr")), OLD)
    assert_solves(fd.solve(problem), OLD)  # its blocks were kept
    labelled(NEW).to_zarr(tmp_path / "problem.zarr", overwrite=True)
    assert len(list(tmp_path.glob("problem.zarr/data-*"))) == 1
    with pytest.raises(fd.StoreError, match="overwritten after it was opened"):
        fd.solve(problem)


def test_what_cannot_be_opened_is_named(tmp_path):
    with pytest.raises(fd.StoreError, match=r"no store at .*absent"):
        fd.open_problem(tmp_path / "absent")
    labelled(OLD).to_zarr(tmp_path)
    with pytest.raises(fd.StoreError, match="holds a problem, not a posterior"):
        fd.open_posterior(tmp_path)
    for manifest, message in (({"format": 3}, "has format version 3"), ([], "damaged: it has no format")):
        (tmp_path / "zarr.json").write_text(json.dumps({"attributes": {"fipsdask": manifest}}))
        with pytest.raises(fd.StoreError, match=message):
            fd.open_problem(tmp_path)
