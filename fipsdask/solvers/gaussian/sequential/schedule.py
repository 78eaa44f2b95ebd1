"""The order of the work. A window is a step, or several small ones, with the rows that see nothing later.

Its front is the variables that are born and not yet eliminated. A span is the windows of one task and one checkpoint.
Nothing here depends on the cluster, and a longer record leaves the earlier windows and spans as they were.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fipsdask.linalg.arrays import Floats, Ints, ValueOrRef, offsets, spans
from fipsdask.linalg.covariances.structures import CovarianceMatrix
from fipsdask.solvers.gaussian.sequential.noise import Pieces
from fipsdask.solvers.gaussian.sequential.terms import Clock, Term
from fipsdask.solvers.gaussian.sequential.variables import Variables

WINDOW_VARIABLES = 64  # for fewer, Python's overhead exceeds the arithmetic. Changing it changes the draws
SPAN_BYTES = 2**26


@dataclass(frozen=True, eq=False)
class Front:
    window: int
    variables: Ints  # in the order in which they are eliminated
    count: int  # of those that this window eliminates
    carried: Ints  # the positions of those that the window before has left

    @property
    def eliminated(self) -> Ints:
        return self.variables[: self.count]

    @property
    def left(self) -> Ints:
        return self.variables[self.count :]

    def locate(self, variables: Ints) -> Ints:
        """Return the positions of some of its variables."""
        low = self.variables.min() if len(self.variables) else 0
        places = np.empty(self.variables.max(initial=0) - low + 1, np.int32)  # only the pages in use are touched
        places[self.variables - low] = np.arange(len(self.variables))
        return places[variables - low]


@dataclass(frozen=True, eq=False)
class Schedule:
    variables: Variables
    pieces: Pieces
    order: Ints  # the observations, by window and piece
    row_edges: Ints  # where each window begins in that order
    sizes: Ints  # of each window's front
    counts: Ints  # of the variables that each eliminates
    spans: Sequence[slice]
    members: Sequence[Ints]  # the variables of each span's fronts, in the order in which they are eliminated
    element_windows: Ints

    @classmethod
    def of(
        cls,
        terms: Sequence[Term],
        roots: Mapping[int, ValueOrRef[Floats]],
        clock: Clock,
        reach: Floats,
        noise: CovarianceMatrix,
    ) -> Schedule:
        born = np.zeros(len(clock.times), np.int64)
        for term in terms:
            born[term.first] += term.widths
        windows = np.unique(offsets(born)[:-1] // WINDOW_VARIABLES, return_inverse=True)[1]
        ticks, count = np.searchsorted(clock.times, reach), int(windows[-1]) + 1
        # A row that sees no time could go anywhere. With the row before it, it is at the end if it is new.
        timed = np.maximum.accumulate(np.arange(len(ticks)) * (ticks[:, -1] > 0))
        pieces = Pieces.of(noise, windows[ticks[timed, -1]], ticks[:, -1] > 0)
        variables = Variables.of(terms, roots, clock, windows, ticks[:, :-1], pieces)

        heights, births, counts = (
            np.bincount(each, minlength=count) for each in (pieces.windows, variables.births, variables.deaths)
        )
        sizes = np.cumsum(births) - offsets(counts)[:-1]
        span_of = offsets(8 * sizes * (counts + heights))[:-1] // SPAN_BYTES
        runs = spans([*np.unique(span_of, return_index=True)[1], count])
        order, members = np.lexsort([pieces.codes, pieces.windows]), _members(variables, runs, offsets(births))
        return cls(variables, pieces, order, offsets(heights), sizes, counts, runs, members, windows[clock.ticks])

    def rows(self, span: int) -> Ints:
        windows = self.spans[span]
        return self.order[self.row_edges[windows.start] : self.row_edges[windows.stop]]

    def span_of(self, window: int) -> int:
        return int(np.searchsorted([windows.stop for windows in self.spans], window, "right"))

    def fronts(self, span: int) -> Iterator[Front]:
        members, windows = self.members[span], self.spans[span]
        births, start = self.variables.births[members], 0
        for window in range(windows.start, windows.stop):
            own = start + np.flatnonzero(births[start:] <= window)
            yield Front(window, members[own], int(self.counts[window]), np.flatnonzero(births[own] < window))
            start += int(self.counts[window])


def _members(variables: Variables, runs: Sequence[slice], birth_edges: Ints) -> list[Ints]:
    found: list[Ints] = []
    alive = np.zeros(0, np.int64)
    for windows in runs:
        born = np.arange(birth_edges[windows.start], birth_edges[windows.stop])
        alive = np.concatenate([alive[variables.deaths[alive] >= windows.start], born])
        # Of those that last to the end the older come later, as they will in a longer record.
        alive = alive[np.lexsort([-variables.births[alive], variables.deaths[alive]])]
        found.append(alive)
    return found
