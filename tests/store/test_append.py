from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from scipy import linalg, stats

import fipsdask as fd

STATE = fd.Space({"flux": pd.Index(np.arange(5.0), name="km")})
PRIOR, SPREAD = fd.Vector(np.ones(5), STATE), fd.Exponential("km", 2.0).with_std(2.0)
RNG = np.random.default_rng(0)
LABELS = pd.MultiIndex.from_product([pd.date_range("2024", periods=8, tz="UTC"), list("ab")], names=["time", "site"])
H, Y, STD = RNG.random((16, 5)), RNG.normal(size=16), RNG.uniform(0.5, 2, 16)
Y[[1, 12]] = np.nan


def batch(rows, errors=None, block="co2", offset=0.5):
    space = fd.Space({block: LABELS[rows]})
    errors = (errors or fd.Independent()).with_std(np.where(np.isnan(Y), np.nan, STD)[rows])
    return {
        "obs": fd.Vector(Y[rows], space),
        "obs_cov": errors,
        "forward": fd.Operator(H[rows], space, STATE),
        "offset": offset,
    }


@pytest.fixture
def store(tmp_path):
    fd.Problem(PRIOR, SPREAD, **batch(slice(6))).to_zarr(tmp_path / "p.zarr")
    return tmp_path / "p.zarr"


def mean(R, rows=slice(None)):
    used = np.arange(16)[rows][~np.isnan(Y[rows])]
    B, K = SPREAD.build(STATE).dense(), H[used]
    return 1 + B @ K.T @ np.linalg.solve(K @ B @ K.T + R[np.ix_(used, used)], Y[used] - 0.5 - K.sum(axis=1))


def test_appends_equal_one_problem_and_leave_earlier_posteriors_valid(store, tmp_path):
    fd.solve(fd.open_problem(store)).to_zarr(tmp_path / "before.zarr")
    fd.append(store, **batch(slice(6, 10), fd.Constant("time") + fd.Independent(), block="other"))
    turned = batch(slice(15, 9, -1))
    labels = turned["obs"].space["co2"].swaplevel()
    labels = labels.set_levels(labels.levels[1].tz_convert("Asia/Tokyo"), level="time")
    space = fd.Space({"co2": labels})
    turned |= {"obs": fd.Vector(turned["obs"].values, space), "forward": fd.Operator(H[15:9:-1], space, STATE)}
    fd.append(store, **turned)
    R = np.eye(16)
    R[6:10, 6:10] += np.kron(np.eye(2), np.ones((2, 2)))
    problem = fd.open_problem(store)
    np.testing.assert_allclose(fd.solve(problem).mean.values, mean(STD * R * STD[:, None]))
    assert list(problem.left_out["co2"]) == list(LABELS[[1, 12]])
    before = fd.open_posterior(tmp_path / "before.zarr")
    np.testing.assert_allclose(
        before.modeled_obs.values, np.delete(H[:6], 1, 0) @ mean(np.diag(STD**2), slice(6)) + 0.5
    )
    assert fd.verify(store) == len(list(store.glob("data-*/*/")))


def test_batches_share_an_unknown(tmp_path):
    errors = fd.Independent().with_std(fd.Unknown("sigma", stats.lognorm(0.5)))
    fd.Problem(PRIOR, SPREAD, **batch(slice(6), errors)).to_zarr(tmp_path / "p")
    fd.solve(fd.open_problem(tmp_path / "p"), workdir=tmp_path)
    fd.append(tmp_path / "p", **batch(slice(6, 16), errors))
    found, whole = (
        fd.solve(fd.open_problem(tmp_path / "p"), workdir=tmp_path),
        fd.Problem(PRIOR, SPREAD, **batch(slice(16), errors)),
    )
    np.testing.assert_allclose(found.mean.values, fd.solve(whole).mean.values)


def test_writers_take_turns(store):
    with ThreadPoolExecutor(5) as pool:
        list(pool.map(lambda k: fd.append(store, **batch(slice(k, k + 2))), range(6, 16, 2)))
    np.testing.assert_allclose(fd.solve(fd.open_problem(store)).mean.values, mean(np.diag(STD**2)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (batch(slice(5, 9)), r"already has 1 label of the new observations: \('co2', 2024-01-03"),
        (batch(slice(6, 9), offset=None), "the new ones need one too"),
        ({"forward": fd.Operator(np.full((3, 5), np.nan), fd.Space({"co2": LABELS[6:9]}), STATE)}, "holds nan"),
    ],
)
def test_a_refused_append_leaves_the_store_as_it_was(store, change, message):
    before = {path: path.read_bytes() for path in store.rglob("[!.]*") if path.is_file()}
    with pytest.raises(fd.InputError, match=message):
        fd.append(store, **batch(slice(6, 9)) | change)
    assert {path: path.read_bytes() for path in store.rglob("[!.]*") if path.is_file()} == before


def test_verify_names_every_damaged_array(store, tmp_path):
    fd.solve(fd.open_problem(store)).to_zarr(tmp_path / "posterior.zarr")
    (chunk,) = store.glob("*/forward-0-values/c.0.0")
    chunk.write_bytes(chunk.read_bytes()[:-1] + b"!")
    next(store.glob("*/offset/c.0")).unlink()
    with pytest.raises(fd.StoreError, match=r"offset is missing a file.\n.*forward-0-values has a lost.*\n2 of"):
        fd.verify(store)
    with pytest.raises(fd.StoreError, match=r"forward-0-values has a lost.*\n1 of"):
        fd.verify(tmp_path / "posterior.zarr")


WHITE, ALONG = fd.Independent(), fd.Exponential("time", "3D", within="site")
SIGMA = fd.Unknown("sigma", stats.lognorm(0.5), by="site")
FLIGHTS = pd.Series(np.arange(16) // 5, LABELS)
CORRELATED = {
    "sum": lambda rows: ALONG + WHITE.with_std(0.3),
    "one a group": lambda rows: fd.Constant("site"),
    "unknown": lambda rows: (ALONG + WHITE).with_std(SIGMA),
    "table": lambda rows: fd.Constant(FLIGHTS.iloc[rows]) + WHITE,
    "grouper": lambda rows: fd.Matern("time", "2D", within=pd.Grouper(freq="3D"), across="site") + WHITE,
    "built": lambda rows: fd.Kronecker(fd.Exponential("time", "3D"), WHITE).build(
        fd.Space({"co2": LABELS[rows][::-1]})
    ),
    "explicit": lambda rows: ALONG + fd.Covariance(2 * np.eye(16)[rows, rows], fd.Space({"co2": LABELS[rows]})),
}


@pytest.mark.parametrize("name", CORRELATED)
def test_errors_are_correlated_across_appends(tmp_path, name):
    def part(*ends):
        return batch(slice(*ends), CORRELATED[name](slice(*ends)) + WHITE)

    fd.Problem(PRIOR, SPREAD, **part(0, 2)).to_zarr(tmp_path / "p")
    for ends in ((2, 7), (7, 16)):
        if name != "unknown":
            fd.solve(fd.open_problem(tmp_path / "p"), "state", workdir=tmp_path)
        fd.append(tmp_path / "p", **part(*ends))
    found, whole = fd.open_problem(tmp_path / "p"), fd.Problem(PRIOR, SPREAD, **part(0, 16))
    np.testing.assert_allclose(found.obs_cov.dense(), whole.obs_cov.dense())
    if name != "unknown":
        np.testing.assert_allclose(fd.solve(found, "state", workdir=tmp_path).mean.values, fd.solve(whole).mean.values)


def test_another_correlation_is_refused_only_where_a_group_spans_both(tmp_path):
    def daily(scale):
        return fd.Exponential("time", scale, within=["site", pd.Grouper(freq="2D")]) + WHITE

    first, second = batch(slice(4), daily("1D")), batch(slice(4, 10), daily("5D"))
    fd.Problem(PRIOR, SPREAD, **first).to_zarr(tmp_path / "p")
    fd.append(tmp_path / "p", **second)
    apart = (fd.Problem(PRIOR, SPREAD, **each).obs_cov.dense() for each in (first, second))
    np.testing.assert_allclose(fd.open_problem(tmp_path / "p").obs_cov.dense(), linalg.block_diag(*apart))
    with pytest.raises(fd.InputError, match="correlation between them is undefined"):
        fd.append(tmp_path / "p", **batch(slice(10, 16), daily("2D")))


def test_an_append_does_not_write_earlier_matrices_again(store):
    written = []
    for k in range(6, 16, 2):
        new, before = batch(slice(k, k + 2)), set(store.glob("*/*/"))
        fd.append(store, **new | {"obs_cov": fd.Covariance(np.eye(2) + k, new["obs"].space)})
        written.append(len(set(store.glob("*/*/")) - before))
    assert written[-1] <= written[1] + 2  # arrays that are equal by chance are not written either
    np.testing.assert_array_equal(fd.open_problem(store).obs_cov.dense()[-2:, -3:], [[0, 15, 14], [0, 14, 15]])
