"""The variances of Wx after a group's information UᵀU is added to the posterior's precision, or taken from it.

By Woodbury's identity Ŝ becomes Ŝ ∓ ŜUᵀ(I ± UŜUᵀ)⁻¹UŜ, which needs only products with Ŝ, and so serves every method.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from scipy import linalg

from fipsdask.linalg.arrays import Floats, Ints, ValueOrRef, column_dots, cut, fetch, inverse_order, offsets
from fipsdask.linalg.blocks import Block
from fipsdask.linalg.covariances.structures import CovarianceMatrix
from fipsdask.model.row_pass import RowPass
from fipsdask.posterior.network.information import Information, TooLargeError
from fipsdask.runtime.scratch import Scratch
from fipsdask.solvers.gaussian.protocol import Solution
from fipsdask.solvers.statistics.passes import Pass

# I - UŜUᵀ is a difference. Where the other observations and the prior know less than this share, it has cancelled.
LEAST_SHARE = 1e-8


@dataclass(frozen=True, eq=False)
class Knowledge:
    """The covariance of the state, followed by elements that only new rows see, less VVᵀ for each group so far."""

    solution: Solution
    others: CovarianceMatrix | None = None  # the prior of those elements
    flat: Ints = field(default_factory=lambda: np.zeros(0, int))  # the columns of those that have none
    gained: Sequence[ValueOrRef[Floats]] = ()  # each Vᵀ

    @property
    def size(self) -> int:
        """That of the state alone."""
        return len(self.solution.shift)

    def times(self, panel: Floats) -> Floats:
        out = self.solution.covariance_times(np.array(panel[: self.size], order="C"))
        if self.others is not None:
            out = np.vstack([out, self.others.times(panel[self.size :])])
        for gain in map(fetch, self.gained):
            out -= gain.T @ (gain @ panel)
        return out


@dataclass(frozen=True, eq=False)
class Update:
    """What tasks need to add groups to `beside`, or to take them from it."""

    knowledge: Knowledge
    weights: Block
    beside: np.ndarray  # whether each observation is in the posterior
    panel: int
    room: float

    def root(self, reader: Information, rows: Ints, carried: int) -> Block:
        """Return U, at the posterior's gamma, without what is spent on estimating flat elements of the group's own."""
        root, flat = reader.root(rows, carried), self.knowledge.flat
        if len(seen := np.intersect1d(root.occupied(), flat)):
            columns, root = root.pick(seen), root.packed()
            lengths = np.linalg.norm(columns, axis=0)
            basis = linalg.orth(columns[:, lengths > 0] / lengths[lengths > 0])
            root = Block(root.values - basis @ (basis.T @ root.values), root.columns, root.width)
        return Block(root.values * self.knowledge.solution.gamma**0.5, root.columns, root.width)

    def products(self, roots: Sequence[Block]) -> Iterator[tuple[Floats, Floats]]:
        """Yield UŜUᵀ and UŜWᵀ for each U. Small groups share their products with Ŝ."""
        if not roots:
            return
        if len(roots) > 1:
            spread = self.spread(np.vstack([root.dense() for root in roots]))
            edges, totals = offsets([root.height for root in roots]), self._totals(spread)
            for root, start, stop in zip(roots, edges, edges[1:], strict=False):
                yield root.times(spread[:, start:stop]), totals[start:stop]
            return
        root = roots[0]
        square, totals = np.empty((root.height, root.height)), np.empty((root.height, self.weights.height))
        for some in cut(root.height, self.panel):
            spread = self.spread(root.take(some).dense())
            square[:, some], totals[some] = root.times(spread), self._totals(spread)
        yield square, totals

    def spread(self, rows: Floats) -> Floats:
        return self.knowledge.times(rows.T) if len(rows) else rows.T

    def _totals(self, spread: Floats) -> Floats:
        return self.weights.times(spread[: self.knowledge.size]).T


def changes(data: Pass, update: Update, groups: Sequence[Ints], is_added: bool) -> tuple[Floats, Floats]:
    """Return by how much each group changes each variance, and the squared covariance with what has cancelled.

    Both are group x row of W, and NaN for a group that is too large.
    """
    places = inverse_order(data.inputs.row_pass.order)
    by_place = np.argsort(places[[rows[0] for rows in groups]])
    runs = np.array_split(by_place, min(len(groups), 4 * data.plan.resources.slots))
    stage, tasks = "add candidates" if is_added else "weigh observations", [[groups[g] for g in run] for run in runs]
    found = np.concatenate(data.scratch.map(stage, _changes, tasks, data.row_pass, update, is_added))
    found = found[inverse_order(by_place)]
    return found[:, 0], found[:, 1]


def _changes(groups: Sequence[Ints], row_pass: RowPass, update: Update, is_added: bool) -> Floats:
    out, waiting = np.full((len(groups), 2, update.weights.height), np.nan), dict[int, Block]()
    reader, height = Information(row_pass, update.beside, update.room), 0

    def settle() -> None:
        for g, products in zip(waiting, update.products(list(waiting.values())), strict=True):
            out[g] = _lowered(*products) if is_added else _raised(*products)
        waiting.clear()

    for g, rows in enumerate(groups):
        with suppress(TooLargeError):
            root = update.root(reader, rows, 2 * update.weights.height)
            if height + root.height > update.panel:
                settle()
                height = 0
            waiting[g], height = root, height + root.height
    settle()
    return out


def _halved(square: Floats, right: Floats) -> Floats:
    """Return C⁻¹ right, where CCᵀ = square."""
    return linalg.solve_triangular(np.linalg.cholesky(square), right, lower=True, check_finite=False)


def _lowered(square: Floats, totals: Floats) -> tuple[Floats, Floats]:
    half = _halved(np.eye(len(square)) + square, totals)
    return -column_dots(half, half), np.zeros(totals.shape[1])


def _raised(square: Floats, totals: Floats) -> tuple[Floats, Floats]:
    left = np.eye(len(square)) - (square + square.T) / 2
    try:
        np.linalg.cholesky(left - LEAST_SHARE * np.eye(len(left)))
    except np.linalg.LinAlgError:  # as when a site alone sees its flat offsets, which need not matter to W
        shares, vectors = np.linalg.eigh(left)
        along, is_kept = (vectors.T @ totals) ** 2, shares > LEAST_SHARE
        return (1 / shares[is_kept]) @ along[is_kept], along[~is_kept].sum(axis=0)
    half = _halved(left, totals)
    return column_dots(half, half), np.zeros(totals.shape[1])


def gain(rows: Ints, row_pass: RowPass, update: Update, scratch: Scratch) -> ValueOrRef[Floats] | None:
    """Return Vᵀ, where adding a group lowers Ŝ by VVᵀ, or None if it is too large."""
    reader, width = Information(row_pass, update.beside, update.room), row_pass.matrix.shape[1]
    try:
        root = update.root(reader, rows, 2 * width)
    except TooLargeError:
        return None
    spread = np.empty((width, root.height))
    for some in cut(root.height, update.panel):
        spread[:, some] = update.spread(root.take(some).dense())
    return scratch.put(_halved(np.eye(root.height) + root.times(spread), spread.T))
