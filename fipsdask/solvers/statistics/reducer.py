"""One task of the state method's pass over H."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fipsdask.linalg.arrays import Buffers, Floats, Ints
from fipsdask.linalg.blocks import Block
from fipsdask.linalg.gram import Gram
from fipsdask.linalg.tiles import Symmetric, Tile
from fipsdask.linalg.whitening import Whitened
from fipsdask.model.row_pass import RowPass
from fipsdask.runtime.staging import stream
from fipsdask.solvers.statistics.sample import RowSample, pick
from fipsdask.solvers.statistics.values import Statistics

STAGE = "reduce observations"

Piece = tuple[Ints, Sequence[Tile]]
"""Some blocks of rows, and a patch of the tiles."""


@dataclass(frozen=True, eq=False)
class Reduction:
    """What all the tasks of a pass agree on."""

    reference: Floats
    edges: list[int]
    batch_entries: int
    classes: Ints | None
    count: int  # of classes
    share: float  # of the rows to sample

    @property
    def nothing(self) -> Statistics:
        return Statistics.zeros(self.count, self.edges, self.reference)


class Reducer:
    """Adds blocks of rows to a patch of the tiles. The patch with the first tile also sums the vectors."""

    def __init__(self, patch: Sequence[Tile], row_pass: RowPass, setting: Reduction) -> None:
        buffer, self._sweep, self._setting, self._is_first = Buffers(), row_pass, setting, (0, 0) in patch
        self._grams = [Gram(setting.edges, patch, setting.batch_entries, buffer) for _ in range(setting.count)]
        self._gradients, self._sums = np.zeros((setting.count, len(setting.reference))), np.zeros((setting.count, 2))
        self._picked: list[RowSample] = []

    def add(self, blocks: Ints) -> Iterator[int]:
        """Add some blocks, which are in ascending order, and yield the count done after each."""
        runs = np.split(blocks, np.flatnonzero(np.diff(blocks) > 1) + 1)
        read = (item for run in runs for item in stream(self._sweep, slice(int(run[0]), int(run[-1]) + 1)))
        for done, (rows, block) in enumerate(read, 1):
            for whole in self._sweep.whiten(rows, block):
                for k, part in whole.by_class(self._setting.classes):
                    self._add(k, part)
            if self._is_first:
                self._picked.append(pick(rows, block, self._setting.share))
            yield done

    def of(self, blocks: Ints) -> Statistics:
        """Add some blocks, and return the sums."""
        for _ in self.add(blocks):
            pass
        return self.so_far()

    def _add(self, k: int, part: Whitened) -> None:
        def add_vectors(rows: slice, block: Block, weights: Floats) -> None:
            residuals = part.values[rows] - weights * block.times(self._setting.reference)
            block.add_transposed_times(self._gradients[k], weights * residuals)
            self._sums[k, 0] += residuals @ residuals

        if self._is_first:
            self._sums[k, 1] += part.log_det
            self._grams[k].add(part.block, part.weights, add_vectors)
        else:
            self._grams[k].add(part.block, part.weights)

    def so_far(self) -> Statistics:
        """Return the sums, whose arrays the next block changes."""
        grams = [Symmetric(self._setting.edges, gram.finish()) for gram in self._grams]
        sample = RowSample.join(self._picked, len(self._setting.reference))
        return Statistics(grams, self._setting.reference, self._gradients, self._sums[:, 0], self._sums[:, 1], sample)
