"""The residuals of a sampled posterior, draw by draw, and what they say of each observation."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

import numpy as np

from fipsdask.inference.protocol import Inference, PosteriorSamples
from fipsdask.linalg.arrays import Floats, Ints, cut, fetch
from fipsdask.linalg.covariances.dependence import Variances
from fipsdask.linalg.student import StudentLoss
from fipsdask.solvers.statistics.passes import Pass

MOST_DRAWS = 4000
PANEL_ENTRIES = 2**22
BATCH_ROWS = PANEL_ENTRIES // MOST_DRAWS  # whose residuals make one panel


class Panel(NamedTuple):
    """Observation x draw."""

    draws: slice
    errors: Floats
    variances: Floats  # or squared scales, at each draw's Unknowns and over gamma


@dataclass(frozen=True, eq=False)
class Residuals:
    """Some observations less their modelled values, at the draws of a posterior that need not have seen them."""

    data: Pass  # over those observations alone
    inference: Inference

    @property
    def _samples(self) -> PosteriorSamples:
        assert self.inference.samples is not None
        return self.inference.samples

    @cached_property
    def _picked(self) -> Ints:
        count = len(self._samples.unknowns)
        return np.linspace(0, count - 1, min(count, MOST_DRAWS)).astype(np.int64)

    @property
    def count(self) -> int:
        return len(self._picked)

    @property
    def efficiency(self) -> float:
        """What one of the draws is worth in independent ones, for the number that mixes worst."""
        return min(float(np.nanmin(self._samples.effective_size)) / self.count, 1.0)

    @cached_property
    def loss(self) -> StudentLoss:
        errors = self.data.inputs.obs_cov
        return StudentLoss(errors.freedoms(errors.space)[:, None])

    def __iter__(self) -> Iterator[Panel]:
        runs = cut(self.count, max(PANEL_ENTRIES // max(self.data.inputs.shape), 1))
        return iter([self._whole]) if len(runs) == 1 else map(self._panel, runs)

    @cached_property
    def _whole(self) -> Panel:
        return self._panel(slice(0, self.count))

    def _panel(self, draws: slice) -> Panel:
        inputs, picked = self.data.inputs, self._picked[draws]
        states = fetch(self._samples.states)[picked] + self.inference.mean
        errors = inputs.obs.values[:, None] - self.data.forward_times(np.ascontiguousarray(states.T))
        terms, ones = Variances.of(inputs.obs_cov.matrix), np.ones(len(picked))
        squares = dict(zip(inputs.parameters, self._samples.unknowns[picked].T ** 2, strict=True))
        factors = np.array([*(prod(map(squares.__getitem__, own), start=ones) for own in terms.products), 0 * ones])
        variances = sum(known[:, None] * factors[which] for known, which in zip(terms.known, terms.which, strict=True))
        return Panel(draws, errors, np.asarray(variances) / self.inference.gamma)


def weights_and_pulls(inference: Inference) -> tuple[Floats, Floats]:
    """Return for each observation the posterior means of its weight w, and of w e / variance for its error e."""
    data = inference.data
    weights, pulls = np.zeros((2, data.inputs.shape[0]))
    for some in cut(len(weights), BATCH_ROWS):
        rows = np.sort(data.inputs.row_pass.order[some])
        residuals = Residuals(data.on_rows(rows), inference)
        for _, errors, variances in residuals:
            own = residuals.loss.weights(errors / np.sqrt(variances)) / residuals.count
            weights[rows] += own.sum(axis=1)
            pulls[rows] += (own * errors / variances).sum(axis=1)
    return weights, pulls
