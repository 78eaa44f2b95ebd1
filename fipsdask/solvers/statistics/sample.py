"""A bounded sample of the rows of H, from which a fit can be shown without another pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fipsdask.linalg.arrays import Floats, Ints, ValueOrRef, as_indices, fetch
from fipsdask.linalg.blocks import Block, stack_rows
from fipsdask.model.row_pass import RowPass
from fipsdask.runtime.scratch import Scratch
from fipsdask.runtime.staging import stream

MOST_ROWS = 20_000
MOST_ENTRIES = 2**22
GOLDEN = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class RowSample:
    places: Ints  # among the rows of a pass
    ranks: Floats  # a row is in every sample whose share exceeds its rank
    pieces: Sequence[ValueOrRef[Block]]  # the rows, which are read and stacked only if someone asks for them

    @classmethod
    def join(cls, parts: Sequence[RowSample], width: int) -> RowSample:
        if not (parts := [part for part in parts if len(part.places)]):
            return cls(np.zeros(0, int), np.zeros(0), [Block.zeros(0, width)])
        places, ranks = (np.concatenate([getattr(part, name) for part in parts]) for name in ("places", "ranks"))
        return cls(places, ranks, [piece for part in parts for piece in part.pieces])

    @property
    def block(self) -> Block:
        return stack_rows([fetch(piece) for piece in self.pieces])

    def kept_in(self, scratch: Scratch) -> RowSample:
        """Return it with its rows in a file, so that they need not travel to the client."""
        return replace(self, pieces=[scratch.put(self.block)])

    def take(self, which: Ints) -> RowSample:
        """Return a copy of some rows."""
        return RowSample(self.places[which], self.ranks[which], [self.block.take(which)])

    def thinned(self, share: float) -> RowSample:
        return self.take(np.flatnonzero(self.ranks < share))


def share_of(row_pass: RowPass) -> float:
    """Return the share of the rows that the sample holds."""
    return min(1.0, MOST_ROWS / max(len(row_pass.order), 1), MOST_ENTRIES / max(row_pass.matrix.weight.entries, 1))


def pick(rows: slice, block: Block, share: float) -> RowSample:
    """Return rows that spread evenly over any run of rows, and over every k-th of them."""
    return RowSample(as_indices(rows), as_indices(rows) * GOLDEN % 1, [block]).thinned(share)


def pick_all(blocks: slice, row_pass: RowPass, share: float) -> RowSample:
    return RowSample.join(
        [pick(rows, block, share) for rows, block in stream(row_pass, blocks)], row_pass.matrix.shape[1]
    )
