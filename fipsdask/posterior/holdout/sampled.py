"""Score groups of observations under a sampled posterior: from its draws reweighted, or else by sampling again.

With L the density of a group given the state and the rest, its density given the rest alone is the mean of L over
the posterior without it, and the harmonic mean over the posterior with it.

Its chi-squared is eᵀa, where e is the observed less the predicted values and a = -∇ log p(y) on its rows. That is
eᵀC⁻¹e for a Gaussian prediction, and for any other its mean is the count of rows too, by Stein's identity.
"""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special
lazy from arviz_stats.base import array_stats
lazy from scipy import optimize

from fipsdask.errors import InputError
from fipsdask.inference.choice import inference_for
from fipsdask.inference.protocol import Inference
from fipsdask.inference.sampled.inference import SampledInference
from fipsdask.linalg.arrays import Floats, Ints
from fipsdask.linalg.covariances import varying
from fipsdask.linalg.covariances.dependence import Variances
from fipsdask.model.unknown import Parameter
from fipsdask.posterior.holdout.densities import Correlations, HeldGroups
from fipsdask.posterior.holdout.downdate import packed
from fipsdask.posterior.holdout.scores import Scores
from fipsdask.posterior.residuals import BATCH_ROWS, weights_and_pulls

HEAVIEST_TAIL = 0.7  # Pareto's k, above which smoothed weights do not converge
# Pareto's k comes out far too low where a group decides one direction alone. Its share h of the precision there adds
# h²/2 to the variance of log L, and makes the third cumulant of -log L between 2h and 3h times that variance.
SAFE_VARIANCE, SAFE_SKEW = 0.2, 0.7
EVEN_SHARE = 0.9  # of the draws: weights that are worth more have no tail to smooth
LARGEST_ERROR = 0.2  # of a log density, or of each part of one
MOST_HALVINGS = 4  # of a group, so that it has at most 16 parts


@dataclass(frozen=True, eq=False)
class SampledHoldout:
    whole: SampledInference

    @cached_property
    def _correlations(self) -> Correlations:
        return Correlations.of(self.whole.data)

    @cached_property
    def _pulls(self) -> Floats:
        return self._correlations.decorrelated(weights_and_pulls(self.whole)[1])

    def _held(self, groups: Sequence[Ints], inference: Inference, absent: Ints | None = None) -> HeldGroups:
        present = np.ones(self.whole.data.inputs.shape[0], bool)
        present[[] if absent is None else absent] = False
        return HeldGroups(self.whole.data, self._correlations, groups, inference, present)

    def _scores(self, rows: Ints, errors: Floats, log_density: float, error: float) -> Scores:
        return Scores.of(errors, [len(rows)], log_density, errors @ self._pulls[rows], error)[0]

    def reweight(self, groups: Sequence[Ints]) -> list[Scores | None]:
        """Return each group's scores by Pareto-smoothed importance sampling, or None where that is unsound."""
        found: list[Scores | None] = [None] * len(groups)
        for batch in packed(np.array([len(rows) for rows in groups]), BATCH_ROWS // 2):
            held = self._held([groups[g] for g in batch], self.whole)
            logs = held.log_densities()
            weights, spreads = _importance(logs, held.residuals.efficiency)
            densities = special.logsumexp(logs, b=weights, axis=1)
            for g, errors, density, error in zip(batch, held.errors(weights), densities, spreads, strict=True):
                if error < LARGEST_ERROR and not self._own_unknowns(groups[g]):
                    found[g] = self._scores(groups[g], errors, density, error)
        return found

    @cached_property
    def _bearing(self) -> dict[Parameter, Ints]:
        """The rows whose errors each Unknown scales."""
        inputs = self.whole.data.inputs
        terms, ones = Variances.of(inputs.obs_cov.matrix), dict.fromkeys(inputs.parameters, 1.0)
        return {own: np.flatnonzero(terms.due_to(own, ones)) for own in set(varying.keys_of(inputs.obs_cov.matrix))}

    def _own_unknowns(self, rows: Ints) -> list[Parameter]:
        return [own for own, seen in self._bearing.items() if len(seen) <= len(rows) and np.isin(seen, rows).all()]

    def refit(self, groups: Sequence[Ints]) -> Iterator[Scores | InputError]:
        """Yield the scores of each group, or the error that says why the rest give no posterior."""
        for rows in groups:
            try:
                rest = self._without(rows)
            except InputError as error:
                yield error
                continue
            held = self._held([rows], rest)
            (errors,) = held.errors(np.full((1, held.residuals.count), 1 / held.residuals.count))
            density, variance = self._between(rest, self.whole, rows, rows[:0], MOST_HALVINGS)
            yield self._scores(rows, errors, density, variance**0.5)

    def _without(self, rows: Ints) -> Inference:
        whole, others = self.whole, np.delete(np.arange(self.whole.data.inputs.shape[0]), rows)
        for own in self._own_unknowns(rows):
            if own.unknown.is_flat:
                raise InputError(f"No observation bears on the Unknown {str(own)!r}, whose prior is Flat().")
        rest = inference_for(whole.data.on_rows(others), whole.gamma, whole.convergence)
        _ = rest.samples  # so that what the chains refuse is raised here
        return rest

    def _between(self, before: Inference, after: Inference, rows: Ints, later: Ints, left: int) -> tuple[float, float]:
        """Return the log density of the rows that lead from one posterior to another, and its variance, or NaNs.

        Neither has seen the rows `later`. Where the two lie too far apart and halvings are `left`, a third is
        sampled between them, since p(both halves) = p(first) p(second | first).
        """
        each = [self._held([rows], inference, later) for inference in (before, after)]
        density, variance = _bridged(*(held.log_densities()[0] for held in each))
        variance /= min(held.residuals.efficiency for held in each)
        if variance < LARGEST_ERROR**2:
            return density, variance
        if not left or len(rows) == 1:
            return np.nan, np.nan
        first, second = np.array_split(rows, 2)
        middle = self._without(unseen := np.append(second, later))
        density, variance = self._between(before, middle, first, unseen, left - 1)
        if np.isnan(density):
            return density, variance
        more, spread = self._between(middle, after, second, later, left - 1)
        return density + more, variance + spread


def _importance(logs: Floats, efficiency: float) -> tuple[Floats, Floats]:
    """Return weights in proportion to 1/L, and the errors of the log densities: infinite where a tail is too heavy."""
    weights, count = special.softmax(-logs, axis=1), logs.shape[1]
    tails, uneven = np.zeros(len(logs)), np.flatnonzero((weights**2).sum(axis=1) * count * EVEN_SHARE > 1)
    if len(uneven):
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):  # a tail that fits no curve is NaN
            smoothed, tails[uneven] = array_stats.psislw(logs[uneven], efficiency)
        weights[uneven] = np.exp(smoothed)
    variances = np.maximum((weights**2).sum(axis=1) - 1 / count, 0.0) / efficiency
    is_sound = tails < min(HEAVIEST_TAIL, 1 - 1 / np.log10(count))
    away = logs.mean(axis=1, keepdims=True) - logs
    second, third = (away**2).mean(axis=1), (away**2 * away).mean(axis=1)
    is_sound &= (second < SAFE_VARIANCE) | (third < SAFE_SKEW * second)
    return weights, np.where(is_sound, np.sqrt(variances), np.inf)


def _bridged(before: Floats, after: Floats) -> tuple[float, float]:
    """Return the log of the mean of L before, and its variance, from log L at independent draws before and after.

    This is Bennett's acceptance ratio, the best estimate from both. It needs the two sets only to overlap.
    """
    logs = np.append(before, after) + np.log(len(after) / len(before))
    ends = after.min() - 50, logs.max() + 50
    density = optimize.brentq(lambda at: special.expit(logs - at).sum() - len(after), *ends, maxiter=500)
    overlap = float(special.expit(logs - density) @ special.expit(density - logs))
    return density, max(1 / max(overlap, 1e-9) - 1 / len(before) - 1 / len(after), 0.0)
