"""Sweeps through the factor C, which each hold one span of it at a time."""

from collections.abc import Iterable, Iterator

import numpy as np

from fipsdask.linalg import blas
from fipsdask.linalg.arrays import Floats, Ints, Sparse, column_dots, cut
from fipsdask.runtime.places import Store
from fipsdask.solvers.gaussian.sequential.assembly import PANEL_ENTRIES, dense_over
from fipsdask.solvers.gaussian.sequential.checkpoints import load_latest, replace_latest
from fipsdask.solvers.gaussian.sequential.elimination import PROBES, by_window, prior_links
from fipsdask.solvers.gaussian.sequential.factor import Factor
from fipsdask.solvers.gaussian.sequential.schedule import Front

SETTLED = 1e-12  # a change that is this small, beside a variable's value and its std, is rounding
FADED = 1e-26  # of a variance. Even the most growth that is accepted leaves that below rounding


def _forwards(factor: Factor, first: int) -> Iterator[tuple[Front, Floats, Floats]]:
    """Yield each front from a span on, with the square and the rest of its columns of C."""
    for span in range(first, len(factor.keys)):
        for front, block in by_window(factor.schedule, span, factor.array(span, "columns")):
            yield front, block[: front.count], block[front.count :]


def _backwards(factor: Factor, spans: Iterable[int]) -> Iterator[tuple[Front, Floats, Floats]]:
    for span in reversed(list(spans)):
        for front, block in reversed(list(by_window(factor.schedule, span, factor.array(span, "columns")))):
            yield front, block[: front.count], block[front.count :]


def solve_forwards(factor: Factor, panel: Floats) -> Floats:
    """Set panel = C⁻¹ panel, and return it. The spans before its first entry are not read."""
    deaths = factor.schedule.variables.deaths[panel.any(axis=1)]
    for front, pivot, below in _forwards(factor, factor.schedule.span_of(int(deaths.min()))) if len(deaths) else []:
        own = np.ascontiguousarray(panel[front.eliminated])
        blas.solve_lower(pivot, own)
        panel[front.eliminated] = own
        panel[front.left] -= below @ own
    return panel


def solve_backwards(factor: Factor, panel: Floats, spans: Iterable[int] | None = None) -> Floats:
    """Set panel = C⁻ᵀ panel, or take that through some spans, and return it."""
    for front, pivot, below in _backwards(factor, range(len(factor.keys)) if spans is None else spans):
        own = np.ascontiguousarray(panel[front.eliminated] - below.T @ panel[front.left])
        blas.solve_lower(pivot, own, transposed=True)
        panel[front.eliminated] = own
    return panel


def substitute(factor: Factor, folder: Store | None) -> Floats:
    """Return three rows: each variable's mean, P's diagonal, and the squares of the probes scaled by that.

    The earlier spans depend on the later ones only through the front between them. So from the first front whose
    means are still those that an earlier solve has left in `folder`, all of that solve's results hold.
    """
    schedule, size = factor.schedule, len(factor.schedule.variables)
    about, earlier = (folder and load_latest(folder)) or ({"keys": []}, {})
    found, solved, keys = np.zeros((3, size)), np.zeros((size, 1 + PROBES)), set(about["keys"])
    for span in reversed(range(len(factor.keys))):
        windows = schedule.spans[span]
        own, left = np.split(schedule.members[span], [schedule.counts[windows].sum()])
        if factor.keys[span] in keys and _is_settled(found[:, left], earlier["found"][0, left]):
            done = np.flatnonzero(schedule.variables.deaths < windows.stop)
            found[:, done] = earlier["found"][:, done]
            break
        halves = factor.array(span, "halves")
        solved[own] = halves[:, :-1]
        solve_backwards(factor, solved, [span])
        found[:, own] = solved[own, 0], halves[:, -1], halves[:, -1] * (solved[own, 1:] ** 2).sum(axis=1)
    if folder is not None:
        replace_latest(folder, {"found": found}, {"keys": list(factor.keys)})
    return found


def _is_settled(found: Floats, earlier: Floats) -> bool:
    means, diagonal, _ = found
    return bool((np.abs(means - earlier) <= SETTLED * (np.abs(means) + diagonal**-0.5)).all())


def spreads_forwards(factor: Factor, weights: Sparse, diagonal: Floats) -> Floats:
    """Return the variance of each row of weights @ L u. A row is swept from its first step until its effect fades."""
    variables, by_variable = factor.schedule.variables, weights.T.tocsr()
    deaths, starts = variables.deaths[weights.indices], weights.indptr[:-1]
    first, last = np.minimum.reduceat(deaths, starts), np.maximum.reduceat(deaths, starts)
    total, is_faded = np.zeros(len(first)), np.zeros(len(first), bool)
    swept: Ints = np.zeros(0, np.int64)
    carried: Floats = np.zeros((1, 0))
    for front, pivot, below in _forwards(factor, factor.schedule.span_of(first.min())):
        swept = np.append(swept, np.flatnonzero(first == front.window))
        work = np.zeros((len(front.variables), len(swept)))
        work[front.carried, : carried.shape[1]] = carried
        own, carried = work[: front.count], work[front.count :]
        if (front.window <= last[swept]).any():
            entering = by_variable[front.eliminated].toarray().T
            own += variables.mix(entering[swept], front.eliminated).T
        blas.solve_lower(pivot, own)
        blas.add_product(carried, below, own, factor=-1.0)
        total[swept] += column_dots(own, own)
        to_come = (1 / diagonal[front.left]) @ carried**2
        is_faded[swept] = (front.window >= last[swept]) & (to_come <= FADED * total[swept])
        if is_faded.all():
            break
        carried, swept = carried[:, ~is_faded[swept]], swept[~is_faded[swept]]
    return total


def spreads_backwards(factor: Factor, weights: Sparse, windows: Ints) -> tuple[Floats, float]:
    """Return the variance of each row of weights @ L u, and the degrees of freedom, by selected inversion.

    That gives P⁻¹ within each front. So each row must lie within the front of its window.
    """
    variables, order = factor.schedule.variables, np.argsort(windows, kind="stable")
    edges = np.searchsorted(windows[order], np.arange(len(factor.schedule.sizes) + 1))
    found, dofs = np.zeros(len(windows)), 0.0
    later: Floats = np.zeros((0, 0))
    for front, pivot, below in _backwards(factor, range(len(factor.keys))):
        covariance = _front_covariance(pivot, below, later)
        rows = order[edges[front.window] : edges[front.window + 1]]
        for some in cut(len(rows), PANEL_ENTRIES // max(len(covariance), 1)):
            panel = variables.mix(dense_over(front, weights[rows[some]]), front.variables)
            seen = np.flatnonzero(panel.any(axis=0))
            panel = panel[:, seen]
            found[rows[some]] = column_dots(panel.T, _square(covariance, seen) @ panel.T)

        # tr A = tr(I - QP⁻¹) over the terms' variables, whose prior precision is Q.
        own, parents, decays, precisions = prior_links(front, variables)
        noise = covariance[own, own] - 2 * decays * covariance[own, parents] + decays**2 * covariance[parents, parents]
        dofs += float((1 - precisions * noise)[variables.owners[front.variables[own]] >= 0].sum())
        later = _square(covariance, front.carried)
    return found, dofs


def _front_covariance(pivot: Floats, below: Floats, later: Floats) -> Floats:
    """Return P⁻¹ within a front, from its part for the variables that are eliminated later."""
    count, inverse = len(pivot), np.eye(len(pivot))
    blas.solve_lower(pivot, inverse)
    gain, out = below @ inverse, np.empty((count + len(later), count + len(later)))
    out[count:, count:] = later
    blas.add_product(out[count:, :count], later, gain, factor=-1.0, keep=0.0)
    out[:count, count:] = out[count:, :count].T
    out[:count, :count] = inverse.T @ inverse - gain.T @ out[count:, :count]
    return out


def _square(matrix: Floats, places: Ints) -> Floats:
    """Return some ascending rows and the same columns, without a copy if they are neighbours."""
    if len(places) and places[-1] - places[0] == len(places) - 1:
        return matrix[places[0] : places[-1] + 1, places[0] : places[-1] + 1]
    return matrix[np.ix_(places, places)]
