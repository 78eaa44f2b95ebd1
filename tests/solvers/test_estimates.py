"""The iterative method's Monte Carlo errors are the scatter that other random probes would give."""

import numpy as np
import pytest

import fipsdask as fd
from fipsdask.solvers.gaussian.iterative import estimates
from tests.cases import labelled, small
from tests.reference import Dense


@pytest.mark.parametrize("gamma", [0.002, pytest.param(1.0, marks=pytest.mark.slow)])
def test_errors_are_neither_too_small_nor_too_large(gamma, monkeypatch):
    monkeypatch.setattr(estimates, "EXACT_SIZE", 0)
    arrays = small(30, 40)
    problem, dense, scores = labelled(arrays), Dense(**arrays, gamma=gamma), []
    for seed in range(20):
        monkeypatch.setattr(estimates, "PROBE_SEED", seed)
        post = fd.solve(problem, "iterative", gamma)
        scores.append(
            [
                ((post.dofs - dense.dofs) / post.dofs_error) ** 2,
                ((post.log_evidence - dense.log_evidence) / post.log_evidence_error) ** 2,
                np.mean(((post.variances.values - np.diag(dense.cov)) / post.variances_error.values) ** 2),
            ]
        )
    dofs, evidence, variances = np.sqrt(np.mean(scores, axis=0))
    assert (dofs, evidence) == pytest.approx((1, 1), abs=0.5)
    assert variances == pytest.approx(1, abs=0.2)
