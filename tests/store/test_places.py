"""What may name a store. None of this makes a request."""

import sys
import traceback
from pathlib import Path

import pytest

import fipsdask as fd
from fipsdask.runtime import s3
from fipsdask.runtime.places import locate
from fipsdask.study.settings.loading import load
from tests.cases import assert_solves, labelled, small, stored

HIDDEN = "hunter2"
REFUSED = {
    f"s3://name:{HIDDEN}@bucket/p": "must not hold credentials",
    f"s3://name:a/{HIDDEN}@bucket/p": "must not hold credentials",
    f"s3://bucket/p?X-Amz-Signature={HIDDEN}": "must not hold credentials",
    f"s3://name:{HIDDEN}/p": "must be s3://bucket/path",
    f"ftp://name:{HIDDEN}@127.0.0.1/p": "not a URL that starts with ftp://",
    "s3://bucket": "must be s3://bucket/path",
    "s3://bucket/a/../p": "must be s3://bucket/path",
    str(Path("s3://bucket/p").as_posix()): "two slashes",
}


@pytest.fixture(autouse=True)
def _without_s3fs(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    s3._connect.cache_clear()


def shown(caught):
    return "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("url", REFUSED)
def test_a_bad_url_is_refused_and_not_quoted(url, tmp_path):
    with pytest.raises(fd.StoreError, match=REFUSED[url]) as caught:
        fd.open_problem(url)
    assert HIDDEN not in shown(caught)
    for line, message in {
        f'problem = "{url}"': REFUSED[url],
        f"problem = {url}": "not valid TOML",
        f'workdir = ["{url}"]': "must be a path",
    }.items():
        (tmp_path / "run.toml").write_text(f'output = "result"\n{line}')
        with pytest.raises(fd.InputError, match=message) as caught:
            load(tmp_path / "run.toml")
        assert HIDDEN not in shown(caught)


@pytest.mark.parametrize("url", ["s3://bucket/a b/p.zarr", " S3://bucket/a b/p.zarr/ "])
def test_a_url_has_one_spelling(url):
    assert str(locate(url)) == "s3://bucket/a b/p.zarr"


def test_only_s3_needs_the_extra(tmp_path):
    assert_solves(fd.solve(stored(labelled(small()), tmp_path)), small())
    with pytest.raises(fd.StoreError, match=r"pip install '\.\[s3\]'"):
        fd.open_problem("s3://bucket/p")


def test_a_problem_whose_blocks_are_gone_does_not_replace_the_store(tmp_path):
    stale = stored(labelled(small(seed=1)), tmp_path)
    labelled(small(seed=2)).to_zarr(tmp_path / "problem.zarr", overwrite=True)
    with pytest.raises(fd.StoreError, match="overwritten after it was opened"):
        stale.to_zarr(tmp_path / "problem.zarr", overwrite=True)
    assert_solves(fd.solve(fd.open_problem(tmp_path / "problem.zarr")), small(seed=2))
