"""Prior draws and predictions against their dense distributions."""

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import zarr
from scipy import sparse, stats

import fipsdask as fd
from fipsdask.draws import chunks
from tests.draws.helpers import assert_gaussian, problem_on

SPACE = fd.Space({"x": np.arange(4)})
NEW = fd.Space({"y": np.arange(3)})
SIZE, SCALE = fd.Unknown("size", stats.lognorm(1)), fd.Unknown("scale", stats.uniform(0.5, 4))
COVARIANCES = {
    "correlated": lambda size, scale: fd.Exponential("label", 2.0).with_std(3),
    "unknown std": lambda size, scale: fd.Gaussian("label", 1.0).with_std(size) + fd.Independent().with_std(2),
    "unknown scale": lambda size, scale: fd.Exponential("label", scale).with_std(2 * size),
}


def at_each_draw(make, draws, space):
    """Return each draw's covariance, built without any Unknown."""
    known = draws.origin.inputs.parameters.unknowns
    values = [draws[name].values if name in known else [1.0] for name in ("size", "scale")]
    return np.array([make(float(a), float(b)).build(space).dense() for a, b in np.broadcast(*values)])


def new_rows(seed=0):
    return fd.Operator(np.random.default_rng(seed).normal(size=(3, 4)), NEW, SPACE)


def noise_of(draws, *arguments, **options):
    return (
        draws.predict(*arguments, **options).data - draws.predict(*arguments, noise=False, **options).data
    ).compute()


@pytest.fixture(scope="module")
def draws():
    return problem_on(SPACE, fd.Independent()).draws(2000, seed=1)


@pytest.mark.parametrize("make", COVARIANCES.values(), ids=COVARIANCES)
def test_prior_draws_follow_each_draws_covariance(make):
    problem = problem_on(SPACE, make(SIZE, SCALE))
    draws = problem.draws(800, seed=1)
    assert_gaussian(draws.data.compute() - problem.prior.values, at_each_draw(make, draws, SPACE))
    for name, unknown in problem.parameters.unknowns.items():
        assert stats.kstest(draws[name].values, unknown.prior.cdf).pvalue > 1e-3


@pytest.mark.parametrize(
    ("prior_cov", "message"),
    [
        (fd.Flat(), "block 'x' is Flat"),
        (fd.Independent().with_std(fd.Unknown("tau", fd.Flat())), "Unknown 'tau' is Flat"),
        (fd.Covariance(2 - np.eye(4), SPACE), "prior_cov.*indefinite"),
    ],
)
def test_a_prior_without_draws_is_refused_by_name(prior_cov, message):
    with pytest.raises(fd.InputError, match=message):
        problem_on(SPACE, prior_cov).draws(10)


@pytest.mark.parametrize("make", COVARIANCES.values(), ids=COVARIANCES)
def test_noise_follows_each_draws_error(make):
    problem = problem_on(SPACE, fd.Independent(), make(SIZE, SCALE), offset=np.arange(6))
    draws = problem.draws(800, seed=1)
    line = draws.predict(noise=False).data.compute()
    np.testing.assert_allclose(line, draws.data.compute() @ problem.forward.dense().T + np.arange(6))
    assert_gaussian(draws.predict().data.compute() - line, at_each_draw(make, draws, problem.obs.space))


def test_rows_that_are_left_out_stay_out():
    forward = new_rows()
    problem = fd.Problem(
        fd.Vector(0, SPACE), fd.Independent(), fd.Vector([1, np.nan, 3], NEW), fd.Independent(), forward
    )
    draws = problem.draws(2000, seed=1)
    assert draws.predict().space == problem.obs.space
    assert_gaussian(noise_of(draws, obs_cov=fd.Independent().with_std([2, np.nan, 3])), np.diag([4.0, 9.0]))
    np.testing.assert_allclose(draws.predict(offset=[5, np.nan, 7]).data[0] - draws.predict().data[0], [5, 7])


def test_gamma_divides_the_error():
    draws = fd.solve(problem_on(SPACE, fd.Independent()), gamma=4).draws(2000, seed=1)
    assert_gaussian(noise_of(draws), np.eye(6) / 4)
    assert_gaussian(noise_of(draws, new_rows(), fd.Independent().with_std(6)), 9 * np.eye(3))


def test_predictions_share_no_noise_with_each_other_or_the_state(draws):
    noises = [noise_of(draws, new_rows(seed), fd.Independent()) for seed in (0, 1)]
    noises += [noise_of(draws), noise_of(draws, replicate=1), draws.data.compute() - draws.origin.inputs.prior.values]
    assert_gaussian(np.hstack(noises), np.eye(22))


HOLDERS = {
    "numpy": np.asarray,
    "single precision": np.float32,
    "sparse": sparse.csr_array,
    "dask by row": lambda values: da.from_array(values, (1, 4)),
    "dask by column": lambda values: da.from_array(values, (3, 1)),
    "zarr": lambda values: zarr.array(values, chunks=(2, 3)),
}
ENTRIES = np.array([[1e9, -0.0, 0.1, 0], [0, 0, 0, 0], [-2, 3, 0, 1e-20]])


def noise_at(draws, data, cols=SPACE):
    return noise_of(draws, fd.Operator(data, NEW, cols), fd.Independent())


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_noise_depends_on_the_entries_and_not_on_what_holds_them(draws, hold):
    other = ENTRIES.copy()
    other[2, 3] *= 2
    noises = [noise_at(draws, hold(values)) for values in (ENTRIES, other, -ENTRIES, ENTRIES[::-1])]
    backwards = fd.Space({"x": [3, 2, 1, 0]})
    noises.append(noise_at(draws, hold(ENTRIES), cols=backwards))
    assert_gaussian(np.hstack(noises), np.eye(15))
    for same in (noise_at(draws, ENTRIES), noise_at(draws, hold(ENTRIES[:, ::-1]), cols=backwards)):
        np.testing.assert_allclose(same, noises[0], atol=1e-5)


def test_lazy_products_and_bootstraps_have_noise_of_their_own(draws):
    factors = [fd.Operator(da.full((4, 4), value), SPACE, SPACE) for value in (1.0, 2.0)]
    for options in ({}, {"bootstrap": True}):
        noises = [noise_of(draws, new_rows() @ right, fd.Independent(), **options) for right in factors]
        assert_gaussian(np.hstack(noises), np.eye(6))


def test_a_new_instrument_takes_its_error_from_the_prior():
    error = fd.Independent().with_std(fd.Unknown("error", stats.uniform(1, 1), by="label"))
    draws = problem_on(SPACE, fd.Independent(), error).draws(4000, seed=1)
    noise = noise_of(draws, fd.Operator(np.ones((2, 4)), fd.Space({"y": [5, 99]}), SPACE), error)
    noise[:, 0] /= draws["error"].sel(label=5).values
    assert_gaussian(noise, np.diag([1, 7 / 3]))


def test_a_bootstrap_keeps_each_row_with_its_offset_and_std():
    std, offset = np.arange(1.0, 7), 1000 * np.arange(6)
    problem = problem_on(SPACE, fd.Independent(), fd.Independent().with_std(SIZE * std), offset)
    draws = problem.draws(1000, seed=1)
    line = draws.predict(noise=False, bootstrap=4).data.compute()
    picked = np.rint(line / 1000).astype(int)
    assert stats.chisquare(np.bincount(6 * picked[:, 0] + picked[:, 1])).pvalue > 1e-3
    np.testing.assert_allclose(line, np.take_along_axis(draws.predict(noise=False).data.compute(), picked, 1))
    assert_gaussian(noise_of(draws, bootstrap=4) / std[picked] / draws["size"].values[:, None], np.eye(4))
    assert draws.predict(bootstrap=True).space.size == 6


def generated(rng):
    std = rng.uniform(1, 9, 3)
    forward = fd.Operator(np.zeros((3, 4)), NEW, SPACE)
    return {"forward": forward, "obs_cov": fd.Independent().with_std(SIZE * std), "offset": std}


def test_a_function_makes_each_draws_rows():
    draws = problem_on(SPACE, fd.Independent().with_std(SIZE)).draws(500, seed=1)
    std = draws.predict(generated, noise=False).data.compute()
    assert stats.kstest(std.ravel(), stats.uniform(1, 8).cdf).pvalue > 1e-3
    assert_gaussian((draws.predict(generated).data.compute() - std) / std / draws["size"].values[:, None], np.eye(3))


def every_stage(chunk):
    model = COVARIANCES["unknown scale"](SIZE, SCALE)
    draws = problem_on(SPACE, model, model).draws(70, seed=3, chunk=chunk)
    wider = draws.extend(fd.Vector(0, fd.Space({"x": [7]})))
    lazy = fd.Operator(da.from_array(ENTRIES[:, ::-1] / 1e9, (chunk or 90) // 30), NEW, SPACE)
    return [wider, wider.predict(), draws.predict(bootstrap=5), draws.predict(generated), draws.predict(lazy, model)]


def test_stages_are_lazy_and_do_not_depend_on_chunks(monkeypatch):
    expected = [draws.data.compute() for draws in every_stage(70)]
    monkeypatch.setattr(chunks, "CHUNK_ENTRIES", 60)
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("A lazy call computed.")):
        stages = every_stage(33)
    for draws, values in zip(stages, expected, strict=True):
        assert np.prod(draws.data.chunksize) <= 60
        np.testing.assert_allclose(draws.data.compute(), values, atol=1e-10)


def test_bad_rows_are_refused(draws):
    with pytest.raises(fd.InputError, match="offset="):
        problem_on(SPACE, fd.Independent(), offset=1).draws(5).predict(new_rows(), fd.Independent())
    with pytest.raises(fd.InputError, match="obs_cov="):
        draws.predict(new_rows())
    with pytest.raises(fd.InputError, match="indefinite"):
        draws.predict(new_rows(), fd.Covariance(2 - np.eye(3), NEW))
    with pytest.raises(fd.InputError, match="'other' is improper"):
        draws.predict(new_rows(), fd.Independent().with_std(fd.Unknown("other", fd.Flat())))
    with pytest.raises(fd.InputError, match="aggregates"):
        (fd.aggregate.sum(SPACE) @ draws).predict()
    with pytest.raises(fd.InputError, match="bootstrapped rows"):
        draws.predict(bootstrap=0)
    with pytest.raises(fd.InputError, match="'std'"):
        draws.predict(lambda rng: {"forward": new_rows(), "std": 1})
    with pytest.raises(TypeError, match="DataFrame"):
        draws.predict(pd.DataFrame())


@pytest.mark.slow
def test_a_cluster_gives_the_same_summaries(request):
    expected = fd.summarize(every_stage(70))
    request.getfixturevalue("client")
    for found, wanted in zip(fd.summarize(every_stage(None)), expected, strict=True):
        np.testing.assert_allclose(found["quantiles"], wanted["quantiles"])
