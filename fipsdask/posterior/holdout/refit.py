"""Score a group of observations by solving without it, which serves at any size and any weight.

Its log density given the rest, and its chi-squared, are what it adds to the log evidence and to the misfit.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from fipsdask.errors import InputError
from fipsdask.inference.gaussians import GaussianInference, correlated_rows
from fipsdask.linalg.arrays import Floats, Ints, cut
from fipsdask.linalg.conditioning import correlated_with, unexplained
from fipsdask.linalg.covariances import varying
from fipsdask.posterior.holdout.scores import Scores


def refit(whole: GaussianInference, groups: Sequence[Ints]) -> Iterator[Scores | InputError]:
    """Yield the scores of each group of rows, or the error that says why the rest give no posterior."""
    codes = correlated_rows(whole.data.inputs.row_pass)
    for rows, rest in zip(groups, whole.without_each(groups), strict=True):
        try:
            shift = rest.shift
        except InputError as error:
            yield error
            continue
        after, before = whole.log_evidence, rest.log_evidence
        chi2, errors = whole.misfit_over(rest.components) - rest.misfit, _errors(whole, rest, shift, rows, codes)
        yield from Scores.of(errors, [len(rows)], after.value - before.value, chi2, np.hypot(after.error, before.error))


def _errors(whole: GaussianInference, rest: GaussianInference, shift: Floats, rows: Ints, codes: Ints) -> Floats:
    """Return the observed values less their prediction, which correlated errors of the rest inform too."""
    inputs, around = whole.data.inputs, correlated_with(rows, codes)
    near, noise = whole.data.on_rows(around), inputs.obs_cov.matrix
    if len(around) > len(rows) and varying.keys_of(noise):
        nodes, weights, shifts = rest.components.nodes, rest.components.weights, rest.shifts
    else:  # the errors are linear in the state alone, so its mean serves
        nodes, weights, shifts = np.ones((1, len(inputs.parameters))), np.ones(1), shift[None]
    groups, is_held, total = codes[around], np.isin(around, rows), np.zeros(len(rows))
    for some in cut(len(nodes), near.plan.panel):
        residuals = near.inputs.obs.values - near.forward_times((inputs.prior.values + shifts[some]).T).T
        for numbers, weight, own in zip(nodes[some], weights[some], residuals, strict=True):
            fixed = varying.at(noise, inputs.parameters.values(numbers))
            total += weight * near.scratch.call("condition errors", unexplained, fixed, around, groups, is_held, own)
    return total
