"""What the errors of some observations say of the others', one group of correlated rows at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from fipsdask.linalg.arrays import Floats, Ints, combine, inverse_order, members, offsets
from fipsdask.linalg.covariances.composites import submatrix
from fipsdask.linalg.covariances.markov import LONG_CHAIN, Chain
from fipsdask.linalg.covariances.structures import CovarianceMatrix, stacks

FORGOTTEN = 45.0  # e-foldings, after which a row's influence is 3e-20 of what it was: far below rounding


@dataclass(frozen=True, eq=False)
class Reach:
    """The rows at which each column of R⁻¹ is above rounding: a window of a long chain, or else the whole group."""

    order: Ints  # the rows, group after group, and in a chain by their places
    starts: Ints  # each row's window in that order
    stops: Ints

    @classmethod
    def of(cls, covariances: Iterable[CovarianceMatrix], groups: Ints) -> Reach:
        """Return windows that serve for each of some covariances, which differ only in their Unknowns."""
        order, edges = np.argsort(groups, kind="stable"), offsets(np.bincount(groups))
        starts, stops = edges[groups[order]], edges[groups[order] + 1]
        long = [slice(edges[k], edges[k + 1]) for k in np.flatnonzero(np.diff(edges) > LONG_CHAIN)]
        rates = np.full(len(groups), 2 * FORGOTTEN)
        for covariance in covariances if long else ():
            for own in long:
                if (chain := covariance.chain(order[own])) is None:
                    rates[own] = 0.0
                else:
                    along = np.argsort(chain.places, kind="stable")
                    order[own], rates[own] = order[own][along], np.minimum(rates[own], _forgetting(chain, along))
        for own in long:
            depths = np.cumsum(rates[own])
            starts[own] = own.start + np.searchsorted(depths, depths - rates[own] - FORGOTTEN)
            stops[own] = np.minimum(own.start + np.searchsorted(depths, depths + FORGOTTEN) + 1, own.stop)
        back = inverse_order(order)
        return cls(order, starts[back], stops[back])

    def around(self, rows: Ints) -> Ints:
        """Return, ascending, the rows in the window of any of `rows`, these included."""
        ranked = rows[np.argsort(self.starts[rows])]
        stops = np.maximum.accumulate(self.stops[ranked])
        starts = np.maximum(self.starts[ranked], np.append(0, stops[:-1]))
        edges = offsets(stops - starts)
        return np.sort(self.order[np.arange(edges[-1]) + np.repeat(starts - edges[:-1], stops - starts)])


def _forgetting(chain: Chain, along: Ints) -> Floats:
    """Return the e-foldings by which the Kalman filter forgets earlier rows, on its way to and through each row."""
    kept = np.maximum(chain.nugget / chain.pivots, np.finfo(float).tiny)[along]
    return np.diff(chain.places[along], prepend=chain.places.min()) - np.log(kept)


def correlated_with(rows: Ints, groups: Ints) -> Ints:
    """Return, ascending, the rows that share a group with any of `rows`, these included."""
    return np.flatnonzero(np.isin(groups, groups[rows]))


def precision_columns(
    covariance: CovarianceMatrix, rows: Ints, around: Ints, groups: Ints
) -> Iterator[tuple[Ints, Floats]]:
    """Yield the columns `rows` of R⁻¹ in pieces: some of the rows `around` them, and their entries."""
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
