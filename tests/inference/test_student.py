"""Student-t errors, against quadrature, the Gaussian limit and simulation."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import fipsdask as fd
from fipsdask.linalg.student import StudentLoss
from fipsdask.report import fit, outliers, verdict

WHITE = fd.Independent()
REMEDIES = verdict.Remedies("larger", "smaller", "wider", "positive")


def space(name, count, start=0):
    return fd.Space({name: pd.RangeIndex(start, start + count, name="i")})


def by_site(sites, count):
    return fd.Space({"y": pd.MultiIndex.from_product([list(sites), range(count)], names=["site", "i"])})


def problem(H, y, errors, prior_cov=WHITE, mean=0.0, rows=None):
    H = np.array(H, float).reshape(len(y), -1)
    rows, state = rows or space("y", len(y)), space("x", H.shape[1])
    return fd.Problem(fd.Vector(mean, state), prior_cov, fd.Vector(y, rows), errors, fd.Operator(H, rows, state))


def solve(given, **options):
    return fd.solve(given, **{"effective_size": 400} | options)


def student(std, df=4):
    return fd.StudentT(WHITE.with_std(std), df)


def assert_moments(post, grids, log_density):
    """Hold the elements' means and stds against those on a grid, within their Monte Carlo errors."""
    mass = np.exp(log_density - log_density.max())
    mass /= mass.sum()
    for k, grid in enumerate(grids):
        mean = (mass * grid).sum()
        assert abs(post.mean.values[k] - mean) < 4 * post.diagnostics["mean_error"].iloc[k]
        assert abs(post.variances.values[k] - (mass * (grid - mean) ** 2).sum()) < 4 * post.variances_error.values[k]
    return mass


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.floats(-50, 50), st.one_of(st.floats(1, 1e4), st.just(np.inf)))
def test_the_loss_is_that_of_scipy(z, df):
    loss = StudentLoss(np.array([df]))
    assert loss.log_densities(np.array([z])) == pytest.approx(stats.t.logpdf(z, df))
    slope = (stats.t.logpdf(z - 1e-4, df) - stats.t.logpdf(z + 1e-4, df)) / 2e-4
    assert loss(np.array([z]))[1] == pytest.approx(slope, abs=1e-6)


@pytest.mark.parametrize(
    ("prior_cov", "log_prior"),
    [
        (WHITE, stats.norm(1).logpdf),
        pytest.param(fd.Flat(), np.zeros_like, marks=pytest.mark.slow),
        pytest.param(fd.Lognormal(WHITE), stats.lognorm(1, scale=np.exp(-0.5)).logpdf, marks=pytest.mark.slow),
        pytest.param(fd.Bounded(WHITE, 0.5), stats.truncnorm(-0.5, 99, loc=1).logpdf, marks=pytest.mark.slow),
    ],
)
def test_one_element_agrees_with_quadrature(prior_cov, log_prior):
    y, x = np.array([0.3, 1.1, 0.6, 0.2, 9.0]), np.arange(-8, 12, 1e-3) + 5e-4
    post = solve(problem(np.ones(5), y, student(1.0, 3), prior_cov, 1.0), gamma=4, effective_size=1000)
    z = (y[:, None] - x) / 0.5
    log_density = log_prior(x) + stats.t.logpdf(z, 3).sum(axis=0)
    mass, weights = assert_moments(post, [x], log_density), 4 / (3 + z**2)
    assert post.mode.values[0] == pytest.approx(x[log_density.argmax()], abs=2e-3)
    assert post.observation_weights.values == pytest.approx(weights @ mass, rel=0.05)
    assert post.reduced_chi2 == pytest.approx((weights * z**2).mean(axis=0) @ mass, rel=0.05)


@pytest.mark.slow
def test_two_elements_with_a_correlated_gaussian_block_agree_with_quadrature():
    rng, rows = np.random.default_rng(1), fd.Space({"t": pd.RangeIndex(5, name="i"), "g": pd.RangeIndex(3, name="i")})
    H, y, linked = rng.random((8, 2)), rng.normal(size=8) + 12 * (np.arange(8) == 1), fd.Exponential("i", 2.0)
    post = solve(problem(H, y, {"t": student(0.5, 2), "g": linked}, WHITE.with_std(2.0), rows=rows))
    grid = np.stack(np.meshgrid(*[np.linspace(-8, 8, 301)] * 2), axis=-1)
    errors, gaussian = y - grid @ H.T, stats.multivariate_normal(cov=linked.build(rows.only("g")).dense())
    log_density = stats.t.logpdf(errors[..., :5], 2, scale=0.5).sum(-1) + gaussian.logpdf(errors[..., 5:])
    assert_moments(post, [grid[..., 0], grid[..., 1]], log_density - (grid**2).sum(-1) / 8)
    assert (post.observation_weights["g"] == 1).all()


@pytest.mark.slow
def test_an_unknown_scale_for_each_site_agrees_with_quadrature():
    y, prior = 1 + np.random.default_rng(2).standard_t(4, (2, 8)) * [[0.3], [2.0]], stats.lognorm(1)
    errors = student(fd.Unknown("scale", prior, by="site"))
    post = solve(problem(np.ones(16), y.ravel(), errors, rows=by_site("AB", 8)))
    x, scales = np.linspace(-3, 4, 500)[:, None], np.geomspace(0.01, 50, 300)
    each = stats.t.pdf(y[..., None, None] - x, 4, scale=scales).prod(axis=1) * prior.pdf(scales) * scales
    mass = assert_moments(post, [x[:, 0]], np.log(each.sum(axis=2)).sum(axis=0) + stats.norm.logpdf(x[:, 0]))
    assert post.unknowns["mean"].to_numpy() == pytest.approx((each @ scales / each.sum(axis=2)) @ mass, rel=0.1)


@pytest.mark.slow
def test_many_degrees_of_freedom_give_the_gaussian():
    rng = np.random.default_rng(3)
    H, y, prior_cov = rng.random((40, 6)), rng.normal(size=40), fd.Exponential("i", 2.0)
    exact, post = (
        solve(problem(H, y, errors, prior_cov), effective_size=1000) for errors in (WHITE, student(1.0, 1e9))
    )
    assert post.mode.values == pytest.approx(exact.mean.values, abs=1e-5)
    assert (np.abs(post.mean.values - exact.mean.values) < 4 * post.diagnostics["mean_error"]).all()
    assert post.variances.values == pytest.approx(exact.variances.values, rel=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("elements", [1, 3])
def test_instruments_that_disagree_give_peaks_of_the_right_mass(elements, caplog):
    """Each element has two peaks, with a deep valley between them. The prior favours the lower."""
    y, x = np.array([0.0, 0.1, -0.1, 10.0, 10.1, 9.9]), np.linspace(-3, 13, 4001)
    H = np.eye(elements).repeat(6, axis=0)
    post = solve(problem(H, np.tile(y, elements), student(0.1), WHITE.with_std(7.0)), effective_size=300)
    log_density = stats.t.logpdf(y[:, None] - x, 4, scale=0.1).sum(axis=0) + stats.norm.logpdf(x, scale=7)
    assert_moments(post, [x] * elements, log_density)
    assert post.mode.values == pytest.approx(x[log_density.argmax()], abs=0.01)
    assert "separate peaks" in caplog.text


@pytest.mark.slow
def test_a_lone_observation_may_be_right_or_an_outlier():
    """The second element has a narrow peak at its observation, and twenty times wider one about its prior."""
    y, x = np.array([3.0, 5.7]), np.linspace(-6, 9, 30001)
    post = solve(problem(np.eye(2), y, student(0.05)), effective_size=200)
    density = stats.t.pdf(y[1] - x, 4, scale=0.05) * stats.norm.pdf(x)
    share = density[x < 4].sum() / density.sum()
    assert 0.2 < share < 0.6
    assert post.mean.values[1] == pytest.approx(x @ density / density.sum(), abs=0.7)
    assert post.mode.values == pytest.approx(y, abs=0.02)


@pytest.mark.slow
def test_two_whole_networks_that_disagree():
    """By symmetry each is right half of the time, though they see the twenty elements differently."""
    A = np.random.default_rng(7).random((150, 20))
    H, y = np.vstack([A, A[:, ::-1]]), np.outer([3, -3], A.sum(axis=1)).ravel()
    post = solve(problem(H, y, student(1.0), WHITE.with_std(3.0)), effective_size=200)
    totals = post.deviations(fd.aggregate.sum(post.space))[:, 0] + post.mean.values.sum()
    assert np.abs(totals) == pytest.approx(60, abs=2)
    assert np.mean(totals > 0) == pytest.approx(0.5, abs=0.12)


@pytest.mark.slow
def test_too_many_peaks_are_an_error():
    H, y = np.eye(30).repeat(2, axis=0), np.tile([-5.0, 5.0], 30)
    with pytest.raises(fd.SolveError, match="separate peaks"):
        solve(problem(H, y, student(0.05), WHITE.with_std(7.0)))


@pytest.mark.slow
@pytest.mark.parametrize("faulty", [slice(10, 16), slice(0, 60)], ids=["a plume", "a site"])
def test_outliers_do_not_drag_a_total(faulty):
    rng, rows = np.random.default_rng(4), by_site("ABCDE", 60)
    H, truth = rng.random((300, 8)), rng.normal(size=8)
    y = H @ truth + rng.normal(0, 0.5, 300)
    y[faulty] += 40
    plain, robust = (solve(problem(H, y, errors, rows=rows)) for errors in (WHITE.with_std(0.5), student(0.5)))
    W = fd.aggregate.sum(robust.space)
    off = [abs(p.mean.values.sum() - truth.sum()) / p.uncertainty(W)["posterior_std"].item() for p in (plain, robust)]
    assert off[0] > 15 and off[1] < 2
    assert set(outliers.weighed_down(robust).index) == set(rows.index[faulty])
    texts = [finding.text for finding in verdict.of_misfit(robust, fit.fit(robust, 0), REMEDIES)]
    assert any("at fault there: A (100%)" in text for text in texts) == (faulty.start == 0)


@pytest.mark.slow
@pytest.mark.parametrize("factor", [1, 3])
def test_the_verdict_measures_the_scale(factor):
    rng = np.random.default_rng(5)
    post = solve(problem(rng.random((3000, 2)), factor * rng.standard_t(3, 3000), student(1.0, 3)))
    low, high = verdict.expected_chi2(post)
    assert (low < post.reduced_chi2 < high) == (factor == 1)
    assert high - low == pytest.approx(2 * 2.576 * np.sqrt(1 / 3000), rel=0.01)  # as 4 Beta(1/2, 3/2) has variance 1
    assert outliers.scale_factor(post.reduced_chi2, post.problem.obs_cov.df) == pytest.approx(factor, rel=0.06)


@pytest.mark.slow
def test_intervals_cover_as_claimed():
    """Sixty pairs of elements are seen apart, so that each run tests many intervals."""
    H = np.kron(np.eye(60), np.random.default_rng(6).normal(size=(12, 2)))
    table = fd.calibrate(problem(H, np.zeros(720), student(0.5, 3)), runs=4, seed=0, effective_size=200)
    for level in (0.8, 0.95):
        assert table[f"coverage_{level}"].mean() == pytest.approx(level, abs=3 * np.sqrt(level * (1 - level) / 400))


@pytest.mark.parametrize("bootstrap", [False, 2])
def test_predictions_have_the_tails_of_their_blocks(bootstrap):
    rows = fd.Space({"t": pd.RangeIndex(1, name="i"), "g": pd.RangeIndex(1, name="i")})
    given = problem(np.zeros(2), np.zeros(2), {"t": student(2.0, 1), "g": WHITE}, rows=rows)
    drawn = given.draws(2000, 0).predict(bootstrap=bootstrap).data.compute()
    laws = [stats.cauchy(scale=2).cdf, stats.norm.cdf]
    for values, law in zip(drawn.T, laws, strict=True):
        assert stats.kstest(values, (lambda z: (laws[0](z) + laws[1](z)) / 2) if bootstrap else law).pvalue > 0.01
    assert np.array_equal(drawn[:20], given.draws(20, 0, chunk=7).predict(bootstrap=bootstrap).data.compute())


@pytest.mark.slow
def test_stores_and_appends_keep_the_tails(tmp_path):
    first = problem(np.ones(3), np.array([1.0, np.nan, 9.0]), student(2.0))
    first.to_zarr(path := tmp_path / "problem.zarr")
    for start, errors in ((3, fd.Exponential("i", 2.0)), (5, student(0.5, 2))):
        rows = space("y", 2, start)
        fd.append(path, fd.Vector(1.0, rows), errors, fd.Operator(np.ones((2, 1)), rows, first.prior.space))
    stored = fd.open_problem(path)
    assert stored.obs_cov.df.tolist() == [4, 4, np.inf, np.inf, 2, 2]
    assert stored.obs_cov.variances.values.tolist() == [4, 4, 1, 1, 0.25, 0.25]
    (post := solve(stored, effective_size=200)).to_zarr(tmp_path / "posterior.zarr")
    opened = fd.open_posterior(tmp_path / "posterior.zarr")
    assert opened.observation_weights.values == pytest.approx(post.observation_weights.values)
    assert opened.draws(8, 1).data.compute() == pytest.approx(post.draws(8, 1).data.compute())


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: student(1.0, 0.5), "1 or more, not 0.5"),
        (lambda: student(1.0, np.inf), "finite number"),
        (lambda: student(1.0, "4"), "not '4'"),
        (lambda: student(1.0) + WHITE, "within it"),
        (lambda: fd.Lognormal(student(1.0)), "another model"),
        (lambda: problem(np.ones(2), np.ones(2), fd.StudentT(fd.Exponential("i", 2.0), 4)), "must be independent"),
        (lambda: problem(np.ones(2), np.ones(2), WHITE, student(1.0)), "prior cannot be StudentT"),
        (lambda: problem(np.ones(2), np.ones(2), student(1.0)).obs_cov.with_std(2), "cannot be scaled"),
    ],
)
def test_what_has_no_meaning_is_refused(make, text):
    with pytest.raises(fd.InputError, match=text):
        make()
