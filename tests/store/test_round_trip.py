"""What a store gives back, and the layout that other programs rely on."""

import json
from datetime import date, timedelta, timezone

import numpy as np
import pandas as pd
import pytest
import xxhash
import zarr
from dateutil import tz
from scipy import sparse

import fipsdask as fd
from tests.cases import assert_close, blocks_of, labelled, line, small, stored

HOURS = pd.date_range("2020-10-25", periods=3, freq="h")
LABELS = {
    "range": pd.RangeIndex(9, 0, -3),
    "integers": pd.Index([2**62, -1, 0]),
    "float32": pd.Index([0.1, -0.2, 1e30], dtype="f4"),
    "text": pd.Index(["", "Zürich", "a/b"]),
    "mixed": pd.Index([1, "1", date(2020, 1, 1)]),
    "bytes": pd.Index([b"a", b"\xff", b""]),
    "categories": pd.CategoricalIndex(["b", "c", "a"], list("cbaz"), ordered=True),
    "seconds": HOURS.as_unit("s"),
    "a repeated local hour": HOURS.tz_localize("UTC").tz_convert("Europe/Paris"),
    "a fixed offset": HOURS.tz_localize(timezone(timedelta(hours=-3.5))),
    "dateutil's UTC": HOURS.tz_localize(tz.tzutc()),
    "durations": HOURS - HOURS[1],
    "periods": pd.period_range("2020", periods=3, freq="Q-NOV"),
    "intervals": pd.interval_range(HOURS[0], periods=3, closed="left"),
}


def observed_at(index):
    rows = fd.Space({"obs": index})
    forward = fd.Operator(np.ones((3, 5)), rows, line("flux", 5))
    return labelled(small(3), obs=fd.Vector([1, 2, 3], rows), obs_cov=fd.Independent(), forward=forward)


@pytest.mark.parametrize("name", LABELS)
def test_labels_come_back(tmp_path, name):
    flat = LABELS[name].rename("k")
    for index in (flat, pd.MultiIndex.from_arrays([flat, pd.Index([1, 1, 2], name="j")])):
        found = stored(observed_at(index), tmp_path / str(index.nlevels)).obs.space["obs"]
        assert (list(found), found.names) == (list(index), index.names)
        assert found.get_level_values("k").dtype == index.get_level_values("k").dtype or name == "dateutil's UTC"


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (pd.Index([1j, "a", "b"], name="k"), "'k' has the label 1j"),
        (HOURS.tz_localize(tz.gettz("America/Denver")).rename("k"), "'k' has the time zone"),
    ],
)
def test_labels_that_could_not_come_back_are_refused(tmp_path, index, message):
    with pytest.raises(fd.InputError, match=message):
        stored(observed_at(index), tmp_path)
    assert not list(tmp_path.iterdir())


def test_the_format_is_as_documented_and_plain_zarr_reads_it(tmp_path):
    arrays = small(15, 5)
    H = arrays["H"]
    H[:5, 0], H[5:10, 2], H[10:], arrays["y"][14] = 0, 0, np.eye(5)[::-1], 1
    cols = fd.Space({"flux": pd.MultiIndex.from_product([["a"], range(5)], names=["site", "k"])})
    with blocks_of(320):
        labelled(
            arrays,
            prior=fd.Vector(1, cols),
            prior_cov=fd.Exponential("k", 2, within="site").with_std(3),
            obs_cov=fd.Independent(),
            forward=fd.Operator(H, line("obs", 15), cols),
        ).to_zarr(tmp_path)
    root = zarr.open_group(tmp_path, mode="r")
    manifest, read = root.attrs["fipsdask"], {}

    def name_of(entry):
        if "array" not in entry:
            return entry
        assert set(entry) == {"array", "dtype", "shape", "xxh3"}
        values, name = root[entry["array"]][...], entry["array"].removeprefix(manifest["group"] + "/")
        content = "\0".join(values).encode() if entry["dtype"] == "string" else values.tobytes()
        assert (xxhash.xxh3_64_hexdigest(content), list(values.shape)) == (entry["xxh3"], entry["shape"])
        read[name] = values
        return name

    content = json.dumps(manifest["content"], sort_keys=True)
    assert set(manifest) == {"format", "kind", "group", "xxh3", "content"}
    assert (manifest["format"], manifest["kind"]) == (2, "problem")
    assert manifest["xxh3"] == xxhash.xxh3_64_hexdigest(content.encode())
    levels = [
        {"name": "site", "kind": "plain", "values": "prior-labels-0-level-0"},
        {"name": "k", "kind": "range", "range": [0, 5, 1]},
    ]
    index = {"kind": "multi", "levels": levels, "codes": ["prior-labels-0-codes-0", "prior-labels-0-codes-1"]}
    decay = {"kind": "exponential", "levels": "k", "scale": 2.0, "metric": None, "within": ["site"], "across": []}
    blocks = [
        {"rows": 5, "span": [1, 5], "values": "forward-0-values"},
        {"rows": 5, "columns": "forward-1-columns", "values": "forward-1-values"},
        {"rows": 5, "data": "forward-2-data", "indices": "forward-2-indices", "indptr": "forward-2-indptr"},
    ]
    assert json.loads(content, object_hook=name_of) == {
        "prior": {
            "space": [{"block": "flux", "index": index}],
            "values": "prior",
            "covariance": {"kind": "scaled", "std": 3.0, "parts": [decay]},
        },
        "batches": [
            {
                "space": [{"block": "obs", "index": {"name": "k", "kind": "range", "range": [0, 15, 1]}}],
                "values": "obs",
                "offset": None,
                "covariance": {"kind": "independent", "levels": None},
                "forward": {"store": None, "blocks": blocks},
                "rows": None,
            }
        ],
    }
    assert set(read) == set(root[manifest["group"]].array_keys())
    assert_close(read["forward-1-values"], H[5:10, read["forward-1-columns"]])
    csr = tuple(read[f"forward-2-{part}"] for part in ("data", "indices", "indptr"))
    assert_close(sparse.csr_array(csr).toarray(), H[10:])
