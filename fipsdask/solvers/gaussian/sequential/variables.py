"""The variables u that are solved for: the cells of each term's steps, made independent, and the errors' links.

The state is x0 + G L u, where L applies a term's root to each of its steps, and G gives each element its stds.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from fipsdask.linalg.arrays import Floats, Ints, Positions, Sparse, ValueOrRef, as_run, fetch, inverse_order, offsets
from fipsdask.solvers.gaussian.sequential.noise import Pieces
from fipsdask.solvers.gaussian.sequential.terms import Clock, Term


@dataclass(frozen=True, eq=False)
class Variables:
    """They are numbered by birth, so that a longer record leaves the numbers of the earlier ones as they were.

    A priori each is `decay` times its parent, plus noise of the precision `weight`.
    """

    births: Ints  # the first window that needs each
    deaths: Ints  # the last
    owners: Ints  # its term, or -1 for a link
    parents: Ints  # the same cell in the step before, or itself if it does not depend on that
    decays: Floats
    weights: Floats  # zero if it is flat or a link
    links: Ints  # the variable of each link
    placement: Sparse  # G
    roots: Mapping[int, ValueOrRef[Floats]]  # of the terms whose cells are correlated

    @classmethod
    def of(
        cls,
        terms: Sequence[Term],
        roots: Mapping[int, ValueOrRef[Floats]],
        clock: Clock,
        windows: Ints,
        oldest: Ints,
        pieces: Pieces,
    ) -> Variables:
        """`windows` has each tick's window, and `oldest` the first tick that each row sees in each block."""
        count = len(pieces.link_places)
        births = np.concatenate([*(windows[term.first] for term in terms), pieces.link_windows[:, 0]])
        deaths = [_deaths(term, clock, windows, oldest, pieces.windows) for term in terms]
        widths = np.concatenate([*(term.widths for term in terms), np.ones(count, np.int64)])
        gaps = np.concatenate([*(term.gaps for term in terms), np.full(count, np.inf)])
        counts = [len(term.widths) for term in terms]
        owners = np.repeat([*range(len(terms)), -1], [*counts, count])
        is_proper = np.array([*(not term.is_flat for term in terms), False])[owners]

        # So far there is an entry for each step and link. Each now becomes a run of variables.
        order = np.argsort(births, kind="stable")
        starts, edges = offsets(widths[order])[inverse_order(order)], offsets(counts)
        size, decays = int(widths.sum()), np.exp(-gaps)
        back = np.where(decays > 0, starts - np.roll(starts, 1), 0)

        def spread(values: np.ndarray) -> np.ndarray:
            return np.repeat(values[order], widths[order])

        nothing = np.zeros(0, np.int64)
        elements = np.concatenate([nothing, *(term.elements for term in terms)])
        columns = [starts[edge + term.steps] + term.cells for edge, term in zip(edges, terms, strict=False)]
        stds = np.concatenate([np.zeros(0), *(term.std for term in terms)])
        index = sparse.get_index_dtype(maxval=max(size, len(stds), len(clock.ticks)))
        places = elements.astype(index), np.concatenate([nothing, *columns]).astype(index)
        return cls(
            births=spread(births),
            deaths=spread(np.concatenate([*deaths, pieces.link_windows[:, 1]])),
            owners=spread(owners),
            parents=np.arange(size) - spread(back),
            decays=spread(decays),
            weights=spread(is_proper / -np.expm1(-2 * gaps)),
            links=starts[edges[-1] :],
            placement=sparse.csr_array((stds, places), (len(clock.ticks), size)),
            roots=roots,
        )

    def __len__(self) -> int:
        return len(self.births)

    def mix(self, rows: Floats, which: Positions, transposed: bool = False) -> Floats:
        """Set rows = rows @ L, or rows @ Lᵀ, and return them. Their columns are the whole steps `which`."""
        owners = self.owners[which]
        for owner, held in self.roots.items():
            own, root = as_run(np.flatnonzero(owners == owner)), fetch(held)
            part = rows[:, own]
            rows[:, own] = (part.reshape(-1, len(root)) @ (root.T if transposed else root)).reshape(part.shape)
        return rows

    def to_state(self, panel: Floats) -> Floats:
        """Return G L panel. The panel is overwritten."""
        return np.asarray(self.placement @ self.mix(panel.T, slice(None), transposed=True).T)

    def from_state(self, panel: Floats) -> Floats:
        """Return LᵀGᵀ panel."""
        return self.mix((self.placement.T @ panel).T, slice(None)).T

    def prior_misfit(self, values: Floats) -> float:
        return float(self.weights @ (values - self.decays * values[self.parents]) ** 2)


def _deaths(term: Term, clock: Clock, windows: Ints, oldest: Ints, row_windows: Ints) -> Ints:
    """Return the last window that needs each step: for its own elements, for a row of H, or for the next step."""
    seen = np.zeros(len(term.last) + 1, np.int64)
    for column, own in zip(oldest.T, clock.blocks.values(), strict=True):
        if term.elements[0] < own.stop and own.start <= term.elements[-1]:
            np.maximum.at(seen, np.searchsorted(term.last, column), row_windows)
    deaths = np.maximum(np.maximum.accumulate(seen[:-1]), windows[term.last])
    followed = np.flatnonzero(np.isfinite(term.gaps)) - 1
    deaths[followed] = np.maximum(deaths[followed], windows[term.first[followed + 1]])
    deaths[term.first == 0] = windows[-1]  # any row may see an element without a time
    return deaths
