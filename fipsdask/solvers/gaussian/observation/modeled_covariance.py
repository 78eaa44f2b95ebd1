"""The heavy step of the observation method: HBHᵀ, with the rows sorted by the steps that they see."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from fipsdask.linalg import blas
from fipsdask.linalg.arrays import Buffers, Floats, Ints, ValueOrRef, cut, even_edges, fetch, offsets, spans
from fipsdask.linalg.covariances.structures import CovarianceMatrix, Diagonal
from fipsdask.linalg.sandwich import Panel, Products, SeparableTerm, pack, terms_of
from fipsdask.linalg.tiles import Strips
from fipsdask.model.operators.matrices import Array, BlockMatrix, Matrix
from fipsdask.model.row_pass import RowPass
from fipsdask.runtime.scratch import Scratch, release_pages
from fipsdask.runtime.staging import stream
from fipsdask.solvers.statistics.passes import Pass
from fipsdask.store.arrays import digest
from fipsdask.store.checkpoints import Arrays, Checkpoints

TASKS_PER_SLOT = 4
PANEL_ROWS = 96, 256  # fewer multiply poorly; more widen the window for little gain
WINDOW_SLACK = 1.3  # a panel with enough rows ends where its window would be this much wider than its rows'
PIECE_COLUMNS = 8192  # of a dense H, that are converted and multiplied at once

Panels = list[ValueOrRef[list[Panel | None]]]


@dataclass(frozen=True, eq=False)
class ModeledCovariance:
    """HBHᵀ, the covariance that the prior gives the observations."""

    matrix: Strips
    order: Ints  # the observation in each row

    def to_arrays(self) -> Arrays:
        strips = {f"signal-{k}": strip for k, strip in enumerate(self.matrix.strips)}
        return {**strips, "edges": np.array(self.matrix.edges), "order": self.order}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> ModeledCovariance:
        edges = fetch(arrays["edges"]).tolist()
        return cls(
            Strips(edges, [arrays[f"signal-{k}"] for k in range(len(edges) - 1)]), np.array(fetch(arrays["order"]))
        )


def modeled_covariance(data: Pass, prior: CovarianceMatrix) -> ModeledCovariance:
    """Return HBHᵀ from one pass over H."""
    if not data.inputs.shape[0]:
        return ModeledCovariance(Strips([0], []), np.zeros(0, int))
    with Scratch(data.scratch) as passing:
        terms = passing.call("choose windows", _choose_terms, data.row_pass, prior, passing)
        scans = data.by_shares("scan observations", _scan, terms, passing)
        cells, windows, entries = zip(*(block for scan in scans for block in scan), strict=True)
        forward, seen = BlockMatrix([[cell] for cell in cells]), np.concatenate(windows)
        (m, n), room, held = forward.shape, data.plan.panel * data.plan.panel_height, np.concatenate(entries)
        if isinstance(prior, Diagonal) and data.plan.sizes.is_dense and 2 * held.sum() >= m * n:
            order, edges = np.arange(m), even_edges(m, min(PANEL_ROWS[1], max(room // m, 1)))
            width = min(PIECE_COLUMNS, max(room // edges[1], 1))
            strip = partial(_dense_strip, edges, cells, np.sqrt(prior.variances), width)
        else:
            widths = np.array([0 if term.cells is None else term.cell_count for term in fetch(terms)])
            leading = int((np.maximum(np.diff(seen), 0)[..., 0].sum(axis=0) * widths).argmax())
            order = np.lexsort(seen[:, leading].T[::-1])
            held = held if (held == n).all() and data.plan.sizes.is_dense else 2 * held  # sparse rows have indices
            edges = _panel_edges(seen[order], held[order], widths, leading, room)
            tasks = [(order[rows], seen[order[rows]]) for rows in spans(edges)]
            strip = partial(_strip, edges, passing.map("pack panels", _pack, tasks, forward, terms, passing), terms)
        # Early panels meet more others than late ones, so the panels are dealt out in turn.
        count = len(edges) - 1
        hands = min(TASKS_PER_SLOT * data.plan.resources.slots, count)
        dealt = [range(k, count, hands) for k in range(hands)]
        kept = data.checkpoints_of("signal", digest(order), edges)
        done = passing.map("multiply panels", _strips, dealt, strip, kept, data.scratch)
        strips = [done[k % hands][k // hands] for k in range(count)]
    return ModeledCovariance(Strips(edges, strips), data.inputs.row_pass.order[order])


def _choose_terms(row_pass: RowPass, prior: CovarianceMatrix, scratch: Scratch) -> ValueOrRef[list[SeparableTerm]]:
    _, sample = next(stream(row_pass, slice(row_pass.count // 2, row_pass.count // 2 + 1)))
    return scratch.put(terms_of(prior, sample))


def _scan(
    share: slice, row_pass: RowPass, terms: list[SeparableTerm], scratch: Scratch
) -> list[tuple[Array, Ints, Ints]]:
    """Write each block to scratch, so that any rows of it are cheap. Also return each row's windows and entries."""
    return [
        (
            Array.of(block, lambda block: scratch.put(block, inline_bytes=0)),
            np.stack([term.windows(block) for term in terms], axis=1),
            np.diff(block.values.indptr) if block.is_sparse else np.full(block.height, block.values.shape[1]),
        )
        for _, block in stream(row_pass, share)
    ]


def _panel_edges(seen: Ints, held: Ints, widths: Ints, leading: int, room: int) -> list[int]:
    """Cut sorted rows into panels whose windows stay narrow, and whose arrays hold at most `room` numbers."""
    edges, (fewest, most) = [0], PANEL_ROWS
    while (start := edges[-1]) < len(seen):
        ahead = seen[start : start + most]
        windows = np.maximum.accumulate(ahead[..., 1]) - np.minimum.accumulate(ahead[..., 0])
        counts = np.arange(1, len(ahead) + 1)
        size = np.maximum(counts * np.maximum((windows * widths).max(axis=1), len(seen)), held[start:][:most].cumsum())
        is_narrow = windows[:, leading] <= WINDOW_SLACK * np.maximum.accumulate(np.diff(ahead[:, leading])[:, 0])
        fits = (size <= room) & (is_narrow | (counts <= fewest))
        edges.append(start + max(int(np.append(fits, False).argmin()), 1))
    return edges


def _pack(
    task: tuple[Ints, Ints], forward: Matrix, terms: list[SeparableTerm], scratch: Scratch
) -> ValueOrRef[list[Panel | None]]:
    rows, seen = task
    block = forward.read(rows, {})
    windows = zip(seen[..., 0].min(axis=0).tolist(), seen[..., 1].max(axis=0).tolist(), terms, strict=True)
    return scratch.put([pack(block, term, slice(a, b)) if a < b else None for a, b, term in windows], inline_bytes=0)


def _strips(
    numbers: range, strip: Callable[[int, Buffers], Floats], kept: Checkpoints, scratch: Scratch
) -> list[ValueOrRef[Floats]]:
    buffer = Buffers()
    return [scratch.put(kept.get(str(k), partial(strip, k, buffer))) for k in numbers]


def _strip(edges: list[int], panels: Panels, terms: ValueOrRef[list[SeparableTerm]], k: int, buffer: Buffers) -> Floats:
    """Return the columns of one panel, from the diagonal down."""
    strip = np.zeros((edges[-1] - edges[k], edges[k + 1] - edges[k]))
    for number, (term, own) in enumerate(zip(fetch(terms), fetch(panels[k]), strict=True)):
        if own is None:
            continue
        products = Products(own, term, buffer)
        for held, rows in zip(panels[k:], spans(np.array(edges[k:]) - edges[k]), strict=True):
            if (other := fetch(held)[number]) is not None:
                strip[rows] += products.meet(other)
        release_pages()
    return strip


def _dense_strip(edges: list[int], cells: Sequence[Array], std: Floats, width: int, k: int, buffer: Buffers) -> Floats:
    """Return the same for a dense H and independent elements, `width` elements at a time.

    Few whole rows of a very wide H fit in memory, and products of so few run at the speed of the memory.
    """
    tops, (own, *later) = offsets([cell.shape[0] for cell in cells]), spans(edges[k:])

    def pieces(name: str, rows: slice) -> Iterator[tuple[Floats, Floats]]:
        """Yield some rows over each run of columns, with its stds."""
        used = range(tops.searchsorted(rows.start, "right") - 1, tops.searchsorted(rows.stop))
        blocks = [fetch(cells[j].block) for j in used]
        parts = spans(tops[used.start : used.stop + 1].clip(rows.start, rows.stop) - rows.start)
        for columns in cut(len(std), width):
            out = buffer(name, (rows.stop - rows.start, columns.stop - columns.start))
            for block, part, shift in zip(blocks, parts, rows.start - tops[used], strict=True):
                block.take(slice(part.start + shift, part.stop + shift)).fill(out[part], columns)
            release_pages()
            yield out, std[columns]

    strip = np.zeros((edges[-1] - own.start, own.stop - own.start))
    square, *below = np.split(strip, [rows.start - own.start for rows in later])
    for piece, stds in pieces("own", own):
        piece *= stds
        blas.add_gram(square, piece.T)
    blas.mirror(square)
    for out, rows in zip(below, later, strict=True):
        for (piece, stds), (other, _) in zip(pieces("own", own), pieces("other", rows), strict=True):
            piece *= stds**2
            blas.add_product(out, other, piece.T)
    return strip
