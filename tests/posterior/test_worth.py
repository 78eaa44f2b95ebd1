"""Worth, candidates and designs against dense posteriors of the rows that they stand for."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg, stats

import fipsdask as fd
from fipsdask.errors import InputError, NotGaussianError, PlanError
from fipsdask.posterior.network import information
from fipsdask.solvers.methods import METHODS

WHITE = fd.Independent()
ERRORS = {
    "independent": WHITE.with_std(0.7),
    "within sites": fd.Exponential("hour", 3.0, within="site").with_std(0.6) + WHITE.with_std(0.3),
    "at one hour": fd.Exponential("site", 2.0, within="hour").with_std(0.6) + WHITE.with_std(0.3),
    "everywhere": fd.Exponential("hour", 3.0, across="site").with_std(0.6) + WHITE.with_std(0.3),
}


class Network:
    """Three sites that exist, and three that could. Each site has an offset."""

    def __init__(self, errors="independent", hours=8, cells=5, flat=False, gamma=1.0, seed=0, std=1.5):
        rng, self.errors, self.gamma = np.random.default_rng(seed), ERRORS[errors], gamma
        sites = pd.RangeIndex(3, name="site")
        self.state = fd.Space({"flux": pd.RangeIndex(cells, name="cell"), "offset": sites})
        self.rows = fd.Space({"gas": pd.MultiIndex.from_product([sites, range(hours)], names=["site", "hour"])})
        self.site, self.hour = np.divmod(np.arange(3 * hours), hours)
        seen, new = rng.random((2, 3 * hours, cells)) * (rng.random((2, 3 * hours, cells)) < 0.6)
        self.offsets = np.eye(3)[self.site]
        self.H, self.new = np.hstack([seen, self.offsets]), np.hstack([new, 0 * self.offsets])
        self.offset_prior = fd.Flat() if flat else WHITE.with_std(2.0)
        self.precision = np.diag([std**-2] * cells + [0 if flat else 0.25] * 3)
        self.R = self.errors.build(self.rows).dense() / gamma
        weights = np.hstack([rng.random((2, cells)), np.zeros((2, 3))])
        self.W = fd.Operator(weights, fd.Space({"total": pd.Index(["a", "b"], name="region")}), self.state)
        self.inputs = (
            fd.Vector(1.0, self.state),
            {"flux": WHITE.with_std(std), "offset": self.offset_prior},
            fd.Vector(rng.normal(size=3 * hours), self.rows),
            self.errors,
            fd.Operator(self.H, self.rows, self.state),
        )
        self.offered = {"forward": fd.Operator(self.new, self.rows, self.state), "obs_cov": self.errors}

    def solve(self, method="state"):
        return fd.solve(fd.Problem(*self.inputs), method, self.gamma)

    def information(self, H, kept):
        return H[kept].T @ np.linalg.solve(self.R[np.ix_(kept, kept)], H[kept])

    def stds(self, precision):
        used = np.diagonal(precision) > 0  # a flat offset that nothing sees is no part of the problem
        W = np.pad(self.W.dense(), [(0, 0), (0, len(used) - self.state.size)])[:, used]
        return np.sqrt(np.diagonal(W @ np.linalg.solve(precision[np.ix_(used, used)], W.T)))

    def without(self, codes):
        return [self.stds(self.precision + self.information(self.H, codes != k)) for k in np.unique(codes)]

    def adding(self, kept, own_offsets=False):
        now = self.precision + self.information(self.H, self.site >= 0)
        if not own_offsets:
            return self.stds(now + self.information(self.new, kept))
        wider = linalg.block_diag(now, self.precision[-3:, -3:])
        return self.stds(wider + self.information(np.hstack([self.new, self.offsets]), kept))

    def greedy(self, codes, count, own_offsets=False):
        chosen, reached = [], []
        for _ in range(count):
            each = {k: self.adding(np.isin(codes, [*chosen, k]), own_offsets) for k in set(codes) - set(chosen)}
            chosen.append(min(each, key=lambda k: (each[k] ** 2).sum()))
            reached.append(each[chosen[-1]])
        return chosen, reached


def agree(network, post, by, codes):
    np.testing.assert_allclose(post.worth(network.W, by=by), network.without(codes), rtol=1e-7)
    each = [network.adding(codes == k) for k in np.unique(codes)]
    np.testing.assert_allclose(post.candidates(network.W, by=by, **network.offered), each, rtol=1e-7)
    design = post.design(network.W, by=by, count=2, **network.offered)
    np.testing.assert_allclose(design, network.greedy(codes, 2)[1], rtol=1e-7)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_equals_the_dense_posterior_without_solving_again(method, monkeypatch):
    network = Network("everywhere", hours=20, flat=True, gamma=0.4)
    post = network.solve(method)
    monkeypatch.delattr(type(post.inference), "without_each")
    agree(network, post, "site", network.site)


@settings(max_examples=20, derandomize=True, deadline=None)
@given(
    st.builds(
        Network,
        st.sampled_from(list(ERRORS)),
        st.sampled_from([3, 9, 18]),
        st.sampled_from([1, 4, 30]),
        st.booleans(),
        st.floats(0.1, 10),
        st.integers(0, 99),
    ),
    st.sampled_from(["site", "hour", None]),
)
def test_any_groups_and_errors_equal_the_dense_posterior(network, by):
    agree(network, network.solve(), by, getattr(network, by) if by else np.arange(len(network.site)))


@pytest.mark.parametrize("length", [200, 599])
def test_parts_of_long_chains(length):
    network = Network("within sites", hours=600)
    spans = pd.IntervalIndex.from_breaks([0, length, 600], closed="left", name="hour")
    agree(network, network.solve(), spans, 1 * (network.hour >= length))


@pytest.mark.parametrize("flat", [False, True])
def test_new_sites_can_bring_offsets_of_their_own(flat):
    network = Network("within sites", flat=flat, gamma=2.0)
    columns = fd.Space({**network.state.blocks, "new": pd.RangeIndex(3, name="site")})
    forward = fd.Operator(np.hstack([network.new, network.offsets]), network.rows, columns)
    offered = {"forward": forward, "obs_cov": network.errors, "prior_cov": {"new": network.offset_prior}}
    post, (chosen, reached) = network.solve(), network.greedy(network.site, 3, own_offsets=True)
    design = post.design(network.W, by="site", count=5, **offered)
    assert design.index.get_level_values("site").tolist() == chosen
    np.testing.assert_allclose(design, reached, rtol=1e-7)
    if flat:
        with pytest.raises(InputError, match="Several candidates see the flat element"):
            post.design(network.W, by="hour", **offered)


def test_what_only_one_site_determines_is_unbounded_without_it():
    network = Network(flat=True)
    found = network.solve().worth(fd.aggregate.sum(network.state, "site"), by="site")
    np.testing.assert_array_equal(np.isinf(found), np.eye(3, dtype=bool))


def test_a_group_that_holds_nearly_all_the_information_keeps_its_digits():
    network = Network(std=1e6)
    found = network.solve().worth(network.W, by=[])
    np.testing.assert_allclose(found, [network.stds(network.precision)], rtol=1e-7)


def test_groups_that_do_not_fit_a_task(monkeypatch):
    def refuse(*_):
        raise information.TooLargeError

    network = Network()
    monkeypatch.setattr(information.Information, "root", refuse)
    np.testing.assert_allclose(network.solve().worth(network.W, by="site"), network.without(network.site), rtol=1e-7)
    with pytest.raises(PlanError, match="has 8 rows"):
        network.solve().candidates(network.W, by="site", **network.offered)


def test_unknowns_are_inferred_again_and_refuse_candidates():
    network = Network()
    prior, prior_cov, obs, _, forward = network.inputs
    errors = WHITE.with_std(fd.Unknown("noise", stats.halfnorm()))
    post = fd.solve(fd.Problem(prior, prior_cov, obs, errors, forward))
    fewer = fd.Vector(np.where(network.site == 0, np.nan, obs.values), obs.space)
    again = fd.solve(fd.Problem(prior, prior_cov, fewer, errors, forward)).uncertainty(network.W)
    first = pd.Series([True, False, False], pd.RangeIndex(3, name="site"))
    np.testing.assert_allclose(post.worth(network.W, by=first).iloc[0], again["posterior_std"], rtol=1e-6)
    with pytest.raises(NotGaussianError, match="'noise'"):
        post.candidates(network.W, **network.offered)


@pytest.mark.parametrize("method", METHODS)
def test_dofs_by_block_and_correlations(method):
    network = Network(cells=6, gamma=0.5)
    post, data = network.solve(method), network.information(network.H, network.site >= 0)
    covariance = np.linalg.inv(network.precision + data)
    kernel, totals = np.diagonal(covariance @ data), network.W.dense() @ covariance @ network.W.dense().T
    assert post.dofs_by_block.to_dict() == pytest.approx({"flux": kernel[:6].sum(), "offset": kernel[6:].sum()})
    assert post.correlation(network.W).iloc[0, 1] == pytest.approx(totals[0, 1] / np.sqrt(totals[0, 0] * totals[1, 1]))
