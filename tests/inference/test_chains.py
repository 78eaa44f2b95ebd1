"""The driver of chains, on a sampler whose correlation is known."""

from dataclasses import dataclass, field, replace

import numpy as np
import pytest
from scipy.signal import lfilter

import fipsdask as fd
from fipsdask.inference.chains import CHAINS, Chains, Goal, Stretch, converge
from fipsdask.runtime import progress
from fipsdask.runtime.scratch import Scratch
from fipsdask.store.checkpoints import NO_CHECKPOINTS, Checkpoints


@dataclass
class Autoregression:
    """Its draws are standard normal, and (1 + rho) / (1 - rho) of them count as one."""

    rho: float
    divergent: float = 0.0
    calls: list = field(default_factory=list)

    def advance(self, start, key, count, stride):
        self.calls.append(key)
        noise = np.random.default_rng(key).normal(0, (1 - self.rho**2) ** 0.5, (len(start), count * stride, 2))
        path = lfilter([1], [1, -self.rho], noise, axis=1, zi=self.rho * start[:, None])[0][:, stride - 1 :: stride]
        return Stretch(path, path, np.full(path.shape[:2], self.divergent), np.zeros(path.shape[:2]))


def run(sampler, walkers=1, steps=5000, checkpoints=NO_CHECKPOINTS, **options):
    chains = Chains(sampler, np.zeros((CHAINS, walkers, 2)), Scratch(), checkpoints)
    return converge(chains, Goal(500, steps), 50, "number {}".format, "try another.", **options)


@pytest.mark.parametrize("walkers", [1, 5])
def test_chains_run_until_they_have_the_effective_size_and_new_draws_are_spaced(walkers, monkeypatch):
    monkeypatch.setattr(progress, "report_convergence", (said := []).append)
    trace = run(Autoregression(0.8), walkers)
    assert (trace.effective_size >= 500).all() and (trace.r_hat <= 1.01).all()
    np.testing.assert_allclose(trace.effective_size, len(trace.values) / 9, rtol=0.3)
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
