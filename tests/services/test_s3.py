"""Stores on a real S3 server: SeaweedFS, on loopback, with made-up keys."""

import logging
import os
import pickle
import shutil
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import zarr

import fipsdask as fd
from fipsdask.runtime.s3 import S3Path
from fipsdask.store.commits import writing
from fipsdask.store.manifest import Reader, arrays_in
from fipsdask.store.problem import write_inputs
from tests.buckets import KEY, SECRET, assert_no_keys
from tests.cases import assert_close, blocks_of

s3fs = pytest.importorskip("s3fs", reason="needs the extra 's3'")

RNG = np.random.default_rng(0)
STATE = fd.Space({"flux": pd.Index(list("abcde"), name="cell")})
H, Y = RNG.random((40, 5)), RNG.normal(size=40)


def batch(start, stop, matrix=np.asarray):
    rows = fd.Space({"obs": pd.Index([f"é{k}" for k in range(start, stop)], name="id")})
    forward = fd.Operator(matrix(H[start:stop]), rows, STATE)
    return {"obs": fd.Vector(Y[start:stop], rows), "obs_cov": fd.Independent(), "forward": forward}


def problem(stop=20, **options):
    return fd.Problem(fd.Vector(np.zeros(5), STATE), fd.Independent(), **batch(0, stop, **options))


def mean(stop=20):
    return np.linalg.solve(np.eye(5) + H[:stop].T @ H[:stop], H[:stop].T @ Y[:stop])


def assert_holds(url, stop=20):
    assert_close(fd.solve(fd.open_problem(url)).mean.values, mean(stop))


@pytest.fixture(autouse=True)
def no_retries(s3, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")


@pytest.fixture
def url():
    return f"s3://stores/{uuid4().hex}/my problem [1].zarr"


def contents(s3, url):
    return {name: s3.cat_file(name) for name in s3.find(url)}


def assert_tidy(s3, url):
    held = {name.rpartition("/")[0] for name in s3.find(url) if not name.endswith("zarr.json")}
    assert held == {f"{url[5:]}/{entry['array']}" for entry in arrays_in(Reader.open(url).content)}


def test_a_store_is_plain_zarr_and_moves_between_bucket_and_folder(s3, url, tmp_path):
    with blocks_of(384):
        problem().to_zarr(url + "/")
    assert_holds(url)
    assert list(fd.open_problem(url).obs.space["obs"]) == [f"é{k}" for k in range(20)]
    for name, content in contents(s3, url).items():
        (file := tmp_path / name.removeprefix(url[5:] + "/")).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
    assert_holds(tmp_path)
    assert fd.verify(tmp_path) == fd.verify(url)
    (stored,) = Reader.open(url).content["batches"]
    assert (zarr.open_group(tmp_path, mode="r")[stored["values"]["array"]][:] == Y[:20]).all()


def test_posteriors_refer_to_blocks_on_s3_and_copy_those_in_folders(s3, url, tmp_path):
    problem().to_zarr(url)
    problem().to_zarr(tmp_path / "problem")
    for place in (tmp_path / "posterior", url + ".refers"):
        fd.solve(fd.open_problem(url)).to_zarr(place)
    fd.solve(fd.open_problem(tmp_path / "problem")).to_zarr(url + ".copies")
    shutil.rmtree(tmp_path / "problem")
    fd.append(url, **batch(20, 30))
    for place in (tmp_path / "posterior", url + ".refers", url + ".copies"):
        post = fd.open_posterior(place)
        assert_close(post.modeled_obs.values, H[:20] @ mean())
        assert_close(post.cov().dense(), np.linalg.inv(np.eye(5) + H[:20].T @ H[:20]))
        assert fd.verify(place)
    assert not any("forward" in str(name) for name in [*s3.find(url + ".refers"), *tmp_path.rglob("*")])
    problem(10).to_zarr(url, overwrite=True)
    assert_tidy(s3, url)
    with pytest.raises(fd.StoreError, match=r"forward-0.*(is gone|is missing)"):
        fd.verify(tmp_path / "posterior")


@pytest.mark.parametrize("damage", [None, lambda chunk: chunk[:-8], lambda chunk: bytes([chunk[0] ^ 1]) + chunk[1:]])
def test_every_lost_or_damaged_chunk_is_an_error(s3, url, damage):
    problem().to_zarr(url)
    chunks = {name: content for name, content in contents(s3, url).items() if not name.endswith("zarr.json")}
    assert len(chunks) == fd.verify(url)
    for name, content in chunks.items():
        s3.pipe_file(name, damage(content)) if damage else s3.rm_file(name)
        for use in (fd.verify, assert_holds):
            with pytest.raises(fd.StoreError, match=name.split("/")[-2]):
                use(url)
        s3.pipe_file(name, content)


def test_only_a_store_is_replaced_and_a_failed_write_changes_nothing(s3, url):
    def failing(chunk):
        raise OSError("unreadable")

    with pytest.raises(fd.StoreError, match="no store at s3://"):
        fd.open_problem(url)
    problem().to_zarr(url)
    before = contents(s3, url)
    with pytest.raises(fd.StoreExistsError, match="overwrite=True"):
        problem(10).to_zarr(url)
    for place in (url.rpartition("/")[0], "s3://stores/ready"):
        with pytest.raises(fd.StoreExistsError, match="never replaced"):
            problem(10).to_zarr(place, overwrite=True)
    with pytest.raises(OSError, match="unreadable"):
        problem(matrix=lambda H: da.from_array(H).map_blocks(failing, meta=H)).to_zarr(url, overwrite=True)
    assert contents(s3, url) == before


@pytest.mark.parametrize("is_new", [True, False])
def test_of_two_writers_the_later_is_told_and_neither_harms_the_other(s3, url, is_new):
    if not is_new:
        problem(10).to_zarr(url)
    with pytest.raises(fd.BusyError, match="Another writer"), writing(url, "problem", True) as slow:
        slow.content.update(write_inputs(slow, problem(30), may_refer=False))
        unfinished = contents(s3, f"{url}/{slow.group}")
        problem().to_zarr(url, overwrite=True)
        assert contents(s3, f"{url}/{slow.group}") == unfinished != {}
    assert_holds(url)
    assert_tidy(s3, url)


def test_racing_appends_all_arrive(s3, url):
    problem().to_zarr(url)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda start: fd.append(url, **batch(start, start + 5)), range(20, 40, 5)))
    assert_holds(url, 40)
    assert_tidy(s3, url)


def test_a_commit_that_is_sent_twice_counts_once(url, monkeypatch):
    problem().to_zarr(url)
    write_if = S3Path.write_if
    monkeypatch.setattr(S3Path, "write_if", lambda *given: [write_if(*given), write_if(*given)][1])
    fd.append(url, **batch(20, 30))
    assert_holds(url, 30)


def test_a_server_that_ignores_conditions_is_refused(s3, url, monkeypatch):
    monkeypatch.setattr(S3Path, "write_if", lambda *_: True)
    with pytest.raises(fd.StoreError, match="ignores conditional writes"):
        problem().to_zarr(url)
    assert not [name for name in s3.find(url) if name.endswith("zarr.json")]
    monkeypatch.undo()
    problem().to_zarr(url)
    assert_holds(url)


@pytest.mark.parametrize(
    ("name", "value"),
    [("AWS_SECRET_ACCESS_KEY", SECRET + "x"), ("AWS_ACCESS_KEY_ID", KEY + "X"), ("AWS_ACCESS_KEY_ID", KEY + "\r\n")],
    ids=["secret", "name", "line end"],
)
def test_wrong_keys_are_reported_but_never_shown(url, monkeypatch, caplog, name, value):
    caplog.set_level(logging.DEBUG)
    problem().to_zarr(url)
    opened = fd.open_problem(url)
    monkeypatch.setenv(name, value)
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    for use in (lambda: fd.verify(url), lambda: fd.solve(opened), lambda: problem().to_zarr(url, overwrite=True)):
        with pytest.raises(fd.StoreError, match="Check the AWS credentials") as caught:
            use()
        assert "damaged" not in str(caught.value)
        assert_no_keys("".join(traceback.format_exception(caught.value)), caplog.text)


def test_keys_may_come_from_a_profile(url, monkeypatch, tmp_path):
    (tmp_path / "keys").write_text(f"[lab]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(fd.StoreError, match="NoCredentialsError"):
        problem().to_zarr(url)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    problem().to_zarr(url)
    assert_holds(url)


def test_the_command_gives_the_local_answer_also_after_an_append(s3, url, tmp_path):
    def run(name, store):
        text = f"problem = '{store}'\noutput = '{name}'\n[cluster]\nworkers = 1\ndashboard = false\n"
        (file := tmp_path / f"{name}.toml").write_text(text)
        done = subprocess.run([sys.executable, "-m", "fipsdask", "run", file], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert_no_keys(done.stdout, done.stderr)
        return done.stdout, pd.read_csv(tmp_path / name / "total.csv")

    for store in (url, tmp_path / "problem.zarr"):
        problem().to_zarr(store)
    assert_close(run("remote", url)[1]["posterior_mean"], [mean().sum()])
    assert "Nothing has changed" in run("remote", url)[0]
    for store in (url, tmp_path / "problem.zarr"):
        fd.append(store, **batch(20, 40))
    remote, local = run("remote", url)[1], run("local", "problem.zarr")[1]
    pd.testing.assert_frame_equal(remote, local, rtol=1e-12)
    assert_close(fd.open_posterior(tmp_path / "remote/posterior.zarr").modeled_obs.values, H @ mean(40))
    assert (tmp_path / "remote/report.html").exists()
    assert_no_keys(*contents(s3, url).values(), *(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()))


def test_workers_use_their_own_keys_and_one_without_is_reported_first(client, url, monkeypatch):
    graphs, get = [], client.get
    monkeypatch.setattr(client, "get", lambda graph, *more, **named: graphs.append(graph) or get(graph, *more, **named))
    with blocks_of(384):
        problem().to_zarr(url)
    assert_holds(url)
    assert graphs
    assert_no_keys(pickle.dumps(graphs), pickle.dumps(fd.open_problem(url)), str(client.get_worker_logs()))
    graphs.clear()
    worker = min(client.nthreads())
    client.run(lambda: os.environ.update(AWS_SECRET_ACCESS_KEY="wrong"), workers=[worker])
    for use in (assert_holds, fd.verify, lambda url: fd.append(url, **batch(20, 30))):
        with pytest.raises(fd.ClusterError, match=f"1 of the workers, {worker} among them, cannot read s3://"):
            use(url)
    assert not graphs
