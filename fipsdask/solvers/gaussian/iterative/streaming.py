"""Products with HᵀR⁻¹H for an H that is stored, from passes over its rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fipsdask.linalg.arrays import Floats, Ints, ValueOrRef, as_run, fetch
from fipsdask.linalg.blocks import Block, stack_rows
from fipsdask.linalg.covariances.structures import Diagonal
from fipsdask.linalg.locality import middle_columns
from fipsdask.linalg.sampling import RandomStreams
from fipsdask.model.operators.matrices import MatrixSize
from fipsdask.model.row_pass import Checked, RowPass
from fipsdask.runtime.scratch import Scratch
from fipsdask.runtime.staging import stream, stream_whitened
from fipsdask.solvers.statistics.passes import Pass


@dataclass(frozen=True, eq=False)
class Streamed:
    """The observations of a stored H, within one task."""

    row_pass: ValueOrRef[RowPass]  # with independent errors

    def gram_times(self, panel: Floats) -> Floats:
        return gram_times(None, fetch(self.row_pass), panel)

    def pulled_back(self, noise: RandomStreams) -> Floats:
        row_pass = fetch(self.row_pass)
        errors, out = noise.normal("errors", len(row_pass.values)), np.zeros((row_pass.matrix.shape[1], noise.count))
        for part in stream_whitened(row_pass):
            part.block.add_transposed_times(out, part.weights[:, None] * errors[part.rows])
        return out


def whitened(data: Pass) -> tuple[Pass, float]:
    """Return a pass that is cheap to repeat, and log det R. Blocks not stored in that form are copied to scratch."""
    given = data.inputs.row_pass
    if not given.count or data.plan.sizes.is_ready_to_iterate:
        return data, float(np.log(given.noise.diagonal()).sum())
    shares = data.by_shares("whiten observations", _whiten, data.scratch)
    blocks, rows, weights, values, log_dets = zip(*(block for share in shares for block in share), strict=True)
    order, weight = np.concatenate(rows), np.concatenate(weights)
    back = np.argsort(order)
    matrix = _OnScratch(blocks, given.edges, given.matrix.shape[1], given.matrix.weight)
    row_pass = RowPass(
        matrix, order, given.edges, (np.concatenate(values) / weight)[back], Diagonal(weight[back] ** -2), None
    )
    return replace(data, ready=data.scratch.share(row_pass)), sum(log_dets)


class _OnScratch(Checked):
    def __init__(self, blocks: Sequence[ValueOrRef[Block]], edges: Ints, width: int, weight: MatrixSize) -> None:
        self._blocks, self._edges, self._width, self._weight = blocks, edges, width, weight

    @property
    def bands(self) -> Ints:
        return self._edges

    @property
    def shape(self) -> tuple[int, int]:
        return int(self._edges[-1]), self._width

    @property
    def weight(self) -> MatrixSize:
        return self._weight

    def load_band(self, band: int) -> Block:
        return fetch(self._blocks[band])


def _whiten(
    share: slice, row_pass: RowPass, scratch: Scratch
) -> list[tuple[ValueOrRef[Block], Ints, Floats, Floats, float]]:
    written = []
    for rows, block in stream(row_pass, share):
        parts = list(row_pass.whiten(rows, block))
        white = stack_rows([part.block for part in parts]).compact()
        order = as_run(np.argsort(middle_columns(white.values))) if white.is_sparse else slice(0, white.height)
        own, weights, values = (
            np.concatenate([getattr(p, name) for p in parts])[order] for name in ("rows", "weights", "values")
        )
        written.append((scratch.put(white.take(order)), own, weights, values, sum(part.log_det for part in parts)))
    return written


def gram_times(share: slice | None, row_pass: RowPass, panel: Floats) -> Floats:
    """Return HᵀR⁻¹H @ panel over a share of the rows, or all."""
    out, panel = np.zeros(panel.shape), np.ascontiguousarray(panel)
    for part in stream_whitened(row_pass, share):
        seen = part.block.times(panel)
        seen *= part.weights[:, None] ** 2
        part.block.add_transposed_times(out, seen)
    return out


def gradient(share: slice, row_pass: RowPass, state: Floats) -> Floats:
    out = np.zeros(len(state))
    for part in stream_whitened(row_pass, share):
        part.block.add_transposed_times(out, part.weights * part.residuals(state))
    return out[:, None]
