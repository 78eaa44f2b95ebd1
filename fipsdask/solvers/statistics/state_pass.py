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
from fipsdask.solvers.statistics.normal_equations import NormalEquations
from fipsdask.solvers.statistics.sample import Picked, pick


@dataclass(frozen=True, eq=False)
class Pass:
    reference: Floats
    edges: list[int]
    batch_entries: int
    classes: Ints | None
    count: int  # of classes
    share: float  # of the rows to sample


@dataclass(frozen=True, eq=False)
class Reduced:
    classes: Sequence[NormalEquations]
    picked: Picked


class Reducer:
    """Adds blocks of rows to a patch of the tiles. The patch with the first tile also sums the vectors."""

    def __init__(self, patch: Sequence[Tile], row_pass: RowPass, setting: Pass) -> None:
        buffer, self._row_pass, self._setting, self._is_first = Buffers(), row_pass, setting, (0, 0) in patch
        self._grams = [Gram(setting.edges, patch, setting.batch_entries, buffer) for _ in range(setting.count)]
        self._gradients, self._sums = np.zeros((setting.count, len(setting.reference))), np.zeros((setting.count, 2))
        self._picked: list[Picked] = []

    def add(self, blocks: Ints) -> Iterator[int]:
        """Add some blocks, which are in ascending order, and yield the count done after each."""
        runs = np.split(blocks, np.flatnonzero(np.diff(blocks) > 1) + 1)
        read = (item for run in runs for item in stream(self._row_pass, slice(int(run[0]), int(run[-1]) + 1)))
        for done, (rows, block) in enumerate(read, 1):
            for whole in self._row_pass.whiten(rows, block):
                for k, part in whole.by_class(self._setting.classes):
                    self._add(k, part)
            if self._is_first:
                self._picked.append(pick(rows, block, self._setting.share))
            yield done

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

    def so_far(self) -> Reduced:
        """Return the sums, whose arrays the next block changes."""
        classes = [
            NormalEquations(Symmetric(self._setting.edges, gram.finish()), np.zeros(0), gradient, *sums.tolist())
            for gram, gradient, sums in zip(self._grams, self._gradients, self._sums, strict=True)
        ]
        return Reduced(classes, Picked.join(self._picked, len(self._setting.reference)))
