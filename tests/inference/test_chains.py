"""The driver of chains, on a sampler whose correlation is known."""

from dataclasses import dataclass, field, replace

import numpy as np
import pytest
from scipy import stats
from scipy.signal import lfilter

import fipsdask as fd
from fipsdask.inference import chains as driver
from fipsdask.inference.chains import CHAINS, Chains, Goal, Stretch, converge
from fipsdask.inference.hamiltonian import NoUTurn
from fipsdask.linalg.diagnostics import r_hat_and_effective_size
from fipsdask.runtime import progress
from fipsdask.runtime.scratch import Scratch
from fipsdask.store.checkpoints import NO_CHECKPOINTS, Checkpoints


@dataclass
class Autoregression(driver.OneByOne):
    """Its draws are standard normal, and (1 + rho) / (1 - rho) of them count as one."""

    rho: float
    divergent: float = 0.0
    calls: list = field(default_factory=list)

    def walk(self, start, key, count, stride):
        self.calls.append(key)
        noise = np.random.default_rng(key).normal(0, (1 - self.rho**2) ** 0.5, (count * stride, 2))
        path = lfilter([1], [1, -self.rho], noise, axis=0, zi=self.rho * start[None])[0][stride - 1 :: stride]
        return Stretch(path[-1], path, int(self.divergent * count))


def run(sampler, steps=5000, checkpoints=NO_CHECKPOINTS, **options):
    chains = Chains(sampler, np.zeros((CHAINS, 2)), Scratch(), checkpoints)
    return converge(chains, Goal(500, steps), 50, "number {}".format, "try another.", **options)


@pytest.mark.parametrize("most_kept", [10**9, 100])
def test_chains_run_until_they_have_the_effective_size_and_new_draws_are_spaced(most_kept, monkeypatch):
    monkeypatch.setattr(driver, "MOST_KEPT_ENTRIES", most_kept)
    monkeypatch.setattr(progress, "report_convergence", (said := []).append)
    trace = run(Autoregression(0.8))
    assert (len(trace.values) <= 2250) == (most_kept == 100)
    assert (trace.effective_size >= 500).all() and (trace.r_hat <= 1.01).all()
    np.testing.assert_allclose(trace.effective_size, CHAINS * trace.paths.steps / 9, rtol=0.3)
    assert " of 500, R-hat 1." in said[0] and said[-1] == ""
    draws = trace.new_draws(seed=1, count=1001)
    assert draws.shape == (1001, 2) and abs(np.corrcoef(draws[1:, 0], draws[:-1, 0])[0, 1]) < 0.35
    np.testing.assert_allclose(draws.std(axis=0), 1, rtol=0.1)


def test_the_limit_of_steps_is_an_error_that_names_the_worst_number():
    with pytest.raises(fd.SolveError, match=r"in 120 draws each.* of number [01] .*max_iterations, or try another"):
        run(Autoregression(0.99), steps=120)


def test_divergent_chains_start_again_after_the_next_tuning():
    tunings = [lambda chains: chains, lambda chains: replace(chains, sampler=Autoregression(0.0))]
    assert run(Autoregression(0.0, divergent=1), tunings=tunings).divergences == 0
    with pytest.raises(fd.SolveError, match="200 of the last 200 draws diverged"):
        run(Autoregression(0.0, divergent=1))


def test_checkpoints_spare_every_step(tmp_path):
    first, again = Autoregression(0.3), Autoregression(0.3)
    before, after = (run(sampler, checkpoints=Checkpoints(tmp_path)) for sampler in (first, again))
    assert first.calls and not again.calls
    np.testing.assert_array_equal(after.values, before.values)


@pytest.mark.parametrize("length", [41, 400])
def test_the_diagnostics_are_those_of_arviz(length):
    theirs = pytest.importorskip("arviz_stats.base").array_stats
    noise = np.random.default_rng(0).standard_t(3, (4, length, 5))
    draws = np.dstack([lfilter([1], [1, -rho], noise[..., k]) for k, rho in enumerate([-0.5, 0, 0.5, 0.9, 0.99])])
    draws[..., 1] = draws[..., 1].round()
    draws[0, :, 2] *= 3
    r_hat, size = r_hat_and_effective_size(draws)
    np.testing.assert_allclose(r_hat, theirs.rhat(draws, chain_axis=0, draw_axis=1))
    np.testing.assert_allclose(size, theirs.ess(draws, method="bulk", chain_axis=0, draw_axis=1), rtol=0.02)


@dataclass
class LogGamma:
    """The logs of gamma variables, whose left tails are long and whose right ones are steep."""

    shapes: np.ndarray
    rivals: tuple = ()

    def energy(self, position):
        return np.exp(position) - self.shapes, (np.exp(position) - self.shapes * position).sum(axis=1)

    def values(self, position):
        return np.exp(position)


@pytest.mark.parametrize("rivals", [(), (np.ones(3),)], ids=["rotation", "leapfrog"])
def test_trajectories_keep_a_skewed_distribution_even_with_a_coarse_step(rivals):
    shapes = np.array([1.0, 2.0, 5.0])
    sampler = NoUTurn(LogGamma(shapes, rivals), np.ones(3), np.full(3, 0.7), 0.6)
    draws = sampler.advance(np.zeros((1, 3)), [[0]], 2000, 3)[0].values
    for shape, column in zip(shapes, draws.T, strict=True):
        assert stats.kstest(column, stats.gamma(shape).cdf).statistic < 0.045


def test_the_last_bits_of_a_density_do_not_change_the_draws():
    shapes = np.arange(1.0, 21)
    one, other = (
        NoUTurn(LogGamma(each), np.zeros(20), np.ones(20), 0.1, acceptance=0.8).advance(
            np.zeros((1, 20)), [[0]], 100, 1
        )[0]
        for each in (shapes, shapes * (1 + 1e-15))
    )
    assert one.step_size == other.step_size
    np.testing.assert_allclose(one.values, other.values, atol=1e-6)
