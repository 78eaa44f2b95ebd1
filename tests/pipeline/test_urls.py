"""URLs in a run file are checked without a server. Runs in buckets are tested in tests/services."""

import traceback

import pytest

import fipsdask as fd
from fipsdask.study.settings.loading import load
from tests.towers import DEFAULTS, RUN

HIDDEN = "madeUpSecret"


@pytest.mark.parametrize("path", ["result", "feet/**/*.nc", "obs*.csv", "farms*.nc", "mask.nc"])
@pytest.mark.parametrize(
    "url", ["s3://name:{}@bucket/a", "s3://bucket/a?X-Amz-Signature={}", "https://n:{}@127.0.0.1/a"]
)
def test_a_url_with_credentials_is_refused_and_never_quoted(tmp_path, path, url):
    (file := tmp_path / "run.toml").write_text(RUN.format(**DEFAULTS).replace(path, url.format(HIDDEN)))
    with pytest.raises(fd.InputError, match="URL") as caught:
        load(file)
    assert HIDDEN not in "".join(traceback.format_exception(caught.value))


def test_urls_stay_urls(tmp_path):
    text = RUN.format(**DEFAULTS).replace("result", "s3://bucket/result/").replace("feet", "s3://bucket/feet")
    (file := tmp_path / "run.toml").write_text(text)
    assert str((settings := load(file)).output) == "s3://bucket/result"
    assert {"s3://bucket/feet/**/*.nc", str(tmp_path / "mask.nc")} < set(map(str, settings.inputs))
