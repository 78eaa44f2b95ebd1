"""Checksums of the values that go into rows of H, so that stored rows are kept only if they would come out the same.

They are taken of the values as they are used. So no setting can change those unnoticed, and a file that is written
again with further steps leaves the rows of the earlier steps as they are.
"""

from collections.abc import Callable

import numpy as np

from fipsdask.readers.gridded.timeline import Timeline
from fipsdask.store.arrays import digest
from fipsdask.store.manifest import checksum
from fipsdask.study.steps import Period


def of_steps(timeline: Timeline, period: Period, of_values: Callable[[int], object]) -> str:
    """Return a checksum of the steps in a period: of when each starts and ends within it, and of its values."""
    steps, _ = timeline.within(period.start, period.end)
    starts, ends = timeline.starts[steps], timeline.ends[steps]
    edges = np.array([starts, ends]).clip(period.start, period.end)
    return checksum([digest(edges.astype("M8[ms]").astype(np.int64)), [of_values(step) for step in steps.tolist()]])
