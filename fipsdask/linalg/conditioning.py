"""What the errors of some observations say of the others', one group of correlated rows at a time."""

from collections.abc import Iterator

import numpy as np

from fipsdask.linalg.arrays import Floats, Ints, combine, members
from fipsdask.linalg.covariances.composites import submatrix
from fipsdask.linalg.covariances.structures import CovarianceMatrix, stacks


def correlated_with(rows: Ints, groups: Ints) -> Ints:
    """Return, ascending, the rows that share a group with any of `rows`, these included."""
    return np.flatnonzero(np.isin(groups, groups[rows]))


def precision_columns(covariance: CovarianceMatrix, rows: Ints, groups: Ints) -> Iterator[tuple[Ints, Floats]]:
    """Yield the columns `rows` of R⁻¹ in pieces: some rows, and their entries. All other rows are zero."""
    around = correlated_with(rows, groups)
    for stack in stacks(combine([groups[around]])[0]):
        own = around[stack]
        columns = _solve(covariance, own, (own[..., None] == rows).astype(float))
        yield own.ravel(), columns.reshape(own.size, len(rows))


def precision_times(covariance: CovarianceMatrix, rows: Ints, groups: Ints | None, panel: Floats) -> Floats:
    """Return R[rows, rows]⁻¹ @ panel. `groups` number the rows from zero, or are None where R is diagonal."""
    if groups is None:
        return panel / covariance.diagonal()[rows, None]
    out = np.empty(panel.shape)
    for stack in stacks(groups):
        out[stack] = _solve(covariance, rows[stack], panel[stack])
    return out


def unexplained(covariance: CovarianceMatrix, rows: Ints, groups: Ints, is_held: np.ndarray, errors: Floats) -> Floats:
    """Return e_h - R_hr R_rr⁻¹ e_r: the errors of the held rows, less what those of the rest predict of them."""
    out = errors.copy()
    split = np.flatnonzero(np.isin(groups, groups[~is_held]))
    for some in members(groups[split]):
        own = split[some]
        held, rest = own[is_held[own]], own[~is_held[own]]
        gain = np.zeros((len(own), 1))
        gain[~is_held[own]] = _solve(covariance, rows[rest][None], errors[None, rest, None])[0]
        out[held] -= submatrix(covariance, rows[own]).times(gain)[is_held[own], 0]
    return out[is_held]


def _solve(covariance: CovarianceMatrix, stack: Ints, panels: Floats) -> Floats:
    """Return R[rows, rows]⁻¹ @ panel for each of a stack of groups. Columns of zeros cost nothing."""
    out, filled = np.zeros(panels.shape), np.flatnonzero(panels.any(axis=(0, 1)))
    if len(stack) == 1 and (chain := covariance.long_chain(stack[0])):
        out[0][:, filled] = chain.solve(panels[0][:, filled])
    else:
        out[..., filled] = np.linalg.solve(covariance.entries(stack, stack), panels[..., filled])
    return out
