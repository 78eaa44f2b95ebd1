"""A bounded sample of the rows of H, from which a fit can be shown without another pass."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fipsdask.linalg.arrays import Floats, Ints, as_run
from fipsdask.linalg.blocks import Block, stack_rows
from fipsdask.model.sweep import Sweep
from fipsdask.runtime.staging import stream

MOST_ROWS = 20_000
MOST_ENTRIES = 2**22
GOLDEN = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Picked:
    places: Ints  # among the rows of a sweep
    block: Block

    @classmethod
    def join(cls, parts: Sequence["Picked"], width: int) -> "Picked":
        if not (parts := [part for part in parts if len(part.places)]):
            return cls(np.zeros(0, int), Block.zeros(0, width))
        return cls(np.concatenate([part.places for part in parts]), stack_rows([part.block for part in parts]))

    def take(self, which: Ints) -> "Picked":
        return Picked(self.places[which], self.block.take(as_run(which)))


def share_of(sweep: Sweep) -> float:
    """Return the share of the rows that the sample holds."""
    return min(1.0, MOST_ROWS / max(len(sweep.order), 1), MOST_ENTRIES / max(sweep.matrix.weight.entries, 1))


def ranks(places: Ints) -> Floats:
    """Return numbers in [0, 1) that spread evenly over any run of rows, and over every k-th of them."""
    return places * GOLDEN % 1


def pick(rows: slice, block: Block, share: float) -> Picked:
    """Return a copy of the sampled rows of a block."""
    own = np.flatnonzero(ranks(np.arange(rows.start, rows.stop)) < share)
    return Picked(own + rows.start, block.take(own))


def pick_all(blocks: slice, sweep: Sweep, share: float) -> Picked:
    return Picked.join([pick(rows, block, share) for rows, block in stream(sweep, blocks)], sweep.matrix.shape[1])
