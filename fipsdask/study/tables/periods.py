"""What of a state lies in the run's period, so that aggregates cover the same time as totals.

A state that is built from footprints also has the earlier steps that they see, and its first and last step may reach
beyond the period. A mean weighs each step by its time within the period. A sum has each such step once, and whole.
"""

from dataclasses import dataclass
from datetime import datetime, timedelta

import numpy as np
import pandas as pd

from fipsdask.durations import DAY, Months
from fipsdask.linalg.arrays import Floats, Ints
from fipsdask.model import grouping
from fipsdask.model.space import Space
from fipsdask.readers.footprint_files import layers
from fipsdask.study import sizes
from fipsdask.study.fluxes.emissions import Emissions
from fipsdask.study.settings.schema import Settings
from fipsdask.study.settings.values import Frequency
from fipsdask.study.steps import SECOND, Period, Steps

TIME, PERIOD = "time", "time period"


@dataclass(frozen=True)
class Pieces:
    """The elements of a state, or their parts in each period of a table. Those have the further level PERIOD."""

    space: Space
    elements: Ints  # each piece's position in the state
    weights: Floats


@dataclass(frozen=True)
class Calendar:
    period: Period
    start: datetime | None  # from which fixed steps count
    steps: dict[str, Steps]  # of each block

    @classmethod
    def of(cls, settings: Settings, emissions: Emissions | None) -> Calendar | None:
        """Return None for a problem that has no period of its own, but only labels."""
        if settings.background is None or emissions is None:
            return None
        recipe, start = emissions.recipe, settings.state.start
        steps = dict.fromkeys(settings.sectors, recipe.steps)
        for own in (settings, *map(settings.of_gas, settings.gases)):
            assert own.background is not None
            sections = {"boundary": own.background.boundary, "offset": own.background.offsets}
            steps |= {own.named(block): Steps.of(each.step, start) for block, each in sections.items() if each}
        return cls(recipe.period, start, steps)

    def pieces(self, space: Space, blocks: list[str], frequency: Frequency | None, is_mean: bool) -> Pieces:
        largest = max(len(space[block]) // len(space[block].unique(TIME)) for block in blocks)
        starts, labels = self._periods(frequency, largest if is_mean else 0)
        edges, indexes, elements, weights = np.append(starts, self.period.end), {}, [], []
        for block in blocks:
            begin, end = self._spans(block, space[block])
            first = np.searchsorted(starts, begin, "right") - 1
            counts = (np.searchsorted(starts, end) - first if is_mean else 1) * (begin < end)
            own, ranks = layers.pieces(counts)
            periods = first[own] + ranks
            period_begin, period_end = edges[periods], edges[periods + 1]
            step_begin, step_end = begin[own], end[own]
            shared_begin, shared_end = np.maximum(step_begin, period_begin), np.minimum(step_end, period_end)
            seconds = (shared_end - shared_begin) / SECOND
            indexes[block] = space[block][own]
            if frequency is not None:
                frame = indexes[block].to_frame(index=False).assign(**{PERIOD: labels[periods]})
                indexes[block] = pd.MultiIndex.from_frame(frame)
            elements.append(space.slices[block].start + own)
            weights.append(seconds if is_mean else np.ones(len(own)))
        return Pieces(Space(indexes), np.concatenate(elements), np.concatenate(weights))

    def overhangs(self, block: str) -> bool:
        """Return whether a block has several steps in the period, and some of them reach beyond it."""
        steps, numbers = self.steps[block], self.steps[block].over(self.period)
        first, last = (steps.period(number, self.period) for number in (numbers[0], numbers[-1]))
        return len(numbers) > 1 and Period(first.start, last.end) != self.period

    def _spans(self, block: str, index: pd.Index) -> tuple[np.ndarray, np.ndarray]:
        """Return when each element's step begins and ends within the period."""
        steps, times = self.steps[block], index.get_level_values(TIME).to_numpy("M8[s]")
        ends = self.period.end if steps.length is None else steps.starts(steps.at(times) + 1, self.period)
        return np.maximum(times, self.period.start), np.minimum(np.broadcast_to(ends, times.shape), self.period.end)

    def _periods(self, frequency: Frequency | None, weights: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the starts and the labels of a table's periods. Those that totals have too are the same as theirs."""
        if frequency is None or isinstance(frequency, timedelta | Months):
            periods = Steps.of(frequency, self.start)
            sizes.check_table(periods, self.period, weights)
            starts = periods.starts(np.array(periods.over(self.period)), self.period)
            return starts, starts
        first, last = np.array([self.period.start, self.period.end - SECOND]).astype("M8[D]").astype("M8[s]")
        days = np.arange(first, last + DAY, DAY)
        groups = grouping.group((pd.Grouper(level=TIME, freq=frequency),), "days", pd.Index(days, name=TIME))
        return days[np.unique(groups.codes, return_index=True)[1]], groups.index.to_numpy("M8[s]")
